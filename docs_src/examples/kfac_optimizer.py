"""Precondition the gradient with KFAC's Kronecker factors, beside SGD with momentum.

Both see the same batches, and each gets the best of several learning rates. The comparison is by
steps: one of KFAC costs more than one of SGD.

    python kfac_optimizer.py [folder for the picture]
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from bpext import backpack, extend
from bpext.extensions import KFAC

STEPS, BATCH_SIZE, DAMPING = 60, 256, 0.01
LEARNING_RATES = {"SGD": (0.1, 0.3, 1.0, 3.0), "KFAC": (0.01, 0.03, 0.1, 0.3)}

digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def precondition(parameter):
    """Multiply `.grad` by the inverse of kron(B, A), or of B for a bias, damping each factor."""
    shift = DAMPING ** (1 / len(parameter.kfac))
    outputs, *inputs = (factor + shift * torch.eye(len(factor)) for factor in parameter.kfac)
    grad = torch.linalg.solve(outputs, parameter.grad)
    parameter.grad.copy_(torch.linalg.solve(inputs[0], grad, left=False) if inputs else grad)


def train(method, learning_rate):
    """Return the loss on all the data before each step, and after the last."""
    torch.manual_seed(0)
    layers = nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10)
    model, loss = extend(nn.Sequential(*layers)), extend(nn.CrossEntropyLoss())
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    extensions = [KFAC()] if method == "KFAC" else []
    losses = [loss(model(x), y).item()]
    for chosen in torch.randint(len(x), (STEPS, BATCH_SIZE)):
        optimizer.zero_grad()
        with backpack(*extensions):
            loss(model(x[chosen]), y[chosen]).backward()
        for parameter in model.parameters() if extensions else ():
            precondition(parameter)
        optimizer.step()
        with torch.no_grad():
            losses.append(loss(model(x), y).item())
    return losses


best = {}
for method, rates in LEARNING_RATES.items():
    runs = {rate: train(method, rate) for rate in rates}
    rate, losses = best[method] = min(runs.items(), key=lambda run: run[1][-1])
    print(f"{method:4}: loss {losses[-1]:.4f} after {STEPS} steps at learning rate {rate}")

if len(sys.argv) > 1:
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(4.6, 3), layout="constrained")
    for (method, (rate, losses)), colour in zip(best.items(), ("#0072B2", "#D55E00")):
        ax.plot(losses, color=colour, label=f"{method}, learning rate {rate}")
    ax.set(yscale="log", xlabel="Step", ylabel="Training loss")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    figure.savefig(Path(sys.argv[1]) / "kfac_optimizer.png", dpi=200)

assert best["KFAC"][1][-1] < best["SGD"][1][-1] / 2
