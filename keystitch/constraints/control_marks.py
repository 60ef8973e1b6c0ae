"""No text may have a model's control tag or its mark for an unknown token. This holds for every request."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import regex

from keystitch.constraints.ban import Ban
from keystitch.text.mentions import Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_MARK = regex.compile(
    r"\[(?:pred|blank|bos|eos|end|glue|free|words|source|start|slot\d+|UNK|PAD|MASK)\]"
    r"|</?s>|<(?:unk|pad|mask|extra_id_\d+)>|<\|\w+\|>|[\ufffd⁇]"
)
_LAST_CHARACTER = regex.compile(r"[]>\ufffd⁇]")
_LONGEST_MARK = 32


class ControlMarks(Ban):
    rule, complaint = "control_mark", "is a control mark"

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        yield cls(request)

    def matches(self, text: str, start: int = 0) -> Iterable[Span]:
        return (match.span() for match in _MARK.finditer(text, start))

    def lookback(self, text: str, position: int) -> int:
        return max(position - _LONGEST_MARK, 0)

    def advance(self, state: int, text: str, start: int) -> int | None:
        return super().advance(state, text, start) if state or _LAST_CHARACTER.search(text, start) else 0
