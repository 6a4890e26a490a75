"""The running merge of results over batches or ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from bpext.errors import UnsupportedError, UsageError
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.extensions.merging import MergeRule, Part

#: Results by the attribute that holds them and the name of their parameter.
Results = dict[tuple[str, str], Any]


def merge_rules(extensions: Sequence[BackpropExtension], caller: str) -> dict[str, MergeRule]:
    """The rule for each extension's attribute. Raise if one has none."""
    check_extensions(extensions, caller)
    rules = {}
    for extension in {id(extension): extension for extension in extensions}.values():
        who, rule = type(extension).__name__, extension.merge_rule()
        if extension.savefield in rules:
            raise UsageError(
                f"Two of the extensions write `{extension.savefield}`. Give {caller} one of them."
            )
        if extension.get_subsampling() is not None:
            raise UnsupportedError(
                f"{caller} cannot merge {who} with `subsampling`, whose indices refer to one "
                "batch. Leave it out, and pass only the samples that you want."
            )
        if rule is None:
            raise UnsupportedError(
                f"{caller} cannot merge `{extension.savefield}`: {who} has no merge rule, as its "
                "result for all samples need not follow from those for the parts. Run it on one "
                "batch with `backpack`, or define `merge_rule` if the extension is your own."
            )
        if not isinstance(rule, MergeRule):
            raise UsageError(
                f"{who}.merge_rule must return a MergeRule, such as Summed(power=2), not {rule!r}."
            )
        if rule.obstacle is not None:
            raise UnsupportedError(f"{caller} cannot merge {who}: {rule.obstacle}")
        rules[extension.savefield] = rule
    return rules


def read_results(parameters: Mapping[str, Tensor], fields: Iterable[str]) -> Results:
    return {
        (field, name): result
        for field in fields
        for name, parameter in parameters.items()
        if (result := getattr(parameter, field, None)) is not None
    }


def write_results(
    parameters: Mapping[str, Tensor], fields: Iterable[str], results: Results
) -> None:
    """Make `results` the only ones under these attributes."""
    for field in fields:
        for name, parameter in parameters.items():
            if (field, name) in results:
                setattr(parameter, field, results[field, name])
            elif field == "grad":
                parameter.grad = None
            else:
                parameter.__dict__.pop(field, None)


class Tally:
    """Merges the results of one group of samples after another, in order."""

    def __init__(self, rules: Mapping[str, MergeRule]) -> None:
        self.rules = rules
        self.samples = 0
        self._parts: dict[tuple[str, str], list[Part]] = {}

    def add(self, results: Results, samples: int) -> None:
        """Take over `results`. A parameter that they lack took no part in these samples."""
        for key in self._parts | results:
            rule, parts = self.rules[key[0]], self._parts.setdefault(key, [])
            if key in results:
                if not parts and self.samples:
                    parts.append(Part(rule.absent(results[key], self.samples), self.samples))
                parts.append(Part(results[key], samples))
            elif samples:
                parts.append(Part(rule.absent(parts[-1].result, samples), samples))
            if len(parts) > 1 and not rule.grows:
                parts[:] = [Part(rule.merge(parts), self.samples + samples)]
        self.samples += samples

    def take(self, factor: float = 1) -> Results:
        """Hand over the merged results for `factor` times the summed loss, and forget the parts."""
        results = {}
        for key in list(self._parts):
            rule = self.rules[key[0]]
            result = rule.merge(self._parts.pop(key))
            results[key] = result if factor == 1 else rule.rescale(result, factor)
        return results

    def finish(self, parameters: Mapping[str, Tensor], factor: float = 1) -> Results:
        """Like `take`, in the form that the parameters are to hold."""
        return {
            (field, name): self.rules[field].finish(result, parameters[name])
            for (field, name), result in self.take(factor).items()
        }
