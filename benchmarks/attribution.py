"""Influence with a saved operator, on DistilGPT-2 with LoRA, in plain passes over the training set.

Kronfluence gets its factors ahead too. python -m benchmarks.attribution
"""

from __future__ import annotations

import copy
import io
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import bpext
from benchmarks.timing import seconds

SAMPLES, BATCH, LENGTH, QUERIES = 32, 8, 32, 8
Jobs = dict[str, Callable[[], object]]


def lora_model() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    adapters = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    return get_peft_model(base, adapters).eval()


def our_jobs(model: nn.Module, tokens: Tensor) -> Jobs:
    train = [{"input_ids": x, "labels": x} for x in tokens.split(BATCH)]
    queries, file = [{"input_ids": tokens[:QUERIES], "labels": tokens[:QUERIES]}], io.BytesIO()
    bpext.curvature_operator(model, None, train, "ekfac", progress=False).save(file)

    def options() -> dict[str, Any]:
        return {"curvature": bpext.load_operator(io.BytesIO(file.getvalue())), "progress": False}

    return {
        "plain": lambda: [model(**batch).loss.backward() for batch in train],
        "influence": lambda: bpext.influence(model, None, train, queries, **options()),
        "self_influence": lambda: bpext.self_influence(model, None, train, **options()),
    }


def their_jobs(model: nn.Module, tokens: Tensor, folder: str) -> Jobs:
    from kronfluence import Analyzer, Task, prepare_model

    class LanguageModel(Task):  # type: ignore[misc]
        def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
            logits, labels = model(batch[0]).logits[:, :-1].flatten(0, 1), batch[0][:, 1:].flatten()
            if sample:
                labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
            return F.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self) -> list[str]:
            return [
                name for name, x in model.named_modules() if "lora" in name and type(x) is nn.Linear
            ]

    task, train, queries = LanguageModel(), TensorDataset(tokens), TensorDataset(tokens[:QUERIES])
    quiet = {"cpu": True, "disable_tqdm": True, "log_level": logging.ERROR, "output_dir": folder}
    analyzer = Analyzer("run", prepare_model(copy.deepcopy(model), task), task, **quiet)
    analyzer.fit_all_factors("ekfac", train, BATCH)
    anew = {"overwrite_output_dir": True}
    return {
        "Kronfluence, pairs": lambda: analyzer.compute_pairwise_scores(
            "pairs", "ekfac", queries, train, QUERIES, BATCH, **anew
        ),
        "Kronfluence, self": lambda: analyzer.compute_self_scores(
            "own", "ekfac", train, BATCH, **anew
        ),
    }


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, tokens = lora_model(), torch.randint(50257, (SAMPLES, LENGTH))
    with tempfile.TemporaryDirectory() as folder:
        jobs = our_jobs(model, tokens) | their_jobs(model, tokens, folder)
        rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(3)]
    for name in list(jobs)[1:]:
        print(f"{name:20}{statistics.median(x[name] / x['plain'] for x in rounds):.2f}")


if __name__ == "__main__":
    main()
