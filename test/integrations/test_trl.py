"""What the callback takes for a sample in TRL's trainers, and that it never ends a run."""

import copy
import json
import pathlib

import pytest
import torch
import torch.nn.functional as F

import bpext
from bpext.core.engine.walk import Walk
from bpext.integrations import units
from test.integrations.test_private_trainer import (
    flat,
    llama,
    plain_trainer,
    settings,
    texts,
    token_losses,
    tokenizer,
    trained,
    transformers,
)

from bpext.integrations.transformers import GradientStatistics  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
STILL = {"learning_rate": 0.0, "gradient_accumulation_steps": 1}


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def table(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def words(seed):
    return ["".join(f" w{n}" for n in tokens) for tokens in texts(4, seed)]


def monitored(trainer, **options):
    trainer.add_callback(GradientStatistics(**{"every": 1, "largest": 99} | options))
    trainer.train()
    return [line for line in trainer.state.log_history if "bpext/samples" in line]


def assert_norms(line, losses, model):
    grads = [torch.autograd.grad(loss, trained(model), retain_graph=True) for loss in losses]
    expected = sorted((flat(grad).norm().item() for grad in grads), reverse=True)
    found = [line[f"bpext/largest_{n + 1}_norm"] for n in range(line["bpext/samples"])]
    assert found == pytest.approx(expected, rel=1e-3)


def document_losses(model, documents):
    count = sum(len(x) - 1 for x in documents)
    return [token_losses(model, x).sum() / count for x in documents]


def test_documents_in_one_row(tmp_path):
    trainer = plain_trainer(tmp_path, count=4, **STILL)
    trainer.data_collator = transformers.DataCollatorWithFlattening()
    twin = llama().double()
    assert_norms(monitored(trainer)[0], document_losses(twin, texts(4)), twin)


def test_packed_documents_without_positions_are_refused(tmp_path):
    trainer, options = plain_trainer(tmp_path), {"return_position_ids": False}
    trainer.data_collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, **options)
    with pytest.raises(bpext.SampleLayoutError, match="position_ids"):
        monitored(trainer)


def test_a_document_has_its_tokens_part_of_a_balancing_loss(trl, tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
    routing = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 5.0}
    config = transformers.MixtralConfig(**sizes, **heads, **routing, experts_implementation="eager")
    model = transformers.MixtralForCausalLM(config)
    twin = copy.deepcopy(model).double()
    arguments = trl.SFTConfig(**settings(tmp_path, **STILL, padding_free=True, max_length=None))
    data = {"train_dataset": table(input_ids=texts(4)), "processing_class": tokenizer()}
    chances = [twin(torch.tensor([x])).router_logits[0].softmax(1) for x in texts(4)]
    count = sum(map(len, chances))
    loads = torch.cat(chances).topk(2).indices.flatten().bincount(minlength=3).double() / count
    balances = [5.0 * 3 * (x @ loads).sum() / count for x in chances]
    losses = map(torch.add, document_losses(twin, texts(4)), balances)
    assert_norms(monitored(trl.SFTTrainer(model, arguments, **data))[0], losses, twin)


@pytest.mark.parametrize(
    "places, mask, expected",
    [
        ([[0, 1, 2, 0, 1, 0, 0]], None, [[0, 0, 0, 1, 1, 1, 1]]),
        ([[2, 3, 2, 3], [2, 3, 4, 5]], None, [[0, 0, 1, 1], [2, 2, 2, 2]]),
        ([[1, 1, 0, 1, 2]], [[0, 0, 1, 1, 1]], None),
        ([[0, 1, 2]], None, None),
    ],
)
def test_padding_is_no_document(places, mask, expected):
    batch = {"position_ids": torch.tensor(places), "attention_mask": mask and torch.tensor(mask)}
    found = units.documents(batch)
    assert expected == (None if found is None else found.tolist())


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize("has_one_token", [False, True])
def test_a_document_without_a_label_is_a_sample(tmp_path, place, has_one_token):
    documents, twin = texts(4), llama().double()
    rows = [{"input_ids": x, "labels": x} for x in documents]
    tokens = documents.pop(place)[: 1 if has_one_token else None]
    rows[place] = {"input_ids": tokens, "labels": [-100] * len(tokens)}
    trainer = plain_trainer(tmp_path, train_sampling_strategy="sequential", **STILL)
    trainer.train_dataset, trainer.data_collator = rows, transformers.DataCollatorWithFlattening()
    (line,) = monitored(trainer, identify=lambda _: "abcd")
    losses = document_losses(twin, documents)
    assert_norms(line, [*losses, 0 * losses[0]], twin)
    assert line["bpext/largest_4"] == "abcd"[place]


@pytest.mark.parametrize("multiple", [None, 5, 6, 8, 16])
@pytest.mark.parametrize("last", [[7], [7, 0], [7, 8, 9]], ids=str)
def test_a_last_document_is_told_from_padding(trl, multiple, last):
    make = trl.trainer.sft_trainer.DataCollatorForLanguageModeling
    collator = make(0, padding_free=True, pad_to_multiple_of=multiple)
    rows = [{"input_ids": [3, 4, 5, 6]}, {"input_ids": last, "labels": [-100] * len(last)}]
    found = units.documents(collator(rows), collator)
    assert found[0, :4].eq(0).all() and found[0, 4:].eq(1).all()


def test_groups_may_name_each_document(tmp_path):
    trainer = plain_trainer(tmp_path, count=4, train_sampling_strategy="sequential", **STILL)
    trainer.data_collator, twin = transformers.DataCollatorWithFlattening(), llama().double()
    a, b, c, d = document_losses(twin, texts(4))
    assert_norms(monitored(trainer, groups=lambda _: list("xyxx"))[0], [a + c + d, b], twin)
    trainer.pop_callback(GradientStatistics)
    with pytest.raises(bpext.SampleLayoutError, match="an id for each row"):
        monitored(trainer, groups=lambda _: [0, 1, 2])


@pytest.mark.filterwarnings("error::bpext.BpextWarning")
@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"packing": True}])
def test_sft(trl, tmp_path, options):
    length = {"max_length": 12 if "packing" in options else None}
    arguments = trl.SFTConfig(**settings(tmp_path, **STILL, **options, **length))
    data = {"train_dataset": table(input_ids=texts(4)), "processing_class": tokenizer()}
    twin = llama().double()
    (line,) = monitored(trl.SFTTrainer(llama(), arguments, **data))
    assert_norms(line, document_losses(twin, texts(4)), twin)


def test_documents_that_read_each_other_are_refused(trl, tmp_path):
    options = {"packing": True, "packing_strategy": "wrapped", "max_length": 6}
    data = {"train_dataset": table(input_ids=texts(4)), "processing_class": tokenizer()}
    with pytest.raises(bpext.SampleLayoutError, match="wrapped"):
        monitored(trl.SFTTrainer(llama(), trl.SFTConfig(**settings(tmp_path, **options)), **data))


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_a_pair_is_one_sample(trl, tmp_path, kind):
    model, data = llama(), table(prompt=words(0), chosen=words(1), rejected=words(2))
    if kind == "Reward":
        model.config.num_labels = 1
    models = [model, llama()] if kind == "DPO" else [reward_model(model.config)]
    arguments = getattr(trl, kind + "Config")(**settings(tmp_path, **STILL))
    trainer = getattr(trl, kind + "Trainer")(
        *models, args=arguments, train_dataset=data, processing_class=tokenizer()
    )
    (line,), batch = monitored(trainer), next(iter(trainer.get_train_dataloader()))
    each = [{key: rows[[n, n + 4]] for key, rows in batch.items()} for n in range(4)]
    assert_norms(line, [trainer.compute_loss(trainer.model, x) / 4 for x in each], trainer.model)

    trainer.pop_callback(GradientStatistics)
    seen = []
    (line,) = monitored(trainer, groups=lambda batch: seen.append(dict(batch)) or [5, 6, 6, 6])
    each = [{key: rows[[n, n + 4]] for key, rows in seen[0].items()} for n in range(4)]
    first, *others = [trainer.compute_loss(trainer.model, x) / 4 for x in each]
    assert_norms(line, [first, sum(others)], trainer.model)


def reward_model(config):
    return transformers.LlamaForSequenceClassification(config)


def test_kto(trl, tmp_path):
    data = table(prompt=words(0), completion=words(1), label=[True, False] * 2)
    arguments = trl.KTOConfig(**settings(tmp_path, **STILL))
    trainer = trl.KTOTrainer(
        llama(), llama(), args=arguments, train_dataset=data, processing_class=tokenizer()
    )
    (line,) = monitored(trainer)
    assert line["bpext/samples"] == 4 and line["bpext/norm_q10"] > 0


def test_grpo_by_completion_and_by_prompt(trl, tmp_path):
    def by_prompt(batch):
        return batch["prompt_ids"].unique(dim=0, return_inverse=True)[1]

    def line(parts=1, **options):
        sizes = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": parts}
        trainer = trl.GRPOTrainer(
            llama(),
            lambda completions, **_: [float(sum(map(ord, x))) for x in completions],
            trl.GRPOConfig(**settings(tmp_path, **STILL, **sizes)),
            train_dataset=table(prompt=words(0)),
            processing_class=tokenizer(),
        )
        return monitored(trainer, **options)[0]

    def total(line):  # The squared norm of the step's gradient.
        count = line["bpext/samples"]
        return count**2 * line["bpext/signal"] + count * line["bpext/noise"]

    rows, prompts = line(), line(groups=by_prompt)
    assert (rows["bpext/samples"], prompts["bpext/samples"]) == (4, 2)
    assert total(rows) == pytest.approx(total(prompts), rel=1e-3) and total(rows) > 0
    with pytest.raises(bpext.SampleLayoutError, match="steps_per_generation=1"):
        line(2, groups=by_prompt)


def test_the_trainers_own_line_is_as_it_was(trl, tmp_path):
    def own_line(callbacks):
        arguments = trl.SFTConfig(**settings(tmp_path, max_steps=2, logging_steps=2))
        data = {"train_dataset": table(input_ids=texts(16)), "processing_class": tokenizer()}
        trainer = trl.SFTTrainer(llama(), arguments, callbacks=callbacks, **data)
        trainer.train()
        return next(line for line in trainer.state.log_history if "loss" in line)

    assert own_line([GradientStatistics(1)]) == own_line([])


class Comparing(transformers.Trainer):
    def compute_loss(self, model, inputs, *_, **__):
        tokens = torch.cat([inputs["input_ids"], inputs["input_ids"].flip(1)])
        chosen, rejected = model(tokens).logits[:, -1, 0].chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


@pytest.mark.filterwarnings("ignore::bpext.CoupledLossWarning")
@pytest.mark.parametrize("count", [1, 4])
def test_rows_that_the_loss_compares_need_groups(tmp_path, count):
    trainer = plain_trainer(tmp_path, count=count, **STILL)
    trainer.__class__ = Comparing
    with pytest.raises(bpext.SampleLayoutError, match="Pass `groups`"):
        monitored(trainer)
    trainer.pop_callback(GradientStatistics)
    (line,) = monitored(trainer, groups=lambda _: [7, 5, 3, 1][:count] * 2)
    assert line["bpext/samples"] == count


@pytest.mark.parametrize("as_table", [False, True])
def test_identify_reads_a_column_that_the_trainer_drops(tmp_path, as_table):
    documents, twin = texts(4), llama().double()
    rows = [{"input_ids": x, "labels": x, "name": f"text {n}"} for n, x in enumerate(documents)]
    trainer = transformers.Trainer(
        llama(),
        transformers.TrainingArguments(**settings(tmp_path, **STILL, max_steps=3)),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        table(**{key: [row[key] for row in rows] for key in rows[0]}) if as_table else rows,
        callbacks=[GradientStatistics(3, identify=lambda batch: batch["name"])],
    )
    trainer.train()
    norms = [
        flat(torch.autograd.grad(x, trained(twin))).norm() for x in document_losses(twin, documents)
    ]
    assert trainer.state.log_history[0]["bpext/largest_1"] == f"text {torch.stack(norms).argmax()}"
    assert trainer.args.remove_unused_columns


def with_columns(folder, callbacks, data=None, **options):
    documents = texts(8)
    columns = {"length": [9, 1, 7, 3, 5, 2, 8, 4], "hash": [2**63 + n for n in range(8)]}
    columns["hash"] = torch.tensor(columns["hash"], dtype=torch.uint64).numpy()
    return transformers.Trainer(
        llama(),
        transformers.TrainingArguments(**settings(folder, **options)),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        (data or (lambda x: x))(table(input_ids=documents, labels=documents, **columns)),
        callbacks=callbacks,
    )


def test_dropped_columns_leave_the_run_as_it_was(tmp_path):
    options = {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 1}
    callback = GradientStatistics(1, identify=lambda batch: batch["hash"])
    trainer, twin = (with_columns(tmp_path, x, **options) for x in ([callback], []))
    trainer.train()
    twin.train()
    assert flat(trainer.model.parameters()).equal(flat(twin.model.parameters()))
    assert trainer.state.log_history[0]["bpext/largest_1"] >= 2**63


def test_a_missing_column_names_the_way_to_keep_it(tmp_path):
    def run(**options):
        callback = GradientStatistics(1, identify=lambda batch: batch["length"])
        trainer = with_columns(tmp_path, [callback], lambda x: x.to_iterable_dataset(), **options)
        trainer.train()
        return trainer.state.log_history[0]

    with pytest.raises(bpext.UsageError, match="dispatch_batches"):
        run()
    assert run(accelerator_config={"dispatch_batches": False})["bpext/samples"] == 8


def test_dropped_columns_keep_their_digits_and_the_batch_its_class(tmp_path):
    days = [20240101.0 + n for n in range(8)]
    callback = GradientStatistics(1, largest=8, identify=lambda b: b.day[: len(b.input_ids)])
    trainer = with_columns(tmp_path, [callback], lambda x: x.add_column("day", days))
    trainer.train()
    assert sorted(trainer.state.log_history[0][f"bpext/largest_{n + 1}"] for n in range(8)) == days


def test_a_transform_may_make_a_key_for_the_collator(tmp_path):
    def renamed(data):
        return data.with_transform(lambda columns: {"tokens": columns["input_ids"]})

    callback = GradientStatistics(1, identify=lambda batch: batch["input_ids"][:, 0])
    trainer = with_columns(tmp_path, [callback], renamed)
    pad = trainer.data_collator
    trainer.data_collator = lambda rows: pad(
        [dict.fromkeys(["input_ids", "labels"], row["tokens"]) for row in rows]
    )
    trainer.train()
    assert trainer.state.log_history[0]["bpext/samples"] == 8


def test_a_tuple_is_one_id_and_a_list_has_one_for_each_token():
    keys = list(zip(torch.tensor([7, 7, 7]), torch.tensor([1, 2, 1])))
    assert units.numbered(keys).tolist() == [0, 1, 0]
    assert units.numbered([[7, 7], torch.tensor([7, 2])]).tolist() == [[0, 0], [0, 1]]
    for wrong in 3, None, [[1], [1, 2]], [{}]:
        with pytest.raises(bpext.UsageError, match="an id for each"):
            units.numbered(wrong)


@pytest.mark.parametrize(
    "ids", [torch.arange(4), torch.arange(4).numpy(), map(pathlib.Path, "0123")], ids=type
)
def test_ids_fit_into_a_checkpoint(tmp_path, ids):
    ids = list(ids)
    monitored(plain_trainer(tmp_path, save_strategy="steps", **STILL), identify=lambda _: ids)
    state = json.loads((tmp_path / "checkpoint-1" / "trainer_state.json").read_text())
    assert int(state["log_history"][0]["bpext/largest_1"]) in range(4)


def test_groups_may_be_paths_or_an_array_of_strings():
    strings = pytest.importorskip("numpy").array(list("bab"))
    for names in strings, list(map(pathlib.Path, strings)):
        assert units.numbered(names).tolist() == [0, 1, 0]


def test_a_logger_that_fails_does_not_end_the_run(tmp_path):
    class Fussy(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            list(map(float, logs.values()))

    trainer = plain_trainer(tmp_path, max_steps=2, **STILL)
    trainer.add_callback(Fussy)
    with pytest.warns(bpext.BpextWarning, match="could not convert"):
        monitored(trainer, identify=lambda _: list("abcd"))
    assert trainer.state.global_step == 2


def test_a_partly_extended_model_is_refused_in_the_first_step(tmp_path):
    trainer = plain_trainer(tmp_path, max_steps=2)
    bpext.extend(trainer.model.model)
    with pytest.raises(bpext.UsageError, match="would leave out"):
        monitored(trainer, every=50)


class Penalised(transformers.Trainer):
    def compute_loss(self, model, *args, **kwargs):
        penalty = sum(p.square().sum() for p in model.parameters())
        return super().compute_loss(model, *args, **kwargs) + penalty


@pytest.mark.filterwarnings("ignore::bpext.OutsideGradientWarning")
@pytest.mark.parametrize("parts", [1, 2])
def test_a_weight_penalty_is_not_in_the_signal(tmp_path, parts):
    plain, penalised = (plain_trainer(tmp_path, gradient_accumulation_steps=parts) for _ in "ab")
    penalised.__class__ = Penalised
    assert monitored(penalised)[0] == pytest.approx(monitored(plain)[0], rel=1e-3)


@pytest.mark.parametrize("where", ["planning", "halfway", "identify"])
def test_a_later_failure_warns_once_and_leaves_the_run_as_it_was(tmp_path, monkeypatch, where):
    trainer, twin = (plain_trainer(tmp_path, max_steps=4) for _ in "ab")
    visits = iter(range(10**6))

    def failing(function, every):
        def run(*args):
            if trainer.state.global_step in (1, 2) and next(visits) % every == every - 1:
                raise RuntimeError("out of order")
            return function(*args)

        return run

    if where != "identify":
        name, every = ("__init__", 1) if where == "planning" else ("visit", 7)
        monkeypatch.setattr(Walk, name, failing(getattr(Walk, name), every))
    identify = failing(lambda _: range(4), 1) if where == "identify" else None
    with pytest.warns(bpext.BpextWarning, match="out of order") as caught:
        lines = monitored(trainer, identify=identify)
    twin.train()
    assert [line["step"] for line in lines] == [1, 4]
    assert sum(issubclass(x.category, bpext.BpextWarning) for x in caught) == 1
    assert flat(trainer.model.parameters()).equal(flat(twin.model.parameters()))


def test_a_set_up_that_cannot_be_served_is_refused_in_the_first_step(tmp_path):
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    trainer = plain_trainer(tmp_path, max_steps=60, gradient_checkpointing=True, **reentrant)
    before = copy.deepcopy(trainer.model)
    with pytest.raises(bpext.UnsupportedError, match="use_reentrant=False"):
        monitored(trainer, every=50)
    assert flat(trainer.model.parameters()).equal(flat(before.parameters()))


@pytest.mark.skipif(
    not hasattr(torch.compiler, "is_exporting"), reason="transformers needs it to be compiled."
)
def test_a_compiled_model_is_measured_as_it_is(tmp_path, caplog):
    torch.compiler.reset()
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 2}
    trainer, twin = plain_trainer(tmp_path, count=4, **STILL, **options), llama().double()
    (line,) = monitored(trainer, every=2)
    assert_norms(line, document_losses(twin, texts(4)), twin)
    assert "bpext is compiling" in caplog.text
