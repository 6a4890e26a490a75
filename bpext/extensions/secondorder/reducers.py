"""Build one parameter's result from successive blocks of columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from bpext.core.curvature.kronecker import add_to
from bpext.core.forms import Form
from bpext.core.graph.operations import Operation
from bpext.core.kernels import memory
from bpext.core.kernels.needs import Need, Summary
from bpext.errors import UsageError
from bpext.extensions.firstorder.statistic import as_result


class Reducer(ABC):
    """The builder of one parameter's result, from the forms of successive blocks of columns."""

    @abstractmethod
    def add(self, form: Form, summary: Summary, sign: float) -> None:
        """Take the next block, its statistics for the extension's `needs`, and its sign."""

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

    def __init__(self, extension: Any, leaf: Operation, name: str, count: int) -> None:
        self.extension, self.leaf, self.name, self.count = extension, leaf, name, count
        self.found: Summary = {}
        self.filled = 0

    def add(self, form: Form, summary: Summary, sign: float) -> None:
        for need, values in summary.items():
            if need is Need.DENSE:
                self._stack(values.to(self.leaf.leaf.dtype))
            else:
                self.found[need] = add_to(self.found.get(need), values, sign)

    def _stack(self, block: Tensor) -> None:
        if len(block) >= self.count:
            self.found[Need.DENSE] = block
            return
        if not self.filled:
            self.found[Need.DENSE] = memory.allocate((self.count, *block.shape[1:]), block)
        self.found[Need.DENSE][self.filled : self.filled + len(block)] = block
        self.filled += len(block)

    def result(self) -> Any:
        if Need.SQUARED_NORMS in self.extension.needs and Need.SQUARED_NORMS not in self.found:
            squares = self.found[Need.SAMPLE_SQUARES]
            self.found[Need.SQUARED_NORMS] = squares.reshape(len(squares), -1).sum(1)
        value = self.extension.evaluate(PerSampleColumns(self.found, self.leaf.leaf, self.name))
        return as_result(value, self.leaf, is_gradient=False)
