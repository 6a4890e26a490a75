"""Compiled models that return as many rows as they got samples, but not always one for each."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import bpext
from bpext.core import torch_api
from test import reference, zoo
from test.core.compiled.models import assert_exact
from test.random_models import outcome

N, T, D = 4, 2, 3
MASK = torch.tensor([[1, 1], [0, 0], [0, 1], [1, 0]]).bool()
PLACES, LAST = torch.tensor([0, 1, 5, 6]), torch.tensor([1, 0, 0, 1])
SHUFFLE, STEPS = torch.tensor([2, 0, 3, 1]), torch.arange(N * T)


def after_a_break(h):
    torch._dynamo.graph_break()
    return h.flatten(0, 1)[PLACES]


def routed(h):
    rows = h.flatten(0, 1)
    return rows.index_add(0, PLACES, rows[PLACES].sin()).view(h.shape)


def unsorted(h):
    return torch.zeros_like(h).index_copy(0, SHUFFLE, h[SHUFFLE])


#: Each makes [N, D] of [N, T, D].
PICKS = {
    "mask": lambda h: h[MASK],
    "index": lambda h: h.flatten(0, 1)[PLACES],
    "index_select": lambda h: h.flatten(0, 1).index_select(0, PLACES),
    "pairs": lambda h: h[PLACES // T, PLACES % T],
    "constant pairs": lambda h: h[[0, 0, 2, 3], [0, 1, 1, 0]],
    "fold": lambda h: h[:2].flatten(0, 1),
    "after a break": after_a_break,
    "after sorting": lambda h: h[SHUFFLE].flatten(0, 1)[PLACES],
    "after routing": lambda h: routed(h).flatten(0, 1)[PLACES],
    "after unsorting": lambda h: unsorted(h).flatten(0, 1)[PLACES],
}
WHOLE = {
    "mean": lambda h: h.mean(1),
    "sorted": lambda h: h[h.detach().sum((1, 2)).argsort()].mean(1),
    "sorted and restored": lambda h: h[SHUFFLE].sin()[SHUFFLE.argsort()].mean(1),
    "last step": lambda h: h[torch.arange(len(h)), LAST],
    "last step by a range": lambda h: h[range(N), LAST],
    "routed": lambda h: routed(h).mean(1),
    "pooled": lambda h: h.new_zeros(N, D).index_add(0, STEPS // T, h.flatten(0, 1)[STEPS]),
}


class Model(nn.Module):
    def __init__(self, rows, is_early=False):
        super().__init__()
        self.first, self.last = nn.Linear(D, D).double(), nn.Linear(D, D).double()
        self.rows, self.is_early = rows, is_early

    def forward(self, x):
        h = self.first(self.rows(x)) if self.is_early else self.rows(self.first(x))
        return self.last(h.tanh())


def prepared(rows, is_early=False, way="wrapped", backend="aot_eager"):
    plain = Model(rows, is_early)
    model = call = bpext.extend(copy.deepcopy(plain))
    if way == "in place":
        model.compile(backend=backend)
    else:
        call = torch.compile(model if way == "wrapped" else lambda x: model(x), backend=backend)
    return call, model, plain


def step(call, model, x):
    model.zero_grad()
    with zoo.first_order():
        call(x).sin().sum().backward()


def gradients_by_input(plain, x):
    rows = plain(x).sin().sum(1)
    return reference.gradients_of_terms(plain, [rows[n == PLACES // T].sum() for n in range(N)])


def data(samples=N):
    return torch.randn(samples, T, D).double()


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("name", PICKS)
def test_picked_rows_are_refused(name, is_early):
    call, model, _ = prepared(PICKS[name], is_early)
    for _ in range(2):  # Only the first call is watched.
        with pytest.raises(bpext.SampleLayoutError, match=r"Model .* picks or folds.*mark_samples"):
            step(call, model, data())


@pytest.mark.parametrize("name", ["mask", "index"])
@pytest.mark.parametrize("way", ["in place", "in a function", "inductor"])
def test_each_way_to_compile(way, name):
    if way == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler.")
    options = {"backend": way} if way == "inductor" else {"way": way}
    call, model, _ = prepared(PICKS[name], True, **options)
    with pytest.raises(bpext.SampleLayoutError, match=r"pick\w+ or fold"):
        step(call, model, data())


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler.")
@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@pytest.mark.parametrize("where", ["before its layers", "between its layers", "after it"])
def test_a_part_that_inductor_has_compiled(where):
    rows = PICKS["index"]
    inner = Model(torch.sin if where == "after it" else rows, where == "before its layers")
    plain = Model(rows if where == "after it" else torch.sin)
    plain.first = inner
    model = bpext.extend(copy.deepcopy(plain))
    model.first.compile()
    for x in data(), data():
        if torch_api.MODES_PASS_GUARDS:
            with pytest.raises(bpext.SampleLayoutError, match="picks or folds rows"):
                step(model, model, x)
        else:  # A watched part runs eagerly.
            step(model, model, x)
            assert_exact(model, gradients_by_input(plain, x))


def test_a_mask_inside_one_graph():
    call, model, _ = prepared(PICKS["mask"], True)
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.raises(bpext.SampleLayoutError, match="picks or folds"),
    ):
        step(call, model, data())


def test_an_earlier_step_with_one_row_for_each_sample_proves_nothing():
    mask = torch.eye(T).bool()[LAST]
    call, model, _ = prepared(lambda h: h[mask])
    call(data())
    mask.copy_(MASK)
    with pytest.raises(bpext.SampleLayoutError, match="picks or folds"):
        step(call, model, data())


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("name", ["mask", "index"])
def test_the_ways_out(name, is_early):
    (call, model, plain), x = prepared(PICKS[name], is_early), data()
    expected = gradients_by_input(plain, x)
    step(lambda x: bpext.mark_samples(call(x), groups=PLACES // T), model, x)
    assert_exact(model, expected)
    with torch.compiler.set_stance("force_eager"):
        step(call, model, x)
    assert_exact(model, expected)


@pytest.mark.parametrize("way", ["wrapped", "in a function"])
@pytest.mark.parametrize(
    ("name", "is_early"), [(x, True) for x in WHOLE] + [(x, False) for x in WHOLE if x != "sorted"]
)
def test_whole_samples_are_served(name, is_early, way):
    call, model, plain = prepared(WHOLE[name], is_early, way)
    for x in data(), data():
        step(call, model, x)
        assert_exact(model, reference.gradients_of_terms(plain, plain(x).sin().sum(1)))


def test_the_watch_ends_with_a_call_that_fails():
    call, model, plain = prepared(WHOLE["mean"])
    with pytest.raises(RuntimeError):
        call(data()[..., 1:])
    assert _get_current_dispatch_mode() is None
    step(call, model, x := data())
    assert_exact(model, reference.gradients_of_terms(plain, plain(x).sin().sum(1)))


def test_blocks_between_breaks_stay_compiled_after_the_watch():
    class Blocks(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x)
                torch._dynamo.graph_break()
            return x

    model = bpext.extend(Blocks(Model(torch.sin) for _ in range(10)))
    call = torch.compile(model, backend="aot_eager")
    call(data())
    assert all("Compiled" in str(call(data(samples)).grad_fn) for samples in (N, 5, 6))


def test_a_random_model_whose_mask_leaves_as_many_rows():
    assert outcome(47, "aot_eager")[0] == "refused"
