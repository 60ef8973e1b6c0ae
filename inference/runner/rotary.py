"""Rotary frequencies, from the `rope_parameters` of a model's configuration."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _llama3(frequencies: Tensor, rope: Mapping[str, Any]) -> Tensor:
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept)


def _yarn(frequencies: Tensor, rope: Mapping[str, Any]) -> Tensor:
    def dimension(turns: float) -> float:
        """The one that turns this often over the original context."""
        wavelength = rope["original_max_position_embeddings"] / turns
        return len(frequencies) * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = dimension(rope.get("beta_fast") or 32), dimension(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    stretched = ((torch.arange(len(frequencies)) - low) / (high - low or 0.001)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / rope["factor"], stretched)


def frequencies_and_scale(rope: Mapping[str, Any], head_size: int) -> tuple[Tensor, float]:
    """Raises `KeyError` for a kind of scaling that is not known here.

    `dynamic` only departs from the default past the model's positions. `longrope` is right within the original ones.
    """
    size = int(head_size * rope["partial_rotary_factor"])
    frequencies, kind = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), rope["rope_type"]
    stretch = math.log(max(rope["factor"], 1))
    if kind in ("default", "dynamic"):
        return frequencies, 1.0
    if kind == "linear":
        return frequencies / rope["factor"], 1.0
    if kind == "llama3":
        return _llama3(frequencies, rope), 1.0
    if kind == "yarn" and not rope.get("mscale"):
        return _yarn(frequencies, rope), rope.get("attention_factor") or 1 + stretch / 10
    if kind == "longrope":
        scale = math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
        return frequencies / torch.tensor(rope["short_factor"]), rope.get("attention_factor") or scale
    raise KeyError(kind)
