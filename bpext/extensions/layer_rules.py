"""The rules that all built-in extensions share, and the ways to add to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from bpext.core.derivatives import normalization
from bpext.core.derivatives.basederivatives import BaseDerivatives
from bpext.core.derivatives.convnd import ConvNDDerivatives
from bpext.core.derivatives.embedding import EmbeddingDerivatives
from bpext.core.derivatives.linear import LinearDerivatives
from bpext.core.forms import Dense
from bpext.core.forms.base import widen
from bpext.core.recording.binding import binding_of
from bpext.errors import RuleError
from bpext.extensions.mat_to_mat_jac_base import MatToJacMat
from bpext.extensions.module_extension import ModuleExtension

ModuleTypes = type[nn.Module] | Sequence[type[nn.Module]]
Sampler = TypeVar("Sampler", bound=Callable[..., Mapping[Any, Tensor]])


class DerivativeRule(MatToJacMat):
    """Serves any built-in extension with the forms that a derivative object gives."""

    gives_forms = True

    def __init__(
        self, derivatives: Any, params: Sequence[str] = (), optional: bool = False
    ) -> None:
        super().__init__(derivatives)
        self.params, self.optional = list(params), optional

    @property
    def name(self) -> str:
        return type(self.derivatives).__name__

    @property
    def propagates(self) -> bool:
        return bool(self.derivatives.has_own_jacobian())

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
        """Those of descendants too, if the module has none of its own."""
        return list(module.parameters(recurse=False)) or list(module.parameters())

    def __call__(self, extension: Any, module: nn.Module, g_inp: Any, g_out: Any) -> None:
        binding = binding_of(module)
        assert binding is not None
        count = len(binding.call.args or ()) or len(binding.call.kwargs)
        activations = [getattr(module, f"input{index}") for index in range(count)]
        backprops = g_out[0]
        if binding.call.autocast is not None:  # Otherwise the two would differ in dtype.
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
        DERIVATIVE_RULES[module_type] = DerivativeRule(derivatives, params)
        GRAD_SAMPLERS.pop(module_type, None)


def register_grad_sampler(module_types: ModuleTypes) -> Callable[[Sampler], Sampler]:
    """Register `sampler(module, activations, backprops)` for all first-order extensions.

    `activations` lists the module's positional inputs and `backprops` is the gradient at its
    output, both with the samples on axis 0. The sampler returns `{parameter: [N, *shape]}`.
    """
    types = _module_types(module_types, "register_grad_sampler")

    def register(sampler: Sampler) -> Sampler:
        GRAD_SAMPLERS.update(dict.fromkeys(types, GradSamplerRule(sampler)))
        return sampler

    return register


def _stock(derivatives: BaseDerivatives, *types: type[nn.Module]) -> None:
    rule = DerivativeRule(derivatives, ["weight", "bias"], optional=True)
    DERIVATIVE_RULES.update(dict.fromkeys(types, rule))


_stock(LinearDerivatives(), nn.Linear)
_stock(ConvNDDerivatives(), nn.Conv1d, nn.Conv2d, nn.Conv3d)
_stock(ConvNDDerivatives(), nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_stock(EmbeddingDerivatives(), nn.Embedding)
_stock(normalization.LayerNormDerivatives(), nn.LayerNorm)
_stock(normalization.RMSNormDerivatives(), nn.RMSNorm)
_stock(normalization.GroupNormDerivatives(), nn.GroupNorm)
_stock(normalization.BatchNormNdDerivatives(), nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_stock(
    normalization.InstanceNormDerivatives(), nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
)
_stock(normalization.PReLUDerivatives(), nn.PReLU)
