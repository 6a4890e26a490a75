"""The models for a GPU, at their usual sizes. All but the CNN run under bfloat16 autocast."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import workloads

#: Picks one of a full size and a tiny one.
Size = Callable[[int, int], int]


@dataclass
class Workload:
    model: nn.Module
    x: Tensor
    y: Tensor
    autocast: bool = True

    def loss(
        self, model: Callable[..., Any], function: Callable[..., Tensor] = F.cross_entropy
    ) -> Tensor:
        with torch.autocast(self.x.device.type, torch.bfloat16, enabled=self.autocast):
            out = model(self.x)
            if hasattr(out, "logits"):
                return function(out.logits.flatten(0, 1), self.y.flatten())
            return function(out, self.y)


def cnn(size: Size) -> Workload:
    """3C3D in float32. Its plain step is so short that it measures Python."""
    return Workload(*workloads.cnn(size(128, 2)), autocast=False)


def images(model: nn.Module, size: Size) -> Workload:
    count, side = size(64, 2), size(224, 32)
    return Workload(model, torch.randn(count, 3, side, side), torch.randint(1000, (count,)))


def resnet50(size: Size) -> Workload:
    from torchvision.models import resnet

    blocks = [size(count, 1) for count in (3, 4, 6, 3)]
    return images(
        resnet.ResNet(resnet.Bottleneck, blocks, norm_layer=partial(nn.GroupNorm, 32)), size
    )


def vit(size: Size) -> Workload:
    import timm

    options = {"img_size": size(224, 32), "depth": size(12, 1)}
    return images(timm.create_model("vit_base_patch16_224", **options), size)


def encoder(size: Size) -> Workload:
    """A classifier of BERT's size, written so that the peers can run it."""
    width, count, length = size(768, 64), size(32, 2), size(512, 8)
    model = workloads.Encoder(width)
    model.positions = nn.Embedding(length, width)
    blocks = (workloads.Block(width) for _ in range(size(12, 1)))
    model.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
    return Workload(model, torch.randint(8192, (count, length)), torch.randint(10, (count,)))


def gpt2(size: Size) -> Workload:
    """124 million parameters, with the embedding tied to the head."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=size(12, 1), n_embd=size(768, 24), use_cache=False)
    tokens = torch.randint(config.vocab_size, (size(16, 2), size(1024, 8)))
    return Workload(GPT2LMHeadModel(config), tokens, tokens)


def llama_lora(size: Size) -> Workload:
    """A frozen bfloat16 model of a billion parameters, with adapters on every linear layer."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=size(2048, 64),
        intermediate_size=size(8192, 64),
        num_hidden_layers=size(16, 1),
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    adapters = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(LlamaForCausalLM(config).bfloat16(), adapters)
    tokens = torch.randint(config.vocab_size, (size(8, 2), size(1024, 8)))
    return Workload(model, tokens, tokens)


GPU_MODELS = {build.__name__: build for build in (cnn, resnet50, vit, encoder, gpt2, llama_lora)}
