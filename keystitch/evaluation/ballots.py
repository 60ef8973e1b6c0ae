"""The paper's human evaluation: a blind A/B sheet, and a tally of filled ones (IPS, table 4)."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.evaluation.systems import System
from keystitch.files import outputs
from keystitch.files.records import detect_format, read_records
from keystitch.files.tables import column_key

FORMAT_VERSION = 1
QUESTIONS = {
    "semantics": "which is more meaningful and consistent?",
    "fluency": "which is more grammatical and fluent?",
    "informativeness": "which is more informative?",
}
_NEUTRAL = ("neutral", "n", "tie", "same", "equal", "=")


def key_path(sheet: str) -> str:
    return sheet.removesuffix(".csv") + ".key.json"


def export(first: System, second: System, sheet: str, count: int, seed: int, *, overwrite: bool) -> int:
    """Write a sheet for raters and, beside it, the key that they must not see. Returns the number of items."""
    if not sheet.endswith(".csv"):
        raise UsageError(f"{sheet}: the sheet is a .csv file")
    storage.protect_inputs(map(storage.absolute, [first.name, second.name]), [sheet, key_path(sheet)])
    for path in (sheet, key_path(sheet)):
        if storage.exists(path) and not overwrite:
            raise UsageError(f"{path}: exists. Add --overwrite to replace it.")
    others = {answer.request: answer for answer in second.answers if answer.text}
    pairs = [(one, others[one.request]) for one in first.answers if one.text and one.request and one.request in others]
    if not pairs:
        raise UsageError(f"{first.name} and {second.name} have no answered request in common")
    draws = random.Random(seed)
    pairs = draws.sample(pairs, min(count, len(pairs)))
    sides = draws.sample([index % 2 for index in range(len(pairs))], len(pairs))  # each is A equally often
    # Item names come from the texts, so a sheet cannot be tallied against another export's key.
    stamp = storage.fingerprint([sides, [[answer.text for answer in pair] for pair in pairs]])[:4]
    rows, items = [], {}
    for number, (pair, side) in enumerate(zip(pairs, sides, strict=True), 1):
        assert pair[0].request
        item, keywords = f"k{stamp}-{number}", pair[0].request.describe("; ")
        rows.append({"item": item, "keywords": keywords, "A": pair[side].text, "B": pair[1 - side].text})
        items[item] = {"id": pair[0].id, "first_is": "ab"[side]}
    key = {"format_version": FORMAT_VERSION, "systems": [first.name, second.name], "items": items}
    storage.write_json(key_path(sheet), key)
    with storage.writing(sheet) as file:
        file.write(b"\xef\xbb\xbf")  # so that Excel reads it as UTF-8
        outputs.write_rows(file, ".csv", rows, [*rows[0], *QUESTIONS], pa.schema([]))
    return len(rows)


class _SheetHeader:
    def marks_header(self, name: str) -> bool:
        return column_key(name) == "item"

    def check_header(self, names: list[str], place: str) -> None:
        if missing := {"item", *QUESTIONS} - set(map(column_key, names)):
            raise UsageError(f"{place}: no {min(missing)} column (found: {', '.join(names)})")


def _read_votes(sheet: str, items: dict[str, Any]) -> dict[tuple[str, str], int]:
    """By item and question: 0 for the first system, 1 for neutral, 2 for the second. A blank is no vote."""
    votes, seen = {}, set()
    kind = detect_format(sheet, header=_SheetHeader())
    for record in read_records(sheet, kind, _SheetHeader()):
        place = f"{sheet}, {record.place}"
        cells = {column_key(name): str(cell or "").strip().lower() for name, cell in record.values.items()}
        item = cells.get("item", "")
        if record.problem or item not in items or item in seen:
            cause = f"item {item!r} is {'there twice' if item in seen else 'not in this key'}"
            raise UsageError(f"{place}: {record.problem or cause}")
        seen.add(item)
        for question in QUESTIONS:
            if (vote := cells.get(question, "")) in ("a", "b"):
                votes[item, question] = 0 if vote == items[item]["first_is"] else 2
            elif vote in _NEUTRAL:
                votes[item, question] = 1
            elif vote:
                raise UsageError(f"{place}: {question} is {vote!r}. A vote is A, B or neutral.")
    return votes


def fleiss_kappa(counts: np.ndarray) -> float | None:
    """From (items, categories) vote counts, over items with two votes or more. None where it is undefined."""
    counts = counts[counts.sum(1) > 1]
    if not len(counts):
        return None
    raters = counts.sum(1)
    observed = ((counts * (counts - 1)).sum(1) / (raters * (raters - 1))).mean()
    by_chance = ((counts.sum(0) / counts.sum()) ** 2).sum()
    return float((observed - by_chance) / (1 - by_chance)) if by_chance < 1 else None


def tally(key_file: str, sheets: Sequence[str]) -> dict[str, Any]:
    """Each sheet is one rater's."""
    key = storage.read_versioned(storage.absolute(key_file), FORMAT_VERSION)
    if "items" not in key:
        raise UsageError(f"{key_file}: not the key of a sheet")
    raters = [votes for sheet in storage.expand(sheets) if (votes := _read_votes(sheet, key["items"]))]
    if not raters:
        raise UsageError(f"{', '.join(sheets)}: no vote has been cast")
    questions = {}
    for question in QUESTIONS:
        cast = [[votes.get((item, question)) for votes in raters] for item in key["items"]]
        counts = np.array([[votes.count(choice) for choice in range(3)] for votes in cast])
        total = int(counts.sum())
        shares = (100 * counts.sum(0) / total).tolist() if total else [None] * 3
        named = dict(zip(("first", "neutral", "second"), shares, strict=True))
        questions[question] = {**named, "votes": total, "fleiss_kappa": fleiss_kappa(counts)}
    return {"format_version": FORMAT_VERSION, "systems": key["systems"], "raters": len(raters), "questions": questions}
