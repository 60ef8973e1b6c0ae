"""The requests on which a challenger and the champion are compared."""

import heapq
import itertools
import json
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import dataset, spool
from keystitch.files.dataset import Dataset
from keystitch.pipelines.job import PARTS
from keystitch.pipelines.splits import Ledger, canonical, text_hash
from keystitch.text import pairs
from keystitch.workflows.series import DATA, FORMAT_VERSION, FROZEN, LEDGER, ROUND_TAG, Series

_HELD_OUT = "held-out.json"


def _references(row: dict[str, Any]) -> list[str]:
    return [row["reference"]] if isinstance(row["reference"], str) else list(row["reference"])


def _text_of(pair: pairs.Pair) -> str:
    """Put a training text together again from a pair. Of a text's staged pairs, only the last gives all of it."""
    source, target = pair
    if pairs.PRED in source:
        target = (*source[: source.index(pairs.PRED)][-1:], *target)
    keywords = {slot: before.text for before, slot in itertools.pairwise(source) if slot in pairs.SLOTS[1:]}
    return "".join(keywords.get(piece, piece.text) for piece in target)


def _used_texts(series: Series) -> Iterator[tuple[str, str]]:
    """Yield the texts in the series' folder with their splits. A text's last split is the one that it must keep."""
    folders = (series.path(DATA, PARTS, name) for name in storage.children(series.path(DATA, PARTS)))
    parts = [Dataset.open(folder) for folder in folders if storage.exists(storage.join(folder, dataset.MANIFEST))]
    parts = [part for part in parts if not part.damage()]
    for split in dataset.HELD_OUT:
        rows = (row for part in parts for row in spool.read(part.requests(split)))
        yield from ((text, split) for row in rows for text in _references(row))
    groups = (group for part in parts for group in part.row_groups("train"))
    yield from ((_text_of(pair), "train") for group in groups for pair in dataset.read_pairs(group))
    if storage.exists(series.path(FROZEN)):
        yield from ((text, "test") for row in spool.read(series.path(FROZEN)) for text in _references(row))


def ledger_of(series: Series) -> Ledger:
    """Return the series' ledger. A series that began without one gets it from its data sets and its frozen set."""
    settings, seed = series.recipe.retrain, series.recipe.seed
    ledger = Ledger(series.path(LEDGER), settings.held_out_share, settings.held_out_rows)
    if not storage.exists(ledger.path):
        known = {text_hash(text, seed): dataset.SPLITS.index(split) for text, split in _used_texts(series)}
        texts = np.array(list(known), np.int64)
        ledger.write(texts, texts, np.array(list(known.values()), np.int64))
    return ledger


def _named_requests(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with a name that depends on its content alone."""
    for row in spool.read(path):
        content = [row["reference"], row.get("source"), None if "keywords" in row else row.get("relations")]
        yield storage.fingerprint(content), row


def _write_sample(path: str, data: Dataset, count: int, without: Container[str] = ()) -> bool:
    """Take one request for each text, since copies of a text would pass for independent evidence."""
    requests = list(_named_requests(data.requests("test")))
    used = {canonical(_references(row)[0]) for name, row in requests if name in without}
    fresh = {canonical(_references(row)[0]): (name, json.dumps(row | {"id": name})) for name, row in requests}
    if lines := dict(heapq.nsmallest(count, (entry for text, entry in fresh.items() if text not in used))):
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
