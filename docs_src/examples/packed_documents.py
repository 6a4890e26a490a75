"""One gradient norm for each document of a packed batch."""

import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext.extensions import BatchL2Grad


class Decoder(nn.Module):
    def __init__(self, words=50, width=16):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.projection = nn.Linear(width, 3 * width)

    def forward(self, tokens, documents):
        h = self.table(tokens)
        mask = (documents[:, :, None] == documents[:, None]).tril()
        query, key, value = self.projection(h)[:, None].chunk(3, -1)
        return self.head(h + F.scaled_dot_product_attention(query, key, value, mask[:, None])[:, 0])


torch.manual_seed(0)
model = bpext.extend(Decoder())
documents = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2], [3, 3, 3, 3, 3, 4, 4, 4]])
tokens, targets = torch.randint(50, (2, *documents.shape))

with bpext.backpack(BatchL2Grad()):
    logits = bpext.mark_samples(model(tokens, documents), groups=documents)
    F.cross_entropy(logits.mT, targets, reduction="sum").backward()
norms = bpext.per_sample_norms(model)
print(norms)

# Each is the norm that the document has when it is alone in the batch.
for number, norm in enumerate(norms):
    own = documents == number
    logits = model(tokens[own][None], documents[own][None])[0]
    loss = F.cross_entropy(logits, targets[own], reduction="sum")
    grads = torch.autograd.grad(loss, list(model.parameters()))
    assert torch.isclose(norm, torch.cat([g.flatten() for g in grads]).norm(), rtol=1e-4)
