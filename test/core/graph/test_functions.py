"""A backward that can run only once, and saved tensors that can be read only once."""

import contextlib
import copy
import ctypes
import random

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.autograd import Function
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from torch.testing._internal.distributed.fake_pg import FakeStore

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.hessianfree.lop import L_op
from test import hostile
from test.hostile import Net
from test.reference import assert_close, assert_first_order, gradients_of_terms

pytestmark = pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")


def twins(body, tame=lambda m, x: m.b(m.a(x).sin()), outputs=2):
    model = Net(body, a=nn.Linear(3, 4), b=nn.Linear(4, outputs)).double()
    plain = copy.deepcopy(model)
    plain.body = tame
    return extend(model), plain, torch.randn(5, 3).double()


def assert_exact(model, plain, x, around=contextlib.nullcontext):
    rows = gradients_of_terms(plain, plain(x).square().sum(1))
    with around():
        loss = model(x).square().sum()
    with backpack(ext.BatchGrad()):
        loss.backward()
    assert_first_order(model, rows, ["grad_batch"])
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, rows[name].sum(0))


def mse(out):
    return extend(nn.MSELoss(reduction="sum"))(out, torch.zeros_like(out))


@pytest.mark.parametrize("name", hostile.SINES)
def test_a_backward_that_runs_once_is_served_and_passes_check(name):
    model, plain, x = twins(lambda m, x: m.b(hostile.SINES[name](m.a(x))))
    assert_exact(model, plain, x)
    target = torch.zeros(5, 2).double()
    assert bpext.check(model, nn.MSELoss(), x, target, ext.BatchGrad(), ext.DiagGGNExact())


def test_check_notices_a_disturbed_pass():
    class Disturbing(ext.GradientStatistic):
        def evaluate(self, gradients):
            factor[0] = 0
            return gradients.dense()

    factor = [1]
    sine = hostile.sine(
        "Reads", hostile.save, lambda c, g: factor[0] * g * c.saved_tensors[0].cos()
    )
    model, _, x = twins(lambda m, x: factor.__setitem__(0, 1) or m.b(sine(m.a(x))))
    model.register_forward_hook(lambda *call: call[2].register_hook(lambda g: None) and None)
    model.b = extend(nn.Linear(4, 4000).double())
    references = {"mine": lambda g: g}
    report = bpext.check(model, torch.sum, x, Disturbing("mine"), references=references)
    assert not report and "disturbed" in str(report)


def test_state_that_ctx_reaches_sees_the_real_gradient_alone():
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module = module
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            ctx.module.seen += grad.abs().sum()
            ctx.module.log.append(grad.shape)
            return grad * ctx.saved_tensors[0].cos(), None

    model, plain, x = twins(lambda m, x: m.b(Scaled.apply(m.a(x), m)))
    model.register_buffer("seen", torch.zeros((), dtype=torch.float64))
    model.log = []
    assert_exact(model, plain, x)
    assert model.log == [(5, 4)]
    assert_close(model.seen, (2 * plain(x) @ plain.b.weight).abs().sum())


def test_a_random_backward_draws_what_it_would_without_us():
    noisy = hostile.sine("Noisy", hostile.save, lambda ctx, grad: grad * random.random())
    model, _, x = twins(lambda m, x: noisy(m.a(x)))
    random.seed(0)
    with backpack(ext.BatchGrad()):
        model(x).sum().backward()
    assert_close(model.a.bias.grad, torch.full((4,), 5 * random.Random(0).random(), dtype=x.dtype))


@torch.library.custom_op("bpext_test::add_quietly", mutates_args=())
def add_quietly(grad: torch.Tensor) -> torch.Tensor:
    STATE["total"].add_(grad)
    return grad.clone()


def add_by_pointer(grad):
    total = STATE["total"]
    summed = total + grad
    ctypes.memmove(total.data_ptr(), summed.data_ptr(), total.nbytes)


def add_by_numpy(grad):
    STATE["total"].numpy()[...] += grad.detach().numpy()


def add_by_rebinding(grad):
    STATE["total"].data = STATE["total"] + grad


def add_to_resized(grad):
    summed = STATE["total"] + grad
    STATE["total"].resize_(100).resize_(grad.shape).t_().t_().copy_(summed)


STATE = {}
WRITES = {
    "in place": lambda grad: STATE["total"].add_(grad),
    "out": lambda grad: torch.add(STATE["total"], grad, out=STATE["total"]),
    "views": lambda grad: [STATE["total"][n].add_(row) for n, row in enumerate(grad)],
    "foreach": lambda grad: torch._foreach_add_([STATE["total"]], [grad]),
    "custom operator": add_quietly,
    "pointer": add_by_pointer,
    "numpy": add_by_numpy,
    "data": add_by_rebinding,
    "resized": add_to_resized,
}


@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.DiagGGNExact, ext.GGNMP])
@pytest.mark.parametrize("write", WRITES)
def test_a_tensor_that_ctx_does_not_reach_takes_the_real_gradient_alone(extension, write):
    @torch.autograd.function.once_differentiable
    def slope(ctx, grad):
        WRITES[write](grad)
        return grad * ctx.saved_tensors[0].cos()

    sine = hostile.sine("Adds", hostile.save, slope)
    model, plain, x = twins(lambda m, x: m.b(sine(m.a(x))))
    STATE["total"] = torch.zeros(5, 4).double()
    with backpack(extension()):
        mse(model(x)).backward()
    if extension is ext.GGNMP:
        jacobian = gradients_of_terms(plain, plain(x).flatten())["a.bias"]
        assert_close(model.a.bias.ggnmp(torch.eye(4).double()), 2 * jacobian.T @ jacobian)
    assert_close(STATE["total"], 2 * plain(x) @ plain.b.weight)


def test_statistics_generators_and_deep_attributes_are_those_of_plain_training():
    def run(extended):
        torch.manual_seed(0)
        norm, generator = nn.BatchNorm1d(4).double(), torch.Generator().manual_seed(0)
        own = random.Random(0)

        def keep(ctx, x):
            ctx.model, ctx.random = model, own

        def slope(ctx, grad):
            norm(grad)
            inner = ctx.model.block[0][0]
            inner.largest = inner.largest + grad.abs().max()
            return grad * torch.rand((), generator=generator) * ctx.random.random()

        sine, inner = hostile.sine("Keeps", keep, slope), nn.Identity()
        inner.register_buffer("largest", torch.zeros(()))
        block = nn.Sequential(nn.Sequential(inner))
        model = Net(lambda m, x: sine(m.a(x)), a=nn.Linear(3, 4), block=block).double()
        loss = (extend(model) if extended else model)(torch.randn(5, 3).double()).square().sum()
        with backpack(ext.BatchGrad()) if extended else contextlib.nullcontext():
            loss.backward()
        return norm.state_dict(), inner.largest, model.a.bias.grad, generator.get_state()

    torch.testing.assert_close(run(True), run(False))


def test_a_cache_that_an_extra_run_has_filled_stays_filled():
    cache = []

    def slope(ctx, grad):
        if not cache:
            cache.append(grad.new_zeros(4).add_(1))
        return grad * ctx.saved_tensors[0].cos() * cache[0]

    sine = hostile.sine("Caches", hostile.save, slope)
    assert_exact(*twins(lambda m, x: m.b(sine(m.a(x)))))


@pytest.fixture
def lone_rank():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    distributed.destroy_process_group()


def reduce_distributed_tensor(grad):
    DTensor.from_local(grad, init_device_mesh("cpu", (2,)), [Partial()]).exp()


@pytest.mark.parametrize("communicate", [distributed.all_reduce, reduce_distributed_tensor])
def test_a_collective_is_refused_before_it_is_issued(lone_rank, communicate):
    def slope(ctx, grad):
        communicate(grad)
        issued.append(True)
        return grad

    issued, sine = [], hostile.sine("Reduces", hostile.save, slope)
    model, _, x = twins(lambda m, x: m.b(sine(m.a(x))))
    with pytest.raises(bpext.UnsupportedError, match=r"Reduces.*c10d"), backpack(ext.BatchGrad()):
        model(x).sum().backward()
    assert not issued and model.a.weight.grad is None
    model(x).sum().backward()
    assert len(issued) == 1


def test_a_backward_that_calls_compiled_code_compiles_it_once():
    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    graphs, calls = [], []
    slope = torch.compile(lambda x, grad: grad * x.cos(), backend=backend, fullgraph=True)
    sine = hostile.sine(
        "Compiled", hostile.save, lambda c, g: slope(c.saved_tensors[0].detach(), g)
    )
    assert_exact(*twins(lambda m, x: m.b(sine(m.a(x)))))
    assert len(graphs) == len(calls) == 1


def test_a_backward_may_call_a_higher_order_operator():
    def slope(ctx, grad):
        cosine = out_dtype(torch.ops.aten.mul.Scalar, grad.dtype, ctx.saved_tensors[0].cos(), 1)
        return grad * cosine

    sine = hostile.sine("Higher", hostile.save, slope)
    assert_exact(*twins(lambda m, x: m.b(sine(m.a(x)))))


def test_a_backward_that_raises_inside_the_engine_leaves_no_mode_behind():
    def slope(ctx, grad):
        raise KeyError("mine")

    x = torch.ones(3, requires_grad=True)
    with pytest.raises((KeyError, bpext.UnsupportedError), match="mine"):
        L_op(hostile.sine("Raises", hostile.save, slope)(x), x, torch.ones(3))
    assert not torch._C._len_torch_dispatch_stack() and not torch.overrides.has_torch_function([x])


def test_a_function_that_adds_to_grad_itself_does_so_once():
    class Fused(Function):
        @staticmethod
        def forward(ctx, x, holder):
            ctx.weight = holder[0]
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            earlier = ctx.weight.grad
            total = grad.flatten(0, -2).sum(0)
            ctx.weight.grad = total if earlier is None else earlier.add_(total)
            return grad, None

    weight = torch.zeros(4, requires_grad=True)
    model = extend(Net(lambda m, x: Fused.apply(m.a(x), [weight]), a=nn.Linear(3, 4)))
    for step in (1, 2):
        with backpack(ext.BatchGrad()):
            model(torch.randn(5, 3)).sum().backward()
        assert weight.grad.tolist() == [5 * step] * 4

    # A parameter would be left without results, and out of the norms for clipping.
    model.weight = weight = nn.Parameter(torch.zeros(4))
    for earlier in None, torch.ones(4):
        weight.grad = earlier
        loss = model(torch.randn(5, 3, 3)).sum()
        with pytest.raises(bpext.UnsupportedError, match="Fused fills"), backpack(ext.BatchGrad()):
            loss.backward()
        assert weight.grad is earlier


@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.DiagGGNMC, ext.GGNMP])
def test_state_out_of_reach_is_refused_by_name(extension):
    model, _, x = twins(lambda m, x: m.b(hostile.stashing_sine(m.a(x))))
    with pytest.raises(bpext.UnsupportedError, match="Stashes"), backpack(extension()):
        mse(model(x)).backward()
    assert model.a.weight.grad is None


@pytest.mark.parametrize("extension", [ext.HMP, ext.DiagHessian])
def test_a_second_derivative_through_overwritten_tensors_is_refused(extension):
    model, _, x = twins(lambda m, x: m.b(hostile.SINES["Overwrites"](m.a(x))))
    with pytest.raises(bpext.UnsupportedError, match="Overwrites"):
        with backpack(extension()):
            mse(model(x)).backward()
        model.a.bias.hmp(torch.ones(4).double())


def test_a_function_may_overwrite_what_a_later_layer_has_saved():
    class Exp(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.mul_(grad)

    model, plain, x = twins(
        lambda m, x: m.b(Exp.apply(m.a(x))), lambda m, x: m.b(m.a(x).exp()), 300
    )
    rows = gradients_of_terms(plain, plain(x).square().sum(1))
    factors = 0.1 / torch.cat([g.flatten(1) for g in rows.values()], 1).norm(dim=1)
    with backpack(ext.ClippedGrad(0.1), ext.GGNMP()):
        mse(model(x)).backward()
    assert_close(model.b.weight.clipped_grad, torch.tensordot(factors, rows["b.weight"], 1))
    hidden, vector = plain.a(x).exp(), torch.randn(300, 4).double()
    assert_close(model.b.weight.ggnmp(vector), 2 * vector @ hidden.T @ hidden)


@pytest.mark.parametrize("materialize", [True, False])
def test_unused_outputs_get_the_arguments_of_autograd(materialize):
    seen = set()

    class Many(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.set_materialize_grads(materialize)
            return "text", x.argmax(1), x.sin(), x[:2].clone()

        @staticmethod
        def backward(ctx, *grads):
            seen.add(tuple(g if g is None else (g.shape, g.dtype) for g in grads))
            return grads[2] * ctx.saved_tensors[0].cos()

    model, plain, x = twins(lambda m, x: m.b(Many.apply(m.a(x))[2]))
    assert_exact(model, plain, x)
    assert len(seen) == 1


@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.GGNMP])
@pytest.mark.parametrize("hooked", [False, True])
def test_an_output_that_was_none_gets_none(extension, hooked):
    class Optional(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.set_materialize_grads(False)
            return x.sin(), None, x.cos()

        @staticmethod
        def backward(ctx, grad, absent, unused):
            assert absent is None and unused is None
            return grad * ctx.saved_tensors[0].cos()

    def body(m, x):
        y = Optional.apply(m.a(x))[0]
        if hooked:
            y.register_hook(lambda grad: None)
        return m.b(y)

    model, plain, x = twins(body)
    if extension is ext.BatchGrad:
        assert_exact(model, plain, x)
        return
    with backpack(extension()):
        mse(model(x)).backward()
    jacobian = gradients_of_terms(plain, plain(x).flatten())["a.bias"]
    assert_close(model.a.bias.ggnmp(torch.eye(4).double()), 2 * jacobian.T @ jacobian)


def test_a_hook_on_a_function_of_several_outputs_fires_once():
    class Pair(Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone(), x.clone()

        @staticmethod
        def backward(ctx, first, second):
            return first + second

    def body(m, x):
        y = Pair.apply(m.a(x))[0]
        y.register_hook(calls.append)
        return m.b(y.sin())

    calls = []
    assert_exact(*twins(body))
    assert len(calls) == 1


def test_hooks_that_unpack_once_around_the_model():
    push = torch._C._autograd._push_saved_tensors_default_hooks
    assert_exact(*twins(lambda m, x: m.b(m.a(x).sin())), around=hostile.offloading)
    assert torch._C._autograd._push_saved_tensors_default_hooks is push


@pytest.mark.parametrize("wrapper", hostile.WRAPPERS.values())
@pytest.mark.parametrize("extension", [ext.DiagGGNMC, ext.KFAC, ext.DiagHessian, ext.KFLR])
def test_curvature_through_a_block_without_parameters_that_is_read_once(extension, wrapper):
    model, plain, x = twins(lambda m, x: m.b(wrapper(torch.tanh, m.a(x))), outputs=7)
    plain.body = lambda m, x: m.b(m.a(x).tanh())
    for one in model, extend(plain):
        torch.manual_seed(1)
        with backpack(extension()):
            mse(one(x)).backward()
    field = extension().savefield
    torch.testing.assert_close(vars(model.a.weight)[field], vars(plain.a.weight)[field])


@pytest.mark.skipif(torch.__version__ < "2.10", reason="A saved tensor does not show its hooks.")
def test_hooks_that_are_set_on_a_node_and_unpack_once_are_refused():
    def body(m, x):
        out, store = m.b(m.a(x).sin()), {}
        pack = lambda tensor: store.update(only=tensor.clone()) or "only"  # noqa: E731
        out.grad_fn._raw_saved_mat1.register_hooks(pack, store.pop)
        return out

    with pytest.raises(bpext.UnsupportedError, match="only once"):
        assert_exact(*twins(body))


@pytest.mark.parametrize("inside", [True, False])
def test_a_head_inside_a_fused_loss_is_named(inside):
    class FusedHead(Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            out = F.linear(hidden, weight)
            ctx.save_for_backward(2 * out @ weight, 2 * out.T @ hidden)
            return out.square().sum()

        @staticmethod
        def backward(ctx, grad):
            return tuple(grad * saved for saved in ctx.saved_tensors)

    def head(m, hidden):
        return FusedHead.apply(hidden, m.b.weight.clone())

    model, _, x = twins(lambda m, x: head(m, m.a(x)) if inside else m.a(x))
    loss = model(x) if inside else head(model, model(x))
    refusal = pytest.raises(bpext.UnsupportedError, match=r"FusedHead.*'b.weight'")
    with refusal, backpack(ext.BatchL2Grad()):
        loss.backward()


def test_a_function_that_works_in_place_on_a_view():
    class InPlace(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.clone())
            ctx.mark_dirty(x)
            return x.sin_()

        backward = staticmethod(hostile.overwrite_unseen)

    def body(m, x):
        InPlace.apply((hidden := m.a(x))[:, :])
        return m.b(hidden)

    model, plain, x = twins(body)
    assert_exact(model, plain, x)
    if torch.__version__ < "2.14":  # The node does not show what the real pass will overwrite.
        return
    with backpack(ext.GGNMP()):
        mse(model(x)).backward()
    jacobian = gradients_of_terms(plain, plain(x).flatten())["a.bias"]
    assert_close(model.a.bias.ggnmp(torch.eye(4).double()), 2 * jacobian.T @ jacobian)


def test_a_custom_operator_that_overwrites_what_it_saved():
    @torch.library.custom_op("bpext_test::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    sine.register_autograd(
        hostile.overwrite_unseen,
        setup_context=lambda ctx, inputs, output: hostile.save(ctx, *inputs),
    )
    assert_exact(*twins(lambda m, x: m.b(sine(m.a(x)))))


@pytest.mark.skipif(not hasattr(Function, "clear_saved_tensors_on_access"), reason="It is too new.")
def test_a_function_that_forgets_what_was_read_is_refused():
    sine = hostile.sine("Forgets", hostile.save, hostile.overwrite_unseen)
    sine.__self__.clear_saved_tensors_on_access = True
    with pytest.raises(bpext.UnsupportedError, match="Forgets"):
        assert_exact(*twins(lambda m, x: m.b(sine(m.a(x)))))


def test_a_modules_backward_hook_fires_once():
    model, plain, x = twins(lambda m, x: m.b(m.a(x).sin()))
    calls = []
    model.b.register_full_backward_hook(lambda _, inputs, outputs: calls.append(outputs[0].clone()))
    assert_exact(model, plain, x)
    (grad,) = calls
    assert_close(grad, 2 * plain(x))
