"""A bulk job's unit of work. A shard's receipt is written last, and a shard that has one is never done again."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.files import outputs, spool
from keystitch.files.outputs import Receipt
from keystitch.files.requests import Row

if TYPE_CHECKING:
    from keystitch.inference.generator import Generator

WORK = "_work"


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
            return outputs.part_path(self.folder, shard)
        return storage.join(self.folder, WORK, f"part-{shard:06}.jsonl")

    def receipt_path(self, shard: int) -> str:
        return storage.join(self.folder, WORK, "receipts", f"{shard:06}.json")

    def receipt(self, shard: int) -> Receipt:
        return storage.read_record(self.receipt_path(shard), Receipt)

    def finished(self) -> set[int]:
        names = storage.children(storage.join(self.folder, WORK, "receipts"))
        return {int(name.removesuffix(".json")) for name in names if name.endswith(".json")}

    def answered(self, shard: int) -> dict[int, dict[str, Any]]:
        """The rows that an earlier try at a shard has a text for, by position."""
        if not storage.exists(path := self.rows_path(shard)):
            return {}
        with storage.reading(path) as file:
            rows = pq.ParquetFile(file).read().to_pylist() if self.as_parquet else list(map(spool.parse, file))
        return {row["row"]: row for row in rows if not row["error"]}

    def generate(self, shard: int, generator: "Generator", on_row: Callable[[], None] = lambda: None) -> None:
        if storage.exists(self.receipt_path(shard)):
            return
        started, cpu_started = time.time(), time.process_time()
        requests = [Row(**content) for content in spool.read(self.requests_path(shard))]
        kept = self.answered(shard)
        results = iter(generator._generate_rows([one for one in requests if one.position not in kept], on_row))
        rows = [kept.get(one.position) or {"row": one.position, **next(results)} for one in requests]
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
        storage.write_json(self.receipt_path(shard), receipt)
