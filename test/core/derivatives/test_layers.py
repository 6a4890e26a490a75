"""Every stock layer with every first-order extension, and the layers' derivative objects."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from bpext import UnsupportedError, backpack, extend
from bpext.core.kernels import costs
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from bpext.extensions.layer_rules import DERIVATIVE_RULES
from test.reference import assert_close, assert_first_order, per_sample_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

EXTENSIONS = [BatchGrad, BatchL2Grad, SumGradSquared, Variance]
FLAG, SIZE = st.booleans(), st.integers(1, 3)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def sizes(draw, count, low=1, high=3):
    return [draw(st.integers(low, high)) for _ in range(count)]


# Each of these draws a layer and the shape of one sample.


def linear(draw):
    d_in, d_out = sizes(draw, 2, 1, 6)
    return nn.Linear(d_in, d_out, draw(FLAG)), [*sizes(draw, draw(st.integers(0, 3))), d_in]


def convolution(draw, rank):
    groups, kernel, dilation = draw(SIZE), sizes(draw, rank), sizes(draw, rank, 1, 2)
    padding = draw(st.sampled_from(["same", "valid", None, None])) or sizes(draw, rank, 0, 2)
    layer = getattr(nn, f"Conv{rank}d")(
        groups * draw(SIZE),
        groups * draw(st.sampled_from([1, 2, 16])),
        kernel,
        stride=1 if padding == "same" else sizes(draw, rank),
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=draw(FLAG),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    space = [max(d * (k - 1), 2) + draw(SIZE) for k, d in zip(kernel, dilation)]
    return layer, [layer.in_channels, *space]


def transposed(draw, rank):
    groups, stride = draw(SIZE), sizes(draw, rank)
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        groups * draw(SIZE),
        groups * draw(SIZE),
        sizes(draw, rank),
        stride=stride,
        padding=sizes(draw, rank, 0, 1),
        output_padding=[draw(st.integers(0, step - 1)) for step in stride],
        groups=groups,
        bias=draw(FLAG),
        dilation=sizes(draw, rank, 1, 2),
    )
    return layer, [layer.in_channels, *sizes(draw, rank, 3, 4)]


def embedding(draw):
    rows = draw(st.integers(2, 6))
    layer = nn.Embedding(
        rows,
        draw(SIZE),
        padding_idx=draw(st.sampled_from([None, 0, -1])),
        max_norm=draw(st.sampled_from([None, 1.0])),
        **draw(st.sampled_from([{}, {"scale_grad_by_freq": True}, {"sparse": True}])),
    )
    return layer, sizes(draw, draw(st.integers(0, 2)), 1, 4)


def layer_norm(draw):
    shape = sizes(draw, draw(st.integers(1, 2)), 2, 4)
    layer = nn.LayerNorm(shape, eps=draw(st.sampled_from([1e-5, 0.1])), bias=draw(FLAG))
    return layer, sizes(draw, draw(st.integers(0, 2))) + shape


def rms_norm(draw):
    shape = sizes(draw, draw(st.integers(1, 2)), 2, 4)
    layer = nn.RMSNorm(shape, eps=draw(st.sampled_from([None, 0.1])))
    return layer, sizes(draw, draw(st.integers(0, 2))) + shape


def group_norm(draw):
    groups = draw(SIZE)
    channels = groups * draw(st.integers(2, 3))
    return nn.GroupNorm(groups, channels), [channels, *sizes(draw, draw(st.integers(0, 2)))]


def instance_norm(draw, rank):
    kind = getattr(nn, f"InstanceNorm{rank}d")
    layer = kind(draw(SIZE), affine=True, track_running_stats=draw(FLAG)).train(draw(FLAG))
    return layer, [layer.num_features, *sizes(draw, rank, 2, 3)]


def batch_norm(draw, rank):
    layer = getattr(nn, f"BatchNorm{rank}d")(draw(SIZE)).eval()
    return layer, [layer.num_features, *sizes(draw, rank - (rank == 1 and draw(FLAG)))]


def prelu(draw):
    channels = draw(SIZE)
    layer = nn.PReLU(channels if draw(FLAG) else 1)
    return layer, [channels, *sizes(draw, draw(st.integers(0, 2)))]


LAYERS = {
    **{f.__name__: f for f in (linear, embedding, layer_norm, rms_norm, group_norm, prelu)},
    **{
        f"{f.__name__}_{rank}d": lambda draw, f=f, rank=rank: f(draw, rank)
        for f in (convolution, transposed, instance_norm, batch_norm)
        for rank in (1, 2, 3)
    },
}


def make(kind, draw, device, dtype=torch.float64):
    torch.manual_seed(0)
    layer, shape = LAYERS[kind](draw)
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    layer, shape = layer.to(device, dtype), [draw(st.integers(1, 4)), *shape]
    if kind == "embedding":
        return layer, torch.randint(layer.num_embeddings, shape, device=device)
    x = torch.randn(shape, device=device, dtype=dtype)
    # torch 2.13 crashes on a channels-last GroupNorm if, as in the reference, x gets no gradient.
    crashes = isinstance(layer, nn.GroupNorm) and torch.__version__ < "2.14"
    if x.ndim in (4, 5) and draw(FLAG) and not crashes:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=layout)
        if layer.weight.ndim == x.ndim:
            layer = layer.to(memory_format=layout)
    return layer, x.requires_grad_(draw(FLAG))


def compare_with_loop(layer, x, groups):
    """Run each group of extensions in a pass of its own, since a group decides the algorithm."""
    plain = copy.deepcopy(layer).double()
    output = plain(x.double() if x.is_floating_point() else x)
    cotangent = torch.randn_like(output)
    gradients = per_sample_gradients(plain, output, (output * cotangent).sum())
    for group in groups:
        model, extensions = extend(copy.deepcopy(layer)), [kind() for kind in group]
        output = model(x)
        with backpack(*extensions):
            output.backward(cotangent.to(output))
        if any(g.any() for g in gradients.values()) and len(x) > 1:
            assert_first_order(model, gradients, [one.savefield for one in extensions])
        for name, parameter in model.named_parameters():
            assert_close(parameter.grad, gradients[name].sum(0), name, scale=1.0)
            if BatchGrad in group:
                assert_close(parameter.grad_batch, gradients[name], name, scale=1.0)
            if Variance in group:
                assert (parameter.variance >= 0).all()
                assert len(x) > 1 or not parameter.variance.any()


@pytest.mark.parametrize("kind", LAYERS)
@quick(15)
@given(data=st.data())
def test_extensions_match_the_loop_alone_and_together(kind, device, data):
    layer, x = make(kind, data.draw, device)
    compare_with_loop(layer, x, [EXTENSIONS, *([one] for one in EXTENSIONS)])


@pytest.mark.parametrize("kind", LAYERS)
@quick(5)
@given(data=st.data())
def test_float32_kernels_match_the_loop(kind, device, data):
    compare_with_loop(*make(kind, data.draw, device, torch.float32), [EXTENSIONS])


@pytest.mark.parametrize("kind", ["linear", "embedding", "convolution_2d", "transposed_1d"])
@pytest.mark.parametrize("choice", [True, False])
@quick(10)
@given(data=st.data())
def test_every_algorithm_matches_the_loop_in_tiny_blocks(kind, choice, device, data):
    choices = "gram_is_cheaper", "patches_are_cheaper", "may_look_at_values"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "block_numbers", lambda device: 7)
        for name in choices:
            patch.setattr(costs, name, lambda *_: choice)
        groups = [EXTENSIONS, EXTENSIONS[1:], *([one] for one in EXTENSIONS)]
        compare_with_loop(*make(kind, data.draw, device), groups)


@pytest.mark.parametrize("kind", LAYERS)
@quick(4)
@given(data=st.data())
def test_a_subclass_of_a_stock_layer_matches_the_loop(kind, device, data):
    layer, x = make(kind, data.draw, device)
    layer.__class__ = type("Subclass", (type(layer),), {"__module__": __name__})
    compare_with_loop(layer, x, [EXTENSIONS])


def test_output_size_overrides_the_output_padding(device):
    layer = nn.ConvTranspose1d(2, 3, 3, stride=3).to(device).double()
    x = torch.randn(3, 2, 4, device=device).double()
    output = layer(x, [14])
    gradients = per_sample_gradients(layer, output, output.square().sum())
    with backpack(*(kind() for kind in EXTENSIONS)):
        extend(layer)(x, [14]).square().sum().backward()
    assert_first_order(layer, gradients)


def pull(output, source, columns):
    grads = [torch.autograd.grad(output, source, c, retain_graph=True)[0] for c in columns]
    return torch.stack([grad.to_dense() for grad in grads])


def assert_adjoint(pushed, columns, pulled, tangents):
    """<J t, c> = <t, J^T c> for every pair, where autograd has given J^T c."""
    left, right = pushed.flatten(1) @ columns.flatten(1).T, tangents.flatten(1)
    assert_close(left, right @ pulled.flatten(1).T, scale=1.0)


@pytest.mark.parametrize("kind", LAYERS)
@quick(4)
@given(data=st.data())
def test_derivative_objects_match_autograd(kind, device, data):
    layer, x = make(kind, data.draw, device)
    derivatives = DERIVATIVE_RULES[type(layer)].derivatives
    layer.input0 = x.requires_grad_(x.is_floating_point())
    layer.output = output = layer(x)
    columns = torch.randn(2, *output.shape, device=device, dtype=torch.float64)
    call, chosen = (layer, None, (columns[0],)), [len(x) - 1, 0, 0]
    loops = [per_sample_gradients(layer, output, (output * c).sum()) for c in columns]
    for name, parameter in layer.named_parameters():
        expected = torch.stack([loop[name] for loop in loops])
        assert_close(derivatives.param_mjp(name, *call, columns, False), expected, scale=1.0)
        assert_close(derivatives.param_mjp(name, *call, columns[0]), expected[0].sum(0), scale=1.0)
        if not getattr(layer, "scale_grad_by_freq", False):
            some = derivatives.param_mjp(name, *call, columns[:, chosen], False, chosen)
            assert_close(some, expected[:, chosen], scale=1.0)
        if not getattr(layer, "sparse", False):
            tangents = torch.randn(2, *parameter.shape, device=device, dtype=torch.float64)
            pushed = getattr(derivatives, f"{name}_jac_mat_prod")(*call, tangents)
            assert_adjoint(pushed, columns, expected.sum(1), tangents)
    if x.requires_grad:
        pulled = pull(output, x, columns)
        assert_close(derivatives.jac_t_mat_prod(*call, columns), pulled, scale=1.0)
        some = derivatives.jac_t_mat_prod(*call, columns[:, chosen], subsampling=chosen)
        assert_close(some, pulled[:, chosen], scale=1.0)
        tangents = torch.randn_like(pulled)
        assert_adjoint(derivatives.jac_mat_prod(*call, tangents), columns, pulled, tangents)


def test_an_embedding_scaled_by_frequency_pushes_as_it_pulls(device):
    layer = nn.Embedding(3, 2, scale_grad_by_freq=True).to(device).double()
    layer.input0 = torch.tensor([[1, 1, 0], [2, 1, 0]], device=device)
    layer.output = output = layer(layer.input0)
    columns, tangents = torch.randn_like(output)[None], torch.randn_like(layer.weight)[None]
    derivatives = DERIVATIVE_RULES[nn.Embedding].derivatives
    pushed = derivatives.weight_jac_mat_prod(layer, None, (columns[0],), tangents)
    assert_adjoint(pushed, columns, pull(output, layer.weight, columns), tangents)


def test_second_order_products_of_a_derivative_object_match_autograd(device):
    layer = nn.LayerNorm(3).to(device).double()
    derivatives = DERIVATIVE_RULES[nn.LayerNorm].derivatives
    layer.input0 = x = torch.randn(4, 3, device=device).double()
    grad, tangent, matrix = torch.randn_like(x), torch.randn_like(x), torch.randn_like(x[:3])
    call = layer, None, (grad,)
    _, expected = torch.autograd.functional.hvp(lambda x: (layer(x) * grad).sum(), x, tangent)
    assert_close(derivatives.residual_mat_prod(*call, tangent), expected)
    jacobians = torch.stack([torch.autograd.functional.jacobian(layer, row) for row in x])
    expected = (jacobians.mT @ matrix @ jacobians).mean(0)
    assert_close(derivatives.ea_jac_t_mat_jac_prod(*call, matrix), expected)
    with pytest.raises(RuntimeError, match="shape"):
        derivatives.jac_t_mat_prod(*call, matrix)


def called(layer, x):
    """Prepare a module as BackPACK's forward hook does. Returns the arguments of a product."""
    layer.input0, layer.output = x, layer(x)
    return layer, None, (torch.randn_like(layer.output),)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_batch_norms_shares_use_the_whole_batch_and_leave_its_statistics(name):
    layer = nn.BatchNorm1d(3).double()
    call = called(layer, torch.randn(5, 3).double())
    grad, state = call[2][0], copy.deepcopy(layer.state_dict())
    expected = per_sample_gradients(layer, layer.output, (layer.output * grad).sum())[name]
    derivatives = DERIVATIVE_RULES[nn.BatchNorm1d].derivatives
    assert_close(derivatives.param_mjp(name, *call, grad[[3, 1]], False, [3, 1]), expected[[3, 1]])
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("stock", [nn.Linear, nn.Conv1d])
def test_a_derivative_object_runs_no_code_of_a_subclass(stock):
    class Counting(stock):
        def forward(self, x):
            calls.append(x)
            return super().forward(x)

    calls, layer = [], Counting(*[3] * (2 if stock is nn.Linear else 3)).double()
    layer.register_forward_hook(lambda *_: calls.append(None))
    call = called(layer, torch.randn(4, 3, 3).double().requires_grad_())
    grad, derivatives = call[2][0], DERIVATIVE_RULES[stock].derivatives
    expected = per_sample_gradients(layer, layer.output, (layer.output * grad).sum())
    assert_close(derivatives.param_mjp("weight", *call, grad, False), expected["weight"])
    pulled = pull(layer.output, layer.input0, [grad])[0]
    assert_close(derivatives.jac_t_mat_prod(*call, grad), pulled)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(3, 2), lambda: nn.Conv1d(3, 2, 2), lambda: nn.LayerNorm(3)]
)
def test_the_products_of_a_derivative_object_are_differentiable(make):
    layer, x = make().double(), torch.randn(4, 3, 3).double().requires_grad_()
    call, derivatives = called(layer, x.tanh()), DERIVATIVE_RULES[type(layer)].derivatives
    grad, inputs = call[2][0], [layer.weight, layer.input0]
    expected = torch.autograd.grad(layer.output, inputs, grad, create_graph=True)
    found = derivatives.param_mjp("weight", *call, grad), derivatives.jac_t_mat_prod(*call, grad)
    for ours, theirs, source in zip(found, expected, [x, layer.weight]):
        if source is x or not isinstance(layer, nn.LayerNorm):  # Autograd's default has no history.
            slopes = [pull(one.square().sum(), source, [None]) for one in (ours, theirs)]
            assert_close(*slopes)


def test_a_derivative_object_takes_an_empty_batch():
    call = called(nn.Linear(3, 2), torch.randn(0, 3))
    derivatives = DERIVATIVE_RULES[nn.Linear].derivatives
    assert derivatives.param_mjp("weight", *call, call[2][0], False).shape == (0, 2, 3)


def test_a_derivative_object_refuses_an_input_without_samples():
    call = called(nn.LayerNorm(3), torch.randn(3))
    with pytest.raises(UnsupportedError, match="axis of samples"):
        DERIVATIVE_RULES[nn.LayerNorm].derivatives.param_mjp("weight", *call, call[2][0], False)
