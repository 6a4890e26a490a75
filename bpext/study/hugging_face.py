"""The conventions of Hugging Face models, which are known by their attributes and not imported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from bpext.errors import UsageError
from bpext.study.batches import no_batch

_IGNORED = -100
_DECODER_INPUTS = "decoder_input_ids", "decoder_inputs_embeds"
_LABELS_TOKENS = re.compile(
    "CausalLM|LMHead|ConditionalGeneration|Seq2SeqLM|MaskedLM|TokenClassification"
)


def logits_of(outputs: Any) -> Any:
    """Take the logits out of a `ModelOutput`. Anything else stays as it is."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def decodes_labels(model: nn.Module, inputs: Any) -> bool:
    """Tell whether the model makes its decoder's inputs from the labels, whatever the loss."""
    is_given = isinstance(inputs, Mapping) and any(x in inputs for x in _DECODER_INPUTS)
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return has_decoder and not is_given and _labels_tokens(model)


def _labels_tokens(model: nn.Module) -> bool:
    base = getattr(model, "get_base_model", lambda: model)()  # PEFT wraps it.
    return any(_LABELS_TOKENS.search(kind.__name__) for kind in type(base).__mro__)


def means_own_loss(model: nn.Module, loss: Any) -> bool:
    """Tell whether `loss` is that of a language model, which knows how to shift labels."""
    if type(loss) is not nn.CrossEntropyLoss or not hasattr(model, "main_input_name"):
        return False
    if not _labels_tokens(model):
        return False
    options = loss.ignore_index, loss.reduction, loss.label_smoothing
    if loss.weight is not None or options != (_IGNORED, "mean", 0):
        raise UsageError(
            "CrossEntropyLoss stands for a language model's own loss only with its default "
            "options. For others, pass a `forward` that returns logits [N, classes, T], and "
            "labels that are aligned with them. As `query_loss`, pass a function that aligns them."
        )
    return True


def require_labels(model: nn.Module, labels: Any) -> None:
    if not isinstance(labels, Tensor):
        raise UsageError(
            f"The labels must be a tensor, not a {type(labels).__name__}. Pass a DataLoader "
            "whose collator makes tensors, or `normalizer` if the model takes such labels."
        )
    if labels.ndim <= _labels_tokens(model):
        raise no_batch(f"The labels of shape {list(labels.shape)}")


def own_loss(outputs: Any, labels: Any) -> Tensor:
    """Take the loss that a model has computed itself."""
    value = getattr(outputs, "loss", None)
    if not isinstance(value, Tensor):
        raise UsageError(
            "Without a loss, the model must return `.loss`. Give each batch its `labels`, and "
            "leave return_dict=True."
        )
    return value
