"""A compiled region: where its backward pass takes the samples, and the programs that serve it.

Each is found once, and again only for sizes that break a guard of the first.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from bpext.core import torch_api
from bpext.core.compiled import holding, parts, patterns
from bpext.core.compiled.gradients import Gradient, Loose, Lost, Sampled, Summed
from bpext.core.compiled.programs import Compiled, Outputs, Request
from bpext.core.compiled.walk import ANCHOR, Walk, alone
from bpext.core.graph.kinds import names
from bpext.core.torch_api import Node, Symbolic, hint
from bpext.core.watch.rules import Mixed, NoRule

T = TypeVar("T")
#: A gradient that enters without a layout, as a loss's does.
LOOSE = "loose"
#: The gradient of an input that all samples share, and that of a layer's bias.
SHARED, BIAS = "shared", "bias"
#: Backends other than Inductor leave these whole, and each has gradients of both kinds or an index.
_DERIVATIVES = names(
    "native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm batch_norm "
    "_fused_rms_norm embedding_dense _prelu_kernel slice select diagonal unfold nll_loss "
    "nll_loss2d glu native_dropout mse_loss huber_loss log_sigmoid smooth_l1_loss "
    "binary_cross_entropy hardswish hardsigmoid hardtanh elu leaky_relu softplus mish"
)
_DECOMPOSED = {f"{name}_backward" for name in _DERIVATIVES} | names(
    "_softmax_backward_data _log_softmax_backward_data index_add index_copy mv dot addmm baddbmm"
)


class Given(NamedTuple):
    """What enters a region's backward pass.

    Attributes:
        tangents: For each of `Region.slots`, its axis and `outer`; or `LOOSE`; or `None` for zeros.
        shared: The places of the gradients that are those of parameters.
        samples: The batch size. Without it, the region's own anchors tell.
    """

    tangents: tuple[Any, ...]
    shared: tuple[int, ...]
    samples: int | None


class Findings(NamedTuple):
    """What a walk has found. The sizes in it are those of one step.

    Attributes:
        gradients: By place: an axis and `outer`; `SHARED` or `BIAS`; or for a gradient that is
            still loose, a list of the layouts that fit it or `LOOSE` if all do.
        anchored: The layouts that the region's anchors give to its own outputs, by slot.
        has_checks: The layouts hold only if the program finds so.
        failure: Why the samples cannot be followed, if so.
    """

    samples: int = 0
    gradients: dict[int, Any] = {}  # noqa: RUF012
    anchored: dict[int, Any] = {}  # noqa: RUF012
    has_checks: bool = False
    may_be_coupled: bool = False
    has_batch_norm: bool = False
    failure: Exception | None = None

    @property
    def cause(self) -> str:
        what = next(iter(self.failure.args if self.failure else ()), "an operation")
        return f"{what} across the samples" if isinstance(self.failure, Mixed) else str(what)


class _Guarded(Generic[T]):
    """Results that were computed on stand-ins, and so hold for many sizes."""

    def __init__(self) -> None:
        self.by_sizes: dict[Hashable, Any] = {}
        self._made: dict[Hashable, list[tuple[Symbolic, T]]] = {}

    def find(
        self, key: Hashable, graph: Any, arguments: list[Any], make: Callable[[Symbolic], T]
    ) -> tuple[Symbolic, T]:
        made = self._made.setdefault(key, [])
        for symbolic, result in made:
            if symbolic.fits(arguments):
                return symbolic, result
        symbolic = Symbolic(graph, arguments)
        made.append((symbolic, make(symbolic)))
        return made[-1]


class Region:
    """What is known of all nodes of one compiled Function.

    Attributes:
        slots: The outputs whose gradients enter.
        has_anchors: Its backward graph states the samples of some gradient.
        crossings: Where `samples/regions.py` keeps its results.
        obstacle: What the last walk that failed has failed at.
    """

    def __init__(self, function: Any) -> None:
        self._graph: Any = torch_api.backward_graph(function)
        self.slots = torch_api.tangent_slots(function)
        self.uses_cuda_graphs = torch_api.uses_cuda_graphs(function)
        self._is_by_inductor = torch_api.is_by_inductor(function)
        nodes: Any = [] if self._graph is None else self._graph.graph.nodes
        self.has_anchors = any(patterns.name_of(node) == ANCHOR for node in nodes)
        self.obstacle = ""
        self.crossings: dict[Hashable, Any] = {}
        self._findings: _Guarded[Findings] = _Guarded()
        self._programs: _Guarded[Compiled] = _Guarded()

    @staticmethod
    def of(node: Node) -> Region:
        function: Any = torch_api.function_of(node)
        if "_bpext_region" not in vars(function):
            function._bpext_region = Region(function)
        region: Region = function._bpext_region
        return region

    @torch_api.hidden_from_modes
    def findings(self, node: Node, given: Given) -> Findings:
        key = given, torch_api.saved_sizes(node)
        if (found := self._findings.by_sizes.get(key)) is None:
            found = self._findings.by_sizes[key] = self._find(node, given)
        if found.failure is not None:
            self.obstacle = found.cause
        return found

    def _find(self, node: Node, given: Given) -> Findings:
        if self._graph is None:
            return Findings(failure=NoRule("a backward pass that PyTorch has not kept as a graph"))
        arguments = [*torch_api.backward_arguments(node, self.slots), given.samples]
        examine = functools.partial(self._examine, given)
        symbolic, found = self._findings.find(_form_of(given), self._graph, arguments, examine)

        def now(value: Any) -> Any:
            is_layout = type(value) is tuple
            return (value[0], symbolic.value_of(value[1], arguments)) if is_layout else value

        return found._replace(
            samples=symbolic.value_of(found.samples, arguments),
            gradients={place: now(x) for place, x in found.gradients.items()},
            anchored={slot: now(x) for slot, x in found.anchored.items()},
        )

    def _examine(self, given: Given, symbolic: Symbolic) -> Findings:
        gradients: dict[int, Any] = {}
        try:
            graph = self._plain_graph(symbolic)
            with symbolic.computing():
                walk, outputs = self._walk(graph, given, symbolic, symbolic.values)
                for place, x in outputs:
                    if isinstance(x, Gradient):
                        gradients[place] = _described(x, place in given.shared, walk.samples)
        except (NoRule, Mixed) as failure:
            return Findings(failure=failure.with_traceback(None))
        tangents = zip(self.slots, graph.graph.find_nodes(op="placeholder")[-len(self.slots) - 1 :])
        found = [(slot, walk.anchored.get(node)) for slot, node in tangents]
        anchored = {slot: (x.axis, x.outer) for slot, x in found if x is not None}
        flags = bool(walk.indexing.checks), walk.may_be_coupled, walk.has_batch_norm
        return Findings(walk.samples, gradients, anchored, *flags)

    def _plain_graph(self, symbolic: Symbolic) -> fx.GraphModule:
        """Return the graph in simple operations, and with the batch size as its last argument."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._graph.graph, {}))
        own = graph.find_nodes(op="placeholder")
        if len(own) + 1 != len(symbolic.values):
            raise NoRule("a backward pass with arguments that bpext does not know")
        with graph.inserting_after(own[-1]):
            graph.placeholder("bpext_samples")
        whole = fx.GraphModule(self._graph, graph)
        present = {patterns.name_of(node) for node in graph.nodes}
        if not any(name.strip("_") in present for name in _DECOMPOSED):
            return whole
        # A decomposition may use others.
        operators = [getattr(torch.ops.aten, x) for x in _DECOMPOSED if hasattr(torch.ops.aten, x)]
        return symbolic.trace(
            lambda *arguments: Walk(whole, 0, (), symbolic.without_guards).run(*arguments),
            torch_api.decompositions(operators),
        )

    def _walk(
        self, graph: fx.GraphModule, given: Given, symbolic: Symbolic, values: Sequence[Any]
    ) -> tuple[Walk, Iterator[tuple[int, Any]]]:
        *arguments, samples = values
        first = len(arguments) - len(self.slots)
        if samples is None:
            anchor = next(node for node in graph.graph.nodes if patterns.name_of(node) == ANCHOR)
            samples = _computed(anchor.args[3], graph, values)
        # A batch size that the region has fixed is not to be a symbol in the program.
        for x, layout in zip(arguments[first:], given.tangents):
            if type(layout) is tuple and x.ndim and hint(x.shape[layout[0]]) == hint(samples):
                samples = x.shape[layout[0]] if x.shape[layout[0]] == samples else samples
        walk = Walk(graph, samples, given.shared, symbolic.without_guards)
        for number, layout in enumerate(given.tangents, first):
            x = arguments[number]
            if layout is not None and hint(samples) == 1:
                arguments[number] = alone(x)
            elif layout is not None:
                arguments[number] = Loose(x) if layout == LOOSE else Sampled(x, *layout)
        return walk, walk.outputs([*arguments, samples])

    @torch_api.hidden_from_modes
    def program(self, given: Given, request: Request, sizes: Any, arguments: list[Any]) -> Compiled:
        """Return the program for the graph's arguments, and `given.samples` or the weights."""
        key = given, request, sizes
        if (found := self._programs.by_sizes.get(key)) is None:
            make = functools.partial(self._compile, given, request)
            kind = _form_of(given), request
            found = self._programs.find(kind, self._graph, arguments, make)[1]
            self._programs.by_sizes[key] = found
        return found

    def _compile(self, given: Given, request: Request, symbolic: Symbolic) -> Compiled:
        logging.getLogger("bpext").warning(
            "bpext is compiling a backward pass for these extensions. Later steps reuse it."
        )
        graph, held = self._plain_graph(symbolic), {}
        if request.weighs_later:
            with symbolic.computing():
                walk, outputs = self._walk(graph, given, symbolic, symbolic.values)
                sums = {at: x.as_sum(walk.samples) for at, x in outputs if at in request.read}
                held = holding.choose(sums, walk.samples, symbolic.values, graph.graph)
        made = Outputs(request, len(list(graph.graph.nodes)[-1].args[0]), held)

        def serve(*values: Any) -> list[Any]:
            walk, outputs = self._walk(graph, given, symbolic, values)
            for place, x in outputs:
                made.add(place, x, walk.samples)
            return made.finish(walk.indexing.checks)

        def weigh(*values: Any) -> list[Tensor]:
            *arguments, weights = values
            samples = None if given.samples is None else weights.shape[0]
            walk, outputs = self._walk(graph, given, symbolic, [*arguments, samples])
            sums = ((at, x.as_sum(walk.samples)) for at, x in outputs if at in request.weighted)
            found = {place: parts.weighted(x.uses, x.value.shape, weights) for place, x in sums}
            return [found[place] for place in request.weighted]

        run = symbolic.compile(weigh if request.weighted else serve, self._is_by_inductor)
        stacks = [list(stack) for stack in made.stacks.values()]
        runs_again = request.weighs_later and not held
        return Compiled(run, len(made.gradients), stacks, made.kept, made.has_check, runs_again)


def _form_of(given: Given) -> Hashable:
    """Return what is given, but for the batch size, which is an argument."""
    return given.tangents, given.shared, given.samples is None


def _described(x: Gradient, is_shared: bool, samples: Any) -> Any:
    if isinstance(x, Lost):
        raise x.cause
    if isinstance(x, Loose):
        return LOOSE if x.fitting is None else list(x.fitting)
    if isinstance(x, Summed):
        _ = x.uses  # Making them shows what has no rule.
        return BIAS if x.is_bias else SHARED
    assert isinstance(x, Sampled)
    if x.owners is not None and not is_shared:
        raise NoRule("an index that moves the rows of an input")
    return SHARED if is_shared else (x.axis, x.outer)


def _computed(size: Any, graph: fx.GraphModule, arguments: Sequence[Any]) -> Any:
    """Compute a size in a graph from the graph's arguments."""
    if not isinstance(size, fx.Node):
        return size
    if size.op == "placeholder":
        return arguments[graph.graph.find_nodes(op="placeholder").index(size)]
    operands = fx.node.map_arg((size.args, size.kwargs), lambda x: _computed(x, graph, arguments))
    return size.target(*operands[0], **operands[1])  # type: ignore[operator]
