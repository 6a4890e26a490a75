"""The Accumulator against one pass of plain autograd over one large batch."""

import contextlib
import copy
import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import Accumulator, UnsupportedError, UsageError, backpack, extend
from bpext.extensions import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    GradientStatistic,
    MergeRule,
    SumGradSquared,
    Summed,
    Variance,
)
from bpext.study import NoiseScale, gradient_noise_scale, per_sample_norms, remove_scale
from test import reference
from test.study.test_accumulate import (
    classification,
    first_order,
    masked_tokens,
    middle_norm,
    one_pass,
    routed,
    split,
)
from test.study.test_accumulate_curvature import EXACT, assert_same_results, made, single_pass

SUM = nn.CrossEntropyLoss(reduction="sum")


def noise_scale_of(expected):
    rows = torch.cat([g.flatten(1) for g in expected["grad_batch"].values()], 1)
    noise = rows.var(0).sum().item()
    return NoiseScale(noise, rows.mean(0).square().sum().item() - noise / len(rows))


def feed(meter, batches, loss=SUM):
    for inputs, targets in batches:
        value = loss(meter.model(inputs), targets)
        with meter:
            value.backward()


def has_results(model):
    return any(vars(parameter) for parameter in model.parameters())


@pytest.mark.parametrize("problem", [classification, masked_tokens, routed])
@pytest.mark.parametrize("blocks", ["each", "one"])
def test_every_step_equals_one_large_batch(problem, blocks):
    model, x, y = problem()
    twin, max_norm = copy.deepcopy(model), middle_norm(model, SUM, x, y)
    meter, earlier = Accumulator(model, *first_order(), ClippedGrad(max_norm)), []
    for sizes in ([3, 1, 5, 2], [11], [1] * 11):
        expected, _ = one_pass(twin, SUM, x, y, max_norm)
        model.zero_grad()
        if blocks == "each":
            feed(meter, split(x, y, sizes))
        else:
            with meter:
                for inputs, targets in split(x, y, sizes):
                    SUM(model(inputs), targets).backward()
        assert meter.samples == len(x) and not has_results(model)
        meter.finish()
        reference.assert_results(model, expected)
        assert gradient_noise_scale(model) == pytest.approx(noise_scale_of(expected), rel=1e-9)
        reference.assert_close(per_sample_norms(model), sum(expected["batch_l2"].values()).sqrt())
        kept = [v for p in model.parameters() for v in vars(p).values()]
        earlier += [(value, value.clone()) for value in kept]
        x, y = x.flip(0), y.flip(0)
    assert all(torch.equal(*pair) for pair in earlier)


@pytest.mark.parametrize("whole", [True, False], ids=["model", "part"])
def test_parameters_that_are_small_in_some_passes_and_large_in_others(whole):
    """Small ones are merged in stacks. A part shares those with the rest of the extended model."""
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(3))).double()
    x, y = torch.randn(400, 24, dtype=torch.float64), torch.randint(24, (400,))
    twin = copy.deepcopy(model)
    outputs = twin(x)
    (rows,) = torch.autograd.grad(SUM(outputs, y), outputs)
    gradients = {"weight": rows[:, :, None] * twin[:2](x).detach()[:, None], "bias": rows}
    meter = Accumulator(extend(model) if whole else extend(model)[2], *first_order()[1:])
    with meter:
        for inputs, targets in split(x, y, [2, 3, 393, 2]):
            SUM(model(inputs), targets).backward()
    meter.finish()
    reference.assert_first_order(model[2], gradients, ["batch_l2", "sum_grad_squared", "variance"])


def test_a_mean_over_all_tokens():
    model, x, y = masked_tokens()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    meter = Accumulator(model, *first_order())
    feed(meter, split(x, y), lambda outputs, targets: SUM(outputs, targets) / (y >= 0).sum())
    meter.finish()
    reference.assert_results(model, expected)


def test_curvature():
    (model, x, y), active = masked_tokens(), made(EXACT)
    twin, meter = single_pass(model, SUM, x, y, active), Accumulator(model, *active)
    feed(meter, split(x, y), extend(copy.deepcopy(SUM)))
    meter.finish()
    assert_same_results(model, twin, active)


def test_a_grad_scalers_skipped_step_does_not_reach_the_next():
    model, x, y = classification()
    expected, _ = one_pass(model, lambda *pair: SUM(*pair) * 64, x, y)
    meter, optimizer = (
        Accumulator(model.float(), *first_order()),
        torch.optim.SGD(model.parameters(), 0),
    )
    scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-120)
    for is_skipped in (True, False):
        optimizer.zero_grad()
        feed(meter, split(x.float(), y), lambda *pair: scaler.scale(SUM(*pair) * 64))
        scaler.unscale_(optimizer)
        meter.finish()
        remove_scale(model, *meter.extensions, scale=scaler.get_scale())
        assert per_sample_norms(model).isfinite().all() != is_skipped
        scaler.step(optimizer)
        scaler.update()
    reference.assert_results(model, expected)
    assert gradient_noise_scale(model) == pytest.approx(noise_scale_of(expected), rel=1e-4)


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("where", ["forward", "backward", "afterwards"])
def test_a_failed_block_counts_for_nothing(where, place):
    model, x, y = classification()
    expected, _ = one_pass(model, SUM, x, y)
    meter, batches = Accumulator(model, *first_order()), split(x, y)

    def fail(when):
        if when == where:
            raise KeyboardInterrupt

    def gradients():
        return [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()]

    feed(meter, batches[:place])
    before = gradients()
    hook = model[0].bias.register_hook(lambda _: fail("backward"))
    with pytest.raises(KeyboardInterrupt), hook, meter:
        value = SUM(model(x), y)
        fail("forward")
        value.backward()
        fail("afterwards")
    assert not has_results(model)
    is_untouched = gradients() == before  # A failed pass may have delivered some of them.
    assert where == "backward" or is_untouched == (where == "forward")
    feed(meter, batches[place:])
    meter.finish()
    assert not any(extension.accumulating for extension in meter.extensions)
    if not is_untouched:
        del expected["grad"]
    if is_untouched or place == len(batches):
        assert gradient_noise_scale(model) == pytest.approx(noise_scale_of(expected), rel=1e-9)
    else:
        with pytest.raises(UsageError, match=r"`\.grad`"):
            gradient_noise_scale(model)
    reference.assert_results(model, expected)


@pytest.mark.parametrize("fault", ["uncleared", "cleared", "zeroed", "outside", "clipped", "grad"])
def test_summaries_refuse_a_gradient_of_other_samples(fault):
    model, x, y = classification()
    meter, (first, *rest) = Accumulator(model, BatchL2Grad()), split(x, y)
    if fault == "uncleared":
        model(x).sum().backward()
    feed(meter, [first])
    if fault in ("cleared", "zeroed"):
        model.zero_grad(set_to_none=fault == "cleared")
    elif fault == "outside":
        model[0](x).sum().backward()
    elif fault == "clipped":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    elif fault == "grad":
        with meter:
            torch.autograd.grad(SUM(model(x), y), list(model.parameters()))
    feed(meter, rest)
    meter.finish()
    assert len(per_sample_norms(model)) == len(x) * (2 if fault == "grad" else 1)
    with pytest.raises(UsageError, match=r"`\.grad`"):
        gradient_noise_scale(model)


@pytest.mark.filterwarnings("ignore::bpext.OutsideGradientWarning")
@pytest.mark.parametrize("problem", [classification, routed])
def test_a_penalty_stays_out_of_the_noise_scale(problem):
    model, x, y = problem()
    expected = noise_scale_of(one_pass(model, SUM, x, y)[0])

    def penalised(outputs, targets):
        return SUM(outputs, targets) + sum(p.square().sum() for p in list(model.parameters())[1:])

    meter, (first, *rest) = Accumulator(model, *first_order()), split(x, y)
    feed(meter, [first, *rest], penalised)
    meter.finish()
    assert gradient_noise_scale(model) == pytest.approx(expected, rel=1e-9)
    bpext.accumulate(model, penalised, split(x, y), BatchL2Grad(), normalizer="sum")
    assert gradient_noise_scale(model) == pytest.approx(expected, rel=1e-9)
    model.zero_grad()
    feed(meter, [first], penalised)
    feed(meter, rest)
    meter.finish()
    with pytest.raises(UsageError, match="only some micro-batches"):
        gradient_noise_scale(model)


def test_passes_that_are_no_micro_batches_do_not_count():
    (model, x, y), other = classification(), extend(nn.Linear(2, 1))
    twin = copy.deepcopy(model)

    def losses(net, inputs, targets):
        each = F.cross_entropy(
            net(inputs := inputs.clone().requires_grad_()), targets, reduction="none"
        )
        (slope,) = torch.autograd.grad(each.sum(), inputs, create_graph=True)
        return each + slope.square().sum(1)

    each, meter = losses(twin, x, y), Accumulator(model, *first_order())
    for inputs, targets in split(x, y):
        with meter:
            value = losses(model, inputs, targets).sum()
            torch.autograd.grad(value, model[0].weight, retain_graph=True)
            other(torch.ones(7, 2)).sum().backward()
            value.backward()
    with meter:
        pass
    meter.finish()
    reference.assert_first_order(model, reference.per_sample_gradients(twin, each, each.sum()))
    assert not has_results(other)


def test_a_penalty_with_a_pass_of_its_own_is_left_out_with_a_warning():
    model, x, y = classification()
    gradients, meter = (
        one_pass(model, SUM, x, y)[0]["grad_batch"],
        Accumulator(model, *first_order()),
    )
    with pytest.warns(bpext.OutsideGradientWarning), meter:
        model[0].weight.square().sum().backward()
        SUM(model(x), y).backward()
    meter.finish()
    reference.assert_first_order(model, gradients)


@pytest.mark.parametrize("same_block", [False, True])
def test_two_passes_through_one_forward_pass_are_refused(same_block):
    model, x, _ = classification()
    meter = Accumulator(model, Variance())
    outputs = model(x)
    with pytest.raises(UnsupportedError, match="Add the losses"), meter if same_block else _NOTHING:
        for value in (outputs.sum(), outputs.square().sum()):
            with _NOTHING if same_block else meter:
                value.backward(retain_graph=True)


_NOTHING = contextlib.nullcontext()


def test_misuse_is_refused_and_leaves_the_meter_usable():
    model, x, y = classification()
    expected, early = one_pass(model, SUM, x, y)[0], SUM(model(x), y)
    meter = Accumulator(model, *first_order())
    with pytest.raises(UsageError, match="before the forward pass"), meter:
        early.backward()
    with pytest.raises(UsageError, match="frees the graph"), meter:
        torch.autograd.grad(SUM(model(x), y), model[0].weight, retain_graph=True)
    with pytest.raises(UsageError, match="replaces it"), meter, backpack(BatchDotGrad()):
        SUM(model(x), y).backward()
    with pytest.raises(UnsupportedError, match="use_reentrant=False"), meter:
        checkpoint(model[2], model[0](x), use_reentrant=True).sum().backward()
    for inside in (meter.finish, meter.reset, meter.__enter__):
        with pytest.raises(UsageError, match="inside a block"), meter:
            inside()
    with pytest.raises(UsageError, match="no backward pass"):
        meter.finish()
    feed(meter, [(x, y)])
    meter.reset()
    model.zero_grad()
    feed(meter, split(x, y))
    meter.finish()
    with pytest.raises(UsageError, match="once for each step"):
        meter.finish()
    reference.assert_results(model, expected)
    for extensions, message in (([], "needs extensions"), ([BatchDotGrad()], "cannot merge")):
        with pytest.raises(bpext.BpextError, match=message):
            Accumulator(model, *extensions)


def test_parameters_may_be_frozen_between_steps():
    model, x, y = classification()
    meter = Accumulator(model, *first_order())
    for is_trained in (True, False, True):
        model[0].requires_grad_(is_trained).zero_grad()
        model.zero_grad()
        feed(meter, split(x, y))
        meter.finish()
        reference.assert_results(model, one_pass(model, SUM, x, y)[0])
        assert hasattr(model[0].weight, "variance") == is_trained


def test_nothing_of_a_step_is_kept_alive():
    model, x, _ = classification()
    meter = Accumulator(model, *first_order())
    gc.disable()
    try:
        with meter:
            model(inputs := x.clone()).sum().backward()
        gone = [weakref.ref(inputs)]
        del inputs
        meter.finish()
        gone += [weakref.ref(vars(model[0].weight).pop(x.savefield)) for x in meter.extensions]
        assert [reference() for reference in gone] == [None] * 5
    finally:
        gc.enable()


# Users' extensions


@dataclasses.dataclass
class Record:
    largest: torch.Tensor
    samples: int


def unpacked(result):
    return result if isinstance(result, dict) else vars(result)


class Largest(MergeRule):
    def merge(self, parts):
        found = [unpacked(part.result) for part in parts]
        largest = torch.stack([one["largest"] for one in found]).amax(0)
        return type(parts[0].result)(largest=largest, samples=sum(one["samples"] for one in found))

    def rescale(self, result, factor):
        return type(result)(**unpacked(result) | {"largest": unpacked(result)["largest"] * factor})

    def absent(self, like, samples):
        return type(like)(largest=unpacked(like)["largest"] * 0, samples=samples)


class Extremes(GradientStatistic):
    def __init__(self, kind):
        super().__init__("extremes")
        self.kind = kind

    def evaluate(self, gradients):
        return self.kind(largest=gradients.dense().abs().amax(0), samples=len(gradients))

    def merge_rule(self):
        return Largest(power=1)


def assert_extremes(model, gradients):
    for name, g in gradients.items():
        found = unpacked(model.get_parameter(name).extremes)
        reference.assert_close(found["largest"], g.abs().amax(0))
        assert found["samples"] == len(g)


class Squares(GradientStatistic):
    """It returns the very tensor that SumGradSquared does, or that and a number."""

    needs = SumGradSquared.needs

    def __init__(self, field, rule=Summed, wrap=lambda x: x):
        super().__init__(field)
        self.rule, self.wrap = rule, wrap

    def evaluate(self, gradients):
        return self.wrap(gradients[self.needs[0]])

    def merge_rule(self):
        return self.rule(power=2)


class LastAdded(Summed):
    def merge(self, parts):
        return parts[-1].result


def test_users_results_merge_by_their_rules():
    model, x, y = routed()
    expected, _ = one_pass(model, SUM, x, y)
    last = one_pass(model, SUM, *split(x, y)[-1])[0]["sum_grad_squared"]
    paired = Squares("paired", wrap=lambda x: (x, x.sum().item()))
    own = Extremes(Record), Squares("squares"), Squares("last", LastAdded), paired
    meter = Accumulator(model, SumGradSquared(), *own)
    feed(meter, split(x, y))
    meter.finish()
    assert_extremes(model, expected["grad_batch"])
    squares = expected["sum_grad_squared"]
    reference.assert_results(model, {"sum_grad_squared": squares, "squares": squares})
    reference.assert_close(model.experts[1].weight.last, last["experts.1.weight"])
    assert model.experts[0].bias.paired[1] == pytest.approx(squares["experts.0.bias"].sum().item())


def test_an_error_while_merging_costs_the_step_alone():
    class Fragile(Summed):
        def merge(self, parts):
            if len(parts) > 1:
                raise MemoryError
            return parts[0].result

    model, x, y = classification()
    meter = Accumulator(model, Variance(), Squares("squares", Fragile))
    with pytest.raises(MemoryError):
        feed(meter, split(x, y))
    with pytest.raises(UsageError, match="this step has no results"):
        meter.finish()
    assert not has_results(model)
    feed(meter, [(x, y)])
    meter.finish()
    reference.assert_results(model, {"variance": one_pass(model, SUM, x, y)[0]["variance"]})


def test_a_model_that_holds_its_meter_can_be_pickled_between_steps():
    model = nn.Linear(3, 2).double()
    model.meter = Accumulator(model, BatchGrad())
    model, x = pickle.loads(pickle.dumps(model)), torch.randn(5, 3).double()
    for part in x.split(3):
        with model.meter:
            model(part).sum().backward()
    model.meter.finish()
    reference.assert_close(model.weight.grad_batch, x[:, None].expand(5, 2, 3))
