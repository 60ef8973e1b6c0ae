"""A table that a recipe's `fields` fill, such as a shop's export. Its columns are no request fields."""

import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import xxhash

from keystitch import storage
from keystitch.config.fields import FieldSettings
from keystitch.constraints import ROW_FIELDS
from keystitch.constraints.fields import is_blank
from keystitch.errors import UsageError
from keystitch.files import notices, spool
from keystitch.files.column_types import ColumnTypes, declared_types
from keystitch.files.field_requests import field_columns, named_columns
from keystitch.files.fields import is_total
from keystitch.files.lakes import table_folder
from keystitch.files.ledger import Marks, digest, encodable
from keystitch.files.number_formats import Shown
from keystitch.files.records import detect_format, likely_encoding, read_records
from keystitch.files.requests import Columns
from keystitch.files.tables import Cells, Record, Source, column_key, listed
from keystitch.files.values import MISSING, problem_with, whole

#: Unless an option names another, a row's id is in the first of these columns that it fills.
_IDS = ("id", "handle", "url_handle", "sku")
_PARENT = re.compile(r"parent(_?(id|sku|handle))?")
#: Such a column lists a product's variants, as in `sku=A-S,size=S|sku=A-M,size=M`.
_VARIANTS = re.compile(r"(.*_)?(variants|variations|children)")
_LISTED = re.compile(r"(?i)(?:^|[|,;])\s*(?:sku|id)=([^|,;]+)")
_TAG = re.compile(r"</[a-zA-Z]\w*>|<br\s*/?>")


@dataclass
class ExportRow:
    position: int
    place: str
    id: str | None
    cells: dict[str, Any]
    """Those that the recipe names and that are not blank, as they show."""
    problems: dict[str, str]
    """Why a cell cannot be read, by column. The empty name stands for the whole row."""
    has_parent: bool
    values: dict[str, Any] = field(default_factory=dict)
    lines: Sequence[int] = ()
    """In a delimited file: its first line, its number of lines and its number of cells."""

    @property
    def label(self) -> str:
        return self.id or str(self.position)

    def problem(self, columns: Sequence[str]) -> str | None:
        return next(filter(None, map(self.problems.get, ("", *columns))), None)


def has_tags(text: str) -> bool:
    return bool(_TAG.search(text))


def extent(cells: Cells) -> list[int]:
    return [cells.number, cells.text.count("\n") + 1, len(cells.cells)]


def check_options(options: Columns) -> Columns:
    """Refuse the options that make a request of a row, since with `fields` the recipe does that."""
    given: dict[str, Any] = {
        "--keywords-column": options.keywords,
        "--template": options.template,
        "--separator": options.separator,
    }
    given |= {f"--column {name}=": True for name in options.mapping if name not in ("id", "revise")}
    if unusable := next(
        (name for name, value in (given | {"--revise": "revise" in options.mapping}).items() if value), None
    ):
        raise UsageError(
            f"{unusable} is for a job with one text a row. Give each of the recipe's `fields` its request."
        )
    return options


class Export:
    """Reads the files through once, so that a bad one fails before any work."""

    def __init__(
        self, paths: Sequence[str], fields: Mapping[str, FieldSettings], options: Columns, shown: str = ""
    ) -> None:
        """`shown` names the file in messages, where its path is a temporary one."""
        self.paths, self._fields, self.options, self._shown = paths, fields, options, shown
        self._named = named_columns(fields)
        self._ids = [column_key(name) for name in options.mapping["id"]] if "id" in options.mapping else _IDS
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does that
        self._listed: set[str] = set()
        self.types, self.rows = ColumnTypes(), 0
        self.html_columns: set[str] = set()
        self.source: Source | None = None
        """The header and the delimiter, if the files are tables."""
        self.fingerprint = self._scan()
        self.names = list(self.source.names if self.source and len(paths) == 1 else self.types.types)
        self.place = place = shown or ", ".join(paths)
        if not self.rows:
            raise UsageError(f"{place}: no rows in it")
        options.check_named(self.names, place)
        self.columns = field_columns(fields, options.defaults, self.names, place)
        self.html_columns |= {one.name for one in self.columns if "html" in one.name.lower()}
        targets = {one.name for one in self.columns}
        self._read = sorted({name for one in self.columns for name in one.reads} - targets, key=column_key)
        for name in self.names:
            if (key := column_key(name)) in ROW_FIELDS and key not in {*self._named, *map(column_key, options.own)}:
                notices.warn(
                    f"{place}: no field uses the column {name!r}. To apply it, give one `{key}: '{{{name}}}'`."
                )

    def close(self) -> None:
        self._file.close()

    def like(self, path: str) -> "Export":
        """Read another file in the same way, such as the filled one. It may since have been saved in UTF-8."""
        return Export(
            [path], self._fields, replace(self.options, encoding=likely_encoding(path, self.options.encoding))
        )

    def marks_header(self, name: str) -> bool:
        return column_key(name) in self._named

    def check_header(self, names: list[str], place: str) -> None:
        """The fields say what they lack, once the columns of all files are known."""

    def _records(self) -> Iterator[tuple[str, Record]]:
        for path in self.paths:
            name = self._shown or storage.name(table_folder(path) or path)
            if (kind := detect_format(path, self.options.encoding, self)) == "text":
                wanted = listed(sorted(self._named)).replace("found", "it reads and fills")
                raise UsageError(f"{name}: has no header with a column of the recipe {wanted}.")
            for record in read_records(path, kind, self, self.options.encoding):
                yield f"{name}, {record.place}", record

    def _row(self, place: str, record: Record) -> ExportRow:
        row = ExportRow(self.rows, place, None, {}, {"": record.problem} if record.problem else {}, False)
        ids, own = {}, set(map(column_key, self.options.own))
        for name, value in record.values.items():
            row.values[name] = value.value if isinstance(value, Shown) else value
            if value is None or is_blank(value) or (isinstance(value, str) and value in MISSING):
                continue
            if isinstance(value, Shown):
                self.types.add_formats({name: value.number_format})
            if (key := column_key(name)) in self._named:
                row.cells[name] = value if isinstance(value, list | dict) else encodable(str(whole(value)))
                row.problems |= {name: problem} if (problem := problem_with(name, value)) else {}
                if isinstance(value, str) and has_tags(value):
                    self.html_columns.add(name)
            if key in self._ids:
                ids[key] = encodable(str(whole(value)))
            if key not in own:
                row.has_parent |= bool(_PARENT.fullmatch(key)) and str(whole(value)) != "0"
                self._listed.update(_LISTED.findall(str(value)) if _VARIANTS.fullmatch(key) else ())
        row.id = next(filter(None, map(ids.get, self._ids)), None)
        row.has_parent |= is_total(record.values)
        if record.source:
            self.source, row.lines = record.source, extent(record.source.row)
        return row

    def _scan(self) -> str:
        content, records = xxhash.xxh3_64(), self._records()
        while group := list(itertools.islice(records, 1000)):
            rows = []
            for place, record in group:
                rows.append(row := self._row(place, record))
                self._file.write(spool.line(vars(row)))
                content.update(spool.line(row.values))
                self.rows += 1
            self.types.add([row.values for row in rows], group[-1][0])
        return content.hexdigest()

    def schema(self, out: str) -> pa.Schema:
        """Return the types of the columns that a filled table has, the new ones last."""
        return self.types.schema(declared_types(self.paths) | {one.name: pa.string() for one in self.columns}, out)

    def marks(self, row: ExportRow) -> Marks:
        content = digest(*(row.cells.get(name) for name in self._read))
        return Marks(digest(row.id) if row.id else content, content)

    def all_rows(self) -> Iterator[tuple[ExportRow, bool]]:
        """Yield each row, and whether it is a product of its own rather than a variant, an image or a total.

        A variant names its parent, or is listed by it. A further row of one product repeats its id and leaves out
        cells that the first row has.
        """
        self._file.seek(0)
        first = None
        for line in self._file:
            row = ExportRow(**spool.parse(line))
            is_further = first is not None and row.id is not None and row.id == first.id
            if first and is_further:
                is_further = any(name in first.cells and name not in row.cells for name in self._read)
            else:
                first = row
            yield row, not (is_further or row.has_parent or row.id in self._listed)

    def products(self) -> Iterator[ExportRow]:
        return (row for row, is_product in self.all_rows() if is_product)
