"""A job with one text a row. Its output has the requests, the user's own columns, and ours."""

import fnmatch
import itertools
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, reviews, spool, summaries
from keystitch.files.decisions import Reviewer
from keystitch.files.ledger import Entry, Header, Ledger, Marks, encodable
from keystitch.files.requests import Row
from keystitch.inference.bulk import runner
from keystitch.inference.bulk.catalogue import Column, Item
from keystitch.inference.bulk.scan import RequestScan
from keystitch.inference.bulk.shards import WORK, Shards, receipt_of
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.request import NAMED_ONLY
from keystitch.storage import claims


def added_columns(ledger: Ledger, taken: Any) -> list[str]:
    """Return the columns that reviewers have added to the output, unless the input now has them too."""
    return [name for name in ledger.header.added if name not in taken]


class PlainCatalogue:
    def __init__(self, found: RequestScan, lines: IO[bytes], decoding: GenerationConfig, out: str) -> None:
        """`lines` are the rows as the scan has copied them."""
        self.found, self._lines, self._out = found, lines, out
        self.columns = [Column(reviews.TEXT, decoding)]
        self.rows, self.fingerprint = found.rows, found.fingerprint
        self.identities, self.contents = found.identities, found.contents
        self.has_subjects = not {"source", "instruction"}.isdisjoint(found.fields)
        several = ["candidates"] if decoding.settings.outputs > 1 else []
        self._results = ["text", "spans", "score", "error", "error_code", "rejected_text", *several, "method", "model"]
        self._results += outputs.RELATION_FIELDS if decoding.identifying else ()
        self._review_names = reviews.column_names(found.passed.names)
        self._names = [*found.columns, *self._results, *self._review_names.values()]

    def items(self, wanted: Any = None) -> Iterator[Item]:
        self._lines.seek(0)
        for line in self._lines if wanted is None else itertools.compress(self._lines, wanted):
            row = Row(**spool.parse(line))
            yield Item(row.position, encodable(str(row.fields["id"])), Marks(*row.marks), row)

    def request(self, item: Item, entry: Entry, column: Column) -> Row | None:
        return item.row

    def take_input(self, ledger: Ledger) -> None:
        """The input has no cells for texts."""

    def read_edits(self, path: str, reviewer: Reviewer) -> None:
        if path.lower().endswith(".txt"):
            raise UsageError(f"{path}: has been edited, and its lines have no ids. Add --overwrite to replace it.")
        reviewer.read(path)

    def header(self) -> Header:
        known = [*self._names, *outputs.SCHEMA.names]
        return Header(columns=list(dict.fromkeys(known)), own_columns=self.found.passed.names)

    def _output_rows(self, ledger: Ledger, added: list[str]) -> Iterator[dict[str, Any]]:
        blank = dict.fromkeys(self._results)
        self._lines.seek(0)
        for request, entry in zip(map(spool.parse, self._lines), ledger, strict=True):
            text, row = entry.texts[reviews.TEXT], request["fields"]
            for name in NAMED_ONLY:  # their columns pass through
                row.pop(name, None)
            row.update(request["extra"], row=request["position"], **blank)
            row.update(text.result, **reviews.cells(entry, reviews.TEXT, self._review_names))
            yield row | {name: text.added.get(name) for name in added} if added else row

    def write(self, ledger: Ledger, before_replacing: Callable[[], None]) -> dict[str, Any]:
        added = added_columns(ledger, self._names)
        rows, passed = self._output_rows(ledger, added), outputs.with_text_columns(self.found.passed, added)
        described = {"fields": self.found.fields, "own_columns": self.found.passed.names, "digest": None}
        if not outputs.is_single_file(self._out):
            return described | self._write_folder(rows, passed, before_replacing)
        with outputs.writing(self._out) as (file, suffix):
            is_marked = self.found.has_byte_order_mark
            outputs.write_rows(file, suffix, rows, [*self._names, *added], passed, byte_order_mark=is_marked)
            before_replacing()
        return described | {"digest": outputs.digest(self._out)}

    def _write_folder(
        self, rows: Iterator[dict[str, Any]], passed: Any, before_replacing: Callable[[], None]
    ) -> dict[str, Any]:
        """No store replaces several files at once, so the folder counts as unfinished while they are moved."""
        folder, size = self._out, runner.shard_size(self.rows)
        staged, count = Shards(storage.join(folder, WORK, "staged"), True, passed, ("update",)), 0
        storage.remove(staged.folder)
        while group := list(itertools.islice(rows, size)):
            staged.commit(count, group, receipt_of(group, time.time(), time.process_time()))
            count += 1
        before_replacing()
        claims.clear(folder, [summaries.SUMMARY])
        parts = [summaries.part_path(folder, shard) for shard in range(count)]
        for shard, path in enumerate(parts):
            storage.move(staged.rows_path(shard), path)
        for name in set(fnmatch.filter(storage.children(folder), summaries.PARTS)) - set(map(storage.name, parts)):
            storage.remove(storage.join(folder, name))
        return {"shard_rows": size, "receipts": list(map(staged.receipt, range(count)))}
