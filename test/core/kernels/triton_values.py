"""The Triton kernels against float64, through the forms. `test_triton.py` runs this file.

It needs a process of its own, because Triton reads TRITON_INTERPRET when it is imported. Without
that variable, it runs on CUDA.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from torch import nn
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from bpext import backpack, extend
from bpext import extensions as E
from bpext.core import torch_api
from bpext.core.forms import Convolution, Geometry, Need, Product, summarize
from bpext.core.kernels import costs, fused, triton_kernels
from test.core.kernels import cards
from test.core.kernels.test_costs import EXPECTED
from test.reference import assert_close, assert_first_order, gradients_of_terms

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
NORMS = {Need.SQUARED_NORMS, Need.TOTAL}
EVERYTHING = {Need.DENSE, Need.SUM_OF_SQUARES, Need.VARIANCE, *NORMS}
REQUESTS = [NORMS, {Need.SUM_OF_SQUARES, Need.TOTAL}, {Need.VARIANCE}, {Need.DENSE}, EVERYTHING]


def dot_of_numbers(builder, a, b, *rest, dot=InterpreterBuilder.create_dot):
    """The interpreter would multiply the bits of bfloat16 numbers as integers."""
    if a.dtype == tl.bfloat16:
        a, b = (TensorHandle((x.data.astype("u4") << 16).view("f4"), tl.float32) for x in (a, b))
    return dot(builder, a, b, *rest)


def range_of_numbers(*bounds):
    """Older interpreters convert a bound in a way that newer NumPy refuses."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


@pytest.fixture(autouse=True)
def fused_wherever_it_can(monkeypatch):
    if INTERPRETED:
        cards.pretend(monkeypatch)
        monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_of_numbers)
        monkeypatch.setattr(triton_kernels, "range", range_of_numbers, raising=False)
    monkeypatch.setattr(torch_api, "allows_tf32", lambda convolution: False)
    cards.prefer(monkeypatch, costs.FUSED)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def in_parts(patch, per_part):
    """Give each program so many gradients."""
    planned = costs.fused_plan

    def plan(card, layer, *rest):
        parts = -(-layer.columns * layer.samples // per_part)
        return planned(card, layer, *rest)._replace(parts=parts, per_part=per_part)

    patch.setattr(costs, "fused_plan", plan)


def check(form, dense, requests=REQUESTS, method=costs.FUSED):
    for needs in requests:
        with torch.no_grad():
            assert form.method(needs) == method
            found = summarize(form, needs)
        assert form.last_method == method
        for need in needs:
            assert found[need].dtype is torch.float32 and found[need].is_contiguous()
            assert_close(found[need], EXPECTED[need](dense), need.name)


def linear(grads, inputs, flipped=False):
    dense = grads.double().mT @ inputs.double()
    return Product(grads[None], inputs, flipped), dense.mT if flipped else dense


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("per_part", [2, 5])
def test_each_statistic_of_a_ragged_product(dtype, per_part, monkeypatch):
    in_parts(monkeypatch, per_part)
    check(*linear(randn(5, 37, 21, dtype=dtype), randn(5, 37, 40, dtype=dtype)))


@pytest.mark.parametrize(
    "sizes", [(1, 2, 1, 1), (2, 70, 130, 136), (3, 129, 70, 8), (2, 3, 5, 129)]
)
@pytest.mark.parametrize("flipped", [False, True])
def test_sizes_around_the_tiles(sizes, flipped):
    samples, positions, d_out, d_in = sizes
    factors = (randn(samples, positions, d, dtype=torch.float16) for d in (d_out, d_in))
    check(*linear(*factors, flipped), [EVERYTHING])


LAYOUTS = {
    "sequence first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "features first": lambda x: x.mT.contiguous().mT,
    "a slice": lambda x: F.pad(x, [1, 2, 1, 0], value=torch.nan)[:, 1:, 1:-2],
    "expanded": lambda x: x[:1, :1].expand_as(x),
    "one number": lambda x: x[:1, :1, :1].expand_as(x),
    "negated lazily": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout):
    odd = LAYOUTS[layout](randn(3, 9, 16, dtype=torch.float16))
    plain = randn(3, 9, 24, dtype=torch.float16)
    check(*linear(odd, plain), [NORMS])
    check(*linear(plain, odd), [NORMS])


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(axis):
    """Only the pages that are touched take up a CPU's memory."""
    strides = [48, 48, 1]
    strides[axis], strides[1 - axis] = 2**30 + 8, 16
    far = torch.empty(2**31 + 128, dtype=torch.float16, device=DEVICE)
    far = far.as_strided((3, 3, 16), strides).copy_(randn(3, 3, 16))
    check(*linear(far, far), [NORMS])


@pytest.mark.parametrize("flipped", [False, True])
def test_columns_share_their_inputs(flipped, monkeypatch):
    in_parts(monkeypatch, 4)
    grads, inputs = randn(3, 5, 7, 20), randn(5, 7, 18)
    dense = torch.einsum("vnto,nti->vn" + ["oi", "io"][flipped], grads.double(), inputs.double())
    form = Product(grads, inputs, flipped)
    with torch.no_grad():
        found = summarize(form, {Need.SUM_OF_SQUARES, Need.DENSE})
    assert form.last_method == costs.FUSED
    assert_close(found[Need.DENSE], dense)
    assert_close(found[Need.SUM_OF_SQUARES], dense.square().sum((0, 1)))


#: Channels, the image's size, and the kernel's, its stride, padding and dilation.
CONVOLUTIONS = {
    "1d": (5, [41], [4], [2], [3], [2]),
    "2d": (3, [9, 12], [3, 2], [2, 1], [1, 0], [1, 3]),
    "2d, a tile for each tap": (70, [5, 4], [2, 2], [1, 2], [1, 1], [2, 1]),
    "pointwise": (8, [6, 5], [1, 1], [2, 3], [1, 0], [1, 1]),
    "3d": (2, [4, 5, 6], [2, 3, 2], [1, 2, 3], [1, 0, 2], [2, 1, 1]),
}


@pytest.mark.parametrize(
    ("images", "transposed", "dtype"), list(zip([1, 2, 1], [False, False, True], DTYPES))
)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, images, transposed, dtype, monkeypatch):
    in_parts(monkeypatch, 2)
    channels, space, kernel, *options = CONVOLUTIONS[name]
    geometry = Geometry(*options, transposed, [(s - 1) * transposed for s in options[0]], 1)
    shape = (channels, 6, *kernel) if transposed else (6, channels, *kernel)
    inputs = randn(3, images, channels, *space, dtype=dtype)
    weight = torch.zeros(shape, dtype=torch.float64, device=DEVICE, requires_grad=True)
    arguments = *options, transposed, geometry.output_padding, 1
    outputs = [torch.convolution(x.double(), weight, None, *arguments) for x in inputs]
    grads = randn(3, *outputs[0].shape, dtype=dtype)
    dense = torch.stack([torch.autograd.grad(y, weight, g)[0] for y, g in zip(outputs, grads)])
    form = Convolution(grads[None], inputs, shape, geometry)
    check(form, dense, [NORMS, EVERYTHING])
    with torch.no_grad():
        assert_close(form.explicit(), dense[None])


def test_tf32_rounds_to_nearest_and_keeps_nan(monkeypatch):
    monkeypatch.setattr(torch_api, "allows_tf32", lambda convolution: True)
    grads, inputs = randn(3, 16, 16), randn(3, 16, 16)
    rounded = [x.half().float() for x in (grads, inputs)]  # It has the digits of TF32.
    with torch.no_grad():
        found = summarize(linear(grads, inputs)[0], {Need.DENSE})[Need.DENSE][0]
        assert (found - linear(*rounded)[1]).abs().mean() < 1e-5
        grads.view(torch.int32)[1, 2, 3] = 2**31 - 1  # The NaN that CUDA makes.
        norms = summarize(linear(grads, inputs)[0], NORMS)[Need.SQUARED_NORMS]
    assert norms.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("per_part", [1, 3, 7])
def test_variance_keeps_its_digits_beside_a_large_mean(per_part, monkeypatch):
    in_parts(monkeypatch, per_part)
    grads, inputs = torch.randint(-3, 4, (2, 7, 4, 8), device=DEVICE).float()
    grads[:, 0], inputs[:, 0] = 1000, 1
    form, dense = linear(grads, inputs)
    with torch.no_grad():
        found = summarize(form, {Need.VARIANCE})[Need.VARIANCE]
    torch.testing.assert_close(found.double(), dense.var(0, correction=0), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_gram_norms_that_cancel_are_computed_again(dtype, monkeypatch):
    cards.prefer(monkeypatch, costs.GRAM)
    grads, inputs = randn(4, 2, 64, dtype=dtype), randn(4, 2, 64, dtype=dtype)
    grads[:, 1] = -grads[:, 0]
    inputs[[1, 3], :, :8] = 4000
    form, dense = linear(grads, inputs)
    launches, launch = [], fused._launch
    monkeypatch.setattr(fused, "_launch", lambda *x: launches.append(x[-1]) or launch(*x))
    with torch.no_grad():
        found = summarize(form, NORMS)[Need.SQUARED_NORMS]
    assert form.last_method == costs.GRAM
    assert [(known < 0).tolist() for known in launches] == [[False, True, False, True]]
    torch.testing.assert_close(found.double(), dense.square().sum((1, 2)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("positions", [2, 37, 70, 257])
def test_gram_norms_of_ragged_lengths(positions, monkeypatch):
    cards.prefer(monkeypatch, costs.GRAM)
    factors = (randn(3, positions, d, dtype=torch.bfloat16) for d in (21, 140))
    check(*linear(*factors), [NORMS], costs.GRAM)


def test_an_odd_width_is_copied_in_aligned_pieces(monkeypatch):
    monkeypatch.setattr(costs, "LAUNCH", 0)
    monkeypatch.setattr(costs, "ACCELERATOR_BLOCK", 1)
    monkeypatch.setattr(costs, "aligned_pieces", costs.aligned_pieces.__wrapped__)
    heights, launch = [], fused._launch
    monkeypatch.setattr(fused, "_launch", lambda *x: heights.append(x[2].height) or launch(*x))
    factors = (randn(3, 5, d, dtype=torch.bfloat16) for d in (147, 256))
    check(*linear(*factors), [EVERYTHING - {Need.DENSE}])
    assert heights == [128, 16, 3]


@pytest.mark.parametrize(("dtype", "centred"), list(zip(DTYPES, [True, False, True])))
def test_layer_norm_sums(dtype, centred, monkeypatch):
    grads = randn(2, 70, 3, 131, dtype=dtype).transpose(1, 2)
    inputs = randn(3, 70, 131, dtype=dtype) + 2
    mean = inputs.float().mean(2) * centred
    rstd = (inputs - mean[..., None]).square().mean(2).rsqrt()
    norm = F.layer_norm if centred else F.rms_norm
    expected = grads.double() * norm(inputs.double(), [131], eps=0.0), grads.double()
    launches, launch = [], fused._launch_norm
    monkeypatch.setattr(fused, "_launch_norm", lambda *x: launches.append(1) or launch(*x))
    for switch in "10":
        monkeypatch.setenv("BPEXT_TRITON", switch)
        with torch.no_grad():
            found = fused.layer_norm_sums(grads, inputs, mean if centred else None, rstd)
        assert len(launches) == 1
        for sums, terms in zip(found, expected):
            assert_close(sums, terms.sum(2))


def test_a_whole_step(monkeypatch):
    monkeypatch.setattr(costs, "is_small", lambda numbers, device: False)
    layers = nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Flatten(2), nn.Linear(20, 7)
    model, x = nn.Sequential(*layers).to(DEVICE), randn(3, 3, 4, 5)
    plain = copy.deepcopy(model).double()
    expected = gradients_of_terms(plain, plain(x.double()).square().sum((1, 2)))
    launches, launch = [], fused._launch
    monkeypatch.setattr(fused, "_launch", lambda *x: launches.append(x[2]) or launch(*x))
    extensions = E.BatchGrad(), E.BatchL2Grad(), E.SumGradSquared(), E.Variance()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), backpack(*extensions):
        extend(model)(x).square().sum().backward()
    assert sorted(layer.taps for layer in launches) == [1, 9]
    assert_first_order(model, expected)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, expected[name].sum(0))
