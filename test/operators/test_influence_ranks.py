"""Influence with a training set that two processes share."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import bpext
from test.operators import dense
from test.two_ranks import Scenarios, assert_passed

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


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return scenario.run(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", scenario)
def test_on_two_ranks(outcomes, name):
    assert_passed(outcomes, name)
