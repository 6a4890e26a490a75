"""Each method of `influence` against dense matrices, on uneven batches."""

import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper

import bpext
from bpext import curvature_operator, influence
from test.operators.dense import PROBLEMS, close, identity, reference, solved, tied

ASKED = [6, 0, 5, 2, 7]


def queries(case):
    return list(zip(case.x[ASKED].split([2, 3]), case.y[ASKED].split([2, 3])))


def expected(case, matrix=None, damping=0.0):
    own = case.gradients
    if matrix is None:
        return own[ASKED] @ own.T
    return own[ASKED] @ torch.linalg.solve(
        matrix + damping * torch.eye(len(matrix)).double(), own.T
    )


@pytest.mark.parametrize("method", ["dot", "ekfac", "cg"])
@pytest.mark.parametrize("build", PROBLEMS)
def test_scores_equal_the_formula(build, method):
    case = solved(build)
    matrix = {"dot": None, "cg": case.matrices["ggn"]}.get(method)
    if method == "ekfac":
        operator = curvature_operator(case.model, case.loss, case.batches, "ekfac")
        matrix = operator @ identity(operator)
    damping = float(case.matrices["ggn"].trace()) / 10
    found = influence(case.model, case.loss, case.batches, queries(case), method, damping)
    close(found, expected(case, matrix, damping), 1e-8)


@pytest.mark.parametrize("at_once", [None, 1, 4])
def test_default_damping_and_queries_in_parts(at_once):
    case = solved(tied)
    operator = curvature_operator(case.model, case.loss, case.batches, "ekfac")
    matrix = operator @ identity(operator)
    asked = iter(queries(case))
    found = influence(case.model, case.loss, case.batches, asked, queries_at_once=at_once)
    close(found, expected(case, matrix, matrix.diag().mean() / 10))


def test_a_positive_score_means_that_the_sample_lowers_the_querys_loss():
    x, y = torch.randn(8, 3).double(), torch.randn(8, 1).double()

    def fitted(weights):
        return torch.linalg.solve(x.T @ (weights * x), x.T @ (weights * y))

    weights = torch.full((8, 1), 1 / 8, dtype=torch.float64)
    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data = fitted(weights).T
    slopes = torch.autograd.functional.jacobian(lambda w: (x @ fitted(w) - y).square(), weights)
    for method in ("ekfac", "cg"):
        found = influence(model, F.mse_loss, [(x, y)], [(x, y)], method, 0, columns="exact")
        close(found, -slopes.view(8, 8))


def masked_mean(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none").sum() / (labels >= 0).sum()


def tokens(inputs, labels):
    return (labels >= 0).sum()


FORMATS = {
    "function": (masked_mean, {"normalizer": tokens}),
    "folded": (
        nn.CrossEntropyLoss(),
        {
            "unpack": lambda batch: ({"tokens": batch[0]}, batch[1].flatten()),
            "forward": lambda model, inputs: model(**inputs).mT.flatten(0, 1),
        },
    ),
    "folded by time, in a function": (
        masked_mean,
        {
            "unpack": lambda batch: (batch[0], batch[1].T.flatten()),
            "forward": lambda model, x: model(x).permute(2, 0, 1).flatten(0, 1),
            "normalizer": tokens,
        },
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_sample_is_divided_by_its_own_tokens(name):
    case, (loss, options) = solved(tied), FORMATS[name]
    # The fourth batch is wholly masked.
    batches = list(zip(case.x.split([3, 1, 2, 1, 1]), case.y.split([3, 1, 2, 1, 1])))
    close(influence(case.model, loss, batches, queries(case), "dot", **options), expected(case))
    v = torch.randn(case.gradients.shape[1]).double()
    for kind, matrix in case.matrices.items():
        close(curvature_operator(case.model, loss, batches, kind, **options) @ v, matrix @ v)


def test_a_language_model_with_batches_of_keywords():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 2, "vocab_size": 5, "n_positions": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    model, loss = transformers.GPT2LMHeadModel(config).double().eval(), nn.CrossEntropyLoss()
    ids, mask = torch.randint(5, (8, 4)), torch.arange(4) < torch.randint(2, 5, (8, 1))
    labels = ids.masked_fill(~mask, -100)
    case = reference(model, loss, ids, labels[:, 1:], lambda x: model(x).logits[:, :-1].mT)
    batches = [
        {"input_ids": ids[part], "attention_mask": mask[part], "labels": labels[part]}
        for part in (slice(5), slice(5, 8))
    ]
    options = {
        "unpack": lambda b: ({**b, "labels": None}, b["labels"][:, 1:].flatten()),
        "forward": lambda model, inputs: model(**inputs).logits[:, :-1].flatten(0, 1),
    }
    v, dots = torch.randn(case.gradients.shape[1]).double(), case.gradients @ case.gradients.T
    for kind, matrix in case.matrices.items():
        close(curvature_operator(model, loss, batches, kind, **options) @ v, matrix @ v)
    close(influence(model, loss, batches, batches, "dot", **options), dots)
    # The model's own loss, which it takes in float32.
    own = {
        "unpack": lambda batch: (batch, batch["labels"][:, 1:]),
        "normalizer": tokens,
        "loss": lambda output, _: output.loss,
    }
    close(influence(model, train=batches, queries=batches, method="dot", **own), dots, 1e-5)
    hessian = curvature_operator(model, batches=batches, kind="hessian", **own)
    close(hessian @ v, case.matrices["hessian"] @ v, 1e-5)
    close(curvature_operator(model, batches=batches, **own) @ v, case.matrices["ggn"] @ v, 1e-5)
    for stated in None, loss:  # Its batches need nothing else.
        close(influence(model, stated, batches, batches, "dot"), dots, 1e-5)
        close(curvature_operator(model, stated, batches) @ v, case.matrices["ggn"] @ v, 1e-5)
    bpext.accumulate(model, None, batches, bpext.extensions.DiagGGNExact())
    found = torch.cat([p.diag_ggn_exact.flatten() for p in model.parameters()])
    close(found, case.matrices["ggn"].diag(), 1e-5)


class Shuffling(list):
    def __iter__(self):
        for x, y in super().__iter__():
            order = torch.randperm(len(x))
            yield x[order], y[order]


def test_samples_that_come_in_no_fixed_order_are_refused():
    case = solved(tied)
    loader = DataLoader(TensorDataset(case.x, case.y), 3, shuffle=True)
    for train, asked in (
        (loader, case.batches),
        (case.batches, loader),
        (Shuffling(case.batches), case.batches),
    ):
        with pytest.raises(bpext.UsageError, match="shuffle=False"):
            influence(case.model, case.loss, train, asked)


class OwnShuffling:
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(torch.randperm(8).tolist())


def dealt_out(table):
    shards = pytest.importorskip("accelerate.data_loader")
    batches = shards.BatchSamplerShard(DataLoader(table, 3).batch_sampler, num_processes=2)
    return DataLoader(table, batch_sampler=batches)


class Stream(IterableDataset):
    def __init__(self, table, order):
        self.table, self.order = table, order

    def __iter__(self):
        return (self.table[index] for index in self.order(len(self.table)))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def own_generator(table):
    generator = np.random.default_rng(0)
    return Wrapper(Wrapper(DataLoader(Stream(table, generator.permutation), 3)))


UNKNOWN_ORDERS = {
    "stream": lambda table: DataLoader(Stream(table, torch.randperm), 3),
    "stream with a generator": own_generator,
    "stream with workers": lambda table: DataLoader(Stream(table, range), 3, num_workers=2),
    "pipe": lambda table: DataLoader(IterableWrapper(list(table)).shuffle(), 3, shuffle=True),
    "wrapper": lambda table: Wrapper(DataLoader(table, 3, True)),
    "wrapper with a seed": lambda table: Wrapper(
        DataLoader(table, 3, sampler=DistributedSampler(table, 1, 0))
    ),
    "own sampler": lambda table: DataLoader(table, 3, sampler=OwnShuffling()),
    "progress bar": lambda table: pytest.importorskip("tqdm").tqdm(DataLoader(table, 3, True)),
    "iterator": lambda table: iter(DataLoader(table, 3, True)),
    "racing workers": lambda table: DataLoader(table, 3, num_workers=2, in_order=False),
    "accelerate": dealt_out,
}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", UNKNOWN_ORDERS)
def test_an_unknown_order_is_refused_in_a_single_reading(name):
    case = solved(tied)
    loader = UNKNOWN_ORDERS[name](TensorDataset(case.x, case.y))
    with pytest.raises(bpext.UsageError, match=r"another order|deals"):
        influence(case.model, case.loss, case.batches, loader, "dot")
    if name != "iterator":
        with pytest.raises(bpext.UsageError, match=r"another order|deals"):
            bpext.self_influence(case.model, case.loss, loader, "dot")


def test_a_stream_in_a_fixed_order_is_scored():
    case = solved(tied)
    train = Wrapper(DataLoader(Stream(TensorDataset(case.x, case.y), range), 3))
    asked = Wrapper(iter(queries(case)))
    close(influence(case.model, case.loss, train, asked, "dot"), expected(case))


Output = collections.namedtuple("Output", "logits hidden")


def test_a_reduced_query_loss_is_given_one_sample_or_refused():
    model, x, y = nn.Linear(4, 3).double(), torch.randn(5, 4).double(), torch.randint(3, (5,))

    def logit(outputs, labels):
        return outputs.logits[torch.arange(len(outputs.logits)), labels]

    def scores(query_loss, kind=Output, labels=y):
        options = {"normalizer": "sum", "forward": lambda model, x: kind(model(x), None)}
        arguments = model, lambda *both: logit(*both).sum(), [(x, y)], [(x, labels)], "dot"
        return influence(*arguments, query_loss=query_loss, **options)

    close(scores(lambda *both: logit(*both).sum()), (x @ x.T + 1) * (y == y[:, None]))
    for uncut in (
        {"kind": dataclasses.make_dataclass("Output", Output._fields)},
        {"labels": y.tolist()},
        {"labels": y.numpy()},
    ):
        with pytest.raises(bpext.UsageError, match="a number for each sample"):
            scores(lambda *both: logit(*both).sum(), **uncut)
    with pytest.raises(bpext.UsageError, match="a number for each sample"):
        scores(lambda *both: logit(*both).mean(0, keepdim=True))
    with pytest.raises(bpext.UsageError, match="a number for each sample"):
        scores(lambda outputs, _: outputs.logits.mean(0))
    with pytest.raises(bpext.UsageError, match="Take the logits out"):
        scores(lambda outputs, _: outputs[:, 0])


@pytest.mark.parametrize("columns", ["sampled", "empirical"])
def test_no_batch_outlives_its_turn(columns):
    seen = []

    class Stream:
        def __iter__(self):
            for x, y in solved(tied).batches * 2:
                assert sum(earlier() is not None for earlier in seen) <= 1
                seen.append(weakref.ref(x := x.clone()))
                yield x, y

    case = solved(tied)
    gc.disable()
    try:
        influence(case.model, case.loss, Stream(), queries(case), columns=columns)
    finally:
        gc.enable()
    assert len(seen) == 3 * 6
