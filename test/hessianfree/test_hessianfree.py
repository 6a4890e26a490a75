"""The products that need no `extend`, and BackPACK's helper modules."""

import pytest
import torch
from torch import nn

from bpext import extensions as ext
from bpext.custom_module.branching import Parallel
from bpext.custom_module.pad import Pad
from bpext.custom_module.permute import Permute
from bpext.custom_module.reduce_tuple import ReduceTuple
from bpext.custom_module.scale_module import ScaleModule
from bpext.custom_module.slicing import Slicing
from bpext.hessianfree.ggnvp import ggn_vector_product
from bpext.hessianfree.hvp import hessian_vector_product
from bpext.hessianfree.lop import transposed_jacobian_vector_product
from bpext.hessianfree.rop import jacobian_vector_product
from bpext.utils.convert_parameters import vector_to_parameter_list
from test.dense_curvature import C, Dense, N, Problem, build, jacobian, mlp, randn, weight
from test.reference import assert_close, assert_results


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_products_match_dense_matrices():
    problem = build(mlp)
    problem.model.unused = weight(2)
    parameters = list(problem.model.parameters())
    out, loss = problem.forward(problem.model, problem.losses)
    slopes = torch.cat([jacobian(out, p) for p in parameters], 1)
    grads = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    hessian = torch.cat([jacobian(flat(grads), p) for p in parameters], 1)
    vector, cotangent = randn(len(hessian)), randn(N, C)
    pieces = vector_to_parameter_list(vector, parameters)
    ggn = slopes.T @ Dense(problem).loss_hessian @ slopes
    assert_close(flat(ggn_vector_product(loss, out, problem.model, pieces)), ggn @ vector)
    assert_close(flat(hessian_vector_product(loss, parameters, pieces)), hessian @ vector)
    assert_close(flat(hessian_vector_product(loss, parameters, pieces, grads)), hessian @ vector)
    assert_close(flat(jacobian_vector_product(out, parameters, pieces)), slopes @ vector)
    pulled = transposed_jacobian_vector_product(out, parameters, cotangent)
    assert_close(flat(pulled), cotangent.flatten() @ slopes)
    assert not pulled[1].requires_grad


def test_hessian_of_a_linear_function_is_zero():
    parameter = weight(3)
    (product,) = hessian_vector_product(2 * parameter.sum(), parameter, randn(3))
    assert torch.equal(product, torch.zeros_like(parameter))


def test_vector_must_fit_the_parameters():
    with pytest.raises(TypeError, match="tensor"):
        vector_to_parameter_list([1.0], [weight(1)])
    with pytest.raises(ValueError, match=r"\[3\]"):
        vector_to_parameter_list(randn(4), [weight(3)])


def test_model_made_of_backpacks_modules():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.LSTM(2, 3, batch_first=True), ReduceTuple(0),
        Parallel(Permute(0, 2, 1), nn.Sequential(nn.Linear(3, 3), ScaleModule(0.5))),
        Pad((1, -1), "replicate"), Slicing((slice(None), -1)),
    )  # fmt: skip
    problem = Problem(model, randn(N, 3, 2))
    dense = Dense(problem)
    assert_results(problem.run(ext.DiagGGNExact()), {"diag_ggn_exact": dense.diagonals(dense.ggn)})
