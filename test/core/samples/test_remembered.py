"""A steady step runs a Function's backward once, and no step is served from a wrong memory."""

import copy
import ctypes
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from bpext import backpack, extend
from bpext.extensions import BatchGrad
from test.hostile import Net
from test.reference import assert_first_order, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
WIDTH = 4


def function(backward, runs):
    """An identity whose gradient is `backward(grad, *state)`. Tensors are saved, the rest kept."""

    class Custom(Function):
        @staticmethod
        def forward(ctx, x, *state):
            ctx.save_for_backward(*(s if isinstance(s, torch.Tensor) else None for s in state))
            ctx.state = [None if isinstance(s, torch.Tensor) else s for s in state]
            return x.clone()

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            runs.append(1)
            state = [s if t is None else t for s, t in zip(ctx.state, ctx.saved_tensors)]
            return backward(grad, *state), *[None] * len(state)

    return Custom.apply


def runs_in_each_step(backward, state, shapes, around=lambda apply, h: apply(h)):
    """Check each step against autograd. `state(model, hidden, step)` is what the Function keeps."""
    runs, counts = [], []
    custom = function(backward, runs)

    def body(m, x, step):
        return m.b(around(lambda h: custom(h, *state(m, h.detach(), step)), m.a(x)))

    plain = Net(body, a=nn.Linear(3, WIDTH), b=nn.Linear(WIDTH, 2)).double()
    model = extend(copy.deepcopy(plain))
    for step, shape in enumerate(shapes):
        x = torch.randn(*shape, 3).double()
        rows = gradients_of_terms(plain, plain(x, step).square().flatten(1).sum(1))
        runs.clear()
        with backpack(BatchGrad()):
            model(x, step).square().sum().backward()
        counts.append(len(runs))
        assert_first_order(model, rows, ["grad_batch"])
    return counts


def kernel(grad, x):
    """Works on raw memory, as a Triton kernel does."""

    def memory(tensor):
        return np.ctypeslib.as_array((ctypes.c_double * x.numel()).from_address(tensor.data_ptr()))

    grad, x = grad.contiguous(), x.contiguous()
    result = torch.empty_like(grad)
    memory(result)[:] = memory(grad) * np.cos(memory(x))
    return result


@torch.library.custom_op("bpext_test::times_cosine", mutates_args=())
def times_cosine(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return grad * x.cos()


@torch.library.custom_op("bpext_test::in_order_of", mutates_args=())
def in_order_of(grad: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return grad[keys.argsort()]


def assign_zeros(grad, x):
    grad = grad.clone()
    grad[x < 0] = 0
    return grad


def normalise(grad, x, rows):
    flat, x = grad.reshape(rows, -1), x.reshape(rows, -1)
    return (flat - x * (flat * x).mean(-1, keepdim=True)).view(grad.shape)


def rotate(grad, x):
    result = torch.empty_like(grad)
    result[..., :2], result[..., 2:] = -grad[..., 2:], grad[..., :2]
    return result * x


def recompute(grad, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(F.layer_norm(F.gelu(x), [WIDTH]).softmax(-1), x, grad)[0]


def hidden(m, h, step):
    return [h]


STEADY = {
    "activation": (lambda grad, x: grad * x.cos(), hidden),
    "saved mask": (lambda grad, mask: grad * mask, lambda m, h, step: [h > 0]),
    "dead at first": (lambda grad, x: grad.where(x > 0, 0), lambda m, h, step: [h * step]),
    "assigned zeros": (assign_zeros, hidden),
    "norm": (normalise, lambda m, h, step: [h, h.numel() // WIDTH]),
    "shape on ctx": (lambda grad, shape: grad.flatten().view(shape), lambda m, h, _: [h.shape]),
    "rotation": (rotate, hidden),
    "reversal": (lambda grad, alpha: grad.neg() * alpha, lambda m, h, step: [0.1 + step / 7]),
    "frozen weight": (lambda grad, w: grad @ w, lambda m, h, step: [torch.eye(WIDTH).double()]),
    "module on ctx": (lambda grad, m: grad * m.a.bias, lambda m, h, step: [m]),
    "recomputation": (recompute, hidden),
    "kernel": (kernel, hidden),
    "custom operator": (times_cosine, hidden),
}


@pytest.mark.parametrize("name", STEADY)
def test_a_steady_step_runs_backward_once(name):
    shapes = [(5, 7), (6, 9), (7, 10), (11, 6), (9, 13)]
    assert runs_in_each_step(*STEADY[name], shapes)[3:] == [1, 1]


def on_folded_rows(apply, h):
    return apply(h.flatten(0, 1)).view(h.shape)


def on_sorted_rows(apply, h):
    rows = h.flatten(0, 1)
    order = rows[:, 0].argsort()
    return apply(rows[order])[order.argsort()].view(h.shape)


@pytest.mark.parametrize("around", [on_folded_rows, on_sorted_rows])
def test_folded_and_scattered_rows_pass_in_one_run(around):
    shapes = [(5, 7), (6, 9), (7, 10), (11, 6)]
    assert runs_in_each_step(*STEADY["activation"], shapes, around)[2:] == [1, 1]


def late(first, then):
    """State that leaves the samples alone for three steps, given their number."""
    return lambda m, h, step: [(first if step < 3 else then)(len(h))]


def rising(count):
    return torch.arange(1.0, count + 1).double()


def falling(count):
    return rising(count).flip(0)


def identity(count):
    return torch.eye(count).double()


def by_kernel(grad, order):
    result, grad = torch.empty_like(grad), grad.contiguous()
    for row, place in enumerate((ctypes.c_int64 * len(order)).from_address(order.data_ptr())):
        ctypes.memmove(result[row].data_ptr(), grad[place].data_ptr(), grad[0].nbytes)
    return result


def matrix_kernel(grad, matrix):
    def memory(tensor):
        flat = (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())
        return np.ctypeslib.as_array(flat).reshape(tensor.shape)

    result, grad = torch.empty_like(grad), grad.contiguous()
    memory(result)[:] = memory(matrix) @ memory(grad)
    return result


def by_rows(grad, order):
    return torch.stack([grad[place] for place in order])


def flag_on_module(m, h, step):
    m.b.mixes = step >= 3
    return [m]


def centred(grad):
    return grad - grad.mean(0)


ORDER = late(torch.arange, lambda n: torch.arange(n).roll(1))
MATRIX = late(identity, lambda n: identity(n) + 0.5)
CHANGING = {
    "index": (lambda grad, order: grad[order], ORDER),
    "index in a kernel": (by_kernel, ORDER),
    "list": (by_rows, late(lambda n: [*range(n)], lambda n: [*range(n)][::-1])),
    "array": (by_rows, late(np.arange, lambda n: np.arange(n)[::-1])),
    "tensor as a list": (lambda grad, order: by_rows(grad, order.tolist()), ORDER),
    "sorted floats": (lambda grad, keys: grad[keys.argsort()], late(rising, falling)),
    "sorted by NumPy": (lambda g, keys: by_rows(g, keys.numpy().argsort()), late(rising, falling)),
    "sorted in an operator": (in_order_of, late(rising, falling)),
    "matrix": (lambda grad, matrix: matrix @ grad, MATRIX),
    "matrix in place": (lambda g, matrix: g + torch.zeros_like(g).addmm_(matrix, g), MATRIX),
    "matrix in a kernel": (matrix_kernel, MATRIX),
    "sparse matrix": (lambda grad, matrix: torch.sparse.mm(matrix.to_sparse(), grad), MATRIX),
    "mask": (
        lambda grad, keys: grad.where(keys[:, None] > 0, centred(grad)),
        late(rising, lambda n: -rising(n)),
    ),
    "gate": (
        lambda grad, gate: grad + gate * grad.mean(0),
        late(lambda n: torch.zeros(()), lambda n: torch.ones(())),
    ),
    "branch on a value": (
        lambda grad, keys: grad if keys[0] < 2 else centred(grad),
        late(rising, falling),
    ),
    "flag": (lambda grad, flag: centred(grad) if flag else grad, lambda m, h, step: [step >= 3]),
    "flag on a module": (lambda grad, m: centred(grad) if m.b.mixes else grad, flag_on_module),
    "float as a flag": (
        lambda grad, level: centred(grad) if level > 0.35 else grad,
        lambda m, h, step: [0.1 + step / 10],
    ),
    "scheduled share": (
        lambda grad, share: grad + share * grad.mean(0),
        lambda m, h, step: [max(step - 2, 0) / 10],
    ),
    "axis": (lambda grad, dim: grad - grad.mean(dim, True), late(lambda n: 1, lambda n: 0)),
    "optional tensor": (
        lambda grad, order: grad if order is None else grad[order],
        late(lambda n: None, lambda n: torch.arange(n).roll(1)),
    ),
    "function on ctx": (lambda g, change: change(g), late(lambda n: torch.neg, lambda n: centred)),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_function_that_starts_to_move_samples_is_measured_again(name):
    assert runs_in_each_step(*CHANGING[name], [(5,)] * 5)[3] > 1


def test_a_loop_over_the_samples_may_follow_a_list_that_ctx_does_not_hold():
    def state(m, h, step):
        order[:] = range(5) if step < 3 else reversed(range(5))
        return []

    order = []
    assert runs_in_each_step(lambda grad: by_rows(grad, order), state, [(5,)] * 4)[3] > 1


def test_a_size_that_has_not_varied_is_not_taken_for_free():
    def pool_six_rows(grad):
        return grad.reshape(-1, 6, WIDTH).mean(1, True).expand(-1, 6, -1).reshape(grad.shape)

    counts = runs_in_each_step(pool_six_rows, lambda *_: [], [(8, 6), (8, 6), (8, 3)])
    assert counts[1] == 1 and counts[2] > 1


def test_a_backward_that_draws_on_the_host_is_measured_in_each_step():
    assert (
        min(runs_in_each_step(lambda g: g * (random.random() < 2), lambda *_: [], [(5,)] * 3)) > 1
    )


@pytest.mark.parametrize("place", ["loss only", "after the output"])
def test_a_function_in_the_loss_runs_once(place):
    runs = []
    custom = function(lambda grad, x: grad * x.cos(), runs)

    def losses(outputs):
        return custom(outputs, outputs.detach()).square().sum((1, 2))

    plain = nn.Linear(3, WIDTH).double()
    is_inside = place == "loss only"
    model = Net(lambda m, x: losses(m.a(x)).sum() if is_inside else m.a(x), a=copy.deepcopy(plain))
    extend(model)
    for shape in [(5, 7), (6, 9), (7, 10), (11, 6)]:
        x = torch.randn(*shape, 3).double()
        rows = gradients_of_terms(plain, losses(plain(x)))
        runs.clear()
        with backpack(BatchGrad()):
            (model(x) if is_inside else losses(model(x)).sum()).backward()
        assert_first_order(model.a, rows, ["grad_batch"])
    assert len(runs) == 1
