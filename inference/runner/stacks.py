"""A Transformer in one shape, so that one forward pass serves every architecture."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from keystitch.inference.runner.kernels import Transform

#: Takes a layer's index, and its queries, keys and values as (tokens, heads, size). Returns (tokens, heads x size).
SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
CrossAttention = Callable[[int, Tensor], Tensor]

MAX_DISTANCE = 512


@dataclass(frozen=True, eq=False)
class Rotary:
    """Rotary positions. They turn as many of a head's dimensions as they have frequencies for."""

    frequencies: Tensor
    scale: float = 1.0

    def at(self, positions: Tensor, dtype: torch.dtype) -> Transform:
        angles = positions[:, None, None].float() * self.frequencies
        cosines, sines = ((part * self.scale).to(dtype) for part in (angles.cos(), angles.sin()))
        cosines, sines, half = torch.cat((cosines, cosines), 2), torch.cat((-sines, sines), 2), angles.shape[2]

        def turn(heads: Tensor) -> Tensor:
            own = heads[..., : 2 * half]
            turned = (own * cosines).addcmul_(own.roll(half, 2), sines)
            return turned if 2 * half == heads.shape[2] else torch.cat((turned, heads[..., 2 * half :]), 2)

        return turn


@dataclass(frozen=True)
class Block:
    """A residual block has a norm and two projections, with attention or an activation between them."""

    norm: Transform
    into: Transform
    out: Transform


@dataclass(frozen=True)
class Layer:
    attention: Block
    feed_forward: Block
    cross_attention: Block | None = None
    encoder_kv: Transform | None = None
    """Keys and values for `cross_attention`, from the encoder's output."""
    rotary: Rotary | None = None
    head_norm: Transform | None = None
    """Normalises the queries' heads and then the keys'."""
    window: int | None = None
    """A token attends to this many, itself included."""


def gated(activation: Transform) -> Transform:
    def gate(both: Tensor) -> Tensor:
        gates, values = both.chunk(2, -1)
        return activation(gates).mul_(values)

    return gate


def capped(values: Tensor, cap: float | None) -> Tensor:
    """Apply Gemma 2's soft cap, in place."""
    return values.div_(cap).tanh_().mul_(cap) if cap else values


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder. It runs on packed tokens, so padding costs nothing outside attention."""

    embed: Callable[[Tensor, Tensor], Tensor]
    layers: list[Layer]
    activation: Transform
    heads: int
    key_heads: int
    head_size: int
    scale: float
    final_norm: Transform | None
    """A stack that has one applies its other norms before each block; one that has none, after."""
    distance_bias: Tensor | None = None  # (2 x MAX_DISTANCE + 1, heads), by key position less query position
    attention_cap: float | None = None
    is_parallel: bool = False
    """Whether a layer's two blocks read the same input, as in Phi 1 and 2."""

    def bias_at(self, distances: Tensor) -> Tensor | None:
        """Return T5's position bias, as (rows, heads, queries, keys), for distances (rows, queries, keys)."""
        if self.distance_bias is None:
            return None
        places = distances.clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
        return self.distance_bias[places.to(self.distance_bias.device, non_blocking=True)].permute(0, 3, 1, 2)

    def _residual(self, block: Block, hidden: Tensor, between: Transform, carried: Tensor | None = None) -> Tensor:
        if self.final_norm:
            return block.out(between(block.into(block.norm(hidden)))).add_(hidden if carried is None else carried)
        return block.norm(block.out(between(block.into(hidden))).add_(hidden))

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: SelfAttention, cross_attention: CrossAttention | None = None
    ) -> Tensor:
        hidden = self.embed(tokens, positions)  # (tokens, width)
        turns = {one: one.at(positions, hidden.dtype) for one in {layer.rotary for layer in self.layers} if one}

        def heads(projected: Tensor) -> Tensor:
            return projected.view(len(projected), -1, self.head_size)

        def self_attention(projected: Tensor) -> Tensor:
            turned, values = heads(projected).split_with_sizes([self.heads + self.key_heads, self.key_heads], 1)
            turned = layer.head_norm(turned) if layer.head_norm else turned
            turned = turns[layer.rotary](turned) if layer.rotary else turned
            return attend(index, turned[:, : self.heads], turned[:, self.heads :], values)

        def attend_to_encoder(projected: Tensor) -> Tensor:
            assert cross_attention
            return cross_attention(index, heads(projected))

        for index, layer in enumerate(self.layers):  # noqa: B007 - the two functions above read it
            attended = self._residual(layer.attention, hidden, self_attention)
            if layer.cross_attention:
                attended = self._residual(layer.cross_attention, attended, attend_to_encoder)
            source = hidden if self.is_parallel else attended
            hidden = self._residual(layer.feed_forward, source, self.activation, attended)
        return self.final_norm(hidden) if self.final_norm else hidden


@dataclass(frozen=True)
class Network:
    encoder: Stack | None
    decoder: Stack
    like: Tensor
    """A zero with the device and the type of the activations."""
    output_weight: Tensor  # (vocabulary, width), as it is stored
    output_bias: Tensor | None = None
    output_cap: float | None = None
    max_positions: int | None = None
    """Where this pass is exact for fewer positions than the model has."""
