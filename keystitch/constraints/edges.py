"""The exact start and the exact end of a text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Constraint, Incremental, Violation
from keystitch.constraints.fields import Field, passage

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_parse = passage(1000)


@dataclass(frozen=True)
class StartsWith(Incremental):
    """The prompt does not mention it, since engines begin the model's reply with it."""

    opening: str

    fields = (
        Field(
            "starts_with",
            str,
            _parse,
            "The exact start of the text. A keyword inside it counts.",
            spellings=("begins_with", "begin_with", "starting_with", "must_start_with"),
        ),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.starts_with:
            yield cls(request.starts_with)

    def violations(self, text: str) -> Iterator[Violation]:
        if not text.startswith(self.opening):
            yield Violation("starts_with", f"the text does not start with {self.opening!r}")

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        return f"It must start with: {self.opening}"

    def advance(self, state: int, text: str, start: int) -> int | None:
        return state if self.opening.startswith(text[: len(self.opening)]) else None


@dataclass(frozen=True)
class EndsWith(Constraint):
    """No beginning of a text can break it. Searches place it as a last keyword."""

    ending: str

    fields = (
        Field(
            "ends_with",
            str,
            _parse,
            "The exact end of the text. A keyword inside it counts.",
            spellings=("ending_with", "must_end_with", "finishes_with"),
        ),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.ends_with:
            yield cls(request.ends_with)

    def violations(self, text: str) -> Iterator[Violation]:
        if not text.endswith(self.ending):
            yield Violation("ends_with", f"the text does not end with {self.ending!r}")

    def describe(self) -> str:
        return f"End with: {self.ending}"
