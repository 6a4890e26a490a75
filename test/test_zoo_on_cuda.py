"""The zoo and private steps on CUDA, whose nodes are not all those of the CPU."""

import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from test import zoo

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


def test_a_private_step():
    private = pytest.importorskip("test.integrations.private")

    def loss(model, x, y):
        x, y = x.to(model[0].weight.device), y.to(model[0].weight.device)
        return nn.functional.cross_entropy(model(x[x[:, 0] < 99]), y, label_smoothing=0.1)

    found = private.released(private.mlp().cuda(), loss)
    torch.testing.assert_close(found.cpu(), private.expected(private.mlp(), loss))
