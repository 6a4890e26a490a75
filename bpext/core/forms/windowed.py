"""A convolution's gradients as products with its patches, which are copied tile by tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bpext.core.forms.base import Form
from bpext.core.forms.product import Product
from bpext.core.kernels import costs
from bpext.core.kernels.matmul import batched_matmul
from bpext.core.kernels.precision import wide_like
from bpext.core.kernels.slicing import ALL, ranges


class Windowed(Form):
    """A `Product` whose inputs overlap in memory, and are too many to copy all at once.

    Args:
        grads: [V, N, T, O].
        windows: [N, *positions, *kernel, C], a view of the input.
        kernel: The kernel's size along each axis.
        channels_last: A gradient is [O, *kernel, C], as it is made, and not [O, C, *kernel].
    """

    last_method = costs.BMM

    def __init__(
        self, grads: Tensor, windows: Tensor, kernel: Sequence[int], channels_last: bool
    ) -> None:
        self.grads, self.windows, self.kernel = grads, windows, kernel
        self.channels_last = channels_last
        columns, samples, self.positions, d_out = grads.shape
        self.made = (d_out, *kernel, windows.shape[-1])
        shape = self.made if channels_last else (d_out, windows.shape[-1], *kernel)
        super().__init__(columns, samples, shape, wide_like(grads))
        self.width = self.numel // d_out

    def product(self, samples: slice = ALL) -> Product:
        """Return the same gradients, channels last, with their patches copied."""
        patches = self.windows[samples].reshape(-1, self.positions, self.width)
        return Product(self.grads[:, samples], patches, shape=self.made)

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        chosen = range(self.samples)[samples]
        parts = [chosen[part] for part in ranges(len(chosen), self.tile_size()[0])]
        made = torch.cat([self.product(slice(p.start, p.stop)).block(column, ALL) for p in parts])
        return made if self.channels_last else made.movedim(-1, 2).contiguous()

    def tile_size(self) -> tuple[int, int]:
        return costs.product_tile(self.numel, self.like.device, self.positions * self.width)

    def tiles(self, at_once: int, rows: slice, outs: Sequence[Tensor]) -> Iterator[Tensor]:
        if at_once > self.tile_size()[0]:  # Too many patches: `block` copies them in parts.
            yield from super().tiles(at_once, rows, outs)
            return
        columns, places = [grads.split(at_once) for grads in self.grads.mT], iter(outs)
        for windows, *by_column in zip(self.windows.split(at_once), *columns):
            count = windows.shape[0]
            patches = windows.reshape(count, self.positions, self.width)
            for grads, out in zip(by_column, places):
                if self.channels_last:
                    yield batched_matmul(grads, patches, out.view(count, -1, self.width))
                else:
                    out.movedim(2, -1).copy_(batched_matmul(grads, patches).view(count, *self.made))
                    yield out

    def select(self, samples: Tensor) -> Form:
        grads, windows = self.grads[:, samples], self.windows[samples]
        return Windowed(grads, windows, self.kernel, self.channels_last)

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        total = self.product().weighted_sum(weights)
        return total if self.channels_last else total.movedim(-1, 1).contiguous()
