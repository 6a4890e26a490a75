"""The conventions of Hugging Face models, which are known by their attributes and not imported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bpext.errors import UsageError

_IGNORED = -100
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|Seq2SeqLM")
_LABELS_TOKENS = re.compile("MaskedLM|TokenClassification")


def logits_of(outputs: Any) -> Any:
    """Take the logits out of a `ModelOutput`. Anything else stays as it is."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


class OwnLoss:
    """The loss that a model computes from `labels`: a mean over labelled tokens, or samples."""

    def __init__(self, model: nn.Module) -> None:
        names = " ".join(kind.__name__ for kind in type(model).__mro__)
        generates = bool(_GENERATES.search(names))
        self.is_by_token = generates or bool(_LABELS_TOKENS.search(names))
        config = getattr(model, "config", None)
        self._first = int(generates and not getattr(config, "is_encoder_decoder", False))

    @staticmethod
    def stands_for(model: nn.Module, loss: Any) -> bool:
        """Tell whether `loss` is that of a language model, which knows how to shift labels."""
        if type(loss) is not nn.CrossEntropyLoss or not hasattr(model, "main_input_name"):
            return False
        options = loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing
        return (
            options[0] is None
            and options[1:] == (_IGNORED, "mean", 0)
            and OwnLoss(model).is_by_token
        )

    def count(self, inputs: Any, labels: Tensor) -> int:
        return (
            int((labels[:, self._first :] != _IGNORED).sum()) if self.is_by_token else len(labels)
        )

    def outputs(self, model: nn.Module, inputs: Any, labels: Any) -> Any:
        if isinstance(inputs, Mapping):
            return model(**inputs, labels=labels)
        return model(*inputs if type(inputs) in (tuple, list) else [inputs], labels=labels)

    def __call__(self, outputs: Any, labels: Tensor) -> Tensor:
        value: Any = getattr(outputs, "loss", None)
        if not isinstance(value, Tensor):
            raise UsageError("Without a loss, the model must return `.loss` when it gets `labels`.")
        divisor = getattr(value.grad_fn, "_saved_total_weight", None)
        count = torch.tensor(self.count(None, labels))
        if divisor is not None and divisor != count.to(divisor.dtype):
            raise UsageError(
                f"The model's loss is a mean of {divisor:g} terms, where its labels suggest "
                f"{count}. Pass `forward` for the logits, and a loss that fits them."
            )
        return value
