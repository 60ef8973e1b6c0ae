"""Linear layers in the precision asked for."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from keystitch.errors import UsageError

Transform = Callable[[Tensor], Tensor]
MakeLinear = Callable[[Tensor, Tensor | None], Transform]


def _plain(weight: Tensor, bias: Tensor | None) -> Transform:
    return lambda rows: functional.linear(rows, weight, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Transform:
    """float32, with the weights laid out once. The usual product does that on every call, which costs small batches."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows.contiguous(), packed, bias, "none", [], "")


def _int8(weight: Tensor, bias: Tensor | None) -> Transform:
    scales = weight.abs().amax(1).clamp_min(1e-12).double() / 127
    with warnings.catch_warnings(action="ignore"):  # deprecated, with no successor in PyTorch that is as fast
        zeros = torch.zeros(len(scales), dtype=torch.long)
        quantized = torch.quantize_per_channel(weight.contiguous(), scales, zeros, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(quantized, None)

    def linear(rows: Tensor) -> Tensor:
        # The kernel has one scale for all rows. Without this, one row's outlier would blur all the others.
        sizes = rows.abs().amax(1, keepdim=True).clamp_min_(1e-12)
        product = torch.ops.quantized.linear_dynamic(rows / sizes, packed, True).mul_(sizes)
        return product if bias is None else product.add_(bias)

    return linear


def linear_maker(precision: str, device: torch.device) -> MakeLinear:
    if precision == "int8":
        if device.type != "cpu":
            raise UsageError("decode.precision: int8 is for CPUs. On a GPU, choose bfloat16.")
        if not hasattr(torch, "quantize_per_channel") or not hasattr(torch.ops.quantized, "linear_dynamic"):
            raise UsageError(f"decode.precision: PyTorch {torch.__version__} has no int8 kernels")
        return _int8
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    return _packed if device.type == "cpu" and precision == "float32" and is_x86 else _plain


class _Linear(nn.Module):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, rows: Tensor) -> Tensor:
        return self.transform(rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])


def replace_linears(network: nn.Module, make: MakeLinear) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Linear(make(child.weight, child.bias)))
