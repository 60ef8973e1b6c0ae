"""A server's completion, from either route, as it is sent."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Raw, Struct

from keystitch.inference.engines.repair.replies import Reply, Token, read_reply
from keystitch.text import answers

#: Servers read a control token as such wherever it stands in a prompt. A word joiner inside one makes it text.
_JOINER = "\u2060"


@functools.lru_cache(maxsize=256)  # the system message and the examples recur
def escaped(text: str) -> str:
    return answers.CONTROL_TOKEN.sub(lambda token: token[0][0] + _JOINER + token[0][1:], text)


class _Token(Struct, gc=False):
    token: str
    logprob: float | None = None
    top_logprobs: Raw = Raw(b"null")


class _TopLogprobs(Mapping[str, float]):
    """A step's likeliest tokens. They are most of a reply, and are decoded only when they are needed."""

    _DECODER = msgspec.json.Decoder(list[_Token])

    def __init__(self, encoded: Raw) -> None:
        self._encoded = encoded

    @functools.cached_property
    def _decoded(self) -> dict[str, float]:
        with contextlib.suppress(ValueError):
            return {one.token: one.logprob for one in self._DECODER.decode(self._encoded) if one.logprob is not None}
        return {}

    def get(self, token: str, default: Any = None) -> Any:
        """Every step is asked for its full stop, which the bytes can rule out."""
        return default if token == "." and b'"."' not in bytes(self._encoded) else self._decoded.get(token, default)

    def __getitem__(self, token: str) -> float:
        return self._decoded[token]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    def __len__(self) -> int:
        return len(self._decoded)


class _Logprobs(Struct, gc=False):
    """The chat route gives `content`. The completions route gives the other three."""

    content: list[_Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def as_tokens(self) -> list[Token]:
        if self.content:
            return [(one.token, one.logprob, _TopLogprobs(one.top_logprobs)) for one in self.content]
        rows = zip(self.tokens or (), self.token_logprobs or (), self.top_logprobs or (), strict=False)
        return [
            (token, logprob, {one: value for one, value in (top or {}).items() if value is not None})
            for token, logprob, top in rows
        ]


class _Part(Struct, gc=False):
    type: str
    text: str = ""


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(Struct, gc=False):
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct, gc=False):
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class Completion(Struct, gc=False):
    """The parts of a reply that are used."""

    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None

    @property
    def prompt_tokens(self) -> int:
        return (self.usage.prompt_tokens or 0) if self.usage else 0

    @property
    def completion_tokens(self) -> int:
        return (self.usage.completion_tokens or 0) if self.usage else 0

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
        details = self.usage.completion_tokens_details if self.usage else None
        apart = (details and details.reasoning_tokens) or self.message.reasoning or self.message.reasoning_content
        return bool(apart or answers.has_reasoning(self.text) or (self.is_cut_off and not self.text))

    def as_reply(self, protected: Collection[str] = (), prefix: str = "", echo: str = "") -> Reply:
        """Read the continuation of `prefix`. `echo` is what the server repeats before it, as llama.cpp does."""
        choice, own = self.choices[0], self.text.replace(f"<{_JOINER}", "<").replace(f"[{_JOINER}", "[")
        own = own.lstrip().removeprefix(echo) if echo and own.lstrip().startswith(echo) else own
        tokens = choice.logprobs.as_tokens() if choice.logprobs else ()
        return read_reply(prefix, own, tokens, choice.finish_reason, protected, self.message.refusal)


_DECODER = msgspec.json.Decoder(Completion, strict=False)


def parse_completion(content: bytes) -> Completion:
    """Raise a `ValueError` that names the fault, if `content` is no completion."""
    try:
        return _DECODER.decode(content)
    except ValueError:  # Python's own encoder writes `-Infinity`, which is not JSON. Encoded again, it is null.
        return _DECODER.decode(msgspec.json.encode(json.loads(content)))
