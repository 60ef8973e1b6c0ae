"""Lists that are typed into one cell or one line."""

import contextlib
import json
import re
from typing import Any

#: A comma, unless it groups the thousands of a number.
_COMMA = re.compile(r"(?<!\d),|,(?!\d{3}(?!\d))|(?<=\d{4}),")
_OR = re.compile(r"\s+/\s+")


def alternatives(keyword: str) -> str | list[str]:
    """`swim / swam` is any one of the two."""
    choices = _OR.split(keyword.strip())
    return choices if len(choices) > 1 else choices[0]


def _entries(parts: list[str]) -> list[Any]:
    return [alternatives(part) for part in parts if part.strip()]


def split_cell(cell: str, separator: str | None = None) -> list[Any]:
    """A JSON list, or else entries parted by the first of these that the cell has: new line, tab, `|`, `;`, `,`."""
    if re.match(r"""\s*\[\s*["'\[\]\d]""", cell):
        for text in (cell, re.sub(r"(?<=[\[ ,])'|'(?=[\],])", '"', cell)):  # data frames save lists with '
            with contextlib.suppress(ValueError, RecursionError):
                return list(json.loads(text, parse_float=str))
    separator = separator or next((mark for mark in "\n\t|;" if mark in cell), None)
    return _entries(cell.split(separator) if separator else _COMMA.split(cell))


def split_line(line: str, separator: str | None = None) -> list[Any]:
    """Entries parted by tabs if the line has any, else by commas, else by spaces."""
    line = line.strip()
    if separator or "\t" in line:
        return _entries(line.split(separator or "\t"))
    return _entries(_COMMA.split(line) if _COMMA.search(line) else re.split(r"(?<![/\s])\s+(?![/\s])", line))


def split_triple(text: str) -> list[str]:
    """`head | label | dependent`, or just three words."""
    return [part.strip() for part in text.split("|")] if "|" in text else text.split()


def split_triples(cell: str) -> list[Any]:
    """A JSON list, WebNLG's `<H> head <R> label <T> tail` any number of times, or triples parted by `;` or lines."""
    if cell.lstrip().startswith("<H>"):
        return [[part.strip() for part in re.split("<R>|<T>", triple)] for triple in cell.split("<H>")[1:]]
    if cell.lstrip().startswith("["):
        return split_cell(cell)
    return [split_triple(part) for part in re.split("[;\n]", cell) if part.strip()]
