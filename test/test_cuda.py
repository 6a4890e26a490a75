"""What only CUDA has: its kernels, threads and streams. DEVICE=cpu runs most of it on a CPU.

The graph-capture tests come last, because a failed capture can poison the process.
"""

import copy
import functools
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import bpext
from bpext import backpack, extend
from bpext import extensions as E

DEVICE = os.environ.get("DEVICE", "cuda")
CUDA = DEVICE == "cuda"
pytestmark = [
    pytest.mark.skipif(CUDA and not torch.cuda.is_available(), reason="needs CUDA"),
]
cuda_only = pytest.mark.skipif(not CUDA, reason="has no CPU counterpart")

SIMULATED = "simulated_device" in sys.modules
real_card = pytest.mark.skipif(SIMULATED, reason="the simulated device has no NCCL and no capture")


@pytest.fixture(autouse=True)
def exact_arithmetic():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    yield
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def randn(*shape, **kwargs):
    return torch.randn(*shape, device=DEVICE, **kwargs)


def sync():
    if CUDA:
        torch.cuda.synchronize()


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def net(function, **parts):
    return extend(Net(function, **parts).to(DEVICE))


def close(found, wanted, tol, what, scale=0.0):
    assert found.shape == wanted.shape, (what, found.shape, wanted.shape)
    assert found.device == wanted.device, (what, found.device, wanted.device)
    error, size = (found.double() - wanted.double()).abs().max(), wanted.double().abs().max()
    assert error <= tol * max(float(size), scale, 1e-12), (
        f"{what}: off by {error:.3g} of {size:.3g}"
    )


def per_sample(losses, parameters):
    """Plain autograd on the very same graph, so that dropout masks agree."""
    rows = [torch.autograd.grad(one, parameters, retain_graph=True) for one in losses]
    return [torch.stack(column) for column in zip(*rows)]


def first_order(model, output, tol=2e-4):
    """Compare the statistics and `.grad` with autograd; return the classes of bpext's warnings."""
    names, parameters = zip(*model.named_parameters())
    losses = (output.float() - 0.3).square().flatten(1).sum(1)
    wanted = per_sample(losses, parameters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with backpack(E.BatchGrad(), E.BatchL2Grad(), E.Variance()):
            losses.sum().backward()
    floor = 1e-2 * max(float(g.abs().max()) for g in wanted)
    for name, p, g in zip(names, parameters, wanted):
        close(p.grad_batch, g, tol, f"{name}.grad_batch", floor)
        close(p.grad, g.sum(0), tol * 2, f"{name}.grad", floor)
        close(
            p.batch_l2,
            g.float().reshape(len(g), -1).square().sum(1),
            4 * tol,
            f"{name}.l2",
            floor**2,
        )
        close(p.variance, g.float().var(0, correction=0), 4 * tol, f"{name}.variance", floor**2)
    return {w.category for w in caught}


def jacobians(output, parameters):
    return [j.reshape(len(j), -1) for j in per_sample(output.flatten(), parameters)]


def gauss_newton(model, output, tol=1e-3, products=True):
    """DiagGGNExact and GGNMP under a summed MSE, whose GGN is 2 J^T J."""
    names, parameters = zip(*model.named_parameters())
    wanted = [j.float() for j in jacobians(output, parameters)]
    loss = extend(nn.MSELoss(reduction="sum"))(output, torch.zeros_like(output))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bpext.SlowPathWarning)
        with backpack(E.DiagGGNExact(), *([E.GGNMP()] if products else [])):
            loss.backward()
    floor = 1e-3 * max(float(j.square().sum(0).max()) for j in wanted)
    for name, p, j in zip(names, parameters, wanted):
        close(p.diag_ggn_exact.flatten(), 2 * j.square().sum(0), tol, f"{name}.diag", floor)
        if products:
            v = torch.randn_like(p)
            product = 2 * j.T @ (j @ v.float().flatten())
            close(p.ggnmp(v).flatten(), product, tol, f"{name}.ggnmp", floor)


# Normalisation


def norm_model(norm):
    parts = nn.Conv2d(2, 4, 3, bias=False), norm, nn.Tanh(), nn.Flatten(), nn.Linear(64, 6)
    for tensor in [*norm.parameters(), *(b for b in norm.buffers() if b.is_floating_point())]:
        tensor.data.uniform_(0.5, 1.5)
    return extend(nn.Sequential(*parts).to(DEVICE))


NORMS = {
    "batch_eval": lambda: nn.BatchNorm2d(4).eval(),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer": lambda: nn.LayerNorm([4, 4]),
    "rms": lambda: nn.RMSNorm([4, 4]),
}


@pytest.mark.parametrize("setting", ["plain", "channels_last", "autocast"])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_first_order(norm, setting):
    """CudnnBatchNorm and FusedRmsNorm."""
    model, x = norm_model(NORMS[norm]()), randn(5, 2, 6, 6)
    if setting == "channels_last":
        model, x = (one.to(memory_format=torch.channels_last) for one in (model, x))
    with torch.autocast(DEVICE, torch.bfloat16, setting == "autocast"):
        output = model(x)
    assert not first_order(model, output, 4e-2 if setting == "autocast" else 2e-4)


@pytest.mark.parametrize("norm", NORMS)
def test_norms_gauss_newton(norm):
    """vmap over, and double backward through, the CUDA norm nodes."""
    model = norm_model(NORMS[norm]())
    gauss_newton(model, model(randn(3, 2, 6, 6)))


@pytest.mark.parametrize("norm", [*NORMS, "batch_train"])
def test_norms_hessian_product(norm):
    """HMP through the CUDA norm nodes, whose saved statistics are outputs."""
    model = norm_model(NORMS.get(norm, lambda: nn.BatchNorm2d(4))())
    loss = extend(nn.MSELoss())(model(randn(3, 2, 6, 6)), randn(3, 6))
    parameters = list(model.parameters())
    vectors = [torch.randn_like(p) for p in parameters]
    grads = torch.autograd.grad(loss, parameters, create_graph=True)
    triples = list(zip(grads, parameters, vectors))
    wanted = [torch.autograd.grad(g, p, v, retain_graph=True)[0] for g, p, v in triples]
    with backpack(E.HMP()):
        loss.backward()
    for (_, p, v), product in zip(triples, wanted):
        close(p.hmp(v), product, 1e-3, f"hmp {list(p.shape)}")


def test_training_batch_norm_warns_and_shares_add_up():
    """CudnnBatchNorm in training mode is noticed, and the shares add up to autograd's gradient."""
    model = norm_model(nn.BatchNorm2d(4))
    loss = model(randn(5, 2, 6, 6)).square().sum()
    wanted = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    with pytest.warns(bpext.BatchNormWarning), backpack(E.BatchGrad()):
        loss.backward()
    for p, grad in zip(model.parameters(), wanted):
        close(p.grad_batch.sum(0), grad, 1e-3, "shares")
        close(p.grad, grad, 1e-3, "grad")


# Recurrent layers

RNNS = {
    "lstm": lambda: nn.LSTM(3, 4, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, batch_first=True),
    "lstm_deep": lambda: nn.LSTM(3, 2, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "lstm_projected": lambda: nn.LSTM(3, 6, batch_first=True, proj_size=4),
}


def rnn_model(kind):
    def forward(m, x):
        return m.last(m.rnn(m.first(x))[0][:, -1])

    return net(forward, first=nn.Linear(3, 3), rnn=RNNS[kind](), last=nn.Linear(4, 2))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", RNNS)
def test_rnn_values(kind, autocast):
    """CudnnRnn, whose weights are views of one buffer, and under autocast copies into another."""
    if SIMULATED and kind == "lstm_deep":
        pytest.skip("the simulated device has no dropout between layers")
    model = rnn_model(kind)
    with torch.autocast(DEVICE, enabled=autocast and CUDA):
        output = model(randn(5, 5, 3))
    first_order(model, output, 2e-2 if autocast else 2e-4)


STACKED_RNNS = {
    "lstm": nn.LSTM,
    "projected": functools.partial(nn.LSTM, proj_size=3),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("read", ["steps", "states", "both"])
@pytest.mark.parametrize("kind", STACKED_RNNS)
def test_stacked_bidirectional_rnn(kind, read, bias):
    def forward(m, x):
        steps, states = m.rnn(x)
        states = [s.transpose(0, 1) for s in (states if isinstance(states, tuple) else [states])]
        parts = {"steps": [steps], "states": states, "both": [steps, *states]}[read]
        return torch.cat([part.flatten(1) for part in parts], 1)

    options = {"bias": bias, "batch_first": True, "bidirectional": True}
    model = net(forward, rnn=STACKED_RNNS[kind](2, 4, 3, **options))
    assert not first_order(model, model(randn(5, 7, 2)))
    if read == "both":
        gauss_newton(model, model(randn(2, 3, 2))[:, ::9], products=False)


@pytest.mark.skipif(not SIMULATED, reason="only the simulated device counts launches")
def test_an_lstm_takes_few_launches_for_each_step():
    model = extend(nn.LSTM(8, 8, 2, batch_first=True).cuda())
    for _ in range(2):
        with sys.modules["simulated_device"].counting() as (calls, _), backpack(E.BatchL2Grad()):
            model(randn(4, 64, 8))[0].sum().backward()
    assert calls.total() <= 9 * 2 * 64


def test_rnn_needs_no_slow_path():
    model = rnn_model("lstm")
    assert not first_order(model, model(randn(5, 6, 3)))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_rnn_gauss_newton(kind):
    """CudnnRnn has no double backward."""
    model = rnn_model(kind)
    gauss_newton(model, model(randn(3, 4, 3)))


def test_rnn_kronecker_factors_are_those_of_the_cpu():
    model = rnn_model("lstm")
    loss = extend(nn.MSELoss())(model(randn(3, 4, 3)), randn(3, 2))
    with warnings.catch_warnings(), backpack(E.KFLR()):
        warnings.simplefilter("ignore")
        loss.backward()
    assert [list(f.shape) for f in model.rnn.weight_ih_l0.kflr] == [[16, 16], [3, 3]]


@pytest.mark.parametrize("last", ["state", "padded"])
def test_packed_rnn(last):
    """Unsorted packed sequences through CudnnRnn."""
    lengths = torch.tensor([2, 5, 3, 1, 4])

    def forward(m, x):
        rnn = nn.utils.rnn
        steps, (state, _) = m.rnn(rnn.pack_padded_sequence(m.first(x), lengths, True, False))
        return state[-1] if last == "state" else rnn.pad_packed_sequence(steps, True)[0]

    model = net(forward, first=nn.Linear(3, 3), rnn=nn.LSTM(3, 4))
    first_order(model, model(randn(5, 5, 3)))


def test_rnn_in_model_that_returns_its_loss():
    """The samples are followed forwards through a node that has no forward derivative."""
    kept = []

    def forward(m, x):
        kept.append(m.last(m.rnn(x)[0]).square().sum((1, 2)))
        return kept[0].sum()

    model = net(forward, rnn=nn.LSTM(3, 4, batch_first=True), last=nn.Linear(4, 2))
    loss = model(randn(5, 6, 3))
    wanted = per_sample(kept[0], list(model.parameters()))
    with warnings.catch_warnings(), backpack(E.BatchGrad()):
        warnings.simplefilter("ignore", bpext.SlowPathWarning)
        loss.backward()
    for p, g in zip(model.parameters(), wanted):
        close(p.grad_batch, g, 2e-4, "grad_batch")


@pytest.mark.parametrize("what", ["values", "no_slow_path", "gauss_newton"])
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells(cell, what):
    """ThnnFusedLstmCell and ThnnFusedGruCell take the biases themselves."""

    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0] if isinstance(state, tuple) else state

    model = net(forward, cell=cell(3, 4))
    output = model(randn(5, 3, 3))
    if what == "gauss_newton":
        return gauss_newton(model, output)
    warned = first_order(model, output)
    assert what == "values" or not warned


# Attention

BACKENDS = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.float16),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.float16),
}


def attention_model(option="plain", heads=2, size=16, length=8):
    width = heads * size

    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)
        if option == "gqa":
            k, v = k[:, :1], v[:, :1]
        options = {
            "plain": {},
            "causal": {"is_causal": True, "scale": 0.3},
            "dropout": {"dropout_p": 0.3},
            "gqa": {"enable_gqa": True},
            "bias": {"attn_mask": m.bias.to(q.dtype) if option == "bias" else None},
        }[option]
        mixed = F.scaled_dot_product_attention(q, k, v, **options)
        return m.out(mixed.transpose(1, 2).flatten(2)).mean(1)

    more = {"bias": nn.Parameter(torch.randn(heads, length, length))} if option == "bias" else {}
    return net(forward, qkv=nn.Linear(width, 3 * width), out=nn.Linear(width, 2), **more)


def attend(model, x, backend):
    backend, dtype = BACKENDS[backend]
    if not CUDA:
        return model(x)
    try:
        with sdpa_kernel(backend), torch.autocast(DEVICE, dtype, dtype != torch.float32):
            return model(x)
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            pytest.skip("this backend does not offer the option")
        raise


@pytest.mark.parametrize("option", ["plain", "causal", "dropout", "gqa", "bias"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_first_order(backend, option):
    """The three fused CUDA attention nodes."""
    model = attention_model(option)
    output = attend(model, randn(4, 8, 32), backend)
    assert not first_order(model, output, 2e-4 if backend == "efficient" else 2e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_gauss_newton(backend):
    """Columns and tangents through the fused attention nodes."""
    model = attention_model(heads=1, length=4)
    output = attend(model, randn(2, 4, 16), backend).float()
    gauss_newton(model, output, 1e-3 if backend == "efficient" else 3e-2)


def test_attention_hmp_works_as_on_the_cpu():
    model, x, y = attention_model(), randn(3, 8, 32), randn(3, 2)
    p, v = model.qkv.weight, torch.randn_like(model.qkv.weight)
    with sdpa_kernel(SDPBackend.MATH):
        (grad,) = torch.autograd.grad(F.mse_loss(model(x), y), p, create_graph=True)
    (wanted,) = torch.autograd.grad(grad, p, v)
    with backpack(E.HMP()):
        extend(nn.MSELoss())(model(x), y).backward()
    close(p.hmp(v), wanted, 1e-3, "hmp")


@pytest.mark.parametrize("autocast", [False, True])
def test_stock_transformer_layer(autocast):
    """NativeDropout, a padding mask and fused attention together."""
    layer = nn.TransformerEncoderLayer(32, 2, 16, 0.2, batch_first=True, norm_first=True)
    mask = torch.arange(6, device=DEVICE) >= torch.tensor([6, 3, 4, 5], device=DEVICE)[:, None]
    model = net(lambda m, x: m.layer(x, src_key_padding_mask=mask), layer=layer)
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        output = model(randn(4, 6, 32))
    assert not first_order(model, output, 5e-2 if autocast else 2e-4)


@cuda_only
def test_eager_flex_attention():
    """FlexAttentionAutogradOp is a Function that holds graphs."""
    from torch.nn.attention.flex_attention import flex_attention

    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + 0.1 * (i - j)).mean(2)

    model = net(forward, qkv=nn.Linear(32, 96))
    first_order(model, model(randn(3, 8, 32)), 1e-3)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs a grouped product for every card")
def test_grouped_mm():
    """The experts of a mixture, with tokens sorted by expert."""

    def forward(m, x):
        tokens = m.first(x).flatten(0, 1)
        expert = torch.arange(len(tokens), device=DEVICE) % 2
        order, ends = expert.argsort(stable=True), expert.bincount().cumsum(0).int()
        out = torch._grouped_mm(tokens[order].bfloat16(), m.experts.bfloat16().mT, ends)
        return (out.float() * 1)[order.argsort()].view(*x.shape[:2], -1)

    model = net(forward, first=nn.Linear(16, 16), experts=nn.Parameter(torch.randn(2, 16, 16) / 4))
    first_order(model, model(randn(4, 8, 16)), 3e-2)


# Other kernels

OTHERS = {
    "dropout": lambda m, x: m.last(F.dropout(m.first(x), 0.4)),
    "grid_sample": lambda m, x: F.grid_sample(
        m.first(x)[:, None], m.last(x).tanh().view(-1, 4, 2, 2), align_corners=True
    ),
    "affine_grid": lambda m, x: F.affine_grid(
        m.last(m.first(x))[:, :2, :3], [len(x), 1, 3, 3], align_corners=True
    ),
    "cpu_indices": lambda m, x: m.last(m.first(x)[:, torch.tensor([2, 0, 0])]),
    "cpu_indices_of_weight": lambda m, x: m.last(
        m.first(x) + m.first.weight[torch.arange(len(x) * 4).view(-1, 4) % 3]
    ),
    "round_trip": lambda m, x: m.last(m.first(x).cpu().tanh().to(DEVICE)),
    "checkpoint": lambda m, x: checkpoint(
        lambda h: m.last(F.dropout(m.first(h).tanh(), 0.3)), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", OTHERS)
def test_other_nodes(name, order):
    """NativeDropout, cuDNN's samplers, copies between devices, checkpoints on a device thread."""
    model = net(OTHERS[name], first=nn.Linear(4, 4), last=nn.Linear(4, 4))
    (first_order if order == 1 else gauss_newton)(model, model(randn(3, 4, 4)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    """The CUDA kernel saves other things than the CPU's; one bag is empty."""
    model = net(lambda m, *x: m.bag(*x).tanh(), bag=nn.EmbeddingBag(7, 3, mode=mode, padding_idx=2))
    x = [torch.tensor(v, device=DEVICE) for v in ([1, 2, 4, 4, 3, 2, 6], [0, 3, 3, 5])]
    first_order(model, model(*x))
    gauss_newton(model, model(*x))


def test_save_on_cpu():
    """Offloading with pinned memory and asynchronous copies."""
    model = norm_model(nn.GroupNorm(2, 4))
    with torch.autograd.graph.save_on_cpu(pin_memory=CUDA):
        output = model(randn(5, 2, 6, 6))
    assert not first_order(model, output)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("where", ["layer", "scalar", "weight"])
def test_parameters_on_two_devices(where, order):
    """Results belong on their parameter's device, also for a CPU scalar or an offloaded weight."""
    forward = {
        "layer": lambda m, x: m.last(m.host(x.cpu()).to(DEVICE).tanh()),
        "scalar": lambda m, x: m.last(x * m.host),
        "weight": lambda m, x: m.last(F.linear(x, m.host.to(DEVICE)).tanh()),
    }[where]
    model = Net(forward, last=nn.Linear(4, 2).to(DEVICE))
    shape = {"scalar": (), "weight": (4, 4)}.get(where)
    model.host = nn.Linear(4, 4) if shape is None else nn.Parameter(torch.randn(shape))
    (first_order if order == 1 else gauss_newton)(model, extend(model)(randn(5, 4)))


def test_clipping_over_two_devices():
    """The norm over all parameters spans both devices."""
    model = Net(lambda m, x: m.last(m.host(x.cpu()).to(DEVICE)), host=nn.Linear(4, 4))
    model.last = nn.Linear(4, 2).to(DEVICE)
    losses = extend(model)(randn(5, 4)).square().sum(1)
    wanted = per_sample(losses, list(model.parameters()))
    norms = sum(g.flatten(1).square().sum(1).cpu() for g in wanted).sqrt()
    with backpack(E.ClippedGrad(0.1), E.BatchL2Grad()):
        losses.sum().backward()
    close(bpext.per_sample_norms(model).cpu(), norms, 1e-4, "norms")
    for p, g in zip(model.parameters(), wanted):
        factors = (0.1 / norms).clamp(max=1).to(g.device)
        close(p.clipped_grad, torch.tensordot(factors, g, 1), 1e-4, "clipped_grad")


def test_grad_scaler():
    """The manual's recipe, in float16."""
    model, scaler = norm_model(nn.GroupNorm(2, 4)), torch.amp.GradScaler(DEVICE, init_scale=256.0)
    with torch.autocast(DEVICE, torch.float16 if CUDA else torch.bfloat16):
        losses = model(randn(5, 2, 6, 6)).float().square().sum(1)
    wanted = per_sample(losses, list(model.parameters()))
    extensions = E.BatchGrad(), E.BatchL2Grad()
    with backpack(*extensions):
        scaler.scale(losses.sum()).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters(), 0.1))
    bpext.remove_scale(model, *extensions, scale=scaler.get_scale())
    for p, g in zip(model.parameters(), wanted):
        close(p.grad_batch, g, 3e-2, "grad_batch")
        close(p.grad, g.sum(0), 3e-2, "grad")


# Precision


@pytest.mark.parametrize("tf32,offset", [(False, 3000.0), (True, 100.0)])
def test_norms_where_positions_cancel(tf32, offset):
    """Gram matrices lose their digits here, and more so in TF32."""
    layer = nn.Linear(256, 256, bias=False)
    model = net(lambda m, x: m.layer(x), layer=layer)
    x, seed = randn(6, 4, 256) + offset * randn(6, 1, 256), randn(6, 4, 256)
    seed -= seed.mean(1, keepdim=True)  # As at attention's keys: a softmax ignores a shift.
    wanted = (seed.double().mT @ x.double()).flatten(1).square().sum(1)
    torch.backends.cuda.matmul.allow_tf32 = tf32
    with backpack(E.BatchL2Grad()):
        model(x).backward(seed)
    close(layer.weight.batch_l2, wanted, 2e-2, "batch_l2")


def test_custom_loss_with_a_matmul_under_tf32():
    """The check that a loss is a sum over samples must allow for TF32."""
    torch.backends.cuda.matmul.allow_tf32 = True
    metric = randn(64, 64) / 8

    class Mahalanobis(nn.Module):
        def forward(self, output, target):
            return ((output - target) @ metric).square().sum()

    model, x = extend(nn.Linear(8, 64).to(DEVICE)), randn(64, 8)
    with backpack(E.DiagGGNExact()):
        extend(Mahalanobis())(model(x), randn(64, 64)).backward()
    close(model.bias.diag_ggn_exact, 2 * 64 * metric.square().sum(1), 1e-2, "diag")


def test_deterministic_algorithms():
    """Nothing that bpext adds may lack a deterministic kernel."""
    parts = nn.Embedding(9, 4), nn.Conv1d(5, 3, 2), nn.Flatten(), nn.Linear(9, 3)
    model = extend(nn.Sequential(*parts).to(DEVICE))
    x, y = torch.randint(9, (6, 5), device=DEVICE), torch.randint(3, (6,), device=DEVICE)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss = extend(nn.CrossEntropyLoss())(model(x), y)
            with backpack(E.BatchL2Grad(), E.Variance(), E.DiagGGNExact(), E.DiagGGNMC(), E.KFAC()):
                loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
    texts = [str(w.message) for w in caught]
    assert not [t for t in texts if "deterministic implementation" in t and "nll_loss" not in t]
    assert all(
        p.variance.isfinite().all() and p.diag_ggn_mc.isfinite().all() for p in model.parameters()
    )


# The device's thread, which numbers the nodes of a pass with `create_graph`


@pytest.mark.filterwarnings("ignore::bpext.OutsideGradientWarning")
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_gradient_penalty_is_treated_as_on_the_cpu(activation):
    parts = [nn.Linear(4, 5), activation(), nn.Linear(5, 5), activation(), nn.Linear(5, 1)]
    host, data = nn.Sequential(*parts), torch.randn(6, 4)
    model = copy.deepcopy(host).to(DEVICE)
    for one, x in (host, data.clone()), (model, data.to(DEVICE).clone()):
        output = extend(one)(x.requires_grad_())
        (slopes,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        with backpack(E.BatchGrad()):
            (output.square().sum() + slopes.square().sum()).backward()
    for p, q in zip(model.parameters(), host.parameters()):
        close(p.grad_batch.cpu(), q.grad_batch, 1e-4, "grad_batch")


@pytest.mark.parametrize("returns", ["forces", "loss"])
def test_model_that_differentiates_in_forward(returns):
    kept = []

    def forward(m, x):
        (forces,) = torch.autograd.grad(m.energy(x).sum(), x, create_graph=True)
        kept.append((forces - 0.3).square().sum(1))
        return forces if returns == "forces" else kept[0].sum()

    model = net(forward, energy=nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1, False)))
    output = model(randn(6, 4, requires_grad=True))
    wanted = per_sample(kept[0], list(model.parameters()))
    with backpack(E.BatchGrad()):
        (output if returns == "loss" else (output - 0.3).square().sum()).backward()
    for p, g in zip(model.parameters(), wanted):
        close(p.grad_batch, g, 1e-4, "grad_batch")


# Streams, memory, DDP, graphs


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if grad.is_cuda:
            torch.cuda._sleep(100_000_000)
        return grad * 1


@cuda_only
@pytest.mark.parametrize("slow", ["main", "side"])
@pytest.mark.parametrize("tied", [False, True])
def test_branches_on_two_streams(tied, slow):
    """Autograd orders streams along its edges, and no edge joins a weight's two uses."""
    side = torch.cuda.Stream()

    def forward(m, x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            a = m.a(x * 2)
            a = Slow.apply(a) if slow == "side" else a
        b = (m.a if tied else m.b)(x)
        b = Slow.apply(b) if slow == "main" else b
        torch.cuda.current_stream().wait_stream(side)
        return a.tanh() + b.tanh()

    model = net(forward, a=nn.Linear(4, 4), **({} if tied else {"b": nn.Linear(4, 4)}))
    for _ in range(3):  # The first round loads kernels, which synchronises.
        model.zero_grad()
        x = randn(5, 4)
        wanted = per_sample(model(x).square().sum(1), list(model.parameters()))
        sync()
        with backpack(E.BatchGrad()):
            model(x).square().sum().backward()
        found = [(p.grad_batch.clone(), p.grad.clone()) for p in model.parameters()]
        sync()
        for (batch, total), g in zip(found, wanted):
            close(batch, g, 1e-4, "grad_batch")
            close(total, g.sum(0), 1e-4, "grad")


@cuda_only
def test_refusal_heeds_the_memory_fraction():
    """A process that is limited to 1 GiB should get bpext's refusal, and not run out of memory."""
    torch.cuda.empty_cache()
    model = extend(nn.Linear(2048, 2048).to(DEVICE))
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(bpext.ResultTooLargeError), backpack(E.BatchGrad()):
            model(randn(128, 2048)).sum().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@cuda_only
@pytest.mark.parametrize("name", ["BatchGrad", "BatchL2Grad", "Variance", "DiagGGNMC", "KFAC"])
def test_a_step_does_not_wait_for_the_device(name):
    model, loss = norm_model(nn.GroupNorm(2, 4)), extend(nn.CrossEntropyLoss())
    x, y = randn(5, 2, 6, 6), torch.randint(2, (5,), device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with backpack(getattr(E, name)()):
            loss(model(x), y).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "option", ["", "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
@real_card
def test_ddp_of_one_rank(option, tmp_path):
    """Withheld gradients reach the Reducer from a callback on the device thread."""
    import torch.distributed as dist

    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if CUDA else "gloo", store=store, rank=0, world_size=1)
    try:
        model = norm_model(nn.GroupNorm(2, 4))
        plain = bpext.unextend(copy.deepcopy(model))
        wrapped = nn.parallel.DistributedDataParallel(model, **({option: True} if option else {}))
        for _ in range(3):
            x = randn(5, 2, 6, 6)
            wanted = per_sample(plain(x).square().sum(1), list(plain.parameters()))
            model.zero_grad()
            with backpack(E.BatchGrad()):
                wrapped(x).square().sum().backward()
            for p, g in zip(model.parameters(), wanted):
                close(p.grad_batch, g, 2e-4, "grad_batch")
                close(p.grad, g.sum(0), 2e-4, "grad")
    finally:
        dist.destroy_process_group()


@cuda_only
@pytest.mark.parametrize("case", ["stock_with_block", "custom_no_block", "custom_with_block"])
@real_card
def test_graph_capture(case):
    """`extend` alone must not break capture (it reads the generator's state), nor BatchGrad."""
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    model = (
        net(lambda m, x: m.inner(x), inner=model) if "custom" in case else extend(model.to(DEVICE))
    )
    plain, x = bpext.unextend(copy.deepcopy(model)), randn(6, 4)

    def step():
        model.zero_grad()
        with backpack(*([E.BatchGrad()] if "with_block" in case else [])):
            model(x).square().sum().backward()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    x.mul_(-2)
    graph.replay()
    for p, g in zip(
        model.parameters(), per_sample(plain(x).square().sum(1), list(plain.parameters()))
    ):
        close(p.grad, g.sum(0), 1e-4, "grad")
        if "with_block" in case:
            close(p.grad_batch, g, 1e-4, "grad_batch")


@cuda_only
@pytest.mark.parametrize("kind", [E.BatchL2Grad, E.Variance, E.DiagGGNMC, E.KFAC])
@real_card
def test_a_captured_step_follows_its_input(kind):
    model, loss = extend(nn.Linear(4, 3).to(DEVICE)), extend(nn.CrossEntropyLoss())
    x, y, extension = randn(6, 4), torch.randint(3, (6,), device=DEVICE), kind()

    def step():
        model.zero_grad()
        with backpack(extension):
            loss(model(x), y).backward()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    result = getattr(model.weight, extension.savefield)
    result = result[1] if kind is E.KFAC else result
    for scale in (1, 0):  # Each of these results vanishes with the input.
        x.mul_(scale)
        graph.replay()
        assert result.isfinite().all() and bool(result.any()) == bool(scale)
