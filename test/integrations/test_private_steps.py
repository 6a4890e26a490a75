"""The private loader and optimiser: what is drawn, what is released, and what is counted."""

import collections
import copy
import gc
import io
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as loading

from bpext import PrivacyError
from test.integrations.private import (
    NORM,
    PrivacyEngine,
    assert_as_if_alone,
    classify,
    examples,
    expected,
    flat,
    mlp,
    private,
    released,
    step,
)
from test.zoo import Net

opacus = pytest.importorskip("opacus")
from opacus.schedulers import ExponentialGradClip  # noqa: E402
from opacus.utils.batch_memory_manager import wrap_data_loader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def split(loader, optimizer, size):
    return wrap_data_loader(data_loader=loader, max_batch_size=size, optimizer=optimizer)


def train(engine, physical=None, passes=1, **options):
    model = mlp()
    model, optimizer, loader = private(
        model,
        examples(32),
        8,
        engine,
        {"generator": seeded(3)},
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        noise_multiplier=1.0,
        noise_generator=seeded(2),
        **options,
    )
    sizes = []
    for x, y in split(loader, optimizer, physical) if physical else loader:
        sizes.append(len(x))
        F.cross_entropy(model(x), y, reduction=options.get("loss_reduction", "mean")).backward()
        if len(sizes) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return flat(model.parameters()), engine.accountant.history, sizes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_reduction": "sum"},
        {"physical": 3},
        {"poisson_sampling": False, "passes": 2},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3, 0.1, 9.0, 0.2]},
    ],
    ids=str,
)
def test_the_weights_and_the_account_are_those_of_opacus(options):
    theirs, ours = (train(kind(), **options) for kind in (opacus.PrivacyEngine, PrivacyEngine))
    # Opacus adds 1e-6 to each norm.
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-5)
    assert ours[1:] == theirs[1:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("physical", [None, 2])
def test_each_update_is_the_clipped_sum_of_one_draw(workers, physical):
    data = [(x, y, number) for number, (x, y) in enumerate(examples(12))]
    options = {"num_workers": workers, "generator": seeded(0)}
    model, optimizer, loader = private(mlp(), data, 3, loader=options)
    plain, drawn, updates = mlp(), [], 0
    for x, y, numbers in split(loader, optimizer, physical) if physical else loader:
        total = step(model, optimizer, (x, y))
        drawn += numbers.tolist()
        if total is not None:
            wanted = expected(plain, data=[data[number][:2] for number in drawn])
            torch.testing.assert_close(total, wanted)
            drawn, updates = [], updates + 1
    assert updates == 4


def test_an_empty_draw_gives_noise_alone():
    record = collections.namedtuple("record", "x y name")
    data = [record(x, y, "file") for x, y in examples(49)]
    model, optimizer, loader = private(mlp(), data, 1, loader={"generator": seeded(0)})
    sums = [step(model, optimizer, batch[:2]) for batch in loader]
    assert optimizer.expected_batch_size == 1 and 5 < sum(not x.any() for x in sums) < 35


def test_a_step_without_a_pass_adds_noise_to_every_parameter():
    engine = PrivacyEngine()
    model, optimizer, _ = private(mlp(), engine=engine, noise_multiplier=1.0)
    optimizer.step()
    assert all(p.grad.all() for p in model.parameters()) and len(engine.accountant) == 1


def test_the_norm_is_over_the_optimisers_parameters_and_the_others_get_nothing():
    model, head = mlp(), mlp()
    head[:2].requires_grad_(False)
    total = released(model, optimizer=torch.optim.SGD(model[2].parameters(), 0))
    torch.testing.assert_close(total[-21:], expected(head))
    assert not total[:-21].any()


def test_a_draw_is_spent_once():
    model, optimizer, loader = private(mlp())
    batch = next(epoch := iter(loader))
    classify(model, *batch).backward()
    step(model, optimizer, batch)  # `zero_grad` has undone the first pass.
    with pytest.raises(PrivacyError, match="twice"):
        step(model, optimizer, batch)
    assert not list(epoch)
    picks = list(loader.batch_sampler)
    again = loading.DataLoader(
        loader.dataset, batch_sampler=picks * 2, collate_fn=loader.collate_fn
    )
    with pytest.raises(PrivacyError, match="twice"):
        for batch in again:
            step(model, optimizer, batch)
    classify(model, *next(iter(loader))).backward()
    with pytest.raises(PrivacyError, match="BatchMemoryManager"):
        classify(model, *next(iter(loader))).backward()


def test_a_draw_that_is_left_half_done_is_dropped():
    engine = PrivacyEngine()
    model, optimizer, loader = private(mlp(), engine=engine)
    pieces = split(loader, optimizer, 2)
    sums = [step(model, optimizer, x) for count in (3, 4) for x in itertools.islice(pieces, count)]
    assert sums[:-1] == [None] * 6 and len(engine.accountant) == 1
    torch.testing.assert_close(sums[-1], expected(mlp()))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda m: m(torch.ones(7, 4).double()).sum().backward(),
        lambda m: m[0].weight.square().sum().backward(),
        lambda m: m[0].weight.grad.add_(1),
    ],
)
def test_nothing_unclipped_reaches_a_step(meddle):
    model, optimizer, loader = private(mlp())
    classify(model, *next(iter(loader))).backward()
    meddle(model)
    with pytest.raises(PrivacyError, match="something else than the clipped"):
        optimizer.step()


def test_no_other_optimiser_changes_the_model():
    model = mlp()
    plain = torch.optim.SGD(model.parameters(), 1.0)
    _, _, loader = private(model, optimizer=plain)
    with pytest.raises(PrivacyError, match=r"SGD would change '0\.weight'"):
        step(model, plain, next(iter(loader)))
    assert flat(model.parameters()).equal(flat(mlp().parameters()))


def test_hooks_and_scalers_do_not_change_the_sum():
    model = mlp()
    model[0].weight.register_hook(lambda grad: grad.mul_(3))
    with pytest.raises(PrivacyError, match=r"hook of '0\.weight'"):
        released(model)
    (model, optimizer, loader), scaler = private(mlp()), torch.amp.GradScaler("cpu")
    scaler.scale(classify(model, *next(iter(loader)))).backward()
    with pytest.raises(PrivacyError, match="GradScaler"):
        scaler.step(optimizer)


def test_the_noise_is_for_the_norm_that_clipped():
    model, optimizer, loader = private(nn.Linear(4, 2000).double(), noise_multiplier=100.0)
    schedule = ExponentialGradClip(optimizer, gamma=0.5)
    norm = optimizer.max_grad_norm
    classify(model, *next(iter(loader))).backward()
    schedule.step()
    optimizer.step()
    assert math.isclose(model.weight.grad.std() * 7, 100 * norm, rel_tol=0.05)


def test_sums_are_kept_in_float32():
    x = torch.randn(512, 4, generator=seeded(0)).add(10).bfloat16()
    data = list(zip(x, torch.tensor([1.0, -1.0]).repeat_interleave(256).bfloat16()))
    model, optimizer, loader = private(
        nn.Linear(4, 1, False).bfloat16(), data, loss_reduction="sum"
    )
    for batch in split(loader, optimizer, 128):
        total = step(model, optimizer, batch, lambda m, x, y: (m(x)[:, 0] * y).sum())
    rows = F.normalize(x.double()) * NORM
    torch.testing.assert_close(total, rows[:256].sum(0) - rows[256:].sum(0), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_example_that_is_not_finite_counts_as_zero(value):
    data = examples()
    data[2][0][1] = value
    torch.testing.assert_close(
        released(mlp(), data=data), expected(mlp(), data=data[:2] + data[3:])
    )


def test_noise_and_draws_follow_only_their_own_generators():
    def run(checkpoint=None, **options):
        engine, loader = PrivacyEngine(), {"generator": seeded(1)} if options else {}
        model, optimizer, loader = private(
            mlp(), examples(64), 32, engine, loader, noise_multiplier=1.0, **options
        )
        if checkpoint:
            engine.load_checkpoint(path=io.BytesIO(checkpoint), module=model)
        batch = next(iter(loader))
        total = step(model, optimizer, batch)
        engine.save_checkpoint(path=(file := io.BytesIO()), module=model, optimizer=optimizer)
        return batch[1].tolist(), total.tolist(), file.getvalue()

    first, second = run(), run()
    assert first[0] != second[0] and first[1] != second[1]
    first = run(noise_generator=seeded(0))
    assert run(noise_generator=seeded(0))[:2] == first[:2]
    resumed = run(first[2], noise_generator=seeded(0))
    assert resumed[0] != first[0] and resumed[1] != first[1]


def test_a_sampler_is_honoured_or_refused():
    data = [(number,) for number in range(24)]
    subset = {"sampler": loading.SubsetRandomSampler(range(12, 24))}
    _, optimizer, loader = private(mlp(), data, 4, loader=subset)
    assert optimizer.expected_batch_size == 4
    assert {int(n) for _ in range(30) for (batch,) in loader for n in batch} == set(range(12, 24))
    weighted = {"sampler": loading.WeightedRandomSampler([1] * 24, 24)}
    with pytest.raises(PrivacyError, match="WeightedRandomSampler"):
        private(mlp(), data, 4, loader=weighted)


def test_a_misspelt_keyword_raises():
    with pytest.raises(TypeError, match="poison_sampling"):
        private(mlp(), poison_sampling=False)


def sentences():
    generator = seeded(0)
    return [(torch.randint(1, 9, (2 + n % 4,), generator=generator), n % 3) for n in range(7)]


def to_longest(items):
    tokens, labels = zip(*items)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def test_padding_to_the_longest_needs_a_word_of_the_user():
    def forward(m, x):
        lengths = (x > 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(m.a(x), lengths, True, enforce_sorted=False)
        rows, (state, _) = m.core(packed)
        return state[-1] + nn.utils.rnn.pad_packed_sequence(rows, True)[0].sum(1)

    def model():
        return Net(forward, a=nn.Embedding(9, 4), core=nn.LSTM(4, 3)).double()

    options = {"data": sentences(), "loader": {"collate_fn": to_longest}}
    with pytest.raises(PrivacyError, match="padding_is_masked"):
        released(model(), **options)
    assert_as_if_alone(model(), **options, padding_is_masked=True)


def joined(items):
    return [torch.cat(parts) for parts in zip(*items)]


def in_turns(items):
    x, y = loading.default_collate(items)
    return torch.cat([x, -x]), y.repeat(2)


def as_lists(items):
    return [x for x, _ in items], torch.stack([y for _, y in items])


def test_all_rows_of_an_example_are_clipped_together():
    users = [
        (x * torch.rand(1 + n % 3, 1), y.repeat(1 + n % 3)) for n, (x, y) in enumerate(examples())
    ]
    assert_as_if_alone(mlp(), data=users, loader={"collate_fn": joined})
    assert_as_if_alone(mlp(), loader={"collate_fn": in_turns})
    loss = lambda m, rows, y: classify(m, torch.stack(rows), y)  # noqa: E731
    assert_as_if_alone(mlp(), loss, loader={"collate_fn": as_lists})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x - x.mean(0), y), "mixes or sorts"),
        (lambda x, y: (x, y, x.max()), "of several examples"),
        (lambda x, y: (x.numpy(), y), "ndarray"),
        (lambda x, y: (x, y.tolist()), "int"),
        (lambda x, y: (x, y, len(x)), "int"),
    ],
)
def test_a_collate_function_that_cannot_be_followed(change, message):
    collate = lambda items: change(*loading.default_collate(items))  # noqa: E731
    with pytest.raises(PrivacyError, match=message):
        next(iter(private(mlp(), loader={"collate_fn": collate})[2]))


def test_a_copy_is_an_ordinary_model_without_any_sum():
    (model, optimizer, loader), plain = private(mlp()), mlp()
    step(model, optimizer, next(iter(loader)))
    x, _ = loading.default_collate(examples())
    plain(x).sum().backward()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not any(torch.is_tensor(x) for p in twin.parameters() for x in vars(p).values())
        twin.zero_grad()
        twin(x).sum().backward()
        torch.testing.assert_close(twin[0].weight.grad, plain[0].weight.grad)


def test_the_check_ends_with_the_epoch():
    gc.collect()  # Other tests' batches.
    model, optimizer, loader = private(mlp(), examples(8), 4)
    for batch in loader:
        step(model, optimizer, batch)
        assert torch._C._len_torch_dispatch_stack() == 1
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()


def test_the_data_set_is_asked_for_one_example_at_a_time():
    class Scaled(list):
        def __getitems__(self, indices):
            x, y = loading.default_collate([self[n] for n in indices])
            return list(zip(x / x.abs().max(), y))

    wanted = expected(mlp(), data=[(x / x.abs().max(), y) for x, y in examples()])
    torch.testing.assert_close(released(mlp(), data=Scaled(examples())), wanted)


def test_a_subset_that_repeats_examples_is_refused():
    with pytest.raises(PrivacyError, match="repeats"):
        private(mlp(), loading.Subset(examples(), torch.tensor([0, 1, 1])))


def test_a_collate_function_that_fails_on_one_example_is_refused():
    loader = {"collate_fn": lambda batch: loading.default_collate(list(filter(None, batch)))}
    with pytest.raises(PrivacyError, match="an example alone"):
        released(mlp(), data=[*examples(), None], loader=loader)


def test_a_parameter_that_is_frozen_after_the_pass_is_not_updated_without_noise():
    model, optimizer, loader = private(mlp())
    classify(model, *next(iter(loader))).backward()
    model[0].requires_grad_(False)
    with pytest.raises(PrivacyError, match=r"'0\.weight' is frozen"):
        optimizer.step()


def test_an_update_inside_the_pass_is_refused():
    def update(p):
        p.data -= p.grad

    model = mlp()
    model[0].weight.register_post_accumulate_grad_hook(update)
    with pytest.raises(PrivacyError, match="post-accumulate"):
        released(model)
    assert model[0].weight.equal(mlp()[0].weight)


def test_an_account_that_is_loaded_before_make_private_gives_new_noise():
    def noise(engine):
        return released(mlp(), engine=engine, noise_multiplier=1.0, noise_generator=seeded(0))

    first, second, file = PrivacyEngine(), PrivacyEngine(), io.BytesIO()
    earlier = noise(first)
    first.save_checkpoint(path=file, module=mlp())
    second.load_checkpoint(path=io.BytesIO(file.getvalue()), module=mlp())
    assert not noise(second).allclose(earlier)
