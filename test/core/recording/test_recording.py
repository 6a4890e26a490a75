"""Recording keeps nothing until a rule or a hook asks, and then still has what they read."""

import copy
import gc
import random
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext import backpack, extend
from bpext.core.recording import demand
from bpext.extensions import BatchGrad, ModuleExtension
from test.hostile import Net
from test.reference import assert_close, assert_first_order, per_sample_gradients


def shift_class():
    """A class that no rule has asked for yet. Autograd saves neither its input nor its output."""

    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(3))

        def forward(self, x, scale=1.0):
            return nn.functional.dropout(x, 0.3, self.training) * scale + self.bias

    return Shift


class Counter:
    """State that no look at a module's attributes reveals."""

    count = 0


class Model(nn.Module):
    def __init__(self, before=lambda self, h: h, **parts):
        super().__init__()
        self.first, self.shift, self.last = nn.Linear(3, 3), shift_class()(), nn.Linear(3, 2)
        self.before, self.parts, self.runs = before, nn.ModuleDict(parts), Counter()
        self.double()

    def middle(self, h):
        return self.shift(self.before(self, h) + 1, scale=2.0) + 1

    def forward(self, x):
        self.runs.count += 1
        return self.last(self.middle(self.first(x)))


class Reader(ModuleExtension):
    def __init__(self):
        super().__init__(["bias"])

    def bias(self, ext, module, g_inp, g_out, nothing):
        self.read = module.input0.detach(), module.output.detach()
        return g_out[0]


def watch(module):
    """Copies of what the module's first call takes and returns."""
    seen = []
    forward = module.forward

    def watched(x, **kwargs):
        seen.extend([x.detach().clone(), (output := forward(x, **kwargs)).detach().clone()])
        return output

    module.forward = watched
    return seen


@pytest.fixture
def x():
    return torch.randn(4, 3, dtype=torch.float64)


STATES = {
    "dropout": lambda: Model(lambda m, h: m.parts.a(h), a=nn.Dropout()),
    "python's random": lambda: Model(lambda m, h: h * random.random()),
    "spectral norm": lambda: Model(
        lambda m, h: m.parts.a(h), a=nn.utils.spectral_norm(nn.Linear(3, 3))
    ),
    "parametrized": lambda: Model(
        lambda m, h: m.parts.a(h), a=nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
    ),
    "batch norm": lambda: Model(
        lambda m, h: m.parts.a(h.detach()) + h, a=nn.BatchNorm1d(3, affine=False)
    ),
}


@pytest.mark.parametrize("reader", ["rule", "hook"])
@pytest.mark.parametrize("state", [*STATES, "checkpoint", "autocast", "eval afterwards"])
def test_what_is_named_after_the_forward_pass_reads_its_tensors(x, state, reader):
    model = extend(STATES.get(state, STATES["dropout"])())
    if state == "checkpoint":
        model.middle = lambda h: checkpoint(Model.middle, model, h, use_reentrant=False)
    if state == "autocast":
        model, x = model.float(), x.float()
    for _ in range(2):
        seen, rule, extension = watch(model.shift), Reader(), BatchGrad()
        with torch.autocast("cpu", enabled=state == "autocast"):
            loss = model.train()(x).sum()
        model.train(state != "eval afterwards" or model.runs.count > 1)
        after = copy.deepcopy(model.state_dict()), torch.get_rng_state(), model.training
        python_random = random.getstate()

        def hook(module, rule=rule):
            if module is model.shift and reader == "hook":
                rule.bias(None, module, None, [None], None)

        if reader == "rule":
            extension.set_module_extension(type(model.shift), rule)
        with backpack(extension, extension_hook=hook):
            loss.backward()
        torch.testing.assert_close(list(rule.read), seen[:2], rtol=0, atol=0)
        torch.testing.assert_close(
            (model.state_dict(), torch.get_rng_state(), model.training), after
        )
        assert random.getstate() == python_random
        del extension, model.shift.forward
    # The first step is replayed once, unless the model has a hook; the second one not at all.
    assert model.runs.count == (2 if state == "spectral norm" else 3)


def test_a_rule_that_is_named_in_time_needs_no_replay(x):
    model, extension = extend(Model()), BatchGrad()
    extension.set_module_extension(type(model.shift), Reader())
    with backpack(extension):
        model(x).sum().backward()
    assert model.runs.count == 1


def test_a_replay_that_differs_is_refused_and_the_next_step_works(x):
    model = extend(Model(lambda m, h: h * m.runs.count))

    def step():
        loss, extension = model(x).sum(), BatchGrad()
        extension.set_module_extension(type(model.shift), rule := Reader())
        with backpack(extension):
            loss.backward()
        return rule.read[0]

    with pytest.raises(AttributeError, match=r"other outputs.*before the forward pass"):
        step()
    assert_close(step(), model.first(x) * 3 + 1)


def test_a_replay_comes_before_an_optimizer_steps_in_backward(x):
    model = extend(Model())
    seen, read = watch(model.shift), []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: torch.optim.SGD([p], 1.0).step())
    loss = model(x).sum()
    with backpack(BatchGrad(), extension_hook=lambda m: m is model.shift and read.append(m.input0)):
        loss.backward()
    assert torch.equal(read[0], seen[0])


def test_a_model_with_an_argument_that_cannot_be_kept_records_everything(x):
    class Taking(Model):
        def forward(self, batch):
            return super().forward(batch.x)

    class Batch:
        def __init__(self):
            self.x = x

    model = extend(Taking())
    seen, loss, extension = watch(model.shift), model(Batch()).sum(), BatchGrad()
    extension.set_module_extension(type(model.shift), rule := Reader())
    with backpack(extension):
        loss.backward()
    assert torch.equal(rule.read[0], seen[0]) and model.runs.count == 1


def test_an_idle_forward_pass_keeps_no_activation_that_autograd_does_not(x):
    storages = []
    model = extend(Model(lambda m, h: storages.append(weakref.ref(h.untyped_storage())) or h))
    forward = model.shift.forward
    model.shift.forward = lambda h, scale: (
        storages.append(weakref.ref(h.untyped_storage())) or forward(h)
    )
    loss = model(x).sum()
    assert loss.requires_grad and [storage() for storage in storages] == [None, None]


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
    model = extend(nn.Sequential(*(Block(nn.Linear(3, 3)) for _ in range(4))).double())

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model:
        block.compile(backend=backend)
    for _ in range(2):
        model(x.requires_grad_()).sum().backward()
    torch.compiler.reset()
    assert len(graphs) == 1


def advance(model, h):
    model.steps = getattr(model, "steps", 0) + 1
    return h * model.steps


def average(model, h):
    model.parts.a.weight.data.mul_(0.5)
    return h + model.parts.a(h.detach())


def draw(model, h):
    return h * torch.rand(3, generator=model.generator)


@pytest.mark.parametrize("before", [advance, average, draw, "hook"])
def test_a_model_with_state_of_its_own_is_not_replayed(x, before):
    model = extend(Model(a=nn.Linear(3, 3).requires_grad_(False)))
    if before == "hook":
        model.first.register_forward_hook(lambda *_: None)
    else:
        model.before = before
    if before is draw:
        model.generator = torch.Generator()
    model(x)
    seen, loss, extension = watch(model.shift), model(x).sum(), BatchGrad()
    extension.set_module_extension(type(model.shift), rule := Reader())
    with backpack(extension):
        loss.backward()
    assert torch.equal(rule.read[0], seen[0]) and model.runs.count == 2


def test_calls_without_gradients_do_not_shift_a_replay(x):
    def teacher_first(model, h):
        with torch.no_grad():
            return_value = model.shift(h + 5)
        return h + return_value

    model = extend(Model(teacher_first))
    model(x)
    seen, loss, extension = watch(model.shift), model(x).sum(), BatchGrad()
    extension.set_module_extension(type(model.shift), rule := Reader())
    with backpack(extension):
        loss.backward()
    assert torch.equal(rule.read[0], seen[2])


def test_a_replay_that_differs_in_one_row_of_a_large_output_is_refused():
    def shift_one_row(model, h):
        return h + model.runs.count * (torch.arange(len(h)) == 1)[:, None]

    model, extension = extend(Model(shift_one_row)), BatchGrad()
    loss = model(torch.randn(4096, 3).double()).sum()
    extension.set_module_extension(type(model.shift), Reader())
    with pytest.raises(AttributeError, match="other outputs"), backpack(extension):
        loss.backward()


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
def test_a_model_that_changes_between_calls_runs_and_replays_as_it_is_now(x, change):
    plain = Model(lambda m, h: m.parts.a(h), a=nn.Tanh())
    model = extend(copy.deepcopy(plain))
    model(x), model(x)
    seen, outputs = watch(model.shift), []
    for one in (plain, model):
        torch.manual_seed(0)
        CHANGES[change](one)
        outputs.append(one.double()(x))
    assert torch.equal(*outputs)
    extension = BatchGrad()
    extension.set_module_extension(type(model.shift), rule := Reader())
    with backpack(extension):
        outputs[1].sum().backward()
    assert torch.equal(rule.read[0], seen[0])


def _refill(model, x):
    x.normal_()


def _step(model, x):
    model.first.bias.detach().add_(1)


def _late_reads(middle, change, names, x):
    """What a hook reads of `middle` in each of two steps or the error, and what is right."""
    layers = {"first": nn.Linear(3, 3), "middle": middle, "last": nn.Linear(3, 2)}
    model = extend(Net(lambda m, x: m.last(m.middle(m.first(x / 2)) + 1), **layers).double())
    for _ in range(2):
        seen, read, loss = watch(middle), [], model(x).sum()
        del middle.forward
        change(model, x)

        def hook(module, read=read):
            read += [getattr(module, name).detach() for name in names if module is middle]

        try:
            with backpack(BatchGrad(), extension_hook=hook):
                loss.backward()
        except AttributeError as error:
            read = str(error)
        yield read, [seen[name == "output"] for name in names]


def _scaling(function):
    return Net(function, weight=nn.Parameter(torch.randn(3)))


SAVING = {
    "linear": lambda: nn.Linear(3, 3),
    "norm": lambda: nn.LayerNorm(3),
    "product": lambda: _scaling(lambda m, h: h * m.weight),
    "block": lambda: Net(lambda m, h: h + m.a(h).tanh(), a=nn.Linear(3, 3)),
}


@pytest.mark.parametrize(
    ("change", "names"), [(_refill, ["input0", "output"]), (_step, ["input0"])]
)
@pytest.mark.parametrize("middle", SAVING)
def test_what_autograd_has_saved_is_read_where_no_replay_is_possible(middle, change, names):
    x = torch.randn(4, 5, 3).double()
    for read, expected in _late_reads(SAVING[middle](), change, names, x):
        torch.testing.assert_close(read, expected, rtol=0, atol=0)


def _clamp_unseen(m, h):
    h.detach().clamp_(max=0)
    return h * m.weight


@pytest.mark.parametrize("change", [_refill, _step])
def test_an_output_that_cannot_be_made_again_is_refused_once(x, change):
    middle = _scaling(lambda m, h: nn.functional.dropout(h * m.weight))
    (error, _), (read, expected) = _late_reads(middle, change, ["output"], x)
    assert "`output` of this Net is not available" in error
    torch.testing.assert_close(read, expected, rtol=0, atol=0)


def _step_middle(model, x):
    for parameter in model.middle.parameters():
        parameter.data += 1  # Autograd does not notice this.


@pytest.mark.parametrize("rows", [4, 3000])
@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("middle", ["linear", "norm", "product", "block"])
def test_an_output_is_not_made_again_from_other_weights(middle, asked, rows):
    middle, x = SAVING[middle](), torch.randn(rows, 3).double()
    if asked:
        demand.ask(middle)
    (error, _), (read, expected) = _late_reads(middle, _step_middle, ["output"], x)
    assert "`output` of this" in error
    assert not asked or "its weights or its state have changed" in error
    torch.testing.assert_close(read, expected, rtol=0, atol=0)


def _step_with_each_gradient(module):
    for parameter in module.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: p.data.sub_(p.grad) is None or None)


def test_a_block_that_is_stepped_during_the_pass_does_not_run_again_by_itself(x):
    def change(model, x):
        _refill(model, x)
        _step_with_each_gradient(model.middle)

    parts = {"a": nn.Linear(3, 3), "scale": nn.Parameter(torch.randn(3))}
    block = Net(lambda m, h: m.a(h.sin()) + h * m.scale, **parts)
    (error, _), (read, expected) = _late_reads(block, change, ["output"], x)
    assert "`output` of this Net is not available" in error
    torch.testing.assert_close(read, expected, rtol=0, atol=0)


def _outputs_in_three_steps(model, x, modules):
    """What a hook reads of each module, and what a plain copy of the model returns there."""
    for _ in range(3):
        plain, read, expected = copy.deepcopy(model), {}, {}
        for name in modules:
            plain.get_submodule(name).register_forward_hook(
                lambda _, __, out, name=name, found=expected: found.update({name: out.detach()})
            )
        plain(x)

        def hook(module, read=read):
            for name in modules:
                if module is model.get_submodule(name):
                    read[name] = module.output.detach()

        with backpack(BatchGrad(), extension_hook=hook):
            (model(x) + 1).sum().backward()
        yield read, expected


def test_the_outputs_of_blocks_that_an_optimiser_steps_during_the_pass(x):
    block = Net(lambda m, h: m.b(m.a(h).tanh()), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    model = extend(Net(lambda m, h: m.last(m.block(h) + 1), block=block, last=nn.Linear(3, 2)))
    _step_with_each_gradient(model.double())
    for read, expected in _outputs_in_three_steps(model, x, ["", "block", "block.b"]):
        torch.testing.assert_close(read, expected)


def test_the_output_of_a_layer_whose_state_moves_on_with_each_call(x):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    layer = Counting(3, 3)
    layer.register_buffer("calls", torch.zeros(()))
    model = extend(Net(lambda m, h: m.last(m.layer(h) + 1), layer=layer, last=nn.Linear(3, 2)))
    for read, expected in _outputs_in_three_steps(model.double(), x, ["", "layer"]):
        torch.testing.assert_close(read, expected)


def test_an_input_that_was_saved_after_a_change_is_not_taken_for_the_original(x):
    error, _ = next(_late_reads(_scaling(_clamp_unseen), _refill, ["input0"], x))
    assert "`input0` of this Net is not available" in error


def test_a_replay_that_fails_is_tried_once_for_all_modules_and_steps(x):
    model, shifts = Model(), [shift_class()() for _ in range(3)]
    model.shift = Net(lambda m, h: m.chain(h), chain=nn.Sequential(*shifts))
    model.middle = model.shift.forward
    found = []
    extend(model.double())
    for _ in range(2):
        loss = model(x).sum()
        _step(model, x)
        hook = lambda m: m in shifts and found.append(hasattr(m, "input0"))  # noqa: E731
        with backpack(BatchGrad(), extension_hook=hook):
            loss.backward()
    assert found == [False] * 3 + [True] * 3 and model.runs.count == 3


def test_after_one_refusal_a_rule_is_served_for_all_its_modules(x):
    kind = shift_class()
    layers = nn.Sequential(kind(), kind(), kind())
    model = extend(Net(lambda m, x: m.layers(x / 2), layers=layers).double())

    def step():
        seen, loss, extension = watch(layers[0]), model(x).sum(), BatchGrad()
        x.normal_()
        extension.set_module_extension(kind, rule := Reader())
        with backpack(extension):
            loss.backward()
        torch.testing.assert_close(list(rule.read), seen[:2], rtol=0, atol=0)

    with pytest.raises(AttributeError, match="not available"):
        step()
    gc.collect()
    step()
