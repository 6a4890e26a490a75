"""A rule or a hook that is named after the forward pass reads that pass's tensors."""

import copy
import gc
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from bpext import backpack, extend
from bpext.extensions import BatchGrad
from test.core.recording.models import (
    Model,
    Reader,
    around,
    assert_equal,
    hook_reads,
    read_late,
    shift_class,
    watch,
)
from test.hostile import WRAPPERS, Net, checkpointed
from test.reference import assert_first_order, per_sample_gradients

READERS = pytest.mark.parametrize("reader", ["rule", "hook"])


def through(part):
    return Model(lambda m, h: m.parts.a(h), a=part)


def average(model, h):
    model.parts.a.weight.data.mul_(0.5)
    return h + model.parts.a(h.detach())


def hooked():
    model = Model()
    model.first.register_forward_hook(lambda *_: None)
    return model


STATES = {
    "dropout": lambda: through(nn.Dropout()),
    "python's random": lambda: Model(lambda m, h: h * random.random()),
    "own generator": lambda: Model(lambda m, h: h * torch.rand(3, generator=torch.Generator())),
    "counter": lambda: Model(lambda m, h: h * m.runs),
    "moving weights": lambda: Model(average, a=nn.Linear(3, 3).requires_grad_(False)),
    "forward hook": hooked,
    "spectral norm": lambda: through(nn.utils.spectral_norm(nn.Linear(3, 3))),
    "parametrized": lambda: through(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))),
    "batch norm": lambda: Model(
        lambda m, h: m.parts.a(h.detach()) + h, a=nn.BatchNorm1d(3, affine=False)
    ),
}


@READERS
@pytest.mark.parametrize("state", [*STATES, "checkpoint", "eval afterwards"])
def test_it_reads_the_tensors_of_the_only_run(x, state, reader):
    model = extend(STATES.get(state, STATES["dropout"])())
    if state == "checkpoint":
        model.middle = lambda h: checkpoint(Model.middle, model, h, use_reentrant=False)
    for step in range(2):
        seen, loss = watch(model.shift), model.train()(x).sum()
        model.train(state != "eval afterwards")
        after = copy.deepcopy(model.state_dict()), torch.get_rng_state(), model.training
        python_random = random.getstate()
        assert_equal(read_late(loss, model.shift, reader), seen[:2])
        assert_equal((model.state_dict(), torch.get_rng_state(), model.training), after)
        assert random.getstate() == python_random and model.runs == step + 1
        del model.shift.forward


@READERS
def test_under_autocast_it_is_refused_once(x, reader):
    model = extend(Model().float())
    forward = torch.autocast("cpu")(lambda: model(x.float()).sum())
    with pytest.raises(AttributeError, match=r"`input0` of this Shift.*before the forward pass"):
        read_late(forward(), model.shift, reader)
    gc.collect()
    seen = watch(model.shift)
    assert_equal(read_late(forward(), model.shift, reader), seen)
    assert model.runs == 2


@READERS
def test_under_autocast_what_is_named_in_time_is_served_at_once(x, reader):
    model, rule, extension = extend(Model().float()), Reader(), BatchGrad()
    seen = watch(model.shift)

    def hook(module):
        if module is model.shift:
            rule.bias(None, module, None, [None], None)

    if reader == "rule":
        extension.set_module_extension(type(model.shift), rule)
    with backpack(extension, extension_hook=hook if reader == "hook" else None):
        with torch.autocast("cpu"):
            loss = model(x.float()).sum()
        loss.backward()
    assert_equal(rule.read, seen)


def test_under_autocast_one_refusal_serves_all_layers_in_their_precision(x):
    layers = nn.Linear(3, 3), shift_class()(), nn.LayerNorm(3), shift_class()(), nn.Linear(3, 3)
    model = around(nn.Sequential(*layers), torch.autocast("cpu")(lambda m, h: m(h).float())).float()
    places = [f"middle.{index}" for index in range(len(layers))]
    assert "not available" in hook_reads(model, x.float(), places)
    assert hook_reads(model, x.float(), places) is None


def pruned():
    layer = prune.random_unstructured(nn.Linear(3, 3).double(), "weight", 0.3)
    layer.weight = layer.weight.detach()  # So that it can be copied.
    return layer


def steps(h):
    return h[:, None] * torch.arange(1.0, 3.0)[:, None]


CALLS = {
    "linear": lambda: around(nn.Linear(3, 3)),
    "norm": lambda: around(nn.LayerNorm(3)),
    "pruned": lambda: around(pruned()),
    "activation": lambda: around(nn.GELU(), lambda m, h: m(h) * h),
    "keyword": lambda: around(nn.Linear(3, 3), lambda m, h: m(input=h)),
    "twice": lambda: around(nn.Linear(3, 3), lambda m, h: m(m(h) + 1)),
    "custom, twice": lambda: around(shift_class()(), lambda m, h: m(m(h) + 1)),
    "in place after": lambda: around(nn.Linear(3, 3), lambda m, h: m(steps(h)).relu_().sum(1)),
    "recurrent": lambda: around(
        nn.GRU(3, 3, batch_first=True), lambda m, h: m(steps(h), hx=h[None].tanh())[0].sum(1)
    ),
    "block": lambda: around(
        Net(lambda m, h: m.b(m.a(h).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    ),
    "checkpointed": lambda: around(nn.Linear(3, 3), checkpointed),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_hook_reads_a_layer_in_every_step(x, call):
    model = CALLS[call]()
    for _ in range(3):
        if call == "pruned":
            model.middle.weight = model.middle.weight.detach()
        assert hook_reads(model, x) is None


@pytest.mark.filterwarnings("ignore::bpext.BatchNormWarning")
@pytest.mark.parametrize("afterwards", [nn.Module.train, nn.Module.eval])
def test_a_hook_reads_the_first_call_of_a_batch_norm_and_leaves_its_statistics(x, afterwards):
    model = around(nn.BatchNorm1d(3), lambda m, h: m(m(h) + 1))
    (plain := copy.deepcopy(model))(x)
    assert hook_reads(model, x, change=afterwards) is None
    assert_equal(model.state_dict(), plain.state_dict())


def test_a_hook_reads_around_an_activation_that_works_in_place(x):
    model = around(nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 3)))
    for _ in range(2):
        assert hook_reads(model, x, ["middle.0", "middle.1", "middle.2"]) is None


@pytest.mark.parametrize("layer", [nn.Identity(), nn.Dropout().eval(), nn.Flatten()], ids=str)
def test_a_hook_reads_a_layer_that_returns_its_input(x, layer):
    model = around(nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), layer, nn.Linear(3, 3)))
    for _ in range(2):
        assert hook_reads(model, x, ["middle.2"]) is None
    assert "returned its input" in hook_reads(around(layer), x)


@pytest.mark.parametrize(
    "make",
    [nn.Dropout, lambda: nn.Linear(3, 3).requires_grad_(False), lambda: nn.Sequential(nn.Tanh())],
    ids=["dropout", "frozen", "container"],
)
def test_a_module_that_holds_nothing_is_refused_once(x, make):
    model = around(Net(lambda m, h: m.part(h) + 1, part=make()))
    assert "Run the step again" in hook_reads(model, x)
    assert hook_reads(model, x) is None


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_saved_tensor_hooks_cost_one_refusal_at_most(x, wrapper):
    model = around(shift_class()(), WRAPPERS[wrapper])
    assert (hook_reads(model, x) is None) == (wrapper != "offloaded")
    assert hook_reads(model, x) is None


def test_a_checkpointed_layer_may_run_both_with_and_without_autocast(x):
    def block(layer, h):
        with torch.autocast("cpu"):
            narrow = layer(h)
        return narrow * layer(h)

    plain = around(nn.Linear(3, 3), lambda m, h: checkpointed(lambda h: block(m, h), h)).float()
    model = extend(copy.deepcopy(plain))
    for one in (plain, model):
        one(x.float()).sum().backward()
    assert_equal(*([p.grad for p in one.parameters()] for one in (model, plain)))


@pytest.mark.filterwarnings("ignore:Using backward\\(\\) with create_graph")
def test_under_create_graph_a_value_has_its_history_or_is_refused(x):
    model, read = around(shift_class()()), []
    assert "Run the step again" in hook_reads(model, x, names=["input0"], create_graph=True)
    assert "forward hook" in hook_reads(model, x, names=["output"], create_graph=True)
    loss = model(x).sum()
    with backpack(extension_hook=lambda m: m is model.middle and read.append(m.input0)):
        loss.backward(create_graph=True)
    found, expected = (
        torch.autograd.grad(h.square().sum(), model.first.weight)
        for h in (read[0], model.first(x / 2) + 1)
    )
    assert_equal(found, expected)


@READERS
def test_a_retained_graph_serves_it_after_a_plain_pass(x, reader):
    model = extend(Model())
    seen, loss = watch(model.shift), model(x).sum()
    loss.backward(retain_graph=True)
    assert_equal(read_late(loss, model.shift, reader), seen)


@READERS
def test_each_of_several_forward_passes_has_its_own_tensors(x, reader):
    model = extend(Model())
    seen, losses = watch(model.shift), [model(half).sum() for half in x.chunk(2)]
    assert_equal([x for loss in losses for x in read_late(loss, model.shift, reader)], seen)


def test_a_call_without_gradients_is_not_taken_for_the_recorded_one(x):
    def teacher_first(model, h):
        with torch.no_grad():
            taught = model.shift(h + 5)
        return h + taught

    model = extend(Model(teacher_first))
    seen = watch(model.shift)
    assert_equal(read_late(model(x).sum(), model.shift), seen[2:])


def test_the_model_may_take_an_object_that_cannot_be_kept(x):
    class Taking(Model):
        def forward(self, batch):
            return super().forward(batch.x)

    class Batch:
        def __init__(self):
            self.x = x

    model = extend(Taking())
    seen = watch(model.shift)
    assert_equal(read_late(model(Batch()).sum(), model.shift), seen)


def test_a_hook_reads_further_arguments_in_the_order_of_the_signature(x):
    factor, read = pytest.importorskip("numpy").float32, []
    model = extend(around(shift_class()(), lambda m, h: m(scale=factor(2.5), x=h)))
    loss = model(x).sum()
    with backpack(extension_hook=lambda m: m is model.middle and read.extend([m.input0, m.input1])):
        loss.backward()
    assert torch.equal(read[0], model.first(x / 2) + 1) and read[1] == 2.5


def test_a_hook_may_delete_the_tensors(x):
    def clean_up(module):
        for name in ("input0", "output"):
            if hasattr(module, name):
                delattr(module, name)

    model = extend(around(nn.Linear(3, 3)))
    output = model(x)
    gradients = per_sample_gradients(model, output, output.sin().sum())
    with backpack(BatchGrad(), extension_hook=clean_up):
        output.sin().sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


@pytest.mark.parametrize("name", ["statistic", "output"])
def test_a_hook_may_replace_a_buffer(x, name):
    model = extend(around(nn.Linear(3, 3)))
    model.middle.register_buffer(name, torch.zeros(3))
    with backpack(extension_hook=lambda m: m is model.middle and setattr(m, name, m.input0)):
        model(x).sum().backward()
    assert_equal(dict(model.middle.named_buffers()), {name: model.first(x / 2) + 1})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_that_was_read_is_read_too(x, duplicate):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 2)).double()
    assert hook_reads(model, x, ["0", "2"]) is None
    assert hook_reads(duplicate(model), x, ["0", "2"]) is None
