"""Two gloo processes on loopback. They are started once, and run every scenario in turn."""

import copy
import datetime
import functools
import os
import sys
import traceback
import warnings

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn.parallel import DistributedDataParallel

import bpext
from bpext import backpack, extend
from bpext.extensions import BatchDotGrad, BatchL2Grad, ClippedGrad, Variance
from bpext.study import accumulate, gradient_noise_scale, merge_ranks, remove_scale
from test import reference
from test.study.test_accumulate import (
    assert_unchanged,
    classification,
    first_order,
    masked_tokens,
    middle_norm,
    one_pass,
    routed,
    snapshot,
    split,
)
from test.study.test_accumulate_curvature import EXACT, assert_same_results, made, single_pass

MEAN, SUM = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="sum")
SCENARIOS = {}


def scenario(**variants):
    """Register a function of the rank, once for each set of keyword arguments."""

    def register(function):
        for name, options in (variants or {"": {}}).items():
            SCENARIOS[f"{function.__name__} {name}".strip()] = functools.partial(
                function, **options
            )
        return function

    return register


def world():
    return distributed.group.WORLD


def shard(items, rank, cut):
    return items[cut:] if rank else items[:cut]


@scenario(
    uneven={"cut": 3},
    first_empty={"cut": 0},
    last_empty={"cut": 4},
    summed={"loss": SUM},
    unused={"problem": routed, "cut": 2},
    wrapped={"wrap": True},
)
def accumulate_over_ranks(rank, problem=masked_tokens, loss=MEAN, cut=1, wrap=False):
    model, x, y = problem()
    max_norm = middle_norm(model, loss, x, y)
    given = DistributedDataParallel(model) if wrap else model
    for clip in (None, max_norm):
        expected, value = one_pass(model, loss, x, y, clip)
        extensions = [*first_order(), *([ClippedGrad(clip)] if clip else [])]
        found = accumulate(given, loss, shard(split(x, y), rank, cut), *extensions, group=world())
        reference.assert_results(model, expected)
        reference.assert_close(found, value)
    both = [None, None]
    distributed.all_gather_object(both, [getattr(p, "variance", None) for p in model.parameters()])
    assert all(a is b or torch.equal(a, b) for a, b in zip(*both))


@scenario(uneven={"cut": 3}, empty={"cut": 0})
def accumulate_curvature_over_ranks(rank, cut):
    (model, x, y), active = masked_tokens(), made(EXACT)
    twin = single_pass(model, MEAN, x, y, active)
    accumulate(model, MEAN, shard(split(x, y), rank, cut), *active, group=world())
    assert_same_results(model, twin, active)


@scenario(plain={}, static_graph={"static_graph": True}, unused={"find_unused_parameters": True})
def ddp_steps_with_curvature(rank, **options):
    (model, x, y), active = classification(), made(EXACT)
    x, y, loss = x[:10], y[:10], extend(nn.CrossEntropyLoss())
    twin = single_pass(model, MEAN, x, y, active)
    ddp = DistributedDataParallel(extend(model), **options)
    for _ in range(3):
        ddp.zero_grad()
        with backpack(*active):
            loss(ddp(shard(x, rank, 5)), shard(y, rank, 5)).backward()
        merge_ranks(ddp, *active)
        assert_same_results(model, twin, active)
        reference.assert_results(model, {"grad": {n: p.grad for n, p in twin.named_parameters()}})


@scenario()
def a_group_of_one_keeps_to_its_own_data(rank):
    model, x, y = classification()
    group = [distributed.new_group([member]) for member in range(2)][rank]
    x, y = shard(x, rank, 4), shard(y, rank, 4)
    accumulate(model, MEAN, [(x, y)], *first_order(), group=group)
    reference.assert_results(model, one_pass(model, MEAN, x, y)[0])


@scenario()
def every_rank_fails_if_one_does(rank):
    model, x, y = classification()
    before = snapshot(model)

    def interrupted():
        yield x, y
        if rank:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if rank else pytest.raises(RuntimeError, match="rank 1"):
        accumulate(model, MEAN, interrupted(), Variance(), group=world())
    with pytest.raises(bpext.UsageError, match="no samples"):
        accumulate(model, MEAN, [], Variance(), group=world())
    with pytest.raises(bpext.UsageError, match="differ between rank 0 and rank 1"):
        accumulate(model, MEAN, [(x, y)], first_order()[rank], group=world())
    with pytest.raises(bpext.BpextError, match="read twice"):
        accumulate(model, MEAN, iter([]) if rank else [(x, y)], ClippedGrad(1), group=world())
    with pytest.raises(bpext.UsageError, match=r"group=model\.process_group"):
        accumulate(DistributedDataParallel(model), MEAN, [(x, y)])
    assert_unchanged(model, before)


def half_of_sum(outputs, targets):
    return SUM(outputs, targets) / 2


@scenario(
    plain={},
    extended_outside={"outside": True},
    static_graph={"static_graph": True},
    bucket_views={"gradient_as_bucket_view": True},
    unused={"problem": routed, "find_unused_parameters": True},
    static_and_unused={"problem": routed, "static_graph": True, "cut": 5, "same_experts": True},
)
def ddp_steps(rank, problem=classification, cut=4, outside=False, same_experts=False, **options):
    model, x, y = problem()
    if same_experts:
        x[:, 0] = torch.arange(len(x)) % 3
    twin = copy.deepcopy(model)
    ddp = DistributedDataParallel(model if outside else extend(model), **options)
    ddp = extend(ddp) if outside else ddp
    # DDP rebuilds its buckets after the first step, and steps without extensions come between.
    for extensions in (first_order(), first_order(), (), first_order()):
        x = x + torch.randn_like(x) * torch.tensor([0, 1, 1])
        own = shard(x, rank, cut), shard(y, rank, cut)
        whole, _ = one_pass(twin, half_of_sum, x, y)
        ddp.zero_grad()
        with backpack(*extensions):
            SUM(ddp(own[0]), own[1]).backward()
        reference.assert_results(model, {"grad": whole["grad"]})
        if extensions:
            reference.assert_first_order(model, one_pass(twin, SUM, *own)[0]["grad_batch"])
            merge_ranks(ddp, *extensions)
            reference.assert_results(model, whole)


@scenario()
def ddp_no_sync(rank):
    model, x, y = classification()
    twin, ddp = copy.deepcopy(model), DistributedDataParallel(extend(model))
    first, last = shard(split(x, y), rank, 2)
    for _ in range(2):
        ddp.zero_grad()
        with ddp.no_sync(), backpack(*first_order()):
            SUM(ddp(first[0]), first[1]).backward()
        reference.assert_results(model, one_pass(twin, SUM, *first)[0])
        with backpack(*first_order()):
            SUM(ddp(last[0]), last[1]).backward()
        expected = one_pass(twin, SUM, *last)[0]
        expected["grad"] = one_pass(twin, half_of_sum, x, y)[0]["grad"]
        reference.assert_results(model, expected)


@scenario(default={}, static_graph={"static_graph": True})
def ddp_steps_around_accumulate(rank, **options):
    model, x, y = classification()
    expected = one_pass(model, half_of_sum, x, y)[0]["grad"]
    ddp = DistributedDataParallel(extend(model), gradient_as_bucket_view=True, **options)
    for _ in range(3):
        accumulate(ddp, MEAN, shard(split(x, y), rank, 1), Variance(), group=world())
        ddp.zero_grad()
        SUM(ddp(shard(x, rank, 4)), shard(y, rank, 4)).backward()
        reference.assert_results(model, {"grad": expected})


@scenario()
def merged_noise_scale_under_a_scaled_mean_is_that_of_one_pass(rank):
    model, x, y = classification()
    x, y, twin = x[:10], y[:10], extend(copy.deepcopy(model))
    ddp, extensions = DistributedDataParallel(extend(model)), (BatchL2Grad(), Variance())
    with backpack(*extensions):
        MEAN(twin(x), y).backward()
        (8 * MEAN(ddp(shard(x, rank, 5)), shard(y, rank, 5))).backward()
    for parameter in model.parameters():
        parameter.grad /= 8
    remove_scale(ddp, *extensions, scale=8)
    with pytest.raises(bpext.UsageError, match="Call `merge_ranks`"):
        gradient_noise_scale(ddp)
    merge_ranks(ddp, *extensions)
    assert gradient_noise_scale(ddp) == pytest.approx(gradient_noise_scale(twin), rel=1e-9)


@scenario()
def weights_give_the_sum_or_the_mean_of_uneven_shards(rank):
    model, x, y = classification()
    own, max_norm = (shard(x, rank, 3), shard(y, rank, 3)), middle_norm(model, SUM, x, y)
    for loss, clip, weight in ((SUM, max_norm, 1), (MEAN, None, len(own[0]) / len(x))):
        expected, _ = one_pass(model, loss, x, y, clip)
        del expected["grad"]
        extensions = [*first_order(), *([ClippedGrad(clip)] if clip else [])]
        with backpack(*extensions):
            loss(extend(model)(own[0]), own[1]).backward()
        merge_ranks(model, *extensions, weight=weight)
        reference.assert_results(model, expected)


@scenario()
def merge_ranks_refuses_what_would_be_wrong(rank):
    model, x, y = classification()
    with pytest.raises(bpext.UsageError, match="No parameter has `variance`"):
        merge_ranks(model, Variance())
    with backpack(*first_order(), BatchDotGrad(), ClippedGrad(1)):
        MEAN(extend(model)(x), y).backward()
    if rank:
        model[0].weight.variance *= 2
    merge_ranks(model, BatchL2Grad())
    before = snapshot(model)
    for extension, message in (
        (BatchL2Grad(), "merged already"),
        (BatchDotGrad(), "different batches"),
        (ClippedGrad(1), "weight=1"),
        (Variance(), "changed after the backward pass"),
    ):
        with pytest.raises(bpext.BpextError, match=message):
            merge_ranks(model, extension)
    assert_unchanged(model, before)


def run_scenarios(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", bpext.BpextWarning)
    outcomes, groups = {}, []
    for number, (name, function) in enumerate(SCENARIOS.items()):
        # A group for each scenario keeps one failure from derailing the others.
        distributed.init_process_group(
            "gloo",
            (folder / f"store{number}").as_uri(),
            datetime.timedelta(seconds=20),
            world_size=2,
            rank=rank,
        )
        # torch 2.6 can hang when a gloo group is freed right after its last collective.
        groups.append(world())
        torch.manual_seed(0)
        try:
            function(rank)
            distributed.barrier()
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = f"rank {rank}: {traceback.format_exc()}"
        distributed.destroy_process_group()
    torch.save(outcomes, folder / f"rank{rank}")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    multiprocessing.spawn(run_scenarios, (folder,), nprocs=2)
    return [torch.load(folder / f"rank{rank}") for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(outcomes, name):
    failures = "".join(outcome[name] for outcome in outcomes)
    assert not failures, failures


def test_merge_ranks_needs_a_process_group():
    with pytest.raises(bpext.UsageError, match="init_process_group"):
        merge_ranks(classification()[0], Variance())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="DataParallel would move the model")
def test_data_parallel_without_devices_is_right():
    model, x, y = classification()
    expected, _ = one_pass(model, MEAN, x, y)
    with backpack(*first_order()):
        MEAN(extend(nn.DataParallel(model))(x), y).backward()
    reference.assert_results(model, expected)


def test_a_replica_of_data_parallel_is_refused():
    model, x, _ = classification()
    replica = extend(model[0])._replicate_for_data_parallel()
    replica.weight, replica.bias = model[0].weight.clone(), model[0].bias.clone()
    with pytest.raises(bpext.UnsupportedError, match="DataParallel"), backpack(Variance()):
        replica(x).sum().backward()
