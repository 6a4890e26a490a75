"""A seeded part of what `make random-models` runs."""

import pytest

from test.random_models import outcome


@pytest.mark.parametrize("first", [0, 100])
def test_random_models_are_exact_and_seldom_refused(first):
    outcomes = {seed: outcome(seed) for seed in range(first, first + 100)}
    others = {seed: found for seed, found in outcomes.items() if found[0] != "exact"}
    assert [result for result, _ in others.values()] in ([], ["refused"]), others
