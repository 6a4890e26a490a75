"""Private training with Opacus's loader, noise and accountant, and with bpext's clipping."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import opacus
import torch
from opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from opacus.optimizers import DPOptimizer
from opacus.optimizers.optimizer import _generate_noise
from opacus.utils.uniform_sampler import DistributedUniformWithReplacementSampler
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.data import DataLoader

from bpext.core.engine import dispatch
from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.recording import records
from bpext.core.torch_api import local_part, shard_groups, version_of
from bpext.errors import PrivacyError, UnsupportedError, UsageError, listed
from bpext.extensions import ClippedGrad
from bpext.instrument import extend
from bpext.integrations import bounds
from bpext.study.passes import data_parallel_in, innermost

__all__ = ["PrivacyEngine"]


class PrivacyEngine(opacus.PrivacyEngine):
    """Opacus's engine, for any model that bpext can run. Its other methods are Opacus's own."""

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
        criterion: Any = None,
        grad_sample_mode: str = "hooks",
        rand_on_empty: bool = False,
        **unused: Any,
    ) -> tuple[Any, ...]:
        """Return the model itself, a private optimiser and a loader, for an ordinary loop.

        The arguments are those of Opacus. `clipping` is "flat", or "per_layer" with a norm for
        each parameter. A `grad_sample_mode` of "ghost" only makes it return `criterion` too.
        """
        if clipping not in ("flat", "per_layer"):
            raise UnsupportedError(f'clipping must be "flat" or "per_layer", not {clipping!r}.')
        if isinstance(max_grad_norm, Sequence) != (clipping == "per_layer"):
            raise ValueError('max_grad_norm is a list for clipping="per_layer", and else a number.')
        if noise_generator is not None and self.secure_mode:
            raise ValueError("secure_mode draws its own noise. Leave out noise_generator.")
        self.validate(module=module)
        is_wrapped = isinstance(module, DifferentiallyPrivateDistributedDataParallel)
        model = innermost(module.get_submodule("module") if is_wrapped else module, "make_private")
        wrapper = data_parallel_in(module)
        is_shared = is_wrapped or wrapper or shard_groups(model.modules())
        group = (
            (wrapper.process_group if wrapper else distributed.group.WORLD) if is_shared else None
        )
        loader = self._prepare_data_loader(
            data_loader,
            poisson_sampling=poisson_sampling,
            distributed=False,
            batch_first=batch_first,
            rand_on_empty=rand_on_empty,
        )
        rate = 1 / len(loader)
        if poisson_sampling and group is not None:
            vars(loader)["batch_sampler"] = _OwnShare(loader.batch_sampler, group)
        private = _PrivateOptimizer(
            getattr(optimizer, "original_optimizer", optimizer),
            model,
            group,
            max_grad_norm,
            accumulates=not poisson_sampling,
            noise_multiplier=noise_multiplier,
            expected_batch_size=int(len(loader.dataset) * rate),
            loss_reduction=loss_reduction,
            generator=self.secure_rng if self.secure_mode else noise_generator,
            secure_mode=self.secure_mode,
        )
        private.attach_step_hook(self.accountant.get_optimizer_hook_fn(sample_rate=rate))
        if wrapper is not None:
            # Ranks split their batches into different numbers of passes, so only steps communicate.
            wrapper.require_backward_grad_sync = wrapper.static_graph = False
        extend(model, batch_dim=0 if batch_first else 1)
        if _order_clipping not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_order_clipping, with_kwargs=True)
        _optimizers[model] = weakref.ref(private)
        if "ghost" in grad_sample_mode:
            return module, private, criterion or nn.CrossEntropyLoss(), loader
        return module, private, loader

    def validate(self, *, module: nn.Module, **unused: Any) -> None:
        """Raise a `PrivacyError` for a layer that reads the whole batch in its present mode."""
        bounds.check_layers(_watched(module))

    def is_compatible(self, *, module: nn.Module, **unused: Any) -> bool:
        """Whether `validate` passes. The loss and `forward` are checked in the backward pass."""
        try:
            self.validate(module=module)
        except PrivacyError:
            return False
        return True


def _watched(model: nn.Module) -> dict[str, nn.Module]:
    return {name: part for name, part in model.named_modules() if isinstance(part, bounds.WATCHED)}


class _OwnShare(DistributedUniformWithReplacementSampler):
    """A rank's part of each Poisson batch. Opacus's leaves out empty ones, and so loses step.

    Each rank draws for all samples, so that these are independent even if the seeds are equal.
    """

    def __init__(self, whole: Any, group: Any) -> None:
        size, rate = whole.num_samples, whole.sample_rate
        super().__init__(total_size=size, sample_rate=rate, steps=len(whole))
        self.whole, self.rank, self.num_replicas = whole, group.rank(), group.size()

    def __iter__(self) -> Iterator[list[int]]:
        return ([i for i in batch if i % self.num_replicas == self.rank] for batch in self.whole)


#: Not an attribute of the model, so that a copy or a pickle of it is an ordinary model.
_optimizers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@torch.compiler.disable
def _order_clipping(model: nn.Module, args: Any, kwargs: Any = None) -> None:
    optimizer = _optimizers.get(model, type(None))()
    if optimizer is not None:
        bounds.check_layers(optimizer.watched)
        for call in records.thread.open_calls[-1:] if torch.is_grad_enabled() else ():
            order = call.model_call.order = call.model_call.order or _Order(optimizer)
            if call.outermost and model.training not in optimizer.tried:
                order.call = bounds.TriedCall(model, args, kwargs or {})


class _Order(dispatch.Order):
    def __init__(self, optimizer: _PrivateOptimizer) -> None:
        self.optimizer = optimizer
        self.call: bounds.TriedCall | None = None
        super().__init__()

    @staticmethod
    def extension(orders: Sequence[_Order]) -> ClippedGrad:
        return _Clipping(orders)


class _Clipping(ClippedGrad):
    """That of one pass."""

    def __init__(self, orders: Sequence[_Order]) -> None:
        super().__init__(1, replace_grad=True)
        self.orders, self.optimizer = orders, orders[0].optimizer

    def start(self, backward: BackwardPass) -> None:
        if not backward.request.accumulate:  # An input's gradient, say, which updates nothing.
            self.replace_grad = False
            return
        optimizer = self.optimizer
        if any(getattr(order, "optimizer", None) is not optimizer for order in self.orders):
            raise UsageError(
                "Two private models share this pass. Make one that holds both private."
            )
        optimizer.admit(self.orders)
        backward.lost_term_error = PrivacyError
        self.max_norm = optimizer.groups()
        own = {backward.graph.leaf_of(p) for group in self.max_norm for p in group["params"]}
        if others := [leaf.leaf for leaf in backward.wanted.keys() - own]:
            self.max_norm.append({"params": others, "max_norm": math.inf})
        super().start(backward)
        backward.at_end(lambda: optimizer.note_pass(self.orders))
        for order in () if backward.request.keep_graph else self.orders:
            backward.at_end(order.fulfil)

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        super().prepare(backward, plan)
        optimizer, samples = self.optimizer, max(plan.batch_sizes(), default=0)
        backward.planned((bounds.check_graph, plan), lambda: bounds.check_graph(plan))
        for model_call in [one for one in plan.models.model_calls if one.record.order is not None]:
            bounds.check_count(plan, model_call, samples)
            mode, call = model_call.module.training, model_call.record.order.call
            if mode not in optimizer.tried and bounds.check_by_trial(
                plan, model_call, samples, call
            ):
                optimizer.tried.add(mode)
        if samples > 1:
            backward.planned((bounds.check_stages, plan), lambda: bounds.check_stages(plan))
            optimizer.note_pairing(bounds.find_pairing(plan, samples), samples)
            is_mean = optimizer.loss_reduction == "mean"
            before, found = optimizer.divisors, bounds.check_reduction(plan, samples, is_mean)
            if len(before) == len(found) and any(a and b and a != b for a, b in zip(before, found)):
                bounds.refuse(
                    "The loss has a divisor that varies with the batch",
                    'Drop the divisor, or pass loss_reduction="mean" if it counts the samples.',
                )
            optimizer.divisors = found

    def _factors(self, parts: Sequence[Tensor], max_norm: float) -> Tensor:
        is_mean = self.optimizer.loss_reduction == "mean" and max_norm < math.inf
        count = max(len(parts[0]), 1) if is_mean else 1
        return super()._factors(parts, max_norm / count) * count


class _PrivateOptimizer(DPOptimizer):
    """Takes the clipped sums from `.grad`, and makes sure that nothing else is in there.

    Attributes:
        tried: The modes, training or not, in which the model has passed `check_by_trial`.
        divisors: Those of the last loss.
    """

    # A GradScaler then says that it is there.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        group: Any,
        max_norm: Any,
        accumulates: bool,
        **options: Any,
    ) -> None:
        norms = [float(x) for x in (max_norm if isinstance(max_norm, Sequence) else [max_norm])]
        if not all(0 < norm < math.inf for norm in norms):
            raise ValueError(f"max_grad_norm must be positive and finite, not {max_norm!r}.")
        super().__init__(optimizer, max_grad_norm=math.hypot(*norms), **options)
        self.names = {id(p): name for name, p in model.named_parameters()}
        if not self.names.keys() >= set(map(id, self.params)):
            raise ValueError("The optimiser has parameters that are not the module's.")
        # A scheduler changes `max_grad_norm` alone, which the noise follows.
        self.shares = [x / self.max_grad_norm for x in norms] * isinstance(max_norm, Sequence)
        self.groups()
        self.group, self.accumulates, self.watched = group, accumulates, _watched(model)
        self._shards = shard_groups(model.modules())
        self.tried: set[bool] = set()
        self.divisors: list[float] = []
        self._paired: set[int] = set()
        self._unpaired = 0
        self._orders: weakref.WeakSet[_Order] = weakref.WeakSet()
        self._forget()

    def groups(self) -> list[dict[str, Any]]:
        params = self.params
        if not self.shares:
            return [{"params": params, "max_norm": self.max_grad_norm}]
        if len(self.shares) != len(params):
            raise ValueError(
                f"max_grad_norm needs a norm for each of the {len(params)} parameters."
            )
        norms = [share * self.max_grad_norm for share in self.shares]
        return [{"params": [p], "max_norm": norm} for p, norm in zip(params, norms)]

    def admit(self, orders: Sequence[_Order]) -> None:
        """Raise unless another pass may add to `.grad`."""
        self._check_gradients()
        if any(order in self._orders for order in orders):
            bounds.refuse("A batch is backpropagated twice", "Add its losses, and call it once.")
        if self._passes and not self.accumulates:
            raise PrivacyError(
                "Two backward passes before a step would count as one Poisson batch, which they "
                "are not. Step after each, and split large batches with BatchMemoryManager."
            )

    def note_pairing(self, where: str | None, samples: int) -> None:
        """An axis as long as the batch is chance, unless it follows the batch's size."""
        self._unpaired += where is None
        self._paired.update([samples] if where else [])
        if where and len(self._paired) > 1 + self._unpaired:
            bounds.refuse(
                f"{where} pairs each sample with the targets of all others",
                "Look for shapes such as [N, 1] and [N], which broadcast to [N, N].",
            )

    def note_pass(self, orders: Sequence[_Order]) -> None:
        self._passes += 1
        self._orders.update(orders)
        grads = {id(p): local_part(p.grad) for p in self.params if p.grad is not None}
        self._stamps = {key: (weakref.ref(x), version_of(x)) for key, x in grads.items()}

    def _forget(self) -> None:
        self._passes, self._stamps = 0, {}
        self._orders.clear()

    def _check_gradients(self) -> None:
        """Each `.grad` must be as the last clipped pass left it, or else cleared."""
        foreign, is_intact = [], not self._stamps
        for p in self.params:
            if p.grad is not None:
                grad = local_part(p.grad)
                known, version = self._stamps.get(id(p), (type(None), 0))
                if version == version_of(grad) and known() is grad:
                    is_intact = True
                elif grad.to_dense().any():
                    foreign.append(self.names.get(id(p), "a new parameter"))
        if foreign:
            raise PrivacyError(
                f"`.grad` of {listed(foreign)} holds something else than clipped gradients. Call "
                "`zero_grad` after each step, leave `.grad` alone until then, and backpropagate "
                "only through calls of the whole model, as `model(x)`, outside torch.compile."
            )
        if not is_intact:
            self._forget()

    @property
    def grad_samples(self) -> list[Any]:
        """Opacus only asks whether there are any."""
        return [None] * len(self.params)

    @property
    def accumulated_iterations(self) -> int:
        """A step without a pass is one on an empty batch."""
        return max(self._passes, 1)

    def pre_step(self, closure: Any = None) -> Any:
        if hasattr(self, "found_inf"):
            del self.found_inf, self.grad_scale
            cause = "A GradScaler skips the whole step if one sample overflows"
            bounds.refuse(cause, "Use bfloat16, which needs no scaler.")
        if self._shards:
            skips = torch.tensor(
                int(self._check_skip_next_step(False)), device=self._shards[0].device
            )
            distributed.all_reduce(skips, group=self.group)
            if 0 < skips < self.group.size():
                raise UnsupportedError(
                    "The ranks have split their batches into different numbers of passes, but FSDP "
                    "communicates in each. Use a smaller batch in place of BatchMemoryManager."
                )
        steps = super().pre_step(closure)
        self._forget()
        return steps

    def clip_and_accumulate(self) -> None:
        self._check_gradients()
        for p in self.params:
            total, p.grad = torch.zeros_like(p) if p.grad is None else p.grad, None
            p.summed_grad = p.summed_grad.add_(total) if self._is_last_step_skipped else total

    def add_noise(self) -> None:
        """Among several ranks one draws it: with equal seeds, each would draw the same numbers."""
        if self.group is None:
            super().add_noise()
            return
        divisors = {id(p): one.divisor() for one in self._shards for p, *_ in one.parameters()}
        for p in self.params:
            is_sharded = isinstance(p, DTensor)
            draws = not (any(p.device_mesh.get_coordinate()) if is_sharded else self.group.rank())
            deviation = draws * self.noise_multiplier * self.max_grad_norm
            noise = _generate_noise(deviation, p, self.generator, self.secure_mode)
            if is_sharded:
                noise = distribute_tensor(noise, p.device_mesh, p.placements).to(p.device)
                p.grad = p.summed_grad * (divisors.get(id(p)) or p.device_mesh.size()) + noise
            else:
                p.grad = p.summed_grad + noise
                distributed.all_reduce(p.grad, group=self.group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._forget()
