"""Learn in two runs whose each row is, inside a Function's `backward` and in its results.

In one run, each sample's gradient is scaled by a power of two of its own. A row that belongs to one
sample then scales by exactly that, and no kernel has to be understood. Where a weight's gradient is
a sum of products over such rows, as in a fused or chunked head, those are its per-sample factors.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bpext.core import torch_api
from bpext.core.graph import functions, nodes
from bpext.core.graph.ledger import Ledger, Term, WithLedger
from bpext.core.graph.operations import Edge, Operation
from bpext.core.kernels.precision import widen
from bpext.core.samples.layout import NOBODY, Layout
from bpext.core.samples.measuring import Fitting, Known, likely_layouts, noise

#: One run tells so many samples apart, by the factors 1, -1, 2, -2, 4 and so on.
_BASE = 64
#: Numbers that underflow in one run do not in the other, and so differ by up to this.
_UNDERFLOW = 1e-28
_FOUND = "bpext_scaling"


class Group(NamedTuple):
    """Products over the same rows, such as a chunk of tokens with each chunk of a vocabulary.

    Attributes:
        owners: The sample of each row, on the host.
        is_flipped: The gradients are the factor along the weight's columns.
    """

    terms: list[Term]
    owners: Tensor
    is_flipped: bool


class Findings(NamedTuple):
    """By input: the layouts that fit, and the products that a weight's gradient is the sum of."""

    layouts: Fitting
    groups: dict[int, list[Group]]


def can_examine(op: Operation) -> bool:
    """Float16 has no room for the factors."""
    is_own = op.kind == "Function" and not torch_api.is_compiled(op.node)
    edges = [*(Edge(op, slot) for slot in op.read_slots), *filter(None, op.inputs)]
    return is_own and all(x.dtype in (torch.bfloat16, torch.float32, torch.float64) for x in edges)


def findings(op: Operation, outputs: Known) -> Findings:
    """Examine a node once for these layouts of its outputs."""
    known, key = op.node.metadata.setdefault(_FOUND, {}), tuple(outputs.items())
    if key not in known:
        is_plain = all(type(x) is Layout and x.samples > 1 for x in outputs.values())
        with torch.no_grad():
            known[key] = _examine(op, outputs) if is_plain and can_examine(op) else Findings({}, {})
    found: Findings = known[key]
    return found


def output_layouts(op: Operation, inputs: Known) -> Fitting | None:
    """Return the layouts of outputs that have a row for each of the inputs' rows, if those hold."""
    index, first = next(iter(inputs.items()))
    rows = op.input(index).shape[first.axis] if type(first) is Layout else None
    if any(op.shapes[slot][first.axis :][:1] != (rows,) for slot in op.read_slots if rows):
        return None
    outputs = dict.fromkeys(sorted(op.read_slots), first)
    found = findings(op, outputs).layouts
    holds = all(layout in found.get(index, ()) for index, layout in inputs.items())
    return {slot: [layout] for slot, layout in outputs.items()} if holds else None


class _Run(WithLedger):
    """A run that notes a number for each row of each product's factors.

    Attributes:
        parts: The fingerprint of each of the given `terms`, and the dtype of its factors.
    """

    def __init__(self, terms: Iterable[Term] = ()) -> None:
        super().__init__(Ledger(self._note))
        self.terms = list(terms)
        self.prints: list[tuple[Tensor, Tensor]] = []
        self.parts: dict[Term, tuple[Tensor, torch.dtype]] = {}

    def _note(self, number: int, left: Tensor, right: Tensor) -> None:
        self.prints.append(prints := (_fingerprint(left), _fingerprint(right)))
        for term in [term for term in self.terms if term.number == number]:
            rows, other = (right, prints[0]) if term.is_flipped else (left, prints[1])
            self.parts[term] = widen(rows).T @ other * term.scale, rows.dtype


def _fingerprint(rows: Tensor) -> Tensor:
    rows = widen(rows)
    return rows @ torch.arange(1, rows.shape[1] + 1, device=rows.device).to(rows).mul_(2.4).sin_()


def _factors(owners: Tensor, digit: int) -> Tensor:
    code = owners // _BASE**digit % _BASE
    return ((1 - code % 2 * 2) * 2 ** (code // 2)).where(owners != NOBODY, 0)


def _examine(op: Operation, outputs: Known) -> Findings:
    first = next(iter(outputs.values()))
    weights = [index for index, x in enumerate(op.inputs) if x and x.op.rearranged_leaf]
    others = [index for index, x in enumerate(op.inputs) if x and index not in weights]

    def run(mode: _Run, digit: int | None) -> list[Tensor | None]:
        grads: list[Tensor | None] = [None] * len(op.shapes)
        for slot, layout in outputs.items():
            seed = noise(Edge(op, slot), slot)
            owners = layout.owner_tensor(seed.shape, seed.device)
            grads[slot] = seed * (owners != NOBODY if digit is None else _factors(owners, digit))
        return functions.run_in(mode, op, grads, copies=False)

    def of_others(results: Sequence[Tensor | None]) -> dict[int, Tensor]:
        return {index: nodes.fitted(results[index], op.input(index)).clone() for index in others}

    scaled, scaled_results, terms = [], [], {}
    for digit in range(max(1, math.ceil(math.log(first.samples - 0.5, _BASE)))):
        results = run(mode := _Run(), digit)
        terms = {i: mode.ledger.terms_of(x) for i in weights if (x := results[i]) is not None}
        scaled.append(mode)
        scaled_results.append(of_others(results))
        del results
    results = run(plain := _Run(term for own in terms.values() for term in own), None)
    layouts = {
        index: _fitting(x, [one[index] for one in scaled_results], first)
        for index, x in of_others(results).items()
    }
    exact = [index for index, own in terms.items() if _is_sum_of(results[index], own, plain)]
    groups = {index: _groups(terms[index], plain, scaled, first.samples) for index in exact}
    return Findings(layouts, {index: own for index, own in groups.items() if own})


def _agree(scaled: Tensor, expected: Tensor) -> bool:
    return bool(((scaled - expected).abs() <= _UNDERFLOW).all())


def _fitting(plain: Tensor, scaled: Sequence[Tensor], given: Layout) -> list[Layout]:
    """List the likely layouts by which a result has scaled, those on the given axis first."""
    axes = sorted(range(plain.ndim), key=lambda axis: axis != given.axis) if plain.any() else []
    likely = [x for axis in axes for x in likely_layouts(given, axis, plain.shape[axis]) if x]

    def fits(layout: Layout) -> bool:
        owners = layout.owner_tensor(plain.shape, plain.device)
        has_no_stray = not (plain * (owners == NOBODY)).any()
        expected = (plain * _factors(owners, digit) for digit in range(len(scaled)))
        return has_no_stray and all(map(_agree, scaled, expected))

    return list({layout.axis: layout for layout in filter(fits, likely[::-1])}.values())[::-1]


def _is_sum_of(result: Tensor | None, terms: list[Term], run: _Run) -> bool:
    """Check what the ledger has guessed against the gradient that the Function has returned."""
    if result is None or not terms or not run.parts.keys() >= set(terms):
        return False
    expected = _fingerprint(result.reshape(terms[0].total, -1))
    found = torch.zeros_like(expected)
    for term in terms:
        part, dtype = run.parts[term]
        if term.width * term.total != result.numel() or len(part) != term.height:
            return False
        found[term.row : term.row + term.height] += part
    rounding = max(torch.finfo(result.dtype).eps, torch.finfo(dtype).eps)
    return bool((found - expected).norm() <= rounding**0.6 * expected.norm())


def _groups(terms: list[Term], plain: _Run, scaled: Sequence[_Run], samples: int) -> list[Group]:
    """Sort the terms by their rows. Return nothing unless each row is one sample's."""
    groups: list[Group] = []
    for term in terms:
        owners = _owners(term.number, plain, scaled)
        if owners is None or (owners >= samples).any():
            return []
        inputs = _right_print(plain, term)
        is_flipped = not inputs.equal(_right_print(scaled[0], term))
        # Only a factor that no gradient has entered is sure to be the same in the real run too.
        for place, group in enumerate(groups if term.width > 1 and not is_flipped else ()):
            if not group.is_flipped and _right_print(plain, group.terms[0]).equal(inputs):
                both = torch.stack([group.owners, owners])
                if ((both == both.amax(0)) | (both == NOBODY)).all():
                    groups[place] = Group([*group.terms, term], both.amax(0), False)
                    break
        else:
            groups.append(Group([term], owners, is_flipped))
    return groups


def _right_print(run: _Run, term: Term) -> Tensor:
    return run.prints[term.number][0 if term.is_flipped else 1]


def _owners(number: int, plain: _Run, scaled: Sequence[_Run]) -> Tensor | None:
    """Return the sample of each row of a product, or `NOBODY` for one that is zero."""
    if any(len(run.prints) != len(plain.prints) for run in scaled):
        return None
    before = plain.prints[number][0].double() * plain.prints[number][1]
    owners = torch.zeros_like(before, dtype=torch.long)
    is_zero = before == 0
    for digit, run in enumerate(scaled):
        left, right = run.prints[number]
        if left.shape != before.shape:
            return None
        ratio = ((after := left.double() * right) / before).where(~is_zero, 1)
        power = ratio.abs().log2().round().nan_to_num(0).clamp(0, _BASE // 2 - 1)
        code = 2 * power.long() + (ratio < 0)
        if not _agree(after, before * _factors(code, 0)):
            return None
        owners += code * _BASE**digit
    return owners.where(~is_zero, NOBODY).cpu()
