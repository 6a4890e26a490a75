"""Models and batches as people bring them, against each sample's own backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext.extensions import BatchL2Grad, ClippedGrad
from test.operators.dense import close

IDS = torch.tensor([[3, 4, 5, 6], [7, 6, 4, 4], [5, 3, 7, 6]])
SIZES = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def bert(transformers, head, **options):
    config = transformers.BertConfig(**SIZES, num_attention_heads=1, **options)
    return getattr(transformers, "BertFor" + head)(config).double().eval()


def batches_of(labels):
    """The last batch has one sample."""
    return [{"input_ids": x, "labels": y} for x, y in zip(IDS.split(2), labels.split(2))]


def own_dots(model, labels):
    trained, rows = [p for p in model.parameters() if p.requires_grad], []
    for x, y in zip(IDS.split(1), labels.split(1)):
        grads = torch.autograd.grad(model(input_ids=x, labels=y).loss, trained)
        rows.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(rows) @ torch.stack(rows).T


@pytest.mark.filterwarnings("ignore::bpext.CoupledLossWarning")
@pytest.mark.parametrize(
    "loss, y", [(F.cross_entropy, torch.zeros(9).long()), (F.mse_loss, torch.zeros(9, 3))]
)
def test_a_list_of_samples_is_refused(loss, y):
    with pytest.raises(bpext.UsageError, match="like one sample"):
        bpext.accumulate(nn.Linear(4, 3), loss, list(zip(torch.randn(9, 4), y)), BatchL2Grad())


def test_what_a_language_model_cannot_take_is_named(transformers):
    model = bert(transformers, "MaskedLM")
    for rows, cause in (IDS, "like one sample"), (IDS.tolist(), "must be a tensor"):
        with pytest.raises(bpext.UsageError, match=cause):
            bpext.accumulate(model, None, [{"input_ids": x, "labels": x} for x in rows])
    with pytest.raises(bpext.UsageError, match="default options"):
        bpext.accumulate(model, nn.CrossEntropyLoss(reduction="sum"), batches_of(IDS))


def test_adapters_without_a_task_type_and_labels_among_the_inputs(transformers):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=1, init_lora_weights=False)
    model = peft.get_peft_model(bert(transformers, "MaskedLM"), adapters).eval()
    pairs = [(batch, batch["labels"]) for batch in batches_of(IDS)]
    close(bpext.influence(model, None, pairs, pairs, "dot"), own_dots(model, IDS))


def test_a_decoder_reads_the_labels_under_any_loss(transformers):
    """Without them, BART decodes its inputs."""
    parts = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {f"{side}_{x}": parts[x] for side in ("encoder", "decoder") for x in parts}
    config = transformers.BartConfig(vocab_size=8, d_model=4, **sizes)
    model, labels = transformers.BartForConditionalGeneration(config).double().eval(), IDS.flip(1)
    arguments = model, None, batches_of(labels), batches_of(labels), "dot"
    found = bpext.influence(*arguments, query_loss=lambda x, y: F.cross_entropy(x.logits.mT, y))
    close(found, own_dots(model, labels))


def test_an_unreduced_stock_query_loss_gets_the_logits(transformers):
    model, labels = bert(transformers, "SequenceClassification"), torch.tensor([0, 1, 1])
    arguments = model, None, batches_of(labels), batches_of(labels), "dot"
    found = bpext.influence(*arguments, query_loss=nn.CrossEntropyLoss(reduction="none"))
    close(found, own_dots(model, labels))


def test_curvature_of_a_regression_that_squeezes_a_batch_of_one(transformers):
    model = bert(transformers, "SequenceClassification", num_labels=1)
    operator = bpext.curvature_operator(model, None, batches_of(torch.ones(3).double()), "diag_ggn")
    parameters = list(model.parameters())
    rows = [torch.autograd.grad(model(x).logits.sum(), parameters) for x in IDS.split(1)]
    expected = sum(nn.utils.parameters_to_vector(row).square() for row in rows) * 2 / 3
    close(operator @ torch.ones_like(expected), expected)


class Wrapper(nn.Module):
    def __init__(self, model, change):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, **inputs):
        outputs = self.model(**inputs)
        outputs.loss = self.change(outputs.loss)
        return outputs


class Tagger(nn.Module):
    """Its own loss has class weights, and the samples along the second axis."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 8).double()

    def forward(self, input_ids, labels):
        logits, weight = self.table(input_ids), torch.arange(1.0, 9).double()
        loss = F.cross_entropy(logits.permute(1, 2, 0), labels.T, weight)
        return pytest.importorskip("transformers").modeling_outputs.MaskedLMOutput(loss, logits)


def electra(transformers):
    config = transformers.ElectraConfig(**SIZES, num_attention_heads=1, embedding_size=4)
    return transformers.ElectraForPreTraining(config).double().eval()


def speech(transformers, reduction):
    convolutions = {"conv_dim": [2], "conv_stride": [1], "conv_kernel": [2]}
    positions = {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1}
    config = transformers.Wav2Vec2Config(
        **SIZES, **convolutions, **positions, num_attention_heads=1, ctc_loss_reduction=reduction
    )
    return transformers.Wav2Vec2ForCTC(config).double().eval()


MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])
TOKENS = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.where(MASK > 0, -100)}
SOUNDS = {"input_values": torch.arange(27.0).double().view(3, 9).sin(), "labels": IDS[:, :2]}
ANSWERS = {"input_ids": IDS, "start_positions": MASK[:, 2], "end_positions": MASK[:, 1] + 2}
OWN_LOSSES = {
    "wrapped": (lambda t: Wrapper(bert(t, "MaskedLM"), lambda x: (x * 1.0).mean()), TOKENS, None),
    "picked tokens": (electra, TOKENS | {"labels": IDS % 2}, None),
    "class weights": (lambda t: Tagger(), {"input_ids": IDS, "labels": TOKENS["labels"]}, None),
    "two means": (lambda t: bert(t, "QuestionAnswering"), ANSWERS, None),
    "ignored sample": (
        lambda t: bert(t, "SequenceClassification"),
        {"input_ids": IDS, "labels": torch.tensor([1, -100, 0])},
        None,
    ),
    "mean of samples": (lambda t: speech(t, "mean"), SOUNDS, None),
    "stated sum": (lambda t: speech(t, "sum"), SOUNDS, "sum"),
}


def split(data, size):
    return [
        {key: x[start : start + size] for key, x in data.items()} for start in range(0, 3, size)
    ]


def gradient(model, batch):
    grads = torch.autograd.grad(model(**batch).loss, model.parameters(), materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads]).nan_to_num()


@pytest.mark.filterwarnings("ignore::bpext.SlowPathWarning")
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_an_own_loss_is_divided_as_its_graph_shows(transformers, name):
    build, data, normalizer = OWN_LOSSES[name]
    model, batches = build(transformers), split(data, 2)
    rows = torch.stack([gradient(model, one) for one in split(data, 1)])
    found = bpext.self_influence(model, None, batches, "dot", normalizer=normalizer)
    close(found, rows.square().sum(1), 1e-6)  # Some take the loss in float32.
    bpext.accumulate(model, None, batches, normalizer=normalizer)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    close(torch.cat([grad.flatten() for grad in grads]), gradient(model, data), 1e-6)


def test_clipping_counts_an_own_loss_ahead(transformers):
    model = bert(transformers, "MaskedLM")
    bpext.accumulate(model, None, split(TOKENS, 2), ClippedGrad(1e9))
    close(
        torch.cat([p.clipped_grad.flatten() for p in model.parameters()]), gradient(model, TOKENS)
    )


def test_an_own_loss_that_is_not_one_mean_is_refused(transformers):
    experts = {"num_local_experts": 2, "experts_implementation": "eager"}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**SIZES, **heads, **experts, output_router_logits=True)
    pretraining, sentences = bert(transformers, "PreTraining"), {"next_sentence_label": MASK[:, 2]}
    for model, data, cause in (
        (speech(transformers, "sum"), SOUNDS, "holds a sum"),
        (transformers.MixtralForCausalLM(config).eval(), TOKENS, "output_router_logits"),
        (Wrapper(bert(transformers, "MaskedLM"), lambda x: x * 6), TOKENS, "6 times a mean"),
        (pretraining, TOKENS | sentences, "different terms"),
    ):
        with pytest.raises(bpext.UsageError, match=cause):
            bpext.self_influence(model, None, split(data, 2))
    alone = split(TOKENS | sentences, 1)
    found = bpext.self_influence(pretraining, None, alone, "dot", normalizer="samples")
    close(found, torch.stack([gradient(pretraining, one) for one in alone]).square().sum(1))


def test_a_label_key_and_queries_without_labels(transformers):
    model, labels = bert(transformers, "SequenceClassification"), torch.tensor([1, 1, 1])
    train, queries = [{"input_ids": IDS, "label": labels}], [{"input_ids": IDS}]
    found = bpext.influence(
        model, None, train, queries, "dot", query_loss=lambda x, _: -x.logits.log_softmax(1)[:, 1]
    )
    close(found, own_dots(model, labels))
    with pytest.raises(bpext.UsageError, match="its `labels`"):
        bpext.influence(model, None, train, queries, "dot")
    with pytest.raises(bpext.UsageError, match="Pass `unpack`"):
        bpext.accumulate(nn.Linear(4, 2), F.cross_entropy, train)


def test_lists_of_tokens_and_a_query_loss_without_alignment_are_named(transformers):
    model = bert(transformers, "SequenceClassification")
    rows = [{"input_ids": x, "labels": 1} for x in IDS.tolist()]
    with pytest.raises(bpext.UsageError, match="hold a list"):
        bpext.accumulate(model, None, torch.utils.data.DataLoader(rows, 2))
    arguments = bert(transformers, "MaskedLM"), None, [TOKENS], [TOKENS], "dot"
    with pytest.raises(bpext.UsageError, match="As `query_loss`"):
        bpext.influence(*arguments, query_loss=nn.CrossEntropyLoss(reduction="none"))


@pytest.mark.parametrize("name", ["recurrent", "attention", "convolution"])
def test_a_list_of_sequences_or_images_is_refused(name):
    layer = nn.GRU(4, 4) if name == "recurrent" else nn.TransformerEncoderLayer(4, 1, 4)
    model, loss, samples = nn.Sequential(nn.Embedding(8, 4), layer), F.cross_entropy, (IDS, IDS % 4)
    if name == "convolution":
        model, loss, samples = nn.Conv2d(2, 2, 1), F.mse_loss, torch.randn(2, 3, 2, 4, 4)
    for function in bpext.accumulate, bpext.self_influence:
        with pytest.raises(bpext.UsageError, match="no batch axis"):
            function(model.eval(), loss, list(zip(*samples)))


def test_a_bias_whose_gradient_is_zero_joins_its_weight_in_any_batches(transformers):
    model = bert(transformers, "MaskedLM", initializer_range=1.0).requires_grad_(False)
    key = model.bert.encoder.layer[0].attention.self.key.requires_grad_()
    data, identity = {"input_ids": IDS, "labels": IDS}, torch.eye(20).double()
    seen = []
    with key.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output])):
        loss = model(**data).loss * 3
    inputs = F.pad(seen[0], (0, 1), value=1).flatten(0, 1)
    grads = torch.autograd.grad(loss, seen[1])[0].flatten(0, 1)
    order = torch.arange(20).view(4, 5)
    order = torch.cat([order[:, :4].flatten(), order[:, 4]])
    expected = torch.kron(grads.T @ grads / 3, inputs.T @ inputs / 12)[order][:, order]
    for size in 1, 2, 3:
        operator = bpext.curvature_operator(
            model, None, split(data, size), "kfac", columns="empirical"
        )
        close(operator @ identity, expected)
