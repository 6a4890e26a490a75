"""Compiled models whose inputs or outputs have lengths that only look like the batch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pad_sequence

import bpext
from bpext import backpack
from bpext import extensions as ext
from bpext.core.torch_api import MODES_PASS_GUARDS
from test import reference

T, D = 4, 6
each_way = pytest.mark.parametrize("way", ["wrapped", "in a function"])


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.table = run, nn.Embedding(9, D)
        self.first, self.second = nn.Linear(D, D), nn.Linear(D, D)
        self.log_std = nn.Parameter(torch.randn(D))

    def forward(self, *inputs):
        return self.run(self, *inputs)


def data(*shape):
    return torch.randn(shape).double()


def prepared(run, way="wrapped"):
    plain = Model(run).double()
    model = bpext.extend(copy.deepcopy(plain))
    call = model if way == "wrapped" else lambda *inputs: model(*inputs)
    return torch.compile(call, backend="aot_eager"), model, plain


def assert_step(loss, model, plain, terms):
    with backpack(ext.BatchGrad()):
        loss.backward()
    for name, expected in reference.gradients_of_terms(plain, terms).items():
        if expected.any():
            reference.assert_close(model.get_parameter(name).grad_batch, expected, name)


def assert_refused(loss):
    with pytest.raises(bpext.SampleLayoutError, match="mark one"), backpack(ext.BatchGrad()):
        loss.backward()


def with_positions(m, x, positions):
    return (m.first(x) + m.second(positions)).sin().sum((1, 2))


def against_classes(m, x, classes):
    return (m.first(x) @ m.second(classes).T).sin().sum(1)


@pytest.mark.parametrize(("terms", "shape"), [(with_positions, (T, D)), (against_classes, (D,))])
def test_a_shared_input_is_as_long_as_the_batch_in_tracing(terms, shape):
    call, model, plain = prepared(lambda *inputs: terms(*inputs).sum())
    call(data(3, *shape), data(T, D))
    for samples in T, 2:
        inputs = data(samples, *shape), data(T, D)
        assert_step(call(*inputs), model, plain, terms(plain, *inputs))


def test_an_anchor_lapses_when_two_lengths_part():
    def terms(m, x, y):
        return m.first(x).sin().sum(1), m.second(y).sin().sum((1, 2))

    call, model, plain = prepared(lambda *inputs: sum(x.sum() for x in terms(*inputs)))
    call(data(2, D), data(2, T, D))
    inputs = data(3, D), data(3, T, D)
    assert_step(call(*inputs), model, plain, sum(terms(plain, *inputs)))
    graphs = counters["stats"]["unique_graphs"]
    assert_refused(call(data(3, D), data(6, T, D)))
    if MODES_PASS_GUARDS:  # Torch 2.6 compiles anew here, though no guard on a size fails.
        assert counters["stats"]["unique_graphs"] == graphs


def test_a_vector_that_comes_first_holds_the_samples():
    call, model, plain = prepared(lambda m, users, items: (m.table(users), m.first(items)))
    inputs = torch.arange(3), data(5, D)
    ours, theirs = ((a @ b.T).sin().sum(1) for a, b in (call(*inputs), plain(*inputs)))
    assert_step(ours.sum(), model, plain, theirs)


def test_a_loss_of_a_vector_and_a_longer_matrix_is_refused():
    call, *_ = prepared(lambda m, users, items: (m.table(users) @ m.first(items).T).sin().sum())
    assert_refused(call(torch.arange(3), data(5, D)))


@each_way
def test_a_loss_of_a_list_with_a_label_for_each_item_is_refused(way):
    call, *_ = prepared(lambda m, x, y: (m.first(torch.stack(x)).sum((1, 2)) * y).sum(), way)
    assert_refused(call([data(T, D) for _ in range(3)], data(3)))


@each_way
def test_a_row_for_each_item_of_a_list(way):
    call, model, plain = prepared(lambda m, x: m.first(pad_sequence(x, True)).mean(1), way)
    clips = [data(length, D) for length in (4, 2, 5)]
    assert_step(call(clips).sin().sum(), model, plain, plain(clips).sin().sum(1))


@each_way
def test_a_learned_output_is_as_long_as_the_batch(way):
    call, model, plain = prepared(lambda m, x: (m.first(x), m.log_std.exp()), way)
    x = data(D, D)
    ours, theirs = ((mean / std).sin().sum(1) for mean, std in (call(x), plain(x)))
    assert_step(ours.sum(), model, plain, theirs)


def test_a_trained_input_and_an_expanded_parameter_have_samples():
    call, model, plain = prepared(lambda m, x: (m.first(x), m.log_std.expand(D, D).exp()))
    x = nn.Parameter(data(D, D))
    ours, theirs = (mean.sin().sum(1) + std.sum(1) for mean, std in (call(x), plain(x)))
    assert_step(ours.sum(), model, plain, theirs)


def test_a_condition_has_as_many_features_as_there_are_samples():
    call, model, plain = prepared(lambda m, condition, x: x + m.first(condition))
    inputs = data(1, D), data(D, D)
    assert_step(call(*inputs).sin().sum(), model, plain, plain(*inputs).sin().sum(1))


@pytest.mark.parametrize(("way", "samples"), [("wrapped", 3), ("wrapped", 1), ("in a function", 3)])
def test_a_functional_loss_of_folded_logits_has_curvature(way, samples):
    call, model, plain = prepared(lambda m, x: m.first(x).view(-1, D), way)
    x, labels = data(samples, T, D), torch.arange(samples * T) % D
    with backpack(ext.DiagGGNExact()):
        F.cross_entropy(call(x), labels, reduction="sum").backward()
    chances = plain(x).softmax(1)
    expected = (chances * (1 - chances)).T @ x.flatten(0, 1).square()
    reference.assert_close(model.first.weight.diag_ggn_exact, expected)


def test_a_batch_of_one_keeps_the_kronecker_factors_of_an_eager_step():
    call, model, plain = prepared(lambda m, tokens: m.first(m.first(m.table(tokens)).tanh()))
    for one in call, bpext.extend(plain):
        with backpack(ext.KFLR()):
            F.mse_loss(one(torch.tensor([[1, 2, 1]])), torch.ones(1, 3, D).double()).backward()
    for name in "table.weight", "first.weight", "first.bias":
        torch.testing.assert_close(model.get_parameter(name).kflr, plain.get_parameter(name).kflr)
