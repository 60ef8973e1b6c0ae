"""Llama and its kin (Mistral, Qwen, Gemma, Phi), read from a configuration and named tensors, without Transformers."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from keystitch.inference.runner.kernels import Kernels, Transform
from keystitch.inference.runner.rotary import frequencies_and_scale
from keystitch.inference.runner.stacks import Block, Layer, Network, Rotary, Stack, gated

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
    is_parallel: bool = False


_COMMON = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu", "partial_rotary_factor": 1.0}
_QWEN = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"}
_LATER_GEMMA = {**_GEMMA, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA2 = {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_PHI = {"partial_rotary_factor": 0.5, "hidden_act": "gelu_new", "layer_norm_eps": 1e-5}
_PHI_BIASED = ("q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2")
FAMILIES = {
    "llama": Family({}),
    "mistral": Family({"sliding_window": 4096}),
    "qwen2": Family(_QWEN, biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": Family({**_QWEN, "head_dim": 128}, head_norms=True),
    "gemma": Family(_GEMMA, is_gemma=True),
    "gemma2": Family(_LATER_GEMMA | _GEMMA2, is_gemma=True, post_norms=True),
    "gemma3_text": Family(_LATER_GEMMA | _GEMMA3, head_norms=True, is_gemma=True, post_norms=True),
    "phi": Family(_PHI, widening=("fc1",), biased=_PHI_BIASED, is_parallel=True),
    "phi3": Family({"rms_norm_eps": 1e-5, "sliding_window": None}, ("qkv_proj",), ("gate_up_proj",)),
}


class _Reader:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor], kernels: Kernels) -> None:
        self.family, self.weights, self.kernels = FAMILIES[config["model_type"]], weights, kernels
        self.config = {**_COMMON, **self.family.defaults, **config}
        self.heads = self.config["num_attention_heads"]
        self.key_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_size = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self.rotary = functools.cache(self._rotary)

    def _layer_type(self, index: int) -> str:
        config, own = self.config, self.family.defaults
        if "sliding_window" not in own or not config["sliding_window"] or not config.get("use_sliding_window", True):
            return _FULL
        if "max_window_layers" in own:
            slides = index >= config["max_window_layers"]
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
            "partial_rotary_factor": config["partial_rotary_factor"],
            "factor": positions / (original or positions),
            **own,
            "original_max_position_embeddings": original or positions,
        }

    def _rotary(self, layer_type: str) -> Rotary:
        frequencies, scale = frequencies_and_scale(self.rope(layer_type), self.head_size)
        return Rotary(frequencies.to(self.kernels.device), scale)

    def _linear(self, block: str, *names: str) -> Transform:
        is_biased = names[0] in self.family.biased or self.config.get(
            "mlp_bias" if block.endswith("mlp") else "attention_bias"
        )
        bias = torch.cat([self.weights[f"{block}.{name}.bias"] for name in names]) if is_biased else None
        return self.kernels.linear([self.weights[f"{block}.{name}.weight"] for name in names], bias)

    def _rms_norm(self, weight: Tensor) -> Transform:
        scales, epsilon = weight.to(self.kernels.device).float() + self.family.is_gemma, self.config["rms_norm_eps"]

        def norm(rows: Tensor) -> Tensor:
            wide = rows.float()
            sizes = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
            return (wide * sizes).mul_(scales).to(rows.dtype)

        return norm

    def norm(self, name: str) -> Transform:
        if not self.family.is_parallel:
            return self._rms_norm(self.weights[f"{name}.weight"])
        weight, bias = (self.kernels.place(self.weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return lambda rows: functional.layer_norm(rows, weight.shape, weight, bias, self.config["layer_norm_eps"])

    def _head_norm(self, block: str) -> Transform:
        counts = {"q": self.heads, "k": self.key_heads}
        return self._rms_norm(
            torch.cat([self.weights[f"{block}.{kind}_norm.weight"].expand(count, -1) for kind, count in counts.items()])
        )

    def _then_norm(self, project: Transform, name: str) -> Transform:
        norm = self.norm(name)
        return lambda rows: norm(project(rows))

    def layer(self, index: int) -> Layer:
        family, layer_type, name = self.family, self._layer_type(index), f"model.layers.{index}"
        own, mlp = f"{name}.self_attn", f"{name}.mlp"
        mix, narrow = map(self._linear, (own, mlp), ("dense", "fc2") if family.is_parallel else ("o_proj", "down_proj"))
        second_norm = "input_layernorm" if family.is_parallel else "post_attention_layernorm"
        if family.post_norms:
            mix = self._then_norm(mix, f"{name}.post_attention_layernorm")
            narrow = self._then_norm(narrow, f"{name}.post_feedforward_layernorm")
            second_norm = "pre_feedforward_layernorm"
        return Layer(
            Block(self.norm(f"{name}.input_layernorm"), self._linear(own, *family.qkv), mix),
            Block(self.norm(f"{name}.{second_norm}"), self._linear(mlp, *family.widening), narrow),
            rotary=self.rotary(layer_type),
            head_norm=self._head_norm(own) if family.head_norms else None,
            window=self.config["sliding_window"] if layer_type == _SLIDING else None,
        )


def _network(reader: _Reader) -> Network:
    config, family, weights, kernels = reader.config, reader.family, reader.weights, reader.kernels
    stored = weights["model.embed_tokens.weight"]
    table, scale = stored.to(kernels.device), config["hidden_size"] ** 0.5 if family.is_gemma else 1.0
    activation = _ACTIVATIONS[
        config.get("hidden_activation", "gelu_pytorch_tanh") if family.post_norms else config["hidden_act"]
    ]
    decoder = Stack(
        embed=lambda tokens, _: table[tokens].to(kernels.dtype).mul_(scale),
        layers=list(map(reader.layer, range(config["num_hidden_layers"]))),
        activation=activation if family.is_parallel else gated(activation),
        heads=reader.heads,
        key_heads=reader.key_heads,
        head_size=reader.head_size,
        scale=(config["query_pre_attn_scalar"] if family.post_norms else reader.head_size) ** -0.5,
        final_norm=reader.norm("model.final_layernorm" if family.is_parallel else "model.norm"),
        attention_cap=config.get("attn_logit_softcapping") if family.post_norms else None,
        is_parallel=family.is_parallel,
    )
    is_tied, rope = config.get("tie_word_embeddings") and "lm_head.weight" not in weights, reader.rope(_FULL)
    return Network(
        None,
        decoder,
        kernels.zero(),
        table if is_tied else weights["lm_head.weight"],
        weights["lm_head.bias"] if family.is_parallel else None,
        config.get("final_logit_softcapping") if family.post_norms else None,
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else None,
    )


def read_llama(config: Mapping[str, Any], weights: Mapping[str, Tensor], kernels: Kernels) -> Network | None:
    """None if a setting or a tensor is missing, or is of a kind that this pass does not have."""
    if any(map(config.get, ("quantization_config", "qk_layernorm", "use_bidirectional_attention"))):
        return None
    try:
        return _network(_Reader(config, weights, kernels))
    except KeyError:
        return None
