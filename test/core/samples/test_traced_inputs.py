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


def assert_samples(model, x, terms):
    """`terms` splits the loss of the model's output by sample."""
    expected = gradients_of_terms(model, terms(model(x)))
    with backpack(BatchGrad()):
        sum(terms(extend(model)(x))).backward()
    assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("rows", [1, 4, 5, 7, 8])
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("way", ["mask", "pairs", "flat"])
def test_number_of_picked_positions_says_nothing_about_the_samples(way, copied, rows):
    places = torch.randperm(28, generator=torch.Generator().manual_seed(rows))[:rows].sort()[0]
    mask = torch.zeros(28, dtype=torch.bool).index_fill(0, places, True).view(4, 7)
    pick = {
        "mask": lambda h: h[mask],
        "pairs": lambda h: h[places // 7, places % 7],
        "flat": lambda h: h.flatten(0, 1).index_select(0, places),
    }[way]
    model = Model(lambda m, x: pick(m.a(x * 2 if copied else x).tanh()) @ m.rows.T)
    x = torch.randn(4, 7, 3).double()
    assert_samples(model, x, lambda out: [out[places // 7 == n].sin().sum() for n in range(4)])


def test_last_steps_of_a_time_major_model_are_its_samples():
    model = Model(lambda m, x: m.a(x)[torch.tensor([5, 2, 5, 0]), torch.arange(4)])
    assert_samples(model, torch.randn(6, 4, 3).double(), lambda out: out.sin().sum(1))


def overwritten(m, x):
    h = m.a(x[:, 0])
    h[1:] = 0
    h[torch.arange(len(x)) > 0] = m.rows[0]
    return h @ m.rows.T


def with_token(m, x):
    return torch.stack([torch.cat([m.rows, m.a(one)]).tanh().cumsum(0) for one in x])


@pytest.mark.parametrize("input_grad", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        overwritten,
        with_token,
        lambda m, x: torch.cat([m.a(chunk) for chunk in x[:, 1:].split(2)]) @ m.rows.T,
    ],
)
def test_one_sample_does_not_take_over_the_batch(body, input_grad):
    model, x = Model(body), torch.randn(5, 7, 3).double().requires_grad_(input_grad)
    expected = gradients_of_terms(model, model(x).sin().flatten(1).sum(1))
    model.function = lambda m, x: body(m, x).sin().sum()
    with backpack(BatchGrad()):
        extend(model)(x).backward()
    assert_first_order(model, expected, ["grad_batch"])


def looped(m, x):
    return torch.stack([m.a(one + 1) for one in x])


FROZEN = nn.Linear(2, 4).double().requires_grad_(False)
DOUBTFUL = {
    "cropped to the batch size": lambda m, x: looped(m, x[:, :4]).sin().sum(),
    "as many frozen classes": lambda m, x: FROZEN(looped(m, x)).sin().sum(),
    "folded before the head": lambda m, x: looped(m, x).flatten(0, 1) @ m.rows.T,
    "one sample apart": lambda m, x: torch.cat([m.a(x[:1]), m.a(x[1:] * 2)]).sin().sum(),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_lengths_that_agree_by_chance_are_no_evidence(name):
    loss = extend(Model(DOUBTFUL[name]))(torch.randn(4, 7, 3).double()).sum()
    with pytest.raises(SampleLayoutError), backpack(BatchGrad()):
        loss.backward()


def test_micro_batches_of_a_square_input_are_traced_through_autocast():
    model = Model(lambda m, x: sum(m.a(part).sum() for part in x.split(2)))
    x = torch.randint(-4, 5, (3, 3, 3)).double()  # Exact in half precision.
    expected = gradients_of_terms(model, [model(one[None]) for one in x])
    with torch.autocast("cpu"):
        loss = extend(model.float())(x.float())
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model, expected, ["grad_batch"])
