"""The requests on which a challenger and the champion are compared."""

import heapq
import json
from collections.abc import Container, Iterator
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import spool
from keystitch.files.dataset import Dataset
from keystitch.workflows.series import FORMAT_VERSION, FROZEN, ROUND_TAG, Series

_HELD_OUT = "held-out.json"


def _named_requests(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with a name that depends on its content alone."""
    for row in spool.read(path):
        content = [row["reference"], row.get("source"), None if "keywords" in row else row.get("relations")]
        yield storage.fingerprint(content), row


def _write_sample(path: str, data: Dataset, count: int, without: Container[str] = ()) -> bool:
    fresh = (
        (name, json.dumps(row | {"id": name}))
        for name, row in _named_requests(data.requests("test"))
        if name not in without
    )
    if lines := dict(heapq.nsmallest(count, fresh)):
        storage.write_bytes(path, "".join(f"{line}\n" for line in lines.values()).encode())
    return bool(lines)


def held_out_sets(series: Series, number: int, data: Dataset, champion: Any) -> dict[str, str]:
    """The set that the first round froze, and what has been held out since the champion's round."""
    rows, sets = series.recipe.retrain.held_out_rows, {"frozen": series.path(FROZEN)}
    if not storage.exists(series.path(FROZEN)) and not _write_sample(series.path(FROZEN), data, rows):
        raise UsageError(f"none of the {data.manifest['kept']} sentences is held out. Raise retrain.held_out_share.")
    names = [name for name, _ in _named_requests(data.requests("test"))]
    storage.write_json(series.round_path(number, _HELD_OUT), {"format_version": FORMAT_VERSION, "requests": names})
    if champion is None:
        return sets
    known = {name for name, _ in _named_requests(series.path(FROZEN))}
    if storage.exists(earlier := series.round_path(int(champion.tags.get(ROUND_TAG, 0)), _HELD_OUT)):
        known.update(storage.read_versioned(earlier, FORMAT_VERSION)["requests"])
    new = series.round_path(number, "new.jsonl")
    return sets | ({"new": new} if _write_sample(new, data, rows, known) else {})
