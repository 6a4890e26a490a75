"""Give a layer a rule of its own. Autograd would serve it anyway, but a rule can be faster."""

import torch
from torch import nn

from bpext import check
from bpext.extensions import BatchGrad, ModuleExtension


class Scale(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(features))

    def forward(self, x):
        return x * self.weight


class ScaleBatchGrad(ModuleExtension):
    def __init__(self):
        super().__init__(params=["weight"])

    def weight(self, ext, module, g_inp, g_out, bpQuantities):
        return g_out[0] * module.input0  # [N, features]: one gradient for each sample.


batch_grad = BatchGrad()
batch_grad.set_module_extension(Scale, ScaleBatchGrad())

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 4), Scale(4), nn.ReLU(), nn.Linear(4, 3))
x, y = torch.randn(8, 5), torch.randint(3, (8,))

report = check(model, nn.CrossEntropyLoss(), x, y, batch_grad)
print(report)
assert report.passed
