"""Turn torch's functional losses into modules, whose reduction and Hessian are known."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn import functional

_MODULES: tuple[tuple[object, type[nn.Module]], ...] = (
    (functional.binary_cross_entropy, nn.BCELoss),
    (functional.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    (functional.cross_entropy, nn.CrossEntropyLoss),
    (functional.hinge_embedding_loss, nn.HingeEmbeddingLoss),
    (functional.huber_loss, nn.HuberLoss),
    (functional.kl_div, nn.KLDivLoss),
    (functional.l1_loss, nn.L1Loss),
    (functional.mse_loss, nn.MSELoss),
    (functional.multi_margin_loss, nn.MultiMarginLoss),
    (functional.multilabel_margin_loss, nn.MultiLabelMarginLoss),
    (functional.multilabel_soft_margin_loss, nn.MultiLabelSoftMarginLoss),
    (functional.nll_loss, nn.NLLLoss),
    (functional.poisson_nll_loss, nn.PoissonNLLLoss),
    (functional.smooth_l1_loss, nn.SmoothL1Loss),
    (functional.soft_margin_loss, nn.SoftMarginLoss),
)


def as_module(loss: Any) -> Any:
    """Return the module that computes the same as `loss`, or `loss` itself if there is none.

    Options may be bound by keyword with `functools.partial`.
    """
    function, options = loss, {}
    if type(loss) is functools.partial and not loss.args:
        function, options = loss.func, loss.keywords
    for known, kind in _MODULES:
        if function is known and options.keys() <= inspect.signature(kind).parameters.keys():
            return kind(**options)
    return loss
