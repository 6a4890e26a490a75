"""Private training with Opacus's interface and accountant, and with a check in every step."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import opacus
import torch
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from torch import distributed, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.data import DataLoader

from bpext.core.recording.records import tensors_in
from bpext.core.torch_api import shard_groups, uses_batch_statistics
from bpext.errors import PrivacyError, UnsupportedError
from bpext.instrument import extend, unwrapped
from bpext.privacy import draws
from bpext.privacy.knowledge import Run, is_private, refuse
from bpext.privacy.optimizer import PrivateOptimizer, optimizers
from bpext.privacy.tracker import tracker
from bpext.study.passes import data_parallel_in

__all__ = ["PrivacyEngine"]
#: `make_private_with_epsilon` passes on what it has given to the accountant.
_FOR_THE_ACCOUNTANT = frozenset(["epsilon_tolerance", "alphas", "eps_error", "delta_error"])


class PrivacyEngine(opacus.PrivacyEngine):
    """Opacus's engine, for any model that bpext can run. Its other methods are Opacus's own.

    A model stays private for as long as its engine, its optimiser or its loader exists.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._runs: list[tuple[draws.Sampler, PrivateOptimizer]] = []

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        data_loader: DataLoader[Any],
        noise_multiplier: float,
        max_grad_norm: float | Sequence[float],
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        padding_is_masked: bool = False,
        numbers_ignore_batch_size: bool = False,
        criterion: Any = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        **others: Any,
    ) -> tuple[Any, ...]:
        """Return the model itself, a private optimiser and a loader, for an ordinary loop.

        The arguments are those of Opacus. `clipping` is "flat", or "per_layer" with a norm for
        each parameter. A `grad_sample_mode` of "ghost" only makes it return `criterion` too, and
        `wrap_model` and `rand_on_empty` change nothing. With `padding_is_masked` you vouch that
        padding to the longest example of a batch changes no example's loss or gradient. With
        `numbers_ignore_batch_size` you vouch that the Python numbers which change from step to
        step, such as a warm-up's weight, are not made of the batch's size.
        """
        if unknown := sorted(others.keys() - _FOR_THE_ACCOUNTANT):
            raise TypeError(f"make_private got an unexpected keyword argument {unknown[0]!r}.")
        if clipping not in ("flat", "per_layer"):
            raise UnsupportedError(f'clipping must be "flat" or "per_layer", not {clipping!r}.')
        if isinstance(max_grad_norm, Sequence) != (clipping == "per_layer"):
            raise ValueError('max_grad_norm is a list for clipping="per_layer", and else a number.')
        if noise_generator is not None and self.secure_mode:
            raise ValueError("secure_mode draws its own noise. Leave out noise_generator.")
        self.validate(module=module)
        is_wrapped = isinstance(module, DifferentiallyPrivateDistributedDataParallel)
        model = unwrapped(module.get_submodule("module") if is_wrapped else module, "make_private")
        wrapper, group = data_parallel_in(module), None
        if is_wrapped or wrapper or shard_groups(model.modules()):
            group = wrapper.process_group if wrapper else distributed.group.WORLD
        run = Run(model, 0 if batch_first else 1, padding_is_masked, numbers_ignore_batch_size)
        population = draws.population_of(data_loader, group is not None)
        generator = self.secure_rng or data_loader.generator or draws.unseeded()
        fixed = None if poisson_sampling else data_loader.batch_sampler
        sampler = draws.Sampler(run, population, len(data_loader), generator, group, fixed)
        private = PrivateOptimizer(
            getattr(optimizer, "original_optimizer", optimizer),
            model,
            group,
            max_grad_norm,
            accumulates=not poisson_sampling,
            has_public_size=not poisson_sampling or len(sampler) == 1,
            noise_multiplier=noise_multiplier,
            expected_batch_size=sampler.num_samples / len(sampler),
            loss_reduction=loss_reduction,
            generator=self.secure_rng if self.secure_mode else noise_generator,
            secure_mode=self.secure_mode,
        )
        self.join(run, sampler, private)
        if wrapper is not None:
            # Ranks split their batches into different numbers of passes, so only steps communicate.
            wrapper.require_backward_grad_sync = wrapper.static_graph = False
        loader = draws.private_loader(data_loader, sampler)
        if "ghost" in grad_sample_mode:
            return module, private, criterion or nn.CrossEntropyLoss(), loader
        return module, private, loader

    def join(self, run: Run, sampler: draws.Sampler, optimizer: PrivateOptimizer) -> None:
        """Connect the parts of a private run, and keep its account.

        :meta private:
        """
        optimizer.attach_step_hook(self.accountant.get_optimizer_hook_fn(sampler.sample_rate))
        run.claim = optimizer.claim
        self._runs.append((sampler, optimizer))
        self._reseed()
        extend(run.model, batch_dim=run.batch_dim)
        if _order_clipping not in run.model._forward_pre_hooks.values():
            run.model.register_forward_pre_hook(_order_clipping, prepend=True, with_kwargs=True)

    def load_checkpoint(self, **options: Any) -> dict[str, Any]:
        """Load what `save_checkpoint` has saved. Seeded generators go on with new numbers."""
        checkpoint: dict[str, Any] = super().load_checkpoint(**options)
        self._reseed()
        return checkpoint

    def _reseed(self) -> None:
        """Make new seeds of the old ones and the account, so that no step repeats another's."""
        steps = sum(count for *_, count in self.accountant.history)
        generators = {part.generator for run in self._runs for part in run} if steps else set()
        for generator in generators - {None, self.secure_rng}:
            digest = hashlib.sha256(f"{generator.initial_seed()} {steps}".encode()).digest()
            generator.manual_seed(int.from_bytes(digest[:7], "big"))

    def validate(self, *, module: nn.Module, **unused: Any) -> None:
        """Raise a `PrivacyError` for a layer that reads the whole batch in its present mode."""
        _check_layers(module)

    def is_compatible(self, *, module: nn.Module, **unused: Any) -> bool:
        """Tell whether `validate` passes. The loss and `forward` are checked in every step."""
        try:
            self.validate(module=module)
        except PrivacyError:
            return False
        return True


def _check_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, (_NormBase, nn.Embedding, nn.EmbeddingBag)):
            continue
        who = f"'{name}' ({type(layer).__name__})"
        if uses_batch_statistics(layer):
            refuse(f"{who} uses the statistics of the batch", "Use GroupNorm, or call `.eval()`.")
        if isinstance(layer, _NormBase) and layer.training and layer.track_running_stats:
            refuse(f"{who} records the data's statistics", "Pass track_running_stats=False.")
        if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
            cause = f"{who} changes its rows or their gradients by the tokens of the whole batch"
            refuse(cause, "Drop `max_norm` and `scale_grad_by_freq`.")


# Pickled models refer to this hook by its name.
@torch.compiler.disable
def _order_clipping(model: nn.Module, args: Any, kwargs: Any = None) -> Any:
    if optimizers.get(model, type(None))() is None:
        return None
    _check_layers(model)
    if any(map(is_private, tensors_in((args, kwargs)))):
        return None
    adopted = tracker().adopted
    return tuple(map(adopted, args)), {name: adopted(x) for name, x in kwargs.items()}
