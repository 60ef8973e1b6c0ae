"""Checking anyone's text against a request."""

import bisect
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import regex

from keystitch.constraints import JOB_FIELDS, ROW_FIELDS
from keystitch.constraints.base import Constraint
from keystitch.constraints.custom import load_constraints
from keystitch.constraints.fields import is_blank
from keystitch.errors import RowError, UsageError
from keystitch.requests.request import check_spelling, parse_request
from keystitch.text import display
from keystitch.text.mentions import Span


def _as_read(text: str, *, html: bool) -> tuple[str, Callable[[Span | None], list[int] | None]]:
    """Return the text as a reader sees it, trimmed and in NFC, and a function from its spans to those of `text`."""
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

    return unicodedata.normalize("NFC", body), place


def verdict(
    fields: Mapping[str, Any],
    text: Any,
    settings: Mapping[str, Any],
    constraints: tuple[Constraint, ...] = (),
    *,
    html: bool = False,
) -> dict[str, Any]:
    """Return what `check` returns. Raises a `RowError` if `fields` are not a request with a constraint."""
    if not is_blank(fields.get("relations")) and len(fields["relations"]):
        raise RowError("unsupported", "relations need a parser to judge them, so use `keystitch evaluate`")
    request = parse_request({**fields, "instruction": fields.get("instruction") or "-"}, 0)
    request = request.for_job(settings, constraints)
    if len(request.constraints) == 1:  # only the ban on control marks, which every request has
        raise RowError("invalid_request", "the request has no keywords, and no other constraint")
    shown, place = _as_read("" if is_blank(text) else str(text), html=html)
    found = [{**violation._asdict(), "span": place(violation.span)} for violation in request.violations(shown)]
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
    With `html`, the text is checked as a browser shows it.

    Returns `satisfied`, the keywords' `spans`, and `violations`, each with its `rule`, `message` and `span`.
    """
    if isinstance(request, str) or not (isinstance(text, str) or is_blank(text)):
        raise UsageError('check takes a request and a text, as in check(["storm", "ferry"], "A storm hit the ferry.")')
    fields = request if isinstance(request, Mapping) else {"keywords": request}
    check_spelling(fields)
    known = [name for name, field in JOB_FIELDS.items() if name != "avoid_file"]
    if unknown := [name for name in settings if name not in known]:
        advice = "It belongs in the request." if unknown[0] in ROW_FIELDS else f"It takes: {', '.join(known)}."
        raise UsageError(f"check has no setting {unknown[0]!r}. {advice}")
    try:
        parsed = {name: JOB_FIELDS[name].parse(value, name) for name, value in settings.items() if value}
        return verdict(fields, text, parsed, load_constraints(constraints), html=html)
    except RowError as error:
        raise UsageError(str(error)) from None
