"""Reference values from plain autograd, one backward pass for each sample. It never uses bpext."""

import copy

import torch

#: Relative to the largest entry of the expected value.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4}
STATISTICS = {
    "grad_batch": lambda g: g,
    "batch_l2": lambda g: g.reshape(len(g), -1).square().sum(1),
    "sum_grad_squared": lambda g: g.square().sum(0),
    "variance": lambda g: g.var(0, correction=0),
}


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def double_copy(model):
    """An independent float64 copy. Take it before the model is extended."""
    return copy.deepcopy(model).double()


def gradients_of_terms(model, terms):
    """The gradient of each scalar in `terms`, as [N, *P] by name. Unused parameters are absent."""
    parameters = trainable(model)
    rows = [
        torch.autograd.grad(term, list(parameters.values()), retain_graph=True, allow_unused=True)
        for term in terms
    ]
    return {
        name: torch.stack([torch.zeros_like(p) if g is None else g.to_dense() for g in grads])
        for (name, p), grads in zip(parameters.items(), zip(*rows))
        if any(g is not None for g in grads)
    }


def per_sample_gradients(model, outputs, loss, batch_dim=0):
    """The definition: backpropagate the gradient at `outputs`, zeroed for all samples but one.

    `outputs` is a tensor, or a sequence of tensors none of which is computed from another.
    """
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    cotangents = torch.autograd.grad(loss, outputs, retain_graph=True)
    terms = sum(
        (output * cotangent).movedim(batch_dim, 0).reshape(output.shape[batch_dim], -1).sum(1)
        for output, cotangent in zip(outputs, cotangents)
    )
    return gradients_of_terms(model, terms)


def statistics(gradients):
    """Each first-order attribute, as {attribute: {parameter name: value}}."""
    return {
        attribute: {name: statistic(g) for name, g in gradients.items()}
        for attribute, statistic in STATISTICS.items()
    }


def assert_close(found, expected, what="result", scale=0.0, precision=None):
    """Compare within the tolerance of `precision`, which defaults to the dtype of `found`.

    `scale` is the least magnitude that errors are measured against.
    """
    assert found.shape == expected.shape, f"{what} is {[*found.shape]}, not {[*expected.shape]}"
    if expected.numel():
        error = (found.detach().to_dense().to(expected) - expected).abs().max().item()
        size = max(expected.abs().max().item(), scale)
        allowed = TOLERANCES[precision or found.dtype] * size
        assert error <= allowed, f"{what} is off by {error:.1e}, at a size of {size:.1e}"


def assert_results(model, expected, precision=None):
    """Assert {attribute: {parameter name: value}}, and that no other parameter has a result."""
    for attribute, values in expected.items():
        assert values, f"the reference has no {attribute}"
        # A gradient that is zero in theory, such as a key bias's, is only rounding noise.
        scale = 1e-2 * max(v.abs().max().item() for v in values.values() if v.numel())
        for name, parameter in model.named_parameters():
            found, what = getattr(parameter, attribute, None), f"{name}.{attribute}"
            if name in values:
                assert found is not None, f"{what} is missing"
                assert_close(found, values[name], what, scale, precision)
            else:
                assert found is None or not found.any(), f"{what} is set, but should not be"


def assert_first_order(model, gradients, attributes=tuple(STATISTICS), precision=None):
    """Assert the first-order `attributes` of `model` against per-sample `gradients`."""
    expected = statistics(gradients)
    assert_results(model, {attribute: expected[attribute] for attribute in attributes}, precision)
