"""Checking files of texts against their requests, under the same rules as `generate`."""

import contextlib
import itertools
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.custom import load_constraints
from keystitch.constraints.grounded import CLAIM_CHECKER
from keystitch.errors import RowError, UsageError
from keystitch.files import texts
from keystitch.files.bans import read_bans
from keystitch.files.records import data_files
from keystitch.files.requests import Columns, Row, standard_input_file
from keystitch.inference.revision.verifier import Verifier
from keystitch.requests import checking
from keystitch.requests.request import Request, read_field
from keystitch.text.mentions import overlaps

_BATCH = 64


@contextlib.contextmanager
def _paths(name: str) -> Iterator[list[str]]:
    if name != "-":
        yield data_files([name])
        return
    with standard_input_file() as copy:
        shutil.copyfileobj(sys.stdin.buffer, copy)
        copy.flush()
        yield [copy.name]


def _recipe_settings(name: str) -> dict[str, Any]:
    from keystitch.config.methods import CHAT_METHOD
    from keystitch.files.recipes import load_recipe

    recipe = load_recipe(name)
    return recipe.decode_changes(recipe.method if "method" in recipe.model_fields_set else CHAT_METHOD)


def _request(row: Row, rules: Mapping[str, Any], constraints: tuple[Constraint, ...]) -> Request | RowError:
    try:
        if row.problem:
            raise RowError("invalid_request", row.problem)
        request = checking.checkable(row.fields, rules, constraints)
    except RowError as error:
        return error
    return (
        replace(request, template_facts=row.template_facts(rules.get("template"))) if rules.get("template") else request
    )


def _verdict(
    request: Request | RowError, text: checking.ReadText, claims: Iterator[Violation | None]
) -> dict[str, Any]:
    if isinstance(request, RowError):
        problem = {"rule": request.code, "message": str(request), "span": None}
        return {"satisfied": False, "spans": None, "violations": [problem]}
    claim = next(claims)
    # A clause that fails for its number is reported once, as that number.
    is_number = claim and any(
        one.rule == "grounded" and overlaps(one.span, [claim.span])
        for one in request.violations(text.shown)
        if one.span
    )
    return checking.verdict(request, text, [claim] if claim and not is_number else [])


def check_files(
    files: Iterable[str],
    text_column: str,
    columns: Columns,
    settings: Mapping[str, Any],
    *,
    recipe: str | None = None,
    html: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield each row's verdict, with its `id` and `place`. An output of `generate` also keeps the rules of its job."""
    settings = {**(_recipe_settings(recipe) if recipe else {}), **settings}
    instruction = {"instruction": settings["instruction"]} if settings.get("instruction") else {}
    columns = replace(columns, template=settings.get("template"), defaults={**instruction, **columns.defaults})
    try:
        read_field(columns.defaults, "keywords")
    except RowError as error:
        raise UsageError(str(error)) from None
    constraints = load_constraints(settings.get("constraints", ()))
    bans = [*settings.get("avoid", ()), *read_bans((), settings.get("avoid_file", ()), columns.encoding)]
    verifier = Verifier(settings.get("claim_checker", CLAIM_CHECKER), is_on=bool(settings.get("grounded")))
    for name in files:
        summary = texts.finished_summary(name) if name != "-" else None
        stored = texts.job_settings(summary)
        rules = {**stored, **settings, "avoid": (*stored["avoid"], *bans)}
        with _paths(name) as paths:
            rows = texts.read_texts(paths, text_column, columns, summary)
            while batch := list(itertools.islice(rows, _BATCH)):
                read = [(_request(row, rules, constraints), checking.read_text(text, html=html)) for row, text in batch]
                pairs = [(request, text.shown) for request, text in read if isinstance(request, Request)]
                claims = iter(verifier.claims(pairs))
                for (row, _), (request, text) in zip(batch, read, strict=True):
                    place = row.place.replace(paths[0], "standard input" if name == "-" else name, len(paths) == 1)
                    yield {"id": row.fields["id"], "place": place, **_verdict(request, text, claims)}
