"""`ClippedGrad`'s groups, normalising and `replace_grad`, and empty batches."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.extensions import ClippedGrad
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension, FirstOrderModuleExtension
from test import reference, zoo
from test.core.engine.test_hostile_models import RandomModel

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def clipped(gradients, max_norm, gamma=None):
    norms = torch.cat([g.reshape(len(g), g.shape[1:].numel()) for g in gradients.values()], 1).norm(
        dim=1
    )
    factors = (max_norm / norms).clamp(max=1) if gamma is None else max_norm / (norms + gamma)
    return {name: torch.tensordot(factors, g, 1) for name, g in gradients.items()}


def in_groups(model, gradients, count, gamma=None):
    """Groups that take turns at the parameters, and what they should give."""
    named, groups, expected = list(reference.trainable(model).items()), [], {}
    for number in range(count):
        own = dict(named[number::count])
        groups.append({"params": iter(own.values()), "max_norm": 0.05 * (number + 1)})
        if reached := {name: g for name, g in gradients.items() if name in own}:
            expected |= clipped(reached, groups[-1]["max_norm"], gamma)
    return groups, expected


def problem(samples=5):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3)).double()
    x = torch.randn(samples, 2, 4).double()
    gradients = reference.gradients_of_terms(model, model(x).square().sum((1, 2)))
    return extend(model), x, gradients


def run(model, x, *extensions, **options):
    with backpack(*extensions):
        model(x).square().sum().backward(**options)


@pytest.mark.parametrize("name", zoo.CASES)
def test_grad_is_replaced_on_every_model(name):
    case = zoo.CASES[name]
    torch.manual_seed(0)
    model = case.build().double()
    inputs = [x.double() if x.is_floating_point() else x for x in case.data(3, 5)]
    plain = copy.deepcopy(model)
    case.extend(model)
    torch.manual_seed(1)
    gradients = reference.gradients_of_terms(plain, case.terms(plain, *inputs))
    groups, expected = in_groups(model, gradients, 1 + len(name) % 2)
    torch.manual_seed(1)
    with backpack(ClippedGrad(groups, replace_grad=True)):
        (case.objective or case.terms)(model, *inputs).sum().backward()
    reference.assert_results(model, {"grad": expected})


@pytest.mark.parametrize("seed", range(12))
def test_grad_is_replaced_among_hooks_functions_and_checkpoints(seed):
    torch.manual_seed(seed)
    model, x = RandomModel(random.Random(seed), 4, seed % 2).double(), torch.randn(5, 3).double()
    plain = copy.deepcopy(model)
    plain.hostile = False
    gradients = reference.gradients_of_terms(plain, plain(x).square().sum(1))
    try:
        run(extend(model), x, ClippedGrad(0.5, replace_grad=True))
    except bpext.UnsupportedError:
        assert model.may_be_refused(products=False)
    else:
        reference.assert_results(model, {"grad": clipped(gradients, 0.5)})


@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"normalize": True, "gamma": 2.0}])
def test_groups_and_normalising(count, options):
    model, x, gradients = problem()
    groups, expected = in_groups(
        model, gradients, count, options.get("gamma", 0.01) if options else None
    )
    extension = ClippedGrad(groups, **options)
    for others in ([], [ext.BatchL2Grad()]):
        model.zero_grad()
        run(model, x, *others, extension)
        totals = {name: g.sum(0) for name, g in gradients.items()}
        reference.assert_results(model, {"clipped_grad": expected, "grad": totals})
    extension.replace_grad = True
    assert bpext.check(model, lambda out: out.square().sum(), x, extension)


def test_normalising_leaves_a_zero_gradient_zero():
    model = extend(nn.Linear(2, 1, bias=False))
    with backpack(ClippedGrad(3, normalize=True, gamma=0)):
        model(torch.tensor([[0.0, 0.0], [0.0, 1e-30], [1e-3, 0.0]])).sum().backward()
    torch.testing.assert_close(model.weight.clipped_grad, torch.tensor([[3.0, 0.0]]))


def test_a_group_is_freed_as_soon_as_it_is_done():
    layers = [nn.Linear(256, 256) for _ in range(3)]
    model, kept, alive = extend(nn.Sequential(*layers)), [], []

    class Watching(ClippedGrad):
        def evaluate(self, gradients):
            alive.append(sum(form() is not None for form in kept))
            form, squares = super().evaluate(gradients)
            kept.append(weakref.ref(form))
            return form, squares

    run(
        model,
        torch.randn(8, 256),
        Watching([{"params": x.parameters(), "max_norm": 1} for x in layers]),
    )
    assert alive == [0, 1] * 3


def test_every_parameter_needs_exactly_one_group():
    model, x, gradients = problem()
    first, rest = (
        {"params": list(part.parameters()), "max_norm": 1} for part in (model[0], model[1:])
    )
    with pytest.raises(bpext.UsageError, match=r"\[6\] is in two groups"):
        ClippedGrad([first, rest, {"params": model[0].bias, "max_norm": 1}])
    with pytest.raises(bpext.UsageError, match=r"'0\.weight', '0\.bias' is in no group"):
        run(model, x, ClippedGrad([rest], replace_grad=True))
    assert all(p.grad is None for p in model.parameters())
    model[0].requires_grad_(False)
    for groups in ([rest], [first, rest], [{"params": model.named_parameters(), "max_norm": 1}]):
        run(model, x, ClippedGrad(groups))
        own = {name: g for name, g in gradients.items() if name[0] != "0"}
        reference.assert_results(model, {"clipped_grad": clipped(own, 1)})


@pytest.mark.parametrize(
    ("max_norm", "options"),
    [
        ([], {}),
        ([1.0], {}),
        ([{"params": []}], {}),
        ([{"params": [], "max_norm": 0}], {}),
        (1, {"gamma": 1}),
        (1, {"gamma": -1, "normalize": True}),
    ],
)
def test_bad_options(max_norm, options):
    with pytest.raises(ValueError, match=r"max_norm|gamma"):
        ClippedGrad(max_norm, **options)


def test_replaced_gradients_add_up_and_pass_the_parameters_hooks_once():
    model, x, gradients = problem()
    seen = []
    model[0].weight.register_hook(seen.append)
    model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(None))
    model[3].bias.grad = torch.ones(3).double()
    for part in x.requires_grad_().split(3):
        run(model, part, ext.BatchGrad(), ClippedGrad(0.5, replace_grad=True))
    expected = clipped(gradients, 0.5)
    expected["3.bias"] += 1
    reference.assert_results(model, {"grad": expected})
    reference.assert_first_order(model, {n: g[3:] for n, g in gradients.items()}, ["grad_batch"])
    assert len(seen) == 4 and not hasattr(model[0].weight, "clipped_grad")
    reference.assert_close(x.grad, torch.autograd.grad(model(x).square().sum(), x)[0])


def test_the_unclipped_gradient_is_not_computed():
    model, x = extend(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))), torch.randn(64, 512)
    counts = []
    for extensions in ([], [ClippedGrad(1, replace_grad=True)]):
        with FlopCounterMode(display=False) as counter:
            run(model, x, *extensions)
        counts.append(counter.get_total_flops())
    assert counts[1] < 1.01 * counts[0]


def test_other_calls_of_the_engine():
    model, x, gradients = problem()
    extension, names = ClippedGrad(0.5, replace_grad=True), list(gradients)
    with backpack(extension):
        found = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    for name, total in zip(names, found):
        reference.assert_close(total, clipped(gradients, 0.5)[name])
    with pytest.raises(bpext.UnsupportedError, match="create_graph"):
        run(model, x, extension, create_graph=True)
    with pytest.raises(bpext.UsageError, match="Two extensions"):
        run(model, x, extension, ClippedGrad(1, replace_grad=True))
    run(model, x, extension, inputs=list(model[3].parameters()))
    reference.assert_results(model, {"grad": clipped({n: gradients[n] for n in names[4:]}, 0.5)})


def test_the_returned_sums_are_differentiable():
    model, x, _ = problem()

    def total(x):
        with backpack(ClippedGrad(0.5, replace_grad=True)):
            loss = model(x).square().sum()
            return torch.autograd.grad(loss, list(model.parameters()), create_graph=True)[0]

    assert total(x).requires_grad and torch.autograd.gradcheck(
        total, x.requires_grad_(), fast_mode=True
    )


def test_a_group_with_a_parameter_outside_the_model_is_refused():
    (model, x, _), head = problem(), nn.Linear(3, 1).double()
    group = {"params": [*model.parameters(), head.bias], "max_norm": 1}
    with pytest.raises(bpext.UsageError, match="no extended model"):
        run(nn.Sequential(model, head), x, ClippedGrad([group]))


def test_replaced_gradient_under_autocast_with_a_scaler():
    model, x, gradients = problem()
    scaler, model = torch.amp.GradScaler("cpu", 1024.0), model.float()
    optimizer = torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x.float()).float().square().sum()
    with backpack(ClippedGrad(0.5 * scaler.get_scale(), replace_grad=True)):
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    for parameter, total in zip(model.parameters(), clipped(gradients, 0.5).values()):
        torch.testing.assert_close(parameter.grad, total.float(), atol=0.02, rtol=0.05)


FIRST_ORDER = {
    ext.BatchGrad: lambda p: (0, *p.shape),
    ext.BatchL2Grad: lambda p: (0,),
    ext.BatchDotGrad: lambda p: (0, 0),
    ext.SumGradSquared: lambda p: p.shape,
    ext.Variance: lambda p: p.shape,
    lambda: ClippedGrad(1): lambda p: p.shape,
}


@pytest.mark.parametrize("name", [x for i, x in enumerate(zoo.CASES) if i % 3 == 0 or "first" in x])
def test_an_empty_batch_gives_zeros_and_results_of_length_0(name):
    case = zoo.CASES[name]
    model = case.build()
    try:
        inputs = case.data(0, 5)
        (case.objective or case.terms)(model, *inputs).sum().backward()
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError, AttributeError):
        pytest.skip("plain PyTorch cannot run it on an empty batch")
    reached = [p for p in model.parameters() if p.grad is not None]
    case.extend(model)
    extensions = {make(): shape for make, shape in FIRST_ORDER.items()}
    for active in (extensions, [ClippedGrad(1, normalize=True, replace_grad=True)]):
        model.zero_grad()
        with backpack(*active):
            (case.objective or case.terms)(model, *inputs).sum().backward()
        for parameter in reached:
            assert not parameter.grad.to_dense().any()
            for extension, shape in extensions.items() if active is extensions else ():
                found = getattr(parameter, extension.savefield)
                torch.testing.assert_close(found, parameter.new_zeros(shape(parameter)))


def test_an_empty_batch_between_others():
    model, x, gradients = problem()
    for part in (x[:0], x[:2], x[:0], x[2:]):
        with backpack(ClippedGrad(0.5, replace_grad=True), ext.BatchL2Grad()):
            loss = model(part).square().sum((1, 2))
            (loss.mean() * len(part)).backward()  # The mean of nothing is NaN.
        assert bpext.per_sample_norms(model).shape == (len(part),)
    reference.assert_results(model, {"grad": clipped(gradients, 0.5)})
    bpext.call_for_per_sample_grads(model)(x[:0]).sum().backward()
    assert model[0].weight.grad_sample.shape == (0, 6, 4)


def test_an_empty_batch_reaches_a_users_rule():
    class Rule(FirstOrderModuleExtension):
        def bias(self, extension, module, g_inp, g_out, bpQuantities):
            return g_out[0], module.input0

    model = extend(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)))
    rules = {nn.Linear: Rule(params=["bias"])}
    run(model, torch.randn(0, 4), FirstOrderBackpropExtension("seen", rules, "SILENT"))
    assert [x.shape for x in model[0].bias.seen] == [(0, 3), (0, 4)]


@pytest.mark.parametrize("make", [ext.DiagGGNExact, ext.KFAC, ext.DiagHessian, ext.GGNMP, ext.KFRA])
def test_curvature_refuses_an_empty_batch(make):
    model, loss = extend(nn.Linear(4, 3)), extend(nn.MSELoss())
    with pytest.raises(bpext.BpextError, match="empty"), backpack(make()):
        loss(model(torch.randn(0, 4)), torch.randn(0, 3)).backward()


@pytest.mark.parametrize("replace", [False, True])
def test_micro_batches_of_which_some_are_empty(replace):
    model, x, gradients = problem()
    groups, expected = in_groups(model, gradients, 2, gamma=0.01)
    extension = ClippedGrad(groups, normalize=True, replace_grad=replace)
    expected = {"grad" if replace else "clipped_grad": expected}
    statistics = [ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance()]
    for others in ([], statistics):
        model.zero_grad()
        meter = bpext.Accumulator(model, extension, *others)
        for part in (x[:0], x[:0], x[:2], x[:0], x[2:]):
            with meter:
                model(part).square().sum().backward()
        meter.finish()
        reference.assert_results(model, expected)
    reference.assert_first_order(model, gradients)
    with meter:
        model(x[:0]).sum().backward()
    meter.finish()
    assert model[0].bias.grad_batch.shape == (0, 6) and not model[0].bias.variance.any()
    batches = [(part, torch.zeros(len(part), 2, 3).double()) for part in x.split(2)]
    bpext.accumulate(model, nn.MSELoss(reduction="sum"), batches, extension)
    reference.assert_results(model, expected)


@pytest.mark.parametrize("make", [ext.DiagGGNExact, ext.KFLR])
def test_curvature_beside_a_replaced_gradient(make):
    (model, x, gradients), loss = problem(), extend(nn.MSELoss(reduction="sum"))
    model[1].requires_grad_(False)
    found, field = [], make().savefield
    for others in ([], [ClippedGrad(0.5, replace_grad=True)]):
        model.zero_grad()
        with backpack(make(), *others):
            loss(model(x), torch.zeros(5, 2, 3).double()).backward()
        found.append(getattr(model[0].weight, field))
    torch.testing.assert_close(*found)
    trained = {name: g for name, g in gradients.items() if name[0] != "1"}
    reference.assert_results(model, {"grad": clipped(trained, 0.5)})
