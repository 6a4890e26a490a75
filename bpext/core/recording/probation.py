"""Watch a model's first forward pass, to learn whether a second run of it would be the same.

That pass keeps the arguments of every call. If the model turns out to have no state that a replay
cannot restore, it lets go of them at once, and later passes keep none. Otherwise it goes on keeping
them until a pass with extensions has shown which are read.
"""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bpext.core import torch_api
from bpext.core.recording.records import CallRecord, Tree
from bpext.core.recording.replay import is_restored


class Probation:
    """The state of a model before its call.

    Attributes:
        records: Those of the calls that keep their arguments for this reason alone.
    """

    def __init__(self, tree: Tree) -> None:
        self.records: list[CallRecord] = []
        # A user's hook would fire twice, and `functional_call` swaps in tensors for one call.
        self._is_plain = not any(torch_api.GLOBAL_HOOKS) and all(map(_is_plain, tree.modules))
        self._numpy = sys.modules.get("numpy.random")
        self._before = _state_of(tree, self._numpy) if self._is_plain else []
        self._excerpts = _frozen_excerpts(tree) if self._is_plain else []

    def is_passed(self, module: nn.Module) -> bool:
        tree = Tree([module])
        if not self._is_plain or _state_of(tree, self._numpy) != self._before:
            return False
        return all(map(torch.equal, _frozen_excerpts(tree), self._excerpts))


def _is_plain(part: nn.Module) -> bool:
    own = 2 * ("_bpext_batch_dim" in part.__dict__)
    if len(part._forward_hooks) + len(part._forward_pre_hooks) > own:
        return False
    parameters = [p for p in part._parameters.values() if p is not None]
    if not all(isinstance(p, nn.Parameter) and not is_lazy(p) for p in parameters):
        return False
    kinds = {type(value) for value in part.__dict__.values()}
    return not any(
        issubclass(kind, (torch.Generator, random.Random)) or "numpy.random" in kind.__module__
        for kind in kinds
    )


def _state_of(tree: Tree, numpy_random: Any) -> list[Any]:
    """What tells, without reading a tensor, that a module has changed."""
    found: list[Any] = []
    if numpy_random is not None:
        found.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    for part, state in zip(tree.modules, tree.states):
        buffers = [x for x in part._buffers.values() if x is not None and not is_restored(part, x)]
        own = [value for name, value in state.items() if name != torch_api.CALL_ROUTE]
        found += map(_mark_of, (*own, *part._parameters.values(), *buffers))
    return found


def _mark_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
        return id(value), torch_api.version_of(value), is_dense and value.data_ptr()
    if isinstance(value, (bool, int, float, str)):
        return repr(value)
    return id(value), len(value) if isinstance(value, (list, dict, set)) else 0


def _frozen_excerpts(tree: Tree) -> list[Tensor]:
    """A moving average of weights is often updated through `.data`, which leaves no other trace."""
    parameters = (p for part in tree.modules for p in part._parameters.values())
    frozen = (p for p in parameters if type(p) is nn.Parameter and not p.requires_grad)
    dense = (p for p in frozen if p.is_floating_point() and p.layout is torch.strided)
    corners = ((p, [min(size, 2) for size in p.shape]) for p in dense if not p.is_meta)
    return [torch.as_strided_copy(p, shape, p.stride()) for p, shape in corners]
