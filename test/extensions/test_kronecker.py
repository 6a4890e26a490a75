"""Kronecker factors, in the settings where theory makes them exact."""

import functools

import pytest
import torch
from torch import nn

import bpext
from bpext import extensions as ext
from bpext.core.curvature import kronecker
from bpext.core.kernels import costs
from bpext.extensions.curvature import Curvature
from bpext.extensions.secondorder.hbp import (
    BackpropStrategy,
    ExpectationApproximation,
    LossHessianStrategy,
)
from test import dense_curvature as problems
from test.dense_curvature import C, Dense, N, Net, Problem, build, randn, weight
from test.reference import assert_close


def regression(model, x):
    return Problem(model, x, [nn.MSELoss()], lambda losses, out: losses[0](out, out.detach() + 1))


def block(factors):
    return functools.reduce(torch.kron, [factor.to_dense().contiguous() for factor in factors])


def assert_exact(problem, extension, names=None):
    dense, model = Dense(problem), problem.run(extension)
    for name in names or dense.parameters:
        factors = getattr(model.get_parameter(name), extension.savefield)
        assert_close(block(factors), dense.ggn(name), name)
    return model


def linear_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, C))


@pytest.mark.parametrize("extension", [ext.KFLR, ext.KFRA])
def test_deep_linear_network(extension):
    assert_exact(build(lambda: regression(linear_layers(), randn(6, 4))), extension())


@pytest.mark.parametrize("extension", [ext.KFLR, ext.KFRA])
def test_single_sample(extension):
    problem = build(problems.mlp)
    problem.x = problem.x[:1]
    assert_exact(problem, extension())


def test_large_weight_and_bias_share_the_product_but_not_the_memory(monkeypatch):
    shapes, outer_sum = [], kronecker.outer_sum
    monkeypatch.setattr(costs, "is_small", lambda numbers, device: False)
    monkeypatch.setattr(
        kronecker, "outer_sum", lambda x, most: shapes.append(x.shape) or outer_sum(x, most)
    )
    model = assert_exact(build(lambda: regression(nn.Linear(4, 5), randn(6, 4))), ext.KFLR())
    assert sorted(shape[-1] for shape in shapes) == [4, 5]
    assert model.weight.kflr[0].data_ptr() != model.bias.kflr[0].data_ptr()


def test_a_factor_that_a_hook_has_changed_is_not_shared():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 5, bias=False), nn.Linear(4, 5, bias=False)

        def forward(self, x):
            return self.first(x) + self.second(x)

    def double(module):
        if isinstance(module, nn.Linear):
            module.weight.kflr[0].mul_(2)

    problem = build(lambda: regression(Branches(), randn(6, 4)))
    dense, model = Dense(problem), bpext.extend(problem.model)
    output = model(problem.x)
    with bpext.backpack(ext.KFLR(), extension_hook=double):
        bpext.extend(nn.MSELoss())(output, output.detach() + 1).backward()
    for name, parameter in model.named_parameters():
        assert_close(block(parameter.kflr), 2 * dense.ggn(name), name)


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
def test_batch_average_crosses_every_padding_mode(mode):
    def model():
        convolution = nn.Conv1d(2, 2, 3, padding=1, padding_mode=mode)
        return nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)), convolution)

    assert_exact(
        build(lambda: regression(model(), randn(4, 4))), ext.KFRA(), ["0.weight", "2.bias"]
    )


@pytest.mark.parametrize(
    "make, shape",
    [
        (lambda: nn.Linear(4, 3), (5, 2, 3, 4)),
        (lambda: nn.Conv2d(2, 3, 2, stride=2, padding=1, dilation=2), (5, 2, 4, 3)),
        (lambda: nn.Conv1d(4, 2, 2, groups=2), (5, 4, 3)),
        (lambda: nn.Conv1d(2, 3, 3, padding="same"), (5, 2, 4)),
        (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), (5, 2, 4)),
    ],
)
def test_batch_average_has_the_input_factor_of_the_exact_columns(make, shape):
    problem = build(lambda: regression(make(), randn(*shape)))
    averaged = problem.run(ext.KFRA()).weight.kfra[1]
    assert_close(averaged, problem.run(ext.KFLR()).weight.kflr[1])


def expand_settings():
    def by_matmul(m, x):
        return x @ m.matrix

    def twice(m, x):
        return torch.stack([m.layer(x[:, 0]), m.layer(x[:, 1])], 1)

    def conv_twice(m, x):
        return torch.cat([m.layer(x), m.layer(x[..., :3].cos())], 2)

    def sequence_first(m, x):
        return m.layer(x.transpose(0, 1)).transpose(0, 1)

    def ragged(m, x):
        rows = (x[..., 0] > 0).flatten().nonzero().flatten()
        found = m.layer(x.flatten(0, 1)[rows])
        return x.new_zeros(N * 5, 2).index_add(0, rows, found).view(N, -1)

    return {
        "sequence": (linear_layers(), randn(N, N, 4)),
        "sequence_first": (Net(sequence_first, layer=linear_layers()), randn(N, N, 4)),
        "transposed_weight": (Net(by_matmul, matrix=weight(4, 2)), randn(N, N, 4)),
        "reuse": (Net(twice, layer=linear_layers()), randn(N, 2, 4)),
        "ragged": (Net(ragged, layer=nn.Linear(4, 2)), randn(N, 5, 4)),
        "convolution": (nn.Conv2d(2, 3, (2, 3), 2, 1, (2, 1)), randn(N, 2, 5, 4)),
        "reused_convolution": (Net(conv_twice, layer=nn.Conv1d(2, 3, 2)), randn(N, 2, 5)),
        "groups": (nn.Conv1d(4, 2, 2, groups=2), randn(N, 2, 5).repeat(1, 2, 1)),
        "embedding": (nn.Sequential(nn.Embedding(5, 4), linear_layers()), torch.randint(5, (N, 4))),
        "padding_idx": (nn.Embedding(3, 4, padding_idx=1), torch.randint(3, (N, 4))),
    }


@pytest.mark.parametrize("name", build(expand_settings))
def test_expand_is_exact_for_independent_positions(name):
    problem = regression(*build(expand_settings)[name])
    assert_exact(problem, ext.KFLR(approximation="expand"))
    if name != "convolution":
        assert_exact(problem, ext.KFLR())


@pytest.mark.parametrize(
    ("layer", "x", "axis"),
    [
        (lambda: linear_layers(), lambda: randn(N, 5, 4), 1),
        (lambda: nn.Conv1d(2, 3, 2, padding=1), lambda: randn(N, 2, 5), 2),
        (lambda: nn.Embedding(5, 3), lambda: torch.randint(5, (N, 4)), 1),
    ],
)
def test_reduce_is_exact_under_pooling(layer, x, axis):
    problem = build(lambda: regression(Net(lambda m, x: m.layer(x).mean(axis), layer=layer()), x()))
    assert_exact(problem, ext.KFLR(approximation="reduce"))


def test_convolutions_keep_backpacks_scaling():
    problem = build(lambda: regression(nn.Conv1d(2, 3, 2), randn(N, 2, 6)))
    assert_close(block(problem.run(ext.KFLR()).weight.kflr), 5 * Dense(problem).ggn("weight"))


def test_transposed_convolution_refers_to_the_transposed_weight():
    problem = build(lambda: regression(nn.ConvTranspose1d(2, 3, 3, 2, 1, 1), randn(N, 2, 4)))
    with pytest.warns(bpext.TransposedFactorsWarning):
        factors = problem.run(ext.KFLR(approximation="expand")).weight.kflr
    order = torch.arange(18).view(2, 3, 3).transpose(0, 1).flatten()
    assert_close(block(factors), Dense(problem).ggn("weight")[order][:, order])


def test_other_parameters_get_their_block_or_its_diagonal(monkeypatch):
    problem = build(problems.attention)
    model = assert_exact(problem, ext.KFLR(), ["norm.weight", "norm.bias", "qkv.bias"])
    assert "exact block" in bpext.explain(model)
    monkeypatch.setattr(kronecker, "SMALL_BLOCK", 3)
    model = assert_exact(problem, ext.KFLR(), ["qkv.bias"])
    (diagonal,) = model.norm.weight.kflr
    assert diagonal.is_sparse
    assert_close(diagonal, Dense(problem).ggn("norm.weight").diag().diag())
    assert "diagonal" in bpext.explain(model)


def test_factors_are_not_shared():
    model = build(problems.mlp).run(ext.KFLR())
    assert len({f.data_ptr() for p in model.parameters() for f in p.kflr}) == 9


def test_kfac_converges_to_kflr():
    model = build(problems.folded).run(ext.KFAC(4000), ext.KFLR())
    for parameter in model.parameters():
        exact = block(parameter.kflr)
        assert (block(parameter.kfac) - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("curvature", "change"),
    [
        (Curvature.GGN, torch.zeros_like),
        (Curvature.HESSIAN, torch.positive),
        (Curvature.PCH_ABS, torch.abs),
        (Curvature.PCH_CLIP, torch.relu),
    ],
)
def test_batch_average_follows_its_recursion(curvature, change):
    torch.manual_seed(0)
    layers = [nn.Conv1d(1, 2, 2), nn.Tanh(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(4, C)]
    problem = Problem(nn.Sequential(*layers), randn(N, 1, 5))
    values = [problem.x]
    for layer in layers:
        values.append(layer(values[-1]))
    loss = problem.value(problem.losses, values[-1])
    matrix = torch.einsum("ninj->ij", Dense(problem).loss_hessian.view(N, C, N, C))
    for index in (4, 3, 2, 1):
        slopes = problems.jacobian(values[index + 1], values[index]).view(N, len(matrix), N, -1)
        matrix = torch.einsum("noni,op,npnj->ij", slopes, matrix, slopes) / N
    (slope,) = torch.autograd.grad(loss, values[2])
    matrix += change((slope * -2 * values[2] * (1 - values[2] ** 2)).sum(0).flatten()).diag()
    strategies = LossHessianStrategy.SUM, BackpropStrategy.BATCH_AVERAGE
    model = problem.run(ext.HBP(curvature, *strategies, ExpectationApproximation.BOTEV_MARTENS))
    assert_close(model[0].weight.hbp[0], matrix.view(2, 4, 2, 4).sum((1, 3)))


@pytest.mark.parametrize("shape", [(N, 4), (N, 2, 4)])
def test_batch_average_crosses_a_jacobian_that_differs_between_samples(shape):
    problem = build(
        lambda: regression(nn.Sequential(nn.Linear(4, C), nn.Softmax(-1)), randn(*shape))
    )
    hidden = problem.model[0](problem.x)
    output = problem.model[1](hidden)
    slopes = problems.jacobian(output, hidden).view(N, hidden[0].numel(), N, -1)
    matrix = torch.einsum("noni,nonj->ij", slopes, slopes) * 2 / output.numel()
    expected = matrix.view(len(matrix) // C, C, -1, C).sum((0, 2))
    assert_close(problem.run(ext.KFRA())[0].bias.kfra[0], expected)


@pytest.mark.parametrize("make", [problems.skips, problems.reused, problems.attention])
def test_batch_average_refuses_what_is_no_chain(make):
    with pytest.raises(bpext.UnsupportedError, match="KFLR"):
        build(make).run(ext.KFRA())


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="cannot combine"):
        ext.HBP("ggn", "sum", "sqrt", ExpectationApproximation.BOTEV_MARTENS)
    with pytest.raises(ValueError, match="BOTEV_MARTENS"):
        ext.HBP("ggn", "exact", "sqrt", ExpectationApproximation.CHEN)
    with pytest.raises(ValueError, match="approximation"):
        ext.KFAC(approximation="mean")
    with pytest.raises(ValueError, match="mc_samples"):
        ext.KFAC(0)
