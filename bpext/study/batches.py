"""Read a data set's batches, whatever their format, and show the progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.recording.records import tensors_in
from bpext.errors import UsageError

#: A run that ends within so many seconds shows no bar.
BAR_DELAY = 1.0
_CONVOLUTION = nn.modules.conv._ConvNd


def pairs(
    batches: Iterable[Any],
    unpack: Callable[[Any], Any] | None,
    device: torch.device | None,
    needs_targets: bool,
) -> Iterator[tuple[Any, Any]]:
    """Yield (inputs, targets) of each batch that is not empty, moving bare tensors to `device`."""
    for batch in batches:
        pair = batch if unpack is None else unpack(batch)
        if unpack is None and isinstance(batch, Mapping):
            key = "labels" if "labels" in batch else "label"
            if key in batch or not needs_targets:
                moved = {name: _moved(x, device) for name, x in batch.items()}
                pair = moved, moved.pop(key, None)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            length = f" of length {len(pair)}" if isinstance(pair, tuple | list) else ""
            raise UsageError(
                f"Each batch must be a pair (inputs, targets) or a mapping with `labels`, but one "
                f"is a {type(pair).__name__}{length}. Pass `unpack`, a function from your batch to "
                "that pair. Its targets may be None if the loss reads none."
            )
        tensors = list(tensors_in(pair))
        if not tensors or any(tensor.numel() for tensor in tensors):
            inputs, targets = (_moved(x, device) for x in pair)
            yield inputs, targets


def _moved(value: Any, device: torch.device | None) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def require_batch(inputs: Any, samples: int) -> None:
    """Refuse one sample's features. A Linear takes them, and its outputs would count as samples."""
    is_vector = isinstance(inputs, Tensor) and inputs.ndim == 1 and inputs.is_floating_point()
    if is_vector and len(inputs) != samples:
        raise no_batch(f"The inputs of shape {list(inputs.shape)}")


@contextmanager
def refusing_unbatched(model: nn.Module, inputs: Tensor) -> Iterator[None]:
    """Refuse one sequence or image. Stock layers take it, and its rows would count as samples."""

    def check(layer: Any, arguments: tuple[Any, ...]) -> None:
        axes = len(layer.kernel_size) + 1 if isinstance(layer, _CONVOLUTION) else 2
        shape = getattr(arguments[0], "shape", ()) if arguments else ()
        if len(shape) == axes and len(inputs) in shape:
            name = type(layer).__name__
            raise no_batch(f"{name} got no batch axis. The inputs of shape {list(inputs.shape)}")

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, _CONVOLUTION | nn.RNNBase | nn.MultiheadAttention):
                stack.enter_context(layer.register_forward_pre_hook(check))
        yield


def no_batch(what: str) -> UsageError:
    return UsageError(
        f"{what} look like one sample, not a batch. Pass a DataLoader in place of a data set or a "
        "list of samples, with batch_size=None if its items are batches, or give each tensor a "
        "leading axis of samples."
    )


def foreign_types(inputs: Any) -> list[str]:
    """Name the strings, arrays and lists among inputs, which few models take."""
    if isinstance(inputs, Mapping | list | tuple):
        items = list(inputs.values() if isinstance(inputs, Mapping) else inputs)
        lists = ["list" for item in items if isinstance(item, list)]
        return [name for item in items for name in foreign_types(item)] + lists
    is_foreign = isinstance(inputs, str) or hasattr(inputs, "__array_interface__")
    return [type(inputs).__name__] if is_foreign else []


def call_model(model: nn.Module, inputs: Any, **keywords: Any) -> Any:
    """Call the model. A plain tuple or list holds positional arguments, and a mapping keywords."""
    if type(inputs) in (tuple, list):
        return model(*inputs, **keywords)
    if isinstance(inputs, Mapping):
        return model(**{**inputs, **keywords})
    return model(inputs, **keywords)


def progress_bar(
    items: Iterable[Any], shown: bool, title: str, unit: str = "batch"
) -> AbstractContextManager[Iterable[Any]]:
    """Return a block that gives the items, behind a bar if it is `shown` and tqdm is installed."""
    if shown:
        with suppress(ImportError):
            from tqdm import tqdm

            return tqdm(items, desc=title, unit=unit, delay=BAR_DELAY)
    return nullcontext(items)
