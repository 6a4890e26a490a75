"""Precondition the gradient with KFAC's Kronecker factors, beside SGD with momentum.

Both see the same batches, and each gets the best of several learning rates. The comparison is by
steps: one of KFAC costs more than one of SGD. The same code then trains a small GPT-2.

    python kfac_optimizer.py [folder for the picture]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from bpext import backpack, extend
from bpext.extensions import KFAC

STEPS, BATCH_SIZE, DAMPING = 60, 256, 0.01
LEARNING_RATES = {"SGD": (0.1, 0.3, 1.0, 3.0), "KFAC": (0.01, 0.03, 0.1, 0.3)}

digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def solve(factor, shift, matrix):
    """Multiply by the inverse of a damped factor. One that is sparse is a diagonal."""
    if factor.is_sparse:
        return matrix / (factor.coalesce().values()[:, None] + shift)
    return torch.linalg.solve(factor + shift * torch.eye(len(factor)), matrix)


def precondition(parameter):
    """Multiply `.grad` by the inverse of the Kronecker product of one or two factors."""
    first, *second = parameter.kfac
    shift = DAMPING ** (1 / len(parameter.kfac))
    grad = solve(first, shift, parameter.grad.view(len(first), -1))
    grad = solve(second[0], shift, grad.T).T if second else grad
    parameter.grad.copy_(grad.reshape(parameter.shape))


def classifier():
    layers = nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10)
    model = extend(nn.Sequential(*layers))
    return model, lambda chosen: F.cross_entropy(model(x[chosen]), y[chosen])


def language_model():
    """It reads the first two rows of each digit as 16 tokens."""
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 16, "vocab_size": 17}
    config = GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=0, eos_token_id=0)
    model, tokens = extend(GPT2LMHeadModel(config).eval()), (16 * x[:, :16]).long()
    return model, lambda chosen: model(tokens[chosen], labels=tokens[chosen]).loss


def train(build, method, learning_rate, steps=STEPS):
    """Return the loss on all the data before each step, and after the last."""
    torch.manual_seed(0)
    model, loss_of = build()
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    extensions = [KFAC()] if method == "KFAC" else []
    losses = [loss_of(slice(None)).item()]
    for chosen in torch.randint(len(x), (steps, BATCH_SIZE)):
        optimizer.zero_grad()
        with backpack(*extensions):
            loss_of(chosen).backward()
        for parameter in model.parameters() if extensions else ():
            precondition(parameter)
        optimizer.step()
        with torch.no_grad():
            losses.append(loss_of(slice(None)).item())
    return losses


best = {}
for method, rates in LEARNING_RATES.items():
    runs = {rate: train(classifier, method, rate) for rate in rates}
    rate, losses = best[method] = min(runs.items(), key=lambda run: run[1][-1])
    print(f"{method:4}: loss {losses[-1]:.4f} after {STEPS} steps at learning rate {rate}")

gpt2 = train(language_model, "KFAC", 0.01, steps=20)
print(f"GPT-2 with KFAC: loss {gpt2[0]:.2f}, and {gpt2[-1]:.2f} after 20 steps")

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

assert best["KFAC"][1][-1] < best["SGD"][1][-1] / 2 and gpt2[-1] < 0.7 * gpt2[0]
