"""Fully sharded data parallelism (FSDP2): each worker keeps a slice of every weight, and gathers a layer to use it."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from keystitch.errors import UsageError
from keystitch.models import deferred, weights
from keystitch.training.process_group import ProcessGroup


def layers_of(model: nn.Module, setting: str) -> dict[str, nn.Module]:
    """Return the model's Transformer layers by name, or refuse the `setting` that needs them."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = {name: module for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)}
    if not layers:
        raise UsageError(f"{setting}: this model has no Transformer layers. Train it without that setting.")
    return layers


def shard(objective: nn.Module, mixed: torch.dtype | None, process_group: ProcessGroup) -> None:
    """Read and shard one layer at a time. What lies outside the layers, such as the embeddings, is one more group."""
    mesh = init_device_mesh(process_group.device.type, (process_group.size,))
    # Under autocast alone, the backward pass would keep a narrow copy of every layer's whole weights.
    policy = MixedPrecisionPolicy(param_dtype=mixed, reduce_dtype=torch.float32)
    for module in (*reversed(layers_of(objective, "train.sharding").values()), objective):
        deferred.materialise(module)
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(part, FSDPModule) for part in module.modules())


@torch.no_grad()
def _gathered(weight: DTensor) -> torch.Tensor:
    return weight.full_tensor().cpu()


def unshard(objective: nn.Module) -> None:
    """Make a trained model an ordinary one on the CPU, with its layers' weights deferred. All workers call this.

    To read a deferred weight is to gather it, so all workers must then read the same ones, in the same order.
    """
    in_layers = {weight for layer in layers_of(objective, "train.sharding").values() for weight in layer.parameters()}
    whole: dict[DTensor, nn.Parameter] = {}
    for name, weight in list(objective.named_parameters(remove_duplicate=False)):
        if not isinstance(weight, DTensor):
            continue
        if weight not in whole:  # tied weights stay tied
            whole[weight] = nn.Parameter(deferred.placeholder(weight.shape), weight.requires_grad)
            if weight in in_layers and ".lora_" not in name:
                deferred.defer(whole[weight], functools.partial(_gathered, weight))
            else:
                whole[weight].data = _gathered(weight)
        owner, _, attribute = name.rpartition(".")
        setattr(objective.get_submodule(owner), attribute, whole[weight])
    for module in objective.modules():
        module._state_dict_pre_hooks.clear()  # FSDP's would put the slices back
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.cpu())


def save_by_layer(model: Any, folder: Path | None) -> None:
    """Write a Transformers folder with a file for each layer. Workers without a `folder` only help to gather them."""
    rest = model.state_dict(keep_vars=True)
    groups = [
        {key: rest.pop(key) for key in list(rest) if key.startswith(f"{name}.")}
        for name in layers_of(model, "train.sharding")
    ]
    files: dict[str, str] = {}
    size = 0
    for number, group in enumerate([rest, *groups], 1):
        tensors = {key: deferred.values(weight) for key, weight in group.items()}
        if folder is None:
            continue
        name = f"model-{number:05}-of-{len(groups) + 1:05}.safetensors"
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model.save_pretrained(scratch, state_dict=tensors)  # it knows the stored names, and which are tied
            for file in Path(scratch).iterdir():
                file.replace(folder / (name if file.name == weights.SINGLE_FILE else file.name))
        with safe_open(folder / name, "pt") as saved:
            files |= dict.fromkeys(saved.keys(), name)
        size += (folder / name).stat().st_size
    if folder:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / weights.INDEX_FILE).write_text(json.dumps(index, indent=2), encoding="utf-8")
