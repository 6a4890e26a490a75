"""A callback for Lightning, under either of its names. It needs the extra `lightning`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from bpext.errors import BpextWarning, UnsupportedError, warn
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

_UNCOUNTED = (
    "Lightning has counted no optimiser step, so GradientStatistics cannot tell where one ends. "
    "Call `self.optimizers().step()`, or use a `bpext.Accumulator` in `training_step`."
)


class GradientStatistics(Monitor, *_BASES):  # type: ignore[misc]
    __doc__ = Monitor.__doc__

    _open: ExitStack | None = None
    _step = 0
    _is_due = _has_stepped = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._begin()
        self._step, strategy = trainer.global_step - 1, trainer.strategy
        is_deepspeed = strategy.handles_gradient_accumulation
        require_whole_gradients(strategy.model, trainer.world_size, is_deepspeed)
        if len(trainer.optimizers) > 1:
            raise UnsupportedError(
                "GradientStatistics measures the steps of one optimiser, but there are "
                f"{len(trainer.optimizers)}. Use a `bpext.Accumulator` for each in `training_step`."
            )

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if trainer.global_step != self._step:
            # If a batch takes several steps, its first one stands in for a due one that has passed.
            self._is_due = (trainer.global_step + 1) // self.every > (self._step + 1) // self.every
            self._step = trainer.global_step
        if self._is_proven and not self._is_due:
            return
        self._collator = getattr(trainer.train_dataloader, "collate_fn", None)
        self._batch_size = getattr(trainer.train_dataloader, "batch_size", None)
        self._has_stepped, stack = False, ExitStack()

        def note_step(optimizer: Any, *_: Any) -> None:
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            self._has_stepped |= not stepped.isdisjoint(map(id, module.parameters()))

        def measured(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # Any earlier, and DDP's way into `training_step` would look like a call of the model.
            unwrap()
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            stack.enter_context(self._measuring(trainer.strategy.model, scaler))(batch)
            return step(*args, **kwargs)

        stack.callback(unwrap := wrap_method(module, "training_step", measured))
        stack.enter_context(register_optimizer_step_post_hook(note_step))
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
            if not self._has_stepped or self._meter is None:
                return
            if not self._is_proven:
                raise UnsupportedError(_UNCOUNTED)
            self._meter.failures.append(UnsupportedError(_UNCOUNTED))

        def log(metrics: dict[str, Any]) -> None:
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    module.log(name, float(value), logger=False, batch_size=1)
            # `module.log` would drop them, unless `log_every_n_steps` happened to match.
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._step)

        self._end_step(self._is_due, log)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Close the block, in case the module has ended the epoch before its `training_step`."""
        self._close()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._meter is not None and not self._is_proven:  # As after updates by hand.
            warn(BpextWarning, _UNCOUNTED)
        self._meter = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close(exception)
        self._meter = None

    def _close(self, error: BaseException | None = None) -> None:
        stack, self._open = self._open, None
        if stack is not None:
            stack.__exit__(None if error is None else type(error), error, None)
