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


class Loaded(NamedTuple):
    config: Any
    kernels: Kernels
    network: Network | None
    """None for an architecture that only Transformers can run."""
    model: Any = None
    """The Transformers model, if there was a need for it."""


def _directly(folder: Path, kernels: Kernels) -> Loaded | None:
    """Return None if anything is unusual. Transformers then loads the folder, or finds what is wrong with it."""
    try:
        config = storage.read_json(str(folder / "config.json"))
        if "text_config" in config:  # which leaves most of its values to Transformers' defaults
            config = networks.read_config(folder).to_dict()
        if config.get("model_type") not in llamas.FAMILIES or not {"bos_token_id", "eos_token_id"} <= config.keys():
            return None
        network = llamas.read_llama(config, Weights(folder, mapped=kernels.keeps_stored_weights), kernels)
    except (OSError, UsageError, SafetensorError):
        return None
    plain = SimpleNamespace(**config | {"is_encoder_decoder": False, "name_or_path": str(folder)})
    return Loaded(plain, kernels, network) if network else None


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
