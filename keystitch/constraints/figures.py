"""No digit or currency sign, outside the keywords and the edges that the request dictates."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import regex

from keystitch.constraints.ban import Ban
from keystitch.constraints.base import Violation
from keystitch.constraints.fields import switch
from keystitch.text.mentions import Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request

FIGURE = regex.compile(r"[\p{N}\p{Sc}]")


class NoFigures(Ban):
    rule, complaint = "no_figures", "is a figure"
    fields = (switch("no_figures", "Allow no digit or currency sign outside the keywords."),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.settings.get("no_figures"):
            yield cls(request)

    def violations(self, text: str) -> Iterator[Violation]:
        """One is enough, or a long number would be reported digit by digit."""
        return itertools.islice(super().violations(text), 1)

    def matches(self, text: str, start: int = 0) -> Iterable[Span]:
        return (match.span() for match in FIGURE.finditer(text, start))

    def lookback(self, text: str, position: int) -> int:
        return position
