"""A small model, its input, and its per-sample gradients."""

import pytest
import torch
from torch import nn

from test.core.engine.steps import loop


@pytest.fixture
def model(device):
    layers = [nn.Linear(3, 4), nn.ReLU(inplace=True), nn.LayerNorm(4), nn.Linear(4, 3)]
    return nn.Sequential(*layers).to(device).double()


@pytest.fixture
def x(device):
    return torch.randn(5, 2, 3, device=device, dtype=torch.float64)


@pytest.fixture
def gradients(model, x):
    return loop(model, lambda m: m(x))
