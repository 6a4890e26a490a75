"""State that `forward` changes ends up exactly as in plain training, since `forward` runs once."""

import collections
import contextlib
import copy
import random

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad, BatchL2Grad, DiagGGNExact, ModuleExtension
from test.hostile import checkpointed

STEPS = 4


class Stateful(nn.Module):
    """Maps [N, 4] to [N, 4]. Its `notes` are state that no `state_dict` shows."""

    def __init__(self):
        super().__init__()
        self.notes = []


class MomentumEncoder(Stateful):
    def __init__(self):
        super().__init__()
        self.online = nn.Linear(4, 4)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, h):
        with torch.no_grad():
            for online, target in zip(self.online.parameters(), self.target.parameters()):
                target.lerp_(online, 0.1)
            wanted = self.target(h + 0.1 * torch.randn_like(h))
        return self.online(h) - 0.5 * wanted


class Codebook(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5, 4))

    def forward(self, h):
        nearest = torch.cdist(h.detach(), self.codes).argmin(1)
        quantized = self.codes[nearest]
        output = h.tanh() + (quantized - h).detach()
        self.codes.index_add_(0, nearest, h.detach() - quantized, alpha=0.1)
        return output


class Schedule(Stateful):
    def forward(self, h):
        output = h * (1 + len(self.notes) / 4)
        self.notes.append(len(self.notes))
        return output


class Queue(Stateful):
    def __init__(self):
        super().__init__()
        self.notes = collections.deque([torch.zeros(4).double()], maxlen=3)

    def forward(self, h):
        output = (h + sum(self.notes)).tanh()
        self.notes.append(h.detach().mean(0))
        return output


class RunningCentre(Stateful):
    def __init__(self):
        super().__init__()
        self.notes = [torch.zeros(4).double()]

    def forward(self, h):
        return h - self.notes[0].lerp_(h.detach().mean(0), 0.3)


class Noise(Stateful):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, h):
        self.notes.append(torch.rand(4, generator=self.generator) + random.random())
        return nn.functional.dropout(h, 0.2) + self.notes[-1]


class Constrained(Stateful):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def forward(self, h):
        with torch.no_grad():
            self.layer.bias.mul_(0.9)
        return self.layer(h)


PARTS = MomentumEncoder, Codebook, Schedule, Queue, RunningCentre, Noise, Constrained


class Classifier(nn.Module):
    """Has the stateful part on its pooled input, and again between two layers."""

    def __init__(self, part, returns, wrapper):
        super().__init__()
        self.early, self.late = part().requires_grad_(False), part()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)
        self.criterion = nn.CrossEntropyLoss()
        self.returns, self.wrapper, self.runs = returns, wrapper, 0

    def forward(self, x, labels):
        self.runs += 1
        logits = self.last(self.wrapper(self.late, self.first(self.early(x.mean(1)))))
        return logits if self.returns == "logits" else self.criterion(logits, labels)


class SquaredNorms(ModuleExtension):
    def __init__(self):
        super().__init__(["weight", "bias"])

    def weight(self, ext, module, g_inp, g_out, nothing):
        return module.input0.square().sum(1) * g_out[0].square().sum(1)

    def bias(self, ext, module, g_inp, g_out, nothing):
        return g_out[0].square().sum(1)


def with_rule():
    extension = BatchL2Grad()
    extension.set_module_extension(nn.Linear, SquaredNorms(), overwrite=True)
    return backpack(extension)


def read_outputs(module):
    if type(module) is nn.Linear:
        assert module.output.shape == (len(module.input0), module.out_features)


BLOCKS = {
    "idle": contextlib.nullcontext,
    "norms": lambda: backpack(BatchL2Grad()),
    "curvature": lambda: backpack(DiagGGNExact()),
    "rule": with_rule,
    "hook": lambda: backpack(BatchGrad(), extension_hook=read_outputs),
}


def trained(part, returns, block=None, wrapper=lambda part, h: part(h)):
    """Everything that a seeded run leaves behind. Without `block`, bpext has no part in it."""
    torch.manual_seed(0)
    random.seed(0)
    model = Classifier(part, returns, wrapper).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    criterion = nn.CrossEntropyLoss()
    if block is not None:
        model, criterion = extend(model), extend(criterion)
    for _ in range(STEPS):
        optimizer.zero_grad()
        labels = torch.randint(3, (6,))
        output = model(torch.randn(6, 5, 4).double(), labels)
        loss = criterion(output, labels) if returns == "logits" else output
        with BLOCKS[block or "idle"]():
            loss.backward()
        optimizer.step()
    assert model.runs == STEPS
    notes = [list(model.early.notes), list(model.late.notes)]
    return model.state_dict(), notes, torch.get_rng_state(), random.random()


def assert_same(found, expected):
    """Allow for the rounding of `.grad` in float64, and for nothing else."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("returns", ["logits", "loss"])
@pytest.mark.parametrize("part", PARTS)
def test_a_run_ends_as_it_does_without_bpext(part, returns, block):
    assert_same(trained(part, returns, block), trained(part, returns))


@pytest.mark.parametrize("block", ["idle", "norms", "hook"])
@pytest.mark.parametrize("part", [Codebook, Queue])
def test_a_checkpoint_stops_its_recomputation_where_it_does_without_bpext(part, block):
    found, expected = (trained(part, "logits", one, checkpointed) for one in (block, None))
    assert_same(found, expected)
