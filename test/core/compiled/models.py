"""A small language model with tied and bare parameters, and its results from plain autograd."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from bpext import extend
from test import reference

WORDS, WIDTH = 7, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        q = self.mix(self.norm(h)).unflatten(2, (2, -1)).transpose(1, 2)
        return h + F.scaled_dot_product_attention(q, q.sin(), q).transpose(1, 2).flatten(2)


class Model(nn.Module):
    """`returns` is "logits", "both" or "loss"."""

    def __init__(self, returns="logits", breaks=False, checkpoints=False):
        super().__init__()
        self.returns, self.breaks, self.checkpoints = returns, breaks, checkpoints
        self.table, self.gain = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.ModuleList([Block(), Block()])

    def logits(self, tokens):
        h = self.table(tokens) * self.gain
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False) if self.checkpoints else block(h)
            if self.breaks:
                torch._dynamo.graph_break()
        return F.linear(h * self.gain.tanh(), self.table.weight)

    def forward(self, tokens):
        logits = self.logits(tokens)
        if self.returns == "logits":
            return logits
        loss = loss_of(logits, tokens)
        return loss if self.returns == "loss" else {"loss": loss, "logits": logits}


def loss_of(output, tokens):
    if isinstance(output, dict) or not output.ndim:
        return output["loss"] if isinstance(output, dict) else output
    return F.cross_entropy(output.flatten(0, 1), tokens.flatten(), reduction="sum")


def twins(dtype=torch.float64, **options):
    model = Model(**options).to(dtype)
    plain = copy.deepcopy(model).double()
    return extend(model), plain


def batch(samples=3, length=5):
    return torch.randint(WORDS, (samples, length))


def gradients(plain, tokens):
    terms = F.cross_entropy(plain.logits(tokens).mT, tokens, reduction="none").sum(1)
    return reference.gradients_of_terms(plain, terms)


def assert_exact(model, expected, fields=tuple(reference.STATISTICS), **options):
    totals = {name: each.sum(0) for name, each in expected.items()}
    reference.assert_results(model, {"grad": totals}, **options)
    reference.assert_first_order(model, expected, fields, **options)
