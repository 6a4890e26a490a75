"""Tell whether a subclass has replaced the methods that a fast path stands for."""

from __future__ import annotations


def defining_class(instance: object, name: str) -> type:
    """Return the class from which `instance` inherits the attribute `name`."""
    return next(kind for kind in type(instance).__mro__ if name in vars(kind))


def overrides(instance: object, base: type, *names: str) -> bool:
    """Tell whether any of these methods of `instance` differs from that of `base`."""
    kind = type(instance)
    for name in names:
        if name in vars(instance) or getattr(kind, name) is not getattr(base, name):
            return True
    return False
