"""A job's summary, from its ledger and from the receipts of the shards that it has run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keystitch import storage
from keystitch.files import outputs, reviews, summaries
from keystitch.files.ledger import Ledger
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console, credentials
from keystitch.storage.claims import JobIdentity

_SHOWN_WARNINGS = 5


def _costs(receipts: Sequence[summaries.Receipt], further_usage: Mapping[str, int]) -> dict[str, Any]:
    busy, until = 0.0, 0.0  # time in which any worker was at work: no start-up, and no pause before a resume
    for start, end in sorted((receipt["started"], receipt["started"] + receipt["seconds"]) for receipt in receipts):
        busy, until = busy + max(0, end - max(start, until)), max(until, end)
    usage = Counter(further_usage)
    for receipt in receipts:
        usage.update(receipt.get("usage", {}))
    optional = {
        "usage": dict(usage),
        "revisions": sum(receipt.get("revisions", 0) for receipt in receipts),
        "precision": next((receipt["precision"] for receipt in receipts if "precision" in receipt), None),
    }
    times = {"seconds": busy, "cpu_seconds": sum(receipt["cpu_seconds"] for receipt in receipts)}
    return times | {name: value for name, value in optional.items() if value}


def _counts(ledger: Ledger, columns: Iterable[str]) -> dict[str, Any]:
    """It also shows the first few texts that are kept although something is wrong with them."""
    errors, first_error, has_fields = Counter[str](), None, ledger.header.has_fields
    failed = texts = words = twins = warnings = 0
    for index, entry in enumerate(ledger):
        has_failed = False
        for column in filter(entry.texts.__contains__, columns):
            text = entry.texts[column]
            texts, words, twins = texts + 1, words + len(text.text.split()), twins + bool(text.twin)
            if error := text.result.get("error"):
                errors[text.result["error_code"]] += 1
                has_failed = True
                first_error = first_error or f"{f'{entry.id}, {column}' if has_fields else f'row {index}'}: {error}"
            if (text.faults or text.is_outdated) and (warnings := warnings + 1) <= _SHOWN_WARNINGS:
                console.warn(f"{entry.id}{f', {column}' * has_fields}: kept, but {reviews.warning(text)}")
        failed += has_failed
    counts = {"failed": failed, "words": words, "near_duplicates": twins, "warnings": warnings}
    return counts | {"errors": dict(errors), "first_error": first_error} | ({"texts": texts} if has_fields else {})


def summary_of(
    job: JobIdentity,
    decoding: GenerationConfig,
    ledger: Ledger,
    columns: Sequence[str],
    receipts: Sequence[summaries.Receipt],
    further_usage: Mapping[str, int],
    files: Mapping[str, Any],
) -> summaries.Summary:
    """`files` has the keys that describe the output's rows and files."""
    summary: Any = {
        "format_version": outputs.FORMAT_VERSION,
        "fingerprint": storage.fingerprint(job),
        "model": credentials.hidden(decoding.bundle.reference),
        "task": decoding.bundle.task,
        "data_fingerprint": decoding.bundle.description.get("data_fingerprint"),
        "job": job,
        **_counts(ledger, columns),
        **_costs(receipts, further_usage),
        **files,
    }
    return summary
