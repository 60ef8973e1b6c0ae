"""A teacher's answers, sorted into the student's corpus and the rows on which the two are compared."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator
from typing import Any, NotRequired

import pyarrow.parquet as pq
from typing_extensions import TypedDict

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, summaries
from keystitch.pipelines.splits import canonical
from keystitch.requests.request import FIELDS

FORMAT_VERSION = 1
RECEIPT, CORPUS, REQUESTS, TEACHER = "selection.json", "corpus.jsonl", "held-out.jsonl", "held-out.teacher.jsonl"
_MOST_HELD_OUT = 0.2

Row = dict[str, Any]


class Selection(TypedDict):
    """`selection.json`, which is written last."""

    format_version: int
    fingerprint: str
    read: int
    """Texts, and rows that have none."""
    kept: int
    dropped: dict[str, int]
    """By reason, so that `read` is `kept` and all of these."""
    held_out_rows: int
    has_references: bool
    """Whether the held-out requests came with any. Otherwise the teacher's texts stand in."""
    bytes: dict[str, int]
    checksums: NotRequired[dict[str, str]]


def _rows(folder: str, summary: summaries.Summary) -> Iterator[Row]:
    """Without the user's own columns, which may have the name of a field."""
    names = [
        *(name for name in FIELDS if name in summary["fields"]),
        "text",
        "spans",
        "candidates",
        "error",
        "error_code",
    ]
    for path in storage.expand([folder]):
        with storage.reading(path) as file:
            for batch in pq.ParquetFile(file).iter_batches(1024, columns=names):
                yield from batch.to_pylist()


def _digest(content: Any) -> bytes:
    return hashlib.blake2b(outputs.as_json(content).encode(), digest_size=8).digest()


def _key(row: Row, seed: int) -> bytes:
    """Rows whose prompts would be the same to a reader are held out together."""
    keywords = sorted(canonical(" ".join(choices)) for choices in row.get("keywords") or [])
    return _digest([seed, *(canonical(row.get(name) or "") for name in ("instruction", "source")), keywords])


def _is_answerable(row: Row) -> bool:
    """A row that the teacher failed may be held out like any other, unless no model could answer it."""
    return row["error_code"] not in ("invalid_request", "unsatisfiable")


def _answers(row: Row) -> list[Row]:
    return [] if row["text"] is None else row["candidates"] or [row]


def _held_out_keys(folder: str, summary: summaries.Summary, most: int, seed: int) -> set[bytes]:
    keys = {_key(row, seed) for row in filter(_is_answerable, _rows(folder, summary))}
    if (count := min(most, int(_MOST_HELD_OUT * len(keys)))) < 1:
        cause = f" The first that failed is {summary['first_error']}" if summary["failed"] else ""
        raise UsageError(f"{len(keys)} distinct, valid requests are too few to learn from and to hold some out.{cause}")
    return set(heapq.nsmallest(count, keys))


def _example(row: Row, text: str, spans: list[list[int]]) -> Row:
    """The form in which a keyword was written becomes one of its alternatives."""
    found = (text[start:end] for start, end in spans)
    keywords = [
        choices if form in choices else [choices[0], form]
        for choices, form in zip(row.get("keywords") or [], found, strict=True)
    ]
    return {name: row.get(name) for name in ("instruction", "source", "order")} | {"keywords": keywords, "text": text}


def _write_lines(path: str, rows: Iterator[Row] | list[Row]) -> None:
    with storage.writing(path) as file:
        for row in rows:
            stated = {name: value for name, value in row.items() if value is not None or name == "text"}
            file.write(outputs.as_json(stated).encode() + b"\n")


def _is_current(folder: str, stamp: str) -> Selection | None:
    if not storage.exists(path := storage.join(folder, RECEIPT)):
        return None
    kept = storage.read_record(path, Selection, FORMAT_VERSION)
    checksums = kept.get("checksums", {})
    damage = (
        storage.damage(storage.join(folder, name), size, checksums.get(name)) for name, size in kept["bytes"].items()
    )
    return kept if kept["fingerprint"] == stamp and not any(damage) else None


def select(answers: str, summary: summaries.Summary, folder: str, held_out_rows: int, seed: int) -> Selection:
    """Write the corpus and the held-out rows into `folder`, unless they are there already."""
    stamp = storage.fingerprint([summary, held_out_rows, seed])
    if selection := _is_current(folder, stamp):
        return selection
    storage.remove(storage.join(folder, RECEIPT))
    keys, held_out = _held_out_keys(answers, summary, held_out_rows, seed), dict[bytes, Row]()
    for row in filter(_is_answerable, _rows(answers, summary)):
        if (key := _key(row, seed)) in keys:
            held_out.setdefault(key, row)
    rows = list(held_out.values())
    texts = (text for row in rows for text in (*(one["text"] for one in _answers(row)), *(row.get("reference") or ())))
    counts, seen, tested = Counter[str](), set[bytes](), {_digest(canonical(text)) for text in texts}

    def examples() -> Iterator[Row]:
        for row in _rows(answers, summary):
            counts["failed"] += row["text"] is None
            for one in _answers(row):
                text = _digest(canonical(one["text"]))
                is_held_out = text in tested or _key(row, seed) in keys
                fate = "held_out" if is_held_out else "repeated" if text in seen else "kept"
                counts[fate] += 1
                if fate == "kept":
                    seen.add(text)
                    yield _example(row, one["text"], one["spans"])

    _write_lines(storage.join(folder, CORPUS), examples())
    if not counts["kept"]:
        raise UsageError(f"the teacher left no text to learn from. The first failure is {summary['first_error']}")
    has_references = any(row.get("reference") for row in rows)
    requests = [
        {name: row[name] for name in FIELDS if row.get(name) is not None}
        | ({} if has_references else {"reference": row["text"]})
        for row in rows
    ]
    _write_lines(storage.join(folder, REQUESTS), requests)
    _write_lines(storage.join(folder, TEACHER), rows)
    selection = Selection(
        format_version=FORMAT_VERSION,
        fingerprint=stamp,
        read=counts.total(),
        kept=counts["kept"],
        dropped={reason: counts[reason] for reason in ("failed", "repeated", "held_out")},
        held_out_rows=len(rows),
        has_references=has_references,
        bytes={name: storage.size(storage.join(folder, name)) for name in (CORPUS, REQUESTS, TEACHER)},
        checksums={name: storage.checksum(storage.join(folder, name)) for name in (CORPUS, REQUESTS, TEACHER)},
    )
    storage.write_json(storage.join(folder, RECEIPT), selection)
    return selection
