"""Files of texts that are to be checked, each beside its request. They may be any tool's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from keystitch import storage
from keystitch.constraints import JOB_FIELDS
from keystitch.errors import UsageError
from keystitch.files import outputs, summaries
from keystitch.files.fields import is_total
from keystitch.files.lakes import table_folder
from keystitch.files.lines import read_lines
from keystitch.files.records import detect_format, read_records
from keystitch.files.requests import FIRST_RELEASE_FIELDS, WRITTEN, Columns, Row
from keystitch.files.tables import Record, column_key, is_output, listed
from keystitch.files.values import problem_with
from keystitch.requests.request import FIELDS
from keystitch.storage import claims


@dataclass(frozen=True)
class _Header:
    text_column: str

    def marks_header(self, name: str) -> bool:
        return column_key(name) == column_key(self.text_column)

    def check_header(self, names: list[str], place: str) -> None:
        if not any(map(self.marks_header, names)):
            advice = "Name the texts' column with --text-column."
            raise UsageError(f"{place}: no column {self.text_column!r} {listed(names)}. {advice}")


def read_cells(path: str, text_column: str, encoding: str | None) -> Iterator[Record]:
    """Yield the records of a file of texts, without the apostrophes that keep a spreadsheet from running a cell."""
    header = _Header(text_column)
    if (kind := detect_format(path, encoding, header)) == "text":
        for number, text, problem in read_lines(path, encoding):
            yield Record(f"line {number}", {header.text_column: text}, problem)
        return
    for record in read_records(path, kind, header, encoding):
        cells = record.values
        if kind == "delimited":
            cells = {name: outputs.unescape_cell(one) if isinstance(one, str) else one for name, one in cells.items()}
        yield replace(record, values=cells)


def finished_summary(output: str) -> summaries.Summary | None:
    """Return the summary of an output of `generate`, or None for any other file. An unfinished output is refused."""
    path = storage.absolute(output)
    if (summary := summaries.read_summary(path)) is None and storage.is_folder(path) and claims.recorded(path):
        raise UsageError(f"{output}: its job has not finished. The command that started it resumes it.")
    return summary


def job_settings(summary: summaries.Summary | None) -> dict[str, Any]:
    """Return the constraints that held for a whole job. After a retry, they are the most lenient of all its tries."""
    tries = [one.get("decode", {}) for one in (summary["job"], *summary["job"].get("earlier", []))] if summary else [{}]
    shared = {name: tries[0].get(name) for name in JOB_FIELDS if all(one.get(name) for one in tries)}
    shared["avoid"] = [phrase for phrase in shared.get("avoid", ()) if all(phrase in one["avoid"] for one in tries[1:])]
    return shared | {name: True for name in ("inflect", "capitalise") if any(one.get(name) for one in tries)}


def without_own_columns(
    values: Mapping[str, Any], summary: Mapping[str, Any] | None, columns: Columns
) -> dict[str, Any]:
    """Drop the columns that `generate` only passed on, whatever they are called, unless an option names them now."""
    if summary and "own_columns" in summary:
        own = set(summary["own_columns"])
    elif summary or is_output(values):
        fields = (*FIRST_RELEASE_FIELDS, *summary.get("fields", ())) if summary else FIELDS
        own = values.keys() - {*fields, *WRITTEN}
    else:
        return dict(values)
    named = set(map(column_key, columns.named))
    return {name: value for name, value in values.items() if name not in own or column_key(name) in named}


def read_texts(
    paths: Iterable[str], text_column: str, columns: Columns, summary: summaries.Summary | None = None
) -> Iterator[tuple[Row, Any]]:
    """Yield each row and its text. A line of plain text is a text, whose request is `columns.defaults`."""
    header, position = _Header(text_column), 0
    shared = columns.defaults.get("keywords")
    columns = replace(columns, defaults={name: one for name, one in columns.defaults.items() if name != "keywords"})
    for path in paths:
        seen: dict[str, None] = {}
        for record in read_cells(path, text_column, columns.encoding):
            place, values = f"{table_folder(path) or path}, {record.place}", record.values
            if not seen and not record.problem:
                header.check_header(list(values), place)
            seen |= dict.fromkeys(values)
            column = text_column if text_column in values else next(filter(header.marks_header, values), "")
            others = without_own_columns(values, summary, columns)
            others.pop(column, None)
            columns.check_spelling(others, place)
            if is_total(values):
                continue
            problem = record.problem or problem_with(column, values.get(column))
            row = columns.row(others, position, place, problem, has_header=record.has_header)
            row.fields["keywords"] = row.fields["keywords"] or shared or []
            yield row, values.get(column)
            position += 1
        if seen:
            columns.check_named(seen, path)
