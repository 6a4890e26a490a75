"""What happens to the samples between a model and the loss, and what `mark_samples` states."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend, mark_samples
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test.reference import assert_first_order, gradients_of_terms, per_sample_gradients

N = 4
LABELS = torch.tensor([1, 0, 3, 1])
MASK = torch.tensor([True, False, True, True])
slow = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def mlp():
    return nn.Sequential(nn.Linear(N, N), nn.Tanh(), nn.Linear(N, N)).double()


def data(*shape):
    return torch.randn(*shape, N, dtype=torch.float64)


def run(loss):
    with backpack(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance()):
        loss.backward()


def each(z):
    return F.cross_entropy(z, LABELS, reduction="none")


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.slope = 2 * z.detach()
        return z.square().sum(1)

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope * grad[:, None]


SEPARATE = {
    "mean": lambda z: F.cross_entropy(z, LABELS, label_smoothing=0.1),
    "by hand": lambda z: (z.logsumexp(1) - z[torch.arange(N), LABELS]).mean(),
    "count": lambda z: (each(z) * MASK).sum() / MASK.sum(),
    "root": lambda z: z.square().mean().sqrt(),
    "norm": lambda z: z.norm(),
    "selected losses": lambda z: each(z)[MASK].mean(),
    "selected rows": lambda z: F.cross_entropy(z[MASK], LABELS[MASK]),
    "selected twice": lambda z: F.mse_loss(z[MASK], z.sin()[MASK]),
    "positive entries": lambda z: z[z > 0].log().mean(),
    "hardest": lambda z: each(z).topk(2).values.mean(),
    "worst": lambda z: each(z).max(),
    "mean of means": lambda z: z.square().mean(0).mean(),
    "weighted columns": lambda z: (z.softmax(1).mean(0) * torch.arange(N)).sum(),
    "common factor": lambda z: (each(z) / each(z).sum().sqrt()).sum(),
    "ratio of totals": lambda z: z.sigmoid().sum() / z.square().sum(),
    "tasks": lambda z: torch.stack([each(z).mean(), z.square().mean()]).log().sum(),
    "loop": lambda z: sum((row / row.norm()).exp().sum() for row in z),
    "loop that subtracts": lambda z: (-each(z)[0] - each(z)[1] - each(z)[2] - each(z)[3]).exp(),
    "stacked loop": lambda z: torch.stack([row.sum() for row in z]).square().mean(),
    "cosine": lambda z: F.cosine_similarity(z, z.sin()).mean(),
    "fixed keys": lambda z: each(z @ torch.eye(N).to(z)).mean(),
    "own target": lambda z: (z * z.detach().sin()).sum(),
    "function": lambda z: Fused.apply(z).sqrt().sum(),
    "margin": lambda z: F.multi_margin_loss(z, LABELS),
    "joined": lambda z: torch.cat([z, z.sin()]).square().mean(),
    # What is detached is a constant, like a label.
    "detached negatives": lambda z: each(z @ z.detach().T).mean(),
    "normalised ones": lambda z: (F.normalize(z) @ F.normalize(z.detach()).T / 2).exp().sum(),
    "detached with a queue": lambda z: (
        (torch.cat([z.detach(), z.detach().cos()]) @ z.T).exp().sum()
    ),
    "detached by einsum": lambda z: torch.einsum("nd,md->nm", z, z.detach()).exp().sum(),
    "detached distances": lambda z: torch.cdist(z, 2 * z.detach()).sum(),
    "detached cosines": lambda z: F.cosine_similarity(z[:, None], z.detach()[None], 2).exp().sum(),
}
COUPLED = {
    "contrastive": lambda z: each(z @ z.sin().T).mean(),
    "distances": lambda z: torch.cdist(z, z.sin()).sum(),
    "pairs": lambda z: (z[:, None] - z[None]).relu().mean(),
    "neighbours": lambda z: F.mse_loss(z[1:], z[:-1]),
    "mined": lambda z: (z - z[LABELS]).norm(dim=1).sum(),
    "centred": lambda z: (z - z.mean(0)).square().sum(),
    "centred by a scalar": lambda z: (z - z.mean()).square().sum(),
    "softmax over samples": lambda z: z.log_softmax(0)[:, 0].sum(),
    "covariance": lambda z: (z.T @ z).square().sum(),
    "variance": lambda z: z.var(),
    "batch norm": lambda z: F.batch_norm(z, None, None, training=True).sin().sum(),
    "determinant": lambda z: z.det(),
    "margin over samples": lambda z: F.multi_margin_loss(z[:, 0], LABELS[0]),
    "two rows": lambda z: (z[0] * z[1]).sum(),
    "against one number": lambda z: (z - z[:, 0][0]).square().sum(),
    "against one slice": lambda z: (z - z[:1, :1]).square().sum(),
    "against one row's total": lambda z: (z - z[0].sum()).square().sum(),
    "loop over pairs": lambda z: sum((z[n].sum() - z[n + 2].sum()).sin() for n in range(2)),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_common_factors_draw_no_warning(name):
    model, x = extend(mlp()), data(N)
    expected = per_sample_gradients(model, z := model(x), SEPARATE[name](z))
    run(SEPARATE[name](model(x)))
    assert_first_order(model, expected)


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        *((name, False) for name in COUPLED),
        ("contrastive", True),
        ("covariance", True),
    ],
)
def test_coupled_losses_give_shares_with_a_warning(name, inside):
    model, x = mlp(), data(N)
    expected = per_sample_gradients(model, z := model(x), COUPLED[name](z))
    whole = nn.Sequential(model)
    if inside:
        model.register_forward_hook(lambda module, args, z: COUPLED[name](z))
    output = extend(whole)(x)
    with pytest.warns(bpext.CoupledLossWarning, match="mark_samples"):
        run(output if inside else COUPLED[name](output))
    assert_first_order(model, expected)


ONE_PAIR = {
    "chunks": lambda r: torch.sub(*r.chunk(2)),
    "slices": lambda r: 0.1 * ((r[:1] - 1) - (r[1:] - 2)).squeeze(),
    "numbers": lambda r: r[0, 0] - r[1, 0],
    "of a vector": lambda r: r[:, 0][0] - r[:, 0][-1],
    "unbound": lambda r: torch.sub(*r.flatten()),
    "indices": lambda r: r[[0], 0] - r[torch.tensor([False, True])],
    "summed tokens": lambda r: torch.sub(*r.expand(2, 3).chunk(2)).sum(1),
    "two differences": lambda r: (r[:1] - r[1:]) - (r.sin()[:1] - r.sin()[1:]),
}
TOTALS_OF_TWO = {
    "chunks": lambda r: torch.add(*r.square().chunk(2)),
    "loop": lambda r: sum(r.square()),
    "numbers": lambda r: sum(r.square().flatten()),
    "kept axis": lambda r: r.square().mean(0),
    "difference of totals": lambda r: r.exp().sum() - r.sum(),
}


@pytest.mark.parametrize("name", ONE_PAIR)
def test_one_pair_is_a_coupling(name):
    model, x = extend(nn.Linear(N, 1).double()), data(2)
    expected = per_sample_gradients(model, r := model(x), F.logsigmoid(ONE_PAIR[name](r)).sum())
    with pytest.warns(bpext.CoupledLossWarning):
        run(F.logsigmoid(ONE_PAIR[name](model(x))).sum())
    assert_first_order(model, expected)


@pytest.mark.parametrize("name", TOTALS_OF_TWO)
def test_a_function_of_the_total_of_two_samples_is_no_coupling(name):
    run(TOTALS_OF_TWO[name](extend(nn.Linear(N, 1).double())(data(2))).log().sum())


def test_mixing_between_two_models_is_a_coupling():
    first, second = extend(mlp()), extend(mlp())
    z = first(data(N))
    with pytest.warns(bpext.CoupledLossWarning):
        run(second(z @ z.T).square().sum())


def test_verdict_follows_the_axis_in_later_steps():
    model = extend(mlp())
    for _ in range(2):
        run(model(data(N)).softmax(1).square().sum())
        with pytest.warns(bpext.CoupledLossWarning):
            run(model(data(N)).softmax(0).square().sum())


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, index: (z - z.sin()[index]).square().sum(),
        lambda z, index: ((torch.eye(N) + (index is LABELS)).to(z) @ z).sin().sum(),
        lambda z, index: (z * z.where(torch.tensor(index is not LABELS), z.flip(0))).sum(),
        lambda z, index: z.new_zeros(N, N).index_add(0, index, z).square().sum(),
        lambda z, index: z[index // 2 * (index == LABELS).all()].softmax(0).square().sum(),
    ],
)
def test_verdict_follows_the_values_in_later_steps(loss):
    model = extend(mlp())
    for _ in range(2):
        run(loss(model(data(N)), torch.arange(N)))
        run(loss(model(data(N)), torch.arange(N)))
        with pytest.warns(bpext.CoupledLossWarning):
            run(loss(model(data(N)), LABELS))


class Gram(torch.autograd.Function):
    """Half the squared norm of `z @ z.T`, or of its diagonal. `state` goes on `ctx`."""

    @staticmethod
    def forward(ctx, z, pairs, state=None):
        ctx.pairs, ctx.z, ctx.state = pairs, z.detach(), state
        return (z @ z.T if pairs else z.square().sum(1)).square().sum() / 2

    @staticmethod
    def backward(ctx, grad):
        z, factor = ctx.z, next(ctx.state) if ctx.state else 2
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.zeros(1))
        rows = z @ z.T @ z if ctx.pairs else z.square().sum(1, keepdim=True) * z
        return factor * grad * rows, None, None


@pytest.mark.parametrize("pairs", [False, True])
def test_function_that_returns_a_total_may_couple_the_samples(pairs):
    model, x = extend(mlp()), data(5)
    expected = per_sample_gradients(model, z := model(x), Gram.apply(z, pairs))
    with pytest.warns(bpext.CoupledLossWarning, match="Gram.*may read"):
        run(Gram.apply(model(x), pairs))
    assert_first_order(model, expected)


@pytest.mark.parametrize("obstacle", ["iterator", "collective"])
def test_function_that_cannot_run_again_warns(obstacle, tmp_path, request):
    model, x, once = extend(mlp()), data(5), type("Once", (Gram,), {})
    expected = per_sample_gradients(model, z := model(x), Gram.apply(z, False))
    if obstacle == "collective":
        store = f"file://{tmp_path}/store"
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
        request.addfinalizer(torch.distributed.destroy_process_group)
    with pytest.warns(bpext.CoupledLossWarning, match="may read"):
        run(once.apply(model(x), False, iter([2]) if obstacle == "iterator" else None))
    assert_first_order(model, expected)


class Policy(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.mean, self.log_std = mlp(), nn.Parameter(torch.randn(shape).double())

    def forward(self, x):
        return self.mean(x), self.log_std.exp()


@pytest.mark.parametrize("samples", [1, N, 5])
@pytest.mark.parametrize("shape", [(), (N,), (1, N)])
@pytest.mark.parametrize("returned", [False, True])
def test_parameter_that_meets_the_samples_later_counts_for_them(returned, shape, samples):
    model, x, action = extend(Policy(shape)), data(samples), data(samples)

    def terms():
        mean, std = model(x)
        normal = torch.distributions.Normal(mean, std if returned else model.log_std.exp())
        return normal.log_prob(action).sum(1).exp()

    expected = gradients_of_terms(model, terms())
    run(terms().sum())
    assert_first_order(model, expected)


def test_residual_of_second_derivatives():
    model, x = extend(mlp()), data(5).requires_grad_()

    def terms():
        (slope,) = torch.autograd.grad(model(x)[:, 0].sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 1].sum(), x, create_graph=True)
        return (slope[:, 0] - bend[:, 1]).square()

    expected = gradients_of_terms(model, terms())
    run(terms().sum())
    assert_first_order(model, expected)


@slow
@pytest.mark.parametrize(
    "losses",
    [
        lambda z: each(z.sum(1) @ z.sum(2).T),
        lambda z: each(z[:, 0] @ z.detach()[:, 0].T),
        lambda z: z.square().sum((0, 2)),
        lambda z: z[:, 0, 0],
    ],
)
def test_marked_losses_win_over_the_outputs(losses):
    model, x = extend(mlp()), data(N, N)
    expected = gradients_of_terms(model, losses(model(x)))
    run(mark_samples(losses(model(x))).sum())
    assert_first_order(model, expected)


def test_later_mark_wins_over_one_in_the_model():
    model, x = extend(mlp()), data(N, N)
    model[0].register_forward_hook(lambda module, args, z: mark_samples(z))
    expected = gradients_of_terms(model, model(x).sin().sum((0, 2)))
    run(mark_samples(model(x), dim=1).sin().sum())
    assert_first_order(model, expected)


VIEWS = {
    "as returned": lambda z: z,
    "transposed": lambda z: z.transpose(0, 2),
    "cropped": lambda z: z[1:, :, :-1],
}


def test_marked_part_that_the_loss_does_not_read_changes_nothing():
    model, x = extend(mlp()), data(N, N)
    expected = gradients_of_terms(model, model(x).sin().sum((1, 2)))
    mark_samples((z := model(x))[:, 0])
    run(z.sin().sum())
    assert_first_order(model, expected)


@pytest.mark.parametrize(
    ("name", "change"), [*itertools.product(VIEWS, ["view", "base"]), ("transposed", "neither")]
)
def test_mark_on_a_view_outlasts_an_operation_in_place(name, change):
    model = extend(mlp())

    def losses(x):
        view = mark_samples(VIEWS[name](z := model(x)), dim=1)
        if change != "neither":
            (view if change == "view" else z).div_(2)
        return (VIEWS[name](z) if change == "neither" else view).sin().sum((0, 2))

    for x in data(N, N), data(N, N), data(3, 5):
        expected = gradients_of_terms(model, losses(x))
        run(losses(x).sum())
        assert_first_order(model, expected)


GROUPS = {
    "rows": (0, [2, 0, 2, 1]),
    "as many as rows": (0, [3, 0, 0, 1]),
    "columns": (1, [1, 1, 0, 1]),
    "tokens": (0, [[0, 0, 1, 1], [2, 2, 2, 3], [3, 4, 4, 4], [1, 0, 5, 5]]),
    "tokens by row": (0, [[1] * 4, [0] * 4, [1] * 4, [2] * 4]),
}


@pytest.mark.parametrize("where", ["output", "losses", "inside"])
@pytest.mark.parametrize("name", GROUPS)
def test_result_is_for_all_entries_with_its_id(name, where):
    model, x, dim = extend(mlp()), data(N, N), GROUPS[name][0]
    if where == "inside":
        model[2].register_forward_hook(lambda _, args, z: mark_samples(z, dim, groups=ids))
    for ids in (torch.tensor(GROUPS[name][1]), torch.tensor(GROUPS[name][1]).flip(0)):
        owners = (ids[:, None] if ids.ndim == 1 and not dim else ids).expand(N, N)
        losses = model(x).sin().sum(2)
        terms = [losses[owners == n].sum() for n in range(ids.max() + 1)]
        expected = gradients_of_terms(model, terms)
        z = mark_samples(model(x), dim, groups=ids) if where == "output" else model(x)
        losses = z.sin().sum(2)
        run((mark_samples(losses, dim, groups=ids) if where == "losses" else losses).sum())
        assert_first_order(model, expected)


@pytest.mark.parametrize(
    ("groups", "error", "words"),
    [
        ([0, 1, 1, 0], TypeError, "tensor of integer"),
        (torch.zeros(N), TypeError, "float32"),
        (MASK, TypeError, "bool"),
        (torch.tensor([0, 1]), ValueError, r"shape \[2\]"),
        (torch.zeros(N, N, N).long(), ValueError, "shape"),
        (torch.tensor(0), ValueError, "shape"),
        (torch.tensor([0, -1, 1, 1]), ValueError, "from -1 to 1"),
    ],
)
def test_bad_groups_are_refused(groups, error, words):
    with pytest.raises(error, match=words):
        mark_samples(mlp()(data(N)), groups=groups)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("where", ["input", "forward", "frozen"])
@pytest.mark.parametrize(
    ("options", "owners"),
    [
        ({"dim": 1}, torch.arange(N)[None]),
        ({"batch_size": 2}, torch.arange(N)[:, None] // 2),
        ({"groups": LABELS}, LABELS[:, None]),
    ],
)
def test_mark_on_data_is_obeyed(options, owners, where, requires_grad):
    model = extend(nn.Sequential(nn.Linear(N, N).double().requires_grad_(False), mlp()))
    if where != "input":
        part = model[where == "frozen"]
        part.register_forward_pre_hook(lambda _, args: mark_samples(args[0], **options))
    for _ in range(3):
        x = data(N, N).requires_grad_(requires_grad)
        terms = model(x).sin().sum(2)
        expected = gradients_of_terms(model, [(terms * (owners == n)).sum() for n in range(N)])
        expected = {name: g[: int(owners.max()) + 1] for name, g in expected.items()}
        run(model(mark_samples(x, **options) if where == "input" else x).sin().sum())
        assert_first_order(model, expected)


def test_mark_that_reaches_no_parameter_is_refused():
    model = extend(mlp())
    loss = model(mark_samples(data(N, N), 1) * 2).sum()
    with pytest.raises(bpext.SampleLayoutError, match="the very tensor"):
        run(loss)
    run(model(data(N, N)).sum())
    model.register_forward_pre_hook(lambda _, args: mark_samples(args[0], 1).cumsum(1))
    with pytest.raises(bpext.SampleLayoutError, match="are mixed before"):
        run(model(data(N, N)).sum())


def test_mark_in_a_frozen_teacher_says_nothing_of_the_student():
    student, teacher = extend(mlp()), extend(mlp()).requires_grad_(False)
    teacher[0].register_forward_hook(lambda _, args, z: mark_samples(z, 1))
    x = data(N, 3)
    expected = gradients_of_terms(student, (student(x) * teacher(x)).sum((1, 2)))
    run((teacher(x) * student(x)).sum())
    assert_first_order(student, expected)


@pytest.mark.parametrize("is_marked_first", [False, True])
def test_logits_of_packed_tokens_may_be_changed_in_place(is_marked_first):
    model, x, ids = extend(mlp()), data(N, N), torch.tensor(GROUPS["tokens"][1])

    def losses():
        z = model(x)
        z = mark_samples(z, groups=ids).div_(2) if is_marked_first else z.div_(2)
        return (z if is_marked_first else mark_samples(z, groups=ids)).logsumexp(2)

    found = losses()
    expected = gradients_of_terms(model, [found[ids == n].sum() for n in range(6)])
    run(losses().sum())
    assert_first_order(model, expected)
