"""Holding anyone's text to a request."""

import bisect
import itertools
import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import regex

from keystitch.errors import RowError, UsageError
from keystitch.text import forms, guarantee
from keystitch.text.guarantee import Span, Violation
from keystitch.text.request import FIELDS, Request, is_blank, misspelt_field, parse_request

_NO_CONSTRAINT = ("id", "order", "source", "reference", "instruction")


def locate_in_turn(request: Request, text: str) -> list[Span | None]:
    """For a text that is still being written: in a fixed order, a keyword counts only after all that come before it."""
    if not request.ordered:
        return guarantee.locate_request(request, text)
    spans: list[Span | None] = []
    for choices in request.keywords:
        start = (spans[-1][1] if spans[-1] else math.inf) if spans else 0
        found = guarantee.mentions(text, choices, request.capitalised)
        spans.append(min((span for span in found if span[0] >= start), key=lambda span: span[1], default=None))
    return spans


def figures(request: Request, text: str, spans: Sequence[Span | None]) -> list[Violation]:
    """What `no_figures` forbids: those outside the keywords and the edges that the request dictates."""
    start, end = request.starts_with or "", request.ends_with or ""
    edges = [(0, len(start) * text.startswith(start)), (len(text) - len(end) * text.endswith(end), len(text))]
    found = guarantee.spans_outside(guarantee.FIGURE, text, [*spans, *edges])
    return [Violation("no_figures", f"{text[slice(*span)]!r} is a figure", span) for span in itertools.islice(found, 1)]


def _places(text: str) -> Callable[[Span | None], list[int] | None]:
    """From a span of `text` trimmed and in NFC, to that of `text` as it is."""
    lead, body = len(text) - len(text.lstrip()), text.strip()
    if unicodedata.is_normalized("NFC", body):
        return lambda span: span and [lead + at for at in span]
    clusters = regex.findall(r"\X", body)
    given = [0, *itertools.accumulate(map(len, clusters))]
    normal = [0, *itertools.accumulate(len(unicodedata.normalize("NFC", cluster)) for cluster in clusters)]
    return lambda span: span and [lead + given[bisect.bisect_left(normal, at)] for at in span]


def _explained(request: Request, text: str, spans: Sequence[Span | None]) -> Iterator[Violation]:
    """Why each keyword has no span."""
    anywhere = guarantee.locate_request(replace(request, ordered=False), text)
    for choices, span, elsewhere in zip(request.keywords, spans, anywhere, strict=True):
        if span:
            continue
        if elsewhere:
            yield Violation("order", f"keyword {choices[0]!r} is out of order", elsewhere)
            continue
        near = (regex.search(rf"\w*{regex.escape(word)}\w*", text, regex.IGNORECASE) for word in choices)
        found = next((one for one in near if one and not guarantee.overlaps(one.span(), spans)), None)
        hint = f" (the text has {found[0]!r})" if found else ""
        yield Violation("keywords", f"keyword {choices[0]!r} is missing{hint}", found and found.span())


def verdict(fields: Mapping[str, Any], text: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Raises a `RowError` if `fields` are no request that a text can be held to."""
    if not is_blank(fields.get("relations")) and len(fields["relations"]):
        raise RowError("unsupported", "relations need a parser to judge them, so use `keystitch evaluate`")
    request = parse_request({**fields, "instruction": fields.get("instruction") or "-"}, 0)
    request = forms.with_settings(request, settings)
    constraints = (getattr(request, name) for name in FIELDS if name not in _NO_CONSTRAINT)
    if not any(constraints) and not (settings.get("grounded") or settings.get("no_figures")):
        raise RowError("invalid_request", "the request has no keywords, and no other constraint")
    if is_blank(text):
        nothing = {"rule": "text", "message": "there is no text", "span": None}
        return {"satisfied": False, "spans": [None] * len(request.keywords), "violations": [nothing]}
    normal, place = unicodedata.normalize("NFC", str(text)).strip(), _places(str(text))
    spans = guarantee.locate_request(request, normal)
    others = [one for one in guarantee.violations(request, normal, spans) if one.rule != "keywords" or one.span]
    if settings.get("no_figures"):
        others += figures(request, normal, spans)
    found = [{**one._asdict(), "span": place(one.span)} for one in (*_explained(request, normal, spans), *others)]
    return {"satisfied": not found, "spans": list(map(place, spans)), "violations": found}


def check(
    request: Mapping[str, Any] | Sequence[Any],
    text: str | None,
    *,
    inflect: bool = False,
    capitalise: bool = False,
    grounded: bool = False,
    no_figures: bool = False,
) -> dict[str, Any]:
    """Whether `text` keeps the guarantee for `request`, which is a mapping of fields or just its list of keywords.

    Gives `satisfied`, the keywords' `spans`, and `violations`, each with its `rule`, `message` and `span`.
    """
    if isinstance(request, str) or not (isinstance(text, str) or is_blank(text)):
        raise UsageError('check takes a request and a text, as in check(["storm", "ferry"], "A storm hit the ferry.")')
    fields = request if isinstance(request, Mapping) else {"keywords": request}
    for name in map(str, fields.keys() - set(FIELDS)):
        if meant := misspelt_field(name):
            raise UsageError(f"unknown field {name!r}. Did you mean {meant!r}?")
    settings = {"inflect": inflect, "capitalise": capitalise, "grounded": grounded, "no_figures": no_figures}
    try:
        return verdict(fields, text, settings)
    except RowError as error:
        raise UsageError(str(error)) from None
