"""Training, hooks, copies and transforms behave as they do without bpext."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn

import bpext
from bpext import extend, unextend
from bpext.context import CTX
from test.core.engine.steps import assert_exact, everything, loop, loss_of
from test.reference import (
    assert_close,
    assert_first_order,
)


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
