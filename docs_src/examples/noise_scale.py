"""Track the gradient noise scale while a network learns the digits.

The noise scale is the batch size at which a gradient's noise equals its signal. Larger batches
than that are mostly wasted, and it grows as the loss falls.

    python noise_scale.py [folder for the pictures]
"""

import sys
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from bpext import accumulate, backpack, extend, gradient_noise_scale, plot, signal_to_noise
from bpext.extensions import BatchL2Grad, Variance

STEPS, BATCH_SIZE = 300, 256

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
layers = OrderedDict(
    first=nn.Linear(64, 32),
    first_tanh=nn.Tanh(),
    second=nn.Linear(32, 32),
    second_tanh=nn.Tanh(),
    head=nn.Linear(32, 10),
)
model = extend(nn.Sequential(layers))
loss = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

estimates, checkpoints = [], {}
for step in range(STEPS + 1):
    if step % 100 == 0:
        # The same quantity from the whole data set, at any batch size.
        batches = zip(x.split(500), y.split(500))
        value = accumulate(model, loss, batches, BatchL2Grad(), Variance())
        checkpoints[step], ratios = gradient_noise_scale(model).scale, signal_to_noise(model)
        print(f"step {step:3}: loss {value:.3f}, noise scale {checkpoints[step]:.0f}")
    chosen = torch.randint(len(x), (BATCH_SIZE,))
    optimizer.zero_grad()
    with backpack(BatchL2Grad()):
        loss(model(x[chosen]), y[chosen]).backward()
    estimates.append(gradient_noise_scale(model))
    optimizer.step()

if len(sys.argv) > 1:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    ax = plot.gradient_noise_scale(estimates)
    ax.plot(list(checkpoints), list(checkpoints.values()), "D", color="#D55E00", label="all data")
    ax.legend(frameon=False)
    ax.figure.savefig(folder / "noise_scale.png", dpi=200)
    plot.signal_to_noise(ratios).figure.savefig(folder / "signal_to_noise.png", dpi=200)

assert checkpoints[STEPS] > 2 * checkpoints[0]
