"""A model's reply: its answer, whether that may be used, and what else the model considered."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias
from unicodedata import normalize

from keystitch.text import answers

#: A token may end this many characters before the next one starts, since half of a character has no string.
_TOKEN_GAP = 4

#: A token as it was written: its string, its log-probability, and those of the likeliest tokens at its place.
Token: TypeAlias = tuple[str, float | None, Mapping[str, float]]


class Step(NamedTuple):
    """One token of a reply."""

    logprob: float
    alternatives: Mapping[str, float]
    """The likeliest tokens at its place."""


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer alone, with the prefix that it continues."""
    steps: Mapping[int, Step]
    """By where in `text` each token starts. Empty if the model gives no log-probabilities."""
    fault: str | None = None
    """Why it is no answer, whatever it contains."""
    is_refusal: bool = False


def _steps(tokens: Sequence[Token], text: str) -> dict[int, Step]:
    """Find the tokens in `text`, from its end, since those of reasoning that the server took out come first."""
    steps: dict[int, Step] = {}
    first, end, gap = len(text) - len(text.lstrip()), len(text), _TOKEN_GAP
    for token, logprob, top in reversed(tokens):
        if end <= first < len(text):
            break
        at = text.rfind(token, max(0, end - len(token) - gap), end)
        if at < 0 and text[first:end] == token.lstrip():  # the server has trimmed the text
            at = first
        end, gap = (end, gap + 1) if at < 0 else (at, _TOKEN_GAP)
        if (at >= 0 or end == len(text)) and logprob is not None and math.isfinite(logprob):  # or an unwritten EOS
            steps[end] = Step(logprob, top)
    is_covered = not any(character.isascii() and character.isalnum() for character in text[:end])
    return steps if is_covered else {}


def read_reply(
    prefix: str,
    written: str,
    tokens: Sequence[Token],
    ending: str | None,
    protected: Collection[str] = (),
    refusal: str | None = None,
) -> Reply:
    """Read what the model has `written` after `prefix`. `ending` is its `finish_reason`."""
    own = normalize("NFC", answers.without_control_characters(written))
    whole = answers.with_own_marks(normalize("NFC", prefix + own), protected)
    start, end = answers.answer_span(whole, protected)
    text, added = whole[start:end], whole[max(start, len(prefix)) : end]
    if refusal or ending == "content_filter" or answers.is_refusal(added, protected):
        said = " ".join(answers.without_control_characters(refusal or text).split())[:100]
        return Reply("", {}, f"the model refused ({said or ending})", is_refusal=True)
    found = _steps(tokens, own) if tokens else {}
    steps = {len(prefix) + at - start: found[at] for at in sorted(found) if start <= len(prefix) + at <= end}
    if ending in ("length", "abort", "error", "repetition"):
        cause = "Raise decode.max_tokens or the model's context" if ending == "length" else f"It ended in {ending!r}"
        return Reply(text, steps, f"the reply was cut off. {cause}")
    return Reply(text, steps, None if added.strip() else "the reply was empty, or had no answer in it")
