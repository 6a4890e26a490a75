"""Keep the check on while a thread has pieces, and give their backward passes to the optimiser.

The check ends when every piece is spent and its epoch is over, or when the pieces are gone. Until
then it also sees what is computed from a batch after its step, such as a moving average.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from bpext.core import torch_api
from bpext.core.engine import dispatch
from bpext.core.graph.operations import Scan
from bpext.core.recording import records
from bpext.core.watch.memory import counting
from bpext.errors import PrivacyError
from bpext.privacy import knowledge
from bpext.privacy.following import Follower, refuse_record
from bpext.privacy.functions import Functions
from bpext.privacy.knowledge import PAD_ALIKE, Known, Piece, interned, refuse
from bpext.privacy.outcomes import BY_LENGTHS, BY_SIZE, TO_PYTHON

_OWN_LOSSES = "Give each example a loss of its own, and take the sum or the mean of these."
_VOUCH = (
    "If that number is a schedule, or is random, and is not made of the batch's size, pass "
    "numbers_ignore_batch_size=True. Otherwise remove it."
)


class Tracker:
    """The check of one thread."""

    def __init__(self) -> None:
        self.follower = Follower()
        self.functions = Functions(self.follower)
        for function in Tensor.backward, torch.autograd.backward:
            self.functions.handlers[function] = self._backward
        self._operators = torch_api.Observer(self.follower.observe)
        self._calls = torch_api.FunctionObserver(self._observe_call)
        self._pieces: weakref.WeakSet[Piece] = weakref.WeakSet()
        self._while_on: ExitStack | None = None
        self._thread, self._pauses = threading.current_thread(), 0

    def receive(self, piece: Piece, tensors: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Start to follow a batch's tensors, each of which comes with its owners."""
        if torch.is_inference_mode_enabled():  # Its end would turn the mode off unnoticed.
            return
        with self.paused():
            for x, ids in tensors:
                if owners := interned(ids):
                    knowledge.write(x, Known(piece, owners))
            self._pieces.add(piece)
            self.follower.piece = weakref.ref(piece)
            weakref.finalize(piece, self.end_if_done).atexit = False

    def adopted(self, x: Any) -> Any:
        """Give row n of a model's random input, such as a GAN's fakes, to example n.

        That is done in a copy, since the generator's own step reads the fakes again.
        """
        piece = self.follower.piece()
        if piece is None or piece.is_spent or not isinstance(x, Tensor):
            return x
        axis = piece.run.batch_dim
        with self.functions.hidden():
            has_rows = x.shape[axis : axis + 1] == (piece.size,)
            if has_rows and knowledge.is_random(x) and not x.requires_grad:
                x = x.clone()
                knowledge.write(x, Known(piece, interned(counting(x.shape, axis))))
        return x

    def end_if_done(self) -> None:
        """Turn the check off if no piece needs it. This may be called at any point of a program."""
        if not self._is_due() and not torch_api.inside_backward():
            self._settle()

    def _is_due(self) -> bool:
        return any(not x.is_spent or x.draw.epoch in x.run.open_epochs for x in self._pieces)

    def _observe_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._while_on is None:
            return function(*args, **kwargs)
        handler = None if self.follower.is_hidden else self.functions.handlers.get(function)
        try:
            return function(*args, **kwargs) if handler is None else handler(function, args, kwargs)
        except PrivacyError:
            self._pieces.clear()  # The traceback may keep them, and the check would stay on.
            self._settle()
            raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._settle()
        try:
            yield
        finally:
            self._pauses -= 1
            self._settle()

    def _settle(self) -> None:
        """Turn the check on or off, as the pieces need it."""
        if threading.current_thread() is not self._thread or torch.is_inference_mode_enabled():
            return
        is_due = self._is_due()
        if is_due and self._while_on is None:
            self._while_on = self._surroundings()
        elif not is_due and self._while_on is not None:
            self._while_on.close()
            self._while_on = None
        self._switch_operators(is_due and not self._pauses)
        self._calls.switch(is_due and not self._pauses)

    def _switch_operators(self, on: bool) -> None:
        if on and not self._operators.is_on():
            self._operators.start()
        elif not on:
            self._operators.stop()

    def _surroundings(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(torch_api.eagerly())  # A compiled kernel writes past the dispatcher.
        stack.enter_context(modules.register_module_buffer_registration_hook(self._on_state))
        stack.enter_context(modules.register_module_parameter_registration_hook(self._on_state))
        records.thread.has_given_samples = knowledge.is_private
        stack.callback(setattr, records.thread, "has_given_samples", None)
        return stack

    def _on_state(self, module: nn.Module, name: str, value: Tensor | None) -> None:
        if known := self.functions.read(value):
            for path, part in known.piece.run.model.named_modules():
                if part is module:
                    refuse_record(f"{path}.{name}".lstrip("."))

    def _backward(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a backward pass unseen, and offer it to the optimiser if the loss is private."""
        losses = torch_api.tensors_in(args[0])
        weights = kwargs.get("gradient", kwargs.get("grad_tensors"))
        weights = weights if isinstance(weights, (tuple, list)) else [weights] * len(losses)
        read = self.functions.read
        if not any(map(read, [*losses, *weights])):
            return self._unseen(function, args, kwargs)
        if len(losses) > 1 or weights[0] is not None or losses[0].ndim:
            terms = [(x if w is None else x * w).sum() for x, w in zip(losses, weights)]
            losses = [functools.reduce(torch.add, terms)]
            kwargs = {
                key: x for key, x in kwargs.items() if key not in ("gradient", "grad_tensors")
            }
        if (known := read(losses[0])) is None:
            return self._unseen(function, losses, kwargs)
        leaves: list[Tensor] = []

        def claim(request: Any, survey: Any) -> Any:
            leaves.extend(survey.scan.leaves.values())
            return known.piece.run.claim(known, request, survey)

        with dispatch.claimed_by(claim):
            self._unseen(function, losses, kwargs)
        with self.functions.hidden():
            # A pass that reaches no extended model is not offered.
            _mark_gradients(leaves or Scan(losses).leaves.values(), known.piece)
        return None

    def _unseen(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        was_on = self._operators.stop()
        try:
            with self.functions.hidden():
                return function(*args, **kwargs)
        finally:
            self._switch_operators(was_on)


def _mark_gradients(leaves: Iterable[Tensor], piece: Piece) -> None:
    """Follow the data into what learns without noise beside the private model, as a critic may."""
    grads = [x.grad for x in leaves if x.grad is not None and torch_api.has_memory(x.grad)]
    if others := [x for x in grads if not knowledge.is_private(x)]:
        mark = knowledge.lasting(piece, "it reads what has learnt from the data without noise")
        for x in others:
            knowledge.write(x, mark)


class _Trackers(threading.local):
    def __init__(self) -> None:
        self.tracker = Tracker()


_trackers = _Trackers()


def tracker() -> Tracker:
    return _trackers.tracker


def check_loss(loss: Known, is_mean: bool) -> None:
    """Raise unless the loss is the sum or the mean of terms that each read one example."""
    size = loss.piece.size
    if loss.cause:
        way_out = _OWN_LOSSES
        if BY_LENGTHS in loss.cause:
            way_out = PAD_ALIKE
        elif TO_PYTHON in loss.cause:
            way_out = "Log it afterwards."
        elif BY_SIZE in loss.cause:
            way_out = _VOUCH
        refuse(f"The loss is no sum of terms that each read one example: {loss.cause}", way_out)
    if size == 1:
        return
    steps: dict[int, set[Hashable]] = defaultdict(set)
    for key, examples in loss.steps:
        for example in examples:
            steps[example].add(key)
    is_alone = not loss.is_total and not loss.is_routed
    if is_alone or any(steps[example] != steps[1] for example in range(1, size + 1)):
        refuse("The loss treats examples differently by their place in the batch", _OWN_LOSSES)
    if -is_mean not in loss.powers:
        declared, other = ("mean", "sum") if is_mean else ("sum", "mean")
        if is_mean - 1 in loss.powers:
            cause = f'loss_reduction is "{declared}", but the loss is a {other} over the examples'
            refuse(cause, f'Pass loss_reduction="{other}", or change the loss.')
        refuse("The loss is scaled by the batch's size, beyond a sum or a mean", _OWN_LOSSES)
