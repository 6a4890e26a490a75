"""What the engine needs of an extension and of its rules. `bpext.extensions` provides both."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from bpext.core.derivatives.families import OperationDerivatives, OutputLayouts
from bpext.core.graph.operations import Operation, types_of
from bpext.core.recording.calls import Call


class Traits(NamedTuple):
    """The facts that a plan knows of a module's rule, which is looked up when it is to run."""

    kind: Hashable
    name: str
    params: tuple[str, ...]
    gives_forms: bool
    optional: bool
    propagates: bool
    reads_input_grads: bool

    @classmethod
    def of(cls, rule: Any) -> Traits:
        flags = rule.gives_forms, rule.optional, rule.propagates, rule.reads_input_grads
        return cls(types_of([rule]), rule.name, tuple(rule.params), *flags)


class OperationRules(Protocol):
    """The rules of an extension that can be bound to operations."""

    #: Equal for two of these if they bind the same rules.
    key: Hashable

    def derivatives_for(self, op: Operation, layouts: OutputLayouts) -> OperationDerivatives | None:
        """Return the derivative object of the layer that `op` stands for, if there is one."""

    def replace_rule_for(self, call: Call) -> bool:
        """Tell whether they serve this module, so that its rule need not run for the call."""


class Extension(Protocol):
    savefield: str
    replace_grad: bool
    saved_quantities: Any

    quantity_layout: str | None

    def start(self, backward: Any) -> None: ...

    def check_compiled_parts(self, backward: Any) -> None: ...

    def discard(self, parameters: Iterable[Tensor]) -> None: ...

    def expects_backpropagation_quantities(self) -> bool: ...

    def get_subsampling(self) -> list[int] | None: ...

    def merged(self, name: str, results: Any) -> Any: ...

    def accumulate_backpropagated_quantities(self, existing: Any, other: Any) -> Any: ...

    def backpropagate_operation(
        self, op: Operation, quantities: Mapping[int, Any], wanted: Collection[int]
    ) -> Mapping[int, Any]: ...

    def __call__(self, module: nn.Module, g_inp: Any, g_out: Any) -> None: ...
