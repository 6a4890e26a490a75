"""Train a small CNN on scikit-learn's digits, and look at its per-sample gradients."""

import copy
import statistics
import time

import torch
from sklearn.datasets import load_digits
from torch import nn

from bpext import backpack, extend
from bpext.extensions import BatchGrad, BatchL2Grad, Variance

BATCH, TRAINING = 128, 1500

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
labels = torch.tensor(digits.target)

model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.ReLU(inplace=True),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.ReLU(inplace=True),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(64 * 4 * 4, 64),
    nn.ReLU(inplace=True),
    nn.Linear(64, 10),
)
loss_function = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(8):
    for indices in torch.randperm(TRAINING).split(BATCH):
        optimizer.zero_grad()
        loss_function(model(images[indices]), labels[indices]).backward()
        optimizer.step()
with torch.no_grad():
    predictions = model(images).argmax(1)
accuracy = (predictions == labels)[TRAINING:].float().mean()
print(f"Accuracy on {len(labels) - TRAINING} held-out digits: {accuracy:.1%}")

plain = copy.deepcopy(model)
extend(model)


def step(network, x, y):
    network.zero_grad()
    loss_function(network(x), y).backward()


def extended_step(x, y, *extensions):
    with backpack(*extensions):
        step(model, x, y)


# One backward pass over the training set gives both tables. The loss is a mean, so each sample's
# gradient carries a factor of 1/N.
extended_step(images[:TRAINING], labels[:TRAINING], BatchL2Grad(), Variance())

print("\nGradient signal-to-noise ratio (squared mean over variance)")
for name, layer in model.named_children():
    if parameters := list(layer.parameters()):
        signal = sum((p.grad / TRAINING).square().sum() for p in parameters)
        noise = sum(p.variance.sum() for p in parameters)
        print(f"  layer {name} {type(layer).__name__:7} {signal / noise:.4f}")

norms = TRAINING * sum(p.batch_l2 for p in model.parameters()).sqrt()
print(f"\nLargest gradient norms (the median is {norms.median():.2f})")
for index in norms.topk(5).indices.tolist():
    label, guess = labels[index], predictions[index]
    print(f"  image {index:4}: norm {norms[index]:6.1f}, label {label}, predicted {guess}")


def loop(network, x, y):
    """The per-sample gradients of each parameter, by one backward pass for each sample."""
    losses = (loss_function(network(a[None]), b[None]) / len(x) for a, b in zip(x, y))
    rows = [torch.autograd.grad(loss, list(network.parameters())) for loss in losses]
    return [torch.stack(column) for column in zip(*rows)]


def milliseconds(run):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


x, y = images[:BATCH], labels[:BATCH]
costs = {
    "plain step": milliseconds(lambda: step(plain, x, y)),
    "with norms and variance": milliseconds(lambda: extended_step(x, y, BatchL2Grad(), Variance())),
    "with per-sample gradients": milliseconds(lambda: extended_step(x, y, BatchGrad())),
    "per-sample loop": milliseconds(lambda: loop(plain, x, y)),
}
print(f"\nCost of a batch of {BATCH} (CPU threads: {torch.get_num_threads()})")
for name, cost in costs.items():
    print(f"  {name:26} {cost:7.1f} ms {cost / costs['plain step']:5.1f}x")

# In float32, rounding alone can tip a ReLU or a maximum the other way in a batch of one.
model.double()
extended_step(x.double(), y, BatchGrad())
pairs = zip(model.parameters(), loop(plain.double(), x.double(), y))
error = max((p.grad_batch - exact).abs().max() / exact.abs().max() for p, exact in pairs)
print(f"\nLargest relative difference from the loop, in float64: {error:.1e}")
assert error < 1e-9
