"""What the forms do off the CPU, without Triton: its choices, its values, and that none waits."""

import math
import sys
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bpext
from bpext.core import kernels, torch_api
from bpext.core.curvature import kronecker
from bpext.core.forms import Convolution, Geometry, Need, Product, Rows, add_uses, summarize
from bpext.core.kernels import costs, fused, memory
from test.core.kernels import cards
from test.core.kernels.test_costs import EXPECTED, FORMS, REQUESTS, N
from test.reference import assert_close

NORMS = {Need.SQUARED_NORMS, Need.TOTAL}


@pytest.fixture(autouse=True)
def without_history():
    with torch.no_grad():
        yield


def sized(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def linear(samples, positions, d_out, d_in, dtype=torch.bfloat16):
    grads, inputs = (sized(samples, positions, d, dtype=dtype) for d in (d_out, d_in))
    return Product(grads[None], inputs)


def convolution(side, channels, d_out, kernel, groups=1):
    grads, inputs = (sized(64, 1, side, side, d).movedim(-1, 2) for d in (d_out, channels))
    geometry = Geometry([1, 1], [kernel // 2] * 2, [1, 1], False, [0, 0], groups)
    return Convolution(grads[None], inputs, (d_out, channels // groups, kernel, kernel), geometry)


#: Measured on an H200, in plain bfloat16 weight gradients: bmm, Gram matrices and the fused
#: kernel for the norms, then bmm and the fused kernel for the norms and the variance.
MEASURED = {
    (linear, 16, 1024, 768, 768): (1.8, 5.8, 2.1, 2.1, 2.8),
    (linear, 16, 1024, 3072, 768): (2.0, 3.4, 1.7, 2.2, 2.5),
    (linear, 32, 512, 2304, 768): (3.2, 2.6, 2.0, 3.4, 2.2),
    (linear, 64, 197, 3072, 768): (6.0, 4.4, 3.2, 6.4, 4.3),
    (linear, 128, 64, 3072, 768): (18, 1.6, 5.7, 19, 8.8),
    (linear, 8, 1024, 8192, 2048): (2.0, 1.8, 1.5, 2.4, 1.9),
    (linear, 16, 1024, 50304, 768): (2.1, 2.5, 1.6, 3.0, 1.8),
    (linear, 8, 1024, 2048, 16): (1.5, 9.8, 1.1, 1.9, 2.2),
    (convolution, 56, 64, 64, 3): (11, math.inf, 1.8, 11, 2.2),
    (convolution, 28, 128, 128, 3): (6.6, math.inf, 1.8, 6.8, 3.0),
    (convolution, 14, 256, 256, 3): (7.6, math.inf, 3.4, 8.2, 5.3),
    (convolution, 7, 512, 512, 3): (19, math.inf, 7.5, 21, 11),
    (convolution, 14, 256, 1024, 1): (5.0, math.inf, 3.4, 5.5, 4.9),
}


@pytest.mark.parametrize("row", MEASURED, ids=lambda row: str(row[1:]))
def test_the_cost_model_picks_the_measured_winner(row, monkeypatch):
    cards.pretend(monkeypatch)
    form, times = row[0](*row[1:]), MEASURED[row]
    assert form.method(NORMS) == min(zip(times, [costs.BMM, costs.GRAM, costs.FUSED]))[1]
    assert form.method({Need.VARIANCE, *NORMS}) == min(zip(times[3:], [costs.BMM, costs.FUSED]))[1]


def test_clipping_keeps_explicit_gradients_only_of_long_samples(monkeypatch):
    cards.pretend(monkeypatch)
    assert linear(16, 1024, 3072, 768).is_worth_expanding()
    assert not linear(64, 197, 256, 256).is_worth_expanding()  # A second product is faster.
    assert not linear(8, 1024, 8192, 2048).is_worth_expanding()  # The factors are much smaller.


def test_the_switch_and_what_else_keeps_triton_out(monkeypatch):
    cards.pretend(monkeypatch)
    form = linear(16, 1024, 3072, 768)
    assert form.method(NORMS) == costs.FUSED
    assert form.method({Need.SAMPLE_SQUARES}) == costs.BMM
    assert linear(16, 1024, 3072, 768, torch.float64).method(NORMS) == costs.BMM
    assert convolution(14, 256, 256, 3, groups=2).method(NORMS) == "grouped convolution"
    with torch.enable_grad():
        assert form.method(NORMS) == costs.BMM
    cards.pretend(monkeypatch, costs.Card(40, (7, 5)))
    assert form.method(NORMS) == costs.BMM
    cards.pretend(monkeypatch, triton=False)
    assert form.method(NORMS) == costs.BMM
    assert linear(128, 64, 3072, 768).method(NORMS) == costs.GRAM
    assert convolution(56, 64, 64, 3).method(NORMS) == "patches, bmm"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("block", [10, 40, 2**20])
@pytest.mark.parametrize("name", FORMS)
def test_each_branch_matches_autograd(name, block, dtype, monkeypatch):
    with torch.enable_grad():
        form, dense = FORMS[name](dtype)
    monkeypatch.setattr(costs, "ACCELERATOR_BLOCK", block)
    for first, out_dtype in (True, True), (False, True), (True, False):
        cards.pretend(monkeypatch, triton=False, out_dtype=out_dtype)
        cards.prefer(monkeypatch, costs.GRAM if first else costs.BMM)
        for choice in "pairwise_gram_is_cheaper", "all_patches_at_once", "blocks_beat_widening":
            monkeypatch.setattr(costs, choice, lambda *_, answer=first: answer)
        monkeypatch.setattr(costs, "patches_are_cheaper", lambda *_, answer=out_dtype: answer)
        for needs in REQUESTS:
            found = summarize(form, needs)
            for need in needs:
                assert_close(found[need], EXPECTED[need](dense), f"{need.name}, {form.last_method}")
        assert_close(form.explicit(), dense[None])
        weights = 2.0 ** -torch.arange(30.0, 30 + N)  # They scale bfloat16 without rounding.
        assert_close(form.weighted_sum(weights), torch.tensordot(weights.double(), dense, 1))


@pytest.mark.parametrize("need", [Need.SQUARED_NORMS, Need.DOTS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norms_keep_their_digits_where_positions_cancel(need, dtype, monkeypatch):
    cards.pretend(monkeypatch, triton=False)
    cards.prefer(monkeypatch, costs.GRAM)
    grads, inputs = torch.randn(2, N, 2, 256).to(dtype)
    grads[:, 1], inputs[:, :, :100] = -grads[:, 0], 3000
    form = Product(grads[None], inputs)
    found = summarize(form, {need})[need]
    assert form.last_method == costs.GRAM and found.dtype is torch.float32
    assert_close(found, EXPECTED[need](grads.double().mT @ inputs.double()))


@pytest.mark.parametrize("on_a_card", [False, True])
def test_norms_keep_their_digits_where_an_embedding_cancels_its_head(on_a_card, monkeypatch):
    if on_a_card:
        cards.pretend(monkeypatch, triton=False)
        cards.prefer(monkeypatch, costs.GRAM)
    indices, inputs = torch.randint(50, (N, 3)), torch.randint(-3000, 3000, (N, 3, 64)).float()
    rows = torch.randint(-1, 2, inputs.shape) - inputs
    rows[0] *= 2
    one_hot = torch.nn.functional.one_hot(indices, 50).float()
    form = add_uses([Product(one_hot[None], inputs), Rows(rows[None], indices, (50, 64))])
    found = summarize(form, NORMS)[Need.SQUARED_NORMS]
    assert form.last_method == costs.GRAM
    expected = EXPECTED[Need.SQUARED_NORMS](one_hot.double().mT @ (inputs + rows).double())
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("block", [64, 200, 2**20])
def test_variance_keeps_its_digits_beside_a_large_mean(block, monkeypatch):
    cards.pretend(monkeypatch, triton=False)
    monkeypatch.setattr(costs, "ACCELERATOR_BLOCK", block)
    grads, inputs = torch.randint(-3, 4, (2, 17, 4, 8)).float()
    grads[:, 0], inputs[:, 0] = 1000, 1
    found = summarize(Product(grads[None], inputs), {Need.VARIANCE})[Need.VARIANCE]
    expected = EXPECTED[Need.VARIANCE](grads.double().mT @ inputs.double())
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_samples_of_one_position_have_no_variance(dtype, monkeypatch):
    cards.pretend(monkeypatch)
    grads, inputs = torch.randn(2, 1, 1, 40, dtype=dtype).expand(-1, 7, -1, -1)
    assert not summarize(Product(grads[None], inputs), {Need.VARIANCE})[Need.VARIANCE].any()


@pytest.mark.parametrize("name", ["product", "convolution"])
@pytest.mark.parametrize("first", [costs.FUSED, costs.GRAM])
def test_a_kernel_that_fails_gives_way_with_one_warning(name, first, monkeypatch):
    with torch.enable_grad():
        form, dense = FORMS[name](torch.bfloat16)
    cards.pretend(monkeypatch)
    cards.prefer(monkeypatch, first if name == "product" else costs.FUSED)
    monkeypatch.delattr(kernels, "triton_kernels", raising=False)
    monkeypatch.setitem(sys.modules, "bpext.core.kernels.triton_kernels", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            found = summarize(form, NORMS)
            assert form.last_method != costs.FUSED
            for need in NORMS:
                assert_close(found[need], EXPECTED[need](dense))
    assert [warning.category for warning in caught] == [bpext.errors.KernelWarning]
    assert "BPEXT_TRITON=0" in str(caught[0].message)


def test_running_out_of_memory_is_no_failure_of_the_kernel(monkeypatch):
    def launch(*_):
        raise torch.OutOfMemoryError

    cards.pretend(monkeypatch)
    monkeypatch.setattr(fused, "_launch", launch)
    form = linear(16, 1024, 3072, 768)
    with pytest.raises(torch.OutOfMemoryError):
        summarize(form, NORMS)
    assert form.method(NORMS) == costs.FUSED


class OnTheDevice(TorchDispatchMode):
    """Fails at a tensor on the host. The meta device itself fails at a look at its values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert "coalesce" not in function.__name__ and "lift_fresh" not in function.__name__
        for tensor in tree_leaves((args, kwargs, result)):
            assert not isinstance(tensor, torch.Tensor) or tensor.is_meta, function
        return result


def padded_forms():
    real, indices = sized(4, 6, dtype=torch.bool), sized(4, 6, dtype=torch.long)
    head = Product(sized(1, 4, 6, 40), sized(4, 6, 32), real=real)
    table = Rows(sized(1, 4, 6, 32), indices, (40, 32), real)
    return {
        "product": head,
        "one position": linear(4, 1, 40, 32),
        "rows": table,
        "tied": add_uses([head, table]),
        "convolution": convolution(2, 4, 16, 3),
        "grouped": convolution(2, 4, 16, 3, groups=2),
    }


@pytest.mark.parametrize("method", [costs.BMM, costs.GRAM])
@pytest.mark.parametrize("name", padded_forms())
def test_nothing_waits_for_the_device(name, method, monkeypatch):
    form = padded_forms()[name]
    cards.prefer(monkeypatch, method)
    if method == costs.BMM and len(form.shape) == 2:
        monkeypatch.setattr(costs, "ACCELERATOR_BLOCK", 700)
    with OnTheDevice():
        for needs in {Need.SQUARED_NORMS}, {Need.VARIANCE}, set(Need):
            assert needs <= summarize(form, needs).keys()
        form.weighted_sum(sized(form.samples, dtype=torch.float32))
        uses = kronecker.uses_with_factors(form) or []
        for approximation in [kronecker.EXPAND, kronecker.REDUCE] if uses else []:
            kronecker.as_mean(*kronecker.input_factor(uses, approximation, 64))
            for rows in kronecker.gradient_rows(uses, approximation):
                kronecker.outer_sum(rows, 20)


def test_a_refusal_heeds_the_memory_fraction(monkeypatch):
    sizes = {"mem_get_info": (90 * 2**30, 100 * 2**30), "memory_reserved": 3 * 2**30}
    for name, size in (sizes | {"memory_allocated": 2**30}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, size=size: size)
    device = torch.device("cuda", 0)
    for fraction, free in (1, 92), (0.25, 24):
        monkeypatch.setattr(
            torch.cuda, "get_per_process_memory_fraction", lambda _, f=fraction: f, raising=False
        )
        memory.require(free * 2**30, device, "A result")
        with pytest.raises(bpext.ResultTooLargeError, match=rf"{free}\.0 GiB is free"):
            memory.require(free * 2**30 + 1, device, "A result")


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_the_flag_of_its_operation(allowed):
    flags = torch.backends.cuda.matmul
    before, flags.allow_tf32 = flags.allow_tf32, allowed
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=not allowed):
            assert torch_api.allows_tf32(convolution=False) == allowed
            assert torch_api.allows_tf32(convolution=True) != allowed
    finally:
        flags.allow_tf32 = before
