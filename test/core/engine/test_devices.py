"""What a pass must do on a GPU, as far as a CPU shows it: streams, waits and TF32."""

import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import bpext
from bpext import backpack, extend
from bpext import extensions as E
from bpext.core import torch_api
from bpext.core.engine.streams import StreamLock
from test.core.kernels import cards
from test.reference import assert_close


class Stream:
    """Knows the work that is sure to be done before whatever is queued on it next."""

    def __init__(self):
        self.done, self.waits = set(), 0

    def wait_stream(self, other):
        self.done, self.waits = self.done | other.done, self.waits + 1


def use(stream, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch_api, "cuda_stream_key", lambda: id(stream))


@pytest.mark.parametrize("order", [[0, 0, 0], [0, 1, 0, 1], [0, 1, 1, 2, 0, 2, 1]])
def test_the_stream_lock_orders_its_work_and_the_reuse_of_memory(order, monkeypatch):
    lock, streams = StreamLock(), [Stream() for _ in range(3)]
    for work, number in enumerate(order):
        use(streams[number], monkeypatch)
        with lock, lock:
            assert streams[number].done >= set(range(work))
            streams[number].done.add(work)
        assert all(work in streams[used].done for used in order[: work + 1])
    assert any(stream.waits for stream in streams) == any(order)


def test_the_stream_lock_is_free_after_an_error(monkeypatch):
    lock, first, second = StreamLock(), Stream(), Stream()
    use(first, monkeypatch)
    second.wait_stream = lambda _: 1 / 0
    with lock:
        pass
    use(second, monkeypatch)
    with pytest.raises(ZeroDivisionError), lock:
        pass
    use(first, monkeypatch)
    other = threading.Thread(target=lock.__enter__, daemon=True)
    other.start()
    other.join(5)
    assert not other.is_alive()


class NoWaits(TorchDispatchMode):
    """Fails at what reads a device's values, or copies the host's to it."""

    WAITS = "_local_scalar_dense equal nonzero masked_select unique bincount multinomial lift_fresh"

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(name in function.__name__ for name in self.WAITS.split()), function
        return function(*args, **(kwargs or {}))


class Looped(nn.Linear):
    def forward(self, x):
        return torch.stack([nn.Linear.forward(self, row) for row in x])


class Doubled(nn.Linear):
    """The first samples have a second row, so that the layout is ragged, but fixed."""

    def forward(self, x):
        rows = nn.Linear.forward(self, torch.cat([x, x[:2].flip(1)]))
        return rows[:5] + torch.cat([rows[5:], rows[2:5]])


def images():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 6)
    return nn.Sequential(*layers), torch.randn(5, 2, 6, 6)


def tokens():
    layers = (
        nn.Embedding(9, 8, padding_idx=0),
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 6)), torch.randint(9, (5, 3))


PROBLEMS = {
    "images": images,
    "ragged": lambda: (Doubled(3, 6), torch.randn(5, 3)),
    "loop": lambda: (Looped(3, 6), torch.randn(5, 3)),
    "tokens": tokens,
}
LOSSES = {
    nn.CrossEntropyLoss: lambda: torch.randint(6, (5,)),
    nn.MSELoss: lambda: torch.randn(5, 6),
    nn.BCEWithLogitsLoss: lambda: torch.rand(5, 6),
}
EXTENSIONS = {
    "statistics": lambda: [E.BatchGrad(), E.BatchL2Grad(), E.Variance()],
    "ClippedGrad": lambda: [E.ClippedGrad(1.0)],
    "subsampling": lambda: [E.BatchGrad([3, 0])],
    "DiagGGNMC": lambda: [E.DiagGGNMC()],
    "KFAC": lambda: [E.KFAC(2)],
    "subsampled columns": lambda: [E.SqrtGGNMC(subsampling=[1, 2])],
}


@pytest.mark.parametrize("name", EXTENSIONS)
@pytest.mark.parametrize(("problem", "loss"), list(zip(PROBLEMS, [*LOSSES, nn.CrossEntropyLoss])))
def test_a_step_does_not_wait_for_the_device(problem, loss, name, monkeypatch):
    cards.pretend(monkeypatch, triton=False)
    (model, x), y, criterion = PROBLEMS[problem](), LOSSES[loss](), extend(loss())
    extend(model)

    def step():
        extensions = EXTENSIONS[name]()
        with backpack(*extensions):
            criterion(model(x), y).backward()
        assert all(hasattr(p, extensions[0].savefield) for p in model.parameters())

    if problem != "images" or "subsampl" in name:  # Indices are copied once.
        step()
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with NoWaits():
        step()


def test_a_pass_leaves_no_node_behind():
    """A leaf's node remembers the stream of the warm-up, which a capture must not touch."""
    model, x = images()
    for _ in range(2):
        with backpack(E.BatchGrad()):
            extend(model)(x).sum().backward()
        for parameter in model.parameters():
            metadata = torch.autograd.graph.get_gradient_edge(parameter).node.metadata
            assert not metadata
            metadata["seen"] = True


def test_labels_drawn_without_waiting_follow_the_probabilities(monkeypatch):
    cards.pretend(monkeypatch, triton=False)
    model, x = extend(nn.Linear(2, 3).double()), 3 * torch.randn(2, 2).double()
    with backpack(E.DiagGGNMC(20_000)):
        extend(nn.CrossEntropyLoss())(model(x), torch.tensor([0, 1])).backward()
    chances = model(x).softmax(1).detach()
    torch.testing.assert_close(
        model.bias.diag_ggn_mc, (chances * (1 - chances)).mean(0), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_a_negative_weight_is_refused_at_first_and_gives_nan_later(loss, monkeypatch):
    cards.pretend(monkeypatch, triton=False)
    model, criterion = extend(nn.Linear(3, 6)), extend(loss())

    def step(weight):
        with backpack(E.DiagGGNMC()):
            (torch.tensor(weight) * criterion(model(torch.randn(5, 3)), LOSSES[loss]())).backward()
        return model.bias.diag_ggn_mc

    with pytest.raises(bpext.UnsupportedError, match="negative weight"):
        step(-1.0)
    assert step(2.0).isfinite().all()
    assert step(-1.0).isnan().all()


class TF32(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            args = [
                ((x.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(x.dtype) for x in args
            ]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("rank", [8, 3])
def test_a_loss_with_a_product_in_tf32_is_still_a_convex_sum(rank, monkeypatch):
    monkeypatch.setattr(torch_api, "rounds_to_tf32", lambda like, convolution: True)
    metric = torch.randn(8, rank)

    class Mahalanobis(nn.Module):
        def forward(self, output, target):
            return ((output - target) @ metric).square().sum()

    model = extend(nn.Linear(3, 8))
    with TF32(), backpack(E.DiagGGNExact()):
        extend(Mahalanobis())(model(torch.randn(5, 3)), torch.randn(5, 8)).backward()
    expected = 10 * metric.double().square().sum(1)
    assert_close(model.bias.diag_ggn_exact, expected, scale=10 * expected.max().item())
