"""The running merge of results over batches or ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from bpext.context import distinct
from bpext.errors import UnsupportedError, UsageError
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.extensions.merging import BulkRule, Concatenated, MergeRule, Part, are_wide

#: The attribute that holds a result, and the name of its parameter. For a `BulkRule`, a `Tally`
#: also takes a tuple of L names, with their results [L, ...].
Key = tuple[str, Any]
Results = dict[Key, Any]


def merge_rules(extensions: Sequence[BackpropExtension], caller: str) -> dict[str, MergeRule]:
    """Find the rule for each extension's attribute. Raise if one has none."""
    check_extensions(extensions, caller)
    rules = {}
    for extension in distinct(extensions):
        who, rule = type(extension).__name__, extension.merge_rule()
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


def described(rules: Mapping[str, MergeRule]) -> dict[str, Any]:
    """Give the rules' options, which must be the same on all ranks."""
    return {field: rule.options for field, rule in rules.items()}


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


def pop_results(parameters: Mapping[str, Tensor], fields: Iterable[str]) -> Results:
    return {
        (field, name): result
        for field in fields
        for name, parameter in parameters.items()
        if (result := parameter.__dict__.pop(field, None)) is not None
    }


class Tally:
    """The merged results of the groups of samples so far, in their order."""

    def __init__(self, rules: Mapping[str, MergeRule]) -> None:
        self.rules = rules
        self.samples = 0
        #: For each attribute, parts that hold `Results`. Only a rule that grows has several.
        self._parts: dict[str, list[Part]] = {}
        #: The attributes whose tensors were made here, and so may be overwritten.
        self._owned: set[str] = set()

    def is_empty(self) -> bool:
        return not self._parts

    def add(
        self, results: Results, samples: int, factor: float = 1, owned: Iterable[str] = ()
    ) -> None:
        """Take over `results`, for `factor` times their loss.

        A parameter that they lack took no part in these samples. Nothing else refers to the
        tensors of the attributes that are `owned`.
        """
        other = Tally(self.rules)
        for field, rule in self.rules.items():
            own = {key: result for key, result in results.items() if key[0] == field}
            if factor != 1 or not (rule.grows or are_wide(own.values())):
                own = {key: rule.rescale(result, factor) for key, result in own.items()}
            other._parts[field] = [Part(own, samples)]
        other.samples, other._owned = samples, set(owned)
        self.absorb(other)

    def absorb(self, other: Tally) -> None:
        """Take over all that `other` holds. Results of no samples count only if there are none."""
        if not self.samples and other._parts:
            self._parts, self._owned = other._parts, other._owned
        elif other.samples:
            for field, later in other._parts.items():
                parts = self._parts[field]
                parts += later
                if not self.rules[field].grows:
                    parts[:] = [Part(self._merged(field, parts), self.samples + other.samples)]
        self.samples += other.samples

    def _merged(self, field: str, parts: list[Part]) -> Results:
        rule = self.rules[field]
        keys, (earlier, later) = _aligned(rule, parts)
        are_dense = keys and are_wide(earlier.result + later.result)
        if not (isinstance(rule, BulkRule) and rule.has_shortcuts() and are_dense):
            self._owned.discard(field)
            pairs = zip(keys, earlier.result, later.result)
            return {
                k: rule.merge([Part(a, earlier.samples), Part(b, later.samples)])
                for k, a, b in pairs
            }
        merged = rule.merge_each(earlier, later, in_place=field in self._owned)
        self._owned.add(field)
        return dict(zip(keys, merged))

    def take(self, factor: float = 1) -> Results:
        """Hand over the merged results for `factor` times the summed loss, and forget the parts.

        Results that follow no power of the loss stay as they are.
        """
        results: Results = {}
        for field in list(self._parts):
            rule = self.rules[field]
            keys, parts = _aligned(rule, self._parts.pop(field))
            is_rescaled = factor != 1 and rule.power is not None
            # The rules that grow and take stacks have one number for each sample.
            rule_for_stacks = Concatenated(rule.power, axis=1) if rule.grows else rule
            for key in keys:  # Memory is freed parameter by parameter.
                is_stack = type(key[1]) is tuple
                own = [Part(found.pop(0), samples) for found, samples in parts]
                result = (rule_for_stacks if is_stack else rule).merge(own)
                result = rule.rescale(result, factor) if is_rescaled else result
                results.update(_unstacked(rule, key, result) if is_stack else [(key, result)])
        return results

    def finish(self, parameters: Mapping[str, Tensor], factor: float = 1) -> Results:
        """Hand over what `take` does, in the form that the parameters are to hold."""
        return {
            (field, name): self.rules[field].finish(result, parameters[name])
            for (field, name), result in self.take(factor).items()
        }


def _aligned(rule: MergeRule, parts: list[Part]) -> tuple[list[Key], list[Part]]:
    """List all keys of the parts, and make parts that have a result for each."""
    likes: Results = {}
    common = set(parts[0].result).intersection(*[part.result for part in parts[1:]])
    for own, _ in parts:
        # Parameters may be stacked with other ones from pass to pass.
        for key in [key for key in own if key not in common]:
            own.update(_unstacked(rule, key, own.pop(key)))
        likes |= own
    return list(likes), [
        Part([own[k] if k in own else rule.absent(likes[k], samples) for k in likes], samples)
        for own, samples in parts
    ]


def _unstacked(rule: Any, key: Key, result: Any) -> Iterable[tuple[Key, Any]]:
    field, names = key
    if type(names) is not tuple:
        return [(key, result)]
    return zip([(field, name) for name in names], rule.unstacked(result))
