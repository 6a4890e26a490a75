"""Losses without a module, and objectives of several terms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test.dense_curvature import Dense, Problem, jacobian, randn
from test.reference import assert_close, assert_results

N, C = 4, 3
LABELS, SOFT = torch.tensor([0, 2, -100, 1]), torch.linspace(0.1, 0.9, N * C).double().view(N, C)
CLASSES = LABELS.clamp(min=0)
OBJECTIVES = {
    "cross_entropy": lambda z: F.cross_entropy(z, LABELS),
    "smoothed": lambda z: F.cross_entropy(z, LABELS, SOFT[1], label_smoothing=0.2),
    "soft targets": lambda z: F.cross_entropy(z, SOFT, reduction="sum"),
    "nll": lambda z: F.nll_loss(z.log_softmax(1), LABELS),
    "kl_div": lambda z: F.kl_div(z.log_softmax(1), SOFT, reduction="batchmean"),
    "unreduced": lambda z: (F.cross_entropy(z / 2, LABELS, reduction="none") * SOFT[:, 0]).sum(),
    "mse": lambda z: F.mse_loss(z, SOFT),
    "huber": lambda z: F.huber_loss(z, SOFT, delta=0.5),
    "bce": lambda z: F.binary_cross_entropy_with_logits(z, SOFT, pos_weight=SOFT[0]),
    "poisson": lambda z: F.poisson_nll_loss(z, SOFT),
    "gaussian": lambda z: F.gaussian_nll_loss(z, SOFT, SOFT + 1),
    "multilabel": lambda z: F.multilabel_soft_margin_loss(z, SOFT.round()),
    "by hand": lambda z: (z - SOFT).square().mean(),
    "z-loss": lambda z: F.cross_entropy(z, LABELS) + 0.1 * (z.logsumexp(1) + 9).square().mean(),
    "with l1": lambda z: F.mse_loss(z, SOFT) + F.l1_loss(z, SOFT) + z[:, 0].sum(),
}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, C)).double()


def hessian(value, parameter):
    (grad,) = torch.autograd.grad(value, parameter, create_graph=True)
    return jacobian(grad, parameter)


@pytest.mark.parametrize("beside_a_module", [False, True])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_term_counts(name, beside_a_module):
    def objective(losses, z):
        return OBJECTIVES[name](z) + (losses[0](z, CLASSES) if beside_a_module else 0)

    problem = Problem(mlp(), randn(N, 2), objective=objective)
    dense = Dense(problem)
    model = problem.run(ext.DiagGGNExact(), ext.DiagHessian(), ext.HMP(), ext.GGNMP())
    value = objective(problem.losses, dense.out)
    for key, parameter in dense.parameters.items():
        ours, whole = model.get_parameter(key), hessian(value, parameter)
        units = torch.eye(parameter.numel()).double().view(-1, *parameter.shape)
        assert_close(ours.diag_ggn_exact.flatten(), dense.ggn(key).diag())
        assert_close(ours.ggnmp(units).flatten(1), dense.ggn(key))
        assert_close(ours.diag_h.flatten(), whole.diag())
        assert_close(ours.hmp(units).flatten(1), whole)


class Scoring(nn.Module):
    def __init__(self, returns_logits):
        super().__init__()
        self.body, self.returns_logits = mlp(), returns_logits

    def forward(self, x):
        logits = self.body(x)
        loss = F.cross_entropy(logits, LABELS)
        return (loss, logits) if self.returns_logits else (loss,)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_model_that_computes_its_loss(returns_logits):
    model, x = extend(Scoring(returns_logits)), randn(N, 2)
    dense = Dense(Problem(mlp(), x, objective=lambda _, z: F.cross_entropy(z, LABELS)))
    with backpack(ext.DiagGGNExact()):
        model(x)[0].backward()
    expected = {key: dense.ggn(key).diag().view(p.shape) for key, p in dense.parameters.items()}
    assert_results(model.body, {"diag_ggn_exact": expected})


@pytest.mark.parametrize("make", [lambda: ext.KFAC(3), ext.KFRA, ext.DiagHessianMC])
def test_other_curvatures_are_those_of_the_module(make):
    x = randn(N, 2)
    by_function = Problem(mlp(), x, objective=lambda _, z: F.cross_entropy(z, LABELS))
    by_module = Problem(mlp(), x, objective=lambda losses, z: losses[0](z, LABELS))
    ours, theirs = (one.run(make())[0].weight for one in (by_function, by_module))
    torch.testing.assert_close(getattr(ours, make().savefield), getattr(theirs, make().savefield))


@pytest.mark.parametrize("sizes", [(5, 3), (2, 6), (4, 4)])
def test_a_physics_informed_loss(sizes):
    def residuals(model):
        x = inner.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slopes.sum(1), model(edge)[:, 0]

    plain, (inner, edge) = mlp(), (randn(size, 2) for size in sizes)
    model, mse = extend(copy.deepcopy(plain)), extend(nn.MSELoss())
    loss = sum(mse(x, torch.zeros_like(x)) for x in residuals(model))
    with backpack(ext.DiagGGNExact()):
        loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        expected = sum(2 * jacobian(x, theirs).square().mean(0) for x in residuals(plain))
        assert_close(ours.diag_ggn_exact.flatten(), expected)


@pytest.mark.parametrize("name", ["soft targets", "mse", "bce", "poisson", "z-loss"])
@pytest.mark.parametrize("extension", [ext.DiagGGNExact, ext.DiagHessian, ext.KFLR, ext.GGNGram])
@pytest.mark.parametrize("by_module", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_result_with_a_history_has_the_right_derivative(name, extension, by_module):
    class Loss(nn.Module):
        def forward(self, z):
            return OBJECTIVES[name](z)

    def result(shift, create_graph=False):
        model, loss = extend(mlp()), extend(Loss()) if by_module else OBJECTIVES[name]
        model[0].weight.data += shift * direction
        with backpack(one := extension()):
            torch.autograd.grad(loss(model(x)), [*model.parameters()], create_graph=create_graph)
        found = getattr(model[0].weight, one.savefield)
        return model, sum(
            part.square().sum() for part in (found if type(found) is list else [found])
        )

    x, direction = randn(N, 2), randn(4, 2)
    model, value = result(0, True)
    try:
        (grad,) = torch.autograd.grad(value, model[0].weight)
    except bpext.UnsupportedError as error:
        assert "cannot be differentiated" in str(error)
        assert extension is ext.DiagHessian
        return
    slope = (result(1e-6)[1] - result(-1e-6)[1]) / 2e-6
    assert float((grad * direction).sum()) == pytest.approx(float(slope), rel=1e-5)


def test_a_frozen_model_that_returns_its_loss_and_its_logits_is_no_loss_module():
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp().requires_grad_(False)

        def forward(self, x):
            logits = self.layers(x)
            return F.cross_entropy(logits, CLASSES), logits

    class Prompted(nn.Module):
        def __init__(self):
            super().__init__()
            self.prompt, self.base = nn.Parameter(randn(2)), Frozen()

        def forward(self, x):
            return self.base(x + self.prompt)

    model, x, vector = Prompted(), randn(N, 2), randn(2)
    loss, logits = model(x)
    slopes = jacobian(logits, model.prompt)
    expected = slopes.T @ hessian(loss, logits) @ slopes
    with backpack(ext.DiagGGNExact(), ext.GGNMP()):
        extend(model)(x)[0].backward()
    assert_close(model.prompt.diag_ggn_exact, expected.diag())
    assert_close(model.prompt.ggnmp(vector), expected @ vector)
