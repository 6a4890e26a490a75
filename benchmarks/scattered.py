"""Models whose samples' rows are scattered. Every step has another routing, graph or packing."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bpext
from benchmarks.timing import seconds

#: Takes a model, and the function that states the samples. Returns the batch's loss.
Loss = Callable[[nn.Module, Callable[..., Tensor]], Tensor]
Problem = tuple[nn.Module, Callable[[], Loss]]

WIDTH = 128
_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "use_cache": False,
}


def experts(implementation: str) -> Problem:
    from transformers import MixtralConfig, MixtralForCausalLM

    def batch() -> Loss:
        tokens = torch.randint(256, (32, 32))
        return lambda model, _: F.cross_entropy(model(tokens).logits.mT, tokens)

    options = {"num_local_experts": 8, "experts_implementation": implementation}
    return MixtralForCausalLM(MixtralConfig(vocab_size=256, **_DECODER, **options)), batch


class Messages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x: Tensor, source: Tensor, target: Tensor, graph: Tensor) -> Tensor:
        for layer in self.layers:
            h = layer(x)
            places = target[:, None].expand(-1, WIDTH)
            x = h.scatter_add(0, places, h.index_select(0, source)).tanh()
        return self.head(x.new_zeros(int(graph[-1]) + 1, WIDTH).index_add(0, graph, x))


def graphs(draw_sizes: Callable[[], Tensor]) -> Problem:
    def batch() -> Loss:
        sizes = draw_sizes()
        graph = torch.repeat_interleave(sizes)
        of_edge, starts = graph.repeat(3), sizes.cumsum(0) - sizes
        edges = starts[of_edge] + (torch.rand(2, len(of_edge)) * sizes[of_edge]).long()
        x = torch.randn(len(graph), WIDTH)
        return lambda model, _: model(x, *edges, graph).square().sum()

    return Messages(), batch


def documents(words: int, tied: bool) -> Problem:
    from transformers import LlamaConfig, LlamaForCausalLM

    def batch() -> Loss:
        lengths = torch.tensor([8, 12, 20, 24, 32, 40, 56, 64])[
            torch.rand(4, 8).argsort()
        ].flatten()
        ids = torch.repeat_interleave(lengths).view(4, -1)
        positions = torch.cat([torch.arange(length) for length in lengths]).view_as(ids)
        tokens = torch.randint(words, ids.shape)
        return lambda model, mark: F.cross_entropy(
            mark(model(tokens, position_ids=positions).logits, groups=ids).mT, tokens
        )

    config = LlamaConfig(vocab_size=words, tie_word_embeddings=tied, **_DECODER)
    return LlamaForCausalLM(config), batch


SCATTERED: dict[str, Callable[[], Problem]] = {
    "experts, grouped": partial(experts, "grouped_mm"),
    "experts, in a loop": partial(experts, "eager"),
    "graphs": partial(graphs, lambda: torch.randint(10, 50, (128,))),
    "graphs, log-normal": partial(graphs, lambda: torch.empty(128).log_normal_(3, 1).long() + 2),
    "documents": partial(documents, 256, False),
    "documents, tied": partial(documents, 8192, True),
}


def _unmarked(tensor: Tensor, **_: Any) -> Tensor:
    return tensor


def scattered_cell(name: str, quantity: str, rounds: int) -> float:
    torch.manual_seed(0)
    plain, batch = SCATTERED[name]()
    model = bpext.extend(copy.deepcopy(plain))

    def ratio(loss: Loss) -> float:
        unit = seconds(lambda: (plain.zero_grad(), loss(plain, _unmarked).backward()))
        with bpext.backpack(getattr(bpext.extensions, quantity)()):
            step = seconds(lambda: (model.zero_grad(), loss(model, bpext.mark_samples).backward()))
        return step / unit

    ratio(batch())
    return statistics.median(ratio(batch()) for _ in range(rounds))
