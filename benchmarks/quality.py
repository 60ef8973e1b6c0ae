"""Measures of the texts. They stand beside every speed, so that nothing wins by writing less or by rambling."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import data, output
from benchmarks.data import Row
from benchmarks.timing import cpu_time
from keystitch import Generator
from keystitch.evaluation import metrics, scoring
from keystitch.evaluation.metrics import Measure
from keystitch.evaluation.systems import Answer
from keystitch.requests.request import Request
from keystitch.text import sentences

_BOOTSTRAP_SAMPLES = 1000

#: A text for each row, or None where the row failed.
Texts = Sequence[str | None]

#: The patterns that find E2E's facts in a text. They are rough, so the references are scored too.
_FAMILY = r"(?:family|families|kids?|child|children)"
_NOT_FOR_FAMILIES = rf"(?:\b(?:not|no|non|never)\b|n't)[^.,]{{0,30}}{_FAMILY}|\badults?\b|unfriendly"
_MENTIONS = {
    "eatType": r"coffee shop|\bpub\b",  # any venue may be called a restaurant
    "food": r"chinese|english|french|indian|italian|japanese|fast food",
    "priceRange": r"pric|cheap|expensive|afford|cost|£|pounds|budget",
    "customer rating": r"\brat(?:ed|ings?|es?)\b|\bstars?\b|review|out of (?:5|five)",
    "area": r"river|city cent|cent(?:re|er) of",
    "familyFriendly": rf"{_FAMILY}|\badults?\b",
}
_SAME_VALUE = {"area": {"riverside": "river", "city centre": "cent"}}


class Run(NamedTuple):
    """What one system wrote for a set of rows, and the CPU seconds that it took."""

    seconds: float
    texts: Texts
    candidates: Sequence[Any] = ()


def generate(generator: Generator, rows: Sequence[Row]) -> Run:
    seconds, written = cpu_time(lambda: generator.generate(rows))
    return Run(seconds, [row["text"] for row in written], [row.get("candidates") for row in written])


def is_satisfied(request: Request, text: str | None) -> bool:
    return bool(text) and not any(request.violations(text or ""))


def answers(requests: Sequence[Request], texts: Texts) -> list[Answer]:
    return [Answer("", request, text, [], None) for request, text in zip(requests, texts, strict=True)]


def dropped_and_added(source: str, text: str) -> tuple[int, int, int]:
    """Count the E2E facts that a text drops, those that it adds, and the source's. A reversed fact counts as both."""
    facts = dict(fact.split(": ", 1) for fact in source.split("; "))
    count, rest = len(facts), text.lower()
    dropped = added = 0
    for name in filter(None, (facts.pop("name", ""), facts.pop("near", ""))):
        dropped += name.lower() not in rest
        rest = rest.replace(name.lower(), "")
    for attribute, pattern in _MENTIONS.items():
        value, is_mentioned = facts.get(attribute), re.search(pattern, rest) is not None
        if value is None:
            added += is_mentioned
        elif attribute in ("eatType", "food", "area"):
            is_right = _SAME_VALUE.get(attribute, {}).get(value, value.lower()) in rest
            dropped, added = dropped + (not is_right), added + (is_mentioned and not is_right)
        elif attribute == "familyFriendly" and is_mentioned:
            is_reversed = (re.search(_NOT_FOR_FAMILIES, rest) is not None) != (value == "no")
            dropped, added = dropped + is_reversed, added + is_reversed
        else:
            dropped += not is_mentioned
    return dropped, added, count


def measures(requests: Sequence[Request], texts: Texts, candidates: Sequence[Any] = ()) -> dict[str, Measure]:
    """Return the measures of a chat model's texts. BLEU is in lower case, and a failed row counts as an empty text."""
    rows = [(request, text or "") for request, text in zip(requests, texts, strict=True)]
    references = [Request("", (), references=tuple(map(str.lower, request.references))) for request in requests]
    lowered = answers(references, [text.lower() for _, text in rows])
    # An ending that the request dictates is not the system's choice.
    ends = [sentences.ends_sentence(text) or bool(one.ends_with and text.endswith(one.ends_with)) for one, text in rows]
    found = {
        "satisfied %": metrics.ratio([(is_satisfied(*row), 1) for row in rows]),
        "sentence end %": metrics.ratio([(end, 1) for end in ends]),
        "words": metrics.ratio([(len(text.split()), 1) for _, text in rows], 1),
    }
    if requests[0].references:
        found["BLEU"] = metrics.bleu(lowered, 4)
    if requests[0].source:
        counts = [dropped_and_added(request.source or "", text) for request, text in rows]
        found["facts dropped %"] = metrics.ratio([(dropped, whole) for dropped, _, whole in counts])
        found["facts added %"] = metrics.ratio([(added, whole) for _, added, whole in counts])
    if any(candidates):
        for answer, own in zip(lowered, candidates, strict=True):
            answer.notes["candidates"] = own
        found["self-BLEU"] = metrics.self_bleu(lowered)
    return found


def speed_and_quality(rows: Sequence[Row], seconds: float, texts: Texts) -> dict[str, float]:
    """Return the figures of a trained model's texts. Without `seconds`, as for the references, there is no speed."""
    scored = answers(data.parse(rows), texts)
    words = sum(len((text or "").split()) for text in texts)
    speed = {"sentences_per_second": len(texts) / seconds, "words_per_second": words / seconds} if seconds else {}
    return speed | {
        "mean_words": words / len(texts),
        "bleu_4": metrics.bleu(scored, 4).value(),
        "repeats_percent": metrics.repetition(scored).value(),
    }


def interval(measure: Measure, less: Measure | None = None) -> list[float]:
    """Return a 95% bootstrap interval of the measure, or of its paired difference from another."""
    baseline = scoring.resample(less, _BOOTSTRAP_SAMPLES) if less else 0
    return scoring.interval(scoring.resample(measure, _BOOTSTRAP_SAMPLES) - baseline)


def estimate(measure: Measure, less: Measure | None = None) -> str:
    """Return the same as a table's cell, with the value before its interval."""
    low, high = interval(measure, less)
    return f"{measure.value() - (less.value() if less else 0):.1f} [{low:.1f}, {high:.1f}]"


def compare(name: str, requests: Sequence[Request], runs: Mapping[str, Run], *, show: bool) -> None:
    """Print each system's measures on a set, and how its BLEU differs from that of `guided`."""
    if show:
        output.texts(requests, {system: run.texts for system, run in runs.items()})
    measured = {system: measures(requests, run.texts, run.candidates) for system, run in runs.items()}
    if requests[0].source:
        measured["references"] = measures(requests, [request.references[0] for request in requests])
        del measured["references"]["BLEU"]
    rows: dict[str, dict[str, output.Cell]] = {
        system: {key: estimate(measure) for key, measure in own.items()} for system, own in measured.items()
    }
    guided_bleu = measured.get("guided", {}).get("BLEU")
    for system, run in runs.items():
        rows[system]["CPU seconds a row"] = run.seconds / len(requests)
        if guided_bleu and system != "guided":
            rows[system]["guided's BLEU less this"] = estimate(guided_bleu, measured[system]["BLEU"])
    output.table(f"{name}, {len(requests)} rows, with 95% bootstrap intervals", rows)
