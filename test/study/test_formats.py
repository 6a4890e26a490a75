"""Models and batches as people bring them, against each sample's own backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext.extensions import BatchL2Grad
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
