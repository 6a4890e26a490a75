"""Build one parameter's result from successive blocks of columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from bpext.core.forms import Form
from bpext.core.forms.statistics import dense
from bpext.core.kernels import memory
from bpext.core.kernels.needs import Need, Summary
from bpext.core.kernels.precision import result_dtype
from bpext.errors import UsageError


class Reducer(ABC):
    """The builder of one parameter's result, from the forms of successive blocks of columns.

    Attributes:
        needs: What it reads off a form. With none, it gets each form in its own structure.
        adds_up: The result is the sum of its only need's values, with their signs.
    """

    needs: frozenset[Need] = frozenset()
    adds_up = False

    @abstractmethod
    def add(self, form: Form, summary: Summary, sign: float | Tensor) -> None:
        """Take the next block. `sign` is that of all its columns, or one for each."""

    @abstractmethod
    def result(self) -> Any: ...


class PerSampleColumns:
    """One parameter's columns c[v, n], whose outer products add up to its Gauss-Newton block.

    `columns[need]` is a statistic of all of them that the extension's `needs` lists:
    `SUM_OF_SQUARES` (P), `SAMPLE_SQUARES` [N, *P], `SQUARED_NORMS` [N] or `DENSE` [V, N, *P].

    Attributes:
        parameter: Whose they are.
        name: Its name in the extended model.
    """

    def __init__(self, found: Summary, parameter: Tensor, name: str) -> None:
        self._found, self.parameter, self.name = found, parameter, name

    def __getitem__(self, need: Need) -> Tensor:
        if need not in self._found:
            raise UsageError(f"The columns are not kept. List {need} in the class's `needs`.")
        return self._found[need]


class Gathering(Reducer):
    """The reducer that gathers a statistic's needs for its `evaluate`."""

    def __init__(self, extension: Any, leaf: Tensor, name: str, count: int) -> None:
        self.extension, self.parameter, self.name, self.count = extension, leaf, name, count
        self.needs, self.adds_up, self.filled = frozenset(extension.needs), extension.is_its_need, 0
        self.found: Summary = {}

    def for_all_columns_at_once(self) -> Gathering:
        """Read the norms off the squares, since a form gives them for one column only."""
        if Need.SQUARED_NORMS in self.needs:
            self.needs = self.needs - {Need.SQUARED_NORMS} | {Need.SAMPLE_SQUARES}
        return self

    def add(self, form: Form, summary: Summary, sign: float | Tensor) -> None:
        for need in self.needs:
            if need is Need.DENSE:
                self._stack(summary[need].to(self.parameter.dtype))
            elif isinstance(sign, Tensor):
                squares = torch.tensordot(sign, dense(form).square(), 1)
                self._include(need, squares.sum(0) if need is Need.SUM_OF_SQUARES else squares, 1)
            else:
                self._include(need, summary[need], sign)

    def _include(self, need: Need, values: Tensor, sign: float) -> None:
        if (total := self.found.get(need)) is None:
            self.found[need] = values if sign > 0 else -values
        elif torch.is_grad_enabled():
            self.found[need] = total.add(values, alpha=sign)
        else:
            total.add_(values, alpha=sign)

    def _stack(self, block: Tensor) -> None:
        if len(block) >= self.count:
            self.found[Need.DENSE] = block
            return
        if not self.filled:
            self.found[Need.DENSE] = memory.allocate((self.count, *block.shape[1:]), block)
        self.found[Need.DENSE][self.filled : self.filled + len(block)] = block
        self.filled += len(block)

    def result(self) -> Any:
        if Need.SQUARED_NORMS in self.extension.needs and Need.SQUARED_NORMS not in self.needs:
            squares = self.found[Need.SAMPLE_SQUARES]
            self.found[Need.SQUARED_NORMS] = squares.reshape(len(squares), -1).sum(1)
        value = self.extension.evaluate(PerSampleColumns(self.found, self.parameter, self.name))
        is_kept = not isinstance(value, Tensor) or value.dtype is self.parameter.dtype
        return (
            value
            if is_kept or not value.is_floating_point()
            else value.to(result_dtype(self.parameter))
        )
