"""A compiled region without trainable parameters is a part of an eager graph."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bpext import CoupledLossWarning, backpack, extend
from bpext.extensions import GGNMP, BatchGrad, DiagGGNExact, Variance
from test import reference
from test.core.samples.test_terms import COUPLED, LABELS, SEPARATE, data, each, mlp


def compiled(function):
    return torch.compile(function, backend="aot_eager")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 4).double(), nn.Linear(4, 3).double()
        self.frozen = nn.Linear(4, 4).double().requires_grad_(False)

    def forward(self, x, activation):
        return self.last(activation(self.first(x), self.frozen))


def gated(h, frozen):
    return (F.silu(frozen(h)) * h).softmax(-1).sin()


@pytest.fixture
def nets():
    twin = Net()
    return extend(copy.deepcopy(twin)), twin


def batch(samples):
    return torch.randn(samples, 5, dtype=torch.float64), torch.randint(3, (samples,))


def test_an_activation_and_a_loss(nets):
    """The first step is plain, so that the backward is compiled to overwrite what it saved."""
    (model, twin), activation = nets, compiled(gated)
    loss = compiled(lambda outputs, y: F.cross_entropy(outputs, y, reduction="none"))
    for extensions in ([], [BatchGrad(), Variance()], [BatchGrad(), Variance()], []):
        x, y = batch(4)
        outputs = twin(x, gated)
        gradients = reference.per_sample_gradients(twin, outputs, F.cross_entropy(outputs, y))
        model.zero_grad()
        with backpack(*extensions):
            loss(model(x, activation), y).mean().backward()
        reference.assert_results(model, {"grad": {n: g.sum(0) for n, g in gradients.items()}})
        reference.assert_first_order(model, gradients, [one.savefield for one in extensions])
    x, y = batch(4)
    jacobian = reference.gradients_of_terms(twin, twin(x, gated).flatten())["first.bias"]
    with backpack(DiagGGNExact(), GGNMP()):
        loss = extend(nn.MSELoss(reduction="sum"))
        loss(model(x, activation), x[:, :3]).backward()
    ggn = 2 * jacobian.T @ jacobian
    reference.assert_close(model.first.bias.diag_ggn_exact, ggn.diagonal())
    reference.assert_close(model.first.bias.ggnmp(torch.eye(4, dtype=torch.float64)), ggn)


FROZEN = nn.Linear(4, 4).double().requires_grad_(False)
WEIGHTS, PROTOTYPES = torch.linspace(1, 2, 4).double(), torch.eye(3, 4).double() + 0.1
#: Each is a region that is compiled, and what runs eagerly after it.
SOUND = {
    "each": (each, torch.mean),
    "weighted": (
        lambda z: F.cross_entropy(FROZEN(z), LABELS, WEIGHTS, reduction="none"),
        torch.sum,
    ),
    "prototypes": (lambda z: (F.normalize(z) @ PROTOTYPES.T).logsumexp(1), torch.norm),
    "folded": (lambda z: z.sin().T.flatten(), lambda z: z.exp().sum()),
    "mean": (SEPARATE["mean"], torch.sum),
    "unused total": (lambda z: (z.square().sum(), z.sin()), lambda x: each(x[1]).sum()),
}
MIXING = {
    "products": (lambda z: (z @ z.T).sin().sum(), torch.sum),
    **{
        name: (COUPLED[name], torch.sum)
        for name in ("contrastive", "pairs", "covariance", "centred")
    },
    "each loss": (lambda z: each(z @ z.T), torch.sum),
    "preferences": (lambda z: F.logsigmoid(z[:2].sum(1) - z[2:].sum(1)).mean(), torch.sum),
    "curve after it": (lambda z: z - z.mean(0), lambda z: z.exp().sum()),
}


@pytest.mark.parametrize("name", SOUND | MIXING)
def test_a_compiled_loss_warns_if_it_may_couple_the_samples(nets, name):
    (region, rest), model = (SOUND | MIXING)[name], extend(mlp())
    loss = compiled(region)
    for x in data(2, 4):
        gradients = reference.per_sample_gradients(model, z := model(x), rest(region(z)))
        model.zero_grad()
        loud = pytest.warns(CoupledLossWarning) if name in MIXING else nullcontext()
        with loud, backpack(BatchGrad()):
            rest(loss(model(x))).backward()
        reference.assert_results(model, {"grad": {n: g.sum(0) for n, g in gradients.items()}})
        reference.assert_first_order(model, gradients, ["grad_batch"])
