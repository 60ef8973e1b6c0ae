"""The language to write in. Its rules also count sentences and read numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.fields import Field, as_text, invalid
from keystitch.text.languages import base_language, language_name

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
    from_facts: bool
    """Whether sentences are to be written from facts, which may be in another language."""

    fields = (Field("language", str, _parse, _HELP, "job"),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if code := request.settings.get("language"):
            yield cls(code, bool(request.facts) and not request.is_phrase)

    def violations(self, text: str) -> Iterable[Violation]:
        return ()

    def describe(self) -> str:
        """A small model that translates as it writes makes most of its mistakes in long lists of features."""
        plainly = self.from_facts and base_language(self.code) != "en"
        return f"Write in {language_name(self.code)}." + " Use short, complete sentences and everyday words." * plainly
