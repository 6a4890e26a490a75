"""Operations of a backward graph that the other tests' models do not have."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bpext import extend
from test import reference, zoo
from test.core.compiled.models import assert_exact


def view_changed_in_place(m, x):
    h = m.layer(x) * 2
    h.view(-1, 4).relu_()
    return h


def part_overwritten(m, x):
    h = m.layer(x).clone()
    h[..., :2] = m.layer(x.sin())[..., 2:]
    return h


def sorted_and_back(m, x):
    rows = m.layer(x).flatten(0, 1)
    order = rows[:, 0].argsort()
    moved = F.linear(rows.index_select(0, order).sin(), m.table[:4])
    return x + moved.index_select(0, order.argsort()).view(x.shape)


def complex_product(m, x):
    pairs = torch.view_as_complex(m.layer(x).unflatten(-1, (2, 2)))
    return torch.view_as_real(pairs * pairs).flatten(-2)


def by_heads(m, x):
    return torch.einsum("nthi,hoi->ntho", m.layer(x).unflatten(2, (2, 2)), m.table.view(2, 6, 2))


#: Each takes a model and [N, T, 4].
OPERATIONS = {
    "view changed in place": view_changed_in_place,
    "part overwritten": part_overwritten,
    "sorted and back": sorted_and_back,
    "complex product": complex_product,
    "part of a weight": lambda m, x: F.linear(m.layer(x), m.table[1:3]),
    "joined weights": lambda m, x: F.linear(x, torch.cat([m.layer.weight, m.table])),
    "transposed weight": lambda m, x: m.layer(x) @ m.table.view(2, 3, 4).transpose(1, 2)[0],
    "two views": lambda m, x: torch.mul(*m.layer(torch.cat([x, x.cos()])).chunk(2)),
    "empty rest": lambda m, x: torch.cat([(h := m.layer(x))[..., :4].sin(), h[..., 4:]], -1),
    "heads": by_heads,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_followed(name):
    table = nn.Parameter(torch.randn(6, 4))
    plain = zoo.Net(OPERATIONS[name], layer=nn.Linear(4, 4), table=table).double()
    model, x = extend(copy.deepcopy(plain)), torch.randn(3, 5, 4).double()

    def terms(call):
        return call(x).square().flatten(1).sum(1)

    with zoo.first_order():
        terms(torch.compile(model, backend="aot_eager")).sum().backward()
    expected = reference.gradients_of_terms(plain, terms(plain))
    assert_exact(model, {name: each for name, each in expected.items() if each.any()})
