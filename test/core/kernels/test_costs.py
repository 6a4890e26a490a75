"""Every branch of the cost model gives the same numbers as explicit outer products."""

import itertools
import platform

import pytest
import torch
import torch.nn.functional as F

from bpext.core import torch_api
from bpext.core.forms import Convolution, Geometry, Need, Product, Rows, add_uses, summarize
from bpext.core.kernels import costs, memory
from bpext.core.kernels.matmul import gram
from test.reference import STATISTICS, assert_close

N, T, OUT, IN = 5, 4, 6, 3
EXPECTED = {
    Need.DENSE: lambda g: g[None],
    Need.TOTAL: lambda g: g.sum(0),
    Need.SQUARED_NORMS: STATISTICS["batch_l2"],
    Need.SUM_OF_SQUARES: STATISTICS["sum_grad_squared"],
    Need.SAMPLE_SQUARES: torch.square,
    Need.VARIANCE: STATISTICS["variance"],
    Need.DOTS: lambda g: g.flatten(1) @ g.flatten(1).T,
}
REQUESTS = [*({need, Need.TOTAL} for need in Need), *({need} for need in Need), set(Need)]
CHOICES = [
    "gram_is_cheaper",
    "pairwise_gram_is_cheaper",
    "patches_are_cheaper",
    "may_look_at_values",
    "is_worth_a_kernel",
    "all_patches_at_once",
    "lanes_are_affordable",
    "blas_is_slow",
    "blas_lags",
    "pixel_gram_is_cheaper",
    "plain_squares_are_likely_to_do",
]


def by_autograd(function, shape, grads):
    weight = torch.zeros(shape, dtype=torch.float64)
    terms = torch.autograd.functional.jacobian(
        lambda w: (function(w) * grads.double()).flatten(1).sum(1), weight
    )
    return terms


def product(dtype, positions=T, flipped=False):
    grads, inputs = (
        torch.randn(N, positions, OUT, dtype=dtype),
        torch.randn(N, positions, IN, dtype=dtype),
    )
    dense = by_autograd(lambda w: F.linear(inputs.double(), w), (OUT, IN), grads)
    return Product(grads[None], inputs, flipped), dense.mT if flipped else dense


def rows(dtype):
    grads, indices = torch.randn(N, T, IN, dtype=dtype), torch.randint(OUT, (N, T))
    dense = by_autograd(lambda w: F.embedding(indices, w), (OUT, IN), grads)
    return Rows(grads[None], indices, (OUT, IN)), dense


def tied(dtype):
    forms, denses = zip(product(dtype), rows(dtype))
    return add_uses(forms), sum(denses)


def convolution(dtype):
    grads, inputs = torch.randn(N, OUT, 3, 2, dtype=dtype), torch.randn(N, IN, 5, 4, dtype=dtype)
    options, shape = ((2, 1), (1, 0), (1, 2)), (OUT, IN, 3, 2)
    dense = by_autograd(lambda w: F.conv2d(inputs.double(), w, None, *options), shape, grads)
    geometry = Geometry(*options, False, (0, 0), 1)
    return Convolution(grads[None, :, None], inputs[:, None], shape, geometry), dense


FORMS = {
    "product": product,
    "flipped": lambda dtype: product(dtype, flipped=True),
    "one position": lambda dtype: product(dtype, positions=1),
    "rows": rows,
    "tied": tied,
    "convolution": convolution,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("block", [10, 60, 2**20])
@pytest.mark.parametrize("name", FORMS)
def test_each_choice_either_way(name, block, dtype, monkeypatch):
    torch.manual_seed(0)
    form, dense = FORMS[name](dtype)
    monkeypatch.setattr(costs, "CPU_BLOCK", block)
    for flipped, others in itertools.product([None, *CHOICES], [False, True]):
        for choice in CHOICES:
            monkeypatch.setattr(
                costs, choice, lambda *_, answer=others ^ (choice == flipped): answer
            )
        for needs in REQUESTS:
            with torch.no_grad():
                method, found = form.method(needs), summarize(form, needs)
            assert form.last_method == method
            for need in needs:
                assert_close(
                    found[need], EXPECTED[need](dense), f"{need.name}, {flipped}, {others}"
                )


@pytest.mark.parametrize("onednn", [False, True])
def test_symmetric_product_in_strips(onednn, monkeypatch):
    for choice in "blas_lags", "blas_is_slow":
        monkeypatch.setattr(costs, choice, lambda device: onednn)
    factor = torch.randn(1100, 801, generator=torch.Generator().manual_seed(0))
    assert costs.symmetric_strips(*factor.shape, factor.device) > 1
    with torch.no_grad():
        assert_close(gram(factor), factor.double().T @ factor.double())


def test_large_results_do_not_share_memory():
    like = torch.empty(0)
    first = memory.allocate((2**21,), like).fill_(1)
    view = first[5:]
    del first
    second = memory.allocate((2**21,), like).fill_(2)
    assert view.max() == 1 and second.min() == 2


@pytest.mark.parametrize(
    ("description", "lags", "is_slow"),
    [
        ("Intel(R) Xeon(R) avx512_f avx512_vp2intersect", False, False),
        ("AMD EPYC avx512_f", True, False),
        ("AMD EPYC avx512_f avx512_vp2intersect", True, True),
    ],
)
def test_the_library_follows_the_processor(description, lags, is_slow, monkeypatch):
    assert "avx" in torch_api.cpu_description() or platform.machine() != "x86_64"
    monkeypatch.setattr(torch_api, "cpu_description", lambda: description)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(costs, "_mkl_runs_on", costs._mkl_runs_on.__wrapped__)
    cpu = torch.device("cpu")
    assert (costs.blas_lags(cpu), costs.blas_is_slow(cpu)) == (lags, is_slow)


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("block", [64, 2**20])
def test_norms_from_the_pixels_keep_their_digits(images, block, monkeypatch):
    monkeypatch.setattr(costs, "CPU_BLOCK", block)
    grads, inputs = torch.randn(N, images, 64, 2, 3), torch.randn(N, images, 32, 5, 5)
    grads -= grads.mean((3, 4), keepdim=True)
    inputs[[1, 4]] += 1000
    options, shape = ((2, 1), (0, 0), (1, 2)), (64, 32, 3, 2)
    dense = by_autograd(
        lambda w: F.conv2d(inputs.double().flatten(0, 1), w, None, *options).view_as(grads),
        shape,
        grads,
    )
    form = Convolution(grads[None], inputs, shape, Geometry(*options, False, (0, 0), 1))
    with torch.no_grad():
        found = summarize(form, {Need.SQUARED_NORMS})[Need.SQUARED_NORMS]
    assert form.last_method == costs.GRAM
    expected = EXPECTED[Need.SQUARED_NORMS](dense)
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=0)


def test_choices_follow_the_sizes():
    assert costs.gram_is_cheaper(16, 2304, 256) and not costs.gram_is_cheaper(1024, 288, 32)
    assert costs.block_numbers(torch.device("cuda")) > costs.block_numbers(torch.device("cpu"))
    assert not costs.may_look_at_values(torch.device("cuda"))


@pytest.mark.parametrize("need", [Need.SQUARED_NORMS, Need.DOTS])
@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("block", [64, 2**20])
def test_norms_keep_their_digits_where_positions_cancel(monkeypatch, need, differentiable, block):
    """As for attention keys with a large offset: their gradients sum to zero over positions."""
    monkeypatch.setattr(costs, "CPU_BLOCK", block)
    grads, inputs = torch.randn(2, N, T, 64)
    grads -= grads.mean(1, keepdim=True)
    inputs[[1, 4]] += 1000
    expected = EXPECTED[need](grads.double().mT @ inputs.double())
    with torch.set_grad_enabled(differentiable):
        found = summarize(Product(grads[None], inputs.requires_grad_()), {need})[need]
    assert found.requires_grad == differentiable
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=1)


@pytest.mark.parametrize("samples", [3, 16, 37])
@pytest.mark.parametrize("offset", [0, 1, 30, 1000])
@pytest.mark.parametrize("block", [64, 2**20])
def test_variance_keeps_its_digits_beside_a_large_mean(monkeypatch, samples, offset, block):
    monkeypatch.setattr(costs, "CPU_BLOCK", block)
    # Whole numbers make every gradient exact in float32, so that only the variance can be off.
    grads, inputs = torch.randint(-3, 4, (2, samples, T, 8)).float()
    grads[:, 0], inputs[:, 0] = offset, 1
    expected = EXPECTED[Need.VARIANCE](grads.double().mT @ inputs.double())
    with torch.no_grad():
        found = summarize(Product(grads[None], inputs), {Need.VARIANCE})[Need.VARIANCE]
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)
