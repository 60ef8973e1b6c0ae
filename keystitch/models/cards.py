"""The model card of an exported model."""

from collections.abc import Mapping

import yaml

from keystitch import __version__
from keystitch.models.bundle import Bundle
from keystitch.requests import prompts
from keystitch.text import pairs

_GUARANTEE = (
    "The weights alone do not guarantee that a text has its keywords. "
    "`keystitch generate --model FOLDER` does, in its own engine or in vLLM."
)
_NO_MARK = (
    "keystitch's own decoder uses a further output, which marks the place of a keyword. It has been taken out, "
    "since another decoder would write it into the text. The logits of all the tokenizer's tokens are unchanged."
)
_TAGGED = (
    "Its input is text between the tags below, and keystitch's decoder feeds it the keywords. "
    "To generate with keystitch, use the model that this was exported from."
)


def _chat_usage() -> list[str]:
    source = (*pairs.preamble("FACTS", 20, "INSTRUCTION"), *pairs.listed_source(["KEYWORD", "KEYWORD"], ordered=False))
    asked = "It was trained on one message from the user, in this form. The facts and the length may be left out."
    return ["## Prompt", asked, f"```\n{prompts.in_words(source)}\n```", _GUARANTEE, _NO_MARK]


def _tag_usage(tokens: Mapping[str, str]) -> list[str]:
    rows = ["| Tag | Token |", "|---|---|", *(f"| {name} | `{token}` |" for name, token in tokens.items())]
    return ["## Input", _TAGGED, "\n".join(rows)]


def model_card(bundle: Bundle, is_encoder_decoder: bool, tokens: Mapping[str, str]) -> str:
    """Return the card. It names no folder or URI, since it may be published. `tokens` are those of the tags."""
    description = bundle.description
    base, training = description.get("base"), description.get("training", {})
    head: dict[str, object] = {"library_name": "transformers", "tags": ["keystitch"]}
    head |= {} if is_encoder_decoder else {"pipeline_tag": "text-generation"}
    head |= {"base_model": base["name"]} if base else {}
    facts = {
        "Fingerprint": bundle.fingerprint,
        "Method": bundle.method,
        "Task": description.get("task"),
        "Base model": base and f"{base['name']} at {base['revision']}",
        "Training data's fingerprint": description.get("data_fingerprint"),
        "Training steps": training.get("steps"),
        "Training pairs": training.get("pairs"),
    }
    merged = ", with its LoRA adapter merged in" if bundle.part("adapter") else ""
    usage = _chat_usage() if "chat" in description else _tag_usage(tokens) if bundle.method else [_GUARANTEE]
    blocks = [
        f"---\n{yaml.safe_dump(head)}---",
        "# A model exported by keystitch",
        f"keystitch {__version__} wrote this model in float32{merged}. "
        "The licences of the model that it started from, and of its training data, apply to it.",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        *usage,
    ]
    return "\n\n".join(blocks) + "\n"
