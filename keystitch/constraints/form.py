"""Whether a text is made of sentences, or is a phrase such as a headline or a title."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from keystitch.constraints.base import Incremental, Violation
from keystitch.constraints.fields import Field, as_text, invalid

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_HELP = "sentence (the default) or phrase. A phrase, such as a headline, is one line that gets no full stop."


def _parse(value: Any, field: str) -> str:
    if (form := as_text(value, field).lower()) not in ("sentence", "phrase"):
        raise invalid(f"form must be sentence or phrase, not {form[:40]!r}")
    return form


class PhraseForm(Incremental):
    fields = (Field("form", str, _parse, _HELP, "job"),)

    def __init__(self, dictated: tuple[str, ...]) -> None:
        self.dictated = dictated

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.is_phrase:
            yield cls(request.dictated)

    def violations(self, text: str) -> Iterator[Violation]:
        if "\n" in text:
            yield Violation("form", "a phrase has one line", (text.index("\n"), len(text)))
        elif text.endswith((".", "。")) and not text.endswith(self.dictated):
            yield Violation("form", "a phrase has no full stop", (len(text) - 1, len(text)))

    def correction(self, text: str, violations: Any) -> str:
        return "It must be one line, with no full stop."

    def advance(self, state: int, text: str, start: int) -> int | None:
        return None if "\n" in text[start:] else state
