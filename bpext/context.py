"""The blocks that switch extensions on, and recording off."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from types import TracebackType

from torch import nn

from bpext.core.engine import dispatch
from bpext.core.recording import demand, recorder, records
from bpext.errors import UsageError, listed
from bpext.extensions.backprop_extension import BackpropExtension, check_extensions
from bpext.instrument import unextend


def distinct(extensions: Iterable[BackpropExtension]) -> list[BackpropExtension]:
    """Drop repeats of an instance, and raise if two different extensions write one attribute."""
    unique = list({id(extension): extension for extension in extensions}.values())
    fields = [extension.savefield for extension in unique if not extension.replace_grad]
    if clashing := [name for name in fields if fields.count(name) > 1]:
        raise UsageError(
            f"Several extensions write {listed(clashing)}, so only one result would be left. Give "
            "each its own pass, or set `savefield` on one of them."
        )
    return unique


class backpack:
    """Activate extensions for the backward passes inside a `with` block.

    An inner block replaces an outer one until it ends. A thread's own block wins; a thread
    without one uses the latest open block of another, for its passes through extended models.

    Args:
        *exts: Instances of extensions, such as `BatchGrad()`.
        extension_hook: Called with each module once the results of its parameters are final.
            It may read `module.input0` and `module.output`, and delete results.
        debug: Print each result as it is finished.
        retain_graph: Accepted for BackPACK's sake. The flag of `backward` is enough.
    """

    _watcher: dispatch.Watcher | None = None
    _failures: list[Exception] | None = None

    def __init__(
        self,
        *exts: BackpropExtension,
        extension_hook: Callable[[nn.Module], None] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
    ) -> None:
        check_extensions(exts, "backpack")
        if extension_hook is not None and not callable(extension_hook):
            raise ValueError(
                f"extension_hook must be a function of a module, not {extension_hook!r}."
            )
        self.exts, self.extension_hook = exts, extension_hook
        self.debug, self.retain_graph = debug, retain_graph
        self._open: list[dispatch.Settings] = []

    def __enter__(self) -> None:
        extensions = distinct(self.exts)
        settings = dispatch.Settings(extensions, self.extension_hook, self.debug, self._watcher)
        settings.failures = self._failures
        dispatch.hold()
        self._open.append(settings)
        dispatch.blocks.append(settings)
        if self.extension_hook is not None:
            demand.hooks.append(settings)

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        own = [one for one in self._open[:] if one.thread is threading.current_thread()]
        settings = (own or self._open)[-1]
        self._open.remove(settings)
        dispatch.blocks.remove(settings)
        dispatch.release()
        if settings.extension_hook is not None:
            demand.hooks.remove(settings)
        if kind is None and settings.extensions and settings.passes and not settings.found_model:
            raise UsageError(
                "No backward pass in this `backpack` block reached a trainable parameter of an "
                "extended model, so there are no results. Call `extend(model)` before the forward "
                "pass, and run that pass outside `disable()`. A pass with "
                "`is_grads_batched` does not count."
            )


class disable:
    """Record nothing about the forward passes inside a `with` block."""

    def __enter__(self) -> None:
        records.disabled.append(self)

    def __exit__(self, *exception: object) -> None:
        records.disabled.remove(self)

    @staticmethod
    def should_store_io() -> bool:
        """Tell whether forward passes are being recorded."""
        return not records.disabled


class CTX:
    """BackPACK's process-wide state, as far as its clients use it."""

    @staticmethod
    def remove_hooks() -> None:
        """Undo every `extend` of this process."""
        for root in list(recorder.roots):
            unextend(root)
