"""Awkward models. Each sample's term is its prediction, under a squared error."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import bpext
from test.operators.dense import close, gradient, identity, jacobian, trainable
from test.zoo import CASES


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
