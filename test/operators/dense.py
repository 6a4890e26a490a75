"""Small problems, and their curvature as dense matrices from plain autograd in float64."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

SIZES = [4, 1, 3]


class Tied(nn.Module):
    """Tied weights, a norm, a bare parameter, and one each that is frozen and unused."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(5, 3), nn.Linear(3, 3), nn.LayerNorm(3)
        self.gain, self.unused = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(2))
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.head = nn.Linear(3, 5)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        x = x + self.mix(x).tanh().cumsum(1) * self.gain
        return self.head(self.frozen(self.norm(x))).mT


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.qkv = nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 12)
        self.out = nn.Parameter(torch.randn(4, 3))

    def forward(self, tokens):
        q, k, v = self.qkv(self.table(tokens))[:, None].chunk(3, -1)
        return (
            F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)).mean((1, 2)) @ self.out
        )


def tied():
    targets = torch.randint(5, (8, 4))
    targets[0, 1:] = targets[2, :2] = targets[6] = -100
    return Tied(), nn.CrossEntropyLoss(), torch.randint(5, (8, 4)), targets


def summed():
    model, _, x, y = tied()
    return model, nn.CrossEntropyLoss(reduction="sum"), x, y


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 2, groups=2)),
        *(nn.ReLU(inplace=True), nn.ConvTranspose2d(2, 2, 2), nn.MaxPool2d(2), nn.Flatten()),
        nn.Linear(8, 3),
    )
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 0.5]).double(), label_smoothing=0.1)
    return model, loss, torch.randn(8, 2, 5, 5), torch.randint(3, (8,))


def attending():
    return Attending(), F.mse_loss, torch.randint(6, (8, 3)), torch.randn(8, 3)


class Dense(NamedTuple):
    """A problem, with each sample's own gradient [N, P] and the matrices by their kinds."""

    model: nn.Module
    loss: Any
    x: torch.Tensor
    y: torch.Tensor
    gradients: torch.Tensor
    matrices: dict

    @property
    def batches(self):
        return list(zip(self.x.split(SIZES), self.y.split(SIZES)))

    def places(self):
        """Each parameter's entries of a flat vector."""
        sizes = {n: p.numel() for n, p in self.model.named_parameters() if p.requires_grad}
        return dict(zip(sizes, torch.arange(sum(sizes.values())).split(list(sizes.values()))))


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def gradient(value, parameters, **options):
    found = torch.autograd.grad(
        value, parameters, retain_graph=True, materialize_grads=True, **options
    )
    return torch.cat([x.to_dense().flatten() for x in found])


def jacobian(outputs, parameters):
    zero = torch.zeros(sum(p.numel() for p in parameters), dtype=outputs.dtype)
    return torch.stack(
        [gradient(x, parameters) if x.requires_grad else zero for x in outputs.flatten()]
    )


@sdpa_kernel(SDPBackend.MATH)
def reference(model, loss, x, y, call=None):
    call, parameters = call or model, trainable(model)
    outputs = call(x)
    slopes = jacobian(outputs, parameters)
    inner = torch.autograd.functional.hessian(lambda z: loss(z, y), outputs.detach())
    ggn = slopes.T @ inner.reshape(len(slopes), -1) @ slopes
    hessian = jacobian(gradient(loss(outputs, y), parameters, create_graph=True), parameters)
    alone = [loss(call(x[n : n + 1]), y[n : n + 1]) for n in range(len(x))]
    # A wholly masked sample has the loss 0/0, and counts with a gradient of zero.
    own = torch.stack([gradient(value, parameters).nan_to_num(0) for value in alone])
    fisher = own.T @ own / (1 if getattr(loss, "reduction", "mean") == "sum" else len(x))
    matrices = {"ggn": ggn, "hessian": hessian, "fisher": fisher, "diag_ggn": ggn.diag().diag()}
    return Dense(model, loss, x, y, own, matrices)


@functools.cache
def solved(build):
    """Tests share these, and must leave them unchanged."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model, loss, x, y = build()
    x, y = (t.double() if t.is_floating_point() else t for t in (x, y))
    return reference(model.double().eval(), loss, x, y)


def identity(operator):
    return torch.eye(operator.shape[0], dtype=torch.float64)


def close(found, expected, tolerance=1e-9):
    scale = float(expected.abs().max())
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance * scale)


PROBLEMS = [tied, summed, convolutional, attending]
KINDS = ["ggn", "hessian", "fisher", "diag_ggn", "kfac", "ekfac"]


def repeated():
    """A model, a loss with 60 samples whose gradients are 2, 4, 6, 2, ..., and their ranking."""
    model, x = nn.Linear(1, 1, bias=False).double(), torch.ones(60, 1, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    y = -(torch.arange(60)[:, None] % 3 + 1).double()
    each = [torch.autograd.grad((model(x[n]) - y[n]).square(), model.weight)[0] for n in range(60)]
    ranking = sorted(range(60), key=lambda n: -each[n].item())
    return model, (nn.MSELoss(reduction="sum"), x, y), ranking
