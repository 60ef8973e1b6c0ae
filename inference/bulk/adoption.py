"""A ledger for an output that has none: one that is unfinished, an earlier release's, or a copy without its folder."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from keystitch import storage
from keystitch.errors import RowError, UsageError
from keystitch.files import decisions, outputs, reviews, summaries, templates, texts
from keystitch.files.ledger import Entry, Header, Ledger, Text, digest
from keystitch.files.requests import WRITTEN, Columns, Row
from keystitch.files.tables import Record, column_key, is_output
from keystitch.inference.bulk.catalogue import Column, content_and_rules
from keystitch.inference.bulk.shards import Shards, first_entry, result_of
from keystitch.requests.request import NAMED_ONLY
from keystitch.runtime import console

_LISTS = ("spans", "candidates", *outputs.RELATION_FIELDS)


def from_shards(shards: Shards, header: Header, column: Column | None) -> Ledger:
    """Return the ledger of the rows that a job has answered so far, under the rules of `column` if it is given."""
    ledger, finished, begun = Ledger(header), shards.finished(), shards.begun()
    for shard in range(storage.read_json(shards.plan_path)["shards"]):
        if shard in finished:
            rows = {row["row"]: row for row in shards.rows(shard)}
        else:
            rows = shards.answered(shard) if shard in begun or len(shards.job_names) > 1 else {}
        for request in shards.requests(shard) if rows else ():
            if request.position in rows:
                ledger.append(first_entry(request, rows[request.position], column))
    return ledger


def _result(values: Mapping[str, Any]) -> dict[str, Any]:
    """A table holds lists as JSON and numbers as text, and a spreadsheet may have damaged either."""
    result = result_of(values)
    for name in result.keys() & {*_LISTS, "score"}:
        cell = result.pop(name)
        with contextlib.suppress(ValueError):
            result[name] = float(cell) if name == "score" else json.loads(cell) if isinstance(cell, str) else cell
    return result | ({"text": str(result["text"])} if "text" in result else {})


@functools.cache
def _reader(mapping: tuple[tuple[str, tuple[str, ...]], ...], task: str) -> Columns:
    return Columns(dict(mapping), ("keywords",), task=task)


def _request(record: Record, summary: summaries.Summary | None, columns: Columns) -> Row:
    """Read an output row's request as the input's rows are read now, so that their digests can be compared."""
    values, template = record.values, summary and summary["job"].get("decode", {}).get("template")
    keys = set(map(column_key, values))
    named = {name: ones for name, ones in columns.mapping.items() if name in NAMED_ONLY}
    named = {name: ones for name, ones in named.items() if keys.issuperset(map(column_key, ones))}
    reader = _reader(tuple(named.items()), columns.task)
    cells = texts.without_own_columns(values, summary, reader)
    row = reader.row({name: cell for name, cell in cells.items() if name not in WRITTEN}, 0)
    if template and keys.issuperset(map(column_key, templates.columns_of(template))):
        own = {name.removeprefix("input_"): cell for name, cell in values.items() if name.startswith("input_")}
        row.facts = templates.fill(template, {**values, **own})
    return row


def _has_its_spans(row: Row, result: Mapping[str, Any]) -> bool:
    try:
        keywords = row.request(source_suffices=True).keywords
    except RowError:
        return True
    pairs = zip(keywords, result.get("spans") or (), strict=False)
    # Only the first letters are compared, since the job may have inflected or capitalised a keyword.
    return all(
        not span or result["text"][span[0] : span[0] + 1].lower() in {form[0].lower() for form in forms}
        for forms, span in pairs
    )


def _entries(
    paths: Sequence[str], summary: summaries.Summary | None, columns: Columns, header: Header, known: set[int]
) -> Iterator[Entry]:
    for path in paths:
        for record in decisions.read_output(path, columns.encoding):
            if not is_output(record.values):
                raise UsageError(
                    f"{path}: is no output of keystitch, so it cannot be updated. --overwrite replaces it."
                )
            row, decision = _request(record, summary, columns), decisions.decision_in(record, path, header)
            content = content_and_rules(row)[0]
            if row.facts and content not in known:  # earlier releases put HTML into the instruction as it stood
                refilled = content_and_rules(replace(row, fields=row.fields | {"instruction": row.facts}))[0]
                content = refilled if refilled in known else content
            text = Text(_result(record.values), content)
            if decision.text_id:
                is_edited = decision.is_edited or text.result.get("method") == decisions.EDITED
            else:
                is_edited = "error" in text.result or not _has_its_spans(row, text.result)
            if is_edited and decision.text:
                decisions.take_edit(text, decision.text)
            decisions.apply(decision._replace(text_id=None), text)
            identity = decision.text_id.identity if decision.text_id else digest(decision.id)
            yield Entry(decision.id, identity, content, {reviews.TEXT: text})


def from_output(
    paths: Sequence[str], summary: summaries.Summary | None, columns: Columns, header: Header, known: Sequence[int]
) -> Ledger:
    """`known` are the contents of the new input's rows. The output's edits and reviews are taken in as well."""
    ledger, words = Ledger(header), 0
    for entry in _entries(paths, summary, columns, header, set(known) if columns.template else set()):
        ledger.append(entry)
        words += len(entry.texts[reviews.TEXT].text.split())
        header.add(entry.texts[reviews.TEXT].added)
    if summary and summary["rows"] == len(ledger) and summary["words"] != words and "near_duplicates" not in summary:
        console.warn(
            "an earlier release wrote the output, and it cannot be told which of its texts you have edited since. "
            "So a text that breaks a rule is reported, and is written again only if you reject it or its row changes."
        )
        for index, entry in enumerate(ledger):
            if entry.texts[reviews.TEXT].author == "model":
                entry.texts[reviews.TEXT].author = "unknown"
                ledger[index] = entry
    return ledger
