"""The most that each figure may be, as a multiple of a plain step. `None` sets no limit."""

from __future__ import annotations

from benchmarks.workloads import WORKLOADS

_ROWS = {
    "idle": (1.10, 1.05, 1.05, 1.05),
    "BatchGrad": (8.0, 1.6, 1.5, 1.25),
    "BatchL2Grad": (1.15, 1.15, 1.15, 1.15),
    "Variance": (1.9, 1.25, 1.4, 1.25),
    "ClippedGrad": (None, 1.5, 1.5, 1.5),
    "DiagGGNMC": (1.8, 2.0, 2.2, 1.9),
    "DiagGGNExact": (4.5, 8.0, 10.0, 8.5),
    "KFAC": (2.6, 2.6, 4.5, 2.3),
}
SPEED = {quantity: dict(zip(WORKLOADS, row)) for quantity, row in _ROWS.items()}
#: All four first-order extensions together, as a multiple of BatchGrad alone.
ALL_FOUR = 1.25
LIBRARIES = {"gpt2": 1.7, "bert": 1.7, "vit": 1.7, "encoder": 1.7, "lstm": 3.0}
#: BatchL2Grad on experts, graphs and packed documents.
SCATTERED = 2.5
MEMORY = {"BatchL2Grad": 1.25, "Variance": 1.35}
#: As a multiple of a steady step.
FIRST_STEP = 3.0
#: The peak memory of DiagGGNExact with 1,000 classes, as a multiple of that with 100.
CLASSES = 1.5
#: On the models without width. Their first step is a multiple of a steady one.
OVERHEAD = {"idle": 1.25, "BatchL2Grad": 2.1, "Variance": 2.3, "ClippedGrad": 2.4, "DiagGGNMC": 3.5}
FIRST_NARROW_STEP = 10.0
#: Under autocast: the flops of matrix products, and the memory that an idle forward pass keeps.
FLOPS = {"BatchL2Grad": 1.1, "Variance": 1.1, "ClippedGrad": 1.4}
KEPT = 1.02
#: Kernel calls at real widths.
LAUNCHES = {"BatchL2Grad": 1.5, "Variance": 1.6, "ClippedGrad": 1.6}
