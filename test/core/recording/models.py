"""Models whose tensors a rule or a hook reads, and plain autograd's values of those tensors."""

import copy

import torch
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad, ModuleExtension
from test.hostile import Net

NAMES = "input0", "output"


def shift_class():
    """A class that no rule has asked for yet. Autograd saves neither its input nor its output."""

    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(3))

        def forward(self, x, scale=1.0):
            return nn.functional.dropout(x, 0.3, self.training) * scale + self.bias

    return Shift


class Model(nn.Module):
    """Counts its runs, and has `before` ahead of a custom layer that no other module touches."""

    def __init__(self, before=lambda self, h: h, **parts):
        super().__init__()
        self.first, self.shift, self.last = nn.Linear(3, 3), shift_class()(), nn.Linear(3, 2)
        self.before, self.parts, self.runs = before, nn.ModuleDict(parts), 0
        self.double()

    def middle(self, h):
        return self.shift(self.before(self, h) + 1, scale=2.0) + 1

    def forward(self, x):
        self.runs += 1
        return self.last(self.middle(self.first(x)))


class Reader(ModuleExtension):
    def __init__(self):
        super().__init__(["bias"])

    def bias(self, ext, module, g_inp, g_out, nothing):
        self.read = [getattr(module, name).detach() for name in NAMES]
        return g_out[0]


def read_late(loss, module, reader="rule"):
    """The input and the output that a rule or a hook reads, which is named after `forward`."""
    rule, extension = Reader(), BatchGrad()

    def hook(other):
        if other is module:
            rule.bias(None, module, None, [None], None)

    if reader == "rule":
        extension.set_module_extension(type(module), rule)
    with backpack(extension, extension_hook=hook if reader == "hook" else None):
        loss.backward()
    return rule.read


def watch(module):
    """Copies of what the module's calls take and return, in turn."""
    seen = []
    forward = module.forward

    def watched(x, **kwargs):
        seen.append(x.detach().clone())
        output = forward(x, **kwargs)
        seen.append(output.detach().clone())
        return output

    module.forward = watched
    return seen


def around(middle, call=lambda middle, h: middle(h)):
    """A model in which no neighbour of `middle` holds its input or its output."""
    layers = {"first": nn.Linear(3, 3), "middle": middle, "last": nn.Linear(3, 2)}
    return Net(lambda m, x: m.last(call(m.middle, m.first(x / 2) + 1) + 1), **layers).double()


def hook_reads(model, x, places=("middle",), names=NAMES, change=lambda model: None, **options):
    """Take a step with a hook that is named after `forward`, and check what it reads.

    A plain copy of the model gives the right values. Returns the refusal's message, or `None`.
    """
    expected, read = {}, {}

    def note(place):
        def hook(module, args, kwargs, output=None):
            value = next(iter((*args, *kwargs.values()))) if output is None else output
            value = value[0] if isinstance(value, tuple) else value
            expected.setdefault((place, NAMES[output is not None]), value.detach().clone())

        return hook

    plain = copy.deepcopy(model)
    for place in places:
        plain.get_submodule(place).register_forward_pre_hook(note(place), with_kwargs=True)
        plain.get_submodule(place).register_forward_hook(note(place), with_kwargs=True)
    with torch.random.fork_rng():
        plain(x)
    loss = extend(model)(x).sin().sum()
    change(model)

    def hook(module):
        for place in places:
            if module is model.get_submodule(place):
                read.update({(place, name): getattr(module, name).detach() for name in names})

    try:
        with backpack(BatchGrad(), extension_hook=hook):
            loss.backward(**options)
    except AttributeError as error:
        return str(error)
    assert_equal(read, {key: value for key, value in expected.items() if key[1] in names})
    return None


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
