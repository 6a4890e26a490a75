"""Gradients of a convolution's kernel: a Product over patches, made only where that pays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.forms.base import LayerForm, stack
from bpext.core.forms.product import PLAIN, Product
from bpext.core.forms.statistics import summarize, with_lost_norms
from bpext.core.kernels import costs, fused, grams
from bpext.core.kernels.matmul import add_up
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.precision import alike, scaled, wide_like, widen
from bpext.core.kernels.slicing import ALL, Axis, slices

#: The methods beside the fused kernel. The first is followed by what is done with the patches.
PATCHES, GROUPED = "patches, ", "grouped convolution"
_DENSE = frozenset({Need.DENSE})


@dataclass(frozen=True)
class Geometry:
    """The options of `aten.convolution`, with one entry for each spatial axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def input_gradient(self, grads: Tensor, shape: Sequence[int], weight: Tensor) -> Tensor:
        """Pull `grads` back to an input of `shape`, whose values do not matter."""
        return self._backward(grads, grads.new_empty(shape), weight, self.groups, 0)

    def output(self, inputs: Tensor, weight: Tensor) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.transposed, self.output_padding
        return torch.convolution(inputs, weight, None, *options, self.groups)

    def weight_gradient(
        self, grads: Tensor, inputs: Tensor, shape: Sequence[int], copies: int = 1
    ) -> Tensor:
        """Return the gradients of `copies` kernels of `shape`, whose channels lie side by side."""
        weight = grads.new_empty(copies * shape[0], *shape[1:])
        if 1 in inputs.shape[2:] or 1 in grads.shape[2:]:
            # Their strides could pass for channels last, which the float64 kernel then trips over.
            grads, inputs = (x.flatten().view(x.shape) for x in (grads, inputs))
        return self._backward(grads, inputs, weight, copies * self.groups, 1)

    def _backward(
        self, grads: Tensor, inputs: Tensor, weight: Tensor, groups: int, wanted: int
    ) -> Tensor:
        options = self.stride, self.padding, self.dilation, self.transposed, self.output_padding
        mask = [index == wanted for index in range(3)]
        backward = torch.ops.aten.convolution_backward.default
        return backward(grads, inputs, weight, None, *options, groups, mask)[wanted]


class Convolution(LayerForm):
    """A kernel's gradients, from grads [V, N, K, O, *space] and inputs [N, K, C, *space].

    K counts the images of one sample: it exceeds one where frames or views were folded into
    the batch.
    """

    def __init__(
        self,
        grads: Tensor,
        inputs: Tensor,
        shape: Sequence[int],
        geometry: Geometry,
        real: Tensor | None = None,
    ) -> None:
        self.real = real
        self.grads, self.inputs = alike(grads, inputs)
        self.geometry = geometry
        columns, samples, images, _, *space = grads.shape
        self.positions = images * math.prod(space)
        super().__init__(columns, samples, shape, wide_like(self.grads))

    def block(
        self, column: int, samples: slice, rows: slice = ALL, out: Tensor | None = None
    ) -> Tensor:
        grads, inputs = self.grads[column, samples], self.inputs[samples]
        if self._copies_patches() and not torch.is_grad_enabled():
            at_once = self.tile_size()[0]
            parts = map(self._product, grads[None].split(at_once, 1), inputs.split(at_once))
            blocks = [part.block(0, ALL) for part in parts]
            return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
        if not costs.may_round(grads.dtype, self.positions * self.numel):
            grads, inputs = widen(grads), widen(inputs)
        return widen(self._by_sample(grads, inputs))

    def tiles(self, at_once: int, rows: slice, outs: Sequence[Tensor]) -> Iterator[Tensor]:
        if not self._copies_patches() or at_once > self.tile_size()[0]:
            yield from super().tiles(at_once, rows, outs)
            return
        places = iter(outs)
        for grads, inputs in zip(self.grads.split(at_once, 1), self.inputs.split(at_once)):
            product = self._product(grads, inputs)  # All columns share its patches.
            for column, out in zip(range(self.columns), places):
                yield product.block(column, ALL, out=out)

    def explicit(self) -> Tensor:
        if self._fuses(_DENSE) and (found := self._fused(_DENSE)) is not None:
            return found[Need.DENSE]
        if self._is_pointwise():
            return self._product(self.grads, self.inputs).explicit()
        inputs = widen(self.inputs)
        return stack([self._by_sample(grads, inputs) for grads in widen(self.grads).unbind()])

    def _by_sample(self, grads: Tensor, inputs: Tensor) -> Tensor:
        """Call the library's own kernel, with one group for each sample to keep them apart."""
        count = inputs.shape[0]
        if not (count and self.positions and self.numel):
            return grads.new_zeros(count, *self.shape)
        grads, inputs = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (grads, inputs))
        kernels = self.geometry.weight_gradient(grads, inputs, self.shape, count)
        return kernels.reshape(count, *self.shape)

    def with_factors(self, grads: Tensor, inputs: Tensor, real: Tensor | None = None) -> LayerForm:
        return Convolution(grads, inputs, self.shape, self.geometry, real)

    def _may_round(self) -> bool:
        return costs.may_round(self.grads.dtype, self.samples * self.positions * self.numel)

    def weighted_sum(self, weights: Tensor | None = None) -> Tensor:
        narrow = self._may_round()
        parts = [ALL]
        if self.grads.dtype is not self.like.dtype and not narrow and self.samples:
            each = (self.grads.numel() + self.inputs.numel()) // self.samples
            parts = slices(self.samples, 4 * costs.block_numbers(self.like.device) // max(each, 1))
        total = add_up(widen(self._sum_of(part, weights, narrow)) for part in parts)
        return total.contiguous()  # The kernel follows a channels-last input.

    def sum_as_made(self, weights: Tensor) -> Tensor:
        return self._sum_of(ALL, weights, True) if self._may_round() else self.weighted_sum(weights)

    def _sum_of(self, samples: slice, weights: Tensor | None, narrow: bool) -> Tensor:
        grads, inputs = self.grads[0, samples], self.inputs[samples]
        if weights is not None and grads.numel() < inputs.numel():
            grads = scaled(grads, weights[samples], narrow)
        elif weights is not None:
            inputs = scaled(inputs, weights[samples], narrow)
        grads, inputs = ((x if narrow else widen(x)).flatten(0, 1) for x in (grads, inputs))
        return self.geometry.weight_gradient(grads, inputs, self.shape)

    def dots_with(self, queries: Tensor) -> Tensor:
        positions = self.layer().positions
        if not costs.queries_go_through_layer(positions, len(queries), self.grads):
            return super().dots_with(queries)
        found = []
        for grads, inputs in self._wide_parts():
            moved = (self.geometry.output(inputs.flatten(0, 1), query) for query in queries)
            dots = [(x.unflatten(0, grads.shape[:2]) * grads).flatten(1).sum(1) for x in moved]
            found.append(torch.stack(dots, 1))
        return torch.cat(found)

    def projected(self, left: Tensor, right: Tensor) -> Tensor:
        geometry = self.geometry
        if len(left) != self.shape[0] or geometry.groups != 1 or not self.positions:
            return super().projected(left, right)
        kernels, found = right.T.to(self.like).reshape(-1, *self.shape[1:]), []
        direct = replace(geometry, transposed=False, output_padding=[0] * len(geometry.stride))
        for grads, inputs in self._wide_parts():
            rows, images = (inputs, grads) if geometry.transposed else (grads, inputs)
            columns = direct.output(images.flatten(0, 1), kernels)
            # `output_padding` can make room for a window that no input has.
            columns = columns[(ALL, ALL, *map(slice, rows.shape[3:]))]
            by_image = columns.flatten(2) @ rows.flatten(0, 1).flatten(2).mT
            found.append(by_image.unflatten(0, rows.shape[:2]).sum(1) @ left.to(self.like))
        return torch.cat(found).mT

    def _wide_parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the first column's gradients and the inputs, a few blocks' worth at a time."""
        each = self.grads[0, 0].numel() + self.inputs[0].numel()
        for part in slices(self.samples, 4 * costs.block_numbers(self.like.device) // each):
            yield widen(self.grads[0, part]), widen(self.inputs[part])

    def tile_size(self) -> tuple[int, int]:
        device = self.like.device
        if self._copies_patches():
            patches = self.positions * self.numel // self.shape[0]
            return costs.product_tile(self.numel, device, patches)
        factors = self.grads[0].numel() + self.inputs.numel()
        at_once = costs.convolution_tile(self.numel, factors // max(self.samples, 1), device)
        return at_once, costs.block_numbers(device)

    def layer(self) -> costs.Layer:
        """Describe a transposed convolution as a direct one with inputs and gradients swapped."""
        height, channels = self.shape[:2]
        positions, taps = self.positions, math.prod(self.shape[2:])
        if self.geometry.transposed:
            positions = self._pixels()
        return costs.Layer(self.columns, self.samples, positions, height, channels, taps, True)

    def is_worth_expanding(self) -> bool:
        return costs.explicit_is_worth_keeping(self.layer(), self.grads, self.inputs)

    def _fuses(self, needs: Set[Need]) -> bool:
        if self.geometry.groups != 1 or not fused.takes(self.grads):
            return False
        grads, inputs = self.grads, self.inputs
        if max(self._pixels(), self.positions) >= fused.MOST_COUNTED:
            return False
        copied = sum(x.numel() for x, axis in [(grads, 3), (inputs, 2)] if x.stride(axis) != 1)
        return fused.choose(self.layer(), needs, grads, copied) == costs.FUSED

    def _axes(self) -> list[Axis]:
        geometry, spaces = self.geometry, (self.grads.shape[4:], self.inputs.shape[3:])
        sizes = *(spaces[::-1] if geometry.transposed else spaces), self.shape[2:]
        options = geometry.stride, geometry.dilation, geometry.padding
        return [Axis(*numbers) for numbers in zip(*sizes, *options)]

    def _fused(self, needs: Set[Need]) -> Summary | None:
        grads, inputs = self.grads.movedim(3, -1), self.inputs.movedim(2, -1)[None]
        left, right = (inputs, grads) if self.geometry.transposed else (grads, inputs)
        return fused.reduce_product(self.layer(), needs, left, right, self.shape, self._axes())

    def _gram_norms(self) -> Tensor:
        grads, pixels = self.grads_by_position()[0], self.inputs.movedim(2, -1).flatten(1, -2)
        return with_lost_norms(self, *grams.squared_norms(grads, pixels, axes=self._axes()))

    def _pixels(self) -> int:
        return self.inputs.shape[1] * math.prod(self.inputs.shape[3:])

    def _is_plain(self) -> bool:
        return not self.geometry.transposed and self.geometry.groups == 1 and self.positions > 0

    def _is_pointwise(self) -> bool:
        return self.numel == self.shape[0] * self.shape[1] > 0 and self._is_plain()

    def _copies_patches(self) -> bool:
        """Tell whether explicit gradients are best made as products with the patches."""
        if not (self._is_plain() and self.numel):
            return False
        d_out, device = self.shape[0], self.like.device
        return costs.patches_are_cheaper(self.positions, self.numel // d_out, d_out, device)

    def _product(self, grads: Tensor, inputs: Tensor) -> Product:
        """Return the form of these factors, with the patches copied."""
        return Product(_by_position(grads), self.patches(inputs), shape=self.shape)

    def method(self, needs: Set[Need]) -> str:
        route = self._route(needs)
        return route + self._whole_product().method(needs) if route == PATCHES else route

    def _route(self, needs: Set[Need]) -> str:
        if needs <= {Need.TOTAL}:
            return PLAIN
        if self._fuses(needs):
            return costs.FUSED
        if (
            needs - {Need.TOTAL} == {Need.SQUARED_NORMS}
            and self._is_plain()
            and not self._is_pointwise()
            and costs.may_look_at_values(self.like.device)
            and costs.pixel_gram_is_cheaper(self.layer(), self._pixels())
        ):
            return costs.GRAM
        if not self._copies_patches():
            return GROUPED
        if self._is_pointwise() or costs.all_patches_at_once(self.positions, self.shape[0]):
            return PATCHES
        # Autograd would keep every tile's patches.
        return GROUPED if torch.is_grad_enabled() else PATCHES + costs.BMM

    def shortcuts(self, needs: Set[Need]) -> Summary:
        route = self.last_method = self._route(needs)
        if route == costs.FUSED:
            return self._fused(needs) or self.shortcuts(needs)
        if route != PATCHES:
            return {Need.SQUARED_NORMS: self._gram_norms()} if route == costs.GRAM else {}
        form = self._whole_product()
        if self.grads.is_cuda and form.method(needs) == costs.GRAM:
            needs = needs - {Need.TOTAL}  # cuDNN takes the factors as they lie.
        found = summarize(form, needs)
        self.last_method += form.last_method
        return found

    def _whole_product(self) -> Product:
        """Copy all patches. A small feature map's rows are too short for a CPU to copy in runs."""
        count, images, channels, *space = self.inputs.shape
        if images != 1 or self._is_pointwise() or not self.inputs.is_cpu:
            return self._product(self.grads, self.inputs)
        # The patches of an image of numbers say where each entry comes from; 0 is the padding.
        area = math.prod(space)
        numbers = torch.arange(1, area + 1, device="cpu").view(1, 1, 1, *space)
        places = self.patches(numbers)[0].T.reshape(1, -1)
        planes = F.pad(self.inputs.reshape(count * channels, area), [1, 0])
        patches = planes.gather(1, places.expand(len(planes), -1)).view(count, -1, self.positions)
        return Product(self.grads_by_position(), patches.mT, shape=self.shape)

    def grads_by_position(self) -> Tensor:
        """Return the output gradients as [V, N, T, O]."""
        return _by_position(self.grads)

    def patches(self, images: Tensor, innermost: str = "positions") -> Tensor:
        """Copy what feeds each output position from `images` [N, K, C, *space], as [N, T, I].

        Copying is fast along what is `innermost` in memory: "positions" or "samples".
        """
        count, spatial = images.shape[0], len(self.shape) - 2
        windows = self._windows(images, innermost)
        width = images.shape[2] * math.prod(self.shape[2:])
        space = list(range(2, 2 + spatial))
        by_image = windows.movedim(space, list(range(-spatial, 0))).unflatten(0, (count, -1))
        by_feature = by_image.movedim(1, 2 + spatial)
        if innermost == "samples":
            return by_feature.movedim(0, -1).reshape(width, self.positions, count).permute(2, 1, 0)
        return by_feature.reshape(count, width, self.positions).mT

    def _windows(self, images: Tensor, innermost: str) -> Tensor:
        """View the patches as [N * K, C, *positions, *kernel]."""
        kernel = self.shape[2:]
        images, stride, pads = self._as_direct_convolution(images.flatten(0, 1))
        if innermost == "samples":
            windows = _padded(images.movedim(0, -1), [*pads, (0, 0)]).contiguous().movedim(-1, 0)
        else:
            windows = _padded(images, pads)
        for axis, (size, step, gap) in enumerate(zip(kernel, stride, self.geometry.dilation)):
            windows = windows.unfold(2 + axis, gap * (size - 1) + 1, step)
            windows = windows[..., ::gap] if gap > 1 else windows
        return windows.flip(list(range(-len(kernel), 0))) if self.geometry.transposed else windows

    def _as_direct_convolution(
        self, images: Tensor
    ) -> tuple[Tensor, Sequence[int], list[tuple[int, int]]]:
        """Return images, stride and padding; a transposed convolution spreads its input out."""
        geometry = self.geometry
        if not geometry.transposed:
            return images, geometry.stride, [(pad, pad) for pad in geometry.padding]
        space = [(size - 1) * step + 1 for size, step in zip(images.shape[2:], geometry.stride)]
        spread = images.new_zeros(*images.shape[:2], *space)
        spread[(ALL, ALL, *(slice(None, None, step) for step in geometry.stride))] = images
        options = zip(self.shape[2:], geometry.dilation, geometry.padding, geometry.output_padding)
        pads = [(d * (k - 1) - p, d * (k - 1) - p + extra) for k, d, p, extra in options]
        return spread, [1] * len(space), pads


def _padded(images: Tensor, pads: list[tuple[int, int]]) -> Tensor:
    """Pad the last axes with zeros."""
    flat_pads = [pad for pair in reversed(pads) for pad in pair]
    return F.pad(images, flat_pads) if any(flat_pads) else images


def _by_position(grads: Tensor) -> Tensor:
    return grads.movedim(3, -1).flatten(2, -2)
