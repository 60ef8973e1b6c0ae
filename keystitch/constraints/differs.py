"""A text that must differ from others: from its row's other texts, or from one that a reviewer has rejected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keystitch.constraints.base import Constraint, Violation
from keystitch.text import likeness


@dataclass(frozen=True)
class Differs(Constraint):
    others: tuple[str, ...]
    note: str | None = None
    """What a reviewer wants changed in the last of them. That may be one word, so then any change will do."""

    def violations(self, text: str) -> Iterator[Violation]:
        own = likeness.words(text)
        for other in self.others:
            if text == other if self.note else likeness.are_alike(own, likeness.words(other)):
                yield Violation("differs", f"the text is nearly the same as {other[:80]!r}")
                return

    def describe(self) -> str:
        if self.note:
            return f"An editor rejected this text: {self.others[-1]}\nFollow the editor's note: {self.note}"
        return f"These are taken, so say something different: {' | '.join(self.others)}"

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        return "It is too much like an earlier text. Use other words."
