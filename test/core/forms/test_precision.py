"""Half-precision factors stay as they are, and what is read off them is in float32."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bpext.core.curvature import kronecker
from bpext.core.forms import Convolution, Dense, Geometry, Need, Product, Stacked, summarize
from bpext.core.kernels import costs
from test.core.kernels.test_costs import EXPECTED, FORMS, REQUESTS, N
from test.reference import assert_close

HALVES = [torch.bfloat16, torch.float16]


class Products(TorchDispatchMode):
    """Counts the multiply-adds of matrix products, by dtype."""

    def __init__(self):
        super().__init__()
        self.work = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket.__name__ in ("mm", "bmm", "_linear_pointwise"):
            self.work[args[0].dtype] += result.numel() * args[0].shape[-1]
        return result


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("block", [4, 2**20])
@pytest.mark.parametrize("patches", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_small_products_are_never_rounded(name, patches, block, dtype, monkeypatch):
    monkeypatch.setattr(costs, "CPU_BLOCK", block)
    monkeypatch.setattr(costs, "patches_are_cheaper", lambda *_: patches)
    form, dense = FORMS[name](dtype)
    assert form.like.dtype is torch.float32
    if isinstance(form, Product | Convolution):
        assert form.grads.dtype is form.inputs.dtype is dtype
    with torch.no_grad():
        for needs in REQUESTS:
            found = summarize(form, needs)
            for need in needs:
                assert_close(found[need], EXPECTED[need](dense), need.name)
        weights = torch.rand(N) * 1e-9  # Far below the range of float16.
        assert_close(form.weighted_sum(weights), torch.tensordot(weights.double(), dense, 1))


def test_a_mixed_pair_is_promoted():
    form = Product(torch.randn(1, 2, 3, 4).half(), torch.randn(2, 3, 5).bfloat16())
    assert form.grads.dtype is form.inputs.dtype is torch.float32


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
@pytest.mark.parametrize("name", [*FORMS, "stacked"])
def test_explicit_gradients_are_never_rounded(name, dtype, monkeypatch):
    monkeypatch.setattr(costs, "may_round", lambda dtype, work: dtype is torch.bfloat16)
    form, dense = FORMS.get(name, FORMS["tied"])(dtype)
    if name == "stacked":
        form, dense = Stacked([form, Dense(dense[None].to(form.like))]), dense.repeat(1, 2, 1)
    assert_close(form.explicit(), dense[None])


@pytest.mark.parametrize("flipped", [False, True])
def test_explicit_columns_are_differentiable(flipped):
    grads = torch.randn(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    inputs = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True)
    expected = torch.einsum("vnto,nti->vn" + ("io" if flipped else "oi"), grads, inputs)
    assert_close(Product(grads, inputs, flipped).explicit(), expected)
    assert torch.autograd.gradcheck(lambda *x: Product(*x, flipped).explicit(), (grads, inputs))


@pytest.mark.parametrize("need", [Need.SQUARED_NORMS, Need.VARIANCE, Need.DENSE, Need.TOTAL])
@pytest.mark.parametrize("dtype", HALVES)
def test_one_large_product_gives_the_statistic_and_the_total(need, dtype):
    grads, inputs = torch.randn(2, 3, 128, 128).to(dtype)
    with torch.no_grad(), Products() as products:
        found = summarize(Product(grads[None], inputs), {need, Need.TOTAL})
    assert products.work == {dtype if dtype is torch.bfloat16 else torch.float32: 3 * 128**3}
    for each in need, Need.TOTAL:
        expected = EXPECTED[each](grads.double().mT @ inputs.double())
        assert found[each].dtype is torch.float32
        assert (found[each] - expected).norm() < torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", ["product", "convolution"])
def test_clipping_weights_are_not_rounded_to_bfloat16(kind):
    grads, inputs = torch.randn(2, 2, 128, 128).bfloat16()
    form = Product(grads[None], inputs)
    if kind == "convolution":
        geometry = Geometry([1], [0], [1], False, [0], 1)
        form = Convolution(grads.mT[None, :, None], inputs.mT[:, None], (128, 128, 1), geometry)
    weights = torch.full([2], 1.0039 * 2.0**-60)  # Midway between two bfloat16 numbers.
    expected = torch.tensordot(weights.double(), grads.double().mT @ inputs.double(), 1)
    with torch.no_grad():
        found = form.weighted_sum(weights).view(128, 128)
    assert found.dtype is torch.float32
    assert abs(found.double().norm() / expected.norm() - 1) < 2e-3


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("approximation", [kronecker.EXPAND, kronecker.REDUCE])
@pytest.mark.parametrize("largest", [8, 128])
def test_kronecker_factors_are_never_rounded(dtype, approximation, largest, monkeypatch):
    monkeypatch.setattr(costs, "CPU_BLOCK", 2**10)
    grads, inputs = (300 * torch.randn(2, 3, 128, 128)).to(dtype)  # Squares overflow float16.
    uses = [Product(grads[None], inputs)]
    with torch.no_grad():
        (rows,) = kronecker.gradient_rows(uses, approximation)
        found = kronecker.outer_sum(rows, largest)
        mean = kronecker.input_factor(uses, approximation, 128)[0]
    grads, inputs = grads.double(), inputs.double()
    if approximation == kronecker.REDUCE:
        grads, inputs = grads.sum(1), inputs.mean(1)
    grads, inputs = grads.flatten(0, -2), inputs.flatten(0, -2)
    assert_close(found, grads.T @ grads if largest == 128 else grads.square().sum(0))
    assert_close(mean, inputs.T @ inputs / len(inputs))
