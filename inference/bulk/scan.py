"""Requests are read through once before a bulk job starts, so that a bad file fails at once and costs nothing."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, spool
from keystitch.files.lines import has_byte_order_mark
from keystitch.files.requests import Columns, read_rows, standard_input_file
from keystitch.files.tables import Renamed
from keystitch.requests.request import FIELDS

MAX_PASSED_COLUMNS = 1000


@dataclass(frozen=True)
class RequestScan:
    rows: int
    fingerprint: str
    fields: list[str]
    """The request fields that any row has."""
    passed: pa.Schema
    """The user's own columns, each with a type that holds all its values."""
    columns: list[str]
    """The input's columns in their order, as the output calls them, and then the fields that it lacks."""
    has_byte_order_mark: bool


def _widen(known: pa.DataType, values: list[Any]) -> pa.DataType:
    """A column that mixes types becomes text."""
    try:
        schemas = [pa.schema({"column": kind}) for kind in (known, pa.array(values).type)]
        wider = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except outputs.ARROW_ERRORS:
        return pa.string()
    return pa.string() if "struct<>" in str(wider) else wider  # Parquet has no empty struct


def _declared_types(paths: Sequence[str], columns: Columns) -> dict[str, pa.DataType]:
    """The types of passed columns, where all inputs are Parquet files that agree on them."""
    schemas = []
    for path in paths:
        if not path.endswith(".parquet"):
            return {}
        with storage.reading(path) as file:
            schemas.append(pq.read_schema(file))
    if any(schema != schemas[0] for schema in schemas):
        return {}
    return columns.row({field.name: field.type for field in schemas[0]}, 0).extra


def _scan(paths: Sequence[str], columns: Columns, copy: IO[bytes], stdin_copy: IO[bytes], out: str) -> RequestScan:
    copy.seek(0)
    copy.truncate()
    digest, count, fields = hashlib.sha256(), 0, set[str]()
    types: dict[str, pa.DataType] = {}
    formats: dict[str, str] = {}
    order: dict[str, None] = {}
    rows = read_rows(paths, columns, stdin_copy)
    while group := list(itertools.islice(rows, 1000)):
        for row in group:
            outputs.check_fits(out, row.position, row.fields | row.extra, row.place)
            copy.write(
                spool.line({name: value for name, value in vars(row).items() if name not in ("formats", "names")})
            )
            formats |= {name: one if formats.get(name, one) == one else "" for name, one in row.formats.items()}
            digest.update(spool.line({**row.fields, "extra": row.extra, "problem": row.problem}))
            fields.update(row.fields)
            order |= dict.fromkeys(row.names)
        count += len(group)
        names = dict.fromkeys(name for row in group for name in row.extra)
        if len(names.keys() | types) > MAX_PASSED_COLUMNS:
            raise UsageError(
                f"{group[-1].place}: the rows so far have more than {MAX_PASSED_COLUMNS} different columns"
            )
        for name in names:
            types[name] = _widen(types.get(name, pa.null()), [row.extra.get(name) for row in group])
    if not count:
        raise UsageError(f"{', '.join(paths)}: no requests in it")
    notes = {name: {outputs.NUMBER_FORMAT: one} for name, one in formats.items() if one not in ("", "General")}
    if out.lower().endswith((".csv", ".tsv", ".xlsx")):
        notes |= {one: notes.get(one, {}) | {outputs.HEADER: one.header} for one in types if isinstance(one, Renamed)}
    types |= _declared_types(paths, columns)
    passed = pa.schema([pa.field(name, kind, metadata=notes.get(name)) for name, kind in types.items()])
    used = [name for name in FIELDS if name in fields]
    shown = [name for name in dict.fromkeys([*order, *used]) if name in fields or name in types]
    is_marked = has_byte_order_mark(stdin_copy.name if paths[0] == "-" else paths[0])
    return RequestScan(count, digest.hexdigest()[:16], used, passed, shown, is_marked)


def scan_requests(
    paths: Sequence[str], columns: Columns, copy: IO[bytes], out: str = "", resumed: str | None = None
) -> RequestScan:
    """Copy the rows of `paths` to `copy`, a line each. They must fit into a file like `out`.

    `resumed` is the fingerprint of the requests that a job at `out` was started with. If an earlier release started it,
    the rows get the columns that they had then, so that the job can go on.
    """
    with standard_input_file() as stdin_copy:
        found = _scan(paths, columns, copy, stdin_copy, out)
        if resumed in (None, found.fingerprint):
            return found
        earlier = _scan(paths, replace(columns, as_first_stored=True), copy, stdin_copy, out)
        return earlier if earlier.fingerprint == resumed else _scan(paths, columns, copy, stdin_copy, out)
