"""`.grad` comes from the statistics' own products, and arrives while the pass still runs."""

import copy
import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from bpext import GradientHookWarning, backpack, extend
from bpext.core.engine import delivery
from bpext.extensions import BatchGrad, BatchL2Grad, ClippedGrad, GradientStatistic, Need, Variance
from test.reference import assert_close, assert_first_order, per_sample_gradients


def chain(depth, width=4):
    return extend(nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).double())


def events_of(model, block, listen):
    """The order in which the layers' gradients arrive, and in which the pass reaches the input."""
    events, x = [], torch.randn(3, 4).double().requires_grad_()
    held = [listen(layer.weight, lambda *_, n=n: events.append(n)) for n, layer in enumerate(model)]
    hidden = model[0].register_forward_hook(
        lambda _, args, out: out.register_hook(lambda _: events.append("first layer")) and None
    )
    with block, hidden:
        model(x).sum().backward()
    assert held
    return events


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_parameters_hook_fires_as_soon_as_its_layer_is_done(hook):
    events = events_of(chain(4), backpack(Variance()), lambda p, f: getattr(p, hook)(f))
    assert events == [3, 2, 1, "first layer", 0]


def on_node(parameter, function):
    """As DistributedDataParallel listens."""
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    return node, node.register_hook(function)


def test_buckets_are_delivered_as_they_fill(monkeypatch):
    monkeypatch.setattr(delivery, "BUCKET_BYTES", 2**16)
    layers = nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 256)
    events = events_of(extend(nn.Sequential(*layers).double()), backpack(Variance()), on_node)
    assert events == [2, 1, "first layer", 0]


def test_among_ranks_even_a_small_model_is_delivered_in_buckets(monkeypatch):
    monkeypatch.setattr(delivery.distributed, "is_initialized", lambda: True)
    events = events_of(chain(16), backpack(BatchL2Grad()), on_node)
    assert events.index("first layer") >= 12 and sorted(set(events) - {"first layer"}) == [
        *range(16)
    ]


def test_a_callback_that_a_hook_queues_waits_for_the_end_of_the_pass():
    model, seen = chain(3), []
    queue = lambda _: torch.autograd.Variable._execution_engine.queue_callback(  # noqa: E731
        lambda: seen.append([p.grad is not None for p in model.parameters()])
    )
    model[2].weight.register_hook(queue)
    with backpack(BatchL2Grad()):
        model(torch.randn(3, 4).double()).sum().backward()
    assert seen == [[True] * 6]


@pytest.mark.parametrize(
    "view", [torch.t, torch.clone, lambda w: w.float().double(), lambda w: w.view(4, 4).mT]
)
def test_a_hook_on_a_view_or_copy_of_a_weight_sees_its_gradient(view):
    class Viewing(nn.Linear):
        def forward(self, x):
            weight = view(self.weight)
            weight.register_hook(lambda grad: 2 * grad)
            return x @ weight

    model, x = Viewing(4, 4).double(), torch.randn(3, 4).double()
    (expected,) = torch.autograd.grad(model(x).sin().sum(), model.weight)
    with pytest.warns(GradientHookWarning), backpack(BatchL2Grad()):
        extend(model)(x).sin().sum().backward()
    assert_close(model.weight.grad, expected, precision=torch.float32)


@pytest.mark.parametrize("width", [4, 300])
def test_a_result_is_not_the_tensor_that_later_passes_add_to(width):
    class Total(GradientStatistic):
        needs = (Need.TOTAL,)

        def evaluate(self, gradients):
            return gradients[Need.TOTAL]

    model, x = chain(2, width), torch.randn(3, width).double()
    with backpack(Total("total")):
        model(x).sum().backward()
    model(x).sum().backward()
    for parameter in model.parameters():
        assert_close(parameter.grad, 2 * parameter.total)


def test_a_parameter_that_is_another_layers_input_may_step_during_the_pass():
    class Queried(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.query = nn.Linear(4, 4), nn.Parameter(torch.randn(1, 4))

        def forward(self, x):
            return self.layer(x) * self.layer(self.query)

    model, x = Queried().double(), torch.randn(3, 4).double()
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sum())
    model.query.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 1.0).step())
    with backpack(BatchGrad()):
        extend(model)(x).sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


class Tally(TorchDispatchMode):
    """Counts kernels, and the multiplications of matrix products by dtype."""

    def __init__(self):
        super().__init__()
        self.kernels, self.products = 0, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        self.kernels += not function.is_view
        if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm", "_linear_pointwise"):
            left = args["add" in name]
            self.products[left.dtype] += result.numel() * left.shape[-1]
        return result


class Functional(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("layer", [nn.Linear, Functional])
@pytest.mark.parametrize(
    ("extension", "most"), [(BatchL2Grad(), 1), (Variance(), 1), (ClippedGrad(1), 1.4)]
)
def test_under_autocast_no_product_is_done_twice_or_in_float32(layer, extension, most):
    model, x = extend(nn.Sequential(layer(256, 256), layer(256, 256))), torch.randn(2, 256, 256)

    def products(*extensions):
        with Tally() as tally:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x.requires_grad_()).float().square().sum()
            with backpack(*extensions):
                loss.backward()
        grad, model[0].weight.grad = model[0].weight.grad, None
        return tally.products, grad

    (plain, expected), (ours, found) = products(), products(extension)
    assert ours.total() <= most * plain.total() and ours[torch.float32] < 0.01 * ours.total()
    assert (found - expected).abs().max() < 2**-6 * expected.abs().max()


def test_the_kernels_for_small_parameters_do_not_grow_with_the_depth():
    def added_kernels(depth):
        layers = [one for _ in range(depth) for one in (nn.LayerNorm(4), nn.Linear(4, 4))]
        model, counts = extend(nn.Sequential(*layers)), []
        for extensions in (), (Variance(), BatchL2Grad()):
            model.zero_grad()
            with Tally() as tally, backpack(*extensions):
                model(torch.randn(3, 5, 4)).sum().backward()
            counts.append(tally.kernels)
        return counts[1] - counts[0]

    assert added_kernels(12) <= added_kernels(3)


LAYERS = {
    "linear": (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.RMSNorm(4)), (3, 2, 4)),
    "convolution": (lambda: nn.Sequential(nn.Conv1d(4, 4, 3, 1, 1), nn.GroupNorm(2, 4)), (3, 4, 5)),
    "strided": (lambda: nn.Conv1d(2, 2, 3, 2, 2), (3, 2, 6)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_that_are_served_together_are_exact_beside_an_in_place_hook(kind):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = make(), make()

        def forward(self, x):
            early = self.before(x)
            # It runs after `after` is done, on the very tensor that was `after`'s gradient.
            early.register_hook(lambda grad: grad.mul_(0.5))
            return (early + self.after(x)).tanh()

    make, shape = LAYERS[kind]
    model, x = (
        nn.Sequential(Residual(), Residual(), Residual()).double(),
        torch.randn(shape).double(),
    )
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(BatchGrad(), BatchL2Grad(), Variance()):
        extend(model)(x).sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch", "batch_l2", "variance"])


def test_norms_of_one_shape_may_differ_in_their_groups():
    model = nn.Sequential(nn.GroupNorm(1, 4), nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)).double()
    output = model(x := torch.randn(3, 4, 5).double())
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(BatchGrad()):
        extend(model)(x).sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


def test_shifts_that_pass_their_gradient_on_are_exact_beside_an_in_place_hook():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(4))

        def forward(self, x):
            x = x.sin()
            x.register_hook(lambda grad: grad.neg_())
            return (x + self.bias).tanh()

    model, x = nn.Sequential(Shift(), Shift()).double(), torch.randn(3, 4).double().requires_grad_()
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(BatchGrad()):
        extend(model)(x).sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


def test_a_mixins_evaluate_is_heeded_for_small_parameters():
    class Root:
        def evaluate(self, gradients):
            return gradients[Need.SQUARED_NORMS].sqrt()

    class Norms(Root, BatchL2Grad):
        pass

    model = chain(2)
    output = model(torch.randn(3, 4).double())
    gradients = per_sample_gradients(model, output, output.sum())
    with backpack(Norms()):
        output.sum().backward()
    assert_close(model[0].bias.batch_l2, gradients["0.bias"].norm(dim=1))


@pytest.mark.parametrize("wanted", [0, 1])
def test_gradients_arrive_when_the_engine_skips_a_root(wanted):
    models, x = [chain(1), chain(1)], torch.randn(3, 4).double()
    parameters = list(models[wanted].parameters())
    expected = torch.autograd.grad(models[wanted](x).square().sum(), parameters)
    with backpack(BatchGrad()):
        torch.autograd.backward([model(x).square().sum() for model in models], inputs=parameters)
    for parameter, grad in zip(parameters, expected):
        assert_close(parameter.grad, grad)


def small_layers():
    return extend(nn.Sequential(nn.Linear(3, 3), nn.PReLU(), nn.Linear(3, 2), nn.LayerNorm(2)))


def test_a_parameters_hook_finds_its_result():
    model, found = small_layers(), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: found.append(p.grad_batch.shape))
    with backpack(BatchGrad()):
        model(torch.randn(5, 4, 3)).square().sum().backward()
    assert sorted(found) == sorted((5, *p.shape) for p in model.parameters())


def test_a_modules_backward_hook_finds_the_results_of_later_layers():
    model, found = small_layers(), []
    model[1].register_full_backward_hook(lambda *_: found.append(model[3].bias.grad_batch.shape))
    with backpack(BatchGrad()):
        model(torch.randn(5, 4, 3)).square().sum().backward()
    assert found == [(5, 2)]


@pytest.mark.parametrize("sort", ["register_hook", "register_prehook"])
def test_a_hook_on_a_parameters_node_fires_although_a_copy_of_the_model_has_none(sort):
    bare, hooked, fired = chain(3), chain(3), []
    node = torch.autograd.graph.get_gradient_edge(hooked[1].weight).node
    getattr(node, sort)(lambda *_: fired.append(1))
    for model in (bare, hooked, bare, hooked):
        model.zero_grad()
        with backpack(BatchL2Grad()):
            model(torch.randn(3, 4).double()).sum().backward()
    assert fired == [1, 1]


@pytest.mark.parametrize("width", [4, 128])
def test_grad_has_the_layout_and_dtype_that_autograd_gives(width):
    plain = nn.Sequential(*(nn.Conv2d(width, width, 3, padding=1) for _ in range(3)))
    plain[1].to(memory_format=torch.channels_last)
    model, x = extend(copy.deepcopy(plain)), torch.randn(2, width, 3, 3)
    for one in (plain, model):
        if hasattr(one[2].bias, "grad_dtype"):
            one[2].bias.grad_dtype = torch.float64
    plain(x).sum().backward()
    with backpack(BatchL2Grad()):
        model(x).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert ours.grad.detach_().stride() == theirs.grad.stride()
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("starts", ["earlier", "meanwhile"])
def test_a_plain_pass_in_another_thread_loses_no_gradient(starts):
    """That pass is made to accumulate just after `.grad` was found empty, if it can."""
    model, x = chain(1), torch.randn(3, 4).double()
    weight, entered, resume = model[0].weight, threading.Event(), threading.Event()
    expected = torch.autograd.grad(model(x).sum(), weight)[0] + 1
    other = weight.sum()
    other.register_hook(lambda _: entered.set() or (resume.wait(10) and None))
    thread = threading.Thread(target=other.backward)

    def set_late(self, grad):
        if not resume.is_set():
            resume.set()
            if starts == "meanwhile":
                thread.start()
            thread.join(0.2)
        torch.Tensor.grad.__set__(self, grad)

    class Late(nn.Parameter):
        grad = property(torch.Tensor.grad.__get__, set_late)

    weight.__class__ = Late
    if starts == "earlier":
        thread.start()
        entered.wait(10)
    with backpack(Variance()):
        model(x).sum().backward()
    resume.set()
    thread.join()
    assert_close(weight.grad, expected)


@pytest.mark.parametrize("extension", [BatchL2Grad, Variance])
@pytest.mark.parametrize("place", ["weight", "node", "input"])
def test_a_hook_before_the_first_layer_finds_the_gradients_of_all_later_ones(place, extension):
    model, found = chain(3), []

    def look(*_):
        found.append([p.grad is not None for p in model[1:].parameters()])

    node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    x = torch.randn(5, 4).double().requires_grad_()
    on_weight = model[0].weight.register_post_accumulate_grad_hook
    {"weight": on_weight, "node": node.register_hook, "input": x.register_hook}[place](look)
    for _ in range(2):
        model.zero_grad()
        with backpack(extension()):
            model(x).sum().backward()
    assert found == [[True] * 4] * 2


def test_a_channels_last_kernel_of_one_pixel_gets_its_own_strides():
    """DDP warns of any others."""
    model = extend(nn.Conv2d(4, 3, 1).to(memory_format=torch.channels_last))
    with backpack(Variance()):
        model(torch.randn(5, 4, 2, 2)).sum().backward()
    assert model.weight.grad.stride() == model.weight.stride() == (4, 1, 4, 4)
