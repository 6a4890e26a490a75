"""Curvature across Functions as people write them: right or refused, and the run untouched."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from bpext import UnsupportedError, backpack, extend
from bpext import extensions as ext
from bpext.hessianfree.ggnvp import ggn_vector_product
from bpext.hessianfree.hvp import hessian_vector_product
from test.hostile import Net
from test.reference import assert_close


def function(forward, backward):
    """`forward` returns the output and what to save. `backward` gives the first gradient."""

    class Custom(Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, *saved = forward(*inputs)
            ctx.save_for_backward(*saved)
            ctx.count = len(inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors), *[None] * (ctx.count - 1)

    return Custom.apply


def problem(body):
    model = Net(body, a=nn.Linear(2, 3), b=nn.Linear(3, 3)).double()
    return model, torch.randn(5, 2).double(), torch.randint(3, (5,))


def hessian_block(loss, parameter):
    (grad,) = torch.autograd.grad(loss, parameter, create_graph=True)
    return torch.stack([torch.autograd.grad(x, parameter, retain_graph=True)[0] for x in grad])


SIGN = function(lambda w: (w.sign(), w), lambda g, w: g * (w.abs() <= 1))


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("extension", [ext.GGNMP, ext.HMP, ext.PCHMP])
def test_a_product_leaves_a_saved_weight_and_its_grad_alone(extension, accumulates):
    model, x, y = problem(lambda m, x: F.linear(m.a(x), SIGN(m.b.weight), m.b.bias))
    weight = extend(model).b.weight
    weight.grad = torch.ones_like(weight) if accumulates else None
    with backpack(used := extension()):
        F.cross_entropy(model(x), y).backward()
    weight.data = weight.data - weight.grad
    grad, expected = weight.grad, (weight.detach().clone(), weight.grad.clone())
    for parameter in weight, model.a.bias:
        getattr(parameter, used.savefield)(torch.ones_like(parameter))
        assert weight.grad is grad and weight.equal(expected[0]) and grad.equal(expected[1])


def losses(z, y):
    return F.cross_entropy(z, y, reduction="none")


def slopes(probabilities, y):
    return probabilities - F.one_hot(y, 3)


FUSED_LOSSES = {
    "logsumexp": function(
        lambda z, y: (losses(z, y), z, z.logsumexp(1, True), y),
        lambda g, z, total, y: slopes((z - total).exp(), y) * g[:, None],
    ),
    "probabilities": function(
        lambda z, y: (losses(z, y), z.softmax(1), y), lambda g, p, y: slopes(p, y) * g[:, None]
    ),
    "its gradient": function(
        lambda z, y: (losses(z, y).sum(), slopes(z.softmax(1), y)), lambda g, ready: ready * g
    ),
}


@pytest.mark.parametrize("extension", [ext.DiagGGNExact, ext.KFAC, ext.GGNMP, ext.DiagHessian])
@pytest.mark.parametrize("kept", FUSED_LOSSES)
def test_a_fused_loss_that_keeps_an_intermediate_is_refused(kept, extension):
    model, x, y = problem(lambda m, x: m.b(m.a(x)))
    loss = FUSED_LOSSES[kept](extend(model)(x), y).sum()
    with pytest.raises(UnsupportedError, match="Custom"), backpack(extension()):
        loss.backward()


def test_a_fused_loss_that_keeps_its_inputs_is_served():
    fused = function(
        lambda z, y: (losses(z, y), z, y), lambda g, z, y: (z.softmax(1) - y) * g[:, None]
    )
    model, x, _ = problem(lambda m, x: m.b(m.a(x)))
    y = torch.randn(5, 3).double().softmax(1)
    expected = hessian_block(losses(model(x), y).sum(), model.a.bias)
    with backpack(ext.DiagGGNExact()):
        fused(extend(model)(x), y).sum().backward()
    assert_close(model.a.bias.diag_ggn_exact, expected.diag())


def test_an_activation_that_keeps_an_intermediate_has_only_gauss_newton_curvature():
    swish = function(
        lambda x: (F.silu(x), x, x.sigmoid()), lambda g, x, s: g * s * (1 + x * (1 - s))
    )
    model, x, y = problem(lambda m, x: m.b(swish(m.a(x))))
    loss = F.cross_entropy(extend(model)(x), y)
    with pytest.raises(UnsupportedError, match="no right second derivative"):
        hessian_vector_product(loss, [model.a.bias], [torch.ones(3).double()])
    with pytest.raises(UnsupportedError, match="no right second"), backpack(ext.DiagHessian()):
        loss.backward(retain_graph=True)
    with backpack(ext.DiagGGNExact()):
        loss.backward()
    hidden = model.a(x).detach().requires_grad_()
    (slope,) = torch.autograd.grad(F.silu(hidden).sum(), hidden)
    p, jacobians = model(x).softmax(1), model.b.weight * slope[:, None]
    blocks = jacobians.mT @ (p.diag_embed() - p[:, None] * p[..., None]) @ jacobians
    assert_close(model.a.bias.diag_ggn_exact, blocks.mean(0).diag().detach())


SCALES = torch.linspace(1, 2, 3).double()
#: A Function that holds a constant, and the same in plain operations.
CONSTANTS = {
    "a mask": (
        function(lambda x: (2 * x.relu(), 2.0 * (x > 0)), torch.mul),
        lambda x: 2 * x.relu(),
    ),
    "an input": (
        lambda x: function(lambda x, c: (x * c, c), torch.mul)(x, SCALES),
        lambda x: x * SCALES,
    ),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_does_not_stand_in_the_way_of_a_hessian(name):
    custom, plain = CONSTANTS[name]
    model, x, y = problem(lambda m, x: m.b(custom(m.a(x).tanh())))
    expected = hessian_block(F.cross_entropy(model.b(plain(model.a(x).tanh())), y), model.a.bias)
    with backpack(ext.DiagHessian()):
        F.cross_entropy(extend(model)(x), y).backward()
    assert_close(model.a.bias.diag_h, expected.diag())


@pytest.mark.parametrize("backward", [F.hardtanh, lambda g: g.clamp(-0.5, 0.5), torch.relu])
def test_a_product_across_a_backward_that_clips_is_refused(backward):
    step = function(lambda x: [(x > 0).to(x)], backward)
    model, x, y = problem(lambda m, x: m.b(step(m.a(x))))
    output = extend(model)(x)
    loss, vectors = F.cross_entropy(output, y), [torch.ones_like(p) for p in model.parameters()]
    with pytest.raises(UnsupportedError, match="Custom is not linear"):
        ggn_vector_product(loss, output, model, vectors)
    with pytest.raises(UnsupportedError, match="Custom is not linear"):
        with backpack(ext.GGNMP()):
            loss.backward()
        model.a.bias.ggnmp(vectors[1])


@pytest.mark.parametrize("extension", [ext.GGNMP, ext.HMP])
def test_products_across_a_view_that_a_checkpointed_block_changes_in_place(extension):
    plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)).double()
    model, x, vector = copy.deepcopy(plain), torch.randn(3, 5, 4).double(), torch.randn(4).double()
    expected = hessian_block(plain(x).square().mean(), plain[0].bias) @ vector
    loss = checkpoint(extend(model), x, use_reentrant=False).square().mean()
    assert_close(hessian_vector_product(loss, [model[0].bias], [vector])[0], expected)
    with backpack(used := extension()):
        loss.backward()
    assert_close(getattr(model[0].bias, used.savefield)(vector), expected)
