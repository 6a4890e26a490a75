"""A callback for the Hugging Face Trainer. It needs the extra `transformers`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from bpext.errors import UsageError
from bpext.integrations.monitor import Monitor, require_whole_gradients, wrap_method

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "This callback needs transformers. Install it with `pip install bpext[transformers]`."
    ) from error

__all__ = ["GradientStatistics"]


class GradientStatistics(Monitor, TrainerCallback):
    __doc__ = Monitor.__doc__

    _unwrap: Callable[[], object] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_passes()
        self._meter, trainer = None, _caller(state)
        require_whole_gradients(
            trainer.model_wrapped, args.world_size, trainer.is_deepspeed_enabled
        )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_due(state.global_step):
            return
        trainer = _caller(state)

        def measured(
            step: Callable[..., Any], model: Any, inputs: Any, *more: Any, **kw: Any
        ) -> Any:
            with self._measuring(model, inputs, trainer.accelerator.scaler):
                return step(model, inputs, *more, **kw)

        # No event tells of an exception, so a block that spanned two events could stay open.
        self._end_passes()
        self._meter, self._unwrap = None, wrap_method(trainer, "training_step", measured)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_passes()
        if metrics := self._metrics():
            was_due = control.should_log  # `log` would cancel the Trainer's own line.
            _caller(state).log(metrics)
            control.should_log = was_due

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Drop the step, in case another callback has ended the epoch between micro-batches."""
        self._end_passes()
        self._meter = None

    def _end_passes(self) -> None:
        if self._unwrap is not None:
            self._unwrap()
            self._unwrap = None


def _caller(state: Any) -> Any:
    """Find the Trainer. It passes itself to no callback, yet only its `log` reaches all loggers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and owner.state is state:
                return owner
        frame = frame.f_back
    raise UsageError("GradientStatistics must be called by a `transformers.Trainer`.")
