"""What a step costs when the arithmetic is free, as it nearly is on a fast GPU.

The models have their real depth and almost no width, so the time is that of Python and of launching
operations. It is taken on one thread.
"""

from __future__ import annotations

import copy
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bpext
from benchmarks import steps, targets, timing
from benchmarks.narrow_models import NARROW_MODELS, gpt2, llama_lora
from benchmarks.steps import Batches
from bpext.core.engine import cache

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_linear_pointwise")


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def times(name: str, rounds: int = 15) -> dict[str, float]:
    """In plain steps; and the first step with BatchL2Grad, which makes the plan, in steady ones."""
    torch.manual_seed(0)
    model, batches = NARROW_MODELS[name]()
    with _one_thread():
        row = {
            quantity: timing.measure(steps.ours, quantity, model, batches, rounds, settle=False)
            for quantity in targets.OVERHEAD
        }
        step = steps.ours("BatchL2Grad", copy.deepcopy(model), batches[:1])
        first = statistics.median((cache.clear(), timing.seconds(step))[1] for _ in range(3))
        steady = statistics.median(timing.seconds(step) for _ in range(rounds))
    return row | {"first step": first / steady}


class _Tally(TorchDispatchMode):
    """The multiplications of matrix products by dtype, and every storage that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.products: Counter[torch.dtype] = Counter()
        self.storages: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if name.rstrip("_") in _PRODUCTS:
            left = args["add" in name]
            self.products[left.dtype] += result.numel() * left.shape[-1]
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.storages[StorageWeakRef(storage)] = storage.nbytes()
        return result


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x).float()


def _products(step: steps.Step) -> int:
    with _Tally() as tally:
        step()
    return tally.products.total()


def _kept(model: nn.Module, batches: Batches) -> int:
    with _Tally() as tally:
        output = model(batches[0][0])
    assert output.requires_grad
    return sum(size for storage, size in tally.storages.items() if not storage.expired())


def under_autocast() -> dict[str, dict[str, float]]:
    """The matrix flops of a step, and the memory that an idle forward pass keeps alive."""
    torch.manual_seed(0)
    problems = {"gpt2": gpt2(128, [128]), "llama_lora": llama_lora(64, 64)}
    problems = {name: (_Autocast(model), batches) for name, (model, batches) in problems.items()}
    model, batches = problems["gpt2"]
    unit = _products(steps.plain(model, batches))
    return {
        "flops": {
            quantity: _products(steps.ours(quantity, copy.deepcopy(model), batches)) / unit
            for quantity in targets.FLOPS
        },
        "kept": {
            name: _kept(bpext.extend(copy.deepcopy(model)), batches) / _kept(model, batches)
            for name, (model, batches) in problems.items()
        },
    }
