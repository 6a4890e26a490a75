"""Let the CPU make the nodes of CUDA's fused kernels.

The nodes, their edges and what they save are PyTorch's own. Only the kernels are stood in for, by
PyTorch's unfused layers.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
import torch.nn.functional as F

aten = torch.ops.aten
MODES = ["rnn_relu", "rnn_tanh", "lstm", "gru"]
#: Added to what the kernels compute, to play one whose conventions are not the known ones.
surprise = [0.0]


def vjp(function, arguments, grads):
    """In a thread of its own, since autograd is switched off inside a kernel."""

    def run():
        leaves = [x if x is None else x.detach().requires_grad_() for x in arguments]
        pairs = [pair for pair in zip(function(*leaves), grads) if pair[1] is not None]
        inputs = tuple(x for x in leaves if x is not None)
        engine = torch.autograd.graph._engine_run_backward
        found = iter(engine(*zip(*pairs), False, False, inputs, True, accumulate_grad=False))
        found = [x if x is None else next(found) for x in leaves]
        return [
            torch.zeros_like(x) if g is None and x is not None else g for x, g in zip(leaves, found)
        ]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def rnn(stride, options, x, hx, cx, *weights):
    mode, hidden, projected, layers, batch_first, dropout, train, both, sizes, _ = options
    rows = [hidden * [1, 1, 4, 3][mode]] * (stride - bool(projected)) + [projected]
    weights = [w.view(rows[n % stride], -1).squeeze(1) for n, w in enumerate(weights)]
    state, biased = hx if cx is None else (hx, cx), stride - bool(projected) == 4
    rest = weights, biased, layers, dropout, train, both
    layer = getattr(torch, MODES[mode])
    x = x + surprise[0]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if sizes:
            return layer(x, torch.tensor(sizes), state, *rest)
        return layer(x, state, *rest, batch_first)


def rnn_forward(x, weights, stride, buffer, hx, cx, *options):
    found = [y.clone() for y in rnn(stride, options, x, hx, cx, *weights)]
    return *found, *(x.new_empty(0) for _ in range(5 - len(found)))


def rnn_backward(x, weights, stride, buffer, hx, cx, output, *rest):
    found = vjp(partial(rnn, stride, rest[3:-2]), [x, hx, cx, *weights], rest[:3])
    return *found[:3], found[3:]


def call_rnn(mode, as_columns, x, *rest):
    sizes = []
    if isinstance(rest[3], bool):  # The sizes of packed sequences come first.
        sizes, rest = rest[0].tolist(), (*rest[1:], False)
    state, weights, _, layers, dropout, train, both, batch_first = rest
    hx, cx = state if mode == 2 else (state, None)
    hidden = (hx if cx is None else cx).shape[2]
    options = mode, hidden, hx.shape[2] % hidden, layers, batch_first, dropout, train, both
    stride = len(weights) // len(hx)
    if as_columns:
        weights = [w.new_empty(w.numel(), 1).copy_(w.view(-1, 1)) for w in weights]
    found = aten._cudnn_rnn(x, weights, stride, None, hx, cx, *options, sizes, None)
    return found[: 2 + (mode == 2)]


def lstm_cell(from_input, from_hidden, cell, b_input=None, b_hidden=None):
    gates = from_input + from_hidden + (0 if b_input is None else b_input + b_hidden)
    enter, forget, update, leave = gates.chunk(4, 1)
    new = forget.sigmoid() * cell + enter.sigmoid() * update.tanh()
    return leave.sigmoid() * new.tanh(), new, gates


def lstm_cell_backward(d_hidden, d_cell, cell, new, gates, biased):
    found, d_old = vjp(lambda g, c: lstm_cell(g, 0, c), [gates, cell], [d_hidden, d_cell])
    return found, d_old, found.sum(0) if biased else None


def gru_cell(x, h, state, b_input=None, b_hidden=None):
    x, h = (x, h) if b_input is None else (x + b_input, h + b_hidden)
    reset, keep, _ = (x + h).sigmoid().chunk(3, 1)
    new = (x.chunk(3, 1)[2] + reset * h.chunk(3, 1)[2]).tanh()
    return new + keep * (state - new), torch.cat([x, h, state], 1)


def gru_cell_backward(grad, workspace, biased):
    x, h, state = vjp(gru_cell, workspace.split(3 * grad.shape[1], 1), [grad])
    return x, h, state, *(one.sum(0) if biased else None for one in (x, h))


def call_lstm_cell(x, state, w_input, w_hidden, *biases):
    products = x @ w_input.t(), state[0] @ w_hidden.t()
    return aten._thnn_fused_lstm_cell(*products, state[1], *biases)[:2]


def call_gru_cell(x, state, w_input, w_hidden, *biases):
    return aten._thnn_fused_gru_cell(x @ w_input.t(), state @ w_hidden.t(), state, *biases)[0]


def attention(given, query, key, value, bias):
    options = given.get("dropout_p", 0.0), given.get("is_causal", False)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        output, _ = aten._scaled_dot_product_attention_math(
            query + surprise[0],
            key,
            value,
            bias,
            *options,
            scale=given.get("scale"),
            enable_gqa=True,
        )
    return [output]


def attention_kernel(op, *args, **kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
    tensors = [given.get(name) for name in ("query", "key", "value", "attn_bias")]
    types = [str(result.type) for result in op._schema.returns]
    if "grad_out" in given or "grad_out_" in given:
        return tuple(vjp(partial(attention, given), tensors, args[:1])[: len(types)])
    rest = (torch.empty(0) if kind == "Tensor" else 0 for kind in types[1:])
    return *attention(given, *tensors), *rest


def call_attention(
    backend,
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    more = () if backend == "flash" else (attn_mask, True)
    return op(query, key, value, *more, dropout_p, is_causal, scale=scale)[0]


@cache
def register_kernels():
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "_cudnn_rnn": rnn_forward,
        "_cudnn_rnn_backward": rnn_backward,
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
        "_thnn_fused_gru_cell": gru_cell,
        "_thnn_fused_gru_cell_backward": gru_cell_backward,
    }
    for backend in ("flash", "efficient", "cudnn"):
        for suffix in ("", "_backward"):
            name = f"_scaled_dot_product_{backend}_attention{suffix}"
            kernels[name] = partial(attention_kernel, getattr(aten, name).default)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU")
    return library


def install(patch, backend="efficient", as_columns=False):
    """Send the stock layers to the fused nodes. Autocast copies recurrent weights `as_columns`."""
    register_kernels()
    calls = {name: partial(call_rnn, mode, as_columns) for mode, name in enumerate(MODES)}
    for name, call in (calls | {"lstm_cell": call_lstm_cell, "gru_cell": call_gru_cell}).items():
        patch.setitem(vars(torch._VF), name, call)
    patch.setattr(F, "scaled_dot_product_attention", partial(call_attention, backend))
