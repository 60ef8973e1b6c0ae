"""What people have done to an output, or to a copy of it: their edits, reviews and notes."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keystitch.constraints.fields import is_blank
from keystitch.errors import UsageError
from keystitch.files import ledger as ledgers
from keystitch.files import notices, reviews, texts
from keystitch.files.ledger import APPROVED, REJECTED, Entry, Ledger, Text, digest, encodable
from keystitch.files.records import likely_encoding
from keystitch.files.reviews import TextId
from keystitch.files.tables import Record, column_key
from keystitch.files.values import problem_with

#: The `method` of a text that a person has edited.
EDITED = "edited"
#: What people type into the `review` column, and what it means.
REVIEWS = {
    "": "",
    **dict.fromkeys((APPROVED, "approve", "accepted", "accept", "ok", "yes"), APPROVED),
    **dict.fromkeys((REJECTED, "reject", "no"), REJECTED),
}


class Decision(NamedTuple):
    """A row as it has come back. `review` and `note` are None where the file has no such column."""

    place: str
    text_id: TextId | None
    id: str
    column: str
    text: str
    review: str | None
    note: str | None
    added: dict[str, str]

    @property
    def is_edited(self) -> bool:
        return not self.text_id or reviews.shown_digests(self.text, "", "")[0] != self.text_id.text

    @property
    def is_reviewed(self) -> bool:
        if self.review is None and self.note is None:
            return False
        verdict = reviews.shown_digests("", self.review or "", self.note or "")[1]
        return verdict != self.text_id.verdict if self.text_id else bool(verdict)


def _cell(value: Any) -> str:
    return "" if is_blank(value) else encodable(str(value).strip())


def read_output(path: str, encoding: str | None) -> Iterator[Record]:
    """Yield the rows of an output. `encoding` is the input's, and counts only where the output's cannot be told."""
    for record in texts.read_cells(path, reviews.TEXT, likely_encoding(path, encoding)):
        if record.problem:
            raise UsageError(f"{path}, {record.place}: {record.problem}")
        yield record


def decision_in(record: Record, path: str, header: ledgers.Header) -> Decision:
    place, names = f"{path}, {record.place}", reviews.column_names(header.own_columns)
    cells = {column_key(name): value for name, value in record.values.items()}
    if not (is_output := "error_code" in cells):  # a list of decisions has none of the user's columns
        names = {name: own if own in cells else name for name, own in names.items()}
    if (text := record.values.get(reviews.TEXT, cells.get(reviews.TEXT, ...))) is ...:
        raise UsageError(f"{place}: has no `text`, so it cannot be told what was reviewed")
    if problem := problem_with(reviews.TEXT, text):
        raise UsageError(f"{place}: {problem}. Type the text again, after an apostrophe.")
    review, note = (_cell(cells[names[name]]) if names[name] in cells else None for name in ("review", "note"))
    if review and (review := REVIEWS.get(review.casefold())) is None:
        typed = _cell(cells[names["review"]])[:40]
        raise UsageError(f"{place}: {names['review']} is {typed!r}. Write {APPROVED} or {REJECTED}, or leave it blank.")
    added = _added(tuple(record.values), tuple(header.columns)) if is_output else ()
    return Decision(
        place,
        TextId.parse(cells.get(names["text_id"])),
        _cell(record.values.get("id")),
        _cell(cells.get("field")) if "field" not in map(column_key, header.own_columns) else "",
        _cell(text),
        review,
        note,
        {name: _cell(record.values[name]) for name in added},
    )


@functools.lru_cache(maxsize=16)
def _added(names: tuple[str, ...], written: tuple[str, ...]) -> list[str]:
    """Blank and repeated headers get made-up names, and Delta renames a column whose case alone sets it apart."""
    known = {*map(column_key, written), "column"}
    plain = {name: re.sub(r"^input_|\.\d+$|(?<=^column)_\d+$", "", name) for name in names}
    return [name for name in names if known.isdisjoint((column_key(name), column_key(plain[name])))]


def is_same(cell: str, text: str) -> bool:
    """Whether a cell is `text`, perhaps after a spreadsheet has lost or garbled its characters beyond ASCII."""
    if digest(cell) == digest(text) or text.isascii():
        return digest(cell) == digest(text)
    lossy = "".join(re.escape(one) if one.isascii() else rf"(?:{re.escape(one)}|\?)" for one in " ".join(text.split()))
    garbled = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in text.encode())
    return digest(cell) == digest(garbled) or bool(re.fullmatch(lossy, re.sub(r"\s+", " ", cell)))


def take_edit(text: Text, edited: str) -> None:
    review = text.review if text.text else ""  # a rejection of an earlier text does not hold for this one
    text.replace({"text": edited, "method": EDITED}, "editor")
    text.review, text.rules, text.claims_checked = review, 0, False


def apply(decision: Decision, text: Text) -> str | None:
    """Take a person's changes into `text`, and return what they were. A verdict on an earlier text is `stale`."""
    text.added = {name: cell for name, cell in (text.added | decision.added).items() if cell}
    shown = decision.text_id.text if decision.text_id else None
    is_current = shown in (None, reviews.shown_digests(text.text, "", "")[0])
    outcome = None
    if not is_same(decision.text, text.text):
        if not is_current and (not decision.is_edited or not decision.text or digest(decision.text) in text.earlier):
            return "stale" if decision.is_reviewed else None
        if not decision.text:  # an emptied cell asks for another text
            text.review, text.note = REJECTED, decision.note or ""
            return REJECTED
        take_edit(text, decision.text)
        outcome = "edited"
    if decision.is_reviewed:
        before = text.review, text.note
        text.review = text.review if decision.review is None else decision.review
        text.note = text.note if decision.note is None else decision.note
        if text.review == APPROVED and not text.text:  # there is nothing to approve
            text.review = ""
        if (text.review, text.note) != before:
            text.is_outdated = text.is_outdated and not text.is_protected
            outcome = outcome or (text.review if text.review != before[0] else None)
    return outcome


class Index:
    """Finds a ledger's entries by a digest, before they are aligned with a new input."""

    def __init__(self, keys: Any) -> None:
        keys = np.asarray(keys, np.uint64)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def __getitem__(self, key: int) -> list[int]:
        low, high = (self._keys.searchsorted(np.uint64(key), side) for side in ("left", "right"))
        return list(self._order[low:high])


class Reviewer:
    """Applies the decisions of files to a ledger, and counts them."""

    def __init__(self, ledger: Ledger, encoding: str | None) -> None:
        self.ledger, self.encoding, self.counts = ledger, encoding, Counter[str]()

    @functools.cached_property
    def by_identity(self) -> Index:
        return Index(self.ledger.identities)

    @functools.cached_property
    def _by_id(self) -> Index:
        return Index([digest(entry.id) for entry in self.ledger])

    def _find(self, decision: Decision, done: set[tuple[int, str]]) -> tuple[int, Entry, str] | None:
        """Among rows that share an id, the content and the text tell which is meant."""
        own, found = decision.text_id, []
        for index in self.by_identity[own.identity] if own else self._by_id[digest(decision.id)]:
            entry = self.ledger[index]
            for column, text in entry.texts.items():
                now, is_free = TextId.of(entry, column, text.text, "", ""), (index, column) not in done
                if own and own.column == now.column:
                    fit = [now.content == own.content, now.text == own.text, entry.id == decision.id, is_free]
                elif not own and column == (decision.column or reviews.TEXT):
                    fit = [is_free, is_same(decision.text, text.text)]
                else:
                    continue
                if all(fit):
                    return index, entry, column
                found.append((fit, (index, entry, column)))
        return max(found, key=lambda one: one[0])[1] if found else None

    def read(self, path: str) -> None:
        done, lost = set[tuple[int, str]](), []
        for record in read_output(path, self.encoding):
            decision = decision_in(record, path, self.ledger.header)
            if not (decision.is_edited or decision.is_reviewed or decision.added):
                continue
            if not (found := self._find(decision, done)):
                lost.append(decision.place)
                continue
            index, entry, column = found
            done.add((index, column))
            self.ledger.header.add(decision.added)
            if outcome := apply(decision, entry.texts[column]):
                self.counts[outcome] += 1
            self.ledger[index] = entry
        if lost:
            notices.warn(f"{len(lost):,} changed rows belong to no text of this output. The first is {lost[0]}.")


def summary_of(counts: Mapping[str, int]) -> str:
    names = {"stale": "about texts that have since been replaced"}
    return ", ".join(f"{count:,} {names.get(kind, kind)}" for kind, count in counts.items())
