"""The curvature of whatever `backward` was called on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.derivatives import losses as closed_forms
from test.dense_curvature import C, Dense, N, Net, Problem, randn
from test.extensions.test_curvature import assert_blocks
from test.reference import assert_close, assert_results

T = N
_generator = torch.Generator().manual_seed(0)
LABELS = torch.tensor([[0, 2, 1], [1, 1, 0], [2, 0, 0]])
IGNORED = LABELS.masked_fill(LABELS == 1, -100)
SOFT = torch.rand(N, C, T, generator=_generator, dtype=torch.float64)
CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0], dtype=torch.float64)
MASK = torch.tensor([[1.0, 0, 2], [0, 0, 0], [1, 1, 1]], dtype=torch.float64)


class Wrapped(nn.Module):
    def __init__(self, body, inner=None):
        super().__init__()
        self.body, self.inner = body, inner

    def forward(self, *args):
        return self.body(self, *args)


def of(target):
    return lambda losses, out: losses[0](out, target)


def rows(out):
    return out.movedim(1, 2).reshape(-1, C)


def part_and_total(module, out):
    part = F.cross_entropy(out, LABELS)
    return {"part": part, "total": 2 * part + out.pow(4).mean()}


def change_after_keywords(losses, out):
    losses[0].reduction = "sum"
    value = losses[0](out, target=LABELS)
    losses[0].reduction = "mean"
    return value


CE = nn.CrossEntropyLoss
OBJECTIVES = {
    "weights": ([CE(CLASS_WEIGHTS)], of(LABELS)),
    "ignored": ([CE(CLASS_WEIGHTS, label_smoothing=0.2)], of(IGNORED)),
    "other_ignore_index": ([CE(ignore_index=0, reduction="sum")], of(LABELS)),
    "soft": ([CE(CLASS_WEIGHTS, label_smoothing=0.1)], of(SOFT)),
    "keywords": ([CE()], lambda ls, out: ls[0](target=LABELS, input=out)),
    "shifted": ([CE()], lambda ls, out: ls[0](rows(out[..., :-1]), LABELS[:, 1:].flatten())),
    "time_major": (
        [CE()],
        lambda ls, out: ls[0](out.permute(2, 0, 1).flatten(0, 1), LABELS.flatten()),
    ),
    "selected": ([CE()], lambda ls, out: ls[0](out.movedim(1, 2)[MASK > 0], LABELS[MASK > 0])),
    "mse": ([nn.MSELoss()], of(SOFT)),
    "mse_swapped": ([nn.MSELoss()], lambda ls, out: ls[0](SOFT, out)),
    "mse_of_both": ([nn.MSELoss()], lambda ls, out: ls[0](out[:, 0], 2 * out[:, 1])),
    "bce": ([nn.BCEWithLogitsLoss(SOFT[0], pos_weight=CLASS_WEIGHTS)], of(SOFT)),
    "scaled": ([CE()], lambda ls, out: 0.3 * ls[0](out, LABELS) / 2 + 1),
    "sum": ([CE(), nn.MSELoss()], lambda ls, out: ls[0](out, LABELS) + 2 * ls[1](out, SOFT)),
    "called_twice": ([CE()], lambda ls, out: ls[0](out, LABELS) + ls[0](2 * out, IGNORED)),
    "masked": ([CE(reduction="none")], lambda ls, out: (ls[0](out, LABELS) * MASK).sum() / 5),
    "huber": ([nn.HuberLoss(delta=0.5)], of(SOFT)),
    "poisson": ([nn.PoissonNLLLoss()], of(SOFT)),
    "functional": (
        [Wrapped(lambda m, out: F.cross_entropy(out, LABELS))],
        lambda ls, out: ls[0](out),
    ),
    "unreduced_own": (
        [Wrapped(lambda m, out: out.flatten(1).logsumexp(1))],
        lambda ls, out: ls[0](out) @ CLASS_WEIGHTS,
    ),
    "delegating": (
        [Wrapped(lambda m, out: m.inner(rows(out), IGNORED.flatten()), CE())],
        lambda ls, out: ls[0](out),
    ),
    "with_penalty": (
        [Wrapped(lambda m, out: m.inner(out, LABELS) + out.pow(4).mean(), CE())],
        lambda ls, out: ls[0](out),
    ),
    "row_by_row": (
        [CE()],
        lambda ls, out: sum(ls[0](out[n, :, 0], LABELS[n, 0]) for n in range(N)),
    ),
    "scalars": (
        [nn.BCEWithLogitsLoss()],
        lambda ls, out: sum(ls[0](out[n, 0, 1], SOFT[n, 0, 1]) for n in range(N)),
    ),
    "two_outputs": (
        [Wrapped(lambda m, out: (F.cross_entropy(out, LABELS), out.pow(4).mean()))],
        lambda ls, out: sum(ls[0](out)),
    ),
    "part_and_total": ([Wrapped(part_and_total)], lambda ls, out: ls[0](out)["total"]),
    "part_and_total_both_used": (
        [Wrapped(part_and_total)],
        lambda ls, out: sum(ls[0](out).values()),
    ),
    "nested_predictions": (
        [Wrapped(lambda m, outs: F.cross_entropy(outs["all"], LABELS) + outs["first"].exp().sum())],
        lambda ls, out: ls[0]({"all": out, "first": out[:, 0]}),
    ),
    "changed_after_keywords": ([CE()], change_after_keywords),
    "nll": (
        [nn.NLLLoss(CLASS_WEIGHTS)],
        lambda ls, out: ls[0](out.log_softmax(1), IGNORED),
    ),
    "nll_on_rows": (
        [nn.NLLLoss()],
        lambda ls, out: ls[0](out.mT.log_softmax(-1)[:, 1:].flatten(0, 1), LABELS[:, 1:].flatten()),
    ),
    "distillation": (
        [nn.KLDivLoss(reduction="batchmean")],
        lambda ls, out: 4 * ls[0]((out / 2).log_softmax(1), SOFT),
    ),
    "shared_log_softmax": (
        [nn.NLLLoss(), nn.KLDivLoss(reduction="sum", log_target=True)],
        lambda ls, out: ls[0](logs := out.log_softmax(1), LABELS) + ls[1](logs, SOFT.log()),
    ),
    "nll_and_penalty": (
        [Wrapped(lambda m, logs, out: F.nll_loss(logs, LABELS) + out.pow(4).mean())],
        lambda ls, out: ls[0](out.log_softmax(1), 2 * out),
    ),
    "squared_rows": (
        [Wrapped(lambda m, out: m.inner(out, LABELS).square().sum(), CE(reduction="none"))],
        lambda ls, out: ls[0](out),
    ),
}


def problem_with(losses, objective):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.b(m.a(x).cumsum(1).tanh()).movedim(2, 1),
        a=nn.Linear(2, 3),
        b=nn.Linear(3, C),
    )
    return Problem(model, randn(N, T, 2), losses, objective)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_exact_curvature(name):
    problem = problem_with(*OBJECTIVES[name])
    dense = Dense(problem)
    model = problem.run(ext.BatchDiagGGNExact(), ext.DiagHessian(), ext.HMP(), ext.SqrtGGNExact())
    expected = {
        "diag_ggn_exact_batch": dense.diagonals(dense.ggn, batch=True),
        "diag_h": dense.diagonals(dense.hessian),
    }
    assert_results(model, expected)
    assert_blocks(model, "hmp", dense.hessian)
    root = model.a.weight.sqrt_ggn_exact.flatten(2).flatten(0, 1)
    assert_close(root.T @ root, dense.ggn("a.weight"))


@pytest.mark.parametrize(
    "name", ["ignored", "bce", "sum", "masked", "huber", "functional", "selected", "nll_on_rows"]
)
def test_sampled_curvature_converges(name):
    problem = problem_with(*OBJECTIVES[name])
    exact = Dense(problem).ggn("a.weight").diag()
    found = problem.run(ext.DiagGGNMC(3000)).a.weight.diag_ggn_mc.flatten()
    assert (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("inside", [False, True])
def test_squeezed_prediction_of_a_single_sample(inside):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    model = Net(lambda m, x: m.layers(x).squeeze() if inside else m.layers(x), layers=layers)
    problem = Problem(
        model, randn(1, 2), [nn.MSELoss()], lambda ls, out: ls[0](out.squeeze(), SOFT[0, 0, 0])
    )
    dense, model = Dense(problem), problem.run(ext.DiagGGNExact(), ext.DiagHessian())
    expected = {
        "diag_ggn_exact": dense.diagonals(dense.ggn),
        "diag_h": dense.diagonals(dense.hessian),
    }
    assert_results(model, expected)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(randn())

    def forward(self, out, labels):
        return F.cross_entropy(out * self.rate.exp(), labels)


class TemperedLoss(Tempered, nn.modules.loss._Loss):
    pass


@pytest.mark.parametrize("loss", [Tempered, TemperedLoss])
def test_loss_with_a_parameter(loss):
    torch.manual_seed(0)
    problem = problem_with([loss()], of(LABELS))
    with pytest.warns(bpext.UncoveredLossWarning, match="own parameters.*rate"):
        model = problem.run(ext.BatchDiagHessian(), ext.GGNMP())
    dense = Dense(problem)
    assert_results(model, {"diag_h_batch": dense.diagonals(dense.hessian, batch=True)})
    assert_blocks(model, "ggnmp", dense.ggn)


def test_folded_logits_give_the_same_columns():
    plain = problem_with([CE()], of(LABELS))
    folded = problem_with([CE()], lambda ls, out: ls[0](rows(out), LABELS.flatten()))
    for make, attribute in [(ext.SqrtGGNExact, "sqrt_ggn_exact"), (ext.SqrtGGNMC, "sqrt_ggn_mc")]:
        first, second = (getattr(p.run(make()).a.weight, attribute) for p in (plain, folded))
        assert_close(second, first)


NOT_CONVEX = {
    "cosine": ([Wrapped(lambda m, out: out.sum(1).cos().sum())], lambda ls, out: ls[0](out)),
    "negated": ([CE()], lambda ls, out: -ls[0](out, LABELS)),
}


@pytest.mark.parametrize("name", NOT_CONVEX)
def test_loss_that_is_not_convex(name):
    problem = problem_with(*NOT_CONVEX[name])
    with pytest.raises(bpext.UnsupportedError, match="not convex"):
        problem.run(ext.SqrtGGNExact())
    dense, model = Dense(problem), problem.run(ext.DiagHessian(), ext.GGNMP())
    assert_results(model, {"diag_h": dense.diagonals(dense.hessian)})
    assert_blocks(model, "ggnmp", dense.ggn)


def test_loss_that_couples_samples():
    problem = problem_with(
        [Wrapped(lambda m, out: out.logsumexp(0).sum())], lambda ls, out: ls[0](out)
    )
    with pytest.raises(bpext.UnsupportedError, match="couples"):
        problem.run(ext.DiagGGNExact())
    assert_blocks(problem.run(ext.GGNMP()), "ggnmp", Dense(problem).ggn)


def test_function_of_a_loss_is_refused():
    with pytest.raises(bpext.UnsupportedError, match="Sqrt"):
        problem_with([CE()], lambda ls, out: ls[0](out, LABELS).sqrt()).run(ext.DiagGGNExact())


def test_an_objective_that_is_linear_in_the_outputs_is_an_error():
    with pytest.raises(bpext.UsageError, match="none that is curved"):
        problem_with([], lambda ls, out: out.mean()).run(ext.KFAC())


def test_penalty_on_an_activation_that_no_module_returned_is_refused():
    def body(m, x):
        m.hidden = x @ m.first
        return m.last(m.hidden.tanh())

    model = extend(Net(body, first=nn.Parameter(randn(2, 4)), last=nn.Linear(4, C).double()))
    value = extend(CE())(model(randn(N, 2)), LABELS[0]) + model.hidden.square().sum()
    with pytest.raises(bpext.UnsupportedError, match="'first' around"), backpack(ext.HMP()):
        value.backward()


def test_weight_that_the_loss_applies_to_the_predictions_is_refused():
    model = extend(nn.Linear(C, C).double())
    loss = extend(Wrapped(lambda m, out: F.cross_entropy(out @ model.weight, LABELS[0])))
    refused = pytest.raises(bpext.UnsupportedError, match="'weight' inside the loss")
    with refused, backpack(ext.DiagGGNExact()):
        loss(model(randn(N, C))).backward()


@pytest.mark.parametrize("place", ["beside the loss", "in the loss", "on a parametrised weight"])
def test_weight_penalty_draws_a_warning(place):
    problem = problem_with([CE()], of(LABELS))
    if place == "on a parametrised weight":
        nn.utils.parametrize.register_parametrization(problem.model.a, "weight", nn.Tanh())
    dense, model = Dense(problem), extend(problem.model)

    def penalised(module, out):
        return module.inner(out, LABELS) + model.a.weight.square().sum()

    if place == "in the loss":
        loss = extend(Wrapped(penalised, F.cross_entropy))
    else:
        loss = Wrapped(penalised, extend(CE()))
    value = loss(model(problem.x))
    with pytest.warns(bpext.OutsideGradientWarning, match="'a\\."), backpack(ext.DiagGGNExact()):
        value.backward()
    assert_results(model, {"diag_ggn_exact": dense.diagonals(dense.ggn)})


@pytest.mark.parametrize("make", [ext.DiagGGNMC, ext.SqrtGGNExact, ext.KFAC, ext.KFRA])
def test_log_softmax_in_the_model_with_nll_loss_is_cross_entropy(make):
    results = []
    for last, loss in [(nn.LogSoftmax(1), nn.NLLLoss()), (nn.Identity(), CE())]:
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, C), last)
        model = Problem(layers, randn(N, 2), [loss], of(LABELS[0])).run(extension := make())
        results.append(getattr(model[0].weight, extension.savefield))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize(
    ("loss", "derivatives", "target"),
    [
        (CE(), closed_forms.CrossEntropyLossDerivatives(), LABELS[0]),
        (nn.MSELoss(), closed_forms.MSELossDerivatives(), SOFT[0]),
        (nn.BCEWithLogitsLoss(), closed_forms.BCEWithLogitsLossDerivatives(), SOFT[0]),
    ],
)
def test_derivative_objects_of_losses(loss, derivatives, target):
    torch.manual_seed(0)
    loss.input0, loss.input1 = randn(N, C), target
    hessian = torch.autograd.functional.hessian(lambda x: loss(x, target), loss.input0)
    given = loss, (None,), (torch.tensor(1.0),)
    root, vectors = derivatives.sqrt_hessian(*given), randn(2, N, C)
    assert_close(torch.einsum("vni,vnj->nij", root, root), torch.einsum("ninj->nij", hessian))
    assert_close(derivatives.sum_hessian(*given), torch.einsum("ninj->ij", hessian))
    product = derivatives.make_hessian_mat_prod(*given)(vectors)
    assert_close(product, torch.einsum("nimj,vmj->vni", hessian, vectors))
    assert derivatives.sqrt_hessian_sampled(*given, mc_samples=5, subsampling=[1]).shape == (
        5,
        1,
        C,
    )
    with pytest.warns(UserWarning, match="scaled"):
        derivatives.sqrt_hessian(loss, (None,), (torch.tensor(2.0),))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("kind", ["hinge", "squared hinge", "multilabel"])
def test_margin_losses_which_pytorch_cannot_differentiate_twice(kind, reduction):
    model, x, labels = nn.Linear(4, C).double(), randn(5, 4), torch.tensor([0, 2, 1, 1, 0])
    power, shares = 1 + (kind == "squared hinge"), randn(5).abs()
    loss = nn.MultiMarginLoss(power, 0.7, CLASS_WEIGHTS, reduction=reduction)
    target, scales, margin = labels, CLASS_WEIGHTS[labels], 0.7
    if kind == "multilabel":
        loss, scales, margin = nn.MultiLabelMarginLoss(reduction=reduction), 1, 1
        target = F.pad(labels[:, None], [0, C - 1], value=-1)

    def total(values):
        return (values * shares).sum() if reduction == "none" else values

    def spelled_out(weight):
        scores = F.linear(x, weight, model.bias)
        excess = (margin - scores.gather(1, labels[:, None]) + scores).relu()
        values = (excess.pow(power) * (1 - F.one_hot(labels, C))).mean(1) * scales
        return total({"mean": values.mean(), "sum": values.sum(), "none": values}[reduction])

    # The model is linear, so its Gauss-Newton matrix is its Hessian.
    hessian = torch.autograd.functional.hessian(spelled_out, model.weight).view(4 * C, 4 * C)
    value, vector = total(extend(loss)(extend(model)(x), target)), randn(C, 4)
    assert_close(value, spelled_out(model.weight))
    with backpack(ext.DiagGGNExact(), ext.HMP()):
        value.backward()
    assert_close(model.weight.diag_ggn_exact.flatten(), hessian.diag(), scale=1.0)
    assert_close(model.weight.hmp(vector).flatten(), hessian @ vector.flatten(), scale=1.0)


@pytest.mark.parametrize("extension", [ext.DiagGGNExact, ext.GGNMP])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_curvature_refuses_gradients_scaled_by_frequency(layer, extension):
    output = extend(layer(5, 2, scale_grad_by_freq=True))(torch.tensor([[0, 0], [0, 1], [2, 1]]))
    loss = extend(nn.MSELoss())(output, torch.randn_like(output))
    with pytest.raises(bpext.UnsupportedError, match="scale_grad_by_freq"), backpack(extension()):
        loss.backward()
