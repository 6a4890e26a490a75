"""Fixtures for the tests of recording."""

import pytest
import torch


@pytest.fixture
def x():
    return torch.randn(4, 3, dtype=torch.float64)
