"""Statistics and privacy for the Hugging Face Trainer. It needs the extra `transformers`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bpext.errors import UsageError
from bpext.integrations.monitor import Monitor, require_whole_gradients, wrap_method

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "This callback needs transformers. Install it with `pip install bpext[transformers]`."
    ) from error

if TYPE_CHECKING:
    from bpext.integrations.opacus import PrivacyEngine

__all__ = ["GradientStatistics", "make_private"]


def make_private(
    trainer: Trainer,
    *,
    max_grad_norm: float,
    noise_multiplier: float | None = None,
    target_epsilon: float | None = None,
    target_delta: float | None = None,
) -> PrivacyEngine:
    """Let `trainer.train()` train with differential privacy. It needs the extra `opacus`.

    Each update is made from a Poisson draw of the training set, whose expected size is the
    trainer's batch size over all devices and accumulation steps. Each line of the log gets
    `epsilon` and `delta`, and each checkpoint the account.

    Args:
        trainer: A `Trainer`, or one of TRL's, such as `SFTTrainer` and `DPOTrainer`.
        max_grad_norm: The norm to which each example's gradient is clipped.
        noise_multiplier: The noise's deviation, in units of that norm.
        target_epsilon: In its place, what the whole run may spend at `target_delta`.
        target_delta: Without it, epsilon is logged for 1e-5, or for less on a large data set.

    Returns:
        The engine, whose `get_epsilon(delta)` tells what has been spent.
    """
    from bpext.integrations.private_trainer import PrivateTraining

    options = max_grad_norm, noise_multiplier, target_epsilon, target_delta
    return PrivateTraining(trainer, *options).engine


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
