"""Awkward models. Each sample's term is its prediction, under a squared error."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import bpext
from test.operators.dense import close, gradient, identity, jacobian, trainable
from test.zoo import CASES, Case, D, Net, images, sequences, tokens


def compare(case, samples=3, length=2):
    model, loss = case.build().double().eval(), nn.MSELoss()
    inputs = [x.double() if x.is_floating_point() else x for x in case.data(samples, length)]
    parameters, y = trainable(model), torch.randn(samples).double()
    terms = case.terms(model, *inputs)
    slopes = jacobian(terms, parameters)
    own, ggn = 2 * (terms.detach() - y)[:, None] * slopes, 2 / samples * slopes.T @ slopes
    start, v = parameters_to_vector(parameters).detach(), torch.randn(len(ggn), 2).double()

    def slope(step):
        vector_to_parameters(start + step, parameters)
        return gradient(loss(case.terms(model, *inputs), y), parameters)

    curved = torch.stack([(slope(1e-6 * x) - slope(-1e-6 * x)) / 2e-6 for x in v.T], 1)
    vector_to_parameters(start, parameters)
    case.extend(model)

    def made(kind, **options):
        options["forward"] = lambda model, inputs: case.terms(model, *inputs)
        return bpext.curvature_operator(model, loss, [(inputs, y)], kind, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bpext.SlowPathWarning)
        close(made("ggn") @ v, ggn @ v)
        close(made("hessian") @ v, curved, 1e-6)
        close(made("fisher") @ v, own.T @ own @ v / samples)
        close(made("diag_ggn") @ v, ggn.diag()[:, None] * v)
        for columns, whole in (("exact", ggn), ("empirical", own.T @ own / samples)):
            operator = made("ekfac", columns=columns)
            found = operator @ identity(operator)
            # EKFAC is the orthogonal projection onto the matrices with its eigenvectors.
            close(found.trace(), whole.trace())
            close((found * whole).sum(), found.square().sum())


@pytest.mark.parametrize("name", ["cross_attention", "lstm_packed", "routed_tokens", "bag_mean"])
def test_every_kind(name):
    compare(CASES[name])


def grouped_attention(m, x):
    q, k, v = m.qkv(m.norm(m.first(x))).unflatten(2, (-1, 2)).transpose(1, 2).split([4, 2, 2], 1)
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True)


def convolutions(m, x):
    for layer in m.layers:
        x = layer(x).tanh()
    return m.last(x.flatten(2))


LAYERS = {
    "attention": Case(
        lambda: Net(
            grouped_attention,
            first=nn.Linear(D, D),
            norm=nn.LayerNorm(D, bias=False),
            qkv=nn.Linear(D, 16),
        ),
        sequences,
    ),
    "strides": Case(
        lambda: Net(
            convolutions,
            layers=nn.ModuleList(
                [
                    nn.Conv2d(D, 2, 1),
                    nn.ConvTranspose2d(2, 4, 2, 1, output_padding=1, dilation=2, groups=2),
                    nn.ConvTranspose2d(4, 2, 2, 2, 1, output_padding=1, bias=False),
                    nn.Conv2d(2, 2, (2, 3), (3, 2), (0, 1), (1, 2)),
                ]
            ),
            last=nn.Conv1d(2, 1, 3, 4),
        ),
        images,
    ),
    "sparse lookup": Case(
        lambda: nn.Sequential(nn.Embedding(7, D, sparse=True), nn.LayerNorm([3, D]), nn.Tanh()),
        tokens,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_with_products_of_their_own(name):
    compare(LAYERS[name], length=3)
