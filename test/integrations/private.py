"""Scripts of private training, and the sums that they release."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

pytest.importorskip("opacus", minversion="1.6")
from bpext.integrations.opacus import PrivacyEngine

NORM = 0.5


def mlp(middle=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), middle or nn.LayerNorm(6), nn.Linear(6, 3)).double()


def examples(count=7):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 4, generator=generator).double()
    return list(zip(x, torch.randint(3, (count,), generator=generator)))


def private(model, data=None, batch_size=None, engine=None, loader=(), **options):
    """Without a batch size, each draw has all examples."""
    data = examples() if data is None else data
    return (engine or PrivacyEngine()).make_private(
        module=model,
        optimizer=options.pop("optimizer", None) or torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(data, batch_size or len(data), **dict(loader)),
        **{"noise_multiplier": 0.0, "max_grad_norm": NORM} | options,
    )


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def flat(tensors):
    return torch.cat([x.detach().double().flatten() for x in tensors])


def step(model, optimizer, batch, loss=classify):
    """Return the sum that the step has released, or `None` if it made no update."""
    optimizer.zero_grad()
    loss(model, *batch).backward()
    optimizer.step()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    count = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
    return None if grads[0] is None else flat(grads) * count


def released(model, loss=classify, data=None, **options):
    model, optimizer, loader = private(model, data, **options)
    return step(model, optimizer, next(iter(loader)), loss)


def expected(model, loss=classify, data=None, collate=torch.utils.data.default_collate):
    """Clip the gradient of plain autograd on each example alone, and add them up."""
    parameters, total = [p for p in model.parameters() if p.requires_grad], 0
    for example in examples() if data is None else data:
        value = loss(model, *collate([example]))
        g = flat(torch.autograd.grad(value, parameters, materialize_grads=True))
        total += g * (NORM / g.norm()).clamp(max=1)
    return total


def assert_as_if_alone(model, loss=classify, data=None, **options):
    collate = dict(options.get("loader", ())).get("collate_fn", torch.utils.data.default_collate)
    wanted = expected(model, loss, data, collate)
    torch.testing.assert_close(
        released(model, loss, data, **options), wanted, rtol=1e-8, atol=1e-10
    )
