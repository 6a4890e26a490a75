"""The check of ownership: sound scripts are served exactly, and unsound ones are refused."""

import collections
import contextlib
import dataclasses
import gc
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from bpext import PrivacyError
from test.integrations.private import (
    NORM,
    PrivacyEngine,
    assert_as_if_alone,
    classify,
    each,
    examples,
    expected,
    flat,
    mlp,
    private,
    released,
    step,
)
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore::bpext.SlowPathWarning")


def routed(m, x, asks=False):
    choice, out = x.argmax(1) % 2, torch.zeros_like(x)
    for number, expert in enumerate([m.a, m.b]):
        mask = choice == number
        if not asks or mask.any():
            out[mask] = expert(x[mask])
    return out


def with_capacity(m, x):
    (rows,) = torch.where(x[:, 0] > -9)
    return x.index_add(0, rows[:3], m.a(x[rows[:3]]))


def sorted_and_back(m, x):
    order = x[:, 0].argsort()
    return m.a(x[order])[order.argsort()]


def overwritten(m, x):
    h = m.a(x).clone()
    h[0] = 0
    return h


def hooked(m, x):
    h = m.a(x)
    h.register_hook(lambda grad: grad / grad.norm())
    return h


def hooked_in_place(m, x):
    h = m.a(x)
    h.register_hook(lambda grad: grad.div_(grad.norm()))
    return h


def logging(out, y):
    print(f"{out.mean():.2f}", out, (out.argmax(1) == y).sum().item(), out[0].tolist())
    return F.cross_entropy(out, y)


def counted_earlier(out, y):
    count = len(y)
    return (each(out, y) / count).sum()


#: Each takes a model and rows [N, 4], and returns such rows.
SOUND_STAGES = {
    "layer": lambda m, x: m.a(x).tanh(),
    "own statistics": lambda m, x: (x - x.mean(1, True)) / (x.std(1, keepdim=True) + 1),
    "views": lambda m, x: m.b(torch.cat([x, x.flip(1)])).view(2, len(x), 4).mean(0),
    "folded": lambda m, x: m.a(torch.stack([x, -x], 1).flatten(0, 1)).view(-1, 2, 4).amax(1),
    "transposed": lambda m, x: (m.a.weight @ x.T).T * 0.25,
    "loop": lambda m, x: torch.stack([m.b(row) / 2 for row in x]),
    "chunks": lambda m, x: torch.cat([m.a(part) for part in x.split(3)]),
    "routed": routed,
    "routed if any": lambda m, x: routed(m, x, asks=True),
    "sorted": sorted_and_back,
    "token": lambda m, x: m.a.bias.repeat(x.shape[0], 1) * x + torch.ones(len(x), 4),
    "recurrent": lambda m, x: m.core(torch.stack([x, x.cos()]))[0][-1],
    "checkpoint": lambda m, x: checkpoint(m.b, x, use_reentrant=False),
    "filled in place": lambda m, x: m.a(x) + torch.zeros_like(x).masked_fill_(x > 0, -2),
    "assertion": lambda m, x: x if x.isfinite().all() else None,
}
UNSOUND_STAGES = {
    "centred": lambda m, x: x - x.detach().mean(0),
    "added total": lambda m, x: x + x.sum(0),
    "softmax": lambda m, x: x.softmax(0),
    "mixup": lambda m, x: 0.6 * x + 0.4 * x.roll(1, 0),
    "number": lambda m, x: x / math.sqrt(x.detach().square().max().item()),
    "numpy": lambda m, x: x * torch.tensor(x.detach().numpy().std()),
    "branch": lambda m, x: x.tanh() if x.abs().max() > 9 else x,
    "branch on any": lambda m, x: x.tanh() if (x.abs() > 0.01).any() else x,
    "position": lambda m, x: x + torch.arange(len(x))[:, None].cos(),
    "noisy position": lambda m, x: x + (torch.arange(len(x))[:, None] + 0 * torch.randn_like(x)),
    "size": lambda m, x: x * math.sqrt(len(x)),
    "size as a tensor": lambda m, x: x * torch.tensor(x.shape[0]),
    "halves": lambda m, x: torch.cat([m.a(x[:3]), m.b(x[3:])]),
    "first row": overwritten,
    "capacity": with_capacity,
    "batch norm": lambda m, x: F.batch_norm(x, None, None, training=True),
    "sequence": lambda m, x: m.core(x[:, None])[0][:, 0],
    "hook": hooked,
    "hook in place": hooked_in_place,
    "listed": lambda m, x: x * torch.tensor([[x.detach().std()]]),
    "listed for a constructor": lambda m, x: x * torch.Tensor([x.detach().std()]),
    "listed integer": lambda m, x: x * torch.LongTensor([(x > 0).sum()]),
    "triangle": lambda m, x: x.tril(),
}
SOUND_LOSSES = {
    "cross-entropy": F.cross_entropy,
    "logged": logging,
    "by hand": lambda out, y: each(out, y).sum() / len(y),
    "counted earlier": counted_earlier,
    "reciprocal": lambda out, y: sum(each(out, y)) * (1.0 / y.shape[0]),
    "two terms": lambda out, y: 0.3 * each(out, y).mean() + F.mse_loss(out, out.detach() + 1) / 4,
    "smoothed": lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1),
    "soft labels": lambda out, y: F.cross_entropy(out, F.one_hot(y, 3).double()),
    "divergence": lambda out, y: F.kl_div(out, F.one_hot(y, 3).double(), reduction="batchmean"),
    "picked": lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "aligned": lambda out, y: F.ctc_loss(
        torch.stack([out, -out]).log_softmax(2), y[:, None] % 2 + 1, 0 * y + 2, 0 * y + 1
    ),
    "by feature": lambda out, y: out.square().mean(0).sum(),
    "tokens": lambda out, y: F.cross_entropy(
        torch.stack([out, -out], 2), torch.stack([y, y.where(y > 0, -100)], 1)
    ),
}
UNSOUND_LOSSES = {
    "sum": lambda out, y: each(out, y).sum(),
    "mean again": lambda out, y: each(out, y).mean() / len(y),
    "class weights": lambda out, y: F.cross_entropy(out, y, out.new_tensor([1, 2, 9])),
    "chosen": lambda out, y: each(out, y)[y > 0].mean(),
    "root": lambda out, y: each(out, y).mean().sqrt(),
    "hardest": lambda out, y: each(out, y).sort()[0][-2:].sum() / len(y),
    "first ones": lambda out, y: each(out, y)[:3].sum() / len(y),
    "pairs": lambda out, y: (out[:, :1] - y).square().mean(),
    "contrastive": lambda out, y: (out @ out.T).logsumexp(1).mean(),
    "advantage": lambda out, y: (out[:, 0] * (y - y.double().mean())).mean(),
    "other labels": lambda out, y: F.cross_entropy(out, y.roll(1)),
    "foreign labels": lambda out, y: F.cross_entropy(out, torch.arange(len(y)) % 3),
    "balanced": lambda out, y: (out.mean(0) * y.bincount(minlength=3)).sum(),
    "logged weights": lambda out, y: F.cross_entropy(
        out, y, out.new_tensor([1 + y.tolist().count(n) for n in range(3)]), reduction="none"
    ).mean(),
    "logged target": lambda out, y: F.mse_loss(out, torch.full_like(out, y.sum().item())),
    "logged width": lambda out, y: F.huber_loss(out, out.detach(), delta=out.std().item()),
    "logged cut": lambda out, y: out.split(1 + y.sum().item() % 2, 1)[0].mean(),
    "scaled by itself": lambda out, y: (loss := each(out, y).mean()) / loss.item(),
}


def model_of(stages):
    def forward(m, x):
        for stage in stages:
            x = stage(m, x)
        return m.head(x)

    torch.manual_seed(0)
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "core": nn.GRU(4, 4)}
    return Net(forward, **layers, head=nn.Linear(4, 3)).double()


def on_outputs(loss):
    return lambda model, x, y: loss(model(x), y)


@pytest.mark.parametrize("name", SOUND_STAGES)
def test_a_sound_model_is_served(name):
    assert_as_if_alone(model_of([SOUND_STAGES[name]]))


@pytest.mark.parametrize("name", SOUND_LOSSES)
def test_a_sound_loss_is_served(name):
    assert_as_if_alone(mlp(), on_outputs(SOUND_LOSSES[name]))


@pytest.mark.parametrize("name", UNSOUND_STAGES)
def test_an_unsound_model_is_refused_in_its_first_step(name):
    with pytest.raises(PrivacyError):
        released(model_of([UNSOUND_STAGES[name]]))


@pytest.mark.parametrize("name", UNSOUND_LOSSES)
def test_an_unsound_loss_is_refused_in_its_first_step(name):
    with pytest.raises(PrivacyError):
        released(mlp(), on_outputs(UNSOUND_LOSSES[name]))


@pytest.mark.parametrize("seed", range(150))
def test_a_random_script_is_within_the_bound_or_refused(seed):
    r = random.Random(seed)
    is_sound = r.random() < 0.5
    stages = r.choices(list(SOUND_STAGES.values()), k=r.randint(1, 3))
    loss = r.choice(list(SOUND_LOSSES.values()))
    if not is_sound and r.random() < 0.5:
        stages.insert(r.randint(0, len(stages)), r.choice(list(UNSOUND_STAGES.values())))
    elif not is_sound:
        loss = r.choice(list(UNSOUND_LOSSES.values()))
    fewer = examples(r.randint(5, 9))
    more = fewer.copy()
    more.insert(r.randint(0, len(fewer)), (30 * torch.randn(4).double(), torch.tensor(2)))
    with contextlib.nullcontext() if is_sound else contextlib.suppress(PrivacyError):
        sums = [released(model_of(stages), on_outputs(loss), data) for data in (more, fewer)]
        assert (sums[0] - sums[1]).norm() <= NORM * (1 + 1e-9)


def train(loss, model=None, steps=12, **options):
    generator = torch.Generator().manual_seed(0)
    model, optimizer, loader = private(
        model or mlp(), examples(8 * steps), 8, loader={"generator": generator}, **options
    )
    return [step(model, optimizer, batch, loss) for batch in loader]


def test_constants_are_not_taken_for_the_batchs_size():
    def loss(model, x, y):
        count, out = len(x), model(x.view(len(x), -1) / 8) / 4
        return each(out, y).sum() / count + out.square().mean() / 10

    assert len(train(loss, steps=40)) == 40


def test_a_schedule_is_served_where_the_script_has_not_read_the_batchs_size():
    weights = iter(range(1, 99))
    assert len(train(lambda m, x, y: next(weights) * classify(m, x, y), steps=40)) == 40


def test_a_schedule_needs_vouching_where_it_could_be_made_of_the_batchs_size():
    weights = iter(range(1, 99))

    def loss(model, x, y):
        return each(model(x), y).sum() / len(x) + (next(weights) + 0.5) * model(x).square().mean()

    with pytest.raises(PrivacyError, match="numbers_ignore_batch_size=True"):
        train(loss)
    assert len(train(loss, steps=40, numbers_ignore_batch_size=True)) == 40


def test_a_weight_that_has_stayed_may_change_as_the_batchs_size_happens_to():
    model, optimizer, loader = private(mlp(), examples(12), 4, poisson_sampling=False)
    loader.batch_sampler.fixed = [range(5), range(3), range(6)]
    for batch, weight in zip(loader, [0.2, 0.2, 0.4]):

        def loss(model, x, y, weight=weight):
            return weight * classify(model, x, y)

        found = step(model, optimizer, batch, loss)
    torch.testing.assert_close(found, expected(mlp(), loss, examples(12)[:6]))


def test_a_number_that_is_made_of_a_count_of_the_data_is_refused():
    def loss(model, x, y):
        weight = 1 / (1 + len(y[y > 0]))
        return (weight * each(model(x), y)).mean()

    with pytest.raises(PrivacyError, match="count of its data"):
        train(loss)


FACTORS = {
    "multiple": lambda n, step: 0.3 * n,
    "root": lambda n, step: n**0.5,
    "shifted": lambda n, step: 1 / (n + 7),
    "logarithm": lambda n, step: math.log(n + 1),
    "scheduled": lambda n, step: n * (step + 2),
    "as a tensor": lambda n, step: torch.tensor(math.log(n + 1)),
}
COUNTS = {
    "len": len,
    "nelement": lambda x: x.nelement() // 4,
    "loop": lambda x: sum(1 for _ in x),
    "bytes": lambda x: x.nbytes // 32,
}


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("factor", FACTORS)
def test_any_function_of_the_batchs_size_is_refused_and_leaves_the_weights(factor, count):
    model, steps = mlp(), iter(range(99))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def loss(model, x, y):
        weight = FACTORS[factor](COUNTS[count](x), next(steps))
        return classify(model, x, y) * weight

    with pytest.raises(PrivacyError, match=r"batch's size|is a sum"):
        train(loss, model, optimizer=optimizer)
    assert torch.equal(flat(model.parameters()), flat(mlp().parameters()))
    assert not optimizer.state


@dataclasses.dataclass
class Notes:
    items: list


def noted(wrap, note):
    return lambda batch: (*default_collate(batch), wrap([note] * len(batch)))


@pytest.mark.parametrize(
    ("collate", "count"),
    [
        (noted(list, "name"), len),
        (noted(list, None), len),
        (noted(Notes, "name"), lambda notes: len(notes.items)),
        (noted(lambda x: collections.UserDict(names=x), "name"), lambda x: len(x["names"])),
    ],
)
def test_a_list_of_the_examples_shows_the_batchs_size(collate, count):
    model, optimizer, loader = private(mlp(), examples(96), 8, loader={"collate_fn": collate})

    def loss(model, x, y, notes):
        return classify(model, x, y) * math.log(count(notes) + 1)

    with pytest.raises(PrivacyError, match="batch's size"):
        for batch in loader:
            step(model, optimizer, batch, loss)


def test_a_list_of_strings_shows_the_batchs_size():
    data = [(x, y, "name") for x, y in examples(96)]
    model, optimizer, loader = private(mlp(), data, 8)

    def loss(model, x, y, names):
        return classify(model, x, y) * math.log(len(names) + 1)

    with pytest.raises(PrivacyError, match="batch's size"):
        for batch in loader:
            step(model, optimizer, batch, loss)


def ragged(loss, **options):
    data = [(x.repeat(1 + n % 3, 1), y) for n, (x, y) in enumerate(examples())]
    loader = {"collate_fn": lambda b: ([x for x, _ in b], torch.stack([y for _, y in b]))}
    assert_as_if_alone(mlp(), loss, data, loader=loader, **options)


@pytest.mark.parametrize(
    "join",
    [
        lambda xs: pad_sequence(xs, batch_first=True),
        lambda xs: torch.stack([F.pad(x, (0, 0, 0, max(map(len, xs)) - len(x))) for x in xs]),
        lambda xs: torch.stack([x[: min(x.shape[0] for x in xs)] for x in xs]),
    ],
)
def test_a_list_that_the_loop_brings_to_one_examples_length_is_refused(join):
    with pytest.raises(PrivacyError, match=r"lengths.*padding_is_masked=True"):
        ragged(lambda m, xs, y: F.cross_entropy(m(join(xs)).mean(1), y))


def test_the_examples_of_a_list_may_use_their_own_lengths():
    def one_by_one(model, xs, y):
        return F.cross_entropy(torch.stack([model(x.view(len(x), 4)).mean(0) for x in xs]), y)

    def masked(model, xs, y):
        x = pad_sequence(xs, batch_first=True)
        return F.cross_entropy((model(x) * (x[..., :1] != 0)).sum(1), y)

    ragged(one_by_one)
    ragged(masked, padding_is_masked=True)


def test_proved_updates_stay_when_a_later_step_is_refused():
    model, steps = mlp(), iter(range(99))

    def loss(model, x, y):
        x = x.view(len(x), -1) / 3
        return classify(model, x - x.mean(0) if next(steps) > 5 else x, y)

    with pytest.raises(PrivacyError, match=r"these\.$"):
        train(loss, model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert not torch.equal(flat(model.parameters()), flat(mlp().parameters()))


def test_a_statistic_that_is_kept_for_the_next_step_is_refused():
    model, optimizer, loader = private(mlp(), examples(32), 16)
    baseline = torch.zeros(())
    with pytest.raises(PrivacyError, match="two batches"):
        for x, y in loader:
            step(model, optimizer, (x - baseline, y))
            baseline = 0.9 * baseline + 0.1 * x.mean()


@pytest.mark.parametrize(
    "record",
    [
        lambda m, x: m.state.add_(x.mean(0)),
        lambda m, x: setattr(m, "state", x[0]),
        lambda m, x: setattr(m.state, "data", x.amax(0)),
        lambda m, x: m.state.data[1:].copy_(x[0, 1:]),
    ],
)
def test_a_buffer_may_count_the_steps_but_not_record_the_data(record):
    def forward(m, x):
        m.state += 1
        record(m, x)
        return m.a(x)

    model = Net(forward, a=mlp())
    model.register_buffer("state", torch.zeros(4).double())
    with pytest.raises(PrivacyError, match="'state' would record"):
        released(model)
    assert model.state.eq(1).all()


def test_layers_that_read_the_whole_batch():
    layers = nn.BatchNorm1d(6), nn.InstanceNorm1d(6, track_running_stats=True)
    for layer in (*layers, nn.Embedding(3, 3, max_norm=1)):
        assert not PrivacyEngine().is_compatible(module=layer)
        with pytest.raises(PrivacyError, match="'1'"):
            private(mlp(layer))
    assert_as_if_alone(mlp(nn.BatchNorm1d(6)).eval())
    model, optimizer, loader = private(mlp(nn.BatchNorm1d(6)).eval())
    with pytest.raises(PrivacyError, match="BatchNorm1d"):
        step(model.train(), optimizer, next(iter(loader)))


def test_a_penalty_on_the_weights_is_refused_and_one_on_the_inputs_gradient_is_served():
    with pytest.raises(PrivacyError, match=r"no sample.*'0\.weight'"):
        released(mlp(), lambda m, x, y: classify(m, x, y) + m[0].weight.square().sum())

    def loss(model, x, y):
        out = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return F.cross_entropy(out, y) + slope.square().sum(1).mean()

    for layer in nn.Tanh(), nn.LeakyReLU(), nn.LayerNorm(6), nn.GroupNorm(2, 6):
        assert_as_if_alone(mlp(layer), loss)
    by_channel = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2), nn.Flatten())
    assert_as_if_alone(mlp(by_channel), loss)


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_gradient_of_the_batch_may_be_logged_but_not_used_in_the_next_step(by_hook):
    model, optimizer, loader = private(mlp(), examples(32), 16)
    grads, weights = [], 1
    with pytest.raises(PrivacyError, match="two batches"):
        for x, y in loader:
            optimizer.zero_grad()
            out = model(x) * weights
            out.register_hook(grads.append) if by_hook else out.retain_grad()
            F.cross_entropy(out, y).backward()
            optimizer.step()
            weights = (grads[-1] if by_hook else out.grad).abs().mean(0)
    assert weights.sum() > 0


def test_adversarial_examples_are_served():
    def loss(model, x, y):
        (slope,) = torch.autograd.grad(each(model(x.requires_grad_()), y).sum(), x)
        return classify(model, x.detach() + 0.1 * slope.sign(), y)

    assert_as_if_alone(mlp(), loss)


def trained(other, x, y):
    classify(other, x, y).backward()
    torch.optim.SGD(other.parameters(), 1.0).step()


@pytest.mark.parametrize(
    ("layer", "learn"), [(nn.Tanh, trained), (lambda: nn.BatchNorm1d(6), classify)]
)
def test_a_teacher_that_learns_from_the_batch_without_noise_is_refused(layer, learn):
    def loss(model, x, y):
        learn(teacher := mlp(layer()), x, y)
        return F.mse_loss(model(x), teacher.eval()(x).detach())

    with pytest.raises(PrivacyError, match="no sum of terms"):
        released(mlp(), loss)


def test_the_weights_of_a_vector_of_losses_are_followed():
    model, optimizer, loader = private(mlp(), loss_reduction="sum")
    x, y = next(iter(loader))
    with pytest.raises(PrivacyError):
        each(model(x), y).backward(y / y.sum())
    x, y = next(iter(loader))
    each(model(x), y).backward(torch.ones(7).double())
    optimizer.step()
    torch.testing.assert_close(model[2].bias.grad, expected(mlp())[-3:])


def test_random_rows_are_clipped_with_the_examples():
    fakes = []

    def loss(model, x, y):
        fakes.append(torch.randn_like(x).tanh())
        return classify(model, x, y) + model(fakes[0]).square().mean()

    found = released(mlp(), loss)
    data = [(*example, fake) for example, fake in zip(examples(), fakes[0].detach().tolist())]
    data = [(x, y, torch.tensor(fake, dtype=x.dtype)) for x, y, fake in data]
    wanted = expected(mlp(), lambda m, x, y, z: classify(m, x, y) + m(z).square().mean(), data)
    torch.testing.assert_close(found, wanted)


def test_a_generator_may_train_on_the_fakes_that_the_private_model_has_seen():
    (model, optimizer, loader), generator = private(mlp()), nn.Linear(2, 4).double()
    for batch in loader:
        noise = torch.randn(7, 2).double()
        fakes = generator(noise)
        step(model, optimizer, batch, lambda m, x, _, z=fakes: (m(z.detach()) - m(x)).mean())
        model(fakes).mean().backward()
    (wanted,) = torch.autograd.grad(mlp()(generator(noise)).mean(), generator.weight)
    torch.testing.assert_close(generator.weight.grad, wanted)


def test_the_clipped_sum_is_not_for_use_before_it_has_noise():
    model, optimizer, loader = private(mlp())
    classify(model, *next(iter(loader))).backward()
    weight = model[0].weight
    with pytest.raises(PrivacyError, match=r"'0\.weight' would record"):
        weight.data -= 0.1 * weight.grad
    assert weight.equal(mlp()[0].weight)
    optimizer.zero_grad()
    classify(model, *next(iter(loader))).backward()
    weight.grad.data /= weight.grad.norm()
    with pytest.raises(PrivacyError, match="holds something else"):
        optimizer.step()


def test_another_model_may_train_on_the_same_batch():
    (_, _optimizer, loader), other, plain = private(mlp()), mlp(), mlp()
    classify(other, *next(iter(loader))).backward()
    classify(plain, *default_collate(examples())).backward()
    torch.testing.assert_close(other[0].weight.grad, plain[0].weight.grad)


def test_the_check_makes_no_tensor_that_grows_with_the_model(monkeypatch):
    from bpext.privacy import knowledge

    def largest(width):
        sizes, build = [], knowledge.Owners.__init__
        with monkeypatch.context() as patch:
            note = lambda self, ids: (sizes.append(ids.numel()), build(self, ids))[1]  # noqa: E731
            patch.setattr(knowledge.Owners, "__init__", note)
            layer = nn.TransformerEncoderLayer(width, 2, width, 0.0, batch_first=True)
            data = [(torch.randn(width // 8 + 1, width),) for _ in range(13)]
            released(layer, lambda m, x: m(x).square().mean(), data)
        return max(sizes)

    gc.collect()
    assert largest(256) <= 13 * 33 * 2  # An entry for each token, or for each head.
