"""GradDot and ProjectedGrad against plain autograd's per-sample gradients."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext.core.forms import Dense, Product, Rows, Stacked
from bpext.core.forms.composite import Slabs
from bpext.core.kernels import costs
from bpext.extensions import BatchGrad, GradDot, PerSampleGradients, ProjectedGrad
from test import reference, zoo
from test.reference import assert_close, assert_results
from test.zoo import CASES, Case, Net, bare, score


@pytest.fixture
def forms(monkeypatch):
    """No parameter is small enough to be made explicit, and tiles hold few samples."""
    monkeypatch.setattr(costs, "is_small", lambda numbers, device: False)
    monkeypatch.setattr(costs, "CPU_BLOCK", 16)


def queries_for(model, count):
    return {p: torch.randn(count, *p.shape).double() for p in reference.trainable(model).values()}


def flat(tensor):
    return tensor.reshape(len(tensor), -1)


def projection(extension, name, shape):
    """The matrix [numel, k], read off the results for unit vectors."""
    units = torch.eye(shape.numel()).double().view(1, shape.numel(), *shape)
    return extension.evaluate(PerSampleGradients(Dense(units), name=name))


def expected(model, gradients, queries, projected):
    dots = {n: flat(g) @ flat(queries[model.get_parameter(n)]).T for n, g in gradients.items()}
    sketches = {n: flat(g) @ projection(projected, n, g.shape[1:]) for n, g in gradients.items()}
    return {"grad_dot": dots, "projected_grad": sketches}


def compare(case, count=2, rank=2):
    plain, inputs = case.build().double(), case.data(3, 5)
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    case.extend(model := copy.deepcopy(plain))
    queries, projected = queries_for(model, count), ProjectedGrad(rank)
    torch.manual_seed(1)
    gradients = reference.gradients_of_terms(plain, case.terms(plain, *inputs))
    torch.manual_seed(1)
    loss = (case.objective or case.terms)(model, *inputs).sum()
    with warnings.catch_warnings(), backpack(GradDot(queries), projected):
        warnings.simplefilter("ignore", bpext.SlowPathWarning)
        loss.backward()
    totals = {name: g.sum(0) for name, g in gradients.items()}
    assert_results(model, expected(model, gradients, queries, projected) | {"grad": totals})


@pytest.mark.parametrize("name", [name for name in CASES if "only_parts" not in name])
def test_every_model(name, forms):
    compare(CASES[name])


LAYERS = {
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1, (1, 2)), zoo.images),
    "grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), zoo.images),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, output_padding=1), zoo.images),
    "dilated transposed": (lambda: nn.ConvTranspose2d(4, 3, 2, 1, 0, 1, dilation=2), zoo.images),
    "long kernel": (lambda: nn.Conv1d(5, 2, 9, padding=4), zoo.sequences),
    "one output": (lambda: nn.Linear(4, 1), zoo.sequences),
    "tall": (lambda: nn.Linear(4, 9), zoo.vectors),
    "table": (lambda: nn.Embedding(7, 5, padding_idx=1), zoo.tokens),
}


@pytest.mark.parametrize(("count", "rank"), [(1, 1), (9, 3), (1, 5)])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_by_each_algorithm(name, count, rank, forms):
    compare(Case(*LAYERS[name]), count, rank)


@pytest.mark.parametrize("shape", [(2, 3, 8), (6, 2, 4), (2, 24)])
def test_forms_made_of_forms(shape):
    def product(rows, *shape):
        return Product(torch.randn(1, 3, 2, rows), torch.randn(3, 2, 8), shape=shape)

    table = Rows(torch.randn(1, 3, 4, 48 // shape[0]), torch.randint(2, (3, 4)), shape)
    halves = Stacked([product(3, shape[0] // 2, *shape[1:]) for _ in range(2)])
    slabs = Slabs({1: product(6 // shape[0], *shape[1:])}, shape[0])
    queries, projected = torch.randn(2, *shape), ProjectedGrad(3)
    for form in (table, halves, slabs):
        values = flat(form.explicit()[0]).double()
        assert_close(form.dots_with(queries), values @ flat(queries).double().T)
        found = projected.evaluate(PerSampleGradients(form))
        assert_close(found, values @ projection(projected, "", torch.Size(shape)))


def language_model():
    def body(m, tokens):
        hidden = m.conv(m.norm(m.table(tokens)).mT).mT.tanh() * m.scale
        return F.linear(m.mix(hidden), m.table.weight).mean(1)

    layers = {"table": nn.Embedding(7, 8), "norm": nn.LayerNorm(8), "conv": nn.Conv1d(8, 8, 2)}
    model = Net(body, mix=nn.Linear(8, 8), scale=bare(), **layers).double()
    return model, torch.randint(7, (5, 4)), torch.randint(7, (5,))


def sample_gradients(model, x, y):
    return reference.gradients_of_terms(model, F.cross_entropy(model(x), y, reduction="none") / 5)


def run(model, x, y, *extensions, **options):
    loss = F.cross_entropy(extend(model)(x), y)
    with backpack(*extensions):
        loss.backward(**options)


def test_merged_over_uneven_batches_and_checked():
    model, x, y = language_model()
    queries, projected = queries_for(model, 3), ProjectedGrad(2)
    values = expected(model, sample_gradients(model, x, y), queries, projected)
    batches = zip(x.split([3, 1, 1]), y.split([3, 1, 1]))
    bpext.accumulate(model, nn.CrossEntropyLoss(), batches, GradDot(queries), projected)
    assert_results(model, values)
    del queries[model.mix.weight]
    report = bpext.check(model, nn.CrossEntropyLoss(), x, y, GradDot(queries), projected)
    assert report and len(report.comparisons) == 2 * len(queries) + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_narrow_the_queries(dtype, forms):
    model, x, y = language_model()
    gradients, projected = sample_gradients(model, x, y), ProjectedGrad(3)
    queries = {p: 1e6 * q for p, q in queries_for(model.float(), 2).items()}
    with torch.autocast("cpu", dtype):
        run(model, x, y, GradDot(queries), projected)
    for field, values in expected(model, gradients, queries, projected).items():
        for name, value in values.items():
            found = getattr(model.get_parameter(name), field)
            assert found.dtype is torch.float32 and (found - value).norm() < 0.05 * value.norm()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_results_are_differentiable(forms):
    model, x, y = language_model()
    queries, parameters = queries_for(model, 1), list(model.parameters())
    grads = torch.autograd.grad(F.cross_entropy(model(x), y), parameters, create_graph=True)
    total = sum((g * queries[p]).sum() for g, p in zip(grads, parameters))
    products = torch.autograd.grad(total, parameters)
    run(model, x, y, GradDot(queries), ProjectedGrad(2), create_graph=True)
    found = torch.autograd.grad(sum(p.grad_dot.sum() for p in parameters), parameters)
    for ours, theirs in zip(found, products):
        assert_close(ours, theirs)
    assert all(p.projected_grad.requires_grad for p in parameters)


def test_queries_for_some_parameters_beside_subsampling():
    model, x, y = language_model()
    gradients = sample_gradients(model, x, y)
    run(model, x, y, GradDot(queries_for(model, 2)))
    queries = {model.scale: torch.tensor([1, 2]), model.mix.bias: torch.zeros(0, 8)}
    run(model, x, y, BatchGrad([1]), GradDot(queries))
    assert_close(model.scale.grad_dot, gradients["scale"][:, None] * torch.tensor([1, 2]))
    assert model.mix.bias.grad_dot.shape == (5, 0) and not hasattr(model.mix.weight, "grad_dot")


def test_the_gradient_itself_as_a_query_while_the_pass_adds_to_it():
    model, x, y = language_model()
    gradients = sample_gradients(model, x, y)
    run(model, x, y, BatchGrad())
    run(model, x, y, GradDot({p: p.grad[None] for p in model.parameters()}))
    dots = {name: flat(g) @ flat(g).sum(0)[:, None] for name, g in gradients.items()}
    assert_results(model, {"grad_dot": dots})


def test_an_empty_batch_has_no_rows():
    model, x, y = language_model()
    extensions = GradDot(queries_for(model, 2)), ProjectedGrad(2)
    shapes = []
    for count in (5, 0):
        run(model, x[:count], y[:count], *extensions)
        shapes.append([(*p.grad_dot.shape, *p.projected_grad.shape) for p in model.parameters()])
    assert shapes[1] == [(0, 2, 0, k) for *_, k in shapes[0]]


def test_bad_arguments():
    model, x, y = language_model()
    weight = model.mix.weight
    for queries, error, message in [
        ([weight[None]], TypeError, "dict"),
        ({}, ValueError, "empty"),
        ({"mix.weight": weight[None]}, TypeError, "'mix.weight'"),
        ({weight: weight}, ValueError, r"\[Q, 8, 8\], not \[8, 8\]"),
        ({weight: torch.ones(1, 64)}, ValueError, "shape"),
        ({model.scale: torch.ones(())}, ValueError, r"\[Q\]"),
        ({weight: [weight]}, TypeError, "real tensor"),
    ]:
        with pytest.raises(error, match=message):
            GradDot(queries)
    with pytest.raises(bpext.UsageError, match="copy"):
        run(model, x, y, GradDot(queries_for(copy.deepcopy(model), 1)))
    with pytest.warns(bpext.BpextWarning, match=r"\[3\].* no extended model"):
        run(model, x, y, GradDot(queries_for(model, 1) | {bare(3): torch.ones(1, 3)}))
    for arguments in [(0,), (2.0,), (True,), (2, None)]:
        with pytest.raises(ValueError, match="integer"):
            ProjectedGrad(*arguments)


@pytest.mark.parametrize("shape", [(), (9,), (11,), (2, 7), (5, 4), (1, 4, 5), (4, 2, 2, 2)])
def test_inner_products_are_unbiased_and_parameters_independent(shape):
    shape, count = torch.Size(shape), 400
    pairs = [[projection(ProjectedGrad(3, s), name, shape) for name in "ab"] for s in range(count)]
    first, second = (torch.stack(matrices) for matrices in zip(*pairs))
    assert first.shape[2] <= 9
    # An entry's variance is at most 1, so that these are five standard errors.
    assert ((first @ first.mT).mean(0) - torch.eye(shape.numel())).abs().max() < 5 / count**0.5
    assert (first @ second.mT).mean(0).abs().max() < 5 / count**0.5


def test_projection_follows_only_seed_name_and_shape():
    def results(model, seed=0):
        state, extension = torch.get_rng_state(), pickle.loads(pickle.dumps(ProjectedGrad(2, seed)))
        loss = score(extend(model)(x)).sum()
        with backpack(extension):
            loss.backward()
        assert torch.equal(state, torch.get_rng_state())
        return pickle.loads(pickle.dumps(next(model.parameters()))).projected_grad

    layer, x = nn.Linear(5, 6), torch.randn(3, 5)
    first = results(copy.deepcopy(layer))
    compiled = Net(lambda m, x: m._orig_mod(x), _orig_mod=copy.deepcopy(layer))
    assert torch.equal(first, results(Net(lambda m, x: m.module(x), module=compiled)))
    assert not torch.allclose(first, results(copy.deepcopy(layer), seed=1))
    assert not torch.allclose(first, results(nn.Sequential(layer)))


def test_parts_with_one_name_and_shape_draw_a_warning():
    first, second = extend(nn.Linear(3, 3)), extend(nn.Linear(3, 3))
    with pytest.warns(bpext.BpextWarning, match="'weight'"), backpack(ProjectedGrad(2)):
        second(first(torch.randn(2, 3))).sum().backward()


def test_signs_never_change():
    """Users store projections, and compare them with those of later runs."""
    signs = projection(ProjectedGrad(1), "weight", torch.Size([2, 4])).flatten()
    assert signs.tolist() == [1, -1, -1, -1, -1, 1, 1, 1]
