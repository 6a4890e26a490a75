"""Layouts, and the rules and measurements that carry them, against plain autograd."""

import random
from itertools import pairwise, zip_longest

import pytest
import torch
import torch.nn.functional as F

from bpext.core.graph import kinds
from bpext.core.graph.operations import Edge, Graph, Scan
from bpext.core.samples import probe, transfer
from bpext.core.samples.choices import input_choices
from bpext.core.samples.following import follow
from bpext.core.samples.layout import NOBODY, Layout, from_owners, merge, reshaped
from test import zoo


def _axis(r, x):
    return r.randrange(-x.ndim, x.ndim)


def _axes(r, x):
    return r.sample(range(x.ndim), r.randint(1, x.ndim - 1))


def _like(r, x):
    """Another differentiable operand, which broadcasts against `x`."""
    return _operand(*[r.choice([1, size]) for size in x.shape][r.randrange(x.ndim) :])


def _operand(*shape, dtype=torch.float64):
    return (torch.rand(shape, dtype=dtype, requires_grad=True) * 0.8 + 0.1).mul(1)


def _index(r, x, dim, *shape):
    return torch.randint(x.shape[dim], shape or (r.choice([2, 4]),))


def _with_axis(function):
    return lambda r, x: function(r, x, _axis(r, x))


def _in_place_on_view(r, x):
    x.transpose(0, 1)[1:].tanh_()
    return x


def _in_place_with_operand(r, x):
    view = x[:, 1:]
    view.mul_(_like(r, view))
    return x


def _view_after_in_place(r, x):
    return F.linear(x, _operand(4, x.shape[-1]), _operand(4)).relu_()


def _fused_lstm(r, x):
    lstm = torch.nn.LSTM(x.shape[-1], 2)
    state = [_operand(1, x.shape[1], 2, dtype=torch.float32) for _ in range(2)]
    return lstm(x.flatten(2)[..., : x.shape[-1]].float(), tuple(state))[0]


def _slope(function, x):
    y = function(x)
    return torch.autograd.grad(y, x, _operand(*y.shape), create_graph=True)[0]


def _rows(x, index):
    return index.view(-1, *[1] * (x.ndim - 1)).expand(x.shape)


def _image(x):
    return x if x.ndim == 4 else x[..., None].expand(*x.shape, 2)


def _cube(x):
    return x.flatten(2)


def _matrix(x):
    return x.flatten(1)


UNARY = """neg tril triu deg2rad rad2deg relu abs sign sgn floor ceil round trunc frac nan_to_num
    reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit sin cos tan asin acos atan sinh
    cosh tanh asinh atanh sinc erf erfc erfinv lgamma digamma sigmoid clone"""
ACTIVATIONS = """leaky_relu hardtanh hardsigmoid hardshrink softshrink logsigmoid softplus elu celu
    gelu silu mish hardswish rrelu"""
BINARY = """add sub rsub mul div pow maximum minimum fmax fmin fmod remainder copysign logaddexp
    xlogy atan2 hypot clamp clamp_min clamp_max"""
LOSSES = """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
POINTWISE = f"{UNARY} {ACTIVATIONS}".split()
ALONG_AXIS = "softmax log_softmax cumsum cumprod logcumsumexp sort"

#: Each takes a random source and a tensor of three or four axes.
OPERATIONS = {
    "complex_fft": lambda r, x: torch.view_as_real(torch.fft.fft(x + 0j, dim=_axis(r, x))),
    "real fft": lambda r, x: torch.fft.irfft(torch.fft.rfft(x, dim=(a := _axis(r, x))), 4, a),
    "as complex": lambda r, x: torch.view_as_complex(torch.stack([x, x.cos()], -1)).abs(),
    "solve_triangular": lambda r, x: torch.linalg.solve_triangular(
        _operand(*x.shape[:-1], x.shape[-2]), x, upper=True, unitriangular=True
    ),
    **{n: lambda r, x, n=n: getattr(torch, n)(x) for n in UNARY.split()},
    **{n: lambda r, x, n=n: getattr(F, n)(x) for n in ACTIVATIONS.split()},
    **{n: lambda r, x, n=n: getattr(torch, n)(x, _like(r, x)) for n in BINARY.split()},
    **{
        n: lambda r, x, n=n: getattr(F, n)(x, torch.rand_like(x), reduction="none")
        for n in LOSSES.split()
    },
    **{n: lambda r, x, n=n: getattr(torch, n)(x, _axis(r, x)) for n in ALONG_AXIS.split()},
    **{
        n: lambda r, x, n=n: getattr(torch, n)(x, dim=_axes(r, x), keepdim=r.random() < 0.5)
        for n in [
            "sum",
            "mean",
            "nansum",
            "amax",
            "amin",
            "logsumexp",
            "var",
            "std",
            "var_mean",
            "std_mean",
            "norm",
        ]
    },
    **{
        n: lambda r, x, n=n: getattr(torch, n)(x, _axis(r, x), r.random() < 0.5)
        for n in ("max", "min", "median", "prod")
    },
    **{
        n: lambda r, x, n=n: getattr(torch, n)(x, _like(r, x), _like(r, x))
        for n in ("addcmul", "addcdiv", "lerp")
    },
    "acosh": lambda r, x: (x + 1).acosh(),
    "alias": lambda r, x: x[...],
    "cast": lambda r, x: x.float(),
    "copy": lambda r, x: x.copy_(_like(r, x)),
    "fill": lambda r, x: x.fill_(_operand()),
    "zero": lambda r, x: x.zero_(),
    "where": lambda r, x: torch.where(x > 0.5, x, _like(r, x)),
    "masked_fill": lambda r, x: x.masked_fill(x > 0.5, _operand()),
    "dropout": lambda r, x: torch.native_dropout(x, 0.3, True)[0],
    "threshold": lambda r, x: F.threshold(x, 0.3, 0),
    "prelu": lambda r, x: F.prelu(x - 0.5, _operand(x.shape[1])),
    "old_norm": lambda r, x: torch.ops.aten.norm(x, 2, _axes(r, x)),
    "safe_softmax": lambda r, x: torch.ops.aten._safe_softmax(x, _axis(r, x)),
    "expand": lambda r, x: x.unsqueeze(1).expand(2, -1, 4, *x.shape[1:]),
    "view": lambda r, x: x.view(
        r.choice([2, 4, 8]), -1, r.choice([1, x.shape[-1] // 2]) if x.numel() > 32 else 1
    ),
    "unsafe_view": lambda r, x: x.mT.reshape(-1, 2),
    "reshape_alias": lambda r, x: torch.ops.aten._reshape_alias(x, [x.numel()], [1]),
    "squeeze": lambda r, x: x[:, :1].squeeze(),
    "unsqueeze": lambda r, x: x.unsqueeze(_axis(r, x)),
    "t": lambda r, x: _matrix(x).t(),
    "transpose": lambda r, x: x.transpose(_axis(r, x), _axis(r, x)),
    "permute": lambda r, x: x.permute(r.sample(range(-x.ndim, 0), x.ndim)),
    "topk": lambda r, x: x.topk(2, _axis(r, x)),
    "glu": lambda r, x: F.glu(x, _axis(r, x)),
    "flip": lambda r, x: x.flip(_axes(r, x)),
    "roll": lambda r, x: x.roll(1, r.choice([_axis(r, x), []])),
    "gather": _with_axis(
        lambda r, x, d: x.gather(d, _index(r, x, d, *[r.choice([2, s]) for s in x.shape]))
    ),
    "slice": lambda r, x: torch.ops.aten.slice(
        x, _axis(r, x), r.choice([None, 1, -2]), r.choice([None, 9]), r.randint(1, 2)
    ),
    "split": lambda r, x: x.split(r.randint(1, 3), _axis(r, x)),
    "unsafe_split": lambda r, x: x.unsafe_split(r.randint(1, 3), _axis(r, x)),
    "split_sizes": _with_axis(lambda r, x, d: x.split([1, x.shape[d] - 1], d)),
    "unsafe_sizes": _with_axis(lambda r, x, d: x.unsafe_split_with_sizes([1, x.shape[d] - 1], d)),
    "select": lambda r, x: x.select(_axis(r, x), r.choice([0, -1])),
    "unbind": lambda r, x: x.unbind(_axis(r, x)),
    "index_select": _with_axis(lambda r, x, d: x.index_select(d, _index(r, x, d))),
    "scalar_index_select": lambda r, x: x.index_select(_axis(r, x), torch.tensor(1)),
    "index": lambda r, x: x[_index(r, x, 0) - 1],
    "index_inner": lambda r, x: x[:, _index(r, x, 1, *r.choice([(2,), (2, 4)]))],
    "index_pair": lambda r, x: x[_index(r, x, 0, 4), _index(r, x, 1, 4)],
    "index_apart": lambda r, x: x[_index(r, x, 0, 4), :, _index(r, x, 2, 4)],
    "index_mask": lambda r, x: x[torch.rand(x.shape[: r.randint(1, 2)]) < 0.8],
    "index_inner_mask": lambda r, x: x[:, torch.rand(x.shape[1 : r.randint(2, 3)]) < 0.8],
    "cat": lambda r, x: torch.cat(
        [x, r.choice([x * 2, x.detach(), x.new_empty(0)]), x.sin()], _axis(r, x)
    ),
    "stack": lambda r, x: torch.stack([x, r.choice([x * 2, x.detach()])], _axis(r, x)),
    "repeat": lambda r, x: x.repeat([r.randint(1, 2) for _ in range(x.ndim + r.randint(0, 1))]),
    "pad": lambda r, x: F.pad(x, [r.choice([0, 0, 1, 2]) for _ in range(2 * r.randint(1, 3))]),
    "shift_by_pad": lambda r, x: F.pad(x, [0, 0] * r.randint(0, 2) + [1, -1]),
    "reflect": lambda r, x: F.pad(
        x, [1, 1] * (x.ndim - r.randint(1, 2)), r.choice(["reflect", "replicate"])
    ),
    "pool": lambda r, x: r.choice(
        [F.max_pool2d, F.avg_pool2d, F.adaptive_max_pool2d, F.adaptive_avg_pool2d]
    )(x, 2),
    "pool3d": lambda r, x: r.choice([F.max_pool3d, F.avg_pool3d])(_image(x), 2),
    "resize": lambda r, x: F.interpolate(
        _image(x), scale_factor=2, mode=r.choice(["nearest", "bilinear", "bicubic"])
    ),
    "pixel_shuffle": lambda r, x: F.pixel_shuffle(torch.cat([x, x.sin()], -3), 2),
    "pixel_unshuffle": lambda r, x: F.pixel_unshuffle(x, 2),
    "unfold": lambda r, x: F.unfold(x, 2),
    "layer_norm": lambda r, x: F.layer_norm(x, s := x.shape[-r.randint(1, 2) :], _operand(*s)),
    "group_norm": lambda r, x: F.group_norm(x, 2, _operand(x.shape[1])),
    "batch_norm": lambda r, x: F.batch_norm(
        x, *torch.ones(2, c := x.shape[1]).to(x), _operand(c), _operand(c)
    ),
    "instance_norm": lambda r, x: F.instance_norm(
        x, weight=_operand(c := x.shape[1]), bias=_operand(c)
    ),
    "convolution": lambda r, x: F.conv1d(_cube(x), _operand(4, x.shape[1], 1), _operand(4)),
    "grid_sample": lambda r, x: F.grid_sample(
        _image(x), _operand(len(x), 2, 4, 2), align_corners=True
    ),
    "attention": lambda r, x: F.scaled_dot_product_attention(
        q := _image(x).contiguous(), q.sin(), q.cos()
    ),
    "mm": lambda r, x: _operand(4, len(x)) @ _matrix(x),
    "addmm": lambda r, x: torch.addmm(_like(r, _matrix(x)), _operand(len(x), len(x)), _matrix(x)),
    "bmm": lambda r, x: _cube(x) @ _cube(x).mT,
    "baddbmm": lambda r, x: torch.baddbmm(
        _like(r, _cube(x)), _operand(len(x), x.shape[1], x.shape[1]), _cube(x)
    ),
    "mv": lambda r, x: _matrix(x) @ _operand(x[0].numel()),
    "addmv": lambda r, x: torch.addmv(_operand(len(x)), _matrix(x), _operand(x[0].numel())),
    "bilinear": lambda r, x: F.bilinear(x, x.sin(), _operand(2, x.shape[-1], x.shape[-1])),
    "embedding": lambda r, x: F.embedding(_index(r, x, 0, 4, 2), _matrix(x)),
    "bag": lambda r, x: F.embedding_bag(_index(r, x, 0, 4, 2), _matrix(x)),
    "nll": lambda r, x: F.nll_loss(_matrix(x), _index(r, x, 1, len(x)), reduction="none"),
    "nll2d": lambda r, x: F.nll_loss(x, _index(r, x, 1, len(x), *x.shape[2:]), reduction="none"),
    "fused_lstm": _fused_lstm,
    "in_place_on_view": _in_place_on_view,
    "in_place_with_operand": _in_place_with_operand,
    "view_after_in_place": _view_after_in_place,
    "index_add": _with_axis(lambda r, x, d: x.index_add(d, _index(r, x, d, x.shape[d]), x.sin())),
    "scatter": _with_axis(lambda r, x, d: x.scatter_add(d, _index(r, x, d, *x.shape), x.sin())),
    **{
        f"slope_of_{n}": lambda r, x, n=n: _slope(getattr(F, n), x)
        for n in ("tanh", "sigmoid", "relu", "leaky_relu", "gelu")
    },
    "slope_of_convolution": lambda r, x: _slope(
        lambda y: F.conv1d(y, _operand(4, y.shape[1], 1)), _cube(x)
    ),
    "index_copy": _with_axis(
        lambda r, x, d: torch.zeros_like(x).index_copy(d, torch.randperm(x.shape[d]), x)
    ),
    "scatter_rows": lambda r, x: torch.zeros_like(x).scatter(
        0, _rows(x, torch.randperm(len(x))), x
    ),
    "add_rows": lambda r, x: x.scatter_add(0, _rows(x, _index(r, x, 0, len(x))), x.sin()),
    "reduce_rows": lambda r, x: torch.zeros_like(x).scatter_reduce(
        0, _rows(x, _index(r, x, 0, len(x))), x, r.choice(["amax", "mean"])
    ),
    "gather_rows": lambda r, x: x.gather(0, _rows(x, _index(r, x, 0, len(x)))),
    "masked_attention": lambda r, x: F.scaled_dot_product_attention(
        q := _image(x).contiguous(),
        q.sin(),
        q.cos(),
        torch.eye(q.shape[2]) + (r.random() < 0.3) > 0,
    ),
    "fft": lambda r, x: torch.fft.rfft(x, dim=_axis(r, x)).abs(),
    "sliding_windows": lambda r, x: x.unfold(_axis(r, x), 2, 1),
}


def _operations(name, seed):
    """The operations that one entry of `OPERATIONS` records, and a random source."""
    r = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    x = _operand(*[r.choice([2, 4]) for _ in range(r.randint(3, 4))])
    start = x.grad_fn
    result = OPERATIONS[name](r, x)
    roots = [y for y in (result if isinstance(result, tuple) else [result]) if y.requires_grad]
    graph = Graph(Scan(roots))
    scaffolding = [op for op in graph.order if op.node is start or op.leaf is not None]
    return [op for op in graph.order if op not in scaffolding][:3], r


def _layouts(r, shape):
    for axis, size in enumerate(shape):
        if size and size % 2 == 0:
            yield Layout(2, axis, r.choice([1, size // 2]))
        if size:
            yield from_owners(3, axis, [r.randrange(NOBODY, 3) for _ in range(size)])
            yield from_owners(3, axis, [r.choice([NOBODY, 1]) for _ in range(size)])


def _input_gradients(op, slot, cotangent):
    """What the engine passes to each input of the node, whatever else reads that input."""
    passed = []
    edges = [torch.autograd.graph.GradientEdge(e.op.node, e.slot) for e in op.inputs if e]
    with op.node.register_hook(lambda grads, _: passed.extend(grads)):
        root = torch.autograd.graph.GradientEdge(op.node, slot)
        torch.autograd.grad([root], edges, [cotangent], retain_graph=True, allow_unused=True)
    return passed


def _assert_sound(op, slot, layout, implied):
    """No sample's gradient may reach a slice that is said to be another's."""
    output = Edge(op, slot)
    noise = torch.randn(output.shape, dtype=output.dtype)
    for sample in range(layout.samples):
        mine = layout.owner_tensor(output.shape, "cpu") == sample
        for grad, claim in zip(_input_gradients(op, slot, noise * mine), implied):
            if grad is not None and claim is not None:
                foreign = claim.owner_tensor(grad.shape, "cpu") != sample
                assert not (grad * foreign).any(), (op.kind, output.shape, layout, claim)


def _differentiable_slots(op):
    fewer = op.kind in kinds.NORMS or op.kind == "EmbeddingBag" or kinds.is_attention(op.kind)
    return range(1 if fewer else min(len(op.shapes), 3))


@pytest.mark.parametrize("name", OPERATIONS)
def test_layouts_by_rule_and_by_measurement_hold_for_autograd(name):
    checked = 0
    for seed in range(2 if name in POINTWISE else 6):
        ops, r = _operations(name, seed)
        for op in ops:
            slot = r.choice(_differentiable_slots(op))
            for layout in _layouts(r, op.shapes[slot]):
                if op.kind in kinds.BATCH_NORMS and name == "instance_norm" and layout.axis != 1:
                    continue  # Statistics over samples are taken as transparent on purpose.
                for choices in zip_longest(*input_choices(op, {slot: layout}, {})):
                    _assert_sound(op, slot, layout, choices)
                checked += 1
    assert checked


@pytest.mark.parametrize("seed", range(40))
def test_no_layout_rests_on_gradients_that_cancel(seed):
    """Where each query sees one key, rounding decides which of their gradients are zero."""
    torch.manual_seed(seed)
    query, key, value = (_operand(2, 2, 4, 4) for _ in range(3))
    output = F.scaled_dot_product_attention(query, key, value, torch.eye(4) > 0)
    op = Graph(Scan([output])).order[0]
    for layout in _layouts(random.Random(seed), output.shape):
        for choices in zip_longest(*input_choices(op, {0: layout}, {})):
            _assert_sound(op, 0, layout, choices)


def test_the_imaginary_part_of_a_gradient_is_measured():
    """The real part of this frequency reaches every other position alone."""
    op = Graph(Scan([torch.fft.rfft(_operand(2, 4))])).order[0]
    layout = from_owners(2, 1, [NOBODY, 1, NOBODY])
    (choices,) = input_choices(op, {0: layout}, {})
    assert choices
    for choice in choices:
        _assert_sound(op, 0, layout, [choice])


def test_every_rule_is_exercised():
    seen = {op.kind for name in OPERATIONS for op in _operations(name, 0)[0]}
    other_devices_or_compilers = kinds.NORMS - {
        "NativeBatchNorm",
        "NativeLayerNorm",
        "NativeGroupNorm",
    }
    fused = set() if torch.backends.mkldnn.is_available() else {"MkldnnRnnLayer"}
    fused |= {"CudnnRnn", *kinds.FUSED_CELLS}  # In test_fused.py.
    seen.add("GroupedMm")  # In test_scattered.py, since it takes no float64.
    seen.add("Linear")  # In test_other_devices.py, since only MPS makes it.
    assert set(transfer.RULES) - seen - other_devices_or_compilers - fused == {"GridSampler3D"}


@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - set(POINTWISE)))
def test_layouts_followed_forwards_hold_for_autograd(name):
    for seed in range(3):
        (op, *_), r = _operations(name, seed)
        edge = next(edge for edge in op.inputs if edge and edge.shape)
        for given in _layouts(r, edge.shape):
            owned = follow([op], {edge: given})
            assert owned[edge] == given
            for slot in _differentiable_slots(op):
                if found := owned.get(Edge(op, slot)):
                    # Slices that nobody owns are constants, which any sample may read.
                    known = NOBODY not in (given.owners or ())
                    _assert_sound(
                        op, slot, found, [given if e == edge and known else None for e in op.inputs]
                    )


@pytest.mark.parametrize("seed", range(40))
def test_reshaped_layout_names_the_owner_of_every_number(seed):
    r = random.Random(seed)
    factors = [r.choice([1, 2, 2, 3]) for _ in range(6)]

    def shape():
        cuts = [0, *sorted(r.sample(range(1, 6), r.randint(0, 3))), 6]
        return [torch.Size(factors[a:b]).numel() for a, b in pairwise(cuts)]

    old, new = shape(), shape()
    for layout in _layouts(r, old):
        assert reshaped(layout, old, old) is not None
        if found := reshaped(layout, old, new):
            before = layout.owner_tensor(old, "cpu").expand(old).reshape(new)
            assert ((found.owner_tensor(new, "cpu") == before) | (before == NOBODY)).all()


def test_merge_fills_gaps_and_refuses_conflicts():
    left, right = from_owners(2, 0, [0, NOBODY]), from_owners(2, 0, [NOBODY, 1])
    assert merge(left, right, (2, 2)) == Layout(2, 0)
    assert merge(left, from_owners(2, 0, [1, NOBODY]), (2, 2)) is None
    assert merge(Layout(2, 0), Layout(2, 1), (2, 2)) is None


VALUE_FREE = {
    "fourier": lambda h: torch.fft.fftn(h, dim=(1, 2)).real,
    "real fourier": lambda h: torch.view_as_real(torch.fft.rfft(h)),
    "windows": lambda h: h.as_strided((len(h), 3, 2, 4), (16, 4, 4, 1)),
    "windows of a transpose": lambda h: h.mT.contiguous().mT.as_strided((len(h), 3, 4), (16, 4, 1)),
    "triangular": lambda h: torch.linalg.solve_triangular(h, h, upper=True, unitriangular=True),
}


@pytest.mark.parametrize("name", VALUE_FREE)
def test_a_steady_step_measures_no_operation_that_reads_no_values(name, monkeypatch):
    def build():
        return zoo.Net(lambda m, x: VALUE_FREE[name](m.a(x).tanh()), a=zoo.linear())

    zoo.compare(zoo.Case(build))
    monkeypatch.setattr(probe, "measure", lambda *_: pytest.fail("it was measured again"))
    zoo.compare(zoo.Case(build))
