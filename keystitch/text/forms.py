"""A request under the settings that hold for a whole job: other forms of its keywords, and further bans."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from keystitch.text import numbers
from keystitch.text.request import Request

#: The decode settings that change what a request asks for.
SETTINGS = {"avoid", "inflect", "capitalise", "grounded"}


@functools.lru_cache(maxsize=10_000)
def inflections(keyword: str) -> tuple[str, ...]:
    """The keyword, and then its other English forms. In a phrase the last word changes, unless it is a name."""
    import lemminflect

    head, space, last = keyword.rpartition(" ")
    if not last.islower():
        return (keyword,)
    lemmas = lemminflect.getAllLemmas(last)
    kinds = ["NOUN"] if head and "NOUN" in lemmas else lemmas  # `running shoes` is no verb
    tables = (lemminflect.getAllInflections(lemma, kind) for kind in kinds for lemma in lemmas[kind])
    forms = {form for table in tables for tagged in table.values() for form in tagged}
    return tuple(dict.fromkeys([keyword, *(head + space + form for form in sorted(forms))]))


def with_settings(request: Request, settings: Mapping[str, Any]) -> Request:
    keywords = request.keywords
    if settings.get("inflect"):
        keywords = tuple(tuple(dict.fromkeys(sum(map(inflections, choices), ()))) for choices in keywords)
    given = {word for choices in keywords for word in choices}
    if settings.get("capitalise"):
        capitals = ([word[0].upper() + word[1:] for word in choices if word[0].islower()] for choices in keywords)
        keywords = tuple(
            (*choices, *(word for word in more if word not in given))
            for choices, more in zip(keywords, capitals, strict=True)
        )
    added = frozenset(word for choices in keywords for word in choices) - given
    request = replace(request, keywords=keywords, capitalised=added, avoid=(*request.avoid, *settings.get("avoid", ())))
    if not settings.get("grounded"):
        return request
    passages = filter(None, [request.instruction, request.source, request.starts_with, request.ends_with])
    known = numbers.stated([*passages, *given, *map(" ".join, request.relations)])
    return replace(request, numbers=known, avoid=(*request.avoid, *numbers.unstated_words(known)))
