"""A decoder-only model's pairs as one sequence, with no padding.

Prompts that start alike share those positions, as branches of a tree: the chat template and a common instruction are
read once for a batch, and a prompt once for several of its texts. A position sees only its own branch, so the loss and
its gradient are those of the pairs taken one by one.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from keystitch.config.train import TrainSettings
from keystitch.errors import UsageError
from keystitch.training.batches import IGNORED, Encoded, Ids, PairReader, Tensors, plain

#: Those that take a mask and positions as they are given.
ARCHITECTURES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "smollm3"),
    *("gpt2", "gpt_neox"),
)
#: With more texts to a prompt, a step would learn from too few prompts.
_TEXTS_PER_PROMPT = 4
_MASK_STEP = 512

#: From a prompt position's parent and token to that position.
Tree = dict[tuple[int, int], int]


def check_packable(config: Any, settings: TrainSettings) -> None:
    if config.model_type not in ARCHITECTURES:
        raise UsageError(f"train.pack: {config.model_type} cannot be packed. These can: {', '.join(ARCHITECTURES)}.")
    window = getattr(config, "sliding_window", None)
    if window and window < settings.max_pair_tokens:
        raise UsageError(f"train.pack: the model sees only {window} tokens back. Lower train.max_pair_tokens to that.")


def _branch(tree: Tree, pair: Encoded) -> NDArray[np.int64]:
    """Return the positions of a pair's prompt, and add to `tree` those that it lacks."""
    position = -1
    path = [position := tree.setdefault((position, token), len(tree)) for token in pair.prompt.tolist()]
    return np.array(path, np.int64)


@functools.lru_cache(maxsize=2)
def _triangle(size: int, device: torch.device) -> torch.Tensor:
    return torch.full((size, size), -torch.inf, device=device).triu_(1)


def _causal_mask(size: int, device: torch.device) -> torch.Tensor:
    """Batches differ a little in size, so each takes a corner of a mask that is made once."""
    return _triangle(-(-size // _MASK_STEP) * _MASK_STEP, device)[:size, :size]


@dataclass(frozen=True)
class PackedBatch:
    pairs: list[Encoded]
    prompts: Ids
    """The token at each position of the tree of prompts."""
    branches: list[NDArray[np.int64]]
    """Each pair's positions in that tree."""

    @functools.cached_property
    def positions(self) -> int:
        return len(self.prompts) + self.target_tokens

    @functools.cached_property
    def target_tokens(self) -> int:
        return sum(len(pair.target) - 1 for pair in self.pairs)

    def cells(self) -> tuple[int, int]:
        return self.positions, self.positions

    def tensors(self, device: torch.device) -> Tensors:
        """The tree of prompts comes first, and then each target."""
        start = len(self.prompts)
        inputs = np.concatenate([self.prompts, *(pair.target[:-1] for pair in self.pairs)])
        coded = np.concatenate([np.zeros(start, np.int64), *(pair.target[1:] for pair in self.pairs)])
        labels = plain(coded)
        labels[:start] = IGNORED
        # Each pair's path is its branch, and then its target. All paths are handled at once, end to end.
        sizes = np.array([[len(branch) for branch in self.branches], [len(pair.target) - 1 for pair in self.pairs]])
        path = np.concatenate([*self.branches, np.arange(start, len(coded))])
        pairs = np.tile(np.arange(len(self.pairs)), 2).repeat(sizes.ravel())
        firsts = sizes.cumsum().reshape(2, -1) - sizes.cumsum(0)  # where in `path` a depth of 0 would be
        depths, owners = np.empty_like(coded), np.empty_like(coded)
        depths[path], owners[path] = np.arange(len(path)) - firsts.repeat(sizes.ravel()), pairs
        paths = np.full((len(self.pairs), len(coded)), -np.inf, np.float32)
        paths[pairs, path] = 0

        def row(array: Any) -> torch.Tensor:
            return torch.from_numpy(array)[None].to(device)

        # A position sees the earlier ones on the path of any pair that has it.
        mask = row(paths).index_select(1, row(owners)[0]).add_(_causal_mask(len(coded), device))
        named = {"input_ids": row(plain(inputs)).long(), "position_ids": row(depths), "attention_mask": mask[None]}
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
    tree, members, branches, targets = Tree(), list[Encoded](), list[NDArray[np.int64]](), 0

    def batch(size: int) -> PackedBatch:
        return PackedBatch(members, np.array([token for _, token in itertools.islice(tree, size)], np.int32), branches)

    for group in _by_prompt(pairs, most_tokens):
        known, added = len(tree), sum(len(pair.target) - 1 for pair in group)
        branch = _branch(tree, group[0])
        if members and len(tree) + targets + added > most_tokens:
            yield batch(known)
            tree, members, branches, targets = Tree(), [], [], 0
            branch = _branch(tree, group[0])
        members += group
        branches += [branch] * len(group)
        targets += added
    if members:
        yield batch(len(tree))


class PackingReader(PairReader):
    def cut(self, examples: Sequence[Encoded], settings: TrainSettings) -> Sequence[PackedBatch]:
        limit = min(settings.max_pair_tokens, self.layout.max_positions)
        fitting = [pair for pair in examples if len(pair.prompt) + len(pair.target) - 1 <= limit]
        return list(pack(fitting, settings.batch_tokens))
