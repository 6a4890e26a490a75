"""A sample of the architectures of transformers and timm. `benchmarks.libraries` runs them all."""

import pytest
import torch

from benchmarks.libraries import Mode, judge, make_case
from bpext.extensions import BatchGrad

SAMPLE = [
    ("causal", "gpt2"),
    ("causal", "llama"),
    ("causal", "mixtral"),
    ("causal", "mamba"),
    ("masked", "bert"),
    ("seq2seq", "bart"),
    ("timm", "test_resnet"),
    ("timm", "test_vit"),
]
MODES = {
    "plain": Mode(),
    "loss only": Mode(loss_only=True),
    "loss only and frozen": Mode(loss_only=True, frozen=True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("task", "name"), SAMPLE)
def test_two_steps_are_exact_run_the_model_once_and_draw_no_warning(task, name, mode):
    pytest.importorskip("timm" if task == "timm" else "transformers")
    if name == "mixtral" and torch.__version__ < "2.11":
        pytest.skip("without a grouped product, transformers hides the experts in an operator")
    assert judge(make_case(task, name, MODES[mode]), MODES[mode]) == ("served", "")


def test_a_wrong_result_is_noticed(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(BatchGrad, "evaluate", lambda _, gradients: gradients.dense().flip(0))
    assert judge(make_case("causal", "gpt2", Mode()), Mode())[0] == "wrong"
