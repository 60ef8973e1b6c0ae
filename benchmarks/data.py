"""Where the data under `../shared` lies, and how its requests are read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keystitch import storage
from keystitch.files.recipes import load_recipe
from keystitch.requests.request import Request, parse_request

_ROOT = Path(__file__).resolve().parents[1]
SHARED = _ROOT.parent / "shared/data"
CACHE = str(_ROOT / ".cache/benchmarks")
#: The held-out shards 0 to 43. The requests of `obw-test` are made from shard 44.
ONE_BILLION_WORD = str(SHARED / "news/one-billion-word")
E2E = str(SHARED / "e2e")
TREEBANK = str(SHARED / "ewt/*.conllu.xz")

Row = dict[str, Any]


def read_jsonl(path: str | Path) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_jsonl(path: str | Path, rows: Iterable[Row]) -> None:
    storage.write_bytes(str(path), "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def read_set(name: str) -> list[Row]:
    """Return every row of a set of requests, such as `e2e-dev`."""
    return read_jsonl(SHARED / f"benchmarks/{name}.jsonl")


def sample(name: str, split: str, most: int) -> list[Row]:
    """Return at most so many rows of a set, spread evenly over its even rows or its odd ones."""
    rows = read_set(name)[split == "odd" :: 2]
    count = min(most, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]


def parse(rows: Sequence[Row], settings: Mapping[str, Any] | None = None) -> list[Request]:
    """Return the rows' requests, with any constraints that a job's `decode` settings add to them."""
    requests = (parse_request(row, index, source_suffices=True) for index, row in enumerate(rows))
    return [request.for_job(settings or {}) for request in requests]


def decode_changes(settings: Sequence[str] | None, *, verify: bool = False) -> dict[str, Any]:
    """Return the `decode` settings that `--set` arguments state. A benchmark that scores every row does not verify."""
    return {"verify": verify} | load_recipe(None, settings or ()).decode.model_dump(mode="json", exclude_unset=True)
