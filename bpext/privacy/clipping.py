"""The extension of one private backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bpext.core.engine.backward_pass import BackwardPass
from bpext.core.engine.plan import Plan
from bpext.core.forms import Form
from bpext.core.graph.operations import Operation
from bpext.errors import PrivacyError
from bpext.extensions import ClippedGrad
from bpext.privacy.knowledge import Piece, lasting, refuse


class Clipping(ClippedGrad):
    """Clips each example of a piece, by the marks that the check has put on the loss's terms.

    Args:
        piece: What the loss was computed from.
        groups: The optimiser's parameters with their norms. Any other gets the gradient zero.
        is_mean: The loss holds a factor 1 / N, which is taken out.
        finish: Is given this object when the pass has ended well.

    Attributes:
        totals: The clipped sums before any rounding to the parameters' dtypes, by their `id`.
        mark: What the check knows of each `.grad` that the pass leaves.
    """

    takes_held = False  # A second run could round otherwise, and so pass the bound.

    def __init__(
        self,
        piece: Piece,
        groups: list[dict[str, Any]],
        is_mean: bool,
        finish: Callable[[Clipping], None],
    ) -> None:
        super().__init__(1, replace_grad=True)
        self.piece, self.max_norm, self.finish = piece, groups, finish
        self.count = piece.size if is_mean else 1
        self.totals: dict[int, Tensor] = {}
        self.mark = lasting(piece, "it reads what comes from a gradient without noise")

    def start(self, backward: BackwardPass) -> None:
        backward.lost_term_error = PrivacyError
        own = {backward.graph.leaf_of(p) for group in self.max_norm for p in group["params"]}
        if others := [leaf.leaf for leaf in backward.wanted.keys() - own]:
            self.max_norm = [*self.max_norm, {"params": others, "max_norm": 0.0}]
        super().start(backward)
        backward.at_end(lambda: self.finish(self))

    def prepare(self, backward: BackwardPass, plan: Plan) -> None:
        is_marked = bool(backward.graph.survey.stated)
        if not is_marked or set(plan.batch_sizes()) - {self.piece.size}:
            refuse(
                "A fused or compiled function adds up the examples' losses out of sight",
                "Let it return a loss for each example.",
            )
        super().prepare(backward, plan)

    def _clip(self, backward: BackwardPass, group: Any) -> None:
        if group.kept and not all(x.isfinite().all() for x in _by_device(group.kept)):
            group.kept = _without_lost_examples(group.kept, self.piece.size)
        super()._clip(backward, group)

    def _factors(self, parts: Sequence[Tensor], max_norm: float) -> Tensor:
        weight = 0 if self.piece.draw.is_empty else self.count
        return super()._factors(parts, max_norm / self.count) * weight

    def _note_totals(self, leaves: list[Operation], totals: Sequence[Tensor] | Tensor) -> None:
        for leaf, total in zip(leaves, totals):
            # A hook of the parameter may change its gradient in place.
            self.totals[id(leaf.leaf)] = total.clone() if leaf.leaf._backward_hooks else total


def _by_device(kept: list[Any]) -> list[Tensor]:
    """Join the squared norms, so that each device is waited for once."""
    parts: dict[torch.device, list[Tensor]] = {}
    for *_, squares in kept:
        parts.setdefault(squares.device, []).append(squares)
    return [torch.cat(squares) for squares in parts.values()]


def _without_lost_examples(kept: list[Any], examples: int) -> list[Any]:
    """Drop those whose gradient is not finite, since even the factor zero would keep a NaN."""
    is_finite = torch.stack([x.isfinite().all(0).cpu() for x in _by_device(kept)]).all(0)
    if not is_finite.any():
        if examples > 1:  # One may have spoiled the others, in an operation that all share.
            refuse("No example's gradient is finite", "Look for an overflow or a missing value.")
        return []
    found = []
    for leaves, gradients, squares in kept:
        rest = is_finite.nonzero().flatten().to(squares.device)
        chosen = gradients.select(rest) if isinstance(gradients, Form) else gradients[:, :, rest]
        found.append((leaves, chosen, squares[:, rest]))
    return found
