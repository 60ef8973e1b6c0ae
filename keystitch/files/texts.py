"""Files of texts that are to be checked, each beside its request. They may be any tool's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, summaries
from keystitch.files.lines import read_lines
from keystitch.files.records import detect_format, read_records
from keystitch.files.requests import Columns, Row
from keystitch.files.tables import Record, column_key
from keystitch.storage import claims
from keystitch.text.request import NEWER_FIELDS


@dataclass(frozen=True)
class _Header:
    text_column: str
    columns: Columns

    def marks_header(self, name: str) -> bool:
        return column_key(name) == column_key(self.text_column)

    def check_header(self, names: list[str], place: str) -> None:
        for column in (self.text_column, *self.columns.keywords, *filter(None, self.columns.mapping.values())):
            if column_key(column) not in map(column_key, names):
                hint = " Name the texts' column with --text-column." * (column == self.text_column)
                raise UsageError(f"{place}: no column {column!r} (found: {', '.join(names[:20])}).{hint}")


def _records(path: str, header: _Header) -> Iterator[Record]:
    encoding = header.columns.encoding
    if (kind := detect_format(path, encoding, header)) == "text":
        for number, text, problem in read_lines(path, encoding):
            yield Record(f"line {number}", {header.text_column: text}, problem)
        return
    for record in read_records(path, kind, header, encoding):
        cells = record.values
        if kind == "delimited":
            cells = {name: outputs.unescape_cell(one) if isinstance(one, str) else one for name, one in cells.items()}
        yield Record(record.place, cells, record.problem)


def job_settings(output: str) -> tuple[dict[str, bool], list[str]]:
    """Of an output of `generate`: the other forms of keywords that it allowed, and the columns that were no fields."""
    path = storage.absolute(output)
    if (summary := summaries.read_summary(path)) is None:
        if storage.is_folder(path) and claims.recorded(path):
            raise UsageError(f"{output}: its job has not finished. The command that started it resumes it.")
        return {}, []
    tries = [one.get("decode", {}) for one in (summary["job"], *summary["job"].get("earlier", []))]
    allowed = {name: True for name in ("inflect", "capitalise") if any(one.get(name) for one in tries)}
    return allowed, [name for name in NEWER_FIELDS if name not in summary.get("fields", ())]


def read_texts(paths: Iterable[str], text_column: str, columns: Columns) -> Iterator[tuple[Row, Any]]:
    """Each row and its text. A line of plain text is a text, whose request is `columns.defaults`."""
    header, position = _Header(text_column, columns), 0
    shared = columns.defaults.get("keywords")
    columns = replace(columns, defaults={name: one for name, one in columns.defaults.items() if name != "keywords"})
    for path in paths:
        for record in _records(path, header):
            place, values, problem = record.place, record.values, record.problem
            if not position and not problem:
                header.check_header(list(values), f"{path}, {place}")
            text = next((value for name, value in values.items() if header.marks_header(name)), None)
            others = {name: value for name, value in values.items() if not header.marks_header(name)}
            row = columns.row(others, position, f"{path}, {place}", problem)
            row.fields["keywords"] = row.fields["keywords"] or shared or []
            yield row, text
            position += 1
