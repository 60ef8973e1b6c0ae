"""No number that the request does not state. A number is a value with its sign and its unit.

The same setting has the revision loop check a text's other claims, which takes a model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from keystitch.constraints.base import Incremental, Violation
from keystitch.constraints.fields import Field
from keystitch.text.numbers import Facts

if TYPE_CHECKING:
    from keystitch.requests.request import Request

CLAIM_CHECKER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
_HELP = (
    "Allow no number that the request does not state, and no claim that its facts do not support. "
    "Unset, it is on for a chat model, in the rows that have a source or a template."
)


@dataclass(frozen=True)
class Grounded(Incremental):
    """The state is 1 while the text has a number that only more characters can make right, such as `4` of `40`."""

    facts: Facts

    fields = (Field("grounded", bool | None, lambda value, _: bool(value), _HELP, "job"),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.settings.get("grounded"):
            passages = filter(None, [request.instruction, request.source, *request.dictated])
            yield cls(Facts([*passages, *map(" ".join, request.relations)], request.language))

    def violations(self, text: str) -> Iterator[Violation]:
        for span in self.facts.unsupported(text):
            yield Violation("grounded", f"the number {text[slice(*span)]} is not in the request", span)

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        return "It must have no number but those given."

    def advance(self, state: int, text: str, start: int) -> int | None:
        if not any(self.facts.unsupported(text)):
            return 0
        return None if self.facts.is_lost(text) else 1

    def is_provisional(self, state: int) -> bool:
        return state == 1
