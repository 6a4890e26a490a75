"""Whatever a plan has asked about sizes, it is reused only where the answers are the same."""

import math
import operator

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bpext.core.graph.guards import ask, now
from bpext.core.graph.operations import Graph, Scan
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
