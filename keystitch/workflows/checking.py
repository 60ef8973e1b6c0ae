"""Checking files of texts against their requests, under the same rules as `generate`."""

import contextlib
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from keystitch.constraints.custom import load_constraints
from keystitch.errors import RowError, UsageError
from keystitch.files import texts
from keystitch.files.bans import read_bans
from keystitch.files.records import data_files
from keystitch.files.requests import Columns, standard_input_file
from keystitch.requests import checking
from keystitch.requests.request import read_field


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
    for name in files:
        summary = texts.finished_summary(name) if name != "-" else None
        stored = texts.job_settings(summary)
        rules = {**stored, **settings, "avoid": (*stored["avoid"], *bans)}
        with _paths(name) as paths:
            for row, text in texts.read_texts(paths, text_column, columns, summary):
                try:
                    if row.problem:
                        raise RowError("invalid_request", row.problem)
                    verdict = checking.verdict(row.fields, text, rules, constraints, html=html)
                except RowError as error:
                    problem = {"rule": error.code, "message": str(error), "span": None}
                    verdict = {"satisfied": False, "spans": None, "violations": [problem]}
                place = row.place.replace(paths[0], "standard input" if name == "-" else name, len(paths) == 1)
                yield {"id": row.fields["id"], "place": place, **verdict}
