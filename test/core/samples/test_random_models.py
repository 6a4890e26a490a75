"""A seeded part of what `make random-models` runs."""

import pytest

from test.random_models import outcome


@pytest.mark.parametrize("first", [0, 100])
def test_random_models_are_exact_and_seldom_refused(first):
    outcomes = {seed: outcome(seed) for seed in range(first, first + 100)}
    others = {seed: found for seed, found in outcomes.items() if found != "exact"}
    assert list(others.values()) in ([], ["refused"]), others


@pytest.mark.parametrize("seed", [18932, 31702, 35428])
def test_rows_that_are_picked_and_joined(seed):
    assert outcome(seed) == "exact"
