"""The first keyword must come early, where a search result or an advertisement still shows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Incremental, Violation
from keystitch.constraints.fields import Field, whole_number
from keystitch.text import mentions

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_HELP = "The request's first keyword must start within this many characters. With 1, the text opens with it."


@dataclass(frozen=True)
class KeywordPosition(Incremental):
    """The state is 1 once a space would be too late, and the keyword is not yet whole."""

    within: int
    forms: tuple[str, ...]
    capitalised: frozenset[str]

    fields = (Field("keyword_within_chars", int, whole_number(), _HELP, spellings=("keyword_within",)),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if within := request.values.get("keyword_within_chars"):
            yield cls(within, request.keywords[0] if request.keywords else (), request.capitalised)

    def contradiction(self) -> str | None:
        return None if self.forms else "keyword_within_chars needs a keyword"

    def _is_met(self, text: str) -> bool:
        head = text[: self.within + max(map(len, self.forms), default=0) + mentions.EDGE_REACH]
        return any(start < self.within for start, _ in mentions.mentions(head, self.forms, self.capitalised))

    def violations(self, text: str) -> Iterator[Violation]:
        if not self._is_met(text):
            yield Violation("keyword_within_chars", f"the first keyword does not start within {self.within} characters")

    def describe(self) -> str:
        return f"Put this near the beginning: {self.forms[0]}" if self.forms else ""

    def advance(self, state: int, text: str, start: int) -> int | None:
        if len(text) + (not text[-1:].isspace()) < self.within or self._is_met(text):
            return 0
        for form in self.forms:
            for at in range(max(len(text) - len(form), 0), min(len(text) + 1, self.within)):
                if form.startswith(text[at:]) and not mentions.runs_on_before(text[:at] + form, at):
                    return 1
        return None

    def is_provisional(self, state: int) -> bool:
        return state == 1
