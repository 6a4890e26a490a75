"""A wrong call raises an error that names the way out."""

import pytest
import torch
from torch import nn

import bpext
from bpext import backpack, disable, extend
from bpext.core.kernels import memory
from bpext.extensions import BatchGrad, BatchL2Grad, Variance
from test.core.engine.steps import everything, loss_of


def test_a_class_instead_of_an_instance():
    with pytest.raises(ValueError, match=r"BatchGrad\(\) with parentheses"):
        backpack(BatchGrad)
    with pytest.raises(TypeError, match=r"instance of torch\.nn\.Module"):
        extend(nn.MSELoss)


def test_a_model_that_was_never_extended(model, x):
    with pytest.raises(bpext.UsageError, match=r"extend\(model\)"), everything():
        loss_of(model(x)).backward()


def test_a_forward_pass_under_disable(model, x):
    with disable():
        assert not disable.should_store_io()
        loss = loss_of(extend(model)(x))
    with pytest.raises(bpext.UsageError, match=r"outside `disable\(\)`"), everything():
        loss.backward()


@pytest.mark.parametrize("indices", [[5], [-6], [], [0.5], 2])
def test_a_bad_subsampling_index(model, x, indices):
    with pytest.raises(bpext.SubsamplingError, match="subsampling"), backpack(BatchGrad(indices)):
        loss_of(extend(model)(x)).backward()


def test_a_parameter_used_with_two_batch_sizes(model, x):
    loss = loss_of(extend(model)(x)) + loss_of(model(x[:2]))
    with pytest.raises(bpext.SampleLayoutError, match=r"2 and 5.*Concatenate"), everything():
        loss.backward()


def test_a_result_that_cannot_fit_is_refused(device, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    layer = extend(nn.Embedding(2**16, 16).to(device))
    loss = layer(torch.arange(2**10, device=device)).sum()
    with pytest.raises(bpext.ResultTooLargeError, match=r"4\.0 GiB.*BatchL2Grad"), everything():
        loss.backward()
    with backpack(BatchL2Grad(), Variance()):
        loss.backward()
    assert layer.weight.batch_l2.tolist() == [16] * 2**10


def test_block_whose_only_pass_is_batched_says_that_it_has_no_results():
    model = extend(nn.Linear(3, 2))
    output, seeds = model(torch.randn(4, 3)), torch.randn(5, 4, 2)
    with pytest.raises(bpext.errors.UsageError, match="is_grads_batched"), backpack(BatchGrad()):
        torch.autograd.grad(output, model.weight, seeds, is_grads_batched=True)
