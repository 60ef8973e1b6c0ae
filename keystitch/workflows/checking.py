"""Checking files of texts against their requests, under the same rules as `generate`."""

import contextlib
import itertools
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from keystitch.constraints.base import Constraint, Violation
from keystitch.constraints.custom import load_constraints
from keystitch.constraints.grounded import CLAIM_CHECKER
from keystitch.errors import RowError, UsageError
from keystitch.files import notices, texts
from keystitch.files.bans import read_bans
from keystitch.files.records import data_files
from keystitch.files.requests import Columns, Row, standard_input_file
from keystitch.inference.revision.verifier import Verifier
from keystitch.requests import checking
from keystitch.requests.request import Request, read_field
from keystitch.text.mentions import overlaps

if TYPE_CHECKING:
    from keystitch.config.fields import FieldSettings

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


def _recipe_settings(name: str) -> tuple[dict[str, Any], Mapping[str, "FieldSettings"]]:
    """Return the recipe's decode settings and its fields."""
    from keystitch.config.methods import CHAT_METHOD
    from keystitch.files.recipes import load_recipe

    recipe = load_recipe(name)
    return recipe.decode_changes(recipe.method if "method" in recipe.model_fields_set else CHAT_METHOD), recipe.fields


def _request(row: Row, rules: Mapping[str, Any], constraints: tuple[Constraint, ...]) -> Request | RowError:
    try:
        if row.problem:
            raise RowError("invalid_request", row.problem)
        request = checking.checkable(row.fields, rules, constraints)
    except RowError as error:
        return error
    request = replace(request, template_facts=row.template_facts(rules.get("template")), unlike=tuple(row.unlike))
    return request.for_job(rules, constraints) if row.unlike else request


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


class _Cell(NamedTuple):
    row: Row
    text: Any
    rules: Mapping[str, Any]
    is_html: bool = False
    field: str | None = None


def _field_cells(
    paths: list[str], fields: Mapping[str, "FieldSettings"], columns: Columns, rules: Mapping[str, Any], shown: str
) -> Iterator[_Cell]:
    """Yield the cells that `generate` would fill. As there, a text is checked against its facts by default."""
    from keystitch.files.exports import Export, check_options

    with contextlib.closing(Export(paths, fields, check_options(columns), shown)) as export:
        if lacking := [one.name for one in export.columns if one.name not in export.names]:
            if len(lacking) == len(export.columns):
                raise UsageError(f"{export.place}: has none of the recipe's fields ({', '.join(lacking[:5])})")
            notices.warn(f"{export.place}: has no column {', '.join(lacking)}")
        for product in export.products():
            for one in (one for one in export.columns if one.name not in lacking):
                problem = product.problem([*one.reads, one.name])
                if not (row := one.row(product.cells, product.position, product.place)):
                    if not problem:
                        continue
                    row = Row(product.position, {}, {}, product.place)
                before = (
                    other.name for other in export.columns[: export.columns.index(one)] if other.field == one.field
                )
                row.unlike = [str(product.cells[name]) for name in before if name in product.cells]
                row.fields["id"], row.problem = product.label, problem or row.problem
                own = {**rules, **one.decode_changes}
                if own.get("grounded") is None:
                    own["grounded"] = own.get("verify", True) and bool(row.facts or row.fields.get("source"))
                yield _Cell(row, product.cells.get(one.name), own, one.name in export.html_columns, one.name)


def check_files(
    files: Iterable[str],
    text_column: str,
    columns: Columns,
    settings: Mapping[str, Any],
    *,
    recipe: str | None = None,
    html: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield each text's verdict, with its `id` and `place`. An output of `generate` also keeps the rules of its job.

    With a recipe that has `fields`, the texts are in their columns, and a verdict also names its `field`.
    """
    stated, fields = _recipe_settings(recipe) if recipe else ({}, {})
    settings = {**stated, **settings}
    instruction = {"instruction": settings["instruction"]} if settings.get("instruction") else {}
    columns = replace(columns, template=settings.get("template"), defaults={**instruction, **columns.defaults})
    try:
        read_field(columns.defaults, "keywords")
    except RowError as error:
        raise UsageError(str(error)) from None
    if fields and text_column != "text":
        raise UsageError("--text-column is for one text a row. The recipe's `fields` name the columns to check.")
    constraints = load_constraints(settings.get("constraints", ()))
    bans = [*settings.get("avoid", ()), *read_bans((), settings.get("avoid_file", ()), columns.encoding)]
    verifier = Verifier(settings.get("claim_checker", CLAIM_CHECKER), is_on=bool(settings.get("grounded") or fields))
    for name in files:
        summary = texts.finished_summary(name) if name != "-" else None
        if summary and "review_sheet" in summary and not fields:
            raise UsageError(f"{name}: was filled from a recipe's `fields`. Name that recipe with --recipe.")
        stored = texts.job_settings(None if fields else summary)
        rules = {**stored, **settings, "avoid": (*stored["avoid"], *bans)}
        with _paths(name) as paths:
            rows = () if fields else texts.read_texts(paths, text_column, columns, summary)
            cells: Iterator[_Cell] = (_Cell(*pair, rules) for pair in rows)
            if fields:
                cells = _field_cells(paths, fields, columns, rules, "standard input" * (name == "-"))
            while batch := list(itertools.islice(cells, _BATCH)):
                requests = [_request(cell.row, cell.rules, constraints) for cell in batch]
                read = [checking.read_text(cell.text, html=html or cell.is_html) for cell in batch]
                pairs = [
                    (one, text.shown) for one, text in zip(requests, read, strict=True) if isinstance(one, Request)
                ]
                claims = iter(verifier.claims(pairs))
                for (row, _, _, _, field), request, text in zip(batch, requests, read, strict=True):
                    place = row.place.replace(paths[0], "standard input" if name == "-" else name, len(paths) == 1)
                    where = {"place": f"{place}, {field}", "field": field} if field else {"place": place}
                    yield {"id": row.fields["id"], **where, **_verdict(request, text, claims)}
