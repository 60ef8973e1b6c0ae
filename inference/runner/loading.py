"""From a model folder to something that decodes: straight from its files where possible, else through Transformers."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.inference.runner import llamas
from keystitch.inference.runner.architectures import read_network
from keystitch.inference.runner.kernels import Kernels
from keystitch.inference.runner.stacks import Network
from keystitch.models import networks
from keystitch.models.bundle import Bundle
from keystitch.models.weights import Weights

_LLAMA_SETTINGS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "hidden_act", "rms_norm_eps", "tie_word_embeddings", "bos_token_id", "eos_token_id"),
)


class Loaded(NamedTuple):
    config: Any
    kernels: Kernels
    network: Network | None
    """None for an architecture that only Transformers can run."""
    model: Any = None
    """The Transformers model, if there was a need for it."""


def _read_config(folder: Path) -> Any:
    """Return the configuration. Importing Transformers takes seconds, so a plain Llama's is taken as it stands."""
    stated = storage.read_json(str(folder / "config.json"))
    rope = stated.get("rope_parameters") or {"rope_type": "default", "rope_theta": stated.get("rope_theta")}
    is_scaled = rope.get("rope_type") != "default" or any(map(stated.get, ("rope_scaling", "partial_rotary_factor")))
    needs_defaults = None in (rope.get("rope_theta"), *map(stated.get, _LLAMA_SETTINGS))
    if stated.get("model_type") != "llama" or is_scaled or needs_defaults:
        return networks.read_config(folder)
    return SimpleNamespace(**stated | {"rope_parameters": rope, "is_encoder_decoder": False})


def _directly(folder: Path, kernels: Kernels) -> Loaded | None:
    """Return None if anything is unusual. Transformers then loads the folder, or finds what is wrong with it."""
    if (config := _read_config(folder)).model_type not in llamas.FAMILIES:
        return None
    try:
        network = llamas.read_llama(config, Weights(folder, mapped=kernels.keeps_stored_weights), kernels)
    except (OSError, UsageError, SafetensorError):
        return None
    return Loaded(config, kernels, network) if network else None


def load(bundle: Bundle, precision: str, device: torch.device) -> Loaded:
    kernels = Kernels(precision, device, rotate=True)
    folder = networks.weights_folder(bundle)
    has_adapter = bundle.part("adapter") or (folder / "adapter_config.json").exists()
    if not has_adapter and (loaded := _directly(folder, kernels)):
        return loaded
    model = networks.load_generator(bundle).requires_grad_(False)
    kernels = Kernels(precision, device, rotate=not model.config.is_encoder_decoder)
    overflowing = set(model._keep_in_fp32_modules or ()) if precision == "float16" else set()
    for name, weight in model.named_parameters():  # but not the buffers, where rotary frequencies need their precision
        if overflowing.isdisjoint(name.split(".")):
            weight.data = weight.data.to(kernels.dtype)
    model.to(device)
    if (network := read_network(model, kernels)) is None and precision == "int8":  # only our own pass quantises
        kernels = Kernels("float32", device)
    return Loaded(model.config, kernels, network, model)
