"""Models from other libraries at their usual widths, with fewer layers so that a run is short."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

#: A model, and the batches that its steps take in turn.
Problem = tuple[nn.Module, list[tuple[Tensor, Tensor]]]
BATCH = 8
LENGTHS = (128, 97, 120, 104, 111)


class Logits(nn.Module):
    def __init__(self, inner: nn.Module, read: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.inner, self.read = inner, read

    def forward(self, x: Tensor) -> Tensor:
        return self.read(self.inner(x))


def gpt2() -> Problem:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, use_cache=False))
    tokens = [torch.randint(50257, (BATCH, length)) for length in LENGTHS]
    return Logits(model, lambda out: out.logits.flatten(0, 1)), [(x, x.flatten()) for x in tokens]


def bert() -> Problem:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(num_hidden_layers=2))
    batches = [(torch.randint(30522, (BATCH, n)), torch.randint(2, (BATCH,))) for n in LENGTHS]
    return Logits(model, lambda out: out.logits), batches


def vit() -> Problem:
    from timm.models import VisionTransformer

    model = VisionTransformer(embed_dim=384, depth=3, num_heads=6)
    return model, [(torch.randn(BATCH, 3, 224, 224), torch.randint(1000, (BATCH,)))]


def _sequences(body: nn.Module, read: Callable[[Any], Tensor], batch: int) -> Problem:
    batches = [(torch.randn(batch, n, 512), torch.randint(10, (batch,))) for n in LENGTHS]
    return nn.Sequential(Logits(body, read), nn.Linear(512, 10)), batches


def encoder() -> Problem:
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return _sequences(nn.TransformerEncoder(layer, 2), lambda out: out.mean(1), BATCH)


def lstm() -> Problem:
    return _sequences(nn.LSTM(512, 512, 2, batch_first=True), lambda out: out[0][:, -1], 16)


LIBRARY_MODELS = {build.__name__: build for build in (gpt2, bert, vit, encoder, lstm)}
