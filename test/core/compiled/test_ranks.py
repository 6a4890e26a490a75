"""Compiled models and blocks under DDP and FSDP2, on two processes."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from bpext import backpack
from bpext.extensions import BatchL2Grad, ClippedGrad
from test import reference
from test.core.compiled.models import batch, gradients, loss_of, twins
from test.core.engine.test_shards import assert_whole, prepare
from test.extensions.test_clipping import clipped
from test.two_ranks import Scenarios

scenario = Scenarios(prepare)


@scenario(
    ddp_of_compiled={"way": "inside"},
    compiled_ddp={"way": "outside"},
    ddp_of_blocks={"way": "blocks"},
    fsdp_of_blocks={"way": "shards"},
)
def steps(rank, way):
    torch.compiler.reset()
    (model, plain), tokens = twins(), batch(6)
    expected, own = gradients(plain, tokens), slice(3 * rank, 3 * rank + 3)
    for block in model.blocks if way in ("blocks", "shards") else ():
        block.compile(backend="aot_eager")
    if way == "shards":
        for part in *model.blocks, model:
            call = fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    else:
        inner = torch.compile(model, backend="aot_eager") if way == "inside" else model
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1  # Dynamo cuts the graph at buckets.
        call = DistributedDataParallel(inner, bucket_cap_mb=4e-4)
        call = torch.compile(call, backend="aot_eager") if way == "outside" else call
    for _ in range(2):
        model.zero_grad()
        with backpack(BatchL2Grad()):
            loss_of(call(tokens[own]), tokens[own]).backward()
        assert_whole(model, "grad", {name: x.sum(0) for name, x in expected.items()}, 0.5)
        reference.assert_first_order(model, {n: x[own] for n, x in expected.items()}, ["batch_l2"])
    model.zero_grad()
    with backpack(ClippedGrad(0.5, replace_grad=True)):
        loss_of(call(tokens[own]), tokens[own]).backward()
    assert_whole(model, "grad", clipped(expected, 0.5), 0.5)


outcomes, test_on_two_ranks = scenario.as_tests()
