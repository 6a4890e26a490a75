"""Gradient accumulation, loss scaling and torch.compile."""

import copy

import pytest
import torch
from torch import nn

from bpext import BpextError, UnsupportedError, UsageError, backpack, extend
from bpext.extensions import BatchDotGrad, BatchGrad, ClippedGrad, Variance
from bpext.study import accumulate, remove_scale
from test import reference
from test.study.test_accumulate import (
    Norms,
    classification,
    first_order,
    middle_norm,
    one_pass,
    split,
)

LOSS = nn.CrossEntropyLoss(reduction="sum")


def test_grad_adds_up_over_micro_batches_and_results_are_the_last_ones():
    model, x, y = classification()
    expected = one_pass(model, LOSS, *split(x, y)[-1])[0]
    expected["grad"] = one_pass(model, LOSS, x, y)[0]["grad"]
    extend(model)
    for inputs, targets in split(x, y):
        with backpack(*first_order()):
            LOSS(model(inputs), targets).backward()
    reference.assert_results(model, expected)


def test_training_with_accumulate_follows_training_on_whole_batches():
    (model, x, y), loss = classification(), nn.CrossEntropyLoss()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.5, momentum=0.9) for m in (model, twin)]
    for _ in range(3):
        accumulate(model, loss, split(x, y), Variance())
        twin.zero_grad()
        loss(twin(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    for found, expected in zip(model.parameters(), twin.parameters()):
        reference.assert_close(found, expected)


def test_a_grad_scalers_scale_is_removed():
    model, x, y = classification()
    max_norm = middle_norm(model, LOSS, x, y)
    expected, _ = one_pass(model, LOSS, x, y, max_norm)
    flat = {name: g.flatten(1) for name, g in expected["grad_batch"].items()}
    expected["batch_dot"] = {name: g @ g.T for name, g in flat.items()}
    expected["grad_batch"] = {name: g[[2, 0]] for name, g in expected["grad_batch"].items()}
    extensions = [BatchGrad(subsampling=[2, 0]), *first_order()[1:], BatchDotGrad()]
    scaler = torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(extend(model.float()).parameters(), 0.1)
    scale = scaler.get_scale()
    with backpack(*extensions, ClippedGrad(max_norm * scale)):
        scaler.scale(LOSS(model(x.float()), y)).backward()
    scaler.unscale_(optimizer)
    remove_scale(model, *extensions, scale=scale)
    for parameter in model.parameters():
        parameter.clipped_grad /= scale
    assert scale == 2**16
    reference.assert_results(model, expected)


def test_a_grad_scaler_under_autocast_trains_as_without_extensions():
    model, x, y = classification()
    twin = copy.deepcopy(model.float())
    scales = []
    for net, extensions in ((extend(model), first_order()), (twin, ())):
        # The first steps overflow, and must be skipped alike.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                value = LOSS(net(x.float()), y)
            with backpack(*extensions):
                scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert 2**10 < scales[0] == scales[1] < 2**18
    for found, expected in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(found, expected, rtol=0, atol=torch.finfo(torch.float16).eps)


@pytest.mark.parametrize(
    ("extensions", "scale", "error", "message"),
    [
        ([ClippedGrad(1)], 2, UnsupportedError, "multiply max_norm by the scale"),
        ([Norms()], 2, UnsupportedError, "Norms states no law"),
        ([Variance()], 2, UsageError, "No parameter has `variance`"),
        ([], 2, UsageError, "needs the extensions"),
        ([Variance()], 0, ValueError, "must not be 0"),
        ([Variance()], None, ValueError, "finite number"),
    ],
)
def test_remove_scale_refuses(extensions, scale, error, message):
    with pytest.raises(error, match=message):
        remove_scale(classification()[0], *extensions, scale=scale)


@pytest.fixture
def compiled():
    torch.compiler.reset()
    model, x, y = classification()
    yield model, x, y, one_pass(model, LOSS, x, y)[0]
    torch.compiler.reset()


def test_a_compiled_model_trains_and_is_right_in_eager_steps(compiled):
    model, x, y, expected = compiled
    fast = torch.compile(extend(model), backend="aot_eager", fullgraph=True)
    LOSS(fast(x), y).backward()
    reference.assert_results(model, {"grad": expected["grad"]})
    model.zero_grad()
    with torch.compiler.set_stance("force_eager"), backpack(*first_order()):
        LOSS(fast(x), y).backward()
    reference.assert_results(model, expected)


@pytest.mark.filterwarnings("ignore:At CompiledFunction:bpext.CoupledLossWarning")
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
@pytest.mark.parametrize("part", ["model", "wrapper", "layer", "loss"])
def test_compiled_code_is_right_or_names_the_cause(compiled, backend, part):
    model, x, y, expected = compiled
    call, loss = extend(model), LOSS
    if part == "model":
        call = torch.compile(model, backend=backend)
    elif part == "wrapper":
        call = extend(torch.compile(model, backend=backend))
    elif part == "layer":
        model[0].forward = torch.compile(model[0].forward, backend=backend)
    else:
        loss = torch.compile(LOSS, backend=backend)
    try:
        with backpack(*first_order()):
            loss(call(x), y).backward()
    except BpextError as error:
        assert "torch.compile" in str(error)
        assert not any(hasattr(parameter, "variance") for parameter in model.parameters())
    else:
        reference.assert_results(model, expected)


def test_accumulate_runs_a_compiled_model_eagerly(compiled):
    model, x, y, expected = compiled
    model[0].forward = torch.compile(model[0].forward, backend="aot_eager")
    accumulate(torch.compile(model, backend="aot_eager"), LOSS, split(x, y), *first_order())
    reference.assert_results(model, expected)
