"""The base class of all extensions."""

from __future__ import annotations

import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.engine.walk import Walk
from bpext.core.graph import nodes
from bpext.core.graph.operations import Operation
from bpext.core.recording import demand
from bpext.core.recording.calls import Call
from bpext.core.recording.records import is_plain_container
from bpext.core.torch_api import class_of
from bpext.errors import MissingRuleWarning, RuleError, SubsamplingError, UnsupportedError, listed
from bpext.extensions.mat_to_mat_jac_base import MatToJacMat
from bpext.extensions.merging import MergeRule
from bpext.extensions.module_extension import ModuleExtension
from bpext.extensions.operation_view import only_moves
from bpext.extensions.saved_quantities import SavedQuantities

FAIL_ERROR = "ERROR"
FAIL_WARN = "WARNING"
FAIL_SILENT = "SILENT"
ENTRIES, COLUMNS = "entries", "columns"


class BackpropExtension(ABC):
    """A quantity that is computed during the backward pass, by a rule for each type of module.

    Args:
        savefield: The attribute of each parameter that receives the result.
        module_exts: The rule for each class of module. Subclasses are not included.
        fail_mode: What a module without a rule causes: "ERROR", "WARNING" or "SILENT".
        subsampling: The indices of the samples to compute the quantity for.

    Attributes:
        accumulating: True while an `Accumulator` runs the extension, for a result that must then
            carry more in order to be merged.
        replace_grad: The result takes the gradient's place, in `.grad`.
        quantity_layout: How the backpropagated quantity lies on a tensor: as "entries" in its
            shape, or as "columns" [V, *shape]. It then crosses sums, reshapes and copies by itself.
    """

    accumulating = replace_grad = False
    quantity_layout: str | None = None

    def __init__(
        self,
        savefield: str,
        module_exts: Mapping[type[nn.Module], ModuleExtension],
        fail_mode: str = FAIL_ERROR,
        subsampling: Sequence[int] | None = None,
    ) -> None:
        fail_mode = FAIL_WARN if fail_mode == "WARN" else fail_mode
        if fail_mode not in (FAIL_ERROR, FAIL_WARN, FAIL_SILENT):
            raise AssertionError(
                f'fail_mode must be "ERROR", "WARNING" or "SILENT", not {fail_mode!r}.'
            )
        if not isinstance(savefield, str) or hasattr(nn.Parameter, savefield):
            raise ValueError(
                f"savefield must be a name that tensors do not have, not {savefield!r}."
            )
        if self.quantity_layout not in (None, ENTRIES, COLUMNS):
            raise ValueError(f'quantity_layout must be "{ENTRIES}", "{COLUMNS}" or None.')
        self.savefield = savefield
        self.saved_quantities = SavedQuantities()
        self._fail_mode = fail_mode
        self._subsampling = _checked_indices(subsampling)
        self._module_exts: dict[type[nn.Module], ModuleExtension] = {}
        for module_type, rule in module_exts.items():
            self.set_module_extension(module_type, rule, overwrite=True)

    def set_module_extension(
        self, module: type[nn.Module], extension: ModuleExtension, overwrite: bool = False
    ) -> None:
        """Use the rule `extension` for modules of exactly the class `module`, in this instance."""
        if not (isinstance(module, type) and issubclass(module, nn.Module)):
            raise ValueError(
                f"A rule is set for a class of module, such as nn.Linear, not {module!r}."
            )
        if not isinstance(extension, ModuleExtension):
            raise ValueError(
                f"The rule for {module.__name__} must be an instance of ModuleExtension, not "
                f"{extension!r}. If that is its class, add parentheses."
            )
        existing = self.get_module_extension(module)
        # A stock rule that only knows operations leaves the module itself without one.
        is_taken = existing and (existing.params or not existing.serves_operations_of(module))
        if is_taken and not overwrite:
            raise ValueError(
                f"{type(self).__name__} already has a rule for {module.__name__}. "
                "Pass overwrite=True to replace it."
            )
        self._module_exts[module] = extension
        if not extension.serves_operations_of(module):
            demand.for_rule(module, self)

    def get_module_extension(self, module: type[nn.Module]) -> ModuleExtension | None:
        """Return the rule for a class of module, if there is one."""
        return self._module_exts.get(module)

    def get_subsampling(self) -> list[int] | None:
        return self._subsampling

    @abstractmethod
    def expects_backpropagation_quantities(self) -> bool:
        """Tell whether the rules pass information on from the loss towards the input."""

    def accumulate_backpropagated_quantities(self, existing: Any, other: Any) -> Any:
        """Merge two quantities that reach one tensor."""
        raise NotImplementedError(
            f"The graph branches, and {type(self).__name__} cannot merge the quantities of two "
            "branches. Define `accumulate_backpropagated_quantities`."
        )

    def add_uses(self, existing: Any, other: Any) -> Any:
        """Merge the results of two uses of one parameter. Few quantities allow that."""
        raise NotImplementedError

    def merge_rule(self) -> MergeRule | None:
        """Return the rule that merges several batches' or ranks' results, if there is one."""
        return None

    def backpropagate_operation(
        self, op: Operation, quantities: Mapping[int, Any], wanted: Collection[int]
    ) -> Mapping[int, Any]:
        """Carry quantities across an operation between modules, from output slots to inputs.

        Columns [V, *shape], or lists of them, are multiplied by the transposed Jacobian.
        """
        if all(self._are_columns(one, op.shapes[slot]) for slot, one in quantities.items()):
            return nodes.pull_columns(op, quantities, wanted)
        if all(isinstance(quantity, list) for quantity in quantities.values()):
            items = (dict(zip(quantities, parts)) for parts in zip(*quantities.values()))
            pulled = [self.backpropagate_operation(op, item, wanted) for item in items]
            return {index: [item[index] for item in pulled] for index in wanted}
        keeps_values = op.is_plain_sum or op.kind in _KEEP_VALUES
        if keeps_values and all(op.shapes[0] == op.input_shape(index) for index in wanted):
            return dict.fromkeys(wanted, quantities[0])
        if self.quantity_layout == ENTRIES and only_moves(op):
            return nodes.pull(op, quantities, wanted)
        raise UnsupportedError(
            f"{type(self).__name__} cannot carry its quantity across {op.label}, since it is not "
            f"known to be columns [V, *{list(op.shapes[0])}]. State `quantity_layout`, put the "
            "operation into a module with a rule, or define `backpropagate_operation`."
        )

    def _are_columns(self, quantity: Any, shape: tuple[int, ...]) -> bool:
        if not (isinstance(quantity, Tensor) and quantity.ndim) or self.quantity_layout == ENTRIES:
            return False
        # A matrix for each sample, [N, D, D], has the same shape if N = D.
        is_clear = len(quantity) == 1 or shape[:1] != quantity.shape[:1]
        is_stated = self.quantity_layout == COLUMNS or any(
            isinstance(rule, MatToJacMat) for rule in self._module_exts.values()
        )
        return quantity.shape[1:] == shape and (is_clear or is_stated)

    def __call__(self, module: nn.Module, g_inp: Any, g_out: Any) -> None:
        """Run the rule for `module`."""
        rule = self.get_module_extension(class_of(module))
        if rule is not None:
            rule(self, module, g_inp, g_out)

    def rule_for(self, call: Call) -> ModuleExtension | None:
        return self.get_module_extension(class_of(call.module))

    def discard(self, parameters: Iterable[Tensor]) -> None:
        """Remove this extension's results."""
        for parameter in parameters:
            parameter.__dict__.pop(self.savefield, None)

    def serves_compiled_regions(self) -> bool:
        """Tell whether the quantity follows from forms, and so needs no eager graph."""
        return False

    def check_compiled_parts(self, backward: BackwardPass) -> None:
        """Raise if a compiled region hides what the extension, or a user's rule, would read."""
        if not (leaves := backward.compiled_leaves):
            return
        who = type(self).__name__
        if backward.request.create_graph:
            who = "create_graph=True"
        elif self.serves_compiled_regions():
            rules = map(self.get_module_extension, _classes_with(backward, leaves))
            if (rule := next((x for x in rules if x and not x.optional), None)) is None:
                return
            who = f"{rule.name}, which reads its module,"
        raise UnsupportedError(
            f"{who} needs an eager graph, but torch.compile has fused the use of "
            f"{listed([backward.wanted[leaf] for leaf in leaves], 3)} into one node. Run this step "
            'under `torch.compiler.set_stance("force_eager")`.'
        )

    def start(self, backward: BackwardPass) -> None:
        """Set up the work for one pass. Here that is to run the rule of each module in turn."""
        propagates = self.expects_backpropagation_quantities()
        plan = backward.plan(self.rule_for, None, propagates)
        self.check_subsampling(plan)
        self._apply_fail_mode(backward, plan)
        backward.follow(Walk(plan, self, backward.publisher(self, plan)))

    def merged(self, name: str, results: Sequence[Any]) -> Any:
        """Make one result from those of all uses of the parameter `name`."""
        try:
            return functools.reduce(self.add_uses, results)
        except NotImplementedError:
            raise RuleError(
                f"'{name}' is used {len(results)} times, and a rule of {type(self).__name__} gave "
                "a finished result for one use. Uses must be added before anything is squared: "
                "state the rule with `register_grad_sampler` or `register_derivatives`, derive a "
                "new quantity from `GradientStatistic`, or define `add_uses`."
            ) from None

    def check_subsampling(self, plan: Plan) -> None:
        if self._subsampling is None:
            return
        for size in plan.batch_sizes():
            if bad := [i for i in self._subsampling if not -size <= i < size]:
                raise SubsamplingError(
                    f"subsampling has the index {bad[0]}, but the batch has {size} samples. "
                    f"Use indices from 0 to {size - 1}."
                )

    def _apply_fail_mode(self, backward: BackwardPass, plan: Plan) -> None:
        """Raise or warn if a parameter's use, or a module that is no container, has no rule."""
        unserved = plan.unserved_leaves()
        names = [backward.wanted[leaf] for leaf in unserved]
        partly = [backward.wanted[leaf] for leaf in unserved if leaf in plan.arrivals]
        who = type(self).__name__
        if partly:
            raise UnsupportedError(
                f"{listed(partly)} is also used outside the modules that {who} has rules for, so "
                "its result would miss a use. Add a rule for that use, or freeze the parameter."
            )
        bare = [
            call.module
            for call, outputs in backward.graph.calls.items()
            if call.model_call is not None
            and not call.module._modules
            and not is_plain_container(call.module)
            and self.rule_for(call) is None
            and (self.quantity_layout is None or call.module._parameters)
            and any(output.edge.op in backward.scope for output in outputs.values())
        ]
        if self._fail_mode == FAIL_ERROR and (bare or names):
            what = backward.models.describe(bare[-1]) if bare else f"the module of {listed(names)}"
            raise UnsupportedError(
                f"{who} has no rule for {what}. Add one with `set_module_extension`, or pass "
                'fail_mode="SILENT".'
            )
        if self._fail_mode == FAIL_WARN and names:
            kinds = sorted({type(module).__name__ for module in bare if module._parameters})
            backward.warn(
                MissingRuleWarning,
                f"{who} has no rule for the modules that use {listed(names)} "
                f"({', '.join(kinds) or 'containers'}), so these get no `{self.savefield}`. "
                "Add one with `set_module_extension`.",
            )


def _classes_with(backward: BackwardPass, leaves: list[Operation]) -> list[type[nn.Module]]:
    """List the classes of the modules that hold these parameters, or lie around one that does."""

    def find() -> list[weakref.ref[type[nn.Module]]]:
        own = {id(leaf.leaf) for leaf in leaves}
        modules = [module for root in backward.models.roots for module in root.modules()]
        called = {call.module for call in backward.graph.calls}
        hidden = [x for x in modules if x not in called and own & set(map(id, x.parameters()))]
        return list(map(weakref.ref, set(map(class_of, hidden))))

    return [kind for reference in backward.planned(_classes_with, find) if (kind := reference())]


_KEEP_VALUES = ("View", "UnsafeView", "Alias", "Clone")


def _checked_indices(subsampling: Any) -> list[int] | None:
    if subsampling is None:
        return None
    try:
        values = subsampling.tolist() if hasattr(subsampling, "tolist") else list(subsampling)
        if values and not any(isinstance(value, bool) for value in values):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise SubsamplingError(
        f"subsampling must list the integer index of at least one sample, such as [0, 2], not "
        f"{subsampling!r}. Pass None for all samples."
    )


def check_extensions(extensions: Iterable[Any], caller: str) -> None:
    """Raise unless all are instances of an extension."""
    for extension in extensions:
        if isinstance(extension, type) and issubclass(extension, BackpropExtension):
            raise ValueError(
                f"{caller} expects instances of extensions, but got the class "
                f"{extension.__name__}. Write {extension.__name__}() with parentheses."
            )
        if not isinstance(extension, BackpropExtension):
            raise ValueError(
                f"{caller} expects instances of BackpropExtension as separate arguments, such as "
                f"BatchGrad(), but got {extension!r}."
            )
