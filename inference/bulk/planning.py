"""Deciding for each text of a column whether it stays, is revised or is written."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keystitch.constraints.base import Violation
from keystitch.errors import RowError
from keystitch.files.ledger import REJECTED, Entry, Ledger, Text, digest, encodable
from keystitch.files.requests import Row
from keystitch.inference.bulk.batches import Batches
from keystitch.inference.bulk.catalogue import Catalogue, Column, Item
from keystitch.inference.revision.verifier import Verifier
from keystitch.requests import checking
from keystitch.requests.request import Request

#: Why a text is written, as the plan says it.
REASONS = {
    "new": "new",
    "changed": "changed",
    "rejected": "rejected",
    "failed": "failed before",
    "revised": "to revise",
}
_CLAIMS_BATCH, _REMEMBERED_REJECTIONS = 64, 3


def unlike(entry: Entry, column: Column) -> list[str]:
    """Return the row's other texts of the same field, but for those that are about to be replaced."""
    own, others = entry.texts[column.name], (entry.texts.get(name) for name in column.siblings if name != column.name)
    return [one.text for one in others if one and one.text and (one.is_protected or one.content == own.content)]


def ask(batches: Batches, item: Item, row: Row, entry: Entry, column: Column, *others: str) -> None:
    """Ask for a text that differs from its siblings, from those that were rejected, and from `others`."""
    text = entry.texts[column.name]
    # The id seeds the draws, so a try that repeats the last one's id would repeat its result.
    tries = [text.tries + len(others), *[column.name] * bool(column.siblings)]
    fields = row.fields | {"id": item.id if tries == [0] else f"{item.id} {digest(*tries, *others)}"}
    asked = replace(
        row,
        fields=fields | ({"revise": text.draft} if text.draft else {}),
        facts=row.template_facts(column.decoding.settings.template),
        unlike=[*unlike(entry, column), *([] if others else text.rejected), *others],
        note=text.note if text.rejected and text.note and not others else None,
    )
    batches.ask(item.number, asked, digest(column.settings, entry.identity, text.tries))


class _Slot(NamedTuple):
    item: Item
    entry: Entry
    row: Row


class Planner:
    def __init__(
        self, column: Column, ledger: Ledger, batches: Batches, on_text: Callable[[str, str], None], device: str
    ) -> None:
        """`on_text` is called with the row's id and the reason, for each text that is to be written."""
        self.column, self.ledger, self.batches, self.on_text = column, ledger, batches, on_text
        self.verifier = Verifier(column.decoding.settings.claim_checker, is_on=column.checks_claims, device=device)
        self.counts, self.broken = Counter[str](), Counter[str]()
        self.to_compare = np.zeros(len(ledger), bool)
        """The kept texts that may have become near-duplicates, or have ceased to be."""
        self._unchecked: list[tuple[_Slot, Request, str]] = []

    def plan(self, catalogue: Catalogue) -> None:
        name = self.column.name
        for item in catalogue.items():
            entry, known = self.ledger[item.number], (item.id, item.marks.identity, item.marks.content, 0)
            is_moved = (entry.id, entry.identity, entry.content, entry.absences) != known
            entry.id, entry.identity, entry.content, entry.absences = known
            if row := catalogue.request(item, entry, self.column):
                if self._decide(_Slot(item, entry, row), entry.texts.setdefault(name, Text())):
                    continue
            elif name in entry.texts and not entry.texts[name].is_protected:
                del entry.texts[name]
                is_moved = True
            if is_moved:
                self.ledger[item.number] = entry
        self._check_claims()

    def _decide(self, slot: _Slot, text: Text) -> bool:
        """Returns whether the text has needed anything. Then its entry is stored too."""
        content, rules = slot.row.marks[1], slot.row.marks[2] ^ self.column.rules
        is_changed = text.content not in (0, content)
        is_checked = text.rules == rules and not is_changed and text.claims_checked >= self.column.checks_claims
        is_settled = (
            text.text and text.review != REJECTED and (text.is_protected or not (text.is_outdated or text.faults))
        )
        if is_settled and is_checked:
            self.counts["kept"] += 1
            self.to_compare[slot.item.number] = bool(text.twin)
            return False
        self.to_compare[slot.item.number] = bool(text.twin) or not text.rules
        text.content, text.rules = content, rules
        if text.review == REJECTED:
            text.rejected = [*text.rejected, *filter(None, [text.text])][-_REMEMBERED_REJECTIONS:]
            text.draft = ""
            self._write(slot, "rejected")
        elif text.is_protected:
            text.is_outdated |= is_changed and text.author != "input"
            text.claims_checked = text.author == "input" or (text.claims_checked and not is_changed)
            self._check(slot, text)
        elif is_changed or text.is_outdated:
            text.rejected, text.draft = [], ""
            self._write(slot, "changed")
        elif not text.text:
            self._write(slot, "failed" if text.result else "new")
        else:
            text.claims_checked &= not text.faults
            self._check(slot, text)
        return True

    def _write(self, slot: _Slot, reason: str, why: str = "") -> None:
        text = slot.entry.texts[self.column.name]
        text.tries = text.tries + 1 if reason in ("failed", "rejected") else 0
        text.claims_checked = self.column.checks_claims
        self.counts[reason] += 1
        self.on_text(slot.item.id, why or REASONS[reason])
        ask(self.batches, slot.item, slot.row, slot.entry, self.column)
        self.ledger[slot.item.number] = slot.entry

    def _check(self, slot: _Slot, text: Text) -> None:
        shown = checking.read_text(text.text, html=self.column.is_html and text.author != "model").shown
        try:
            request = self.column.decoding.request(replace(slot.row, unlike=unlike(slot.entry, self.column), place=""))
        except RowError as error:
            self._settle(slot, [Violation(error.code, str(error))])
            return
        if not request.relations:  # their words have spans too, which only the model's identifier can give
            text.result["spans"] = [span and list(span) for span in request.locate(text.text)]
        if not (faults := list(request.violations(shown))) and not text.claims_checked:
            self._unchecked.append((slot, request, shown))
            if len(self._unchecked) == _CLAIMS_BATCH:
                self._check_claims()
        else:
            self._settle(slot, faults)

    def _check_claims(self) -> None:
        batch, self._unchecked = self._unchecked, []
        found = self.verifier.claims([(request, text) for _, request, text in batch])
        for (slot, _, _), fault in zip(batch, found, strict=True):
            slot.entry.texts[self.column.name].claims_checked = self.column.checks_claims
            self._settle(slot, [fault] if fault else [])

    def _settle(self, slot: _Slot, faults: list[Violation]) -> None:
        text = slot.entry.texts[self.column.name]
        text.faults = [encodable(f"{fault.rule}: {fault.message}") for fault in faults]
        if faults and not text.is_protected and text.author == "model":
            text.draft = text.text
            self.broken[faults[0].rule] += 1
            self._write(slot, "revised", text.faults[0])
        else:
            self.counts["kept"] += 1
            self.ledger[slot.item.number] = slot.entry

    def describe(self) -> str:
        rules = ", ".join(f"{rule} {count:,}" for rule, count in self.broken.most_common())
        notes = {"revised": f" ({rules})"}
        parts = [
            f"{self.counts[key]:,} {said}{notes.get(key, '')}" for key, said in REASONS.items() if self.counts[key]
        ]
        return f"{', '.join(parts) or 'nothing to write'}; {self.counts['kept']:,} kept"
