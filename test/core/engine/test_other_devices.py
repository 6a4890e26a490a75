"""What bpext must do on CUDA, MPS and Windows, as far as a CPU on Linux can show it."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bpext
from bpext import backpack, extend
from bpext import extensions as E
from bpext.core import torch_api
from bpext.core.kernels import costs
from test import reference
from test.core.graph import stand_ins
from test.zoo import Net

aten = torch.ops.aten


def assert_per_sample_gradients(model, terms):
    expected = reference.gradients_of_terms(model, terms)
    with backpack(E.BatchGrad()):
        terms.sum().backward()
    reference.assert_first_order(model, expected, ["grad_batch"])


@pytest.fixture(autouse=True)
def in_float64(request):
    """Use float64 wherever values are compared."""
    if {"cudnn", "windows", "mps_linear"}.intersection(request.fixturenames):
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def cudnn(monkeypatch):
    """`nn.RNN` makes cuDNN's one node for its output and its state, as it does on a GPU."""

    def unfused(x, state, weights, options):
        _, _, _, layers, batch_first, _, _, both, *_ = options
        return torch.rnn_tanh(x, state, weights, True, layers, 0.0, True, both, batch_first)

    def forward(x, weights, stride, buffer, state, cell, *options):
        return *unfused(x, state, weights, options), *(x.new_empty(0) for _ in range(3))

    def backward(x, weights, stride, buffer, state, cell, output, *rest):
        def run():  # Autograd is off inside a kernel, but only for its thread.
            leaves = [y.detach().requires_grad_() for y in (x, state, *weights)]
            results = unfused(*leaves[:2], leaves[2:], rest[3:])
            seeds = [torch.zeros_like(y) if g is None else g for y, g in zip(results, rest)]
            engine = torch.autograd.graph._engine_run_backward
            return engine(results, tuple(seeds), False, False, tuple(leaves), True, False)

        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(run).result()
        return *found[:2], None, list(found[2:])

    def layer(x, state, weights, _, layers, dropout, train, both, batch_first):
        options = 1, state.shape[2], 0, layers, batch_first, dropout, train, both, [], None
        return aten._cudnn_rnn(x, weights, 4, None, state, None, *options)[:2]

    monkeypatch.setattr(torch._VF, "rnn_tanh", layer)
    stand_ins.register_kernels.cache_clear()  # Torch 2.6 allows one kernel for an operator.
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", forward, "CPU")
        library.impl("_cudnn_rnn_backward", backward, "CPU")
        yield


@pytest.fixture
def windows(monkeypatch):
    """Nodes show integers through C's `unsigned long`, which has 32 bits on Windows."""
    reader = torch_api.option_reader

    def narrowed(value):
        if isinstance(value, tuple):
            return tuple(map(narrowed, value))
        return value % 2**32 if type(value) is int and value >= 2**63 else value

    monkeypatch.setattr(torch_api, "option_reader", lambda n: lambda x: narrowed(reader(n)(x)))


@pytest.fixture
def mps_linear():
    """MPS has a kernel for `linear` itself, so its node is LinearBackward0."""

    def forward(x, weight, bias=None):
        return x @ weight.T + (0 if bias is None else bias)

    def backward(x, grad, weight, mask):
        rows = grad.flatten(0, -2)
        return grad @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", forward, "CPU")
        library.impl("linear_backward", backward, "CPU")
        yield


class Watch(TorchDispatchMode):
    """Notes the sizes of random tensors, and the operations that make float64 ones."""

    def __init__(self):
        super().__init__()
        self.drawn, self.doubles = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (aten.rand, aten.randn):
            self.drawn.append(result.numel())
        if getattr(result, "dtype", None) is torch.float64:
            self.doubles.append(function)
        return result


def third_step(model, x):
    extend(model)
    for _ in range(3):
        loss = model(x).square().sum()
        with Watch() as watch, backpack(E.BatchL2Grad()):
            loss.backward()
    return watch


def test_final_state_of_a_cudnn_layer_with_as_many_layers_as_samples(cudnn):
    """The state's first axis holds layers, also where the unused output shares its node."""
    model = extend(nn.RNN(3, 4, num_layers=2, batch_first=True))
    assert_per_sample_gradients(model, model(torch.randn(2, 6, 3))[1].square().sum((0, 2)))


def test_a_cudnn_state_that_is_returned_before_the_output(cudnn):
    core = nn.RNN(3, 4, num_layers=2, batch_first=True)
    model = extend(Net(lambda m, x: m.core(x)[::-1], core=core))
    for _ in range(2):
        state, output = model(torch.randn(2, 6, 3))
        assert_per_sample_gradients(model, state.square().sum((0, 2)) + output.sum((1, 2)))


def test_final_state_of_a_cudnn_layer_is_not_refused(cudnn):
    """A loss on the final state alone works on a CPU, and so it must on a GPU."""
    model = extend(nn.RNN(3, 4, batch_first=True))
    assert_per_sample_gradients(model, model(torch.randn(5, 6, 3))[1].square().sum((0, 2)))


def test_a_negative_axis_on_windows(windows):
    """There, a node shows the axis -1 as 4294967295."""
    model = extend(Net(lambda m, x: m.b(m.a(x).sum(-1)), a=nn.Linear(4, 6), b=nn.Linear(5, 3)))
    assert_per_sample_gradients(model, model(torch.randn(5, 5, 4)).square().sum(1))


def test_channels_last_pooling_is_not_measured_in_every_step():
    """Measuring an operation waits for the device, which a steady step must not do."""
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    x = torch.randn(6, 3, 8, 8).to(memory_format=torch.channels_last)
    assert not third_step(model, x).drawn


def test_a_custom_function_costs_no_noise_of_an_activations_size_in_every_step():
    """That noise is drawn on the host, which takes longer than a GPU's whole step."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0] ** 2)

    model = Net(lambda m, x: m.b(Fused.apply(m.a(x))), a=nn.Linear(8, 64), b=nn.Linear(64, 8))
    assert sum(third_step(model, torch.randn(4, 16, 8)).drawn) < 4 * 16 * 64


def test_replicas_use_their_own_layers():
    """DataParallel copies each module, and calls the copies in threads, each on its device."""

    def forward(m, x):
        replica = m.module._replicate_for_data_parallel()
        layer = replica._modules["0"] = m.module[0]._replicate_for_data_parallel()
        layer.weight, layer.bias = m.module[0].weight * 0, None
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(replica, x).result()

    model = Net(forward, module=nn.Sequential(nn.Linear(3, 2, bias=False)))
    assert not model(torch.ones(4, 3)).any()
    assert not extend(model)(torch.ones(4, 3)).any()


@pytest.mark.skipif(torch.__version__ < "2.8" or not torch.version.cuda, reason="needs out_dtype")
def test_float16_accumulation_rules_out_a_float32_result(monkeypatch):
    """With that flag, cuBLAS raises for a product of float16 factors with `out_dtype`."""
    from torch._subclasses import FakeTensorMode

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        with FakeTensorMode(), torch.no_grad():
            factor = torch.empty(4, 4, dtype=torch.float16, device="cuda:0")
            assert not torch_api.has_wide_product(factor)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_a_linear_layer_on_mps_has_a_fast_rule(mps_linear):
    """Without one, every linear layer runs once for each sample."""
    model = extend(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", bpext.SlowPathWarning)
        assert_per_sample_gradients(model, model(torch.randn(5, 4)).square().sum(1))


def test_remove_scale_needs_no_float64(monkeypatch):
    """MPS has none."""
    monkeypatch.setattr(costs, "has_float64", lambda device: False)
    model = extend(nn.Linear(3, 2))
    with backpack(E.BatchL2Grad()):
        model(torch.randn(4, 3)).sum().backward()
    with Watch() as watch:
        bpext.remove_scale(model, E.BatchL2Grad(), scale=2.0)
    assert not watch.doubles


def test_gram_norms_need_no_buffer_that_grows_with_the_weight(monkeypatch):
    """For a large head, the kernel that repairs cancelled norms asks for a gigabyte."""
    triton_kernels = pytest.importorskip("bpext.core.kernels.triton_kernels")
    from bpext.core.forms import Need, Product, summarize

    sizes = [0]

    def launch(left, right, *rest, **options):
        sizes.extend(x.nbytes for x in rest if isinstance(x, torch.Tensor))

    monkeypatch.setattr(type(triton_kernels.sweep), "__getitem__", lambda kernel, grid: launch)
    monkeypatch.setattr(costs, "card_of", lambda device: costs.Card(132, (9, 0)))
    monkeypatch.setattr(torch_api, "has_wide_product", lambda factor: True)
    monkeypatch.setattr(torch_api, "wide_bmm", lambda a, b, out=None: a.float() @ b.float())
    grads, inputs = (
        torch.empty(64, 128, width, dtype=torch.bfloat16, device="meta") for width in (128256, 4096)
    )
    with torch.no_grad():
        summarize(Product(grads[None], inputs), {Need.SQUARED_NORMS})
    assert max(sizes) < 2**27


def test_the_open_end_of_a_slice_on_windows(windows, monkeypatch):
    """It is cut to 32 bits too, and so looks like -1."""
    monkeypatch.setattr(
        torch_api, "signed", lambda x, f=torch_api.signed: -1 if x == 2**63 - 1 else f(x)
    )

    def forward(m, x):
        h = m.a(x)
        return torch.cat([h[:2], h[2:]])

    model = extend(Net(forward, a=nn.Linear(4, 3)))
    assert_per_sample_gradients(model, model(torch.randn(5, 4)).square().sum(1))


@pytest.mark.parametrize("shape", [(5, 2, 4), (5, 2, 3, 4), (1, 2, 4)])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_linear_layer_on_mps_takes_any_rank_and_axis(mps_linear, shape, swaps):
    def forward(m, x):
        return m.a(x.transpose(0, 1)).transpose(0, 1) if swaps else m.a(x)

    model = extend(Net(forward, a=nn.Linear(4, 3)))
    assert_per_sample_gradients(model, model(torch.randn(shape)).sin().flatten(1).sum(1))


@pytest.mark.parametrize("extension", [E.KFLR, E.DiagGGNExact, E.DiagHessian])
def test_curvature_on_mps_is_that_of_the_cpu(extension, request):
    def results():
        torch.manual_seed(0)
        model = extend(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double())
        with backpack(one := extension()):
            extend(nn.MSELoss())(
                model(torch.randn(5, 4).double()), torch.ones(5, 3).double()
            ).backward()
        return [getattr(p, one.savefield) for p in model.parameters()]

    expected = results()
    request.getfixturevalue("mps_linear")
    torch.testing.assert_close(results(), expected)


def test_the_final_state_of_the_cpus_fused_lstm():
    model = extend(nn.LSTM(3, 4, num_layers=2, batch_first=True))
    x = torch.randn(2, 6, 3)
    plain = reference.double_copy(model)
    expected = reference.gradients_of_terms(plain, plain(x.double())[1][0].square().sum((0, 2)))
    with backpack(E.BatchGrad()):
        model(x)[1][0].square().sum().backward()
    reference.assert_first_order(model, expected, ["grad_batch"])


def test_a_torch_that_goes_past_the_patched_entry_is_refused(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", lambda x, *a, **k: None)
    refusal = pytest.raises(bpext.UnsupportedError, match=re.escape(torch.__version__))
    with refusal, backpack(E.BatchGrad()):
        pass
