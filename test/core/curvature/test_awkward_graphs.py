"""Curvature through operations that PyTorch's own second derivatives get wrong, or do not have."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test import hostile
from test.hostile import Net
from test.reference import assert_close, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning", "ignore::FutureWarning")


class Tagged(torch.Tensor):
    """Passes its class on to every result."""


def slope(m, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            m.a(forward_ad.make_dual(x, torch.ones_like(x))).tanh()
        ).tangent


def convolved(**options):
    return lambda m, x: (
        F.max_pool2d(
            F.conv2d(
                m.a(x).view(-1, 2, 2, 1).repeat(1, 1, 2, 4),
                m.kernel[:, :: options.get("groups", 1)],
                m.shift[:2],
                **options,
            ),
            2,
        )
        .tanh()
        .flatten(1)
    )


BODIES = {
    "layer norm": lambda m, x: F.layer_norm(m.a(x), (4,), None, m.shift).tanh(),
    "group norm": lambda m, x: F.group_norm(m.a(x), 1, None, m.shift).tanh(),
    "batch norm": lambda m, x: F.batch_norm(m.a(x), m.mean, m.mean + 1, None, m.shift).tanh(),
    "forward mode": slope,
    "subclass": lambda m, x: m.a(x.as_subclass(Tagged)).tanh(),
    "scatter": lambda m, x: m.a(x).as_strided_scatter(x[:2, :2].detach(), (2, 2), (4, 1), 1).sin(),
    "selective": lambda m, x: hostile.selectively_checkpointed(lambda x: m.a(x).tanh().sin(), x),
    "offloaded": lambda m, x: hostile.offloaded(lambda x: m.a(x).tanh() * m.shift, x),
    "empty": lambda m, x: torch.cat([m.a(x), m.empty.expand(len(x), 0)], 1).sin(),
    "scaled": lambda m, x: torch.addmm(m.shift, x, m.a.weight.T, beta=2, alpha=3).sigmoid(),
    "softmax": lambda m, x: m.a(x).softmax(1) / m.shift.exp(),
    "convolution": convolved(padding=1, stride=2, dilation=1),
    "grouped": convolved(groups=2),
}
#: The same functions in a form that plain autograd can differentiate twice, and repeatedly.
PLAIN = {
    "layer norm": lambda m, x: (F.layer_norm(m.a(x), (4,)) + m.shift).tanh(),
    "group norm": lambda m, x: (F.layer_norm(m.a(x), (4,)) + m.shift).tanh(),
    "batch norm": lambda m, x: (F.batch_norm(m.a(x), m.mean, m.mean + 1) + m.shift).tanh(),
    "selective": lambda m, x: m.a(x).tanh().sin(),
    "offloaded": lambda m, x: m.a(x).tanh() * m.shift,
}


def problem(name):
    shapes = {"shift": (4,), "empty": (0,), "kernel": (2, 2, 2, 2)}
    parts = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    model = Net(BODIES[name], a=nn.Linear(3, 4), **parts)
    model.register_buffer("mean", torch.rand(4))
    plain, x = copy.deepcopy(model.double()), torch.randn(3, 3).double()
    if name == "group norm":
        try:
            torch.autograd.grad(plain(x).sum(), plain.shift)
        except RuntimeError:
            pytest.skip("This torch has no gradient for a group norm without a weight.")
    plain.body = PLAIN.get(name, plain.body)
    return model, plain, x


def hessian_product(model, x, parameter, vector):
    (grad,) = torch.autograd.grad(model(x).square().sum(), parameter, create_graph=True)
    return torch.autograd.grad(grad, parameter, vector, materialize_grads=True)[0]


def run(model, x, *extensions):
    out = extend(model)(x)
    with backpack(*extensions):
        extend(nn.MSELoss(reduction="sum"))(out, torch.zeros_like(out)).backward()


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("name", BODIES)
def test_products(name, count):
    model, plain, x = problem(name)
    run(model, x, ext.GGNMP(), ext.HMP())
    for key, jacobian in gradients_of_terms(plain, plain(x).flatten()).items():
        ours, theirs = model.get_parameter(key), plain.get_parameter(key)
        vectors, rows = torch.randn(count, *ours.shape).double(), jacobian.flatten(1)
        ggn = 2 * vectors.flatten(1) @ rows.T @ rows
        assert_close(ours.ggnmp(vectors).flatten(1), ggn.as_subclass(torch.Tensor), key, 1e-3)
        assert_close(ours.hmp(vectors)[-1], hessian_product(plain, x, theirs, vectors[-1]), key, 1)


@pytest.mark.parametrize("name", BODIES)
def test_diagonals_and_factors(name):
    model, plain, x = problem(name)
    run(model, x, ext.DiagGGNExact(), ext.KFLR(), ext.KFAC(), ext.SqrtGGNExact(), ext.BatchGrad())
    for key, jacobian in gradients_of_terms(plain, plain(x).flatten()).items():
        assert_close(model.get_parameter(key).diag_ggn_exact, 2 * jacobian.square().sum(0), key)


@pytest.mark.parametrize("name", ["batch norm", "subclass", "selective", "empty", "scatter"])
def test_diagonal_of_the_hessian(name):
    model, plain, x = problem(name)
    run(model, x, ext.DiagHessian())
    for key in gradients_of_terms(plain, plain(x).flatten()).keys() & {"shift", "a.bias"}:
        parameter = plain.get_parameter(key)
        rows = [hessian_product(plain, x, parameter, unit) for unit in torch.eye(4).double()]
        assert_close(model.get_parameter(key).diag_h, torch.stack(rows).diag(), key, 1)


def test_half_precision_attention_with_a_float32_mask():
    def attend(m, x):
        q = m.a(x)[:, None]
        if x.dtype is torch.float64:
            return (q @ q.mT / 8**0.5 + mask).softmax(-1) @ q
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    mask, model = torch.randn(4, 4), Net(attend, a=nn.Linear(8, 8)).half()
    plain, x = copy.deepcopy(model).double(), torch.randn(2, 4, 8).half()
    (grad,) = torch.autograd.grad(plain(x.double()).square().sum(), plain.a.bias, create_graph=True)
    (expected,) = torch.autograd.grad(grad.sum(), plain.a.bias)
    run(model, x, ext.HMP())
    assert (model.a.bias.hmp(torch.ones(8).half()) - expected).norm() < 0.02 * expected.norm()


class Distillation(nn.Module):
    def forward(self, log_probabilities, target):
        return -(log_probabilities * target).sum()


@pytest.mark.parametrize("extension", [ext.DiagGGNExact, ext.KFAC, ext.GGNMP, ext.KFRA])
@pytest.mark.parametrize("loss", [nn.KLDivLoss(reduction="batchmean"), Distillation()])
def test_a_flat_loss_on_other_log_probabilities_is_refused(loss, extension):
    model = extend(nn.Sequential(nn.Linear(3, 4), nn.LogSigmoid()))
    with pytest.raises(bpext.UnsupportedError, match="log_softmax"), backpack(extension()):
        extend(loss)(model(torch.randn(5, 3)), torch.rand(5, 4).softmax(1)).backward()


def test_the_hessian_of_such_a_loss_lies_in_the_model():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.LogSigmoid()).double(), torch.randn(5, 3).double()
    slopes = model[0](x).sigmoid().detach()
    with backpack(ext.DiagHessian(), ext.HMP()):
        extend(Distillation())(extend(model)(x), torch.ones(5, 4)).backward()
    assert_close(model[0].bias.diag_h, (slopes * (1 - slopes)).sum(0))
    assert_close(model[0].bias.hmp(torch.ones(4).double()), (slopes * (1 - slopes)).sum(0))


def test_rows_of_no_sample_in_the_input_of_a_loss_are_refused():
    """The slopes at the interior points are computed from the model's output, but are none."""
    model = extend(nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)))
    interior = torch.randn(7, 2, requires_grad=True)
    (slopes,) = torch.autograd.grad(model(interior).sum(), interior, create_graph=True)
    (second,) = torch.autograd.grad(slopes[:, 0].sum(), interior, create_graph=True)
    residuals = torch.cat([second[:, 0], model(torch.randn(4, 2))[:, 0]])
    loss = extend(nn.MSELoss())(residuals, torch.zeros(11))
    with pytest.raises(bpext.SampleLayoutError, match="Cat"), backpack(ext.DiagGGNExact()):
        loss.backward()
