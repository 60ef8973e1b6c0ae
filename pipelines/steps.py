"""What the prepare job does, apart from where it runs. Each step leaves a receipt last, and a rerun keeps its work."""

import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from keystitch import dataset, storage
from keystitch.errors import UsageError
from keystitch.pairs import Example, Hints, Pair, build_pairs
from keystitch.pipelines import blocks
from keystitch.pipelines.corpus import CorpusReader, Sentence, Tally
from keystitch.pipelines.keywords import extract_spans, given_spans
from keystitch.settings import Method, PrepareSettings

WORK = "_work"
SHARD_SENTENCES = 20_000
#: A small corpus is still cut into this many shards, down to `_SMALLEST_SHARD`, so that every core has work.
_SHARDS_WANTED = 32
_SMALLEST_SHARD = 500
_STRIPES_WANTED = 8
_SMALLEST_STRIPE_BYTES = 4_000_000

Receipt = dict[str, Any]


class Stripe(NamedTuple):
    """Every `stride`-th record of a file. A compressed file cannot be entered in the middle, but it can be skimmed."""

    name: str
    path: str
    offset: int
    stride: int


class Shard(NamedTuple):
    name: str
    split: str
    low: int
    high: int


def plan_stripes(paths: Sequence[str], sizes: Sequence[int]) -> list[Stripe]:
    stripe_bytes = max(sum(sizes) / _STRIPES_WANTED, _SMALLEST_STRIPE_BYTES)
    counts = [max(1, round(size / stripe_bytes)) for size in sizes]
    return [
        Stripe(f"read-{number:06}-{offset}-of-{count}", path, offset, count)
        for number, (path, count) in enumerate(zip(paths, counts, strict=True))
        for offset in range(count)
    ]


@dataclass(frozen=True)
class Steps:
    out: str
    settings: PrepareSettings
    method: Method
    seed: int

    def work(self, *names: str) -> str:
        return storage.join(self.out, WORK, *names)

    def receipt(self, name: str) -> Receipt | None:
        path = self.work("receipts", f"{name}.json")
        return storage.read_json(path) if storage.exists(path) else None

    def _finish(self, name: str, receipt: Receipt) -> Receipt:
        storage.write_json(self.work("receipts", f"{name}.json"), receipt)
        return receipt

    def read(self, stripe: Stripe) -> Receipt:
        """Clean and filter a stripe's sentences, and spill them. A file that cannot be read is reported as data."""
        if receipt := self.receipt(stripe.name):
            return receipt
        reader, tally = CorpusReader(self.settings), Tally()
        try:
            records = itertools.islice(reader.records(stripe.path), stripe.offset, None, stripe.stride)
            sentences = reader.sentences(stripe.path, records, tally)
            paths = blocks.write_blocks(sentences, self.seed, self.work("blocks", stripe.name))
        except UsageError as error:
            storage.write_json(self.work("error.json"), str(error))
            return {"error": str(error)}
        return self._finish(stripe.name, {**vars(tally), "blocks": paths})

    def plan(self, receipts: Sequence[Receipt]) -> list[Shard]:
        """Cut the hash order into splits, and those into shards."""
        if any("error" in receipt for receipt in receipts):
            return []
        paths = sorted(path for receipt in receipts for path in receipt["blocks"])
        total = sum(receipt["read"] - sum(receipt["dropped"].values()) for receipt in receipts)
        shards, low = [], 0
        for split in dataset.SPLITS:
            size = getattr(self.settings, split)
            if size is None:
                high = blocks.HASHES
            elif isinstance(size, int):
                high = blocks.end_of_next(paths, low, size, total)
            else:  # a share, but never so small that a small corpus gets an empty split
                high = max(low + int(size * blocks.HASHES), blocks.end_of_next(paths, low, total > 2, total))
                high = min(high, blocks.HASHES)
            expected = total * (high - low) / blocks.HASHES
            count = math.ceil(max(expected / SHARD_SENTENCES, min(_SHARDS_WANTED, expected / _SMALLEST_SHARD)))
            edges = [low + (high - low) * index // count for index in range(count + 1)] if count else []
            shards += [Shard(f"{split}-{i:05}", split, *pair) for i, pair in enumerate(itertools.pairwise(edges))]
            low = high
        storage.write_json(self.work("plan.json"), {"blocks": paths, "shards": shards})
        return shards

    def _examples(self, rows: Sequence[tuple[int, Sentence]], dropped: Counter[str]) -> Iterator[Example]:
        settings = self.settings
        for index, (number, sentence) in enumerate(rows):
            if settings.deduplicate and index and rows[index - 1][1] == sentence:
                dropped["duplicate"] += 1
                continue
            if sentence.keywords:
                spans = given_spans(sentence.text, sentence.keywords)
            else:
                spans = extract_spans(sentence.text, settings.keywords, settings.language, random.Random(number))
            if spans:
                yield Example.from_spans(sentence.text, spans, sentence.source)
            else:
                dropped["keyword_not_found" if sentence.keywords else "no_keywords"] += 1

    def _hints(self, example: Example, draws: random.Random) -> Hints:
        told_length = draws.random() < self.settings.length_hint_share
        shuffled = draws.random() < self.settings.free_order_share
        return Hints(
            words=len(example.text.split()) if told_length else None,
            shuffled=tuple(draws.sample(example.keywords, len(example.keywords))) if shuffled else None,
        )

    def build(self, shard: Shard) -> Receipt:
        """Extract a shard's keywords, and write its pairs shuffled across sentences (IPS, section 3.4)."""
        if receipt := self.receipt(shard.name):
            return receipt
        rows = blocks.read_range(storage.read_json(self.work("plan.json"))["blocks"], shard.low, shard.high)
        dropped: Counter[str] = Counter()
        examples = list(self._examples(rows, dropped))
        draws = random.Random(shard.low)
        pairs: list[Pair] = [
            pair for example in examples for pair in build_pairs(self.method, example, self._hints(example, draws))
        ]
        draws.shuffle(pairs)
        path = f"{shard.split}/{shard.name}.parquet"
        if pairs:
            with storage.writing(storage.join(self.out, path)) as file:
                pq.write_table(dataset.pairs_to_table(pairs), file, dataset.GROUP_PAIRS, compression="zstd")
        if shard.split in dataset.HELD_OUT:
            lines = [_request_line(f"{shard.name}-{index}", example) for index, example in enumerate(examples)]
            storage.write_bytes(self.work("requests", shard.name), "".join(lines).encode())
        receipt = {
            "read": len(rows),
            "dropped": dropped,
            "examples": len(examples),
            "with_source": sum(bool(example.source) for example in examples),
            "pairs": len(pairs),
            "path": path,
        }
        return self._finish(shard.name, receipt)


def _request_line(identity: str, example: Example) -> str:
    source = {"source": example.source} if example.source else {}
    request = {"id": identity, "keywords": example.keywords, **source, "reference": example.text}
    return json.dumps(request, ensure_ascii=False) + "\n"
