"""Backpropagate a diagonal of the Hessian through GPT-2, in the manner of HesScale.

Each operation passes on the diagonal as if the Hessian at its output had no other entries
(Elsayed et al., 2024). Three short rules cover the model, and sums and reshapes need none.
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from bpext import backpack, extend
from bpext.extensions import DiagGGNMC, OperationExtension


class HesScale(OperationExtension):
    quantity_layout = "entries"

    def __init__(self):
        super().__init__(savefield="hesscale")

    def at_loss(self, loss):
        return loss.hessian_diagonal()

    def linear(self, op, diagonal):
        return op.pull_squared(diagonal)

    def elementwise(self, op, diagonal):
        # Like a Gauss-Newton matrix, the result is to stay positive.
        return op.pull_squared(diagonal) + op.curvature().relu()

    def other(self, op, diagonal):
        """For norms and attention, random signs estimate the same product."""
        signs = torch.randn(8, *diagonal.shape).sign()
        return op.pull(signs * diagonal.sqrt()).square().mean(0)


torch.manual_seed(0)
config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=100, bos_token_id=0, eos_token_id=0)
model, tokens = extend(GPT2LMHeadModel(config).eval()), torch.randint(100, (8, 16))
with backpack(HesScale(), DiagGGNMC(32)):
    model(tokens, labels=tokens).loss.backward()

pairs = [(p.hesscale.flatten(), p.diag_ggn_mc.flatten()) for p in model.parameters()]
ranks = torch.stack([torch.cat(parts).argsort().argsort() for parts in zip(*pairs)])
correlation = torch.corrcoef(ranks.double())[0, 1]
print(f"rank correlation with the Gauss-Newton diagonal: {correlation:.2f}")

assert correlation > 0.8
