"""The conventions of Hugging Face models, which are known by their attributes and not imported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bpext.errors import UsageError
from bpext.study.batches import no_batch

_IGNORED = -100
_DECODER_INPUTS = "decoder_input_ids", "decoder_inputs_embeds"
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|Seq2SeqLM")
_LABELS_TOKENS = re.compile("MaskedLM|TokenClassification")


def logits_of(outputs: Any) -> Any:
    """Take the logits out of a `ModelOutput`. Anything else stays as it is."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def decodes_labels(model: nn.Module, inputs: Any) -> bool:
    """Tell whether the model makes its decoder's inputs from the labels, whatever the loss."""
    is_given = isinstance(inputs, Mapping) and any(x in inputs for x in _DECODER_INPUTS)
    return _has_decoder(model) and not is_given and OwnLoss(model).is_by_token


def _has_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


class OwnLoss:
    """The loss that a model computes from `labels`: a mean over labelled tokens, or samples."""

    def __init__(self, model: nn.Module) -> None:
        base = getattr(model, "get_base_model", lambda: model)()  # PEFT wraps it.
        names = " ".join(kind.__name__ for kind in type(base).__mro__)
        generates = bool(_GENERATES.search(names))
        self.is_by_token = generates or bool(_LABELS_TOKENS.search(names))
        self._first = int(generates and not _has_decoder(model))

    @staticmethod
    def stands_for(model: nn.Module, loss: Any) -> bool:
        """Tell whether `loss` is that of a language model, which knows how to shift labels."""
        if type(loss) is not nn.CrossEntropyLoss or not hasattr(model, "main_input_name"):
            return False
        if not OwnLoss(model).is_by_token:
            return False
        options = loss.ignore_index, loss.reduction, loss.label_smoothing
        if loss.weight is not None or options != (_IGNORED, "mean", 0):
            raise UsageError(
                "CrossEntropyLoss stands for a language model's own loss only with its default "
                "options. For others, pass a `forward` that returns logits [N, classes, T], and "
                "labels that are aligned with them."
            )
        return True

    def count(self, inputs: Any, labels: Any) -> int:
        if not isinstance(labels, Tensor):
            raise UsageError(
                f"The labels must be a tensor, not a {type(labels).__name__}. Pass a DataLoader "
                "whose collator makes tensors."
            )
        if labels.ndim <= self.is_by_token:
            raise no_batch(f"The labels of shape {list(labels.shape)}")
        return (
            int((labels[:, self._first :] != _IGNORED).sum()) if self.is_by_token else len(labels)
        )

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
