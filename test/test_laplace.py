"""A real client: laplace-torch, in a process where `backpack` resolves to `bpext`."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from test.operators import dense

PROGRAM = """
import sys
from importlib import metadata

import bpext

for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "bpext":
        sys.modules[name.replace("bpext", "backpack", 1)] = module
import bpext.hessianfree.hvp
sys.modules["backpack.hessianfree"] = bpext.hessianfree
sys.modules["backpack.hessianfree.hvp"] = bpext.hessianfree.hvp

import torch
from laplace.curvature import CurvlinopsEF, CurvlinopsGGN
from laplace.curvature import backpack as client
from torch import nn

assert client.extend is bpext.extend
# The release that installs beside older versions of torch leaves the model extended.
leaves_hooks = metadata.version("laplace-torch").startswith("0.3")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
model.output_size = 3
x = torch.randn(6, 4)
targets = {"classification": torch.randint(3, (6,)), "regression": torch.randn(6, 3)}
compared = 0
for likelihood, y in targets.items():
    for ours, theirs, methods in [
        (client.BackPackGGN, CurvlinopsGGN, ["diag", "kron", "full"]),
        (client.BackPackEF, CurvlinopsEF, ["diag", "full"]),
    ]:
        for method in methods:
            options = {"N": 6} if method == "kron" else {}
            found, expected = (
                getattr(backend(model, likelihood), method)(x, y, **options)[1]
                for backend in (ours, theirs)
            )
            if method == "kron":
                found, expected = found.to_matrix(), expected.to_matrix()
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)
            assert leaves_hooks or not any(module._forward_hooks for module in model.modules())
            compared += 1
print(compared, *sorted(passes))
"""
COUNT_PASSES = """
from bpext.core.engine.backward_pass import BackwardPass

passes, run = set(), BackwardPass.run


def counted(self):
    passes.update(type(extension).__name__ for extension in self.extensions)
    return run(self)


BackwardPass.run = counted
"""


@pytest.mark.skipif(importlib.util.find_spec("laplace") is None, reason="needs laplace-torch")
def test_backpack_backend_agrees_with_curvlinops():
    done = subprocess.run(
        [sys.executable, "-c", COUNT_PASSES + PROGRAM], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    # The client falls back on other code for some models, so make sure that it did not.
    assert done.stdout.split() == ["10", "BatchGrad", "DiagGGNExact", "KFLR", "SumGradSquared"]


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_our_backend_with_frozen_parameters(structure, likelihood):
    laplace = pytest.importorskip("laplace")
    from bpext.integrations.laplace import BpextGGN

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    model.double()[2].requires_grad_(False)
    # With equal inputs, each parameter's block is a Kronecker product.
    x = torch.randn(1 if structure == "kron" else 6, 4).double().expand(6, 4)
    y = torch.randint(3, (6,)) if likelihood == "classification" else torch.randn(6, 3).double()
    loss = nn.CrossEntropyLoss if likelihood == "classification" else nn.MSELoss
    case = dense.reference(model, loss(reduction="sum"), x, y)
    ggn = case.matrices["ggn"] / (1 + (likelihood == "regression"))
    blocks = torch.block_diag(*(ggn[own][:, own] for own in case.places().values()))
    precision = {"diag": ggn.diag().diag(), "kron": blocks, "full": ggn}[structure]
    precision = precision + torch.eye(len(ggn))
    posterior = laplace.Laplace(model, likelihood, "all", structure, backend=BpextGGN)
    posterior.fit(DataLoader(TensorDataset(x, y), 4))
    dense.close(posterior.log_det_posterior_precision.detach(), precision.logdet(), 1e-6)
    slopes = dense.jacobian(model(x[:1]), dense.trainable(model))
    found = posterior._glm_predictive_distribution(x[:1])[1][0]
    dense.close(found.detach(), slopes @ precision.inverse() @ slopes.T, 1e-6)
    assert not any(module._forward_hooks for module in model.modules())
