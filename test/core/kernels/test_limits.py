"""A result that cannot fit is refused, whoever sets the limit."""

import sys

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.core.kernels import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The limits are read from /proc.")
MIB = 2**20
GROUPS = {
    "0::/job/step": {
        "job/memory.max": 900 * MIB, "job/memory.current": 880 * MIB, "job/step/memory.max": "max",
        "job/memory.stat": f"anon 1\ninactive_file {30 * MIB}\nactive_file 0",
    },
    "4:memory:/docker/unseen": {
        "memory/memory.limit_in_bytes": 900 * MIB, "memory/memory.usage_in_bytes": 880 * MIB,
        "memory/memory.stat": f"total_inactive_file {20 * MIB}\ntotal_active_file {10 * MIB}",
    },
}  # fmt: skip


@pytest.mark.parametrize("group", GROUPS)
def test_a_containers_usage_counts_against_its_limit(group, tmp_path, monkeypatch):
    for name, content in {"self/cgroup": group, **GROUPS[group]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr(limits, "CGROUP", tmp_path)
    assert limits.free_in_container() == 50 * MIB
    with pytest.raises(bpext.ResultTooLargeError, match="grad_batch"), backpack(ext.BatchGrad()):
        extend(nn.Linear(512, 512))(torch.randn(128, 512)).sum().backward()


@pytest.mark.parametrize("foreseen", [True, False])
@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.BatchDiagGGNMC, ext.SqrtGGNMC])
@pytest.mark.parametrize(("kind", "column"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_a_limit_on_the_address_space(kind, column, extension, foreseen, monkeypatch):
    import resource

    out = extend(nn.Linear(1024, 1024))(torch.randn(1024, 1024))
    loss = extend(nn.MSELoss())(out, torch.zeros_like(out))
    if not foreseen:
        monkeypatch.setattr(bpext.core.kernels.memory, "free_bytes", lambda device: 2**60)
    used = int((limits.PROC / "self/statm").read_text().split()[column]) * resource.getpagesize()
    before = resource.getrlimit(limit := getattr(resource, kind))
    resource.setrlimit(limit, (used + 2**30, before[1]))
    try:
        with pytest.raises(bpext.ResultTooLargeError), backpack(extension()):
            loss.backward()
    finally:
        resource.setrlimit(limit, before)
