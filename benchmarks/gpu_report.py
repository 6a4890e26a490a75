"""Run all that needs a real card, and write one file that can be sent to the maintainers.

Each part has a process and a time limit of its own, so one that fails or hangs spoils no other. The
file holds versions, the card's name, test results and timings, and nothing of your data.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_CAPTURE = "capture or captured"
_MACHINE = "import torch; from benchmarks import gpu; print(gpu.machine(torch.device('{device}')))"


class Part(NamedTuple):
    title: str
    seconds: int
    arguments: list[str]


def parts(device: str, tiny: bool) -> list[Part]:
    """List the parts. Their limits add up to less than ten minutes."""
    options = ["--device", device, *["--tiny"] * tiny]
    return [
        Part("Machine", 25, ["-c", _MACHINE.format(device=device)]),
        Part("Tests", 90, [*_PYTEST, "test/test_cuda.py", "-k", f"not ({_CAPTURE})"]),
        Part("Graph capture", 40, [*_PYTEST, "test/test_cuda.py", "-k", _CAPTURE]),
        Part("Triton kernels", 90, [*_PYTEST, "test/core/kernels/triton_values.py"]),
        Part("Cost constants", 60, ["-m", "benchmarks.gpu_costs", *options]),
        Part("Steps beside the peers", 290, ["-m", "benchmarks.gpu", "--no-write", *options]),
    ]


def run(part: Part, environment: dict[str, str]) -> tuple[str, str]:
    """Return how a part has ended, and what it has printed until then."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command, start = [sys.executable, "-u", *part.arguments], time.perf_counter()
        try:
            done = subprocess.run(
                command, stdout=output, stderr=output, env=environment, timeout=part.seconds
            )
            verdict = f"failed with status {done.returncode}" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
        output.seek(0)
        text = output.read().replace(str(Path.home()), "~")
    return f"{verdict}, after {time.perf_counter() - start:.0f} s", text


def write(chosen: list[Part], file: Path, environment: dict[str, str]) -> bool:
    """Run the parts, and tell whether all have passed. The file grows with each."""
    sections, verdicts = ["# bpext on a GPU\n"], []
    for part in chosen:
        verdict, text = run(part, environment)
        print(f"{part.title}: {verdict}", flush=True)
        sections.append(f"## {part.title}: {verdict}\n\n```text\n{text.strip()}\n```\n")
        file.write_text("\n".join(sections), encoding="utf-8")
        verdicts.append(verdict)
    return all(verdict.startswith("passed") for verdict in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default="gpu-report.md")
    parser.add_argument("--on-cpu", action="store_true", help="try the script, with tiny models")
    options = parser.parse_args()
    device = "cpu" if options.on_cpu else "cuda"
    environment = os.environ | {"DEVICE": device, "TRITON_INTERPRET": str(int(options.on_cpu))}
    has_passed = write(parts(device, options.on_cpu), options.file, environment)
    print(f"Wrote {options.file}")
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
