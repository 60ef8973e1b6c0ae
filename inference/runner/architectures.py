"""Transformers' models as the stacks of our own forward pass."""

from typing import Any

import torch
from torch.nn import functional

from keystitch.inference.runner import llamas
from keystitch.inference.runner.kernels import Kernels, Transform
from keystitch.inference.runner.stacks import MAX_DISTANCE, Block, Layer, Network, Stack, gated


def _fused(kernels: Kernels, *linears: Any) -> Transform:
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return kernels.linear([linear.weight for linear in linears], torch.cat(biases) if biases else None)


def _in_place(activation: Any) -> Transform:
    return functional.relu_ if isinstance(activation, torch.nn.ReLU) else activation


def _t5(model: Any, kernels: Kernels) -> Network:
    config = model.config
    # T5's residual stream outgrows float16, so what writes to it runs in float32. Each norm narrows it again.
    wide = Kernels("float32", kernels.device) if kernels.precision == "float16" else kernels

    def output(linear: Any) -> Transform:
        project = _fused(wide, linear)
        return project if wide is kernels else lambda rows: project(rows.float())

    def layer(parts: Any) -> Layer:
        own, dense = parts[0].SelfAttention, parts[-1].DenseReluDense
        widening = (dense.wi_0, dense.wi_1) if config.is_gated_act else (dense.wi,)
        attention = Block(parts[0].layer_norm, _fused(kernels, own.q, own.k, own.v), output(own.o))
        feed_forward = Block(parts[-1].layer_norm, _fused(kernels, *widening), output(dense.wo))
        if len(parts) == 2:
            return Layer(attention, feed_forward)
        cross_attention = parts[1].EncDecAttention
        cross = Block(parts[1].layer_norm, _fused(kernels, cross_attention.q), output(cross_attention.o))
        return Layer(attention, feed_forward, cross, _fused(kernels, cross_attention.k, cross_attention.v))

    def stack(side: Any) -> Stack:
        first, table = side.block[0].layer, side.embed_tokens
        activation = _in_place(first[-1].DenseReluDense.act)
        bias = first[0].SelfAttention.compute_bias(1, 2 * MAX_DISTANCE + 1, past_seen_tokens=MAX_DISTANCE)
        return Stack(
            embed=lambda tokens, _: table(tokens),
            layers=[layer(block.layer) for block in side.block],
            activation=gated(activation) if config.is_gated_act else activation,
            heads=config.num_heads,
            key_heads=config.num_heads,
            head_size=config.d_kv,
            scale=1.0,
            final_norm=side.final_layer_norm,
            distance_bias=bias[0, :, 0].T.contiguous(),
        )

    scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    return Network(stack(model.encoder), stack(model.decoder), kernels.zero(), model.lm_head.weight * scale)


def _bart(model: Any, kernels: Kernels) -> Network:
    """Read BART, or Marian, which differs only in its embeddings."""

    def layer(parts: Any) -> Layer:
        own = parts.self_attn
        projections = _fused(kernels, own.q_proj, own.k_proj, own.v_proj)
        attention = Block(parts.self_attn_layer_norm, projections, _fused(kernels, own.out_proj))
        feed_forward = Block(parts.final_layer_norm, _fused(kernels, parts.fc1), _fused(kernels, parts.fc2))
        if not hasattr(parts, "encoder_attn"):
            return Layer(attention, feed_forward)
        cross_attention = parts.encoder_attn
        cross = Block(
            parts.encoder_attn_layer_norm,
            _fused(kernels, cross_attention.q_proj),
            _fused(kernels, cross_attention.out_proj),
        )
        return Layer(attention, feed_forward, cross, _fused(kernels, cross_attention.k_proj, cross_attention.v_proj))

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
    return Network(encoder, decoder, kernels.zero(), model.lm_head.weight, model.final_logits_bias[0])


def _gpt2(model: Any, kernels: Kernels) -> Network:
    def block(norm: Any, into: Any, out: Any) -> Block:
        return Block(norm, kernels.linear([into.weight.T], into.bias), kernels.linear([out.weight.T], out.bias))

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
    return Network(None, decoder, kernels.zero(), model.lm_head.weight)


def _llama(model: Any, kernels: Kernels) -> Network | None:
    return llamas.read_llama(model.config, model.state_dict(), kernels)


READERS = {"t5": _t5, "bart": _bart, "marian": _bart, "gpt2": _gpt2, **dict.fromkeys(llamas.FAMILIES, _llama)}


def read_network(model: Any, kernels: Kernels) -> Network | None:
    """Return None for an architecture that our pass lacks. Transformers then runs it."""
    reader = READERS.get(model.config.model_type)
    if reader is None or getattr(model.config, "scale_attn_by_inverse_layer_idx", False):
        return None
    return reader(model, kernels)
