"""Whatever is not each sample's own gradient, or is slow, is said once and by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bpext
from test import reference, zoo
from test.zoo import CASES, D, Net, bare, linear, score


def pair(model):
    """A plain and an extended copy in float64."""
    return model.double(), bpext.extend(copy.deepcopy(model))


def only_warning(category, loss):
    with pytest.warns(category) as caught, zoo.first_order():
        loss.backward()
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def assert_same_grad(model, plain, loss):
    loss.backward()
    grads = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    reference.assert_results(model, {"grad": grads})


def mlp(activation=torch.tanh):
    return Net(lambda m, x: m.b(activation(m.a(x))), a=linear(), b=linear())


def test_each_kind_of_warning_has_its_own_class():
    classes = bpext.SlowPathWarning, bpext.BatchNormWarning, bpext.OutsideGradientWarning
    classes += (bpext.CoupledLossWarning,)
    assert [sum(issubclass(a, b) for b in classes) for a in classes] == [1, 1, 1, 1]


@pytest.mark.parametrize("fold", [False, True])
def test_training_batch_norm_gives_each_samples_share(fold):
    def forward(m, x):
        m.before = m.a(x)
        h = m.before.flatten(0, 1) if fold else m.before.mT
        m.after = m.norm(h).view(x.shape) if fold else m.norm(h).mT
        return m.b(m.after.tanh())

    plain, model = pair(Net(forward, a=linear(), norm=nn.BatchNorm1d(D), b=linear()))
    x = torch.randn(D, D, D).double()
    assert "'norm'" in only_warning(bpext.BatchNormWarning, score(model(x)).sum())
    terms = score(plain(x))
    expected = reference.gradients_of_terms(plain, terms)
    expected |= reference.per_sample_gradients(plain, plain.before, terms.sum())
    reference.assert_first_order(model, expected)
    assert_same_grad(model, plain, terms.sum())


def test_batch_norm_over_rows_that_are_dropped_later_loses_no_gradient():
    def forward(m, x):
        return m.b(m.norm(m.a(torch.cat([x, x.cos()])))[: len(x)])

    plain, model = pair(Net(forward, a=linear(), norm=nn.BatchNorm1d(D), b=linear()))
    with pytest.warns(bpext.BatchNormWarning):
        zoo.compare_step(zoo.Case(None, slow=True), model, plain, zoo.vectors(D, D))


@pytest.mark.parametrize("samples", [1, D])
def test_weight_penalty_in_a_model_that_returns_only_its_loss(samples):
    def forward(m, x):
        return score(m.a(x)).sum() + m.a.weight.square().sum()

    (plain, model), x = pair(Net(forward, a=linear())), torch.randn(samples, D).double()
    assert "'a.weight'" in only_warning(bpext.OutsideGradientWarning, model(x))
    reference.assert_first_order(model, reference.gradients_of_terms(plain, score(plain.a(x))))


@pytest.mark.parametrize("inside", [False, True])
def test_weight_penalty_stays_in_grad(inside):
    def forward(m, x):
        return score(m.b(m.a(x).tanh())), m.a.weight.square().sum()

    def objective(m, x):
        terms, penalty = m(x)
        return terms.sum() + (penalty if inside else m.a.weight.norm())

    (plain, model), x = pair(Net(forward, a=linear(), b=linear())), torch.randn(D, D).double()
    message = only_warning(bpext.OutsideGradientWarning, objective(model, x))
    assert "'a.weight'" in message and "'b.weight'" not in message
    reference.assert_first_order(model, reference.gradients_of_terms(plain, plain(x)[0]))
    assert_same_grad(model, plain, objective(plain, x))


def test_returned_parameter_as_long_as_the_batch_has_no_samples():
    def objective(m, x):
        scale, mean = m(x)
        return score(mean).sum() + scale.sum()

    plain, model = pair(CASES["parameter_returned_first"].build())
    x = torch.randn(D, D).double()
    assert "'log_scale'" in only_warning(bpext.OutsideGradientWarning, objective(model, x))
    reference.assert_first_order(model, reference.gradients_of_terms(plain, score(plain(x)[1])))


def convnet(activation):
    def forward(m, x):
        return m.b(activation(m.a(x.view(-1, 1, D))).flatten(1))

    return Net(forward, a=nn.Conv1d(1, 2, 3), b=linear())


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh, torch.sin, F.gelu])
@pytest.mark.parametrize("build", [mlp, convnet])
def test_gradient_penalty_on_a_batch_of_another_size_stays_in_grad(build, activation):
    x, point = torch.randn(D, D).double(), torch.randn(3, D).double().requires_grad_()

    def objective(m):
        (slope,) = torch.autograd.grad(m(point).sum(), point, create_graph=True)
        return score(m(x)).sum() + (slope.norm(dim=1) - 1).square().mean()

    plain, model = pair(build(activation))
    assert "'a.weight'" in only_warning(bpext.OutsideGradientWarning, objective(model))
    reference.assert_first_order(model, reference.gradients_of_terms(plain, score(plain(x))))
    assert_same_grad(model, plain, objective(plain))


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@pytest.mark.parametrize("with_value", [False, True])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh, torch.sin, F.gelu])
@pytest.mark.parametrize("build", [mlp, convnet])
def test_gradient_penalty_counts_for_its_sample(build, activation, with_value):
    x = torch.randn(D, D).double().requires_grad_()

    def terms(m):
        output = m(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square()
        return penalty + score(output) if with_value else penalty

    plain, model = pair(build(activation))
    with zoo.first_order():
        terms(model).sum().backward()
    reference.assert_first_order(model, reference.gradients_of_terms(plain, terms(plain)))
    assert_same_grad(model, plain, terms(plain).sum())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("distances_to_prototypes", ["Cdist", "'centres'"]),
        ("centred_over_batch", ["'a.weight'", "mixed"]),
        ("contrastive", ["'b.weight'", "mixed"]),
    ],
)
def test_slow_path_names_parameter_and_operation(name, words):
    model = bpext.extend(CASES[name].build())
    message = only_warning(bpext.SlowPathWarning, score(model(*CASES[name].data(3, 2))).sum())
    assert all(word in message for word in words)


def refused(error, match, model, loss):
    with pytest.raises(error, match=match), zoo.first_order():
        loss.backward()
    assert not any(hasattr(p, "grad_batch") for p in model.parameters())


def test_reentrant_checkpointing_is_refused_with_the_way_out():
    def forward(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=True)

    model = bpext.extend(Net(forward, a=linear(), b=linear()))
    refused(bpext.UnsupportedError, "use_reentrant=False", model, model(torch.randn(3, D)).sum())


@pytest.mark.parametrize("reduce", [torch.sum, lambda h: h.flatten(0, 1)])
def test_end_of_the_record_is_named_with_the_way_out(reduce):
    model = bpext.extend(Net(lambda m, x: reduce(m.a(x.renorm(2, 0, 1).flip(0))), a=linear()))
    loss = model(torch.randn(D, D, D)).sum()
    refused(bpext.SampleLayoutError, "`renorm`.*mark_samples", model, loss)


def test_two_batch_sizes_are_refused():
    model = bpext.extend(Net(lambda m, x: x * m.gain, gain=bare(D)))
    loss = model(torch.randn(2, D)).sum() + model(torch.randn(3, D)).sum()
    refused(bpext.SampleLayoutError, "'gain'.*two batch sizes", model, loss)


def test_sequence_first_layer_asks_for_batch_dim():
    model = bpext.extend(nn.GRU(D, D))
    refused(bpext.SampleLayoutError, "batch_dim=1", model, model(torch.randn(3, 3, D))[0].sum())


@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("arrange", [lambda h: h.transpose(0, 1), lambda h: h.flatten(0, 1)])
def test_parts_that_disagree_without_their_model_are_refused(arrange, length):
    model = bpext.extend(Net(lambda m, x: m.b(arrange(m.a(x))), a=linear(), b=linear()))
    loss = model.forward(torch.randn(3, length, D)).sum()
    refused(bpext.SampleLayoutError, r"model\(x\)", model, loss)


def test_nested_tensors_are_refused():
    def forward(m, x):
        rows = torch.nested.as_nested_tensor(list(m.a(x)), layout=torch.jagged)
        return rows.sin().to_padded_tensor(0.0)

    model = bpext.extend(Net(forward, a=linear()))
    refused(bpext.UnsupportedError, "nested tensor", model, model(torch.randn(2, 3, D)).sum())
