"""Norms with a trainable head inside TRL's chunked loss, in plain steps.

python -m benchmarks.chunked_head
"""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

import bpext
from benchmarks.steps import Step
from benchmarks.timing import ratio
from bpext.extensions import BatchL2Grad

WORDS, SAMPLES, WIDTH = 32_000, 16, 256


def step_of(model: nn.Module, batches: list[Tensor], measured: bool) -> Step:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model)

    def step() -> None:
        model.zero_grad()
        batches.append(tokens := batches.pop(0))
        loss = model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss
        with bpext.backpack(*[BatchL2Grad()] * measured):
            loss.backward()

    return step


def main() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": 2}
    batches = [torch.randint(WORDS, (SAMPLES, length)) for length in (33, 37, 41)]
    for tied in False, True:
        config = LlamaConfig(
            vocab_size=WORDS, num_attention_heads=4, tie_word_embeddings=tied, **sizes
        )
        model = LlamaForCausalLM(config)
        plain = step_of(copy.deepcopy(model), batches[:], False)
        measured = step_of(bpext.extend(model), batches[:], True)
        ratio(plain, measured, 3)
        print(f"{tied=}: {ratio(plain, measured, 3):.2f}", flush=True)


if __name__ == "__main__":
    main()
