"""A generator's pairs as ids, and as batches."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from keystitch.config.train import TrainSettings
from keystitch.files import dataset
from keystitch.files.dataset import Dataset, Group
from keystitch.models.chat_layout import ChatLayout
from keystitch.models.networks import Layout
from keystitch.text.pairs import KEPT, KEYWORD, TEXT
from keystitch.training import streams

IGNORED = -100
_COUNTED_GROUPS = 48

Ids = NDArray[np.int32]


class Encoded(NamedTuple):
    """A pair as ids."""

    prompt: Ids
    """The first token of an entity that is kept is stored as ~token."""
    target: Ids
    """The decoder's first input, then the tokens to predict. The first token of a keyword is stored as ~token."""


class Tensors(NamedTuple):
    inputs: dict[str, torch.Tensor]
    labels: torch.Tensor  # (pairs, positions), IGNORED at padding and in the prompt
    marks: torch.Tensor  # (pairs, positions), true where a segment ends and the label starts a keyword
    kept: torch.Tensor | None = None  # (pairs, prompt positions), true where an entity starts that the target has


@dataclass(frozen=True)
class EncodedPairs:
    """A row group's pairs in two arrays, which are quick to store and to send to other workers."""

    ids: Ids
    offsets: NDArray[np.int64]
    """The bounds in `ids` of the first prompt, the first target, the second prompt, and so on."""

    @classmethod
    def of(cls, sides: Sequence[Sequence[int]]) -> "EncodedPairs":
        return cls(np.fromiter(itertools.chain.from_iterable(sides), np.int32), np.cumsum([0, *map(len, sides)]))

    def __iter__(self) -> Iterator[Encoded]:
        sides = [self.ids[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]
        return map(Encoded, sides[::2], sides[1::2])


def plain(coded: NDArray[Any]) -> NDArray[Any]:
    """Return tokens without the marks that `Encoded` describes."""
    return np.where(coded < 0, ~coded, coded)


def _padded(parts: Sequence[Ids], lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Fill rows of these lengths with `parts`. Return the rows, and where they hold a token."""
    present = np.arange(lengths.max()) < lengths[:, None]
    rows = np.zeros(present.shape, np.int64)
    rows[present] = np.concatenate(parts)
    return rows, present


@dataclass(frozen=True)
class Batch:
    pairs: list[Encoded]
    encoder_decoder: bool

    @property
    def target_tokens(self) -> int:
        return sum(len(pair.target) - 1 for pair in self.pairs)

    def cells(self) -> tuple[int, int]:
        """Return how many positions hold a token, and how many there are with padding."""
        sides = np.array([(len(pair.prompt), len(pair.target) - 1) for pair in self.pairs])
        sides = sides if self.encoder_decoder else sides.sum(1, keepdims=True)
        return int(sides.sum()), int(sides.max(0).sum() * len(sides))

    def tensors(self, device: torch.device) -> Tensors:
        def tensor(array: NDArray[Any]) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(array)).to(device)

        prompts, targets = np.array([(len(pair.prompt), len(pair.target)) for pair in self.pairs]).T
        if self.encoder_decoder:
            coded, scored = _padded([pair.target for pair in self.pairs], targets)
            source, present = _padded([pair.prompt for pair in self.pairs], prompts)
            tokens, kept = plain(coded), tensor(source < 0)
            inputs = {"input_ids": plain(source), "attention_mask": present, "decoder_input_ids": tokens[:, :-1]}
        else:
            coded, present = _padded([side for pair in self.pairs for side in pair], prompts + targets)
            tokens, kept, scored = plain(coded), None, present & (np.arange(coded.shape[1]) > prompts[:, None])
            inputs = {"input_ids": tokens[:, :-1]}  # padding is on the right, where a causal model does not look
        labels, marks = np.where(scored, tokens, IGNORED)[:, 1:], (scored & (coded < 0))[:, 1:]
        return Tensors({name: tensor(array) for name, array in inputs.items()}, tensor(labels), tensor(marks), kept)


def _side_ids(side: dataset.Side, known: Mapping[str, list[int]], tags: Mapping[str, int]) -> list[list[int]]:
    tokens: list[int] = []
    ends = [0]
    for kind, text in zip(side.kinds, side.texts, strict=True):
        if kind == TEXT:
            tokens += known[text]
        elif kind not in (KEYWORD, KEPT):
            tokens.append(tags[kind])
        elif known[text]:
            tokens += known[text]
            tokens[ends[-1]] = ~tokens[ends[-1]]
        ends.append(len(tokens))
    return [tokens[ends[start] : ends[end]] for start, end in itertools.pairwise(side.offsets)]


def encode_pairs(sources: dataset.Side, targets: dataset.Side, layout: Layout) -> EncodedPairs:
    in_words, tags = isinstance(layout, ChatLayout), layout.vocabulary.tags
    texts = list({*targets.texts, *(() if in_words else sources.texts)})
    known = dict(zip(texts, layout.vocabulary.encode_all(texts), strict=True))
    prompts = map(functools.cache(layout.ids), sources.sequences()) if in_words else _side_ids(sources, known, tags)
    framed = zip(map(layout.frame, prompts), _side_ids(targets, known, tags), strict=True)
    return EncodedPairs.of([side for (prompt, first), rest in framed for side in (prompt, [first, *rest])])


def cut_batches(pairs: Sequence[Encoded], layout: Layout, settings: TrainSettings) -> list[Batch]:
    """Batch pairs of like length, as many as fit the token budget. Overlong pairs are left out."""
    sides = np.array([(len(pair.prompt), len(pair.target) - 1) for pair in pairs]).reshape(-1, 2)
    lengths = sides.max(1) if layout.encoder_decoder else sides.sum(1)
    # Sorting by exact length would leave the shorter side ragged, so near lengths count as one and it decides.
    bands = np.floor(np.log(lengths) / math.log(1.15)) if layout.encoder_decoder else lengths
    targets_are_longer = sides[:, 1] > sides[:, 0]
    order = np.lexsort((lengths, sides.min(1), bands, targets_are_longer & layout.encoder_decoder))
    batches: list[list[Encoded]] = []
    longest = 0
    order = order[lengths[order] <= min(settings.max_pair_tokens, layout.max_positions)]
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        longest = max(longest, length)
        if not batches or (len(batches[-1]) + 1) * longest > settings.batch_tokens:
            batches.append([])
            longest = length
        batches[-1].append(pairs[index])
    return [Batch(batch, layout.encoder_decoder) for batch in batches]


@dataclass(frozen=True)
class PairReader:
    data: Dataset
    layout: Layout

    def groups(self, split: str) -> list[Group]:
        return self.data.row_groups(split)

    def encode(self, group: Group) -> EncodedPairs:
        return encode_pairs(*dataset.read_sides(group), self.layout)

    def cut(self, examples: Sequence[Encoded], settings: TrainSettings) -> Sequence[streams.Batch]:
        return cut_batches(examples, self.layout, settings)

    def token_counts(self) -> torch.Tensor:
        """Count how often each token is a target, in a sample. Decoding takes its shortlist from this."""
        pairs = (pair for group in self.groups("train") for pair in self.encode(group))
        sample = itertools.islice(pairs, _COUNTED_GROUPS * dataset.GROUP_PAIRS)
        tokens = np.concatenate([pair.target for pair in sample])
        return torch.from_numpy(np.bincount(plain(tokens)).astype(np.int32))
