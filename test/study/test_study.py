"""Norms, the noise scale and signal to noise, and their pictures."""

import copy
import itertools
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from bpext import (
    GradientHookWarning,
    OutsideGradientWarning,
    UsageError,
    backpack,
    check,
    extend,
    plot,
)
from bpext.extensions import BatchL2Grad, ClippedGrad, Variance
from bpext.study import (
    NoiseScale,
    accumulate,
    gradient_noise_scale,
    per_sample_norms,
    remove_scale,
    signal_to_noise,
)
from test import reference


def problem(samples=12):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    return model, torch.randn(samples, 3).double() + 1, torch.randn(samples, 2).double() + 2


def gradients(model, loss, x, y):
    twin = copy.deepcopy(model)
    outputs = twin(x)
    found = reference.per_sample_gradients(twin, outputs, loss(outputs, y))
    return {name: g.flatten(1) for name, g in found.items()}


def step(model, loss, x, y, *extensions):
    model.zero_grad()
    with backpack(BatchL2Grad(), *extensions):
        loss(extend(model)(x), y).backward()


def estimate(g):
    """The sample covariance's trace, and the mean product of two different samples."""
    products = g @ g.T
    return g.var(0).sum().item(), products[~torch.eye(len(g), dtype=torch.bool)].mean().item()


@pytest.mark.parametrize("extensions", [(), (Variance(),)], ids=["norms", "with variance"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("batched", [False, True])
def test_summaries_follow_their_definitions(reduction, extensions, batched):
    (model, x, y), loss = problem(), nn.MSELoss(reduction=reduction)
    model[0].bias.requires_grad_(False)
    each = gradients(model, loss, x, y)
    whole = torch.cat(list(each.values()), 1)
    if batched:
        accumulate(model, loss, zip(x.split(5), y.split(5)), BatchL2Grad(), *extensions)
    else:
        step(model, loss, x, y, *extensions)
    reference.assert_close(per_sample_norms(model), whole.norm(dim=1))
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-9)
    ratios = {name: estimate(g)[1] / estimate(g)[0] for name, g in each.items()}
    assert signal_to_noise(model) == pytest.approx(ratios, rel=1e-9)


def test_noise_scale_does_not_depend_on_the_reduction():
    model, x, y = problem()
    scales = []
    for reduction in ("mean", "sum"):
        step(model, nn.MSELoss(reduction=reduction), x, y)
        scales.append(float(gradient_noise_scale(model)))
    assert scales[0] == pytest.approx(scales[1], rel=1e-9)


def test_a_variance_left_from_an_earlier_step_is_not_used():
    (model, x, y), loss = problem(), nn.MSELoss()
    whole = torch.cat(list(gradients(model, loss, x, y).values()), 1)
    step(model, loss, x, -y, Variance())
    step(model, loss, x, y)
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-9)


def test_noise_and_signal_are_unbiased_over_all_possible_batches():
    (model, x, y), loss = problem(3), nn.MSELoss(reduction="sum")
    population = torch.cat(list(gradients(model, loss, x, y).values()), 1)
    found = []
    for batch in map(list, itertools.product(range(3), repeat=3)):
        step(model, loss, x[batch], y[batch])
        found.append(gradient_noise_scale(model))
    expected = torch.stack([population.var(0, correction=0), population.mean(0).square()]).sum(1)
    reference.assert_close(torch.tensor(found, dtype=torch.float64).mean(0), expected)


def test_no_signal_no_noise_and_no_gradient():
    model = nn.Linear(1, 1, bias=False)
    found = []
    for values in ([1.0, -1.0], [2.0, 2.0], [0.0, 0.0]):
        step(model, lambda out, _: out.sum(), torch.tensor(values)[:, None], None)
        found += [gradient_noise_scale(model).scale, signal_to_noise(model)["weight"]]
    assert found == pytest.approx([math.inf, 0, 0, math.inf, math.nan, math.nan], nan_ok=True)


def test_results_under_autocast_are_accepted():
    model, x, y = problem()
    model.float()
    with torch.autocast("cpu"):
        step(model, nn.MSELoss(), x.float(), y.float(), Variance())
    expected = sum(p.variance.sum().item() for p in model.parameters()) * 12 / 11
    assert gradient_noise_scale(model).noise == pytest.approx(expected)


def test_missing_or_mismatched_results_are_refused():
    (model, x, y), loss = problem(), nn.MSELoss()
    with pytest.raises(UsageError, match=r"Pass BatchL2Grad\(\)"):
        per_sample_norms(model)
    step(model, loss, x[:1], y[:1])
    with pytest.raises(UsageError, match="at least 2 samples"):
        gradient_noise_scale(model)
    model.zero_grad()
    with backpack(ClippedGrad(1, replace_grad=True), BatchL2Grad()):
        loss(model(x), y).backward()
    with pytest.raises(UsageError, match="holds a clipped sum"):
        gradient_noise_scale(model)
    with model[0].bias.register_hook(torch.neg), pytest.warns(GradientHookWarning):
        step(model, loss, x, y)
    with pytest.raises(UsageError, match="A hook has changed"):
        signal_to_noise(model)


def test_gradients_that_were_not_cleared_are_refused():
    (model, x, y), loss = problem(), nn.MSELoss()
    step(model, loss, x, y)
    expected = gradient_noise_scale(model)
    with backpack(BatchL2Grad()):
        loss(model(x), y).backward()
    with pytest.raises(UsageError, match="held other gradients"):
        gradient_noise_scale(model)
    accumulate(model, loss, [(x, y)], BatchL2Grad())
    assert gradient_noise_scale(model) == pytest.approx(expected, rel=1e-9)
    model.zero_grad(set_to_none=False)
    with backpack(BatchL2Grad()):
        loss(model(x), y).backward()
    assert gradient_noise_scale(model) == pytest.approx(expected, rel=1e-9)


def test_a_partly_extended_model_has_no_whole_norm():
    model, x, _ = problem()
    extend(model[2])
    with backpack(BatchL2Grad()):
        model(x).sum().backward()
    with pytest.raises(UsageError, match=r"would leave out '0\.weight'"):
        per_sample_norms(model)


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_histogram_counts_every_sample(ax):
    norms = torch.tensor([0.0, 0.1, 0.1, 0.1, 5.0, 5.0])
    plot.per_sample_norms(norms, marked=[4, 5], labels=("a", "b"), ax=ax).figure.canvas.draw()
    assert [patch.get_xy()[:, 1].max() for patch in ax.patches] == [3, 2]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
    assert "1 zero" in ax.get_xlabel()


def test_noise_scale_line_is_a_ratio_of_averages(ax):
    estimates = [NoiseScale(4, 2), NoiseScale(math.inf, math.nan), NoiseScale(4, -0.5)]
    plot.gradient_noise_scale(estimates, [10, 20, 30], smoothing=0.5, ax=ax).figure.canvas.draw()
    assert ax.lines[1].get_xydata().tolist() == [[10, 2], [20, 2], [30, 12]]


def test_every_parameter_has_a_row(ax):
    plot.signal_to_noise({"a": 0.02, "b": 0.0, "c": math.inf}, ax=ax).figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b", "c"]
    assert ax.lines[0].get_xydata().tolist() == [[0.02, 0]]
    assert [text.get_text() for text in ax.texts] == ["no signal", "no noise"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.per_sample_norms(torch.zeros(3)), "positive"),
        (lambda: plot.gradient_noise_scale([1.0]), "what `gradient_noise_scale` returned"),
        (lambda: plot.gradient_noise_scale([NoiseScale(1, 1)], [1, 2]), "2 steps for 1"),
        (lambda: plot.gradient_noise_scale([NoiseScale(1, 1)], smoothing=1), "below 1"),
        (lambda: plot.signal_to_noise({}), "by name"),
    ],
)
def test_plots_refuse_bad_input(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_plotting_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"bpext\[plot\]"):
        plot.per_sample_norms(torch.ones(3))


def test_importing_needs_no_optional_package():
    code = (
        "import sys; sys.modules.update(matplotlib=None, tqdm=None, sklearn=None); "
        "import bpext, bpext.plot, bpext.study"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def another_pass(model):
    with backpack(Variance()):
        model(torch.randn(5, 3).double()).sum().backward()


def failed_accumulation(model):
    batches = [(torch.randn(5, 3).double(), torch.zeros(5, 2).double()), None]
    with pytest.raises(UsageError, match="must be a pair"):
        accumulate(model, nn.MSELoss(), batches, BatchL2Grad())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True),
        lambda model: nn.utils.clip_grad_value_(model[0].parameters(), 1e-3),
        lambda model: setattr(model[0].weight, "grad", model[0].weight.grad / 2),
        lambda model: [parameter.grad.data.mul_(0.99) for parameter in model.parameters()],
        lambda model: model.zero_grad(),
        lambda model: remove_scale(model, Variance(), scale=2),
        lambda model: check(model, torch.sum, torch.randn(5, 3).double(), BatchL2Grad()),
        another_pass,
        failed_accumulation,
    ],
)
def test_what_happens_after_the_pass_leaves_the_noise_scale_alone(change):
    (model, x, y), loss = problem(), nn.MSELoss()
    whole = torch.cat(list(gradients(model, loss, x, y).values()), 1)
    step(model, loss, x, y, Variance())
    change(model)
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-9)


@pytest.mark.parametrize("case", ["penalty", "optimiser in a hook", "autograd.grad"])
def test_the_noise_scale_is_the_samples_whatever_grad_holds(case):
    (model, x, y), loss = problem(), nn.MSELoss()
    whole = torch.cat(list(gradients(model, loss, x, y).values()), 1)
    if case == "optimiser in a hook":
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    value = loss(extend(model)(x), y)
    with backpack(BatchL2Grad()):
        if case == "penalty":
            with pytest.warns(OutsideGradientWarning):
                (value + model[0].weight.square().sum()).backward()
        elif case == "autograd.grad":
            torch.autograd.grad(value, list(model.parameters()))
        else:
            value.backward()
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-9)
    assert set(vars(model[0].weight)) == {"batch_l2"}


def test_parts_of_a_model_are_rescaled_and_read_on_their_own():
    (model, x, y), loss = problem(), nn.MSELoss()
    each = gradients(model, loss, x, y)
    step(model, lambda *pair: 8 * loss(*pair), x, y)
    remove_scale(model[0], BatchL2Grad(), scale=8)
    part = torch.cat([each["0.weight"], each["0.bias"]], 1)
    assert gradient_noise_scale(model[0]) == pytest.approx(estimate(part), rel=1e-9)
    remove_scale(model[2], BatchL2Grad(), scale=8)
    whole = torch.cat(list(each.values()), 1)
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-9)


def test_a_large_or_sparse_gradient_keeps_its_digits():
    model = nn.Sequential(nn.Embedding(3, 2048, sparse=True), nn.Linear(2048, 2048))
    x, y, loss = torch.tensor([0, 1, 1, 2]), torch.randn(4, 2048) + 3, nn.MSELoss()
    each = gradients(copy.deepcopy(model).double(), loss, x, y.double())
    step(model, loss, x, y)
    whole = torch.cat(list(each.values()), 1)
    assert gradient_noise_scale(model) == pytest.approx(estimate(whole), rel=1e-5)
