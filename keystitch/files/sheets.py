"""Output rows as an xlsx sheet, for people to read: keywords in bold, and failed rows in red."""

import datetime
import functools
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import IO, Any

from keystitch.errors import UsageError
from keystitch.files.ledger import APPROVED, REJECTED
from keystitch.files.workbooks import MAX_ROWS

MAX_CELL_CHARS = 32_767
_MAX_DIGITS = 15
_FAILED = {"bg_color": "#FFC7CE", "font_color": "#9C0006"}
_WIDTHS, _USUAL_WIDTH = {"text": 70, "keywords": 32, "error": 32, "note": 32, "warning": 32, "id": 10, "score": 8}, 16
#: XlsxWriter escapes these twice in a rich string, so a text that has one goes without bold.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_")
_DATE_FORMATS = {datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.date: "yyyy-mm-dd", datetime.time: "hh:mm:ss"}


def check_rows(count: int, place: str) -> None:
    if count >= MAX_ROWS:
        raise UsageError(f"{place}: an xlsx sheet holds {MAX_ROWS - 1:,} rows. Write to .csv or to a folder.")


def check_cell(text: str, place: str) -> None:
    if 2 * len(text) > MAX_CELL_CHARS and len(text.encode("utf-16-le")) > 2 * MAX_CELL_CHARS:
        raise UsageError(f"{place}: an xlsx cell holds {MAX_CELL_CHARS:,} characters. Write to .csv or to a folder.")


def _is_kept_exactly(value: Any) -> bool:
    """Excel has 15 digits, no time zones and no day before 1900. What it would change is written as text."""
    if type(value) in _DATE_FORMATS:
        return getattr(value, "year", 1901) > 1900 and not getattr(value, "tzinfo", None)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= _MAX_DIGITS and math.isfinite(value)
    return isinstance(value, float) and math.isfinite(value)


def _runs(text: str, spans: Iterable[Sequence[int] | None], bold: Any) -> list[Any]:
    edges = [0, *itertools.chain.from_iterable(sorted(tuple(span) for span in spans if span)), len(text)]
    parts = [text[start:end] for start, end in itertools.pairwise(edges)]
    return [run for index, part in enumerate(parts) if part for run in ([bold, part] if index % 2 else [part])]


def write_sheet(
    file: IO[bytes],
    rows: Iterable[Mapping[str, Any]],
    names: Mapping[str, str],
    formats: Mapping[str, str],
    as_text: Callable[[str, Any], str],
    review: str | None,
) -> None:
    """`names` has each column's header, and `formats` its number format. Text is only ever written as a string.

    `review` is the column for verdicts. Without one, all columns are the user's own, and none is marked.
    """
    import xlsxwriter

    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        sheet, bold, number = book.add_worksheet("texts"), book.add_format({"bold": True}), 0

        @functools.cache
        def style(number_format: str, *, failed: bool = False, wrap: bool = False, bold: bool = False) -> Any:
            look = {"num_format": number_format, "text_wrap": wrap, "bold": bold, "valign": "top"}
            return book.add_format(look | (_FAILED if failed else {}))

        for column, name in enumerate(names):
            sheet.set_column(column, column, _WIDTHS.get(name, _USUAL_WIDTH))
            sheet.write_string(0, column, names[name], style("@", bold=True))
        for number, row in enumerate(rows, 1):
            check_rows(number, f"row {number}")
            failed = bool(review and row["error"])
            for column, name in enumerate(names):
                if _is_kept_exactly(value := row.get(name)):
                    number_format = formats.get(name) or _DATE_FORMATS.get(type(value), "General")
                    sheet.write(number, column, value, style(number_format, failed=failed))
                    continue
                check_cell(text := as_text(name, value), f"row {number}, {name}")
                has_spans = review and name == "text" and not _ESCAPED.search(text)
                runs = _runs(text, row["spans"] or (), bold) if has_spans else []
                # In a cell that is formatted as text, `=1+1` is no formula even after it has been edited.
                look = style("@", failed=failed, wrap=name == "text", bold=runs == [bold, text])
                if len(runs) > 2:
                    sheet.write_rich_string(number, column, *runs, look)
                elif text:
                    sheet.write_string(number, column, text, look)
                else:
                    sheet.write_blank(number, column, None, look)
        if review and review in names and number:
            at = list(names).index(review)
            sheet.data_validation(1, at, number, at, {"validate": "list", "source": [APPROVED, REJECTED]})
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, number, len(names) - 1)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:  # a full disk
            raise error.args[0] from None
