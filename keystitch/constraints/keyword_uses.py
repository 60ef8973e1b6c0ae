"""A limit on how often any one keyword is written, against keyword stuffing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Incremental, Violation
from keystitch.constraints.fields import Field, whole_number
from keystitch.text import phrases
from keystitch.text.mentions import Keywords, Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_HELP = "No keyword may be written more often than this, in any of its forms or letter cases."
_SPELLINGS = ("max_keyword_count", "max_keyword_repeats", "max_keyword_repetitions", "max_keyword_occurrences")


@dataclass(frozen=True)
class KeywordUses(Incremental):
    """The state is 1 while the text has a use too many that may yet turn out to be part of something longer."""

    most: int
    keywords: Keywords

    fields = (Field("max_keyword_uses", int, whole_number(), _HELP, spellings=_SPELLINGS),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if most := request.values.get("max_keyword_uses"):
            yield cls(most, request.keywords)

    @property
    def _forms(self) -> phrases.Phrases:
        return phrases.of(sum(self.keywords, ()))

    def _excess(self, text: str) -> Iterator[Span]:
        """Yield each use past the limit. `York` inside the keyword `New York` is a use of the longer one alone."""
        uses, end = Counter[int](), 0
        for span in self._forms.spans(text):
            if span[0] >= end:
                found, end = text[slice(*span)], span[1]
                used = [index for index, forms in enumerate(self.keywords) if found in phrases.of(forms)]
                uses.update(used)
                if any(uses[index] > self.most for index in used):
                    yield span

    def violations(self, text: str) -> Iterator[Violation]:
        for span in self._excess(text):
            yield Violation("max_keyword_uses", f"{text[slice(*span)]!r} is used more than {self._times}", span)

    @property
    def _times(self) -> str:
        return "once" if self.most == 1 else f"{self.most} times"

    def describe(self) -> str:
        return f"Use none of those words more than {self._times}."

    def contradiction(self) -> str | None:
        needed = Counter(self.keywords).most_common(1)
        if needed and needed[0][1] > self.most:
            return f"{needed[0][0][0]!r} is asked for {needed[0][1]} times, and max_keyword_uses is {self.most}"
        return None

    def advance(self, state: int, text: str, start: int) -> int | None:
        if (span := next(self._excess(text), None)) is None:
            return 0
        return None if span[0] < self._forms.lookback(text, len(text)) else 1

    def is_provisional(self, state: int) -> bool:
        return state == 1
