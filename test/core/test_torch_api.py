"""Pin the undocumented behaviour of PyTorch that `bpext.core.torch_api` relies on."""

import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext.core import torch_api


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


def test_the_view_that_was_written_to_is_found():
    base = torch.zeros(3, 4, 5)
    base[:, 2, 1:] = torch.ones(4, requires_grad=True)
    if not torch_api.is_opaque(base.grad_fn):
        assert torch_api.written_view(base.grad_fn) == ((20, 5, 1), (3, 4), (20, 1), 11)
    base.sum().backward()


def test_backward_and_grad_both_enter_the_engine_where_it_is_intercepted():
    seen, x = [], leaf(2)

    def spy(roots, grads, keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad):
        seen.append((keep_graph, len(inputs), accumulate_grad))
        arguments = roots, grads, keep_graph, create_graph, inputs, allow_unreachable
        return torch_api.run_engine(*arguments, accumulate_grad=accumulate_grad)

    undo = torch_api.intercept_engine(spy)
    try:
        x.sum().backward(retain_graph=True)
        torch.autograd.grad(x.sum(), x)
    finally:
        undo()
    x.sum().backward()
    assert seen == [(True, 0, True), (False, 1, False)]
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("keep", [False, True])
def test_state_of_the_running_pass(keep):
    events, x = [], leaf(2)

    def hook(_):
        events.append((torch_api.inside_backward(), torch_api.pass_keeps_graph()))
        torch_api.after_this_pass(lambda: events.append(x.grad is not None))

    y = x.sin()
    y.register_hook(hook)
    y.sum().backward(retain_graph=keep)
    assert events == [(True, keep), True]
    assert not torch_api.inside_backward()


def test_transforms_are_recognised():
    seen = []

    def note(x):
        seen.append((torch_api.inside_func_transform(), torch_api.is_wrapped(x)))
        return x

    torch.vmap(note)(torch.ones(2))
    note(torch.ones(2))
    assert seen == [(True, True), (False, False)]


def test_autocast_is_seen_and_suspended():
    x = torch.ones(2, 2)
    assert not torch_api.autocast_is_on()
    with torch.autocast("cpu"):
        assert torch_api.autocast_is_on()
        with torch_api.without_autocast():
            assert (x @ x).dtype == torch.float32


def test_sequence_numbers_bracket_the_nodes_of_a_call():
    start = torch_api.next_sequence_number()
    y = leaf(2).sin()
    assert start <= torch_api.sequence_number(y.grad_fn) < torch_api.next_sequence_number()


def test_metadata_describes_each_output():
    first, _ = leaf(3, 2).split([1, 2])
    found = [(tuple(m.shape), m.dtype) for m in torch_api.output_metadata(first.grad_fn)]
    assert found == [((1, 2), torch.float64), ((2, 2), torch.float64)]


def test_a_called_node_leaves_no_trace_and_does_not_undo_broadcasting():
    x, gain, fired = leaf(3, 2), leaf(2), []
    y = x * gain
    y.register_hook(fired.append)
    y.grad_fn.register_hook(lambda *grads: fired.append(grads))
    for _ in range(2):
        assert torch.equal(torch_api.call_node(y.grad_fn, [torch.ones_like(y)])[1], x)
    assert not fired and gain.grad is None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, constant, x):
        ctx.save_for_backward(constant)
        return x * constant, x * factor

    @staticmethod
    def backward(ctx, first, second):
        return None, None, first * ctx.saved_tensors[0] + second


def test_a_python_function_answers_in_the_order_of_its_edges():
    constant = torch.tensor([2.0, 3.0]).double()
    first, _ = Pair.apply(1, constant, leaf(2))
    nothing, grad = torch_api.call_node(first.grad_fn, [torch.ones_like(first), 0 * first])
    assert torch_api.is_python_function(first.grad_fn)
    assert nothing is None and torch.equal(grad, constant)
    assert torch.equal(torch_api.function_tensors(first.grad_fn)[0], constant)


@pytest.mark.parametrize("materialize", [True, False])
@pytest.mark.parametrize("may_ask", [True, False])
def test_missing_gradients_are_zeros_or_none_and_stay_so(materialize, may_ask):
    first, second = Pair.apply(1, torch.ones(2).double(), leaf(2))
    first.grad_fn.set_materialize_grads(materialize)
    for _ in range(2):
        make = torch_api.missing_gradients(first.grad_fn, 0, may_ask)[1]
        assert make().equal(torch.zeros_like(second)) if materialize else make is None


def test_written_arguments_are_listed():
    x, mean, variance, aten = torch.ones(2, 3), torch.ones(3), torch.ones(3), torch.ops.aten
    assert not torch_api.written_by(aten.add.Tensor, (x, mean), {})
    assert torch_api.written_by(aten.add.out, (x, x), {"out": mean})[0] is mean
    arguments = x, None, None, mean, variance, True, 0.1, 0.1
    assert len(torch_api.written_by(aten.native_batch_norm.default, arguments, {})) == 2


def test_a_mode_does_not_import_the_compiler():
    code = """
import sys, torch
from bpext.core.graph.isolation import Isolation
with Isolation().watching():
    torch.ones(1).sin()
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_in_place_operation_on_a_view_can_be_unwrapped():
    x = leaf(3).clone()
    x[1:].tanh_()
    assert torch_api.is_opaque(x.grad_fn) == (torch.__version__ < "2.14")
    if not torch_api.is_opaque(x.grad_fn):
        assert torch_api.wrapped_node(x.grad_fn).name() == "TanhBackward0"
        assert len(torch_api.saved_slots(x.grad_fn)) == 1


def test_negative_options_keep_their_sign():
    read = torch_api.option_reader("dim")
    assert torch_api.signed(read(leaf(2, 3).softmax(-1).grad_fn)) == -1
    assert torch_api.signed(read(leaf(2, 3).sum((0, -1)).grad_fn)) == (0, -1)


def test_checkpointed_tensors_can_be_read_again_after_one_recomputation():
    runs, x = [], leaf(3)

    def block(x):
        runs.append(torch_api.checkpoint_notes(torch_api.saved_tensor_hooks()))
        return x.exp().sin()

    y = checkpoint(block, x, use_reentrant=False)
    with torch_api.one_recomputation():
        for _ in range(2):
            assert torch.equal(torch_api.saved_tensor(y.grad_fn, "self"), x.exp())
    (notes, first), (same_notes, second) = runs
    assert notes is same_notes and (first, second) == (False, True)
    assert torch_api.saves_through_hooks(y.grad_fn) and torch_api.saved_tensor_hooks() is None
    y.sum().backward()
    assert torch.equal(x.grad, x.exp().cos() * x.exp())


def test_vmap_fallback_is_silenced():
    with warnings.catch_warnings(), torch_api.quiet_vmap():
        warnings.simplefilter("error")
        counts = torch.vmap(lambda x: x.histc(2, 0, 1))(torch.zeros(2, 3))
    assert counts.tolist() == [[3, 0], [3, 0]]


def test_alias_shares_memory_and_history_without_holding_the_tensor():
    y = leaf(2).sin()
    alias, node, original = torch_api.unlinked_alias(y), y.grad_fn, weakref.ref(y)
    assert alias.data_ptr() == y.data_ptr()
    del y
    assert original() is None and alias.grad_fn.next_functions[0][0] is node


def test_hooks_are_found_and_removed_by_identity():
    def ours(*_):
        raise AssertionError

    def theirs(*_):
        return torch.zeros(1)

    module = nn.Identity()
    module.register_forward_hook(ours, with_kwargs=True, always_call=True)
    assert not torch_api.earlier_hooks_may_alter_output(module, ours)
    module.register_forward_hook(theirs, prepend=True)
    assert torch_api.earlier_hooks_may_alter_output(module, ours)
    torch_api.remove_forward_hooks(module, ours)
    assert module(torch.ones(1)).item() == 0


def test_saved_tensors_are_replaced_unless_hooks_keep_them():
    x, unpacked = leaf(3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(x) or x):
        hooked = x.sin()
    plain = x.sin()
    for y, expected in (hooked, True), (plain, False):
        assert torch_api.saves_through_hooks(y.grad_fn) == expected
        assert torch_api.replace_saved(y.grad_fn, lambda _: True, torch.zeros_like) == expected
    assert not unpacked
    assert torch.autograd.grad(plain.sum(), x)[0].tolist() == [1, 1, 1]


def test_nested_checkpoints_are_recomputed_once_and_then_freed():
    runs, x = [], leaf(3)

    def inner(x):
        hidden = x.exp()
        runs.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()

    def outer(x):
        return checkpoint(inner, x.cos(), use_reentrant=False)

    y = checkpoint(outer, x, use_reentrant=False)
    with torch_api.one_recomputation():
        assert torch.equal(torch_api.saved_tensor(y.grad_fn, "self"), x.cos().exp())
        count = len(runs)
        y.sum().backward()
        assert len(runs) == count and not any(reference() for reference in runs)
    assert torch.equal(x.grad, torch.autograd.grad(x.cos().exp().sin().sum(), x)[0])
