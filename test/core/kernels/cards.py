"""Let a CPU stand in for a CUDA card: the same choices and code, with its one product emulated."""

import torch

from bpext.core import torch_api
from bpext.core.kernels import costs, fused

H200 = costs.Card(132, (9, 0))


def wide_bmm(left, right, out=None):
    assert left.dtype is right.dtype and left.element_size() == 2 and left.ndim == right.ndim
    assert out is None or out.dtype is torch.float32
    return torch.matmul(left.float(), right.float(), out=out)


def pretend(patch, card=H200, triton=True, out_dtype=True):
    """Treat every device as `card`. Without `out_dtype`, torch is older than 2.8."""
    patch.setattr(costs, "card_of", lambda device: card)
    patch.setattr(costs, "may_look_at_values", lambda device: False)
    patch.setattr(costs, "blas_lags", lambda device: False)
    patch.setattr(costs, "block_numbers", lambda device: costs.ACCELERATOR_BLOCK)
    patch.setattr(costs, "threads", lambda device: 1)
    patch.setattr(torch_api, "wide_bmm", wide_bmm)
    patch.setattr(
        torch_api, "has_wide_product", lambda factor: out_dtype and not torch.is_grad_enabled()
    )
    patch.setattr(fused, "_is_installed", lambda: True)
    patch.setattr(fused, "_has_failed", False)
    patch.setenv("BPEXT_TRITON", str(int(triton)))


def prefer(patch, method):
    """Make the cost model choose `method` wherever it is open."""

    def cheapest(*arguments):
        return method if costs.estimates(*arguments)[method] < float("inf") else costs.BMM

    patch.setattr(costs, "cheapest", cheapest)
