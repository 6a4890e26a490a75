"""`accumulate` with second-order extensions, against one pass over all the data."""

import copy

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend, extensions
from bpext.extensions import KFAC, KFLR, KFRA, ClippedGrad, ModuleExtension, SqrtGGNExact
from bpext.study import accumulate, remove_scale
from test import reference
from test.study.test_accumulate import (
    PROBLEMS,
    C,
    D,
    N,
    T,
    classification,
    masked_tokens,
    randn,
    routed,
    split,
    untouched,
)

EXACT = "DiagGGNExact BatchDiagGGNExact DiagHessian BatchDiagHessian SqrtGGNExact KFLR"
SAMPLED = "DiagGGNMC BatchDiagGGNMC SqrtGGNMC KFAC"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def made(names):
    return [getattr(extensions, name)() for name in names.split()]


def single_pass(model, loss, x, y, active):
    twin, loss = extend(copy.deepcopy(model)), extend(copy.deepcopy(loss))
    with backpack(*active):
        loss(twin(x), y).backward()
    return twin


def assert_same_results(model, twin, active):
    for field in (extension.savefield for extension in active):
        assert any(hasattr(parameter, field) for parameter in twin.parameters())
        for (name, ours), theirs in zip(model.named_parameters(), twin.parameters()):
            found, expected = getattr(ours, field, []), getattr(theirs, field, [])
            if isinstance(expected, torch.Tensor):
                found, expected = [found], [expected]
            for a, b in zip(found, expected, strict=True):
                assert a.layout == b.layout
                reference.assert_close(a, b.to_dense(), f"{name}.{field}")


def check(model, loss, x, y, active):
    twin = single_pass(model, loss, x, y, active)
    accumulate(model, loss, split(x, y), *active)
    assert_same_results(model, twin, active)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "problem", ["cross entropy", "masked", "weights", "batch of weight 0", "soft", "mse", "bce"]
)
def test_equals_one_pass(problem, reduction):
    loss, model, x, y = PROBLEMS[problem](reduction)
    check(model, loss, x, y, made(EXACT))


def test_equals_one_pass_when_the_total_is_counted_first():
    model, x, y = masked_tokens()
    check(model, nn.CrossEntropyLoss(), x, y, [*made(EXACT), ClippedGrad(0.1)])


def test_hessian_diagonal_equals_that_of_autograd():
    (model, x, y), loss = masked_tokens(), nn.CrossEntropyLoss()
    hessian = torch.autograd.functional.hessian(
        lambda bias: loss(torch.func.functional_call(model, {"0.bias": bias}, x), y), model[0].bias
    )
    accumulate(model, loss, split(x, y), extensions.DiagHessian())
    reference.assert_close(model[0].bias.diag_h, hessian.diag())


def test_parameters_that_miss_some_batches():
    model, x, y = routed()
    check(model, nn.CrossEntropyLoss(), x, y, made(EXACT.removesuffix("KFLR")))


class Gathered(nn.Module):
    """Only samples with a first feature of 1 pass through the expert."""

    def __init__(self):
        super().__init__()
        self.common, self.expert = nn.Linear(D, C).double(), nn.Linear(D, C).double()

    def forward(self, x):
        (rows,) = torch.where(x[:, 0] == 1)
        outputs = self.common(x)
        return outputs.index_add(0, rows, self.expert(x[rows])) if len(rows) else outputs


@pytest.mark.parametrize("approximation", [None, "expand", "reduce"])
def test_factors_of_a_layer_that_some_samples_skip(approximation):
    _, x, y = routed()
    check(Gathered(), nn.CrossEntropyLoss(), x, y, [KFLR(approximation)])


class TokenExpert(nn.Module):
    """Only the tokens with a positive first feature pass through the layer."""

    def __init__(self, layer, prepare=lambda tokens: tokens):
        super().__init__()
        self.layer, self.prepare = layer.double(), prepare

    def forward(self, x):
        tokens = x.flatten(0, 1)
        (rows,) = torch.where(tokens[:, 0] > 0)
        outputs = x.new_zeros(len(tokens), C).index_add(
            0, rows, self.layer(self.prepare(tokens[rows]))
        )
        return outputs.unflatten(0, x.shape[:2]).sum(1)


@pytest.mark.parametrize("approximation", ["expand", "reduce"])
def test_factors_of_an_expert_average_over_its_real_rows(approximation):
    model, x, y = TokenExpert(nn.Linear(D, C)), randn(N, T, D), torch.randint(C, (N,))
    check(model, nn.CrossEntropyLoss(), x, y, [KFLR(approximation)])
    chosen = x[..., :1] > 0
    means = (x * chosen).sum(1) / chosen.sum(1).clamp(min=1)
    rows = x[chosen[..., 0]] if approximation == "expand" else means
    reference.assert_close(model.layer.weight.kflr[1], rows.T @ rows / len(rows))


@pytest.mark.parametrize("approximation", ["expand", "reduce"])
@pytest.mark.parametrize("kind", ["embedding", "convolution"])
def test_factors_of_other_experts_do_not_count_padding(kind, approximation):
    if kind == "embedding":
        model = TokenExpert(nn.Embedding(9, C), lambda tokens: tokens[:, 0].long())
    else:
        layer = nn.Sequential(nn.Conv1d(1, C, D - 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())
        model = TokenExpert(layer, lambda tokens: tokens[:, None])
    check(
        model, nn.CrossEntropyLoss(), randn(N, T, D), torch.randint(C, (N,)), [KFLR(approximation)]
    )


@pytest.mark.parametrize("approximation", [None, "expand", "reduce"])
def test_factors_of_shared_weights_and_sparse_factors(approximation):
    model = nn.Sequential(
        *(nn.Embedding(9, D), nn.LayerNorm(D), nn.Linear(D, D), nn.Tanh()),
        *(nn.Conv1d(T, 2, 2), nn.Flatten(), nn.Linear(4, C)),
    ).double()
    x, y = torch.randint(9, (N, T)), torch.randint(C, (N,))
    check(model, nn.CrossEntropyLoss(), x, y, [KFLR(approximation)])


def test_sampled_results_merge_the_draws_of_each_batch():
    (model, x, y), total = classification(), nn.CrossEntropyLoss(reduction="sum")
    torch.manual_seed(1)
    twins = [single_pass(model, total, *batch, made(SAMPLED)) for batch in split(x, y)]
    weights = [twin[0].weight for twin in twins]
    torch.manual_seed(1)
    accumulate(model, nn.CrossEntropyLoss(), split(x, y), *made(SAMPLED))
    found = model[0].weight
    for result, expected in (
        (found.diag_ggn_mc, sum(w.diag_ggn_mc for w in weights) / N),
        (found.diag_ggn_mc_batch, torch.cat([w.diag_ggn_mc_batch for w in weights]) / N),
        (found.sqrt_ggn_mc, torch.cat([w.sqrt_ggn_mc for w in weights], 1) / N**0.5),
        (found.kfac[0], sum(w.kfac[0] for w in weights) / N),
        (found.kfac[1], x.T @ x / N),
    ):
        reference.assert_close(result, expected)


def test_square_roots_of_different_lengths_multiply_to_the_whole_matrix():
    model, loss = nn.Conv1d(D, C, 1).double(), nn.CrossEntropyLoss()
    x, y = randn(4, D, T), torch.randint(C, (4, T))
    y[:3, 2:] = -100
    whole = single_pass(model, loss, x, y, [SqrtGGNExact()]).weight.sqrt_ggn_exact
    accumulate(model, loss, [(x[:3, :, :2], y[:3, :2]), (x[3:], y[3:])], SqrtGGNExact())
    found, whole = (r.flatten(2).transpose(0, 1) for r in (model.weight.sqrt_ggn_exact, whole))
    reference.assert_close(found.mT @ found, whole.mT @ whole)


def test_a_loss_scale_is_removed_from_curvature():
    (model, x, y), loss, active = classification(), nn.CrossEntropyLoss(), made(EXACT + " KFRA")
    twin = single_pass(model, loss, x, y, active)
    with backpack(*active):
        (1024 * extend(loss)(extend(model)(x), y)).backward()
    remove_scale(model, *active, scale=1024)
    assert_same_results(model, twin, active)


@pytest.mark.parametrize(
    ("extension", "message"),
    [
        (KFRA(), "KFRA.*Use KFLR"),
        (SqrtGGNExact(subsampling=[0]), "subsampling"),
        *((product, "no merge rule") for product in made("HMP GGNMP PCHMP")),
    ],
)
def test_refused_before_any_work(extension, message):
    with pytest.raises(bpext.UnsupportedError, match=message):
        accumulate(classification()[0], nn.CrossEntropyLoss(), untouched(), extension)


def test_factors_that_change_their_kind_are_refused():
    class Repeating(nn.Conv1d):
        def forward(self, x):
            return super().forward(super().forward(x) if len(x) > 2 else x)

    _, x, _ = masked_tokens()
    with pytest.raises(bpext.UnsupportedError, match="differ in kind"):
        accumulate(Repeating(D, D, 1).double(), nn.MSELoss(), split(x, x), KFAC())


def test_a_plain_list_from_a_users_rule_is_refused():
    class Rule(ModuleExtension):
        def weight(self, ext, module, g_inp, g_out, columns):
            return [torch.eye(C), torch.eye(D)]

    (_, x, y), extension = classification(), KFLR()
    extension.set_module_extension(nn.Linear, Rule(["weight"]), overwrite=True)
    model = nn.Linear(D, C, bias=False).double()
    with pytest.raises(bpext.RuleError, match="as_mean"):
        accumulate(model, nn.CrossEntropyLoss(), split(x, y), extension)
