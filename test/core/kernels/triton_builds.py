"""Compile the Triton kernels for real cards, with the very arguments that the forms launch.

`test_triton.py` runs this file in a process of its own, because it replaces Triton's driver.
"""

import subprocess
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from bpext.core import torch_api
from bpext.core.forms import Convolution, Geometry, Need, Product, summarize
from bpext.core.kernels import costs, fused, triton_kernels
from test.core.kernels import cards

#: The shared memory that a program may have, in KiB.
SHARED = {80: 163, 86: 99, 90: 227, 100: 227}
NORMS = {Need.SQUARED_NORMS, Need.TOTAL}
EVERYTHING = {Need.DENSE, Need.SUM_OF_SQUARES, Need.VARIANCE, *NORMS}


class Driver:
    """As much of a driver as compiling needs. Triton keeps what it builds by device."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda device: 0


@pytest.fixture
def built(architecture, monkeypatch):
    """The distinct binaries that the test has asked for. None is launched."""
    if architecture == 100 and triton.__version__.startswith("3.2"):
        pytest.skip("this Triton is older than the card")
    cards.pretend(monkeypatch, costs.Card(108, divmod(architecture, 10)))
    cards.prefer(monkeypatch, costs.FUSED)
    triton.runtime.driver.set_active(Driver(architecture))
    binaries = {}

    def compile_only(kernel, grid):
        def build(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            binaries[id(binary)] = binary

        return build

    monkeypatch.setattr(type(triton_kernels.sweep), "__getitem__", compile_only)
    with torch.no_grad():
        yield binaries.values()
    for binary in binaries.values():
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED[architecture] * 1024
        assert "tt.atomic" not in binary.asm["ttir"]


def linear(dtype, d_out=256, d_in=256, samples=8, positions=64):
    grads, inputs = (torch.empty(samples, positions, d, dtype=dtype) for d in (d_out, d_in))
    return Product(grads[None], inputs)


def convolution(dtype, channels, rank, side=6, images=1):
    grads, inputs = (
        torch.empty(8, images, d, *[side] * rank, dtype=dtype) for d in (128, channels)
    )
    geometry = Geometry([1] * rank, [1] * rank, [1] * rank, False, [0] * rank, 1)
    return Convolution(grads[None], inputs, (128, channels, *[3] * rank), geometry)


@pytest.mark.parametrize("architecture", SHARED)
def test_the_largest_tile_uses_tensor_cores_and_wide_asynchronous_loads(built):
    summarize(linear(torch.bfloat16), EVERYTHING)
    sweep, _ = built
    assert "mma" in sweep.asm["ptx"] and "cp.async.cg" in sweep.asm["ptx"]
    assert "ld.global.b16" not in sweep.asm["ptx"]


@pytest.mark.parametrize("architecture", [80, 90])
class TestVariants:
    def test_a_new_length_or_batch_size_compiles_nothing(self, built):
        for samples, positions in (8, 64), (1, 16), (16, 17), (3, 2), (33, 1000):
            summarize(linear(torch.float16, 200, 12, samples, positions), NORMS)
        assert [x.name for x in built] == ["sweep", "pool"]

    def test_a_new_image_size_compiles_nothing(self, built):
        for side in 6, 1, 16, 7:
            summarize(convolution(torch.bfloat16, 64, 2, side), NORMS)
        sweep, _ = built
        assert "ld.global.b16" not in sweep.asm["ptx"]

    @pytest.mark.parametrize("tf32", [False, True])
    def test_float32_follows_the_setting_of_tf32(self, built, tf32, monkeypatch):
        monkeypatch.setattr(torch_api, "allows_tf32", lambda convolution: tf32 and convolution)
        summarize(convolution(torch.float32, 3, 3, images=2), {Need.VARIANCE})
        sweep, _ = built
        assert (".tf32" in sweep.asm["ptx"]) == tf32

    def test_layer_norm_sums(self, built):
        for samples, positions in (8, 64), (1, 1), (16, 17):
            grads = torch.empty(1, samples, positions, 768, dtype=torch.bfloat16)
            mean = torch.empty(samples, positions)
            fused.layer_norm_sums(grads, grads[0].float(), mean, mean)
        assert len(built) == 1


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_kernels_around_a_sweep_spill_nothing(built, monkeypatch, tmp_path):
    summarize(convolution(torch.bfloat16, 64, 2), NORMS)
    cards.prefer(monkeypatch, costs.GRAM)
    for positions in 64, 17:
        summarize(linear(torch.bfloat16, positions=positions), NORMS)
    assert [x.name for x in built] == ["sweep", "pool", "gram_norms", "sweep"]
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    for binary in list(built)[1:]:
        (file := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        assert b"STACK:0 " in subprocess.check_output([tool, "-res-usage", file]), binary.name
