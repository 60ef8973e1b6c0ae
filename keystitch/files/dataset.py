"""A prepared data set: Parquet shards of pairs by split, and a manifest that is written last."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NotRequired

import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict

from keystitch import storage
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError, first_line
from keystitch.text.pairs import Pair, Piece
from keystitch.text.relations import Arc, Graph

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
GRAPHS = "graphs"
HELD_OUT = ("test", "validation")
SPLITS = (*HELD_OUT, "train")
#: Pairs in a row group, the unit in which training reads and shuffles.
GROUP_PAIRS = 2048

#: A row group's file and index.
Group = tuple[str, int]

_PIECES = pa.list_(pa.struct([("kind", pa.string()), ("text", pa.string())]))
SCHEMA = pa.schema([("source", _PIECES), ("target", _PIECES)])
_SPAN = pa.list_(pa.int32(), 2)
_ARCS = pa.list_(pa.struct([("head", _SPAN), ("label", pa.string()), ("dependent", _SPAN)]))
GRAPH_SCHEMA = pa.schema([("text", pa.string()), ("arcs", _ARCS), ("is_prefix", pa.bool_())])


def split_name(split: str, task: str) -> str:
    """The relation tasks' corpora call their validation split `dev`, and so do their data sets."""
    return "dev" if split == "validation" and TASKS[task].has_relations else split


def graphs_to_table(graphs: Sequence[Graph]) -> pa.Table:
    return pa.table(list(map(list, zip(*graphs, strict=True))), schema=GRAPH_SCHEMA)


def table_to_graphs(table: pa.Table) -> list[Graph]:
    return [
        Graph(text, tuple(Arc(tuple(arc["head"]), arc["label"], tuple(arc["dependent"])) for arc in arcs), is_prefix)
        for text, arcs, is_prefix in zip(*table.to_pydict().values(), strict=True)
    ]


def pairs_to_table(pairs: Sequence[Pair]) -> pa.Table:
    return pa.table([[pair.source for pair in pairs], [pair.target for pair in pairs]], schema=SCHEMA)


class Side(NamedTuple):
    """The sources or the targets of many pairs, as flat lists of their pieces."""

    kinds: list[str]
    texts: list[str]
    offsets: list[int]
    """Where each pair's pieces start, and where the last one's end."""

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "Side":
        rows = column.combine_chunks()
        kinds, texts = (rows.values.field(name).to_pylist() for name in ("kind", "text"))
        return cls(kinds, texts, rows.offsets.to_pylist())

    def sequences(self) -> list[tuple[Piece, ...]]:
        pieces = list(map(Piece, self.kinds, self.texts))
        return [tuple(pieces[start:end]) for start, end in itertools.pairwise(self.offsets)]


def table_to_pairs(table: pa.Table) -> list[Pair]:
    return list(map(Pair, Side.of(table["source"]).sequences(), Side.of(table["target"]).sequences()))


def _read(group: Group) -> pa.Table:
    try:
        with storage.reading(group[0]) as file:
            return pq.ParquetFile(file).read_row_group(group[1], use_threads=False)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the store has failed, not the file
            raise
        raise UsageError(f"{group[0]}: the shard is damaged ({first_line(error)}). Prepare the data again.") from error


def read_pairs(group: Group) -> list[Pair]:
    return table_to_pairs(_read(group))


def read_sides(group: Group) -> tuple[Side, Side]:
    """Return the sources and the targets, without the cost of an object for each piece."""
    table = _read(group)
    return Side.of(table["source"]), Side.of(table["target"])


def read_graphs(group: Group) -> list[Graph]:
    return table_to_graphs(_read(group))


def requests_path(folder: str, split: str) -> str:
    return storage.join(folder, f"{split}.requests.jsonl")


class ShardEntry(TypedDict):
    path: str
    row_groups: int
    bytes: NotRequired[int]
    checksum: NotRequired[str]


class SplitSize(TypedDict):
    examples: int
    pairs: int


class CorpusFile(TypedDict):
    path: str
    digest: str
    """Changes when the file's content does."""


class InputsEntry(TypedDict):
    fingerprint: str
    files: int
    bytes: int
    corpus: NotRequired[list[CorpusFile]]


class DataSettings(TypedDict):
    task: str
    method: str
    seed: int
    prepare: dict[str, Any]


class ManifestHeader(TypedDict):
    """What is known of a data set before it is made."""

    format_version: int
    fingerprint: str
    inputs: InputsEntry
    settings: DataSettings


class Contents(TypedDict):
    read: int
    kept: int
    dropped: dict[str, int]
    """By reason, so that `read` is `kept` and all of these."""
    problems: list[str]
    """Where the first unreadable records are."""
    with_source: int
    with_line_breaks: NotRequired[int]
    splits: dict[str, SplitSize]
    shards: dict[str, list[ShardEntry]]
    # Only for a relation task:
    labels: NotRequired[list[str]]
    categories: NotRequired[list[str]]
    graph_shards: NotRequired[dict[str, list[ShardEntry]]]


class Manifest(ManifestHeader, Contents):
    """`manifest.json`."""

    request_bytes: NotRequired[dict[str, int]]
    """Of each held-out split's requests."""
    request_checksums: NotRequired[dict[str, str]]


ShardKind = Literal["shards", "graph_shards"]


@dataclass(frozen=True)
class Dataset:
    folder: str
    manifest: Manifest

    @classmethod
    def open(cls, folder: str) -> "Dataset":
        folder = storage.absolute(folder)
        path = storage.join(folder, MANIFEST)
        if not storage.exists(path):
            raise UsageError(f"{folder}: no {MANIFEST}, so it is not a finished data set. Run `keystitch prepare`.")
        return cls(folder, storage.read_record(path, Manifest, FORMAT_VERSION))

    @property
    def task(self) -> str:
        return str(self.manifest["settings"]["task"])

    def requests(self, split: str) -> str:
        return requests_path(self.folder, split_name(split, self.task))

    def row_groups(self, split: str, kind: ShardKind = "shards") -> list[Group]:
        """The row groups of pairs, or of `graph_shards`. They are known without opening a shard."""
        return [
            (storage.join(self.folder, shard["path"]), group)
            for shard in self.manifest[kind][split_name(split, self.task)]
            for group in range(shard["row_groups"])
        ]

    def _shards(self) -> list[ShardEntry]:
        listings = (*self.manifest["shards"].values(), *self.manifest.get("graph_shards", {}).values())
        return [shard for shards in listings for shard in shards]

    def write_manifest(self) -> "Dataset":
        """Mark the data set as finished, with the size and the checksum that each of its files has now."""
        for shard in self._shards():
            path = storage.join(self.folder, shard["path"])
            shard["bytes"], shard["checksum"] = storage.size(path), storage.checksum(path)
        self.manifest["request_bytes"] = {split: storage.size(self.requests(split)) for split in HELD_OUT}
        self.manifest["request_checksums"] = {split: storage.checksum(self.requests(split)) for split in HELD_OUT}
        storage.write_json(storage.join(self.folder, MANIFEST), self.manifest)
        return self

    def _damage_to(self, shard: ShardEntry) -> str | None:
        path = storage.join(self.folder, shard["path"])
        if (problem := storage.damage(path, shard.get("bytes"), shard.get("checksum"))) or "bytes" in shard:
            return problem
        try:  # the first release recorded no sizes
            with storage.reading(path) as file:
                pq.read_metadata(file)
        except pa.ArrowInvalid:
            return f"{path} is cut off"
        return None

    def damage(self) -> dict[str, str]:
        """What is wrong with each file that is not as it was written, by its path in the folder."""
        found = {shard["path"]: self._damage_to(shard) for shard in self._shards()}
        sizes, checksums = self.manifest.get("request_bytes", {}), self.manifest.get("request_checksums", {})
        for split in HELD_OUT:
            path = self.requests(split)
            found[storage.name(path)] = storage.damage(path, sizes.get(split), checksums.get(split))
        return {path: problem for path, problem in found.items() if problem}

    def check_whole(self) -> None:
        if damaged := self.damage():
            raise UsageError(
                f"the data set is damaged: {next(iter(damaged.values()))}. `keystitch prepare` repairs it."
            )
