"""Real `device="cuda"` tensors on a machine without a GPU. Import this before torch.

A small C library stands in for the CUDA runtime, with host memory behind it, and every CUDA kernel
of ATen is replaced by the CPU's on the same bytes. All the rest is PyTorch's own: the device's
autograd thread, CUDA autocast, the caching allocator and its statistics, streams, generators, the
choice of attention kernel, and the nodes of cuDNN and flash attention with what they save.

    python test/simulated_device.py script.py          # or
    python test/simulated_device.py -m pytest test/test_cuda.py

It rejects mixed devices and integer products, and after a bad index it stays dead as a card does
(`recover`). It counts launches and waits (`counting`), and heeds `torch.cuda.set_sync_debug_mode`.
`without_float64` plays Apple's limit, and `shapes_only` runs large models without their arithmetic.

It shows neither speed, nor races between streams, nor TF32's rounding, nor graph capture, nor NCCL.
A kernel that is not replaced, such as a sparse one, fails with "no kernel image", and dropout
between cuDNN's layers is refused. It needs Linux, a C compiler and a CUDA 13 build of torch.

SIMULATED_CAPABILITY (90) and SIMULATED_DEVICES (1) choose the cards. Triton kernels run in Triton's
interpreter, unless TRITON_INTERPRET=0.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

_RUNTIME = r"""
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "driver_types.h"
#define MEMORY (80UL << 30)
#define OK(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }
static __thread int current, error;
static long handles = 4096;
static size_t used;
static int setting(const char *name, int usual) {
    return getenv(name) ? atoi(getenv(name)) : usual;
}
static long handle(void) { return __sync_add_and_fetch(&handles, 64); }
GIVES(cudaGetDeviceCount, int, setting("SIMULATED_DEVICES", 1))
GIVES(cudaGetDevice, int, current)
GIVES(cudaEventElapsedTime, float, 1)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaStreamCreateWithPriority, long, handle())
GIVES(cudaEventCreateWithFlags, long, handle())
OK(cudaDeviceSynchronize) OK(cudaStreamSynchronize) OK(cudaStreamQuery) OK(cudaStreamWaitEvent)
OK(cudaEventRecord) OK(cudaEventRecordWithFlags) OK(cudaEventQuery) OK(cudaEventSynchronize)
OK(cudaEventDestroy) OK(cudaThreadExchangeStreamCaptureMode) OK(cudaFreeHost) OK(cuInit)
int cudaSetDevice(int index) { current = index; return 0; }
int cudaLaunchKernel() { return error = cudaErrorNoKernelImageForDevice; }
int cudaLaunchKernelExC() { return cudaLaunchKernel(); }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }
int __cudaPushCallConfiguration() { return cudaLaunchKernel(); }
int cudaPeekAtLastError() { return error; }
int cudaGetLastError() { int last = error; error = 0; return last; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -3; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0; }
int cudaDeviceCanAccessPeer(int *can) { return *can = 0; }
int cudaDeviceGetAttribute(int *value) { return *value = 0; }
int cudaMemGetInfo(size_t *free, size_t *all) { *free = MEMORY - used; *all = MEMORY; return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }
static char *pinned;
static size_t pinned_size;
int cudaHostAlloc(char **out, size_t size) {
    if (!pinned) pinned = mmap(0, MEMORY, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *out = pinned + __sync_fetch_and_add(&pinned_size, (size + 4095) & -4096);
    return 0;
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *place) {
    out->type = place >= pinned && place < pinned + pinned_size ? cudaMemoryTypeHost : 0;
    return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *on) { *on = 1; return *flags = 0; }
int cudaMalloc(char **out, size_t size) {
    if (used + size > MEMORY) return cudaErrorMemoryAllocation;
    char *pages = mmap(0, size + 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
    used += *(size_t *)pages = size;
    *out = pages + 4096;
    return 0;
}
int cudaFree(char *start) {
    if (!start) return 0;
    size_t size = *(size_t *)(start - 4096);
    used -= size;
    return munmap(start - 4096, size + 4096);
}
int cudaGetDeviceProperties(struct cudaDeviceProp *card, int index) {
    int capability = setting("SIMULATED_CAPABILITY", 90);
    memset(card, 0, sizeof *card);
    strcpy(card->name, "Simulated card");
    card->major = capability / 10, card->minor = capability % 10;
    card->multiProcessorCount = 132, card->warpSize = 32, card->totalGlobalMem = MEMORY;
    card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048;
    return 0;
}
"""
_QUALIFIERS = "__host__ __device__ __device_builtin__ __builtin_align__(x) __align__(x)"


def _load_runtime() -> None:
    """Loaded first and globally, its functions take the place of the real runtime's."""
    assert "torch" not in sys.modules, "Import simulated_device before torch."
    packages = Path(importlib.util.find_spec("torch").origin).parent.parent
    headers = next(packages.glob("nvidia/*/include/driver_types.h")).parent
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "crt").mkdir()
        defines = "".join(f"#define {word}\n" for word in _QUALIFIERS.split())
        (folder / "crt/host_defines.h").write_text(defines)
        (folder / "runtime.c").write_text(_RUNTIME)
        options = f"-w -shared -fPIC -Wl,-soname,libcuda.so.1 -I. -I{headers} -o runtime.so"
        subprocess.run(["cc", "runtime.c", *options.split()], cwd=folder, check=True)
        ctypes.CDLL(str(folder / "runtime.so"), ctypes.RTLD_GLOBAL)


_load_runtime()
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"

import torch  # noqa: E402
from torch import Tensor  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

aten = torch.ops.aten
_CPU = torch.device("cpu")
_ENGINE = torch.autograd.Variable._execution_engine


class _State:
    launches: ClassVar[Counter[str]] = Counter()
    waits: ClassVar[Counter[str]] = Counter()
    has_float64 = True
    most_computed = math.inf
    interprets_triton = True
    assertion: str | None = None


@contextmanager
def _setting(**values):
    before = {name: getattr(_State, name) for name in values}
    for name, value in values.items():
        setattr(_State, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(_State, name, value)


@contextmanager
def counting():
    """Yields the calls of kernels by name, and the waits for the device by their line of code."""
    with _setting(launches=Counter(), waits=Counter()):
        yield _State.launches, _State.waits


def without_float64():
    """Inside, a kernel that is given float64 or makes it raises, as on MPS."""
    return _setting(has_float64=False)


def shapes_only(above: int = 2**18):
    """Inside, kernels on more numbers than this only allocate their results."""
    return _setting(most_computed=above)


def without_interpreter():
    """Inside, a Triton launch is counted and computes nothing, which saves most of the time."""
    return _setting(interprets_triton=False)


def recover() -> str | None:
    """Forget a device-side assertion, which a real card never does, and tell which it was."""
    assertion, _State.assertion = _State.assertion, None
    return assertion


def _wait(what: str) -> None:
    frames = [x for x in traceback.extract_stack() if x.filename != __file__]
    own = [x for x in frames if "/torch/" not in x.filename] or frames
    _State.waits[f"{what} at {own[-1].filename}:{own[-1].lineno}" if own else what] += 1
    if torch.cuda.get_sync_debug_mode() == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


# Kernels

#: These only allocate, or make views, and stay as they are.
_KEPT = {
    "empty",
    "empty_strided",
    "resize_",
    "set_",
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "record_stream",
    "is_set_to",
    "is_pinned",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_resize_output_",
    "_nested_view_from_buffer",
}
#: Composite, but they go on to cuDNN or to a kernel past the dispatcher.
_ALSO = ["copy_", "convolution", "_convolution", "native_group_norm"]
_WAITING = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "_unique",
    "_unique2",
    "unique_dim",
    "bincount",
    "unique_consecutive",
    "repeat_interleave",
    "_linalg_eigh",
}
#: What a CPU raises for bad values. A card asserts, and fails in every kernel from then on.
_ASSERTED = re.compile("out of bounds|index out of range|between 0 and 1|Assertion|probability")
_INDEXING = {"index", "_index_put_impl_"}
_TAKES_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_"}


def _on_host(tensor):
    """The same bytes, as a CPU tensor."""
    if not isinstance(tensor, Tensor) or not tensor.is_cuda:
        is_card = isinstance(tensor, torch.device) and tensor.type == "cuda"
        return _CPU if is_card else tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    own = tensor.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _as_meta(x):
    if isinstance(x, Tensor) and x.is_cuda:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _on_card(result, device):
    if not isinstance(result, Tensor):
        return result
    like = torch.empty_like(result, device="meta")
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    if not result.is_meta:
        _on_host(made).copy_(result)
    return made


def _check(operator, name, tensors, args, kwargs):
    cards = {x.device for x in tensors if x.is_cuda}
    hosts = [x for x in tensors if not x.is_cuda]
    if name == "copy_":
        if hosts and args[0].numel() and not (args[2:] and args[2]):
            _wait("copy to the host" if hosts[0] is args[0] else "copy from the host")
        return
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        if args[0].is_cuda and any(not x.is_cuda or x.dtype is torch.bool for x in indices):
            _wait("index from the host, or by a mask")
        hosts = [x for x in hosts if not any(x is index for index in indices)]
    if torch.Tag.pointwise in operator.tags or name in _TAKES_SCALARS or "_foreach" in name:
        hosts = [x for x in hosts if x.ndim or (x is args[0] and name.endswith("_"))]
    if hosts or len(cards) > 1:
        found = " and ".join(sorted({str(x.device) for x in tensors}))
        raise RuntimeError(f"Expected all tensors to be on the same device: {found} in {operator}")
    is_product = name in ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")
    if is_product and not (args[1].is_floating_point() or args[1].is_complex()):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {args[1].dtype}')
    is_bag = name.startswith("_embedding_bag") and "backward" not in name
    if is_bag and (_on_host(args[2]).diff() < 0).any():
        raise IndexError("EmbeddingBag: Assertion `end >= begin` failed")
    if name in _WAITING and kwargs.get("output_size") is None:
        _wait(name)


@contextmanager
def _drawing_from(generator, device):
    """Seed the CPU's generator from the card's, and advance that."""
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    generator = generator or torch.cuda.default_generators[device.index]
    text = f"{generator.initial_seed()} {generator.get_offset()}".encode()
    generator.set_offset(generator.get_offset() + 4)
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(int.from_bytes(hashlib.md5(text).digest()[:4], "big"))
    try:
        yield
    finally:
        torch.set_rng_state(before)


def _kernel(operator, compute=None):
    name, schema = operator._schema.name.split("::")[1], operator._schema
    written = [
        (place, one.name)
        for place, one in enumerate(schema.arguments)
        if one.alias_info is not None and one.alias_info.is_write
    ]
    tensor_places = [
        place
        for place, one in enumerate(schema.arguments)
        if str(one.type) == "Tensor" and not one.kwarg_only
    ]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    function = compute or operator

    def run(args, kwargs):
        if name == "copy_" and not isinstance(args[1], Tensor):
            return args[0].fill_(args[1])
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if name == "copy_" and any(x.is_meta for x in tensors):
            return args[0]
        _check(operator, name, tensors, args, kwargs)
        device = next((x.device for x in tensors if x.is_cuda), None) or kwargs["device"]
        device = torch.device("cuda", device.index or 0)
        if not _State.has_float64:
            dtypes = [x.dtype for x in tensors if x.is_cuda]
            if torch.float64 in dtypes + [x for x in leaves if isinstance(x, torch.dtype)]:
                raise TypeError(f"This device has no float64, which {operator} was asked for.")
        _State.launches[name] += 1
        skips = name not in _WAITING and any(x.numel() > _State.most_computed for x in tensors)
        if skips and written and all(x.numel() for x in tensors):
            results = [args[i] if i < len(args) else kwargs[key] for i, key in written]
            return None if not schema.returns else results[0] if len(results) == 1 else results
        generator = next((x for x in leaves if isinstance(x, torch.Generator)), None)
        given = tree_map(lambda x: None if x is generator else x, (args, kwargs))
        own_args, own_kwargs = tree_map(_as_meta if skips else _on_host, given)
        chosen = operator if skips and name not in _NO_META else function
        if any(isinstance(args[place], int | float | complex) for place in tensor_places):
            chosen = operator.overloadpacket  # A number was wrapped in a tensor, and is not now.
        if is_random:
            with _drawing_from(generator, device):
                results = chosen(*own_args, **own_kwargs)
        else:
            results = chosen(*own_args, **own_kwargs)
        originals = {}
        for place, key in written:
            pair = (args[place], own_args[place]) if place < len(args) else (
                kwargs.get(key), own_kwargs.get(key)
            )  # fmt: skip
            for original, alias in zip(*map(tree_leaves, pair)):
                originals[id(alias)] = original
                if original is not None and original.shape != alias.shape:
                    original.resize_(alias.shape)
                    if not skips:
                        _on_host(original).copy_(alias)
        return tree_map(
            lambda x: originals[id(x)] if id(x) in originals else _on_card(x, device), results
        )

    def kernel(*args, **kwargs):
        if _State.assertion is None:
            try:
                with (
                    torch._C.DisableTorchFunction(),
                    torch._C._DisableAutocast(),
                    torch._C._AutoDispatchBelowADInplaceOrView(),
                ):
                    return run(args, kwargs)
            except (IndexError, RuntimeError) as error:
                if not _ASSERTED.search(str(error)):
                    raise
                _State.assertion = f"{name}: {error}"
        raise RuntimeError(f"CUDA error: device-side assert triggered ({_State.assertion})")

    return kernel


# What CUDA's kernels do differently, and those that a CPU lacks


def _wide(x):
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.half, torch.bfloat16) else x


def _wide_product(left, right, out_dtype, out=None):
    if left.dtype is not right.dtype or out_dtype not in (left.dtype, _wide(left).dtype):
        raise RuntimeError("out_dtype must be the inputs' dtype, or float32 for half precision")
    if out is not None and out.dtype is not out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    if (
        left.dtype is torch.half is not out_dtype
        and torch.backends.cuda.matmul.allow_fp16_accumulation
    ):
        raise RuntimeError("Half to float is not supported with allowFP16AccumulationCuBLAS")
    return torch.matmul(left.to(out_dtype), right.to(out_dtype), out=out)


def _with_wide_statistics(operator):
    def compute(x, *rest):
        output, *statistics = operator(_wide(x), *map(_wide, rest))
        return output.to(x.dtype), *statistics

    return compute


def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, mask):
    found = aten.native_layer_norm_backward(
        *map(_wide, (grad, x, shape, mean, rstd, weight, bias)), mask
    )
    return tuple(y if y is None else y.to(x.dtype) for y in found)


def _softmax(operator):
    return lambda x, dim, widens: operator(_wide(x) if widens else x, dim, False)


def _softmax_backward(operator):
    return lambda grad, y, dim, dtype: operator(grad, y, dim, grad.dtype).to(dtype)


def _rms_norm(x, shape, weight, eps):
    axes = list(range(-len(shape), 0))
    eps = torch.finfo(_wide(x).dtype).eps if eps is None else eps
    rstd = (_wide(x).square().mean(axes, keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, mask):
    normal, scaled = x * rstd, _wide(grad) * (1 if weight is None else weight)
    along = (scaled * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    d_weight = (grad * normal).sum_to_size(shape).to(weight.dtype) if mask[1] else None
    return ((scaled - normal * along) * rstd).to(x.dtype) if mask[0] else None, d_weight


def _cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    found = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *found, x.new_empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, grad, weight, mean, variance, saved_mean, rstd, eps, _):
    statistics = mean, variance, saved_mean, rstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _attend(query, key, value, bias, dropout, causal, scale, seed, from_end=False, grad=None):
    """The output and its log-sum-exp; or with `grad`, the gradients of the first four."""
    dtype, heads = query.dtype, key.shape[1]
    query, key, value = map(_wide, (query, key, value))
    key, value = (x.repeat_interleave(query.shape[1] // heads, 1) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale + (0 if bias is None else bias)
    if causal:
        rows, columns = scores.shape[-2:]
        future = scores.new_ones(rows, columns).triu(1 + from_end * (columns - rows)) > 0
        scores = scores.masked_fill(future, -math.inf)
    weights, kept = scores.softmax(-1).nan_to_num(0), 1
    if dropout:
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
        kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout)
    if grad is None:
        output = (weights * kept @ value).to(dtype)
        return output.transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1)
    d_weights = _wide(grad) @ value.mT * kept
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True))
    shared = d_scores.mT @ query * scale, (weights * kept).mT @ _wide(grad)
    found = d_scores @ key * scale, *(x.unflatten(1, (heads, -1)).sum(2) for x in shared), d_scores
    return tuple(x.to(dtype) for x in found)


def _laid_out_like(x, result):
    """Flash attention and cuDNN keep their inputs' layouts, which compiled code relies on."""
    return torch.empty_like(x).copy_(result) if result.shape == x.shape else result


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, scale=None):
    seed = torch.randint(2**31, [2])
    output, sums = _attend(q, k, v, None, dropout, causal, scale, seed, from_end=True)
    lengths = q.shape[2], k.shape[2]
    return _laid_out_like(q, output), sums, None, None, *lengths, seed, seed[0], q.new_empty(0)


def _flash_backward(grad, q, k, v, *rest, scale=None):
    dropout, causal, seed, _ = rest[-4:]
    found = _attend(q, k, v, None, dropout, causal, scale, seed, True, grad)
    return tuple(map(_laid_out_like, (q, k, v), found))


def _efficient(q, k, v, bias, _, dropout=0.0, causal=False, scale=None):
    seed = torch.randint(2**31, [])
    return *_attend(q, k, v, bias, dropout, causal, scale, seed), seed, seed


def _efficient_backward(
    grad, q, k, v, bias, _, __, seed, ___, dropout, mask, causal=False, scale=None
):
    found = _attend(q, k, v, bias, dropout, causal, scale, seed, grad=grad)
    return tuple(x if wanted else None for x, wanted in zip(found, mask))


def _cudnn_attention(q, k, v, bias, _, dropout=0.0, causal=False, debug=False, scale=None):
    output, sums, seed, _ = _efficient(q, k, v, bias, True, dropout, causal, scale)
    return _laid_out_like(q, output), sums, None, None, q.shape[2], k.shape[2], seed, seed, None


def _cudnn_attention_backward(grad, q, k, v, _, __, seed, ___, bias, *rest, scale=None):
    found = _attend(q, k, v, bias, *rest[-2:], scale, seed, grad=grad)
    return tuple(map(_laid_out_like, (q, k, v), found))


_RNNS = "rnn_relu", "rnn_tanh", "lstm", "gru"


def _in_new_thread(function):
    """Autograd is switched off inside a kernel, but only for its thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _vjp(function, arguments, grads):
    def run():
        leaves = [x if x is None else _wide(x).detach().requires_grad_() for x in arguments]
        pairs = [(y, _wide(g)) for y, g in zip(function(*leaves), grads) if g is not None]
        inputs = tuple(x for x in leaves if x is not None)
        found = iter(_ENGINE.run_backward(*zip(*pairs), False, False, inputs, True, False))
        found = [x if x is None else next(found) for x in leaves]
        return [
            x if x is None else torch.zeros_like(x) if g is None else g.to(x.dtype)
            for x, g in zip(arguments, found)
        ]

    return _in_new_thread(run)


def _recur(stride, options, x, hx, cx, *weights):
    mode, hidden, projected, layers, batch_first, dropout, train, both, sizes, _ = options
    assert not (dropout and train and layers > 1), "Dropout between layers is not simulated."
    heights = [hidden * (1, 1, 4, 3)[mode]] * (stride - bool(projected)) + [projected]
    weights = [w.view(heights[i % stride], -1) for i, w in enumerate(weights)]
    weights = [
        w[:, 0] if 2 <= i % stride < stride - bool(projected) else w for i, w in enumerate(weights)
    ]
    rest = hx if cx is None else (hx, cx), weights, stride > 3, layers, 0.0, True, both
    layer = getattr(torch, _RNNS[mode])
    return layer(x, torch.tensor(sizes), *rest) if sizes else layer(x, *rest, batch_first)


def _cudnn_rnn(x, weights, stride, _, hx, cx, *options):
    found = _in_new_thread(lambda: _recur(stride, options, *(
        y if y is None else _wide(y).detach() for y in (x, hx, cx, *weights)
    )))  # fmt: skip
    return *(y.to(x.dtype) for y in found), *[x.new_empty(0)] * (5 - len(found))


def _cudnn_rnn_backward(x, weights, stride, _, hx, cx, __, *rest):
    if not rest[9]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    found = _vjp(functools.partial(_recur, stride, rest[3:-2]), [x, hx, cx, *weights], rest[:3])
    return *found[:3], found[3:] if rest[-1][3] else []


def _recurrent_layer(mode, is_packed):
    """What leads from `torch.lstm` to cuDNN's operator, and from autocast to half precision."""

    def call(x, *rest):
        sizes, rest = (rest[0].tolist(), (*rest[1:], False)) if is_packed else ([], rest)
        state, weights, _, layers, dropout, train, both, batch_first = rest
        hx, cx = state if mode == 2 else (state, None)
        hidden = (hx if cx is None else cx).shape[2]
        if torch.is_autocast_enabled("cuda") and x.dtype is not torch.float64:
            x, hx, cx = (y if y is None else y.half() for y in (x, hx, cx))
            weights = [x.new_empty(w.numel(), 1).copy_(w.view(-1, 1)) for w in weights]
        options = mode, hidden, hx.shape[2] % hidden, layers, batch_first, dropout, train, both
        with torch._C._DisableAutocast():
            stride = len(weights) // len(hx)
            found = aten._cudnn_rnn(x, weights, stride, None, hx, cx, *options, sizes, None)
        return found[: 2 + (mode == 2)]

    return call


def _lstm_cell(from_input, from_hidden, cell, first_bias=None, second_bias=None):
    gates = from_input + from_hidden + (0 if first_bias is None else first_bias + second_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(d_hidden, d_cell, before, after, gates, has_bias):
    (i, f, g, o), squashed = gates.chunk(4, 1), after.tanh()
    d_hidden = torch.zeros_like(after) if d_hidden is None else d_hidden
    d_cell = d_hidden * o * (1 - squashed**2) + (0 if d_cell is None else d_cell)
    slopes = g * i * (1 - i), before * f * (1 - f), i * (1 - g * g)
    d_gates = torch.cat([*(d_cell * x for x in slopes), d_hidden * squashed * o * (1 - o)], 1)
    return d_gates, d_cell * f, d_gates.sum(0) if has_bias else None


def _gru_cell(from_input, from_hidden, hidden, first_bias=None, second_bias=None):
    x = (from_input + (0 if first_bias is None else first_bias)).chunk(3, 1)
    h = (from_hidden + (0 if second_bias is None else second_bias)).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, h[2]], 1)


def _gru_cell_backward(grad, workspace, has_bias):
    reset, keep, new, hidden, last = workspace.chunk(5, 1)
    d_new = grad * (1 - keep) * (1 - new * new)
    gates = d_new * last * reset * (1 - reset), grad * (hidden - new) * keep * (1 - keep)
    both = torch.cat([*gates, d_new], 1), torch.cat([*gates, d_new * reset], 1)
    return *both, grad * keep, *(x.sum(0) if has_bias else None for x in both)


_SPECIAL = {
    aten.cudnn_grid_sampler.default: lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    aten.cudnn_grid_sampler_backward.default: lambda x, grid, grad: aten.grid_sampler_2d_backward(
        grad, x, grid, 0, 0, True, [True, True]
    ),
    aten._cudnn_rnn.default: _cudnn_rnn,
    aten._cudnn_rnn_backward.default: _cudnn_rnn_backward,
    aten._cudnn_rnn_flatten_weight.default: lambda weights, *_: weights[0].new_empty(0),
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten.mm.dtype: _wide_product,
    aten.mm.dtype_out: _wide_product,
    aten.bmm.dtype: _wide_product,
    aten.bmm.dtype_out: _wide_product,
    aten.native_layer_norm.default: _with_wide_statistics(aten.native_layer_norm),
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._softmax.default: _softmax(aten._softmax),
    aten._log_softmax.default: _softmax(aten._log_softmax),
    aten._softmax_backward_data.default: _softmax_backward(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _softmax_backward(aten._log_softmax_backward_data),
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn_attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_attention_backward,
}
_NO_META = {
    "mm",
    "bmm",
    "_softmax",
    "_log_softmax",
    "_log_softmax_backward_data",
    "native_layer_norm",
}


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for full in torch._C._dispatch_get_all_op_names():
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        is_own = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA")
        if space == "aten" and name not in _KEPT and (is_own or name in _ALSO):
            operator = getattr(getattr(aten, name), overload or "default")
            library.impl(operator, _kernel(operator, _SPECIAL.get(operator)), "CUDA")
    for mode, name in enumerate(_RNNS):
        for overload in "input", "data":
            layer = _recurrent_layer(mode, overload == "data")
            for key in "AutogradCUDA", "CUDA":
                library.impl(f"{name}.{overload}", layer, key)
    return library


def _interpret_triton() -> None:
    """A launch counts once, and works on the tensors' own bytes."""
    import triton.language as tl
    from triton.runtime import interpreter

    launch, dot = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder.create_dot

    def counted(self, *args, **kwargs):
        tensors = [x for x in args if isinstance(x, Tensor)]
        if not all(x.is_cuda for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        _State.launches[f"triton {self.fn.__name__}"] += 1
        if _State.interprets_triton and all(x.numel() <= _State.most_computed for x in tensors):
            launch(self, *map(_on_host, args), **kwargs)

    def dot_of_numbers(builder, a, b, *rest):
        if a.dtype == tl.bfloat16:  # The interpreter holds its bits, as integers.
            bits = ((x.data.astype("u4") << 16).view("f4") for x in (a, b))
            a, b = (interpreter.TensorHandle(x, tl.float32) for x in bits)
        return dot(builder, a, b, *rest)

    interpreter.GridExecutor.__call__ = counted
    interpreter.InterpreterBuilder.create_dot = dot_of_numbers


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _library = _install()
    torch.cuda.init()
torch._C._cuda_sleep = lambda cycles: None
if os.environ["TRITON_INTERPRET"] == "1" and importlib.util.find_spec("triton"):
    _interpret_triton()

if __name__ == "__main__":
    sys.modules["simulated_device"] = sys.modules["__main__"]
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
