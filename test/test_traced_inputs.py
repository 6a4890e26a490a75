"""Models whose outputs do not show the samples, and whose layers read data without history."""

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.errors import SampleLayoutError
from bpext.extensions import BatchGrad, BatchL2Grad, DiagGGNExact, SumGradSquared, Variance
from test.reference import assert_first_order, assert_results, gradients_of_terms


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(3, 2), nn.Linear(3, 2)
        self.table, self.rows = nn.Embedding(9, 3), nn.Parameter(torch.randn(3, 2))
        self.double()

    def forward(self, x):
        return self.function(self, x)


#: Each returns pieces [N, 2], one after the other.
PIECES = {
    "two views": lambda m, x: torch.cat([m.a(x[:, 0] + 1), m.a(x[:, 0] - 1)]),
    "scaled steps": lambda m, x: torch.cat([m.a(step / 2) for step in x.unbind(1)]),
    "steps of a copy": lambda m, x: torch.cat([m.a(step) for step in (x * 2).unbind(1)]),
    "tokens": lambda m, x: torch.cat([m.a(m.table((s[:, 0] > 0) + 1)) for s in x.unbind(1)]),
}


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize(("samples", "steps"), [(4, 5), (8, 6), (5, 30)])
@pytest.mark.parametrize("name", PIECES)
def test_every_piece_counts_for_its_sample(name, samples, steps, own_loss):
    model, x = Model(PIECES[name]), torch.randn(samples, steps, 3).double()
    expected = gradients_of_terms(model, model(x).sin().view(-1, samples, 2).sum((0, 2)))
    if own_loss:
        model.function = lambda m, x: PIECES[name](m, x).sin().sum()
    extend(model)
    with backpack(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance()):
        (model(x) if own_loss else model(x).sin().sum()).backward()
    assert_first_order(model, expected)
    assert_results(model, {"grad": {name: g.sum(0) for name, g in expected.items()}})


UNTRACED = {
    "two layers": lambda m, x: torch.cat([m.a(x + 1), m.b(x - 1)]),
    "a view and a copy": lambda m, x: torch.cat([m.a(x), m.a(x + 1)]),
    "learned rows": lambda m, x: torch.cat([m.a(x), m.rows]),
}


@pytest.mark.parametrize("extension", [BatchGrad, DiagGGNExact])
@pytest.mark.parametrize("name", UNTRACED)
def test_gradient_of_rows_without_a_sample_is_never_dropped(name, extension):
    model = extend(Model(UNTRACED[name]))
    output = model(torch.randn(8, 3).double())
    loss = extend(nn.MSELoss())(output, torch.randn_like(output))
    with pytest.raises(SampleLayoutError, match="Cat in Model"), backpack(extension()):
        loss.backward()


def test_rows_without_a_sample_may_be_padding():
    model, x = Model(UNTRACED["learned rows"]), torch.randn(8, 3).double()
    expected = gradients_of_terms(model, model(x)[:8].sin().sum(1))
    with backpack(BatchGrad()):
        extend(model)(x)[:8].sin().sum().backward()
    assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("steps", [4, 5])
def test_time_is_not_taken_for_the_samples_of_a_repeated_batch(steps):
    model = extend(Model(lambda m, x: m.a(torch.cat([x, x])).sin().sum()))
    with pytest.raises(SampleLayoutError, match="ambiguous"), backpack(BatchGrad()):
        model(torch.randn(4, steps, 3).double()).backward()
