"""Batches as a function of the shards, the seed and a position.

Row groups are shuffled each epoch and taken a window at a time. Each worker tokenises its share of a window and they
exchange the ids, so all of them cut the same batches and take the same number of steps, whatever their count.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray

from keystitch import dataset, storage
from keystitch.dataset import Dataset
from keystitch.errors import UsageError, first_line
from keystitch.networks import Layout
from keystitch.pairs import KEYWORD, TEXT, Pair
from keystitch.settings import TrainSettings
from keystitch.training.team import Team

IGNORED = -100
WINDOW_GROUPS = 16
_COUNTED_GROUPS = 48

Ids = NDArray[np.int32]


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    batch: int = 0


class Encoded(NamedTuple):
    """A pair as ids."""

    prompt: Ids
    target: Ids
    """The decoder's first input, then the tokens to predict. The first token of a keyword is stored as ~token."""


class Tensors(NamedTuple):
    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor  # (pairs, positions), IGNORED at padding and in the prompt
    marks: torch.Tensor  # (pairs, positions), true where a segment ends and the label starts a keyword


def _padded(rows: Sequence[Ids], filler: int) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


@dataclass(frozen=True)
class Batch:
    pairs: list[Encoded]
    encoder_decoder: bool

    @property
    def target_tokens(self) -> int:
        return sum(len(pair.target) - 1 for pair in self.pairs)

    def cells(self) -> tuple[int, int]:
        """Positions that hold a token, and all positions, padding included."""
        sides = np.array([(len(pair.prompt), len(pair.target) - 1) for pair in self.pairs])
        sides = sides if self.encoder_decoder else sides.sum(1, keepdims=True)
        return int(sides.sum()), int(sides.max(0).sum() * len(sides))

    def tensors(self, device: torch.device) -> Tensors:
        rows = [pair.target if self.encoder_decoder else np.concatenate(pair) for pair in self.pairs]
        coded = _padded(rows, 0)
        tokens = torch.where(coded < 0, ~coded, coded)
        ends = torch.tensor([len(row) for row in rows])[:, None]
        starts = ends - torch.tensor([len(pair.target) for pair in self.pairs])[:, None]
        positions = torch.arange(1, coded.shape[1])
        labels = tokens[:, 1:].masked_fill((positions <= starts) | (positions >= ends), IGNORED)
        inputs = {"input_ids": tokens[:, :-1]}  # padding is on the right, where a causal model does not look
        if self.encoder_decoder:
            prompts = _padded([pair.prompt for pair in self.pairs], -1)
            inputs = {
                "input_ids": prompts.clamp(0),
                "attention_mask": prompts >= 0,
                "decoder_input_ids": tokens[:, :-1],
            }
        inputs = {name: tensor.contiguous().to(device) for name, tensor in inputs.items()}
        return Tensors(inputs, labels.to(device), (coded[:, 1:] < 0).to(device))


def read_group(group: tuple[str, int]) -> list[Pair]:
    try:
        with storage.reading(group[0]) as file:
            return dataset.table_to_pairs(pq.ParquetFile(file).read_row_group(group[1], use_threads=False))
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{group[0]}: the shard is damaged ({first_line(error)}). Prepare the data again.") from error


def encode_pairs(pairs: Sequence[Pair], layout: Layout) -> list[Encoded]:
    texts = list({piece.text for pair in pairs for side in pair for piece in side})
    known = dict(zip(texts, layout.vocabulary.encode_all(texts), strict=True))

    def ids(pieces: Sequence[tuple[str, str]]) -> list[int]:
        tokens: list[int] = []
        for kind, text in pieces:
            if kind == KEYWORD:
                tokens += [~token for token in known[text][:1]] + known[text][1:]
            else:
                tokens += known[text] if kind == TEXT else [layout.vocabulary.tags[kind]]
        return tokens

    framed = ((layout.frame(ids(pair.source)), ids(pair.target)) for pair in pairs)
    return [Encoded(np.array(prompt, np.int32), np.array([first, *rest], np.int32)) for (prompt, first), rest in framed]


def cut_batches(pairs: Sequence[Encoded], layout: Layout, settings: TrainSettings) -> list[Batch]:
    """Pairs of like length, as many as fit the token budget. Overlong pairs are left out."""
    sides = np.array([(len(pair.prompt), len(pair.target) - 1) for pair in pairs]).reshape(-1, 2)
    lengths = sides.max(1) if layout.encoder_decoder else sides.sum(1)
    # Sorting by exact length would leave the shorter side ragged, so near lengths count as one and it decides.
    bands = np.floor(np.log(lengths) / math.log(1.15)) if layout.encoder_decoder else lengths
    targets_are_longer = sides[:, 1] > sides[:, 0]
    order = np.lexsort((lengths, sides.min(1), bands, targets_are_longer & layout.encoder_decoder))
    batches: list[list[Encoded]] = []
    longest = 0
    for index in order[lengths[order] <= min(settings.max_pair_tokens, layout.max_positions)]:
        longest = max(longest, lengths[index])
        if not batches or (len(batches[-1]) + 1) * longest > settings.batch_tokens:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(pairs[index])
    return [Batch(batch, layout.encoder_decoder) for batch in batches]


class Draw(NamedTuple):
    batch: Batch
    next_position: Position
    epochs: float
    """Passes over the data that are done once this batch is."""
    too_long: int
    """Pairs of its window that were left out; given with the window's first batch."""


def stream(
    data: Dataset, layout: Layout, settings: TrainSettings, seed: int, start: Position, team: Team
) -> Iterator[Draw]:
    """The endless sequence of batches from `start` on, the same on every worker."""
    groups = data.row_groups("train")
    windows = math.ceil(len(groups) / WINDOW_GROUPS)

    def encode_share(count: int) -> list[list[Encoded]]:
        epoch, window = divmod(count, windows)
        order = np.random.default_rng([seed, epoch]).permutation(len(groups))
        members = np.array_split(order, windows)[window]
        return [encode_pairs(read_group(groups[index]), layout) for index in members[team.rank :: team.size]]

    first = start.epoch * windows + start.window
    with ThreadPoolExecutor(1) as background:
        coming = background.submit(encode_share, first)
        for count in itertools.count(first):
            epoch, window = divmod(count, windows)
            shares = team.gather(coming.result())
            pairs = [pair for turn in itertools.zip_longest(*shares, fillvalue=()) for group in turn for pair in group]
            draws = np.random.default_rng([seed, epoch, window])
            batches = cut_batches([pairs[index] for index in draws.permutation(len(pairs))], layout, settings)
            if not batches:
                raise UsageError(f"{data.folder}: every pair is above train.max_pair_tokens or the model's limit")
            too_long = len(pairs) - sum(len(batch.pairs) for batch in batches)
            order, skip = draws.permutation(len(batches)), start.batch if count == first else 0
            reads_ahead_at = max(skip, len(batches) // 2)  # a short run never pays for a window that it does not reach
            for index in range(skip, len(batches)):
                if index == reads_ahead_at:
                    coming = background.submit(encode_share, count + 1)
                after = (epoch, window, index + 1) if index + 1 < len(batches) else divmod(count + 1, windows)
                done = (count + (index + 1) / len(batches)) / windows
                yield Draw(batches[order[index]], Position(*after), done, 0 if index else too_long)


def _first_pairs(data: Dataset, split: str, layout: Layout) -> Iterator[Encoded]:
    for group in data.row_groups(split):
        yield from encode_pairs(read_group(group), layout)


def validation_batches(data: Dataset, layout: Layout, settings: TrainSettings) -> list[Batch]:
    pairs = itertools.islice(_first_pairs(data, "validation", layout), settings.validation_pairs)
    return cut_batches(list(pairs), layout, settings)


def token_counts(data: Dataset, layout: Layout) -> torch.Tensor:
    """How often each token is a target, in a sample. Decoding takes its shortlist from this."""
    pairs = itertools.islice(_first_pairs(data, "train", layout), _COUNTED_GROUPS * dataset.GROUP_PAIRS)
    tokens = np.concatenate([pair.target for pair in pairs])
    return torch.from_numpy(np.bincount(np.where(tokens < 0, ~tokens, tokens)).astype(np.int32))
