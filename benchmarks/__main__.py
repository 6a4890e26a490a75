"""Run the benchmarks, store the figures, and redraw the manual's tables and chart.

Each part replaces its own entry of results.json, so they can be run one at a time.
"""

from __future__ import annotations

import argparse
import json
import warnings
from typing import Any

from benchmarks import compiled as compiled_models
from benchmarks import report, timing
from benchmarks.footprint import in_fresh_process
from benchmarks.library_models import LIBRARY_MODELS
from benchmarks.narrow_models import NARROW_MODELS
from benchmarks.overhead import times, under_autocast
from benchmarks.scattered import SCATTERED, scattered_cell
from benchmarks.targets import SPEED
from benchmarks.workloads import WORKLOADS

STATISTICS = ("BatchL2Grad", "Variance")


def shown(label: str, value: Any) -> Any:
    print(label, json.dumps(value), flush=True)
    return value


def speed(options: argparse.Namespace) -> dict[str, Any]:
    rounds = options.rounds, options.peer_rounds
    return {
        quantity: {
            name: shown(f"{name} {quantity}", timing.workload_row(name, quantity, *rounds))
            for name in WORKLOADS
        }
        for quantity in SPEED
    }


def overhead(options: argparse.Namespace) -> dict[str, Any]:
    rows = {name: shown(name, times(name)) for name in NARROW_MODELS}
    return {"time": rows} | shown("autocast", under_autocast())


def together(options: argparse.Namespace) -> dict[str, Any]:
    return {name: shown(name, timing.together(name, options.rounds)) for name in WORKLOADS}


def libraries(options: argparse.Namespace) -> dict[str, Any]:
    return {name: shown(name, timing.library_row(name, STATISTICS, 5)) for name in LIBRARY_MODELS}


def scattered(options: argparse.Namespace) -> dict[str, Any]:
    return {
        name: shown(name, {q: scattered_cell(name, q, options.rounds) for q in STATISTICS})
        for name in SCATTERED
    }


def compiled(options: argparse.Namespace) -> dict[str, Any]:
    rows = ((x, compiled_models.row(x, options.peer_rounds > 0)) for x in compiled_models.MODELS)
    return {name: shown(name, row) for name, row in rows}


def _peak_ratios(problem: str) -> dict[str, float]:
    unit = in_fresh_process(problem, "plain")["peak"]
    return {quantity: in_fresh_process(problem, quantity)["peak"] / unit for quantity in STATISTICS}


def memory(options: argparse.Namespace) -> dict[str, Any]:
    return {name: shown(name, _peak_ratios(name)) for name in ("cnn", "resnet", "transformer")}


def scaling(options: argparse.Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {"sizes": {}, "first step": {}}
    for problem in ("tower", "tower, 10x batch", "tower, 10x depth"):
        row = {"time": timing.workload_row(problem, "Variance", options.rounds, 0)["bpext"]}
        peaks = [in_fresh_process(problem, quantity)["peak"] for quantity in ("Variance", "plain")]
        found["sizes"][problem] = shown(problem, row | {"memory": peaks[0] / peaks[1]})
    for problem in WORKLOADS:
        run = in_fresh_process(problem, "Variance", 4)
        found["first step"][problem] = shown(problem, run["first"] / run["steady"])
    found["growth"] = shown("growth", in_fresh_process("small tower", "Variance", 1000)["growth"])
    peaks = [in_fresh_process(f"{count} classes", "DiagGGNExact")["peak"] for count in (100, 1000)]
    found["classes"] = shown("classes", peaks[1] / peaks[0])
    return found


PARTS = {
    part.__name__: part
    for part in (overhead, speed, together, libraries, scattered, compiled, memory, scaling)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer-rounds", type=int, default=3, help="0 leaves the peers out")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = json.loads(report.RESULTS.read_text()) if report.RESULTS.exists() else {}
    for name in options.parts:
        results |= {name: PARTS[name](options), "machine": report.machine()}
        report.RESULTS.write_text(json.dumps(report.rounded(results), indent=1) + "\n")
    report.write(results)
    print("Missed:", ", ".join(report.misses(results)) or "no target")


if __name__ == "__main__":
    main()
