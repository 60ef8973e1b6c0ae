"""A bulk job's unit of work. A shard's receipt is written last, and a shard that has one is never done again.

Until then, the rows that a server has written are saved as they come, since each has been paid for.
"""

import contextlib
import hashlib
import io
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, reviews, spool, summaries
from keystitch.files.ledger import Entry, Text, digest, encodable
from keystitch.files.requests import WRITTEN, Row
from keystitch.files.summaries import Receipt
from keystitch.inference.bulk.catalogue import Column, content_and_rules

if TYPE_CHECKING:
    from keystitch.inference.rows import RowWriter

WORK = "_work"
PROGRESS_VERSION = 1
#: Between two saves, this many times as long as the last one took: a moment on a disk, seconds on an object store.
_SAVE_PAUSE = 20


def result_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns of an output row that are no part of its request, but for those that are null."""
    return {name: encodable(row[name]) for name in WRITTEN if row.get(name) is not None and name != "row"}


def first_entry(request: Row, row: Mapping[str, Any], column: Column | None = None) -> Entry:
    """Return the ledger's entry for a row that has just been written. Without its `column`, an update will check it."""
    identity, content, rules = request.marks or (digest(request.fields["id"]), *content_and_rules(request))
    text = Text(result_of(row), content)
    if column:
        text.rules, text.claims_checked = rules ^ column.rules, column.checks_claims
    return Entry(encodable(str(request.fields["id"])), identity, content, {reviews.TEXT: text})


def receipt_of(rows: Sequence[Mapping[str, Any]], started: float, cpu_started: float) -> Receipt:
    failed = [row for row in rows if row["error"]]
    return {
        "errors": Counter(row["error_code"] for row in failed),
        "first_error": f"row {failed[0]['row']}: {failed[0]['error']}" if failed else None,
        "words": sum(len((row["text"] or "").split()) for row in rows),
        "started": started,
        "seconds": time.time() - started,
        "cpu_seconds": time.process_time() - cpu_started,
    }


@dataclass(frozen=True)
class Shards:
    folder: str
    as_parquet: bool
    """Whether the shards are the output itself, or parts to be joined into one file."""
    passed: pa.Schema
    job_names: tuple[str, ...] = ()
    """Saved rows bear the first of these, and rows that bear none of them are another job's."""

    @property
    def plan_path(self) -> str:
        return storage.join(self.folder, WORK, "plan.json")

    @property
    def size_path(self) -> str:
        """The rows per shard of a job that was reopened, until it has its plan again."""
        return storage.join(self.folder, WORK, "shard-rows.json")

    def requests_path(self, shard: int) -> str:
        return storage.join(self.folder, WORK, f"requests-{shard:06}.jsonl")

    def rows_path(self, shard: int) -> str:
        if self.as_parquet:
            return summaries.part_path(self.folder, shard)
        return storage.join(self.folder, WORK, f"part-{shard:06}.jsonl")

    def receipt_path(self, shard: int) -> str:
        return storage.join(self.folder, WORK, "receipts", f"{shard:06}.json")

    def progress_path(self, shard: int) -> str:
        """The first line has the version, the job, the calls made so far and the checksum of the rows that follow."""
        return storage.join(self.folder, WORK, "progress", f"{shard:06}.jsonl")

    def _is_ours(self, record: Mapping[str, Any]) -> bool:
        """Earlier releases did not name the job."""
        return record.get("job") in (None, *self.job_names)

    def progress(self, shard: int) -> tuple[Counter[str], dict[int, dict[str, Any]]]:
        if not storage.exists(path := self.progress_path(shard)):
            return Counter(), {}
        first, _, lines = storage.read_bytes(path).partition(b"\n")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (head := spool.parse(first))["format_version"] > PROGRESS_VERSION:
                raise UsageError(f"{path}: was written by a newer release. Upgrade keystitch.")
            if not self._is_ours(head):
                return Counter(), {}
            if head.get("checksum") in (None, hashlib.sha256(lines).hexdigest()):
                return Counter(head["usage"]), {row["row"]: row for row in map(spool.parse, lines.splitlines())}
        raise UsageError(f"{path}: is damaged. Delete it, and its rows are made again.")

    def _marks(self, content: bytes) -> dict[str, Any]:
        return {"job": self.job_names[0], "bytes": len(content), "checksum": hashlib.sha256(content).hexdigest()}

    def save_progress(self, shard: int, usage: Mapping[str, int], rows: Iterable[dict[str, Any]]) -> None:
        lines = b"".join(map(spool.line, rows))
        head = {"format_version": PROGRESS_VERSION, "usage": usage, **self._marks(lines)}
        storage.write_bytes(self.progress_path(shard), spool.line(head) + lines)

    def begun(self) -> set[int]:
        """The shards that have progress."""
        names = storage.children(storage.join(self.folder, WORK, "progress"))
        return {int(name.removesuffix(".jsonl")) for name in names if name.endswith(".jsonl")}

    def forget_failures(self) -> None:
        for shard in self.begun():
            usage, rows = self.progress(shard)
            self.save_progress(shard, usage, (row for row in rows.values() if not row["error"]))

    def receipt(self, shard: int) -> Receipt:
        return storage.read_record(self.receipt_path(shard), Receipt)

    def finished(self) -> set[int]:
        names = storage.children(storage.join(self.folder, WORK, "receipts"))
        return {int(name.removesuffix(".json")) for name in names if name.endswith(".json")}

    def damage(self, shard: int) -> str | None:
        """Say why a shard that has a receipt cannot be used."""
        path, receipt = self.rows_path(shard), self.receipt(shard)
        if not self._is_ours(receipt):
            return f"{path} was written by another job"
        if (problem := storage.damage(path, receipt.get("bytes"), receipt.get("checksum"))) or "checksum" in receipt:
            return problem
        try:  # earlier releases recorded no checksum
            self.rows(shard)
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None):  # the store has failed, not the file
                raise
            return f"{path} cannot be read"
        return None

    def rows(self, shard: int) -> list[dict[str, Any]]:
        with storage.reading(self.rows_path(shard)) as file:
            return pq.ParquetFile(file).read().to_pylist() if self.as_parquet else list(map(spool.parse, file))

    def requests(self, shard: int) -> list[Row]:
        return [Row(**content) for content in spool.read(self.requests_path(shard))]

    def commit(self, shard: int, rows: list[dict[str, Any]], receipt: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        if self.as_parquet:
            outputs.write_rows(content, ".parquet", rows, (), self.passed)
        else:
            content.writelines(map(spool.line, rows))
        storage.write_bytes(self.rows_path(shard), content.getvalue())
        storage.write_json(self.receipt_path(shard), {**receipt, **self._marks(content.getvalue())})

    def answered(self, shard: int) -> dict[int, dict[str, Any]]:
        """Return the rows that have a text already, by position. Only a retry leaves rows that have no receipt."""
        rows = list(self.progress(shard)[1].values())
        is_retried = len(self.job_names) > 1
        if (is_retried or storage.exists(self.receipt_path(shard))) and storage.exists(self.rows_path(shard)):
            rows += self.rows(shard)
        return {row["row"]: row for row in rows if not row["error"]}

    def _answer(
        self, shard: int, requests: list[Row], writer: "RowWriter", on_row: Callable[[dict[str, Any]], None]
    ) -> tuple[Counter[str], list[dict[str, Any]]]:
        """Return the calls that the shard has taken in all its tries, and its rows."""
        earlier, rows = self.progress(shard)
        kept, next_save = rows | self.answered(shard), 0.0

        def usage() -> Counter[str]:
            earlier.update(writer.new_usage())
            return earlier

        try:
            for request, row in writer.write([one for one in requests if one.position not in kept]):
                rows[request.position] = {"row": request.position, **row}
                on_row(row)
                if writer.engine.usage and (now := time.monotonic()) >= next_save:
                    self.save_progress(shard, usage(), rows.values())
                    next_save = now + _SAVE_PAUSE * (time.monotonic() - now)
        finally:
            if writer.engine.usage:
                self.save_progress(shard, usage(), rows.values())
        return earlier, [kept.get(one.position) or rows[one.position] for one in requests]

    def generate(
        self, shard: int, writer: "RowWriter", on_row: Callable[[dict[str, Any]], None] = lambda row: None
    ) -> None:
        if storage.exists(self.receipt_path(shard)):
            return
        started, cpu_started, revisions = time.time(), time.process_time(), writer.loop.revisions
        requests = self.requests(shard)
        usage, rows = self._answer(shard, requests, writer, on_row)
        names = reviews.column_names(self.passed.names)
        for request, row in zip(requests, rows, strict=True) if self.as_parquet else ():
            row |= reviews.cells(first_entry(request, row), reviews.TEXT, names)
        receipt = receipt_of(rows, started, cpu_started)
        receipt["revisions"] = writer.loop.revisions - revisions
        if writer.engine.precision:
            receipt["precision"] = writer.engine.precision
        self.commit(shard, rows, receipt | ({"usage": usage} if usage else {}))
