"""What a constraint is, and what more it must say for a search to enforce it token by token."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from keystitch.constraints.fields import Field
from keystitch.text.mentions import Span

if TYPE_CHECKING:
    from keystitch.requests.request import Request

CHARS_PER_WORD = 6.2


class Violation(NamedTuple):
    rule: str
    """The name of the rule that is broken. For a built-in constraint, that is usually its field."""
    message: str
    span: Span | None = None
    """The start and end of what must not be there, if the fault has a place."""


class Budget(NamedTuple):
    """An amount of text."""

    chars: float = 0
    words: float = 0
    sentences: float = 0

    @property
    def in_words(self) -> float:
        """About how many words fit into this much room. Models plan in words, and cannot count characters."""
        return min(self.words, self.chars / CHARS_PER_WORD)


NOTHING, UNLIMITED = Budget(), Budget(math.inf, math.inf, math.inf)


class Constraint(ABC):
    """A rule for a finished text. A subclass that has only `violations` works on every engine, and in `check`."""

    fields: ClassVar[tuple[Field, ...]] = ()
    """How users give a built-in constraint."""

    @classmethod
    def of(cls, request: "Request") -> Iterable[Self]:
        """Return the instances that a request's fields ask for. This is called once per request, for built-in ones."""
        return ()

    @abstractmethod
    def violations(self, text: str) -> Iterable[Violation]:
        """Return every way in which a finished text breaks the rule."""

    def describe(self) -> str:
        """Return a line for the prompt, or nothing where a model does better without one."""
        return ""

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        """Return a line that tells a model what to change in a text that has these violations."""
        return self.describe() or "; ".join(dict.fromkeys(violation.message for violation in violations))

    def contradiction(self) -> str | None:
        """Return why no text can keep this rule along with the rest of its request, if that is plain beforehand."""
        return None


class Incremental(Constraint):
    """A constraint that a search enforces while it writes.

    Its state is one integer, which starts at 0, so the states of a whole beam form a matrix. Each method is also given
    the text so far.
    """

    def advance(self, state: int, text: str, start: int) -> int | None:
        """Return the state now that `text[start:]` has been added, or None if no continuation can keep the rule.

        It must never refuse the beginning of a text that keeps the rule, however that text is cut into pieces.
        """
        return state

    def is_provisional(self, state: int) -> bool:
        """Return whether the text breaks the rule unless it goes on in a particular way, as `the` may into `theory`."""
        return False

    def needs(self, state: int, text: str) -> Budget:
        """Return the least that must still be written."""
        return NOTHING

    def room(self, state: int, text: str) -> Budget:
        """Return the most that may still be written."""
        return UNLIMITED


def outside_bounds(count: int, least: int, most: float, unit: str) -> list[Violation]:
    """Return the violation of `min_UNIT` or `max_UNIT`, if there is one."""
    if least <= count <= most:
        return []
    return [Violation(f"{'min' if count < least else 'max'}_{unit}", f"{count} {unit} is outside the bounds")]


class Bound(Incremental):
    """A constraint on length. The prompt states all of a request's bounds in one line, from their budgets."""

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        return "It is too short." if violations[0].rule.startswith("min_") else "It is too long."
