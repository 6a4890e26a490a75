"""Time whole steps on a GPU beside the peers, and write the table into the manual and the README.

With --tiny, or with only some of the models, it prints the table and writes nothing.
"""

from __future__ import annotations

import argparse
import copy
import gc
import json
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import nn

from benchmarks import gpu_steps, report
from benchmarks.gpu_models import GPU_MODELS, Workload
from benchmarks.steps import Step

RESULTS = report.RESULTS.with_name("gpu_results.json")
STATISTICS = ("BatchL2Grad", "Variance", "ClippedGrad")
QUANTITIES = ("idle", *STATISTICS, "DiagGGNMC", "KFAC")
#: A step's "ms" and "bytes", or the "error" that it raised.
Figures = dict[str, Any]


def measure(step: Step, device: torch.device, rounds: int) -> Figures:
    """The median time after a warm-up, and the peak of memory above the resting level."""
    on_gpu, seconds = device.type == "cuda", []
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(2):
        step()
    wait()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated() if on_gpu else 0
    for _ in range(rounds):
        start = time.perf_counter()
        step()
        wait()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - resting if on_gpu else None
    return {"ms": 1e3 * statistics.median(seconds), "bytes": peak}


def attempt(make: Callable[[Workload, nn.Module], Step], work: Workload, rounds: int) -> Figures:
    try:
        return measure(make(work, copy.deepcopy(work.model)), work.x.device, rounds)
    except Exception as error:  # A peer may lack a layer, and anyone may run out of memory.
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    finally:
        gc.collect()


def column(name: str, work: Workload, rounds: int) -> dict[str, Any]:
    found: dict[str, Any] = {"plain": attempt(gpu_steps.plain, work, 2 * rounds)}
    if "error" in found["plain"]:
        raise SystemExit(f"A plain step of {name} failed: {found['plain']['error']}")
    for quantity in QUANTITIES:
        makers = {"bpext": partial(gpu_steps.extended, "bpext")}
        for peer, make in gpu_steps.PEERS.items():
            # BackPACK runs no other model, and keeps the activations of a failed attempt.
            if (
                name == "cnn" and quantity != "idle"
                if peer == "BackPACK"
                else quantity in STATISTICS
            ):
                makers[peer] = make
        cell = {who: attempt(partial(make, quantity), work, rounds) for who, make in makers.items()}
        print(name, quantity, json.dumps(report.rounded(cell)), flush=True)
        found[quantity] = cell
    return found


def _time_cell(cell: dict[str, Figures], unit: Figures) -> str:
    ratios = {who: one["ms"] / unit["ms"] for who, one in cell.items() if "ms" in one}
    ours = f"**{ratios.pop('bpext'):.2f}**" if "bpext" in ratios else "failed"
    peer = min(ratios, key=ratios.__getitem__, default=None)
    return ours if peer is None else f"{ours} ({ratios[peer]:.2f}, {peer})"


def _memory_cell(ours: Figures, unit: Figures) -> str:
    return f"{ours['bytes'] / unit['bytes']:.2f}" if ours.get("bytes") else "-"


def section(results: dict[str, Any]) -> str:
    columns = results["models"].values()
    rows: list[Sequence[Any]] = [["Plain step (ms)", *(one["plain"]["ms"] for one in columns)]]
    rows += ([q, *(_time_cell(one[q], one["plain"]) for one in columns)] for q in QUANTITIES)
    rows += (
        [f"Peak memory, {q}", *(_memory_cell(one[q]["bpext"], one["plain"]) for one in columns)]
        for q in QUANTITIES[:3]
    )
    return (
        "The time and memory of a whole step, in plain training steps. The fastest of BackPACK, "
        "Opacus and `torch.func` that ran is in brackets.\n\n"
        + report.table(["", *results["models"]], rows)
        + f"\nFrom `{results['command']}` on {results['machine']}.\n"
    )


def machine(device: torch.device) -> str:
    if device.type != "cuda":
        return report.machine()
    triton = next((one.version for one in metadata.distributions(name="triton")), "absent")
    card = torch.cuda.get_device_name(device)
    return f"one {card} (CUDA {torch.version.cuda}, Triton {triton}), {report.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--models", nargs="+", default=list(GPU_MODELS), choices=list(GPU_MODELS))
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
    parser.add_argument("--no-write", action="store_true", help="leave the manual as it is")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device.index or 0)
    elif not (options.tiny and device.type == "cpu"):
        parser.error("it needs a CUDA device, or else --device cpu --tiny")
    warnings.simplefilter("ignore")
    command = "python -m benchmarks.gpu --tiny" if options.tiny else f"make bench DEVICE={device}"
    results = {"command": command, "machine": machine(device), "models": {}}
    for name in options.models:
        torch.manual_seed(0)
        with device:
            work = GPU_MODELS[name](lambda full, tiny: tiny if options.tiny else full)
        results["models"][name] = column(name, work, 1 if options.tiny else 9)
    print(section(results))
    if not (options.tiny or options.no_write) and options.models == list(GPU_MODELS):
        RESULTS.write_text(json.dumps(report.rounded(results), indent=1) + "\n")
        report.publish({"gpu": section(results)})


if __name__ == "__main__":
    main()
