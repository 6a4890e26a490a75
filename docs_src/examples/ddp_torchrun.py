"""Statistics over all ranks: of each DistributedDataParallel step, and of the whole data set.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 ddp_torchrun.py

Started with plain `python`, it runs as a single rank.
"""

import os

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from bpext import accumulate, backpack, extend, gradient_noise_scale, merge_ranks
from bpext.extensions import BatchL2Grad, Variance

if "RANK" in os.environ:
    distributed.init_process_group("gloo")
else:
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(rank)
digits = load_digits()
x, y = torch.tensor(digits.data / 16), torch.tensor(digits.target)
own_x, own_y = x.tensor_split(ranks)[rank], y.tensor_split(ranks)[rank]
network = extend(nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)).double())
model = DistributedDataParallel(network)
loss, extensions = nn.CrossEntropyLoss(), (BatchL2Grad(), Variance())
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for step in range(31):
    chosen = torch.randint(len(own_x), (128,))
    optimizer.zero_grad()
    with backpack(*extensions):
        loss(model(own_x[chosen]), own_y[chosen]).backward()
    if step % 10 == 0:
        # DDP has averaged `.grad`. Until this call, the results are the rank's own.
        merge_ranks(model, *extensions)
        if rank == 0:
            print(f"step {step:2}: noise scale {gradient_noise_scale(model).scale:.0f}")
    optimizer.step()

# The shards may differ in size, and in their number of batches.
batches = zip(own_x.split(200), own_y.split(200))
accumulate(model, loss, batches, *extensions, group=distributed.group.WORLD)
over_ranks = [parameter.variance for parameter in model.parameters()]
if rank == 0:
    print(f"all {len(x)} samples: noise scale {gradient_noise_scale(model).scale:.0f}")

accumulate(network, loss, [(x, y)], *extensions)
in_one_pass = [parameter.variance for parameter in model.parameters()]
distributed.destroy_process_group()

assert all(torch.allclose(a, b, rtol=1e-9, atol=0) for a, b in zip(over_ranks, in_one_pass))
