"""Turn the stored figures into the manual's tables and chart."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import compiled, targets
from benchmarks.workloads import WORKLOADS

RESULTS = Path(__file__).with_name("results.json")
MANUAL = Path(__file__).parents[1] / "docs_src"
HEADLINE = ("BatchGrad", "BatchL2Grad", "Variance", "DiagGGNMC")
Results = dict[str, Any]


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    names = ("torch", "backpack-for-pytorch", "opacus", "transformers", "timm")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in names)
    processor = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.machine())
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}"


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return round(value, 2) if isinstance(value, float) else value


def _limits(results: Results) -> Iterator[tuple[str, float, float | None]]:
    """Each figure that has been measured, with its name and its target."""
    if overhead := results.get("overhead"):
        limits = targets.OVERHEAD | {"first step": targets.FIRST_NARROW_STEP}
        for name, row in overhead["time"].items():
            yield from ((f"{q} on the narrow {name}", x, limits[q]) for q, x in row.items())
        yield from ((f"flops of {q}", x, targets.FLOPS[q]) for q, x in overhead["flops"].items())
        yield from ((f"memory kept by {m}", x, targets.KEPT) for m, x in overhead["kept"].items())
    for quantity, row in results.get("speed", {}).items():
        for name, cell in row.items():
            yield f"{quantity} on {name}", cell["bpext"], targets.SPEED[quantity][name]
    for name, value in results.get("together", {}).items():
        yield f"all four over BatchGrad on {name}", value, targets.ALL_FOUR
    for name, row in results.get("libraries", {}).items():
        yield from ((f"{q} on {name}", x, targets.LIBRARIES[name]) for q, x in row.items())
    for name, row in results.get("scattered", {}).items():
        yield f"BatchL2Grad on {name}", row["BatchL2Grad"], targets.SCATTERED
    for name, row in results.get("compiled", {}).items():
        limits = zip(compiled.QUANTITIES, compiled.TARGETS[name.split()[0]])
        yield from ((f"{q} on the compiled {name}", row[q], limit) for q, limit in limits)
    for name, row in results.get("memory", {}).items():
        yield from ((f"memory of {q} on {name}", x, targets.MEMORY[q]) for q, x in row.items())
    if scaling := results.get("scaling"):
        for name, first in scaling["first step"].items():
            yield f"first step on {name}", first, targets.FIRST_STEP
        yield "memory with 1,000 classes", scaling["classes"], targets.CLASSES


def misses(results: Results) -> list[str]:
    return [
        f"{name} ({value:.2f}, target {limit})"
        for name, value, limit in _limits(results)
        if limit is not None and round(value, 2) > limit
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any]) -> str:
        return "| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else x for x in cells) + " |\n"

    return line(header) + line(["---"] * len(header)) + "".join(map(line, rows))


def _best_peer(cell: dict[str, float | None]) -> tuple[float, str] | None:
    peers = [(value, name) for name, value in cell.items() if name != "bpext" and value]
    return min(peers, default=None)


def _speed_cell(cell: dict[str, float | None]) -> str:
    peer = _best_peer(cell)
    return f"**{cell['bpext']:.2f}**" + (f" ({peer[0]:.2f}, {peer[1]})" if peer else "")


def _sections(results: Results) -> dict[str, str]:
    found = {"machine": results["machine"] + ".\n"}
    found["misses"] = "".join(f"- {miss}\n" for miss in misses(results)) or "None.\n"
    if "speed" in results:
        for part, quantities in {"speed": results["speed"], "headline": HEADLINE}.items():
            rows = ([q, *map(_speed_cell, results["speed"][q].values())] for q in quantities)
            found[part] = table(["", *WORKLOADS], rows)
    if overhead := results.get("overhead"):
        rows = ([name, *row.values()] for name, row in overhead["time"].items())
        found["overhead"] = table(["", *targets.OVERHEAD, "first step"], rows)
        flops, kept = (
            ", ".join(f"{x:.2f} for {name}" for name, x in overhead[part].items())
            for part in ("flops", "kept")
        )
        found["autocast"] = (
            f"- Flops of the matrix products: {flops}.\n"
            f"- Memory that an idle forward pass keeps alive: {kept}.\n"
        )
    if "together" in results:
        found["together"] = table(list(WORKLOADS), [list(results["together"].values())])
    for part in {"libraries", "scattered", "memory"} & results.keys():
        rows = ([name, *row.values()] for name, row in results[part].items())
        found[part] = table(["", "BatchL2Grad", "Variance"], rows)
    if "compiled" in results:
        rows = (
            [n, *(x or "fails" for x in row.values())] for n, row in results["compiled"].items()
        )
        found["compiled"] = table(["", *compiled.QUANTITIES, "Norms by `vmap`"], rows)
    if scaling := results.get("scaling"):
        rows = ([name, *row.values()] for name, row in scaling["sizes"].items())
        first = ", ".join(f"{value:.1f} on {name}" for name, value in scaling["first step"].items())
        found["scaling"] = table(["Variance", "time", "peak memory"], rows) + (
            f"\n- The first step of a process, in steady steps: {first}.\n"
            f"- Resident memory from step 100 to step 1,000: {scaling['growth']:+.1f} MB.\n"
            f"- Peak memory of DiagGGNExact on the ResNet with 1,000 classes: "
            f"{scaling['classes']:.2f} times that with 100.\n"
        )
    return found


def publish(sections: dict[str, str]) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in the manual and README."""
    for page in (MANUAL / "performance.md", MANUAL.with_name("README.md")):
        text = page.read_text()
        for name, section in sections.items():
            pattern = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
            text = re.sub(pattern, f"\n{section}\n", text, count=1)
        page.write_text(text)


def write(results: Results) -> None:
    publish(_sections(results))
    if "speed" in results:
        _chart(results["speed"], MANUAL / "pictures" / "speed.png")


def _chart(speed: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    quantities = [name for name in speed if name != "idle"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(WORKLOADS), sharey=True), WORKLOADS):
        ours = [speed[quantity][name]["bpext"] for quantity in quantities]
        peers = [(_best_peer(speed[quantity][name]) or (0.0,))[0] for quantity in quantities]
        series = [(-0.2, ours, "bpext", "#1f6fb2"), (0.2, peers, "fastest peer", "#b0b0b0")]
        for offset, values, label, colour in series:
            places = [index + offset for index in range(len(values))]
            bars = axes.barh(places, values, 0.38, label=label, color=colour)
            texts = [f"{value:.2f}" if value else "none" for value in values]
            axes.bar_label(bars, texts, padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.7)
        axes.set(title=name, yticks=range(len(quantities)), yticklabels=quantities)
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("time of a step, in plain steps", fontsize=10)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=130)
