"""Merging over ranks, on two gloo processes against one pass over all the data."""

import contextlib
import copy
import functools
import importlib
import os
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import bpext
from bpext import Accumulator, backpack, extend
from bpext.extensions import (
    BatchDotGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagHessianMC,
    GradDot,
    ProjectedGrad,
    Variance,
)
from bpext.study import accumulate, gradient_noise_scale, merge_ranks, remove_scale
from test import reference
from test.extensions import test_projections as projections
from test.extensions.test_diag_hessian_mc import separable
from test.operators import dense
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
from test.study.test_accumulator import Extremes, Record, assert_extremes, noise_scale_of
from test.two_ranks import Scenarios

MEAN, SUM = nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="sum")
scenario = Scenarios()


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
def linear_maps_and_sampled_diagonal_over_ranks(rank):
    model, x, y = projections.language_model()
    queries, projected = projections.queries_for(model, 2), ProjectedGrad(2)
    gradients = projections.sample_gradients(model, x, y)
    batch = shard(x, rank, 2), shard(y, rank, 2)
    ddp = DistributedDataParallel(model)
    accumulate(ddp, MEAN, [batch], GradDot(queries), ProjectedGrad(2), group=world())
    reference.assert_results(model, projections.expected(model, gradients, queries, projected))
    with pytest.raises(bpext.UsageError, match="differ between rank"):
        accumulate(ddp, MEAN, [batch], ProjectedGrad(2, seed=rank), group=world())
    model, x, y, expected = separable()
    batch = shard(x, rank, 2), shard(y, rank, 2)
    accumulate(model, nn.MSELoss(), [batch], DiagHessianMC(), group=world())
    reference.assert_results(model, {"diag_h_mc": expected})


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


@scenario(
    ddp={},
    always_synchronised={"defers": False, "cut": 2, "gradient_as_bucket_view": True},
    unused={"problem": routed, "find_unused_parameters": True},
    unwrapped={"wrap": False},
    unwrapped_and_unused={"wrap": False, "problem": routed, "cut": 3},
    idle_rank={"wrap": False, "cut": 0},
)
def accumulator_steps(rank, problem=classification, cut=1, wrap=True, defers=True, **options):
    """The ranks differ in their numbers of samples and of micro-batches."""
    model, x, y = problem()
    twin, max_norm = copy.deepcopy(model), middle_norm(model, SUM, x, y)
    given = DistributedDataParallel(model, **options) if wrap else model
    meter = Accumulator(given, *first_order(), ClippedGrad(max_norm), group=world())
    for _ in range(3):
        x = x + torch.randn_like(x) * torch.tensor([0, 0.01, 0.01])
        expected = one_pass(twin, half_of_sum, x, y)[0]
        expected["clipped_grad"] = one_pass(twin, SUM, x, y, max_norm)[0]["clipped_grad"]
        own = shard(split(x, y), rank, cut)
        given.zero_grad()
        for number, (inputs, targets) in enumerate(own, 1):
            waits = wrap and defers and number < len(own)
            with given.no_sync() if waits else contextlib.nullcontext():
                value = SUM(given(inputs), targets)
                with meter:
                    value.backward()
        with without_object_collectives():
            meter.finish()
        if not wrap:
            del expected["grad"]
        reference.assert_results(model, expected)
        assert gradient_noise_scale(given) == pytest.approx(noise_scale_of(expected), rel=1e-9)


@contextlib.contextmanager
def without_object_collectives():
    """They need NumPy, and would take the tensors through the host."""
    with contextlib.ExitStack() as stack:
        for name in ("all_gather_object", "broadcast_object_list"):
            stack.enter_context(mock.patch.object(distributed, name, None))
        stack.enter_context(mock.patch.object(torch, "save", None))
        yield


@scenario(
    unwrapped={"wrap": False},
    summed={"weight": 1},
    penalised={"decay": 3},
    unwrapped_and_penalised={"wrap": False, "decay": 3},
)
def merged_noise_scale_is_that_of_the_merged_loss(rank, wrap=True, weight=None, decay=0):
    model, x, y = classification()
    expected = noise_scale_of(one_pass(model, SUM if weight else half_of_sum, x, y)[0])
    given = DistributedDataParallel(extend(model)) if wrap else extend(model)
    loss = SUM(given(shard(x, rank, 5)), shard(y, rank, 5))
    warns = pytest.warns(bpext.OutsideGradientWarning) if decay else contextlib.nullcontext()
    with warns, backpack(BatchL2Grad()):
        (loss + decay * model[0].weight.square().sum() if decay else loss).backward()
    if wrap:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    merge_ranks(given, BatchL2Grad(), weight=weight)
    assert gradient_noise_scale(given) == pytest.approx(expected, rel=1e-9)


@scenario(weights={"fault": "weights differ"}, clipped={"fault": "was changed"})
def merged_noise_scale_is_refused_where_the_sum_is_unknown(rank, fault):
    model, x, y = classification()
    with backpack(BatchL2Grad()):
        SUM(extend(model)(shard(x, rank, 5)), shard(y, rank, 5)).backward()
    if rank and fault == "was changed":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    merge_ranks(model, BatchL2Grad(), weight=1 + rank if fault == "weights differ" else None)
    with pytest.raises(bpext.UsageError, match=fault):
        gradient_noise_scale(model)


@scenario()
def merge_ranks_follows_an_accumulator_without_a_group(rank):
    model, x, y = classification()
    expected, ddp = one_pass(model, half_of_sum, x, y)[0], DistributedDataParallel(model)
    meter = Accumulator(ddp, *first_order())
    with meter:
        for inputs, targets in shard(split(x, y), rank, 2):
            SUM(ddp(inputs), targets).backward()
    meter.finish()
    with pytest.raises(bpext.UsageError, match="give the Accumulator a `group`"):
        gradient_noise_scale(ddp)
    with mock.patch.object(bpext.study.ranks, "BUCKET_BYTES", 100), without_object_collectives():
        merge_ranks(ddp, *meter.extensions)
    reference.assert_results(model, expected)
    assert gradient_noise_scale(ddp) == pytest.approx(noise_scale_of(expected), rel=1e-9)


@scenario(plain={"kind": dict}, objects={"kind": Record})
def results_that_are_no_tensors(rank, kind):
    model, x, y = routed()
    gradients = one_pass(model, half_of_sum, x, y)[0]["grad_batch"]
    meter = Accumulator(model, Extremes(kind), group=world())
    with meter:
        for inputs, targets in shard(split(x, y), rank, 1):
            SUM(model(inputs), targets).backward()
    meter.finish()
    assert_extremes(model, gradients)


@scenario()
def sparse_and_half_precision_results(rank):
    model = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 4)).double()
    x, y = torch.randint(9, (11,)), torch.randint(4, (11,))
    expected, _ = one_pass(model, MEAN, x, y)
    accumulate(model, MEAN, shard(split(x, y), rank, 1), *first_order(), group=world())
    reference.assert_results(model, expected)
    assert model[0].weight.grad.is_sparse
    model, x = nn.Linear(1, 1, bias=False).bfloat16(), torch.tensor([[2.0], [4], [6]]).bfloat16()
    meter = Accumulator(model, *first_order(), group=world())
    with meter:
        model(shard(x, rank, 1)).sum().backward()
    meter.finish()
    assert model.weight.grad_batch.flatten().tolist() == [1, 2, 3]
    assert torch.equal(model.weight.variance, torch.tensor([[2 / 3]]).bfloat16())


@scenario(added={"dtype": torch.float64}, sent={"dtype": torch.bfloat16})
def a_parameter_without_entries(rank, dtype):
    class Hollow(nn.Module):
        def forward(self, x):
            return x + (x * self.empty).sum(1, keepdim=True)

    model, x = Hollow(), torch.ones(2, 1, dtype=dtype)
    model.empty = nn.Parameter(x.new_zeros(0))
    accumulate(model, nn.MSELoss(), [(x, x)], *first_order(), group=world())
    assert model.empty.grad_batch.shape == (4, 0) and not model.empty.batch_l2.any()


@scenario()
def an_accumulator_fails_on_every_rank_and_recovers(rank):
    model, x, y = classification()
    expected = one_pass(model, half_of_sum, x, y)[0]
    del expected["grad"]
    meter = Accumulator(model, *first_order(), group=world())
    with pytest.raises(bpext.UsageError, match="no backward pass"):
        meter.finish()
    with pytest.raises(bpext.UsageError, match="differ between rank 0 and rank 1"):
        Accumulator(model, first_order()[rank], group=world()).finish()
    if rank:
        model(x).sum().backward()
    with meter:
        SUM(model(shard(x, rank, 4)), shard(y, rank, 4)).backward()
    meter.finish()
    reference.assert_results(model, expected)
    with pytest.raises(bpext.UsageError, match="zero_grad"):
        gradient_noise_scale(model)


@scenario(transformers={"package": "transformers"}, lightning={"package": "lightning"})
def trainer(rank, package):
    """The trainers find the process group made, and so use neither address nor port."""
    tests = importlib.import_module(f"test.integrations.test_{package}")
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}):
        if package == "transformers":
            tests.check_training(**tests.SETUPS["lora"], ddp_find_unused_parameters=False)
        else:
            tests.check_training(**tests.SETUPS["checkpointing"], strategy="ddp", devices=2)


@scenario(uneven={"cut": 1}, first_empty={"cut": 0})
def operators_over_ranks(rank, cut):
    case = dense.solved(dense.tied)
    own, v = shard(case.batches, rank, cut), torch.randn(case.gradients.shape[1]).double()
    for kind in dense.KINDS:
        options = {"columns": "empirical"} if "kfac" in kind else {}
        made = functools.partial(bpext.curvature_operator, case.model, case.loss, **options)
        operator = made(own, kind, group=world())
        expected = made(case.batches, kind) if options else case.matrices[kind]
        dense.close(operator @ v, expected @ v)
    operator = made(own, "ggn", group=world(), columns="sampled")
    dense.close(operator.solve(case.matrices["ggn"] @ v + 10 * v, 10), v, 1e-8)
    with pytest.raises(bpext.UsageError, match="vectors differ"):
        operator @ (v + rank)


outcomes, test_on_two_ranks = scenario.as_tests()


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
