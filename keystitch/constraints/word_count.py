"""Bounds on the number of words, which are counted by white space."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Bound, Budget, Violation, outside_bounds
from keystitch.constraints.fields import Field, bound_spellings, whole_number

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_UNITS = ("words", "word", "word_count")


def words_added(text: str, start: int) -> int:
    """Return how many words `text[start:]` adds. One that goes on from before `start` is not new."""
    goes_on = 0 < start < len(text) and not text[start - 1].isspace() and not text[start].isspace()
    return len(text[start:].split()) - goes_on


@dataclass(frozen=True)
class WordCount(Bound):
    """The state is the number of words so far."""

    least: int
    most: float

    fields = (
        Field("min_words", int, whole_number(0, 400), "The fewest words.", spellings=bound_spellings("min", *_UNITS)),
        Field("max_words", int, whole_number(), "The most words.", spellings=bound_spellings("max", *_UNITS)),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        least, most = (request.values.get(field.name) for field in cls.fields)
        if least or most:
            yield cls(least or 0, most or math.inf)

    def violations(self, text: str) -> Iterable[Violation]:
        return outside_bounds(len(text.split()), self.least, self.most, "words")

    def contradiction(self) -> str | None:
        return f"min_words is {self.least}, and max_words is {self.most}" if self.least > self.most else None

    def advance(self, state: int, text: str, start: int) -> int | None:
        words = state + words_added(text, start)
        return words if words <= self.most else None

    def needs(self, state: int, text: str) -> Budget:
        return Budget(words=max(self.least - state, 0))

    def room(self, state: int, text: str) -> Budget:
        return Budget(math.inf, self.most - state, math.inf)
