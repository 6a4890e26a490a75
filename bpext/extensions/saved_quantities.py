"""The store through which backpropagated quantities travel."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from bpext.core.engine.address import Address


class SavedQuantities:
    """The quantities by the tensor that they belong to. It is empty between passes.

    A key is a tensor's `data_ptr()`. A pass uses an `Address`, which adds what tells apart the
    tensors that share one; a bare `data_ptr()` finds such an entry while it is the only match.
    """

    def __init__(self) -> None:
        self._saved_quantities: dict[Hashable, Any] = {}

    def save_quantity(
        self, key: Hashable, quantity: Any, accumulation_function: Callable[[Any, Any], Any]
    ) -> None:
        """Store `quantity`, merged by `accumulation_function(existing, quantity)` if need be."""
        saved = self._saved_quantities
        saved[key] = accumulation_function(saved[key], quantity) if key in saved else quantity

    def retrieve_quantity(self, key: Hashable, delete_old: bool) -> Any:
        """Return the quantity under `key`, or `None`."""
        saved = self._saved_quantities
        if isinstance(key, int) and key not in saved:
            matches = [k for k in saved if isinstance(k, Address) and k.data_ptr == key]
            key = matches[0] if len(matches) == 1 else key
        return saved.pop(key, None) if delete_old else saved.get(key)

    def clear(self) -> None:
        self._saved_quantities.clear()

    def __len__(self) -> int:
        return len(self._saved_quantities)

    def __bool__(self) -> bool:
        return True
