"""Keep the rules that all built-in extensions share, and let users add to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from bpext.core.derivatives import normalization
from bpext.core.derivatives.basederivatives import BaseDerivatives
from bpext.core.derivatives.broadcast import BroadcastDerivatives
from bpext.core.derivatives.convnd import ConvNDDerivatives
from bpext.core.derivatives.embedding import EmbeddingBagDerivatives, EmbeddingDerivatives
from bpext.core.derivatives.families import OperationDerivatives, OutputLayouts
from bpext.core.derivatives.linear import BilinearDerivatives, LinearDerivatives
from bpext.core.derivatives.recurrent import CellDerivatives, CudnnRNNDerivatives, LSTMDerivatives
from bpext.core.forms import Dense
from bpext.core.graph.operations import Operation
from bpext.core.kernels.precision import widen
from bpext.core.recording import demand
from bpext.core.recording.binding import binding_of
from bpext.core.recording.calls import Call
from bpext.errors import RuleError
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.mat_to_mat_jac_base import MatToJacMat
from bpext.extensions.module_extension import ModuleExtension
from bpext.utils.overriding import overrides

ModuleTypes = type[nn.Module] | Sequence[type[nn.Module]]
Sampler = TypeVar("Sampler", bound=Callable[..., Mapping[Any, Tensor]])


class DerivativeRule(MatToJacMat):
    """Serves any built-in extension with the forms of a derivative object.

    A stock layer's object is bound to the layer's operations, wherever they were called from. So is
    an object of a subclass, unless its `needs_module` says otherwise.
    """

    gives_forms = True

    def __init__(
        self, derivatives: Any, params: Sequence[str] = (), optional: bool = False
    ) -> None:
        super().__init__(derivatives)
        self.params, self.optional = list(params), optional
        is_bound = isinstance(derivatives, OperationDerivatives) and not derivatives.needs_module()
        self._layers = derivatives.layers if is_bound else ()

    @property
    def name(self) -> str:
        return type(self.derivatives).__name__

    @property
    def propagates(self) -> bool:
        return isinstance(self.derivatives, BaseDerivatives) and self.derivatives.has_own_jacobian()

    def serves_operations_of(self, module: type[nn.Module]) -> bool:
        return module in self._layers

    def parameter_result(
        self, name: str, ext: Any, module: Any, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        columns = g_out[0][None] if bpQuantities is None else bpQuantities
        try:
            return self.derivatives.param_form(name, module, g_inp, g_out, columns)
        except RuleError as error:
            raise RuleError(f"{self.name}, for the parameter '{name}': {error}") from None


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
        """List the module's own parameters, or if it has none, those of its descendants."""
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
            demand.for_rule(module_type, rule)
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
            demand.arguments.add(module_type, rule)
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
STOCK_RULES = {
    layer: DerivativeRule(family, family.params, optional=True)
    for family in _FAMILIES
    for layer in family.layers
}
DERIVATIVE_RULES.update(STOCK_RULES)


class LayerRules:
    """Holds an extension's rule for each stock layer, as the engine binds them to operations.

    Args:
        rules: The extension's rule for each of `STOCK_RULES`.
        sees_modules: The extension expects a call for each module that it has a rule for.
    """

    def __init__(self, rules: Sequence[ModuleExtension | None], sees_modules: bool) -> None:
        self._derivatives: dict[type[nn.Module], OperationDerivatives] = {}
        self._replaced = set()
        for (layer, stock), rule in zip(STOCK_RULES.items(), rules):
            if isinstance(rule, DerivativeRule) and rule.serves_operations_of(layer):
                self._derivatives[layer] = rule.derivatives
                if not sees_modules:
                    self._replaced.add(layer)
            elif rule is not None:  # It needs a module, which a functional call does not have.
                self._derivatives[layer] = stock.derivatives
        self.key: Hashable = tuple(map(self._derivatives.get, STOCK_RULES))

    @staticmethod
    def of(extension: BackpropExtension) -> LayerRules:
        rules = list(map(extension.get_module_extension, STOCK_RULES))
        sees_modules = overrides(extension, BackpropExtension, "__call__")
        if not sees_modules and rules == list(STOCK_RULES.values()):
            return _STOCK_LAYER_RULES
        return LayerRules(rules, sees_modules)

    def derivatives_for(self, op: Operation, layouts: OutputLayouts) -> OperationDerivatives | None:
        for family in _FAMILIES:
            if op.kind in family.kinds and (layer := family.layer_of(op, layouts)):
                return self._derivatives.get(layer)
        return None

    def replace_rule_for(self, call: Call) -> bool:
        return type(call.module) in self._replaced


_STOCK_LAYER_RULES = LayerRules(list(STOCK_RULES.values()), sees_modules=False)
