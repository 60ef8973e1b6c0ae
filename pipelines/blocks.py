"""The shuffle, through files: sentences are spilled in blocks sorted by hash, and read back by hash range.

A sentence's hash is its position in a seeded random order. That order decides its split and its shard, and brings its
duplicates beside it, so nothing depends on how files were divided among workers. Beam's own shuffle would hold the
corpus in memory on the local runner.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keystitch import storage
from keystitch.pipelines.corpus import Sentence
from keystitch.pipelines.splits import HASHES, Hashes, text_hash

BLOCK_SENTENCES = 200_000
_BATCH_SENTENCES = 10_000
_GROUP_SENTENCES = 1024
_ENCODING = {"compression": "lz4", "use_dictionary": False, "write_page_checksum": True}
_TEXT = pa.string()
_SCHEMA = pa.schema({"hash": pa.int64(), "text": _TEXT, "keywords": pa.list_(_TEXT), "source": _TEXT, "notes": _TEXT})
_SPILLED = _SCHEMA.append(pa.field("text_hash", pa.int64()))


def _write(table: pa.Table, path: str) -> str:
    with storage.writing(path) as file:
        rows = table.sort_by("hash")
        pq.write_table(rows, file, _GROUP_SENTENCES, write_statistics=["hash"], **_ENCODING)
    return path


def _read(path: str, columns: list[str]) -> pa.Table:
    with storage.reading(path) as file:
        return pq.ParquetFile(file, page_checksum_verification=True).read(columns, use_threads=False)


def write_blocks(sentences: Iterable[Sentence], group: Callable[[Sentence], str], seed: int, prefix: str) -> list[str]:
    """Spill sentences in the order of their group's hash, or of their own text's where they have no group."""

    def row(sentence: Sentence) -> tuple[object, ...]:
        own, key = text_hash(sentence.text, seed), group(sentence)
        return text_hash(key, seed) if key else own, *sentence, own

    def batch(rows: list[tuple[object, ...]]) -> pa.RecordBatch:
        return pa.record_batch(list(map(list, zip(*rows, strict=True))), schema=_SPILLED)

    paths: list[str] = []
    hashed = map(row, sentences)
    # As Python objects, a whole block would take several times the memory.
    batches = map(batch, iter(lambda: list(itertools.islice(hashed, _BATCH_SENTENCES)), []))
    while block := list(itertools.islice(batches, BLOCK_SENTENCES // _BATCH_SENTENCES)):
        paths.append(_write(pa.Table.from_batches(block), f"{prefix}-{len(paths):05}.parquet"))
    return paths


def column(blocks: Sequence[str], name: str) -> Hashes:
    """Return `hash` or `text_hash` for every row of these blocks."""
    return np.concatenate([np.empty(0, np.int64), *(_read(path, [name])[name].to_numpy() for path in blocks)])


def reorder(blocks: Sequence[str], positions: Hashes) -> dict[str, str]:
    """Copy the blocks with `positions` as their hashes, and return each block's copy."""
    copies, start = {}, 0
    for path in blocks:
        table = _read(path, _SCHEMA.names[1:])
        hashes, start = positions[start : start + len(table)], start + len(table)
        copies[path] = _write(table.add_column(0, "hash", pa.array(hashes)), f"{path}.reordered")
    return copies


def _tables(blocks: Sequence[str], low: int, high: int, columns: list[str]) -> Iterator[pa.Table]:
    for path in blocks:
        with storage.reading(path) as file:
            block = pq.ParquetFile(file, page_checksum_verification=True)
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
