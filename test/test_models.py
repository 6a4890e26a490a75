"""Whole models, unmodified, against one backward pass for each sample."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from test import reference, zoo
from test.zoo import CASES, VOCABULARY, Case, D, Net, linear, score


@pytest.mark.parametrize(("samples", "length"), [(D, D), (1, 3), (2, 2), (3, 5)])
@pytest.mark.parametrize("name", CASES)
def test_matches_loop(name, samples, length):
    zoo.compare(CASES[name], samples, length)


@pytest.mark.parametrize(
    "name",
    [
        "cross_attention",
        "custom_function",
        "lstm_packed",
        "routed_tokens",
        "sorted_batch",
        "tokens_loss_only",
        "bag_mean",
    ],
)
def test_more_samples_than_bits_in_a_word(name):
    zoo.compare(CASES[name], samples=70, length=2)


@pytest.mark.parametrize("samples", [1, D])
@pytest.mark.parametrize(
    "name",
    [n for n in CASES if any(word in n for word in ("lstm", "state", "shifted", "attention"))],
)
def test_fused_float32_kernels(name, samples):
    zoo.compare(CASES[name], samples, dtype=torch.float32)


@pytest.mark.parametrize("name", ["sorted_batch", "routed_tokens", "lstm_packed", "tokens_folded"])
def test_order_batch_size_and_length_change_between_steps(name):
    torch.manual_seed(0)
    plain = CASES[name].build().double()
    model = bpext.extend(copy.deepcopy(plain))
    for size in [(4, 4), (4, 4), (1, 4), (4, 1), (2, 4), (4, 2)]:
        zoo.compare_step(CASES[name], model, plain, CASES[name].data(*size))


MIXING = {"centred_over_batch", "attention_across_samples", "mixup", "contrastive"}
MIXING |= {"running_sum_over_batch", "triangle_over_batch", "sparse_adjacency"}
PLAIN = [
    name
    for name, case in CASES.items()
    if case.terms is zoo.score_output and case.extend is bpext.extend and name not in MIXING
]


def _hiding_the_samples(name, fold, prepare):
    """A case whose model returns only its loss, or folded rows."""
    case = CASES[name]

    def terms(m, x, *rest):
        return score(m.core(prepare(x), *rest))

    def forward(m, x, *rest):
        return m.core(prepare(x), *rest).reshape(-1, 1) if fold else terms(m, x, *rest).sum()

    def objective(m, *inputs):
        return score(m(*inputs)) if fold else m(*inputs)

    return Case(lambda: Net(forward, core=case.build()), case.data, terms, objective, slow=True)


@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("name", [name for name in PLAIN if name != "graphs_in_one_node_list"])
def test_samples_are_followed_from_the_input(name, fold):
    zoo.compare(_hiding_the_samples(name, fold, lambda x: x), 3, 5)


@pytest.mark.parametrize(("samples", "length"), [(D, D), (2, 4)])
@pytest.mark.parametrize("fold", [False, True])
@pytest.mark.parametrize("name", PLAIN)
def test_samples_in_a_copy_of_the_input_are_right_or_refused(name, fold, samples, length):
    try:
        zoo.compare(_hiding_the_samples(name, fold, torch.clone), samples, length)
    except bpext.SampleLayoutError as error:
        assert "mark_samples" in str(error)


def test_matrix_over_samples_that_starts_as_the_identity():
    def forward(m, x, mixing):
        return m.b(mixing @ m.a(x))

    plain = Net(forward, a=linear(), b=linear()).double()
    model, case = bpext.extend(copy.deepcopy(plain)), Case(None, slow=True)
    for mixing in (torch.eye(D), torch.rand(D, D)):
        zoo.compare_step(case, model, plain, (torch.randn(D, D), mixing))


@pytest.mark.parametrize("part", ["a", "b"])
def test_one_extended_submodule_gets_results_and_the_rest_none(part):
    plain = Net(lambda m, x: m.b(m.a(x).tanh()), a=linear(), b=linear()).double()
    model, x = copy.deepcopy(plain), torch.randn(D, D, D).double()
    bpext.extend(getattr(model, part))
    with zoo.first_order():
        score(model(x)).sum().backward()
    expected = reference.gradients_of_terms(plain, score(plain(x)))
    reference.assert_first_order(model, {n: g for n, g in expected.items() if n.startswith(part)})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_packed_sequence_in_and_out(dtype):
    def terms(model, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        output, (hidden, _) = model(packed)
        return score(nn.utils.rnn.pad_packed_sequence(output, True)[0]) + score(hidden, 1)

    zoo.compare(Case(lambda: nn.LSTM(D, D, 2, bidirectional=True), zoo.ragged, terms), dtype=dtype)


def test_dropout_masks_are_those_of_the_forward_pass():
    zoo.compare(Case(lambda: nn.TransformerEncoderLayer(D, 2, 6, dropout=0.3, batch_first=True)))


TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
#: The configuration, and whether the model predicts the next token.
LANGUAGE_MODELS = {
    "GPT2LMHeadModel": ({"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}, True),
    "BertForMaskedLM": (TINY, False),
    "LlamaForCausalLM": (TINY | {"num_key_value_heads": 1}, True),
    "MixtralForCausalLM": (
        TINY
        | {"num_key_value_heads": 1, "num_local_experts": 4, "experts_implementation": "eager"},
        True,
    ),
    "T5ForConditionalGeneration": (
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
        False,
    ),
}


@pytest.mark.parametrize(("samples", "length"), [(D, D), (2, 5)])
@pytest.mark.parametrize("loss_only", [False, True])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_model_with_labels(name, loss_only, samples, length):
    kind = getattr(pytest.importorskip("transformers"), name)
    options, shifts = LANGUAGE_MODELS[name]

    def forward(m, x):
        output = m.core(input_ids=x, labels=x, attention_mask=torch.ones_like(x))
        return output.loss if loss_only else output

    def build():
        return Net(forward, core=kind(kind.config_class(vocab_size=VOCABULARY, **options)).eval())

    def terms(m, x):
        logits = m.core(input_ids=x, labels=x).logits
        logits, x = (logits[:, :-1], x[:, 1:]) if shifts else (logits, x)
        return F.cross_entropy(logits.mT, x, reduction="none").sum(1) / x.numel()

    case = Case(build, zoo.tokens, terms, lambda m, x: m(x) if loss_only else m(x).loss)
    # These models drop to float32 for their norms and their loss.
    zoo.compare(case, samples, length, precision=torch.float32)


def _pictures(size):
    return lambda n, t: (torch.randn(n, 3, size, size),)


def _score_logits(model, x):
    return score(model(x).logits)


def test_vision_transformer():
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(image_size=8, patch_size=4, **TINY)
    model = transformers.ViTForImageClassification
    zoo.compare(Case(lambda: model(config), _pictures(8), _score_logits), samples=5)


def test_shifted_windows():
    swin = pytest.importorskip("timm").models.SwinTransformer
    options = {"embed_dim": 4, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
    zoo.compare(Case(lambda: swin(16, 2, num_classes=3, **options), _pictures(16)))


def test_low_rank_adapters_in_a_checkpointed_model():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def build():
        base = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=VOCABULARY, **TINY)
        )
        base.gradient_checkpointing_enable({"use_reentrant": False})
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, config).train()

    zoo.compare(Case(build, zoo.tokens, _score_logits), precision=torch.float32)
