"""DP-SGD on the digits: `ClippedGrad` clips, this script adds the noise, Opacus keeps the account.

The seeded noise is for a repeatable example. Real privacy needs a secure source of randomness.

    python dp_sgd.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from bpext import backpack, extend
from bpext.extensions import ClippedGrad

try:
    from opacus.accountants import RDPAccountant
except ImportError:
    accountant = None
else:
    accountant = RDPAccountant()

STEPS, SAMPLE_RATE, MAX_NORM, NOISE_MULTIPLIER, DELTA = 200, 0.1, 1.0, 2.0, 1e-4

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train, test = torch.randperm(len(x)).split(1500)
model = extend(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)))
# With a sum, each sample's own gradient is clipped, whatever the size of its batch.
loss = nn.CrossEntropyLoss(reduction="sum")
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

for _ in range(STEPS):
    # The accountant assumes Poisson sampling: each sample joins the batch independently.
    chosen = train[torch.rand(len(train)) < SAMPLE_RATE]
    if len(chosen):
        with backpack(ClippedGrad(MAX_NORM)):
            loss(model(x[chosen]), y[chosen]).backward()
    for parameter in model.parameters():
        clipped = parameter.clipped_grad if len(chosen) else 0
        noise = NOISE_MULTIPLIER * MAX_NORM * torch.randn_like(parameter)
        # Divide by the expected batch size, since the actual one is private.
        parameter.grad = (clipped + noise) / (SAMPLE_RATE * len(train))
    optimizer.step()
    optimizer.zero_grad()
    if accountant is not None:
        accountant.step(noise_multiplier=NOISE_MULTIPLIER, sample_rate=SAMPLE_RATE)

accuracy = (model(x[test]).argmax(1) == y[test]).float().mean().item()
print(f"test accuracy {accuracy:.1%}")
if accountant is None:
    print("Install Opacus to see the privacy that this has spent.")
else:
    print(f"epsilon {accountant.get_epsilon(DELTA):.2f} at delta {DELTA}")

assert accuracy > 0.8
