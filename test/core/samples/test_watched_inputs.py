"""Models whose outputs do not show the samples, and whose layers read data without history."""

import collections
import dataclasses
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bpext import backpack, extend, mark_samples
from bpext.custom_module.reduce_tuple import ReduceTuple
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
def test_one_slice_of_the_input_is_a_time_step_whatever_the_sizes(samples):
    model, x = Model(lambda m, x: m.a(x)[-1, 1:]), torch.randn(4, samples, 3).double()
    assert_samples(model, x, lambda out: out.sin().sum(1))


def test_last_step_of_a_time_major_batch_of_one():
    model = Model(lambda m, x: m.a(x)[-1])
    assert_samples(model, torch.randn(6, 1, 3).double(), lambda out: out.sin().sum(1))


@pytest.mark.parametrize(
    "step", [lambda m, x: m.a(x)[[-1]].squeeze(0), lambda m, x: m.a(x[[1, 1]].mean(0))]
)
def test_one_slice_that_an_index_has_picked_may_be_a_step_or_a_sample(step):
    output = extend(Model(step))(torch.randn(4, 6, 3).double())
    with pytest.raises(SampleLayoutError, match="a sample or a time step"), backpack(BatchGrad()):
        output.sum().backward()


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
    "diffusion": lambda m, x: m.a(x * torch.linspace(1, 2, 9)[ORDER, None, None] + x.new_ones(3)),
    "noise": lambda m, x: m.a(torch.randn_like(x).zero_().add_(x)),
    "buffer": lambda m, x: m.a(torch.zeros(x.shape).to(x).index_copy_(0, ORDER, x))[ORDER],
    "one-hot": lambda m, x: m.a(F.one_hot(x.argmax(-1), 3).to(x)),
    "frozen layers": lambda m, x: m.a(F.max_pool1d(CONVOLUTION(x.mT), 2).mT.softmax(-1)),
    "frozen recurrence": lambda m, x: m.a(RECURRENCE(x)[0]),
    "frozen attention": lambda m, x: m.a(ENCODER(x)),
    "inverse": lambda m, x: m.a(torch.linalg.inv(x.mT @ x)),
    "detached": lambda m, x: m.a(m.b(x).detach() @ m.rows.T.detach()),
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


def is_watched():
    return bool(torch._C._len_torch_dispatch_stack())


@pytest.mark.parametrize(
    ("function", "watches"),
    [
        (lambda m, x: m.a(x * 2), False),
        (lambda m, x: m.a(x.mean(1)), False),
        (lambda m, x: m.a(x[torch.arange(len(x)), x[..., 0].argmax(1)]), False),
        (lambda m, x: (z := m.a(x), z.sum())[::-1], False),
        (lambda m, x: F.mse_loss(m.a(x) @ m.rows.T, x), False),
        (lambda m, x: mark_samples(m.a(ENCODER(x))).sum(), False),
        (lambda m, x: m.a(x).flatten(0, 1), True),
        (lambda m, x: m.a(ENCODER(x)).sum(), True),
        (lambda m, x: m.a(x[x[:, 0, 0].argsort()]).sum(), True),
    ],
)
def test_later_calls_are_watched_only_as_far_as_they_must_be(function, watches):
    seen = []

    def run(m, x):
        seen.append(is_watched())
        output = function(m, x)
        seen.append(is_watched())
        return output

    model = extend(Model(run))
    for step, size in enumerate([(7, 6), (7, 6), (5, 9), (7, 8)]):
        output = model(torch.randn(*size, 3).double())
        with backpack(*[BatchGrad()] * (step > 1)):
            (output[0] if isinstance(output, tuple) else output).sum().backward()
        assert not is_watched()
    assert len(model.a.weight.grad_batch) == 7
    assert seen == [True, True, *[watches, False] * 3]


def test_a_larger_batch_may_be_cut_into_more_pieces():
    def body(m, x):
        return torch.cat([m.a(piece * 2) for piece in x.split(4)]).sin().sum(1)

    model = extend(Model(lambda m, x: body(m, x).sum()))
    for samples in 4, 3, 9, 6, 8, 2:
        x = torch.randn(samples, 3).double()
        expected = gradients_of_terms(model, body(model, x))
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model, expected, ["grad_batch"])


def test_the_watch_goes_further_once_the_first_layers_are_frozen():
    model = extend(Model(lambda m, x: m.b(m.a(x) @ m.rows.T.detach()).sin().sum()))
    for step in range(4):
        model.a.requires_grad_(step < 2)
        x = torch.randn(4, 3).double()
        expected = gradients_of_terms(model, [model.forward(one[None]) for one in x])
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_watch_ends_with_a_call_that_fails(error):
    def fail(m, x):
        raise error

    model, x = extend(Model(fail)), torch.randn(4, 3).double()
    with pytest.raises(error):
        model(x)
    assert error is KeyboardInterrupt or not is_watched()
    model.function = lambda m, x: m.a(x)
    model(x)
    assert not is_watched()


def test_a_mode_of_the_users_outlasts_the_watch():
    def body(m, x):
        with FlopCounterMode(display=False) as counter:
            loss = m.a(m.a(x) @ m.rows.T).sum()
        flops.append(counter.get_total_flops())
        return loss

    model, flops = extend(Model(body)), []
    for _ in range(2):
        with backpack(BatchGrad()):
            model(torch.randn(4, 3).double()).backward()
    assert flops == [144, 144] and not is_watched()


def test_hook_that_moves_the_samples():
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
@pytest.mark.parametrize("source", ["torch", "python", "numpy", "attribute", "closure"])
def test_shuffled_batch_keeps_the_order_of_the_input(source, layer):
    own = random.Random(0)
    shuffle = {
        "torch": lambda: torch.randperm(6),
        "python": lambda: random.sample(range(6), 6),
        "numpy": lambda: np.random.permutation(6),
        "attribute": lambda: model.generator.permutation(6),
        "closure": lambda: own.sample(range(6), 6),
    }[source]
    model = extend(Model(lambda m, x: layer(m, x[shuffle()]).sin().sum()))
    model.generator = np.random.default_rng(0)
    for _ in range(3):
        x = torch.randn(6, 3).double()
        expected = gradients_of_terms(model, layer(model, x).sin().sum(1))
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
def test_inputs_are_found_however_they_are_passed(wrap, function):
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
def test_data_from_numpy_is_followed_from_a_mark(layer):
    swapped = by_numpy(lambda x: x.swapaxes(0, 1))
    model = extend(Model(lambda m, x: layer(m, mark_samples(swapped(x), 1)).sin().sum()))
    for samples in 4, 4, 2:
        x = torch.randn(samples, 4, 3).double()
        expected = gradients_of_terms(model, layer(model, x).sin().sum((1, 2)))
        with backpack(BatchGrad()):
            model(x).backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (by_numpy(np.sinh), "no input reaches a parameter"),
        (torch.randn_like, "no input reaches a parameter"),
        (lambda x: 0.3 * x[ORDER] + 0.7 * x, "mixed"),
        (lambda x: x.renorm(2, 0, 1), "through `renorm`"),
    ],
)
def test_data_that_cannot_be_followed_is_refused_in_every_step(prepare, cause):
    model = extend(Model(lambda m, x: m.a(prepare(x)).sin().sum()))
    for _ in range(3):
        refusal = pytest.raises(SampleLayoutError, match=f"'a.bias'.*{cause}.*mark_samples")
        with refusal, backpack(BatchGrad()):
            model(torch.randn(4, 3).double()).backward()


@pytest.mark.parametrize("batch_dim", [0, 1])
def test_the_input_may_be_overwritten_before_the_backward_pass(batch_dim):
    model, x = Model(lambda m, x: m.a(x * 2).sin().sum()), torch.randn(4, 4, 3).double()
    expected = gradients_of_terms(model.a, model.a(x * 2).sin().sum((1 - batch_dim, 2)))
    loss = extend(model, batch_dim=batch_dim)(x)
    x.zero_()
    with backpack(BatchGrad()):
        loss.backward()
    assert_first_order(model.a, expected, ["grad_batch"])


def test_an_index_that_is_overwritten_is_refused():
    order = ORDER.clone()
    loss = extend(Model(lambda m, x: m.a(x[order]).sin().sum()))(torch.randn(4, 3).double())
    order.copy_(torch.arange(4))
    with pytest.raises(SampleLayoutError, match="`index`"), backpack(BatchGrad()):
        loss.backward()


@pytest.mark.parametrize("shift", [1, 3])
def test_input_and_target_may_overlap_in_one_stream_of_data(shift):
    stream = torch.randn(5 * 3 + 3).double()
    x, y = stream[:12].view(4, 3), stream[shift : shift + 12].view(4, 3)
    model = Model(lambda m, batch: (m.a(batch[0] * 2) @ m.rows.T * batch[1]).sum())
    expected = gradients_of_terms(model, (model.a(x * 2) @ model.rows.T * y).sum(1))
    with backpack(BatchGrad()):
        extend(model)((x, y)).backward()
    assert_first_order(model, expected, ["grad_batch"])


def test_a_first_vector_of_another_length_than_the_batch_is_refused():
    model = extend(Model(lambda m, batch: m.a(m.table(batch[0]) + batch[1]).sum()))
    loss = model((torch.arange(5), torch.randn(4, 5, 3).double()))
    with pytest.raises(SampleLayoutError, match="inputs disagree"), backpack(BatchGrad()):
        loss.backward()


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
def test_two_towers_and_a_temperature_that_return_only_their_loss():
    def losses(m, batch):
        logits = m.a(m.table(batch[0]).mean(1)) @ m.b(batch[1]).T * m.rows[0, 0].exp()
        return F.cross_entropy(logits, torch.arange(4), reduction="none")

    model = extend(Model(lambda m, batch: losses(m, batch).sum()))
    for _ in range(2):
        batch = torch.randint(9, (4, 5)), torch.randn(4, 3).double()
        expected = gradients_of_terms(model, losses(model, batch))
        with backpack(BatchGrad()):
            model(batch).backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0)),
        lambda: nn.Sequential(nn.GRU(4, 4), ReduceTuple(), nn.Softmax(0), nn.Linear(4, 2)),
    ],
)
def test_the_steps_of_a_sequence_first_layer_are_not_taken_for_samples(layer):
    model, x = extend(layer().double()), torch.randn(7, 5, 4).double()
    refusal = pytest.raises(SampleLayoutError, match=r"batch_first=False.*batch_dim=1")
    with refusal, backpack(BatchGrad()):
        model(x).sin().sum().backward()
    expected = gradients_of_terms(model, model(x).sin().sum((0, 2)))
    with backpack(BatchGrad()):
        extend(model, batch_dim=1)(x).sin().sum().backward()
    assert_first_order(model, expected, ["grad_batch"])


#: As many positions as there are samples, but not one of each.
PICKED = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]).bool()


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


@pytest.mark.parametrize("body", BODIES)
def test_a_model_that_has_picked_positions_is_followed_whatever_their_number(body):
    *parts, x = BODIES[body]()
    model = extend(Tagger(*parts, lambda: picks))
    for picks in True, False, True, False:
        owners = PICKED.nonzero()[:, 0] if picks else torch.arange(4)
        rows = model(x, PICKED).sin().sum(1)
        expected = gradients_of_terms(model, [rows[owners == n].sum() for n in range(4)])
        with backpack(BatchGrad()):
            model(x, PICKED).sin().sum().backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize(
    "picking", [lambda m, x: m.a(x)[PICKED], lambda m, x: m.a(x[PICKED | PICKED.roll(1, 1)])]
)
def test_a_call_that_begins_to_pick_unwatched_is_refused_once(picking):
    model = extend(Model(lambda m, x: m.a(x.mean(1))))
    x = torch.randn(4, 5, 3).double()
    model(x)
    model.function = picking
    with pytest.raises(SampleLayoutError, match="Run the step again"), backpack(BatchGrad()):
        model(x).sum().backward()
    mask = PICKED if len(model(x)) == 4 else PICKED | PICKED.roll(1, 1)
    owners = mask.nonzero()[:, 0]
    assert_samples(model, x, lambda z: [z[owners == n].sin().sum() for n in range(4)])


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 3)
        self.double()

    def forward(self, x, y):
        x, y = (x[ORDER], y[ORDER]) if x[0, 0] else (x, y)
        return F.cross_entropy(self.head(self.body(x).tanh()), y, reduction="sum")


def test_labels_spare_the_watch_and_a_step_without_them_is_refused_once():
    model, watched = extend(Classifier()), []
    model.body.register_forward_hook(lambda *_: watched.append(is_watched()))
    xs, ys = torch.randn(5, 4, 3).double(), torch.randint(3, (5, 4))
    for step, (x, y) in enumerate(zip(xs, ys)):
        x[0, 0] = step in (2, 3)
        logits = model.head(F.linear(x, model.body.weight, model.body.bias).tanh())
        expected = gradients_of_terms(model, F.cross_entropy(logits, y, reduction="none"))
        refusal = pytest.raises(SampleLayoutError, match="Run the step again")
        with refusal if step == 2 else nullcontext(), backpack(BatchGrad()):
            model(x, y).backward()
        if step != 2:
            assert_first_order(model, expected, ["grad_batch"])
    assert watched == [True, False, False, True, True]


def test_positions_that_two_heads_pick_may_add_up_to_the_batch_size():
    first = PICKED & (torch.arange(5) == 0)
    model = Model(lambda m, x: torch.cat([m.a(x[first]), m.b(x[PICKED & ~first])]))
    x, owners = torch.randn(4, 5, 3).double(), torch.tensor([0, 2, 0, 3])
    assert_samples(model, x, lambda z: [z[owners == n].sin().sum() for n in range(4)])
