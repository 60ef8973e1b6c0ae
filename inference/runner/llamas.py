"""Llama and its kin (Mistral, Qwen, Gemma, Phi, SmolLM), read from a configuration and named tensors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.kernels import Kernels, Transform
from keystitch.inference.runner.rotary import frequencies_and_scale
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
_SLIDING, _FULL = "sliding_attention", "full_attention"


class Family(NamedTuple):
    defaults: Mapping[str, Any]
    """What Transformers assumes where a configuration is silent."""
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    widening: tuple[str, ...] = ("gate_proj", "up_proj")
    biased: tuple[str, ...] = ()
    """The projections that always have a bias."""
    head_norms: bool = False
    is_gemma: bool = False
    """It scales its embeddings, and stores a norm's weights less one."""
    post_norms: bool = False
    """It also applies a norm to each block's output."""
    is_parallel: bool = False
    unsupported: tuple[str, ...] = ()
    """Settings that this pass lacks for the family. Transformers runs a model that has one of them."""


_COMMON = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_QWEN = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"}
_LATER_GEMMA = {**_GEMMA, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA2 = {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_SMOLLM3 = {"rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layer_interval": 4}
_PHI = {"partial_rotary_factor": 0.5, "hidden_act": "gelu_new", "layer_norm_eps": 1e-5}
_PHI_BIASED = ("q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2")
FAMILIES = {
    "llama": Family({}),
    "mistral": Family({"sliding_window": 4096}, unsupported=("layer_types",)),
    "qwen2": Family(_QWEN, biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": Family({**_QWEN, "head_dim": 128}, head_norms=True),
    "smollm3": Family(_SMOLLM3, unsupported=("sliding_window",)),
    "gemma": Family(_GEMMA, is_gemma=True),
    "gemma2": Family(_LATER_GEMMA | _GEMMA2, is_gemma=True, post_norms=True),
    "gemma3_text": Family(_LATER_GEMMA | _GEMMA3, head_norms=True, is_gemma=True, post_norms=True),
    "phi": Family(_PHI, widening=("fc1",), biased=_PHI_BIASED, is_parallel=True, unsupported=("qk_layernorm",)),
    "phi3": Family(
        {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1.0}, ("qkv_proj",), ("gate_up_proj",)
    ),
}


class _Reader:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], kernels: Kernels) -> None:
        self.family, self.weights, self.kernels = FAMILIES[config["model_type"]], weights, kernels
        self.config = {**_COMMON, **self.family.defaults, **config}
        self.heads = self.config["num_attention_heads"]
        self.key_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_size = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self.width = self.config["hidden_size"]
        self.rotary = functools.cache(self._rotary)
        self.unread = set(weights)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Return a tensor, or raise `KeyError` if there is none of this name and shape."""
        if (tensor := self.weights[name]).shape != shape:
            raise KeyError(name)
        self.unread.discard(name)
        return tensor

    def _has_rotary(self, index: int) -> bool:
        """SmolLM3 gives some layers no positions at all (NoPE). Despite its name, its list has a 1 for the others."""
        if "no_rope_layer_interval" not in self.family.defaults:
            return True
        listed = self.config.get("no_rope_layers")
        return bool(listed[index] if listed else (index + 1) % self.config["no_rope_layer_interval"])

    def _layer_type(self, index: int) -> str:
        config, own = self.config, self.family.defaults
        if "sliding_window" not in own or not config["sliding_window"]:
            return _FULL
        if "max_window_layers" in own:
            slides = config["use_sliding_window"] and index >= config["max_window_layers"]
        elif "sliding_window_pattern" in own:
            slides = (index + 1) % config["sliding_window_pattern"] > 0
        else:
            return _SLIDING
        return config["layer_types"][index] if config.get("layer_types") else _SLIDING if slides else _FULL

    def rope(self, layer_type: str) -> dict[str, Any]:
        """Older configurations keep these settings at the top level, and in `rope_scaling`."""
        config, is_local = self.config, layer_type == _SLIDING and "rope_local_base_freq" in self.family.defaults
        own = (not is_local and config.get("rope_scaling")) or config.get("rope_parameters") or {}
        own = {key: value for key, value in own.get(layer_type, own).items() if value is not None}
        positions = config["max_position_embeddings"]
        original = config.get("original_max_position_embeddings") or own.get("original_max_position_embeddings")
        return {
            "rope_type": own.get("type", "default"),
            "rope_theta": config["rope_local_base_freq" if is_local else "rope_theta"],
            "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
            "factor": positions / (original or positions),
            **own,
            "original_max_position_embeddings": original or positions,
        }

    def _rotary(self, layer_type: str) -> Rotary:
        rope = self.rope(layer_type)
        if rope["partial_rotary_factor"] != 1 and "partial_rotary_factor" not in self.family.defaults:
            raise KeyError("partial_rotary_factor")
        frequencies, scale = frequencies_and_scale(rope, self.head_size)
        return Rotary(frequencies.to(self.kernels.device), scale)

    def _linear(self, block: str, names: Sequence[str], inputs: int, outputs: Sequence[int]) -> Transform:
        """Return the projections `names` as one. A family that stores them as one has a single name for all."""
        sizes = dict(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=False))
        weights = [self.tensor(f"{block}.{name}.weight", size, inputs) for name, size in sizes.items()]
        bias_switch = "mlp_bias" if block.endswith("mlp") else "attention_bias"
        if names[0] not in self.family.biased and not self.config.get(bias_switch):
            return self.kernels.linear(weights)
        biases = [self.tensor(f"{block}.{name}.bias", size) for name, size in sizes.items()]
        return self.kernels.linear(weights, torch.cat(biases))

    def _rms_norm(self, weight: Tensor) -> Transform:
        scales, epsilon = weight.to(self.kernels.device).float() + self.family.is_gemma, self.config["rms_norm_eps"]

        def norm(rows: Tensor) -> Tensor:
            wide = rows.float()
            sizes = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
            return (wide * sizes).mul_(scales).to(rows.dtype)

        return norm

    def norm(self, name: str) -> Transform:
        if not self.family.is_parallel:
            return self._rms_norm(self.tensor(f"{name}.weight", self.width))
        weight, bias = (self.kernels.place(self.tensor(f"{name}.{part}", self.width)) for part in ("weight", "bias"))
        return lambda rows: functional.layer_norm(rows, weight.shape, weight, bias, self.config["layer_norm_eps"])

    def _head_norm(self, block: str) -> Transform:
        query, key = (self.tensor(f"{block}.{kind}_norm.weight", self.head_size) for kind in "qk")
        return self._rms_norm(torch.cat((query.expand(self.heads, -1), key.expand(self.key_heads, -1))))

    def _then_norm(self, project: Transform, name: str) -> Transform:
        norm = self.norm(name)
        return lambda rows: norm(project(rows))

    def layer(self, index: int) -> Layer:
        family, layer_type, name = self.family, self._layer_type(index), f"model.layers.{index}"
        own, mlp = f"{name}.self_attn", f"{name}.mlp"
        queries, keys, inner = (
            self.heads * self.head_size,
            self.key_heads * self.head_size,
            self.config["intermediate_size"],
        )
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
            rotary=self.rotary(layer_type) if self._has_rotary(index) else None,
            head_norm=self._head_norm(own) if family.head_norms else None,
            window=self.config["sliding_window"] if layer_type == _SLIDING else None,
        )


def _network(reader: _Reader) -> Network:
    config, family, kernels = reader.config, reader.family, reader.kernels
    stored = reader.tensor("model.embed_tokens.weight", config["vocab_size"], reader.width)
    table, scale = stored.to(kernels.device), config["hidden_size"] ** 0.5 if family.is_gemma else 1.0
    name = config.get("hidden_activation", "gelu_pytorch_tanh") if family.post_norms else config["hidden_act"]
    # The first Gemma's published configuration says `gelu`, and means the approximation.
    activation = _TANH_GELU if (config["model_type"], name) == ("gemma", "gelu") else _ACTIVATIONS[name]
    decoder = Stack(
        embed=lambda tokens, _: table[tokens].to(kernels.dtype).mul_(scale),
        layers=list(map(reader.layer, range(config["num_hidden_layers"]))),
        activation=activation if family.is_parallel else gated(activation),
        heads=reader.heads,
        key_heads=reader.key_heads,
        head_size=reader.head_size,
        scale=(config["query_pre_attn_scalar"] if family.post_norms else reader.head_size) ** -0.5,
        final_norm=reader.norm("model.final_layernorm" if family.is_parallel else "model.norm"),
        attention_cap=config["attn_logit_softcapping"] if "attn_logit_softcapping" in family.defaults else None,
        is_parallel=family.is_parallel,
    )
    is_tied, rope = config.get("tie_word_embeddings") and "lm_head.weight" not in reader.unread, reader.rope(_FULL)
    return Network(
        None,
        decoder,
        kernels.zero(),
        table if is_tied else reader.tensor("lm_head.weight", *table.shape),
        reader.tensor("lm_head.bias", len(table)) if family.is_parallel else None,
        config.get("final_logit_softcapping") if family.post_norms else None,
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None,
    )


def read_llama(config: Mapping[str, Any], weights: Mapping[str, Tensor], kernels: Kernels) -> Network | None:
    """Return None unless this pass has every feature of the configuration, and the tensors fit it exactly."""
    unsupported = (*QUANTISATION_KEYS, "use_bidirectional_attention", *FAMILIES[config["model_type"]].unsupported)
    if any(map(config.get, unsupported)) or config.get("is_causal") is False:
        return None
    try:
        network = _network(reader := _Reader(config, weights, kernels))
    except KeyError:
        return None
    return None if needed(reader.unread) else network
