"""Whole products through operations that PyTorch cannot differentiate twice, or not correctly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector as flat
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import bpext
from bpext.extensions import HMP, BatchGrad
from bpext.hessianfree import rop
from bpext.hessianfree.ggnvp import ggn_vector_product
from bpext.hessianfree.hvp import hessian_vector_product
from bpext.hessianfree.lop import L_op
from bpext.hessianfree.rop import R_op
from test import hostile
from test.hostile import Net
from test.reference import assert_close

BAGS = torch.tensor([[0, 1, 1], [2, 3, 0], [0, 0, 0]])


def attend(m, h):
    return F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True)[:, 0]


def bag(mode, **options):
    def body(m, h):
        weights = h[:, 0, :3] if mode == "sum" else None
        found = F.embedding_bag(BAGS, m.table, mode=mode, per_sample_weights=weights, **options)
        return h * found[:, None]

    return body


def slope(m, h):
    energy = F.conv1d(h, m.table.view(2, 2, 4)).sin().sum()
    return torch.autograd.grad(energy, h, create_graph=True)[0]


BODIES = {
    "attention": attend,
    "hardsigmoid": lambda m, h: F.hardsigmoid(h),
    "weight norm": lambda m, h: m.normed(h),
    "norm with a bias alone": lambda m, h: F.layer_norm(h, (4,), None, m.table[0]),
    "weighted bags": bag("sum", padding_idx=0),
    "mean of bags": bag("mean", padding_idx=0, sparse=True),
    "max of bags": bag("max"),
    "logcumsumexp": lambda m, h: h.logcumsumexp(1),
    "derivative in the model": slope,
    "checkpoint": lambda m, h: hostile.checkpointed(lambda h: attend(m, h), h),
    "selective": lambda m, h: hostile.selectively_checkpointed(lambda h: m.a(h).tanh().sin(), h),
}


def build(body):
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 3), "normed": weight_norm(nn.Linear(4, 4))}
    table = nn.Parameter(torch.randn(4, 4))
    model = Net(lambda m, x: m.b(body(m, m.a(x))).sum(1), table=table, **parts).double()
    vectors = [torch.randn_like(p) for p in model.parameters()]
    return model, torch.randn(3, 2, 4).double(), vectors


def loss_of(out):
    return F.cross_entropy(out, torch.arange(3))


def gradient(value, model):
    found = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return torch.cat([x.to_dense().flatten() for x in found])


def references(model, x, vectors):
    """J v, G v and H v, from central differences of plain first derivatives."""
    ends = []
    for step in (1e-5, -1e-5):
        moved = copy.deepcopy(model)
        nn.utils.vector_to_parameters(
            flat(model.parameters()).detach() + step * flat(vectors), moved.parameters()
        )
        out = moved(x)
        ends.append((out.detach(), gradient(loss_of(out), moved)))
    pushed, product = ((a - b) / 2e-5 for a, b in zip(*ends))
    out = model(x)
    _, weights = torch.autograd.functional.hvp(loss_of, out.detach(), pushed)
    return pushed, gradient((out * weights).sum(), model), product


def assert_near(found, expected):
    found = torch.cat([x.to_dense().flatten() for x in found])
    assert (found - expected.flatten()).norm() < 1e-7 * expected.norm()


@pytest.fixture(params=["transposed", "pushed"])
def either_way(request, monkeypatch):
    if request.param == "pushed":
        monkeypatch.setattr(rop, "_is_better_pushed", lambda inputs: True)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", BODIES)
def test_all_products_on_one_graph(name):
    model, x, vectors = build(BODIES[name])
    if "bags" in name and "max" not in name:
        vectors[0][0] = 0  # The row for padding has no gradient.
    pushed, ggn, hessian = references(model, x, vectors)
    parameters, out = list(model.parameters()), model(x)
    loss = loss_of(out)
    assert_near(R_op(out, parameters, vectors), pushed)
    assert_near(R_op(out, parameters, vectors, detach=False), pushed)
    assert_near(ggn_vector_product(loss, out, model, vectors), ggn)
    assert_near(hessian_vector_product(loss, parameters, vectors), hessian)
    assert_near(L_op(L_op(loss, parameters, [None], detach=False), parameters, vectors), hessian)
    if name != "selective":  # PyTorch itself can go through that only once.
        grads = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
        assert_near(hessian_vector_product(loss, parameters, vectors, grads), hessian)
    assert all(p.grad is None for p in parameters)


@pytest.mark.parametrize("name", ["weight norm", "weighted bags"])
def test_blocks_of_hmp(name):
    model, x, vectors = build(BODIES[name])
    loss = bpext.extend(nn.CrossEntropyLoss())(bpext.extend(model)(x), torch.arange(3))
    with bpext.backpack(HMP()):
        loss.backward()
    name = "normed.parametrizations.weight.original1" if name == "weight norm" else "a.weight"
    own = [v * (key == name) for (key, _), v in zip(model.named_parameters(), vectors)]
    found = model.get_parameter(name).hmp(next(v for v in own if v.any()))
    bpext.unextend(model)
    assert_near([found], references(model, x, own)[2][flat(own) != 0])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("name", hostile.SINES)
def test_functions_that_bear_one_backward(name):
    model, x, vectors = build(lambda m, h: h.sin())
    _, ggn, _ = references(model, x, vectors)
    model.body = lambda m, x: m.b(hostile.SINES[name](m.a(x))).sum(1)
    out = model(x)
    for _ in range(2):
        assert_near(ggn_vector_product(loss_of(out), out, model, vectors), ggn)


@pytest.mark.usefixtures("either_way")
def test_a_function_that_hides_a_part_of_its_backward():
    def backward(ctx, grad):
        return (grad + grad.detach()) * ctx.saved_tensors[0].cos() / 2

    model, x, vectors = build(lambda m, h: hostile.sine("Half", hostile.save, backward)(h))
    assert_near(R_op(model(x), model.parameters(), vectors), references(model, x, vectors)[0])


SINE = hostile.sine(
    "Sine",
    lambda ctx, x: ctx.save_for_backward(x),
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
)


@pytest.mark.parametrize("place", ["parameter", "activation", "module"])
@pytest.mark.parametrize("body", ["sin", "function", "checkpoint", "attention"])
def test_hooks_act_as_in_autograd(body, place, monkeypatch):
    monkeypatch.setattr(rop, "_WORTH_A_WALK", 0)
    bodies = {"sin": torch.sin, "function": SINE, "attention": lambda h: attend(None, h)}
    inner = bodies.get(body, lambda h: hostile.checkpointed(torch.sin, h))

    def hooked(m, h):
        h = inner(h)
        if place == "activation":
            h.register_hook(lambda grad: -2 * grad)
        return h

    model, x, vectors = build(hooked)
    if place == "parameter":
        model.a.weight.register_hook(torch.tril)
    if place == "module":
        model.b.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],))
    parameters = list(model.parameters())

    def grad(ys, xs, ws=None):
        pairs = [(y, w) for y, w in zip(ys, ws or [None]) if y.grad_fn is not None]
        ys, ws = zip(*pairs)
        return torch.autograd.grad(ys, xs, ws, create_graph=True, materialize_grads=True)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = loss_of(out := model(x))
    dummy = torch.zeros_like(out, requires_grad=True)
    pushed = grad(grad([out], parameters, [dummy]), [dummy], vectors)
    ggn = grad([out], parameters, grad(grad([loss], [out]), [out], pushed))
    hessian = grad(grad([loss], parameters), parameters, vectors)
    loss = loss_of(out := model(x))
    for found, expected in [
        (R_op(out, parameters, vectors), pushed),
        (ggn_vector_product(loss, out, model, vectors), ggn),
        (hessian_vector_product(loss, parameters, vectors), hessian),
    ]:
        assert_near(found, torch.cat([one.flatten() for one in expected]))


@pytest.mark.parametrize("body", [torch.sin, SINE, hostile.SINES["Overwrites"]])
def test_inside_a_block_only_the_transposed_product_is_a_pass_with_extensions(body):
    model, x, vectors = build(lambda m, h: body(h))
    out, weights = bpext.extend(model)(x), torch.randn(3, 3).double()
    with bpext.backpack(BatchGrad()):
        (found,) = L_op(out, model.a.weight, weights)
        ggn_vector_product(loss_of(out), out, model, vectors)
    rows = model.a.weight.grad_batch
    assert_close(rows.sum(0), found)
    model.body = lambda m, x: m.b(m.a(x).sin()).sum(1)
    assert_close(rows[1], torch.autograd.grad(model(x)[1], model.a.weight, weights[1])[0])


@pytest.mark.parametrize("hide", [torch.autograd.function.once_differentiable, torch.no_grad()])
def test_a_function_without_second_derivative_is_named(hide):
    opaque = hostile.sine("Opaque", hostile.save, hide(lambda c, g: g * c.saved_tensors[0].cos()))
    model, x, vectors = build(lambda m, h: opaque(h))
    parameters, out = list(model.parameters()), model(x)
    assert_near(
        ggn_vector_product(loss_of(out), out, model, vectors), references(model, x, vectors)[1]
    )
    loss = loss_of(out)
    for grads in (None, L_op(loss, parameters, [None], detach=False)):
        with pytest.raises(bpext.UnsupportedError, match="second derivative for Opaque"):
            hessian_vector_product(loss, parameters, vectors, grads)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_modes_around_a_product_change_nothing(mode):
    model, x, vectors = build(attend)
    _, ggn, hessian = references(model, x, vectors)
    out = model.float()(x.float())
    loss = loss_of(out)
    with mode():
        products = ggn_vector_product(loss, out, model, vectors)
        assert_close(flat([x.contiguous() for x in products]), ggn)
        products = hessian_vector_product(loss, model.parameters(), vectors)
        assert_close(flat([x.contiguous() for x in products]), hessian)


def test_products_can_be_differentiated_and_batched():
    x, vectors = torch.randn(3).double().requires_grad_(), torch.randn(2, 3).double()
    v = vectors[0].clone().requires_grad_()
    (product,) = hessian_vector_product(x.pow(4).sum(), x, v, detach=False)
    (pushed,) = R_op(x.pow(3), x, v, detach=False)
    by_x, by_v = torch.autograd.grad((product + pushed).sum(), [x, v])
    assert_close(by_x, 30 * x * v)
    assert_close(by_v, 15 * x**2)
    loss = x.pow(4).sum()
    (batched,) = torch.vmap(lambda one: hessian_vector_product(loss, x, one))(vectors)
    assert_close(batched, 12 * x**2 * vectors)


def test_an_input_that_was_computed_from_another():
    x, v = torch.randn(3).double().requires_grad_(), torch.randn(3).double()
    y = (h := x.sin()).exp()
    assert_close(R_op(y, [x, h], [v, 2 * v])[0], y * (x.cos() * v + 2 * v))
    assert_close(torch.stack(L_op(y, [x, h], v)), torch.stack([y * v * x.cos(), y * v]))


def test_a_graph_with_nested_tensors_is_left_to_autograd():
    layer, rows = nn.Linear(3, 2).double(), torch.randn(5, 3).double()
    nested = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 5]))
    loss, v, h = layer(nested).sin().values().sum(), torch.randn(2).double(), layer(rows)
    try:
        (grad,) = torch.autograd.grad(loss, layer.bias, create_graph=True)
        torch.autograd.grad(grad, layer.bias, v, retain_graph=True)
    except RuntimeError:
        pytest.skip("This torch cannot differentiate nested tensors twice.")
    assert_close(R_op(loss, layer.bias, v)[0], (h.cos() * v).sum())
    assert_close(hessian_vector_product(loss, layer.bias, v)[0], -h.sin().sum(0) * v)


def test_a_given_gradient_is_differentiated_even_if_it_is_another():
    x, v = torch.randn(3).double().requires_grad_(), torch.randn(3).double()
    loss = x.cumprod(0).sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    (plain,) = torch.autograd.grad(grad, x, v, retain_graph=True)
    assert_close(hessian_vector_product(loss, x, v, [3 * grad + x])[0], 3 * plain + v)
    assert_close(hessian_vector_product(None, x, v, [grad])[0], plain)
    assert_close(L_op([loss, x.argsort()], x, [None, None])[0], grad)


def test_a_graph_with_sparse_tensors_is_left_to_autograd():
    x, v, table = torch.randn(3, 3, 3).double()
    sparse, mask = x.requires_grad_().to_sparse(), torch.eye(3).double()
    out = torch.sparse.mm(sparse, table)
    assert_close(L_op(out, x, v)[0], v @ table.T)
    assert_close(R_op(out, x, v)[0], v @ table)
    leaf = mask.to_sparse().requires_grad_()
    assert_close(L_op(torch.sparse.mm(leaf, table), leaf, v)[0].to_dense(), mask * (v @ table.T))


def test_bad_arguments():
    model, x, vectors = build(attend)
    parameters, loss = list(model.parameters()), loss_of(model(x))
    with pytest.raises(bpext.UsageError, match=r"Vector 0 .* \[4, 4\], not \[4\]"):
        hessian_vector_product(loss, parameters, [vectors[0][0], *vectors[1:]])
    with pytest.raises(ValueError, match="one vector for each"):
        R_op(loss, parameters, flat(vectors))
    with pytest.raises(bpext.UsageError, match="frozen"):
        R_op(loss, x, x)
    model.body = lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True).sum(1)
    with pytest.raises(bpext.UnsupportedError, match="use_reentrant=False"):
        hessian_vector_product(loss_of(model(x)), model.b.bias, torch.ones(3))
