"""Dense curvature matrices from plain autograd, and small problems to compare them on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bpext import backpack, extend
from test.reference import trainable

N, C = 3, 3


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.body(self, *args)


def weight(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.float64))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@dataclass
class Problem:
    """`objective(losses, prediction)` is what `backward` is called on."""

    model: nn.Module
    x: torch.Tensor
    losses: list = field(default_factory=lambda: [nn.CrossEntropyLoss()])
    objective: Callable | None = None

    def __post_init__(self):
        self.model.double()

    def forward(self, model, losses):
        torch.manual_seed(1)
        out = model(self.x.to(next(model.parameters()).device))
        return out, self.value(losses, out)

    def value(self, losses, out):
        if self.objective is not None:
            return self.objective(losses, out)
        labels = torch.arange(out[:, 0].numel(), device=out.device) % out.shape[1]
        return losses[0](out, labels.view(out[:, 0].shape))

    def run(self, *extensions, device="cpu", seed=5, **options):
        """Return an extended copy of the model, after a backward pass."""
        model = extend(copy.deepcopy(self.model).to(device))
        _, value = self.forward(model, [extend(copy.deepcopy(x).to(device)) for x in self.losses])
        torch.manual_seed(seed)
        with backpack(*extensions, **options):
            value.backward()
        return model


def jacobian(output, variable):
    flat = output.reshape(-1)
    if not flat.requires_grad:
        return flat.new_zeros(len(flat), variable.numel())
    rows = [
        torch.autograd.grad(y, variable, retain_graph=True, materialize_grads=True) for y in flat
    ]
    return torch.stack([row.to_dense().flatten() for (row,) in rows])


class Dense:
    """Each sample's Gauss-Newton matrix and Hessian, for a problem's parameters by name."""

    def __init__(self, problem):
        self.model = copy.deepcopy(problem.model)
        with sdpa_kernel(SDPBackend.MATH):
            self.out, value = problem.forward(self.model, problem.losses)
        self.parameters = trainable(self.model)
        (self.slope,) = torch.autograd.grad(value, self.out, retain_graph=True)
        size = self.out.numel()
        self.loss_hessian = torch.autograd.functional.hessian(
            lambda out: problem.value(problem.losses, out), self.out.detach()
        ).reshape(size, size)
        self.jacobians = {name: jacobian(self.out, p) for name, p in self.parameters.items()}

    def ggn(self, name, other=None, sample=None):
        rows = slice(None)
        if sample is not None:
            width = self.out[0].numel()
            rows = slice(sample * width, (sample + 1) * width)
        left, right = self.jacobians[name][rows], self.jacobians[other or name][rows]
        return left.T @ self.loss_hessian[rows, rows] @ right

    def hessian(self, name, sample=None):
        linear = self.out * self.slope
        linear = linear.sum() if sample is None else linear[sample].sum()
        (grad,) = torch.autograd.grad(linear, self.parameters[name], create_graph=True)
        return self.ggn(name, sample=sample) + jacobian(grad, self.parameters[name])

    def diagonals(self, block, batch=False):
        def diagonal(name, sample):
            return block(name, sample=sample).diag().view(self.parameters[name].shape)

        if batch:
            samples = range(len(self.out))
            return {n: torch.stack([diagonal(n, s) for s in samples]) for n in self.parameters}
        return {name: diagonal(name, None) for name in self.parameters}


def mlp():
    layers = nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4), nn.Sigmoid(), nn.Linear(4, C)
    return Problem(nn.Sequential(*layers), randn(N, 4))


def cnn():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), nn.ELU(), nn.MaxPool2d(2),
        nn.Dropout(0.3), nn.ConvTranspose2d(2, 2, 2, groups=2), nn.BatchNorm2d(2).eval(),
        nn.SiLU(inplace=True), nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(8, C),
    )  # fmt: skip
    return Problem(model, randn(N, 2, 4, 4))


def skips():
    def body(m, x):
        first = m.a(x)
        second = F.softplus(m.b(first.tanh())) + first
        return m.c(torch.cat([second, (first * torch.sigmoid(first))[:, :2], first.relu()], 1))

    return Problem(Net(body, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(10, C)), randn(N, 4))


def gates():
    def body(m, x):
        hidden = m.a(x)
        gated = m.b(hidden) * m.c(hidden).sigmoid()
        scaled = gated * hidden.mean(1, keepdim=True).tanh() * m.scale
        return (scaled / (2 + m.d(hidden).cos()) / (2 + hidden[..., :1].sin())).transpose(1, 2)

    parts = {name: nn.Linear(C, C) for name in "abcd"}
    return Problem(Net(body, scale=weight(C), **parts), randn(N, N, C))


def shared_addresses():
    """Views, in-place operations and branches, all at one `data_ptr`."""

    def body(m, x):
        hidden = m.a(x)
        hidden += m.bias
        hidden = m.act(hidden)
        views = m.b(hidden.transpose(1, 2)) + m.c(m.same(hidden)) + m.d(hidden[:, :1])
        return views.flatten(1)[:, :C]

    parts = {name: nn.Linear(N, N) for name in "abcd"}
    model = Net(body, bias=weight(N), act=nn.ELU(inplace=True), same=nn.Identity(), **parts)
    return Problem(model, randn(N, N, N))


def folded():
    def objective(losses, out):
        return losses[0](out.movedim(1, 2).reshape(-1, C), torch.arange(N * N) % C)

    def body(m, tokens):
        return m.head(m.table(tokens).cumsum(1).tanh()).movedim(2, 1)

    model = Net(body, table=nn.Embedding(5, 4, padding_idx=0), head=nn.Linear(4, C))
    return Problem(model, torch.randint(5, (N, N)), objective=objective)


def attention():
    def body(m, x):
        q, k, v = m.qkv(m.norm(x)).view(N, N, 3, 2, 2).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return m.head(mixed.transpose(1, 2).flatten(2).mean(1))

    parts = {"norm": nn.LayerNorm(4), "qkv": nn.Linear(4, 12), "head": nn.Linear(4, C)}
    return Problem(Net(body, **parts), randn(N, N, 4))


def reused():
    def body(m, x):
        return m.head(m.step(m.step(x).tanh()).sin() * F.softplus(m.rate))

    return Problem(
        Net(body, step=nn.Linear(3, 3), rate=weight(3), head=nn.Linear(3, C)), randn(N, 3)
    )


def checkpointed():
    def body(m, x):
        return m.head(torch.utils.checkpoint.checkpoint(m.block, m.lift(x), use_reentrant=False))

    block = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.2), nn.Linear(3, 3))
    return Problem(Net(body, lift=nn.Linear(2, 3), block=block, head=nn.Linear(3, C)), randn(N, 2))


def single_sample():
    problem = skips()
    problem.x = problem.x[:1]
    return problem


ELEMENTWISE = [mlp, cnn, skips, gates, shared_addresses, folded, checkpointed, single_sample]
PROBLEMS = [*ELEMENTWISE, attention, reused]


def build(make):
    torch.manual_seed(0)
    return make()
