"""Run a backward graph on stand-ins, and carry the samples through each of its operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from bpext.core import torch_api
from bpext.core.compiled import moves, patterns, uses
from bpext.core.compiled.gradients import Call, Gradient, Loose, Lost, Sampled, Summed, plain
from bpext.core.compiled.indexing import Indexing
from bpext.core.torch_api import Schema, hint
from bpext.core.watch.rules import Mixed, NoRule

aten: Any = torch.ops.aten
#: The operator by which a backward graph states the samples of a gradient.
ANCHOR = "bpext::anchored"
#: Inductor chooses the saved tensors' strides, and torch 2.6 rewrites its graph in place.
_SWAPS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.index_put_.default: aten.index_put.default,
}


class Walk(fx.Interpreter):
    """One walk through a backward graph.

    Args:
        graph: Its operations.
        samples: The batch size, which may be a symbol.
        shared: The places of the outputs that are the gradients of parameters.
        without_guards: Spans questions about sizes whose answers only decide a warning.

    Attributes:
        anchored: The layouts that anchors have given, by the node that they were applied to.
        may_be_coupled: Above an anchor, one sample's loss may have read another sample.
        has_batch_norm: A BatchNorm has used the statistics of the batch.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        samples: Any,
        shared: Collection[int],
        without_guards: Callable[[], Any],
    ) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.samples, self.without_guards = samples, without_guards
        self.indexing = Indexing(samples)
        self.anchored: dict[Any, Sampled] = {}
        self.may_be_coupled = self.has_batch_norm = False
        self._places: dict[Any, list[int]] = {}
        for place, node in enumerate(list(graph.graph.nodes)[-1].args[0]):
            self._places.setdefault(node, []).append(place)
        self._activations = {x for x, places in self._places.items() if set(places) - set(shared)}
        self._batch_norm_terms = patterns.batch_norm_terms(graph.graph)

    def outputs(self, arguments: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each output with its place, as soon as it is there.

        What the caller computes from it then keeps that order, and frees its factors early.
        """
        self.args_iter = iter(arguments)
        for node in list(self.graph.nodes)[:-1]:
            self.node = node
            value = self.env[node] = self.run_node(node)
            for place in self._places.get(node, ()):
                yield place, value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        target = _SWAPS.get(target, target)
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Gradient)]
        is_operator = isinstance(target, torch._ops.OperatorBase)
        schema = torch_api.schema_of(target) if is_operator else Schema("")
        if schema.name == ANCHOR and given:
            return self._anchor(*args)
        if schema.written:
            raise NoRule(f"{schema.name}, which works in place")
        out = target(*plain(args), **plain(kwargs))
        if not given or schema.takes_shape or not torch_api.tensors_in(out):
            return out
        try:
            return self._follow(Call(target, schema, args, kwargs, out), given)
        except (Mixed, NoRule) as error:
            cause = error if error.args else type(error)(schema.name)
        return pytree.tree_map_only(Tensor, lambda y: Lost(y, cause), out)

    def _anchor(self, x: Any, axis: int, outer: Any, samples: Any, lengths: Any) -> Any:
        """State the samples, unless the gradient has brought some from later in the model.

        The anchor holds only while these `lengths` are the batch's, as they were in tracing.
        """
        if hint(self.samples) == 1 and x.value.ndim:  # Each gradient is that sample's already.
            self.anchored[self.node.args[0]] = Sampled(x.value, 0)
        if not isinstance(x, Loose) or any(length != samples for length in lengths):
            return x
        found = self.anchored[self.node.args[0]] = Sampled(x.value, axis, outer)
        self._check_coupling(x, found)
        return found

    def _follow(self, call: Call, given: list[Gradient]) -> Any:
        if lost := [x for x in given if isinstance(x, Lost)]:
            raise lost[0].cause
        sampled = [x for x in given if isinstance(x, Sampled)]
        summed = [x for x in given if isinstance(x, Summed)]
        loose = [x for x in given if isinstance(x, Loose)]
        if hint(self.samples) == 1 and summed:
            return self._into_table(call, summed) or _of_one_sample(call, summed)
        if summed and loose:
            raise NoRule("a term that belongs to no sample, such as a penalty on a weight")
        if summed and not sampled:
            return uses.after(call, summed, self.samples)
        if not sampled:
            return self._of_loose(call, loose)
        if summed and self.node not in self._batch_norm_terms:
            raise Mixed
        self.has_batch_norm |= bool(summed)
        each = [self._of_operand(call, x) for x in dict.fromkeys(sampled)]
        found = functools.reduce(self._joined, each)
        if loose and isinstance(found, Sampled):
            self._check_coupling(self._of_loose(call, loose), found)
        elif loose:
            raise NoRule
        return found

    def _into_table(self, call: Call, summed: list[Summed]) -> Summed | None:
        """Keep the rows that the only sample has looked up, if the operation scatters such."""
        x, *others = summed
        is_put = "index_put" in call.name and not others
        if is_put and patterns.is_table(self.node, self._activations):
            rows = Sampled(x.value, 0)
            call = call._replace(args=[rows if one is x else one for one in call.args])
            with suppress(NoRule):
                if isinstance(found := self.indexing.follow(call, rows, True), Summed):
                    return found
        return None

    def _joined(self, first: Any, second: Any) -> Any:
        """Return what holds for a result that two operands went into."""
        if isinstance(first, (tuple, list)):
            return list(map(self._joined, first, second))
        for one in first, second:
            if not isinstance(one, Sampled):
                return one if isinstance(one, Lost) else Lost(plain(one), Mixed())
        return self.indexing.agreed(first, second)

    def _of_operand(self, call: Call, x: Sampled) -> Any:
        """Follow one operand, as if all other gradients were zero."""
        name, args, out, samples = call.name, call.args, call.out, self.samples
        if moves.is_reshape(call):
            # A copy overwrites the old values, as in the derivative of a change to a view.
            return self.indexing.reshaped(args[1] if isinstance(args[1], Sampled) else x, out)
        if name == "convolution_backward":
            return uses.of_convolution(x, args, out, samples)
        if "grouped_mm" in name:
            return uses.of_experts(call, x, samples)
        if "index" in name:
            # Rows that an index has moved are mostly on their way back to an activation.
            looks_up = patterns.is_table if x.owners is None else patterns.is_parameter
            is_table = "put" in name and looks_up(self.node, self._activations)
            if (found := self.indexing.follow(call, x, is_table)) is not None:
                return found
        if name == "cat" and (*args, 0)[1] % out.ndim == x.axis and x.owners is None:
            if any(one.shape != x.value.shape for one in plain(args[0])):
                raise NoRule
            return Sampled(out, x.axis, x.outer * len(args[0]))
        outputs = list(out) if isinstance(out, (tuple, list)) else [out]
        try:
            axes = moves.output_axes(call, x, outputs)
        except Mixed:
            if name in ("mm", "bmm"):
                return uses.of_product(x, args[0], args[1], out, samples)
            if name != "sum":
                raise
            summed = uses.of_sum(x, out, (*args, None)[1], samples)
            summed.is_bias = patterns.is_at_a_layer(self.node.args[0])
            return summed
        moved = [
            Lost(y, NoRule(name)) if axis is None else x.moved(y, axis)
            for y, axis in zip(outputs, axes)
        ]
        return moved if isinstance(out, (tuple, list)) else moved[0]

    def _of_loose(self, call: Call, loose: list[Loose]) -> Any:
        """Keep the layouts under which the operation mixes no samples. All share a scalar."""
        name, out = call.name, call.out
        if not isinstance(out, Tensor):
            return pytree.tree_map_only(Tensor, lambda y: Loose(y, {}), out)
        is_spread = call.schema.is_pointwise or name in moves.COPIES
        is_spread = is_spread or name in moves.RESHAPES or name in ("expand", "unsqueeze")
        # Before anything is added up, a loss's gradient suits any layout.
        varied = [x for x in loose if x.fitting is not None or not is_spread]
        if not varied and loose[0].value.shape == out.shape:
            return Loose(out, None, loose[0].source)
        if not varied or not out.ndim:
            return Loose(out)
        with self.without_guards():
            each = [self._fitting(call, x) for x in varied]
        return Loose(out, functools.reduce(_common, each))

    def _fitting(self, call: Call, x: Loose) -> Any:
        candidates, samples = x.fitting, hint(self.samples)
        if candidates is None:
            sizes = [(a, hint(n)) for a, n in enumerate(x.value.shape) if not hint(n) % samples]
            layouts = [(a, outer) for a, size in sizes for outer in {1, size // samples}]
            candidates = {layout: {x.source: layout} for layout in layouts}
        found = {}
        for layout, premises in candidates.items():
            one = Sampled(x.value, *layout)
            own = pytree.tree_map(lambda y, one=one: one if y is x else y, call.args)
            checks = self.indexing.checks[:]
            with suppress(Mixed, NoRule):
                moved = self._of_operand(call._replace(args=own), one)
                if isinstance(moved, Sampled) and moved.owners is None:
                    found[moved.axis, hint(moved.outer)] = premises
            self.indexing.checks = checks
        return found

    def _check_coupling(self, x: Loose, layout: Sampled) -> None:
        if x.fitting is not None and (layout.axis, hint(layout.outer)) not in x.fitting:
            self.may_be_coupled = True


def alone(value: Tensor) -> Summed:
    """Give a whole gradient to the only sample of a batch."""
    return Summed.dense(value, lambda: value[None])


def _of_one_sample(call: Call, summed: list[Summed]) -> Any:
    """Keep the structure that Kronecker factors are read from. No layout is needed."""
    x, args, out = summed[0], call.args, call.out
    if call.name == "mm":
        rows = Sampled(x.value, int(x is args[0]))
        left, right = (rows if one is x else one for one in args[:2])
        return uses.of_product(rows, left, right, out, 1)
    if call.name == "convolution_backward" and x is args[0]:
        rows = Sampled(x.value, 0)
        return alone(out[0]), *uses.of_convolution(rows, [rows, *args[1:]], out, 1)[1:]
    is_sum = call.name == "add" and len(summed) == 2 and not call.kwargs
    is_sum = is_sum and summed[0].value.shape == summed[1].value.shape
    if is_sum or call.name in moves.COPIES or call.name in ("permute", "t"):
        return uses.after(call, summed, 1)
    return pytree.tree_map_only(Tensor, alone, out)


def _common(first: dict[Any, Any], second: dict[Any, Any]) -> dict[Any, Any]:
    """Keep the layouts that fit two loose gradients, on premises that agree."""
    both = [(layout, first[layout], second[layout]) for layout in first if layout in second]
    return {layout: a | b for layout, a, b in both if a | b == b | a}
