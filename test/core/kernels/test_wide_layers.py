"""Layers that are wide enough for tiles, patches and oneDNN, against a loop in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bpext import backpack, extend
from bpext.core.kernels import costs
from bpext.extensions import (
    BatchDiagGGNExact,
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    DiagGGNExact,
    SqrtGGNExact,
    SumGradSquared,
    Variance,
)
from test.core.derivatives.test_layers import FLAG, quick, sizes
from test.reference import (
    STATISTICS,
    assert_close,
    assert_results,
    double_copy,
    gradients_of_terms,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.filterwarnings("ignore:Using backward.. with create_graph"),
]

MAX_NORM = 30.0
FIRST_ORDER = [
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
    BatchDotGrad,
    lambda: ClippedGrad(MAX_NORM),
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x[..., :1].expand_as(x),
]


def one_of(*values):
    return st.sampled_from(values)


class Frames(nn.Module):
    """Folds each sample's images into the batch."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])


# Each of these draws a model and its input.


def convolution(draw, samples):
    rank, channels = draw(one_of(1, 2, 3)), draw(one_of(1, 3, 8))
    kernel, dilation = sizes(draw, rank, 1, 4 - rank // 2), sizes(draw, rank, 1, 2)
    padding = "same" if draw(FLAG) else sizes(draw, rank, 0, 1)
    layer = getattr(nn, f"Conv{rank}d")(
        channels,
        draw(one_of(16, 17, 48)),
        kernel,
        stride=1 if padding == "same" else sizes(draw, rank, 1, 2),
        padding=padding,
        dilation=dilation,
        padding_mode=draw(one_of("zeros", "reflect")),
    )
    layer.weight.data = draw(one_of(*LAYOUTS[:2]))(layer.weight.data)
    slack = draw(one_of(1, [40, 6, 2][rank - 1]))
    space = [gap * (size - 1) + 1 + slack for size, gap in zip(kernel, dilation)]
    frames = draw(one_of(1, 2))
    x = draw(one_of(*LAYOUTS))(torch.randn(samples * frames, channels, *space))
    return Frames(layer), x.unflatten(0, (samples, frames))


def linear(draw, samples):
    x = torch.randn(samples, draw(one_of(1, 3, 17)), draw(one_of(16, 33, 64)))
    return nn.Linear(x.shape[-1], draw(one_of(16, 37))), draw(one_of(*LAYOUTS))(x)


def tied(draw, samples):
    model = nn.Sequential(nn.Embedding(37, 16), nn.Tanh(), nn.Linear(16, 37))
    model[2].weight = model[0].weight
    return model, torch.randint(37, (samples, draw(one_of(1, 3, 17))))


def draw_case(kind, draw, patch, batch_sizes):
    """A model and its input, on a processor of any make, cache size and number of cores."""
    torch.manual_seed(draw(st.integers(0, 99)))
    slow, threads = draw(FLAG), draw(one_of(1, 2, 3, 8, 64))
    lags, by_pixels = slow or draw(FLAG), draw(FLAG)
    patch.setattr(costs, "blas_is_slow", lambda device: slow)
    patch.setattr(costs, "blas_lags", lambda device: lags)
    patch.setattr(costs, "pixel_gram_is_cheaper", lambda layer, pixels: by_pixels and pixels < 300)
    patch.setattr(costs, "threads", lambda device: threads)
    patch.setattr(costs, "CPU_BLOCK", draw(one_of(2**20, 2**14, 2**11)))
    patch.setattr(costs, "is_worth_a_kernel", lambda *sides: min(sides) >= 16)
    return kind(draw, draw(one_of(*batch_sizes)))


def loop(model, x, term):
    """The gradients of `term(output, n)` by name, [N, terms, *P], from one sample at a time."""
    model, x = double_copy(model), x.double() if x.is_floating_point() else x
    rows = [gradients_of_terms(model, term(model(x[n : n + 1])[0], n)) for n in range(len(x))]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def first_order(gradients):
    norms = sum(STATISTICS["batch_l2"](g) for g in gradients.values()).sqrt()
    formulas = STATISTICS | {
        "grad": lambda g: g.sum(0),
        "batch_dot": lambda g: g.flatten(1) @ g.flatten(1).T,
        "clipped_grad": lambda g: torch.tensordot((MAX_NORM / norms).clamp(max=1), g, 1),
    }
    return {
        attribute: {name: formula(g) for name, g in gradients.items()}
        for attribute, formula in formulas.items()
    }


def assert_own_contiguous_memory(model, attributes):
    results = [getattr(p, attribute) for p in model.parameters() for attribute in attributes]
    assert all(x.is_contiguous() and x.dtype is torch.float32 for x in results)
    results += [p.grad for p in model.parameters()]
    assert len({x.untyped_storage().data_ptr() for x in results}) == len(results)


@pytest.mark.parametrize(("kind", "examples"), [(convolution, 40), (linear, 15), (tied, 8)])
def test_first_order_results_alone_and_together(kind, examples):
    @quick(examples)
    @given(data=st.data())
    def check(data):
        with pytest.MonkeyPatch.context() as patch:
            model, x = draw_case(kind, data.draw, patch, [17, 1, 2, 5, 37])
            grad = data.draw(one_of(*LAYOUTS))(torch.randn_like(model(x)))
            rows = loop(model, x, lambda output, n: [(output * grad[n]).sum()])
            expected = first_order({name: g[:, 0] for name, g in rows.items()})
            differentiable = data.draw(one_of(False, False, True))
            for group in [FIRST_ORDER, *([one] for one in FIRST_ORDER)]:
                fresh, extensions = extend(copy.deepcopy(model)), [make() for make in group]
                with backpack(*extensions):
                    fresh(x).backward(grad, create_graph=differentiable)
                attributes = [extension.savefield for extension in extensions]
                assert_results(fresh, {a: expected[a] for a in ["grad", *attributes]})
                assert_own_contiguous_memory(fresh, attributes)

    check()


@pytest.mark.parametrize("kind", [convolution, linear])
@quick(12)
@given(data=st.data())
def test_columns_of_the_gauss_newton_matrix(kind, data):
    with pytest.MonkeyPatch.context() as patch:
        body, x = draw_case(kind, data.draw, patch, [5, 1, 2, 17])
        head = nn.Linear(body(x)[0].numel(), 3).requires_grad_(False)
        model = nn.Sequential(body, nn.Flatten(), head)
        roots = loop(model, x, lambda output, n: output * math.sqrt(2))
        prediction = extend(model)(x)
        loss = extend(nn.MSELoss(reduction="sum"))(prediction, torch.randn_like(prediction))
        chosen = [len(x) - 1, 0, 0]
        with backpack(DiagGGNExact(), BatchDiagGGNExact(), SqrtGGNExact(subsampling=chosen)):
            loss.backward()
    formulas = {
        "diag_ggn_exact": lambda r: r.square().sum((0, 1)),
        "diag_ggn_exact_batch": lambda r: r.square().sum(1),
        "sqrt_ggn_exact": lambda r: r[chosen].transpose(0, 1),
    }
    assert_results(model, {a: {k: f(r) for k, r in roots.items()} for a, f in formulas.items()})
    assert_own_contiguous_memory(body, formulas)


@pytest.mark.parametrize("groups", [1, 2])
def test_clipped_sum_of_a_channels_last_convolution_is_contiguous(groups):
    layer = extend(nn.Conv2d(32, 64, 3, groups=groups).to(memory_format=torch.channels_last))
    with backpack(ClippedGrad(1.0)):
        layer(LAYOUTS[1](torch.randn(3, 32, 4, 4))).square().sum().backward()
    assert layer.weight.clipped_grad.is_contiguous()
    assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("positions", [1, 20])
def test_variance_is_finite_where_only_the_plain_squares_overflow(positions):
    layer = extend(nn.Linear(32, 32, bias=False))
    x = (1 + 0.1 * torch.randn(17, 1, 32)).expand(-1, positions, -1) * (6e18 / positions)
    with backpack(Variance(), SumGradSquared()):
        layer(x).sum().backward()
    assert_close(layer.weight.variance, x.double().sum(1).var(0, correction=0).expand(32, -1))


class LargestTensor(TorchDispatchMode):
    """Finds the most bytes that any operation has returned."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("make", FIRST_ORDER)
def test_the_patches_of_a_whole_batch_are_never_copied(make, differentiable, monkeypatch):
    monkeypatch.setattr(costs, "blas_lags", lambda device: False)
    monkeypatch.setattr(costs, "threads", lambda device: 2)
    monkeypatch.setattr(costs, "CPU_BLOCK", 2**16)
    layer, x = extend(nn.Conv2d(8, 16, 5, padding=2)), torch.randn(37, 8, 16, 16)
    output = layer(x)
    with LargestTensor() as largest, backpack(make()):
        output.square().sum().backward(create_graph=differentiable)
    assert output.nbytes <= largest.size <= 2 * output.nbytes
