"""Batches as a function of the shards, the seed and a position.

Row groups are shuffled each epoch and taken a window at a time. Each worker tokenises its share of a window and they
exchange the ids, so all of them cut the same batches and take the same number of steps, whatever their count.
A row group belongs to one worker, which tokenises it once and keeps the ids on its disk for later epochs.
"""

import itertools
import math
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import torch

from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.files.dataset import Dataset, Group
from keystitch.training.process_group import ProcessGroup

WINDOW_GROUPS = 16


class Batch(Protocol):
    @property
    def pairs(self) -> Sequence[Any]: ...

    @property
    def target_tokens(self) -> int:
        """Return the count that the loss is averaged over."""

    def cells(self) -> tuple[int, int]:
        """Return how many positions hold a token, and how many there are with padding."""

    def tensors(self, device: torch.device) -> Any:
        """Return the batch as the objective takes it."""


class Reader(Protocol):
    """A data set as one network learns from it."""

    @property
    def data(self) -> Dataset: ...

    def groups(self, split: str) -> list[Group]: ...

    def encode(self, group: Group) -> Iterable[Any]: ...

    def cut(self, examples: Sequence[Any], settings: TrainSettings) -> Sequence[Batch]:
        """Batch examples of like length, as many as fit the token budget. Overlong ones are left out."""


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    batch: int = 0


class SampledBatch(NamedTuple):
    batch: Batch
    next_position: Position
    epochs: float
    """Passes over the data that are done once this batch is."""
    too_long: int
    """Pairs of its window that were left out; given with the window's first batch."""


class _EncodedGroups:
    """Encodes row groups. With `keep`, it stores each in `file`, so that memory does not grow with the corpus."""

    def __init__(self, reader: Reader, file: IO[bytes], *, keep: bool) -> None:
        self.reader, self.file, self.keep = reader, file, keep
        self.offsets: dict[Group, int] = {}

    def __call__(self, group: Group) -> Iterable[Any]:
        if group in self.offsets:
            self.file.seek(self.offsets[group])
            return pickle.load(self.file)  # the file has no name, so only this process has written to it
        examples = self.reader.encode(group)
        if self.keep:
            self.offsets[group] = self.file.seek(0, os.SEEK_END)
            pickle.dump(examples, self.file, pickle.HIGHEST_PROTOCOL)
        return examples


def stream(
    reader: Reader, settings: TrainSettings, seed: int, start: Position, process_group: ProcessGroup
) -> Iterator[SampledBatch]:
    """Yield batches without end from `start` on. Every worker gets the same ones."""
    groups = reader.groups("train")
    windows = math.ceil(len(groups) / WINDOW_GROUPS)

    def members(count: int) -> list[int]:
        epoch, window = divmod(count, windows)
        return np.array_split(np.random.default_rng([seed, epoch]).permutation(len(groups)), windows)[window].tolist()

    def encode_share(count: int) -> dict[int, Iterable[Any]]:
        own = (index for index in members(count) if index % process_group.size == process_group.rank)
        return {index: encode(groups[index]) for index in own}

    first = start.epoch * windows + start.window
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as background:
        encode = _EncodedGroups(reader, file, keep=settings.epochs > first / windows + 1)
        coming = background.submit(encode_share, first)
        for count in itertools.count(first):
            epoch, window = divmod(count, windows)
            shares = process_group.gather(coming.result())
            pairs = [pair for index in members(count) for pair in shares[index % process_group.size][index]]
            if not pairs:
                raise UsageError(f"{reader.data.folder}: the training texts have no relations to learn from")
            draws = np.random.default_rng([seed, epoch, window])
            batches = reader.cut([pairs[index] for index in draws.permutation(len(pairs)).tolist()], settings)
            if not batches:
                raise UsageError(
                    f"{reader.data.folder}: every pair is above train.max_pair_tokens or the model's limit"
                )
            too_long = len(pairs) - sum(len(batch.pairs) for batch in batches)
            order, skip = draws.permutation(len(batches)), start.batch if count == first else 0
            reads_ahead_at = max(skip, len(batches) // 2)  # a short run never pays for a window that it does not reach
            for index in range(skip, len(batches)):
                if index == reads_ahead_at:
                    coming = background.submit(encode_share, count + 1)
                after = (epoch, window, index + 1) if index + 1 < len(batches) else divmod(count + 1, windows)
                done = (count + (index + 1) / len(batches)) / windows
                yield SampledBatch(batches[order[index]], Position(*after), done, 0 if index else too_long)


def validation_batches(reader: Reader, settings: TrainSettings) -> Sequence[Batch]:
    examples = (example for group in reader.groups("validation") for example in reader.encode(group))
    return reader.cut(list(itertools.islice(examples, settings.validation_pairs)), settings)
