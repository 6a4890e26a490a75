"""The model is left as it was, and what cannot be right is refused."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import bpext
from bpext import SolveError, UsageError, curvature_operator, influence
from test.hostile import Net
from test.operators.dense import KINDS, close, convolutional, reference, solved, tied


def vector(case):
    return torch.randn(case.gradients.shape[1], dtype=torch.float64)


def state(*modules):
    parts = [part for module in modules for part in module.modules()]
    tensors = [x for module in modules for x in (*module.parameters(), *module.buffers())]
    return (
        [(sorted(vars(part)), part.training, list(part._forward_hooks)) for part in parts],
        [
            (id(x), x.tolist(), x._version, id(x.grad), {k: id(v) for k, v in vars(x).items()})
            for x in tensors
        ],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("extended", [False, True])
def test_nothing_is_left_on_the_model(extended):
    case = solved(convolutional)
    model, loss, v = copy.deepcopy(case.model), copy.deepcopy(case.loss), vector(case)
    if extended:
        with bpext.backpack(bpext.extensions.DiagGGNMC(), bpext.extensions.BatchGrad()):
            bpext.extend(loss)(bpext.extend(model)(case.x), case.y).backward()
    model[0].weight.register_post_accumulate_grad_hook(lambda _: pytest.fail("a hook ran"))
    before = state(model, loss)
    with torch.inference_mode(), bpext.backpack(bpext.extensions.BatchL2Grad()):
        for kind in KINDS:
            found = curvature_operator(model, loss, case.batches, kind) @ v
            if kind in case.matrices:
                close(found, case.matrices[kind] @ v)
        influence(model, loss, case.batches, case.batches[:1], "cg", 1, tolerance=0.1)
    with pytest.raises(UsageError, match="not finite"):
        curvature_operator(model, loss, [*case.batches, (case.x / 0, case.y)], "ekfac")
    assert state(model, loss) == before


def test_batch_statistics_are_loud_and_the_running_ones_stay():
    case = solved(convolutional)
    model, v = copy.deepcopy(case.model).train(), vector(case)
    matrices = reference(copy.deepcopy(model), case.loss, case.x, case.y).matrices
    before = state(model)
    with pytest.warns(bpext.BatchNormWarning):
        for kind in ("ggn", "hessian"):
            operator = curvature_operator(model, case.loss, [(case.x, case.y)], kind)
            close(operator @ v, matrices[kind] @ v)
        # There is no EKFAC to precondition with.
        close(operator.solve(matrices[kind] @ v + 1e3 * v, 1e3), v, 1e-8)
        with pytest.raises(bpext.UnsupportedError, match="BatchNorm '1'"):
            curvature_operator(model, case.loss, case.batches, "kfac")
    assert state(model) == before


@pytest.mark.parametrize("kind", ["ggn", "hessian", "fisher", "diag_ggn"])
def test_a_shuffling_loader_and_a_checkpoint_change_nothing(kind):
    case, options = solved(tied), {"forward": lambda m, x: checkpoint(m, x, use_reentrant=False)}
    loader, v = DataLoader(TensorDataset(case.x, case.y), 3, shuffle=True), vector(case)
    close(
        curvature_operator(case.model, case.loss, loader, kind, **options) @ v,
        case.matrices[kind] @ v,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_coarser_dtypes(dtype):
    case = solved(tied)
    model, v = copy.deepcopy(case.model).to(dtype), vector(case)
    tolerance = 20 * torch.finfo(dtype).eps
    matrices = reference(copy.deepcopy(model).double(), case.loss, case.x, case.y).matrices
    for kind, matrix in matrices.items():
        operator = curvature_operator(model, case.loss, case.batches, kind)
        assert operator.dtype == torch.float32 and (operator @ v.to(dtype)).dtype == dtype
        close(operator @ v, matrix @ v, tolerance)
    found = influence(model, case.loss, case.batches, case.batches, "cg", 1.0)
    inverse = (matrices["ggn"] + torch.eye(len(v))).inverse()
    assert found.dtype == torch.float32
    close(found, case.gradients @ inverse @ case.gradients.T, 1e-4 + tolerance)


class Once:
    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return self.batches


def test_batches_that_cannot_be_read_twice():
    case = solved(tied)
    for kind in KINDS:
        with pytest.raises(UsageError, match="generator does not allow"):
            curvature_operator(case.model, case.loss, (x for x in case.batches), kind)
    for kind in ("ggn", "ekfac"):
        with pytest.raises(UsageError, match="cannot be read twice"):
            curvature_operator(case.model, case.loss, Once(case.batches), kind) @ vector(case)
    loader = DataLoader(TensorDataset(case.x, case.y), 3, shuffle=True, drop_last=True)
    with pytest.raises(UsageError, match="drop_last"):
        curvature_operator(case.model, case.loss, loader) @ vector(case)


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.layer, self.noise = nn.Linear(3, 2), noise

    def forward(self, x):
        return self.layer(x) * self.noise()


def test_random_models():
    batches, loss = [(torch.randn(4, 3), torch.randn(4, 2))], nn.MSELoss()
    hidden = nn.Sequential(nn.Dropout(), nn.Linear(3, 2))
    hidden[1].weight.data.zero_()
    for model in (hidden, Noisy(lambda: torch.rand(2)).eval()):
        for kind in KINDS:
            with pytest.raises(UsageError, match=r"random.*model\.eval"):
                curvature_operator(model, loss, batches, kind)
    for kind in ("ggn", "hessian", "fisher", "ekfac"):
        with pytest.raises(UsageError, match=r"random.*model\.eval"):
            curvature_operator(Noisy(random.Random(0).random), loss, batches, kind) @ torch.ones(8)
    operator = curvature_operator(hidden.eval(), loss, batches)
    hidden.train()
    with pytest.raises(UsageError, match="random"):
        operator @ torch.ones(8)
    harmless = Noisy(lambda: float(torch.rand(()) < 2)).eval()
    assert (curvature_operator(harmless, loss, batches) @ torch.ones(8)).any()


def test_a_model_that_has_changed():
    case = solved(tied)
    model = copy.deepcopy(case.model)
    operator = curvature_operator(model, case.loss, case.batches)
    model.gain.data += 0.1
    with pytest.raises(UsageError, match="model has changed"):
        operator @ vector(case)
    model.gain.requires_grad_(False)
    with pytest.raises(UsageError, match="frozen"):
        operator @ vector(case)


def test_solves_that_cannot_succeed():
    case = solved(tied)
    made = {kind: curvature_operator(case.model, case.loss, case.batches, kind) for kind in KINDS}
    with pytest.raises(SolveError, match="indefinite"):
        made["hessian"].solve(vector(case), 1e-3)
    with pytest.raises(SolveError, match=r"after 2 iterations.*max_iterations"):
        made["ggn"].solve(vector(case), 1e-3, max_iterations=2)
    with pytest.raises(SolveError, match="not finite"):
        made["ggn"].solve(vector(case) / 0, 1)
    for kind in KINDS[2:]:
        with pytest.raises(SolveError, match="singular"):
            made[kind].solve(vector(case), 0, max_iterations=30)
    with pytest.raises(SolveError, match="'unused' is singular"):
        made["kfac"].logdet(0)


@pytest.mark.parametrize("kind", ["ggn", "kfac"])
def test_a_loss_without_curvature_is_refused(kind):
    batches = [(torch.randn(4, 3), torch.randn(4, 2))]
    with pytest.raises(bpext.UnsupportedError, match="is zero"):
        curvature_operator(nn.Linear(3, 2), nn.L1Loss(), batches, kind) @ torch.ones(8)


@pytest.mark.parametrize("kind", ["ggn", "hessian", "fisher", "diag_ggn"])
def test_log_softmax_with_nll_loss_is_cross_entropy(kind):
    layers = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double()
    x, y = torch.randn(8, 3, 2).double(), torch.randint(4, (8, 3))
    y[0, :2] = -100
    logits = Net(lambda m, x: m.layers(x).mT, layers=layers)
    case = reference(logits, nn.CrossEntropyLoss(), x, y)
    model, v = Net(lambda m, x: m.layers(x).log_softmax(2).mT, layers=layers), vector(case)
    operator = curvature_operator(model, nn.NLLLoss(), case.batches, kind)
    close(operator @ v, case.matrices[kind] @ v)


@pytest.mark.parametrize("kind", ["ggn", "hessian"])
def test_hooks_do_not_change_a_product(kind):
    case = solved(tied)
    model, v = copy.deepcopy(case.model), vector(case)
    model.gain.register_hook(torch.sign)
    close(curvature_operator(model, case.loss, case.batches, kind) @ v, case.matrices[kind] @ v)


def test_wrong_calls():
    case = solved(tied)
    arguments = case.model, case.loss, case.batches
    operator, v = curvature_operator(*arguments), vector(case)
    future, other = io.BytesIO(), io.BytesIO()
    torch.save({"format": "bpext.curvature_operator", "version": 2}, future)
    torch.save(case.model.state_dict(), other)
    masked = [(case.x, torch.full_like(case.y, -100))]
    for error, text, call in [
        (ValueError, "kind must be", lambda: curvature_operator(*arguments, "gn")),
        (ValueError, "belong to", lambda: curvature_operator(*arguments, mc_samples=2)),
        (ValueError, "columns must", lambda: curvature_operator(*arguments, "kfac", columns="mc")),
        (ValueError, "method must", lambda: influence(*arguments, case.batches, "kfac")),
        (ValueError, "damping", lambda: operator.solve(v, -1)),
        (UsageError, "preconditioner", lambda: operator.solve(v, 1, preconditioner=operator)),
        (UsageError, "require grad", lambda: operator @ v[1:]),
        (TypeError, "parameters_to_vector", lambda: operator @ [v]),
        (UsageError, "no samples", lambda: curvature_operator(*arguments[:2], [])),
        (UsageError, "no samples", lambda: influence(*arguments, [], "dot")),
        (UsageError, "masked", lambda: curvature_operator(*arguments[:2], masked, "kfac")),
        (bpext.UnsupportedError, "diag_ggn", operator.trace),
        (bpext.UnsupportedError, "diag_ggn", operator.logdet),
        (bpext.UnsupportedError, "cannot be saved", lambda: operator.save(io.BytesIO())),
        (UsageError, "version 2", lambda: bpext.load_operator(io.BytesIO(future.getvalue()))),
        (UsageError, "holds no", lambda: bpext.load_operator(io.BytesIO(other.getvalue()))),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_samples_in_place_of_batches_are_refused():
    x, y, loss = torch.randn(4, 2), torch.randn(4, 3), nn.MSELoss()
    for model, train in (nn.Linear(2, 3), list(zip(x, y))), (nn.Linear(3, 3), TensorDataset(y, y)):
        with pytest.raises(UsageError, match="Pass a DataLoader"):
            influence(model, loss, train, [(train[0][0][None], y[:1])], "dot")
