"""Add a quantity. It is written once, and works for every parameter of any model."""

import torch
from torch import nn

from bpext import backpack, check, extend
from bpext.extensions import GradientStatistic, Need


class Agreement(GradientStatistic):
    """|sum of g_n|^2 / (N sum of |g_n|^2): 1 if all samples agree, 1/N if they are unrelated."""

    needs = (Need.TOTAL, Need.SQUARED_NORMS)  # Neither stores a gradient for each sample.

    def __init__(self):
        super().__init__(savefield="agreement")

    def evaluate(self, gradients):
        total, squared_norms = gradients[Need.TOTAL], gradients[Need.SQUARED_NORMS]
        return total.square().sum() / (len(gradients) * squared_norms.sum())


torch.manual_seed(0)
model = extend(nn.Sequential(nn.Embedding(20, 6), nn.LayerNorm(6), nn.Flatten(), nn.Linear(24, 3)))
loss_function = nn.CrossEntropyLoss()
tokens, labels = torch.randint(20, (16, 4)), torch.randint(3, (16,))

with backpack(Agreement()):
    loss_function(model(tokens), labels).backward()
for name, parameter in model.named_parameters():
    print(f"{name:10} {parameter.agreement:.3f}")

assert check(model, loss_function, tokens, labels, Agreement())
