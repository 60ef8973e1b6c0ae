"""Tables as people save them: CSV, TSV and xlsx, with any delimiter and with titles above the header."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files.lines import MAX_LINE_BYTES, Line, read_lines
from keystitch.text.request import is_blank

_HEADER_WITHIN_ROWS = 30
_DELIMITERS = ",;\t|"


@dataclass
class Record:
    place: str
    """Where it stands in its file, such as `line 3`."""
    values: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


class Header(Protocol):
    """What a reader expects of a table's first row."""

    def marks_header(self, name: str) -> bool:
        """Whether a cell with this text shows its row to be the header."""

    def check_header(self, names: list[str], place: str) -> None:
        """Raise a `UsageError` unless a table with these columns can be read."""


class _Cells(NamedTuple):
    number: int
    cells: list[Any]
    problem: str | None = None

    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)


def column_key(name: str) -> str:
    """`Max Words` and `max_words` are the same column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _find_header(rows: Iterable[_Cells], header: Header) -> _Cells | None:
    named = [row for row in rows if any(isinstance(cell, str) and header.marks_header(cell) for cell in row.cells)]
    # A lone `Keywords` above a wider header is a title.
    return next((row for row in named if row.filled() > 1), named[0] if named else None)


def _records(path: str, rows: Iterator[_Cells], header: Header, delimiter: str) -> Iterator[Record]:
    rows = (row for row in rows if row.filled() or row.problem)
    top = list(itertools.islice(rows, _HEADER_WITHIN_ROWS))
    if not top:
        return
    first = _find_header(top, header) or max(top, key=_Cells.filled)
    names = ["" if is_blank(cell) else str(cell).strip() for cell in first.cells]
    header.check_header([name for name in names if name], f"{path}, line {first.number}")
    keys = [column_key(name) for name in names]
    for index, key in enumerate(keys):
        if key and key in keys[:index]:
            raise UsageError(f"{path}, line {first.number}: two columns are called {names[index]!r}. Rename one.")
    for number, cells, problem in itertools.chain(top[top.index(first) + 1 :], rows):
        if len(names) == 1 and len(cells) > 1 and delimiter:  # one column, typed without quotes
            cells = [delimiter.join(cells)]
        cells = [None if is_blank(cell) else cell.strip() if isinstance(cell, str) else cell for cell in cells]
        if cells == [name or None for name in names]:  # the header again, from joined files
            continue
        if delimiter and any(cell is not None for cell in cells[len(names) :]):
            problem = f"{len(cells)} cells under {len(names)} columns. Quote a cell that holds {delimiter!r}."
        values = {
            name or f"column_{index + 1}": cell
            for index, (name, cell) in enumerate(itertools.zip_longest(names, cells))
            if name or cell is not None
        }
        yield Record(f"line {number}", values, problem)


def _split_lines(path: str, lines: Iterable[Line], delimiter: str) -> Iterator[_Cells]:
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text + "\n"

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise UsageError(f"{path}, line {taken[0].number}: a quote opens here and is not closed") from error
            # Text after a closing quote: in TSV the quotes are text, in CSV it is a stray space.
            lenient = csv.reader([taken[0].text], delimiter=delimiter, skipinitialspace=True)
            cells = taken[0].text.split("\t") if delimiter == "\t" else next(lenient)
        yield _Cells(taken[0].number, cells, next((line.problem for line in taken if line.problem), None))


def find_delimiter(lines: list[Line], header: Header) -> str | None:
    """The delimiter under which `lines` have the expected header, and the widest one."""
    widths = {}
    for delimiter in _DELIMITERS:
        rows = (
            _Cells(line.number, next(csv.reader([line.text[:10_000]], delimiter=delimiter, skipinitialspace=True), []))
            for line in lines
        )
        if found := _find_header(rows, header):
            widths[delimiter] = len(found.cells)
    return max(widths, key=widths.__getitem__, default=None)


def read_delimited(path: str, header: Header, encoding: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, _HEADER_WITHIN_ROWS))
    delimiter = find_delimiter(top, header) or max(_DELIMITERS, key=lambda mark: top[0].text.count(mark) if top else 0)
    yield from _records(path, _split_lines(path, itertools.chain(top, lines), delimiter), header, delimiter)


def _shown(cell: Any) -> Any:
    """A cell's value, with the leading zeros that its format shows."""
    if isinstance(cell.value, bool) or not isinstance(cell.value, int | float) or cell.value != int(cell.value):
        return cell.value
    if re.fullmatch("00+", cell.number_format):
        return str(int(cell.value)).zfill(len(cell.number_format))
    return int(cell.value)


def read_workbook(path: str, header: Header) -> Iterator[Record]:
    import openpyxl

    def rows(sheet: Any) -> Iterator[_Cells]:
        sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
        return (_Cells(number, [*map(_shown, row)]) for number, row in enumerate(sheet.iter_rows(), 1))

    try:
        book = openpyxl.load_workbook(io.BytesIO(storage.read_bytes(path)), read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = [sheet for sheet in visible if _find_header(itertools.islice(rows(sheet), 100), header)]
        if len(sheets) > 1:
            raise UsageError(f"{path}: sheets {sheets[0].title!r} and {sheets[1].title!r} both fit. Keep one per file.")
        yield from _records(path, rows((sheets or visible)[0]), header, "")
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise UsageError(f"{path}: not a readable xlsx workbook ({error})") from error
