"""Request files: which column is which field, and what passes through."""

import contextlib
import functools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any

from keystitch import storage
from keystitch.config.tasks import DEFAULT_TASK, TASKS
from keystitch.errors import RowError, UsageError, suggestion
from keystitch.files import notices, templates
from keystitch.files.cells import alternatives, printed_list, split_cell, split_line, split_triples
from keystitch.files.lines import read_lines
from keystitch.files.number_formats import Shown
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.records import TOO_DEEP, data_files, detect_format, read_records, too_deep
from keystitch.files.tables import Record, column_key
from keystitch.files.values import FORMULA_ERRORS, MISSING, doubt, whole
from keystitch.text.request import (
    BOUNDS,
    FIELDS,
    NEWER_FIELDS,
    SENTENCE_BOUNDS,
    Request,
    fits,
    is_blank,
    misspelt_field,
    parse_request,
)

#: Columns that an output adds. An input column with such a name is kept as `input_NAME`.
WRITTEN = ("text", "spans", "score", "error", "error_code", "candidates", "method", "model", "row", *RELATION_FIELDS)

_NUMBERED_KEYWORD = re.compile(r"(keywords?|kw)_?(\d{1,9})")
#: Among several columns of keywords, those that hold one each, and those that hold lists.
_NAME_COLUMN = re.compile(rf"(.*_)?(name|title|headline|brand|vendor)|product|{_NUMBERED_KEYWORD.pattern}")
_LIST_COLUMN = re.compile(r".*(keywords|phrases|tags|terms|labels|topics|categories|features|attributes|list)")
_NEVER_TEXT = ("order", *BOUNDS, *SENTENCE_BOUNDS)


@dataclass
class Row:
    """A record with its columns sorted into request fields and the rest."""

    position: int
    fields: dict[str, Any]
    extra: dict[str, Any]
    place: str = ""
    problem: str | None = None
    formats: dict[str, str] = field(default_factory=dict)
    """Of the numbers and dates in `extra` that come from a workbook."""

    def request(self, *, source_suffices: bool = False) -> Request:
        try:
            if self.problem:
                raise RowError("invalid_request", self.problem)
            return parse_request(self.fields, self.position, source_suffices=source_suffices)
        except RowError as error:
            raise RowError(error.code, f"{self.place}: {error}" if self.place else str(error)) from None


def _numbers_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_numbers_as_text(entry) for entry in value]
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _rank(column: str) -> int:
    """`keyword2` comes after `keyword1`, wherever its column stands."""
    return int(numbered[2]) if (numbered := _NUMBERED_KEYWORD.fullmatch(column)) else 0


@dataclass(frozen=True, eq=False)
class Columns:
    """How the columns of request files are read."""

    mapping: Mapping[str, str] = field(default_factory=dict)
    """A field's column, where it is not the field's own name. An empty name unmaps the field."""
    keywords: tuple[str, ...] = ()
    """Columns that hold the keywords: one with a list, or several with a keyword each."""
    separator: str | None = None
    encoding: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Fields for the rows that leave them blank."""
    task: str = DEFAULT_TASK
    """The model's. It says what a line of plain text is, and whether a source alone is a request."""
    template: str | None = None
    """Builds each row's instruction."""
    passed: Mapping[str, str] = field(default_factory=dict)
    """The newer fields whose names are left to the user's own columns, each with the reason."""

    @property
    def main_field(self) -> str:
        return TASKS[self.task].main_field

    @classmethod
    def from_options(cls, assignments: Iterable[str], keywords: Iterable[str], **options: Any) -> "Columns":
        mapping, named = {}, list(keywords)
        for assignment in assignments:
            name, equals, column = assignment.partition("=")
            if not equals or name not in FIELDS:
                raise UsageError(f"--column {assignment}: write it as FIELD=NAME. {suggestion(name, FIELDS)}")
            if name == "keywords":
                named += [column] if column else []
            else:
                mapping[name] = column
        return cls(mapping, tuple(named), **options)

    @functools.cached_property
    def _fields_by_column(self) -> dict[str, str]:
        found = {name: name for name in FIELDS if name not in self.mapping and name not in self.passed}
        if self.template:
            found.pop("instruction", None)
        if "reference" not in self.mapping:
            found["references"] = "reference"
        if self.keywords:
            del found["keywords"]
        found |= {column_key(column): name for name, column in self.mapping.items() if column}
        return found | {column_key(column): "keywords" for column in self.keywords}

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - a job has one of these, and asks for every cell
    def _meaning(self, column: str) -> tuple[str | None, str | None]:
        """The field that `column` holds, or else the one that it seems to be a misspelling of."""
        key = column_key(column)
        if key in self._fields_by_column:
            return self._fields_by_column[key], None
        if not self.keywords and _NUMBERED_KEYWORD.fullmatch(key):
            return "keywords", None
        meant = misspelt_field(key)
        return None, None if meant in self.mapping or (meant == "keywords" and self.keywords) else meant

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _for_table(self, names: tuple[str, ...]) -> "Columns":
        """A keyword planner's column is `Keyword`. Beside another column of keywords, it is taken for a slip."""
        if "keyword" not in map(column_key, names) or any(self._meaning(name)[0] == "keywords" for name in names):
            return self
        return replace(self, keywords=("keyword",)) if self._meaning("keyword") == (None, "keywords") else self

    def _misspelling(self, columns: Iterable[str]) -> str | None:
        for column in columns:
            if meant := self._meaning(column)[1]:
                return (
                    f"unknown field {column!r}. Did you mean {meant!r}? "
                    f"`--column {meant}={column}` reads it so; naming another column, or none, passes it on."
                )
        return None

    def marks_header(self, name: str) -> bool:
        if column_key(name) in map(column_key, templates.columns_of(self.template or "")):
            return True
        return "keywords" in self._meaning(name) or self._meaning(name)[0] in (
            "relations",
            "instruction",
            self.main_field,
        )

    def without_misfits(self, rows: Iterable[Row]) -> "Columns":
        """A column that only shares a newer field's name, by the look of its values, is the user's own."""
        passed = dict(self.passed)
        for row in rows:
            for name in row.fields.keys() & NEWER_FIELDS - passed.keys() - self.mapping.keys():
                is_built = name == "instruction" and self.template
                if not is_built and row.fields[name] != self.defaults.get(name) and not fits(row.fields[name], name):
                    passed[name] = f"{str(row.fields[name])[:40]!r} ({row.place or f'row {row.position}'}) does not fit"
        return self if passed == self.passed else replace(self, passed=passed)

    def warnings(self, extra: Iterable[str]) -> list[str]:
        """About those of a file's other columns that have a newer field's name."""
        names = [name for name in dict.fromkeys(map(column_key, extra)) if name in self.passed]
        return [f"the column {name} is passed through, and is no constraint: {self.passed[name]}" for name in names]

    def check_header(self, names: list[str], place: str) -> None:
        found = f"(found: {', '.join(name[:40] for name in names[:20])})"
        for column in (*self.keywords, *filter(None, self.mapping.values())):
            if column_key(column) not in map(column_key, names):
                raise UsageError(f"{place}: no column {column!r} {found}.")
        if problem := self._for_table(tuple(names))._misspelling(names):
            raise UsageError(f"{place}: {problem}")
        if self.template and (problem := templates.problem_with(self.template, names)):
            raise UsageError(f"{place}: {problem}")
        has_source = "instruction" in self.defaults and any(self._meaning(name)[0] == "source" for name in names)
        if not any(map(self.marks_header, names)) and not has_source:
            option = "--keywords-column" if self.main_field == "keywords" else f"--column {self.main_field}=NAME"
            raise UsageError(f"{place}: no {self.main_field} column {found}. Name one with {option}.")

    def row(self, values: Mapping[str, Any], position: int, place: str = "", problem: str | None = None) -> Row:
        if (columns := self._for_table(tuple(values))) is not self:
            return columns.row(values, position, place, problem)
        fields: dict[str, Any] = {}
        extra, formats, keyword_cells = {}, {}, {}
        for column, value in values.items():
            name = self._meaning(column)[0]
            if too_deep(value):
                value, problem = None, problem or f"{column} is {TOO_DEEP}"
            elif isinstance(value, str) and value in FORMULA_ERRORS and self._is_used(column):
                problem = problem or f"{column} holds {value}, a formula's error"
            if name is None:
                while column in WRITTEN or column in extra or (column in FIELDS and column not in self.passed):
                    column = f"input_{column}"
                extra[column] = value
                if isinstance(value, Shown):
                    extra[column], formats[column] = value.value, value.number_format
            elif name == "keywords":
                keyword_cells[column_key(column)] = value
            elif name in fields:
                problem = problem or f"{name} is given twice"
            elif not is_blank(value := self._field(name, value)):
                fields[name] = value
        fields = {"id": position, "keywords": self._keywords(keyword_cells), **self.defaults, **fields}
        for name in ("keywords", "avoid", "relations", "reference"):
            if too_deep(fields.get(name)):
                fields[name], problem = None, problem or f"{name} is {TOO_DEEP}"
        fields |= {name: _numbers_as_text(fields[name]) for name in ("id", "keywords")}
        if self.template:
            problem = problem or templates.problem_with(self.template, values)
            fields["instruction"] = templates.fill(self.template, values)
        return Row(position, fields, extra, place, problem or self._misspelling(values), formats)

    def _is_used(self, column: str) -> bool:
        """Whether the column has a say in the text."""
        in_template = column_key(column) in map(column_key, templates.columns_of(self.template or ""))
        return in_template or self._meaning(column)[0] not in (None, "id", "reference")

    def _field(self, name: str, value: Any) -> Any:
        if name in _NEVER_TEXT and isinstance(value, str):
            return value.value if isinstance(value, Shown) else None if value in MISSING else value
        if not isinstance(value, str) or is_blank(value):
            return whole(value) if name == "id" else value
        if name == "avoid":
            return split_cell(value, self.separator)
        if name == "reference" and value.startswith("["):
            return printed_list(value) or value
        return split_triples(value) if name == "relations" else value

    def _entries(self, column: str, cell: Any) -> list[Any]:
        """The keywords in one of several columns. Only in a column of lists does a comma part them."""
        if isinstance(cell, Shown):
            return [str(cell)]
        if _NAME_COLUMN.fullmatch(column) or not isinstance(cell, str | list):
            return [printed_list(cell) or alternatives(cell) if isinstance(cell, str) else cell]
        if isinstance(cell, list):
            return cell
        if self.separator or _LIST_COLUMN.fullmatch(column) or re.search(r"[|｜;；、\n\t]|^[\[{(].*[]})]$", cell):
            return split_cell(cell, self.separator)
        return [alternatives(cell)]

    def _keywords(self, cells: dict[str, Any]) -> Any:
        columns = [column for column in map(column_key, self.keywords) if column in cells] or sorted(cells, key=_rank)
        filled = {column: whole(cells[column]) for column in columns if not is_blank(cells[column])}
        if len(columns) > 1:
            return [entry for column, cell in filled.items() for entry in self._entries(column, cell)]
        cell: Any = next(iter(filled.values()), [])
        if isinstance(cell, Shown):  # the comma in 1 May, 2026 parts nothing
            return [str(cell)]
        return split_cell(cell, self.separator) if isinstance(cell, str) else cell

    def doubts(self, values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        """The columns whose cells may have been misread, each with the advice."""
        columns = self._for_table(tuple(values))
        for column, value in values.items():
            name, key = columns._meaning(column)[0], column_key(column)
            if name == "keywords" and len(self.keywords) > 1 and isinstance(value, str) and ", " in value:
                is_known = self.separator or _NAME_COLUMN.fullmatch(key) or isinstance(value, Shown)
                if not is_known and self._entries(key, value) == [value]:
                    yield column, "If the column holds lists, add --separator ','."
            if (advice := doubt(value)) and name not in _NEVER_TEXT and (name or columns._is_used(column)):
                yield column, advice


def _records(path: str, columns: Columns) -> Iterator[Record]:
    kind = detect_format(path, columns.encoding, columns)
    if kind != "text":
        yield from read_records(path, kind, columns, columns.encoding)
        return
    if columns.keywords or any(columns.mapping.values()):
        raise UsageError(f"{path}: read as plain text, which has no columns. Name a table .csv or .tsv.")
    for number, text, problem in read_lines(path, columns.encoding):
        if text.strip() or problem:
            value = split_line(text, columns.separator) if columns.main_field == "keywords" else text
            yield Record(f"line {number}", {columns.main_field: value}, problem)


def standard_input_file() -> IO[bytes]:
    """For a copy of it, since telling the format takes two looks."""
    return tempfile.NamedTemporaryFile(prefix="standard-input-")


def _standard_input(columns: Columns, kept: IO[bytes] | None) -> Iterator[Record]:
    with contextlib.nullcontext(kept) if kept else standard_input_file() as copy:
        if not copy.tell():
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
        try:
            yield from _records(copy.name, columns)
        except UsageError as error:
            raise UsageError(str(error).replace(copy.name, "standard input")) from error


def find_requests(inputs: Iterable[str]) -> list[str]:
    return [path for pattern in inputs for path in ([pattern] if pattern == "-" else data_files([pattern]))]


def read_rows(paths: Iterable[str], columns: Columns, stdin_copy: IO[bytes] | None = None) -> Iterator[Row]:
    """The rows of files and of `-` (standard input), numbered from 0. With `stdin_copy` they can be read again."""
    position = 0
    for path in paths:
        name = "standard input" if path == "-" else storage.name(path)
        warned = set[tuple[str, str]]()
        for record in _standard_input(columns, stdin_copy) if path == "-" else _records(path, columns):
            place = f"{name}, {record.place}"
            for column, advice in columns.doubts(record.values):
                if (column, advice) not in warned:
                    warned.add((column, advice))
                    notices.warn(f"{place}: {column} is read as {str(record.values[column])[:60]!r}. {advice}")
            yield columns.row(record.values, position, place, record.problem)
            position += 1
