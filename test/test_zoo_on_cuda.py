"""The zoo and private steps on CUDA, whose nodes are not all those of the CPU."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import DiagGGNExact
from test import reference, zoo

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:RNN module weights"),
]
NAMES = [
    x for x in zoo.CASES if "sparse_adjacency" not in x or "simulated_device" not in sys.modules
]


@pytest.mark.parametrize("name", NAMES)
def test_first_order(name):
    # cuDNN's packed sequences run once for each sample.
    case = replace(zoo.CASES[name], slow=True) if "packed" in name else zoo.CASES[name]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.device("cuda"):
        zoo.compare(case, device="cuda")


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
# The terms of these are made by the model's parts, whose time-major outputs show no samples.
@pytest.mark.parametrize("name", [x for x in NAMES if "time_major_tokens" not in x])
def test_second_order(name):
    """Under a summed squared error of the samples' terms, the Gauss-Newton matrix is 2 J^T J."""
    case = zoo.CASES[name]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.device("cuda"):
        torch.manual_seed(0)
        model, inputs = case.build().cuda().double(), case.data(zoo.WIDTH, zoo.WIDTH)
        inputs = [x.cuda().double() if x.is_floating_point() else x.cuda() for x in inputs]
        plain = copy.deepcopy(model)
        torch.manual_seed(1)
        gradients = reference.gradients_of_terms(plain, case.terms(plain, *inputs))
        case.extend(model)
        torch.manual_seed(1)
        terms = case.terms(model, *inputs)
        loss = extend(nn.MSELoss(reduction="sum"))(terms, torch.zeros_like(terms))
        with backpack(DiagGGNExact()):
            loss.backward()
    diagonals = {name: 2 * g.square().sum(0) for name, g in gradients.items()}
    reference.assert_results(model, {"diag_ggn_exact": diagonals})


def test_a_private_step():
    private = pytest.importorskip("test.integrations.private")

    def loss(model, x, y):
        x, y = x.to(model[0].weight.device), y.to(model[0].weight.device)
        return nn.functional.cross_entropy(model(x[x[:, 0] < 99]), y, label_smoothing=0.1)

    found = private.released(private.mlp().cuda(), loss)
    torch.testing.assert_close(found.cpu(), private.expected(private.mlp(), loss))
