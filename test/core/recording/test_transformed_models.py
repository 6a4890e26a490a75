"""Extended models in PyTorch's tools that copy their hooks, or trace them."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from bpext import backpack, extend, unextend
from bpext.extensions import BatchGrad
from test.reference import assert_first_order, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def prepare_qat(quantization, model):
    model.qconfig = quantization.default_qat_qconfig
    return quantization.prepare_qat(model)


@pytest.mark.parametrize("then", [lambda model: model, extend, unextend])
@pytest.mark.parametrize("change", [prepare_qat, lambda q, m: q.fuse_modules(m, [["0", "1"]])])
def test_quantisation_may_move_the_hooks_to_modules_of_its_own(change, then):
    quantization = pytest.importorskip("torch.ao.quantization")
    plain, x = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.randn(5, 4)
    model = then(change(quantization, extend(copy.deepcopy(plain))))
    output, expected = model(x), change(quantization, plain)(x)
    assert output.equal(expected)
    if then is unextend:
        hooks = [hook for part in model.modules() for hook in part._forward_hooks.values()]
        assert not any(hook.__module__ == "bpext.hooks" for hook in hooks)
        return
    with backpack(BatchGrad()):
        output.sum().backward()
    gradients = gradients_of_terms(plain := change(quantization, plain), plain(x).sum(1))
    assert_first_order(model, gradients, ["grad_batch"])


def test_a_symbolic_trace_after_a_real_call():
    model, x = extend(nn.Sequential(nn.Linear(4, 3), nn.ReLU())), torch.randn(7, 4)
    model(torch.randn(5, 4))
    traced = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)
    assert traced(x).equal(model(x))
