"""Models of real depth and almost no width."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.library_models import Logits, Problem
from benchmarks.workloads import Block, Encoder

WORDS = 32


def encoder() -> Problem:
    model = Encoder(64)
    model.tokens, model.positions = nn.Embedding(WORDS, 64), nn.Embedding(4, 64)
    blocks = [Block(64) for _ in range(12)]
    for block in blocks:
        block.mlp[1], block.mlp[3] = nn.Linear(64, 8), nn.Linear(8, 64)
    model.blocks = nn.Sequential(*blocks, nn.LayerNorm(64))
    return model, [(torch.randint(WORDS, (2, 4)), torch.randint(10, (2,)))]


def _language_model(model: nn.Module, lengths: Iterable[int]) -> Problem:
    tokens = [torch.randint(WORDS, (3, length)) for length in lengths]
    return Logits(model, lambda out: out.logits.flatten(0, 1)), [(x, x.flatten()) for x in tokens]


def gpt2(width: int = 8, lengths: Iterable[int] = range(5, 37)) -> Problem:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": WORDS, "n_positions": max(lengths), "n_embd": width, "n_head": 2}
    config = GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return _language_model(GPT2LMHeadModel(config), lengths)


def llama_lora(width: int = 8, length: int = 8) -> Problem:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=16, use_cache=False, **sizes)
    adapters = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return _language_model(get_peft_model(LlamaForCausalLM(config), adapters), [length])


def bert() -> Problem:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=WORDS, max_position_embeddings=40, **sizes)
    batches = [(torch.randint(WORDS, (3, n)), torch.randint(2, (3,))) for n in range(5, 37)]
    return Logits(BertForSequenceClassification(config), lambda out: out.logits), batches


def _images() -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(3, 3, 16, 16), torch.randint(10, (3,)))]


def vit() -> Problem:
    from timm.models import VisionTransformer

    return VisionTransformer(16, 8, num_classes=10, embed_dim=8, num_heads=2), _images()


def resnet() -> Problem:
    from timm.models.resnet import Bottleneck, ResNet

    def norm(channels: int, **options: Any) -> nn.Module:
        return nn.GroupNorm(2, channels, **options)

    model = ResNet(Bottleneck, (3, 4, 6, 3), num_classes=10, channels=(4,) * 4, norm_layer=norm)
    return model, _images()


NARROW_MODELS = {one.__name__: one for one in (encoder, gpt2, llama_lora, bert, vit, resnet)}
