"""A callback for Lightning, under either of its names. It needs the extra `lightning`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from bpext.errors import UnsupportedError
from bpext.integrations.monitor import Monitor, require_whole_gradients, wrap_method

__all__ = ["GradientStatistics"]

# Each of the two packages accepts only subclasses of its own Callback.
_BASES: Any = []
for _package in ("lightning.pytorch", "pytorch_lightning"):
    with suppress(ImportError):
        _BASES.append(importlib.import_module(_package).Callback)
if not _BASES:
    raise ImportError(
        "This callback needs Lightning. Install it with `pip install bpext[lightning]`."
    )


class GradientStatistics(Monitor, *_BASES):  # type: ignore[misc]
    __doc__ = Monitor.__doc__

    _open: ExitStack | None = None
    _step = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin()
        strategy = trainer.strategy
        is_deepspeed = strategy.handles_gradient_accumulation
        require_whole_gradients(strategy.model, trainer.world_size, is_deepspeed)
        if len(trainer.optimizers) > 1:
            raise UnsupportedError(
                "GradientStatistics measures the steps of one optimiser, but there are "
                f"{len(trainer.optimizers)}. Use a `bpext.Accumulator` for each in `training_step`."
            )

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if not self._measures(trainer.global_step):
            return
        self._step, stack = trainer.global_step, ExitStack()

        def measured(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # Any earlier, and DDP's way into `training_step` would look like a call of the model.
            unwrap()
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            stack.enter_context(self._measuring(trainer.strategy.model, scaler))(batch)
            return step(*args, **kwargs)

        stack.callback(unwrap := wrap_method(module, "training_step", measured))
        self._open = stack

    def on_before_optimizer_step(self, trainer: Any, module: Any, *_: Any) -> None:
        """Stop measuring after the closure's first run. LBFGS runs it again, at other weights."""
        if self._open is not None:
            self._open.close()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self._open is None:
            return
        self._close()
        if trainer.global_step == self._step:
            return

        def log(metrics: dict[str, Any]) -> None:
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    module.log(name, float(value), logger=False, batch_size=1)
            # `module.log` would drop them, unless `log_every_n_steps` happened to match.
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._step)

        self._end_step(self._is_due(self._step), log)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Close the block, in case the module has ended the epoch before its `training_step`."""
        self._close()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._meter = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(exception)
        self._meter = None

    def _close(self, error: BaseException | None = None) -> None:
        stack, self._open = self._open, None
        if stack is not None:
            stack.__exit__(None if error is None else type(error), error, None)
