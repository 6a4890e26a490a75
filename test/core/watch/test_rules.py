"""The owners that the rules give, against the gradients of plain autograd."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

from bpext.core.torch_api import Observer
from bpext.core.watch import reading
from bpext.core.watch.memory import Memory, Place, counting
from bpext.core.watch.tape import Tape
from test.core.samples.test_samples import OPERATIONS, _operand

ORDER = torch.tensor([1, 0])


def _written(r, x):
    buffer = torch.zeros(x.shape[::-1]).to(x).permute(*reversed(range(x.ndim)))
    for index in r.sample(range(len(x)), len(x)):
        buffer[index] = x[index - 1]
    return buffer


def _put(r, x):
    out = torch.zeros(3, *x.shape).to(x).transpose(0, 1)
    out[torch.randperm(len(x)), r.randrange(3)] = x
    return out


def _packed(r, x):
    lengths = [r.randint(1, x.shape[1]) for _ in x]
    return rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False).data


MORE = {
    "written in a loop": _written,
    "index_put": _put,
    "overwritten": lambda r, x: x.clone().index_copy_(0, ORDER, x[:2].sin()),
    "packed": _packed,
    "masked_select": lambda r, x: x.masked_select(torch.rand(x.shape) < 0.7),
    "complex view": lambda r, x: torch.view_as_complex(x.unflatten(-1, (-1, 2)) * 2).abs(),
    "inverse": lambda r, x: torch.linalg.inv(x[..., :2, :2] + torch.eye(2)),
    "rms_norm": lambda r, x: F.rms_norm(x, x.shape[-1:]),
    "chunks": lambda r, x: torch.cat((x * 2).chunk(2, r.randrange(x.ndim))[::-1]),
}
#: In these a mixture of samples may meet their rows again, where it counts as a constant.
TAKE_STATISTICS = {"bmm", "baddbmm", "bilinear", "attention", "masked_attention"}
TAKE_STATISTICS |= {"rms_norm", "instance_norm"}
#: These have no rule, or always mix the slices along axis 0.
UNFOLLOWED = {"fill", "copy", "zero", "mm", "addmm", "addmv", "bag"}
ALL = {name: x for name, x in (OPERATIONS | MORE).items() if not name.startswith("slope_of")}


def _followed(name, seed, axis):
    r = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    x = _operand(*[r.choice([2, 4]) for _ in range(r.randint(3, 4))]).detach().requires_grad_()
    tape = Tape([x])
    mode = Observer(tape.observe)
    mode.start()
    try:
        output = ALL[name](r, x.clone())
    finally:
        mode.stop()
    output = output[0] if isinstance(output, tuple) else output
    (found,) = reading.of_inputs(tape, [tape.sighting(output)], tape.inputs, axis)
    return x, output, found.owners


@pytest.mark.parametrize("name", ALL)
def test_a_number_depends_on_its_owner_alone(name):
    followed = 0
    for seed in range(4):
        for axis in range(1 if name in TAKE_STATISTICS | {"fused_lstm"} else 3):
            axis += name == "fused_lstm"
            x, output, owners = _followed(name, seed, axis)
            if owners is None:
                continue
            followed += 1
            for sample in range(1, x.shape[axis] + 1):
                weights = torch.randn_like(output) * (owners == sample)
                (grad,) = torch.autograd.grad(output, x, weights, retain_graph=True)
                assert not (grad.nan_to_num() * (counting(x.shape, axis) != sample)).any()
    assert followed or name in UNFOLLOWED


def _random_view(r, x):
    for _ in range(r.randint(0, 4)):
        axis, other = r.randrange(x.ndim), r.randrange(x.ndim)
        start = r.randrange(x.shape[axis])
        x = r.choice(
            [
                x.transpose(axis, other),
                x.narrow(axis, start, r.randint(1, x.shape[axis] - start)),
                x.select(axis, start) if x.ndim > 1 else x,
                x.view(-1, r.choice([1, x.shape[-1]])) if x.is_contiguous() else x,
                x[(slice(None),) * axis + (slice(None, None, 2),)],
            ]
        )
    return x


@pytest.mark.parametrize("seed", range(60))
def test_memory_agrees_with_a_tensor_that_holds_every_owner(seed):
    r = random.Random(seed)
    truth, memory = torch.zeros([r.choice([2, 3, 4]) for _ in range(4)], dtype=torch.int32), None
    for _ in range(r.randint(1, 4)):
        view = _random_view(r, truth)
        owners = torch.randint(5, [r.choice([1, 1, size]) for size in view.shape]).int()
        view.copy_(owners)
        memory = Memory(Place.of(view), owners, memory)
        for view in (_random_view(r, truth) for _ in range(5)):
            assert memory.read(Place.of(view)).expand(view.shape).equal(view)


def test_a_view_of_a_large_tensor_takes_no_owner_for_each_number():
    x = torch.empty(64, 4096, 2**20, device="meta")
    memory = Memory(Place.of(x), counting(x.shape, 0))
    assert memory.read(Place.of(x.flatten(0, 1))).shape == (64 * 4096, 1)
    assert memory.read(Place.of(x.unflatten(2, (8, -1)).permute(1, 2, 0, 3))).shape == (1, 1, 64, 1)
