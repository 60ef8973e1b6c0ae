"""A model so small that running it costs next to nothing. Its weights are random, and its tokenizer is SmolLM2's."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from keystitch.config.tasks import tag_names
from keystitch.models import loading

_TOKENIZER, _SHORTLIST = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_COUNTS = "token_counts.safetensors"


def save(folder: Path, method: str) -> dict[str, Any]:
    """Save a chat model for `guided`, or else a model of this trained method. Return the settings that it needs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(loading.resolve(_TOKENIZER).folder)
    names = [] if method == "guided" else tag_names(method)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) + len(names),
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0 if names else tokenizer.eos_token_id,
        **_SIZES,
    )
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder / "generator" if names else folder)
    if not names:
        return {"precision": "float32"}
    shutil.copy(loading.resolve("starter").folder / _COUNTS, folder)
    description = {
        "format_version": 1,
        "method": method,
        "task": "keywords",
        "parts": {"generator": "generator", "token_counts": _COUNTS},
        "tags": {"eos": 0} | {name: len(tokenizer) + index for index, name in enumerate(names)},
        "decode": {},
        "fingerprint": "tiny",
    }
    (folder / "keystitch.json").write_text(json.dumps(description))
    return {"shortlist": _SHORTLIST}
