"""Keywords: each must stand in the text as a whole word, in a span of its own."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import regex

from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.fields import Field, as_list, as_phrases, as_text, invalid, switch
from keystitch.text import mentions

if TYPE_CHECKING:
    from keystitch.requests.request import Request

MAX_ALTERNATIVES = 32


def _parse_keywords(value: Any, field: str) -> mentions.Keywords:
    entries = [as_phrases(entry, field, MAX_ALTERNATIVES) for entry in as_list(value, field, mentions.MAX_KEYWORDS)]
    if not all(entries):
        raise invalid("keywords has an empty list of alternatives")
    return tuple(tuple(dict.fromkeys(forms)) for forms in entries)


def _parse_order(value: Any, field: str) -> str:
    order = as_text(value, field).lower()
    if order not in ("fixed", "free"):
        raise invalid(f"order must be fixed or free, not {order[:40]!r}. (`--column order=` passes the column on.)")
    return order


@functools.lru_cache(maxsize=10_000)
def inflections(keyword: str) -> tuple[str, ...]:
    """Return the keyword, and then its other English forms. In a phrase the last word changes, unless it is a name."""
    import lemminflect

    head, space, last = keyword.rpartition(" ")
    if not last.islower():
        return (keyword,)
    lemmas = lemminflect.getAllLemmas(last)
    kinds = ["NOUN"] if head and "NOUN" in lemmas else lemmas  # `running shoes` is no verb
    tables = (lemminflect.getAllInflections(lemma, kind) for kind in kinds for lemma in lemmas[kind])
    forms = {form for table in tables for tagged in table.values() for form in tagged}
    return tuple(dict.fromkeys([keyword, *(head + space + form for form in sorted(forms))]))


def with_forms(keywords: mentions.Keywords, settings: Mapping[str, Any]) -> tuple[mentions.Keywords, frozenset[str]]:
    """Return the keywords with the further forms that a job allows, and those forms that must open a sentence."""
    if settings.get("inflect"):
        keywords = tuple(tuple(dict.fromkeys(sum(map(inflections, forms), ()))) for forms in keywords)
    given = {form for forms in keywords for form in forms}
    if settings.get("capitalise"):
        capitals = ([form[0].upper() + form[1:] for form in forms if form[0].islower()] for forms in keywords)
        keywords = tuple(
            (*forms, *(form for form in more if form not in given))
            for forms, more in zip(keywords, capitals, strict=True)
        )
    return keywords, frozenset(form for forms in keywords for form in forms) - given


@dataclass(frozen=True)
class Keywords(Constraint):
    """Searches treat keywords apart from other constraints, since they own spans and have token paths."""

    request: "Request"

    fields = (
        Field(
            "keywords",
            list[list[str]],
            _parse_keywords,
            "Words and phrases that the text must have. A list in the place of one means any one of its entries.",
            spellings=("required_keywords", "required_phrases", "must_include", "include_words"),
        ),
        Field("order", str, _parse_order, "Whether the keywords keep their order: fixed (the default) or free."),
        switch("inflect", "A keyword may take any of its English forms."),
        switch("capitalise", "A keyword may take a capital at the start of a sentence."),
    )

    @classmethod
    def of(cls, request: "Request") -> Iterator[Self]:
        if request.keywords:
            yield cls(request)

    def violations(self, text: str) -> Iterator[Violation]:
        if all(spans := self.request.locate(text)):
            return
        anywhere = replace(self.request, ordered=False).locate(text)
        for forms, span, elsewhere in zip(self.request.keywords, spans, anywhere, strict=True):
            if span:
                continue
            if elsewhere:
                yield Violation("order", f"keyword {forms[0]!r} is out of order", elsewhere)
                continue
            near = (regex.search(rf"\w{{0,40}}{regex.escape(form)}\w*", text, regex.IGNORECASE) for form in forms)
            found = next((one for one in near if one and not mentions.overlaps(one.span(), spans)), None)
            hint = f" (the text has {found[0]!r})" if found else ""
            yield Violation("keywords", f"keyword {forms[0]!r} is missing{hint}", found and found.span())

    def describe(self) -> str:
        """A fixed order is not named. The search sees to it, and a small model would copy the list."""
        own = self.request.keywords[: self.request.own_keywords]
        return f"Use these words: {', '.join(forms[0] for forms in own)}" if own else ""

    def correction(self, text: str, violations: Sequence[Violation]) -> str:
        spans = replace(self.request, ordered=False).locate(text)
        missing = [forms[0] for forms, span in zip(self.request.keywords, spans, strict=True) if not span]
        lines = [f"It lacks these exact words: {', '.join(missing)}"] if missing else []
        if self.request.ordered and len(spans) > 1:
            lines.append("The words must come in the order given.")
        return "\n".join(lines)
