"""The language to write in. Its rules also count sentences and read numbers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from keystitch.constraints.base import NOTHING, Constraint, Violation
from keystitch.constraints.fields import Field, as_text, invalid
from keystitch.text.languages import base_language, language_name

if TYPE_CHECKING:
    from keystitch.requests.request import Request

_SENTENCE_WORDS = 30
_HELP = "The language to write in, as a code such as de or pt-BR. Its rules count sentences and read numbers."


def _parse(value: Any, field: str) -> str:
    try:
        language_name(code := as_text(value, field))
    except ValueError as error:
        raise invalid(str(error)) from None
    return code


@dataclass(frozen=True)
class Language(Constraint):
    request: "Request"

    fields = (Field("language", str, _parse, _HELP, "job"),)

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.settings.get("language"):
            yield cls(request)

    def violations(self, text: str) -> Iterable[Violation]:
        return ()

    def describe(self) -> str:
        """A small model that writes from facts in another language makes most of its mistakes in lists of features."""
        request, name = self.request, language_name(self.request.language)
        if not request.facts or request.is_phrase or base_language(request.language) == "en":
            return f"Write in {name}."
        is_short = request.most.in_words <= _SENTENCE_WORDS and request.least == NOTHING
        form = "one plain, complete sentence" if is_short else "plain, complete sentences"
        return f"Write in {name}. Write {form}, in everyday {name} words."
