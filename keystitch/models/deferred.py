"""Deferred weights: a model that has all its modules, but whose layers' weights are read one layer at a time.

A deferred weight is a placeholder of the right shape that takes no memory, with a function that returns its values.
Unlike a tensor on the `meta` device, it lets Transformers and PEFT build the rest of the model as they usually do.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Read = Callable[[], Tensor]
_READ = "keystitch_read"


def placeholder(shape: Sequence[int]) -> Tensor:
    """Its one value is NaN, so that nothing can be computed from it unnoticed."""
    return torch.tensor(torch.nan).expand(*shape)


def defer(weight: Tensor, read: Read) -> None:
    weight.data = placeholder(weight.shape)
    setattr(weight, _READ, read)


def is_deferred(weight: Tensor) -> bool:
    return hasattr(weight, _READ)


def values(weight: Tensor) -> Tensor:
    """Return a weight's values, and leave it deferred if it is."""
    return getattr(weight, _READ, weight.detach)()


def materialise(module: nn.Module) -> None:
    for weight in filter(is_deferred, module.parameters()):
        weight.data = vars(weight).pop(_READ)()


def merge_adapter(model: Any) -> Any:
    """Return the model under a LoRA adapter, with the adapter merged in. A deferred weight gets it when it is read."""
    from peft.tuners.lora import LoraLayer

    @torch.no_grad()
    def merged(read: Read, layer: Any) -> Tensor:
        return read() + layer.get_delta_weight("default")

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer) and is_deferred(weight := layer.base_layer.weight):
            defer(weight, functools.partial(merged, getattr(weight, _READ), layer))
            model.set_submodule(name, layer.base_layer)
    return model.merge_and_unload()


class _RecordedDraws(TorchDispatchMode):
    """Keeps the random state from which a deferred weight would have been filled, in place of the values."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in operation.tags or not is_deferred(args[0]):
            return operation(*args, **kwargs or {})
        weight, *rest = args
        shape, state = weight.shape, torch.get_rng_state()

        def draw() -> Tensor:
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(state)
                return operation(torch.empty(shape), *rest, **kwargs or {})

        operation(torch.empty(shape), *rest, **kwargs or {})  # so that the next weight gets the draws that follow
        setattr(weight, _READ, draw)
        return weight


@contextlib.contextmanager
def initialising() -> Iterator[None]:
    """Defer the weights of the linear layers that are built here. They get the random values that they would have."""

    def defer_linear(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if isinstance(module, nn.Linear) and name == "weight" and name not in module._parameters:
            defer(weight, functools.partial(torch.empty, weight.shape))

    with nn.modules.module.register_module_parameter_registration_hook(defer_linear), _RecordedDraws():
        yield
