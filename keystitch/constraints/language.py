"""The language to write in. Its rules also count sentences and read numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.fields import Field, as_text, invalid
from keystitch.text.languages import language_name

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_HELP = "The language to write in, as a code such as de or pt-BR. Its rules count sentences and read numbers."


def _parse(value: Any, field: str) -> str:
    try:
        language_name(code := as_text(value, field))
    except ValueError as error:
        raise invalid(str(error)) from None
    return code


@dataclass(frozen=True)
class Language(Constraint):
    code: str

    fields = (Field("language", str, _parse, _HELP, "job"),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if code := request.settings.get("language"):
            yield cls(code)

    def violations(self, text: str) -> Iterable[Violation]:
        return ()

    def describe(self) -> str:
        return f"Write in {language_name(self.code)}."
