"""What must hold around the numbers: no side effects, any call pattern, no leaks, clear errors."""

import contextlib
import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import backpack, disable, extend, unextend
from bpext.context import CTX
from bpext.core.kernels import memory
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test.reference import (
    STATISTICS,
    assert_close,
    assert_first_order,
    double_copy,
    per_sample_gradients,
)


def everything():
    return backpack(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance())


def loss_of(output):
    return output.sin().mean()


def loop(model, run):
    """The per-sample gradients of `run(model)`, before `model` is extended."""
    output = run(model)
    return per_sample_gradients(model, output, loss_of(output))


def assert_exact(model, run):
    """`run(model)` gives the loop's results, and plain autograd's `.grad`."""
    gradients = loop(model, run)
    loss = loss_of(run(extend(model)))
    with everything():
        loss.backward()
    assert_first_order(model, gradients)
    for name, gradient in gradients.items():
        assert_close(model.get_parameter(name).grad, gradient.sum(0), name, scale=1e-3)


@pytest.fixture
def model(device):
    layers = [nn.Linear(3, 4), nn.ReLU(inplace=True), nn.LayerNorm(4), nn.Linear(4, 3)]
    return nn.Sequential(*layers).to(device).double()


@pytest.fixture
def x(device):
    return torch.randn(5, 2, 3, device=device, dtype=torch.float64)


@pytest.fixture
def gradients(model, x):
    return loop(model, lambda m: m(x))


# No side effects


def test_training_is_what_it_would_be_without_bpext(device):
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.ReLU(True), nn.Dropout(), nn.Linear(3, 2)
    plain = nn.Sequential(*layers).to(device).double()
    model, seen = extend(copy.deepcopy(plain)), []
    for one in (plain, model):
        torch.manual_seed(1)
        for _ in range(2):
            output = one(torch.randn(4, 2, 4, device=device).double())
            if one is plain:
                loss_of(output).backward()
            else:
                with pytest.warns(bpext.BatchNormWarning), everything():
                    loss_of(output).backward()
        seen.append([output, one.state_dict(), torch.rand(3), torch.rand(3, device=device)])
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert_close(ours.grad, theirs.grad, scale=1e-3)


def test_parameter_hooks_fire_once_and_act(model, x, gradients):
    calls = []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda grad, name=name: calls.append(name) or 2 * grad)
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
    with pytest.warns(bpext.GradientHookWarning), everything():
        loss_of(extend(model)(x)).backward()
    assert sorted(calls) == sorted(2 * list(gradients))
    assert_first_order(model, gradients)
    assert_close(model[0].weight.grad, 2 * gradients["0.weight"].sum(0))


def test_an_optimizer_may_step_inside_the_backward_pass(model, x, gradients):
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 1.0).step())
    with everything():
        loss_of(extend(model)(x)).backward()
    assert_first_order(model, gradients)


def test_inputs_and_retained_activations_get_their_gradient(model, x):
    def run(block):
        leaf = x.clone().requires_grad_()
        hidden = model[0](leaf)
        hidden.retain_grad()
        with block:
            loss_of(model[3](hidden.tanh())).backward()
        return leaf.grad, hidden.grad

    expected = run(contextlib.nullcontext())
    extend(model)
    torch.testing.assert_close(run(everything()), expected)


def test_tensor_and_module_backward_hooks_count(device, x):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device).double()
    model[0].register_forward_hook(lambda _, args, out: out.register_hook(torch.neg) and None)
    model[2].register_full_backward_hook(lambda _, grads, __: (3 * grads[0],))
    assert_exact(model, lambda m: m(x))


def test_a_hook_on_a_node_sees_the_weight_gradient(model, x):
    def weight_gradient(block):
        model.zero_grad()
        output = model(x[:, 0])
        output.grad_fn.register_hook(lambda grads, _: tuple(2 * grad for grad in grads))
        with block:
            loss_of(output).backward()
        return model[3].weight.grad

    expected = weight_gradient(contextlib.nullcontext())
    extend(model)
    with pytest.warns(bpext.GradientHookWarning, match="'3.weight'"):
        assert_close(weight_gradient(everything()), expected)


@pytest.mark.parametrize("prepend", [False, True])
def test_forward_hooks_that_change_values_count(model, x, prepend):
    def add_hooks(model):
        model[0].register_forward_hook(lambda _, args, out: out.sin(), prepend=prepend)
        model[3].register_forward_pre_hook(lambda _, args: (args[0].cos(),), prepend=prepend)
        return model

    gradients = loop(add_hooks(copy.deepcopy(model)), lambda m: m(x))
    with everything():
        loss_of(add_hooks(extend(model))(x)).backward()
    assert_first_order(model, gradients)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_made_between_forward_and_backward_is_extended(model, x, gradients, duplicate):
    loss = loss_of(extend(model)(x))
    twin = duplicate(model)
    with everything():
        loss_of(twin(x)).backward()
    assert not hasattr(model[0].weight, "grad_batch")
    with everything():
        loss.backward()
    assert_first_order(twin, gradients)
    assert_first_order(model, gradients)


def test_double_backward_is_unchanged(model, x):
    def second(block):
        with block:
            grads = torch.autograd.grad(loss_of(model(x)), [*model.parameters()], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), [*model.parameters()])

    expected = second(contextlib.nullcontext())
    extend(model)
    torch.testing.assert_close(second(contextlib.nullcontext()), expected)
    torch.testing.assert_close(second(everything()), expected)


@pytest.mark.parametrize("block", [contextlib.nullcontext, everything])
def test_torch_func_works(model, x, gradients, block):
    def loss(parameters, sample):
        return loss_of(torch.func.functional_call(model, parameters, sample[None])) / len(x)

    parameters = {name: p.detach() for name, p in extend(model).named_parameters()}
    with block():
        found = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    torch.testing.assert_close(found, gradients)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_and_tracing_work(model, x):
    expected = torch.func.jvp(model, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        output = extend(model)(torch.autograd.forward_ad.make_dual(x, x))
        torch.testing.assert_close(tuple(torch.autograd.forward_ad.unpack_dual(output)), expected)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_pass_without_gradients_does_no_harm(model, x, gradients, mode):
    expected = model(x)
    loss = loss_of(extend(model)(x))
    with mode():
        assert torch.equal(model(x), expected)
    with everything():
        loss.backward()
    assert_first_order(model, gradients)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_fast_path_of_transformer_encoders_keeps_its_outputs(device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device).eval()
    x = torch.randn(2, 3, 4, device=device)
    padding = torch.tensor([[False, False, True], [False] * 3], device=device)
    with torch.no_grad():
        expected = model(x), model(x, src_key_padding_mask=padding)
        extend(model)
        torch.testing.assert_close((model(x), model(x, src_key_padding_mask=padding)), expected)


@pytest.mark.parametrize("undo", [unextend, lambda model: CTX.remove_hooks()])
def test_extending_can_be_undone_and_redone(model, x, gradients, undo):
    names = [set(vars(part)) for part in model.modules()]
    assert extend(extend(model)) is model
    undo(model)
    assert [set(vars(part)) for part in model.modules()] == names
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    with everything():
        loss_of(extend(model)(x)).backward()
    assert_first_order(model, gradients)


# Call patterns


def test_a_batch_of_one(model, x):
    gradients = loop(model, lambda m: m(x[:1]))
    with everything():
        loss_of(extend(model)(x[:1])).backward()
    assert_first_order(model, gradients)


def test_frozen_and_unused_parameters_get_no_result(model, x):
    model[0].weight.requires_grad_(False)
    model[2].requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(2))
    assert_exact(model, lambda m: m(x))
    for parameter in (model[0].weight, model[2].bias, model.spare):
        assert parameter.grad is None and not vars(parameter)


def test_tied_weights(device):
    model = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6)).to(device).double()
    model[2].weight = model[0].weight
    tokens = torch.randint(6, (4, 4), device=device)
    assert_exact(model, lambda m: m(tokens))


def test_a_layer_called_twice(device, x):
    layer = nn.Linear(3, 3)
    assert_exact(nn.Sequential(layer, nn.Tanh(), layer).to(device).double(), lambda m: m(x))


@pytest.mark.parametrize("run", [lambda m, x: m(m(x)), lambda m, x: m(x) * m(x.cos())])
def test_a_model_called_twice(model, x, run):
    assert_exact(model, lambda m: run(m, x))


def test_a_checkpointed_model(model, x):
    assert_exact(model, lambda m: checkpoint(m, x, use_reentrant=False))


def test_options_that_change_between_calls(device, x):
    def run(layer):
        layer.dilation, layer.padding = (1,), (1,)
        first = layer(x)
        layer.dilation, layer.padding = (2,), (2,)
        return first * layer(x)

    assert_exact(nn.Conv1d(2, 2, 3).to(device).double(), run)


def test_buffers_that_are_swapped_for_one_call(device, x):
    layer = nn.BatchNorm1d(2).to(device).double().eval()
    buffers = {"running_mean": layer.running_mean + 1}
    assert_exact(layer, lambda m: torch.func.functional_call(m, buffers, x))


def test_a_patched_method_of_a_stock_layer(device, x, monkeypatch):
    layers = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 3)).to(device).double()
    convolve, forward = layers[0]._conv_forward, nn.Linear.forward
    layers[0]._conv_forward = lambda x, weight, bias: convolve(x.sin(), weight, bias)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x.tanh()))
    assert_exact(layers, lambda m: m(x))


def test_a_padding_index_that_is_set_later(device):
    layer = nn.Embedding(3, 2).to(device).double()
    layer.padding_idx = -1
    assert_exact(layer, lambda m: m(torch.tensor([[0, 2], [2, 1]], device=device)))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_kernel_and_options_that_are_assigned_later(device, x, kind):
    layer = kind(1, 1, 1)
    layer.weight, layer.stride = nn.Parameter(torch.randn(1, 1, 2, 3)), (2, 2)
    layer.padding = (1, 1) if layer.transposed else 1
    assert_exact(layer.to(device).double(), lambda m: m(x[:, None]))


def test_running_statistics_that_are_updated_before_backward(device, x):
    def run(layer):
        layer.reset_running_stats()
        output = layer.eval()(x)
        layer.train()(x + 2)
        layer.eval()
        return output

    assert_exact(nn.InstanceNorm1d(2, affine=True, track_running_stats=True).to(x), run)


def test_one_parameter_as_weight_and_bias(x):
    layer = nn.LayerNorm(3).to(x)
    layer.bias = layer.weight
    assert_exact(layer, lambda m: m(x))


@pytest.mark.parametrize("view", [lambda weight: weight, torch.t])
def test_a_layer_applied_to_its_own_weight(x, view):
    assert_exact(nn.Linear(3, 3).to(x), lambda m: m(view(m.weight)))


def test_a_later_pre_hook_that_uses_the_parameters(x):
    layer = extend(nn.Linear(3, 3).to(x))
    layer.register_forward_pre_hook(lambda m, args: (args[0] @ m.weight + m.bias,))
    assert_exact(layer, lambda m: m(x))


@pytest.mark.parametrize("how", ["plain", "checkpointed", "offloaded"])
def test_an_input_that_is_changed_in_place_after_the_call(x, how):
    def block(layer):
        hidden = x.sin()
        output = layer(hidden)  # Autograd saves the padded copy, and so does not object.
        return output * hidden.mul_(2)

    def run(layer):
        if how == "checkpointed":
            return checkpoint(block, layer, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if how == "offloaded" else contextlib.nullcontext():
            return block(layer)

    assert_exact(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect").to(x), run)


def test_other_forward_passes_before_backward(model, x, gradients):
    extend(model)(x[:2])
    loss = loss_of(model(x))
    other = model(x[:3] + 1)
    with everything():
        loss.backward()
    assert other.requires_grad
    assert_first_order(model, gradients)


def test_retain_graph_overwrites_results_and_accumulates_grad(model, x, gradients):
    loss = loss_of(extend(model)(x))
    loss.backward(retain_graph=True)
    for retain in (True, False):
        with everything():
            loss.backward(retain_graph=retain)
        assert_first_order(model, gradients)
    assert_close(model[0].weight.grad, 3 * gradients["0.weight"].sum(0))
    with pytest.raises(RuntimeError, match="second time"), everything():
        loss.backward()


@pytest.mark.parametrize("name", ["0.weight", "2.bias", "3.weight"])
def test_backward_with_inputs(model, x, gradients, name):
    output = extend(model)(x)
    with everything():
        loss_of(output).backward(inputs=[model.get_parameter(name), output])
    assert_first_order(model, {name: gradients[name]})
    assert [key for key, p in model.named_parameters() if p.grad is not None] == [name]
    assert_close(model.get_parameter(name).grad, gradients[name].sum(0))
    assert_close(output.grad, output.cos() / output.numel())


def test_autograd_grad(model, x, gradients):
    with everything():
        grads = torch.autograd.grad(loss_of(extend(model)(x)), list(model.parameters()))
    assert_first_order(model, gradients)
    torch.testing.assert_close(list(grads), [g.sum(0) for g in gradients.values()])
    assert all(p.grad is None for p in model.parameters())


def test_autograd_grad_of_the_input(model, x, gradients):
    expected = torch.autograd.grad(loss_of(model(x.requires_grad_())), x)
    with everything():
        found = torch.autograd.grad(loss_of(extend(model)(x)), x)
    torch.testing.assert_close(found, expected)
    assert_first_order(model, gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(device, dtype, backward_inside):
    # Small integers are exact in half precision, and the sums of their squares are not.
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 2)).to(device)
    for parameter in model.parameters():
        parameter.data = torch.randint_like(parameter, 1, 3)
    x = torch.randint(3, (300, 2, 3), device=device).float()
    plain = double_copy(model)
    output = plain(x.double())
    gradients = per_sample_gradients(plain, output, output.sum())
    with torch.autocast(device.type, dtype):
        loss = extend(model)(x).float().sum()
    with torch.autocast(device.type, dtype, enabled=backward_inside), everything():
        loss.backward()
    assert_first_order(model, gradients)
    for name, parameter in model.named_parameters():
        # The exact sum, rounded once by the cast that autograd's own passes through.
        assert torch.equal(parameter.grad, gradients[name].sum(0).to(dtype).float())
        assert {getattr(parameter, name).dtype for name in STATISTICS} == {torch.float32}


def test_half_precision_parameters_get_results_of_their_dtype(device):
    layer = extend(nn.Linear(1, 1).to(device, torch.bfloat16))
    with everything():
        layer(torch.ones(512, 1, device=device, dtype=torch.bfloat16)).sum().backward()
    assert {getattr(layer.weight, name).dtype for name in STATISTICS} == {torch.bfloat16}
    assert layer.weight.sum_grad_squared.item() == layer.bias.sum_grad_squared.item() == 512


@pytest.mark.parametrize("kind", [BatchGrad, BatchL2Grad, SumGradSquared, Variance])
def test_results_are_differentiable_with_create_graph(device, kind):
    layers = [nn.Embedding(5, 3), nn.Conv1d(2, 2, 2), nn.GroupNorm(1, 2), nn.Linear(2, 3)]
    layers += [nn.PReLU(), nn.LayerNorm(3), nn.Flatten(), nn.Linear(6, 2)]
    model = nn.Sequential(*layers).to(device).double()
    tokens, parameters = torch.randint(5, (3, 2), device=device), list(model.parameters())
    field = kind().savefield

    def slope(results):
        return torch.autograd.grad(sum(r.sin().sum() for r in results), parameters)

    losses = model(tokens).sin().sum(1)
    rows = [torch.autograd.grad(loss, parameters, create_graph=True) for loss in losses]
    expected = slope([STATISTICS[field](torch.stack(column)) for column in zip(*rows)])
    with backpack(kind()):
        torch.autograd.grad(extend(model)(tokens).sin().sum(), parameters, create_graph=True)
    for found, wanted in zip(slope([getattr(p, field) for p in parameters]), expected):
        assert_close(found, wanted, scale=1e-2)


def test_backward_from_another_thread(model, x, gradients):
    loss = loss_of(extend(model)(x))
    with everything(), ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert_first_order(model, gradients)


def test_an_inner_block_replaces_the_outer_one(model, x):
    with backpack(BatchL2Grad()):
        with backpack(Variance()):
            loss_of(extend(model)(x)).backward()
        assert set(vars(model[0].weight)) == {"variance"}
        loss_of(model(x)).backward()
    assert set(vars(model[0].weight)) == {"variance", "batch_l2"}


def test_subsampling_keeps_order_and_repeats(model, x, gradients):
    with backpack(BatchGrad(subsampling=[3, 0, 3, -1]), Variance()):
        loss_of(extend(model)(x)).backward()
    assert_first_order(model, gradients, ["variance"])
    assert_first_order(model, {k: g[[3, 0, 3, 4]] for k, g in gradients.items()}, ["grad_batch"])


# Precision


@pytest.mark.parametrize("others", [[], [BatchGrad, SumGradSquared]], ids=["alone", "together"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4, 3), (4,)),
        (lambda: nn.Linear(4, 3), (5, 4)),
        (lambda: nn.Conv2d(2, 3, 2), (2, 4, 4)),
        (lambda: nn.Conv1d(2, 8, 2), (2, 2)),
        (lambda: nn.Embedding(3, 4), None),
    ],
    ids=["linear", "sequence", "convolution", "one_patch", "embedding"],
)
def test_variance_keeps_two_digits_under_a_large_mean(device, make, shape, others):
    layer = make().to(device)
    plain = double_copy(layer)
    if shape is None:
        x = exact = torch.tensor([0, 1, 2, 1], device=device).expand(256, 4)
    else:
        x = 1 + 1e-4 * torch.randn(256, *shape, device=device)
        exact = x.double()
    output = plain(exact)
    cotangent = 1 + 1e-4 * torch.randn(output.shape, device=device)
    gradients = per_sample_gradients(plain, output, (output * cotangent).sum())
    with backpack(Variance(), *(kind() for kind in others)):
        extend(layer)(x).backward(cotangent)
    for name, parameter in layer.named_parameters():
        expected = gradients[name].var(0, correction=0)
        torch.testing.assert_close(parameter.variance.double(), expected, rtol=1e-2, atol=0)


def test_an_outlier_costs_grad_and_variance_no_digits(device):
    layer = extend(nn.Linear(8, 8).to(device))
    x, cotangent = torch.randn(2, 4096, 12, 8, device=device)
    cotangent[0] *= 1e4
    gradients = cotangent.double().mT @ x.double()
    with backpack(Variance()):
        layer(x).backward(cotangent)
    assert_close(layer.weight.grad, gradients.sum(0))
    assert_close(layer.weight.variance, gradients.var(0, correction=0))


# State


def test_no_old_result_survives_on_a_parameter_that_took_no_part(model, x):
    with everything():
        loss_of(extend(model)(x)).backward()
    model[0].bias.requires_grad_(False)
    with everything():
        loss_of(model[0](x)).backward()
    assert [name for name, p in model.named_parameters() if vars(p)] == ["0.weight"]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.dropped = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        self.dropped(x.tanh())
        hidden = self.inner(x)
        hidden += x
        return hidden.relu_()


def fail(*_):
    raise ZeroDivisionError


@pytest.fixture
def watched(device):
    """A model, and a function that counts its activations that are still in memory."""
    layers = nn.Linear(3, 4), nn.ReLU(True), nn.Identity(), Residual(), nn.Linear(4, 2), nn.Tanh()
    model, storages = extend(nn.Sequential(*layers).to(device).double()), []
    for part in model.modules():
        part.register_forward_hook(
            lambda _, args, out: storages.extend(
                weakref.ref(tensor.untyped_storage()) for tensor in (*args, out)
            )
        )
    with everything():  # The first pass imports modules, whose frames can hold on to ours.
        loss_of(model(torch.ones(2, 3, device=device).double())).backward()
    storages.clear()
    gc.disable()
    yield model, lambda: sum(storage() is not None for storage in storages)
    gc.enable()


BLOCKS = {
    "idle": contextlib.nullcontext,
    "active": everything,
    "hook": lambda: backpack(Variance(), extension_hook=lambda module: None),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_backward_frees_activations_while_the_loss_is_held(watched, x, block):
    model, alive = watched
    loss = loss_of(model(x.clone()))
    assert alive()
    with BLOCKS[block]():
        loss.backward()
    assert not alive()


@pytest.mark.parametrize("block", [None, *BLOCKS])
def test_activations_die_with_their_graph(watched, x, block):
    model, alive = watched
    loss = loss_of(model(x.clone()))
    if block:
        with BLOCKS[block]():
            loss.backward(retain_graph=True)
    assert alive()
    del loss
    assert not alive()


@pytest.mark.parametrize("place", ["forward", "tensor hook", "parameter hook", "extension hook"])
def test_an_exception_leaks_nothing_and_the_next_step_is_right(watched, x, place):
    model, alive = watched
    gradients = loop(unextend(copy.deepcopy(model)), lambda m: m(x.clone()))
    register = {
        "forward": lambda: model[4].register_forward_pre_hook(fail),
        "tensor hook": lambda: model[1].register_forward_hook(
            lambda _, args, out: out.register_hook(fail) and None
        ),
        "parameter hook": lambda: model[0].weight.register_hook(fail),
        "extension hook": contextlib.nullcontext,
    }
    block = backpack(BatchGrad(), extension_hook=fail if place == "extension hook" else None)
    with contextlib.suppress(ZeroDivisionError), register[place](), block:
        loss_of(model(x.clone())).backward()
        pytest.fail("the exception was swallowed")
    model.zero_grad()
    with everything():
        loss_of(model(x.clone())).backward()
    assert not alive()
    assert_first_order(model, gradients)
    assert_close(model[4].weight.grad, gradients["4.weight"].sum(0))


def test_a_replaced_argument_that_is_changed_in_place_is_freed(watched, x):
    model, alive = watched
    model[1].register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    model(x.clone())
    assert not alive()


def test_an_interrupted_forward_pass_does_no_harm(model, x, gradients):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), extend(model)[3].register_forward_pre_hook(interrupt):
        model(x[:2])
    with everything():
        loss_of(model(x)).backward()
    assert_first_order(model, gradients)


class Remembering(nn.Linear):
    def forward(self, x):
        self.outputs = [super().forward(x)]
        return self.outputs[0]


def test_a_model_that_stores_an_activation_is_freed_without_a_backward_pass(device, x):
    model = nn.Sequential(nn.Linear(3, 3), Remembering(3, 3)).to(device).double()
    assert_exact(model, lambda m: m(x))
    model(x)
    reference = weakref.ref(model[0].weight)
    del model
    assert reference() is None


def test_a_container_that_only_the_graph_refers_to(model, x, gradients):
    loss = loss_of(extend(nn.Sequential(*model))(x))
    with everything():
        loss.backward()
    assert_first_order(model, gradients)


# Misuse


def test_a_class_instead_of_an_instance():
    with pytest.raises(ValueError, match=r"BatchGrad\(\) with parentheses"):
        backpack(BatchGrad)
    with pytest.raises(TypeError, match=r"instance of torch\.nn\.Module"):
        extend(nn.MSELoss)


def test_a_model_that_was_never_extended(model, x):
    with pytest.raises(bpext.UsageError, match=r"extend\(model\)"), everything():
        loss_of(model(x)).backward()


def test_a_forward_pass_under_disable(model, x):
    with disable():
        assert not disable.should_store_io()
        loss = loss_of(extend(model)(x))
    with pytest.raises(bpext.UsageError, match=r"outside `disable\(\)`"), everything():
        loss.backward()


@pytest.mark.parametrize("indices", [[5], [-6], [], [0.5], 2])
def test_a_bad_subsampling_index(model, x, indices):
    with pytest.raises(bpext.SubsamplingError, match="subsampling"), backpack(BatchGrad(indices)):
        loss_of(extend(model)(x)).backward()


def test_a_parameter_used_with_two_batch_sizes(model, x):
    loss = loss_of(extend(model)(x)) + loss_of(model(x[:2]))
    with pytest.raises(bpext.SampleLayoutError, match=r"2 and 5.*Concatenate"), everything():
        loss.backward()


def test_a_result_that_cannot_fit_is_refused(device, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    layer = extend(nn.Embedding(2**16, 16).to(device))
    loss = layer(torch.arange(2**10, device=device)).sum()
    with pytest.raises(bpext.ResultTooLargeError, match=r"4\.0 GiB.*BatchL2Grad"), everything():
        loss.backward()
    with backpack(BatchL2Grad(), Variance()):
        loss.backward()
    assert layer.weight.batch_l2.tolist() == [16] * 2**10


def test_block_whose_only_pass_is_batched_says_that_it_has_no_results():
    model = extend(nn.Linear(3, 2))
    output, seeds = model(torch.randn(4, 3)), torch.randn(5, 4, 2)
    with pytest.raises(bpext.errors.UsageError, match="is_grads_batched"), backpack(BatchGrad()):
        torch.autograd.grad(output, model.weight, seeds, is_grads_batched=True)
