"""Private training inside the Hugging Face Trainer. `transformers.make_private` sets it up.

The Trainer's loader is left to count the steps. In each, a Poisson draw is clipped piece by piece,
and the Trainer's own optimiser finds the noisy gradient in `.grad`.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from opacus.accountants.utils import get_noise_multiplier
from torch import Tensor, distributed
from torch.utils import data
from transformers import TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from bpext.core.recording.records import tensors_in
from bpext.errors import PrivacyError, UnsupportedError, UsageError
from bpext.instrument import unwrapped
from bpext.integrations.monitor import wrap_method
from bpext.integrations.opacus import PrivacyEngine
from bpext.privacy import draws
from bpext.privacy.knowledge import Run
from bpext.privacy.optimizer import PrivateOptimizer
from bpext.privacy.tracker import tracker

#: The key of the account in a checkpoint's `trainer_state.json`.
_ACCOUNT = "bpext_privacy_account"
#: The arguments that cannot be served, with the way out.
_REFUSED = {
    "fp16": "Use bf16, since a loss scaler skips a whole step for one example's overflow.",
    "deepspeed": "Use DDP.",
    "fsdp": "Use DDP, or `PrivacyEngine` in a loop of your own.",
    "packing": "Turn it off, since it cuts and joins the examples by the lengths of the others.",
    "auto_find_batch_size": "Turn it off, and set the batch size that the account is to assume.",
}


class PrivateTraining(TrainerCallback):
    """Makes one trainer private.

    Attributes:
        engine: It has the account.
        piece_size: How many examples of one shape go through the model together, at most.
    """

    def __init__(
        self,
        trainer: Any,
        max_grad_norm: float,
        noise_multiplier: float | None,
        target_epsilon: float | None,
        target_delta: float | None,
    ) -> None:
        _check(trainer, noise_multiplier, target_epsilon, target_delta)
        args, loader = trainer.args, trainer.get_train_dataloader()
        self.trainer, self.engine = trainer, PrivacyEngine(accountant="rdp")
        self.engine.validate(module=trainer.model)
        population = _population(loader)
        self.piece_size = args.per_device_train_batch_size
        if any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
            self.piece_size = 1  # Its losses read the batch's metrics on the host, or its tokens.
        per_pass = args.per_device_train_batch_size * args.world_size
        self._ticks = data.DataLoader(population, per_pass, collate_fn=_nothing)
        expected = min(per_pass * args.gradient_accumulation_steps, len(population))
        rate = expected / len(population)
        self.delta = target_delta or min(1e-5, 0.1 / len(population))
        if noise_multiplier is None:
            per_epoch = math.ceil(len(self._ticks) / args.gradient_accumulation_steps)
            steps = args.max_steps
            steps = steps if steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
            target = {"target_epsilon": target_epsilon, "target_delta": target_delta}
            noise_multiplier = get_noise_multiplier(**target, sample_rate=rate, steps=steps)
        run = Run(trainer.model, batch_dim=0)
        group = distributed.group.WORLD if args.world_size > 1 else None
        self.optimizer = PrivateOptimizer(
            torch.optim.SGD(trainer.model.parameters(), 0),  # It only lists them.
            trainer.model,
            group,
            max_grad_norm,
            accumulates=False,
            has_public_size=rate == 1,
            noise_multiplier=noise_multiplier,
            expected_batch_size=expected,
        )
        sampler = draws.Sampler(run, population, 1, draws.unseeded(), group, rate=rate)
        self.engine.join(run, sampler, self.optimizer)
        self.loader: Any = draws.private_loader(loader, sampler)
        args.max_grad_norm = 0.0  # Its own clipping would only shrink the noisy gradient.
        wrap_method(trainer, "get_train_dataloader", lambda _: self._ticks)
        wrap_method(trainer, "training_step", self._step)
        wrap_method(trainer, "log", self._log)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Take up the account of a checkpoint, unless this engine has counted more since."""
        if not state.global_step:
            return
        if _ACCOUNT not in state.stateful_callbacks:
            raise PrivacyError(
                "This checkpoint has no privacy account, so what its training has revealed is "
                "unknown. Resume from one of a private run, or load it as a pretrained model."
            )
        saved = list(map(tuple, state.stateful_callbacks[_ACCOUNT]["history"]))
        accountant = self.engine.accountant
        accountant.history = max(saved, accountant.history, key=lambda x: sum(n for *_, n in x))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.optimizer.is_stepping = False
        state.stateful_callbacks[_ACCOUNT] = {"history": list(self.engine.accountant.history)}

    def _log(self, log: Callable[..., None], logs: dict[str, float], *more: Any, **kw: Any) -> None:
        history = self.engine.accountant.history
        has_noise = all(noise for noise, *_ in history)
        epsilon = self.engine.get_epsilon(self.delta) if has_noise else math.inf
        logs.update(epsilon=float(epsilon), delta=self.delta)
        log(logs, *more, **kw)

    def _step(self, step: Callable[..., Tensor], model: Any, *_: Any, **__: Any) -> Tensor:
        """Train on one draw when an update is due, and return the mean of its examples' losses."""
        trainer = self.trainer
        total = torch.zeros((), device=trainer.args.device)
        if not trainer.accelerator.sync_gradients:
            return total
        # The ranks make different numbers of passes, so nothing in those may communicate.
        model, trainer.current_gradient_accumulation_steps = unwrapped(model, "make_private"), 1
        (picks,) = self.loader.batch_sampler
        with ExitStack() as stack:
            for name in "gather", "gather_for_metrics":
                stack.callback(wrap_method(trainer.accelerator, name, _of_this_rank))
            for examples in self._pieces(self.loader.dataset.__getitems__(picks)):
                for loss, count in self._passes(step, model, examples):
                    with tracker().paused():
                        total += loss.nan_to_num(0, 0, 0) * count / len(picks)
        with tracker().paused():
            self.optimizer.is_stepping = self.optimizer.pre_step()
        return total

    def _pieces(self, fetched: draws.Fetched) -> list[draws.Fetched]:
        """Group the examples that have the same shapes alone, so that none pads another."""
        alike = defaultdict(list)
        for number, example in enumerate(fetched):
            alone = self.loader.collate_fn([copy.deepcopy(example)]) if self.piece_size > 1 else ()
            alike[tuple(x.shape for x in tensors_in(alone))].append(number)
        size = self.piece_size
        return [
            fetched.part(x[n : n + size]) for x in alike.values() for n in range(0, len(x), size)
        ]

    def _passes(
        self, step: Callable[..., Tensor], model: Any, examples: draws.Fetched
    ) -> list[tuple[Tensor, int]]:
        """Clip a piece. If the check refuses it, all go alone from then on, which mixes none."""
        if len(examples) > 1 and self.piece_size > 1:
            try:
                return [(step(model, self.loader.collate_fn(examples), None), len(examples))]
            except PrivacyError:
                self.piece_size = 1
                self.optimizer.undo_pass()
        singles = [examples.part([number]) for number in range(len(examples))]
        return [(step(model, self.loader.collate_fn(single), None), 1) for single in singles]


def _nothing(indices: list[int]) -> dict[str, Any]:
    return {}


def _of_this_rank(gather: Any, values: Any, *_: Any, **__: Any) -> Any:
    return values


def _check(trainer: Any, noise: float | None, epsilon: float | None, delta: float | None) -> None:
    if (noise is None) == (epsilon is None) or (epsilon is not None and delta is None):
        raise ValueError("Pass either noise_multiplier, or target_epsilon with target_delta.")
    if any(isinstance(one, PrivateTraining) for one in trainer.callback_handler.callbacks):
        raise UsageError("This trainer is private already.")
    for name, way_out in _REFUSED.items():
        if getattr(trainer.args, name, None):
            raise UnsupportedError(f"Private training does not work with `{name}`. {way_out}")
    if trainer.args.n_gpu > 1 or trainer.model_init is not None:
        raise UnsupportedError(
            "Private training needs one model for each process. Pass `model` and not `model_init`, "
            "and start several GPUs with torchrun."
        )


def _population(loader: Any) -> Any:
    """Return the indices that the trainer would go through, over all ranks."""
    batches = loader.batch_sampler
    sampler: Any = getattr(getattr(batches, "batch_sampler", batches), "sampler", None)
    is_shuffle = isinstance(sampler, data.RandomSampler) and not sampler.replacement
    takes_each_once = is_shuffle or type(sampler) is LengthGroupedSampler
    if takes_each_once and len(sampler) == len(loader.dataset):
        return range(len(loader.dataset))
    if sampler is not None and hasattr(loader.dataset, "__len__"):
        loader = data.DataLoader(loader.dataset, sampler=sampler)
    return draws.population_of(loader, is_shared=True)
