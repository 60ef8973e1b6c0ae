"""A lower bound on the number of characters. With the same `max_chars`, it asks for an exact length."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Bound, Budget, Violation
from keystitch.constraints.fields import Field, bound_spellings, whole_number
from keystitch.constraints.max_chars import UNITS, char_counter

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_HELP = "The fewest characters. With the same max_chars, the text has exactly that length."


@dataclass(frozen=True)
class MinChars(Bound):
    least: int
    length: Callable[[str], int]

    fields = (Field("min_chars", int, whole_number(0, 2500), _HELP, spellings=bound_spellings("min", *UNITS)),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if least := request.values.get("min_chars"):
            yield cls(least, char_counter(request).finished)

    def violations(self, text: str) -> Iterator[Violation]:
        if (length := self.length(text)) < self.least:
            yield Violation("min_chars", f"{length} characters is below min_chars")

    def needs(self, state: int, text: str) -> Budget:
        return Budget(chars=max(self.least - self.length(text), 0))
