"""What the prepare job does, apart from where it runs. Each step leaves a receipt last, and a rerun keeps its work."""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NotRequired, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict

from keystitch import storage
from keystitch.config.methods import Method
from keystitch.config.prepare import PrepareSettings
from keystitch.errors import UsageError
from keystitch.files import dataset, notices
from keystitch.files.tables import Record
from keystitch.pipelines import blocks, splits
from keystitch.pipelines.corpus import Tally
from keystitch.pipelines.tasks import load_task
from keystitch.pipelines.tasks.base import Built, Task

WORK = "_work"
SHARD_SENTENCES = 20_000
#: A small corpus is still cut into this many shards, down to `_SMALLEST_SHARD`, so that every core has work.
_SHARDS_WANTED = 32
_SMALLEST_SHARD = 500
_STRIPES_WANTED = 8
_SMALLEST_STRIPE_BYTES = 4_000_000

Receipt = TypeVar("Receipt", "ReadReceipt", "BuildReceipt")


class ReadReceipt(TypedDict):
    read: int
    dropped: dict[str, int]
    problems: list[str]
    blocks: list[str]
    split: NotRequired[str | None]
    warnings: NotRequired[list[str]]


class BuildReceipt(TypedDict):
    read: int
    dropped: dict[str, int]
    examples: int
    with_source: int
    with_line_breaks: int
    pairs: int
    graphs: NotRequired[int]
    labels: NotRequired[list[str]]
    categories: NotRequired[list[str]]
    path: str
    checksums: dict[str, str]
    """Of the files that were written, by their paths in the data set's folder."""


class Stripe(NamedTuple):
    """Every `stride`-th record of a file. A compressed file cannot be entered in the middle, but it can be skimmed."""

    name: str
    path: str
    offset: int
    stride: int
    split: str | None = None
    """The held-out split that the whole file belongs to."""


class Shard(NamedTuple):
    name: str
    split: str
    low: int
    high: int


def plan_stripes(paths: Sequence[str], sizes: Sequence[int], named: Mapping[str, str]) -> list[Stripe]:
    stripe_bytes = max(sum(sizes) / _STRIPES_WANTED, _SMALLEST_STRIPE_BYTES)
    counts = [max(1, round(size / stripe_bytes)) for size in sizes]
    return [
        Stripe(f"read-{number:06}-{offset}-of-{count}", path, offset, count, named.get(path))
        for number, (path, count) in enumerate(zip(paths, counts, strict=True))
        for offset in range(count)
    ]


def _pool(receipts: Sequence[ReadReceipt], split: str | None) -> tuple[list[str], int]:
    """The blocks of the files that are named for `split`, or for none, and the sentences in them."""
    own = [receipt for receipt in receipts if receipt.get("split") == split]
    total = sum(receipt["read"] - sum(receipt["dropped"].values()) for receipt in own)
    return sorted(path for receipt in own for path in receipt["blocks"]), total


@dataclass(frozen=True)
class Steps:
    out: str
    settings: PrepareSettings
    task_name: str
    method: Method
    seed: int
    ledger: splits.Ledger | None = None
    """For one file of a retraining series, the record of the splits of all its files."""
    intact: frozenset[str] = frozenset()
    """The training shards that need not be built again when a data set is repaired."""

    @property
    def task(self) -> Task:
        return load_task(self.task_name, self.settings, self.method)

    def work(self, *names: str) -> str:
        return storage.join(self.out, WORK, *names)

    def receipt(self, name: str, kind: type[Receipt]) -> Receipt | None:
        path = self.work("receipts", f"{name}.json")
        return storage.read_record(path, kind) if storage.exists(path) else None

    def _finish(self, name: str, receipt: Receipt) -> Receipt:
        storage.write_json(self.work("receipts", f"{name}.json"), receipt)
        return receipt

    def records(self, stripe: Stripe) -> Iterator[Record]:
        return itertools.islice(self.task.records(stripe.path), stripe.offset, None, stripe.stride)

    def read(self, stripe: Stripe) -> ReadReceipt | None:
        """Clean and filter a stripe's sentences, and spill them. A file that cannot be read leaves `error.json`."""
        if receipt := self.receipt(stripe.name, ReadReceipt):
            return receipt
        task, tally, warnings = self.task, Tally(), list[str]()
        try:
            with notices.sent_to(warnings.append):
                sentences = task.sentences(stripe.path, self.records(stripe), tally)
                paths = blocks.write_blocks(sentences, task.group, self.seed, self.work("blocks", stripe.name))
        except UsageError as error:
            storage.write_json(self.work("error.json"), str(error))
            return None
        receipt = ReadReceipt(
            read=tally.read,
            dropped=tally.dropped,
            problems=tally.problems,
            blocks=paths,
            split=stripe.split,
            warnings=warnings,
        )
        return self._finish(stripe.name, receipt)

    def _end(self, paths: list[str], total: int, low: int, size: float | None) -> int:
        if size is None:
            return splits.HASHES
        if isinstance(size, int):
            return blocks.end_of_next(paths, low, size, total)
        # A share is never so small that a small corpus gets an empty split.
        least = low if self.ledger else blocks.end_of_next(paths, low, total > 2, total)
        return min(max(low + int(size * splits.HASHES), least), splits.HASHES)

    def plan(self, receipts: Sequence[ReadReceipt]) -> None:
        """Cut the hash order into splits, and those into shards. A split with files of its own has its own order."""
        common = _pool(receipts, None)
        named = {split: pool for split in dataset.HELD_OUT if (pool := _pool(receipts, split))[0]}
        shards, taken = [], 0
        for split in dataset.SPLITS:
            (paths, total), size = named.get(split, common), getattr(self.settings, split)
            if split in named:
                low, high = 0, self._end(paths, total, 0, size if isinstance(size, int) else None)
            else:
                low, high = taken, (taken := self._end(paths, total, taken, size))
            expected = total * (high - low) / splits.HASHES
            count = math.ceil(max(expected / SHARD_SENTENCES, min(_SHARDS_WANTED, expected / _SMALLEST_SHARD)))
            edges = [low + (high - low) * index // count for index in range(count + 1)] if count else []
            name = dataset.split_name(split, self.task_name)
            shards += [Shard(f"{name}-{i:05}", split, *pair) for i, pair in enumerate(itertools.pairwise(edges))]
        shards = [shard for shard in shards if shard.name not in self.intact]
        own = {split: paths for split, (paths, _) in named.items()}
        storage.write_json(self.work("plan.json"), {"blocks": common[0], "named": own, "shards": shards})

    def shards(self) -> list[Shard]:
        return [Shard(*shard) for shard in storage.read_json(self.work("plan.json"))["shards"]]

    def _examples(self, shard: Shard, draws: random.Random) -> list[Built]:
        plan, task = storage.read_json(self.work("plan.json")), self.task
        named = plan.get("named", {})
        rows = blocks.read_range(named.get(shard.split, plan["blocks"]), shard.low, shard.high)
        others = [] if shard.split in named else [path for paths in named.values() for path in paths]
        held_out = blocks.hashes_in(others, shard.low, shard.high)
        examples = []
        for index, (number, sentence) in enumerate(rows):
            if number in held_out:
                examples.append(Built(dropped="held_out"))
            elif self.settings.deduplicate and index and rows[index - 1][1] == sentence:
                examples.append(Built(dropped="duplicate"))
            else:
                examples.append(task.build(sentence, shard.split, random.Random(number), draws))
        return examples

    def _write(self, path: str, rows: list[Any], to_table: Callable[[Any], pa.Table], draws: random.Random) -> None:
        if rows:
            draws.shuffle(rows)
            with storage.writing(storage.join(self.out, path)) as file:
                pq.write_table(to_table(rows), file, dataset.GROUP_PAIRS, compression="zstd")

    def _checksums(self, names: Iterable[str]) -> dict[str, str]:
        paths = {name: storage.join(self.out, name) for name in names}
        return {name: storage.checksum(path) for name, path in paths.items() if storage.exists(path)}

    def build(self, shard: Shard) -> BuildReceipt:
        """Build a shard's pairs, and write them shuffled across sentences (IPS, section 3.4)."""
        receipt = self.receipt(shard.name, BuildReceipt)
        if receipt and receipt["checksums"] == self._checksums(receipt["checksums"]):
            return receipt
        draws = random.Random(shard.low)
        examples = self._examples(shard, draws)
        pairs = [pair for example in examples for pair in example.pairs]
        graphs = [graph for example in examples for graph in example.graphs]
        requests = [example.request for example in examples if example.request]
        path = f"{dataset.split_name(shard.split, self.task_name)}/{shard.name}.parquet"
        self._write(path, pairs, dataset.pairs_to_table, draws)
        self._write(f"{dataset.GRAPHS}/{path}", graphs, dataset.graphs_to_table, draws)
        if shard.split in dataset.HELD_OUT:
            rows = ({"id": f"{shard.name}-{index}", **row} for index, row in enumerate(self.task.merge(requests)))
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            storage.write_bytes(self.work("requests", shard.name), lines.encode())
        receipt = {
            "read": len(examples),
            "dropped": Counter(example.dropped for example in examples if example.dropped),
            "examples": len(requests),
            "with_source": sum("source" in request for request in requests),
            "with_line_breaks": sum("\n" in request["reference"] for request in requests),
            "pairs": len(pairs),
            "graphs": len(graphs),
            "labels": sorted({arc.label for graph in graphs for arc in graph.arcs if arc.label}),
            "categories": sorted({request["category"] for request in requests if "category" in request}),
            "path": path,
            "checksums": self._checksums([path, f"{dataset.GRAPHS}/{path}", f"{WORK}/requests/{shard.name}"]),
        }
        return self._finish(shard.name, receipt)


def _link(first: Steps, receipts: Sequence[ReadReceipt]) -> PrepareSettings:
    """Bring together the texts that must share a split. Points `receipts` at the new blocks, and returns the sizes."""
    paths, settings = [path for receipt in receipts for path in receipt["blocks"]], first.settings
    if not paths or not (first.ledger or first.task.has_groups):
        return settings
    texts, groups = blocks.column(paths, "text_hash"), blocks.column(paths, "hash")
    if first.ledger:
        positions, share = first.ledger.place(texts, groups, settings.validation)
        settings = settings.model_copy(update={"test": share})
    else:
        positions = splits.positions(texts, groups)
    copies = blocks.reorder(paths, positions)
    for receipt in receipts:
        receipt["blocks"] = [copies[path] for path in receipt["blocks"]]
    return settings


def plan_all(parts: Sequence[Steps], reads: Iterable[tuple[int, ReadReceipt | None]]) -> list[tuple[int, Shard]]:
    """Plan every part whose files could be read. They are planned together, since their texts may be linked."""
    reads = list(reads)
    whole = sorted(set(range(len(parts))) - {part for part, receipt in reads if receipt is None})
    todo = {part: list[ReadReceipt]() for part in whole if not storage.exists(parts[part].work("plan.json"))}
    for part, receipt in reads:
        if receipt and part in todo:
            todo[part].append(receipt.copy())
    settings = _link(parts[0], [receipt for receipts in todo.values() for receipt in receipts])
    for part, receipts in todo.items():
        replace(parts[part], settings=settings).plan(receipts)
    return [(part, shard) for part in whole for shard in parts[part].shards()]
