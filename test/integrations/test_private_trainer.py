"""`make_private` in the trainers, against clipped gradients of one example at a time."""

import copy
import json
import math
import os

import pytest
import torch
import torch.nn.functional as F

import bpext

transformers = pytest.importorskip("transformers")
opacus = pytest.importorskip("opacus", minversion="1.6")
peft = pytest.importorskip("peft")
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from bpext.integrations.transformers import make_private  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
NORM, COUNT = 0.02, 8


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.LlamaConfig(**sizes, **tokens, num_attention_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    adapters = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters) if lora else model


def tokenizer():
    words = ["<pad>", "<eos>", "<unk>", *(f"w{n}" for n in range(3, 32))]
    inner = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def texts(count=COUNT, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 32, (4 + n % 3,), generator=generator).tolist() for n in range(count)]


def settings(folder, **changes):
    """By default, one step of plain SGD on all examples."""
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
    batch = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "bf16": False}
    return {"output_dir": str(folder), **quiet, **step, **batch, **changes}


def plain_trainer(folder, model=None, count=COUNT, **changes):
    return transformers.Trainer(
        model or llama(),
        transformers.TrainingArguments(**settings(folder, **changes)),
        train_dataset=[{"input_ids": x, "labels": x} for x in texts(count)],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
    )


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def flat(tensors):
    return torch.cat([x.detach().double().flatten() for x in tensors])


def token_losses(model, tokens):
    tokens = torch.tensor(tokens)
    return F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")


def clipped_mean(model, losses):
    grads = [flat(torch.autograd.grad(loss, trained(model))) for loss in losses]
    return sum(g * (NORM / g.norm()).clamp(max=1) for g in grads) / len(grads)


def assert_update(trainer, expected, tolerance=1e-3):
    before = flat(trained(trainer.model))
    make_private(trainer, max_grad_norm=NORM, noise_multiplier=0.0)
    trainer.train()
    assert (before - flat(trained(trainer.model)) - expected).norm() < tolerance * expected.norm()


def expected_for_texts(model):
    twin = copy.deepcopy(model).double()
    return clipped_mean(twin, [token_losses(twin, x).mean() for x in texts()])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("changes", [{}, {"gradient_checkpointing": True}, {"bf16": True}], ids=str)
def test_each_text_is_clipped_as_if_alone(tmp_path, lora, changes):
    model, rows = llama(lora), []
    expected = expected_for_texts(model)
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: rows.append(len(y)))
    assert_update(
        plain_trainer(tmp_path, model, **changes), expected, 0.05 if "bf16" in changes else 1e-3
    )
    assert sorted(rows) == [2, 3, 3]  # Those of equal length went together.


def test_a_loss_that_mixes_gets_one_example_at_a_time(tmp_path):
    trainer = plain_trainer(tmp_path)
    twin = copy.deepcopy(trainer.model).double()
    expected = clipped_mean(twin, [token_losses(twin, x).mean().sqrt() for x in texts()])
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss.sqrt()
    assert_update(trainer, expected)


@pytest.mark.parametrize("lora", [False, True])
def test_sft(tmp_path, lora):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, data = llama(lora), datasets.Dataset.from_list([{"input_ids": x} for x in texts()])
    expected = expected_for_texts(model)
    config = trl.SFTConfig(**settings(tmp_path))
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer())
    assert_update(trainer, expected)
    trainer.args.packing = True
    trainer.callback_handler.callbacks.pop()
    with pytest.raises(bpext.UnsupportedError, match="packing"):
        make_private(trainer, max_grad_norm=NORM, noise_multiplier=1.0)


def test_dpo_clips_each_pair(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, triples = llama(), list(zip(texts(), texts(seed=1), texts(seed=2)))
    twin = copy.deepcopy(model).double()

    def loss(prompt, *answers):
        good, bad = (
            -token_losses(twin, prompt + x + [1])[len(prompt) - 1 :].sum() for x in answers
        )
        return -F.logsigmoid(0.1 * ((good - bad) - (good - bad).detach()))

    expected = clipped_mean(twin, [loss(*triple) for triple in triples])
    words = [["".join(f" w{n}" for n in part) for part in triple] for triple in triples]
    rows = [dict(zip(("prompt", "chosen", "rejected"), triple)) for triple in words]
    trainer = trl.DPOTrainer(
        model,
        copy.deepcopy(model),
        args=trl.DPOConfig(**settings(tmp_path)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
    )
    assert_update(trainer, expected)


def test_the_account_is_logged_saved_and_resumed(tmp_path):
    def run(**options):
        changes = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "logging_steps": 1}
        trainer = plain_trainer(tmp_path, count=30, learning_rate=0.01, **changes)
        engine = make_private(trainer, max_grad_norm=NORM, target_epsilon=3, target_delta=1e-4)
        trainer.train(**options)
        return trainer, engine

    first, engine = run()
    ((noise, rate, steps),) = engine.accountant.history
    assert (rate, steps) == (8 / 30, 4) and 2.9 < engine.get_epsilon(1e-4) <= 3
    logged = [line["epsilon"] for line in first.state.log_history]
    assert logged == sorted(logged) and logged[0] < logged[-1] == engine.get_epsilon(1e-4)
    second, engine = run(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert engine.accountant.history == [(noise, rate, 4)]
    assert not torch.equal(flat(first.model.parameters()), flat(second.model.parameters()))
    file = tmp_path / "checkpoint-2" / "trainer_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stateful_callbacks": {}}))
    with pytest.raises(bpext.PrivacyError, match="no privacy account"):
        run(resume_from_checkpoint=str(file.parent))


def test_the_noise_has_the_stated_deviation(tmp_path):
    trainer = plain_trainer(tmp_path)
    before = flat(trainer.model.parameters())
    make_private(trainer, max_grad_norm=NORM, noise_multiplier=50.0)
    trainer.train()
    deviation = (flat(trainer.model.parameters()) - before).std() * COUNT / NORM
    assert math.isclose(deviation, 50, rel_tol=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"target_epsilon": 1.0}, {"noise_multiplier": 1.0, "target_epsilon": 1.0}]
)
def test_the_noise_is_stated_in_one_way(tmp_path, options):
    with pytest.raises(ValueError, match="either"):
        make_private(plain_trainer(tmp_path), max_grad_norm=1.0, **options)


def _on_a_rank(rank, folder):
    ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ.update(ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    trainer = plain_trainer(folder, per_device_train_batch_size=2, ddp_backend="gloo")
    assert trainer.args.world_size == 2
    assert_update(trainer, expected_for_texts(trainer.model))
    torch.distributed.destroy_process_group()


def test_two_ranks_share_each_draw(tmp_path):
    torch.multiprocessing.spawn(_on_a_rank, (tmp_path,), nprocs=2)
