"""The weights of T5, BART, Marian, GPT-2 and Llama in one shape, so that one forward pass serves them all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.kernels import MakeLinear, Transform

#: Takes a layer's index, and its queries, keys and values as (tokens, heads, size). Returns (tokens, heads x size).
SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
CrossAttention = Callable[[int, Tensor], Tensor]

_MAX_DISTANCE = 512


@dataclass(frozen=True)
class Block:
    """A residual block: a norm, a projection in, something between, a projection out."""

    norm: Transform
    into: Transform
    out: Transform


@dataclass(frozen=True)
class Layer:
    attention: Block
    feed_forward: Block
    cross: Block | None = None
    memory: Transform | None = None
    """Keys and values for `cross`, from the encoder's output."""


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
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    distance_bias: Tensor | None = None  # (2 x _MAX_DISTANCE + 1, heads), by key position less query position

    def bias_at(self, distances: Tensor) -> Tensor | None:
        """T5's position bias: (rows, queries, keys) to (rows, heads, queries, keys)."""
        if self.distance_bias is None:
            return None
        return self.distance_bias[distances.clamp(-_MAX_DISTANCE, _MAX_DISTANCE) + _MAX_DISTANCE].permute(0, 3, 1, 2)

    def _residual(self, block: Block, hidden: Tensor, between: Transform) -> Tensor:
        if self.final_norm:
            return block.out(between(block.into(block.norm(hidden)))).add_(hidden)
        return block.norm(block.out(between(block.into(hidden))).add_(hidden))

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: SelfAttention, attend_across: CrossAttention | None = None
    ) -> Tensor:
        hidden = self.embed(tokens, positions)  # (tokens, width)
        turn = [part[0, :, None] for part in self.rotary(hidden, positions[None])] if self.rotary else None
        index = 0

        def heads(projected: Tensor) -> Tensor:
            return projected.unflatten(1, (-1, self.head_size))

        def self_attention(projected: Tensor) -> Tensor:
            turned, values = heads(projected).split([self.heads + self.key_heads, self.key_heads], 1)
            if turn:
                low, high = turned.chunk(2, -1)
                turned = turned * turn[0] + torch.cat((-high, low), -1) * turn[1]
            return attend(index, turned[:, : self.heads], turned[:, self.heads :], values)

        def cross_attention(projected: Tensor) -> Tensor:
            assert attend_across
            return attend_across(index, heads(projected))

        for index, layer in enumerate(self.layers):  # noqa: B007 - the two functions above read it
            hidden = self._residual(layer.attention, hidden, self_attention)
            if layer.cross:
                hidden = self._residual(layer.cross, hidden, cross_attention)
            hidden = self._residual(layer.feed_forward, hidden, self.activation)
        return self.final_norm(hidden) if self.final_norm else hidden


@dataclass(frozen=True)
class Network:
    encoder: Stack | None
    decoder: Stack
    output_weight: Tensor  # (vocabulary, width)
    output_bias: Tensor | None = None


def _fused(make: MakeLinear, *linears: Any) -> Transform:
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return make(torch.cat([linear.weight for linear in linears]), torch.cat(biases) if biases else None)


def _gated(activation: Transform) -> Transform:
    def gate(both: Tensor) -> Tensor:
        gates, values = both.chunk(2, -1)
        return activation(gates).mul_(values)

    return gate


def _in_place(activation: Any) -> Transform:
    return functional.relu_ if isinstance(activation, torch.nn.ReLU) else activation


def _t5(model: Any, make: MakeLinear) -> Network:
    config = model.config

    def layer(parts: Any) -> Layer:
        own, dense = parts[0].SelfAttention, parts[-1].DenseReluDense
        widening = (dense.wi_0, dense.wi_1) if config.is_gated_act else (dense.wi,)
        attention = Block(parts[0].layer_norm, _fused(make, own.q, own.k, own.v), _fused(make, own.o))
        feed_forward = Block(parts[-1].layer_norm, _fused(make, *widening), _fused(make, dense.wo))
        if len(parts) == 2:
            return Layer(attention, feed_forward)
        across = parts[1].EncDecAttention
        cross = Block(parts[1].layer_norm, _fused(make, across.q), _fused(make, across.o))
        return Layer(attention, feed_forward, cross, _fused(make, across.k, across.v))

    def stack(side: Any) -> Stack:
        first, table = side.block[0].layer, side.embed_tokens
        activation = _in_place(first[-1].DenseReluDense.act)
        bias = first[0].SelfAttention.compute_bias(1, 2 * _MAX_DISTANCE + 1, past_seen_tokens=_MAX_DISTANCE)
        return Stack(
            embed=lambda tokens, _: table(tokens),
            layers=[layer(block.layer) for block in side.block],
            activation=_gated(activation) if config.is_gated_act else activation,
            heads=config.num_heads,
            key_heads=config.num_heads,
            head_size=config.d_kv,
            scale=1.0,
            final_norm=side.final_layer_norm,
            distance_bias=bias[0, :, 0].T.contiguous(),
        )

    scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    return Network(stack(model.encoder), stack(model.decoder), model.lm_head.weight * scale)


def _bart(model: Any, make: MakeLinear) -> Network:
    """BART, and Marian, which differs in its embeddings."""

    def layer(parts: Any) -> Layer:
        own = parts.self_attn
        projections = _fused(make, own.q_proj, own.k_proj, own.v_proj)
        attention = Block(parts.self_attn_layer_norm, projections, _fused(make, own.out_proj))
        feed_forward = Block(parts.final_layer_norm, _fused(make, parts.fc1), _fused(make, parts.fc2))
        if not hasattr(parts, "encoder_attn"):
            return Layer(attention, feed_forward)
        across = parts.encoder_attn
        cross = Block(parts.encoder_attn_layer_norm, _fused(make, across.q_proj), _fused(make, across.out_proj))
        return Layer(attention, feed_forward, cross, _fused(make, across.k_proj, across.v_proj))

    def stack(side: Any) -> Stack:
        table, scale = side.embed_tokens, getattr(side, "embed_scale", 1.0)  # BART's table scales by itself
        places = side.embed_positions.weight[getattr(side.embed_positions, "offset", 0) :]
        norm = getattr(side, "layernorm_embedding", torch.nn.Identity())
        attention = side.layers[0].self_attn
        return Stack(
            embed=lambda tokens, positions: norm(table(tokens) * scale + places[positions]),
            layers=list(map(layer, side.layers)),
            activation=_in_place(side.layers[0].activation_fn),
            heads=attention.num_heads,
            key_heads=attention.num_heads,
            head_size=attention.head_dim,
            scale=attention.head_dim**-0.5,
            final_norm=None,
        )

    encoder, decoder = stack(model.model.encoder), stack(model.model.decoder)
    return Network(encoder, decoder, model.lm_head.weight, model.final_logits_bias[0])


def _gpt2(model: Any, make: MakeLinear) -> Network:
    def block(norm: Any, into: Any, out: Any) -> Block:
        return Block(norm, make(into.weight.T, into.bias), make(out.weight.T, out.bias))

    body = model.transformer
    table, places, attention = body.wte, body.wpe, body.h[0].attn
    decoder = Stack(
        embed=lambda tokens, positions: table(tokens) + places(positions),
        layers=[
            Layer(block(h.ln_1, h.attn.c_attn, h.attn.c_proj), block(h.ln_2, h.mlp.c_fc, h.mlp.c_proj)) for h in body.h
        ],
        activation=body.h[0].mlp.act,
        heads=attention.num_heads,
        key_heads=attention.num_heads,
        head_size=attention.head_dim,
        scale=attention.scaling,
        final_norm=body.ln_f,
    )
    return Network(None, decoder, model.lm_head.weight)


def _llama(model: Any, make: MakeLinear) -> Network:
    def layer(parts: Any) -> Layer:
        own, mlp = parts.self_attn, parts.mlp
        return Layer(
            Block(parts.input_layernorm, _fused(make, own.q_proj, own.k_proj, own.v_proj), _fused(make, own.o_proj)),
            Block(
                parts.post_attention_layernorm, _fused(make, mlp.gate_proj, mlp.up_proj), _fused(make, mlp.down_proj)
            ),
        )

    body = model.model
    table, attention = body.embed_tokens, body.layers[0].self_attn
    decoder = Stack(
        embed=lambda tokens, _: table(tokens),
        layers=list(map(layer, body.layers)),
        activation=_gated(body.layers[0].mlp.act_fn),
        heads=model.config.num_attention_heads,
        key_heads=model.config.num_key_value_heads,
        head_size=attention.head_dim,
        scale=attention.scaling,
        final_norm=body.norm,
        rotary=body.rotary_emb,
    )
    return Network(None, decoder, model.lm_head.weight)


_READERS = {"t5": _t5, "bart": _bart, "marian": _bart, "gpt2": _gpt2, "llama": _llama}


def read_network(model: Any, make: MakeLinear) -> Network | None:
    """None for any other architecture, which is then run by Transformers itself."""
    reader = _READERS.get(model.config.model_type)
    if reader is None or getattr(model.config, "scale_attn_by_inverse_layer_idx", False):
        return None
    return reader(model, make)
