"""Serve a weight inside a custom Function from the products that its `backward` adds up."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.forms import Dense, Form, Product, add_uses
from bpext.core.forms.ragged import Ragged
from bpext.core.graph import functions
from bpext.core.graph.ledger import Ledger, Term, WithLedger
from bpext.core.graph.operations import Operation
from bpext.core.kernels import memory
from bpext.core.kernels.precision import widen
from bpext.core.kernels.runs import Runs
from bpext.core.samples import scaling
from bpext.core.samples.cotangent import Cotangent
from bpext.core.samples.layout import NOBODY, Layout
from bpext.core.samples.scaling import Group
from bpext.errors import ResultTooLargeError, UnsupportedError

#: The key in a node's metadata of the capture of its real run, while the walks read that.
CAPTURED = "bpext_captured"


class Capture(torch_api.DispatchMode):
    """A mode that copies the factors of the products that `scaling` has found, in one more run."""

    def __init__(self, op: Operation, groups: Mapping[int, list[Group]], samples: int) -> None:
        super().__init__()
        self.op, self.groups, self.samples = op, groups, samples
        self.ledger = Ledger(self._note)
        self._waiting = [(x, term) for own in groups.values() for x in own for term in x.terms]
        self._failure: Exception | None = None
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(torch_api.holds_other_tensors, types)):
            return NotImplemented
        if (kernel := torch_api.custom_kernel(operator, args)) is not None:
            with self:
                return kernel(*args, **(kwargs or {}))
        return self.ledger.follow(lambda a, k: operator(*a, **k), operator, args, kwargs or {})

    def _note(self, number: int, *factors: Tensor) -> None:
        for group, term in [x for x in self._waiting if x[1].number == number]:
            left, right = factors[::-1] if term.is_flipped else factors
            if (len(left), left.shape[1], right.shape[1]) == (len(group.owners), *term[3:5]):
                try:
                    self._copy(group, term, left, right)
                except (ResultTooLargeError, torch.OutOfMemoryError) as error:
                    self._failure = error  # The user's backward has to run to its end.
                self._waiting = [x for x in self._waiting if x[1] is not term]

    def _copy(self, group: Group, term: Term, left: Tensor, right: Tensor) -> None:
        rows = slice(term.row, term.row + term.height)
        if term.width == 1:  # Its rows are added up at once.
            sums = widen(left).new_zeros(self.samples + 1, term.total)
            owners = group.owners.to(left.device) + 1
            sums[:, rows].index_add_(0, owners, widen(left) * right, alpha=term.scale)
            self._factors[id(group)] = sums[1:], right
            return
        if id(group) not in self._factors:
            whole = memory.allocate((len(left), term.total), left).zero_()
            self._factors[id(group)] = whole, right.clone()
        self._factors[id(group)][0][:, rows].add_(left, alpha=term.scale)

    def forms(self) -> dict[int, Form]:
        if self._failure is not None:
            raise self._failure
        if self._waiting:
            raise UnsupportedError(
                f"The backward of {self.op.label} takes other products for other gradients, so its "
                "weights cannot be served. Freeze them, or use an unfused version."
            )
        uses = {index: add_uses(list(map(self._form, own))) for index, own in self.groups.items()}
        return {index: _shaped(form, self.op.input(index).shape) for index, form in uses.items()}

    def _form(self, group: Group) -> Form:
        (left, right), owners, samples = self._factors[id(group)], group.owners, self.samples
        if group.terms[0].width == 1:
            return Dense(left[None])
        grads, inputs = (right, left) if group.is_flipped else (left, right)
        length, rest = divmod(len(owners), samples)
        places = torch.arange(len(owners), device="cpu")
        if not rest and ((owners == NOBODY) | (owners == places // length)).all():
            grads, inputs = (x.unflatten(0, (samples, length)) for x in (grads, inputs))
            return Product(grads[None], inputs, group.is_flipped)
        rows = Product(grads[None, None], inputs[None], group.is_flipped)
        return Ragged((rows, Runs(owners, samples)))


def _shaped(form: Form, shape: tuple[int, ...]) -> Form:
    return form.reshaped(shape) or Dense(form.explicit().reshape(1, form.samples, *shape))


def capture_for(
    op: Operation, outputs: Mapping[int, Layout], wanted: Collection[int]
) -> Capture | None:
    """Return what captures the forms of all `wanted` inputs, if it can."""
    if torch.is_grad_enabled() or not scaling.can_examine(op):
        return None
    groups = scaling.findings(op, outputs).groups
    if not groups.keys() >= set(wanted):
        return None
    return Capture(op, {i: groups[i] for i in wanted}, next(iter(outputs.values())).samples)


def forms_of(
    op: Operation, cotangents: Mapping[int, Cotangent], wanted: Collection[int]
) -> dict[int, Form]:
    """Return the forms from the real run if that was captured, or else from one more, or none."""
    outputs: Any = {slot: cotangent.layout for slot, cotangent in cotangents.items()}
    if op.kind != "Function" or any(len(x.tensor) > 1 or not x.layout for x in cotangents.values()):
        return {}
    if (capture := op.node.metadata.get(CAPTURED)) is None:
        if (capture := capture_for(op, outputs, wanted)) is None:
            return {}
        grads = [
            cotangents[x].tensor[0] if x in cotangents else None for x in range(len(op.shapes))
        ]
        functions.run_in(WithLedger(capture.ledger), op, grads, copies=False)
    found: dict[int, Form] = capture.forms()
    return found
