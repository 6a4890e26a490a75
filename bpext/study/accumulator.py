"""Merge the results of backward passes in a loop that someone else owns."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from bpext.extensions.firstorder.sample_sums import SampleSums, file_sums, filed, gradient_norms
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

    #: There is none between steps, so that a model which holds its meter can be pickled.
    _merge: Merge | None = None
    _block: AbstractContextManager[None] | None = None

    def __init__(
        self,
        model: nn.Module,
        *extensions: BackpropExtension,
        group: distributed.ProcessGroup | None = None,
    ) -> None:
        self.model, self.extensions = unwrapped(model, "Accumulator"), extensions
        merge_rules(extensions, "Accumulator")
        self._ranks = Ranks(group, model)
        if not extensions:
            raise UsageError("Accumulator needs extensions after the model, such as Variance().")
        if not passes.is_extended(self.model):
            extend(model)

    @property
    def samples(self) -> int:
        """The number of samples that this rank has added since the last `finish` or `reset`."""
        return 0 if self._merge is None else self._merge.samples

    def reset(self) -> None:
        """Drop the micro-batches so far, as for a step that is abandoned."""
        self._require_closed("reset")
        self._merge = None

    def __enter__(self) -> None:
        self._require_closed("with")
        block = self._step().collecting()
        block.__enter__()
        self._block = block

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        block, self._block = self._block, None
        assert block is not None
        block.__exit__(kind, error, traceback)

    def finish(self) -> None:
        """Put the merged results on the parameters, and begin the next step."""
        self._require_closed("finish")
        merge, self._merge = self._step(), None
        merge.finish(1 / self._ranks.size)

    def _step(self) -> Merge:
        if self._merge is None:
            parameters = sharded.named_parameters(self.model)
            self._merge = Merge(self.model, self.extensions, self._ranks, parameters)
        return self._merge

    def _require_closed(self, action: str) -> None:
        if self._block is not None:
            raise UsageError(
                f"`{action}` came inside a block of the same Accumulator. End it first."
            )


class Merge:
    """The merge of one step's micro-batches, for these parameters of an extended model."""

    def __init__(
        self,
        model: nn.Module,
        extensions: Sequence[BackpropExtension],
        ranks: Ranks,
        parameters: dict[str, nn.Parameter],
    ) -> None:
        self.model, self.extensions = model, distinct(extensions)
        self.ranks, self.parameters = ranks, parameters
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.is_sharded = any(map(sharded.is_sharded, parameters.values()))
        self.rules = merge_rules(extensions, "Accumulator")
        #: The second is this rank's part of what has been merged over the ranks already.
        self.tally, self.shards = Tally(self.rules), Tally(self.rules)
        self.model_calls: weakref.WeakSet[object] = weakref.WeakSet()
        self.sums: SampleSums | None = None
        #: An error has struck in the middle of a merge, which works in place.
        self._is_torn = False

    @property
    def samples(self) -> int:
        return self.tally.samples

    @contextmanager
    def collecting(
        self, factor: float = 1.0, failures: list[Exception] | None = None
    ) -> Iterator[None]:
        """Add the passes of a block once it has ended well, as if for `factor` times their losses.

        Given `failures`, the errors of passes go into that list, and the passes run to their end.
        """
        found = _Block(self, factor)
        block = backpack(*found.stacking, *found.others)
        block._watcher, block._failures = found, failures
        with ExitStack() as stack, block:
            for extension in block.exts:
                stack.callback(setattr, extension, "accumulating", extension.accumulating)
                extension.accumulating = True
            yield
        found.report_omissions()
        was_torn, self._is_torn = self._is_torn, True
        self.tally.absorb(found.tally)
        self.shards.absorb(found.shards)
        self._is_torn = was_torn
        self.model_calls |= found.model_calls
        self.sums = found.sums

    def finish(self, factor: float, sets_grad: bool = False) -> None:
        """Put the results of `factor` times the sum of all ranks' losses on the parameters.

        `sets_grad` says that the caller has put the gradient of that loss in `.grad`.
        """
        ranks, rules, parameters = self.ranks, self.rules, self.parameters
        with ranks.together():
            if self._is_torn:
                raise UsageError(
                    "An earlier error struck while a micro-batch was being merged, so this step "
                    "has no results. The Accumulator is ready for the next one."
                )
        ranks.require_same("extensions or parameters", (described(rules), list(parameters)))
        if all(ranks.gather(self.tally.is_empty())):
            raise UsageError(
                "The Accumulator has seen no backward pass through the model since the last "
                "`finish`. Call `backward` inside `with meter:`, and `finish` once for each step."
            )
        total = ranks.merged(self.tally, parameters)
        results = total.finish(parameters, factor)
        results |= sharded.like_parameters(self.shards.finish(parameters, factor), parameters)
        if "batch_l2" in rules:
            sums = self.sums or SampleSums()
            if sets_grad:
                sums = SampleSums(apart=sums.apart, obstacle=sums.obstacle)
            sums = sums_over_ranks(ranks, sums, parameters, factor)
            if sets_grad:
                sums = dataclasses.replace(sums, norms=gradient_norms(parameters.values()))
            file_sums(self.model, sums)
        write_results(parameters, rules, results)
        merged = rules if sets_grad or ranks.group is not None else ()
        passes.file_results(self.model, total.samples, merged)


class _Block:
    """The watcher of one block's passes, which holds their results until the block has ended."""

    def __init__(self, merge: Merge, factor: float) -> None:
        self.merge, self.factor, self.parameters = merge, factor, merge.parameters
        # Small parameters' results are merged in the stacks that they are computed in.
        kinds = () if merge.is_sharded else _STACKING
        self.stacking: list[Any] = [copy.copy(x) for x in merge.extensions if type(x) in kinds]
        self.others = [x for x in merge.extensions if type(x) not in kinds]
        # Results can be merged in place unless another statistic may hand out the same tensors.
        self.owned = [] if self.others else list(merge.rules)
        self.tally, self.shards, self.sums = Tally(merge.rules), Tally(merge.rules), merge.sums
        #: The shards of the running pass, and all ranks' number of samples in it.
        self._parts: tuple[Results, int] = {}, 0
        self.model_calls: weakref.WeakSet[object] = weakref.WeakSet()
        self._was_aside = self._was_unrecorded = False

    def report_omissions(self) -> None:
        if self.tally.is_empty() and (self._was_aside or self._was_unrecorded):
            raise UsageError(
                "No backward pass in this block of the Accumulator gave results. Create it before "
                "the forward pass. `autograd.grad` counts only if it is for the parameters and "
                "frees the graph."
            )
        if self._was_unrecorded:
            warn(
                OutsideGradientWarning,
                "A backward pass has reached the parameters without going through a recorded call "
                "of the model, so the Accumulator's results leave it out.",
            )

    def admits(self, request: Request, survey: Survey, is_innermost: bool) -> bool:
        own = self.merge.names.keys()
        is_for_others = bool(request.inputs) and own.isdisjoint(map(id, request.inputs))
        # Such a pass is a part of the loss, as for a gradient penalty, or only looks at it.
        is_aside = is_for_others or (request.keep_graph and not request.accumulate)
        # A reentrant checkpoint hides the parameters, which the pass itself will say.
        reaches = self.merge.model in survey.roots or not own.isdisjoint(survey.leaf_places)
        if is_aside or not reaches:
            self._was_aside |= reaches
            return False
        if not is_innermost:
            raise UsageError(
                "A block was opened inside that of an Accumulator, and replaces it, so this pass "
                "would be missing from its results. Give the Accumulator all the extensions."
            )
        calls = (*survey.model_calls, *survey.compiled_calls)
        if any(call in self.model_calls or call in self.merge.model_calls for call in calls):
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
        ranks, rules, chosen = self.merge.ranks, self.tally.rules, set(map(id, parameters))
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
        samples = passes.batch_size(report, self.merge.model)
        self.tally.add(results, samples, self.factor, self.owned)
        if self._parts[0]:
            self.shards.add(*self._parts)
        self.model_calls.update([*survey.model_calls, *survey.compiled_calls])
        if "batch_l2" in self.tally.rules:
            latest = filed.pop(survey.roots[0], SampleSums()).times(self.factor)
            self.sums = latest if self.sums is None else self.sums.followed_by(latest)

    def _stacks(self) -> Results:
        """Take the results that the pass has left in stacks, and not on their parameters."""
        results: Results = {}
        for extension in self.stacking:
            field, rule = extension.savefield, self.tally.rules[extension.savefield]
            while extension.stacks:
                parameters, stack = extension.stacks.pop()
                names = tuple(map(self.merge.names.get, map(id, parameters)))
                if None in names:  # The pass went through another extended model too.
                    parts = zip(names, rule.unstacked(stack))  # type: ignore[attr-defined]
                    results |= {(field, name): part for name, part in parts if name is not None}
                else:
                    results[field, names] = stack
        return results
