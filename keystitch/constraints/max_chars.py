"""An upper bound on the number of characters, and the two ways of counting them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from keystitch.constraints.base import Bound, Budget, Violation
from keystitch.constraints.fields import Field, bound_spellings, switch, whole_number
from keystitch.text import display

if TYPE_CHECKING:
    from keystitch.requests.request import Request

UNITS = ("chars", "char", "characters", "character", "char_count", "character_count", "length", "len")


class CharCounter(NamedTuple):
    finished: Callable[[str], int]
    unfinished: Callable[[str], int]
    """Gives the least length of any text that starts so."""


def char_counter(request: "Request") -> CharCounter:
    if request.settings.get("ad_length"):
        return CharCounter(display.ad_length, display.least_ad_length)
    return CharCounter(len, len)


@dataclass(frozen=True)
class MaxChars(Bound):
    """The state is the number of characters so far."""

    most: int
    counter: CharCounter

    fields = (
        Field("max_chars", int, whole_number(), "The most characters.", spellings=bound_spellings("max", *UNITS)),
        switch(
            "ad_length",
            "Count characters as ad platforms do: a wide one is two, and {KeyWord:text} is as long as its text.",
        ),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if most := request.values.get("max_chars"):
            yield cls(most, char_counter(request))

    def violations(self, text: str) -> Iterator[Violation]:
        if (length := self.counter.finished(text)) > self.most:
            yield Violation("max_chars", f"{length} characters is above max_chars")

    def advance(self, state: int, text: str, start: int) -> int | None:
        return length if (length := self.counter.unfinished(text)) <= self.most else None

    def room(self, state: int, text: str) -> Budget:
        return Budget(self.most - state, math.inf, math.inf)
