"""A generator's pairs as ids, and as batches."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from keystitch.config.train import TrainSettings
from keystitch.files import dataset
from keystitch.files.dataset import Dataset, Group
from keystitch.models.chat_layout import ChatLayout
from keystitch.models.networks import Layout
from keystitch.text.pairs import KEPT, KEYWORD, TEXT, Pair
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


def _padded(rows: Sequence[Ids]) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True).long()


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
        rows = [pair.target if self.encoder_decoder else np.concatenate(pair) for pair in self.pairs]
        coded = _padded(rows)
        tokens = torch.where(coded < 0, ~coded, coded)
        ends = torch.tensor([len(row) for row in rows])[:, None]
        starts = ends - torch.tensor([len(pair.target) for pair in self.pairs])[:, None]
        positions = torch.arange(1, coded.shape[1])
        labels = tokens[:, 1:].masked_fill((positions <= starts) | (positions >= ends), IGNORED)
        inputs = {"input_ids": tokens[:, :-1]}  # padding is on the right, where a causal model does not look
        kept = None
        if self.encoder_decoder:
            prompts = _padded([pair.prompt for pair in self.pairs])
            lengths = torch.tensor([len(pair.prompt) for pair in self.pairs])[:, None]
            kept = (prompts < 0).to(device)
            inputs = {
                "input_ids": torch.where(prompts < 0, ~prompts, prompts),
                "attention_mask": torch.arange(prompts.shape[1]) < lengths,
                "decoder_input_ids": tokens[:, :-1],
            }
        inputs = {name: tensor.contiguous().to(device) for name, tensor in inputs.items()}
        return Tensors(inputs, labels.to(device), ((coded[:, 1:] < 0) & (labels != IGNORED)).to(device), kept)


def encode_pairs(pairs: Sequence[Pair], layout: Layout) -> list[Encoded]:
    texts = list({piece.text for pair in pairs for side in pair for piece in side})
    known = dict(zip(texts, layout.vocabulary.encode_all(texts), strict=True))

    def ids(pieces: Sequence[tuple[str, str]]) -> list[int]:
        tokens: list[int] = []
        for kind, text in pieces:
            if kind in (KEYWORD, KEPT):
                tokens += [~token for token in known[text][:1]] + known[text][1:]
            else:
                tokens += known[text] if kind == TEXT else [layout.vocabulary.tags[kind]]
        return tokens

    source_ids = functools.cache(layout.ids) if isinstance(layout, ChatLayout) else ids
    framed = ((layout.frame(source_ids(pair.source)), ids(pair.target)) for pair in pairs)
    return [Encoded(np.array(prompt, np.int32), np.array([first, *rest], np.int32)) for (prompt, first), rest in framed]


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
    for index in order[lengths[order] <= min(settings.max_pair_tokens, layout.max_positions)]:
        longest = max(longest, lengths[index])
        if not batches or (len(batches[-1]) + 1) * longest > settings.batch_tokens:
            batches.append([])
            longest = lengths[index]
        batches[-1].append(pairs[index])
    return [Batch(batch, layout.encoder_decoder) for batch in batches]


@dataclass(frozen=True)
class PairReader:
    data: Dataset
    layout: Layout

    def groups(self, split: str) -> list[Group]:
        return self.data.row_groups(split)

    def encode(self, group: Group) -> list[Encoded]:
        return encode_pairs(dataset.read_pairs(group), self.layout)

    def cut(self, examples: Sequence[Encoded], settings: TrainSettings) -> Sequence[streams.Batch]:
        return cut_batches(examples, self.layout, settings)

    def token_counts(self) -> torch.Tensor:
        """Count how often each token is a target, in a sample. Decoding takes its shortlist from this."""
        pairs = (pair for group in self.groups("train") for pair in self.encode(group))
        sample = itertools.islice(pairs, _COUNTED_GROUPS * dataset.GROUP_PAIRS)
        tokens = np.concatenate([pair.target for pair in sample])
        return torch.from_numpy(np.bincount(np.where(tokens < 0, ~tokens, tokens)).astype(np.int32))
