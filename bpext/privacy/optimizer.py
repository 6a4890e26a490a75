"""Make each update from one whole draw, with noise for the norm by which it was clipped."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from opacus.optimizers import DPOptimizer
from opacus.optimizers.optimizer import _generate_noise
from torch import Generator, Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bpext.core.engine.request import Request
from bpext.core.kernels.precision import widen
from bpext.core.recording.survey import Survey
from bpext.core.torch_api import has_memory, local_part, shard_groups, version_of
from bpext.errors import PrivacyError, UnsupportedError, listed
from bpext.privacy import knowledge
from bpext.privacy.clipping import Clipping
from bpext.privacy.draws import unseeded
from bpext.privacy.knowledge import Draw, Known, Piece, refuse
from bpext.privacy.tracker import check_loss, tracker
from bpext.utils.rounding import agree

#: Not an attribute of the model, so that a copy or a pickle of it is an ordinary model.
optimizers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class PrivateOptimizer(DPOptimizer):
    """Keeps the clipped sums of a draw in at least float32, apart from the model.

    Args:
        optimizer: The one that makes the updates.
        model: The private model.
        group: The ranks that share each draw, if several do.
        max_norm: One norm, or one for each parameter.
        accumulates: The batches are not Poisson draws, so that several may make one update.
        has_public_size: Each draw has all examples, or is no Poisson draw.
    """

    # A GradScaler then says that it is there.
    _step_supports_amp_scaling = True
    #: The number of batches in the last update. Opacus's accountant multiplies the rate by it.
    accumulated_iterations = 1

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        group: Any,
        max_norm: Any,
        accumulates: bool,
        has_public_size: bool,
        **options: Any,
    ) -> None:
        is_list = isinstance(max_norm, Sequence)
        norms = [float(x) for x in (max_norm if is_list else [max_norm])]
        if not all(0 < norm < math.inf for norm in norms):
            raise ValueError(f"max_grad_norm must be positive and finite, not {max_norm!r}.")
        super().__init__(optimizer, max_grad_norm=math.hypot(*norms), **options)
        for p in self.params:
            del p.summed_grad
        self.model, self.group, self.accumulates = model, group, accumulates
        self.names = {id(p): name for name, p in model.named_parameters()}
        if not self.names.keys() >= set(map(id, self.params)):
            raise ValueError("The optimiser has parameters that are not the module's.")
        # A scheduler changes `max_grad_norm` alone, and the parameters' shares of it stay.
        self._shares = [x / self.max_grad_norm for x in norms] if is_list else []
        self._groups()
        self._shards = shard_groups(model.modules())
        self._generators: dict[torch.device, Generator] = {}
        self.is_stepping = False
        #: The last pass, while `.grad` shows it, with the identity and version of each `.grad`.
        self._pending: Clipping | None = None
        self._stamps: dict[int, tuple[Any, int]] = {}
        self._released: set[int] = set()
        self._has_public_size = has_public_size
        #: The weights and the optimiser's state from before the updates that are not yet proved.
        self._fallback: tuple[list[tuple[Tensor, Tensor]], dict[str, Any]] | None = None
        self._start_over()
        optimizers[model] = weakref.ref(self)

    def _start_over(self) -> None:
        self._sums: dict[int, Tensor] = {}
        #: The places of the examples that each draw in the sums still lacks.
        self._lacking: dict[Draw, frozenset[int]] = {}
        self._largest_norm, self._is_proved = 0.0, True

    def _groups(self) -> list[dict[str, Any]]:
        params = self.params
        if not self._shares:
            return [{"params": params, "max_norm": self.max_grad_norm}]
        if len(self._shares) != len(params):
            raise ValueError(
                f"max_grad_norm needs a norm for each of the {len(params)} parameters."
            )
        norms = [share * self.max_grad_norm for share in self._shares]
        return [{"params": [p], "max_norm": norm} for p, norm in zip(params, norms)]

    def claim(self, loss: Known, request: Request, survey: Survey) -> Clipping | None:
        """Return the extension for a pass of a private loss, if it trains the private model."""
        reached = set(map(id, request.inputs)) or survey.leaf_places
        if not request.accumulate or self.names.keys().isdisjoint(reached):
            return None
        piece, is_mean = loss.piece, self.loss_reduction == "mean"
        self._check_gradients()
        if self._is_used(piece):
            way_out = "Add a batch's losses, call `backward` once, and draw anew for the next step."
            cause = "A batch is backpropagated twice, but the account takes it for a new draw"
            refuse(cause, way_out)
        if any(p._post_accumulate_grad_hooks for p in self.params):
            cause = "A post-accumulate hook may update its parameter before there is noise"
            refuse(cause, "Remove it, and read `.grad` after `backward`.")
        try:
            check_loss(loss, is_mean)
        except PrivacyError as error:
            if self._fallback is None:
                raise
            self._undo_unproved_updates()
            raise PrivacyError(
                f"{error} The updates that may have the same fault are undone."
            ) from None
        if self._pending and not self.accumulates and self._pending.piece.draw != piece.draw:
            raise PrivacyError(
                "Two backward passes before a step would count as one Poisson batch, which they "
                "are not. Step after each, and split large batches with BatchMemoryManager."
            )
        self._take_pending()
        return Clipping(piece, self._groups(), is_mean, self._note_pass)

    def _keep_fallback(self) -> None:
        """Copy the weights before an update whose Python numbers may yet turn out to follow N."""
        if self._is_proved or self._has_public_size:
            self._fallback = None
        elif self._fallback is None:
            weights = [(p, local_part(p.detach()).to("cpu", copy=True)) for p in self.params]
            self._fallback = weights, copy.deepcopy(self.original_optimizer.state_dict()["state"])

    def _undo_unproved_updates(self) -> None:
        assert self._fallback is not None
        (weights, state), self._fallback = self._fallback, None
        for p, earlier in weights:
            local_part(p.detach()).copy_(earlier)
        optimizer = self.original_optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _is_used(self, piece: Piece) -> bool:
        """Tell whether some of its examples have been clipped before, in the same draw."""
        lacking = self._lacking.get(piece.draw, piece.places)
        if self._pending and self._pending.piece.draw == piece.draw:
            lacking -= self._pending.piece.places
        return piece.is_spent or piece.draw.number in self._released or not piece.places <= lacking

    def _note_pass(self, clipping: Clipping) -> None:
        self._pending = clipping
        grads = {id(p): local_part(p.grad) for p in self.params if p.grad is not None}
        self._stamps = {key: (weakref.ref(x), version_of(x)) for key, x in grads.items()}
        # The check then sees an update by hand, and a change that leaves the version as it is.
        for x in filter(has_memory, grads.values()):
            knowledge.write(x, clipping.mark)

    def _check_gradients(self) -> None:
        """Raise unless each `.grad` is as the last pass left it, or cleared. That undoes it."""
        foreign, is_intact = [], not self._stamps
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.grad is not None:
                grad = local_part(p.grad)
                if not p.requires_grad and grad.to_dense().any():
                    cause = f"'{self.names.get(id(p))}' is frozen, so its `.grad` gets no noise"
                    refuse(cause, "Freeze it between `zero_grad` and the forward pass.")
                known, version = self._stamps.get(id(p), (type(None), 0))
                if version == version_of(grad) and known() is grad and self._is_marked(grad):
                    is_intact = True
                elif grad.to_dense().any():
                    foreign.append(self.names.get(id(p), "a new parameter"))
        if foreign:
            raise PrivacyError(
                f"`.grad` of {listed(foreign)} holds something else than the clipped gradients of "
                "a batch of the private loader. Train on the loader that `make_private` returned, "
                "call `zero_grad` after each step, and leave `.grad` alone until the next."
            )
        if not is_intact:
            self._pending, self._stamps = None, {}

    def _is_marked(self, grad: Tensor) -> bool:
        assert self._pending is not None
        return (known := knowledge.read(grad)) is None or known is self._pending.mark

    def _take_pending(self) -> None:
        """Move the last pass from `.grad` into the sums, and spend its piece."""
        clipping, self._pending, self._stamps = self._pending, None, {}
        if clipping is None:
            return
        piece = clipping.piece
        is_resumed = piece.draw in self._lacking
        if not is_resumed and (any(self._lacking.values()) or not self.accumulates):
            self._start_over()  # The loop has left a draw half done, which is never released.
        piece.is_spent = True
        self._is_proved &= not piece.has_unproved_numbers
        lacking = self._lacking.get(piece.draw, frozenset(range(piece.draw.size)))
        self._lacking[piece.draw] = lacking - piece.places
        norms = [group["max_norm"] for group in clipping.max_norm]
        self._largest_norm = max(self._largest_norm, math.hypot(*norms))
        for p in self.params:
            grad, p.grad = p.grad, None
            if grad is None:
                continue
            total = widen(grad) if isinstance(p, DTensor) else clipping.totals.get(id(p))
            if total is None:
                continue
            if p._backward_hooks and not agree(grad, total, 0.01):
                self._start_over()
                cause = f"A hook of '{self.names.get(id(p))}' changes the clipped sum"
                refuse(cause, "Remove it, or change the weights after the step.")
            earlier = self._sums.get(id(p))
            self._sums[id(p)] = total if earlier is None else earlier + total

    def undo_pass(self) -> None:
        """Keep the passes that have ended, and drop what a refused one has left in `.grad`."""
        self._take_pending()
        self.zero_grad()

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Ignore BatchMemoryManager's signal, which a `break` puts out of step with the batches."""

    def step(self, closure: Any = None) -> Any:
        """Update the weights if the draw is whole. Without any pass, that is by noise alone."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with tracker().paused():
            if self.pre_step():
                self.is_stepping = True
                try:
                    self.original_optimizer.step()
                finally:
                    self.is_stepping = False
        return loss

    def pre_step(self, closure: Any = None) -> Any:
        if hasattr(self, "found_inf"):
            del self.found_inf, self.grad_scale
            cause = "A GradScaler skips the whole step if one example overflows"
            refuse(cause, "Use bfloat16, which needs no scaler.")
        self._check_gradients()
        self._take_pending()
        self._is_last_step_skipped = any(self._lacking.values())
        self._check_ranks_agree()
        if self._is_last_step_skipped:
            return False
        if any(draw.size > 1 for draw in self._lacking):  # One example alone proves nothing.
            self._keep_fallback()
        self._released.update(draw.number for draw in self._lacking)
        try:
            self.add_noise()
        finally:
            self._start_over()
        if self.step_hook:
            self.step_hook(self)
        return True

    def _check_ranks_agree(self) -> None:
        if self._shards:
            skips = torch.tensor(int(self._is_last_step_skipped), device=self._shards[0].device)
            distributed.all_reduce(skips, group=self.group)
            if 0 < skips < self.group.size():
                raise UnsupportedError(
                    "The ranks have split their batches into different numbers of passes, but FSDP "
                    "communicates in each. Use a smaller batch in place of BatchMemoryManager."
                )

    def add_noise(self) -> None:
        """Set each `.grad` to the noisy sum. Among several ranks, one draws the noise."""
        draws = self.accumulated_iterations = max(len(self._lacking), 1)
        norm = self._largest_norm or self.max_grad_norm
        if self.group is not None:  # A rank's scheduler may have been ahead of the others.
            largest = torch.tensor(norm, dtype=torch.float64, device=self.params[0].device)
            distributed.all_reduce(largest, distributed.ReduceOp.MAX, self.group)
            norm = float(largest)
        count = self.expected_batch_size * draws if self.loss_reduction == "mean" else 1
        divisors = {id(p): one.divisor() for one in self._shards for p, *_ in one.parameters()}
        for p in self.params:
            total = self._sums.pop(id(p), None)
            if isinstance(p, DTensor):
                mesh = p.device_mesh
                noise = self._noise(p, 0 if any(mesh.get_coordinate() or ()) else norm)
                noisy = distribute_tensor(noise, mesh, p.placements).to(p.device)
                if total is not None:  # FSDP has averaged over the ranks.
                    noisy += total * (divisors.get(id(p)) or mesh.size())
            else:
                noisy = self._noise(p, 0 if self.group is not None and self.group.rank() else norm)
                if total is not None:
                    noisy += total.reshape(p.shape)
                if self.group is not None:
                    distributed.all_reduce(noisy, group=self.group)
            p.grad = noisy.div_(count).to(p.dtype)

    def _noise(self, p: Tensor, norm: float) -> Tensor:
        if p.device not in self._generators:
            self._generators[p.device] = unseeded(p.device)
        dtype = torch.promote_types(p.dtype, torch.float32)
        like = torch.empty((), dtype=dtype, device=p.device).expand(p.shape)
        generator = self._generators[p.device] if self.generator is None else self.generator
        noise: Tensor = _generate_noise(
            self.noise_multiplier * norm, like, generator, self.secure_mode
        )
        return noise

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.original_optimizer.zero_grad(set_to_none)
        self._pending, self._stamps = None, {}


def _refuse_other_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raise if an optimiser would change a private model without noise and without an account."""
    for private in filter(None, [reference() for reference in list(optimizers.values())]):
        if private.is_stepping or optimizer is private:
            continue
        params = (p for group in optimizer.param_groups for p in group["params"])
        stepped = [id(p) for p in params if p.grad is not None]
        if names := [private.names[key] for key in stepped if key in private.names]:
            raise PrivacyError(
                f"{type(optimizer).__name__} would change {listed(names)} of a private model "
                "without noise. Step only the optimiser that `make_private` returned, and give it "
                "all trained parameters, in several groups if need be."
            )


register_optimizer_step_pre_hook(_refuse_other_steps)
