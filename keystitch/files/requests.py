"""Request files: which column is which field, and what passes through."""

import contextlib
import functools
import itertools
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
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
from keystitch.files.tables import Record, column_key, listed
from keystitch.files.values import FORMULA_ERRORS, MISSING, doubt, whole
from keystitch.text.request import BOUNDS, FIELDS, SENTENCE_BOUNDS, Request, is_blank, misspelt_field, parse_request

#: Columns that an output adds. An input column with such a name is kept as `input_NAME`.
WRITTEN = ("text", "spans", "score", "error", "error_code", "candidates", "method", "model", "row", *RELATION_FIELDS)

#: A table that has these columns is an output of `generate`, even without its summary.
OUTPUT_COLUMNS = {"keywords", "text", "error_code", "method", "model"}
#: In a stored output, a column with the name of any other field is a field only if the summary says so.
FIRST_RELEASE_FIELDS = (
    "id",
    "keywords",
    "order",
    "avoid",
    "min_words",
    "max_words",
    "max_chars",
    "relations",
    "source",
    "reference",
)

#: `--column pass=NAME` says that a column is the user's own.
_PASS = "pass"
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
    names: list[str] = field(default_factory=list)
    """What the output calls each of the record's columns, in the record's order."""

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


def _entries_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _rank(column: str) -> int:
    """`keyword2` comes after `keyword1`, wherever its column stands."""
    return int(numbered[2]) if (numbered := _NUMBERED_KEYWORD.fullmatch(column)) else 0


@dataclass(frozen=True, eq=False)
class Columns:
    """How the columns of request files are read."""

    mapping: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The columns to read a field from, in place of the one with its name. Only `avoid` may have several."""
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
    own: tuple[str, ...] = ()
    """Columns that are the user's own, although they have or resemble a field's name."""
    as_first_stored: bool = False
    """Leave out the columns that fields are read from, and reserve the first fields' names, as stored jobs do."""
    passed: Mapping[str, str] = field(default_factory=dict)

    @property
    def main_field(self) -> str:
        return TASKS[self.task].main_field

    @property
    def named(self) -> list[str]:
        """The columns that options name as fields."""
        return [*self.keywords, *itertools.chain.from_iterable(self.mapping.values())]

    @classmethod
    def from_options(cls, assignments: Iterable[str], keywords: Iterable[str], **options: Any) -> "Columns":
        """Read the values of `--column` and `--keywords-column`."""
        named = {"keywords": list(keywords), _PASS: []}
        for assignment in assignments:
            name, equals, column = assignment.partition("=")
            if not equals or name not in (*FIELDS, _PASS):
                raise UsageError(f"--column {assignment}: write it as FIELD=NAME. {suggestion(name, [*FIELDS, _PASS])}")
            named.setdefault(name, []).extend([column] if column else [])
            if len(named[name]) > 1 and name not in ("keywords", "avoid", _PASS):
                raise UsageError(f"--column {assignment}: {name} is already read from {named[name][0]!r}")
        own, keywords = named.pop(_PASS), named.pop("keywords")
        return cls({name: tuple(one) for name, one in named.items()}, tuple(keywords), own=tuple(own), **options)

    @functools.cached_property
    def _fields_by_column(self) -> dict[str, str]:
        replaced = {*self.mapping, *["keywords"] * bool(self.keywords), *["instruction"] * bool(self.template)}
        replaced |= set(map(column_key, self.own))
        found = {name: name for name in FIELDS if name not in replaced}
        if replaced.isdisjoint(("reference", "references")):
            found["references"] = "reference"
        found |= {column_key(column): name for name, columns in self.mapping.items() for column in columns}
        return found | {column_key(column): "keywords" for column in self.keywords}

    @functools.cached_property
    def _taken(self) -> set[str]:
        """The names that the output needs for itself."""
        built = ["instruction"] if self.template else []
        always = FIRST_RELEASE_FIELDS if self.as_first_stored else ("id", "keywords")
        return {*WRITTEN, *always, *built, *self.defaults, *self._fields_by_column.values()}

    @functools.cached_property
    def _in_template(self) -> set[str]:
        return set(map(column_key, templates.columns_of(self.template or "")))

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - a job has one of these, and asks for every cell
    def _meaning(self, column: str) -> tuple[str | None, str | None]:
        """Return the field that `column` holds, and else the one that it seems to be a misspelling of."""
        key = column_key(column)
        if key in self._fields_by_column:
            return self._fields_by_column[key], None
        if key in (*FIELDS, *self._in_template, *map(column_key, self.own)):
            return None, None
        if not self.keywords and _NUMBERED_KEYWORD.fullmatch(key):
            return "keywords", None
        meant = misspelt_field(key)
        is_settled = self.mapping.get(meant or "") == () or (meant == "keywords" and self.keywords)
        return None, None if is_settled else meant

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _for_table(self, names: tuple[str, ...]) -> "Columns":
        """A keyword planner's column is `Keyword`. Beside another column of keywords, it is taken for a slip."""
        if not self.keywords and OUTPUT_COLUMNS.issubset(names):  # it also has the columns that `keywords` came from
            return replace(self, keywords=("keywords",))
        if self.keywords or "keyword" not in set(map(column_key, names)) - set(map(column_key, self.own)):
            return self
        has_others = any(self._meaning(name)[0] == "keywords" for name in names)
        return self if has_others else replace(self, keywords=("keyword",))

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _misspelling(self, names: tuple[str, ...]) -> str | None:
        for column in names:
            if meant := self._for_table(names)._meaning(column)[1]:
                others = [name for name in names if self._meaning(name)[0] == meant]
                read = " ".join(f"--column {shlex.quote(f'{meant}={name}')}" for name in (*others, column))
                can_read = not others or meant in ("keywords", "avoid")
                return (
                    f"unknown field {column!r}. Did you mean {meant!r}? Rename it{f', or add `{read}`' * can_read}. "
                    f"If the column is your own, `--column {shlex.quote(f'{_PASS}={column}')}` passes it on."
                )
        return None

    def check_spelling(self, names: Iterable[str], place: str) -> None:
        """Refuse a column that seems to be meant as a field, since passing it on would drop a constraint."""
        if problem := self._misspelling(tuple(names)):
            raise UsageError(f"{place}: {problem}")

    def check_named(self, names: Collection[str], place: str) -> None:
        """Refuse a file that lacks a column which an option names."""
        for column in self.named:
            if column_key(column) not in map(column_key, names):
                raise UsageError(f"{place}: no column {column!r} {listed(names)}.")

    def marks_header(self, name: str) -> bool:
        if column_key(name) in self._in_template or (column_key(name) == "keyword" and not self.keywords):
            return True
        return "keywords" in self._meaning(name) or self._meaning(name)[0] in (
            "relations",
            "instruction",
            self.main_field,
        )

    def check_header(self, names: list[str], place: str) -> None:
        self.check_named(names, place)
        self.check_spelling(names, place)
        if self.template and (problem := templates.problem_with(self.template, names)):
            raise UsageError(f"{place}: {problem}")
        has_source = "instruction" in self.defaults and any(self._meaning(name)[0] == "source" for name in names)
        if not any(map(self.marks_header, names)) and not has_source:
            option = "--keywords-column" if self.main_field == "keywords" else f"--column {self.main_field}=NAME"
            raise UsageError(f"{place}: no {self.main_field} column {listed(names)}. Name one with {option}.")

    def row(self, values: Mapping[str, Any], position: int, place: str = "", problem: str | None = None) -> Row:
        if (columns := self._for_table(tuple(values))) is not self:
            return columns.row(values, position, place, problem)
        row, keyword_cells = Row(position, {}, {}, place), {}
        fields: dict[str, Any] = {}
        for column, value in values.items():
            name = self._meaning(column)[0]
            if too_deep(value):
                value, problem = None, problem or f"{column} is {TOO_DEEP}"
            elif isinstance(value, str) and value in FORMULA_ERRORS and self._is_used(column):
                problem = problem or f"{column} holds {value}, a formula's error"
            if name is None or (not self.as_first_stored and column_key(column) not in (name, "references")):
                self._pass_on(row, column, value)
            else:
                row.names.append(name)
            if name == "keywords":
                keyword_cells[column_key(column)] = value
            elif name is None or is_blank(value := self._field(name, value)):
                continue
            elif name == "avoid" and name in fields:
                fields[name] = [*_entries_of(fields[name]), *_entries_of(value)]
            elif name in fields:
                problem = problem or f"{name} is given twice"
            else:
                fields[name] = value
        fields = {"id": position, "keywords": self._keywords(keyword_cells), **self.defaults, **fields}
        for name in ("keywords", "avoid", "relations", "reference"):
            if too_deep(fields.get(name)):
                fields[name], problem = None, problem or f"{name} is {TOO_DEEP}"
        fields |= {name: _numbers_as_text(fields[name]) for name in ("id", "keywords")}
        if self.template:
            problem = problem or templates.problem_with(self.template, values)
            fields["instruction"] = templates.fill(self.template, values)
        row.fields, row.problem = fields, problem or self._misspelling(tuple(values))
        return row

    def _pass_on(self, row: Row, column: str, value: Any) -> None:
        while column in self._taken or column in row.extra:
            column = f"input_{column}"
        row.names.append(column)
        row.extra[column] = value
        if isinstance(value, Shown):
            row.extra[column], row.formats[column] = value.value, value.number_format

    def _is_used(self, column: str) -> bool:
        """Whether the column has a say in the text."""
        return column_key(column) in self._in_template or self._meaning(column)[0] not in (None, "id", "reference")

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
    if columns.named:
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
        warned, seen = set[tuple[str, str]](), dict[str, None]()
        for record in _standard_input(columns, stdin_copy) if path == "-" else _records(path, columns):
            place = f"{name}, {record.place}"
            columns.check_spelling(record.values, place)
            seen |= dict.fromkeys(record.values)
            for column, advice in columns.doubts(record.values):
                if (column, advice) not in warned:
                    warned.add((column, advice))
                    notices.warn(f"{place}: {column} is read as {str(record.values[column])[:60]!r}. {advice}")
            yield columns.row(record.values, position, place, record.problem)
            position += 1
        if seen:  # JSON has no header, so only its end shows that a column is missing
            columns.check_named(seen, name)
