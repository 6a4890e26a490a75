"""Influence with a training set that two processes share."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import bpext
from test.operators import dense
from test.two_ranks import Scenarios

scenario = Scenarios()


@scenario(parts={"samples": False}, sampler={"samples": True})
def shared_influence(rank, samples):
    case = dense.solved(dense.tied)
    table = TensorDataset(case.x, case.y)
    sampler = DistributedSampler(table, shuffle=False) if samples else [range(5), range(5, 8)][rank]
    arguments = case.model, case.loss, DataLoader(table, 3, sampler=sampler)
    options = {"group": torch.distributed.group.WORLD, "progress": False}
    operator = bpext.curvature_operator(*arguments, "kfac", **options)
    inverse = torch.linalg.inv(operator @ (eye := dense.identity(operator)) + eye)
    expected, queries = case.gradients @ inverse @ case.gradients.T, [(case.x[:2], case.y[:2])]
    options |= {"curvature": operator, "damping": 1}
    dense.close(bpext.influence(*arguments, queries, **options), expected[:2])
    dense.close(bpext.self_influence(*arguments, **options), expected.diag())
    values, indices = bpext.influence(*arguments, queries, top_k=5, **options)
    assert indices.equal(expected[:2].topk(5).indices)
    dense.close(values, expected[:2].topk(5).values)


@scenario()
def equal_scores_come_in_the_order_of_the_data_set(rank):
    model, (loss, x, y), best = dense.repeated()
    table = TensorDataset(x, y)
    train = DataLoader(table, 7, sampler=DistributedSampler(table, shuffle=False))
    group = torch.distributed.group.WORLD
    _, indices = bpext.self_influence(model, loss, train, "dot", top_k=25, group=group)
    assert indices.tolist() == best[:25]


@scenario()
def other_queries_on_each_rank(rank):
    case = dense.solved(dense.tied)
    queries = [(case.x[rank : rank + 2], case.y[rank : rank + 2])]
    with pytest.raises(bpext.UsageError, match="queries differ"):
        bpext.influence(
            case.model, case.loss, case.batches, queries, "dot", group=torch.distributed.group.WORLD
        )


outcomes, test_on_two_ranks = scenario.as_tests()
