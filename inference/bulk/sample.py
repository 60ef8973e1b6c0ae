"""Generating a few of a bulk job's rows, to see the text and to project the time."""

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keystitch.config.generate import GenerateSettings
from keystitch.errors import RowError
from keystitch.files import outputs, spool
from keystitch.files.requests import Columns, Row, find_requests
from keystitch.inference.bulk.scan import scan_requests
from keystitch.inference.rows import RowWriter
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.request import FIELDS, read_field
from keystitch.runtime import console

_EXPLAINED_ROWS, _EXPLAINED_CHARS = 3, 200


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


def sample(
    inputs: Sequence[str], count: int, decoding: GenerationConfig, settings: GenerateSettings, columns: Columns
) -> Sample:
    """The rows are spread evenly over the input, whose start is often unlike the rest."""
    with tempfile.TemporaryFile() as lines:
        total = scan_requests(find_requests(inputs), decoding.columns(columns), lines).rows
        lines.seek(0)
        for line in itertools.islice(lines, _EXPLAINED_ROWS):
            console.say("\n".join(_explained(Row(**spool.parse(line)))))
        count = min(count, total)
        chosen = {(2 * index + 1) * total // (2 * count) for index in range(count)}
        lines.seek(0)
        requests = [Row(**spool.parse(line)) for position, line in enumerate(lines) if position in chosen]
    writer = RowWriter(decoding, settings.device, settings.batch_size)
    if not (before := writer.engine.usage):
        writer.write_all(requests[:1])  # a first row pays for tables that the others share
    started, cpu_started = time.perf_counter(), time.process_time()
    rows, scale = writer.write_all(requests), total / count
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    usage = {name: scale * (used - before[name]) for name, used in writer.engine.usage.items()}
    return Sample(rows, total, scale * seconds, scale * cpu_seconds, usage)
