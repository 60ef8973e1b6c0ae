"""What the bans share: a match is a violation, unless it lies inside words that the request itself dictates."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from keystitch.constraints.base import Incremental, Violation
from keystitch.text import mentions, scripts
from keystitch.text.mentions import Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request


def _is_inside(match: Span, spans: Iterable[Span | None]) -> bool:
    return any(span and span[0] <= match[0] and match[1] <= span[1] for span in spans)


@dataclass(frozen=True)
class Ban(Incremental):
    """The state is 0, or else one more than the start of the first match that more text could still excuse."""

    request: "Request"

    rule: ClassVar[str]
    complaint: ClassVar[str]
    spares_edges: ClassVar[bool] = True
    """Whether a match inside `starts_with` or `ends_with` is exempt, as one inside a keyword always is."""
    is_whole_word: ClassVar[bool] = False
    """Whether a further letter undoes a match at the end of a text."""

    @abstractmethod
    def matches(self, text: str, start: int = 0) -> Iterable[Span]:
        """Return the matches that begin at `start` or later, in order."""

    @abstractmethod
    def lookback(self, text: str, position: int) -> int:
        """Return the earliest start of a match that ends after `position`."""

    def excuses(self, dictated: str) -> bool:
        """Return whether the matches inside this keyword or edge are exempt."""
        return True

    @functools.cached_property
    def _hosts(self) -> list[dict[str, int]]:
        """For each keyword and edge that has exempt matches, its forms and how many each has."""
        request = self.request
        edges = [(edge,) for edge in (request.starts_with, request.ends_with) if edge and self.spares_edges]
        counts = (
            {form: count for form in forms if (count := len(list(self.matches(form)))) and self.excuses(form)}
            for forms in (*request.keywords, *edges)
        )
        return list(filter(None, counts))

    def _exempt_spans(self, text: str) -> list[Span]:
        if not self._hosts:
            return []
        spans = [span for span in self.request.locate(text) if span and self.excuses(text[slice(*span)])]
        start, end = self.request.starts_with or "", self.request.ends_with or ""
        edges = [(0, len(start) * text.startswith(start)), (len(text) - len(end) * text.endswith(end), len(text))]
        return spans + edges * self.spares_edges

    def violations(self, text: str) -> Iterator[Violation]:
        exempt = self._exempt_spans(text)
        for match in self.matches(text):
            if not _is_inside(match, exempt):
                yield Violation(self.rule, f"{text[slice(*match)]!r} {self.complaint}", match)

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        return f"It must not have: {', '.join(dict.fromkeys(text[slice(*one.span)] for one in violations if one.span))}"

    def _may_grow(self, text: str, match: Span) -> bool:
        if not self.is_whole_word or scripts.visible(text[match[1] :]):
            return False
        return mentions.WORD_CHARACTER.match(scripts.visible(text[match[0] :])[-1:]) is not None

    def advance(self, state: int, text: str, start: int) -> int | None:
        # Which matches are exempt depends on the whole text, so a request with hosts reads all of it again.
        since = 0 if self._hosts else min(self.lookback(text, max(start - 1, 0)), state - 1 if state else start)
        first, spare = 0, sum(max(counts.values()) for counts in self._hosts)
        for match in self.matches(text, since):
            hosts = [span for forms in self._hosts for form in forms for span in mentions.around(text, form, match)]
            if hosts and spare:
                spare -= not self._may_grow(text, match)
                if any(end <= len(text) for _, end in hosts):
                    continue
            elif not self._may_grow(text, match):
                return None
            first = first or match[0] + 1
        return first

    def is_provisional(self, state: int) -> bool:
        return state > 0
