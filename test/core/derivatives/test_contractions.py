"""Weights inside custom Functions, served from the products of their `backward`."""

import copy

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from test import reference, zoo

WORDS, WIDTH = 7, 4


def in_place(total, tile, rows):
    total.addmm_(tile.T, rows)


def into_out(total, tile, rows):
    torch.addmm(total, tile.T / 2, rows, alpha=2, out=total)


def added(total, tile, rows):
    total += (rows.T @ tile).T.clone()


def unknown(total, tile, rows):
    total += (tile[:, :, None] * rows[:, None]).cumsum(0)[-1]


def doubled_behind_the_back(total, tile, rows):
    in_place(total, tile / 2, rows)
    total += (tile[:, :, None] * rows[:, None]).cumsum(0)[-1] / 2


class Chunked(torch.autograd.Function):
    """The log-probability of each row's target, in tiles of 5 rows and 3 words."""

    runs = 0

    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, add):
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.add, ctx.totals = add, (hidden @ weight.T + bias).logsumexp(1)
        return plain_head(hidden, weight, bias, targets)

    @staticmethod
    def backward(ctx, grad):
        Chunked.runs += 1
        hidden, weight, bias, targets = ctx.saved_tensors
        grads, buffer = (
            [torch.zeros_like(x) for x in (hidden, weight, bias)],
            hidden.new_empty(5, 3),
        )
        for start in range(0, len(hidden), 5):
            for first in range(0, WORDS, 3):
                rows, words = slice(start, start + 5), slice(first, first + 3)
                tile = buffer[: len(hidden[rows]), : len(weight[words])]
                torch.mm(hidden[rows], weight[words].T, out=tile)
                hits = torch.arange(WORDS)[words] == targets[rows, None]
                chances = (tile + bias[words] - ctx.totals[rows, None]).exp()
                tile.copy_(grad[rows, None] * (hits.to(tile) - chances))
                grads[0][rows].addmm_(tile, weight[words])
                ctx.add(grads[1][words], tile, hidden[rows])
                grads[2][words] += tile.sum(0)
        return *grads, None, None


def plain_head(hidden, weight, bias, targets, add=None):
    return (hidden @ weight.T + bias).log_softmax(1).gather(1, targets[:, None])[:, 0]


class Model(nn.Module):
    def __init__(self, add, selects):
        super().__init__()
        self.table, self.bias = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(WORDS))
        self.add, self.selects, self.head = add, selects, Chunked.apply

    def forward(self, tokens):
        kept = tokens > (2 if self.selects else -1)
        hidden, targets = self.table(tokens).tanh()[kept], tokens.roll(1, 1)[kept]
        found = self.head(hidden, self.table.weight, self.bias, targets, self.add)
        return found.new_zeros(tokens.shape).masked_scatter(kept, found) * (tokens != 4)


def assert_exact(add, selects=False, samples=4):
    torch.manual_seed(0)
    model = Model(add, selects).double()
    plain = copy.deepcopy(model)
    plain.head, model = plain_head, extend(model)
    for length in 3, 5, 6, 8:
        tokens, Chunked.runs = torch.randint(WORDS, (samples, length)), 0
        model.zero_grad()
        with zoo.first_order():
            model(tokens).sin().sum().backward()
        expected = reference.gradients_of_terms(plain, plain(tokens).sin().sum(1))
        reference.assert_first_order(model, expected)
        reference.assert_results(model, {"grad": {name: x.sum(0) for name, x in expected.items()}})


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize("add", [in_place, into_out, added])
def test_a_chunked_head_runs_three_times(add, selects):
    assert_exact(add, selects, samples=9)
    assert Chunked.runs == 3


def test_many_samples_take_one_more_run():
    assert_exact(in_place, samples=67)
    assert Chunked.runs == 4


@pytest.mark.parametrize("add", [unknown, doubled_behind_the_back])
def test_any_other_sum_runs_for_each_sample(add):
    with pytest.warns(bpext.SlowPathWarning, match="Chunked"):
        assert_exact(add)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return (y := x @ weight.T) - y.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return None, (grad - grad.mean(0)).T @ ctx.saved_tensors[0]


def test_rows_that_mix_samples_are_not_taken_for_one_samples():
    layer, x = extend(nn.Linear(3, 2, bias=False).double()), torch.randn(5, 3).double()
    y = x @ layer.weight.T
    expected = reference.gradients_of_terms(layer, (y - y.mean(0)).sin().sum(1))
    layer.forward = lambda x: Centred.apply(x, layer.weight)
    with pytest.warns(bpext.SlowPathWarning), zoo.first_order():
        layer(x).sin().sum().backward()
    reference.assert_first_order(layer, expected)


def test_a_drawn_column_is_served_alike():
    model, tokens = extend(Model(in_place, False).double()), torch.randint(WORDS, (4, 3))
    results = []
    for model.head in Chunked.apply, plain_head:
        torch.manual_seed(0)
        with backpack(ext.DiagGGNMC()):
            model(tokens).square().sum().backward()
        results.append([p.diag_ggn_mc for p in model.parameters()])
    torch.testing.assert_close(*results)


class Propagated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, edges):
        ctx.save_for_backward(x, weight, edges)
        return edges @ (x @ weight.T)

    @staticmethod
    def backward(ctx, grad):
        x, weight, edges = ctx.saved_tensors
        grad = torch.mm(edges.t(), grad)
        return grad @ weight, grad.T @ x, None


def test_a_sparse_product_on_the_way():
    layer, x = extend(nn.Linear(3, 2, bias=False).double()), torch.randn(5, 3).double()
    edges = torch.eye(5).double().roll(1, 0)
    expected = reference.gradients_of_terms(layer, (edges @ x @ layer.weight.T).sin().sum(1))
    layer.forward = lambda x: Propagated.apply(x, layer.weight, edges.to_sparse())
    with zoo.first_order():
        layer(x).sin().sum().backward()
    reference.assert_first_order(layer, expected)
