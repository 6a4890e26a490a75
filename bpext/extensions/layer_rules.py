"""The rules that all built-in extensions share, and the ways to add to them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from bpext.core.derivatives import normalization
from bpext.core.derivatives.basederivatives import BaseDerivatives, FormDerivatives
from bpext.core.derivatives.broadcast import BroadcastDerivatives
from bpext.core.derivatives.convnd import ConvNDDerivatives
from bpext.core.derivatives.embedding import EmbeddingBagDerivatives, EmbeddingDerivatives
from bpext.core.derivatives.families import Bound, Layouts, OperationDerivatives
from bpext.core.derivatives.linear import BilinearDerivatives, LinearDerivatives
from bpext.core.derivatives.recurrent import CellDerivatives, CudnnRNNDerivatives, LSTMDerivatives
from bpext.core.forms import Dense
from bpext.core.graph.nodes import InputProduct
from bpext.core.graph.operations import Operation
from bpext.core.kernels.precision import widen
from bpext.core.recording import demand
from bpext.core.recording.binding import binding_of
from bpext.core.recording.calls import Call
from bpext.errors import RuleError
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.mat_to_mat_jac_base import MatToJacMat
from bpext.extensions.module_extension import ModuleExtension

ModuleTypes = type[nn.Module] | Sequence[type[nn.Module]]
Sampler = TypeVar("Sampler", bound=Callable[..., Mapping[Any, Tensor]])


class DerivativeRule(MatToJacMat):
    """Serves any built-in extension with the forms that a derivative object gives.

    That of a stock layer is bound to the layer's operations, wherever they were called from. So is
    that of a subclass, unless it overrides a method that takes a module.
    """

    gives_forms = True

    def __init__(
        self, derivatives: Any, params: Sequence[str] = (), optional: bool = False
    ) -> None:
        super().__init__(derivatives)
        self.params, self.optional = list(params), optional
        self._layers = derivatives.layers if _needs_no_module(derivatives) else ()

    @property
    def name(self) -> str:
        return type(self.derivatives).__name__

    @property
    def propagates(self) -> bool:
        return isinstance(self.derivatives, BaseDerivatives) and self.derivatives.has_own_jacobian()

    def serves_operations_of(self, module: type[nn.Module]) -> bool:
        return module in self._layers

    def bind(self, op: Operation, index: int, layouts: Layouts) -> Bound | None:
        """The way to the per-sample gradients of an input of `op`."""
        bound: Bound | None = self.derivatives.bind(op, index, layouts)
        return bound

    def bind_input(self, op: Operation, wanted: Collection[int]) -> InputProduct | None:
        """The way to backpropagate through `op`, if its node is not to."""
        product: InputProduct | None = self.derivatives.bind_input(op, wanted)
        return product

    def parameter_result(
        self, name: str, ext: Any, module: Any, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        columns = g_out[0][None] if bpQuantities is None else bpQuantities
        try:
            return self.derivatives.param_form(name, module, g_inp, g_out, columns)
        except RuleError as error:
            raise RuleError(f"{self.name}, for the parameter '{name}': {error}") from None


def _needs_no_module(derivatives: Any) -> bool:
    if not isinstance(derivatives, OperationDerivatives):
        return False
    users = [
        one for one in type(derivatives).__mro__[:-1] if not one.__module__.startswith("bpext.")
    ]
    changed = {name for one in (derivatives, *users) for name in vars(one) if name[:2] != "__"}
    of_modules = {"scaled", "summed", *dir(FormDerivatives)} - {*dir(OperationDerivatives)}
    return changed.isdisjoint(of_modules)


class GradSamplerRule(ModuleExtension):
    """Serves the first-order extensions with a function in the style of Opacus."""

    gives_forms = True
    reads_input_grads = False

    def __init__(self, sampler: Callable[..., Mapping[Any, Tensor]]) -> None:
        self.sampler = sampler

    @property
    def name(self) -> str:
        return f"the grad sampler `{getattr(self.sampler, '__name__', self.sampler)}`"

    def parameters_of(self, module: nn.Module) -> list[Tensor]:
        """Those of descendants too, if the module has none of its own."""
        return list(module.parameters(recurse=False)) or list(module.parameters())

    def __call__(self, extension: Any, module: nn.Module, g_inp: Any, g_out: Any) -> None:
        binding = binding_of(module)
        assert binding is not None
        count = binding.record.positional or len(binding.record.keywords)
        activations = [getattr(module, f"input{index}") for index in range(count)]
        backprops = g_out[0]
        tensors = [
            x for x in (*activations, backprops, *module.parameters()) if isinstance(x, Tensor)
        ]
        if len({x.dtype for x in tensors if x.is_floating_point()}) > 1:  # As under autocast.
            activations, backprops = [*map(_widened, activations)], _widened(backprops)
        results = self.sampler(module, activations, backprops)
        if not isinstance(results, Mapping):
            raise RuleError(f"{self.name} must return a dict from parameters to tensors.")
        for name, parameter in module.named_parameters():
            if binding.wants(parameter):
                result = results.get(parameter)
                if not isinstance(result, Tensor) or not result.ndim:
                    raise RuleError(
                        f"{self.name} returned no per-sample gradients for '{name}' of "
                        f"{type(module).__name__}. Add a tensor [N, *shape], or freeze it."
                    )
                binding.deliver(parameter, Dense(result[None]))


def _widened(value: Any) -> Any:
    return widen(value) if isinstance(value, Tensor) and value.is_floating_point() else value


#: Rules for every built-in extension, and those for the first-order ones only.
DERIVATIVE_RULES: dict[type[nn.Module], ModuleExtension] = {}
GRAD_SAMPLERS: dict[type[nn.Module], ModuleExtension] = {}


def _module_types(given: Any, caller: str) -> list[type[nn.Module]]:
    types = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(one, type) and issubclass(one, nn.Module) for one in types):
        raise TypeError(f"{caller} takes a subclass of nn.Module or a list of them, not {given!r}.")
    return types


def register_derivatives(
    module_types: ModuleTypes, derivatives: BaseDerivatives, params: Sequence[str] = ()
) -> None:
    """Let one derivative object serve a type of module in every built-in extension.

    Args:
        module_types: A class of module, or several. Subclasses are not included.
        derivatives: A `BaseParameterDerivatives`, or a `BaseDerivatives` if `params` is empty.
        params: The names of the parameters that it has derivatives for.
    """
    if not isinstance(derivatives, BaseDerivatives):
        raise TypeError(
            f"register_derivatives needs a BaseDerivatives instance, not {derivatives!r}."
        )
    for module_type in _module_types(module_types, "register_derivatives"):
        rule = DERIVATIVE_RULES[module_type] = DerivativeRule(derivatives, params)
        if not rule.serves_operations_of(module_type):
            demand.ask(module_type, rule)
        GRAD_SAMPLERS.pop(module_type, None)


def register_grad_sampler(module_types: ModuleTypes) -> Callable[[Sampler], Sampler]:
    """Register `sampler(module, activations, backprops)` for all first-order extensions.

    `activations` lists the module's positional inputs and `backprops` is the gradient at its
    output, both with the samples on axis 0. The sampler returns `{parameter: [N, *shape]}`.
    """
    types = _module_types(module_types, "register_grad_sampler")

    def register(sampler: Sampler) -> Sampler:
        rule = GradSamplerRule(sampler)
        for module_type in types:
            GRAD_SAMPLERS[module_type] = rule
            demand.ask(module_type, rule)
        return sampler

    return register


#: Of two families that share a kind of operation, the more particular comes first.
_FAMILIES: tuple[OperationDerivatives, ...] = (
    LinearDerivatives(),
    BilinearDerivatives(),
    ConvNDDerivatives(),
    EmbeddingDerivatives(),
    EmbeddingBagDerivatives(),
    LSTMDerivatives(),
    CudnnRNNDerivatives(),
    CellDerivatives(),
    normalization.LayerNormDerivatives(),
    normalization.RMSNormDerivatives(),
    normalization.GroupNormDerivatives(),
    normalization.InstanceNormDerivatives(),
    normalization.BatchNormNdDerivatives(),
    normalization.PReLUDerivatives(),
    BroadcastDerivatives(),
)
STOCK_RULES: dict[type[nn.Module], ModuleExtension] = {
    layer: DerivativeRule(family, ["weight", "bias"] * isinstance(family, FormDerivatives), True)
    for family in _FAMILIES
    for layer in family.layers
}
DERIVATIVE_RULES.update(STOCK_RULES)
_FAMILIES_BY_KIND = {
    kind: [family for family in _FAMILIES if kind in family.kinds]
    for one in _FAMILIES
    for kind in one.kinds
}


class LayerRules:
    """An extension's rule for each stock layer, as the engine binds them to operations.

    A user's rule that needs a module cannot serve a functional call, so the stock rule does.
    """

    def __init__(self, extension: BackpropExtension) -> None:
        self._rules: dict[Any, Any] = {}
        self._replaced = set()
        # An extension that overrides `__call__` expects to see each module that it has a rule for.
        watches = type(extension).__call__ is not BackpropExtension.__call__
        for layer, stock in STOCK_RULES.items():
            rule = extension.get_module_extension(layer)
            if rule is stock or (rule is not None and rule.serves_operations_of(layer)):
                self._rules[layer] = rule
                if not watches:
                    self._replaced.add(layer)
            else:
                self._rules[layer] = rule and stock
        self.key: Hashable = tuple([rule and rule.derivatives for rule in self._rules.values()])

    @staticmethod
    def of(extension: BackpropExtension) -> LayerRules:
        """Those of a built-in extension without rules of its own depend on the registries alone."""
        kind = type(extension)
        is_plain = not extension._module_exts and "get_module_extension" not in vars(extension)
        if not is_plain or not kind.__module__.startswith("bpext."):
            return LayerRules(extension)
        registries, rules = _LAST_RULES.get(kind, (None, None))
        if rules is None or registries != (DERIVATIVE_RULES, GRAD_SAMPLERS):
            rules = LayerRules(extension)
            _LAST_RULES[kind] = (dict(DERIVATIVE_RULES), dict(GRAD_SAMPLERS)), rules
        return rules

    def rule_for(self, op: Operation, layouts: Layouts) -> ModuleExtension | None:
        layers = (family.layer_of(op, layouts) for family in _FAMILIES_BY_KIND.get(op.kind, ()))
        rule: ModuleExtension | None = self._rules.get(next(filter(None, layers), None))
        return rule

    def replace_rule_for(self, call: Call) -> bool:
        return type(call.module) in self._replaced


_LAST_RULES: dict[type, tuple[Any, LayerRules]] = {}
