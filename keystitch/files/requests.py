"""Request files: which column is which field, and what passes through."""

import contextlib
import functools
import itertools
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

from keystitch import storage
from keystitch.config.tasks import DEFAULT_TASK, TASKS
from keystitch.constraints.fields import is_blank
from keystitch.errors import RowError, UsageError, suggestion
from keystitch.files import notices, templates
from keystitch.files.cells import split_line
from keystitch.files.fields import (
    NUMBERED_KEYWORD,
    field_value,
    is_from_ads,
    is_total,
    keywords_of,
    may_hold_list,
    plain_text,
)
from keystitch.files.lakes import table_folder
from keystitch.files.lines import has_content, read_lines
from keystitch.files.number_formats import Shown
from keystitch.files.outputs import RELATION_FIELDS
from keystitch.files.records import TOO_DEEP, data_files, detect_format, read_records, too_deep
from keystitch.files.tables import Record, column_key, is_output, listed
from keystitch.files.values import MAYBE_MISSING, problem_with
from keystitch.requests.request import FIELDS, NAMED_ONLY, Request, misspelt_field, parse_request

#: Columns that an output adds. An input column with such a name is kept as `input_NAME`.
WRITTEN = (
    "text",
    "spans",
    "score",
    "error",
    "error_code",
    "rejected_text",
    "candidates",
    "method",
    "model",
    "row",
    *RELATION_FIELDS,
)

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
_NEVER_TEXT = ("order", *(name for name, one in FIELDS.items() if one.type is int))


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
    has_id: bool = True
    """Without one, `fields` has the row's position as its id."""
    marks: Sequence[int] = ()
    """Its `ledger.Marks`, in a bulk job."""
    facts: str | None = None
    """The cells in its instruction, where those are not to be found through a template."""
    unlike: Sequence[str] = ()
    note: str | None = None
    """These two go to its request."""

    def fail(self, problem: str | None) -> None:
        """Keep the first problem that is found."""
        self.problem = self.problem or problem

    def set_field(self, name: str, value: Any) -> None:
        """Bans add up over several columns. Any other field may be given once."""
        if value is None:
            return
        if name == "avoid":
            value = [*self.fields.get(name, ()), *value]
        elif name in self.fields:
            self.fail(f"{name} is given twice")
        self.fields[name] = value

    def template_facts(self, template: str | None) -> str | None:
        if self.facts or not template:
            return self.facts
        renamed = {name.removeprefix("input_"): value for name, value in self.extra.items()}
        return templates.facts(template, {**self.fields, **renamed, **self.extra})

    def request(self, *, source_suffices: bool = False) -> Request:
        try:
            if self.problem:
                raise RowError("invalid_request", self.problem)
            request = parse_request(self.fields, self.position, source_suffices=source_suffices)
            return replace(request, unlike=tuple(self.unlike), note=self.note) if self.unlike else request
        except RowError as error:
            raise RowError(error.code, f"{self.place}: {error}" if self.place else str(error)) from None


def _rank(column: str) -> int:
    """`keyword2` comes after `keyword1`, wherever its column stands."""
    return int(numbered[2]) if (numbered := NUMBERED_KEYWORD.fullmatch(column)) else 0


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
            if name not in (known := [*FIELDS, *NAMED_ONLY, _PASS]) or not equals:
                raise UsageError(f"--column {assignment}: write it as FIELD=NAME. {suggestion(name, known)}")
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
        return {*WRITTEN, *always, *built, *self.defaults, *self._fields_by_column.values()}.difference(NAMED_ONLY)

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
        if not self.keywords and NUMBERED_KEYWORD.fullmatch(key):
            return "keywords", None
        meant = misspelt_field(key)
        is_settled = self.mapping.get(meant or "") == () or (meant == "keywords" and self.keywords)
        return None, None if is_settled else meant

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _for_table(self, names: tuple[str, ...]) -> "Columns":
        """A keyword planner's column is `Keyword`. Beside another column of keywords, it is taken for a slip."""
        if not self.keywords and is_output(names):  # it also has the columns that `keywords` came from
            return replace(self, keywords=("keywords",))
        if self.keywords or "keyword" not in set(map(column_key, names)) - set(map(column_key, self.own)):
            return self
        has_others = any(self._meaning(name)[0] == "keywords" for name in names)
        return self if has_others else replace(self, keywords=("keyword",))

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _misspelling(self, names: tuple[str, ...]) -> str | None:
        columns, keys, problems = self._for_table(names), set[str](), []
        for column in names:
            first = re.sub(r"\.\d+$", "", column)  # the second of two columns is called `avoid.1`
            is_repeated = column_key(first) in keys and not is_output(names)
            if is_repeated and (columns._meaning(first)[0] or columns._is_used(first)):
                return f"two columns are called {first!r}. Rename one."
            keys.add(column_key(column))
            if meant := columns._meaning(column)[1]:
                others = [name for name in names if self._meaning(name)[0] == meant]
                read = " ".join(f"--column {shlex.quote(f'{meant}={name}')}" for name in (*others, column))
                can_read = not others or meant in ("keywords", "avoid")
                problems.append(
                    f"unknown field {column!r}. Did you mean {meant!r}? Rename it{f', or add `{read}`' * can_read}. "
                    f"If the column is your own, `--column {shlex.quote(f'{_PASS}={column}')}` passes it on."
                )
        return " Also: ".join(problems[:10]) or None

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
        if problem := self._template_problem(tuple(names)):
            raise UsageError(f"{place}: {problem}")
        has_source = "instruction" in self.defaults and any(self._meaning(name)[0] == "source" for name in names)
        if not any(map(self.marks_header, names)) and not has_source:
            option = "--keywords-column" if self.main_field == "keywords" else f"--column {self.main_field}=NAME"
            raise UsageError(f"{place}: no {self.main_field} column {listed(names)}. Name one with {option}.")

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _roles(self, names: tuple[str, ...]) -> list[tuple[str | None, bool, bool]]:
        """Return each column's field, whether it is also passed on, and whether it has a say in the text."""
        roles = []
        for column in names:
            name = self._meaning(column)[0]
            is_renamed = not self.as_first_stored and column_key(column) not in (name, "references")
            roles.append((name, name in NAMED_ONLY or is_renamed, self._is_used(column)))
        return roles

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _template_problem(self, names: tuple[str, ...]) -> str | None:
        return templates.problem_with(self.template, names) if self.template else None

    def row(
        self,
        values: Mapping[str, Any],
        position: int,
        place: str = "",
        problem: str | None = None,
        *,
        has_header: bool = False,
    ) -> Row:
        """Sort a record's columns. A cell that cannot be read becomes the row's `problem`."""
        if (columns := self._for_table(names := tuple(values))) is not self:
            return columns.row(values, position, place, problem, has_header=has_header)
        row, keyword_cells = Row(position, {}, {}, place, problem), {}
        for (column, value), (name, is_passed, is_used) in zip(values.items(), self._roles(names), strict=True):
            if type(value) is not str and value is not None:
                value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and scalars
                if too_deep(value):
                    value = None
                    row.fail(f"{column} is {TOO_DEEP}")
            if is_passed or not name:
                self._pass_on(row, column, value)
            else:
                row.names.append(name)
            if name in _NEVER_TEXT and isinstance(value, Shown):
                value = value.value
            if is_used and (unreadable := problem_with(column, value)):
                row.fail(unreadable)
            if name in ("starts_with", "ends_with") and has_header and value in MAYBE_MISSING:
                row.fail(f"{column} holds {value!r}. Leave the cell empty for a missing value.")
            if name == "keywords":
                keyword_cells[column_key(column)] = value
            elif name:
                row.set_field(name, field_value(name, value, self.separator))
        self._complete(row, keyword_cells, values)
        row.fail(self._misspelling(names))
        return row

    def _complete(self, row: Row, keyword_cells: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Give a row its keywords, the job's defaults and its instruction."""
        order = [key for key in map(column_key, self.keywords) if key in keyword_cells] or sorted(
            keyword_cells, key=_rank
        )
        try:
            keywords = keywords_of(
                {key: keyword_cells[key] for key in order}, self.separator, from_ads=is_from_ads(values)
            )
        except RowError as error:
            keywords = []
            row.fail(f"keywords: {error}")
        has_subject = (
            keywords != [] or "source" in self.defaults or row.fields.keys() & {"relations", "source", "instruction"}
        )
        row.has_id = "id" in row.fields
        fields = row.fields = {"id": row.position, "keywords": keywords, **self.defaults, **row.fields}
        for name in ("keywords", "avoid", "relations", "reference"):
            if name in fields and too_deep(fields[name]):
                fields[name] = None
                row.fail(f"{name} is {TOO_DEEP}")
        fields["id"], fields["keywords"] = plain_text(fields["id"]), plain_text(fields["keywords"])
        if self.template:
            row.fail(self._template_problem(tuple(values)))
            fields["instruction"] = templates.fill(self.template, values)
        if "instruction" in fields and not has_subject:
            row.fail(self._nothing_to_say(values))

    def _nothing_to_say(self, values: Mapping[str, Any]) -> str | None:
        """A shop's row for a variant or an image leaves blank all that the job's instruction could be about."""
        in_template = templates.blank_columns(self.template or "", values)
        blank = [name for name in values if self._meaning(name)[0] == "keywords" and is_blank(values[name])]
        if (self._in_template and not in_template) or not (blank or in_template):
            return None
        return f"there is nothing to write about: the row leaves {', '.join(dict.fromkeys(blank + in_template))} blank"

    def _pass_on(self, row: Row, column: str, value: Any) -> None:
        while column in self._taken or column in row.extra:
            column = f"input_{column}"
        row.names.append(column)
        row.extra[column] = value
        if isinstance(value, Shown):
            row.extra[column], row.formats[column] = value.value, value.number_format

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def _is_used(self, column: str) -> bool:
        """Whether the column has a say in the text."""
        return column_key(column) in self._in_template or self._meaning(column)[0] not in (None, "id", "reference")


def _records(path: str, columns: Columns) -> Iterator[Record]:
    kind = detect_format(path, columns.encoding, columns)
    if kind != "text":
        yield from read_records(path, kind, columns, columns.encoding)
        return
    if columns.named:
        raise UsageError(f"{path}: read as plain text, which has no columns. Name a table .csv or .tsv.")
    for number, text, problem in read_lines(path, columns.encoding):
        if has_content(text) or problem:
            try:
                value = split_line(text, columns.separator) if columns.main_field == "keywords" else text
            except RowError as error:
                value, problem = [], problem or str(error)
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
        name = "standard input" if path == "-" else storage.name(table_folder(path) or path)
        warned, seen = set[str](), dict[str, None]()
        for record in _standard_input(columns, stdin_copy) if path == "-" else _records(path, columns):
            place = f"{name}, {record.place}"
            columns.check_spelling(record.values, place)
            seen |= dict.fromkeys(record.values)
            if is_total(record.values):
                notices.warn(f"{place}: skipped a row of totals")
                continue
            for column in columns.keywords if len(columns.keywords) > 1 else ():
                cell = next((one for key, one in record.values.items() if column_key(key) == column_key(column)), None)
                if column not in warned and may_hold_list(column_key(column), cell, columns.separator):
                    warned.add(column)
                    advice = "If the column holds lists, add --separator ','."
                    notices.warn(f"{place}: {column} is read as one keyword, {str(cell)[:60]!r}. {advice}")
            yield columns.row(record.values, position, place, record.problem, has_header=record.has_header)
            position += 1
        if seen:  # JSON has no header, so only its end shows that a column is missing
            columns.check_named(seen, name)
