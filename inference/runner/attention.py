"""Attention for packed tokens, over each slot's own cache columns and over a prefix that all slots share."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from keystitch.inference.runner.stacks import Stack, capped

#: All but cuDNN's, which plans anew for each shape. In decoding, nearly every step has a new one.
BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class Mask(NamedTuple):
    """What is added to the attention scores."""

    own: Tensor  # (slots, heads or 1, places or 1, columns)
    prefix: Tensor | None = None  # (tokens, 1, columns)


def send(tensor: Tensor, like: Tensor) -> Tensor:
    """Move a tensor from the host to the device, without waiting for the device."""
    return tensor.to(like.device, non_blocking=True)


def bias(visible: Tensor, like: Tensor, by_position: Tensor | None = None) -> Tensor:
    """Turn booleans on the host into an additive mask, with a second dimension for the heads."""
    shown = like if by_position is None else by_position
    return torch.where(send(visible, like)[:, None], shown, torch.finfo(like.dtype).min / 2).contiguous()


class Packing:
    """Moves rows between their packed form and the (slots, places) grid that attention needs."""

    def __init__(self, stack: Stack, slots: Tensor, places: Tensor, shape: tuple[int, int]) -> None:
        self.stack, self.shape = stack, shape
        self.cells = None if len(slots) == shape[0] * shape[1] else slots * shape[1] + places

    def grid(self, rows: Tensor) -> Tensor:
        """Rearrange (tokens, heads, size) as (slots, heads, places, size)."""
        if self.cells is not None:
            rows = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:]).index_copy_(0, self.cells, rows)
        return rows.unflatten(0, self.shape).transpose(1, 2)

    def _packed(self, grid: Tensor) -> Tensor:
        rows = grid.transpose(1, 2).flatten(0, 1)
        return rows if self.cells is None else rows.index_select(0, self.cells)

    def _grouped_product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its slot's matrix for its key head, and return the products as a grid."""
        grouped = self.grid(rows).reshape(self.shape[0], self.stack.key_heads, -1, rows.shape[2])
        return (grouped @ matrices).view(self.shape[0], self.stack.heads, self.shape[1], -1)

    def _by_hand(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, prefix: Tensor | None) -> Tensor:
        """Take one softmax over the prefix and the slot. The prefix is multiplied once for all tokens."""
        stack, tokens = self.stack, len(queries)
        queries = queries * stack.scale
        own = self._packed(capped(self._grouped_product(queries, keys.mT), stack.attention_cap).add_(mask.own))
        if prefix is None or mask.prefix is None:
            return self._packed(self._grouped_product(own.softmax(2), values))

        def by_key_head(rows: Tensor) -> Tensor:
            return rows.reshape(tokens, stack.key_heads, -1, rows.shape[2]).transpose(0, 1)

        shared = by_key_head(queries).flatten(1, 2) @ prefix[0].mT  # (key heads, tokens x group, columns)
        shared = capped(shared, stack.attention_cap).unflatten(1, (tokens, -1)).add_(mask.prefix)
        weights = torch.cat((shared, by_key_head(own)), 3).softmax(3)
        on_prefix, on_own = weights.split_with_sizes([shared.shape[3], own.shape[2]], 3)
        mixed = self._packed(self._grouped_product(on_own.transpose(0, 1).flatten(1, 2), values))
        from_prefix = (on_prefix.flatten(1, 2) @ prefix[1]).unflatten(1, (tokens, -1))
        return (mixed.unflatten(1, (stack.key_heads, -1)) + from_prefix.transpose(0, 1)).flatten(1, 2)

    def _merged(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, prefix: Tensor) -> Tensor:
        """Attend to the slot and to the prefix apart, and weigh the two by their softmaxes' sums.

        The CPU's flash kernel gives those sums, and never holds the scores of all tokens, which would leave the cache.
        """
        assert mask.prefix is not None
        flash = functools.partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=self.stack.scale)
        own, own_sums = flash(self.grid(queries), keys, values, attn_mask=mask.own)
        grouped = queries.unflatten(1, (self.stack.key_heads, -1)).transpose(0, 1)  # (key heads, tokens, group, size)
        visible = mask.prefix.expand(-1, grouped.shape[2], -1).flatten(0, 1)
        both = flash(grouped.flatten(1, 2)[None], prefix[:1], prefix[1:], attn_mask=visible)
        shared, sums = (one[0].unflatten(1, grouped.shape[1:3]).transpose(0, 1).flatten(1, 2) for one in both)
        return self._packed(own).lerp(shared, (sums - self._packed(own_sums)).sigmoid_()[..., None].to(own.dtype))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, prefix: Tensor | None = None) -> Tensor:
        """Return attention's output for each token. `prefix` is (keys or values, key heads, columns, size)."""
        stack = self.stack
        if prefix is not None and queries.is_cpu and not stack.attention_cap:
            return self._merged(queries, keys, values, mask, prefix).flatten(1)
        if prefix is not None or stack.attention_cap:
            return self._by_hand(queries, keys, values, mask, prefix).flatten(1)
        mixed = functional.scaled_dot_product_attention(
            self.grid(queries), keys, values, mask.own, scale=stack.scale, enable_gqa=stack.heads != stack.key_heads
        )
        return self._packed(mixed).flatten(1)
