"""Count what a step at real widths costs the host, on the simulated device. It needs no GPU.

    python test/simulated_device.py -m benchmarks.launches [MODEL ...]
    python test/simulated_device.py -m benchmarks.launches --waits causal seq2seq masked timm

The first form counts kernel calls, in those of a plain step, and the calls of bpext's own Python
functions. The models run without their arithmetic. The second lists the architectures whose steady
step waits for the device more often than a plain one. Both exit with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import cProfile
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bpext
from benchmarks import gpu_models, gpu_steps, libraries, targets
from benchmarks.gpu_models import Workload
from benchmarks.steps import Step
from bpext.extensions import BatchL2Grad, Variance

_PACKAGE = str(Path(bpext.__file__).parent)


def _full(full: int, tiny: int) -> int:
    return full


def _short_gpt2() -> Workload:
    work = gpu_models.gpt2(_full)
    work.x = work.y = work.x.view(128, 128)[:64]
    return work


def _channels_last_resnet50() -> Workload:
    work = gpu_models.resnet50(_full)
    work.model.to(memory_format=torch.channels_last)
    work.x = work.x.contiguous(memory_format=torch.channels_last)
    return work


MODELS = {
    "gpt2": partial(gpu_models.gpt2, _full),
    "short_gpt2": _short_gpt2,
    "vit": partial(gpu_models.vit, _full),
    "resnet50": _channels_last_resnet50,
}


def _steady(device: Any, step: Step) -> tuple[int, Counter[str]]:
    """Return the kernel calls of a third step, and its waits by their line of code."""
    step(), step()
    with device.counting() as (calls, waits):
        step()
    return calls.total(), waits


def _python_calls(step: Step) -> int:
    # A profiler sees only its own thread, and autograd would start one for the card.
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        step()
    entries = profile.getstats()
    return sum(x.callcount for x in entries if _PACKAGE in getattr(x.code, "co_filename", ""))


def count_calls(device: Any, name: str) -> bool:
    """Print a model's figures, and tell whether they meet their targets."""
    with torch.device("cuda"):
        work = MODELS[name]()
    unit, plain_waits = _steady(device, gpu_steps.plain(work, work.model))
    print(f"{name}: a plain step makes {unit} kernel calls", flush=True)
    is_met = True
    for quantity, target in targets.LAUNCHES.items():
        step = gpu_steps.extended("bpext", quantity, work, work.model)
        calls, waits = _steady(device, step)
        more_waits = waits.total() - plain_waits.total()
        print(
            f"  {quantity:12} kernel calls {calls / unit:.2f} (target {target}), "
            f"waits {more_waits}, Python calls in bpext {_python_calls(step):,}",
            flush=True,
        )
        is_met &= calls / unit <= target and more_waits <= 0
    return is_met


def extra_waits(device: Any, task: str, name: str) -> Counter[str] | None:
    """Return the waits that bpext adds; `None` if the model cannot run, or routes by its values."""
    try:
        model, call, batches = libraries.build(task, name)
        model.cuda()
        batch = [x.cuda() for x in batches[0]]
        _, plain = _steady(device, lambda: call(model, *batch)[0].backward())
    except Exception:
        device.recover()
        return None
    bpext.extend(model)

    def step() -> None:
        with bpext.backpack(BatchL2Grad(), Variance()):
            call(model, *batch)[0].backward()

    with device.without_interpreter():
        waits = _steady(device, step)[1]
    if waits.total() <= plain.total():
        return Counter()
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    return None if has_experts else waits - plain


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--waits", nargs="+", metavar="TASK")
    options = parser.parse_args()
    if (device := sys.modules.get("simulated_device")) is None:
        parser.error("run it through test/simulated_device.py")
    warnings.simplefilter("ignore")
    if not options.waits:
        with device.shapes_only():
            return int(not all([count_calls(device, name) for name in options.models]))
    tried = waiting = 0
    for task in options.waits:
        for name in libraries.names_of(task):
            if (waits := extra_waits(device, task, name)) is not None:
                tried, waiting = tried + 1, waiting + bool(waits)
            if waits:
                print(f"{task}/{name}: {dict(waits)}", flush=True)
    print(f"{waiting} of {tried} architectures wait more often than in a plain step")
    return int(waiting > 0 or not tried)


if __name__ == "__main__":
    sys.exit(main())
