"""Linear layers in the precision asked for."""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from keystitch.errors import UsageError

Transform = Callable[[Tensor], Tensor]

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
#: Weights are widened or quantised this many at a time, which stay in a processor's cache.
_CHUNK = 1 << 17
_ROTATION_SIZE = 64
#: Without VNNI instructions, sums of eight-bit products overflow, so activations get seven bits everywhere.
_ACTIVATION_LEVELS, _WEIGHT_LEVELS = 63, 127
#: Bounds the matrices that are being packed, each of which is in memory twice.
_packing = threading.Semaphore(8)


def is_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()


def has_int8() -> bool:
    return hasattr(torch, "_make_per_channel_quantized_tensor") and hasattr(torch.ops.quantized, "linear_dynamic")


def _chunks(weights: Sequence[Tensor], size: int) -> list[Tensor]:
    return [chunk for weight in weights for chunk in weight.split(max(16, size // weight.shape[1] // 16 * 16))]


def _packed(weight: Tensor, bias: Tensor | None) -> Transform:
    """Lay float32 weights out once. The usual product does that on every call, which slows small batches."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 128)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows.contiguous(), packed, bias, "none", [], "")


def _widening(weights: Sequence[Tensor], bias: Tensor | None) -> Transform:
    """Compute in float32 from 16-bit weights, which stay mapped from disk. Widening them loses nothing."""
    few, many = _chunks(weights, _CHUNK), _chunks(weights, 8 * _CHUNK)

    def linear(rows: Tensor) -> Tensor:
        product = torch.cat([functional.linear(rows, chunk.float()) for chunk in (few if len(rows) < 16 else many)], 1)
        return product if bias is None else product.add_(bias)

    return linear


@functools.cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), _hadamard(size // 2))


def _rotated(rows: Tensor) -> Tensor:
    """Turning activations and weights alike keeps their product, and spreads an outlier over its block (QuaRot)."""
    size = math.gcd(rows.shape[1], _ROTATION_SIZE)
    return (rows.reshape(-1, size) @ _hadamard(size)).view(rows.shape)


def _row_sizes(rows: Tensor) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_min_(1e-12)


def _quantized(weights: Sequence[Tensor], *, rotate: bool) -> Tensor:
    levels = torch.empty(sum(map(len, weights)), weights[0].shape[1], dtype=torch.int8)
    scales, start = torch.empty(len(levels), 1), 0
    for chunk in _chunks(weights, _CHUNK):
        rows, start = slice(start, start + len(chunk)), start + len(chunk)
        chunk = _rotated(chunk.float()) if rotate else chunk.float()
        scales[rows] = _row_sizes(chunk) / _WEIGHT_LEVELS
        levels[rows] = (chunk / scales[rows]).round_()
    zeros = torch.zeros(len(levels), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # deprecated, with no successor in PyTorch that is as fast
        return torch._make_per_channel_quantized_tensor(levels, scales[:, 0].double(), zeros, 0)


def _int8(weights: Sequence[Tensor], bias: Tensor | None, *, rotate: bool) -> Transform:
    # Packing takes twice as long as quantising, and uses one core. So it runs beside the loading of the next layers.
    quantized, packer = _quantized(weights, rotate=rotate), ThreadPoolExecutor(1)
    _packing.acquire()
    packed = packer.submit(torch.ops.quantized.linear_prepack, quantized, None)
    packed.add_done_callback(lambda _: _packing.release())
    packer.shutdown(wait=False)
    with_fixed_scale = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    has_fixed_scale = is_x86()

    def linear(rows: Tensor) -> Tensor:
        # The kernel has one scale for all rows. Without this, one row's outlier would blur all the others.
        rows = _rotated(rows) if rotate else rows
        sizes = _row_sizes(rows)
        if has_fixed_scale:
            product = with_fixed_scale(rows / sizes, 1 / _ACTIVATION_LEVELS, _ACTIVATION_LEVELS + 1, packed.result())
        else:
            product = torch.ops.quantized.linear_dynamic(rows / sizes, packed.result(), True)
        return product.mul_(sizes) if bias is None else torch.addcmul(bias, product, sizes, out=product)

    return linear


@dataclass(frozen=True)
class Kernels:
    """Puts weights on a device, in a precision."""

    precision: str
    device: torch.device
    rotate: bool = False
    """For int8 on decoder-only models, a few of whose activations are hundreds of times the size of the rest."""

    def __post_init__(self) -> None:
        if self.precision == "int8" and self.device.type != "cpu":
            raise UsageError("decode.precision: int8 is for CPUs. On a GPU, choose bfloat16.")
        if self.precision == "int8" and not has_int8():
            raise UsageError(f"decode.precision: PyTorch {torch.__version__} has no int8 kernels")

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of the activations."""
        return _DTYPES.get(self.precision, torch.float32)

    @property
    def keeps_stored_weights(self) -> bool:
        return self.device.type == "cpu" and self.precision != "int8"

    def zero(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def linear(self, weights: Sequence[Tensor], bias: Tensor | None = None) -> Transform:
        """Return one projection whose outputs are those of all `weights`, side by side."""
        bias = None if bias is None else self.place(bias)
        if self.precision == "int8":
            return _int8(weights, bias, rotate=self.rotate)
        is_exact_on_cpu = self.precision == "float32" and self.device.type == "cpu"
        if is_exact_on_cpu and weights[0].element_size() == 2:
            return _widening(weights, bias)
        weight = self.place(torch.cat(list(weights)) if len(weights) > 1 else weights[0]).contiguous()
        if is_exact_on_cpu and is_x86():
            return _packed(weight, bias)
        return lambda rows: functional.linear(rows, weight, bias)


class _Linear(nn.Module):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, rows: Tensor) -> Tensor:
        return self.transform(rows.flatten(0, -2)).unflatten(0, rows.shape[:-1])


def replace_linears(network: nn.Module, kernels: Kernels) -> None:
    for parent in list(network.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Linear(kernels.linear([child.weight], child.bias)))
