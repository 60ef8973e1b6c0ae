"""Running a model one token at a time for many searches, each of which holds a slot."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.attention import Mask, Packing, bias, send
from keystitch.inference.runner.prefixes import best_prefix, common_length
from keystitch.inference.runner.stacks import Network, Stack

_GROWTH = 32
#: Prompts are read in groups of about this many tokens, which bounds the memory that attention takes. On a CPU, the
#: temporaries of a larger group would leave the cache, and be mapped afresh for every layer.
_PREFILL_TOKENS, _PREFILL_TOKENS_ON_CPU = 8192, 384


class Feed(NamedTuple):
    """One entry per live hypothesis, ordered by slot and then by beam. It is on the host."""

    slots: Tensor
    beams: Tensor
    parents: Tensor
    """The beam of the last step that this one continues."""
    tokens: Tensor


class Decoder(Protocol):
    """The scheduler steps a decoder. Each search holds a slot, and the slots in use are always 0 to n - 1."""

    refills: bool
    """Whether searches may be admitted while others are under way."""

    def reset(self, capacity: int) -> None:
        """Forget every slot, and make room for this many."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        """Read prompts into the next free slots."""

    def rewind(self, slot: int) -> None:
        """Go back to the end of a slot's prompt. Only a decoder that refills can."""

    def release(self, slot: int) -> None:
        """Free a slot. The last one in use takes its place."""

    def step(self, feed: Feed) -> Tensor:
        """Feed one token for each hypothesis, and return a row for each, from which `Head` computes scores."""


def _widened(tensor: Tensor, dimension: int, size: int, spare: int = _GROWTH) -> Tensor:
    if tensor.shape[dimension] >= size:
        return tensor
    shape = list(tensor.shape)
    shape[dimension] = size + (spare and max(spare, size // 4))
    wider = tensor.new_zeros(shape)
    wider.narrow(dimension, 0, tensor.shape[dimension]).copy_(tensor)
    return wider


class CachedDecoder:
    """Our own forward pass, over a key-value cache that is never reordered or copied between hypotheses.

    A slot's hypotheses share one pool of cache columns, and each has a mask of the columns that its past is in. When
    the beam is reordered only masks move; a column that no mask holds any more is used again. The prompt and the
    encoder's output are stored once per slot. Slots may be at different positions, so a free one is refilled at once.
    What a decoder-only model's prompts start with in common is read and stored once for all slots.

    The masks and positions are kept on the host, so that a step never waits for the device.
    """

    refills = True

    def __init__(self, network: Network) -> None:
        self.network = network
        self.like = network.like
        self.prefix: Sequence[int] = ()
        self.prefix_cache = self.like  # (layers, keys or values, heads, columns, size)
        self._allocate(0)

    def reset(self, capacity: int) -> None:
        self.used = 0
        if capacity != len(self.positions):  # otherwise the next shard gets a cache that has already grown to size
            self._allocate(capacity)

    def _allocate(self, capacity: int) -> None:
        stack = self.network.decoder
        # (layers, keys or values, slots, heads, columns, size). It grows to the slots and columns that are used.
        self.cache = self.like.new_zeros(len(stack.layers), 2, 0, stack.key_heads, 0, stack.head_size)
        self.encoder_kv = torch.zeros_like(self.cache)
        self.visible = torch.zeros(capacity, 1, 0, dtype=torch.bool)  # (slots, beams, columns)
        self.column_positions = torch.zeros(capacity, 0, dtype=torch.long)
        self.positions = torch.zeros(capacity, dtype=torch.long)
        self.prompt_lengths, self.prefix_lengths = torch.zeros_like(self.positions), torch.zeros_like(self.positions)

    def _reserve(self, columns: int) -> None:
        self.cache = _widened(self.cache, 4, columns)
        self.visible = _widened(self.visible, 2, columns)
        self.column_positions = _widened(self.column_positions, 1, columns)

    def _masks(
        self, stack: Stack, visible: Tensor, distances: Tensor, slots: Tensor, positions: Tensor
    ) -> dict[int | None, Mask]:
        """Return a mask for each size of window. `slots` and `positions` are those of the packed tokens."""
        columns, by_position, masks = torch.arange(len(self.prefix)), stack.bias_at(distances), {}
        in_prefix = columns < self.prefix_lengths[slots, None]
        for window in {layer.window for layer in stack.layers}:
            own = visible & (distances > -window) if window else visible
            shared = in_prefix & (columns > positions[:, None] - window) if window else in_prefix
            masks[window] = Mask(bias(own, self.like, by_position), bias(shared, self.like) if self.prefix else None)
        return masks

    def _prefix_of(self, layer: int) -> Tensor | None:
        return self.prefix_cache[layer] if self.prefix else None

    def _cache_prefix(self, prefix: Sequence[int]) -> None:
        """Prefill the shared prefix. This borrows the first slot, so no slot may be in use."""
        self._prefill([prefix])
        known = int(self.prefix_lengths[0])
        new = self.cache[:, :, 0, :, : len(prefix) - known]
        self.prefix_cache = torch.cat((self.prefix_cache[:, :, :, :known], new), 3) if known else new.clone()
        self.prefix = prefix
        self._allocate(len(self.positions))
        self.used = 0

    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        if not self.network.encoder and not self.used and (prefix := best_prefix(prompts, self.prefix)) != self.prefix:
            self._cache_prefix(prefix)
        self._prefill(prompts)

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        self.cache = _widened(self.cache, 2, self.used + len(prompts), spare=0)
        longest = max(len(prompt) - common_length(self.prefix, prompt[:-1]) for prompt in prompts)
        group = max(1, (_PREFILL_TOKENS_ON_CPU if self.like.is_cpu else _PREFILL_TOKENS) // longest)
        self._reserve(1 if self.network.encoder else longest)
        if self.network.encoder:
            self.encoder_kv = _widened(_widened(self.encoder_kv, 2, self.cache.shape[2], spare=0), 4, longest)
        for start in range(0, len(prompts), group):
            self._prefill_group(prompts[start : start + group])

    def _prefill_group(self, prompts: Sequence[Sequence[int]]) -> None:
        encoder, decoder = self.network.encoder, self.network.decoder
        stack = encoder or decoder
        known = [common_length(self.prefix, prompt[:-1]) for prompt in prompts]
        prompts = [prompt[length:] for prompt, length in zip(prompts, known, strict=True)]
        new, longest = slice(self.used, self.used + len(prompts)), max(map(len, prompts))
        self.prompt_lengths[new], self.prefix_lengths[new] = torch.tensor(list(map(len, prompts))), torch.tensor(known)
        columns = torch.arange(longest)
        present = columns < self.prompt_lengths[new, None]
        rows, places = present.nonzero(as_tuple=True)
        positions, distances = places + self.prefix_lengths[new][rows], (columns - columns[:, None])[None]
        visible = present[:, None] & (distances <= (longest if encoder else 0))
        masks = self._masks(stack, visible, distances, rows + new.start, positions)
        tokens = torch.tensor([token for prompt in prompts for token in prompt], dtype=torch.long)
        rows, places, positions, tokens = send(torch.stack((rows, places, positions, tokens)), self.like)
        packing = Packing(stack, rows, places, (len(prompts), longest))

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys, values = packing.grid(keys), packing.grid(values)
            if not encoder:
                self.cache[layer, 0, new, :, :longest], self.cache[layer, 1, new, :, :longest] = keys, values
            return packing.attend(queries, keys, values, masks[stack.layers[layer].window], self._prefix_of(layer))

        hidden = stack(tokens, positions, attend)
        self.used = new.stop
        self.rewind(new)
        if not encoder:
            self.column_positions[new, :longest] = columns + self.prefix_lengths[new, None]
            return
        for index, layer in enumerate(decoder.layers):
            assert layer.encoder_kv
            both = layer.encoder_kv(hidden).unflatten(1, (2, decoder.key_heads, decoder.head_size))
            self.encoder_kv[index][:, rows + new.start, :, places] = both

    def rewind(self, slot: int | slice) -> None:
        self.visible[slot] = False
        if self.network.encoder:
            self.positions[slot] = 0
        else:
            self.visible[slot, 0] = torch.arange(self.visible.shape[2]) < self.prompt_lengths[slot, None]
            self.positions[slot] = self.prompt_lengths[slot] + self.prefix_lengths[slot]

    def release(self, slot: int) -> None:
        self.used -= 1
        if slot != self.used:
            for tensor in (self.cache, self.encoder_kv) if self.network.encoder else (self.cache,):
                tensor[:, :, slot] = tensor[:, :, self.used]
            for tensor in (
                self.visible,
                self.column_positions,
                self.positions,
                self.prompt_lengths,
                self.prefix_lengths,
            ):
                tensor[slot] = tensor[self.used]

    def _place(self, feed: Feed, beams: int) -> tuple[Tensor, Tensor]:
        """Give each hypothesis its parent's columns and a free one. Return the free ones and the masks."""
        self.visible = _widened(self.visible, 1, beams, spare=0)
        inherited = self.visible[feed.slots, feed.parents]
        self.visible[: self.used] = False
        self.visible[feed.slots, feed.beams] = inherited
        if (needed := int(self.visible[: self.used].any(1).sum(1).max()) + beams) > self.cache.shape[4]:
            self.cache = self.cache[:, :, : self.used]  # a batch's last and longest text does not widen the free slots
        self._reserve(needed)
        visible = self.visible[: self.used, :beams]
        columns = visible.any(1).to(torch.uint8).argsort(dim=1, stable=True)[feed.slots, feed.beams]
        visible[feed.slots, feed.beams, columns] = True
        self.column_positions[feed.slots, columns] = self.positions[feed.slots]
        return columns, visible[:, :, : int(visible.any(1).any(0).nonzero().max()) + 1]

    def step(self, feed: Feed) -> Tensor:
        stack, used, beams = self.network.decoder, self.used, int(feed.beams.max()) + 1
        columns, visible = self._place(feed, beams)
        width, source_length = visible.shape[2], int(self.prompt_lengths[:used].max())
        distances = self.column_positions[:used, None, :width] - self.positions[:used, None, None]
        positions = self.positions[feed.slots]
        masks = self._masks(stack, visible, distances, feed.slots, positions)
        cross_mask = Mask(bias(torch.arange(source_length) < self.prompt_lengths[:used, None, None], self.like))
        entries = torch.stack((feed.slots, feed.beams, feed.tokens, columns, positions))
        slots, places, tokens, columns, positions = send(entries, self.like)
        packing = Packing(stack, slots, places, (used, beams))

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            all_keys, all_values = self.cache[layer, :, :used, :, :width]
            all_keys[slots, :, columns], all_values[slots, :, columns] = keys, values
            mask = masks[stack.layers[layer].window]
            return packing.attend(queries, all_keys, all_values, mask, self._prefix_of(layer))

        def cross_attention(layer: int, queries: Tensor) -> Tensor:
            keys, values = self.encoder_kv[layer, :, :used, :, :source_length]
            return packing.attend(queries, keys, values, cross_mask)

        hidden = stack(tokens, positions, attend, cross_attention)
        self.positions[:used] += 1
        return hidden


class TransformersDecoder:
    """Runs any other architecture through its own forward pass and cache. It gives logits, and cannot refill."""

    refills = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.reset(0)

    def reset(self, capacity: int) -> None:
        self.first_rows: list[int] = []  # where each slot's hypotheses start in the last step's batch
        self.cache: Any = None

    def prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        rows = [torch.tensor(prompt, dtype=torch.long, device=self.model.device) for prompt in prompts]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        self.prompts, self.mask = padded.clamp(0), (padded >= 0).long()
        self.first_rows, self.cache = list(range(len(prompts))), None
        if self.model.config.is_encoder_decoder:
            self.encoded = self.model.get_encoder()(input_ids=self.prompts, attention_mask=self.mask)[0]

    def rewind(self, slot: int) -> None:
        raise NotImplementedError

    def release(self, slot: int) -> None:
        self.first_rows[slot] = self.first_rows[-1]
        self.first_rows.pop()

    def step(self, feed: Feed) -> Tensor:
        rows = send(torch.tensor(self.first_rows)[feed.slots] + feed.parents, self.mask)
        self.first_rows = (feed.beams == 0).nonzero()[:, 0].tolist()
        self.mask, tokens = self.mask[rows], send(feed.tokens[:, None], self.mask)
        if self.cache is not None:
            self.cache.reorder_cache(rows)
        if self.model.config.is_encoder_decoder:
            self.prompts, self.encoded = self.prompts[rows], self.encoded[rows]  # a model may copy from the prompt
            inputs = {"input_ids": self.prompts, "encoder_outputs": (self.encoded,), "decoder_input_ids": tokens}
        else:
            tokens = tokens if self.cache is not None else torch.cat((self.prompts[rows], tokens), 1)
            self.mask = functional.pad(self.mask, (0, 1), value=1)
            inputs = {"input_ids": tokens, "position_ids": (self.mask.cumsum(1) - 1).clamp(0)[:, -tokens.shape[1] :]}
        output = self.model(**inputs, attention_mask=self.mask, cache=self.cache, use_cache=True)
        self.cache = output.cache
        return output.logits[:, -1]
