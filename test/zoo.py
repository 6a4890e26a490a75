"""Small, awkward models, and the comparison of bpext with the reference on one of them.

Every model works for any batch size and sequence length. With both equal to `WIDTH`, no shape
tells one axis from another.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import bpext
from bpext.extensions import BatchGrad, BatchL2Grad, SumGradSquared, Variance
from test import reference

WIDTH = D = 4
VOCABULARY = 7


class Net(nn.Module):
    """A module made of a function of itself, and of named layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linear(inputs=D, outputs=D):
    return nn.Linear(inputs, outputs)


def bare(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def vectors(n, t):
    return (torch.randn(n, D),)


def sequences(n, t):
    return (torch.randn(n, t, D),)


def images(n, t):
    return (torch.randn(n, D, t, t),)


def tokens(n, t):
    return (torch.randint(VOCABULARY, (n, t)),)


def labelled(data):
    return lambda n, t: (*data(n, t), torch.randint(D, (n, t)))


def ragged(n, t):
    return torch.randn(n, t, D), torch.randint(1, t + 1, (n,))


def score(output, dim=0):
    """A loss for each sample, whose gradient is nowhere zero."""
    rows = output.movedim(dim, 0)
    return (rows.reshape(len(rows), rows.shape[1:].numel()) + 0.3).sin().sum(1)


def score_output(model, *inputs):
    return score(model(*inputs))


@dataclass
class Case:
    """A model and its use.

    Attributes:
        terms: Runs the model, and returns each sample's part of the objective.
        objective: What is backpropagated with bpext, if that is not the sum of `terms`.
        slow: The model may draw a `SlowPathWarning`.
    """

    build: Callable
    data: Callable = sequences
    terms: Callable = score_output
    objective: Callable | None = None
    extend: Callable = bpext.extend
    slow: bool = False


def first_order():
    return bpext.backpack(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance())


def compare(case, samples=WIDTH, length=WIDTH, dtype=torch.float64, precision=None, device="cpu"):
    """Assert that `.grad` and all first-order results of a case equal the reference's."""
    torch.manual_seed(0)
    model, inputs = case.build(), case.data(samples, length)
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    plain, model = reference.double_copy(model), copy.deepcopy(model).to(dtype)
    case.extend(model)
    compare_step(case, model, plain, inputs, dtype, precision)
    return model


def compare_step(case, model, plain, inputs, dtype=torch.float64, precision=None):
    def run(function, module, dtype):
        torch.manual_seed(1)
        return function(module, *(x.to(dtype) if x.is_floating_point() else x for x in inputs))

    gradients = reference.gradients_of_terms(plain, run(case.terms, plain, torch.float64))
    model.zero_grad()
    loss = run(case.objective or case.terms, model, dtype).sum()
    with warnings.catch_warnings(), first_order():
        if case.slow:
            warnings.simplefilter("ignore", bpext.SlowPathWarning)
        loss.backward()
    reference.assert_first_order(model, gradients, precision=precision)
    totals = {name: g.sum(0) for name, g in gradients.items()}
    reference.assert_results(model, {"grad": totals}, precision)


CASES: dict[str, Case] = {}


def case(
    data=sequences, terms=score_output, objective=None, extend=bpext.extend, slow=False, **parts
):
    """Register a forward function. `parts` make its layers; `a` and `b` are always Linear."""

    def register(function):
        def build():
            made = {name: make() for name, make in parts.items()}
            return Net(function, a=linear(), b=linear(), **made)

        assert function.__name__ not in CASES
        CASES[function.__name__] = Case(build, data, terms, objective, extend, slow)
        return function

    return register


# Parameters outside stock layers


@case(shift=lambda: bare(D))
def bias_added_in_place(m, x):
    h = m.a(x)
    h += m.shift
    return m.b(h.relu_())


@case(rate=lambda: bare(2), gain=lambda: bare())
def rate_through_softplus(m, x):
    heads = m.a(x).unflatten(-1, (2, -1)) * (-F.softplus(m.rate)[:, None]).exp()
    return m.b(heads.flatten(-2)) / m.gain.exp()


@case(token=lambda: bare(1, 1, D), places=lambda: bare(1, 9, D))
def class_token(m, x):
    h = torch.cat([m.token.expand(len(x), -1, -1), x], 1)
    return m.b(m.a(h + m.places[:, : h.shape[1]]).tanh().cumsum(1)[:, -1])


@case(token=lambda: bare(1, 1, D))
def repeated_token(m, x):
    return m.b(torch.cat([m.token.repeat(len(x), 1, 1), m.a(x)], 1).softmax(1))


@case(token=lambda: bare(D))
def mask_token_written_in_place(m, x):
    h = m.a(x)
    h[x[..., 0] > 0] = m.token
    h[:, 0] = m.token * 2
    return m.b(h)


@case(token=lambda: bare(D))
def mask_token_by_where(m, x):
    return m.b(torch.where(x[..., :1] > 0, m.token, m.a(x)))


@case(images, mix=lambda: bare(D, D, 5))
def kernel_from_dictionary(m, x):
    atoms = torch.arange(45.0, dtype=x.dtype).cos().view(5, 3, 3)
    return F.conv2d(x, torch.einsum("oik,khw->oihw", m.mix, atoms), padding=1)


@case(
    normed=lambda: parametrizations.weight_norm(linear()),
    spectral=lambda: parametrizations.spectral_norm(linear()).eval(),
    orthogonal=lambda: parametrizations.orthogonal(linear()),
)
def parametrized(m, x):
    return m.orthogonal(m.spectral(m.normed(x).tanh()).tanh())


@case(down=lambda: bare(2, D), up=lambda: bare(D, 2))
def low_rank_update(m, x):
    merged = F.linear(x, m.a.weight + m.up @ m.down, m.a.bias)
    return merged.tanh() @ m.down.T @ m.up.T


@case(w=lambda: bare(D, D), v=lambda: bare(D), heads=lambda: bare(2, 2, 3))
def functional_products(m, x):
    h = torch.einsum("ntd,ed->nte", x, m.w).tanh()
    h = h * (h @ m.v)[..., None] + (m.w @ x.mT).mT
    return torch.einsum("nthi,hio->ntho", h.unflatten(-1, (2, 2)), m.heads)


@case(vectors, centres=lambda: bare(D, D), slow=True)
def distances_to_prototypes(m, x):
    h = m.a(x)
    cosine = F.cosine_similarity(h[:, None], m.centres[None], dim=-1)
    return torch.cdist(h, m.centres) + cosine + (h[:, None] - m.centres).square().sum(-1)


@case(filter=lambda: bare(D, 2), slow=True)
def spectral_filter(m, x):
    spectrum = torch.fft.fft(m.a(x), dim=1) * torch.view_as_complex(m.filter)
    return m.b(torch.fft.ifft(spectrum, dim=1).real)


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight.tanh(), self.bias)


@case(layer=lambda: Doubled(D, D))
def subclass_of_linear(m, x):
    return m.b(m.layer(x))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.factor = factor
        return factor * x @ weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad = grad * ctx.factor
        return None, grad @ weight.T, x.flatten(0, -2).T @ grad.flatten(0, -2)


@case(w=lambda: bare(D, D), slow=True)
def custom_function(m, x):
    return m.b(Scale.apply(3, m.a(x), m.w).tanh())


@case(layer=lambda: nn.Bilinear(D, D, 3))
def bilinear(m, x):
    return m.layer(m.a(x), m.b(x).tanh())


@case(tokens, table=lambda: nn.Embedding(VOCABULARY, D), places=lambda: nn.Embedding(9, D))
def tied_embedding_with_positions(m, x):
    h = m.table(x) + m.places(torch.arange(x.shape[1]))
    return m.a(h).tanh() @ m.table.weight.T


@case(places=lambda: nn.Embedding(9, D))
def positions_through_layers(m, x):
    return m.b(x + m.a(m.places(torch.arange(x.shape[1]))).tanh())


@case(table=lambda: bare(17, 2))
def relative_position_bias(m, x):
    places = torch.arange(x.shape[1])
    bias = m.table[places[:, None] - places].permute(2, 0, 1)
    q = m.a(x).unflatten(-1, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q, attn_mask=bias)


def _add_bag(name, weighted=False, **options):
    def forward(m, x):
        flat, weights = x.flatten(), None
        offsets = (torch.arange(len(x)) * x.shape[1] - torch.arange(len(x)) % 2).clamp(min=0)
        if options.get("include_last_offset"):
            offsets = F.pad(offsets, (0, 1), value=len(flat))
        if weighted:
            weights = m.weights[flat]
        # On a matrix, older versions of torch heed `include_last_offset` and drop the last bag.
        closed = flat, torch.arange(0, len(flat) + 1, x.shape[1])
        rows = m.bag(*closed) if options.get("include_last_offset") else m.bag(x)
        return m.a(m.bag(flat, offsets, weights)) + rows

    forward.__name__ = f"bag_{name}"
    slow = weighted or options["mode"] == "max"
    parts = {"bag": lambda: nn.EmbeddingBag(VOCABULARY, D, **options)}
    case(tokens, slow=slow, weights=lambda: bare(VOCABULARY), **parts)(forward)


_add_bag("sum", mode="sum")
_add_bag("mean", mode="mean", padding_idx=1)
_add_bag("max", mode="max")
_add_bag("closed", mode="mean", include_last_offset=True)
_add_bag("weighted", weighted=True, mode="sum")


# Attention and recurrence


@case(attention=lambda: nn.MultiheadAttention(D, 2, batch_first=True))
def self_attention(m, x):
    h = m.a(x)
    return m.attention(h, h, h, need_weights=False)[0]


@case(attention=lambda: nn.MultiheadAttention(D, 2, add_bias_kv=True, add_zero_attn=True))
def cross_attention(m, x):
    query, memory = m.a(x).transpose(0, 1), m.b(x[:, 1:]).transpose(0, 1)
    output, weights = m.attention(query, memory, memory)
    return output.transpose(0, 1) + weights[..., :1]


@case(attention=lambda: nn.MultiheadAttention(D, 2, kdim=2, vdim=3), query=lambda: bare(D, 1, D))
def learned_queries(m, x):
    h = x.transpose(0, 1)
    return m.attention(m.query.expand(-1, len(x), -1), h[..., :2], h[..., 1:])[0].transpose(0, 1)


@case(
    terms=lambda m, x: score(m(x.transpose(0, 1)), 1),
    extend=lambda m: bpext.extend(m, batch_dim=1),
    core=lambda: nn.Transformer(D, 2, 1, 1, 6, dropout=0),
)
def sequence_first_transformer(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype)
    return m.core(x, m.a(x), tgt_mask=mask)


def _add_recurrent(name, kind, use="output", start=False, packed=False, **options):
    def forward(m, x, lengths):
        h, state = m.a(x), None
        if start:
            layers = m.core.num_layers * (1 + m.core.bidirectional)
            state = m.b(x[:, 0]).expand(layers, -1, -1).contiguous()
            state = (state, m.cell.expand_as(state).contiguous()) if kind is nn.LSTM else state
        if packed:
            h = rnn.pack_padded_sequence(h, lengths.cpu(), batch_first=True, enforce_sorted=False)
        elif not m.core.batch_first:
            h = h.transpose(0, 1)
        output, state = m.core(h, state)
        if packed:
            output = rnn.pad_packed_sequence(output, batch_first=True)[0]
        elif not m.core.batch_first:
            output = output.transpose(0, 1)
        hidden, cell = state if kind is nn.LSTM else (state, state)
        parts = {"output": output, "hidden": hidden[-1], "cell": cell.transpose(0, 1)}
        return torch.cat([parts[key].flatten(1) for key in use.split()], 1)

    forward.__name__ = name
    case(ragged, core=lambda: kind(D, D, **options), cell=lambda: bare(D))(forward)


_add_recurrent("lstm", nn.LSTM, batch_first=True)
_add_recurrent("lstm_without_bias", nn.LSTM, bias=False)
_add_recurrent("lstm_deep", nn.LSTM, "output hidden cell", num_layers=2, bidirectional=True)
_add_recurrent("lstm_projected", nn.LSTM, proj_size=2)
_add_recurrent("lstm_with_state", nn.LSTM, start=True, bidirectional=True)
_add_recurrent("lstm_last_hidden", nn.LSTM, "hidden", num_layers=2)
_add_recurrent("lstm_last_cell", nn.LSTM, "cell", bidirectional=True)
_add_recurrent("lstm_packed", nn.LSTM, "output hidden", True, True, bidirectional=True)
_add_recurrent("gru", nn.GRU, "output hidden", start=True, num_layers=2, bidirectional=True)
_add_recurrent("gru_packed", nn.GRU, "hidden", packed=True)
_add_recurrent("rnn_relu", nn.RNN, nonlinearity="relu", batch_first=True)


@case(lstm=lambda: nn.LSTMCell(D, D), gru=lambda: nn.GRUCell(D, D), rnn=lambda: nn.RNNCell(D, D))
def cells(m, x):
    state = other = None
    for step in x.unbind(1):
        state = m.lstm(step, state)
        other = m.gru(m.rnn(state[0], other), other)
    return other


# Where the samples lie


@case()
def folded_into_rows(m, x):
    rows = m.a(x.transpose(0, 1).reshape(-1, D)).tanh()
    return m.b(rows.view(x.shape[1], -1, D).transpose(0, 1).flatten(0, 1)).view(x.shape)


@case()
def stacked_views(m, x):
    first, second = m.a(torch.cat([x, x.flip(1)])).tanh().chunk(2)
    return m.b(first * second)


@case()
def sorted_batch(m, x):
    order = x[:, 0, 0].argsort()
    return m.b(m.a(x)[order].tanh())[order.argsort()]


@case(experts=lambda: nn.ModuleList(linear() for _ in range(D)))
def routed_tokens(m, x):
    rows = m.b(x).flatten(0, 1)
    weights, chosen = m.a(rows).softmax(-1).topk(2)
    output = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        row, rank = torch.where(chosen == number)
        output.index_add_(0, row, expert(rows[row]) * weights[row, rank, None])
    return output.view(x.shape)


@case()
def routed_by_mask(m, x):
    h, chosen = m.a(x), x[..., 0] > 0
    output = h.clone()
    output[chosen] = m.b(h[chosen].tanh())
    return output


@case()
def loop_over_batch(m, x):
    return torch.stack([m.b(sample.tanh()) for sample in m.a(x)])


@case(ragged, gain=lambda: bare(D))
def loop_over_ragged_batch(m, x, lengths):
    rows = [m.b(m.a(x[n, :length]).mean(0) * m.gain)[None] for n, length in enumerate(lengths)]
    return torch.cat(rows)


@case(vectors)
def loop_that_fills_a_buffer(m, x):
    h, output = m.a(x), torch.zeros_like(x)
    for n in range(len(x)):
        output[n] = m.b(h[n])
    return output


@case()
def micro_batches(m, x):
    return torch.cat([m.b(part.tanh()) for part in m.a(x).split(3)])


@case(gain=lambda: bare(2))
def in_place_on_views(m, x):
    h = m.a(x).clone()
    h[..., :2].mul_(m.gain)
    h.transpose(1, 2)[:, 2:].clamp_(min=0)
    h = h + 0
    h[:, 0] += m.b(x[:, 1])
    return h


@case(vectors, slow=True)
def centred_over_batch(m, x):
    h = m.a(x)
    return m.b(h - h.mean(0) / 2)


@case(vectors, slow=True)
def attention_across_samples(m, x):
    h = m.a(x)
    return m.b((h @ h.T).softmax(-1) @ h)


@case(vectors, slow=True)
def mixup(m, x):
    h = m.a(x)
    return m.b(0.7 * h + 0.3 * h.roll(1, 0))


@case(vectors, slow=True)
def contrastive(m, x):
    return m.a(x) @ m.b(x.cos()).T


@case(vectors, slow=True)
def running_sum_over_batch(m, x):
    return m.b(m.a(x).cumsum(0))


@case(vectors, slow=True)
def triangle_over_batch(m, x):
    return m.b(m.a(x).tril().flip(0))


@case(norm=lambda: nn.InstanceNorm1d(D, affine=True), group=lambda: nn.GroupNorm(2, D))
def norms_on_transposed_input(m, x):
    return m.group(m.norm(m.a(x).mT).tanh())


# Checkpointing


@case(norm=lambda: nn.LayerNorm(D), gain=lambda: bare(D))
def checkpointed(m, x):
    def block(h):
        return m.norm(m.a(h).tanh() * m.gain.exp()).sort(-1).values

    return m.b(checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False))


@case(w=lambda: bare(D, D), slow=True)
def checkpointed_twice_over(m, x):
    def inner(h):
        return Scale.apply(2, m.a(h).sin(), m.w).cummax(1).values

    def outer(h):
        return m.b(checkpoint(inner, m.b(h), use_reentrant=False).tanh())

    return checkpoint(outer, x, use_reentrant=False)


# What goes in and what comes out


@dataclass
class Result:
    extra: None
    logits: torch.Tensor


@case(terms=lambda m, x: score(m(scale=2, x=x).logits))
def keywords_in_dataclass_out(m, scale, x):
    return Result(None, m.b(m.a(x * scale).tanh()))


@case(terms=lambda m, x: sum(map(score, m({"x": x}).values())))
def dict_in_two_heads_out(m, batch):
    h = m.a(batch["x"]).tanh()
    return {"first": m.b(h), "second": h.square().sum(1)}


@case(terms=lambda m, x: score(m(x).logits))
def plain_object_out(m, x):
    return SimpleNamespace(logits=m.b(m.a(x).tanh()))


@case(terms=lambda m, x: sum(map(score, m(x))))
def features_beside_logits(m, x):
    h = m.a(x).tanh()
    return h, m.b(h)


@case(
    terms=lambda m, x: score(m(x)[0]) + score(m(x)[1][0], 1),
    core=lambda: nn.LSTM(D, D, D, batch_first=True),
)
def state_beside_output(m, x):
    return m.core(m.a(x))


@case(terms=lambda m, x: score(m(x)[1], 1), core=lambda: nn.GRU(D, D, D, batch_first=True))
def only_the_state_is_used(m, x):
    return m.core(x)


@case(terms=lambda m, x: score(m(x)) * score(m(x.cos())))
def called_twice(m, x):
    return m.b(m.a(x).tanh())


@case(terms=lambda m, x: score(m(m(x))))
def fed_its_own_output(m, x):
    return m.b(m.a(x).tanh())


@case(terms=lambda m, x: score(m.forward(x)))
def forward_called_directly(m, x):
    return m.b(m.a(x).tanh())


@case(terms=lambda m, x: score(m.b(m.a(x).tanh())))
def parts_called_directly(m, x):
    raise AssertionError


@case(terms=lambda m, x: score(m.b(m(x))))
def head_called_after_the_model(m, x):
    return m.a(x).tanh()


@case(terms=lambda m, x: score(m.forward(x)), places=lambda: nn.Embedding(9, D))
def forward_called_directly_with_positions(m, x):
    return m.b(m.a(x) + m.places(torch.arange(x.shape[1])))


@case(terms=lambda m, x: score(m.forward(x)))
def forward_called_directly_with_transposes(m, x):
    return m.b(m.a(x.transpose(0, 1)).tanh().mean(0))


def _token_losses(logits, y):
    return F.cross_entropy(logits.reshape(-1, D), y.flatten(), reduction="none").view(y.shape)


def _add_language_model(name, data, logits, **parts):
    """Register three ways for one model to hand over its logits, or the loss of them."""

    def terms(m, x, y):
        return _token_losses(logits(m, x), y).sum(1) / y.numel()

    def loss_only(m, x, y):
        return F.cross_entropy(logits(m, x).reshape(-1, D), y.flatten())

    def loss_and_logits(m, x, y):
        found = logits(m, x)
        return {"loss": F.cross_entropy(found.reshape(-1, D), y.flatten()), "logits": found}

    def folded(m, x, y):
        return logits(m, x).reshape(-1, D)

    objectives = {
        loss_only: lambda m, x, y: m(x, y),
        loss_and_logits: lambda m, x, y: m(x, y)["loss"],
        folded: lambda m, x, y: F.cross_entropy(m(x, y), y.flatten()),
    }
    for forward, objective in objectives.items():
        forward.__name__ = f"{name}_{forward.__name__}"
        case(labelled(data), terms, objective, **parts)(forward)


def _table():
    return nn.Embedding(VOCABULARY, D)


_add_language_model("features", sequences, lambda m, x: m.b(m.a(x).tanh()))
_add_language_model("scaled_features", sequences, lambda m, x: m.b(m.a(x * 2 - 1).cumsum(1)))
_add_language_model(
    "tokens",
    tokens,
    lambda m, x: m.b((m.table(x) + m.places(torch.arange(x.shape[1]))).cumsum(1).tanh()),
    table=_table,
    places=lambda: nn.Embedding(9, D),
)
_add_language_model(
    "shifted_tokens",
    tokens,
    lambda m, x: m.b(m.core(m.table(x.roll(1, 1)))[0]),
    table=_table,
    core=lambda: nn.LSTM(D, D, batch_first=True),
)
_add_language_model(
    "time_major_tokens",
    tokens,
    lambda m, x: m.b(m.core(m.table(x.T))[0]).transpose(0, 1),
    table=_table,
    core=lambda: nn.GRU(D, D),
)
_add_language_model(
    "copied_time_major_tokens",
    tokens,
    lambda m, x: m.b(m.core(m.table(x.T.contiguous()))[0]).transpose(0, 1),
    table=_table,
    core=lambda: nn.GRU(D, D),
)


def _reconstruction_terms(m, x):
    code = m.a(x)
    return ((m.b(code.tanh()) - x).square().sum((1, 2)) + code.square().sum((1, 2))) / x.numel()


@case(terms=_reconstruction_terms, objective=lambda m, x: m(x))
def two_losses_inside(m, x):
    code = m.a(x)
    return F.mse_loss(m.b(code.tanh()), x) + code.square().mean()


def _masked_terms(m, x, lengths):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return (m.b(m.a(x).tanh()).square().sum(-1) * mask).sum(1)


@case(ragged, _masked_terms, lambda m, *inputs: m(*inputs))
def loss_on_selected_rows(m, x, lengths):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return m.b(m.a(x).tanh()[mask]).square().sum()


@case(ragged, _masked_terms, lambda m, *inputs: m(*inputs).square())
def selected_rows_out(m, x, lengths):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return m.b(m.a(x).tanh()[mask])


@case(ragged, _masked_terms, lambda m, *inputs: m(*inputs))
def loss_summed_in_a_loop(m, x, lengths):
    h = m.a(x).tanh()
    return sum(m.b(h[n, :length]).square().sum() for n, length in enumerate(lengths))


def _with_hidden(use_output, dim=0):
    def terms(m, x):
        seen = []
        with m.a.register_forward_hook(lambda module, args, output: seen.append(output)):
            output = m(x)
        return score(seen[0] * 2, dim) + (score(output) if use_output else 0)

    return terms


@case(terms=_with_hidden(True))
def hidden_loss(m, x):
    return m.b(m.a(x).tanh())


@case(terms=_with_hidden(False))
def hidden_loss_alone(m, x):
    return m.b(m.a(x).tanh())


@case(terms=_with_hidden(True, 1))
def hidden_loss_time_major(m, x):
    return m.b(m.a(x.transpose(0, 1)).tanh()).transpose(0, 1)


@case(terms=_with_hidden(False, 1))
def hidden_loss_alone_time_major(m, x):
    return m.b(m.a(x.transpose(0, 1)).tanh()).transpose(0, 1)


@case(terms=_with_hidden(True))
def hidden_loss_on_a_side_branch(m, x):
    m.a(m.b(x).tanh())
    return m.b(x)


@case(terms=_with_hidden(True), slow=True)
def hidden_loss_before_mixing(m, x):
    h = m.a(x)
    return m.b(h - h.mean(0) / 2)


@case(terms=_with_hidden(True))
def hidden_loss_before_selection(m, x):
    h = m.a(x)
    return m.b(h[torch.arange(len(x)), x[..., 0].argmax(1)])


# Shapes that mislead


@case(vectors, lambda m, x: score(m(x.expand(3, -1, -1))))
def time_major_in_batch_major_out(m, x):
    return m.b(m.a(x).tanh()).transpose(0, 1)


@case(terms=lambda m, x: score(m(x.transpose(0, 1))), core=lambda: nn.GRU(D, D))
def time_major_in_last_step_out(m, x):
    return m.b(m.core(m.a(x))[0][-1])


@case(terms=lambda m, x: score(m(torch.arange(x.shape[1]), x)), places=lambda: nn.Embedding(9, D))
def positions_come_first(m, places, x):
    return m.b(m.a(x) + m.places(places))


@case(
    terms=lambda m, x: score(m(x.transpose(0, 1)).view(x.shape[1], len(x), -1), 1),
    extend=lambda m: bpext.extend(m, batch_dim=1),
    core=lambda: nn.GRU(D, D),
)
def time_major_folded(m, x):
    return m.b(m.core(m.a(x))[0]).flatten(0, 1)


@case(vectors, lambda m, x: score(m(x.T), 1), extend=lambda m: bpext.extend(m, batch_dim=1))
def samples_in_columns(m, x):
    return m.b.weight @ (m.a.weight @ x + m.a.bias[:, None]).tanh()


@case(terms=lambda m, x: score(m(x).view(len(x), -1)), w=lambda: bare(D, D), slow=True)
def folded_after_custom_function(m, x):
    return m.b(Scale.apply(2, m.a(x), m.w)).flatten(0, 1)


def _squares(m, x):
    return m.b(m.a(x).tanh()).square().sum((1, 2))


@case(terms=_squares, objective=lambda m, x: m(x))
def loss_with_an_axis(m, x):
    return torch.zeros(1, dtype=x.dtype) + _squares(m, x).sum()


@case(terms=lambda m, x: 5 * _squares(m, x), objective=lambda m, x: m(x))
def stacked_losses(m, x):
    return torch.stack([_squares(m, x).sum() for _ in range(5)])


@case(terms=_squares, objective=lambda m, x: m(x))
def loss_of_a_loop_over_the_input(m, x):
    return sum(m.b(m.a(sample).tanh()).square().sum() for sample in x)


@case(terms=_squares, objective=lambda m, x: m(x))
def loss_of_micro_batches(m, x):
    return sum(_squares(m, part).sum() for part in x.split(2))


@case(terms=lambda m, x: _squares(m, x * 2), objective=lambda m, x: m(x))
def stated_samples(m, x):
    return bpext.mark_samples(m.b(m.a(x.transpose(0, 1) * 2).tanh()), 1).square().sum()


@case(terms=lambda m, x: score(m(x)[1]), log_scale=lambda: bare(D))
def parameter_returned_first(m, x):
    return m.log_scale.exp(), m.b(m.a(x).tanh())


@case(core=lambda: nn.LSTM(D, D, batch_first=True))
def loop_over_batch_with_lstm(m, x):
    return torch.cat([m.core(row)[0][:, -1] for row in m.a(x).split(1)])


@case(vectors, conv=lambda: nn.Conv1d(1, 2, 2), slow=True)
def derivative_inside_the_model(m, x):
    x = x.detach().requires_grad_()
    energy = m.conv(m.b(m.a(x).tanh()).sin()[:, None]).square().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0]


@case(images, kernels=lambda: linear(D, D * 9), slow=True)
def kernel_for_each_sample(m, x):
    kernels = m.kernels(x.mean((2, 3))).view(-1, 1, 3, 3)
    h = m.a(x.movedim(1, -1)).movedim(-1, 1).reshape(1, -1, *x.shape[2:])
    return F.conv2d(h, kernels, padding=1, groups=len(kernels)).view(x.shape)


@case(
    images,
    down=lambda: nn.Conv2d(D, 2, 3, 2, 1),
    up=lambda: nn.ConvTranspose2d(2, D, 2, 2),
    norm=lambda: nn.GroupNorm(2, 2 * D),
)
def encoder_decoder_with_skip(m, x):
    h = F.interpolate(m.up(F.silu(m.down(x), inplace=True)), x.shape[2:], mode="bilinear")
    return m.norm(torch.cat([x, h], 1))


@case(ragged)
def graphs_in_one_node_list(m, x, lengths):
    graph = torch.repeat_interleave(lengths)
    nodes = m.a(x[torch.arange(x.shape[1]) < lengths[:, None]]).tanh()
    source, target = (graph[:, None] == graph).nonzero().T
    nodes = m.b(nodes.index_add(0, target, nodes[source]))
    return nodes.new_zeros(len(x), D).index_add(0, graph, nodes)


def _extend_parts(m):
    bpext.extend(m.a)
    bpext.extend(m.b)


@case(extend=_extend_parts)
def only_parts_extended(m, x):
    return m.b(m.a(x).tanh().cumsum(1))


@case(extend=_extend_parts)
def only_parts_extended_with_fold(m, x):
    return m.b(m.a(x.flatten(0, 1)).view(x.shape).tanh())


@case(extend=lambda m: [bpext.extend(part) for part in m.children()], places=lambda: linear(1, D))
def only_parts_extended_with_positions(m, x):
    steps = torch.arange(x.shape[1], dtype=x.dtype)[:, None]
    return m.b(m.a(x) + m.places(steps).sin())


def _usage_terms(m, x):
    return score(m(x)[0]) + m.a(x).softmax(-1)[..., 0].sum(1)


@case(terms=_usage_terms, objective=lambda m, x: score(m(x)[0]).sum() + m(x)[1][0])
def batch_statistic_beside_logits(m, x):
    h = m.a(x)
    return m.b(h), h.softmax(-1).sum((0, 1))


@case(terms=lambda m, x: score(m(x).div_(2).tanh_()))
def output_changed_in_place(m, x):
    return m.b(m.a(x).relu_())


@case(vectors, slow=True)
def sparse_adjacency(m, x):
    adjacency = (torch.eye(len(x)) + torch.eye(len(x)).roll(1, 0)).to(x.dtype).to_sparse()
    return m.b(torch.sparse.mm(adjacency, adjacency @ m.a(x)))


@case(terms=lambda m, x: score(m(x)[1]))
def later_output_in_an_order_of_its_own(m, x):
    h = m.a(x).flip(0)
    return m.b(h), h * 2


def _state_and_output_terms(m, x):
    state, output = m(x)
    return score(state, 1) + score(output)


@case(terms=_state_and_output_terms, core=lambda: nn.GRU(D, D, D, batch_first=True))
def state_before_output(m, x):
    return m.core(x)[::-1]


@case(tokens, lambda m, x: score(m(m.a.weight.new_ones(1, D), x)), table=_table)
def one_condition_comes_first(m, condition, x):
    return m.b(m.table(x) + m.a(condition))
