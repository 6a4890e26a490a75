"""`BatchDotGrad` and `ClippedGrad` against per-sample gradients from plain autograd."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext.extensions import BatchDotGrad, BatchGrad, ClippedGrad
from test import reference, zoo


def norms_of(gradients):
    return torch.cat([g.reshape(len(g), -1) for g in gradients.values()], 1).norm(dim=1)


def expected_results(gradients, max_norm):
    factors = (max_norm / norms_of(gradients)).clamp(max=1)
    rows = {name: g.reshape(len(g), -1) for name, g in gradients.items()}
    return {
        "batch_dot": {name: g @ g.T for name, g in rows.items()},
        "clipped_grad": {name: torch.tensordot(factors, g, 1) for name, g in gradients.items()},
        "grad": {name: g.sum(0) for name, g in gradients.items()},
    }


def compare(case, samples, length, groups, dtype=torch.float64):
    """Run each group of attributes in a pass of its own, clipping about half of the samples."""
    torch.manual_seed(0)
    model, inputs = case.build(), case.data(samples, length)
    plain, model = reference.double_copy(model), copy.deepcopy(model).to(dtype)
    case.extend(model)

    def run(function, module, dtype):
        torch.manual_seed(1)
        return function(module, *(x.to(dtype) if x.is_floating_point() else x for x in inputs))

    gradients = reference.gradients_of_terms(plain, run(case.terms, plain, torch.float64))
    max_norm = 0.99 * norms_of(gradients).mean().item()
    expected = expected_results(gradients, max_norm)
    extensions = {"batch_dot": BatchDotGrad(), "clipped_grad": ClippedGrad(max_norm)}
    for group in groups:
        model.zero_grad()
        loss = run(case.objective or case.terms, model, dtype).sum()
        with warnings.catch_warnings(), backpack(*(extensions[field] for field in group)):
            warnings.simplefilter("ignore", bpext.SlowPathWarning)
            loss.backward()
        reference.assert_results(model, {field: expected[field] for field in (*group, "grad")})


BOTH = [("batch_dot", "clipped_grad")]


@pytest.mark.parametrize("name", zoo.CASES)
def test_exact_on_every_model(name):
    compare(zoo.CASES[name], zoo.WIDTH, zoo.WIDTH, [("batch_dot",), ("clipped_grad",)])
    compare(zoo.CASES[name], 3, 5, BOTH)


def tied():
    model = nn.Sequential(nn.Embedding(40, 30, padding_idx=0), nn.Tanh(), nn.Linear(30, 40))
    model[2].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.2)
    return model


def twice():
    layer = nn.Linear(24, 24)
    return nn.Sequential(layer, nn.Tanh(), layer)


WIDE = {
    "linear": zoo.Case(lambda: nn.Linear(24, 32), lambda n, t: (torch.randn(n, t, 24),)),
    "called twice": zoo.Case(twice, lambda n, t: (torch.randn(n, t, 24),)),
    "grouped convolution": zoo.Case(
        lambda: nn.Conv1d(32, 48, 3, padding=1, groups=2), lambda n, t: (torch.randn(n, 32, t),)
    ),
    "transposed convolution": zoo.Case(
        lambda: nn.ConvTranspose1d(16, 24, 3, 2), lambda n, t: (torch.randn(n, 16, t),)
    ),
    "embedding": zoo.Case(lambda: nn.Embedding(7, 30, padding_idx=0), zoo.tokens),
    "tied embedding": zoo.Case(tied, zoo.tokens),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(("samples", "length"), [(1, 1), (5, 1), (3, 2), (2, 40)])
@pytest.mark.parametrize("name", WIDE)
def test_exact_whether_gram_matrices_or_explicit_gradients_are_cheaper(
    name, samples, length, dtype
):
    compare(WIDE[name], samples, length, [("batch_dot",), ("clipped_grad",), *BOTH], dtype)


def clipped(rows, max_norm):
    """`clipped_grad` of a model whose per-sample gradients are `rows`."""
    model = extend(nn.Linear(rows.shape[1], 1, bias=False, dtype=rows.dtype))
    with backpack(ClippedGrad(max_norm)):
        model(rows).sum().backward()
    return model.weight.clipped_grad[0]


@pytest.mark.parametrize(
    ("max_norm", "expected"),
    [
        (1, [0.6, 1.3]),
        (torch.tensor(5.0), [3, 4.5]),
        (math.inf, [3, 4.5]),
        (1e200, [3, 4.5]),
        (1e-30, [0.6e-30, 1.8e-30]),
    ],
)
def test_limits_of_every_size_beside_a_zero_gradient(max_norm, expected):
    rows = torch.tensor([[3.0, 4.0], [0.0, 0.0], [0.0, 0.5]])
    reference.assert_close(clipped(rows, max_norm), torch.tensor(expected))


def test_half_precision_clips_a_norm_whose_square_it_cannot_hold():
    found = clipped(torch.tensor([[3000.0, 4000.0]]).half(), 5)
    assert found.dtype == torch.float16 and found.tolist() == [3, 4]


def test_a_norm_that_overflows_does_not_drop_its_sample_quietly():
    assert clipped(torch.tensor([[1e30, 0.0], [0.0, 1.0]]), 1).isnan().all()


def test_a_mean_loss_clips_at_n_times_the_limit():
    torch.manual_seed(0)
    model, x, y = extend(nn.Linear(3, 4).double()), torch.randn(6, 3).double(), torch.arange(6) % 4
    found = []
    for reduction, max_norm in (("sum", 1.2), ("mean", 1.2 / 6)):
        with backpack(ClippedGrad(max_norm)):
            nn.functional.cross_entropy(model(x), y, reduction=reduction).backward()
        found.append(model.weight.clipped_grad)
    reference.assert_close(6 * found[1], found[0])


def test_results_are_differentiable():
    torch.manual_seed(0)
    model = extend(nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double())

    def results(x):
        with backpack(BatchDotGrad(), ClippedGrad(0.3)):
            loss = model(x).square().sum()
            torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return model[0].weight.batch_dot, model[0].weight.clipped_grad

    assert torch.autograd.gradcheck(results, torch.randn(3, 2).double().requires_grad_())


def test_a_hook_sees_final_results_and_may_delete_others():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    x, seen = torch.randn(4, 2).double(), {}
    gradients = reference.gradients_of_terms(model, zoo.score(model(x)))

    def hook(module):
        for parameter in module.parameters(recurse=False):
            seen[parameter] = parameter.clipped_grad.clone()
            parameter.grad_batch.zero_()
            del parameter.grad_batch

    with backpack(BatchGrad(), ClippedGrad(0.5), extension_hook=hook):
        zoo.score(extend(model)(x)).sum().backward()
    for name, parameter in model.named_parameters():
        expected = expected_results(gradients, 0.5)["clipped_grad"][name]
        reference.assert_close(seen[parameter], expected)


def test_two_batch_sizes_in_one_pass_cannot_be_clipped():
    first, second = extend(nn.Linear(2, 1)), extend(nn.Linear(2, 1))
    loss = first(torch.ones(2, 2)).sum() + second(torch.ones(3, 2)).sum()
    with pytest.raises(bpext.SampleLayoutError, match="2 and 3 samples"), backpack(ClippedGrad(1)):
        loss.backward()


@pytest.mark.parametrize("max_norm", [0, -1, math.nan, None, "1", torch.ones(2)], ids=str)
def test_max_norm_must_be_a_positive_number(max_norm):
    with pytest.raises(ValueError, match="positive number"):
        ClippedGrad(max_norm)
