"""Tables as people save them: with any delimiter and with titles above the header."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from keystitch.constraints.fields import is_blank
from keystitch.errors import UsageError
from keystitch.files.lines import MAX_LINE_BYTES, Line, has_content, read_lines
from keystitch.files.values import Formula, problem_with
from keystitch.text.scripts import visible

_HEADER_WITHIN_ROWS = 30
_DELIMITERS = ",;\t|"


@dataclass
class Record:
    place: str
    """Where it stands in its file, such as `line 3`."""
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    has_header: bool = False
    """Whether it comes from CSV, TSV or a workbook, which cannot tell a word for a missing value from text."""
    source: "Source | None" = None


class Renamed(str):
    """The name that is made up for a column whose `header` is blank or repeats an earlier one."""

    header: str


class Header(Protocol):
    """What a reader expects of a table's first row."""

    def marks_header(self, name: str) -> bool:
        """Whether a cell with this text shows its row to be the header."""

    def check_header(self, names: list[str], place: str) -> None:
        """Raise a `UsageError` unless a table with these columns can be read."""


class Cells(NamedTuple):
    number: int
    cells: list[Any]
    problem: str | None = None
    text: str = ""
    """The line before it was split."""

    def filled(self) -> int:
        return sum(cell is not None and not is_blank(cell) for cell in self.cells)

    def has_content(self) -> bool:
        return self.text[:1].isalnum() or (bool(self.filled()) and (not self.text or has_content(self.text)))


class Source(NamedTuple):
    """Where a record's cells stand in a table, for whoever writes into it."""

    row: Cells
    header: Cells
    names: list[str]
    delimiter: str


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Max Words` and `max_words` are the same column."""
    return re.sub(r"[\s_-]+", "_", visible(name).strip().casefold())


def is_output(names: Iterable[str]) -> bool:
    """Whether a table with these columns is an output of `generate`."""
    return {"keywords", "text", "error_code", "method", "model"}.issubset(names)


def listed(names: Iterable[str]) -> str:
    """Name a table's columns in a message."""
    return f"(found: {', '.join(name[:40] for name in itertools.islice(names, 20))})"


def find_header(rows: Iterable[Cells], header: Header) -> Cells | None:
    """A lone `Keywords` is a title if a table stands below it, and a header if lists of keywords do."""
    top = [row for row in rows if row.filled()]
    named = [row for row in top if any(isinstance(cell, str) and header.marks_header(cell) for cell in row.cells)]
    wide = next((row for row in named if row.filled() > 1), None)
    if wide is None or wide is named[0]:
        return next(iter(named), None)
    above, below = top[top.index(named[0]) : top.index(wide)], top[top.index(wide) + 1 :]
    is_even = 2 * sum(len(row.cells) == len(wide.cells) for row in below) > len(below)
    is_apart = len(named[0].cells) > 1 or above[-1].number + 1 < wide.number
    return wide if is_apart or (is_even and max(map(Cells.filled, above)) == 1) else named[0]


def _distinct(headers: Iterable[str]) -> Iterator[str]:
    """Name a blank column `column_3`, and the second of two `image.1`, as pandas does."""
    counts = Counter[str]()
    for number, header in enumerate(headers, 1):
        name = header
        if not header or counts[header]:
            name = Renamed(f"{header}.{counts[header]}" if header else f"column_{number}")
            name.header = header
        counts[header] += 1
        yield name


def _value(cell: Any) -> Any:
    if type(cell) is str and cell.isascii():
        return cell.strip() or None
    return None if is_blank(cell) else cell.strip() if type(cell) is str else cell


def table_records(path: str, rows: Iterator[Cells], header: Header, delimiter: str) -> Iterator[Record]:
    rows = (row for row in rows if row.problem or row.has_content())
    top = list(itertools.islice(rows, _HEADER_WITHIN_ROWS))
    if not top:
        return
    first = find_header(top, header) or max(top, key=Cells.filled)
    headers = ["" if is_blank(cell) else str(cell).strip() for cell in first.cells]
    if top[0].problem and not find_header(top, header):
        raise UsageError(f"{path}, line {top[0].number}: {top[0].problem}")
    header.check_header([name for name in headers if name], f"{path}, line {first.number}")
    needed = [] if is_output(headers) else [name for name in headers if name and header.marks_header(name)]
    for index, name in enumerate(needed):
        if column_key(name) in map(column_key, needed[:index]):
            raise UsageError(f"{path}, line {first.number}: two columns are called {name!r}. Rename one.")
    names, again = list(_distinct(headers)), [name or None for name in headers]
    for row in itertools.chain(top[top.index(first) + 1 :], rows):
        number, cells, problem, text = row
        if len(names) == 1 and len(cells) > 1 and delimiter:  # one column, typed without quotes
            cells = [delimiter.join(cells) if '""' in text else text]
        cells = list(map(_value, cells))
        if cells == again:  # the header again, from joined files
            continue
        source = Source(row, first, names, delimiter)
        if delimiter and len(cells) == len(names) and all(headers):
            yield Record(f"line {number}", dict(zip(names, cells, strict=True)), problem, True, source)
            continue
        if delimiter and any(cell is not None for cell in cells[len(names) :]):
            problem = f"{len(cells)} cells under {len(names)} columns. Quote a cell that holds {delimiter!r}."
        columns = names if len(cells) <= len(names) else _distinct(headers + [""] * (len(cells) - len(names)))
        named = itertools.zip_longest(columns, cells)
        values = {name: cell for name, cell in named if cell is not None or getattr(name, "header", None) != ""}
        formulas = (problem_with(name, values[name]) for name in needed if isinstance(values[name], Formula))
        yield Record(f"line {number}", values, problem or next(formulas, None), True, source)


def _split_lines(path: str, lines: Iterator[Line], delimiter: str) -> Iterator[Cells]:
    taken: list[Line] = []
    again: deque[Line] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line.text + "\n"

    width, quotes_text = 0, False
    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells, error = next(reader), ""
        except StopIteration:
            return
        except csv.Error as problem:
            cells, error = [], str(problem)
        if len(taken) == 1 and len(cells) == width and not quotes_text:
            yield Cells(taken[0].number, cells, taken[0].problem, taken[0].text)
            continue
        first, rest = taken[0], [line for line in taken[1:] if line.text]
        # Many writers of TSV never quote. Where each line is a whole row as it stands, a quote is text.
        is_whole = width > 1 and all(line.text.count("\t") + 1 == width for line in [first, *rest * (not error)])
        if delimiter == "\t" and is_whole and (rest or len(cells) != width):
            cells = first.text.split("\t")
            again.extendleft(reversed(rest))
            del taken[1:]
            reader = csv.reader(feed(), reader.dialect)
        elif error and (rest or "end of data" in error):
            raise UsageError(f"{path}, line {first.number}: a quote opens here and is not closed")
        elif error:  # text after a closing quote: in TSV the quotes are text, in CSV it is a stray space
            lenient = csv.reader([first.text], delimiter=delimiter, skipinitialspace=True)
            cells = first.text.split("\t") if delimiter == "\t" else next(lenient)
        if not width:
            quotes_text = first.text == delimiter.join(f'"{cell}"' for cell in cells)
        elif quotes_text and "NA" in cells and not any('"NA"' in line.text for line in taken):
            cells = ["" if cell == "NA" else cell for cell in cells]  # R quotes all text, so a bare NA is none
        width = max(width, len(cells))
        unreadable = next((line.problem for line in taken if line.problem), None)
        yield Cells(first.number, cells, unreadable, "\n".join(line.text for line in taken))


def _line_by_line(lines: list[Line], delimiter: str) -> list[Cells]:
    readers = (csv.reader([line.text[:10_000]], delimiter=delimiter, skipinitialspace=True) for line in lines)
    return [Cells(line.number, next(reader, [])) for line, reader in zip(lines, readers, strict=True)]


def find_delimiter(lines: list[Line], header: Header) -> str | None:
    """The delimiter under which `lines` have the expected header, and the widest one."""
    found = {mark: find_header(_line_by_line(lines, mark), header) for mark in _DELIMITERS}
    widths = {mark: len(row.cells) for mark, row in found.items() if row}
    return max(widths, key=widths.__getitem__, default=None)


def is_table(lines: list[Line], header: Header) -> bool:
    """Whether `lines` have the header, and mostly rows of its width. Only above tabs can a title be told from text."""
    rows = _line_by_line(lines, delimiter := find_delimiter(lines, header) or ",")
    if not (first := find_header(rows, header)):
        return False
    widths, at = [len(row.cells) for row in rows], rows.index(first)
    has_data_above = at and (delimiter != "\t" or max(widths[:at]) > 1)
    return not has_data_above and widths[at] > 1 and 2 * widths[at + 1 :].count(widths[at]) > len(widths) - at - 1


def read_delimited(path: str, header: Header, encoding: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, _HEADER_WITHIN_ROWS))
    delimiter = find_delimiter(top, header) or max(_DELIMITERS, key=lambda mark: top[0].text.count(mark) if top else 0)
    yield from table_records(path, _split_lines(path, itertools.chain(top, lines), delimiter), header, delimiter)
