"""Plot both ends of a Hessian's spectrum, which SciPy finds from products alone.

A classifier's Hessian has about one large eigenvalue for each class. The Gauss-Newton matrix
shares those, and has no negative ones.

    python hessian_spectrum.py [folder for the picture]
"""

import sys
from pathlib import Path

import torch
from matplotlib import pyplot
from scipy.sparse.linalg import eigsh
from sklearn.datasets import load_digits
from torch import nn

from bpext import curvature_operator

torch.manual_seed(0)
digits = load_digits()
x, y = torch.tensor(digits.data[:300] / 16).float(), torch.tensor(digits.target[:300])
model, loss = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(50):
    optimizer.zero_grad()
    loss(model(x), y).backward()
    optimizer.step()

batches = [(x, y)]  # or a DataLoader
hessian = curvature_operator(model, loss, batches, "hessian").to_scipy()
ggn = curvature_operator(model, loss, batches, "ggn").to_scipy()


def extremes(operator, count, which):
    return sorted(eigsh(operator, count, which=which, tol=1e-2, return_eigenvectors=False))[::-1]


largest, of_ggn = extremes(hessian, 15, "LA"), extremes(ggn, 15, "LA")
lowest = extremes(hessian, 1, "SA")
print(f"{hessian.shape[0]} eigenvalues, from {lowest[-1]:.3f} to {largest[0]:.3f}")

if len(sys.argv) > 1:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    figure, ax = pyplot.subplots(figsize=(5, 3.2), layout="constrained")
    ax.axhline(0, color="0.8", linewidth=1)
    ax.plot([*range(1, 16), 20], largest + lowest, "o", label="Hessian")
    ax.plot(range(1, 16), of_ggn, "x", label="Gauss-Newton matrix")
    ax.set_xticks([1, 5, 10, 15, 20], [1, 5, 10, 15, hessian.shape[0]])
    ax.set(xlabel="rank", ylabel="eigenvalue")
    ax.legend(frameon=False)
    figure.savefig(folder / "hessian_spectrum.png", dpi=200)

assert lowest[-1] < 0 and abs(largest[0] / of_ggn[0] - 1) < 0.2
