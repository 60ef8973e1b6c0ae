"""A small data set from the start of a corpus's files, and the size of the whole one as projected from it."""

import itertools
import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow.parquet as pq
from xopen import xopen

from keystitch import storage
from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.files import dataset, lakes, notices
from keystitch.files.dataset import Dataset
from keystitch.files.tables import Record
from keystitch.pipelines import corpus, job, manifests
from keystitch.pipelines.steps import Steps, Stripe, plan_all
from keystitch.pipelines.tasks import load_task

_CHECKED_RECORDS = 200
#: No further file is begun after this long, and none is read for longer.
_READ_SECONDS = 1.5
_FILE_RECORDS = 20_000
_COUNTED_BYTES = 1 << 24
#: The most texts that are built for each split. Their order is that of their hashes, so they are a fair sample.
_BUILT = {"test": 64, "validation": 16, "train": 600}


def files_of(recipe: Recipe) -> list[str]:
    """Return the corpus's files in a seeded random order."""
    paths = list(load_task(recipe.task, recipe.prepare, recipe.method).files(corpus.find_files(recipe.corpus)))
    return random.Random(0).sample(paths, len(paths))


def check_columns(recipe: Recipe, paths: Sequence[str]) -> None:
    """Read the first records of these files. Refuse a bad header, and a corpus in which no record can be read."""
    task, tally = load_task(recipe.task, recipe.prepare, recipe.method), corpus.Tally()
    with notices.sent_to(lambda message: None):  # the job gives these warnings
        for path in paths:
            next(task.sentences(path, itertools.islice(task.records(path), _CHECKED_RECORDS), tally), None)
    if tally.read and tally.read == tally.dropped["unreadable"]:
        raise UsageError(f"{tally.problems[0]} (and none of the first {tally.read:,} records can be read)")


def count_rows(path: str) -> float | None:
    """Return a Parquet file's rows, or about how many lines a text file has, from its first 16 MB."""
    if lakes.table_folder(path):
        return None
    with storage.reading(path) as raw:
        if (start := raw.read(4)) in (b"PAR1", b"PK\3\4"):
            return pq.read_metadata(raw).num_rows if start == b"PAR1" else None
        raw.seek(0)
        with xopen(raw, "rb", threads=0) as file:
            text = file.read(_COUNTED_BYTES)
            return max(text.count(b"\n"), text.count(b"\r"), 1) * storage.size(path) / raw.tell()


@dataclass(frozen=True)
class _FirstRecords(Steps):
    """Reads only the start of a file."""

    stopped_at: dict[str, str] = field(default_factory=dict)
    """For each file that was not read to its end, the place of the first record that was left."""

    def records(self, stripe: Stripe) -> Iterator[Record]:
        deadline = None
        for number, record in enumerate(super().records(stripe)):
            deadline = deadline or time.perf_counter() + _READ_SECONDS
            if number >= _FILE_RECORDS or (number >= _CHECKED_RECORDS and time.perf_counter() > deadline):
                self.stopped_at[stripe.path] = record.place
                return
            yield record

    def share_read(self, path: str) -> float | None:
        """Return None where the file's kind does not tell."""
        if path not in self.stopped_at:
            return 1
        place = re.fullmatch(r"(?:line|row) (\d+)", self.stopped_at[path])
        rows = count_rows(path) if place else None
        return min((int(place[1]) - 1) / rows, 1) if place and rows else None


@dataclass(frozen=True)
class Projection:
    sample: Dataset
    input_bytes: int
    read: float
    texts: dict[str, float]
    """The texts that each split will keep."""
    is_whole: bool
    """Whether all of the corpus was read."""
    is_lower_bound: bool
    cpu_seconds: float

    def scaled(self, split: str, count: float) -> float:
        """Project something that was counted in a split of the sample."""
        return count * self.texts[split] / max(self._size(split)["examples"], 1)

    def _size(self, split: str) -> dataset.SplitSize:
        return self.sample.manifest["splits"][dataset.split_name(split, self.sample.task)]

    def pairs(self, split: str) -> float:
        return self.scaled(split, self._size(split)["pairs"])

    @property
    def disk_bytes(self) -> float:
        shards = self.sample.manifest["shards"]["train"]
        return self.scaled("train", sum(shard["bytes"] for shard in shards))


def _split_sizes(recipe: Recipe, pools: Mapping[str | None, float]) -> dict[str, float]:
    """Divide the texts as `Steps.plan` does. The pool of None is that of the files which are named for no split."""
    sizes, left = {}, pools.get(None, 0)
    for split in dataset.SPLITS:
        wanted = getattr(recipe.prepare, split)
        if pools.get(split):
            sizes[split] = min(pools[split], wanted) if isinstance(wanted, int) else pools[split]
            continue
        wanted = left if wanted is None else wanted if isinstance(wanted, int) else wanted * pools.get(None, 0)
        sizes[split] = min(left, max(wanted, 1) if wanted else 0)
        left -= sizes[split]
    return sizes


def project(recipe: Recipe, folder: str) -> Projection:
    """Prepare a sample into `folder`, in this process and in a few seconds."""
    paths, named = files_of(recipe), corpus.named_splits(recipe)
    sizes = {path: lakes.data_bytes(path) for path in paths}
    steps = _FirstRecords(folder, recipe.prepare, recipe.task, recipe.method, recipe.seed)
    stripes, receipts, started = [], [], time.perf_counter()
    seen_bytes, read, fit, is_lower_bound = Counter[str | None](), Counter[str | None](), Counter[str | None](), False
    for number, path in enumerate(paths):
        if (pool := named.get(path)) in seen_bytes and time.perf_counter() - started > _READ_SECONDS:
            continue
        stripes.append(Stripe(f"read-{number}", path, 0, 1, pool))
        if (receipt := steps.read(stripes[-1])) is None:
            raise UsageError(storage.read_json(steps.work("error.json")))
        receipts.append(receipt)
        is_lower_bound |= (share := steps.share_read(path)) is None
        seen_bytes[pool] += max(round(sizes[path] * (share or 1)), 1)
        read[pool] += receipt["read"]
        fit[pool] += receipt["read"] - sum(receipt["dropped"].values())
    reading = (time.perf_counter() - started) / max(read.total(), 1)
    scales = {pool: sum(sizes[one] for one in paths if named.get(one) == pool) / seen_bytes[pool] for pool in read}
    wanted = _split_sizes(recipe, {pool: fit[pool] * scale for pool, scale in scales.items()})
    few = {split: min(round(wanted[split]), most) for split, most in _BUILT.items()}
    if fit[None] < sum(few.values()) and max(scales.values()) > 1:  # the held-out splits must not take it all
        few |= {split: min(few[split], fit[None] // 4) for split in dataset.HELD_OUT}
    small = Steps(folder, recipe.prepare.model_copy(update=few), recipe.task, recipe.method, recipe.seed)
    shards = [shard for _, shard in plan_all([small], [(0, receipt) for receipt in receipts])]
    started = time.perf_counter()
    built = sum(small.build(shard)["read"] for shard in shards)
    building = (time.perf_counter() - started) / max(built, 1)
    header: dataset.ManifestHeader = {
        "format_version": dataset.FORMAT_VERSION,
        "fingerprint": "",
        "inputs": {"fingerprint": "", "files": len(paths), "bytes": sum(sizes.values())},
        "settings": job.data_settings(recipe),
    }
    sample = manifests.finish(small, shards, {**header, **manifests.summarise(small, stripes, shards)})
    total = sum(read[pool] * scale for pool, scale in scales.items())
    return Projection(
        sample,
        header["inputs"]["bytes"],
        total,
        {split: size * sample.manifest["kept"] / max(built, 1) for split, size in wanted.items()},
        is_whole=len(stripes) == len(paths) and not steps.stopped_at,
        is_lower_bound=is_lower_bound,
        cpu_seconds=total * reading + sum(wanted.values()) * building,
    )
