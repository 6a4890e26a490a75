"""Merge the results of backward passes in a loop that someone else owns."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from torch import Tensor, distributed, nn

from bpext.context import backpack, distinct
from bpext.core.engine.report import reports
from bpext.core.engine.request import Request
from bpext.core.recording.survey import Survey
from bpext.errors import OutsideGradientWarning, UnsupportedError, UsageError, warn
from bpext.extensions import BatchL2Grad, SumGradSquared, Variance
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.firstorder import sample_sums
from bpext.extensions.firstorder.sample_sums import SampleSums
from bpext.instrument import extend, unwrapped
from bpext.study import passes, sharded
from bpext.study.rank_sums import sums_over_ranks
from bpext.study.ranks import Ranks
from bpext.study.tally import (
    Results,
    Tally,
    described,
    merge_rules,
    pop_results,
    read_results,
    write_results,
)

_STACKING = BatchL2Grad, SumGradSquared, Variance


class Accumulator:
    """Merge the results of the backward passes that run inside `with meter:` blocks.

    Each pass is a micro-batch with samples of its own. After `finish`, the parameters hold the
    results of one pass over the sum of their losses. `.grad` is left to autograd. A block that
    fails counts for nothing, and the step can go on.

    Args:
        model: The model, or its DistributedDataParallel wrapper. It is extended if it is not.
        *extensions: Instances of extensions that have a merge rule.
        group: Merge over these ranks, each of which must call `finish`. The results are those of
            the ranks' mean loss, whose gradient DDP puts in `.grad`. Clipped sums stay sums.
            A result that is shaped like a parameter of `fully_shard` is sharded like it, as soon
            as it is made.
    """

    #: If this is a list, the errors of passes go into it, and the passes run to their end.
    _failures: list[Exception] | None = None

    def __init__(
        self,
        model: nn.Module,
        *extensions: BackpropExtension,
        group: distributed.ProcessGroup | None = None,
    ) -> None:
        self.model, self.extensions = unwrapped(model, "Accumulator"), extensions
        self._rules, self._ranks = merge_rules(extensions, "Accumulator"), Ranks(group, model)
        if not extensions:
            raise UsageError("Accumulator needs extensions after the model, such as Variance().")
        if not passes.is_extended(self.model):
            extend(model)
        self._block: _Block | None = None
        self._factor = 1.0
        self.reset()

    @property
    def samples(self) -> int:
        """The number of samples that this rank has added since the last `finish` or `reset`."""
        return self._tally.samples

    def reset(self) -> None:
        """Drop the micro-batches so far, as for a step that is abandoned."""
        self._require_closed("reset")
        self._tally, self._passes = Tally(self._rules), 0
        #: This rank's part of what has been merged over the ranks already.
        self._shards = Tally(self._rules)
        self._parameters: dict[str, nn.Parameter] = {}
        #: By `id`. It stays empty if any parameter is sharded.
        self._names: dict[int, str] = {}
        #: A weak set during a step. Between steps a model that holds its meter can be pickled.
        self._model_calls: Collection[object] = ()
        self._sums: SampleSums | None = None
        #: An error has struck in the middle of a merge, which works in place.
        self._is_torn = False

    def __enter__(self) -> None:
        self._require_closed("with")
        if not self._parameters:
            self._follow(sharded.named_parameters(self.model))
        block = _Block(self)
        block.__enter__()
        self._block = block

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        block, self._block, self._factor = self._block, None, 1.0
        assert block is not None
        block.__exit__(kind, error, traceback)
        if kind is None:
            was_torn, self._is_torn = self._is_torn, True
            self._tally.absorb(block.tally)
            self._shards.absorb(block.shards)
            self._is_torn = was_torn
            self._passes += block.passes
            self._model_calls = weakref.WeakSet([*self._model_calls, *block.model_calls])
            self._sums = block.sums

    def finish(self) -> None:
        """Put the merged results on the parameters, and begin the next step."""
        self._finish(1 / self._ranks.size)

    def _follow(self, parameters: dict[str, nn.Parameter]) -> None:
        """Collect the results of these parameters in this step."""
        self._parameters = parameters
        if not any(map(sharded.is_sharded, parameters.values())):
            self._names = {id(parameter): name for name, parameter in parameters.items()}

    def _weighted(self, factor: float) -> Accumulator:
        """Let the next block count as if its loss were multiplied by `factor`."""
        self._factor = factor
        return self

    def _finish(self, factor: float, sets_grad: bool = False) -> None:
        """Finish with the results of `factor` times the sum of all ranks' losses.

        `sets_grad` says that the caller has put the gradient of that loss in `.grad`.
        """
        self._require_closed("finish")
        ranks, tally, shards, count = self._ranks, self._tally, self._shards, self._passes
        parameters = self._parameters or sharded.named_parameters(self.model)
        sums, is_torn = self._sums or SampleSums(), self._is_torn
        self.reset()
        with ranks.together():
            if is_torn:
                raise UsageError(
                    "An earlier error struck while a micro-batch was being merged, so this step "
                    "has no results. The Accumulator is ready for the next one."
                )
        ranks.require_same("extensions or parameters", (described(self._rules), list(parameters)))
        if not sum(ranks.gather(count)):
            raise UsageError(
                "The Accumulator has seen no backward pass through the model since the last "
                "`finish`. Call `backward` inside `with meter:`, and `finish` once for each step."
            )
        total = ranks.merged(tally, parameters)
        results = total.finish(parameters, factor)
        results |= sharded.like_parameters(shards.finish(parameters, factor), parameters)
        if "batch_l2" in self._rules and sets_grad:
            own = SampleSums(apart=sums.apart, obstacle=sums.obstacle)
            sums = sums_over_ranks(ranks, own, parameters, factor)
            norms = sample_sums.gradient_norms(parameters.values())
            sample_sums.file_sums(self.model, dataclasses.replace(sums, norms=norms))
        elif "batch_l2" in self._rules:
            sample_sums.file_sums(self.model, sums_over_ranks(ranks, sums, parameters, factor))
        write_results(parameters, self._rules, results)
        merged = self._rules if sets_grad or ranks.group is not None else ()
        passes.file_results(self.model, total.samples, merged)

    def _require_closed(self, action: str) -> None:
        if self._block is not None:
            raise UsageError(
                f"`{action}` came inside a block of the same Accumulator. End it first."
            )


class _Block(backpack):
    """One `with` block of an Accumulator. What it collects counts once it has ended well."""

    def __init__(self, meter: Accumulator) -> None:
        # Small parameters' results are merged in the stacks that they are computed in.
        self.stacking: list[Any] = []
        others = []
        for extension in distinct(meter.extensions):
            if type(extension) in _STACKING and meter._names:
                self.stacking.append(copy.copy(extension))
            else:
                others.append(extension)
        super().__init__(*self.stacking, *others)
        # Results can be merged in place unless another statistic may hand out the same tensors.
        self.owned = [] if others else [extension.savefield for extension in self.stacking]
        self.meter, self.factor, self.parameters = meter, meter._factor, meter._parameters
        self.tally, self.passes, self.sums = Tally(meter._rules), 0, meter._sums
        self.shards = Tally(meter._rules)
        #: The shards of the running pass, and all ranks' number of samples in it.
        self._parts: tuple[Results, int] = {}, 0
        self.model_calls: weakref.WeakSet[object] = weakref.WeakSet()
        self._was_aside = self._was_unrecorded = False
        self._stack = ExitStack()

    def __enter__(self) -> None:
        self._watcher, self._failures = self, self.meter._failures
        super().__enter__()
        for extension in self.exts:
            self._stack.callback(setattr, extension, "accumulating", extension.accumulating)
            extension.accumulating = True

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        self._watcher = None
        with self._stack:
            super().__exit__(kind, error, traceback)
        if kind is None and not self.passes and (self._was_aside or self._was_unrecorded):
            raise UsageError(
                "No backward pass in this block of the Accumulator gave results. Create it before "
                "the forward pass. `autograd.grad` counts only if it is for the parameters and "
                "frees the graph."
            )
        if kind is None and self._was_unrecorded:
            warn(
                OutsideGradientWarning,
                "A backward pass has reached the parameters without going through a recorded call "
                "of the model, so the Accumulator's results leave it out.",
            )

    def admits(self, request: Request, survey: Survey, is_innermost: bool) -> bool:
        own = set(map(id, self.parameters.values()))
        is_for_others = bool(request.inputs) and own.isdisjoint(map(id, request.inputs))
        # Such a pass is a part of the loss, as for a gradient penalty, or only looks at it.
        is_aside = is_for_others or (request.keep_graph and not request.accumulate)
        # A reentrant checkpoint hides the parameters, which the pass itself will say.
        reaches = self.meter.model in survey.roots or not own.isdisjoint(survey.leaf_places)
        if is_aside or not reaches:
            self._was_aside |= reaches
            return False
        if not is_innermost:
            raise UsageError(
                "A block was opened inside that of an Accumulator, and replaces it, so this pass "
                "would be missing from its results. Give the Accumulator all the extensions."
            )
        if any(
            model_call in self.model_calls or model_call in self.meter._model_calls
            for model_call in (*survey.model_calls, *survey.compiled_calls)
        ):
            raise UnsupportedError(
                "A second backward pass goes through one forward pass, but an Accumulator takes "
                "each for new samples. Add the losses, and call `backward` once."
            )
        pop_results(self.parameters, self.tally.rules)
        if request.create_graph:
            self.owned = []
        for extension in self.stacking:
            extension.stacks, extension.is_among_stock = [], bool(self.owned)
        self._parts = {}, 0
        return True

    def take_group(self, parameters: list[Tensor], samples: int) -> None:
        ranks, rules, chosen = self.meter._ranks, self.tally.rules, set(map(id, parameters))
        named = {name: p for name, p in self.parameters.items() if id(p) in chosen}
        if ranks.group is not None and sharded.fields_of(rules):
            keys, own = sharded.shardable(read_results(named, rules), rules, named), Tally(rules)
            own.add({key: vars(named[key[1]]).pop(key[0]) for key in keys}, samples, self.factor)
            parts, samples = sharded.merged_shards(ranks, own, named)
            self._parts = self._parts[0] | parts, samples

    def take(self, survey: Survey) -> None:
        report = reports[survey.roots[0]] if survey.roots else None
        # A group may have had no last result to wait for.
        if report is not None and self._parts[0]:
            self.take_group(list(self.parameters.values()), max(report.batch_sizes))
        results = pop_results(self.parameters, self.tally.rules) | self._stacks()
        if report is None or not (results or self._parts[0] or report.replaced_grad):
            self._was_unrecorded = True
            return
        self.tally.add(
            results, passes.batch_size(report, self.meter.model), self.factor, self.owned
        )
        if self._parts[0]:
            self.shards.add(*self._parts)
        self.passes += 1
        self.model_calls.update([*survey.model_calls, *survey.compiled_calls])
        if "batch_l2" in self.tally.rules:
            latest = sample_sums.filed.pop(survey.roots[0], SampleSums()).times(self.factor)
            self.sums = latest if self.sums is None else self.sums.followed_by(latest)

    def _stacks(self) -> Results:
        """Take the results that the pass has left in stacks, and not on their parameters."""
        results: Results = {}
        for extension in self.stacking:
            field, rule = extension.savefield, self.tally.rules[extension.savefield]
            while extension.stacks:
                parameters, stack = extension.stacks.pop()
                names = tuple(map(self.meter._names.get, map(id, parameters)))
                if None in names:  # The pass went through another extended model too.
                    parts = zip(names, rule.unstacked(stack))  # type: ignore[attr-defined]
                    results |= {(field, name): part for name, part in parts if name is not None}
                else:
                    results[field, names] = stack
        return results
