"""Numbers at the ends of a dtype's range, and a NaN in one sample."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test import hostile, zoo
from test.hostile import Net
from test.reference import gradients_of_terms, statistics

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def assert_near(found, expected, tolerance):
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("factor", [300, 1e-4])
def test_squares_of_float16_gradients_keep_their_range(factor, merged):
    model, x = nn.Linear(5, 3).half(), torch.randn(6, 5).half()
    plain = copy.deepcopy(model).double()
    expected = statistics(gradients_of_terms(plain, factor * plain(x.double()).square().sum(1)))
    extensions = ext.BatchGrad(), ext.BatchL2Grad(), ext.Variance(), ext.SumGradSquared()

    def loss(out, _=None):
        return factor * out.float().square().sum()

    if merged:
        batches = [(part, part) for part in x.split(3)]
        bpext.accumulate(extend(model), loss, batches, *extensions, normalizer="sum")
    else:
        with backpack(*extensions):
            loss(extend(model)(x)).backward()
    for field, values in expected.items():
        assert_near(vars(model.weight)[field], values["weight"], 1e-2)
    assert model.weight.grad_batch.dtype is torch.float16


def test_curvature_of_a_float16_model_keeps_its_range():
    model, x = extend(nn.Linear(3, 2).half()), torch.full((4, 3), 300.0).half()
    out = model(x)
    with backpack(ext.DiagGGNExact(), ext.KFLR(), ext.DiagHessian()):
        extend(nn.MSELoss(reduction="sum"))(out, out.detach()).backward()
    expected = torch.full((2, 3), 8 * 300.0**2).double()
    assert_near(model.weight.diag_ggn_exact, expected, 1e-2)
    assert_near(model.weight.diag_h, expected, 1e-2)
    assert_near(torch.kron(*model.weight.kflr).diag().view(2, 3), expected, 1e-2)


@pytest.mark.parametrize("size", [1e22, 1e-24])
@pytest.mark.parametrize("extension", [ext.BatchL2Grad, ext.BatchDotGrad])
@pytest.mark.parametrize("shape", [(4, 256), (160, 256), (4, 3, 256), (4, 256, 2, 2)])
def test_float32_norms_fit_where_one_factors_do_not(shape, extension, size):
    model = nn.Conv2d(256, 256, 1, bias=False) if len(shape) == 4 else nn.Linear(256, 256, False)
    plain, x, weights = copy.deepcopy(model).double(), size * torch.randn(shape), torch.randn(shape)
    terms = (plain(x.double()) * weights / size).flatten(1).sum(1)
    rows = gradients_of_terms(plain, terms)["weight"].flatten(1)
    with backpack(extension()):
        extend(model)(x).backward(weights / size)
    expected = rows.square().sum(1) if extension is ext.BatchL2Grad else rows @ rows.T
    assert_near(vars(model.weight)[extension().savefield], expected, 1e-4)


@pytest.mark.parametrize("size", [1e22, 1e-22])
def test_float32_squares_fit_where_one_factors_do_not(size):
    model = nn.Sequential(nn.Linear(256, 256, False), nn.Linear(256, 1, False))
    model[1].weight.data.div_(size)
    plain, x = copy.deepcopy(model).double(), size * torch.randn(4, 256)
    x[0] = 0
    rows = gradients_of_terms(plain, plain(x.double())[:, 0])["0.weight"]
    model[1].requires_grad_(False)
    out, weight = extend(model)(x), model[0].weight
    with backpack(ext.SumGradSquared(), ext.Variance(), ext.DiagGGNExact(), ext.BatchDiagHessian()):
        extend(nn.MSELoss(reduction="sum"))(out, out.detach() - 0.5).backward()
    assert_near(weight.sum_grad_squared, rows.square().sum(0), 1e-4)
    assert_near(weight.variance, rows.var(0, correction=0), 1e-4)
    assert_near(weight.diag_ggn_exact, 2 * rows.square().sum(0), 1e-4)
    assert_near(weight.diag_h_batch, 2 * rows.square(), 1e-4)


def test_the_norm_over_all_parameters_fits_where_its_square_does_not():
    model = extend(nn.Linear(1, 1))
    with backpack(ext.BatchL2Grad(), ext.ClippedGrad(1.0)):
        model(torch.ones(2, 1)).backward(torch.full((2, 1), 1.5e19))
    assert_near(bpext.per_sample_norms(model), torch.full((2,), 2**0.5 * 1.5e19).double(), 1e-6)
    assert_near(model.bias.clipped_grad, torch.tensor([2**0.5]).double(), 1e-6)


SINE = hostile.SINES["Overwrites"]
PIECES = {
    "function": SINE,
    "folded": lambda x: SINE(x.flatten(0, 1)).view_as(x),
    "time-major": lambda x: SINE(x.transpose(0, 1).flatten(0, 1)).view(3, -1, 4).transpose(0, 1),
    "reversed": lambda x: SINE(x.flip(0)).flip(0),
    "no rule": lambda x: torch.linalg.cross(x[..., :3], x[..., 1:].sin()).repeat(1, 1, 2)[..., :4],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "ragged": lambda x: x.index_put((x[..., 0] > -9,), x[x[..., 0] > -9].sin()),
}


@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("piece", PIECES)
def test_a_nan_stays_in_its_sample(piece, value, bad):
    model = Net(lambda m, x: m.b(m.piece(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 2)).double()
    model.piece, x = PIECES[piece], torch.randn(5, 3, 4).double()
    extend(model)
    with backpack(ext.BatchGrad()):
        model(x).square().sum().backward()
    others = [n for n in range(5) if n != bad]
    plain = [torch.autograd.grad(model(x[n, None]).square().sum(), model.a.weight) for n in others]
    x[bad] = value
    with backpack(ext.BatchGrad(), ext.BatchL2Grad()):
        model(x).square().sum().backward()
    assert_near(model.a.weight.grad_batch[others], torch.stack([g for (g,) in plain]), 1e-9)
    assert model.a.weight.batch_l2.isfinite().tolist() == [n != bad for n in range(5)]


@pytest.mark.parametrize("name", ["custom_function", "distances_to_prototypes", "spectral_filter"])
def test_a_nan_stays_in_its_sample_where_an_operation_runs_for_each(name):
    model, x = zoo.CASES[name].build().double(), zoo.CASES[name].data(5, 3)[0].double()
    rows = gradients_of_terms(model, zoo.score(model(x)))
    x[0] = torch.nan
    with backpack(ext.BatchGrad()):
        zoo.score(extend(model)(x)).sum().backward()
    for key in rows:
        parameter = model.get_parameter(key)
        assert_near(parameter.grad_batch[1:], rows[key][1:], 1e-9)
        assert parameter.grad_batch[0].isnan().any() == parameter.grad.isnan().any()
