"""What a server wrote, from either route: the text, whether it may be used, and what else the model considered."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import normalize

_THOUGHT = re.compile(r"\s*<think>.*?(?:</think>|$)", re.DOTALL)
#: A refusal in plain words may well quote every keyword.
_REFUSAL = re.compile(
    r"(?i)(?:(?:I['’]m |I am )?sorry|I apologi[sz]e|unfortunately)?[,.]? ?(?:but )?"
    r"I(?: can['’]?t| cannot| won['’]t|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:(?:help|assist|comply)(?: you)? with (?:that|this|your)\b(?: request|[.,])|fulfil|"
    r"(?:write|create|generate|produce|provide) (?:that|this|such|content|(?:a )?(?:text|sentence))\b)"
)
#: Servers read these as control tokens wherever they stand in a prompt. A word joiner inside one makes it text.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜][^\s<>]+>|/?(?:s|think|bos|eos|pad|unk|\w+_of_turn)>)|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_\w+)\])"
)
_JOINER = "\u2060"


def escaped(text: str) -> str:
    return _CONTROL_TOKEN.sub(rf"\g<0>{_JOINER}", text)


class Step(NamedTuple):
    """One token of a reply."""

    logprob: float
    alternatives: Mapping[str, float]
    """The likeliest tokens at its place."""


@dataclass(frozen=True)
class Reply:
    text: str
    """With the prefix that it continues."""
    steps: Mapping[int, Step]
    """By where in `text` each token starts. Empty if the server gives no log-probabilities."""
    fault: str | None = None
    """Why it is no answer, whatever it contains."""
    is_refusal: bool = False


def _steps(logprobs: Any, text: str, start: int) -> dict[int, Step]:
    """Tokens are looked for in the text, since one that is half of a character has no string of its own."""
    if not isinstance(logprobs, Mapping):
        return {}
    if logprobs.get("content"):
        tokens = [
            (one["token"], one["logprob"], {top["token"]: top["logprob"] for top in one.get("top_logprobs") or ()})
            for one in logprobs["content"]
        ]
    else:  # the completions route's older shape
        columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
        tokens = list(zip(*columns, strict=False))
    steps: dict[int, Step] = {}
    for token, logprob, top in tokens:
        piece = token if start else token.lstrip()
        at = text.find(piece, start, start + len(piece) + 4)
        if logprob is not None and math.isfinite(logprob) and (at >= 0 or start == len(text)):
            alternatives = {one: value for one, value in (top or {}).items() if value is not None}
            steps.setdefault(start if at < 0 else at, Step(logprob, alternatives))
        start = start if at < 0 else at + len(piece)
    return steps


def written(choice: Mapping[str, Any]) -> str:
    content = (choice.get("message") or {}).get("content") or choice.get("text") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    thought = _THOUGHT.match(content)
    return str(content[thought.end() :].lstrip() if thought else content)


def read_reply(choice: Mapping[str, Any], prefix: str = "", *, echoes: bool = False) -> Reply:
    """With `echoes`, the reply repeats the prefix, as llama.cpp's does."""
    own = re.sub(rf"(?<=[<\[]){_JOINER}", "", written(choice))
    own = own.lstrip().removeprefix(prefix) if echoes and own.lstrip().startswith(prefix) else own
    text = normalize("NFC", (prefix + own).encode(errors="replace").decode()).strip()
    ending, refusal = choice.get("finish_reason"), (choice.get("message") or {}).get("refusal")
    if refusal or ending == "content_filter" or (not prefix and _REFUSAL.match(text)):
        said = " ".join(str(refusal or text).split())[:100]
        return Reply("", {}, f"the model refused ({said or ending})", is_refusal=True)
    steps = _steps(choice.get("logprobs"), text, len(prefix))
    if ending in ("length", "abort", "error"):
        cause = "Raise decode.max_tokens" if ending == "length" else f"The server says {ending!r}"
        return Reply(text, steps, f"the reply was cut off. {cause}")
    return Reply(text, steps, None if own.strip() else "the reply was empty")
