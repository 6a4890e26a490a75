"""Kernels, posteriors and self-influence, against dense matrices."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

import bpext
from bpext import UsageError, curvature_operator, empirical_ntk, influence, self_influence
from bpext.core.forms import inner_products
from test.operators import dense
from test.operators.dense import close, identity, solved

BUILDS = [dense.tied, dense.convolutional]


def batches(case):
    return list(zip(case.x.split(dense.SIZES), case.y.split(dense.SIZES)))


def made(case, kind, **options):
    return curvature_operator(case.model, case.loss, batches(case), kind, **options)


def slopes(case, x):
    return dense.jacobian(case.model(x), dense.trainable(case.model)).unflatten(0, (len(x), -1))


def inverse(operator, damping):
    return torch.linalg.inv(operator @ identity(operator) + damping * identity(operator))


@pytest.mark.parametrize("by_factors", [False, True])
@pytest.mark.parametrize("build", BUILDS)
def test_the_kernel(build, by_factors, monkeypatch):
    monkeypatch.setattr(inner_products, "_work", lambda *_: 0 if by_factors else 10**18)
    case = solved(build)
    for first, second in (case.x[:3], case.x[3:5]), (case.x[:1], case.x), (case.x[:3], None):
        other = first if second is None else second
        expected = torch.einsum("ncp,mdp->ncmd", slopes(case, first), slopes(case, other))
        close(empirical_ntk(case.model, first, second), expected)


@pytest.mark.parametrize("kind", ["diag_ggn", "kfac", "ekfac"])
@pytest.mark.parametrize("build", BUILDS)
def test_the_variance_of_each_output(build, kind):
    case = solved(build)
    operator = made(case, kind)
    by_name = {name: 0.1 + name.startswith(("mix", "8")) for name in operator.shapes}
    sizes = torch.tensor([len(places) for places in case.places().values()])
    shifts = torch.tensor([*by_name.values()], dtype=torch.float64).repeat_interleave(sizes)
    covariance = inverse(operator, shifts)
    for x in case.x[:3], case.x[:1]:
        expected = torch.einsum("ncp,pq,ncq->nc", own := slopes(case, x), covariance, own)
        close(operator.predictive_variance(case.model, x, by_name), expected)
    close(operator.solve(identity(operator), by_name), covariance)
    close(operator.logdet(by_name), -covariance.logdet())


def test_samples_have_the_inverse_as_their_covariance():
    operator = made(solved(dense.tied), "ekfac")
    draws = operator.sample(40_000, 0.05, generator=torch.Generator().manual_seed(0))
    assert draws.shape == (operator.shape[0], 40_000)
    close(draws @ draws.T / 40_000, inverse(operator, 0.05), 0.04)


def test_what_does_not_fit_the_operator_is_named():
    case = solved(dense.tied)
    operator = made(case, "kfac")
    damping = dict.fromkeys(operator.shapes, 1.0)
    with pytest.raises(UsageError, match="share a block"):
        operator.sample(1, damping | {"mix.bias": 2.0})
    with pytest.raises(UsageError, match=r"'mix\.bais'"):
        operator.sample(1, damping | {"mix.bais": 2.0})
    with pytest.raises(UsageError, match="other trainable parameters"):
        operator.predictive_variance(nn.Linear(2, 2), torch.randn(3, 2), 1.0)


@pytest.mark.parametrize("kind", ["ggn", "hessian", "fisher", "ekfac"])
def test_products_and_solves_are_differentiable_in_the_vector(kind):
    operator = made(solved(dense.tied), kind)
    matrix, v = (
        operator @ identity(operator),
        torch.randn(operator.shape[0]).double().requires_grad_(),
    )
    (grad,) = torch.autograd.grad(v @ (operator @ v), v, create_graph=True)
    close(grad.detach(), 2 * matrix @ v.detach())
    close(torch.autograd.grad(grad.sum(), v)[0], 2 * matrix.sum(1))
    if kind == "ekfac":
        operator.solve(v, 0.1).sum().backward()
        close(v.grad, inverse(operator, 0.1).sum(1))


@pytest.mark.parametrize("size", [1e-7, 1e3])
def test_float16_products_are_linear(size):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).half()
    x, y, v = torch.randn(64, 8).half(), torch.randint(3, (64,)), torch.randn(99) * size
    found = curvature_operator(model, nn.CrossEntropyLoss(), [(x, y)]) @ v
    with bpext.backpack(bpext.extensions.GGNMP()):
        F.cross_entropy(bpext.extend(model)(x), y).backward()
    block = model[0].weight.ggnmp(v[:64].view(8, 8)).flatten()
    ggn = dense.reference(
        bpext.unextend(model).double(), nn.CrossEntropyLoss(), x.double(), y
    ).matrices["ggn"]
    close(found, ggn @ v.double(), 0.01)
    close(block, ggn[:64, :64] @ v[:64].double(), 0.01)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(5, 3), nn.Conv1d(3, 2, 2, padding=1)
        self.narrow, self.head = nn.Linear(2, 1), nn.Linear(1, 5)

    def forward(self, tokens):
        h = self.conv(self.table(tokens).mT)[..., :-1].mT
        return self.head(self.narrow(h).sub(0.1).relu().cumsum(1)).mT


@pytest.mark.parametrize("columns", ["exact", "empirical"])
@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_masked_padding_changes_no_factor(kind, columns):
    torch.manual_seed(3)
    model, x, y = Causal().double(), torch.randint(5, (6, 3)), torch.randint(5, (6, 3))
    short, long = (
        curvature_operator(model, nn.CrossEntropyLoss(), [batch], kind, columns=columns)
        for batch in ((x, y), (F.pad(x, (0, 9)), F.pad(y, (0, 9), value=-100)))
    )
    close(long @ identity(long), short @ identity(short), 1e-7)
    if kind == "kfac":  # Positions at which the only unit is off still count.
        rows = F.pad(model.conv(model.table(x).mT)[..., :-1].mT.flatten(0, 1), (0, 1), value=1)
        assert 0 < (model.narrow(rows[:, :2]) < 0.1).sum() < len(rows)
        block = next(x for x in long.blocks if x.names[0] == "narrow.weight")
        close(block.factors[1], rows.T.detach() @ rows.detach() / len(rows))


def test_a_failed_save_and_a_damaged_file(tmp_path, monkeypatch):
    operator, path = made(solved(dense.tied), "ekfac"), tmp_path / "operator.pt"
    operator.save(path)
    content = path.read_bytes()
    monkeypatch.setattr(torch, "save", lambda _, file: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        operator.save(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == content
    place = content.index(operator.blocks[-1].factors[0].numpy().tobytes())
    for damaged in content[:-99], b"text", content[:place] + b"\xff" * 4 + content[place + 4 :]:
        with pytest.raises(UsageError, match="damaged"):
            bpext.load_operator(io.BytesIO(damaged))


@pytest.mark.parametrize("method", ["dot", "ekfac", "cg"])
@pytest.mark.parametrize("build", BUILDS)
def test_self_influence(build, method):
    case = solved(build)
    matrix = {
        "dot": identity(made(case, "diag_ggn")),
        "cg": made(case, "ggn"),
        "ekfac": made(case, "ekfac"),
    }[method]
    inner = matrix if method == "dot" else inverse(matrix, 0.5)
    expected = (case.gradients @ inner * case.gradients).sum(1)
    arguments = case.model, case.loss, batches(case), method, 0.5
    close(self_influence(*arguments), expected, 1e-7)
    if method != "cg":
        values, indices = self_influence(*arguments, top_k=3)
        assert indices.equal(expected.topk(3).indices)
        close(values, expected[indices], 1e-7)


@pytest.mark.parametrize("kind", ["diag_ggn", "kfac", "ggn"])
def test_a_given_curvature_and_the_best_scores(kind):
    case = solved(dense.tied)
    operator, arguments = made(case, kind), (case.model, case.loss, batches(case))
    expected = case.gradients @ inverse(operator, 0.5) @ case.gradients.T
    options = {"curvature": operator, "damping": 0.5}
    close(self_influence(*arguments, **options), expected.diag(), 1e-7)
    close(influence(*arguments, batches(case)[:1], **options), expected[:4], 1e-7)
    values, indices = influence(
        *arguments, batches(case)[:1], top_k=2, queries_at_once=3, **options
    )
    assert indices.equal(expected[:4].topk(2).indices)
    close(values, expected[:4].topk(2).values, 1e-7)


@pytest.mark.parametrize("size", [1, 7, 60])
def test_equal_scores_come_in_the_order_of_the_samples(size):
    model, (loss, x, y), best = dense.repeated()
    train = list(zip(x.split(size), y.split(size)))
    _, indices = influence(model, loss, train, [(x[:1], y[:1])], "dot", top_k=25)
    assert indices[0].tolist() == best[:25]
    assert self_influence(model, loss, train, "dot", top_k=25)[1].tolist() == best[:25]


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum, torch.clone])
def test_a_query_loss_counts_each_sample_alone(reduce):
    def margin(logits, labels):
        return logits.gather(1, labels[:, None])[:, 0] - logits.logsumexp(1) / 2

    case = solved(dense.convolutional)
    queries = dense.jacobian(margin(case.model(case.x), case.y), dense.trainable(case.model))
    arguments = case.model, case.loss, batches(case), batches(case), "dot"
    found = influence(*arguments, query_loss=lambda *x: reduce(margin(*x)))
    close(found, queries @ case.gradients.T)


def test_inputs_that_cannot_be_served_are_named():
    model, loss, x = nn.Linear(2, 2), nn.MSELoss(), torch.randn(4, 2)
    table = data.TensorDataset(x, x)
    mistakes = {
        "shuffle=False": data.DataLoader(table, 2, sampler=data.DistributedSampler(table, 1, 0)),
        "`group`": data.DataLoader(table, 2, sampler=data.DistributedSampler(table, 2, 0, False)),
        "DataLoader": table,
        "hold a str": [(["a", "b"], x)],
        "hold a ndarray": [(x.numpy(), x)],
        "is a str": ["some", "text"],
    }
    for words, train in mistakes.items():
        with pytest.raises((UsageError, TypeError), match=words):
            self_influence(model, loss, train, "dot")
    with pytest.raises(UsageError, match="broadcast"):
        curvature_operator(model, nn.MSELoss(reduction="sum"), [(x, x[:, :1])])
