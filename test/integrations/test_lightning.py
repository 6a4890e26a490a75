"""The callback in Lightning's real Trainer."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from bpext import BpextWarning, SampleLayoutError, UnsupportedError
from bpext.core.torch_api import MODES_PASS_GUARDS
from test.integrations.logged import (
    EVERY,
    QUANTILES,
    CountingBackend,
    Witness,
    assert_same_training,
    is_untouched,
)

pl = pytest.importorskip("lightning.pytorch")

from bpext.integrations.lightning import GradientStatistics  # noqa: E402


class Steps:
    """The loss has a parameter of its own, and `forward` calls a layer on folded tokens."""

    def __init__(self, checkpoints=False, lora=False, manual=False, skips=(), dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Tanh(), nn.Dropout(dropout))
        self.head, self.heat = nn.Linear(8, 2), nn.Parameter(torch.tensor(0.8))
        if lora:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
            self.body = peft.get_peft_model(self.body, config)
        self.checkpoints, self.skips, self.automatic_optimization = checkpoints, skips, not manual

    def forward(self, x):
        rows = x.flatten(0, 1)
        rows = (
            checkpoint(self.body, rows, use_reentrant=False)
            if self.checkpoints
            else self.body(rows)
        )
        return self.head(rows.view(len(x), -1, 8).mean(1))

    def losses(self, x, y):
        return F.cross_entropy(self(x) * self.heat, y, reduction="none")

    def training_step(self, batch, batch_idx):
        if batch_idx in self.skips:
            return None
        loss = self.losses(*batch[:2]).mean()
        self.log("loss", loss)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss / 2)
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class Module(Steps, pl.LightningModule):
    pass


class WithClosure(Module):
    def training_step(self, batch, batch_idx):
        def closure():
            self.zero_grad()
            self.manual_backward(loss := self.losses(*batch[:2]).mean() / 2)
            return loss

        if self.automatic_optimization:
            return self.losses(*batch[:2]).mean()
        self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


def make_logger(package=pl):
    class Logger(package.loggers.Logger):
        name, version = "memory", 0

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step):
            if "bpext/samples" in metrics:
                self.lines[step + 1] = metrics

    logger = Logger()
    logger.lines = {}
    return logger


def loader():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(20, 4, 3, generator=generator), torch.randint(2, (20,), generator=generator)
    return DataLoader(TensorDataset(x, y, torch.arange(20) + 100), batch_size=3)


def make_trainer(callbacks, package=pl, scale=None, **options):
    quiet = dict.fromkeys(
        ["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    if scale is not None:  # Lightning makes a scaler for GPUs only.
        scaler = torch.amp.GradScaler("cpu", scale, backoff_factor=2.0**-15)
        options["plugins"] = [package.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    options = {"max_steps": 4, "accelerator": "cpu", "logger": make_logger(package)} | options
    return package.Trainer(callbacks=callbacks, **quiet, **options)


def check_training(module=None, tolerance=1e-4, steps=(2, 4), every=EVERY, kind=Module, **options):
    model, twin, start = (kind(**module or {}) for _ in range(3))
    witness = Witness(model, lambda: trainer.global_step + 1, lambda batch: batch[2])
    make_trainer([], **copy.deepcopy(options) if "package" not in options else options).fit(
        twin, loader()
    )
    callback = GradientStatistics(every, quantiles=QUANTILES, identify=witness)
    trainer = make_trainer([callback], **options)
    trainer.fit(model, loader())
    parts = options.get("accumulate_grad_batches", 2 - model.automatic_optimization)

    def terms(net, batches):
        each = [net.losses(x.double(), y) / len(x) for x, y, _ in batches]
        return torch.cat(each) / (parts * trainer.world_size)

    assert list(trainer.logger.lines) == list(steps)
    witness.check(trainer.logger.lines, terms, tolerance)
    assert trainer.callback_metrics["bpext/noise"] == pytest.approx(
        trainer.logger.lines[4]["bpext/noise"]
    )
    assert_same_training(model, twin, start, tolerance)
    assert is_untouched(model) and "training_step" not in vars(model)


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
SETUPS = {
    "plain": {},
    "accumulation and clipping": CLIPPED,
    "bfloat16": CLIPPED | {"precision": "bf16-mixed", "tolerance": 0.03},
    "scaler": CLIPPED | {"scale": 2.0**25, "tolerance": 0.005, "every": 1, "steps": (2, 3, 4)},
    "checkpointing": CLIPPED | {"module": {"checkpoints": True}},
    "lora": CLIPPED | {"module": {"checkpoints": True, "lora": True}},
    "manual optimisation": {"module": {"manual": True}},
    "lbfgs": {"kind": WithClosure},
    "lbfgs by hand": {"kind": WithClosure, "module": {"manual": True}},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_logs_are_right_and_training_is_unchanged(setup):
    """The fourth step with accumulation has one short batch, and the scaler skips the first."""
    check_training(**SETUPS[setup])


def test_the_package_pytorch_lightning_takes_it_too():
    pytest.importorskip("pytorch_lightning")
    package = importlib.import_module("pytorch_lightning")
    check_training(kind=type("Module", (Steps, package.LightningModule), {}), package=package)


def test_other_steps_see_nothing_of_bpext_and_dropout_draws_alike():
    untouched, models = [], []
    for callbacks in ([GradientStatistics(EVERY)], []):
        models.append(model := Module(dropout=0.2))
        model.head.register_forward_hook(lambda *_: untouched.append(is_untouched(models[0])))
        make_trainer(callbacks).fit(model, loader())
    assert untouched[:4] == [False, False, True, False]
    assert_same_training(*models, Module(), 1e-4)


@pytest.mark.skipif(not MODES_PASS_GUARDS, reason="Torch 2.6 runs a watched call eagerly.")
def test_measured_steps_of_a_compiled_part_run_compiled():
    model, twin, backend = Module(), Module(), CountingBackend()
    # Not in place, which in torch 2.11 compiles nothing of a stock module.
    model.body = torch.compile(model.body, backend=backend)
    trainers = [make_trainer([GradientStatistics(EVERY)]) for _ in range(2)]
    for trainer, one in zip(trainers, (model, twin)):
        trainer.fit(one, loader())
    assert backend.graphs <= 2 and backend.runs == 4
    assert trainers[0].logger.lines[4] == pytest.approx(trainers[1].logger.lines[4], rel=1e-3)


def test_skipped_batches_count_for_nothing():
    trainer = make_trainer([GradientStatistics(1)], accumulate_grad_batches=2)
    trainer.fit(Module(skips=(0, 2, 3)), loader())
    assert {step: x["bpext/samples"] for step, x in trainer.logger.lines.items()} == {
        1: 3,
        3: 6,
        4: 2,
    }


@pytest.mark.filterwarnings("ignore::bpext.GradientHookWarning")
def test_a_noise_scale_that_is_unknown_is_left_out_of_the_log():
    model, trainer = Module(), make_trainer([GradientStatistics(1)], max_steps=1)
    model.head.weight.register_hook(torch.neg)
    with pytest.warns(BpextWarning, match="without the noise scale.*hook"):
        trainer.fit(model, loader())
    assert "bpext/norm_q50" in trainer.logger.lines[1]
    assert "bpext/noise" not in trainer.logger.lines[1]


def by_hand(step, **options):
    """Train with `step(module, x, y)` under manual optimisation, and return the log."""

    class ByHand(Module):
        def training_step(self, batch, batch_idx):
            step(self, *batch[:2])

    trainer = make_trainer([GradientStatistics(**options)], max_steps=8, max_epochs=1)
    trainer.fit(ByHand(manual=True), loader())
    return trainer.logger.lines


def descend(module, loss):
    module.zero_grad()
    module.manual_backward(loss)
    module.optimizers().step()


@pytest.mark.filterwarnings("ignore::bpext.CoupledLossWarning")
def test_rows_that_the_loss_compares_need_groups():
    def step(module, x, _):
        module.heat.requires_grad_(False)
        chosen, rejected = module(torch.cat([x, -x]))[:, 0].chunk(2)
        descend(module, F.logsigmoid(chosen - rejected).mean())

    with pytest.raises(SampleLayoutError, match="3 items has become 6 rows"):
        by_hand(step)
    lines = by_hand(step, every=1, groups=lambda batch: batch[2].repeat(2))
    assert lines[1]["bpext/samples"] == 3


@pytest.mark.parametrize("options", [{}, {"groups": lambda batch: batch[2]}])
def test_two_passes_over_one_batch_are_refused(options):
    def step(module, x, y):
        module.manual_backward(module.losses(x, y).mean())
        descend(module, module.losses(x, y).mean())

    with pytest.raises(UnsupportedError, match="count twice"):
        by_hand(step, **options)


def test_a_batch_may_be_backpropagated_in_parts():
    def step(module, x, y):
        module.zero_grad()
        for part in zip(x.split(2), y.split(2)):
            module.manual_backward(module.losses(*part).sum() / len(x))
        module.optimizers().step()

    whole = by_hand(lambda module, x, y: descend(module, module.losses(x, y).mean()), every=1)
    assert by_hand(step, every=1)[1] == pytest.approx(whole[1], rel=1e-4)


def test_the_first_of_several_steps_on_a_batch_is_measured():
    def step(module, x, y):
        for _ in range(2):
            descend(module, module.losses(x, y).mean())

    assert list(by_hand(step, every=2)) == [3, 5, 7]


def test_steps_that_lightning_does_not_count_are_not_passed_over():
    def step(module, x, y):
        module.manual_backward(module.losses(x, y).mean())

    def raw_step(module, x, y):
        step(module, x, y)
        module.optimizers(use_pl_optimizer=False).step()

    with pytest.raises(UnsupportedError, match="counted no optimiser step"):
        by_hand(raw_step)
    with pytest.warns(BpextWarning, match="counted no optimiser step"):
        by_hand(step)


def test_groups_for_layers_that_are_called_one_by_one_name_the_way_out():
    def step(module, x, _):
        descend(module, module.head(module.body(x[:, 0])).square().mean())

    with pytest.raises(SampleLayoutError, match="in one `forward`"):
        by_hand(step, groups=lambda _: [0, 0, 1])


def test_errors_leave_nothing_behind():
    model, callback = Module(), GradientStatistics(1)
    with model.head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        make_trainer([callback]).fit(model, loader())
    assert is_untouched(model) and "training_step" not in vars(model)
    (trainer := make_trainer([callback])).fit(model, loader())
    assert [line["bpext/samples"] for line in trainer.logger.lines.values()] == [3] * 4
    model = Module(manual=True)
    model.configure_optimizers = lambda: [Module.configure_optimizers(model) for _ in range(2)]
    with pytest.raises(UnsupportedError, match="one optimiser"):
        make_trainer([callback]).fit(model, loader())
