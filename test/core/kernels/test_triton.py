"""Triton's values, builds and absence. Each needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(*arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    options = {"cwd": HERE.parents[2], "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def run_tests(name, **variables):
    pytest.importorskip("triton")
    run("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / name, **variables)


def test_kernels_match_float64(device):
    """A CPU runs them in Triton's interpreter."""
    run_tests("triton_values.py", TRITON_INTERPRET=str(int(device.type == "cpu")))


def test_kernels_compile():
    run_tests("triton_builds.py")


def test_importing_bpext_leaves_triton_alone():
    run("-c", "import sys, bpext; assert 'triton' not in sys.modules")
