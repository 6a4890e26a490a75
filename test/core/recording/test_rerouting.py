"""Calls inside a model bypass their hooks while it runs, and nothing else shows that."""

import copy
import threading

import pytest
import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad
from test.core.recording.models import Model, assert_equal, read_late, watch
from test.reference import assert_first_order, per_sample_gradients


@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_calls_are_rerouted_only_while_the_model_runs(x, error):
    def fail(model, h):
        if error:
            raise error
        return h

    model = extend(Model())
    model(x)
    model.before = fail
    names = [set(vars(part)) for part in model.modules()]
    try:
        model(x)
    except (ZeroDivisionError, KeyboardInterrupt):
        output = model.last(x)  # A part by itself, which must not count as a call of the old run.
        gradients = per_sample_gradients(model, output, output.sin().sum())
        with backpack(BatchGrad()):
            output.sin().sum().backward()
        assert_first_order(model, gradients, ["grad_batch"])
    assert [set(vars(part)) for part in model.modules()] == names


def test_hooks_that_are_added_during_the_forward_pass_run(x):
    fired = []

    def add_hooks(model, h):
        model.last.register_forward_pre_hook(lambda *_: fired.append("own"))
        handle = nn.modules.module.register_module_forward_hook(lambda *_: fired.append("all"))
        with handle:
            return model.parts.a(h)

    model = extend(Model(a=nn.Tanh()))
    model(x)
    model.before = add_hooks
    model(x)
    assert fired == ["all", "own"]


def test_a_replica_that_is_made_during_the_forward_pass_uses_its_own_parameters(x):
    outputs = []

    def replicate(model, h):
        replica = model.parts.a._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(3).double(), None
        (thread := threading.Thread(target=lambda: outputs.append(replica(x)))).start()
        thread.join()
        return h

    model = extend(Model(a=nn.Linear(3, 3)))
    model(x)
    model.before = replicate
    model(x)
    assert torch.equal(outputs[0], x)


def test_a_compiled_part_is_compiled_once(x):
    graphs = []
    torch.compiler.reset()
    model = Model(lambda m, h: m.parts.a(h), a=nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    model.before = torch.compile(model.before, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        extend(model)(x).sum().backward()
    torch.compiler.reset()
    assert len(graphs) == 1


def test_blocks_that_are_compiled_one_by_one_share_their_graph(x):
    class Block(nn.Sequential):
        def forward(self, h):
            return h + self[0](h)

    graphs = []
    torch.compiler.reset()
    blocks = [Block(nn.Linear(3, 3)) for _ in range(4)]
    model = extend(nn.Sequential(nn.Linear(3, 3), *blocks).double())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in blocks:
        block.compile(backend=backend)
    for _ in range(2):
        model(x.requires_grad_()).sum().backward()
    torch.compiler.reset()
    assert len(graphs) == 1


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev])
def test_a_part_may_run_under_a_function_transform(x, transform):
    model = Model(lambda m, h: h + transform(m.parts.a)(x).sum(), a=nn.Linear(3, 3)).eval()
    expected = model(x)
    for _ in range(2):
        assert torch.equal(extend(model)(x), expected)


def test_a_class_with_its_own_way_of_being_called_keeps_it(x):
    class Doubling(nn.Tanh):
        def _call_impl(self, *args):
            return 2 * super()._call_impl(*args)

    model = Model(lambda m, h: m.parts.a(h), a=Doubling()).eval()
    expected = model(x)
    for _ in range(2):
        assert torch.equal(extend(model)(x), expected)


def _swap_class(model):
    class Doubling(nn.Tanh):
        def _call_impl(self, *args):
            return 2 * super()._call_impl(*args)

    model.parts.a.__class__ = Doubling


CHANGES = {
    "class": _swap_class,
    "hook without a handle": lambda m: m.parts.a._forward_hooks.update(x=lambda _, __, y: 2 * y),
    "stateful part": lambda m: nn.utils.parametrizations.spectral_norm(m.first),
    "replaced part": lambda m: m.parts.update({"a": nn.utils.spectral_norm(nn.Linear(3, 3))}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_between_calls_runs_and_is_recorded_as_it_is(x, change):
    plain = Model(lambda m, h: m.parts.a(h), a=nn.Tanh())
    model = extend(copy.deepcopy(plain))
    model(x), model(x)
    seen, outputs = watch(model.shift), []
    for one in (plain, model):
        torch.manual_seed(0)
        CHANGES[change](one)
        outputs.append(one.double()(x))
    assert torch.equal(*outputs)
    assert_equal(read_late(outputs[1].sum(), model.shift), seen)
