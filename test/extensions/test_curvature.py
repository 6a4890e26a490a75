"""The diagonals, square roots and products against dense matrices."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.extensions.secondorder import columns
from test import dense_curvature as problems
from test.dense_curvature import ELEMENTWISE, PROBLEMS, C, Dense, N, Net, Problem, build, randn
from test.reference import assert_close, assert_results, trainable


def dense_block(product, parameter):
    units = torch.eye(parameter.numel()).to(parameter).view(-1, *parameter.shape)
    return product(units).flatten(1)


def assert_blocks(model, attribute, block):
    expected = {name: block(name) for name in trainable(model)}
    scale = max(value.abs().max().item() for value in expected.values()) / 100
    for name, parameter in trainable(model).items():
        found = dense_block(getattr(parameter, attribute), parameter)
        assert_close(found, expected[name], name, scale)


def square_root(model, attribute):
    return torch.cat(
        [getattr(p, attribute).flatten(2).flatten(0, 1) for p in model.parameters()], 1
    )


def whole_ggn(dense):
    names = list(dense.parameters)
    return torch.cat([torch.cat([dense.ggn(a, b) for b in names], 1) for a in names])


@pytest.mark.parametrize("most_columns", [2, 64])
@pytest.mark.parametrize("make", PROBLEMS)
def test_gauss_newton_family_shares_one_pass(make, most_columns, monkeypatch):
    monkeypatch.setattr(columns, "MOST_COLUMNS", most_columns)
    problem = build(make)
    dense = Dense(problem)
    extensions = ext.DiagGGNExact(), ext.BatchGrad(), ext.BatchDiagGGNExact(), ext.SqrtGGNExact()
    model = problem.run(*extensions)
    slope = dense.slope.flatten()
    expected = {
        "diag_ggn_exact": dense.diagonals(dense.ggn),
        "diag_ggn_exact_batch": dense.diagonals(dense.ggn, batch=True),
        "grad": {n: (slope @ j).view_as(dense.parameters[n]) for n, j in dense.jacobians.items()},
    }
    assert_results(model, expected)
    root = square_root(model, "sqrt_ggn_exact")
    assert len(root) == dense.out.numel()
    assert_close(root.T @ root, whole_ggn(dense))
    assert not any(len(extension.saved_quantities) for extension in extensions)


def test_curvature_on_each_device(device):
    problem = build(problems.mlp)
    dense = Dense(problem)
    model = problem.run(ext.DiagGGNExact(), ext.DiagHessian(), ext.HMP(), device=device)
    assert_results(
        model,
        {"diag_ggn_exact": dense.diagonals(dense.ggn), "diag_h": dense.diagonals(dense.hessian)},
    )
    assert_blocks(model, "hmp", dense.hessian)


@pytest.mark.parametrize("make", ELEMENTWISE)
def test_hessian_diagonals(make):
    problem = build(make)
    dense = Dense(problem)
    expected = {
        "diag_h": dense.diagonals(dense.hessian),
        "diag_h_batch": dense.diagonals(dense.hessian, batch=True),
    }
    assert_results(problem.run(ext.DiagHessian(), ext.BatchDiagHessian()), expected)


def test_hessian_diagonal_of_reused_and_transformed_parameters():
    problem = build(problems.reused)
    dense = Dense(problem)
    with pytest.warns(bpext.SlowPathWarning, match=r"'rate'.*'step.weight'"):
        model = problem.run(ext.DiagHessian(), ext.BatchDiagHessian())
    expected = {
        "diag_h": dense.diagonals(dense.hessian),
        "diag_h_batch": dense.diagonals(dense.hessian, batch=True),
    }
    assert_results(model, expected)


def _gate_in_place(m, hidden):
    return m.b(hidden).mul_(hidden.sigmoid())


UNALIGNED = {
    "modulus": lambda m, hidden: torch.fft.fft(m.b(hidden)).abs(),
    "product": lambda m, hidden: (torch.fft.fft(m.b(hidden)) * torch.fft.fft(hidden)).abs(),
    "broadcast": lambda m, hidden: torch.lerp(m.b(hidden), hidden, hidden[..., :1].sigmoid()),
    "in_place_on_view": _gate_in_place,
}


@pytest.mark.parametrize("name", UNALIGNED)
def test_elementwise_operation_without_a_term_for_each_element(name):
    def make():
        parts = {key: nn.Linear(3, C) for key in "ab"}
        return Problem(Net(lambda m, x: UNALIGNED[name](m, m.a(x)), **parts), randn(N, 2, 3))

    problem = build(make)
    dense = Dense(problem)
    with pytest.warns(bpext.SlowPathWarning):
        model = problem.run(ext.BatchDiagHessian())
    assert_results(model, {"diag_h_batch": dense.diagonals(dense.hessian, batch=True)})
    with pytest.raises(bpext.UnsupportedError, match="in the way"):
        problem.run(ext.PCHMP())


@pytest.mark.parametrize(
    ("extension", "instead"), [(ext.DiagHessian, "DiagGGNExact"), (ext.PCHMP, "GGNMP")]
)
@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.LayerNorm(4)])
def test_operation_in_the_way_is_named(extension, instead, layer):
    problem = Problem(nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, C)), randn(N, 4))
    with pytest.raises(
        bpext.UnsupportedError, match=rf"'0.weight'.*{type(layer).__name__}.*{instead}"
    ):
        problem.run(extension())


@pytest.mark.parametrize("make", PROBLEMS)
def test_matrix_products(make):
    problem = build(make)
    dense, model = Dense(problem), problem.run(ext.GGNMP(), ext.HMP(), ext.Variance())
    assert_blocks(model, "ggnmp", dense.ggn)
    assert_blocks(model, "hmp", dense.hessian)


def batch_norm_problem():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, C)
    return Problem(nn.Sequential(*layers), randn(5, 4))


def test_products_are_exact_with_batch_statistics():
    problem = build(batch_norm_problem)
    dense, model = Dense(problem), problem.run(ext.GGNMP(), ext.HMP())
    assert_blocks(model, "ggnmp", dense.ggn)
    assert_blocks(model, "hmp", dense.hessian)


@pytest.mark.parametrize(
    "extension", [ext.DiagGGNExact, ext.SqrtGGNMC, ext.DiagHessian, ext.KFRA, ext.PCHMP]
)
def test_batch_statistics_are_refused_elsewhere(extension):
    with pytest.raises(bpext.UnsupportedError, match=r"BatchNorm '1'.*`\.eval\(\)`"):
        build(batch_norm_problem).run(extension())


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def without_second_derivative(kind):
    if kind == "Cube":
        model = Net(lambda m, x: m.b(_Cube.apply(m.a(x))), a=nn.Linear(2, 2), b=nn.Linear(2, C))
        return Problem(model, randn(N, 2))
    model = nn.Sequential(nn.EmbeddingBag(5, 4, mode=kind), nn.Tanh(), nn.Linear(4, C))
    return Problem(model, torch.randint(5, (N, 4)))


@pytest.mark.parametrize("kind", ["Cube", "sum", "mean", "max"])
def test_gauss_newton_product_needs_no_second_derivative(kind):
    problem = build(lambda: without_second_derivative(kind))
    assert_blocks(problem.run(ext.GGNMP()), "ggnmp", Dense(problem).ggn)


@pytest.mark.parametrize("inplace", [False, True])
def test_hessian_product_through_hardsigmoid(inplace):
    if inplace and torch.__version__ < "2.14":
        pytest.skip("this torch does not tell which operation ran in place on a view")

    def make():
        act = nn.Hardsigmoid(inplace)
        model = Net(lambda m, x: m.b(act(m.a(x))).mean(1), a=nn.Linear(2, 2), b=nn.Linear(2, C))
        return Problem(model, 5 * randn(N, 2, 2))

    # The model is piecewise linear in each parameter, so the two matrices have equal blocks.
    problem = build(make)
    assert_blocks(problem.run(ext.HMP()), "hmp", Dense(problem).ggn)


def test_hessian_product_refuses_by_name():
    model = build(lambda: without_second_derivative("Cube")).run(ext.HMP())
    with pytest.raises(bpext.UnsupportedError, match="no second derivative for _Cube"):
        model.a.bias.hmp(randn(2))


def test_products_survive_a_step_another_pass_and_pickling():
    problem = build(problems.mlp)
    dense, model = Dense(problem), problem.run(ext.HMP())
    torch.optim.SGD(model.parameters(), 1.0).step()
    model(problem.x * 2).sum().backward()
    assert_blocks(model, "hmp", dense.hessian)
    assert model[0].bias.hmp(randn(5)).shape == (5,)
    with pytest.raises(bpext.UsageError, match="shape"):
        model[0].bias.hmp(randn(4))
    with pytest.raises(bpext.UsageError, match="cannot be stored"):
        pickle.loads(pickle.dumps(model))[0].bias.hmp(randn(5))


def test_product_refuses_a_changed_checkpoint():
    model = build(problems.checkpointed).run(ext.GGNMP())
    torch.optim.SGD(model.parameters(), 1.0).step()
    with pytest.raises(bpext.UsageError, match="checkpointed"):
        model.lift.bias.ggnmp(randn(3))


@pytest.mark.parametrize("drop_model", [False, True])
def test_products_hold_activations_only_while_they_are_held(drop_model):
    model, seen = extend(build(problems.mlp).model), []
    model[1].register_forward_hook(
        lambda *args: seen.append(weakref.ref(args[2].untyped_storage()))
    )
    gc.disable()
    try:
        with backpack(ext.GGNMP()):
            extend(nn.MSELoss())(model(randn(N, 4)), randn(N, C)).backward()
        assert seen[0]() is not None
        if drop_model:
            del model
        else:
            for parameter in model.parameters():
                del parameter.ggnmp
        assert seen[0]() is None
    finally:
        gc.enable()


class _Swish(nn.Module):
    def forward(self, x):
        return x / (1 + (-x).exp())


@pytest.mark.parametrize(("modify", "change"), [("clip", torch.relu), ("abs", torch.abs)])
@pytest.mark.parametrize("activation", [nn.Tanh(), _Swish(), lambda x: x * (2 * x).sigmoid()])
def test_positive_curvature_product(modify, change, activation):
    torch.manual_seed(0)
    seen = {}

    def body(m, x):
        seen["before"] = m.a(x)
        seen["after"] = m.act(seen["before"])
        return m.b(seen["after"]) + seen["before"][:, :C]

    problem = Problem(Net(body, a=nn.Linear(4, 5), act=activation, b=nn.Linear(5, C)), randn(N, 4))
    dense = Dense(problem)
    before, after = seen["before"], seen["after"]
    (slope,) = torch.autograd.grad(dense.out, after, dense.slope, retain_graph=True)
    (first,) = torch.autograd.grad(after, before, slope, create_graph=True)
    residual = change(torch.autograd.grad(first.sum(), before, retain_graph=True)[0]).flatten()
    inner = {name: problems.jacobian(before, p) for name, p in dense.parameters.items()}
    assert_blocks(
        problem.run(ext.PCHMP(modify=modify)),
        "pchmp",
        lambda name: dense.ggn(name) + inner[name].T @ (residual[:, None] * inner[name]),
    )


def test_square_root_with_subsampling():
    problem = build(problems.skips)
    whole = square_root(problem.run(ext.SqrtGGNExact()), "sqrt_ggn_exact").unflatten(0, (C, N))
    part = square_root(problem.run(ext.SqrtGGNExact([2, 0, 2])), "sqrt_ggn_exact")
    assert_close(part, whole[:, [2, 0, 2]].flatten(0, 1))
    assert problem.run(ext.SqrtGGNMC(4, [1])).a.bias.sqrt_ggn_mc.shape == (4, 1, 4)


@pytest.mark.parametrize("make", [problems.mlp, problems.folded])
def test_sampled_extensions_converge(make):
    problem = build(make)
    dense = Dense(problem)
    draws = 4000
    model = problem.run(ext.DiagGGNMC(draws), ext.BatchDiagGGNMC(draws), ext.SqrtGGNMC(draws))
    root = square_root(model, "sqrt_ggn_mc")
    pairs = [(root.T @ root, whole_ggn(dense))]
    for attribute, batch in [("diag_ggn_mc", False), ("diag_ggn_mc_batch", True)]:
        exact = dense.diagonals(dense.ggn, batch)
        pairs += [(getattr(p, attribute), exact[name]) for name, p in model.named_parameters()]
    assert max((found - exact).norm() / exact.norm() for found, exact in pairs) < 0.05


def test_large_vocabulary_needs_no_square_tensor():
    torch.manual_seed(0)
    model = extend(nn.Sequential(nn.Embedding(50_000, 4), nn.Linear(4, 50_000)))
    tokens = torch.randint(50_000, (2, 3))
    with backpack(ext.DiagGGNMC(), ext.KFAC()):
        extend(nn.CrossEntropyLoss())(model(tokens).view(6, -1), tokens.flatten()).backward()
    assert model[1].weight.diag_ggn_mc.max() > 0
    assert [factor.is_sparse for factor in model[1].weight.kfac] == [True, False]
    assert [factor.is_sparse for factor in model[0].weight.kfac] == [True, False]


def test_samples_mixed_inside_the_model():
    def body(m, x):
        hidden = m.a(x)
        return m.b((hidden - hidden.mean(0)).tanh())

    problem = build(lambda: Problem(Net(body, a=nn.Linear(4, 4), b=nn.Linear(4, C)), randn(N, 4)))
    dense = Dense(problem)
    with pytest.warns(bpext.SlowPathWarning):
        model = problem.run(ext.BatchDiagGGNExact())
    assert_results(model, {"diag_ggn_exact_batch": dense.diagonals(dense.ggn, batch=True)})


def test_model_that_computes_its_own_loss():
    problem = build(problems.folded)
    dense = Dense(problem)

    def body(m, tokens):
        return problem.value([m.loss], m.inner(tokens))

    model = extend(Net(body, inner=copy.deepcopy(problem.model), loss=nn.CrossEntropyLoss()))
    with backpack(ext.BatchDiagGGNExact()):
        model(problem.x).backward()
    assert_results(model.inner, {"diag_ggn_exact_batch": dense.diagonals(dense.ggn, batch=True)})


def test_results_are_differentiable_with_create_graph():
    problem = build(problems.mlp)
    model, loss = extend(copy.deepcopy(problem.model)), extend(nn.CrossEntropyLoss())
    with backpack(ext.DiagGGNExact()):
        torch.autograd.grad(
            problem.forward(model, [loss])[1], model.parameters(), create_graph=True
        )
    (found,) = torch.autograd.grad(model[2].weight.diag_ggn_exact.sum(), model[0].bias)

    def trace(step):
        moved = copy.deepcopy(problem)
        moved.model[0].bias.data[0] += step
        return Dense(moved).ggn("2.weight").trace()

    torch.testing.assert_close(found[0], (trace(1e-5) - trace(-1e-5)) / 2e-5, rtol=1e-6, atol=0)


def test_store_is_empty_after_a_failed_pass():
    def fail(module):
        raise KeyError(type(module).__name__)

    extension, problem = ext.DiagGGNExact(), build(problems.skips)
    with pytest.raises(KeyError):
        problem.run(extension, extension_hook=lambda m: isinstance(m, nn.Linear) and fail(m))
    assert len(extension.saved_quantities) == 0
    dense = Dense(problem)
    assert_results(problem.run(extension), {"diag_ggn_exact": dense.diagonals(dense.ggn)})


def test_operations_whose_batched_or_second_derivative_is_treacherous():
    def body(m, x):
        return -torch.cdist(m.a(x).logcumsumexp(-1), m.centres)

    problem = build(
        lambda: Problem(Net(body, a=nn.Linear(2, 2), centres=problems.weight(7, 2)), randn(N, 2))
    )
    with pytest.warns(bpext.SlowPathWarning, match="Cdist"):
        dense, model = Dense(problem), problem.run(ext.DiagGGNExact(), ext.GGNMP())
    assert_results(model, {"diag_ggn_exact": dense.diagonals(dense.ggn)})
    assert_blocks(model, "ggnmp", dense.ggn)


def test_selective_checkpointing():
    checkpointing = torch.utils.checkpoint

    def contexts():
        return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def block(m, hidden):
        return m.b(m.a(hidden).tanh().cummax(1).values)

    def body(m, x):
        return checkpointing.checkpoint(
            block, m, m.lift(x), use_reentrant=False, context_fn=contexts
        )

    torch.manual_seed(0)
    parts = {"lift": nn.Linear(2, 4), "a": nn.Linear(4, 4), "b": nn.Linear(4, C)}
    problem = Problem(Net(body, **parts), randn(N, 2))
    dense = Dense(Problem(Net(lambda m, x: block(m, m.lift(x)), **parts), problem.x))
    model = problem.run(ext.DiagGGNExact(), ext.BatchGrad())
    assert_results(model, {"diag_ggn_exact": dense.diagonals(dense.ggn)})
