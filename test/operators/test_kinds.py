"""Each kind of operator against dense matrices, on uneven batches."""

import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import curvature_operator
from bpext.core.kernels import costs
from test.operators.dense import (
    PROBLEMS,
    attending,
    close,
    convolutional,
    identity,
    reference,
    solved,
    tied,
)


def made(case, kind, **options):
    return curvature_operator(case.model, case.loss, case.batches, kind, **options)


@pytest.mark.parametrize("kind", ["ggn", "hessian", "fisher", "diag_ggn"])
@pytest.mark.parametrize("build", PROBLEMS)
def test_products_equal_the_dense_matrix(build, kind):
    case = solved(build)
    operator, expected = made(case, kind), case.matrices[kind]
    vectors = torch.randn(len(expected), 6, dtype=torch.float64)
    assert operator.shape == expected.shape
    for v in (vectors, vectors[:, :2], vectors[:, 0]):
        close(operator @ v, expected @ v)


@pytest.mark.parametrize("kind", ["ggn", "hessian", "fisher"])
def test_conjugate_gradients_solve(kind):
    case = solved(tied)
    matrix = case.matrices[kind]
    damping = 0.05 - 2 * float(torch.linalg.eigvalsh(matrix)[0])
    v = torch.randn(len(matrix), 3, dtype=torch.float64) * torch.tensor(
        [1e-200, 0, 1], dtype=torch.float64
    )
    operator = made(case, kind)
    found, expected = (
        operator.solve(v, damping),
        torch.linalg.solve(matrix + damping * identity(operator), v),
    )
    for column in range(3):
        close(found[:, column], expected[:, column], 1e-8)


def test_other_preconditioners_give_the_same_solution():
    case = solved(tied)
    operator = made(case, "fisher")
    v = torch.randn(operator.shape[0], dtype=torch.float64)
    expected = torch.linalg.solve(case.matrices["fisher"] + identity(operator), v)
    for preconditioner in (None, made(case, "diag_ggn")):
        close(operator.solve(v, 1, preconditioner=preconditioner), expected, 1e-8)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("diag_ggn", {}),
        ("kfac", {}),
        ("ekfac", {"mc_samples": 2}),
        ("kfac", {"largest_factor": 3}),
        ("ekfac", {"joint_bias": False, "columns": "empirical"}),
    ],
)
@pytest.mark.parametrize("build", [tied, convolutional, attending])
def test_solve_trace_and_logdet_are_exact_and_survive_saving(build, kind, options):
    operator, file = made(solved(build), kind, **options), io.BytesIO()
    eye = identity(operator)
    matrix = operator @ eye
    close(matrix, matrix.T)
    operator.save(file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["version"] == 1
    for one in (operator, bpext.load_operator(io.BytesIO(file.getvalue()))):
        damping = torch.tensor(0.01, dtype=torch.float64, requires_grad=True)
        inverse, logdet = torch.linalg.inv(matrix + 0.01 * eye), one.logdet(damping)
        close(one.solve(eye, 0.01), inverse)
        close(one @ eye[0], matrix[0])
        close(one.trace(), matrix.trace())
        close(logdet, (matrix + 0.01 * eye).logdet())
        close(torch.autograd.grad(logdet, damping)[0], inverse.trace())
        assert (one.kind, one.shapes, one.dtype) == (kind, operator.shapes, torch.float64)


def layer_factors(case, name, columns, joint):
    """KFAC's factors [B, A] of a layer from their definition, and the order of its entries."""
    layer, seen = case.model.get_submodule(name), []

    def hook(_, inputs, output):
        seen.append((inputs[0].detach(), output))
        return output.clone()

    with layer.register_forward_hook(hook):
        outputs = case.model(case.x)
    ((inputs, hidden),) = seen
    order = case.places()[f"{name}.weight"].view(layer.weight.shape)
    if isinstance(layer, nn.Embedding):
        rows, order = F.one_hot(inputs, len(order)).double(), order.T
    elif isinstance(layer, nn.ConvTranspose2d):
        rows = F.unfold(inputs, 2, padding=1).mT.unflatten(2, (-1, 4)).flip(3).flatten(2)
        order = order.transpose(0, 1)
    elif isinstance(layer, nn.Conv2d):
        rows = F.unfold(inputs, 2).mT.unflatten(2, (layer.groups, -1))
    else:
        rows = inputs
    rows, order = rows.flatten(0, -2), order.flatten(1)
    if joint:
        rows = F.pad(rows, (0, 1), value=1)
        order = torch.cat([order, case.places()[f"{name}.bias"][:, None]], 1)
    free = outputs.detach().requires_grad_()
    if columns == "exact":
        inner = torch.autograd.functional.hessian(lambda z: case.loss(z, case.y), free)
        values, vectors = torch.linalg.eigh(inner.reshape(free.numel(), -1))
        seeds = (vectors * values.clamp(min=0).sqrt()).T.reshape(-1, *free.shape)
    else:
        alone = [case.loss(z[None], y[None]) for z, y in zip(free, case.y)]
        seeds = [torch.autograd.grad(x, free)[0].nan_to_num(0) / len(free) ** 0.5 for x in alone]
    grads = torch.stack([torch.autograd.grad(outputs, hidden, x, True)[0] for x in seeds])
    grads = (grads.movedim(2, -1) if "Conv" in type(layer).__name__ else grads).flatten(0, -2)
    if isinstance(layer, nn.Linear):  # Positions that no term of the loss reads do not count.
        rows = rows[grads.view(len(seeds), len(rows), -1).abs().amax((0, 2)) > 1e-6]
    return grads.T @ grads, rows.T @ rows / len(rows), order.flatten()


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("columns", ["exact", "empirical"])
@pytest.mark.parametrize(
    ("build", "layers"), [(tied, ["mix"]), (convolutional, ["0", "3", "5", "8"])]
)
def test_factored_kinds_equal_their_definitions(build, layers, columns, joint):
    case = solved(build)
    whole = case.matrices["ggn" if columns == "exact" else "fisher"]
    kfac = torch.block_diag(*(whole[own][:, own] for own in case.places().values()))
    ekfac = kfac.clone()
    for name in layers:
        outputs, inputs, own = layer_factors(case, name, columns, joint)
        basis = torch.kron(*(torch.linalg.eigh(x)[1].contiguous() for x in (outputs, inputs)))
        values = (basis.T @ whole[own][:, own] @ basis).diag()
        kfac[own[:, None], own] = torch.kron(outputs, inputs)
        ekfac[own[:, None], own] = basis * values @ basis.T
    for kind, expected in (("kfac", kfac), ("ekfac", ekfac)):
        operator = made(case, kind, columns=columns, joint_bias=joint)
        close(operator @ identity(operator), expected, 1e-8)


def test_an_embedding_has_a_diagonal_factor_and_its_rows_own_eigenvalues():
    model = nn.Sequential(nn.Embedding(7, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2)).double()
    case = reference(model, nn.CrossEntropyLoss(), torch.randint(6, (8, 2)), torch.randint(2, (8,)))
    outputs, inputs, own = layer_factors(case, "0", "exact", False)
    basis = torch.kron(torch.linalg.eigh(outputs)[1].contiguous(), torch.eye(7).double())
    values = (basis.T @ case.matrices["ggn"][own][:, own] @ basis).diag()
    for kind, block in (("kfac", torch.kron(outputs, inputs)), ("ekfac", basis * values @ basis.T)):
        operator = made(case, kind, columns="exact")
        close((operator @ identity(operator))[own][:, own], block)


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_sampled_columns_approach_the_exact_ones_and_follow_the_seed(kind):
    case = solved(tied)
    exact = made(case, kind, columns="exact")
    eye = identity(exact)
    close(made(case, kind, mc_samples=500) @ eye, exact @ eye, 0.05)
    first, again, other = (made(case, kind, seed=seed) @ eye for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


class Odd(nn.Module):
    """A weight [in, out], a vector that is a bias by name only, and a use that varies."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(2))
        self.varied, self.empty = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.ones(0))

    def forward(self, x):
        x = x @ self.varied if len(x) > 1 else (x[..., None] * self.varied).sum(1)
        return (x @ self.weight).tanh() * self.bias


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_structure_is_taken_from_the_gradients_and_not_from_names(kind):
    case = reference(Odd().double(), nn.MSELoss(), *torch.randn(8, 5).double().split([3, 2], 1))
    operator = made(case, kind, columns="exact")
    found, places = operator @ identity(operator), case.places()
    for own in (places["bias"], places["varied"]):
        close(found[own][:, own], case.matrices["ggn"][own][:, own])
    assert not found[places["weight"]][:, places["bias"]].any()


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_a_bias_that_is_subtracted_keeps_its_own_block(kind):
    model = Flipped().double()
    model.forward = lambda x: x @ model.weight - model.bias
    case = reference(model, nn.MSELoss(), *(torch.randn(8, 5).double() + 2).split([3, 2], 1))
    operator = made(case, kind, columns="exact")
    blocks = torch.block_diag(torch.ones(6, 6), torch.ones(2, 2))
    close(operator @ identity(operator), case.matrices["ggn"] * blocks)


class Flipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
@pytest.mark.parametrize("build", [Flipped, lambda: nn.Linear(3, 2)])
def test_joint_block_of_linear_regression_is_the_whole_hessian(build, kind):
    case = reference(build().double(), nn.MSELoss(), *torch.randn(8, 5).double().split([3, 2], 1))
    operator = made(case, kind, columns="exact")
    close(operator @ identity(operator), case.matrices["hessian"])
    close(operator.solve(identity(operator), 0), case.matrices["hessian"].inverse())


def test_wide_factors_are_added_in_strips(monkeypatch):
    monkeypatch.setattr(costs, "symmetric_strips", lambda rows, *_: 1 + (rows > 1))
    model, (x, y) = nn.Linear(300, 1).double(), torch.randn(8, 301).double().split([300, 1], 1)
    batches = list(zip(x.split([4, 1, 3]), y.split([4, 1, 3])))
    operator = curvature_operator(model, nn.MSELoss(), batches, "kfac", columns="exact")
    rows = F.pad(x, (0, 1), value=1)
    close(operator @ identity(operator), rows.T @ rows / 4)


def test_scipy_finds_the_extreme_eigenvalues():
    linalg = pytest.importorskip("scipy.sparse.linalg")
    case = solved(tied)
    operator, matrix = made(case, "hessian").to_scipy(), case.matrices["hessian"]
    found = linalg.eigsh(operator, 2, which="BE", tol=1e-6, return_eigenvectors=False)
    close(torch.from_numpy(found).sort()[0], torch.linalg.eigvalsh(matrix)[[0, -1]], 1e-7)
    v = torch.randn(len(matrix), 2, dtype=torch.complex128)
    torch.testing.assert_close(torch.from_numpy(operator.H @ v.numpy()), matrix.to(v) @ v)


@pytest.mark.parametrize("kind", ["diag_ggn", "kfac", "ekfac"])
def test_an_operator_of_version_1_opens(kind):
    """The files, and what they gave when they were saved, are from the release of that format."""
    stored = torch.load(Path(__file__).parents[1] / "data" / "operators_v1.pt")
    operator = bpext.load_operator(io.BytesIO(bytes(stored[kind]["file"].tolist())))
    torch.testing.assert_close(operator @ stored["vector"], stored[kind]["product"])
    torch.testing.assert_close(operator.solve(stored["vector"], 0.1), stored[kind]["solution"])
