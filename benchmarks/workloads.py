"""Benchmark models, in float32, written so that as many peers as possible can run them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Workload = tuple[nn.Module, Tensor, Tensor]


def mlp(n: int = 256) -> Workload:
    model = nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    return model, torch.randn(n, 784), torch.randint(10, (n,))


def cnn(n: int = 128) -> Workload:
    """The three-convolution, three-dense CIFAR-10 network (3C3D)."""
    model = nn.Sequential(
        nn.Conv2d(3, 64, 5), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(64, 96, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(96, 128, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Flatten(),
        nn.Linear(1152, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10),
    )  # fmt: skip
    return model, torch.randn(n, 3, 32, 32), torch.randint(10, (n,))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.GroupNorm(8, after), nn.ReLU(),
            nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.GroupNorm(8, after),
        )  # fmt: skip
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


def resnet(n: int = 32) -> Workload:
    """ResNet-18 for CIFAR-10 at half width, with GroupNorm."""
    widths = [32, 32, 32, 64, 64, 128, 128, 256, 256]
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10),
    )  # fmt: skip
    return model, torch.randn(n, 3, 32, 32), torch.randint(10, (n,))


class Block(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.mlp = nn.Sequential(
            nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self, d: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(8192, d), nn.Embedding(128, d)
        self.blocks = nn.Sequential(*(Block(d) for _ in range(4)), nn.LayerNorm(d))
        self.head = nn.Linear(d, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)).mean(1))


def transformer(n: int = 16) -> Workload:
    return Encoder(256), torch.randint(8192, (n, 128)), torch.randint(10, (n,))


WORKLOADS = {build.__name__: build for build in (mlp, cnn, resnet, transformer)}


def tower(batch: int, depth: int) -> Workload:
    """Residual blocks on 16 x 16 images, for scaling the batch and the depth."""
    blocks = [Residual(32, 32) for _ in range(depth)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, *head)
    return model, torch.randn(batch, 3, 16, 16), torch.randint(10, (batch,))


def classifier(classes: int) -> Workload:
    """The ResNet with another number of classes, on a small batch."""
    model, x, y = resnet(4)
    model[-1] = nn.Linear(256, classes)
    return model, x[..., :16, :16].contiguous(), y


PROBLEMS: dict[str, Callable[[], Workload]] = WORKLOADS | {
    "tower": partial(tower, 32, 4),
    "tower, 10x batch": partial(tower, 320, 4),
    "tower, 10x depth": partial(tower, 32, 40),
    "small tower": partial(tower, 4, 1),
    "100 classes": partial(classifier, 100),
    "1000 classes": partial(classifier, 1000),
}
