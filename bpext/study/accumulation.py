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
from bpext.study.accumulator import Merge
from bpext.study.batches import require_batch
from bpext.study.normalizers import Stated
from bpext.study.setting import Batch, Setting, trainable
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
            (outputs, targets), with `normalizer`. Or `None` for a Hugging Face model's own, which
            needs `normalizer` unless it is one mean.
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
    setting = Setting(model, loss, batches, group, progress, unpack, forward, normalizer)
    ranks, averages = setting.ranks, setting.normalizer.averages
    both = nn.ModuleList(x for x in (setting.model, setting.criterion) if isinstance(x, nn.Module))
    with ranks.together():
        rules, parameters = merge_rules(extensions, "accumulate"), trainable(both)
    shapes = [(name, parameter.shape) for name, parameter in parameters.items()]
    ranks.require_same("extensions, parameters or losses", (described(rules), shapes, averages))
    nonlinear = [field for field, rule in rules.items() if rule.power is None and averages]
    merge = Merge(setting.model, extensions, ranks, parameters)
    grads = Tally({"grad": _Gradient(power=1)})

    def add_batch(batch: Batch) -> None:
        # Each pass runs with its final factor if that is known, and else counts as a plain sum.
        root, factor, before = batch.value, batch.factor, merge.samples
        if total and factor:
            root, factor = root * (factor / total), 1.0
        # Unlike `backward`, this stirs neither `.grad` nor the hooks of DDP or of an optimiser.
        with merge.collecting(factor) if extensions else nullcontext():
            found = torch.autograd.grad(root, list(parameters.values()), allow_unused=True)
        if extensions:
            require_batch(batch.inputs, merge.samples - before)
            setting.normalizer.check_samples(batch.count, merge.samples - before)
        named = zip(parameters, found)
        grads.add({("grad", name): x for name, x in named if x is not None}, 1, factor)

    with _prepared(both, extensions, ["grad", *rules]):
        total = _count_ahead(setting, nonlinear[0]) if nonlinear else 0
        with ranks.together():
            setting.warn_of_batch_statistics()
            own = setting.each_batch(add_batch, "accumulate")
        count, terms, rows = own.over(ranks)
        if nonlinear and not math.isclose(total, count, rel_tol=1e-9):
            raise UsageError(
                f"`{nonlinear[0]}` needs two readings of the batches, but the first had {total:g} "
                f"terms and the second {count:g}. Pass batches that repeat, or use a loss with "
                'reduction="sum".'
            )
        if not rows:
            raise UsageError(
                "accumulate got no samples: `batches` is empty, or an iterator that is used up."
            )
        divisor = setting.divisor_for(count)
        factor = 1 if total else 1 / divisor
        gradients = ranks.merged(grads, parameters).finish(parameters, factor)
        write_results(parameters, ["grad"], gradients)
        if extensions:
            merge.finish(factor, sets_grad=True)
    first = next(iter(parameters.values()))
    return first.new_tensor(terms / divisor, dtype=torch.promote_types(first.dtype, torch.float32))


class _Gradient(Summed):
    """The rule for `.grad`, which is sparse for some embeddings."""

    def finish(self, result: Tensor, parameter: Tensor) -> Tensor:
        result = result.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)
        if result.is_sparse or result.stride() == parameter.stride():
            return result
        # Fused optimisers and DDP rely on a gradient being laid out like its parameter.
        return torch.empty_like(parameter, dtype=result.dtype).copy_(result)


@contextmanager
def _prepared(
    both: nn.ModuleList, extensions: Sequence[BackpropExtension], fields: list[str]
) -> Iterator[None]:
    """Set up the model, and the loss if it is a module. If the block fails, put back `fields`."""
    parameters = dict(both.named_parameters())
    earlier, earlier_sums = read_results(parameters, fields), sums_of(parameters.values())
    needs_loss = any(one.expects_backpropagation_quantities() for one in extensions)
    with torch.enable_grad(), eagerly(), ExitStack() as stack:
        for module, is_needed in zip(both, (bool(extensions), needs_loss)):
            if is_needed and not passes.is_extended(module):
                stack.enter_context(temporarily_extended(module, passing=False))
        try:
            yield
        except BaseException:
            write_results(parameters, fields, earlier)
            file_sums(both[0], earlier_sums)
            raise


def _count_ahead(setting: Setting, field: str) -> float:
    """Read the batches once, for the sum of all ranks' normalisers, which `field` depends on."""
    # A loader that shuffles and drops samples must drop the same ones in both readings.
    with setting.ranks.together(), torch.random.fork_rng(devices=[]):
        if isinstance(setting.batches, Iterator):
            raise UsageError(
                f"`{field}` depends on the mean's divisor before the first pass, so the batches "
                "are read twice, which an iterator does not allow. Pass a list or a DataLoader, or "
                'use a loss with reduction="sum".'
            )
        own = sum(setting.count(*pair) for pair in setting.pairs(setting.batches))
    return sum(setting.ranks.gather(own))
