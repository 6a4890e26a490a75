"""The callback in the real Hugging Face Trainer."""

import copy
import tempfile

import pytest
import torch
import torch.nn.functional as F

from bpext import UnsupportedError, UsageError
from bpext.core.torch_api import MODES_PASS_GUARDS
from test.integrations.logged import (
    EVERY,
    QUANTILES,
    CountingBackend,
    Witness,
    assert_same_training,
    is_untouched,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from bpext.integrations.transformers import GradientStatistics  # noqa: E402

WORDS, SAMPLES = 32, 20


def language_model(lora=False, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 8, "n_embd": 8, "n_head": 2, "n_layer": 1}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    if not lora:
        return model
    peft = pytest.importorskip("peft")
    options = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "fan_in_fan_out": True}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


def texts(count=SAMPLES):
    """The first token tells the sample. They differ in their numbers of labels."""
    tokens = torch.randint(4, (count, 6), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = torch.arange(count)
    labels = tokens.masked_fill(torch.arange(6) > 1 + tokens[:, :1] % 5, -100)
    labels[:, 0] = -100
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels)]


def token_terms(model, batches):
    tokens, labels = (torch.cat([b[key] for b in batches]) for key in ("input_ids", "labels"))
    each = F.cross_entropy(model(tokens).logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return each.sum(1) / (labels >= 0).sum()


class Logger(transformers.TrainerCallback):
    """It stands before our callback, as the Trainer's reporting integrations do."""

    def __init__(self):
        self.lines, self.untouched = [], []

    def on_log(self, args, state, control, logs, **_):
        self.lines.append((state.global_step, dict(logs)))

    def having(self, name):
        return {step: line for step, line in self.lines if name in line}


def make_trainer(folder, model, callbacks, data=None, scale=None, **options):
    defaults = {"per_device_train_batch_size": 3, "max_steps": 4, "max_grad_norm": 0}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "use_cpu": True}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **defaults | quiet | options)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data or texts(), callbacks=callbacks
    )
    if scale is not None:  # Accelerate makes a scaler for GPUs only.
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale, backoff_factor=2.0**-15)
    return trainer


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)


def check_training(lora=False, tolerance=1e-4, steps=(2, 4), every=EVERY, **options):
    start, logger = language_model(lora), Logger()
    model, twin = copy.deepcopy(start), copy.deepcopy(start)
    witness = Witness(model, lambda: trainer.state.global_step + 1, lambda b: b["input_ids"][:, 0])
    callback = GradientStatistics(every, quantiles=QUANTILES, identify=witness)
    with tempfile.TemporaryDirectory() as folder:
        make_trainer(folder, twin, [], **options).train()
        trainer = make_trainer(folder, model, [logger, callback], **options)
        trainer.train()
    logged = logger.having("bpext/noise_scale")
    assert list(logged) == list(steps) and list(logger.having("loss")) == [1, 2, 3, 4]
    assert [x["step"] for x in trainer.state.log_history if "bpext/noise" in x] == list(steps)
    witness.check(logged, token_terms, tolerance)
    assert_same_training(model, twin, start, tolerance)
    assert is_untouched(model) and "training_step" not in vars(trainer)


ACCUMULATED = {"gradient_accumulation_steps": 2}
CLIPPED = ACCUMULATED | {"max_grad_norm": 0.01}
CHECKPOINTED = CLIPPED | {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
}
SETUPS = {
    "plain": {},
    "accumulation and clipping": CLIPPED,
    "bfloat16": CLIPPED | {"bf16": True, "tolerance": 0.03},
    "scaler": CLIPPED
    | {"fp16": True, "scale": 2.0**25, "tolerance": 0.005, "every": 1, "steps": (2, 3, 4)},
    "checkpointing": CHECKPOINTED,
    "lora": CHECKPOINTED | {"lora": True, "max_grad_norm": 1e-3, "learning_rate": 100},
    "lora in bfloat16": CHECKPOINTED
    | {"lora": True, "bf16": True, "tolerance": 0.03, "learning_rate": 10},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_logs_are_right_and_training_is_unchanged(setup):
    """The fourth step with accumulation has one short batch, and the scaler skips the first."""
    check_training(**SETUPS[setup])


def test_other_steps_see_nothing_of_bpext_and_dropout_draws_alike(tmp_path):
    start, untouched = language_model(dropout=0.2), []
    model, twin = copy.deepcopy(start), copy.deepcopy(start)
    model.register_forward_hook(lambda *_: untouched.append(is_untouched(model)))
    make_trainer(tmp_path, twin, []).train()
    make_trainer(tmp_path, model, [GradientStatistics(EVERY)]).train()
    assert untouched == [False, False, True, False]
    assert_same_training(model, twin, start, 1e-4)


@pytest.mark.skipif(not MODES_PASS_GUARDS, reason="Torch 2.6 runs a watched call eagerly.")
def test_measured_steps_of_a_compiled_part_run_compiled(tmp_path):
    model, backend, logger = Classifier(), CountingBackend(), Logger()
    model.body = torch.compile(model.body, backend=backend)
    make_trainer(tmp_path, model, [logger, GradientStatistics(EVERY)]).train()
    assert backend.graphs <= 2 and backend.runs == 4
    for line in logger.having("bpext/samples").values():
        assert sorted(line[f"bpext/largest_{n}"] for n in (1, 2, 3)) == [0, 1, 2]
    assert len(logger.having("bpext/samples")) == 2


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(6, 2))

    def forward(self, input_ids, labels):
        return {"loss": F.cross_entropy(self.body(input_ids.float()), labels[:, 1] % 2)}


def test_a_step_with_one_sample_has_no_noise_scale(tmp_path):
    logger = Logger()
    make_trainer(tmp_path, Classifier(), [logger, GradientStatistics(EVERY)], texts(4)).train()
    assert len(logger.having("bpext/largest_1")) == 2 and not logger.having("bpext/noise_scale")


def test_errors_leave_nothing_behind(tmp_path):
    model, logger = language_model(), Logger()
    trainer = make_trainer(tmp_path, model, [logger, GradientStatistics(EVERY)], **ACCUMULATED)
    calls = iter(range(100))

    def interrupt(*_):
        if next(calls) == 3:
            raise KeyboardInterrupt

    with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert is_untouched(model)
    trainer.train()
    assert [line["bpext/samples"] for line in logger.having("bpext/samples").values()] == [6, 2]
    with pytest.raises(UsageError, match="1 ids for a batch of 3"):
        make_trainer(tmp_path, model, [GradientStatistics(1, identify=lambda _: [0])]).train()
    reentrant = CHECKPOINTED | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        make_trainer(tmp_path, model, [GradientStatistics(1)], **reentrant).train()
    assert is_untouched(model)


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"largest": -1}, {"quantiles": [50]}, {"identify": "index"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GradientStatistics(**options)
