"""Run a user's model for a diagnosis, and leave no trace of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bpext.context import backpack
from bpext.core.engine.report import reports
from bpext.core.recording.models import refuse_shards
from bpext.errors import UsageError
from bpext.extensions.firstorder import sample_sums
from bpext.instrument import temporarily_extended
from bpext.utils.generators import fork_rng

_HOW_TO_PASS = (
    "If those are not its arguments: `explain(model, *args, **kwargs)` takes them as the model "
    "does, and `check(model, loss, inputs, targets)` takes one argument, a tuple of several, or a "
    "dict of keywords, with the targets apart."
)


@contextmanager
def without_trace(*modules: nn.Module, extended: bool = False) -> Iterator[None]:
    """Suspend open `backpack` blocks; then restore results, buffers and torch's random streams.

    Blocks that follow one another therefore draw the same random numbers. The modules are
    `extended` inside the block if that is asked for.
    """
    if any(is_lazy(tensor) for one in modules for tensor in (*one.parameters(), *one.buffers())):
        raise UsageError("The model has lazy layers that are not initialised. Call it once first.")
    refuse_shards(modules[0], "A diagnosis")
    with ExitStack() as stack:
        stack.enter_context(backpack())
        stack.enter_context(torch.enable_grad())
        tables: list[MutableMapping[Any, Any]] = [reports, sample_sums.filed]
        tables += [vars(parameter) for module in modules for parameter in module.parameters()]
        for table in tables:
            stack.callback(_reset, table, dict(table))
        for module in modules:
            stack.enter_context(same_state_afterwards(module))
            if extended:
                stack.enter_context(temporarily_extended(module))
        yield


@contextmanager
def same_state_afterwards(module: nn.Module) -> Iterator[None]:
    """Let a block run `module` on copies of its buffers, and on forks of the random streams."""
    with ExitStack() as stack:
        for part in module.modules():
            for name, buffer in list(part._buffers.items()):
                stack.callback(part._buffers.__setitem__, name, buffer)
                part._buffers[name] = None if buffer is None else buffer.clone()
        stack.enter_context(fork_rng(parameter.device for parameter in module.parameters()))
        yield


def _reset(table: MutableMapping[Any, Any], content: Mapping[Any, Any]) -> None:
    table.clear()
    table.update(content)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to the tensors in nested tuples, lists and mappings.

    A pytree would not open a mapping that nobody has registered, such as a tokenizer's batch.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, item) for item in value)
    return value


def call_on_copies(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the model on copies of its tensor arguments, which it may change in place."""
    copies: dict[int, Tensor] = {}

    def copied(value: Any) -> Any:
        # Attention layers test whether their query is their key, so each tensor gets one copy.
        return copies.setdefault(id(value), value.clone()) if type(value) is Tensor else value

    try:
        return model(*map(copied, args), **{key: copied(value) for key, value in kwargs.items()})
    except (TypeError, AttributeError) as error:
        given = [*(type(x).__name__ for x in args), *(f"{key}=..." for key in kwargs)]
        note = f"bpext called `model({', '.join(given)})`. {_HOW_TO_PASS}"
        if hasattr(error, "add_note"):
            error.add_note(note)
        else:  # Python 3.10
            error.args = (f"{error}\n{note}",)
        raise
