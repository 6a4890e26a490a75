"""Hostile pieces at random places: `.grad` is plain autograd's, and a result exact or refused."""

import copy
import os
import random

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test import hostile
from test.reference import assert_close, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
SEEDS = int(os.environ.get("BPEXT_HOSTILE_SEEDS", 60))


def hooked(x, hostile_run, sort):
    """The hooks treat the samples apart, and leave a zero gradient zero."""
    in_place = [lambda g: g.mul_(0.5), lambda g: g.data.clamp_(-0.3, 0.3)][sort]
    tame = [lambda g: g * 0.5, lambda g: g.clamp(-0.3, 0.3)][sort]
    x = x * 1  # No other node gets the tensor that the hook writes to.
    if x.requires_grad:
        x.register_hook(in_place if hostile_run else tame)
    return x * 1


class RandomModel(nn.Module):
    """With `hostile` off, it is the same function made of ordinary pieces."""

    def __init__(self, rng, width, hooks):
        super().__init__()
        self.hostile = True
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.norm, self.gain = nn.LayerNorm(width), nn.Parameter(torch.randn(width))
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 2)
        pieces = ["sine", "sine", "weight", "norm", "gain", "tanh"] + 2 * ["hook"] * hooks
        sines = [*hostile.SINES, *hostile.SINES, "Stashes"]
        self.blocks = [
            (rng.randrange(3), rng.choice(pieces), rng.choice(sines), rng.random() < 0.5,
             rng.choice([None, None, *hostile.WRAPPERS]))
            for _ in range(rng.randint(2, 5))
        ]  # fmt: skip

    def block(self, number, piece, name):
        sine = hostile.SINES.get(name, hostile.stashing_sine) if self.hostile else torch.sin
        layer = self.layers[number]
        return {
            # The product gives the Function a gradient of its own to write into.
            "sine": lambda x: sine(layer(x)) * 1,
            "weight": lambda x: x @ (sine(layer.weight) * 0.3),
            "norm": lambda x: self.norm(layer(x)),
            "gain": lambda x: layer(x) * self.gain,
            "tanh": lambda x: layer(x).tanh(),
            "hook": lambda x: hooked(layer(x), self.hostile, number % 2),
        }[piece]

    def forward(self, x):
        x = self.first(x)
        for number, piece, name, residual, wrapper in self.blocks:
            block = self.block(number, piece, name)
            # Plain autograd cannot recompute an inner graph, or a stash, either.
            wraps = wrapper and self.hostile and name not in ("HasAGraph", "Stashes")
            y = hostile.WRAPPERS[wrapper](block, x) if wraps else block(x)
            x = x + y if residual else y
        return self.last(x)

    def may_be_refused(self, products):
        used = {name for _, piece, name, *_ in self.blocks if piece in ("sine", "weight")}
        return "Stashes" in used or (products and "HasAGraph" in used)


def flat(tensor):
    return tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]


def expectations(kind, model, x):
    """The extensions, and by attribute how a parameter's result is read and what it should be."""
    out = model(x)
    if kind == "first order":
        rows = gradients_of_terms(model, flat(out).square().sum(1))
        norms = torch.cat([flat(g) for g in rows.values()], 1).norm(dim=1)
        factors = (1.5 / norms).clamp(max=1)
        return [ext.BatchGrad(), ext.BatchL2Grad(), ext.ClippedGrad(1.5)], {
            "grad_batch": rows,
            "batch_l2": {name: flat(g).square().sum(1) for name, g in rows.items()},
            "clipped_grad": {name: torch.tensordot(factors, g, 1) for name, g in rows.items()},
        }
    jacobians = gradients_of_terms(model, out.flatten())
    if kind == "diagonal":
        diagonals = {name: 2 * j.square().sum(0) for name, j in jacobians.items()}
        return [ext.DiagGGNExact()], {"diag_ggn_exact": diagonals}
    ones = {name: 2 * torch.tensordot(flat(j).sum(1), j, 1) for name, j in jacobians.items()}
    return [ext.GGNMP()], {"ggnmp": ones}


@pytest.mark.parametrize("kind", ["first order", "diagonal", "products"])
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(x, marks=pytest.mark.slow) for x in range(10, SEEDS))]
)
def test_random_hostile_model(seed, kind):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    first_order = kind == "first order"
    width = rng.choice([4, 4, 80 if first_order else 5])
    model = RandomModel(rng, width, hooks=first_order).double()
    x = torch.randn(rng.choice([1, 3, 4]), *rng.choice([(), (2,), (4,)]), 3).double()
    plain, tame = copy.deepcopy(model), copy.deepcopy(model)
    tame.hostile = False
    plain(x).square().sum().backward()
    extensions, expected = expectations(kind, tame, x)
    extend(model)
    loss_of = extend(nn.MSELoss(reduction="sum"))
    for _ in range(2):  # The second step reuses the plan.
        model.zero_grad()
        out = model(x)
        try:
            with backpack(*extensions):
                loss_of(out, torch.zeros_like(out)).backward()
            found = {
                (field, name): vars(model.get_parameter(name))[field]
                for field, values in expected.items()
                for name in values
            }
            for key, result in found.items():
                if callable(result):
                    ones = torch.ones(5, *expected[key[0]][key[1]].shape).double()
                    found[key] = result(ones)[-1]
        except bpext.UnsupportedError as error:
            assert model.may_be_refused(kind == "products"), error
            assert "Stashes" in str(error) or "HasAGraph" in str(error)
            return
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert_close(ours.grad, theirs.grad, name, scale=1e-3)
        for (field, name), result in found.items():
            assert_close(result, expected[field][name], f"{name}.{field}", scale=1e-3)
