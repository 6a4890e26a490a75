"""Every architecture of transformers and timm that can be made tiny, against plain autograd.

    python -m benchmarks.libraries causal masked seq2seq timm [--part 0/2] [--only NAME ...]
                                   [--loss-only] [--frozen] [--compile BACKEND]

Each model is built from its default configuration with small sizes and random weights, and called
as its users call it: a language model gets padded tokens and labels, and computes its own loss. A
model that plain PyTorch cannot run at that size is skipped. A model counts as served if two steps
of different shapes are exact, each runs the model once, and neither draws a warning.

--loss-only wraps it in a module that returns nothing but the loss. --frozen trains only the later
half of the parameters, embeddings apart, as fine-tuning does. --compile runs it under
`torch.compile`. The exit status is 1 unless every model that was tried is served.
"""

from __future__ import annotations

import argparse
import collections
import copy
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import bpext
from bpext.extensions import BatchGrad, BatchL2Grad

Batch = tuple[Tensor, ...]
#: Calls a model on a batch, and returns the loss and the logits.
Call = Callable[..., tuple[Tensor, Tensor]]

LARGEST_LANGUAGE_MODEL, LARGEST_IMAGE_MODEL = 6_000_000, 12_000_000
#: The value for each of these fields of a configuration.
SIZES = {
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size lru_width
        word_embed_proj_dim hidden_dim attention_hidden_size""",
    48: """intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size dim_ff d_inner intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers num_experts_per_tok top_k moe_k moe_topk""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads num_kv_heads attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim
        qk_nope_head_dim linear_num_key_heads linear_num_value_heads""",
    8: """head_dim d_kv d_head dim_head v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim""",
    96: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
    1: "n_group topk_group first_k_dense_replace pad_token_id",
    3: "bos_token_id eos_token_id decoder_start_token_id",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
TASKS = {"causal": "CAUSAL_LM", "masked": "MASKED_LM", "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM"}
#: A family of timm is stood for by the member whose name has the earliest of these.
SMALL_WORDS = "test zepto atto femto pico nano xxs xs tiny _t0 _b0 _n1 _s0 050 18 small"


class Mode(NamedTuple):
    """How the models are run. The fields are the options of the command."""

    loss_only: bool = False
    frozen: bool = False
    compile: str | None = None


class Case(NamedTuple):
    """A model with two batches, and for each the per-sample gradients of `parameters`."""

    model: nn.Module
    call: Call
    batches: list[Batch]
    parameters: list[Tensor]
    expected: list[list[Tensor]]


class LossOnly(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *batch: Tensor) -> Tensor:
        return self.call(self.model, *batch)[0]


def names_of(task: str) -> list[str]:
    """List the architectures of a task."""
    if task != "timm":
        from transformers.models.auto import modeling_auto

        return sorted(getattr(modeling_auto, f"MODEL_FOR_{TASKS[task]}_MAPPING_NAMES"))
    import timm

    names = []
    for family in timm.list_modules():
        members = timm.list_models(module=family)
        names += [name for word in SMALL_WORDS.split() for name in members if word in name][:1]
    return names


def _require_small(model: nn.Module, most: int) -> None:
    if sum(p.numel() for p in model.parameters()) > most:
        raise ValueError("too large")


def _language_model(task: str, name: str) -> tuple[nn.Module, Call, list[Batch]]:
    import transformers

    known = transformers.AutoConfig.for_model(name).to_dict()
    small = {k: size for k, size in SMALL.items() if k in known and not isinstance(known[k], list)}
    config = transformers.AutoConfig.for_model(name, **small)
    kind = getattr(transformers, f"MODEL_FOR_{TASKS[task]}_MAPPING")[type(config)]
    with torch.device("meta"):
        _require_small(kind(config), LARGEST_LANGUAGE_MODEL)

    def batch(samples: int, length: int) -> Batch:
        tokens = torch.randint(4, 90, (samples, length))
        lengths = torch.tensor([length, *range(4, samples + 3)])
        mask = (torch.arange(length) < lengths[:, None]).long()
        return tokens, mask, tokens.masked_fill(mask == 0, -100)

    def call(
        model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        output = model(input_ids=tokens, attention_mask=mask, labels=labels)
        return output.loss, output.logits

    return kind(config).eval(), call, [batch(3, 9), batch(4, 7)]


def _image_model(name: str) -> tuple[nn.Module, Call, list[Batch]]:
    import timm

    model = timm.create_model(name, num_classes=5).eval()
    _require_small(model, LARGEST_IMAGE_MODEL)
    config = model.pretrained_cfg
    size = config["input_size"] if config.get("fixed_input_size") else (3, 64, 64)

    def call(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(images)
        return nn.functional.cross_entropy(logits, labels), logits

    return model, call, [(torch.randn(n, *size), torch.randint(5, (n,))) for n in (3, 2)]


def build(task: str, name: str) -> tuple[nn.Module, Call, list[Batch]]:
    """Make a tiny model with seeded weights, the way to call it, and two batches."""
    torch.manual_seed(0)
    return _image_model(name) if task == "timm" else _language_model(task, name)


def _freeze_half(model: nn.Module) -> None:
    parameters = list(model.parameters())
    tables = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    for parameter in parameters[: len(parameters) // 2] + tables:
        parameter.requires_grad_(False)


def _reference(
    model: nn.Module, call: Call, batch: Batch, parameters: list[Tensor]
) -> list[Tensor]:
    """Differentiate the loss for each sample, with the other samples' logits held fixed."""
    torch.manual_seed(1)
    loss, logits = call(model, *batch)
    (incoming,) = torch.autograd.grad(loss, logits, retain_graph=True)
    if len(logits) != len(batch[0]) or not incoming.isfinite().all():
        raise ValueError("no logits by sample")
    rows = [
        torch.autograd.grad(term.sum(), parameters, retain_graph=True, materialize_grads=True)
        for term in map(torch.mul, logits, incoming)
    ]
    expected = [torch.stack(parts) for parts in zip(*rows)]
    if not all(part.isfinite().all() for part in expected):
        raise ValueError("no finite gradient")
    return expected


def make_case(task: str, name: str, mode: Mode) -> Case:
    """Build a model and its references. This raises if plain PyTorch cannot run it."""
    model, call, batches = build(task, name)
    if mode.frozen:
        _freeze_half(model)
    parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad and p.numel()]
    expected = [_reference(model, call, batch, parameters) for batch in batches]
    if mode.compile:
        torch.compiler.reset()
        compiled = torch.compile(copy.deepcopy(model), backend=mode.compile)
        for batch in batches:
            call(compiled, *batch)[0].backward()
    return Case(model, call, batches, parameters, expected)


def _mismatch(parameters: list[Tensor], expected: list[Tensor]) -> str | None:
    """Name the first result that differs from the reference."""
    scale = max(float(part.abs().max()) for part in expected)
    for parameter, part in zip(parameters, expected):
        found = getattr(parameter, "grad_batch", torch.zeros_like(part))
        allowed = 2e-3 * float(part.abs().max()) + 1e-5 * scale
        if found.shape != part.shape or not (found - part).abs().max() <= allowed:
            return f"a parameter of shape {list(parameter.shape)}"
    norms = sum(getattr(parameter, "batch_l2", 0) for parameter in parameters)
    wanted = sum(part.flatten(1).square().sum(1) for part in expected)
    return None if torch.allclose(norms, wanted, rtol=5e-3, atol=0) else "the norms"


def judge(case: Case, mode: Mode) -> tuple[str, str]:
    """Run the steps with bpext. Return "served", "wrong", "warned" or "ran again", and why."""
    model, forward, runs = case.model, case.model.forward, 0

    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal runs
        runs += 1
        return forward(*args, **kwargs)

    if not mode.compile:
        model.forward = counted
    whole = bpext.extend(LossOnly(model, case.call) if mode.loss_only else model)
    if mode.compile:
        torch.compiler.reset()
        whole = torch.compile(whole, backend=mode.compile)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch, expected in zip(case.batches, case.expected):
            model.zero_grad()
            torch.manual_seed(1)
            with bpext.backpack(BatchGrad(), BatchL2Grad()):
                loss = whole(*batch) if mode.loss_only else case.call(whole, *batch)[0]
                loss.backward()
            if mismatch := _mismatch(case.parameters, expected):
                return "wrong", mismatch
    for warning in caught:
        if issubclass(warning.category, bpext.BpextWarning):
            return "warned", f"{warning.category.__name__}: {warning.message}"
    if runs > len(case.batches):
        return "ran again", f"{runs} runs in {len(case.batches)} steps"
    return "served", ""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise a `TimeoutError` in a block that has used so much processor time."""

    def expire(*_: object) -> None:
        raise TimeoutError("no answer in time")

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _verdict(task: str, name: str, mode: Mode) -> tuple[str, str]:
    try:
        with _time_limit(140 if mode.compile else 20):
            case = make_case(task, name, mode)
    except Exception as error:
        return "skipped", type(error).__name__
    try:
        with _time_limit(400 if mode.compile else 60):
            return judge(case, mode)
    except bpext.BpextError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=[*TASKS, "timm"])
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--loss-only", action="store_true")
    parser.add_argument("--frozen", action="store_true")
    parser.add_argument("--compile")
    options = parser.parse_args()
    mode = Mode(options.loss_only, options.frozen, options.compile)
    part, parts = map(int, options.part.split("/"))
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for task in options.tasks:
        for name in options.only or names_of(task)[part::parts]:
            outcome, detail = _verdict(task, name, mode)
            counts[outcome] += 1
            print(f"{outcome:9} {task}/{name} {' '.join(detail.split())[:170]}", flush=True)
    tried = counts.total() - counts["skipped"]
    print(f"{counts['served']} of {tried} served;", dict(counts))
    return 0 if 0 < tried == counts["served"] else 1


if __name__ == "__main__":
    sys.exit(main())
