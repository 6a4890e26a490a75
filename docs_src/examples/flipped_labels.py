"""Find wrong labels by the norm of each sample's gradient.

A model that has learnt the digits, but not memorised them, disagrees with the flipped labels.

    python flipped_labels.py [folder for the picture]
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bpext import accumulate, extend, per_sample_norms, plot
from bpext.extensions import BatchL2Grad

FLIPPED = 90

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
flipped = torch.randperm(len(y))[:FLIPPED]
y[flipped] = (y[flipped] + torch.randint(1, 10, (FLIPPED,))) % 10

model = extend(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

# The loader does not shuffle, so norm n belongs to sample n. A sum keeps 1/N out of the norms.
loader = DataLoader(TensorDataset(x, y), batch_size=256)
accumulate(model, nn.CrossEntropyLoss(reduction="sum"), loader, BatchL2Grad())
norms = per_sample_norms(model)
found = int(torch.isin(norms.topk(FLIPPED).indices, flipped).sum())
print(f"{found} of the {FLIPPED} largest gradients, among {len(y)}, have a flipped label")

if len(sys.argv) > 1:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    ax = plot.per_sample_norms(norms, marked=flipped, labels=("true label", "flipped label"))
    ax.figure.savefig(folder / "flipped_labels.png", dpi=200)

assert found >= 0.8 * FLIPPED
