"""FSDP2, and private steps under DDP, on two gloo processes against plain autograd in one."""

import copy
import functools
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import bpext
from bpext import backpack, extend
from bpext import extensions as ext
from bpext.extensions import ClippedGrad
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension, FirstOrderModuleExtension
from test import reference, zoo
from test.extensions import test_projections as projections
from test.extensions.test_clipping import clipped, in_groups
from test.two_ranks import Scenarios


def prepare(name):
    if "opacus" in name:
        pytest.importorskip("opacus")
    if "fsdp" in name and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", bpext.BpextWarning)
    if "function" in name or "slow" in name:
        warnings.simplefilter("ignore", bpext.SlowPathWarning)


scenario = Scenarios(prepare)


class Scale(torch.autograd.Function):
    """Where it puts the samples can only be measured, which reads the weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.gain = style, nn.Parameter(torch.rand(5))
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 3), nn.Linear(3, 5)
        self.up.bias.requires_grad_(style != "frozen input")

    def body(self, x):
        x = Scale.apply(x, self.gain) if self.style == "function" else x * self.gain
        x = self.up(self.norm(x)).tanh()
        return self.down(x[:, [2, 0, 1]] if self.style == "checkpoint" else x)

    def forward(self, x, memory=0):
        if self.style == "frozen input":
            x = x + self.down(self.up.bias.expand(len(x), 3))[:, None]
        is_checked = self.style == "checkpoint"
        return x + (
            checkpoint(self.body, x, use_reentrant=False) if is_checked else self.body(x)
        ) * (1 + memory)


class Model(nn.Module):
    """Its odd sizes shard unevenly, and its table is tied to its head."""

    def __init__(self, style=""):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.table, self.head = style, nn.Embedding(7, 5), nn.Linear(5, 7)
        self.blocks = nn.ModuleList([Block(style), Block(style)])
        self.head.weight, self.unused = self.table.weight, nn.Linear(1, 1)
        self.memory = nn.Parameter(torch.rand(5)) if "memory" in style else None
        self.table.requires_grad_(style != "only memory")
        self.double()

    def logits(self, tokens):
        x = first = self.table(tokens + 0)
        for block in [*self.blocks, *self.blocks[: self.style == "reused"]]:
            extra = {"two inputs": [first], "only memory": [self.memory]}.get(self.style, [])
            x = block(x, *extra)
            x = x - x.sum(0) / 8 if self.style == "mixing" else x
        return self.head(x)

    def forward(self, tokens):
        logits = self.logits(tokens)
        if self.style != "loss":
            return logits
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum")


def loss_of(model, tokens):
    out = model(tokens)
    return F.cross_entropy(out.mT, tokens, reduction="sum") if out.ndim else out


def problem(style="", frozen=False):
    model, tokens = Model(style), torch.randint(7, (7, 3))
    if frozen:
        model.blocks[1].requires_grad_(False)
    terms = F.cross_entropy(model.logits(tokens).mT, tokens, reduction="none").sum(1)
    return model, tokens, reference.gradients_of_terms(model, terms)


def sharded(model, parts=None, **options):
    mesh = options.pop("mesh", None) or init_device_mesh("cpu", (2,))
    for part in parts or [*model.blocks, model]:
        fully_shard(part, mesh=mesh, **options)
    return model


def own(values, rank, cut):
    if isinstance(values, dict):
        return {name: own(x, rank, cut) for name, x in values.items()}
    return values[cut:] if rank else values[:cut]


def assert_whole(model, field, expected, factor=1, tolerance=1e-9):
    """Every rank takes part in gathering each, so the comparison waits until all are in."""
    found = {name: getattr(p, field, None) for name, p in model.named_parameters()}
    found = {n: x.full_tensor() if hasattr(x, "full_tensor") else x for n, x in found.items()}
    for name, value in found.items():
        if name not in expected:
            assert value is None or not value.any(), name
            continue
        wanted = expected[name] * factor
        slack = tolerance * float(wanted.abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(
            value.double(), wanted, rtol=0, atol=slack, msg=f"{name}.{field}"
        )


def totals(gradients):
    return {name: g.sum(0) for name, g in gradients.items()}


STYLES = "function", "checkpoint", "reused", "two inputs", "only memory", "frozen input"


@scenario(
    plain={},
    kept={"reshard_after_forward": False},
    followed={"style": "loss", "reshard_after_forward": True},
    **{style: {"style": style} for style in STYLES},
)
def fsdp_steps(rank, style="", **options):
    model, tokens, gradients = problem(style)
    extend(sharded(model, **options)) if style else sharded(extend(model), **options)
    # The ranks' plans are made in different steps, and one of them has an empty batch.
    for cut in {"": (4, 6, 0), "loss": (4, 4, 0)}.get(style, (4, 0)):
        model.zero_grad()
        loss = loss_of(model, own(tokens, rank, cut))
        with zoo.first_order():
            loss.backward()
        if cut or rank:
            reference.assert_first_order(model, own(gradients, rank, cut))
        else:
            assert bpext.per_sample_norms(model).shape == (0,)
        assert_whole(model, "grad", totals(gradients), 0.5)
    for count, cut in ((0, 7), (2, 0), (0, 3), (99, 2))[: 2 if style or options else 4]:
        groups, expected = in_groups(model, gradients, count)
        model.zero_grad()
        with backpack(ClippedGrad(groups or 0.5, replace_grad=True)):
            loss_of(model, own(tokens, rank, cut)).backward()
        assert_whole(model, "grad", expected or clipped(gradients, 0.5), 0.5)


@scenario()
def fsdp_of_a_torch_that_has_moved_its_registry(rank):
    """The block's weights would be leaves that no module is known to own."""
    model, tokens, _ = problem()
    extend(sharded(model))
    moved = mock.patch.dict(sys.modules, {"torch.distributed._composable_state": None})
    refusal = pytest.raises(bpext.UnsupportedError, match=re.escape(torch.__version__))
    loss = loss_of(model, tokens)
    with moved, refusal, backpack(ext.BatchL2Grad()):
        loss.backward()


@scenario()
def fsdp_serves_a_rule_that_is_named_late(rank):
    class Rule(FirstOrderModuleExtension):
        def weight(self, extension, module, g_inp, g_out, bpQuantities):
            return torch.einsum("nto,nti->noi", g_out[0], module.input0)

    model, tokens, gradients = problem()
    extend(sharded(model, [model.blocks[0].up, *model.blocks, model]))
    with backpack(ext.BatchL2Grad()):
        loss_of(model, tokens).backward()
    model.table.requires_grad_(False)
    loss = loss_of(model, tokens)
    with backpack(FirstOrderBackpropExtension("rows", {nn.Linear: Rule(["weight"])}, "SILENT")):
        loss.backward()
    for name in ("blocks.0.up.weight", "blocks.1.down.weight"):
        reference.assert_close(model.get_parameter(name).rows, gradients[name])
    bpext.call_for_per_sample_grads(model)(tokens[:2]).sum().backward()
    assert model.blocks[0].up.weight.grad_sample.shape == (2, 3, 5)


@scenario()
def fsdp_with_queries_and_projections(rank):
    plain, tokens, gradients = problem()
    queries, projected = projections.queries_for(plain, 2), ext.ProjectedGrad(2)
    expected = projections.expected(plain, own(gradients, rank, 4), queries, projected)
    model = extend(sharded(copy.deepcopy(plain)))
    before = dict(zip(model.parameters(), queries.values()))
    for early in (True, False):
        loss = loss_of(model, own(tokens, rank, 4))
        dots = ext.GradDot(before if early else dict(zip(model.parameters(), queries.values())))
        with backpack(dots, projected):
            loss.backward()
        reference.assert_results(model, expected)
    with pytest.raises(TypeError, match="full_tensor"):
        ext.GradDot({model.head.bias: model.head.bias.grad[None]})


@scenario()
def fsdp_with_a_slow_path(rank):
    """The first block then runs for each sample while FSDP is still at the second."""
    model, tokens, gradients = problem("mixing")
    loss = loss_of(extend(sharded(model)), tokens)
    for keeps in (True, False):
        with zoo.first_order():
            loss.backward(retain_graph=keeps)
        reference.assert_first_order(model, gradients)
    assert_whole(model, "grad", totals(gradients), 2)


@scenario()
def fsdp_of_a_frozen_part(rank):
    model, tokens, gradients = problem(frozen=True)
    extend(sharded(model, [model.blocks[1]], reshard_after_forward=True))
    for _ in range(2):
        model.zero_grad()
        with backpack(ext.BatchGrad(), ClippedGrad(0.5, replace_grad=True)):
            loss_of(model, own(tokens, rank, 3)).backward()
        reference.assert_first_order(model, own(gradients, rank, 3), ["grad_batch"])
        assert_whole(model, "grad", clipped(own(gradients, rank, 3), 0.5))


@scenario(
    mixed={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    replicated={"shape": (2, 1)},
)
def fsdp_accumulates(rank, shape=(2,), **options):
    model, tokens, gradients = problem()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "shard")[-len(shape) :])
    extend(sharded(model.float(), mesh=mesh, **options))
    tolerance, seen = 0.1 if options else 1e-4, []
    for syncs in (False, True):
        model.zero_grad()
        for last, part in enumerate(own(tokens, rank, 3).chunk(2)):
            model.set_requires_gradient_sync(syncs or bool(last))
            with backpack(ext.BatchL2Grad(), ClippedGrad(0.5, replace_grad=True)):
                loss_of(model, part).backward()
        assert_whole(model, "grad", clipped(gradients, 0.5), 0.5, tolerance)
    with backpack(
        ext.Variance(), extension_hook=lambda m: seen.append(m is model.head and m.bias.variance)
    ):
        loss_of(model, own(tokens, rank, 3)).backward()
    expected = reference.statistics(own(gradients, rank, 3))["variance"]
    assert_whole(model, "variance", expected, 1, tolerance)
    assert any(x is model.head.bias.variance for x in seen)
    assert model.head.bias.variance.dtype is model.head.bias.batch_l2.dtype is torch.float32


@scenario(
    at_once={},
    afterwards={"at_once": False},
    mixed={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
)
def fsdp_merges_into_shards(rank, at_once=True, **options):
    model, tokens, gradients = problem()
    halves, tolerance = {name: g / 2 for name, g in gradients.items()}, 0.2 if options else 1e-9
    sharded(model.float() if options else model, **options)
    extensions, whole = [ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance()], []
    meter = bpext.Accumulator(
        model, *extensions, group=distributed.group.WORLD if at_once else None
    )
    clipping = bpext.Accumulator(model, ClippedGrad(0.5), group=distributed.group.WORLD)
    # The table's gradient comes last.
    model.table.register_full_backward_pre_hook(
        lambda *_: whole.extend(hasattr(p, "variance") for p in model.blocks.parameters())
    )
    for one, cut in ((clipping, 0), (meter, 0), (meter, 3))[0 if at_once and not options else 2 :]:
        model.zero_grad()
        for last, part in enumerate(own(tokens, rank, cut).tensor_split(2)):
            model.set_requires_gradient_sync(bool(last))
            loss = loss_of(model, part)
            with one:
                loss.backward()
        one.finish()
        if one is clipping:
            assert_whole(model, "clipped_grad", clipped(gradients, 0.5), 1, tolerance)
            continue
        if not at_once:
            with pytest.raises(bpext.UsageError, match="merge_ranks"):
                bpext.gradient_noise_scale(model)
            bpext.merge_ranks(model, *extensions)
        for field, expected in list(reference.statistics(halves).items())[1:]:
            assert_whole(model, field, expected, 1, tolerance)
        rows = torch.cat([g.flatten(1) for g in halves.values()], 1)
        noise = bpext.gradient_noise_scale(model).noise
        assert noise == pytest.approx(float(rows.var(0).sum()), tolerance)
        assert model.head.weight.variance.to_local().shape == (4 - rank, 5)
    assert whole and any(whole) != at_once


@scenario()
def fsdp_refusals(rank):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model, tokens, gradients = problem()
    extend(sharded(model))
    with pytest.raises(bpext.UnsupportedError, match="not first-order"), backpack(ext.KFAC()):
        loss_of(model, tokens).backward()
    with zoo.first_order():
        loss_of(model, tokens).backward()
    reference.assert_first_order(model, gradients)
    assert_whole(model, "grad", totals(gradients))
    with pytest.raises(bpext.UnsupportedError, match="fully_shard"):
        bpext.accumulate(model, nn.MSELoss(), [(tokens, tokens)], ext.Variance())
    with pytest.raises(bpext.UnsupportedError, match="fully_shard"):
        bpext.explain(model, tokens)
    split = nn.Sequential(nn.Linear(4, 4))
    parallelize_module(split, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})
    with pytest.raises(bpext.UnsupportedError, match="Tensor parallelism"), zoo.first_order():
        extend(split)(torch.randn(3, 4)).sum().backward()


@scenario(
    unused={"find_unused_parameters": True},
    views={"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4},
    static={"static_graph": True},
)
def ddp_steps(rank, **options):
    model, tokens, gradients = problem()
    model.unused.requires_grad_("find_unused_parameters" in options)
    ddp = extend(DistributedDataParallel(model, **options))
    for count, cut in ((0, 3), (0, 7), (2, 0), (99, 2)):
        groups, expected = in_groups(model, gradients, count)
        extension, parts = ClippedGrad(groups or 0.5, replace_grad=True), own(tokens, rank, cut)
        model.zero_grad()
        if count:
            with ddp.no_sync(), backpack(extension):
                loss_of(ddp, parts[:1]).backward()
        with backpack(extension):
            loss_of(ddp, parts[bool(count) :]).backward()
        assert_whole(model, "grad", expected or clipped(gradients, 0.5), 0.5)


@scenario(
    ddp={"wrap": functools.partial(DistributedDataParallel, static_graph=True)},
    fsdp={"wrap": sharded},
)
def opacus_steps(rank, wrap):
    """All ranks have one seed, and yet their batches and their parts of the noise differ."""
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    from bpext.integrations.opacus import PrivacyEngine

    model, tokens, gradients = problem()
    plain, module, draws = copy.deepcopy(model), wrap(model), torch.Generator().manual_seed(0)
    _, optimizer, loader = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(model.parameters(), 0.0),
        data_loader=DataLoader(TensorDataset(tokens, torch.arange(7)), 2, generator=draws),
        noise_multiplier=1.0,
        max_grad_norm=0.5,
        loss_reduction="sum",
        noise_generator=torch.Generator().manual_seed(1),
    )
    noise, batches, chosen = torch.Generator().manual_seed(1), [None, None], []
    most, counts = 9 if wrap is sharded else 1, set()
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=most, optimizer=optimizer
    ) as parts:
        for batch, indices in [*parts, *parts]:
            loss_of(module, batch).backward()
            if not optimizer._pending.piece.draw.is_empty:
                chosen += indices.tolist()
            optimizer.step()
            if model.head.bias.grad is not None:
                distributed.all_gather_object(batches, chosen)
                counts.add(tuple(map(len, batches)))
                rows, chosen = [*batches[0], *batches[1]], []
                sums = clipped({name: g[rows] for name, g in gradients.items()}, 0.5)
                expected = {
                    name: sums.get(name, 0)
                    + torch.normal(0, 0.5, p.shape, generator=noise, dtype=p.dtype)
                    for name, p in plain.named_parameters()
                }
                assert_whole(model, "grad", expected)
            optimizer.zero_grad()
    assert any(min(pair) == 0 < max(pair) for pair in counts)


outcomes, test_on_two_ranks = scenario.as_tests()
