"""How a constraint is given: the record of a field, and the parsers that fields share."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

from keystitch.errors import RowError
from keystitch.text.scripts import trim

MAX_PHRASE_CHARS = 200

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:([,.'\s])\d{3})+")

#: Takes a value that is not blank, and the field's name for messages. Raises a `RowError` if the value is bad.
Parser = Callable[[Any, str], Any]


@dataclass(frozen=True)
class Field:
    name: str
    type: Any
    """What `parse` returns, as `int`, `bool`, `str` or lists of `str`. It decides the Arrow type and the flag's."""
    parse: Parser
    help: str
    scope: Literal["row", "job"] = "row"
    """A row's field is a column, and its flag fills in for blank cells. A job's field is a `decode` setting."""
    spellings: tuple[str, ...] = ()
    """Other names that people give such a column. A file that has one is refused, so that no constraint is lost."""


def invalid(message: str) -> RowError:
    return RowError("invalid_request", message)


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty, in any of the ways that files and data frames say so."""
    if isinstance(value, str):
        return not trim(value)
    return value is None or (isinstance(value, Real) and value != value)


def as_text(value: Any, field: str) -> str:
    """Return a string or a number as trimmed NFC text."""
    if isinstance(value, bool) or not isinstance(value, str | Real | Decimal):
        raise invalid(f"{field} must be text, not {'null' if value is None else type(value).__name__}")
    text = "" if is_blank(value) else trim(unicodedata.normalize("NFC", str(value)))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise invalid(f"{field} holds half of a surrogate pair, which is not text") from None
    return text


def as_list(value: Any, field: str, limit: int) -> list[Any]:
    if hasattr(value, "tolist"):  # NumPy arrays, from data frames
        value = value.tolist()
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if len(entries) > limit:
        raise invalid(f"{field} has {len(entries)} entries; the limit is {limit}")
    return entries


def as_phrases(value: Any, field: str, limit: int) -> tuple[str, ...]:
    texts = tuple(as_text(entry, field) for entry in as_list(value, field, limit))
    if not all(texts):
        raise invalid(f"{field} has a blank entry")
    if (longest := max(map(len, texts), default=0)) > MAX_PHRASE_CHARS:
        raise invalid(f"{field} has an entry of {longest} characters; the limit is {MAX_PHRASE_CHARS}")
    return texts


def passage(limit: int) -> Parser:
    """Return a parser for text of at most `limit` characters."""

    def parse(value: Any, field: str) -> str:
        if len(text := as_text(value, field)) > limit:
            raise invalid(f"{field} has {len(text)} characters; the limit is {limit}")
        return text

    return parse


def whole_number(least: int = 1, most: int = 1_000_000) -> Parser:
    """Return a parser for a count, which may be typed as `1,200` or `12.0`."""

    def parse(value: Any, field: str) -> int:
        try:
            text = as_text(value, field)
            if grouped := _THOUSANDS.fullmatch(text):  # but 1.000 may be one, or a thousand
                text = "" if grouped[1] == "." else text.replace(grouped[1], "")
            number = float(text)
        except ValueError:
            number = -1
        if not least <= number <= most or number != int(number):
            raise invalid(f"{field} must be a whole number from {least} to {most}, not {str(value)[:40]!r}")
        return int(number)

    return parse


def switch(name: str, help: str) -> Field:
    """Return the field of a job's setting that is on or off."""
    return Field(name, bool, lambda value, _: bool(value), help, "job")


def bound_spellings(side: Literal["min", "max"], *units: str) -> tuple[str, ...]:
    """Return the usual names of a bound, such as `maximum_words`, `words_max` and `word_limit`."""
    shapes = (f"{side}_{{}}", f"{side}imum_{{}}", f"{{}}_{side}", *(["{}_limit"] if side == "max" else []))
    return tuple(shape.format(unit) for unit in units for shape in shapes)
