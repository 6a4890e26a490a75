"""Run extensions over a whole data set, batch by batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bpext.core.torch_api import eagerly
from bpext.errors import UsageError
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.firstorder.sample_sums import file_sums, sums_of
from bpext.extensions.merging import Summed
from bpext.instrument import temporarily_extended
from bpext.study import passes
from bpext.study.accumulator import Accumulator
from bpext.study.batches import pairs, progress_bar, require_batch
from bpext.study.normalizers import Stated
from bpext.study.ranks import Ranks
from bpext.study.setting import Setting, trainable
from bpext.study.tally import Tally, described, merge_rules, read_results, write_results


def accumulate(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor] | None,
    batches: Iterable[Any],
    *extensions: BackpropExtension,
    group: distributed.ProcessGroup | None = None,
    progress: bool = True,
    unpack: Callable[[Any], tuple[Any, Any]] | None = None,
    forward: Callable[[nn.Module, Any], Any] | None = None,
    normalizer: Stated = None,
) -> Tensor:
    """Set `.grad` and the extensions' results to those of one pass over all the batches.

    Earlier gradients and results are replaced. If the run fails or is interrupted, they stay.

    Args:
        model: The model. One that is not extended is extended for this call.
        loss: One of torch's losses, as a module or from `torch.nn.functional`. Or any function of
            (outputs, targets), with `normalizer`. Or `None` for a Hugging Face model's own.
        batches: Any iterable of (inputs, targets). Inputs in a tuple or a list are positional
            arguments, and those in a mapping are keywords. A mapping with `labels` is a batch too.
        *extensions: Instances of extensions that have a merge rule.
        group: Merge over the batches of all these ranks, each of which must make this call.
        progress: Show a bar during a long run, if tqdm is installed.
        unpack: A function from a batch in any other format to (inputs, targets).
        forward: A function of (model, inputs) that returns the loss's first argument.
        normalizer: What a loss of your own divides by: "sum" for nothing, "samples", or a
            function of (inputs, targets) that returns the number.

    Returns:
        The loss over all the data, detached.
    """
    ranks = Ranks(group, model)
    with ranks.together():
        run = _Run(extensions, model, loss, batches, group, unpack, forward, normalizer)
    ranks.require_same("extensions, parameters or losses", run.signature())
    parameters = run.parameters
    with run.prepared():
        meter = Accumulator(run.model, *extensions, group=group) if extensions else None
        if meter is not None:
            meter._follow(parameters)  # Those of the loss, too.
        if run.needs_total_first:
            with ranks.together():
                count = run.count_ahead()
            run.total = sum(ranks.gather(count)) or None
        with ranks.together(), progress_bar(batches, progress and not ranks.rank) as advance:
            for inputs, targets in pairs(batches, unpack, run.device):
                run.add_batch(inputs, targets, meter)
                advance()
        seen, count, value = map(sum, zip(*ranks.gather((run.seen, run.count, run.value))))
        divisor = run.divisor(seen, count)
        factor = 1 if run.total else 1 / divisor
        grads = ranks.merged(run.grads, parameters).finish(parameters, factor)
        write_results(parameters, ["grad"], grads)
        if meter is not None:
            meter._finish(factor, sets_grad=True)
    first = next(iter(parameters.values()))
    return first.new_tensor(value / divisor, dtype=torch.promote_types(first.dtype, torch.float32))


class _Gradient(Summed):
    """The rule for `.grad`, which is sparse for some embeddings."""

    def finish(self, result: Tensor, parameter: Tensor) -> Tensor:
        result = result.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)
        if result.is_sparse or result.stride() == parameter.stride():
            return result
        # Fused optimisers and DDP rely on a gradient being laid out like its parameter.
        return torch.empty_like(parameter, dtype=result.dtype).copy_(result)


class _Run(Setting):
    """This rank's part of one call of `accumulate`.

    Attributes:
        seen: The number of batches so far.
        count: The sum of the batches' normalisers so far.
        value: The sum of the loss's terms so far.
        total: All ranks' final `count`, if it was found ahead. Each pass then runs with its final
            factor; otherwise the results are those for the plain sum until the end.
    """

    def __init__(self, extensions: Sequence[BackpropExtension], *setting: Any) -> None:
        super().__init__(*setting)
        self.extensions = extensions
        self.rules = merge_rules(extensions, "accumulate")
        self.grads = Tally({"grad": _Gradient(power=1)})
        self.nonlinear = [field for field, rule in self.rules.items() if rule.power is None]
        self.needs_total_first = self.normalizer.averages and bool(self.nonlinear)
        both = nn.ModuleList(x for x in (self.model, self.loss) if isinstance(x, nn.Module))
        self._all_parameters, self.parameters = dict(both.named_parameters()), trainable(both)
        devices = {parameter.device for parameter in self._all_parameters.values()}
        self.device = devices.pop() if len(devices) == 1 else None
        self.seen, self.samples, self.count, self.value = 0, 0, 0.0, 0.0
        self.total: float | None = None

    def signature(self) -> object:
        """Describe what must be the same on all ranks."""
        shapes = [(name, parameter.shape) for name, parameter in self.parameters.items()]
        return described(self.rules), shapes, self.normalizer.averages

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Set the model up for the passes. If the block fails, put back what it held."""
        fields = ["grad", *self.rules]
        earlier = read_results(self._all_parameters, fields)
        earlier_sums = sums_of(self.parameters.values())
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(eagerly())
            needed: list[object] = [self.model] if self.extensions else []
            if any(one.expects_backpropagation_quantities() for one in self.extensions):
                needed.append(self.loss)
            for module in needed:
                if isinstance(module, nn.Module) and not passes.is_extended(module):
                    stack.enter_context(temporarily_extended(module, passing=False))
            try:
                yield
            except BaseException:
                write_results(self._all_parameters, fields, earlier)
                file_sums(self.model, earlier_sums)
                raise

    def count_ahead(self) -> float:
        """Read the batches once, for the sum of their normalisers."""
        if isinstance(self.batches, Iterator):
            raise UsageError(
                f"`{self.nonlinear[0]}` depends on the mean's divisor before the first pass, so "
                "the batches are read twice, which an iterator does not allow. Pass a list or a "
                'DataLoader, or use a loss with reduction="sum".'
            )
        # A loader that shuffles and drops samples must drop the same ones in both readings.
        with torch.random.fork_rng(devices=[]):
            return sum(self.normalizer(*pair) for pair in pairs(self.batches, self.unpack, None))

    def add_batch(self, inputs: Any, targets: Any, meter: Accumulator | None) -> None:
        if not self.seen:
            self.warn_of_batch_statistics()
        count = self.normalizer(inputs, targets)
        loss, to_sum = self.normalizer.for_batch(count)
        _, value = self.run(loss, inputs, targets)
        if self.total and to_sum:
            root, factor = value * (to_sum / self.total), 1.0
        else:
            root, factor = value, to_sum
        # Unlike `backward`, this stirs neither `.grad` nor the hooks of DDP or of an optimiser.
        with meter._weighted(factor) if meter else nullcontext():
            grads = torch.autograd.grad(root, list(self.parameters.values()), allow_unused=True)
        if meter is not None:
            require_batch(inputs, meter.samples - self.samples)
            self.normalizer.check_samples(count, meter.samples - self.samples)
            self.samples = meter.samples
        found = zip(self.parameters, grads)
        self.grads.add({("grad", name): x for name, x in found if x is not None}, 1, factor)
        self.seen += 1
        self.count += count
        if to_sum:  # The mean of a wholly masked batch is NaN.
            self.value += to_sum * value.item()

    def divisor(self, batches: int, count: float) -> float:
        """Find what one pass would divide by, given all ranks' batches and their `count`."""
        if self.needs_total_first and not math.isclose(self.total or 0, count, rel_tol=1e-9):
            raise UsageError(
                f"`{self.nonlinear[0]}` needs two readings of the batches, but the first had "
                f"{self.total or 0:g} terms and the second {count:g}. Pass batches that repeat, or "
                'use a loss with reduction="sum".'
            )
        if not batches:
            raise UsageError(
                "accumulate got no samples: `batches` is empty, or an iterator that is used up."
            )
        return self.divisor_for(count)
