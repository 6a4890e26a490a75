"""Choose what a program holds of the per-sample gradients, for weights that come after the pass.

| It holds | The weighted sums then cost |
|---|---|
| The explicit gradients | One sweep |
| Their factors | One more product for each weight |
| Only its own arguments | A second run |

The factors take about the room of the arguments, which the run sets free. But a region that
recomputes, as under a checkpoint, has far smaller arguments.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bpext.core import torch_api
from bpext.core.compiled.gradients import Summed
from bpext.core.compiled.programs import is_small
from bpext.core.torch_api import hint, storage_id

#: Up to so many times the arguments' memory may be held, before a second run is preferred.
MOST_HELD = 2
#: Explicit gradients may take so many times their factors' memory, since they save a product.
_MOST_EXPANDED = 1.25
_PURE_LIBRARIES = "aten", "prims", "inductor", "bpext"


def choose(
    sums: Mapping[int, Summed], samples: Any, arguments: Sequence[Any], graph: fx.Graph
) -> dict[int, bool]:
    """Tell for each place whether to hold explicit gradients. Hold none if a second run is best."""
    factors = {
        place: _sizes(x for use in one.uses for x in use.factors) for place, one in sums.items()
    }
    readers = Counter(storage for sizes in factors.values() for storage in sizes)
    compact = {
        place: sum(size / readers[storage] for storage, size in sizes.items())
        for place, sizes in factors.items()
    }
    explicit = {
        place: hint(samples) * hint(x.value.numel()) * max(x.value.element_size(), 4)
        for place, x in sums.items()
    }
    found = {
        x: explicit[x] <= _MOST_EXPANDED * compact[x] or is_small(sums[x], samples) for x in sums
    }
    held = sum(explicit[x] if found[x] else compact[x] for x in sums)
    is_too_much = held > MOST_HELD * sum(_sizes(arguments).values())
    return {} if is_too_much and all(map(_repeats, graph.nodes)) else found


def _sizes(values: Any) -> dict[int | None, int]:
    """Return the bytes of each piece of memory among the values."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    return {storage_id(x): hint(x.untyped_storage().nbytes()) for x in tensors}


def _repeats(node: fx.Node) -> bool:
    """Tell whether a second run is sure to give the same result, and to change nothing."""
    target: Any = node.target
    if node.op != "call_function" or not hasattr(target, "namespace"):
        return True  # It picks from a tuple, or computes a size.
    if torch_api.is_higher_order(target):
        return bool(target.name() == "run_with_rng_state")
    draws, schema = torch.Tag.nondeterministic_seeded in target.tags, torch_api.schema_of(target)
    if draws and "dropout_p" in schema.arguments:  # Attention's derivative is given its seed.
        rate = schema.named(node.args, node.kwargs).get("dropout_p")
        draws = bool(rate) and "backward" not in target.name()
    return target.namespace in _PURE_LIBRARIES and not draws
