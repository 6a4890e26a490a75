"""Give a regression network error bars from a Laplace approximation.

python error_bars.py [folder for the picture]
"""

import sys
from pathlib import Path

import torch
from torch import nn

from bpext import curvature_operator

NOISE, PRIOR = 0.1, 1.0

torch.manual_seed(0)
x = torch.cat([torch.rand(40, 1) * 2 - 3, torch.rand(40, 1) * 2 + 1])
y = x.sin() + NOISE * torch.randn_like(x)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))


def negative_log_likelihood(outputs, targets):
    return (outputs - targets).square().sum() / (2 * NOISE**2)


optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=PRIOR)
for _ in range(500):
    optimizer.zero_grad()
    negative_log_likelihood(model(x), y).backward()
    optimizer.step()

options = {"normalizer": "sum", "columns": "exact"}
posterior = curvature_operator(model, negative_log_likelihood, [(x, y)], "ekfac", **options)
grid = torch.linspace(-6, 6, 200)[:, None]
mean, deviation = model(grid).detach(), posterior.predictive_variance(model, grid, PRIOR).sqrt()
near = posterior.predictive_variance(model, x, PRIOR).sqrt().mean()
print(f"deviation at the data: {near:.2f}, and far from it: {deviation[-1, 0]:.2f}")

if len(sys.argv) > 1:
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(4.6, 3), layout="constrained")
    low, high = ((mean + side * deviation)[:, 0] for side in (-2, 2))
    ax.fill_between(grid[:, 0], low, high, color="#0072B2", alpha=0.2, label="Two deviations")
    ax.plot(grid, mean, color="#0072B2", label="Prediction")
    ax.scatter(x, y, 6, "black", label="Data")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    figure.savefig(Path(sys.argv[1]) / "error_bars.png", dpi=200)

assert deviation[-1] > 4 * near
