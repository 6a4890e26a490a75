"""An `output` that is made again is that of the forward pass, or reading it raises."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from bpext import backpack, extend
from bpext.core.recording.excerpts import row_norms
from bpext.extensions import BatchGrad, ModuleExtension
from test.hostile import Net

REFUSED = "refused"


def verdicts(part, x, change=lambda: None, after=lambda h: h + 1, **others):
    """For three steps, whether a hook reads the right output. The first has no `change`."""
    seen, found = [], []

    def forward(model, x):
        seen.append((output := model.part(x)).detach().clone())
        return after(output)

    def hook(module):
        if module is part:
            try:
                found.append(torch.equal(module.output, expected))
            except AttributeError:
                found.append(REFUSED)

    model = extend(Net(forward, part=part, **others))
    for step in range(3):
        loss, expected = model(x).sum(), seen[-1]
        if step:
            change()
        with backpack(BatchGrad(), extension_hook=hook):
            loss.backward()
    return found


def shifting(tensor):
    return lambda: tensor.data.add_(0.1)


def test_masked_entries_do_not_widen_the_tolerance():
    mask = torch.tensor([True, True, True, False])
    head = Net(lambda m, h: m.a(h).masked_fill(mask, -1e9), a=nn.Linear(3, 4))
    assert verdicts(head, torch.randn(5, 3), shifting(head.a.bias)) == [True, REFUSED, True]


def test_a_change_to_one_entry_of_a_large_output():
    table, tokens = nn.Embedding(512, 16), torch.arange(512).view(32, 16)
    assert verdicts(table, tokens, shifting(table.weight[17])) == [True, REFUSED, True]


def test_a_complex_output():
    block = Net(lambda m, h: torch.fft.rfft(m.a(h)), a=nn.Linear(3, 4))
    found = verdicts(block, torch.randn(5, 3), shifting(block.a.bias), lambda h: h.real + 1)
    assert found == [True, REFUSED, True]


def test_an_option_of_a_layer_without_parameters():
    def change():
        layer.beta *= 2

    layer, last = nn.Softplus(), nn.Linear(3, 2)
    x = torch.randn(5, 3, requires_grad=True)
    assert verdicts(layer, x, change, lambda h: last(h + 1), last=last) == [True, REFUSED, True]


def test_a_second_run_whose_head_hides_the_change():
    layer, last = nn.Linear(3, 3), nn.Linear(3, 2)
    nn.init.zeros_(last.weight)
    found = verdicts(layer, torch.randn(5, 3), shifting(layer.bias), lambda h: last(h + 1), a=last)
    assert found == [True, REFUSED, True]


@pytest.mark.parametrize("alter", [torch.relu_, lambda h: h.data.clamp_(-0.1, 0.1)])
def test_a_kept_output_is_safe_from_what_the_model_does_to_it(alter):
    def after(h):
        alter(h)
        return h + 1

    layer = nn.Linear(3, 3)
    assert verdicts(layer, torch.randn(5, 3), shifting(layer.bias), after) == [True, REFUSED, True]


@pytest.mark.parametrize("rows", [5, 3000])
def test_an_output_in_eight_bits_does_not_disturb_the_forward_pass(rows):
    block = Net(lambda m, h: m.a(h).to(torch.float8_e4m3fn), a=nn.Linear(3, 3))
    x = torch.randn(rows, 3)
    expected = block(x).float()
    assert torch.equal(extend(Net(lambda m, h: m.block(h).float(), block=block))(x), expected)


def test_the_autocast_of_cuda_does_not_widen_an_excerpt():
    """It is compared with one that is taken in the backward pass, without autocast."""
    with FakeTensorMode():
        output = torch.empty(100, 100, dtype=torch.bfloat16, device="cuda")
    torch.set_autocast_enabled("cuda", True)  # The context manager would ask for a device.
    try:
        assert row_norms(output).dtype is torch.bfloat16
    finally:
        torch.set_autocast_enabled("cuda", False)


class ByOutput(ModuleExtension):
    def __init__(self):
        super().__init__(["log_scale"])

    def log_scale(self, ext, module, g_inp, g_out, nothing):
        return g_out[0] * module.output


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("named_late", [False, True])
def test_an_output_has_its_history_under_create_graph(named_late, hooked):
    class Scale(Net):
        """A class that no rule has asked for yet."""

    parts = {"squash": nn.Tanh(), "log_scale": nn.Parameter(torch.randn(3))}
    scale = Scale(lambda m, h: m.squash(h) * m.log_scale.exp(), **parts)
    parts = {"first": nn.Linear(3, 3), "scale": scale, "last": nn.Linear(3, 1)}
    model = Net(lambda m, h: m.last(m.scale(m.first(h)) + 1), **parts).double()
    x, parameters = torch.randn(4, 3).double(), list(model.parameters())
    terms = model(x).square()
    rows = [torch.autograd.grad(term, scale.log_scale, create_graph=True)[0] for term in terms]
    expected = torch.autograd.grad(torch.stack(rows).square().sum(), parameters)
    if hooked:
        scale.log_scale.register_hook(lambda grad: None)
    model, extension = extend(model), BatchGrad()
    if not named_late:
        extension.set_module_extension(Scale, ByOutput())
    for step in range(3):
        loss = model(x).square().sum()
        if named_late and not step:
            extension.set_module_extension(Scale, ByOutput())
        with backpack(extension):
            torch.autograd.grad(loss, parameters, create_graph=True)
        found = torch.autograd.grad(scale.log_scale.grad_batch.square().sum(), parameters)
        torch.testing.assert_close(found, expected)
