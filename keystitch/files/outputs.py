"""Output rows as Parquet, JSON Lines, CSV, TSV, xlsx or text."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.constraints.fields import is_blank
from keystitch.errors import RowError, UsageError
from keystitch.files import delta, reviews, sheets, spool
from keystitch.files.cells import join_cell, split_bans, split_keywords
from keystitch.files.ledger import encodable
from keystitch.requests.request import FIELDS, read_field

FORMAT_VERSION = 1
SUFFIXES = (".jsonl", ".csv", ".tsv", ".txt", ".xlsx", ".parquet")
#: In a passed column's metadata: its format in a workbook, and its header where that was blank or repeated.
NUMBER_FORMAT, HEADER = b"number_format", b"header"

_TEXTS = pa.list_(pa.string())
_SPANS = pa.list_(pa.list_(pa.int32()))
_TRIPLE = dict.fromkeys(("head", "label", "dependent"), pa.string())
RELATION_FIELDS = {
    "required_words": pa.list_(_TEXTS),
    "relations_met": pa.list_(pa.struct(_TRIPLE | dict.fromkeys(("p_trans", "p_type"), pa.float64()))),
    "relations_unmet": pa.list_(pa.struct(_TRIPLE | {"reason": pa.string()})),
}
_ARROW_TYPES = {int: pa.int32(), str: pa.string(), list[str]: _TEXTS, list[list[str]]: pa.list_(_TEXTS)}
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        **{name: _ARROW_TYPES[field.type] for name, field in FIELDS.items()},
        "text": pa.string(),
        "spans": _SPANS,
        "score": pa.float64(),
        "error": pa.string(),
        "error_code": pa.string(),
        "rejected_text": pa.string(),
        "candidates": pa.list_(pa.struct({"text": pa.string(), "spans": _SPANS, "score": pa.float64()})),
        "method": pa.string(),
        "model": pa.string(),
        **RELATION_FIELDS,
        **dict.fromkeys(reviews.COLUMNS, pa.string()),
    },
    metadata={"keystitch_format_version": str(FORMAT_VERSION)},
)
#: How a cell starts that a spreadsheet would run. One that has been escaped is escaped again, so it can be undone.
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_ODD = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, default=spool.plain).encode
ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)

OutputRow = Mapping[str, Any]


def is_single_file(out: str) -> bool:
    if out.lower().endswith((".json", ".xls", ".xlsm", ".ods", ".gz")):
        raise UsageError(f"{out}: outputs are {', '.join(SUFFIXES)} files, or a folder of Parquet shards")
    return out.lower().endswith(SUFFIXES) or delta.is_table(out)


def digest(out: str) -> str | None:
    """Return what tells whether a single file or a Delta table has changed, or None if it is not there."""
    if delta.is_table(out):
        return delta.digest(out)
    return storage.file_digest(out) if storage.exists(out) else None


@contextlib.contextmanager
def writing(out: str) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a file that replaces a single file or a Delta table as a whole, and the suffix that names its format."""
    is_delta = delta.is_table(out)
    with (delta.writing if is_delta else storage.writing)(out) as file:
        yield file, ".parquet" if is_delta else "." + out.lower().rpartition(".")[2]


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(value: Any) -> str:
    try:
        text = _encode(value)
    except ValueError:  # NaN or infinity, which JSON does not have
        text = _encode(_finite(value))
    return text if text.isascii() else _ODD.sub(lambda odd: f"\\u{ord(odd[0]):04x}", text)


def _as_string(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return encodable(value)
    if type(value) is int:
        return str(value)
    return as_json(value) if isinstance(value, list | tuple | bool | int | float | Mapping) else str(spool.plain(value))


def _regular(row: OutputRow, name: str) -> Any:
    try:
        return read_field(row, name) if name in FIELDS else row.get(name)
    except RowError:  # the row's `error` says what it was
        return None


def with_text_columns(passed: pa.Schema, names: Iterable[str]) -> pa.Schema:
    return pa.schema([*passed, *(pa.field(name, pa.string()) for name in names)])


def to_table(rows: Sequence[OutputRow], passed: pa.Schema, *, is_export: bool = False) -> pa.Table:
    """An export has only the `passed` columns."""
    names = reviews.column_names(passed.names)
    ours = [field.with_name(names.get(field.name, field.name)) for field in SCHEMA if not is_export]
    schema = pa.schema([*(field for field in ours if field.name not in passed.names), *passed], SCHEMA.metadata)
    columns = []
    for field, name in zip(schema, schema.names, strict=True):
        values = [row.get(name) for row in rows]
        if name in FIELDS and name not in passed.names:
            values = [None if value is None else _regular({name: value}, name) for value in values]
        columns.append(pa.array(map(_as_string, values) if field.type == pa.string() else values, field.type))
    return pa.table(columns, schema=schema)


def csv_cell(value: Any) -> str:
    if not isinstance(value, str):
        return _as_string(value) or ""
    is_risky = not value[:1].isalnum() and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return "'" + encodable(value) if is_risky else value if value.isascii() else encodable(value)


def _sheet_text(name: str, value: Any) -> str:
    """Lists are written as people type them."""
    if name in ("keywords", "avoid", "reference") and (entries := _regular({name: value}, name)) is not None:
        if name != "reference":
            return join_cell(entries, split_bans if name == "avoid" else split_keywords)
        value = entries[0] if len(entries) == 1 else entries
    return "" if is_blank(value) and not isinstance(value, str) else _as_string(value) or ""


def check_fits(position: int, values: Mapping[str, Any], place: str) -> None:
    """Refuse a request that a workbook would have no room for."""
    sheets.check_rows(position + 1, place)
    for name, value in values.items():
        sheets.check_cell(_as_string(value) or "", f"{place}, {name}")


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_rows(
    file: IO[bytes],
    suffix: str,
    rows: Iterable[OutputRow],
    names: Sequence[str],
    passed: pa.Schema,
    *,
    byte_order_mark: bool = False,
    is_export: bool = False,
) -> None:
    """`names` are the columns of a table, and `passed` the types and number formats of the user's own.

    Excel needs the `byte_order_mark` to read CSV and TSV as UTF-8.
    """
    notes = {field.name: field.metadata or {} for field in passed}
    headers = {name: notes.get(name, {}).get(HEADER, name.encode()).decode() for name in names}
    if suffix == ".xlsx":
        formats = {name: note.get(NUMBER_FORMAT, b"").decode() for name, note in notes.items()}
        headers = {name: header for name, header in headers.items() if is_export or name != "spans"}
        review = None if is_export else reviews.column_names(passed.names)["review"]
        sheets.write_sheet(
            file, rows, headers, formats, lambda name, value: _sheet_text("" if name in notes else name, value), review
        )
        return
    if suffix == ".parquet":
        remaining = iter(rows)
        with pq.ParquetWriter(file, to_table([], passed, is_export=is_export).schema, compression="zstd") as writer:
            while group := list(itertools.islice(remaining, 5000)):
                writer.write_table(to_table(group, passed, is_export=is_export))
        return
    is_marked = byte_order_mark and suffix in (".csv", ".tsv")
    stream = io.TextIOWrapper(file, "utf-8-sig" if is_marked else "utf-8", newline="")
    if suffix == ".txt":
        stream.writelines(" ".join((row["text"] or "").splitlines()) + "\n" for row in rows)
    elif suffix == ".jsonl":
        ordered = (
            {name: row[name] for name in (*names, *row) if name in row and (is_export or name != "row")} for row in rows
        )
        stream.writelines(as_json(row) + "\n" for row in ordered)
    else:
        table = csv.writer(stream, delimiter="\t" if suffix == ".tsv" else ",")
        table.writerow(map(csv_cell, headers.values()))
        table.writerows([cell if cell is None else csv_cell(cell) for cell in map(row.get, names)] for row in rows)
    stream.detach()
