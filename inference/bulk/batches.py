"""The texts that an update has to write, as batches of shards in its job's folder.

A result is saved under the digest of what was asked. So an update that is killed pays for nothing twice, even if its
input has changed again before it is resumed.
"""

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from keystitch import storage
from keystitch.files import spool
from keystitch.files.ledger import digest
from keystitch.files.requests import Row
from keystitch.files.summaries import Receipt
from keystitch.inference.bulk.runner import Runner, shard_size
from keystitch.inference.bulk.shards import WORK, Shards, result_of
from keystitch.models.decoding import GenerationConfig


def batches_folder(job_folder: str) -> str:
    return storage.join(job_folder, WORK, "batches")


class Batches:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, batches_folder(runner.folder)
        self._results, self._asked = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115 - `close` does that
        self._offsets: dict[int, int] = {}
        self._waiting: list[tuple[int, int]] = []
        self._repeats, self._open_rows = Counter[int](), 0
        self.receipts: list[Receipt] = []
        """Of all shards so far, also from the update's earlier runs."""
        self.unfinished_usage = Counter[str]()
        for name in storage.children(self._folder):
            self._collect(name)

    def close(self) -> None:
        self._results.close()
        self._asked.close()

    def _shards(self, name: str) -> Shards:
        return Shards(storage.join(self._folder, name), False, pa.schema([]), ("batch",))

    def _collect(self, name: str) -> None:
        shards = self._shards(name)
        finished = {shard for shard in shards.finished() if not shards.damage(shard)}
        self._results.seek(0, 2)
        for shard in sorted(finished | shards.begun()):
            if shard in finished:
                self.receipts.append(shards.receipt(shard))
                rows = shards.rows(shard)
            else:
                usage, saved = shards.progress(shard)
                self.unfinished_usage.update(usage)
                rows = list(saved.values())
            for row in rows:
                self._offsets[row["task"]] = self._results.tell()
                self._results.write(spool.line(result_of(row)))

    def ask(self, index: int, row: Row, context: int) -> None:
        """Add a request to the next batch. `context` is a digest of all else that its result depends on."""
        fields = sorted((name, value) for name, value in row.fields.items() if name != "id")
        task = digest(context, repr(fields), row.problem, row.facts, row.unlike, row.note)
        self._repeats[task] += 1
        self._waiting.append((index, task := digest(task, self._repeats[task])))
        if task not in self._offsets:
            self._asked.write(spool.line(vars(replace(row, position=self._open_rows, extra={"task": task}, marks=()))))
            self._open_rows += 1

    def _run(self, decoding: GenerationConfig) -> None:
        name, rows = f"{len(storage.children(self._folder)):06}", self._open_rows
        shards, size = self._shards(name), self._runner.settings.shard_rows or shard_size(rows, decoding)
        self._asked.seek(0)
        for shard in range(count := math.ceil(rows / size)):
            storage.write_bytes(shards.requests_path(shard), b"".join(itertools.islice(self._asked, size)))
        storage.write_json(shards.plan_path, {"shards": count, "size": size, "rows": rows})
        self._runner.run(shards, rows, decoding)
        self._collect(name)

    def answers(self, decoding: GenerationConfig) -> Iterator[tuple[int, dict[str, Any]]]:
        """Write what has been asked since the previous call, and yield each request's index and result."""
        if self._open_rows:
            self._run(decoding)
        waiting, self._waiting, self._repeats, self._open_rows = self._waiting, [], Counter(), 0
        self._asked.seek(0)
        self._asked.truncate()
        for index, task in waiting:
            self._results.seek(self._offsets[task])
            yield index, spool.parse(self._results.readline())
