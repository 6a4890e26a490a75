"""Which parameters a request is for, and the part of the graph that leads to them."""

from __future__ import annotations

from collections.abc import Collection

from bpext.core.graph import kinds
from bpext.core.graph.operations import Operation, upstream
from bpext.core.recording.models import Models
from bpext.core.samples import empty, regions


class Scope:
    """The parameters that a request is for. It is kept with the plans.

    Args:
        models: The models, with their graph.
        targets: The request's `inputs` in the graph; `None` if it has none and so is for all.
        accumulates: The request comes from `backward`, and not from `autograd.grad`.

    Attributes:
        wanted: The leaves of the parameters that are to get results, with their names.
        extra_inputs: Those that the engine has to be asked for in addition.
        operations: All that lead to a wanted parameter.
        compiled_leaves: The wanted parameters that a compiled region uses.
        is_empty: The batch has no samples.
    """

    def __init__(
        self, models: Models, targets: Collection[Operation] | None, accumulates: bool
    ) -> None:
        graph, names = models.graph, models.names
        self.targets = set(targets or ())
        self.wanted = {k: name for k, name in names.items() if targets is None or k in self.targets}
        self.extra_inputs: list[Operation] = []
        if targets is not None and not self.wanted and not accumulates:
            # `autograd.grad(loss, x)` serves the parameters that it passes, as in BackPACK.
            passed = graph.leading_to(op for x in self.targets for op, _ in graph.consumers[x])
            bypassed = [op for op in graph.order if op not in passed and not op.rearranged_leaf]
            missed = upstream(
                op for op in bypassed if op.kind in kinds.LAYERS or op in self.targets
            )
            self.wanted = {leaf: name for leaf, name in names.items() if leaf not in missed}
            self.extra_inputs = list(self.wanted)
        self.operations = graph.leading_to(self.wanted)
        compiled = filter(regions.is_region, graph.order)
        used = {edge.op.rearranged_leaf for op in compiled for edge in op.inputs if edge}
        self.compiled_leaves = [leaf for leaf in self.wanted if leaf in used]
        self.is_empty = empty.is_empty(models)
