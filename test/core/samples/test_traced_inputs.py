"""Models whose outputs do not show the samples, and whose layers read data without history."""

import collections
import dataclasses
import random
import types
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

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
    "a view and a copy": lambda m, x: torch.cat([m.a(x), m.a(torch.tensor(x.tolist()).to(x))]),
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


@pytest.mark.parametrize("samples", [4, 6])
@pytest.mark.parametrize(
    ("step", "by_index"),
    [
        (lambda m, x: m.a(x)[-1, 1:], False),
        (lambda m, x: m.a(x)[[-1]].squeeze(0), True),
        (lambda m, x: m.a(x[[1, 1]].mean(0)), True),
    ],
)
def test_one_slice_of_the_input_is_a_time_step_whatever_the_sizes(step, by_index, samples):
    model, x = Model(step), torch.randn(4, samples, 3).double()
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        assert_samples(model, x, lambda out: out.sin().sum(1))
    if samples != 4:
        assert [one.category for one in given] == [AssumedSamplesWarning] * by_index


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
ORDER = torch.tensor([2, 0, 3, 1])
#: Each returns [N, ...] in the input's order, which the model then reduces.
RECORDED = {
    "cropped to the batch size": lambda m, x: looped(m, x[:, :4]),
    "as many frozen classes": lambda m, x: FROZEN(looped(m, x)),
    "one sample apart": lambda m, x: torch.cat([m.a(x[:1]), m.a(x[1:] * 2)]),
    "repeated batch": lambda m, x: m.a(torch.cat([x, x.sin()])).unflatten(0, (2, -1)).sum(0),
    "micro-batches": lambda m, x: torch.cat([m.a(part) for part in (x * 2).split(2)]),
    "time first": lambda m, x: m.a(x.transpose(0, 1) * 2).transpose(0, 1),
    "standardised": lambda m, x: m.a((x - x.mean(0)) / x.std(0)),
    "mixup": lambda m, x: m.a(0.3 * x[ORDER] + 0.7 * x),
    "noise": lambda m, x: m.a(torch.randn_like(x).zero_().add_(x)),
    "buffer": lambda m, x: m.a(torch.zeros(x.shape).to(x).index_copy_(0, ORDER, x))[ORDER],
    "one-hot": lambda m, x: m.a(F.one_hot(x.argmax(-1), 3).to(x)),
    "frozen layers": lambda m, x: m.a(F.max_pool1d(CONVOLUTION(x.mT), 2).mT.softmax(-1)),
    "frozen recurrence": lambda m, x: m.a(RECURRENCE(x)[0]),
    "frozen attention": lambda m, x: m.a(ENCODER(x)),
    "unknown operation": lambda m, x: m.a(torch.linalg.inv(x.mT @ x)),
    "spectrum": lambda m, x: m.a(torch.fft.fft(x, dim=1).abs()),
}
CONVOLUTION = nn.Conv1d(3, 3, 1).double().requires_grad_(False)
RECURRENCE = nn.LSTM(3, 3, batch_first=True).double().requires_grad_(False)
ENCODER = nn.TransformerEncoderLayer(3, 1, 4, 0, batch_first=True).double().requires_grad_(False)


@pytest.mark.parametrize("steps", [4, 7])
@pytest.mark.parametrize("name", RECORDED)
def test_data_without_history_is_recorded(name, steps):
    model, x = Model(RECORDED[name]), torch.randn(9, steps, 3).double()[2:6]
    expected = gradients_of_terms(model, model(x).sin().flatten(1).sum(1))
    model.function = lambda m, x: RECORDED[name](m, x).sin().sum()
    with backpack(BatchGrad()):
        extend(model)(x).backward()
    assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize(
    ("function", "second_runs"),
    [
        (lambda m, x: m.a(x * 2), 0),
        (lambda m, x: m.a(x).sum(), 0),
        (lambda m, x: m.a(x.mean(1)), 1),
        (lambda m, x: m.a(x * 2).sum(), 2),
        (lambda m, x: m.a(F.dropout(x[:, [1, 0]]) + m.b.weight[0]).sum(), 2),
        (lambda m, x: m.a(ENCODER(x)).sum(), 2),
        (lambda m, x: m.a(x[x[:, 0, 0].argsort()]).sum(), 6),
    ],
)
def test_model_runs_again_only_if_it_must_and_without_a_trace(function, second_runs):
    runs, hooked = [], []
    model = extend(Model(lambda m, x: runs.append(m.log.append(1)) or function(m, x)))
    model.log = []
    model.a.register_forward_hook(lambda _, args, out: hooked.append(out.norm()))
    for samples, steps in [(5, 6), (5, 6), (7, 9), (5, 6), (5, 6), (7, 9)]:
        with backpack(BatchGrad()):
            model(torch.randn(samples, steps, 3).double()).sum().backward()
    assert len(hooked) == len(model.log) == 6
    assert len(runs) == 6 + second_runs


def test_hook_that_moves_the_samples_runs_again():
    model = extend(Model(lambda m, x: m.a(x * 2).sin().sum()))
    for step in range(3):
        x = torch.randn(4, 4, 3).double()
        expected = gradients_of_terms(model.a, model.a.forward(x * 2).sin().sum((1, 2)))
        if step == 1:
            model.a.register_forward_pre_hook(lambda _, args: args[0].transpose(0, 1).clone())
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model.a, expected, ["grad_batch"])


FIRST_LAYERS = {
    "saves its data": lambda m, x: m.a(x),
    "saves nothing": lambda m, x: m.a(x + m.b.weight[0]),
    "in a checkpoint": lambda m, x: checkpoint(
        lambda: m.a(x + 0).tanh().exp(), use_reentrant=False
    ),
}


@pytest.mark.parametrize("layer", FIRST_LAYERS.values(), ids=FIRST_LAYERS)
@pytest.mark.parametrize("source", ["torch", "python", "numpy", "attribute", "unrepeatable"])
def test_shuffled_batch_keeps_the_order_of_the_input(source, layer):
    own = random.Random(0)
    shuffle = {
        "torch": lambda: torch.randperm(6),
        "python": lambda: random.sample(range(6), 6),
        "numpy": lambda: np.random.permutation(6),
        "attribute": lambda: model.generator.permutation(6),
        "unrepeatable": lambda: own.sample(range(6), 6),
    }[source]
    model = extend(Model(lambda m, x: layer(m, x[shuffle()]).sin().sum()))
    model.generator = np.random.default_rng(0)
    for _ in range(3):
        x = torch.randn(6, 3).double()
        expected = gradients_of_terms(model, layer(model, x).sin().sum(1))
        if source == "unrepeatable":
            with pytest.raises(SampleLayoutError, match="mark_samples"), backpack(BatchGrad()):
                model(x).backward()
            continue
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model, expected, ["grad_batch"])


def test_side_branch_has_the_order_of_the_sorted_output():
    model = Model(lambda m, x: (m.a(x[ORDER]), m.b(x).sin().sum()))
    x = torch.randn(4, 3).double()
    terms = model(x)[0].sin().sum(1) + model.b(x[ORDER]).sin().sum(1)
    expected = gradients_of_terms(model, terms)
    with backpack(BatchGrad()):
        rows, side = extend(model)(x)
        (rows.sin().sum() + side).backward()
    assert_first_order(model, expected, ["grad_batch"])


def test_output_that_is_not_used_changes_nothing():
    model = Model(lambda m, x: (m.b(x).mean(0), m.a(x * 2).sin().sum()))
    x = torch.randn(4, 7, 3).double()
    expected = gradients_of_terms(model, model.a(x * 2).sin().sum((1, 2)))
    with backpack(BatchGrad()):
        extend(model)(x)[1].backward()
    assert_first_order(model, expected, ["grad_batch"])


def test_micro_batches_of_a_square_input_are_traced_through_autocast():
    model = Model(lambda m, x: sum(m.a(part).sum() for part in x.split(2)))
    x = torch.randint(-4, 5, (3, 3, 3)).double()  # Exact in half precision.
    expected = gradients_of_terms(model, [model(one[None]) for one in x])
    with torch.autocast("cpu"):
        loss = extend(model.float())(x.float())
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model, expected, ["grad_batch"])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class Alone(nn.Linear):
    def forward(self, x):
        return super().forward(x[ORDER]).sin().sum()


def slope_inside(m, x):
    point = (2 * x).requires_grad_()
    (slope,) = torch.autograd.grad(m.a(point).tanh().sum(), point, create_graph=True)
    return slope


@pytest.mark.parametrize(
    ("wrap", "function"),
    [
        (lambda x: {"x": x}, lambda m, batch: m.a(batch["x"] * 2)),
        (Batch, lambda m, batch: m.a(batch.x * 2)),
        (lambda x: [x, x.sin()], lambda m, xs: m.a(xs[0] * 2) + m.b(xs.pop() * 2)),
        (torch.clone, lambda m, x: m.a(F.dropout(x))),
        (torch.clone, lambda m, x: checkpoint(lambda y: m.a(y * 2), x, use_reentrant=False)),
        (torch.clone, slope_inside),
    ],
)
def test_second_run_starts_as_the_first_did(wrap, function):
    model, x = Model(function), torch.randn(4, 4, 3).double()
    torch.manual_seed(1)
    expected = gradients_of_terms(model, model(wrap(x)).sin().flatten(1).sum(1))
    model.function = lambda m, x: function(m, x).sin().sum()
    torch.manual_seed(1)
    loss = extend(model)(given := wrap(x))
    state = torch.get_rng_state()
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model, expected, ["grad_batch"])
    assert torch.get_rng_state().equal(state) and given is not None


@pytest.mark.parametrize("autocast", [False, True])
def test_model_without_children_is_recorded(autocast):
    model, x = Alone(3, 2), torch.randn(4, 3)
    expected = gradients_of_terms(model, nn.Linear.forward(model, x).sin().sum(1))
    with torch.autocast("cpu", enabled=autocast):
        loss = extend(model)(x)
    with backpack(BatchGrad()):
        loss.backward()
    tolerance = 0.05 if autocast else 1e-5
    torch.testing.assert_close(model.weight.grad_batch, expected["weight"], rtol=0, atol=tolerance)


@dataclasses.dataclass(frozen=True, slots=True)
class Features:
    x: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


@pytest.mark.parametrize("batch", [Features, collections.OrderedDict, collections.UserDict])
def test_a_batch_object_may_be_gone_by_the_backward_pass(batch):
    model, x = Model(lambda m, batch: m.a(batch["x"] * 2).sin().sum()), torch.randn(4, 3).double()
    expected = gradients_of_terms(model.a, model.a(x * 2).sin().sum(1))
    loss = extend(model)(batch(x=x))
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model.a, expected, ["grad_batch"])


@pytest.mark.parametrize("switched", [lambda x: x.transpose(0, 1), lambda x: x.flip(0)])
def test_anything_may_switch_the_arrangement_between_steps(switched):
    def loss(m, x):
        return m.a((switched(x) if x[0, 0, 0] > 0 else x).contiguous() * 2).sin().sum()

    model, x = extend(Model(loss)), torch.randn(4, 4, 3).double()
    for x[0, 0, 0] in -1, -2, 1, -1:
        expected = gradients_of_terms(model.a, model.a(x * 2).sin().sum((1, 2)))
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model.a, expected, ["grad_batch"])


def test_two_passes_through_one_call_each_have_their_record():
    model, x = Model(lambda m, x: m.a(x[ORDER]).sin().sum()), torch.randn(4, 3).double()
    expected = gradients_of_terms(model.a, model.a(x).sin().sum(1))
    loss = extend(model)(x)
    for root in loss, loss.clone().clone():
        with backpack(BatchGrad()):
            root.backward(retain_graph=True)
        assert_first_order(model.a, expected, ["grad_batch"])


def by_numpy(function):
    return lambda x: torch.from_numpy(np.ascontiguousarray(function(x.numpy())))


@pytest.mark.parametrize("layer", FIRST_LAYERS.values(), ids=FIRST_LAYERS)
@pytest.mark.parametrize("prepare", [np.sinh, lambda x: x.swapaxes(0, 1)])
def test_data_from_numpy_is_found_by_its_values(prepare, layer):
    model = extend(Model(lambda m, x: layer(m, by_numpy(prepare)(x)).sin().sum()))
    for samples in 4, 4, 2:
        x = torch.randn(samples, 4, 3).double()
        expected = gradients_of_terms(model, [model(one[None]) for one in x])
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("samples", [2, 5])
@pytest.mark.parametrize("prepare", [lambda x: x[::-1], lambda x: np.roll(x, 1, 0)])
def test_batch_that_numpy_has_reordered_is_refused(prepare, samples):
    model = extend(Model(lambda m, x: m.a(by_numpy(prepare)(x)).sin().sum()))
    with pytest.raises(SampleLayoutError, match="mark_samples"), backpack(BatchGrad()):
        model(torch.randn(samples, 3).double()).backward()


def test_data_that_is_pure_noise_is_taken_in_order():
    model, x = extend(Model(lambda m, x: m.a(torch.randn(x.shape).to(x)).sum())), torch.zeros(4, 3)
    torch.manual_seed(0)
    with pytest.warns(AssumedSamplesWarning), backpack(BatchGrad()):
        model(x.double()).backward()
    noise = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)).double()
    assert_first_order(model.a, gradients_of_terms(model.a, model.a(noise).sum(1)), ["grad_batch"])


@pytest.mark.parametrize("batch_dim", [0, 1])
def test_model_that_cannot_run_again_is_taken_in_order(batch_dim):
    model, x = Model(lambda m, x: m.a(x * 2).sin().sum()), torch.randn(4, 4, 3).double()
    expected = gradients_of_terms(model.a, model.a(x * 2).sin().sum((1 - batch_dim, 2)))
    loss = extend(model, batch_dim=batch_dim)(x)
    x.zero_()
    with pytest.warns(AssumedSamplesWarning, match="in place"), backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model.a, expected, ["grad_batch"])


@pytest.mark.parametrize("is_attribute", [True, False])
def test_noise_from_a_private_generator(is_attribute):
    def noisy(x, generator):
        return x + torch.randn(x.shape, generator=generator, dtype=x.dtype)

    own, twin = (torch.Generator().manual_seed(1) for _ in range(2))
    model = Model(lambda m, x: m.a(noisy(x, own)).sin().sum())
    model.generator = own if is_attribute else None
    extend(model)
    for _ in range(2):
        x = torch.randn(4, 4, 3).double()
        twin.set_state(own.get_state())
        expected = gradients_of_terms(model.a, model.a(noisy(x, twin)).sin().sum((1, 2)))
        loud = nullcontext() if is_attribute else pytest.warns(AssumedSamplesWarning, match="mark_")
        with loud, backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model.a, expected, ["grad_batch"])
        assert own.get_state().equal(twin.get_state()) or not is_attribute


#: As many positions as there are samples, but not one of each.
PICKED = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]).bool()
OPTIONS = types.SimpleNamespace(head={"picks": False})
PICKS = False


def is_picking():
    return PICKS


class Tagger(nn.Module):
    """Reads one position of each sample, or those that `mask` picks if `switch()`."""

    def __init__(self, body, width, switch):
        super().__init__()
        self.body, self.head, self.switch = body.requires_grad_(False), nn.Linear(width, 2), switch
        self.double()

    def forward(self, x, mask):
        h = self.body(x)
        return self.head(h[mask] if self.switch() else h[:, 0] + 0)


BODIES = {
    "none": lambda: (nn.Identity(), 3, torch.randn(4, 5, 3).double()),
    "frozen": lambda: (nn.Linear(3, 3), 3, torch.randn(4, 5, 3).double()),
    "wider": lambda: (nn.Linear(3, 7), 7, torch.randn(4, 5, 3).double()),
    "tokens": lambda: (nn.Embedding(9, 7), 7, torch.randint(9, (4, 5))),
}


@pytest.mark.parametrize("where", ["global", "closure", "nested"])
@pytest.mark.parametrize("body", BODIES)
def test_switch_to_as_many_positions_as_samples(body, where, monkeypatch):
    switch = {
        "global": lambda: is_picking(),
        "closure": lambda: picks,
        "nested": lambda: OPTIONS.head["picks"],
    }[where]
    *parts, x = BODIES[body]()
    model = extend(Tagger(*parts, switch))
    for picks in False, False, True, False, True:
        monkeypatch.setitem(globals(), "PICKS", picks)
        monkeypatch.setitem(OPTIONS.head, "picks", picks)
        owners = PICKED.nonzero()[:, 0] if picks else torch.arange(4)
        rows = model(x, PICKED).sin().sum(1)
        expected = gradients_of_terms(model, [rows[owners == n].sum() for n in range(4)])
        with backpack(BatchGrad()):
            model(x, PICKED).sin().sum().backward()
        assert_first_order(model, expected, ["grad_batch"])


def test_data_may_switch_to_picking_positions():
    model = Model(lambda m, x: m.a(x[PICKED] if x[0, 0, 0] > 0 else x.mean(1)))
    x = torch.randn(4, 5, 3).double()
    for x[0, 0, 0] in -1, -1, 1:
        owners = PICKED.nonzero()[:, 0] if x[0, 0, 0] > 0 else torch.arange(4)
        assert_samples(model, x, lambda z, ids=owners: [z[ids == n].sin().sum() for n in range(4)])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 3)
        self.double()

    def forward(self, x, y):
        x, y = (x[ORDER], y[ORDER]) if x[0, 0] else (x, y)
        return F.cross_entropy(self.head(self.body(x).tanh()), y, reduction="sum")


def test_labels_confirm_the_order_behind_a_frozen_backbone():
    """They spare the backbone's second run, and show when the batch is shuffled after all."""
    model = extend(Classifier())
    xs, ys = torch.randn(5, 4, 3).double(), torch.randint(3, (5, 4))
    for step, (x, y) in enumerate(zip(xs, ys)):
        x[0, 0] = step == 3
        losses = F.cross_entropy(model.head(model.body(x).tanh()), y, reduction="none")
        expected, loss = gradients_of_terms(model, losses), model(x, y)
        with torch.profiler.profile() as profile, backpack(BatchGrad()):
            loss.backward()
        assert_first_order(model, expected, ["grad_batch"])
        runs_backbone = any(event.name == "aten::tanh" for event in profile.events())
        assert runs_backbone == (step not in (1, 2))


def test_positions_that_two_heads_pick_may_add_up_to_the_batch_size():
    first = PICKED & (torch.arange(5) == 0)
    model = Model(lambda m, x: torch.cat([m.a(x[first]), m.b(x[PICKED & ~first])]))
    x, owners = torch.randn(4, 5, 3).double(), torch.tensor([0, 2, 0, 3])
    assert_samples(model, x, lambda z: [z[owners == n].sin().sum() for n in range(4)])
