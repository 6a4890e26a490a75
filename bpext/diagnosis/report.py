"""What `check` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Comparison(NamedTuple):
    """One result of one parameter. `error` is relative to the largest expected entry."""

    savefield: str
    parameter: str
    error: float
    remark: str = ""

    def __str__(self) -> str:
        found = self.remark or f"relative error {self.error:.1e}"
        return f"`{self.savefield}` of '{self.parameter}': {found}"


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. It is true if every comparison is within `rtol`."""

    comparisons: tuple[Comparison, ...]
    rtol: float

    @property
    def worst(self) -> Comparison:
        """The comparison with the largest error."""
        return max(self.comparisons, key=lambda comparison: comparison.error)

    @property
    def failures(self) -> list[Comparison]:
        """The comparisons beyond `rtol`, worst first."""
        failed = [one for one in self.comparisons if one.error > self.rtol]
        return sorted(failed, key=lambda comparison: -comparison.error)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        count, failures = len(self.comparisons), self.failures
        if failures:
            verdict = f"FAILED: {len(failures)} of {count} results differ from"
        else:
            verdict = f"passed: all {count} results match"
        lines = [f"check {verdict} the loop (rtol {self.rtol:.0e}). The worst:"]
        return "\n  ".join(lines + [str(one) for one in failures[:10] or [self.worst]])
