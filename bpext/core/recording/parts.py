"""Remember a model's modules from call to call, since finding them takes longer than recording.

A list that is out of date costs speed, and changes no result.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn
from torch.nn.modules.loss import _Loss

from bpext.core.recording.records import Tree


class Parts:
    """Lists the modules that can be called, by weak references and the model first.

    Attributes:
        plain: The places of those inside that can be called past their hooks.
        identities: The `id` of each, and of its class.
        known: The `id` of each, until the list is found to be out of date.
    """

    def __init__(self, model: nn.Module) -> None:
        found = [x for x in Tree([model]).modules if x is model or not _only_holds(x)]
        self.references = list(map(weakref.ref, found))
        self.plain = [place for place, part in enumerate(found) if place and _is_plain(part)]
        #: The function that records the calls of each of those. `inner_calls.py` fills it.
        self.routes: list[Any] = []
        self.known = set(map(id, found))
        self.classes = [id(type(part)) for part in found]
        self.identities = self.known.union(self.classes)
        self.children = [len(vars(part).get("_modules", ())) for part in found]


_parts: weakref.WeakKeyDictionary[nn.Module, Parts] = weakref.WeakKeyDictionary()


def parts_of(model: nn.Module) -> tuple[Parts, list[Any], list[Any]]:
    """Return the parts, the modules themselves, and the attributes of each."""
    parts = _parts.get(model)
    if parts is not None and parts.known:
        modules = [reference() for reference in parts.references]
        if [*map(id, map(type, modules))] == parts.classes:  # One that is gone is `None`.
            states = list(map(vars, modules))
            if [len(state.get("_modules", ())) for state in states] == parts.children:
                return parts, modules, states
    parts = _parts[model] = Parts(model)
    modules = [reference() for reference in parts.references]
    return parts, modules, list(map(vars, modules))


def _only_holds(module: nn.Module) -> bool:
    return type(module) in (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def _is_plain(module: nn.Module) -> bool:
    """Tell whether a module is no loss, and is called and copied in the usual way."""
    kind = type(module)
    is_usual = (
        kind._call_impl is nn.Module._call_impl and kind.__getstate__ is nn.Module.__getstate__
    )
    return is_usual and not isinstance(module, _Loss)
