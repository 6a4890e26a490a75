"""`accumulate` against one pass of plain autograd over all the data."""

import copy
import functools
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import bpext
from bpext import backpack, extend
from bpext.extensions import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    ClippedGrad,
    GradientStatistic,
    MergeRule,
    SumGradSquared,
    Summed,
    Variance,
)
from bpext.study import accumulate, batches
from test import reference

SIZES = [3, 1, 5, 2]
N, D, C, T = sum(SIZES), 3, 4, 5
CLASS_WEIGHTS = torch.tensor([0.5, 0.0, 2.0, 1.3], dtype=torch.float64)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def first_order():
    return BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance()


def mlp():
    return nn.Sequential(nn.Linear(D, 5), nn.Tanh(), nn.Linear(5, C)).double()


def tagger():
    return nn.Sequential(nn.Conv1d(D, 5, 3, padding=1), nn.Tanh(), nn.Conv1d(5, C, 1)).double()


def split(x, y, sizes=SIZES):
    return list(zip(x.split(sizes), y.split(sizes)))


def classification():
    return mlp(), randn(N, D), torch.randint(C, (N,))


def masked_tokens(ignored=-100):
    """The second batch is wholly masked."""
    y = torch.randint(C, (N, T)).masked_fill(torch.rand(N, T) < 0.4, ignored)
    y[SIZES[0]] = ignored
    return tagger(), randn(N, D, T), y


def one_pass(model, loss, x, y, max_norm=None):
    """The expected attributes and loss, by plain autograd."""
    twin = copy.deepcopy(model)
    outputs = twin(x)
    value = loss(outputs, y)
    gradients = reference.per_sample_gradients(twin, outputs, value)
    expected = reference.statistics(gradients)
    expected["grad"] = {name: g.sum(0) for name, g in gradients.items()}
    if max_norm is not None:
        factors = (max_norm / sum(expected["batch_l2"].values()).sqrt()).clamp(max=1)
        assert (factors < 1).any() and (factors == 1).any()
        expected["clipped_grad"] = {n: torch.tensordot(factors, g, 1) for n, g in gradients.items()}
    return expected, value.detach()


def middle_norm(model, loss, x, y):
    return 1.01 * sum(one_pass(model, loss, x, y)[0]["batch_l2"].values()).median().sqrt().item()


def check(model, loss, x, y, clip=False, **options):
    max_norm = middle_norm(model, loss, x, y) if clip else None
    expected, value = one_pass(model, loss, x, y, max_norm)
    extensions = [*first_order(), *([ClippedGrad(max_norm)] if clip else [])]
    found = accumulate(extend(model), loss, split(x, y), *extensions, **options)
    reference.assert_results(model, expected)
    reference.assert_close(found, value)


def snapshot(model):
    return [(p.grad, dict(vars(p))) for p in model.parameters()]


def assert_unchanged(model, before):
    for p, (grad, attributes) in zip(model.parameters(), before):
        assert p.grad is grad
        assert vars(p).keys() == attributes.keys()
        assert all(vars(p)[key] is value for key, value in attributes.items())


def untouched():
    pytest.fail("a batch was read")
    yield


class LogProbabilities(nn.Sequential):
    def forward(self, x):
        return super().forward(x).log_softmax(1)


def _signs():
    return randn(N, C).sign()


def _soft(*extra):
    return randn(N, C, *extra).softmax(1)


PROBLEMS = {
    "cross entropy": lambda r: (nn.CrossEntropyLoss(reduction=r), *classification()),
    "masked": lambda r: (nn.CrossEntropyLoss(reduction=r), *masked_tokens()),
    "masked class": lambda r: (nn.CrossEntropyLoss(reduction=r, ignore_index=2), *masked_tokens(2)),
    "weights": lambda r: (nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=r), *masked_tokens()),
    "batch of weight 0": lambda r: (
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=r, label_smoothing=0.2),
        *masked_tokens(1),
    ),
    "soft": lambda r: (
        nn.CrossEntropyLoss(CLASS_WEIGHTS, reduction=r),
        *(tagger(), randn(N, D, T), _soft(T)),
    ),
    "nll": lambda r: (nn.NLLLoss(CLASS_WEIGHTS, reduction=r), *masked_tokens()),
    "mse": lambda r: (nn.MSELoss(reduction=r), tagger(), randn(N, D, T), randn(N, C, T)),
    "huber": lambda r: (nn.HuberLoss(reduction=r), mlp(), randn(N, D), randn(N, C)),
    "bce": lambda r: (
        nn.BCEWithLogitsLoss(CLASS_WEIGHTS, reduction=r),
        *(mlp(), randn(N, D), _soft()),
    ),
    "soft margin": lambda r: (nn.SoftMarginLoss(reduction=r), mlp(), randn(N, D), _signs()),
    "multi margin": lambda r: (
        nn.MultiMarginLoss(weight=CLASS_WEIGHTS, reduction=r),
        *classification(),
    ),
    "multi label": lambda r: (
        nn.MultiLabelSoftMarginLoss(reduction=r),
        *(mlp(), randn(N, D), _signs().relu()),
    ),
    "divergence": lambda r: (
        nn.KLDivLoss(reduction="batchmean" if r == "mean" else r),
        *(LogProbabilities(*tagger()), randn(N, D, T), _soft(T)),
    ),
}


@pytest.mark.parametrize("clip", [False, True], ids=["one reading", "with ClippedGrad"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_equals_one_pass(problem, reduction, clip):
    loss, model, x, y = PROBLEMS[problem](reduction)
    check(model, loss, x, y, clip)


def masked_mean(outputs, y):
    return F.cross_entropy(outputs, y, reduction="none").sum() / (y >= 0).sum()


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    ("loss", "normalizer"),
    [
        (masked_mean, lambda x, y: (y >= 0).sum()),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum"), "sum"),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y), "samples"),
    ],
    ids=["tokens", "sum", "samples"],
)
def test_own_loss_with_its_normalizer(loss, normalizer, clip):
    model, x, y = masked_tokens()
    check(model, loss, x, y, clip, normalizer=normalizer)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"weight": CLASS_WEIGHTS, "label_smoothing": 0.1}]
)
def test_functional_cross_entropy_needs_no_normalizer(options):
    model, x, y = masked_tokens()
    loss = functools.partial(F.cross_entropy, **options) if options else F.cross_entropy
    check(model, loss, x, y)


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        functools.partial(F.huber_loss, delta=0.3),
        F.binary_cross_entropy_with_logits,
        F.poisson_nll_loss,
        F.soft_margin_loss,
        F.multilabel_soft_margin_loss,
        functools.partial(F.kl_div, reduction="batchmean"),
    ],
)
def test_other_functional_losses_need_no_normalizer(loss):
    check(mlp(), loss, randn(N, D), randn(N, C).sigmoid())


def test_functional_loss_gives_curvature():
    model, x, y = masked_tokens()
    twin, loss = extend(copy.deepcopy(model)), extend(nn.CrossEntropyLoss())
    with backpack(bpext.extensions.DiagGGNExact()):
        loss(twin(x), y).backward()
    accumulate(model, F.cross_entropy, split(x, y), bpext.extensions.DiagGGNExact())
    for found, expected in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(found.diag_ggn_exact, expected.diag_ggn_exact)


def test_sequences_of_different_lengths_equal_one_padded_batch():
    model = nn.Sequential(nn.Conv1d(D, 5, 1), nn.Tanh(), nn.Conv1d(5, C, 1)).double()
    x, y, loss = randn(4, D, T), torch.randint(C, (4, T)), nn.CrossEntropyLoss()
    y[:3, 2:] = -100
    expected, _ = one_pass(model, loss, x, y)
    accumulate(model, loss, [(x[:3, :, :2], y[:3, :2]), (x[3:], y[3:])], *first_order())
    reference.assert_results(model, expected)


class Routed(nn.Module):
    """The first feature names each sample's expert. An expert without samples is not called."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(D, C).double() for _ in range(4))

    def forward(self, x):
        chosen = [(x[:, :1] == index, expert) for index, expert in enumerate(self.experts)]
        return sum(mask * expert(x) for mask, expert in chosen if mask.any())


def routed():
    """Expert 0 misses the last batches, 1 the first, 2 one in between, and 3 all."""
    x = randn(N, D)
    x[:, 0] = torch.tensor([0, 2, 0, 0, 1, 2, 1, 1, 2, 1, 2])
    return Routed(), x, torch.randint(C, (N,))


@pytest.mark.parametrize("clip", [False, True])
def test_parameters_that_miss_some_batches(clip):
    model, x, y = routed()
    unused = model.experts[3].weight
    unused.grad, unused.variance = torch.ones_like(unused), torch.ones_like(unused)
    check(model, nn.CrossEntropyLoss(), x, y, clip)
    assert unused.grad is None and not hasattr(unused, "variance")


def test_earlier_gradients_are_replaced_and_frozen_parameters_get_nothing():
    model, x, y = classification()
    model[0].bias.requires_grad_(False)
    model(x).sum().backward()
    check(model, nn.CrossEntropyLoss(), x, y)


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_gradients_keep_their_layout(sparse):
    model = nn.Sequential(nn.Embedding(9, D, sparse=sparse), nn.Flatten(), nn.Linear(D * T, C))
    x, y = torch.randint(9, (N, T)), torch.randint(C, (N,))
    check(model.double(), nn.CrossEntropyLoss(), x, y)
    assert model[0].weight.grad.is_sparse == sparse


def test_gradient_has_the_strides_of_its_parameter():
    model = nn.Sequential(nn.Conv2d(D, C, 2), nn.Flatten()).double()
    model.to(memory_format=torch.channels_last)
    check(model, nn.CrossEntropyLoss(), randn(N, D, 2, 2), torch.randint(C, (N,)))
    assert model[0].weight.grad.stride() == model[0].weight.stride()


def test_samples_along_the_second_axis():
    model, x, y = mlp(), randn(T, N, D), randn(T, N, C)
    twin = copy.deepcopy(model)
    out = twin(x)
    gradients = reference.per_sample_gradients(twin, out, F.mse_loss(out, y), batch_dim=1)
    data = zip(x.split(SIZES, 1), y.split(SIZES, 1))
    accumulate(extend(model, batch_dim=1), nn.MSELoss(), data, *first_order())
    reference.assert_first_order(model, gradients)


def test_a_penalty_is_in_grad_once_and_does_not_disturb_the_variance():
    model, x, y = classification()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    expected["grad"]["0.weight"] += 2 * model[0].weight.detach()

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + model[0].weight.square().sum()

    with pytest.warns(bpext.OutsideGradientWarning):
        accumulate(model, loss, split(x, y), *first_order(), normalizer="samples")
    reference.assert_results(model, expected)


def test_parameters_of_the_loss_get_their_gradient():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs * self.heat, targets)

    (model, x, y), loss = classification(), Tempered()
    (expected,) = torch.autograd.grad(loss(model(x), y), loss.heat)
    check(model, loss, x, y, normalizer="samples")
    reference.assert_close(loss.heat.grad, expected)


def test_variance_keeps_its_digits_under_a_large_mean():
    model = nn.Linear(D, 1, bias=False)
    x = 1024 + torch.randint(-8, 9, (256, D)) / 8
    data = split(x, torch.zeros(256), [32] * 8)
    accumulate(model, lambda out, _: out.sum(), data, Variance(), normalizer="sum")
    reference.assert_close(model.weight.variance[0], x.double().var(0, correction=0))


def test_half_precision_is_merged_in_float32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    data = [(torch.ones(1, 1).bfloat16(), torch.zeros(1))] * 320
    accumulate(model, lambda out, _: out.sum(), data, SumGradSquared(), normalizer="sum")
    # A running sum in bfloat16 stops at 256.
    for result in (model.weight.grad, model.weight.sum_grad_squared):
        assert result.dtype == torch.bfloat16 and result.item() == 320


def test_memory_is_flat_in_the_number_of_batches():
    model, x, y = classification()
    counts = []

    def data():
        for index in range(12):
            if index in (3, 11):
                counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
            yield x, y

    gc.collect()
    gc.disable()
    try:
        accumulate(model, nn.CrossEntropyLoss(), data(), Variance(), SumGradSquared())
    finally:
        gc.enable()
    assert counts[1] == counts[0]


# Formats


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y)


@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=4),
        lambda x, y: DataLoader(Stream(x, y), batch_size=4),
        lambda x, y: iter(split(x, y, [0, 6, 0, 5])),
        lambda x, y: [((a,), b) for a, b in split(x, y)],
        lambda x, y: [({"input": a}, b) for a, b in split(x, y)],
    ],
    ids=["loader", "loader without length", "empty batches", "positional", "keywords"],
)
def test_sources_of_batches(make):
    model, x, y = classification()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    with torch.no_grad():
        accumulate(model, nn.CrossEntropyLoss(), make(x, y), *first_order())
    reference.assert_results(model, expected)
    assert not any(module._forward_hooks for module in model.modules())


def test_unpack_and_forward_adapt_a_language_model():
    model, x, y = masked_tokens()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    accumulate(
        model,
        nn.CrossEntropyLoss(),
        [{"text": a, "labels": b} for a, b in split(x, y)],
        *first_order(),
        unpack=lambda batch: (batch["text"], batch["labels"].flatten()),
        forward=lambda model, text: model(text).mT.flatten(0, 1),
    )
    reference.assert_results(model, expected)


def test_without_extensions_only_grad_is_set():
    model, x, y = masked_tokens()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    accumulate(model, nn.CrossEntropyLoss(), split(x, y))
    reference.assert_results(model, {"grad": expected["grad"]})


def test_progress_bar(monkeypatch, capsys):
    model, x, y = classification()
    monkeypatch.setattr(batches, "BAR_DELAY", 0)
    accumulate(model, nn.CrossEntropyLoss(), split(x, y))
    assert "4/4" in capsys.readouterr().err
    accumulate(model, nn.CrossEntropyLoss(), split(x, y), progress=False)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    accumulate(model, nn.CrossEntropyLoss(), split(x, y))
    assert not capsys.readouterr().err


# Users' extensions


class Cubes(GradientStatistic):
    def __init__(self):
        super().__init__("cubes")

    def evaluate(self, gradients):
        return gradients.dense().pow(3).sum(0)

    def merge_rule(self):
        return Summed(power=3)


class SampleMean(MergeRule):
    def merge(self, parts):
        return sum(result * samples for result, samples in parts) / sum(p.samples for p in parts)


class MeanMagnitude(GradientStatistic):
    def __init__(self):
        super().__init__("magnitude")

    def evaluate(self, gradients):
        return gradients.dense().abs().mean(0)

    def merge_rule(self):
        return SampleMean(power=1)


def test_users_extensions_merge_by_their_own_rules():
    model, x, y = routed()
    gradients = one_pass(model, nn.CrossEntropyLoss(), x, y)[0]["grad_batch"]
    accumulate(model, nn.CrossEntropyLoss(), split(x, y), Cubes(), MeanMagnitude())
    expected = {
        "cubes": {name: g.pow(3).sum(0) for name, g in gradients.items()},
        "magnitude": {name: g.abs().mean(0) for name, g in gradients.items()},
    }
    reference.assert_results(model, expected)


class Norms(BatchL2Grad):
    def evaluate(self, gradients):
        return super().evaluate(gradients).sqrt()


class Doubled(nn.CrossEntropyLoss):
    def forward(self, outputs, targets):
        return super().forward(outputs, targets) * len(targets)


# Refusals and failures


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        ([BatchDotGrad()], "BatchDotGrad.*different batches"),
        ([BatchGrad(subsampling=[0])], "subsampling"),
        ([Norms()], "Norms has no merge rule"),
        ([ClippedGrad(1), ClippedGrad(2)], "Several extensions write"),
        ([Variance], "parentheses"),
        ([ClippedGrad(1)], "read twice.*iterator"),
    ],
)
def test_extensions_are_refused_before_any_work(extensions, message):
    with pytest.raises((bpext.BpextError, ValueError), match=message):
        accumulate(mlp(), nn.CrossEntropyLoss(), untouched(), *extensions)


@pytest.mark.parametrize(
    ("loss", "normalizer", "message"),
    [
        (F.cosine_similarity, None, "how cosine_similarity reduces.*normalizer"),
        (functools.partial(F.mse_loss, weight=torch.ones(C)), None, "how partial reduces"),
        (functools.partial(F.mse_loss, reduction="none"), None, "no gradient"),
        (Doubled(), None, "how Doubled reduces"),
        (nn.MSELoss(reduction="none"), None, 'reduction="none"'),
        (nn.MSELoss(), "sum", "Leave `normalizer` out"),
        (F.cross_entropy, "mean", "normalizer cannot be 'mean'"),
        (nn.MSELoss, None, "loss must be"),
    ],
)
def test_losses_are_refused_before_any_work(loss, normalizer, message):
    with pytest.raises((bpext.UsageError, ValueError, TypeError), match=message):
        accumulate(mlp(), loss, untouched(), Variance(), normalizer=normalizer)


X, Y = torch.ones(2, D).double(), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("loss", "data", "options", "message"),
    [
        (nn.CrossEntropyLoss(), [], {}, "no samples"),
        (nn.CrossEntropyLoss(), [(X[:0], Y[:0])], {}, "no samples"),
        (nn.CrossEntropyLoss(), [(X, Y * 0 - 100)], {}, "Every target is masked"),
        (nn.CrossEntropyLoss(), [(X, Y), (X, Y, Y)], {}, "tuple of length 3.*unpack"),
        (nn.CrossEntropyLoss(), (X, Y), {}, "is a Tensor.*unpack"),
        (nn.CrossEntropyLoss(), [(X, Y)], {"group": "world"}, "process group"),
        (nn.MSELoss(), [(X, X[:, :1])], {}, "broadcast"),
        (lambda out, y: out.sum(1), [(X, Y)], {"normalizer": "sum"}, "one number"),
        (lambda out, y: out.sum().detach(), [(X, Y)], {"normalizer": "sum"}, "no trainable"),
        (F.cross_entropy, [(X, Y)], {"normalizer": lambda x, y: -1}, "not negative"),
    ],
)
def test_bad_data_leaves_no_result(loss, data, options, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises((bpext.UsageError, ValueError), match=message):
        accumulate(model, loss, data, Variance(), **options)
    assert_unchanged(model, before)


@pytest.mark.parametrize("where", ["data", "forward", "backward"])
def test_an_interrupted_run_leaves_what_was_there(where):
    model, x, y = classification()
    expected, _ = one_pass(model, nn.CrossEntropyLoss(), x, y)
    with backpack(Variance()):
        extend(model)(x).sum().backward()
    before, countdown, extensions = snapshot(model), [None] * 2, first_order()

    def tick(place):
        if place == where and not countdown:
            raise KeyboardInterrupt
        if place == where:
            countdown.pop()

    def unpack(batch):
        tick("data")
        return batch

    with (
        model[1].register_forward_hook(lambda *_: tick("forward")),
        model[0].bias.register_hook(lambda _: tick("backward")),
        pytest.raises(KeyboardInterrupt),
    ):
        accumulate(model, nn.CrossEntropyLoss(), split(x, y), *extensions, unpack=unpack)
    assert_unchanged(model, before)
    accumulate(model, nn.CrossEntropyLoss(), split(x, y), *extensions)
    reference.assert_results(model, expected)


def test_clipping_under_a_mean_reads_a_shuffled_loader_alike_twice():
    model, x, y = masked_tokens()
    loader, loss = DataLoader(TensorDataset(x, y), 4, True, drop_last=True), nn.CrossEntropyLoss()
    torch.manual_seed(1)
    x, y = map(torch.cat, zip(*loader))
    max_norm = middle_norm(model, loss, x, y)
    expected, _ = one_pass(model, loss, x, y, max_norm)
    torch.manual_seed(1)
    accumulate(model, loss, loader, ClippedGrad(max_norm), *first_order())
    reference.assert_results(model, expected)


def test_clipping_under_a_mean_notices_batches_that_change():
    class Shrinking(list):
        def __iter__(self):
            self.pop()
            return super().__iter__()

    model, x, y = classification()
    with pytest.raises(bpext.UsageError, match="first had 9 terms and the second 4"):
        accumulate(model, nn.CrossEntropyLoss(), Shrinking(split(x, y)), ClippedGrad(1))


def test_batch_statistics_draw_a_warning_and_running_ones_are_exact():
    model, x, y = classification()
    model.insert(1, nn.BatchNorm1d(5).double())
    with pytest.warns(bpext.BatchNormWarning, match="depend on the batching"):
        accumulate(model, nn.CrossEntropyLoss(), split(x, y, [6, 5]))
    check(model.eval(), nn.CrossEntropyLoss(), x, y)
