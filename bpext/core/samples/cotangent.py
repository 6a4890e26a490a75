"""A gradient at some tensor, together with the way to split it by sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpext.core.forms import Form, Product
from bpext.core.forms.ragged import Ragged
from bpext.core.kernels import costs, memory
from bpext.core.kernels.precision import widen
from bpext.core.kernels.runs import Runs
from bpext.core.samples.layout import Groups, Layout


class Cotangent(NamedTuple):
    """Columns of gradient at a tensor of shape S.

    With a layout, `tensor` is [V, *S] and each sample owns some slices of it. Without one the
    tensor is shared, and `tensor` is [V, N, *S]: a whole gradient for each sample.
    The layout may be `Groups` only for a rule that has asked `sample_axis` for them.
    """

    tensor: Tensor
    layout: Any

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape[2 if self.layout is None else 1 :]

    @property
    def samples(self) -> int:
        return self.tensor.shape[1] if self.layout is None else self.layout.samples

    def is_in_order(self) -> bool:
        """Tell whether the samples follow each other along axis 0, with equally many rows."""
        tensor, layout = self
        if layout is None or layout.axis or layout.owners:
            return False
        return bool(layout.samples * layout.inner == tensor.shape[1])

    def by_sample(self, axis: int = 0) -> Tensor:
        """Return [V, N, K, *other axes], where K counts a sample's slices along `axis`.

        A layout, if there is one, must lie on `axis`.
        """
        if self.layout is None:
            return self.tensor.movedim(axis + 2, 2)
        split = self.layout.by_sample(self.tensor, axis + 1)
        return split.movedim((axis + 1, axis + 2), (1, 2)) if axis else split

    def matching(self, values: Tensor, axis: int = 0) -> Tensor:
        """Arrange `values`, whose `axis` runs with ours, as [N, K, *other axes]."""
        if self.layout is None:
            values = values.movedim(axis, 0)
            return values.expand(self.samples, *values.shape)
        split = self.layout.by_sample(values, axis)
        return split.movedim((axis, axis + 1), (0, 1)) if axis else split

    def real(self, each: int = 1) -> Tensor | None:
        """Mark the slices of `by_sample` that are no padding, as [N, K * each]; `None` if all."""
        if self.layout is None or self.layout.owners is None:
            return None
        present = self.tensor.new_ones(len(self.layout.owners), dtype=torch.bool)
        return self.layout.by_sample(present, 0).repeat_interleave(each, 1)

    def product(self, inputs: Tensor, flipped: bool, axis: int = 0) -> Form:
        """Return the form of the weight that multiplied `inputs`. Both have rows along `axis`."""
        if (runs := self.uneven_runs()) is None:
            return Product(self.by_sample(axis), self.matching(inputs, axis), flipped)
        grads, inputs = (self.tensor.mT, inputs.T) if axis else (self.tensor, inputs)
        return Ragged((Product(grads[:, None], inputs[None], flipped), runs))

    def uneven_runs(self) -> Runs | None:
        """Return the layout's runs, if `by_sample` would have to pad."""
        runs = None if self.layout is None or self.layout.owners is None else self.layout.runs()
        return None if runs is None or runs.is_even else runs

    def times(self, factor: Tensor | float) -> Cotangent:
        return Cotangent(widen(self.tensor) * factor, self.layout)

    def summed_to(self, shape: Sequence[int]) -> Tensor:
        """Return each sample's gradient [V, N, *shape] of a tensor that was broadcast to ours.

        A small one may wait in a queue, and so is in fresh memory. A large one, like the factors
        of a product, may be a view of autograd's gradient.
        """
        tensor, layout = self
        columns, *full = tensor.shape if layout else (tensor.shape[0], *tensor.shape[2:])
        dtype = torch.float32 if tensor.element_size() < 4 else None
        if layout and layout.owners and (sums := self._summed_by_owner(shape)) is not None:
            return sums
        kept = len(full) - len(shape)
        if kept > 0 and full[kept:] == list(shape) and self.is_in_order():
            rows = layout.inner * math.prod(full[1:kept])  # Only leading axes are summed.
            if rows != 1:
                return tensor.reshape(columns, layout.samples, rows, *shape).sum(2, dtype=dtype)
            own = widen(tensor).reshape(columns, layout.samples, *shape)
            return own.clone() if costs.is_small(own.numel(), own.device) else own
        aligned = (1,) * (len(full) - len(shape)) + tuple(shape)
        lead = tensor.ndim - len(full)
        axes = [
            lead + axis
            for axis, size in enumerate(full)
            if aligned[axis] != size and (layout is None or axis != layout.axis)
        ]
        tensor = tensor.sum(axes, keepdim=True, dtype=dtype) if axes else widen(tensor)
        if layout is not None and aligned[layout.axis] == 1:
            tensor = Cotangent(tensor, layout).by_sample(layout.axis).sum(2)
        elif layout is not None:
            tensor = Cotangent(tensor, layout).unpacked()
        elif tensor is self.tensor:
            tensor = tensor.clone()
        return tensor.reshape(columns, self.samples, *shape)

    def _summed_by_owner(self, shape: Sequence[int]) -> Tensor | None:
        """Add up scattered rows for `summed_to`, without any padding."""
        (tensor, layout), full = self, self.shape
        aligned = (1,) * (len(full) - len(shape)) + tuple(shape)
        lead, size = layout.axis + 1, (len(tensor), self.samples)
        if math.prod(aligned[:lead]) != 1 or not tensor.numel():
            if type(layout) is not Groups:
                return None
            return widen(self.unpacked()).sum_to_size(*size, *aligned).reshape(*size, *shape)
        tensor = widen(tensor).sum_to_size(size[0], *full[:lead], *aligned[lead:])
        owners = layout.owner_tensor(full[:lead], tensor.device).expand(full[:lead]).flatten()
        rows = tensor.reshape(size[0], len(owners), -1).transpose(0, 1)
        sums = rows.new_zeros(size[1] + 1, *rows.shape[1:]).index_add_(0, owners + 1, rows)
        return sums[1:].transpose(0, 1).reshape(*size, *shape)

    def unpacked(self) -> Tensor:
        """Return [V, N, *S]: for each sample the gradient with all other slices zeroed."""
        return self.tensor if self.layout is None else separated(self.tensor, self.layout)

    def only(self, sample: int) -> Tensor:
        """Return [V, *S]: the gradient of one sample."""
        if self.layout is None:
            return self.tensor[:, sample]
        mine = self.layout.owner_tensor(self.shape, self.tensor.device) == sample
        return torch.where(mine, self.tensor, 0)


def separated(tensor: Tensor, layout: Layout | Groups) -> Tensor:
    """Turn columns [V, *S] into [V, N, *S], each with the numbers of one sample alone."""
    shape, size = tensor.shape[1:], layout.samples * tensor.numel() * tensor.element_size()
    memory.require(size, tensor.device, f"Separating the samples in {list(shape)}")
    samples = torch.arange(layout.samples, device=tensor.device).view(-1, *[1] * len(shape))
    return torch.where(layout.owner_tensor(shape, tensor.device) == samples, tensor[:, None], 0)
