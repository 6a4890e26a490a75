"""Adjust the results of one training step: merge them over ranks, or remove a loss scale."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor, distributed, nn

from bpext.core.engine.report import last_report
from bpext.errors import UnsupportedError, UsageError
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.extensions.firstorder.sample_sums import file_sums, sums_of
from bpext.extensions.merging import MergeRule
from bpext.instrument import unwrapped
from bpext.study import passes, sharded
from bpext.study.rank_sums import sums_over_ranks
from bpext.study.ranks import Ranks, buckets
from bpext.study.tally import Results, Tally, described, merge_rules, read_results, write_results
from bpext.utils.arguments import not_negative


def merge_ranks(
    model: nn.Module,
    *extensions: BackpropExtension,
    group: distributed.ProcessGroup | None = None,
    weight: float | None = None,
) -> None:
    """Replace each rank's results of the last backward pass by those over all ranks' samples.

    Call it on every rank, after `backward`. The results become those of one pass on the sum of
    `weight` times each rank's loss, with the samples in rank order. `.grad` is left as it is.
    A result that is shaped like a parameter of `fully_shard` becomes a `DTensor`, sharded like it.

    Args:
        model: The model, or its DistributedDataParallel wrapper.
        *extensions: Those of the pass whose results are to be merged.
        group: The ranks. By default those of the wrapper, or else all.
        weight: The factor of this rank's loss. By default 1 / ranks, with which DDP averages
            `.grad`. Pass 1 for the plain sum of the losses.
    """
    inner = unwrapped(model, "merge_ranks")
    if not (distributed.is_available() and distributed.is_initialized()):
        raise UsageError(
            "merge_ranks needs several processes. Call torch.distributed.init_process_group "
            "first, or leave the call out."
        )
    if group is None:
        wrapper = passes.data_parallel_in(model)
        group = distributed.group.WORLD if wrapper is None else wrapper.process_group
    ranks, parameters = Ranks(group, inner), sharded.named_parameters(inner)
    with ranks.together():
        check_extensions(extensions, "merge_ranks")
        rules = merge_rules([one for one in extensions if not one.replace_grad], "merge_ranks")
        factor = 1 / ranks.size if weight is None else not_negative(weight, "weight must be")
        results = _existing(parameters, rules, "merge_ranks")
        for field, rule in rules.items():
            if field in passes.merged_fields(inner):
                raise UsageError(
                    f"`{field}` has been merged already. Call merge_ranks once after each backward "
                    "pass, and not after `accumulate`, or an Accumulator with `group`."
                )
            if rule.power is None and factor != 1:
                raise UnsupportedError(
                    f"`{field}` is not proportional to a power of the loss, so it cannot be "
                    "averaged over ranks afterwards. Pass weight=1 to add the ranks' results."
                )
        samples = passes.batch_size(last_report(inner), inner)

        def weighted(keys: Iterable[tuple[str, str]]) -> Tally:
            own = Tally(rules)
            own.add({key: rules[key[0]].rescale(results[key], factor) for key in keys}, samples)
            return own

        split = dict.fromkeys(sharded.shardable(results, rules, parameters))
        own = weighted(key for key in results if key not in split)
    ranks.require_same("extensions or parameters", (described(rules), list(parameters)))
    merged = ranks.merged(own, parameters).finish(parameters)
    for bucket in buckets((name, p) for name, p in parameters.items() if sharded.is_sharded(p)):
        own = weighted(key for key in split if key[1] in bucket)
        parts, _ = sharded.merged_shards(ranks, own, parameters)
        parts = {key: rules[key[0]].finish(x, parameters[key[1]]) for key, x in parts.items()}
        merged |= sharded.like_parameters(parts, parameters)
    write_results(parameters, rules, merged)
    passes.merged_fields(inner).update(rules)
    if "batch_l2" in rules:
        file_sums(inner, sums_over_ranks(ranks, sums_of(parameters.values()), parameters, factor))


def remove_scale(model: nn.Module, *extensions: BackpropExtension, scale: float | Tensor) -> None:
    """Turn the results for `scale` times a loss into those for the loss itself.

    `.grad` is left to `GradScaler.unscale_`. Half-precision results come back in float32.

    Args:
        model: The model whose parameters hold the results.
        *extensions: Those of the pass.
        scale: The loss's factor, such as `scaler.get_scale()` before `scaler.update()`.
    """
    model = unwrapped(model, "remove_scale")
    parameters = dict(model.named_parameters())
    check_extensions(extensions, "remove_scale")
    if not (scale := not_negative(scale, "scale must be")):
        raise ValueError("scale must not be 0, since that cannot be undone.")
    rules = {}
    for extension in extensions:
        rule = extension.merge_rule()
        if rule is None or rule.power is None:
            raise UnsupportedError(
                f"{type(extension).__name__} states no law by which `{extension.savefield}` "
                "follows the loss's scale. Run it on the unscaled loss. For ClippedGrad, multiply "
                "max_norm by the scale, and divide `clipped_grad` by it."
            )
        rules[extension.savefield] = rule
    results = _existing(parameters, rules, "remove_scale")
    results = {key: rules[key[0]].rescale(value, 1 / scale) for key, value in results.items()}
    write_results(parameters, rules, results)
    if "batch_l2" in rules:
        file_sums(model, sums_of(parameters.values()).times(1 / scale))


def _existing(
    parameters: Mapping[str, Tensor], rules: Mapping[str, MergeRule], caller: str
) -> Results:
    if not rules:
        raise UsageError(f"{caller} needs the extensions of the pass, such as Variance().")
    results = read_results(parameters, rules)
    if missing := sorted(rules.keys() - {field for field, _ in results}):
        raise UsageError(
            f"No parameter has `{missing[0]}`. Call {caller} after a backward pass inside "
            "`backpack`, with the same extensions."
        )
    return results
