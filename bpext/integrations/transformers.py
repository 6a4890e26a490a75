"""Statistics and privacy for the Hugging Face Trainer. It needs the extra `transformers`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor

from bpext.errors import SampleLayoutError, UsageError
from bpext.integrations import columns, units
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
_COLLATORS_OF_PAIRS = "DataCollatorForPreference", "DataCollatorForVisionPreference"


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
    _on_missing_columns = (
        "The data set's other columns are kept if the Trainer's constructor gets the callback, and "
        'for a stream with accelerator_config={"dispatch_batches": False}. They do not outlast '
        "TRL's packing or generation, so use the tokens there. Under `with_transform`, set "
        "remove_unused_columns=False and let the collator return them."
    )

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.identify or self.groups:
            columns.keep_while_training(_caller(state))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_passes()
        self._begin()
        trainer = _caller(state)
        require_whole_gradients(
            trainer.model_wrapped, args.world_size, trainer.is_deepspeed_enabled
        )
        # These collators of TRL put all chosen rows before all rejected ones.
        collators = {kind.__name__ for kind in type(trainer.data_collator).__mro__}
        self._has_pairs = not collators.isdisjoint(_COLLATORS_OF_PAIRS)
        self._collator, self._batch_size = trainer.data_collator, trainer._train_batch_size
        self._is_wrapped = getattr(args, "packing", False) and args.packing_strategy == "wrapped"
        # GRPO shuffles what it generates at once, and cuts that into micro-batches.
        self._scatters_prompts = hasattr(args, "num_generations") and (
            getattr(args, "steps_per_generation", 1) > 1
            or trainer._train_batch_size % args.num_generations > 0
        )

    def _items(self, batch: Any) -> Tensor | None:
        if self._has_pairs:
            return units.pairs(batch)
        if self._is_wrapped:
            raise SampleLayoutError(
                'With packing_strategy="wrapped", documents read each other and cannot be told '
                "apart. Use another strategy, or pass `groups` to say what a sample is."
            )
        return super()._items(batch)

    def _units(self, batch: Any) -> Tensor | None:
        found = super()._units(batch)
        if self._scatters_prompts and found is not None and found.ndim == 1:
            raise SampleLayoutError(
                "`groups` joins the rows of one micro-batch, but a prompt's completions lie in "
                "several. Leave it out, or train with steps_per_generation=1 and a batch size for "
                "each device that is a multiple of `num_generations`."
            )
        return found

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_proven and (state.global_step + 1) % self.every:
            return
        trainer = _caller(state)

        def measured(
            step: Callable[..., Any], model: Any, inputs: Any, *more: Any, **kw: Any
        ) -> Any:
            def loss(compute: Any, model: Any, batch: Any, *more: Any, **kw: Any) -> Any:
                see(batch)
                return compute(model, batch, *more, **kw)

            with ExitStack() as stack:
                stack.push(lambda error, *_: self._end_passes() if error else None)
                see = stack.enter_context(self._measuring(model, trainer.accelerator.scaler))
                if isinstance(inputs, Mapping):
                    see(columns.with_dropped(inputs))
                else:  # The step makes its batch from these, as GRPO does from prompts.
                    stack.callback(wrap_method(trainer, "compute_loss", loss))
                return step(model, inputs, *more, **kw)

        # No event tells of an exception, so a block that spanned two events could stay open.
        self._end_passes()
        self._meter, self._unwrap = None, wrap_method(trainer, "training_step", measured)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_passes()
        was_due = control.should_log  # `log` would cancel the Trainer's own line.
        # The `log` of a subclass would end its own window.
        self._end_step(
            state.global_step % self.every == 0, lambda line: Trainer.log(_caller(state), line)
        )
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
