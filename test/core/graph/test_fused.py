"""The nodes of CUDA's fused kernels, made on the CPU, against the unfused layers in float64."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, extend
from bpext import extensions as E
from bpext.core.graph import fused
from bpext.core.graph.operations import Graph, Scan
from bpext.core.samples import transfer
from bpext.core.samples.layout import Layout
from test.core.graph import stand_ins
from test.core.samples.test_samples import _assert_sound
from test.reference import assert_close, assert_first_order, gradients_of_terms


class Recurrent(nn.Module):
    def __init__(self, rnn, lengths=None):
        super().__init__()
        self.first, self.rnn, self.lengths = nn.Linear(3, 3), rnn, lengths
        self.state = nn.Parameter(torch.randn(rnn.num_layers * (1 + rnn.bidirectional), 1, 4))

    def forward(self, x):
        rnn, state = self.rnn, self.state.repeat(1, len(x), 1)
        state = (state[..., : rnn.proj_size or 4].tanh(), state) if rnn.mode == "LSTM" else state
        x = self.first(x) if rnn.batch_first else self.first(x).transpose(0, 1)
        if self.lengths:
            x = nn.utils.rnn.pack_padded_sequence(x, self.lengths)
        steps, last = rnn(x, state)
        steps = nn.utils.rnn.pad_packed_sequence(steps)[0] if self.lengths else steps
        last = torch.cat(last, 2) if rnn.mode == "LSTM" else last
        return steps.mean(int(rnn.batch_first))[:, :2] + last.sum(0)[:, -2:]


class Cells(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return (state[0] * state[1] if isinstance(state, tuple) else state)[:, :2]


class Attention(nn.Module):
    def __init__(self, shared_keys=False, biased=False, **options):
        super().__init__()
        self.qkv, self.heads, self.options = nn.Linear(3, 12), 2 - shared_keys, options
        self.bias = nn.Parameter(torch.randn(2, 4, 4)) if biased else None

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        k, v = k[:, : self.heads], v[:, : self.heads]
        mixed = F.scaled_dot_product_attention(q, k, v, self.bias, enable_gqa=True, **self.options)
        return mixed.tanh().mean((1, 2))


#: The node that each is about, and the model.
MODELS = {
    "lstm": ("CudnnRnn", lambda: Recurrent(nn.LSTM(3, 4, batch_first=True))),
    "deep lstm": ("CudnnRnn", lambda: Recurrent(nn.LSTM(3, 4, 2, bidirectional=True))),
    "projected": ("CudnnRnn", lambda: Recurrent(nn.LSTM(3, 4, 2, proj_size=3))),
    "no bias": ("CudnnRnn", lambda: Recurrent(nn.LSTM(3, 4, 1, False, True, proj_size=2))),
    "gru": ("CudnnRnn", lambda: Recurrent(nn.GRU(3, 4, 2, True, True, bidirectional=True))),
    "autocast": ("CudnnRnn", lambda: Recurrent(nn.LSTM(3, 4, proj_size=2))),
    "tanh": ("CudnnRnn", lambda: Recurrent(nn.RNN(3, 4))),
    "relu": ("CudnnRnn", lambda: Recurrent(nn.RNN(3, 4, nonlinearity="relu", bias=False))),
    "lstm cell": ("ThnnFusedLstmCell", lambda: Cells(nn.LSTMCell(3, 4))),
    "gru cell": ("ThnnFusedGruCell", lambda: Cells(nn.GRUCell(3, 4))),
    "flash": ("ProductFlashAttentionB", lambda: Attention(True, is_causal=True, scale=0.3)),
    "efficient": ("EfficientAttention", lambda: Attention(biased=True)),
    "cudnn": ("CudnnAttention", lambda: Attention(is_causal=True)),
}
MSE = nn.MSELoss(reduction="sum")


@pytest.fixture(autouse=True)
def nothing_confirmed(monkeypatch):
    monkeypatch.setattr(fused, "_confirmed", set())


def problem(name, samples=4):
    """A plain model with its output, and a function that runs a copy through the fused nodes."""
    node, make = MODELS[name]
    plain, x = make().double(), torch.randn(samples, 4, 3).double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model, expected = extend(copy.deepcopy(plain)), plain(x)

    def run(*extensions):
        with pytest.MonkeyPatch.context() as patch:
            stand_ins.install(patch, name, name == "autocast")
            output = model(x)
        assert any(node in one.name() for one in Scan([output]).nodes)
        with backpack(*extensions):
            extend(copy.deepcopy(MSE))(output, torch.ones_like(output)).backward()
        return model

    return plain, expected, run


@pytest.mark.parametrize("name", MODELS)
def test_per_sample_gradients_need_no_slow_path(name):
    plain, output, run = problem(name)
    gradients = gradients_of_terms(plain, (output - 1).square().sum(1))
    model = run(E.BatchGrad(), E.BatchL2Grad(), E.SumGradSquared(), E.Variance())
    assert_first_order(model, gradients)
    for key, parameter in model.named_parameters():
        assert_close(parameter.grad, gradients[key].sum(0), key, 1.0)


@pytest.mark.parametrize("name", MODELS)
def test_curvature(name, monkeypatch):
    monkeypatch.setattr("bpext.core.graph.nodes._push_by_rows", None)
    plain, output, run = problem(name, 2)
    jacobians = gradients_of_terms(plain, output.flatten())
    loss = (output - 1).square().sum()
    model = run(E.DiagGGNExact(), E.GGNMP(), E.HMP())
    for (key, twin), parameter in list(zip(plain.named_parameters(), model.parameters()))[:5]:
        jacobian, vector = jacobians[key].flatten(1), torch.randn_like(twin)
        diagonal, product = jacobian.square().sum(0), jacobian.T @ (jacobian @ vector.flatten())
        assert_close(parameter.diag_ggn_exact.flatten(), 2 * diagonal, key, 1.0)
        assert_close(parameter.ggnmp(vector).flatten(), 2 * product, key, 1.0)
        (grad,) = torch.autograd.grad(loss, twin, create_graph=True)
        (product,) = torch.autograd.grad(grad, twin, vector, retain_graph=True)
        assert_close(parameter.hmp(vector), product, key, 1.0)


@pytest.mark.parametrize("name", ["lstm", "gru", "lstm cell"])
def test_kronecker_factors_are_those_of_the_unfused_layer(name):
    plain, _, run = problem(name)
    torch.manual_seed(0)
    MODELS[name][1]()
    output = extend(plain)(torch.randn(4, 4, 3).double())
    with backpack(E.KFLR()):
        extend(copy.deepcopy(MSE))(output, torch.ones_like(output)).backward()
    for (key, twin), parameter in zip(plain.named_parameters(), run(E.KFLR()).parameters()):
        assert len(parameter.kflr) == (2 if "weight" in key else 1)
        for found, expected in zip(parameter.kflr, twin.kflr):
            assert_close(found, expected, key)


@pytest.mark.parametrize("case", ["dropout", "packed", "surprise"])
def test_what_cannot_be_spelled_out_is_served_by_its_node(case, monkeypatch):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr(stand_ins, "surprise", [float(case == "surprise")])
    rnn = nn.GRU(3, 4, 2, dropout=0.4 * (case == "dropout"))
    model = extend(Recurrent(rnn, [4, 2, 1] * (case == "packed")).double())
    terms = model(torch.randn(3, 4, 3).double()).square().sum(1)
    gradients = gradients_of_terms(model, terms)
    with warnings.catch_warnings(), backpack(E.BatchGrad()):
        warnings.simplefilter("ignore", bpext.SlowPathWarning)
        terms.sum().backward()
    assert_first_order(model, gradients, ["grad_batch"])


@pytest.mark.parametrize("case", ["dropout", "surprise"])
def test_attention_that_cannot_be_spelled_out_is_exact_or_refused(case, monkeypatch):
    stand_ins.install(monkeypatch, "flash")
    monkeypatch.setattr(stand_ins, "surprise", [float(case == "surprise")])
    model = extend(Attention(dropout_p=0.4 * (case == "dropout")).double())
    output, bias = model(torch.randn(2, 4, 3).double()), model.qkv.bias
    jacobian = gradients_of_terms(model, output.flatten())["qkv.bias"]
    with backpack(E.GGNMP(), E.HMP()):
        extend(copy.deepcopy(MSE))(output, torch.ones_like(output)).backward()
    vector = torch.randn_like(bias)
    assert_close(bias.ggnmp(vector), 2 * jacobian.T @ (jacobian @ vector))
    with pytest.raises(bpext.UnsupportedError, match="no second derivative"):
        bias.hmp(vector)


@pytest.mark.parametrize("name", ["lstm", "deep lstm", "gru", "lstm cell", "gru cell"])
def test_layouts_by_rule_hold_for_autograd(name, monkeypatch):
    stand_ins.install(monkeypatch)
    node, make = MODELS[name]
    graph = Graph(Scan([make().double()(torch.randn(4, 4, 3).double())]))
    op = next(op for op in graph.order if op.kind == node)
    for slot in range(1 + (name != "gru cell") + name.endswith("lstm")):
        layouts = [Layout(size, axis) for axis, size in enumerate(op.shapes[slot])]
        found = [(x, implied) for x in layouts if (implied := transfer.by_rule(op, slot, x))]
        assert len(found) == 1
        _assert_sound(op, slot, *found[0])
