"""Calls in which the first input tensor does not show the samples, or not all of them."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from bpext import backpack, extend, mark_samples
from bpext.errors import SampleLayoutError
from bpext.extensions import BatchGrad
from test.reference import assert_first_order, gradients_of_terms

T, D = 4, 6


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Embedding(9, D)
        self.hidden, self.head = nn.Linear(D, D), nn.Linear(D, 3)
        self.double()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ids(*shape):
    return torch.randint(9, shape)


def step(call, inputs):
    with backpack(BatchGrad()):
        call(*inputs).sin().sum().backward()


def assert_samples(model, inputs, samples, call=None):
    """Each sample owns an equal run of the output's rows."""
    terms = model.forward(*inputs).sin().reshape(samples, -1).sum(1)
    expected = gradients_of_terms(model, terms)
    step(call or model, inputs)
    assert_first_order(model, expected, ["grad_batch"])


def pooled_tokens(m, texts):
    return m.head(m.table(pad_sequence(texts, True)).mean(1))


def pooled_nodes(m, graphs):
    pieces = m.hidden(torch.cat(graphs)).split(list(map(len, graphs)))
    return m.head(torch.stack([piece.mean(0) for piece in pieces]))


@pytest.mark.parametrize("lengths", [(2, 3, 2), (1, 3, 2), (1, 4, 5), (1, 1, 1), (3, 1, 1), (1, 2)])
@pytest.mark.parametrize("container", [list, tuple])
def test_the_items_of_a_list_are_the_rows_whatever_their_lengths(container, lengths):
    texts, graphs = map(ids, lengths), (floats(length, D) for length in lengths)
    assert_samples(extend(Model(pooled_tokens)), [container(texts)], len(lengths))
    assert_samples(extend(Model(pooled_nodes)), [container(graphs)], len(lengths))


@pytest.mark.parametrize("lengths", [(4, 2, 4), (1, 2, 2), (4, 4, 4)])
def test_the_steps_of_a_lists_first_item_are_not_the_samples_of_a_loss(lengths):
    def loss(m, clips, labels):
        return F.cross_entropy(m.head(pad_sequence(clips, True)).mean(1), torch.as_tensor(labels))

    for labels in torch.tensor([0, 2, 1]), [0, 2, 1]:
        inputs = [floats(length, D) for length in lengths], labels
        with pytest.raises(SampleLayoutError, match="list of 3 items"):
            step(extend(Model(loss)), inputs)


def test_a_list_of_one_item_is_one_sample():
    model = extend(Model(lambda m, clips: torch.stack([m.head(x)[-1] for x in clips])))
    for samples in 2, 1:
        assert_samples(model, [[floats(T, D) for _ in range(samples)]], samples)


def test_the_fields_of_a_tuple_may_differ_in_length():
    model = Model(lambda m, fields: m.head(sum(fields)).sin().sum())
    x, positions = fields = floats(5, T, D), floats(1, T, D)
    expected = gradients_of_terms(model, model.head(x + positions).sin().sum((1, 2)))
    with backpack(BatchGrad()):
        extend(model)(fields).backward()
    assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("samples", [8, 9])
def test_returned_prototypes_are_no_samples_even_if_they_are_as_many(samples):
    def terms(features, prototypes):
        return (features @ prototypes.T).logsumexp(1)

    model, x = Model(lambda m, x: (m.hidden(x), F.normalize(m.table.weight))), floats(samples, D)
    expected = gradients_of_terms(model, terms(*model(x)))
    with backpack(BatchGrad()):
        terms(*extend(model)(x)).sum().backward()
    assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_a_list_of_views_has_the_samples_of_each(samples):
    model = Model(lambda m, views: (m.head(views[0]) * m.head(views[1])).sum())
    a, b = views = [floats(samples, D), floats(samples, D)]
    expected = gradients_of_terms(model, (model.head(a) * model.head(b)).sum(1))
    with backpack(BatchGrad()):
        extend(model)(views).backward()
    assert_first_order(model, expected, ["grad_batch"])


CONDITIONS = {
    "a query": (
        lambda m, query, x: (m.hidden(query) @ m.hidden(x).T).squeeze(0),
        lambda n: (floats(1, D), floats(n, D)),
    ),
    "a time before an array": (
        lambda m, t, x: m.head(torch.from_numpy(x) * t),
        lambda n: (floats(1), floats(n, D).numpy()),
    ),
    "an id before ids": (
        lambda m, a, b: m.head(m.table(a) + m.table(b)),
        lambda n: (ids(1), ids(n)),
    ),
    "a time before floats": (lambda m, t, x: m.head(x * t), lambda n: (floats(1), floats(n, D))),
    "features": (lambda m, c, x: m.head(x + m.hidden(c)), lambda n: (floats(1, D), floats(n, D))),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_first_input_of_length_one_may_be_a_condition_for_all(name):
    function, make = CONDITIONS[name]
    model = extend(Model(function))
    for samples in 5, 1, D:
        assert_samples(model, make(samples), samples)


def attend(m, tokens, mask):
    h = m.table(tokens)
    return m.head(F.scaled_dot_product_attention(h, h, h, mask)).view(-1, 3)


FOLDS = {
    "a causal mask": (attend, lambda n: (ids(n, T), torch.ones(T, T).tril().bool())),
    "positions": (
        lambda m, x, positions: m.head(x + positions).flatten(0, 1),
        lambda n: (floats(n, T, D), floats(T, D)),
    ),
    "picked tokens": (
        lambda m, tokens, places: m.head(m.table(tokens).flatten(0, 1)[places]),
        lambda n: (ids(n, T), (T * torch.arange(n)[:, None] + torch.tensor([0, 2])).flatten()),
    ),
    "weights and a function": (
        lambda m, x, weights, f: f(m.head(torch.cat([x, -x], 1).view(-1, D))) * weights,
        lambda n: (floats(n, D), floats(3), torch.tanh),
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_folded_batch_of_one_is_one_sample(name):
    function, make = FOLDS[name]
    model = extend(Model(function))
    for samples in 1, 3, 1:
        assert_samples(model, make(samples), samples)


def test_a_fold_that_the_graph_does_not_show_is_known_from_a_step_outside_any_block():
    model = extend(Model(lambda m, x, labels: m.head(x.flatten(0, 1)) * labels[:, None]))
    with pytest.raises(SampleLayoutError, match="batch of one or a condition"):
        step(model, (floats(1, T, D), ids(T)))
    model(floats(3, T, D), ids(3 * T))
    assert_samples(model, (floats(1, T, D), ids(T)), 1)


def test_a_compiled_fold_of_one_sample_does_not_take_the_length_of_a_mask():
    function, make = FOLDS["a causal mask"]
    with pytest.raises(SampleLayoutError, match="compiled"):
        step(torch.compile(extend(Model(function)), backend="aot_eager"), make(1))


def test_a_model_that_has_folded_rows_does_not_take_them_for_samples_later():
    model = extend(Model(lambda m, x, a: m.head(x.repeat_interleave(T, 0) + a)))
    assert_samples(model, (floats(3, D), floats(3 * T, D)), 3)
    x, actions = floats(1, D), floats(T, D)
    with pytest.raises(SampleLayoutError, match="batch of one or a condition"):
        step(model, (x, actions))
    assert_samples(model, (x, actions), 1, lambda *xs: mark_samples(model(*xs), batch_size=1))


UNCLEAR = {
    "as many ids as tokens": (
        lambda m, prompt, items: m.head(m.table(prompt).mean(1) + m.table(items)),
        lambda: (ids(1, T), ids(T)),
    ),
    "an object": (
        lambda m, batch, t: m.head(batch.x * t),
        lambda: (SimpleNamespace(x=floats(5, D)), floats(1)),
    ),
    "a fold of another input": (
        lambda m, t, x: m.head(x * t).flatten(0, 1),
        lambda: (floats(1), floats(5, T, D)),
    ),
    "a fold before any layer": (
        lambda m, x, positions: m.head((x + positions)[0]),
        lambda: (floats(1, T, D), floats(T, D)),
    ),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_length_of_one_that_fits_both_readings_is_refused(name):
    function, make = UNCLEAR[name]
    with pytest.raises(SampleLayoutError, match="batch of one or a condition"):
        step(extend(Model(function)), make())


JOINED = {
    "chunks": lambda m, a, b: m.head(torch.cat([a, b])).chunk(2),
    "slices": lambda m, a, b: ((z := m.head(torch.cat([a, b])))[: len(a)], z[len(a) :]),
    "repeats": lambda m, a, b: m.head(m.hidden(torch.cat([a, a, b])).tanh()).chunk(3),
}


@pytest.mark.parametrize("name", JOINED)
def test_the_parts_of_a_joined_batch_are_of_the_same_samples(name):
    def terms(outputs):
        return (outputs[0] - outputs[-1] * outputs[1]).square().sum(1)

    model = extend(Model(JOINED[name]))
    for samples in 5, 3, 1, 2:
        inputs = floats(samples, D), floats(samples, D)
        expected = gradients_of_terms(model, terms(model(*inputs)))
        with backpack(BatchGrad()):
            terms(model(*inputs)).sum().backward()
        assert_first_order(model, expected, ["grad_batch"])


@pytest.mark.parametrize("is_first", [False, True])
def test_a_pooled_group_may_have_a_single_row(is_first):
    def pool(m, x, sizes):
        h = x if is_first else m.hidden(x)
        return m.head(torch.stack([piece.mean(0) for piece in h.split(sizes)]))

    model = extend(Model(pool))
    for sizes in [2, 3, 2], [2, 1, 4], [1, 1, 5], [1, 6]:
        assert_samples(model, (floats(7, D), sizes), len(sizes))


def test_a_step_that_is_refused_for_good_never_asks_to_be_run_again():
    model = extend(Model(lambda m, positions, x: m.head((m.hidden(x) + positions).mean(1)).sum()))
    for _ in range(3):
        with pytest.raises(SampleLayoutError, match="mixed on the way"):
            step(model, (floats(T, D), floats(5, T, D)))


def test_a_loss_takes_a_lone_slice_for_the_batch_only_if_a_label_or_an_earlier_batch_agrees():
    def loss(m, x, table, labels=None):
        return (m.hidden(x) @ table.T).logsumexp(1).sum()

    model, inputs = extend(Model(loss)), (floats(1, D), floats(5, D))
    with pytest.raises(SampleLayoutError, match="batch of one or a condition"):
        step(model, inputs)
    assert_samples(model, (*inputs, ids(1)), 1)
    model(floats(3, D), floats(5, D))
    assert_samples(model, inputs, 1)
