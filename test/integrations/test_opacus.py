"""Private training against Opacus's own, and against per-sample gradients from plain autograd."""

import contextlib
import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bpext
from test import reference, zoo
from test.extensions.test_clipping import clipped
from test.zoo import Net

opacus = pytest.importorskip("opacus", minversion="1.6")
from opacus.utils.batch_memory_manager import BatchMemoryManager  # noqa: E402

from bpext.integrations.opacus import PrivacyEngine  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:Secure RNG"),
    pytest.mark.filterwarnings("ignore:Full backward hook"),
    pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning"),
]


def mlp(middle=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), middle or nn.LayerNorm(6), nn.Linear(6, 3)).double()


def data(count=7):
    torch.manual_seed(1)
    return torch.randn(count, 4).double(), torch.randint(3, (count,))


def private(model, engine=None, batch_size=8, **options):
    defaults = {"noise_multiplier": 0.0, "max_grad_norm": 0.5}
    return (engine or PrivacyEngine()).make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=DataLoader(TensorDataset(*data(32)), batch_size),
        **defaults | options,
    )


def train(engine, physical=None, passes=1, **options):
    noise = torch.Generator().manual_seed(2)
    model, optimizer, loader = private(
        mlp(), engine, noise_multiplier=1.0, noise_generator=noise, **options
    )
    if physical:
        loader = BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=physical, optimizer=optimizer
        ).__enter__()
    sizes = []
    for x, y in loader:
        sizes.append(len(x))
        F.cross_entropy(model(x), y, reduction=options.get("loss_reduction", "mean")).backward()
        if len(sizes) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [p.detach() for p in model.parameters()], engine.accountant.history, sizes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_reduction": "sum"},
        {"physical": 3},
        {"batch_size": 1},
        {"poisson_sampling": False, "passes": 2},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3, 0.1, 9.0, 0.2]},
    ],
    ids=str,
)
def test_the_weights_and_the_account_are_those_of_opacus(options):
    theirs, ours = (train(kind(), **options) for kind in (opacus.PrivacyEngine, PrivacyEngine))
    # Opacus adds 1e-6 to each norm.
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-5)
    assert ours[1:] == theirs[1:] and (0 in ours[2]) == (options.get("batch_size") == 1)


#: They mix the samples, hide which they are, or are called past their hooks.
REFUSED = re.compile(
    "bag_(sum|mean|closed|weighted)|(centred|sum)_over_batch|across_samples|mix|contrastive|adjacency|"
    "called_directly|time_major_in_last_step_out|positions_come_first|triangle_over_batch|"
    "later_output_in_an_order_of_its_own"
)
MODELS = [
    name
    for number, (name, case) in enumerate(zoo.CASES.items())
    if case.extend is bpext.extend and (number % 3 == 0 or REFUSED.search(name))
]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_clipped_or_refused_for_a_reason(name):
    case = zoo.CASES[name]
    torch.manual_seed(0)
    model = case.build().double()
    inputs = [x.double() if x.is_floating_point() else x for x in case.data(3, 5)]
    plain = copy.deepcopy(model)
    torch.manual_seed(1)
    is_mean = re.search("(features|tokens)_(loss|folded)|two_losses", name)
    terms = case.terms(plain, *inputs) * (3 if is_mean else 1)
    totals = clipped(reference.gradients_of_terms(plain, terms), 0.5)
    expected = {name: total / (8 if is_mean else 1) for name, total in totals.items()}

    def run():
        _, optimizer, _ = private(model, loss_reduction="mean" if is_mean else "sum")
        torch.manual_seed(1)
        (case.objective or case.terms)(model, *inputs).sum().backward()
        optimizer.step()

    if REFUSED.search(name):
        with pytest.raises(bpext.PrivacyError):
            run()
    else:
        run()
        reference.assert_results(model, {"grad": expected})


def test_a_step_without_a_pass_adds_noise_to_every_parameter():
    engine = PrivacyEngine()
    model, optimizer, _ = private(mlp(), engine, noise_multiplier=1.0)
    optimizer.step()
    assert all(p.grad.all() for p in model.parameters()) and len(engine.accountant) == 1


def test_the_norm_is_over_the_optimisers_parameters_as_they_are_now():
    model, (x, y) = mlp(), data()
    gradients = reference.gradients_of_terms(model, F.cross_entropy(model(x), y, reduction="none"))
    model[1].requires_grad_(False)
    _, optimizer, _ = private(model)
    del optimizer.param_groups[0]["params"][:2]
    optimizer.max_grad_norm = 0.25
    torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    expected = clipped({name: g for name, g in gradients.items() if name[0] == "2"}, 0.25)
    reference.assert_close(model[2].weight.grad, expected["2.weight"] / 8)


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def looped(out, y):
    return sum(F.cross_entropy(row, label).sqrt() for row, label in zip(out, y))


class Fused(torch.autograd.Function):
    """It hides `function` from the graph, as torch.compile does."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return None, torch.autograd.grad(ctx.function(x), x, grad)[0]


SOUND = {
    "mean": [
        lambda out, y: each(out, y).sum() / len(y),
        lambda out, y: 0.3 * each(out, y).mean() + F.mse_loss(out, out.detach() + 1) / 4,
        lambda out, y: F.cross_entropy(out, y, label_smoothing=0.1),
        lambda out, y: out.square().mean(0).sum(),
        lambda out, y: looped(out, y) * (1 / len(y)),
        lambda out, y: (each(out, y) / len(y)).sum(),
        lambda out, y: out.amax(1).mean() + out.topk(2)[0].mean() + out.sort()[0][:, 0].mean(),
        lambda out, y: (out[:, :1] - torch.arange(7)).square().mean(),
        lambda out, y: Fused.apply(lambda x: each(x, y), out).mean(),
    ],
    "sum": [lambda out, y: F.cross_entropy(out, y) * len(y), lambda out, y: looped(out, y) / 7],
}


@pytest.mark.parametrize(("reduction", "loss"), [(r, x) for r in SOUND for x in SOUND[r]])
def test_losses_that_keep_the_samples_apart(reduction, loss):
    model, (x, y) = mlp(), data()
    terms = [loss(model(x[n : n + 1]), y[n : n + 1]) for n in range(len(x))]
    expected = clipped(reference.gradients_of_terms(model, terms), 0.5)
    _, optimizer, _ = private(model, loss_reduction=reduction)
    for count in (5, 7):
        optimizer.zero_grad()
        loss(model(x[:count]), y[:count]).backward()
    reference.assert_results(model, {"grad": expected})


@pytest.mark.parametrize(
    ("reduction", "loss", "message"),
    [
        ("mean", lambda m, out, y: each(out, y).sum(), "not divided by the number"),
        ("mean", lambda m, out, y: F.cross_entropy(out, y, ignore_index=1), "padding"),
        ("mean", lambda m, out, y: F.cross_entropy(out, y, out.new_tensor([1, 2, 3.3])), "labels"),
        ("mean", lambda m, out, y: each(out, y)[y > 0].mean(), "padding"),
        ("mean", lambda m, out, y: each(out, y).mean().sqrt(), "Sqrt"),
        ("mean", lambda m, out, y: each(out, y).topk(2)[0].mean(), "Topk|padding"),
        ("mean", lambda m, out, y: (out.mean(0) * y.bincount(minlength=3)).sum(), "totals"),
        ("mean", lambda m, out, y: out.mean() / out.detach().std(), "divisor that varies"),
        ("mean", lambda m, out, y: (out[:, :1] - y).square().mean(), "pairs each sample"),
        ("mean", lambda m, out, y: Fused.apply(lambda x: x.norm(), out), "hides"),
        ("mean", lambda m, out, y: Fused.apply(torch.sqrt, each(out, y).mean()), "whole batch"),
        ("mean", lambda m, out, y: Fused.apply(lambda x: x @ x.T @ x, out).mean(), "hides"),
        ("sum", lambda m, out, y: each(out, y).topk(2)[0].sum(), "Topk"),
        ("sum", lambda m, out, y: out.amax(0).sum(), "Amax"),
        ("sum", lambda m, out, y: (each(out, y) / (y > 0).sum()).sum(), "divisor that varies"),
        ("sum", lambda m, out, y: each(out, y).sum() * (1 / len(y)), "divisor that varies"),
        ("sum", lambda m, out, y: out.norm(), "Norm"),
        ("sum", lambda m, out, y: each(out, y).max(), "Max"),
        ("sum", lambda m, out, y: each(out, y).mean(), "takes a mean"),
        ("sum", lambda m, out, y: each(out, y).sum() / len(y), "divisor that varies"),
        ("sum", lambda m, out, y: (out @ out.T).logsumexp(1).sum(), "reads other samples"),
        ("sum", lambda m, out, y: out.sum() + m[0].weight.square().sum(), "no sample.*'0.weight'"),
    ],
)
def test_losses_that_do_not(reduction, loss, message):
    (model, optimizer, _), (x, y) = private(mlp(), loss_reduction=reduction), data()
    with pytest.raises(bpext.PrivacyError, match=message):
        for count in (5, 7):
            optimizer.zero_grad()
            loss(model, model(x[:count]), y[:count]).backward()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x) - m.a(x).mean(0),
        lambda m, x: m.b(m.a(x).softmax(0)),
        lambda m, x: m.a(x) + m.b(x).mean(0),
        lambda m, x: m.a(x - x.mean(0)),
        lambda m, x: m.a(x + x.flip(0)),
        lambda m, x: m.a(x) + torch.arange(len(x))[:, None],
        lambda m, x: m.a(x) * len(x),
        lambda m, x: m.a(x / x.max()),
        lambda m, x: m.a(x / x[:, 0].min()),
        lambda m, x: m.a(x).sum(1).topk(2)[0].sum(),
        lambda m, x: m.b(m.a(x) / m.a(x).detach().std()),
        lambda m, x: m.a(F.batch_norm(x, None, None, training=True)),
        lambda m, x: m.b(F.batch_norm(m.a(x), None, None, training=True)),
        lambda m, x: m.core(m.a(x)[:, None])[0][:, 0],
    ],
)
def test_models_that_mix_the_samples(forward):
    model = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), core=nn.GRU(4, 4)).double()
    _, _optimizer, _ = private(model)
    with pytest.raises(bpext.PrivacyError, match="does not bound"):
        model(data()[0]).sin().mean().backward()


@pytest.mark.parametrize("towers", ["one", "two", "inside"])
def test_a_contrastive_loss_is_refused_although_it_is_marked(towers):
    def forward(m, x):
        a, b = m.a(x), (m.a if towers == "one" else m.b)(x.cos())
        return bpext.mark_samples((a @ b.T).logsumexp(1)).mean() if towers == "inside" else (a, b)

    model, _optimizer, _ = private(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)).double())
    out = model(data()[0])
    loss = (
        out if towers == "inside" else bpext.mark_samples((out[0] @ out[1].T).logsumexp(1)).mean()
    )
    with pytest.raises(bpext.PrivacyError, match="does not bound"):
        loss.backward()


@pytest.mark.parametrize("marks", [False, True])
def test_a_model_that_returns_only_its_loss(marks):
    def forward(m, x, mixes):
        losses = m.a(x - mixes * x.mean(0)).square().sum(1)
        return (bpext.mark_samples(losses) if marks else losses).mean()

    for mixes in (False, True):
        model, _optimizer, _ = private(Net(forward, a=nn.Linear(4, 4)).double())
        with pytest.raises(bpext.BpextError) if mixes else contextlib.nullcontext():
            model(data()[0], mixes).backward()


def test_a_single_layer_and_a_model_that_runs_only_once():
    model, _optimizer, _ = private(nn.Linear(4, 2).double())
    model(data()[0]).mean().backward()
    noise = iter([1.0])
    model, _optimizer, _ = private(Net(lambda m, x: m.a(x) * next(noise), a=mlp()))
    with pytest.warns(bpext.BpextWarning, match="could not be tried"):
        model(data()[0]).mean().backward()


@pytest.mark.parametrize("records", [False, True])
def test_a_buffer_may_count_the_steps_but_not_record_the_data(records):
    def forward(m, x):
        m.state += 1e-4 * x.mean(0) if records else 1
        return m.a(x)

    model = Net(forward, a=mlp())
    model.register_buffer("state", torch.ones(4).double())
    _, _optimizer, _ = private(model)
    with (
        pytest.raises(bpext.PrivacyError, match="'state'") if records else contextlib.nullcontext()
    ):
        model(data()[0]).mean().backward()
    assert records or model.state.eq(2).all()


@pytest.mark.parametrize("rows", [1, 2])
def test_an_empty_batch_may_be_marked(rows):
    def forward(m, x):
        return bpext.mark_samples(m.a(x.repeat_interleave(rows, 0)), 0, len(x))

    model, _optimizer, _ = private(Net(forward, a=mlp()))
    model(data(0)[0]).sin().mean().backward()
    assert not any(p.grad.any() for p in model.parameters())


def test_random_numbers_and_arguments_that_cannot_be_cut_are_no_mixing():
    noisy = Net(lambda m, x: m.a(x + torch.randn_like(x)), a=mlp())
    stateful = Net(lambda m, x, state: m.a(x + state[0]), a=mlp())
    listed = Net(lambda m, x, gains: m.a(x) * x.new_tensor(gains[: len(x)])[:, None], a=mlp())
    for model, *more in [noisy], [stateful, torch.randn(1, 7, 4)], [listed, [*range(1, 8)]]:
        _, _optimizer, _ = private(model)
        model(data()[0], *more).mean().backward()
        assert all(p.grad.any() for p in model.parameters())


def test_layers_that_read_the_whole_batch():
    layers = nn.BatchNorm1d(6), nn.InstanceNorm1d(6, track_running_stats=True)
    for layer in (*layers, nn.Embedding(3, 3, max_norm=1)):
        assert not PrivacyEngine().is_compatible(module=layer)
        with pytest.raises(bpext.PrivacyError, match="'1'"):
            private(mlp(layer))
    model, _optimizer, _ = private(mlp(nn.BatchNorm1d(6)).eval())
    model(data()[0]).mean().backward()
    with pytest.raises(bpext.PrivacyError, match="BatchNorm1d"):
        model.train()(data()[0])


@pytest.mark.parametrize(
    "meddle",
    [
        lambda m, x: m[0](x).sum().backward(),
        lambda m, x: m.forward(x).sum().backward(),
        lambda m, x: m[0].weight.square().sum().backward(),
        lambda m, x: m[0].weight.grad.add_(1),
    ],
)
def test_nothing_unclipped_reaches_a_step(meddle):
    (model, optimizer, _), x = private(mlp()), data()[0]
    model(x).mean().backward()
    meddle(model, x)
    with pytest.raises(bpext.PrivacyError, match="something else than clipped"):
        optimizer.step()


def test_passes_are_counted():
    (model, optimizer, _), x = private(mlp()), data()[0]
    for clear in (model.zero_grad, lambda: model.zero_grad(False), optimizer.step):
        model(x).mean().backward()
        with pytest.raises(bpext.PrivacyError, match="BatchMemoryManager"):
            model(x).mean().backward()
        clear()
    with pytest.raises(bpext.PrivacyError, match="zero_grad"):
        model(x).mean().backward()
    model, optimizer, _ = private(mlp(), poisson_sampling=False)
    (loss := model(x).mean()).backward(retain_graph=True)
    with pytest.raises(bpext.PrivacyError, match="twice"):
        loss.backward()


def test_a_scaler_is_refused():
    (model, optimizer, _), scaler = private(mlp().float()), torch.amp.GradScaler("cpu")
    scaler.scale(model(data()[0].float()).mean()).backward()
    with pytest.raises(bpext.PrivacyError, match="GradScaler"):
        scaler.step(optimizer)


def test_a_copy_is_an_ordinary_model():
    (model, _optimizer, _), x, plain = private(mlp()), data()[0], mlp()
    plain(x).sum().backward()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(x).sum().backward()
        reference.assert_close(twin[0].weight.grad, plain[0].weight.grad)
