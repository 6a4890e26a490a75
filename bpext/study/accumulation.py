"""Run extensions over a whole data set, batch by batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bpext.core.curvature.functional import as_module
from bpext.core.recording.models import refuse_shards
from bpext.errors import BatchNormWarning, UnsupportedError, UsageError, listed, warn
from bpext.extensions.backprop_extension import BackpropExtension
from bpext.extensions.merging import Summed
from bpext.instrument import temporarily_extended
from bpext.study import passes
from bpext.study.accumulator import Accumulator, is_extended
from bpext.study.batches import call_model, pairs, progress_bar
from bpext.study.normalizers import Normalizer, Stated
from bpext.study.ranks import Ranks
from bpext.study.tally import Tally, described, merge_rules, read_results, write_results


def accumulate(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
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
            (outputs, targets), with `normalizer`.
        batches: Any iterable of (inputs, targets). Inputs in a tuple or a list are positional
            arguments, and those in a mapping are keywords.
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
    ranks = Ranks(group)
    with ranks.together():
        loss = as_module(loss) if normalizer is None else loss
        run = _Run(_local_model(model, group), loss, extensions, forward, normalizer)
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"batches must be an iterable of (inputs, targets), not {batches!r}.")
    ranks.require_same("extensions, parameters or losses", run.signature())
    parameters = run.parameters
    with run.prepared():
        meter = Accumulator(run.model, *extensions, group=group) if extensions else None
        if meter is not None:
            meter._follow(parameters)  # Those of the loss, too.
        if run.needs_total_first:
            with ranks.together():
                count = run.count_ahead(batches, unpack)
            run.total = sum(ranks.gather(count)) or None
        with ranks.together(), progress_bar(batches, progress and not ranks.rank) as advance:
            for inputs, targets in pairs(batches, unpack, run.device):
                run.add_batch(inputs, targets, meter)
                advance()
        seen, count, value = map(sum, zip(*ranks.gather((run.batches, run.count, run.value))))
        divisor = run.divisor(seen, count)
        factor = 1 if run.total else 1 / divisor
        grads = ranks.merged(run.grads, parameters).finish(parameters, factor)
        write_results(parameters, ["grad"], grads)
        if meter is not None:
            meter._finish(factor, sets_grad=True)
    first = next(iter(parameters.values()))
    return first.new_tensor(value / divisor, dtype=torch.promote_types(first.dtype, torch.float32))


def _local_model(model: nn.Module, group: distributed.ProcessGroup | None) -> nn.Module:
    """DDP's wrapper communicates in each call, and the ranks' numbers of batches may differ."""
    inner, wrapper = passes.innermost(model, "accumulate"), passes.data_parallel_in(model)
    if passes.data_parallel_in(inner) is not None:
        raise UnsupportedError(
            "A part of the model is wrapped in DistributedDataParallel, which would synchronise "
            "every batch. Pass a model that calls that part's `.module`."
        )
    if wrapper is not None and group is None and wrapper.process_group.size() > 1:
        raise UsageError(
            "accumulate got a DistributedDataParallel model but no group. Pass "
            "group=model.process_group for all ranks' data, or `model.module` for this rank's."
        )
    refuse_shards(inner, "accumulate")
    return inner


class _Gradient(Summed):
    """The rule for `.grad`, which is sparse for some embeddings."""

    def finish(self, result: Tensor, parameter: Tensor) -> Tensor:
        result = result.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)
        if result.is_sparse or result.stride() == parameter.stride():
            return result
        # Fused optimisers and DDP rely on a gradient being laid out like its parameter.
        return torch.empty_like(parameter, dtype=result.dtype).copy_(result)


class _Run:
    """This rank's part of one call of `accumulate`.

    Attributes:
        count: The sum of the batches' normalisers so far.
        value: The sum of the loss's terms so far.
        total: All ranks' final `count`, if it was found ahead. Each pass then runs with its final
            factor; otherwise the results are those for the plain sum until the end.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Any,
        extensions: Sequence[BackpropExtension],
        forward: Callable[[nn.Module, Any], Any] | None,
        normalizer: Stated,
    ) -> None:
        self.model, self.loss, self.extensions = model, loss, extensions
        self.forward = forward or call_model
        self.rules = merge_rules(extensions, "accumulate")
        self.grads = Tally({"grad": _Gradient(power=1)})
        self.normalizer = Normalizer(loss, normalizer, model.__dict__.get("_bpext_batch_dim", 0))
        self.nonlinear = [field for field, rule in self.rules.items() if rule.power is None]
        self.needs_total_first = self.normalizer.averages and bool(self.nonlinear)
        both = nn.ModuleList([model, loss] if isinstance(loss, nn.Module) else [model])
        self._all_parameters = dict(both.named_parameters())
        self.parameters = {n: p for n, p in self._all_parameters.items() if p.requires_grad}
        if not self.parameters:
            raise UsageError("No parameter of the model requires grad. Unfreeze those to study.")
        devices = {parameter.device for parameter in self._all_parameters.values()}
        self.device = devices.pop() if len(devices) == 1 else None
        self.batches, self.samples, self.count, self.value = 0, 0, 0.0, 0.0
        self.total: float | None = None

    def signature(self) -> Any:
        shapes = [(name, parameter.shape) for name, parameter in self.parameters.items()]
        return described(self.rules), shapes, self.normalizer.averages

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Set the model up for the passes. If the block fails, put back what it held."""
        fields = ["grad", *self.rules]
        earlier = read_results(self._all_parameters, fields)
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(passes.eagerly())
            curved = any(e.expects_backpropagation_quantities() for e in self.extensions)
            for module, needed in ((self.model, self.extensions), (self.loss, curved)):
                if needed and isinstance(module, nn.Module) and not is_extended(module):
                    stack.enter_context(temporarily_extended(module, passing=False))
            try:
                yield
            except BaseException:
                write_results(self._all_parameters, fields, earlier)
                raise

    def count_ahead(self, batches: Iterable[Any], unpack: Callable[[Any], Any] | None) -> float:
        if isinstance(batches, Iterator):
            raise UsageError(
                f"`{self.nonlinear[0]}` depends on the mean's divisor before the first pass, so "
                "the batches are read twice, which an iterator does not allow. Pass a list or a "
                'DataLoader, or use a loss with reduction="sum".'
            )
        # A loader that shuffles and drops samples must drop the same ones in both readings.
        with torch.random.fork_rng(devices=[]):
            return sum(self.normalizer(*pair) for pair in pairs(batches, unpack, None))

    def add_batch(self, inputs: Any, targets: Any, meter: Accumulator | None) -> None:
        if not self.batches:
            _warn_of_batch_statistics(self.model)
        count = self.normalizer(inputs, targets)
        loss, to_sum = self.normalizer.for_batch(count)
        outputs = self.forward(self.model, inputs)
        self.normalizer.check(outputs, targets)
        value = _checked(loss(outputs, targets))
        is_final = self.total and to_sum
        root, factor = (value * (to_sum / (self.total or 1)), 1.0) if is_final else (value, to_sum)
        # Unlike `backward`, this stirs neither `.grad` nor the hooks of DDP or of an optimiser.
        with meter._weighted(factor) if meter else nullcontext():
            grads = torch.autograd.grad(root, list(self.parameters.values()), allow_unused=True)
        if meter is not None:
            self.normalizer.check_samples(count, meter.samples - self.samples)
            self.samples = meter.samples
        found = zip(self.parameters, grads)
        self.grads.add({("grad", name): x for name, x in found if x is not None}, 1, factor)
        self.batches += 1
        self.count += count
        self.value += to_sum * value.item() if to_sum else 0

    def divisor(self, batches: int, count: float) -> float:
        """What one pass would divide by, given all ranks' batches and their `count`."""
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
        if not count:
            raise UsageError(
                "Every target is masked or has weight 0, so the mean loss is 0/0. Check "
                "`ignore_index` and the weights."
            )
        return count if self.normalizer.averages else 1


def _checked(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"The loss must return a tensor with one number, not {found}.")
    if not value.requires_grad:
        raise UsageError(
            "The loss of a batch depends on no trainable parameter. Check for `detach` and "
            "`no_grad` in the model, and call accumulate outside `inference_mode`."
        )
    return value


def _warn_of_batch_statistics(model: nn.Module) -> None:
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        and (module.training or module.running_mean is None)
    ]
    if names:
        warn(
            BatchNormWarning,
            f"BatchNorm {listed(names)} normalises each batch by its own statistics, so the "
            "results depend on the batching and differ from one pass over all the data. Call "
            "`model.eval()`, or use GroupNorm.",
        )
