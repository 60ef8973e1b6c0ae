"""xlsx workbooks, read as their cells show."""

import errno
import fnmatch
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files.number_formats import Shown
from keystitch.files.tables import Cells, Header, Record, find_header, table_records
from keystitch.files.values import Formula

MAX_ROWS, MAX_COLUMNS = 1_048_576, 1000
#: A workbook may unpack to this many times its size, and its cells, which may share a text, to ten times that.
MAX_EXPANSION, FREE_BYTES = 100, 16_000_000
_HAS_LAYOUT = re.compile(rb"[<:](f[\s>/]|mergeCell)")


def _shown(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if (value := cell.value) is None or isinstance(value, str):
        return unescape(value) if value and "_x" in value else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int and cell.number_format == "General":
        return value
    shown = Shown.of(value, cell.number_format)
    return str(shown) if len(cell.number_format) > 1 and not cell.number_format.strip("0") else shown  # 007 is text


class _Layout(NamedTuple):
    """What openpyxl does not tell of a sheet that it reads row by row. Cells go by row and column, from 1."""

    merged: dict[tuple[int, int], int]
    """The last row of each merged range, by its first cell."""
    formulas: dict[tuple[int, int], Formula]
    """Those without a result."""


def _layout(sheet: Any, *, is_uncomputed: bool) -> _Layout:
    """In a workbook that `is_uncomputed`, the result 0 is a placeholder, as XlsxWriter saves one."""
    from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
    from openpyxl.xml.functions import iterparse

    layout, number = _Layout({}, {}), 0
    with sheet._get_source() as source:
        parts = iter(lambda: source.read(1 << 20), b"")
        if not any(_HAS_LAYOUT.search(b"".join(pair)) for pair in itertools.pairwise(itertools.chain([b""], parts))):
            return layout  # parsing the sheet twice would take half as long again
        source.seek(0)
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                left, top, _, bottom = range_boundaries(element.get("ref"))
                layout.merged[top, left] = bottom
            elif element.tag.endswith("}row"):
                number = int(element.get("r", number + 1))
                for column, cell in enumerate(element, 1):
                    text, result = cell.findtext("{*}f"), cell.findtext("{*}v")
                    is_missing = result is None or (not result and cell.get("t") != "str")
                    if text is not None and (is_missing or (is_uncomputed and result == "0")):
                        formula = Formula(f"={text}")
                        formula.cell = cell.get("r") or f"{get_column_letter(column)}{number}"
                        layout.formulas[coordinate_to_tuple(formula.cell)] = formula
                element.clear()
    return layout


def _rows(path: str, sheet: Any, room: int, layout: _Layout) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
    left, merged = room, dict[int, tuple[int, Any]]()
    for number, row in enumerate(sheet.iter_rows(), 1):
        if not row and number <= MAX_ROWS:
            continue
        if number > MAX_ROWS or any(cell.value is not None for cell in row[MAX_COLUMNS:]):
            raise UsageError(f"{path}: a sheet may have {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns")
        cells = [layout.formulas.get((number, at)) or _shown(cell) for at, cell in enumerate(row[:MAX_COLUMNS], 1)]
        for at, (last, value) in merged.items() if any(cell is not None for cell in cells) else ():
            if number <= last:  # a cell that is merged over several rows holds for each
                cells += [None] * (at - len(cells))
                cells[at - 1] = value
        merged |= {at: (end, cell) for at, cell in enumerate(cells, 1) if (end := layout.merged.get((number, at)))}
        if (left := left - len(row) - sum(len(cell) for cell in cells if isinstance(cell, str))) < 0:
            raise UsageError(f"{path}: its cells expand to more than {room:,} characters, the limit for its size")
        yield Cells(number, cells)


def read_workbook(path: str, header: Header) -> Iterator[Record]:
    import openpyxl

    try:
        with storage.reading(path) as file:
            room = max(FREE_BYTES, MAX_EXPANSION * file.seek(0, os.SEEK_END))
            archive = zipfile.ZipFile(file)
            if (size := sum(part.file_size for part in archive.infolist())) > room:
                raise UsageError(f"{path}: expands to {size:,} bytes, and the limit for its size is {room:,}")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            tops = ((one, itertools.islice(_rows(path, one, 10 * room, _Layout({}, {})), 100)) for one in visible)
            fit = [one for one, top in tops if find_header(top, header)]
            if len(fit) > 1:
                raise UsageError(f"{path}: sheets {fit[0].title!r} and {fit[1].title!r} both fit. Keep one per file.")
            sheet, books = (fit or visible)[0], fnmatch.filter(archive.namelist(), "*/workbook.xml")
            layout = _layout(sheet, is_uncomputed=any(b'fullCalcOnLoad="1"' in archive.read(one) for one in books))
            yield from table_records(path, _rows(path, sheet, 10 * room, layout), header, "")
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        SyntaxError,
        OSError,
        ValueError,
        TypeError,
    ) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # the store has failed, not the file
            raise
        raise UsageError(f"{path}: not a readable xlsx workbook ({error})") from error
