"""Experts, graphs and packed documents are exact, and nothing in them runs once for each sample."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend, mark_samples
from bpext import extensions as ext
from bpext.core.engine import cache
from bpext.core.kernels import costs
from test.core.engine.test_plans import reachable
from test.reference import assert_first_order, assert_results, double_copy, gradients_of_terms

D = 8


def assert_exact(model, losses, plain=None):
    """`losses` takes a model and the function that marks, and returns one loss for each sample."""
    reference = plain or model
    expected = gradients_of_terms(reference, losses(reference, lambda x, **_: x))
    model.zero_grad()
    statistics = ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance()
    with backpack(*statistics, ext.ClippedGrad(0.1)):
        losses(extend(model), mark_samples).sum().backward()
    assert_first_order(model, expected)
    norms = torch.cat([g.flatten(1) for g in expected.values()], 1).norm(dim=1)
    factors = (0.1 / norms).clamp(max=1)
    totals = {name: g.sum(0) for name, g in expected.items()}
    clipped = {name: torch.tensordot(factors, g, 1) for name, g in expected.items()}
    assert_results(model, {"grad": totals, "clipped_grad": clipped})


@pytest.fixture(params=["stacked", "alone"], autouse=True)
def both_ways_of_summarising(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr(costs, "is_small", lambda *_: False)


class Experts(nn.Module):
    """The first of the five experts is never chosen."""

    def __init__(self, grouped):
        super().__init__()
        self.grouped, self.router = grouped, nn.Linear(D, 4)
        self.weights = nn.Parameter(torch.randn(5, D, D))

    def forward(self, x):
        rows = x.flatten(0, 1)
        gates, chosen = self.router(rows).softmax(1).topk(2)
        output, chosen = torch.zeros_like(rows), chosen + 1
        if self.grouped and rows.dtype is torch.float32:
            order = chosen.flatten().argsort()
            ends = chosen.flatten().bincount(minlength=5).cumsum(0).int()
            h = F.grouped_mm(rows[order // 2], self.weights.mT, offs=ends)
            h = F.grouped_mm(h.tanh(), self.weights.mT, offs=ends) * gates.flatten()[order, None]
            return output.index_add(0, order // 2, h).view_as(x)
        for expert in chosen.unique():
            token, rank = torch.where(chosen == expert)
            h = F.linear(F.linear(rows[token], self.weights[expert]).tanh(), self.weights[expert])
            output.index_add_(0, token, h * gates[token, rank, None])
        return output.view_as(x)


@pytest.mark.parametrize("grouped", [False, True])
def test_experts(grouped):
    if grouped and not hasattr(F, "grouped_mm"):
        pytest.skip("This version of PyTorch has no grouped product for the CPU.")
    model = Experts(grouped)
    plain = double_copy(model)
    for x in torch.randn(2, 4, 6, D):
        assert_exact(model, lambda m, _, x=x: m(x.to(m.weights)).square().sum((1, 2)), plain)


class Messages(nn.Module):
    def __init__(self, collect):
        super().__init__()
        self.collect, self.a, self.b = collect, nn.Linear(D, D), nn.Linear(D, D)

    def forward(self, x, source, target, graph):
        h = self.a(x)
        h = self.b(self.collect(h, source, target[:, None].expand(-1, D))).tanh()
        return h.new_zeros(3, D).index_add(0, graph, h)


@pytest.mark.parametrize(
    "collect",
    [
        lambda h, source, target: h.scatter_add(0, target, h.index_select(0, source)),
        lambda h, source, target: h.index_add(0, target[:, 0], h[source]),
        lambda h, source, target: torch.zeros_like(h).scatter_reduce(
            0, target, h.gather(0, source[:, None].repeat(1, D)), "mean"
        ),
    ],
)
def test_graphs(collect):
    model = Messages(collect).double()
    for sizes in torch.tensor([[2, 5, 3], [4, 1, 5]]):
        graph = torch.repeat_interleave(sizes)
        of_edge, starts = graph.repeat(3), sizes.cumsum(0) - sizes
        edges = starts[of_edge] + (torch.rand(2, len(of_edge)) * sizes[of_edge]).long()
        inputs = torch.randn(10, D).double(), *edges, graph
        assert_exact(model, lambda m, _, inputs=inputs: m(*inputs).square().sum(1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.last = nn.Embedding(9, D), nn.LayerNorm(D), nn.RMSNorm(D)
        self.mix, self.head = nn.Linear(D, 3 * D), nn.Linear(D, 9)

    def forward(self, tokens, mask):
        h = self.table(tokens)
        heads = [
            x.unflatten(2, (2, -1)).transpose(1, 2) for x in self.mix(self.norm(h)).chunk(3, 2)
        ]
        mixed = F.scaled_dot_product_attention(*heads, mask[:, None])
        return self.head(self.last(h + mixed.transpose(1, 2).flatten(2)))


PACKINGS = {
    "rows": [[0, 0, 1, 1, 1, 2], [3, 3, 3, 3, 4, 4]],
    "one row": [[1, 1, 0, 0, 0, 2]],
    "across rows": [[0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 2, 2]],
}


def document_losses(ids, where, sealed=True):
    tokens = torch.randint(9, ids.shape)
    mask = ((ids[:, :, None] == ids[:, None]) | (not sealed)).tril()

    def losses(model, mark):
        logits = model(tokens, mask)
        logits = mark(logits, groups=ids) if where == "logits" else logits
        each = F.cross_entropy(
            logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        owners = ids[:, :-1].flatten()
        each = (
            mark(each, batch_size=ids.max().item() + 1, groups=owners)
            if where == "tokens"
            else each
        )
        totals = each.new_zeros(ids.max() + 1).index_add(0, owners, each)
        return mark(totals) if where == "totals" else totals

    return losses


@pytest.mark.parametrize("where", ["logits", "tokens", "totals"])
@pytest.mark.parametrize("name", PACKINGS)
def test_packed_documents(name, where):
    model, ids = Decoder().double(), torch.tensor(PACKINGS[name])
    for packing in (ids, ids.flip(1)):
        assert_exact(model, document_losses(packing, where))


def routings():
    model = Experts(grouped=False).double()
    nn.init.normal_(model.router.weight), nn.init.zeros_(model.router.bias)
    batches = torch.randn(8, 5, 12, D).double()
    return model, [lambda m, _, x=x: m(x).square().sum((1, 2)) for x in batches]


def packings():
    lengths = torch.tensor([2, 3, 7])[torch.rand(8, 2, 3).argsort()].flatten(1)
    ids = [torch.repeat_interleave(one).view(2, 12) for one in lengths]
    return Decoder().double(), [document_losses(one, "logits") for one in ids]


@pytest.mark.parametrize("make", [routings, packings])
def test_a_plan_serves_other_owners_and_holds_no_tensor(make):
    cache.clear()
    (model, steps), graphs = make(), []
    for losses in steps:
        assert_exact(model, losses)
        graphs.append(set(cache.kept_graphs()))
    assert graphs[3] and all(later == graphs[3] for later in graphs[4:])
    assert not [one for one in reachable(cache._graphs) if isinstance(one, torch.Tensor)]


@pytest.mark.parametrize("name", PACKINGS)
def test_documents_that_see_each_other_are_exact_and_slow(name):
    model, ids = Decoder().double(), torch.tensor(PACKINGS[name])
    assert_exact(model, document_losses(ids, "logits"))
    with pytest.warns(bpext.SlowPathWarning):
        assert_exact(model, document_losses(ids, "logits", sealed=False))


def test_contrast_between_pooled_documents_is_a_coupling():
    model, ids = extend(Decoder().double()), torch.tensor(PACKINGS["rows"])
    logits = mark_samples(model(ids, ids[:, :, None] == ids[:, None]), groups=ids)
    pooled = logits.new_zeros(5, 9).index_add(0, ids.flatten(), logits.flatten(0, 1))
    with pytest.warns(bpext.CoupledLossWarning, match="Mm"), backpack(ext.BatchL2Grad()):
        (pooled @ pooled.T).logsumexp(1).sum().backward()


def test_curvature_asks_for_groups_of_rows():
    model, ids = extend(Decoder().double()), torch.tensor(PACKINGS["rows"])
    logits = mark_samples(model(ids, ids[:, :, None] == ids[:, None]), groups=ids)
    loss = extend(nn.CrossEntropyLoss())(logits.mT, ids)
    with pytest.raises(bpext.SampleLayoutError, match="each row"), backpack(ext.DiagGGNExact()):
        loss.backward()
