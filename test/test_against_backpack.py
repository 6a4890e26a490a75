"""Where BackPACK is right, a program gives the same numbers once its imports are renamed."""

import copy

import pytest
import torch
from torch import nn

import bpext
from test.dense_curvature import randn
from test.reference import assert_close

backpack = pytest.importorskip("backpack")
pytestmark = pytest.mark.filterwarnings("ignore")

AVERAGE = ("sum", "average", "E[J^T E(H) J]")
EXTENSIONS = [
    ("BatchGrad", ([2, 0, 2],)), ("BatchL2Grad", ()), ("SumGradSquared", ()), ("Variance", ()),
    ("DiagGGNExact", ()), ("DiagGGNMC", (3,)), ("BatchDiagGGNExact", ()), ("BatchDiagGGNMC", (2,)),
    ("DiagHessian", ()), ("BatchDiagHessian", ()), ("SqrtGGNExact", ([1, 3],)), ("SqrtGGNMC", (2,)),
    ("SqrtGGNMC", (2, [3, 1])), ("KFAC", (2,)), ("KFLR", ()), ("KFRA", ()), ("HMP", ()),
    ("GGNMP", ()), ("HBP", ("hessian", *AVERAGE)), ("HBP", ("pch-abs", *AVERAGE)),
]  # fmt: skip


def mlp(outputs):
    layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Sigmoid(), nn.Linear(5, outputs)
    return nn.Sequential(*layers), randn(4, 4)


def cnn(outputs):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.ZeroPad2d(1),
        nn.Conv2d(3, 2, 2), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, outputs),
    )  # fmt: skip
    return model, randn(4, 2, 6, 6)


def transposed(outputs):
    layers = (
        nn.ConvTranspose1d(2, 3, 2, stride=2),
        nn.Sigmoid(),
        nn.Flatten(),
        nn.Linear(18, outputs),
    )
    return nn.Sequential(*layers), randn(4, 2, 3)


LOSSES = {
    "ce": (nn.CrossEntropyLoss(), 3, lambda: torch.randint(3, (4,))),
    "mse": (nn.MSELoss(reduction="sum"), 5, lambda: randn(4, 5)),
    "bce": (nn.BCEWithLogitsLoss(), 1, lambda: torch.randint(2, (4, 1)).double()),
}


def backpack_handles(name, make, loss):
    if name in ("KFRA", "HBP", "HMP", "GGNMP") and loss == "bce":
        return False
    return not (name == "HBP" and make is not mlp) and not ("MP" in name and make is transposed)


@pytest.fixture
def float64_by_default():
    """BackPACK makes some tensors in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def results(library, name, arguments, model, loss, x, y):
    model, loss = library.extend(copy.deepcopy(model)), library.extend(copy.deepcopy(loss))
    extension = getattr(library.extensions, name)(*arguments)
    value = loss(model(x), y)
    torch.manual_seed(3)
    with library.backpack(extension):
        value.backward()
    found = []
    for parameter in model.parameters():
        result = getattr(parameter, extension.savefield)
        result = result(parameter.detach()[None].sin()) if callable(result) else result
        found += result if isinstance(result, list) else [result]
    return found


@pytest.mark.usefixtures("float64_by_default")
@pytest.mark.parametrize(
    ("name", "arguments", "make", "loss"),
    [
        (*extension, make, loss)
        for extension in EXTENSIONS
        for make in (mlp, cnn, transposed)
        for loss in LOSSES
        if backpack_handles(extension[0], make, loss)
    ],
)
def test_same_values(name, arguments, make, loss):
    torch.manual_seed(0)
    module, outputs, target = LOSSES[loss]
    (model, x), y = make(outputs), target()
    ours, theirs = (results(lib, name, arguments, model, module, x, y) for lib in (bpext, backpack))
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected)
