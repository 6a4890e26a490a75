"""Define the rule of one extension for one type of module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from bpext.core.forms import Form, add_uses
from bpext.core.recording.binding import binding_of
from bpext.errors import RuleError, UsageError


class ModuleExtension:
    """Computes a module's results, and backpropagates the extension's information.

    For each name in `params`, a subclass has a method of that name. It is called, as
    `backpropagate` is, with `(ext, module, g_inp, g_out, bpQuantities)`, and what it returns
    becomes `param.<savefield>`. Meanwhile `module.input0`, `module.input1`, ... and
    `module.output` can be read. All tensors have the samples on axis 0.

    Attributes:
        gives_forms: The methods return a `Form` of per-sample gradients, and not the result.
        optional: The rule is for ordinary, batch-first calls only. Autograd serves the others.
        reads_input_grads: Whether `g_inp` is worth computing.
    """

    gives_forms = False
    optional = False
    reads_input_grads = True
    params: Sequence[str] = ()

    def __init__(self, params: Sequence[str] | None = None) -> None:
        self.params = list(params or [])
        for name in self.params:
            if not callable(getattr(self, name, None)):
                raise NotImplementedError(
                    f"{type(self).__name__} lists the parameter '{name}', but has no method of "
                    f"that name. Define `{name}(self, ext, module, g_inp, g_out, bpQuantities)`."
                )

    @property
    def name(self) -> str:
        """Return what messages call the rule."""
        return type(self).__name__

    @property
    def propagates(self) -> bool:
        """Tell whether the rule backpropagates. If not, the module's own nodes do."""
        return type(self).backpropagate is not ModuleExtension.backpropagate

    def serves_operations_of(self, module: type[nn.Module]) -> bool:
        """Tell whether the rule is bound to such a layer's operations, and needs no module."""
        return False

    def parameters_of(self, module: nn.Module) -> list[Any]:
        """List the parameters that the rule computes. Any others are served through autograd."""
        return [getattr(module, name, None) for name in self.params]

    def parameter_result(
        self, name: str, ext: Any, module: Any, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        """Compute the result of the parameter `name`, by the method of that name."""
        return getattr(self, name)(ext, module, g_inp, g_out, bpQuantities)

    def backpropagate(
        self, ext: Any, module: Any, g_inp: Any, g_out: Any, bpQuantities: Any
    ) -> Any:
        """Turn the quantity at the module's output into that at its input.

        For a module with several tensors as inputs, return a tuple with one quantity for each.
        """
        raise NotImplementedError(f"{self.name} does not backpropagate.")

    def check_hyperparameters_module_extension(
        self, ext: Any, module: Any, g_inp: Any, g_out: Any
    ) -> None:
        """Raise if the rule does not suit this module's options."""

    def __call__(self, extension: Any, module: nn.Module, g_inp: Any, g_out: Any) -> None:
        self.check_hyperparameters_module_extension(extension, module, g_inp, g_out)
        binding, store = binding_of(module), extension.saved_quantities
        if binding is None:
            raise UsageError(f"{self.name} can only run inside a `backpack` block's backward pass.")
        quantity = None
        if extension.expects_backpropagation_quantities():
            quantity = store.retrieve_quantity(binding.output_key, True)
            if quantity is None and not binding.starts:
                raise UsageError(
                    f"No quantity of {type(extension).__name__} has reached "
                    f"{type(module).__name__}. Extend the loss module, and give the extension a "
                    "rule for it."
                )
        arguments = extension, module, g_inp, g_out, quantity
        names: dict[nn.Parameter, list[str]] = {}  # One parameter may go by several.
        for name in self.params:
            parameter = getattr(module, name, None)
            if parameter is not None and binding.wants(parameter):
                names.setdefault(parameter, []).append(name)
        for parameter, aliases in names.items():
            uses = [self.parameter_result(name, *arguments) for name in aliases]
            are_forms = isinstance(uses[0], Form)
            binding.deliver(
                parameter, add_uses(uses) if are_forms else extension.merged(aliases[0], uses)
            )
        if binding.input_keys:
            result = self.backpropagate(*arguments)
            results = self._by_input(result, quantity, *binding.input_places)
            for key, one in zip(binding.input_keys, results):
                if one is not None or result is None:
                    store.save_quantity(key, one, extension.accumulate_backpropagated_quantities)

    def _by_input(self, result: Any, given: Any, places: list[int], count: int) -> list[Any]:
        """Return the quantity for each of the module's `count` tensors that needs one."""
        is_split = type(result) is tuple and result is not given and len(result) == count > 1
        if is_split and (type(given) is not tuple or all(type(x) is tuple for x in result)):
            return [result[place] for place in places]
        if places != [0] and result is not given:  # A sum hands on what it was given.
            raise RuleError(
                f"{self.name}.backpropagate returned one quantity, but input {places[-1]} of the "
                f"module needs its own. Return a tuple with one for each of the {count} tensors."
            )
        return [result] * len(places)
