"""Bounds on the number of sentences. A heading or an item of a list counts as one."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Bound, Budget, Violation, outside_bounds
from keystitch.constraints.fields import Field, bound_spellings, whole_number
from keystitch.text import sentences

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_FEWEST, _MOST = (bound_spellings(side, "sentences", "sentence", "sentence_count") for side in ("min", "max"))


@dataclass(frozen=True)
class SentenceCount(Bound):
    """The state is the number of sentences that the text would have if it ended here."""

    least: int
    most: float
    language: str

    fields = (
        Field("min_sentences", int, whole_number(0, 100), "The fewest sentences.", spellings=_FEWEST),
        Field("max_sentences", int, whole_number(), "The most sentences.", spellings=_MOST),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        least, most = (request.values.get(field.name) for field in cls.fields)
        if least or most:
            yield cls(least or 0, most or math.inf, request.language)

    def violations(self, text: str) -> Iterable[Violation]:
        return outside_bounds(sentences.count_sentences(text, self.language), self.least, self.most, "sentences")

    def contradiction(self) -> str | None:
        return "min_sentences is above max_sentences" if self.least > self.most else None

    def advance(self, state: int, text: str, start: int) -> int | None:
        count = sentences.count_sentences(text, self.language)
        return None if count > self.most and sentences.least_sentences(text, self.language) > self.most else count

    def is_provisional(self, state: int) -> bool:
        return state > self.most

    def needs(self, state: int, text: str) -> Budget:
        return Budget(sentences=max(self.least - state, 0))

    def room(self, state: int, text: str) -> Budget:
        return Budget(math.inf, math.inf, self.most - state)
