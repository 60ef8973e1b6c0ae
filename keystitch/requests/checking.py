"""Checking anyone's text against a request."""

import bisect
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from keystitch.constraints import JOB_FIELDS, ROW_FIELDS
from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.custom import load_constraints
from keystitch.constraints.fields import is_blank
from keystitch.errors import RowError, UsageError
from keystitch.requests.request import FIELDS, Request, check_spelling, parse_request
from keystitch.text import display
from keystitch.text.mentions import Span


class ReadText(NamedTuple):
    shown: str
    """The text as a reader sees it, trimmed and in NFC."""
    place: Callable[[Span | None], list[int] | None]
    """Turns a span of that into a span of the text as it was given."""


def read_text(cell: Any, *, html: bool) -> ReadText:
    text = "" if is_blank(cell) else str(cell)
    shown, offsets = display.shown_text(text) if html else (text, range(len(text) + 1))
    lead, body = len(shown) - len(shown.lstrip()), shown.strip()
    given: Sequence[int] = range(len(body) + 1)
    normal = given
    if not unicodedata.is_normalized("NFC", body):
        clusters = regex.findall(r"\X", body)
        given = [0, *itertools.accumulate(map(len, clusters))]
        normal = [0, *itertools.accumulate(len(unicodedata.normalize("NFC", cluster)) for cluster in clusters)]

    def place(span: Span | None) -> list[int] | None:
        return span and [offsets[lead + given[bisect.bisect_left(normal, at)]] for at in span]

    return ReadText(unicodedata.normalize("NFC", body), place)


def checkable(fields: Mapping[str, Any], settings: Mapping[str, Any], constraints: tuple[Constraint, ...]) -> Request:
    """Return the request in `fields`, or raise a `RowError` if no text can be checked against it."""
    if not is_blank(fields.get("relations")) and len(fields["relations"]):
        raise RowError("unsupported", "relations need a parser to judge them, so use `keystitch evaluate`")
    request = parse_request({**fields, "instruction": fields.get("instruction") or "-"}, 0).for_job(
        settings, constraints
    )
    if len(request.constraints) == 1:  # only the ban on control marks, which every request has
        raise RowError("invalid_request", "the request has no keywords, and no other constraint")
    return request


def verdict(request: Request, text: ReadText, further: Iterable[Violation] = ()) -> dict[str, Any]:
    """Return what `check` returns. `further` are violations that the caller has found in the text as it shows."""
    shown, place = text
    found = [{**one._asdict(), "span": place(one.span)} for one in (*request.violations(shown), *further)]
    if not shown:
        found = [{"rule": "text", "message": "there is no text", "span": None}]
    return {"satisfied": not found, "spans": list(map(place, request.locate(shown))), "violations": found}


def check(
    request: Mapping[str, Any] | Sequence[Any],
    text: str | None,
    *,
    constraints: Iterable[Constraint] = (),
    html: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Check `text` against `request`, which is a mapping of fields or just its list of keywords.

    `settings` are the constraints that hold for a whole job, such as `inflect=True`, and `constraints` are your own.
    With `html`, the text is checked as a browser shows it. No model is loaded, so `grounded` checks only numbers.

    Returns `satisfied`, the keywords' `spans`, and `violations`, each with its `rule`, `message` and `span`.
    """
    if isinstance(request, str) or not (isinstance(text, str) or is_blank(text)):
        raise UsageError('check takes a request and a text, as in check(["storm", "ferry"], "A storm hit the ferry.")')
    given = request if isinstance(request, Mapping) else {"keywords": request}
    check_spelling(given)
    fields = {name: given[name] for name in FIELDS if name in given}
    known = [name for name, field in JOB_FIELDS.items() if name != "avoid_file"]
    if unknown := [name for name in settings if name not in known]:
        advice = "It belongs in the request." if unknown[0] in ROW_FIELDS else f"It takes: {', '.join(known)}."
        raise UsageError(f"check has no setting {unknown[0]!r}. {advice}")
    try:
        parsed = {name: JOB_FIELDS[name].parse(value, name) for name, value in settings.items() if value}
        return verdict(checkable(fields, parsed, load_constraints(constraints)), read_text(text, html=html))
    except RowError as error:
        raise UsageError(str(error)) from None
