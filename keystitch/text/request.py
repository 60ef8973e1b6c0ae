"""A request, and how one is read from a row."""

import difflib
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from keystitch.errors import RowError
from keystitch.text.scripts import trim

BOUNDS = {"min_words": 400, "max_words": 1_000_000, "max_chars": 1_000_000}
SENTENCE_BOUNDS = {"min_sentences": 100, "max_sentences": 1_000_000}
#: Fields that the first release lacked. A user's column may have such a name and mean something else.
NEWER_FIELDS = ("instruction", "starts_with", "ends_with", *SENTENCE_BOUNDS)
FIELDS = ("id", "keywords", "order", "avoid", *BOUNDS, "relations", "source", "reference", *NEWER_FIELDS)

MAX_ALTERNATIVES = 32
MAX_KEYWORD_CHARS = 200
MAX_AVOID = 1000
MAX_SOURCE_CHARS = 20_000
MAX_EDGE_CHARS = 1000

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:([,.'\s])\d{3})+")


@dataclass(frozen=True)
class Request:
    id: str
    keywords: tuple[tuple[str, ...], ...]
    """For each keyword, the strings of which one must appear."""
    ordered: bool = True
    avoid: tuple[str, ...] = ()
    min_words: int | None = None
    max_words: int | None = None
    max_chars: int | None = None
    relations: tuple[tuple[str, ...], ...] = ()
    source: str | None = None
    references: tuple[str, ...] = ()
    relation_words: int = 0
    """How many of the keywords, at their end, come from relations. These may stand anywhere in the text."""
    instruction: str | None = None
    starts_with: str | None = None
    ends_with: str | None = None
    min_sentences: int | None = None
    max_sentences: int | None = None
    capitalised: frozenset[str] = frozenset()
    """Forms of keywords that count only at the start of a sentence."""
    numbers: frozenset[str] | None = None
    """The only numbers that may be written, if that is limited."""

    @property
    def own_keywords(self) -> int:
        return len(self.keywords) - self.relation_words

    def describe(self, separator: str = " · ") -> str:
        keywords = (" / ".join(choices) for choices in self.keywords[: self.own_keywords])
        source = [] if self.own_keywords else list(filter(None, [self.instruction, self.source]))
        return separator.join([*keywords, *map(" | ".join, self.relations), *source])


def _invalid(message: str) -> RowError:
    return RowError("invalid_request", message)


def is_blank(value: Any) -> bool:
    """Whether a cell is empty, in any of the ways that files and data frames say so."""
    if isinstance(value, str):
        return not trim(value)
    return value is None or (isinstance(value, float) and value != value)


def as_text(value: Any, field: str) -> str:
    """A string or a number as trimmed NFC text."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise _invalid(f"{field} must be text, not {'null' if value is None else type(value).__name__}")
    text = "" if is_blank(value) else trim(unicodedata.normalize("NFC", str(value)))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _invalid(f"{field} holds half of a surrogate pair, which is not text") from None
    return text


def _as_list(value: Any, field: str, limit: int) -> list[Any]:
    if hasattr(value, "tolist"):  # NumPy arrays, from data frames
        value = value.tolist()
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if len(entries) > limit:
        raise _invalid(f"{field} has {len(entries)} entries; the limit is {limit}")
    return entries


def phrases(value: Any, field: str, limit: int) -> tuple[str, ...]:
    texts = tuple(as_text(entry, field) for entry in _as_list(value, field, limit))
    if not all(texts):
        raise _invalid(f"{field} has a blank entry")
    if (longest := max(map(len, texts), default=0)) > MAX_KEYWORD_CHARS:
        raise _invalid(f"{field} has an entry of {longest} characters; the limit is {MAX_KEYWORD_CHARS}")
    return texts


def _keywords(value: Any, field: str) -> tuple[tuple[str, ...], ...]:
    entries = [phrases(entry, field, MAX_ALTERNATIVES) for entry in _as_list(value, field, MAX_KEYWORDS)]
    if not all(entries):
        raise _invalid("keywords has an empty list of alternatives")
    return tuple(tuple(dict.fromkeys(choices)) for choices in entries)


def _bound(value: Any, field: str) -> int:
    least, most = 0 if field.startswith("min_") else 1, (BOUNDS | SENTENCE_BOUNDS)[field]
    try:
        text = as_text(value, field)
        if grouped := _THOUSANDS.fullmatch(text):  # but 1.000 is one, or a thousand
            text = "" if grouped[1] == "." else text.replace(grouped[1], "")
        number = float(text)
    except ValueError:
        number = -1
    if not least <= number <= most or number != int(number):
        raise _invalid(f"{field} must be a whole number from {least} to {most}, not {str(value)[:40]!r}")
    return int(number)


def _order(value: Any, field: str) -> str:
    order = as_text(value, field).lower()
    if order not in ("fixed", "free"):
        raise _invalid(f"order must be fixed or free, not {order[:40]!r}. (`--column order=` passes the column on.)")
    return order


def _relations(value: Any, field: str) -> tuple[tuple[str, ...], ...]:
    triples = tuple(phrases(triple, field, 3) for triple in _as_list(value, field, MAX_KEYWORDS))
    if any(len(triple) != 3 for triple in triples):
        raise _invalid("relations must be [head, label, dependent] triples")
    return triples


def _passage(value: Any, field: str, limit: int = MAX_SOURCE_CHARS) -> str:
    text = as_text(value, field)
    if len(text) > limit:
        raise _invalid(f"{field} has {len(text)} characters; the limit is {limit}")
    return text


_READERS = {
    "id": as_text,
    "keywords": _keywords,
    "order": _order,
    "avoid": lambda value, field: phrases(value, field, MAX_AVOID),
    **dict.fromkeys(BOUNDS | SENTENCE_BOUNDS, _bound),
    "relations": _relations,
    "source": _passage,
    "instruction": _passage,
    **dict.fromkeys(("starts_with", "ends_with"), lambda value, field: _passage(value, field, MAX_EDGE_CHARS)),
    "reference": lambda value, field: tuple(as_text(entry, field) for entry in _as_list(value, field, 1000)),
}


def read_field(row: Mapping[str, Any], field: str) -> Any:
    """One field in its regular shape; None where it is blank."""
    value = row.get(field)
    return None if is_blank(value) else _READERS[field](value, field)


def fits(value: Any, field: str) -> bool:
    try:
        read_field({field: value}, field)
    except RowError:
        return False
    return True


def misspelt_field(name: str) -> str | None:
    """The constraint that a column was probably meant to be. Passing it through would drop the constraint unseen."""
    constraints = ("keywords", "avoid", *BOUNDS, "relations")
    nearest = difflib.get_close_matches(name.lower(), constraints, n=1, cutoff=0.8)
    return nearest[0] if nearest and abs(len(nearest[0]) - len(name)) <= 2 else None


def parse_request(row: Mapping[str, Any], position: int, *, source_suffices: bool = False) -> Request:
    """The request in `row`, whose other keys are ignored."""
    fields = {field: read_field(row, field) for field in FIELDS}
    if not any(fields[name] for name in ("keywords", "relations", "instruction", *["source"] * source_suffices)):
        raise _invalid(f"the request has no {'source' if source_suffices else 'keywords'}")
    return Request(
        id=fields["id"] or str(position),
        keywords=fields["keywords"] or (),
        ordered=fields["order"] != "free",
        avoid=fields["avoid"] or (),
        min_words=fields["min_words"],
        max_words=fields["max_words"],
        max_chars=fields["max_chars"],
        relations=fields["relations"] or (),
        source=fields["source"],
        references=fields["reference"] or (),
        **{name: fields[name] for name in NEWER_FIELDS},
    )


MAX_KEYWORDS = 32
