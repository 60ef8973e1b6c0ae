"""Llama and its kin (Mistral, Qwen, Gemma, Phi, SmolLM), read from a configuration and named tensors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.kernels import Kernels, Transform
from keystitch.inference.runner.stacks import Block, Layer, Network, Rotary, Stack, gated
from keystitch.models.networks import QUANTISATION_KEYS
from keystitch.models.weights import needed

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Transform] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}


class Family(NamedTuple):
    """How a family's layers differ from Llama's."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    widening: tuple[str, ...] = ("gate_proj", "up_proj")
    biased: tuple[str, ...] = ()
    """The projections that always have a bias."""
    windowed: Literal["no layer", "every layer", "by layer type"] = "no layer"
    """Which layers attend only within the configuration's sliding window."""
    head_norms: bool = False
    partial_rotary: bool = False
    """It may turn only some of a head's dimensions."""
    is_gemma: bool = False
    """It scales its embeddings, and stores a norm's weights less one."""
    post_norms: bool = False
    """It also applies a norm to each block's output."""
    is_parallel: bool = False


_PHI_BIASED = ("q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2")
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windowed="every layer"),
    "qwen2": Family(windowed="by layer type", biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": Family(windowed="by layer type", head_norms=True),
    "smollm3": Family(windowed="by layer type"),
    "gemma": Family(is_gemma=True),
    "gemma2": Family(windowed="by layer type", is_gemma=True, post_norms=True),
    "gemma3_text": Family(windowed="by layer type", head_norms=True, is_gemma=True, post_norms=True),
    "phi": Family(widening=("fc1",), biased=_PHI_BIASED, partial_rotary=True, is_parallel=True),
    "phi3": Family(("qkv_proj",), ("gate_up_proj",), windowed="every layer", partial_rotary=True),
}


class _Reader:
    """Builds layers from named tensors. It raises `KeyError` for a tensor or a setting that does not fit this pass."""

    def __init__(self, config: Any, weights: Mapping[str, Tensor], kernels: Kernels) -> None:
        self.config, self.family, self.weights, self.kernels = config, FAMILIES[config.model_type], weights, kernels
        self.width, self.heads = config.hidden_size, config.num_attention_heads
        self.key_heads = config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or self.width // self.heads
        self.rotary = functools.cache(self._rotary)
        self.unread = set(weights)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if (tensor := self.weights[name]).shape != shape:
            raise KeyError(name)
        self.unread.discard(name)
        return tensor

    def _rotary(self, layer_type: str | None) -> Rotary:
        """Return the rotary positions. Those of `longrope` are only right within the model's original positions."""
        layer_type = layer_type if layer_type in self.config.rope_parameters else None
        rope = self.config.rope_parameters.get(layer_type, self.config.rope_parameters)
        size = int(self.head_size * rope.get("partial_rotary_factor", 1))
        if size != self.head_size and not self.family.partial_rotary:
            raise KeyError("partial_rotary_factor")
        if rope["rope_type"] == "default":
            frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, layer_type=layer_type)
        return Rotary(frequencies.to(self.kernels.device), scale)

    def _linear(self, block: str, names: Sequence[str], inputs: int, outputs: Sequence[int]) -> Transform:
        """Return the projections `names` as one. A family that stores them as one has a single name for all."""
        sizes = dict(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=False))
        weights = [self.tensor(f"{block}.{name}.weight", size, inputs) for name, size in sizes.items()]
        bias_switch = "mlp_bias" if block.endswith("mlp") else "attention_bias"
        if names[0] not in self.family.biased and not getattr(self.config, bias_switch, False):
            return self.kernels.linear(weights)
        biases = [self.tensor(f"{block}.{name}.bias", size) for name, size in sizes.items()]
        return self.kernels.linear(weights, torch.cat(biases))

    def _rms_norm(self, weight: Tensor) -> Transform:
        scales, epsilon = weight.to(self.kernels.device).float() + self.family.is_gemma, self.config.rms_norm_eps

        def norm(rows: Tensor) -> Tensor:
            wide = rows.float()
            sizes = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
            return (wide * sizes).mul_(scales).to(rows.dtype)

        return norm

    def norm(self, name: str) -> Transform:
        if not self.family.is_parallel:
            return self._rms_norm(self.tensor(f"{name}.weight", self.width))
        weight, bias = (self.kernels.place(self.tensor(f"{name}.{part}", self.width)) for part in ("weight", "bias"))
        return lambda rows: functional.layer_norm(rows, weight.shape, weight, bias, self.config.layer_norm_eps)

    def _head_norm(self, block: str) -> Transform:
        query, key = (self.tensor(f"{block}.{kind}_norm.weight", self.head_size) for kind in "qk")
        return self._rms_norm(torch.cat((query.expand(self.heads, -1), key.expand(self.key_heads, -1))))

    def _then_norm(self, project: Transform, name: str) -> Transform:
        norm = self.norm(name)
        return lambda rows: norm(project(rows))

    def layer(self, index: int) -> Layer:
        config, family, name = self.config, self.family, f"model.layers.{index}"
        own, mlp, inner = f"{name}.self_attn", f"{name}.mlp", config.intermediate_size
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        layer_type = config.layer_types[index] if family.windowed == "by layer type" else None
        is_windowed = family.windowed == "every layer" or layer_type == "sliding_attention"
        # SmolLM3 gives some layers no positions (NoPE). Despite its name, the list has a 1 for all the others.
        has_rotary = config.model_type != "smollm3" or config.no_rope_layers[index]
        qkv = self._linear(own, family.qkv, self.width, (queries, keys, keys))
        widen = self._linear(mlp, family.widening, self.width, (inner,) if family.is_parallel else (inner, inner))
        mix = self._linear(own, ["dense" if family.is_parallel else "o_proj"], queries, [self.width])
        narrow = self._linear(mlp, ["fc2" if family.is_parallel else "down_proj"], inner, [self.width])
        second_norm = "input_layernorm" if family.is_parallel else "post_attention_layernorm"
        if family.post_norms:
            mix = self._then_norm(mix, f"{name}.post_attention_layernorm")
            narrow = self._then_norm(narrow, f"{name}.post_feedforward_layernorm")
            second_norm = "pre_feedforward_layernorm"
        return Layer(
            Block(self.norm(f"{name}.input_layernorm"), qkv, mix),
            Block(self.norm(f"{name}.{second_norm}"), widen, narrow),
            rotary=self.rotary(layer_type) if has_rotary else None,
            head_norm=self._head_norm(own) if family.head_norms else None,
            window=config.sliding_window if is_windowed else None,
        )


def _network(reader: _Reader) -> Network:
    config, family, kernels = reader.config, reader.family, reader.kernels
    stored = reader.tensor("model.embed_tokens.weight", config.vocab_size, reader.width)
    table, scale = stored.to(kernels.device), config.hidden_size**0.5 if family.is_gemma else 1.0
    activation = _ACTIVATIONS[config.hidden_activation if family.post_norms else config.hidden_act]
    decoder = Stack(
        embed=lambda tokens, _: table[tokens].to(kernels.dtype).mul_(scale),
        layers=list(map(reader.layer, range(config.num_hidden_layers))),
        activation=activation if family.is_parallel else gated(activation),
        heads=reader.heads,
        key_heads=reader.key_heads,
        head_size=reader.head_size,
        scale=(config.query_pre_attn_scalar if family.post_norms else reader.head_size) ** -0.5,
        final_norm=reader.norm("model.final_layernorm" if family.is_parallel else "model.norm"),
        attention_cap=config.attn_logit_softcapping if config.model_type == "gemma2" else None,
        is_parallel=family.is_parallel,
    )
    is_tied, rope = config.tie_word_embeddings and "lm_head.weight" not in reader.unread, config.rope_parameters
    return Network(
        None,
        decoder,
        kernels.zero(),
        table if is_tied else reader.tensor("lm_head.weight", *table.shape),
        reader.tensor("lm_head.bias", len(table)) if family.is_parallel else None,
        config.final_logit_softcapping if family.post_norms else None,
        rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
    )


def read_llama(config: Any, weights: Mapping[str, Tensor], kernels: Kernels) -> Network | None:
    """Return None unless this pass has every feature of the configuration, and the tensors fit it exactly."""
    is_bidirectional = getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True)
    if is_bidirectional or any(getattr(config, name, None) for name in QUANTISATION_KEYS):
        return None
    try:
        network = _network(reader := _Reader(config, weights, kernels))
    except KeyError:
        return None
    return None if needed(reader.unread) else network
