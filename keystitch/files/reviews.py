"""The columns of an output that are there for its reviewers."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from keystitch.files.ledger import Entry, Text, digest
from keystitch.files.tables import column_key

COLUMNS = ("review", "note", "warning", "text_id")
#: The column of a job without `fields`.
TEXT = "text"
_TEXT_ID = re.compile(r"t([\da-f]{16})([\da-f]{4})([\da-f]{4})-([\da-f]{8})([\da-f]{6})")


@functools.lru_cache(maxsize=16)
def _column_names(own: tuple[str, ...]) -> dict[str, str]:
    taken, names = set(map(column_key, own)), {}
    for name in COLUMNS:
        names[name] = name
        while names[name] in taken:
            names[name] = f"text_{names[name]}"
    return names


def column_names(own_columns: Iterable[str]) -> Mapping[str, str]:
    """Return what an output calls each of them. Beside the user's own `note`, ours is `text_note`."""
    return _column_names(tuple(own_columns))


def short_digest(*values: Any, digits: int) -> int:
    return digest(*values) % 16**digits


class TextId(NamedTuple):
    """Names a text, and says what its row showed when it was written out.

    So a row that comes back tells what a person has changed in it, however old the copy is, and whatever a spreadsheet
    has done to the other cells.
    """

    identity: int
    column: int
    content: int
    text: int
    verdict: int

    @classmethod
    def of(cls, entry: Entry, column: str, text: str, review: str, note: str) -> "TextId":
        return cls(entry.identity, column_digest(column), entry.content % 16**4, *shown_digests(text, review, note))

    @classmethod
    def parse(cls, cell: Any) -> "TextId | None":
        match = _TEXT_ID.fullmatch(str(cell).lower())
        return cls(*(int(part, 16) for part in match.groups())) if match else None

    def __str__(self) -> str:
        return "t{:016x}{:04x}{:04x}-{:08x}{:06x}".format(*self)


@functools.cache
def column_digest(column: str) -> int:
    return short_digest(column, digits=4)


def shown_digests(text: str, review: str, note: str) -> tuple[int, int]:
    return short_digest(text, digits=8), short_digest(review, note, digits=6) if review or note else 0


def warning(text: Text) -> str | None:
    if not (text.faults or text.is_outdated or text.twin):
        return None
    found = [*text.faults, *["its row has changed"] * text.is_outdated]
    return "; ".join([*found, f"near-duplicate of {text.twin}"] if text.twin else found)


def cells(entry: Entry, column: str, names: Mapping[str, str]) -> dict[str, Any]:
    """Return a text's review columns, under the `names` that the output has for them."""
    text = entry.texts[column]
    return {
        names["review"]: text.review or None,
        names["note"]: text.note or None,
        names["warning"]: warning(text),
        names["text_id"]: str(TextId.of(entry, column, text.text, text.review, text.note)),
    }
