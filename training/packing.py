"""A decoder-only model's pairs as one sequence, with no padding.

Prompts that start alike share those positions, as branches of a tree: the chat template and a common instruction are
read once for a batch, and a prompt once for several of its texts. A position sees only its own branch, so the loss and
its gradient are those of the pairs taken one by one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.training.batches import IGNORED, Encoded, PairReader, Tensors

#: Those that take a mask and positions as they are given.
ARCHITECTURES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "smollm3"),
    *("gpt2", "gpt_neox"),
)
#: With more texts to a prompt, a step would learn from too few prompts.
_TEXTS_PER_PROMPT = 4

#: From a prompt position's parent and token to that position.
Tree = dict[tuple[int, int], int]


def check_packable(config: Any, settings: TrainSettings) -> None:
    if config.model_type not in ARCHITECTURES:
        raise UsageError(f"train.pack: {config.model_type} cannot be packed. These can: {', '.join(ARCHITECTURES)}.")
    window = getattr(config, "sliding_window", None)
    if window and window < settings.max_pair_tokens:
        raise UsageError(f"train.pack: the model sees only {window} tokens back. Lower train.max_pair_tokens to that.")


def _branch(tree: Tree, pair: Encoded) -> list[int]:
    """Return the positions of a pair's prompt, and add to `tree` those that it lacks."""
    path = [-1]
    for token in pair.prompt.tolist():
        path.append(tree.setdefault((path[-1], token), len(tree)))
    return path[1:]


@dataclass(frozen=True)
class PackedBatch:
    pairs: list[Encoded]
    positions: int

    @property
    def target_tokens(self) -> int:
        return sum(len(pair.target) - 1 for pair in self.pairs)

    def cells(self) -> tuple[int, int]:
        return self.positions, self.positions

    def tensors(self, device: torch.device) -> Tensors:
        """The tree of prompts comes first, and then each target."""
        tree: Tree = {}
        branches = [_branch(tree, pair) for pair in self.pairs]
        inputs = np.concatenate([[token for _, token in tree], *(pair.target[:-1] for pair in self.pairs)])
        coded = np.concatenate([np.zeros(len(tree), np.int64), *(pair.target[1:] for pair in self.pairs)])
        labels = np.where(coded < 0, ~coded, coded)
        labels[: len(tree)] = IGNORED
        depths, visible, start = np.zeros_like(coded), np.zeros((len(coded), len(coded)), bool), len(tree)
        for pair, branch in zip(self.pairs, branches, strict=True):
            path = [*branch, *range(start, start := start + len(pair.target) - 1)]
            depths[path], visible[np.ix_(path, path)] = np.arange(len(path)), np.tri(len(path), dtype=bool)

        def row(array: Any) -> torch.Tensor:
            return torch.from_numpy(array)[None].to(device)

        mask = torch.where(row(visible), 0.0, -torch.inf)[None]  # (1, 1, positions, positions)
        tokens = row(np.where(inputs < 0, ~inputs, inputs)).long()
        named = {"input_ids": tokens, "position_ids": row(depths), "attention_mask": mask}
        return Tensors(named, row(labels), row(coded < 0))


def _by_prompt(pairs: Sequence[Encoded], most_tokens: int) -> list[list[Encoded]]:
    """Group a few pairs at a time that have the same prompt, in the order of each group's first."""
    groups: list[list[Encoded]] = []
    latest: dict[bytes, list[Encoded]] = {}
    for pair in pairs:
        group = latest.get(pair.prompt.tobytes(), [])
        size = len(pair.prompt) + sum(len(one.target) - 1 for one in (*group, pair))
        if not group or len(group) == _TEXTS_PER_PROMPT or size > most_tokens:
            groups.append(group := [])
            latest[pair.prompt.tobytes()] = group
        group.append(pair)
    return groups


def pack(pairs: Sequence[Encoded], most_tokens: int) -> Iterator[PackedBatch]:
    batch, tree = PackedBatch([], 0), Tree()
    for group in _by_prompt(pairs, most_tokens):
        known, targets = len(tree), sum(len(pair.target) - 1 for pair in group)
        _branch(tree, group[0])
        if batch.pairs and batch.positions + len(tree) - known + targets > most_tokens:
            yield batch
            batch, tree, known = PackedBatch([], 0), Tree(), 0
            _branch(tree, group[0])
        batch = PackedBatch(batch.pairs + group, batch.positions + len(tree) - known + targets)
    if batch.pairs:
        yield batch


class PackingReader(PairReader):
    def cut(self, examples: Sequence[Encoded], settings: TrainSettings) -> Sequence[PackedBatch]:
        limit = min(settings.max_pair_tokens, self.layout.max_positions)
        fitting = [pair for pair in examples if len(pair.prompt) + len(pair.target) - 1 <= limit]
        return list(pack(fitting, settings.batch_tokens))
