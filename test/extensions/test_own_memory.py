"""A result or a gradient that is kept holds no memory but its own."""

import io

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.forms.batching import unstack
from test import zoo
from test.reference import assert_first_order, gradients_of_terms


class Sums(ext.GradientStatistic):
    needs = (ext.Need.TOTAL,)

    def __init__(self):
        super().__init__("sums")

    def evaluate(self, gradients):
        return gradients[ext.Need.TOTAL]


class Deep(nn.Module):
    """Equal small layers, whose work is done in stacks."""

    def __init__(self, positions):
        super().__init__()
        self.positions = positions
        blocks = [(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(6)]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block))

    def forward(self, x):
        return self.layers(x).reshape(len(x), -1, 4).mean(1)

    def batch(self):
        return torch.randn(5, *self.positions, 4), torch.randint(4, (5,))


EXTENSIONS = {
    **{
        name: getattr(ext, name)
        for name in (
            *("BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance", "BatchDotGrad"),
            *("DiagGGNExact", "DiagGGNMC", "BatchDiagGGNExact", "BatchDiagGGNMC"),
            *("SqrtGGNExact", "SqrtGGNMC", "KFAC", "KFLR", "DiagHessianMC"),
        )
    },
    "subsampled": lambda: ext.BatchGrad([1, 3]),
    "clipped": lambda: ext.ClippedGrad(0.1),
    "clipped in place of .grad": lambda: ext.ClippedGrad(0.1, replace_grad=True),
    "projected": lambda: ext.ProjectedGrad(2),
    "a user's": Sums,
}


@pytest.fixture(params=[(), (3,)], ids=["rows", "sequences"])
def model(request):
    return Deep(request.param)


def tensors_in(result):
    """Those that hang on a result as attributes are saved with it."""
    if isinstance(result, torch.Tensor):
        return [result, *tensors_in(list(vars(result).values()))]
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []


def assert_own_memory(model, *attributes):
    for name, parameter in model.named_parameters():
        for attribute in attributes:
            tensors = tensors_in(getattr(parameter, attribute))
            assert tensors, f"{name} has no {attribute}"
            for tensor in tensors:
                assert tensor.untyped_storage().nbytes() == tensor.nbytes, f"{name}.{attribute}"


def step(model, *extensions):
    x, y = model.batch()
    model.zero_grad()
    with backpack(*extensions):
        extend(nn.CrossEntropyLoss())(extend(model)(x), y).backward()


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside another"])
@pytest.mark.parametrize("name", EXTENSIONS)
def test_results_and_gradients_own_their_memory(model, name, beside):
    extension = EXTENSIONS[name]()
    others = [Sums()] if beside and name != "a user's" else []
    fields = [one.savefield for one in (extension, *others) if not one.replace_grad]
    for _ in range(2):
        step(model, extension, *others)
        assert_own_memory(model, "grad", *fields)


def test_a_variance_among_ranks_owns_the_mean_that_it_carries(model, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    step(model, ext.Variance())
    assert_own_memory(model, "grad", "variance")


@pytest.mark.parametrize("batches", [1, 3])
def test_merged_results_own_their_memory(model, batches):
    extensions = ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.BatchGrad()
    data = [model.batch() for _ in range(batches)]
    bpext.accumulate(model, nn.CrossEntropyLoss(), data, *extensions)
    assert_own_memory(model, *(one.savefield for one in extensions))


@pytest.mark.parametrize("shape", [(3,), (3, 2, 4)])
def test_a_stack_is_taken_apart_into_copies_on_each_device(device, shape):
    stack = torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))
    for copy, view in zip(unstack(stack), stack, strict=True):
        assert torch.equal(copy, view) and copy.is_contiguous()
        assert copy.untyped_storage().nbytes() == view.nbytes


def test_grad_sample_owns_its_memory(model):
    bpext.call_for_per_sample_grads(model)(model.batch()[0]).square().sum().backward()
    assert_own_memory(model, "grad", "grad_sample")


def test_clipped_sums_from_autograd_grad_own_their_memory(model):
    loss = extend(model)(model.batch()[0]).square().sum()
    with backpack(ext.ClippedGrad(0.1, replace_grad=True)):
        totals = torch.autograd.grad(loss, list(model.parameters()))
    assert all(total.untyped_storage().nbytes() == total.nbytes for total in totals)


def test_a_saved_gradient_is_as_large_as_plain_autograds(model):
    def saved_size(tensor):
        torch.save(tensor, file := io.BytesIO())
        return file.tell()

    x, weight = model.double().batch()[0].double(), model.layers[3].weight
    expected = gradients_of_terms(model, model(x).square().sum(1))
    with backpack(ext.BatchGrad()):
        extend(model)(x).square().sum().backward()
    assert_first_order(model, expected, ["grad_batch"])
    assert saved_size(weight.grad) == saved_size(expected["layers.3.weight"].sum(0))


@pytest.mark.parametrize("kind", [ext.DiagHessian, ext.BatchDiagHessian, ext.KFRA, ext.GradDot])
def test_results_on_a_plain_chain_own_their_memory(kind):
    model = Deep(())
    model.layers = nn.Sequential(*(x for x in model.layers if not isinstance(x, nn.LayerNorm)))
    queries = {p: torch.randn(2, *p.shape) for p in model.parameters()}
    extension = kind(queries) if kind is ext.GradDot else kind()
    step(model, extension)
    assert_own_memory(model, "grad", extension.savefield)


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", zoo.CASES)
def test_results_own_their_memory_on_every_model(name):
    case = zoo.CASES[name]
    model, inputs = case.build(), case.data(3, 5)
    case.extend(model)
    extensions = ext.BatchGrad(), ext.BatchL2Grad(), ext.Variance(), ext.ClippedGrad(0.1)
    with backpack(*extensions):
        (case.objective or case.terms)(model, *inputs).sum().backward()
    results = [vars(p).get(one.savefield) for p in model.parameters() for one in extensions]
    tensors = tensors_in(results)
    assert tensors and all(x.untyped_storage().nbytes() == x.nbytes for x in tensors)
