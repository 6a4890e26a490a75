"""Products, precision and memory on the CPU and on CUDA."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def onednn_is_on() -> bool:
    return _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Compute `rows @ weight.T` in float32. `weight` or its transpose must be contiguous."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


def has_wide_product(factor: Tensor) -> bool:
    """Tell whether `wide_bmm`, which has no derivative, takes this half-precision factor."""
    if not factor.is_cuda or torch.is_grad_enabled():
        return False
    # With this flag, cuBLAS refuses to give a float32 result.
    is_narrow = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    is_refused = is_narrow and factor.dtype is torch.float16
    return not is_refused and _has_out_dtype(factor.get_device(), factor.dtype)


@functools.cache
def _has_out_dtype(index: int, dtype: torch.dtype) -> bool:
    """Tell whether `bmm` takes `out_dtype`: from torch 2.8, and at NVIDIA from Ampere on."""
    if "dtype_out" not in torch.ops.aten.bmm.overloads():
        return False
    if torch.version.hip is None:
        return torch.cuda.get_device_capability(index) >= (8, 0)
    factors = torch.zeros(2, 8, 8, dtype=dtype, device=torch.device("cuda", index))
    try:  # On ROCm it depends on the card and on the BLAS library, which nothing else tells.
        wide_bmm(factors, factors)
        wide_bmm(factors[0], factors[0])
    except RuntimeError:
        return False
    return True


def allows_tf32(convolution: bool) -> bool:
    """Tell whether CUDA may round the factors of a float32 convolution, or else matrix product."""
    backends: Any = torch.backends
    by_cudnn = convolution and backends.cudnn.enabled
    if hasattr(backends.cudnn, "conv"):  # From torch 2.9, where reading the older flags can raise.
        flags = backends.cudnn.conv if by_cudnn else backends.cuda.matmul
        return bool(flags.fp32_precision == "tf32")
    return bool((backends.cudnn if by_cudnn else backends.cuda.matmul).allow_tf32)


def is_cpu_full(error: BaseException) -> bool:
    """Tell whether the CPU's allocator has failed, which raises a plain RuntimeError."""
    return "DefaultCPUAllocator" in str(error) or "std::bad_alloc" in str(error)


def rounds_to_tf32(like: Tensor, convolution: bool) -> bool:
    """Tell whether such a product of tensors like this one has only ten bits of each factor."""
    return like.is_cuda and like.dtype is torch.float32 and allows_tf32(convolution)


def cuda_stream_key() -> tuple[int, int]:
    """Return what tells the current stream from others, without making an object of it."""
    device = _C._cuda_getDevice()
    return device, _C._cuda_getCurrentRawStream(device)


def memory_fraction(device: torch.device) -> float:
    """Return the share of a CUDA device's memory that this process has been limited to."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return float(getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(index))


def cpu_description() -> str:
    """Return the processor's name and instruction sets, from Linux where torch lacks them."""
    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        return " ".join([str(found.get("cpu_name")), *(name for name in found if found[name])])
    try:
        with open("/proc/cpuinfo") as lines:
            return lines.read(4096)
    except OSError:
        return ""


def wide_bmm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply half-precision matrices, or batches of them, with a float32 result."""
    multiply: Any = torch.mm if left.ndim == 2 else torch.bmm
    return multiply(left, right, out_dtype=torch.float32, out=out)
