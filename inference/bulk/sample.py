"""Generating a few of a bulk job's rows, to see the text and to project the time."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keystitch.config.recipe import Recipe
from keystitch.errors import RowError, UsageError
from keystitch.files import outputs, spool
from keystitch.files.ledger import Entry, Text
from keystitch.files.requests import Columns, Row, find_requests
from keystitch.files.texts import read_cells
from keystitch.inference.bulk import update_job
from keystitch.inference.bulk.catalogue import Column
from keystitch.inference.bulk.export_catalogue import ExportCatalogue
from keystitch.inference.bulk.scan import scan_requests
from keystitch.inference.engines.loading import show_prompt
from keystitch.inference.rows import RowWriter
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.request import FIELDS, read_field
from keystitch.runtime import console

_EXPLAINED_ROWS, _EXPLAINED_CHARS = 3, 200
_SHOWN = ("id", "field", "text", "error", "error_code", "rejected_text", "warning")


class Sample(NamedTuple):
    rows: list[dict[str, Any]]
    total: int
    seconds: float
    """For all rows, in one process like this one."""
    cpu_seconds: float
    usage: dict[str, float]
    """A server's calls and tokens, for all rows."""


def _explained(row: Row) -> Iterator[str]:
    """How a row was understood. Quotes show where each keyword starts and ends."""
    yield f"{row.place} is read as"
    for name in FIELDS:
        try:
            value = read_field(row.fields, name)
        except RowError as error:
            yield f"  error: {error}"
            continue
        if value and name == "keywords":
            value = [choices if len(choices) > 1 else choices[0] for choices in value]
        if value is not None:
            shown = outputs.as_json(value)
            yield f"  {name}: {shown[:_EXPLAINED_CHARS]}{'…' * (len(shown) > _EXPLAINED_CHARS)}"
    if row.extra:
        yield f"  other columns: {', '.join(row.extra)}"
    if row.problem:
        yield f"  error: {row.problem}"


def _spread(count: int, total: int) -> set[int]:
    """Choose rows from all over the input, whose start is often unlike the rest."""
    count = min(count, total)
    return {(2 * index + 1) * total // (2 * count) for index in range(count)}


def sample(inputs: Sequence[str], count: int, decoding: GenerationConfig, recipe: Recipe, columns: Columns) -> Sample:
    with tempfile.TemporaryFile() as lines:
        total = scan_requests(find_requests(inputs), decoding.columns(columns), lines).rows
        lines.seek(0)
        for line in itertools.islice(lines, _EXPLAINED_ROWS):
            console.say("\n".join(_explained(Row(**spool.parse(line)))))
        chosen = _spread(count, total)
        lines.seek(0)
        requests = [Row(**spool.parse(line)) for position, line in enumerate(lines) if position in chosen]
    writer = RowWriter(decoding, recipe.generate.device, recipe.generate.batch_size)
    if not (before := writer.engine.usage):
        writer.write_all(requests[:1])  # a first row pays for tables that the others share
    started, cpu_started = time.perf_counter(), time.process_time()
    rows, scale = writer.write_all(requests), total / len(chosen)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    usage = {name: scale * (used - before[name]) for name, used in writer.engine.usage.items()}
    return Sample(rows, total, scale * seconds, scale * cpu_seconds, usage)


def _first_requests(catalogue: ExportCatalogue) -> Iterator[tuple[Column, Row]]:
    """Yield the first product's requests. A field's name stands in for its text, which is not written yet."""
    item, entry = next(catalogue.items()), Entry()
    for column in catalogue.columns:
        if (row := catalogue.request(item, entry, column)) and column.name == column.siblings[0]:
            yield column, row
        entry.texts[column.name] = Text({"text": f"[{column.name}]"}, original=str(item.row.cells.get(column.name, "")))


def field_prompts(
    inputs: Sequence[str], decoding: GenerationConfig, recipe: Recipe, columns: Columns
) -> Iterator[tuple[str, str]]:
    with update_job.opened_export(find_requests(inputs), "", recipe, decoding, columns) as catalogue:
        for column, row in _first_requests(catalogue):
            try:
                yield column.name, show_prompt(column.decoding, column.decoding.request(row))
            except RowError as error:
                raise UsageError(str(error)) from None


def sample_fields(
    inputs: Sequence[str], count: int, decoding: GenerationConfig, recipe: Recipe, columns: Columns
) -> Sample:
    """Run the whole job on a few products, in a scratch folder. The result has a row for each text."""
    with (
        update_job.opened_export(find_requests(inputs), "", recipe, decoding, columns) as catalogue,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for column, row in _first_requests(catalogue):
            console.say("\n".join(_explained(replace(row, place=f"{row.place}, {column.name}"))))
        chosen, few = _spread(count, total := len(catalogue.identities)), f"{scratch}/sample.jsonl"
        with open(few, "w", encoding="utf-8") as file:
            for item in (item for item in catalogue.items() if item.number in chosen):
                print(outputs.as_json(item.row.values | item.row.cells), file=file)
        summary = update_job.update(
            [few], f"{scratch}/out.jsonl", decoding, recipe, replace(columns, encoding=None), None
        )
        assert summary
        sheet = read_cells(f"{scratch}/{summary['review_sheet']}", "text", None)
        rows, scale = [{name: one.values[name] for name in _SHOWN} for one in sheet], total / len(chosen)
    usage = {name: scale * used for name, used in summary.get("usage", {}).items()}
    return Sample(rows, round(scale * len(rows)), scale * summary["seconds"], scale * summary["cpu_seconds"], usage)
