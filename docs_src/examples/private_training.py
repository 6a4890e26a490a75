"""Train on the digits to a stated epsilon, and check the first epoch against Opacus's own.

The seeded noise is for a repeatable example. Real privacy needs `secure_mode=True`.

    python private_training.py
"""

import copy
import warnings

import opacus
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bpext.integrations.opacus import PrivacyEngine

EPSILON, DELTA, EPOCHS = 4.0, 1e-4, 15

warnings.filterwarnings("ignore", "Secure RNG|Optimal order|Full backward hook")
torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train, test = torch.randperm(len(x)).split(1500)
start = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def train_privately(engine):
    """Yield the model after each epoch. The loop is the same for both engines."""
    model, batches = copy.deepcopy(start), torch.Generator().manual_seed(1)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(TensorDataset(x[train], y[train]), 150, generator=batches),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=EPOCHS,
        max_grad_norm=1.0,
        noise_generator=torch.Generator().manual_seed(2),
    )
    for _ in range(EPOCHS):
        for inputs, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        yield model


engine = PrivacyEngine(accountant="rdp")
ours, theirs = train_privately(engine), train_privately(opacus.PrivacyEngine(accountant="rdp"))
for mine, other in zip(next(ours).parameters(), next(theirs).parameters()):
    torch.testing.assert_close(mine, other)
print("With the same batches and noise, the weights equal Opacus's.")

*_, model = ours
accuracy = (model(x[test]).argmax(1) == y[test]).float().mean().item()
spent = engine.get_epsilon(DELTA)
print(f"test accuracy {accuracy:.1%} at epsilon {spent:.2f} and delta {DELTA}")

assert accuracy >= 0.9 and spent <= EPSILON
