"""The shuffle, through files: sentences are spilled in blocks sorted by hash, and read back by hash range.

A sentence's hash is its place in a seeded random order. That order decides its split and its shard, and brings its
duplicates beside it, so nothing depends on how files were divided among workers. Beam's own shuffle would hold the
corpus in memory on the local runner.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.pipelines.corpus import Sentence

HASHES = 1 << 62
BLOCK_SENTENCES = 200_000
_GROUP_SENTENCES = 1024
_TEXT = pa.string()
_SCHEMA = pa.schema({"hash": pa.int64(), "text": _TEXT, "keywords": pa.list_(_TEXT), "source": _TEXT, "notes": _TEXT})


def sentence_hash(text: str, seed: int) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8, salt=seed.to_bytes(16)).digest()) % HASHES


def write_blocks(sentences: Iterable[Sentence], key: Callable[[Sentence], str], seed: int, prefix: str) -> list[str]:
    paths: list[str] = []
    hashed = ((sentence_hash(key(sentence), seed), *sentence) for sentence in sentences)
    while rows := list(itertools.islice(hashed, BLOCK_SENTENCES)):
        table = pa.table(list(map(list, zip(*rows, strict=True))), schema=_SCHEMA).sort_by("hash")
        paths.append(f"{prefix}-{len(paths):05}.parquet")
        with storage.writing(paths[-1]) as file:
            pq.write_table(
                table, file, _GROUP_SENTENCES, compression="lz4", use_dictionary=False, write_statistics=["hash"]
            )
    return paths


def _tables(blocks: Sequence[str], low: int, high: int, columns: list[str]) -> Iterator[pa.Table]:
    for path in blocks:
        with storage.reading(path) as file:
            block = pq.ParquetFile(file)
            ranges = [block.metadata.row_group(index).column(0).statistics for index in range(block.num_row_groups)]
            groups = [index for index, hashes in enumerate(ranges) if hashes.min < high and hashes.max >= low]
            table = block.read_row_groups(groups, columns, use_threads=False)
        start, end = np.searchsorted(table["hash"].to_numpy(), [low, high])
        yield table.slice(start, end - start)


def read_range(blocks: Sequence[str], low: int, high: int) -> list[tuple[int, Sentence]]:
    """The sentences with `low` <= hash < `high`, in hash order."""
    return sorted(
        (number, Sentence(text, tuple(keywords), *rest))
        for table in _tables(blocks, low, high, _SCHEMA.names)
        for number, text, keywords, *rest in zip(*table.to_pydict().values(), strict=True)
    )


def hashes_in(blocks: Sequence[str], low: int, high: int) -> set[int]:
    return {number for table in _tables(blocks, low, high, ["hash"]) for number in table["hash"].to_pylist()}


def end_of_next(blocks: Sequence[str], low: int, count: int, total: int) -> int:
    """The hash below which `count` distinct sentences lie, from `low` on. `total` sizes the ranges that are read."""
    step = HASHES // (total // 2_000_000 + 1) + 1
    while count and low < HASHES:
        parts = [table["hash"].to_numpy() for table in _tables(blocks, low, low + step, ["hash"])]
        hashes = np.unique(np.concatenate(parts)) if parts else np.empty(0)
        if count <= len(hashes):
            return int(hashes[count - 1]) + 1
        count, low = count - len(hashes), low + step
    return min(low, HASHES)
