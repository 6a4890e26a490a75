"""Random models that move their samples about, and know where each one is.

Every step is applied to the data [*leading, D] and to the samples' ids [*leading] alike, so the
reference needs plain autograd alone. An id's fraction is its step, or zero once steps are mixed.
Some models change their own state as they run, or take several inputs. Each is trained beside a
plain twin, and the two runs must end alike.
Usage: python -m test.random_models COUNT [FIRST SEED] [BACKEND OF torch.compile]
"""

import copy
import random
import sys
import warnings
from collections import Counter

import torch
import torch._dynamo
from torch import nn
from torch.nn.utils import rnn

import bpext
from bpext.extensions import BatchGrad, BatchL2Grad
from test import reference


def _both(function, h, ids):
    return function(h), function(ids)


def _inner_axes(ids):
    """Those along which the sample does not change."""
    ids = ids.long()
    return [axis for axis in range(ids.ndim) if (ids == ids.narrow(axis, 0, 1)).all()]


def _is_batch(ids, x):
    """Whether these are as many whole samples as the input has, however they were put together."""
    steps = torch.arange(1, x.shape[1] + 1) / 8
    is_whole = ids.shape == x.shape[:2] and (ids.frac().sort()[0] == steps).all()
    return bool(is_whole) and 1 in _inner_axes(ids)


def transpose(m, r, h, ids):
    axes = r.randrange(ids.ndim), r.randrange(ids.ndim)
    return _both(lambda x: x.transpose(*axes), h, ids)


def fold(m, r, h, ids):
    return _both(lambda x: x.flatten(0, 1), h, ids.floor()) if ids.ndim > 1 else (h, ids)


def unfold(m, r, h, ids):
    """Only into a shape in which the samples still lie along one axis."""
    if ids.ndim < 3 and len(ids) % 2 == 0 and len(ids) > 2:
        found = _both(lambda x: x.unflatten(0, (-1, 2)), h, ids)
        if len(_inner_axes(found[1])) >= ids.ndim:
            return found[0], found[1].floor()
    return h, ids


def scale(m, r, h, ids):
    return r.choice([torch.sin, torch.clone, lambda x: x * 2, lambda x: x.softmax(-1)])(h), ids


def sort(m, r, h, ids):
    order = h.detach().flatten(1).sum(1).argsort()
    return _both(r.choice([lambda x: x[order], lambda x: x.index_select(0, order)]), h, ids)


def flip(m, r, h, ids):
    axis = r.randrange(ids.ndim)
    return _both(r.choice([lambda x: x.flip(axis), lambda x: x.roll(1, axis)]), h, ids)


def mask(m, r, h, ids):
    key = h.detach().sum(-1)
    chosen = key >= key.median()
    m.picks = True
    return h[chosen], ids[chosen] if ids.ndim == 1 else ids[chosen].floor()


def gather(m, r, h, ids):
    index = torch.tensor([r.randrange(len(ids)) for _ in range(r.choice([2, 3, 4]))])
    m.picks_again |= len(ids) != m.samples and 0 not in _inner_axes(ids)
    m.picks |= len(index) != m.samples or len(ids) != m.samples
    return h[index], ids[index]


def crop(m, r, h, ids):
    if axes := [axis for axis in _inner_axes(ids) if axis and ids.shape[axis] > 2]:
        axis = r.choice(axes)
        return _both(lambda x: x.narrow(axis, 1, x.shape[axis] - 1), h, ids)
    return h, ids


def pool(m, r, h, ids):
    if ids.ndim > 1 and (axes := _inner_axes(ids)):
        axis = r.choice(axes)
        if r.choice([True, False]):
            first = ids.select(axis, 0)
            return h.mean(axis), first.where(ids.amax(axis) == ids.amin(axis), first.floor())
        return h.select(axis, -1), ids.select(axis, -1)
    return h, ids


def double(m, r, h, ids):
    axis = r.randrange(ids.ndim)
    m.picks |= axis not in _inner_axes(ids) or ids.shape[axis] == 1
    return torch.cat([h, h.cos()], axis), torch.cat([ids, ids], axis)


def layer(m, r, h, ids):
    return r.choice([m.a, m.a, m.b, m.norm, lambda x: x * m.gain])(h).tanh(), ids


def branch(m, r, h, ids):
    if ids.ndim > 1 and r.random() < 0.5:
        return h + m.b(h.transpose(0, 1)).transpose(0, 1), ids
    chosen = torch.tensor(r.sample(range(len(ids)), (len(ids) + 1) // 2))
    return h.index_add(0, chosen, m.b(h[chosen])), ids


def pack(m, r, h, ids):
    if ids.ndim != 2 or 1 not in _inner_axes(ids):
        return layer(m, r, h, ids)
    lengths = [r.randint(1, ids.shape[1]) for _ in ids]
    packed = rnn.pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
    padded, _ = rnn.pad_packed_sequence(m.gru(packed)[0], True, total_length=ids.shape[1])
    return padded, ids.floor()


def frozen(m, r, h, ids):
    with torch.set_grad_enabled(h.requires_grad or r.random() < 0.5):
        return r.choice([m.slow, m.slow_norm])(h), ids


# What changes the model's state. Statistics of the batch are taken without a gradient.


def average_weights(m, r, h, ids):
    with torch.no_grad():
        m.slow.weight.data.lerp_(m.a.weight, 0.1)
    return h + m.slow.weight.sum(), ids


def centre(m, r, h, ids):
    mean = h.detach().reshape(-1, h.shape[-1]).mean(0)
    running = r.choice([m.buffer, m.attribute, m.notes["mean"]]).lerp_(mean, 0.3)
    return h - running.clone(), ids


def remember(m, r, h, ids):
    m.notes["past"].append(float(h.detach().mean()))
    return h / len(m.notes["past"]), ids


def add_noise(m, r, h, ids):
    generator = r.choice([m.generator, None])
    return h + torch.randn(h.shape, generator=generator, dtype=h.dtype) / 8, ids


STATEFUL = [average_weights, centre, remember, add_noise]
#: How a model is given its data x, a second tensor y like it, a vector of weights and positions.
INPUTS = {
    "one": lambda x, y, weights, places: ((x,), {}),
    "two": lambda x, y, weights, places: ((x, y), {}),
    "vector first": lambda x, y, weights, places: ((), {"weights": weights, "x": x}),
    "positions": lambda x, y, weights, places: ((x,), {"places": places, "weights": weights}),
    "dict": lambda x, y, weights, places: (({"x": x, "y": y, "places": places},), {}),
}
MOVES = [transpose, fold, unfold, scale, scale, sort, flip, mask, gather, crop, pool, double]
LAYERS = [layer, layer, layer, branch, pack]


class Draws:
    """The part of `random.Random` that the steps use, in arithmetic that Dynamo can trace."""

    def __init__(self, seed):
        self.state = sum(ord(x) * 31**place for place, x in enumerate(seed))

    def random(self):
        self.state = (self.state * 48271 + 11) % 2147483647
        return self.state // 7 % 1000 / 1000

    def randrange(self, start, stop=None):
        return self.choice(list(range(start) if stop is None else range(start, stop)))

    def randint(self, low, high):
        return self.randrange(low, high + 1)

    def choice(self, options):
        return options[int(self.random() * len(options))]

    def sample(self, options, k):
        left = list(options)
        return [left.pop(self.randrange(len(left))) for _ in range(k)]


class RandomModel(nn.Module):
    draws = random.Random

    def __init__(self, seed, width):
        super().__init__()
        r = random.Random(seed)
        self.seed, self.returns = seed, r.choice(["outputs", "folded", "loss"])
        self.steps = [*r.choices(MOVES, k=r.randint(0, 3)), r.choice(LAYERS)]
        self.steps += r.choices(MOVES + LAYERS, k=r.randint(0, 4))
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.norm, self.gru = nn.LayerNorm(width, eps=0.1), nn.GRU(width, width)
        self.gain = nn.Parameter(torch.randn(width))
        self.table = nn.Embedding(7, width) if r.random() < 0.2 else None
        for extra in r.choices([*STATEFUL, frozen, frozen], k=r.randint(0, 2)):
            self.steps.insert(r.randint(0, len(self.steps)), extra)
        self.inputs = r.choice([*INPUTS, "one"])
        self.slow = nn.Linear(width, width).requires_grad_(False)
        self.slow_norm = nn.LayerNorm(width, eps=0.1).requires_grad_(False)
        for norm in self.norm, self.slow_norm:  # At a width of two, the loss would be constant.
            norm.weight.data = torch.linspace(0.5, 1.5, width)
        self.register_buffer("buffer", torch.zeros(width))
        self.attribute, self.generator = torch.zeros(width).double(), torch.Generator()
        self.notes = {"mean": self.attribute.clone(), "past": [], "calls": 0}
        self.double()

    def state(self):
        notes = [*self.notes.values(), self.attribute, self.generator.get_state()]
        return self.state_dict(), notes

    def forward(self, x, y=None, weights=None, places=None):
        if isinstance(x, dict):
            return self.forward(**x)
        self.notes["calls"] += 1
        x = x if y is None else x + y.cos()
        x = x if weights is None else x * weights[:, None, None]
        x = x if places is None else x + places[:, None]
        self.samples, self.picks, self.picks_again = len(x), False, False
        ids = torch.arange(len(x))[:, None] + torch.arange(1, x.shape[1] + 1) / 8
        h = x if self.table is None else self.table(x[..., 0].mul(9).long() % 7) + x
        for number, step in enumerate(self.steps):
            if step in LAYERS and not any(one in LAYERS for one in self.steps[:number]):
                self.picks &= not _is_batch(ids, x)
            h, ids = step(self, self.draws(f"{self.seed} {number}"), h, ids)
        h, self.ids = h.reshape(-1, h.shape[-1]), ids.flatten().long()
        is_lone = len(self.ids.unique()) == 1 and ids.frac().all() and not self.picks_again
        self.is_one_step = is_lone and len(ids.unique()) == ids.numel() > 1
        if self.returns == "outputs":
            h, self.ids = h.new_zeros(len(x), h.shape[1]).index_add(0, self.ids, h), None
        self.rows = h.sin().sum(1)
        self.picks |= sum(size > 1 for size in ids.shape) > 1
        return self.rows.sum() if self.returns == "loss" else h

    def terms(self):
        """The loss of each sample of the last call, by the manual's definition."""
        if self.ids is None or (self.returns == "folded" and self.is_one_step):
            return self.rows
        are_whole = not self.picks or len(self.ids.unique()) == self.samples
        if self.returns == "folded" and len(self.rows) == self.samples and are_whole:
            return self.rows
        return [self.rows[self.ids == sample].sum() for sample in range(self.samples)]

    def extra_repr(self):
        return f"{self.returns} of {[step.__name__ for step in self.steps]}, {self.inputs}"


def _loss(model, inputs, seed, call=None):
    torch.manual_seed(seed)
    args, kwargs = INPUTS[model.inputs](*inputs)
    output = (model if call is None else call)(*args, **kwargs)
    return output if model.returns == "loss" else output.sin().sum()


def _compiled(model, backend):
    torch.compiler.reset()
    return torch.compile(model, backend=backend)


def compare(seed, backend=None):
    """Train one model for four steps, one of them idle. Raises `AssertionError` for a wrong one."""
    r = random.Random(f"sizes {seed}")
    torch.manual_seed(seed)
    samples, length, width = (r.choice([2, 3, 4, 4]) for _ in range(3))
    plain = RandomModel(seed, width)
    plain.draws = Draws if backend else random.Random
    model, idle = bpext.extend(copy.deepcopy(plain)), r.randrange(4)
    call = _compiled(model, backend) if backend else model
    for step, size in enumerate((samples, r.choice([samples, 5]), samples, r.choice([samples, 2]))):
        x, y = torch.randn(2, size, length, width, dtype=torch.float64)
        inputs = x, y, torch.rand(size).double() + 0.5, torch.arange(length)
        loss = _loss(plain, inputs, seed + step)
        expected = reference.gradients_of_terms(plain, plain.terms())
        loss.backward()
        random_state = torch.get_rng_state()
        loss = _loss(model, inputs, seed + step, call)
        extensions = [] if step == idle else [BatchGrad(), BatchL2Grad()]
        with warnings.catch_warnings(), bpext.backpack(*extensions):
            warnings.simplefilter("error", bpext.BpextWarning)
            warnings.simplefilter("ignore", bpext.SlowPathWarning)
            loss.backward()
        if extensions:
            reference.assert_first_order(model, expected, ["grad_batch", "batch_l2"])
        assert torch.get_rng_state().equal(random_state)
        for one in (plain, model):
            torch.optim.SGD(one.parameters(), 0.01).step()
            one.zero_grad()
        torch.testing.assert_close(model.state(), plain.state(), rtol=1e-9, atol=1e-9)
        # Rounding must not let the twins sort or mask differently.
        model.load_state_dict(plain.state_dict())


def outcome(seed, backend=None):
    """How the model fared, and the message if it was not exact."""
    try:
        compare(seed, backend)
    except (bpext.SampleLayoutError, bpext.BpextWarning) as error:
        return "refused", str(error)
    except bpext.UnsupportedError as error:
        return "refused" if backend else "crashed", str(error)
    except torch._dynamo.exc.TorchDynamoException as error:
        return "crashed" if "bpext" in str(error) else "not compiled", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        # Compiled without bpext too, averaging weights in place spoils what an earlier part saved.
        if (
            backend
            and "inplace operation" in str(error)
            and "average_weights" in repr(RandomModel(seed, 2))
        ):
            return "not compiled", str(error)
        return "crashed", repr(error)
    return "exact", ""


def main(count, first=0, backend=None):
    counts = Counter()
    for seed in range(first, first + count):
        result, message = outcome(seed, backend)
        counts[result] += 1
        if result != "exact":
            print(seed, result, RandomModel(seed, 2).extra_repr(), message[:200], flush=True)
    print(dict(counts))
    refuses_many = not backend and counts["refused"] >= count / 20
    return bool(counts["wrong"] or counts["crashed"] or refuses_many)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
