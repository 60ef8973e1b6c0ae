"""Records from any supported file. Corpora, requests and outputs are all read through here."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.files.lines import COMPRESSED_SUFFIXES, decompressed, read_lines
from keystitch.files.tables import Header, Record, find_delimiter, read_delimited, read_workbook

Format = Literal["text", "json", "parquet", "delimited", "xlsx"]

MAX_NESTING = 20
MAX_JSON_ARRAY_BYTES = 256_000_000

_SUFFIXES: dict[str, Format] = {
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
    "csv": "delimited",
    "tsv": "delimited",
    "xlsx": "xlsx",
}


class _Number(float):
    """A JSON number that prints as it was typed, so that the keyword 3.50 does not become 3.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


_JSON = json.JSONDecoder(parse_float=_Number, strict=False)


def _suffix(path: str) -> str:
    name = storage.name(path).lower()
    return (name.rpartition(".")[0] if name.endswith(COMPRESSED_SUFFIXES) else name).rpartition(".")[2]


def detect_format(path: str, encoding: str | None = None, header: Header | None = None) -> Format:
    """By content where that is certain, then by name. With `header`, a text file that has one is a table."""
    with decompressed(path) as file:
        start = file.read(4)
    if start == b"PAR1":
        return "parquet"
    if start == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{path}: an old or password-protected Office file. Save it as xlsx or CSV.")
    if known := _SUFFIXES.get(_suffix(path)):
        return known
    if start == b"PK\3\4" and header:
        return "xlsx"
    top = list(itertools.islice((line for line in read_lines(path, encoding) if line.text.strip()), 5))
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(line.text for line in top)):
        return "json"
    return "delimited" if header and find_delimiter(top[:1], header) else "text"


def _too_deep(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not room or any(_too_deep(part, room - 1) for part in (value.values() if isinstance(value, dict) else value))


def _json_record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, problem="not a JSON object")
    if _too_deep(value):
        return Record(place, problem=f"nested more than {MAX_NESTING} deep")
    return Record(place, value)


def _json_line(place: str, text: str) -> Record:
    try:
        return _json_record(place, _JSON.decode(text))
    except RecursionError:
        return Record(place, problem=f"nested more than {MAX_NESTING} deep")
    except ValueError as error:
        return Record(place, problem=f"not valid JSON ({re.sub(r'line 1 | .char .*', '', first_line(error))})")


def _read_json_document(path: str, encoding: str | None) -> Iterator[Record]:
    parts, size = [], 0
    for line in read_lines(path, encoding, max_bytes=MAX_JSON_ARRAY_BYTES):
        size += len(line.text)
        if line.problem or size > MAX_JSON_ARRAY_BYTES:
            cause = line.problem or f"a JSON array may have {MAX_JSON_ARRAY_BYTES:,} bytes. Use JSON Lines."
            raise UsageError(f"{path}, line {line.number}: {cause}")
        parts.append(line.text)
    try:
        content = _JSON.decode("\n".join(parts))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path}: nested more than {MAX_NESTING} deep, or a number is too long") from error
    for number, value in enumerate(content if isinstance(content, list) else [content], 1):
        yield _json_record(f"item {number}", value)


def _read_json(path: str, encoding: str | None) -> Iterator[Record]:
    lines = (line for line in read_lines(path, encoding) if line.text.strip() or line.problem)
    top = list(itertools.islice(lines, 2))
    start = top[0].text.strip() if top else ""
    is_array = re.match(r"\[\s*(\{|\]?$)", start) or (_suffix(path) == "json" and not start.startswith("{"))
    if top and (is_array or start == "{"):
        yield from _read_json_document(path, encoding)
        return
    for number, text, problem in itertools.chain(top, lines):
        yield Record(f"line {number}", problem=problem) if problem else _json_line(f"line {number}", text)


def _read_parquet(path: str, header: Header) -> Iterator[Record]:
    try:
        with storage.reading(path) as file:
            table = pq.ParquetFile(file)
            header.check_header(table.schema_arrow.names, path)
            rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"row {number}", row)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the store has failed, not the file
            raise
        raise UsageError(f"{path}: not a readable Parquet file ({first_line(error)})") from error


def read_records(path: str, kind: Format, header: Header, encoding: str | None = None) -> Iterator[Record]:
    """The records of a file in any format but plain text, whose lines mean something else to each reader."""
    if kind == "json":
        return _read_json(path, encoding)
    if kind == "parquet":
        return _read_parquet(path, header)
    return read_workbook(path, header) if kind == "xlsx" else read_delimited(path, header, encoding)
