"""A server's reply, from either route: its answer, whether that may be used, and what else the model considered."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import normalize

from pydantic import AliasPath, BaseModel, Field

from keystitch.text import answers

#: Servers read a control token as such wherever it stands in a prompt. A word joiner inside one makes it text.
_JOINER = "\u2060"
#: A token may end this many characters before the next one starts, since half of a character has no string.
_TOKEN_GAP = 4


def escaped(text: str) -> str:
    return answers.CONTROL_TOKEN.sub(lambda token: token[0][0] + _JOINER + token[0][1:], text)


class Step(NamedTuple):
    """One token of a reply."""

    logprob: float
    alternatives: Mapping[str, float]
    """The likeliest tokens at its place."""


class _Token(BaseModel):
    token: str
    logprob: float | None = None
    top_logprobs: list["_Token"] | None = None


class _Logprobs(BaseModel):
    """The chat route gives `content`. The completions route gives the other three."""

    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def rows(self) -> Sequence[tuple[str, float | None, Mapping[str, float | None] | None]]:
        chat = self.content or ()
        return [
            (one.token, one.logprob, {top.token: top.logprob for top in one.top_logprobs or ()}) for one in chat
        ] or (list(zip(self.tokens or (), self.token_logprobs or (), self.top_logprobs or (), strict=False)))


class _Part(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class Completion(BaseModel):
    """The parts of a reply that are used, as the server sends them."""

    choices: list[_Choice] = Field(min_length=1)
    prompt_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens"))
    completion_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))
    reasoning_tokens: int | None = Field(
        None, validation_alias=AliasPath("usage", "completion_tokens_details", "reasoning_tokens")
    )

    @property
    def message(self) -> _Message:
        return self.choices[0].message or _Message(content=self.choices[0].text)

    @property
    def text(self) -> str:
        content = self.message.content or ""
        return content if isinstance(content, str) else "".join(part.text for part in content if part.type == "text")

    @property
    def is_cut_off(self) -> bool:
        return self.choices[0].finish_reason == "length"

    @property
    def has_reasoned(self) -> bool:
        """Whether tokens went into reasoning. Some servers show that only by running out of them before any text."""
        apart = self.reasoning_tokens or self.message.reasoning or self.message.reasoning_content
        return bool(apart or answers.has_reasoning(self.text) or (self.is_cut_off and not self.text))


@dataclass(frozen=True)
class Reply:
    text: str
    """The answer alone, with the prefix that it continues."""
    steps: Mapping[int, Step]
    """By where in `text` each token starts. Empty if the server gives no log-probabilities."""
    fault: str | None = None
    """Why it is no answer, whatever it contains."""
    is_refusal: bool = False


def _steps(logprobs: _Logprobs, text: str) -> dict[int, Step]:
    """Find the tokens in `text`, from its end, since those of reasoning that the server took out come first."""
    steps: dict[int, Step] = {}
    first, end, gap = len(text) - len(text.lstrip()), len(text), _TOKEN_GAP
    for token, logprob, top in reversed(logprobs.rows()):
        if end <= first < len(text):
            break
        at = text.rfind(token, max(0, end - len(token) - gap), end)
        if at < 0 and text[first:end] == token.lstrip():  # the server has trimmed the text
            at = first
        end, gap = (end, gap + 1) if at < 0 else (at, _TOKEN_GAP)
        if (at >= 0 or end == len(text)) and logprob is not None and math.isfinite(logprob):  # or an unwritten EOS
            steps[end] = Step(logprob, {one: value for one, value in (top or {}).items() if value is not None})
    is_covered = not any(character.isascii() and character.isalnum() for character in text[:end])
    return steps if is_covered else {}


def read_reply(completion: Completion, protected: Collection[str] = (), prefix: str = "", echo: str = "") -> Reply:
    """Read the continuation of `prefix`. `echo` is what the server repeats before its own text, as llama.cpp does."""
    own = answers.without_control_characters(completion.text).replace(f"<{_JOINER}", "<").replace(f"[{_JOINER}", "[")
    own = normalize("NFC", own)
    own = own.lstrip().removeprefix(echo) if echo and own.lstrip().startswith(echo) else own
    whole = answers.with_own_marks(normalize("NFC", prefix + own), protected)
    start, end = answers.answer_span(whole, protected)
    text, added, choice = whole[start:end], whole[max(start, len(prefix)) : end], completion.choices[0]
    ending, refusal = choice.finish_reason, completion.message.refusal
    if refusal or ending == "content_filter" or answers.is_refusal(added, protected):
        said = " ".join(answers.without_control_characters(refusal or text).split())[:100]
        return Reply("", {}, f"the model refused ({said or ending})", is_refusal=True)
    found = _steps(choice.logprobs, own) if choice.logprobs else {}
    steps = {len(prefix) + at - start: found[at] for at in sorted(found) if start <= len(prefix) + at <= end}
    if ending in ("length", "abort", "error"):
        cause = (
            "Raise decode.max_tokens or the server's context" if ending == "length" else f"The server says {ending!r}"
        )
        return Reply(text, steps, f"the reply was cut off. {cause}")
    return Reply(text, steps, None if added.strip() else "the reply was empty, or had no answer in it")
