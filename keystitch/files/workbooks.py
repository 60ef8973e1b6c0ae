"""xlsx workbooks, read as their cells show."""

import errno
import itertools
import os
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files.number_formats import Shown
from keystitch.files.tables import Cells, Header, Record, find_header, table_records

MAX_ROWS, MAX_COLUMNS = 1_048_576, 1000
#: A workbook may unpack to this many times its size, and its cells, which may share a text, to ten times that.
MAX_EXPANSION, FREE_BYTES = 100, 16_000_000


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


def _rows(path: str, sheet: Any, room: int) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
    left = room
    for number, row in enumerate(sheet.iter_rows(), 1):
        if not row and number <= MAX_ROWS:
            continue
        cells = list(map(_shown, row[:MAX_COLUMNS]))
        if number > MAX_ROWS or any(cell.value is not None for cell in row[MAX_COLUMNS:]):
            raise UsageError(f"{path}: a sheet may have {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns")
        if (left := left - len(row) - sum(len(cell) for cell in cells if isinstance(cell, str))) < 0:
            raise UsageError(f"{path}: its cells expand to more than {room:,} characters, the limit for its size")
        yield Cells(number, cells)


def read_workbook(path: str, header: Header) -> Iterator[Record]:
    import openpyxl

    try:
        with storage.reading(path) as file:
            room = max(FREE_BYTES, MAX_EXPANSION * file.seek(0, os.SEEK_END))
            if (size := sum(part.file_size for part in zipfile.ZipFile(file).infolist())) > room:
                raise UsageError(f"{path}: expands to {size:,} bytes, and the limit for its size is {room:,}")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            fit = [one for one in visible if find_header(itertools.islice(_rows(path, one, 10 * room), 100), header)]
            if len(fit) > 1:
                raise UsageError(f"{path}: sheets {fit[0].title!r} and {fit[1].title!r} both fit. Keep one per file.")
            yield from table_records(path, _rows(path, (fit or visible)[0], 10 * room), header, "")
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
