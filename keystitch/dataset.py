"""A prepared data set: Parquet shards of pairs by split, and a manifest that is written last."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.pairs import Pair, Piece

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
HELD_OUT = ("test", "validation")
SPLITS = (*HELD_OUT, "train")
#: Pairs in a row group, the unit in which training reads and shuffles.
GROUP_PAIRS = 2048

_PIECES = pa.list_(pa.struct([("kind", pa.string()), ("text", pa.string())]))
SCHEMA = pa.schema([("source", _PIECES), ("target", _PIECES)])


def pairs_to_table(pairs: Sequence[Pair]) -> pa.Table:
    return pa.table([[pair.source for pair in pairs], [pair.target for pair in pairs]], schema=SCHEMA)


def table_to_pairs(table: pa.Table) -> list[Pair]:
    def sequences(name: str) -> list[tuple[Piece, ...]]:
        column = table[name].combine_chunks()
        pieces = list(map(Piece, column.values.field("kind").to_pylist(), column.values.field("text").to_pylist()))
        offsets = column.offsets.to_pylist()
        return [tuple(pieces[start:end]) for start, end in itertools.pairwise(offsets)]

    return list(map(Pair, sequences("source"), sequences("target")))


def requests_path(folder: str, split: str) -> str:
    return storage.join(folder, f"{split}.requests.jsonl")


@dataclass(frozen=True)
class Dataset:
    folder: str
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: str) -> "Dataset":
        folder = storage.absolute(folder)
        path = storage.join(folder, MANIFEST)
        if not storage.exists(path):
            raise UsageError(f"{folder}: no {MANIFEST}, so it is not a finished data set. Run `keystitch prepare`.")
        return cls(folder, storage.read_versioned(path, FORMAT_VERSION))

    def pairs(self, split: str) -> int:
        return int(self.manifest["splits"][split]["pairs"])

    def row_groups(self, split: str) -> list[tuple[str, int]]:
        """Each row group's file and index, known without opening a shard."""
        return [
            (storage.join(self.folder, shard["path"]), group)
            for shard in self.manifest["shards"][split]
            for group in range(shard["row_groups"])
        ]
