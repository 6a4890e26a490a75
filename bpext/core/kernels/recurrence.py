"""One direction of a recurrent layer, and the gradients at its gates, which no kernel shows.

Once the hidden states are known, two products restore the gates of all steps, and all slopes with
them. Only the gradient of the state then has to go step by step, in a few calls each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bpext.core.kernels.matmul import matmul

#: The modes, as cuDNN and oneDNN number them.
RELU, TANH, LSTM, GRU = range(4)


class Factors(NamedTuple):
    """For a weight, the gradient [V, T, B, out] at its product, and its operand [T, B, in]."""

    grads: Tensor
    operand: Tensor | None


class Direction(NamedTuple):
    """The parameters and the first state of one direction of one layer.

    Attributes:
        weights: That of the input and that of the state. `biases` has the same two, or none.
        projection: What an LSTM may multiply its state by.
    """

    mode: int
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    projection: Tensor | None
    hidden: Tensor
    cell: Any
    reverse: bool

    def _order(self, steps: int) -> range:
        return range(steps)[::-1] if self.reverse else range(steps)

    def run(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the states [T, B, H] for inputs [T, B, in], the last one, and the last cell."""
        hidden, cell, steps = self.hidden, self.cell, inputs.unbind()
        states, arguments = list(steps), (*self.weights, *self.biases)
        for step in self._order(len(steps)):
            if self.projection is not None:  # The cell's kernel wants states of one width.
                gates = self._from_inputs(steps[step]) + self._from_states(hidden)
                enter, forget, update, leave = gates.chunk(4, 1)
                cell = torch.addcmul(forget.sigmoid() * cell, enter.sigmoid(), update.tanh())
                hidden = F.linear(leave.sigmoid() * cell.tanh(), self.projection)
            elif self.mode == LSTM:
                hidden, cell = torch.lstm_cell(steps[step], (hidden, cell), *arguments)
            else:
                hidden = _CELLS[self.mode](steps[step], hidden, *arguments)
            states[step] = hidden
        return torch.stack(states), hidden, cell

    def _from_inputs(self, inputs: Tensor) -> Tensor:
        product = matmul(inputs, self.weights[0].T)
        return product + self.biases[0] if self.biases else product

    def _from_states(self, states: Tensor) -> Tensor:
        product = matmul(states, self.weights[1].T)
        return product + self.biases[1] if self.biases else product

    def factors(self, inputs: Tensor, states: Tensor, *grads: Tensor | None) -> list[Factors]:
        """Return those of the weights, the biases and the projection.

        `grads` are at the states [V, T, B, H], the last state and the last cell [V, B, H].
        """
        before = _shifted(states, self.hidden, self.reverse)
        columns = len(next(x for x in grads if x is not None))
        zeros = states.new_zeros(()).expand(columns, *states.shape)
        arriving = list((zeros if grads[0] is None else grads[0]).unbind(1))
        last = self._order(len(states))[-1]
        if grads[1] is not None:
            arriving[last] = arriving[last] + grads[1]
        more: list[Factors] = []
        if self.mode == LSTM:
            at_inputs, more = self._through_lstm(inputs, before, arriving, grads[2])
            at_states = at_inputs
        elif self.mode == GRU:
            at_inputs, at_states = self._through_gru(inputs, before, arriving)
        else:
            at_inputs = at_states = self._through_plain(states, arriving)
        biases = [Factors(at_inputs, None), Factors(at_states, None)] if self.biases else []
        return [Factors(at_inputs, inputs), Factors(at_states, before), *biases, *more]

    def _at_state(self, arriving: Tensor, later: Tensor | None) -> Tensor:
        """Add to a state's gradient [V, B, H] what comes from the gates of the next step."""
        if later is None:
            return arriving
        rows = later.flatten(0, 1)
        if rows.is_cpu:
            return arriving + matmul(rows, self.weights[1]).view(arriving.shape)
        return torch.addmm(arriving.flatten(0, 1), rows, self.weights[1]).view(arriving.shape)

    def _through_plain(self, states: Tensor, arriving: list[Tensor]) -> Tensor:
        slopes = (1 - states.square() if self.mode == TANH else states.sign()).unbind()
        gates, later = list(arriving), None
        for step in reversed(self._order(len(states))):
            later = gates[step] = self._at_state(arriving[step], later) * slopes[step]
        return torch.stack(gates, 1)

    def _through_gru(
        self, inputs: Tensor, before: Tensor, arriving: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        x, h = self._from_inputs(inputs).chunk(3, -1), self._from_states(before).chunk(3, -1)
        reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        new = torch.addcmul(x[2], reset, h[2]).tanh()
        at_new = (1 - keep) * (1 - new.square())
        at_reset, at_keep = at_new * h[2] * reset * (1 - reset), (before - new) * keep * (1 - keep)
        slopes = torch.stack([at_reset, at_keep, at_new * reset], 2)
        totals, later, kept = list(arriving), None, None
        for step in reversed(self._order(len(before))):
            own = arriving[step] if kept is None else torch.addcmul(arriving[step], *kept)
            totals[step] = self._at_state(own, later)
            later = (totals[step][:, :, None] * slopes[step]).flatten(2)
            kept = totals[step], keep[step]
        total = torch.stack(totals, 1)[:, :, :, None]
        at_inputs = total * torch.stack([at_reset, at_keep, at_new], 2)
        return at_inputs.flatten(3), (total * slopes).flatten(3)

    def _through_lstm(
        self, inputs: Tensor, before: Tensor, arriving: list[Tensor], at_cell: Tensor | None
    ) -> tuple[Tensor, list[Factors]]:
        steps, order = len(before), self._order(len(before))
        products = matmul(inputs, self.weights[0].T).add_(matmul(before, self.weights[1].T))
        if self.biases:
            products += self.biases[0] + self.biases[1]
        enter, forget, update, leave = products.chunk(4, -1)
        enter, forget, leave = enter.sigmoid(), forget.sigmoid(), leave.sigmoid()
        update, forgets = update.tanh(), forget.unbind()
        added, cells, cell = enter * update, [self.cell] * steps, self.cell
        for step in order:
            cell = cells[step] = torch.addcmul(added[step], forgets[step], cell)
        after = torch.stack(cells)
        squashed = after.tanh()
        shown = leave * squashed
        into_cell = torch.addcmul(leave, shown, squashed, value=-1).unbind()
        kept = forget * _shifted(after, self.cell, self.reverse)
        # The first three gates are reached through the cell, and the last through the state.
        through_cell = [(added, added, enter), (kept, kept, forget), (enter, added, update)]
        slopes = [torch.addcmul(*x, value=-1) for x in (*through_cell, (shown, shown, leave))]
        by_step = torch.cat(slopes, -1).unbind()
        gates, totals, later = list(arriving), list(arriving), None
        carried = None if at_cell is None else (at_cell, at_cell.new_ones(()))
        for step in reversed(order):
            state = totals[step] = self._at_state(arriving[step], later)
            state = state if self.projection is None else state @ self.projection
            cell = state * into_cell[step]
            cell = cell if carried is None else cell.addcmul_(*carried)
            later = gates[step] = torch.cat([cell, cell, cell, state], -1) * by_step[step]
            carried = cell, forgets[step]
        more = [] if self.projection is None else [Factors(torch.stack(totals, 1), shown)]
        return torch.stack(gates, 1), more


def _shifted(steps: Tensor, first: Tensor, reverse: bool) -> Tensor:
    """Return what came before each step."""
    return torch.cat([steps[1:], first[None]] if reverse else [first[None], steps[:-1]])


_CELLS: dict[int, Any] = {RELU: torch.rnn_relu_cell, TANH: torch.rnn_tanh_cell, GRU: torch.gru_cell}
