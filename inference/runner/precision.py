"""What `precision: auto` stands for."""

import torch

from keystitch import storage
from keystitch.inference.runner import architectures, kernels
from keystitch.models import networks
from keystitch.models.decoding import GenerationConfig


def resolve(decoding: GenerationConfig, device: torch.device, *, one_text: bool) -> str:
    """Return the fastest precision that was not seen to lose quality. For one text, quantising does not pay."""
    if decoding.settings.precision != "auto":
        return decoding.settings.precision
    if device.type == "cuda":
        return "bfloat16" if networks.has_bfloat16(device) else "float32"
    config = storage.read_json(str(networks.weights_folder(decoding.bundle) / "config.json"))
    has_own_pass = (config.get("text_config") or config).get("model_type") in architectures.READERS
    return "int8" if has_own_pass and not one_text and kernels.is_x86() and kernels.has_int8() else "float32"
