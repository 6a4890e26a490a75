"""Writes into views of a tensor: exact whatever the view, and not measured in the usual loops."""

import random
import warnings

import pytest
import torch

import bpext
from bpext import backpack, extend
from bpext.core import torch_api
from bpext.core.samples import probe
from bpext.extensions import BatchGrad
from test import reference
from test.zoo import Net, bare, linear, score


def by_time(m, x):
    out, h = torch.zeros_like(x), m.start.expand(len(x), -1)
    for t in range(x.shape[1]):
        out[:, t] = h = m.cell(h + x[:, t]).tanh()
    return out


def time_first(m, x):
    out = x.new_zeros(x.shape[1] + 1, len(x), 4)
    out[0] = m.start
    for t in range(x.shape[1]):
        out[t + 1] = m.cell(out[t].clone() + x[:, t]).tanh()
    return out.transpose(0, 1)


def into_folded_rows(m, x):
    out = m.cell(x).flatten(0, 1).sin()
    for t in range(x.shape[1]):
        out.view(x.shape)[:, t : t + 1, :2].add_(m.cell(x[:, t])[:, None, 2:] * m.start[0])
    return out


def by_sample(m, x):
    out = torch.zeros_like(x)
    for n in range(len(x)):
        out[n] = m.cell(x[n]) * m.start
    return out


def assert_exact(model, x):
    out = model(x)
    gradients = reference.gradients_of_terms(model, score(out.reshape(len(x), -1)))
    with backpack(BatchGrad()):
        score(out.reshape(len(x), -1)).sum().backward()
    reference.assert_first_order(model, gradients, ["grad_batch"])


@pytest.mark.parametrize("body", [by_time, time_first, into_folded_rows, by_sample])
def test_loops_are_exact_without_measuring_each_turn(body, monkeypatch):
    written = torch.zeros(2, 2)
    written[0] = bare(2)
    if torch_api.is_opaque(written.grad_fn):
        pytest.skip("This torch does not tell what was done to a view.")
    measured, measure = [], probe.measure
    monkeypatch.setattr(probe, "measure", lambda *args: measured.append(1) or measure(*args))
    model = extend(Net(body, cell=linear(), start=bare(4)).double())
    for samples in (4, 4, 3):
        measured.clear()
        assert_exact(model, torch.randn(samples, 4, 4).double())
        assert not measured


@pytest.mark.parametrize("body", [by_time, by_sample])
def test_loops_in_a_model_that_returns_its_loss(body):
    model = Net(lambda m, x: score(body(m, x)).sum(), cell=linear(), start=bare(4)).double()
    x = torch.randn(4, 4, 4).double()
    gradients = reference.gradients_of_terms(model, score(body(model, x)))
    with backpack(BatchGrad()):
        extend(model)(x).backward()
    reference.assert_first_order(model, gradients, ["grad_batch"])


def test_random_views_share_one_graph():
    def body(m, x):
        base = m.a(x).sin().permute(order).contiguous().clone()
        view = base.view(-1).as_strided(shape, steps, offset)
        write(view, m.b(x).view(-1).as_strided(shape, steps, source).tanh())
        return base.permute([order.index(axis) for axis in range(3)])

    choose = random.Random(0)
    model = extend(Net(body, a=linear(), b=linear()).double())
    for _ in range(60):
        order, write = (
            choose.sample(range(3), 3),
            choose.choice([torch.Tensor.copy_, torch.Tensor.add_]),
        )
        steps = choose.sample([1, 4, 16], 3)
        shape = [choose.choice([1, 2, 4, 4]) for _ in steps]
        room = 64 - sum((length - 1) * step for length, step in zip(shape, steps))
        offset, source = (choose.choice([0, choose.randrange(room)]) for _ in range(2))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bpext.BpextWarning)
            assert_exact(model, torch.randn(4, 4, 4).double())
