"""Statistics of compiled models, in plain compiled steps, beside a compiled `vmap(grad(...))`.

python -m benchmarks.compiled prints the peak memory, which `make bench` leaves out.
"""

from __future__ import annotations

import copy
import logging
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.profiler import ProfilerActivity, profile

import bpext
from benchmarks.timing import ratio
from bpext import extensions
from bpext.core.kernels import memory

SAMPLES = 8
QUANTITIES = "idle", "BatchL2Grad", "Variance", "ClippedGrad", "DiagGGNMC"
TARGETS = {"narrow": (1.05, 1.4, 1.5, 1.7, 2.4), "wide": (1.03, 1.2, 1.25, 1.4, 2.0)}
Problem = tuple[nn.Module, Tensor, Tensor]


def llama(width: int, layers: int, length: int) -> Problem:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    options = {"num_attention_heads": 4, "tie_word_embeddings": True, "use_cache": False}
    tokens = torch.randint(512, (SAMPLES, length))
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, **sizes, **options)), tokens, tokens


def vit(width: int, layers: int, side: int) -> Problem:
    from timm.models import VisionTransformer

    model = VisionTransformer(side, 4, num_classes=10, embed_dim=width, depth=layers, num_heads=4)
    return model, torch.randn(SAMPLES, 3, side, side), torch.randint(10, (SAMPLES,))


MODELS: dict[str, Callable[[], Problem]] = {
    "narrow llama": lambda: llama(32, 6, 16),
    "narrow vit": lambda: vit(32, 6, 16),
    "wide llama": lambda: llama(256, 2, 128),
    "wide vit": lambda: vit(256, 2, 44),
}


def _loss(outputs: Any, y: Tensor) -> Tensor:
    return F.cross_entropy(getattr(outputs, "logits", outputs).flatten(0, -2), y.flatten())


def _step(
    model: nn.Module, x: Tensor, y: Tensor, quantity: str, **options: bool
) -> Callable[[], None]:
    kind = getattr(extensions, quantity, None)
    active = (
        [] if kind is None else [kind(1e-3, **options) if quantity == "ClippedGrad" else kind()]
    )

    def step() -> None:
        model.zero_grad()
        loss = _loss(model(x), y)
        if not active:
            return loss.backward()
        with bpext.backpack(*active):
            loss.backward()

    return step


def _by_vmap(model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], object]:
    """The gradient and each sample's squared norms."""
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return _loss(func.functional_call(model, weights, x[None]), y)

    @torch.compile
    def norms(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> object:
        grads = func.vmap(func.grad(loss), (None, 0, 0))(weights, x, y).values()
        return [(g.sum(0), g.flatten(1).square().sum(1)) for g in grads]

    return lambda: norms(weights, x, y)


def row(name: str, with_peer: bool) -> dict[str, float | None]:
    logging.getLogger("bpext").setLevel(logging.ERROR)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x, y = MODELS[name]()
    twin = copy.deepcopy(model)
    plain = _step(torch.compile(copy.deepcopy(model), fullgraph=True), x, y, "idle")
    compiled = torch.compile(bpext.extend(model), fullgraph=True)

    def cell(step: Callable[[], Any]) -> float:
        ratio(plain, step, 3)
        return statistics.median(ratio(plain, step, 7) for _ in range(3))

    found: dict[str, float | None] = {q: cell(_step(compiled, x, y, q)) for q in QUANTITIES}
    try:
        found["norms by vmap"] = cell(_by_vmap(twin, x, y)) if with_peer else None
    except Exception:  # Not every model can be traced under `vmap`.
        found["norms by vmap"] = None
    torch.set_num_threads(threads)
    return found


def _peak(model: nn.Module, step: Callable[[], None]) -> int:
    """Count a step's bytes. The profiler would miss those that bpext maps from the system."""
    with mock.patch.object(memory, "allocate", lambda shape, like: like.new_empty(shape)):
        step()
        for parameter in model.parameters():  # Freeing these would lower the count.
            parameter.grad = parameter.batch_l2 = parameter.clipped_grad = None
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            step()
    events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def main() -> None:
    # Otherwise transformers' checkpoints break the graph, and their layers run eagerly.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for checkpoints in False, True:
        torch.compiler.reset()
        model, x, y = llama(256, 4, 128)
        if checkpoints:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        compiled = torch.compile(bpext.extend(model), fullgraph=True)
        steps = {q: _step(compiled, x, y, q) for q in ("idle", "BatchL2Grad", "ClippedGrad")}
        steps["replace_grad"] = _step(compiled, x, y, "ClippedGrad", replace_grad=True)
        peaks = {name: _peak(model, step) for name, step in steps.items()}
        ratios = {name: round(peak / peaks["idle"], 2) for name, peak in peaks.items()}
        print(f"{checkpoints=}, {peaks['idle'] / 2**20:.1f} MiB:", ratios)


if __name__ == "__main__":
    main()
