"""Requests are read through once before a bulk job starts, so that a bad file fails at once and costs nothing."""

import hashlib
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO

import pyarrow as pa

from keystitch.errors import UsageError
from keystitch.files import outputs, spool
from keystitch.files.column_types import ColumnTypes, declared_types
from keystitch.files.ledger import Marks, digest
from keystitch.files.lines import has_byte_order_mark
from keystitch.files.requests import Columns, Row, read_rows, standard_input_file
from keystitch.inference.bulk.catalogue import CONTENT, content_and_rules
from keystitch.requests.request import FIELDS

_COPIED = ("position", "fields", "extra", "place", "problem", "marks")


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
    identities: Sequence[int]
    contents: Sequence[int]
    """These two are the rows' marks."""


def marks_of(row: Row, columns: Columns) -> Marks:
    """A row without an id is known by its own content, of which the job's instruction is no part."""
    content, rules = content_and_rules(row)
    if row.has_id:
        return Marks(digest(row.fields["id"]), content, rules)
    own = row.template_facts(columns.template) or row.fields.get("instruction")
    subject = [row.fields.get(name) for name in CONTENT if name != "instruction"]
    return Marks(digest(*subject, None if own == columns.defaults.get("instruction") else own), content, rules)


def _scan(paths: Sequence[str], columns: Columns, copy: IO[bytes], stdin_copy: IO[bytes], out: str) -> RequestScan:
    copy.seek(0)
    copy.truncate()
    content, fields, types = hashlib.sha256(), set[str](), ColumnTypes()
    identities, contents = array("Q"), array("Q")
    is_sheet = out.lower().endswith(".xlsx")
    order: dict[str, None] = {}
    rows = read_rows(paths, columns, stdin_copy)
    while group := list(itertools.islice(rows, 1000)):
        for row in group:
            if is_sheet:
                outputs.check_fits(row.position, row.fields | row.extra, row.place)
            row.marks = marks = marks_of(row, columns)
            identities.append(marks.identity)
            contents.append(marks.content)
            copy.write(spool.line({name: getattr(row, name) for name in _COPIED}))
            if row.formats:
                types.add_formats(row.formats)
            content.update(spool.line({**row.fields, "extra": row.extra, "problem": row.problem}))
            fields.update(row.fields)
            order |= dict.fromkeys(row.names)
        types.add([row.extra for row in group], group[-1].place)
    if not identities:
        raise UsageError(f"{', '.join(paths)}: no requests in it")
    passed = types.schema(columns.row(declared_types(paths), 0).extra, out)
    used = [name for name in FIELDS if name in fields]
    shown = [name for name in dict.fromkeys([*order, *used]) if name in fields or name in passed.names]
    is_marked = has_byte_order_mark(stdin_copy.name if paths[0] == "-" else paths[0])
    return RequestScan(len(identities), content.hexdigest()[:16], used, passed, shown, is_marked, identities, contents)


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
