"""Rows with owners give the statistics of their padded product, however they are cut into bands."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from bpext import backpack, extend, mark_samples
from bpext.core.forms import Need, Product, Rows, add_uses, summarize
from bpext.core.forms.ragged import Ragged
from bpext.core.kernels import costs
from bpext.core.kernels.runs import Runs
from bpext.extensions import KFLR
from test.core.kernels.test_costs import EXPECTED, REQUESTS
from test.hostile import Net
from test.reference import assert_close

N, OUT, IN = 5, 4, 3
owners = st.lists(st.integers(-1, N - 1), max_size=14)


def use(ids, is_lookup):
    """A form, and each sample's gradient by autograd."""
    ids, indices = torch.tensor(ids, dtype=torch.long), torch.randint(OUT, (len(ids),))
    left, right = (torch.randn(len(ids), size, dtype=torch.float64) for size in (OUT, IN))
    weight = torch.zeros(OUT, IN, dtype=torch.float64, requires_grad=True)
    terms = ((weight[indices] if is_lookup else left @ weight) * right).sum(1)
    rows = [torch.autograd.grad(terms, weight, (ids == n).double(), True)[0] for n in range(N)]
    grads, runs = right[None, None], Runs(ids, N)
    if is_lookup:
        return Ragged((Rows(grads, indices[None], (OUT, IN)), runs)), torch.stack(rows)
    return Ragged((Product(grads, left[None]), runs)).permuted([1, 0]), torch.stack(rows)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(owners, st.booleans()), min_size=1, max_size=3), st.sampled_from([0, 4, 99])
)
def test_every_statistic_matches_autograd(uses, least_saving):
    torch.manual_seed(0)
    forms, denses = zip(*[use(*one) for one in uses])
    form, dense = add_uses(forms), sum(denses)
    weights, queries = torch.randn(N).double(), torch.randn(2, *form.shape).double()
    left, right = (torch.randn(size, 2).sign().double() for size in form.shape)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(costs, "rows_worth_a_band", lambda *_: least_saving)
        for needs in REQUESTS:
            found = summarize(form, needs)
            for need in needs:
                assert_close(found[need], EXPECTED[need](dense), need.name)
        assert_close(form.explicit()[0], dense)
        assert_close(form.weighted_sum(weights), torch.tensordot(weights, dense, 1))
        assert_close(form.dots_with(queries), dense.flatten(1) @ queries.flatten(1).T)
        assert_close(form.projected(left, right), left.T @ dense @ right)
    assert forms[0].padded.real.sum() == sum(owner >= 0 for owner in uses[0][0])


@pytest.mark.parametrize("need", [Need.SQUARED_NORMS, Need.VARIANCE])
def test_one_long_sample_does_not_pad_the_others(need):
    ids = torch.repeat_interleave(torch.tensor([2000, *[20] * 99]))
    rows = Product(torch.randn(1, 1, len(ids), 64), torch.randn(1, len(ids), 64))
    form = Ragged((rows, Runs(ids, 100)))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        summarize(form, {need, Need.TOTAL})
    assert 0 < counter.get_total_flops() <= 2 * (2 * len(ids) * 64 * 64)


def test_rows_with_owners_keep_their_kronecker_factors():
    """For a linear model and a quadratic loss, they give the exact block."""
    layer, x = torch.nn.Linear(IN, OUT, bias=False).double(), torch.randn(6, IN).double()
    model = Net(lambda m, x: mark_samples(m.a(x), groups=torch.tensor([0, 0, 0, 1, 2, 2])), a=layer)
    hessian = torch.autograd.functional.hessian(lambda w: (x @ w.T).square().sum(), layer.weight)
    output = extend(model)(x)
    with backpack(KFLR()):
        extend(torch.nn.MSELoss(reduction="sum"))(output, torch.zeros_like(output)).backward()
    assert_close(torch.kron(*layer.weight.kflr), hessian.view(OUT * IN, -1))
