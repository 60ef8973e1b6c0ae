"""A model's chat template. It is filled with placeholders, so no text of a user's is read as a template or a token."""

import datetime
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.prompts import Message

_PLACEHOLDER = re.compile("\ue000(\\d+)\ue001")
_GENERATION_TAG = re.compile(r"({%-?\s*)(end)?generation(\s*-?%})")
_NO_REASONING = {"enable_thinking": False, "thinking": False}
#: Some templates write today's date. A fixed one gives a resumed job, and every worker, the same prompt.
_TODAY = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)


def _config(folder: Path, name: str) -> dict[str, Any]:
    return storage.read_json(str(folder / name)) if (folder / name).exists() else {}


def read_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8")
    template = _config(folder, "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        return next((one["template"] for one in template if one["name"] == "default"), None)
    return template or None


@functools.cache
def _compile(template: str) -> Any:
    """Compile in a sandbox, with the names that Transformers offers. `generation` tags only matter in training."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    names = {"raise_exception": refuse, "strftime_now": _TODAY.strftime, "tools": None, "documents": None}
    return sandbox.from_string(_GENERATION_TAG.sub(r"\1\2with\3", template), names)


class ChatFormat:
    def __init__(self, folder: Path, template: str, vocabulary: Vocabulary) -> None:
        self.folder, self.template, self.vocabulary = folder, template, vocabulary
        config = _config(folder, "tokenizer_config.json")
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := config.get(name))
        }
        longest_first = sorted(vocabulary.added, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._frame = functools.cache(self._render)

    def _render(self, roles: tuple[str, ...], *, is_open: bool = True) -> list[int | str]:
        """Return control tokens and the text between them, in which placeholders stand for the messages."""
        chat = [{"role": role, "content": f"\ue000{index}\ue001"} for index, role in enumerate(roles)]
        try:
            template = _compile(self.template)
            text = template.render(messages=chat, add_generation_prompt=is_open, **self._special, **_NO_REASONING)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"{self.folder}: its chat template cannot be used ({first_line(error)})") from error
        if len(set(_PLACEHOLDER.findall(text))) < len(roles):
            raise UsageError(f"{self.folder}: its chat template leaves a message out")
        if text.rstrip().endswith("<think>"):  # a template with no switch for it
            text += "\n</think>\n\n"
        return [self.vocabulary.added[part] if odd % 2 else part for odd, part in enumerate(self._added.split(text))]

    @functools.cached_property
    def _takes_system(self) -> bool:
        try:
            return bool(self._frame(("system", "user")))
        except UsageError:
            return False

    def parts(self, messages: Sequence[Message]) -> list[int | str]:
        if messages[0].role == "system" and not self._takes_system:
            messages = [Message("user", f"{messages[0].content}\n\n{messages[1].content}"), *messages[2:]]
        return [
            part if isinstance(part, int) else _PLACEHOLDER.sub(lambda at: messages[int(at[1])].content, part)
            for part in self._frame(tuple(role for role, _ in messages))
        ]

    def end_tokens(self) -> set[int]:
        """Return the tokenizer's end token, and the one with which the template closes a reply."""
        frame = self._render(("user", "assistant"), is_open=False)
        reply = next(at for at, part in enumerate(frame) if isinstance(part, str) and "\ue0001\ue001" in part)
        closing = [part for part in frame[reply:] if isinstance(part, int)][:1]
        return {*closing, self.vocabulary.added.get(self._special.get("eos_token", ""), -1)} - {-1}


def declared_end_tokens(folder: Path) -> set[int]:
    declared = (_config(folder, name).get("eos_token_id") for name in ("config.json", "generation_config.json"))
    return {token for one in declared if one is not None for token in (one if isinstance(one, list) else [one])}
