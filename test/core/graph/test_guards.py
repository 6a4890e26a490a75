"""Whatever a plan has asked about sizes, it is reused only where the answers are the same."""

import math
import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bpext.core.graph.guards import ask, now
from bpext.core.graph.operations import Edge, Graph, Scan
from bpext.core.samples.layout import Layout, completed, merge, reshaped

QUESTIONS = [
    lambda a, b, c: a == b,
    lambda a, b, c: a * b < 3 * c,
    lambda a, b, c: math.prod([a, b]) % c == 0,
    lambda a, b, c: (a * b) // c + 1,
    lambda a, b, c: len({a, b, c}),
    lambda a, b, c: {a: 1, b: 2}.get(c),
    lambda a, b, c: len(range(a)),
    lambda a, b, c: (0,) * b,
    lambda a, b, c: bool(a - b),
    lambda a, b, c: max(a, b, c),
    lambda a, b, c: 12 % c,
    lambda a, b, c: (a, b).count(c),
]
shapes = st.tuples(*[st.integers(1, 6)] * 3)


def scan(shape):
    return Scan([torch.ones(shape, requires_grad=True).exp()])


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(QUESTIONS), min_size=1, max_size=3), shapes, shapes, shapes)
def test_answers_hold_wherever_the_guards_do(questions, first, second, third):
    graph = Graph(scan(first))
    with graph.guards.record():
        answers = [question(*graph.roots[0].shape) for question in questions]
    for shape in second, third, first:
        graph.unbind()
        graph.bind(scan(shape))
        if graph.guards.hold_for(graph.scan.nodes):
            assert now(answers) == [question(*shape) for question in questions]
        else:
            assert shape != first


def test_arithmetic_alone_ties_a_plan_to_no_size():
    graph = Graph(scan((2, 3, 5)))
    with graph.guards.record():
        a, b, c = graph.roots[0].shape
        rows = a * b * c // c
    assert graph.guards.hold_for(scan((7, 4, 9)).nodes) and now(rows) == 28
    assert not graph.guards.hold_for(scan((7, 1, 9)).nodes)


def layer(shape, width, other, double):
    """A view for a product, then a sum and a product that may broadcast or promote."""
    x = torch.ones(shape, requires_grad=True).exp()
    width = width if x.numel() and x.numel() % width == 0 else shape[-1]
    rows = x.view(x.numel() // width if width else 3, width)
    y = rows @ torch.ones(width, 4, requires_grad=True)
    dtype = torch.float64 if double else torch.float32
    sizes = [1 if flat else size for size, flat in zip(y.shape, other)]
    z = torch.ones(sizes, dtype=torch.float16, requires_grad=True).to(dtype)
    return Scan([(z + y).relu() * y, y + z, x.unbind(-2)[-1]])


layers = st.tuples(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 4)),
    st.integers(1, 6),
    st.tuples(*[st.sampled_from([0, 0, 0, 1])] * 2),
    st.sampled_from([False, False, False, True]),
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(layers, st.lists(layers, min_size=4, max_size=4))
def test_derived_shapes_and_dtypes_are_the_real_ones_wherever_the_guards_hold(first, others):
    graph = Graph(layer(*first))
    with graph.guards.record():
        planned = [(op.shapes, Edge(op, 0).dtype) for op in graph.operations]
    changed = [(*first[:n], other[n], *first[n + 1 :]) for n, other in enumerate(others)]
    for options in *changed, first:
        graph.unbind()
        graph.bind(layer(*options))
        if graph.guards.hold_for(graph.scan.nodes):
            real = [(op.shapes, Edge(op, 0).dtype) for op in graph.operations]
            assert now(planned) == real
        else:
            assert options != first


def test_a_sum_that_promotes_is_told_from_one_in_place():
    def total(add):
        x = torch.ones(3, requires_grad=True)
        return Scan([add(x.exp(), x.double())])

    graph = Graph(total(operator.add))
    with graph.guards.record():
        assert graph.roots[0].dtype is torch.float64
    assert total(operator.iadd).key == graph.scan.key
    assert not graph.guards.hold_for(total(operator.iadd).nodes)


def test_a_long_residual_stream_needs_no_guard_but_its_inputs():
    x = torch.ones(2, 3, 4, requires_grad=True)
    for _ in range(2000):
        x = x + x.relu()
    graph = Graph(Scan([x.view(6, 4) @ torch.ones(4, 5, requires_grad=True)]))
    with graph.guards.record():
        shape = graph.roots[0].shape
    assert now(shape) == (6, 5)
    assert all(graph.operations[place].leaf is not None for place in graph.guards._places)


def test_a_view_that_is_multiplied_by_itself_has_a_shape():
    square = torch.ones(9, requires_grad=True).view(3, 3)
    graph = Graph(Scan([square @ square]))
    with graph.guards.record():
        shape = graph.roots[0].shape
    assert now(shape) == (3, 3)


ABOUT_OWNERS = [
    lambda a, b: a == b,
    lambda a, b: (a.has_gaps(), b.lone_owner(), a.present()),
    lambda a, b: merge(a, b, (3,)),
    lambda a, b: (both := merge(a, b, (3,))) and both.has_gaps(),
    lambda a, b: reshaped(a, (3, 2), (6,)),
    lambda a, b: completed(a),
    lambda a, b: len({a, b}),
    lambda a, b: a.owners[0] + len(b.owners),
    lambda a, b: [*a.owners, b.owners.count(0)],
    lambda a, b: ask(operator.contains, a.owners, 2),
]
owners = st.tuples(*[st.integers(-1, 2)] * 3)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(ABOUT_OWNERS), min_size=1, max_size=2),
    st.lists(st.tuples(owners, owners), min_size=2, max_size=4),
)
def test_answers_about_owners_hold_wherever_the_guards_do(questions, steps):
    graph, step = Graph(scan((2,))), steps[0]

    def layouts():
        return [Layout(3, 0, 1, one) for one in step]

    with graph.guards.record():
        answers = [question(*graph.guards.observe(layouts)) for question in questions]
    for step in [*steps, steps[0]]:
        if graph.guards.hold_for(graph.scan.nodes):
            assert now(answers) == [question(*layouts()) for question in questions]
        else:
            assert step != steps[0]


def test_sizes_that_have_differed_before_get_symbols_of_their_own():
    first = Graph(scan((2, 2, 5)))
    second = Graph(scan((3, 4, 4)), [first])
    for graph in first, second:
        with graph.guards.record():
            assert len(graph.roots[0].shape) == 3
    assert not first.guards.hold_for(scan((2, 3, 4)).nodes)
    assert second.guards.hold_for(scan((2, 3, 4)).nodes)


def test_a_plan_that_reads_a_tensor_unobserved_is_not_reused():
    graph = Graph(scan((2, 3, 5)))
    with graph.guards.record():
        graph.roots[0].op.observe(lambda op: bool(op.tensor("result").all()))
        assert graph.guards.reusable
        graph.roots[0].op.tensor("result")
    assert not graph.guards.reusable
