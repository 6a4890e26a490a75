"""See what the operators do not show: sizes and values that Python reads, losses, and hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.torch_api import has_memory, tensors_in
from bpext.privacy import knowledge, numbers, packed
from bpext.privacy.following import Follower, escape, refuse_record
from bpext.privacy.knowledge import UNSCALED, Known, Piece, refuse
from bpext.privacy.numbers import Size
from bpext.privacy.outcomes import BY_LENGTHS, BY_SIZE

Keywords = dict[str, Any]
_CLASS_LOSSES = F.cross_entropy, F.nll_loss
_LOSSES = [getattr(F, name) for name in dir(F) if name.endswith("_loss") and name != "ctc_loss"]
_LOSSES += [F.cross_entropy, F.kl_div, F.binary_cross_entropy, F.binary_cross_entropy_with_logits]
_COUNTS = Tensor.numel, Tensor.nelement, torch.numel
_SIZES = *_COUNTS, Tensor.__len__, Tensor.size, Tensor.shape.__get__  # type: ignore[attr-defined]
#: What these return tells the lengths too.
_TELLING_SIZES = (
    *(Tensor.unbind, torch.unbind, Tensor.split, torch.split, Tensor.stride),
    *(Tensor.untyped_storage, Tensor.nbytes.__get__),  # type: ignore[attr-defined]
)
#: The modules that lie between a call of a function and its handler here.
_PASSING_ON = "bpext.privacy.", "bpext.core.torch_api.modes", "torch.overrides", "torch._tensor"
_EXPORTS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr
#: `torch.Tensor([x, y])` calls these with the operators out of sight.
_CASTS = Tensor.__float__, Tensor.__index__
_OF_GRADIENT = "it reads the gradient of a batch"
_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class Functions:
    """Sees the calls of PyTorch's Python interface, and stands in for a few."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.handlers: dict[Any, Callable[[Any, Any, Keywords], Any]] = {
            **dict.fromkeys(_LOSSES, self._loss),
            **dict.fromkeys(_SIZES, self._size),
            **dict.fromkeys(_TELLING_SIZES, self._telling_size),
            **dict.fromkeys([*_EXPORTS, *_CASTS], self._export),
            **dict.fromkeys([Tensor.__repr__, Tensor.__format__], self._text),
            **dict.fromkeys(_CONSTRUCTORS, self._constant),
            **dict.fromkeys([packed.UNPACK, *packed.LAYERS], self._on_packed),
            packed.PACK: self._pack,
            packed.PAD: self._pad,
            F.one_hot: self._one_hot,
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
            Tensor.grad.__get__: self._retained,  # type: ignore[union-attr]
            Tensor.register_hook: self._hook,
            torch.autograd.grad: self._gradient,
        }

    @contextmanager
    def hidden(self) -> Iterator[None]:
        was_hidden, self.follower.is_hidden = self.follower.is_hidden, True
        try:
            yield
        finally:
            self.follower.is_hidden = was_hidden

    def read(self, x: Any) -> Known | None:
        with self.hidden():
            return knowledge.read(x) if isinstance(x, Tensor) else None

    def _size(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        result, x = function(*args, **kwargs), args[0]
        if not (frame := _caller()) or not (known := self.read(x)) or known.is_total:
            return result
        self._note_length(known, result)
        counting = range(min(x.ndim, 1)) if known.owners is None else known.owners.axes
        is_even = known.owners is not None and known.owners.is_even(known.piece.size)
        kind = Size.EXAMPLES if is_even else Size.UNEVEN
        if function in _COUNTS:
            numbers.note_size(known.piece, frame, result, kind if counting else Size.OTHER)
            return result
        asked = 0 if function is Tensor.__len__ else next(iter((*args[1:], *kwargs.values())), None)
        for axis in range(x.ndim) if asked is None else [asked % x.ndim]:
            own = kind if axis in counting else Size.OTHER
            numbers.note_size(known.piece, frame, x.shape[axis], own)
        return result

    def _note_length(self, known: Known, length: Any) -> None:
        """Notice that the examples' lengths are read in a row, as to pad them to the longest."""
        if known.owners is None or known.owners.axes or known.piece.run.padding_is_masked:
            return
        earlier, self.follower.measured = self.follower.measured, (known.owners.present, length)
        if earlier and earlier[0] != known.owners.present and earlier[1] != length:
            escape(known.piece, BY_LENGTHS)

    def _pad(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        for x in args[0]:
            if known := self.read(x):
                self._note_length(known, len(x))
        return function(*args, **kwargs)

    def _telling_size(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        # A `for` over a tensor arrives as PyTorch's own call of `unbind`.
        if (function is Tensor.unbind or _caller()) and (known := self.read(args[0])):
            known.piece.shows_size = True
        return function(*args, **kwargs)

    def _export(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        if _caller() and (known := self.read(args[0])):
            escape(known.piece, f"`{function.__name__}`", function is not Tensor.data_ptr)
        return function(*args, **kwargs)

    def _text(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        with self.hidden():
            return function(*args, **kwargs)

    def _constant(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        """Follow the batch's size, and values in a list, into a tensor that is made of them."""
        lists = [x for x in (*args, *kwargs.values()) if isinstance(x, (list, tuple))]
        for known in filter(None, map(self.read, tensors_in(lists))):
            escape(known.piece, f"`{function.__name__}` of a list", is_logged=True)
        result, piece = function(*args, **kwargs), self.follower.piece()
        value: Any = args[-1] if args else None
        is_number = type(value) in (int, float) and 0 < abs(value) < torch.inf and value != 1
        if piece and is_number and 0 not in numbers.powers_of(piece, value):
            with self.hidden():
                knowledge.write(result, Known(piece, cause=f"a tensor of a number {BY_SIZE}"))
        return result

    def _one_hot(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        """Given the number of classes, it reads the labels only to check their range."""
        labels, classes = (*args, *kwargs.values(), -1)[:2]
        known = self.read(labels)
        if known is None or not isinstance(classes, int) or classes < 0:
            return function(*args, **kwargs)
        with self.hidden():
            result = function(*args, **kwargs)
            owners = known.owners and knowledge.interned(known.owners.ids[..., None])
            knowledge.write(result, known._replace(owners=owners))
        return result

    def _pack(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        """Leave `batch_sizes` public. PyTorch reads it only to find each sequence's rows."""
        rows, batch_sizes = function(*args, **kwargs)
        if known := self.read(args[0]):
            known.piece.packed_length = args[0].shape[int(args[2])]
            knowledge.note_public(batch_sizes, random=False)
        return rows, batch_sizes

    def _on_packed(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
        if not is_packed or not any(map(self.read, tensors_in(args))):
            return function(*args, **kwargs)
        with self.hidden():
            outputs = function(*args, **kwargs)
            packed.follow(function, args, outputs)
        return outputs

    def _set_data(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        if known := self.read(args[1]):
            refuse_record(known.piece.state_names.get(id(args[0].untyped_storage())))
        return function(*args, **kwargs)

    def _hook(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        if not _caller() or not (known := self.read(args[0])):
            return function(*args, **kwargs)
        hook, mark = (*args, *kwargs.values())[1], knowledge.lasting(known.piece, _OF_GRADIENT)

        def only_reading(grad: Tensor | None) -> None:
            if grad is None:  # An output that the loss does not use.
                return
            shown = self._marked(grad.clone(), mark)
            changed = hook(shown)
            with self.hidden():
                is_intact = shown.allclose(grad, 0, 0, equal_nan=True)
            if not is_intact or (changed is not None and changed is not shown):
                cause = "A hook changes the gradient of the batch, which cannot be followed"
                refuse(cause, "Let it only read, or put the change into `forward`.")

        return function(args[0], only_reading)

    def _retained(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        grad = function(*args, **kwargs)
        if grad is None or not (known := self.read(args[0])):
            return grad
        return self._marked(grad, knowledge.lasting(known.piece, _OF_GRADIENT))

    def _marked(self, grad: Tensor, mark: Known) -> Tensor:
        """Count a gradient that an unseen pass has made as a mixture."""
        with self.hidden():
            if has_memory(grad) and not knowledge.is_private(grad):
                knowledge.write(grad, mark)
        return grad

    def _gradient(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        """The gradient of a mean holds 1 / N, which no operand shows."""
        for known in map(self.read, args[0] if isinstance(args[0], tuple) else args[:1]):
            if known and (known.cause or 0 not in known.powers):
                escape(known.piece, "`autograd.grad` of a mean or a mixture, in place of a sum,")
        return function(*args, **kwargs)

    def _loss(self, function: Any, args: Any, kwargs: Keywords) -> Any:
        """Compute each term first, and reduce afterwards, so that the terms have owners."""
        reduction = kwargs.get("reduction", "none")
        is_plain = kwargs.get("size_average") is None and kwargs.get("reduce") is None
        if not is_plain or not any(map(self.read, args)):
            return function(*args, **kwargs)
        if (piece := self.follower.piece()) and piece.is_logged:
            piece.is_logged = not self._takes_outside_numbers(args, kwargs)
        self.follower.is_in_loss = True
        try:
            each = function(*args, **kwargs | {"reduction": "none"})
            if reduction in ("none", "sum"):
                return each if reduction == "none" else each.sum()
            if reduction == "batchmean":
                return each.reshape(len(each), -1).sum(1).mean() if each.ndim else each
            has_classes = function in _CLASS_LOSSES and not args[1].is_floating_point()
            if kwargs.get("weight") is not None and (
                has_classes or function in (F.mse_loss, F.l1_loss)
            ):
                return self._weighted_mean(function, args, kwargs)
            return self._own_means(each, args[1], kwargs) if has_classes else each.mean()
        finally:
            self.follower.is_in_loss = False

    def _takes_outside_numbers(self, args: Any, kwargs: Keywords) -> bool:
        """Tell whether a loss has weights, targets or a width that may be made of logged values."""
        has_width = any(kwargs.get(name, 0) not in (0, 1) for name in ("delta", "beta", "margin"))
        return has_width or not all(map(self.read, tensors_in([*args, *kwargs.values()])))

    def _weighted_mean(self, function: Any, args: Any, kwargs: Keywords) -> Tensor:
        result: Tensor = function(*args, **kwargs)
        cause = (
            f"`{function.__name__}` divides by the sum of the batch's weights. Take "
            '`reduction="none"` and then `.mean()`, since its divisor mixes the examples'
        )
        with self.hidden():
            if known := knowledge.read(result):
                knowledge.write(result, Known(known.piece, cause=cause))
        return result

    def _own_means(self, each: Tensor, labels: Tensor, kwargs: Keywords) -> Tensor:
        """Average each example over its own labels, as a call on it alone would, and then all."""
        counted, known = labels != kwargs["ignore_index"], self.read(each)
        if known is None or known.owners is None:
            return each.sum() / counted.sum()
        piece: Piece = known.piece
        if len(known.owners.present) < piece.size and not known.is_routed:
            return each.sum() / counted.sum()
        with self.hidden():
            owners = known.owners.ids.to(each.device, torch.long).expand(each.shape)
            counts = owners.new_zeros(piece.size + 1)
            counts.scatter_add_(0, owners.flatten(), counted.flatten().long())
            dtype = torch.promote_types(each.dtype, torch.float32)
            shares = 1 / (counts.clamp(min=1) * piece.size).to(dtype)[owners]
            powers = frozenset([-1.0]) if piece.size > 1 else UNSCALED
            knowledge.write(shares, known._replace(powers=powers))
        return (each * shares).sum().to(each.dtype)


def _caller() -> FrameType | None:
    """Return the frame that has called the function, unless it is PyTorch's own or ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        frame = frame.f_back
    return None if frame.f_globals.get("__name__", "").startswith(("torch.", "bpext.")) else frame
