"""A bulk job's unit of work. A shard's receipt is written last, and a shard that has one is never done again.

Until then, the rows that a server has written are saved as they come, since each has been paid for.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import outputs, spool, summaries
from keystitch.files.requests import Row
from keystitch.files.summaries import Receipt
from keystitch.storage import claims

if TYPE_CHECKING:
    from keystitch.inference.generator import Generator

WORK = "_work"
PROGRESS_VERSION = 1
#: Between two saves, this many times as long as the last one took: a moment on a disk, seconds on an object store.
_SAVE_PAUSE = 20


@dataclass(frozen=True)
class Shards:
    folder: str
    as_parquet: bool
    """Whether the shards are the output itself, or parts to be joined into one file."""
    passed: pa.Schema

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
        """A line with the version and the calls that have been made, and then the finished rows."""
        return storage.join(self.folder, WORK, "progress", f"{shard:06}.jsonl")

    def progress(self, shard: int) -> tuple[Counter[str], dict[int, dict[str, Any]]]:
        if not storage.exists(path := self.progress_path(shard)):
            return Counter(), {}
        try:
            head, *rows = spool.read(path)
            if head["format_version"] > PROGRESS_VERSION:
                raise UsageError(f"{path}: was written by a newer release. Upgrade keystitch.")
            return Counter(head["usage"]), {row["row"]: row for row in rows}
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path}: is damaged. Delete it, and its rows are made again.") from None

    def save_progress(self, shard: int, usage: Mapping[str, int], rows: Iterable[dict[str, Any]]) -> None:
        head = {"format_version": PROGRESS_VERSION, "usage": usage}
        storage.write_bytes(self.progress_path(shard), b"".join(map(spool.line, [head, *rows])))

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

    def answered(self, shard: int) -> dict[int, dict[str, Any]]:
        """The rows that an earlier try at a shard has a text for, by position."""
        rows = list(self.progress(shard)[1].values())
        if storage.exists(path := self.rows_path(shard)):
            with storage.reading(path) as file:
                rows += pq.ParquetFile(file).read().to_pylist() if self.as_parquet else map(spool.parse, file)
        return {row["row"]: row for row in rows if not row["error"]}

    def _answer(
        self, shard: int, requests: list[Row], generator: "Generator", on_row: Callable[[], None]
    ) -> tuple[Counter[str], list[dict[str, Any]]]:
        """The calls that the shard has taken in all its tries, and its rows."""
        earlier, rows = self.progress(shard)
        kept, next_save = rows | self.answered(shard), 0.0

        def usage() -> Counter[str]:
            earlier.update(generator._uncounted_usage())
            return earlier

        try:
            for request, row in generator._answer_rows([one for one in requests if one.position not in kept]):
                rows[request.position] = {"row": request.position, **row}
                on_row()
                if generator.usage and (now := time.monotonic()) >= next_save:
                    self.save_progress(shard, usage(), rows.values())
                    next_save = now + _SAVE_PAUSE * (time.monotonic() - now)
        finally:
            if generator.usage:
                self.save_progress(shard, usage(), rows.values())
        return earlier, [kept.get(one.position) or rows[one.position] for one in requests]

    def generate(self, shard: int, generator: "Generator", on_row: Callable[[], None] = lambda: None) -> None:
        if storage.exists(self.receipt_path(shard)):
            return
        started, cpu_started = time.time(), time.process_time()
        requests = [Row(**content) for content in spool.read(self.requests_path(shard))]
        job = claims.recorded(self.folder)
        usage, rows = self._answer(shard, requests, generator, on_row)
        claims.check_owner(self.folder, job)  # a worker that has lost its cluster lives on for a while
        with storage.writing(self.rows_path(shard)) as file:
            if self.as_parquet:
                outputs.write_rows(file, ".parquet", rows, (), self.passed)
            else:
                file.writelines(map(spool.line, rows))
        failed = [row for row in rows if row["error"]]
        receipt: Receipt = {
            "errors": Counter(row["error_code"] for row in failed),
            "first_error": f"row {failed[0]['row']}: {failed[0]['error']}" if failed else None,
            "words": sum(len((row["text"] or "").split()) for row in rows),
            "started": started,
            "seconds": time.time() - started,
            "cpu_seconds": time.process_time() - cpu_started,
            "bytes": storage.size(self.rows_path(shard)),
        }
        if generator._precision:
            receipt["precision"] = generator._precision
        storage.write_json(self.receipt_path(shard), receipt | ({"usage": usage} if usage else {}))
