"""`explain` and `check`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bpext
from bpext import backpack, check, explain, extend, extensions
from bpext.extensions import BatchGrad, GradientStatistic, ModuleExtension, Variance
from bpext.extensions.firstorder.base import FirstOrderBackpropExtension
from test.reference import per_sample_gradients


def first_order():
    others = extensions.BatchL2Grad(), extensions.SumGradSquared(), extensions.BatchDotGrad()
    return BatchGrad([2, 0, 2]), Variance(), extensions.ClippedGrad(0.1), *others


@pytest.fixture
def model():
    layers = nn.Linear(3, 4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 3)
    return nn.Sequential(*layers).double()


@pytest.fixture
def batch():
    return torch.randn(4, 3, dtype=torch.float64), torch.randint(3, (4,))


def row(table, name):
    return [line for line in table.splitlines() if line.startswith(name + " ")]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.spare = nn.Linear(3, 3), nn.Linear(3, 3)
        self.layer.bias.requires_grad_(False)

    def forward(self, x):
        return self.layer(self.layer(x).transpose(0, 1)).transpose(0, 1)


def test_explain_lists_each_use_and_the_idle_parameters():
    model = extend(Mixed())
    assert "No backward pass" in explain(model)
    with backpack(Variance()):
        model(torch.randn(4, 4, 3)).sum().backward()
    table = explain(model)
    assert isinstance(table, str) and repr(table) == table
    first, second = row(table, "layer.weight")
    assert "axis 0 of [4, 4, 3]" in first and "LinearDerivatives" in first
    assert "axis" in second and "use 2 of 2" in second
    assert "frozen" in row(table, "layer.bias")[0] and "unused" in row(table, "spare.weight")[0]
    assert len(row(explain(model.layer), "weight")) == 2


def test_explain_gives_many_equal_uses_one_row():
    (line,) = row(explain(nn.Sequential(*[nn.Linear(3, 3)] * 5), torch.randn(2, 3)), "0.weight")
    assert "uses 1-5 of 5; tied to 1.weight" in line


def test_explain_takes_example_inputs_and_shows_the_warnings():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    table = explain(model, input=torch.randn(4, 3))
    assert "axis 0 of [4, 3]" in row(table, "0.weight")[0] and "BatchNormWarning" in table
    assert "No backward pass" in explain(model)


@pytest.mark.filterwarnings("ignore::bpext.BatchNormWarning")
@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(
    "tool", [lambda m, x, y: explain(m, x), lambda m, x, y: check(m, F.cross_entropy, x, y)]
)
def test_the_tools_leave_no_trace(model, batch, tool, extended):
    model = nn.Sequential(nn.ReLU(inplace=True), model, nn.BatchNorm1d(3)).double()
    if extended:
        with backpack(BatchGrad()):
            extend(model)(batch[0] + 1).square().sum().backward()

    def state():
        tensors = [[p.grad, vars(p)] for p in model.parameters()]
        found = tensors, model.state_dict(), torch.get_rng_state(), batch
        return copy.deepcopy(found), explain(model), [set(vars(m)) for m in model.modules()]

    before = state()
    with backpack(Variance()):
        assert tool(model, *batch)
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_check_passes_the_first_order_extensions_with_dropout(model, batch, dtype):
    x, y = batch
    report = check(model.to(dtype), nn.CrossEntropyLoss(), x.to(dtype), y, *first_order())
    assert report and report.passed and len(report.comparisons) == 6 * 4
    assert "passed" in repr(report)


CURVATURE = ["DiagGGNExact", "BatchDiagGGNExact", "SqrtGGNExact", "DiagHessian", "BatchDiagHessian"]


@pytest.mark.parametrize("name", CURVATURE)
def test_check_knows_exact_curvature(model, batch, name):
    class Doubled(getattr(extensions, name)):
        def start(self, backward):
            super().start(backward)
            backward.at_end(lambda: getattr(model[0].bias, self.savefield).mul_(2))

    assert check(model, nn.CrossEntropyLoss(), *batch, getattr(extensions, name)())
    report = check(model, nn.CrossEntropyLoss(), *batch, Doubled())
    assert [failure.parameter for failure in report.failures] == ["0.bias"]


class BiasRule(ModuleExtension):
    def __init__(self, change):
        super().__init__(["bias"])
        self.change = change

    def bias(self, ext, module, g_inp, g_out, bpQuantities):
        return self.change(g_out[0]) if module.out_features == 4 else g_out[0]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda g: g * (1 + 1e-6), "relative error"),
        (lambda g: g.roll(1, 0), "relative error"),
        (lambda g: g.sum(0), "the shape is [4], and not [4, 4]"),
        (lambda g: g * torch.nan, "not finite"),
    ],
)
def test_check_names_the_parameter_of_a_wrong_rule(model, batch, change, text):
    extension = BatchGrad()
    extension.set_module_extension(nn.Linear, BiasRule(change), overwrite=True)
    report = check(model, F.cross_entropy, *batch, extension)
    assert not report and report.worst.parameter == "0.bias" and len(report.failures) == 1
    assert "FAILED" in repr(report) and text in repr(report)


def test_check_evaluates_a_users_statistic_on_the_loop(model, batch):
    class Largest(GradientStatistic):
        def evaluate(self, gradients):
            return {"largest": gradients.dense().amax(0), "count": len(gradients)}

    assert check(model, F.cross_entropy, *batch, Largest("largest"))


def test_check_takes_a_reference_for_an_unknown_quantity(model, batch):
    own = FirstOrderBackpropExtension("own", {nn.Linear: BiasRule(torch.clone)}, "SILENT")
    problem = model.eval(), F.cross_entropy, *batch, own
    with pytest.raises(bpext.UnsupportedError, match=r'references=\{"own"'):
        check(*problem)
    output = model(batch[0])
    gradients = per_sample_gradients(model, output, F.cross_entropy(output, batch[1]))
    assert check(*problem, references={"own": {"0.bias": gradients["0.bias"]}})
    report = check(*problem, references={"own": lambda gradients: gradients})
    assert {failure.parameter for failure in report.failures} == {"0.weight", "3.weight"}


class WithLoss(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.layer, self.returns = nn.Linear(3, 3).double(), returns

    def forward(self, x, labels):
        logits = self.layer(x)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return self.returns(loss, logits)


@pytest.mark.parametrize(
    ("returns", "loss"),
    [
        (lambda loss, logits: {"loss": loss, "logits": logits}, lambda out: out["loss"]),
        (lambda loss, logits: loss, lambda out: out),
        (lambda loss, logits: logits.flatten(0, 1), lambda out: out.sin().sum()),
    ],
    ids=["loss and logits", "only the loss", "folded"],
)
def test_check_takes_any_inputs_and_outputs(returns, loss):
    inputs = torch.randn(4, 2, 3).double(), torch.randint(3, (4, 2))
    assert check(WithLoss(returns), loss, inputs, BatchGrad(), Variance())
    assert check(WithLoss(returns), loss, dict(zip(["x", "labels"], inputs)))


def test_check_follows_batch_dim_and_a_final_state():
    model = extend(nn.GRU(3, 2).double(), batch_dim=1)
    x = torch.randn(4, 4, 3).double()
    assert check(model, lambda out: out[0].sin().sum() + out[1].square().sum(), x, *first_order())


def test_check_takes_the_samples_from_the_output_of_a_time_major_model():
    class LastStep(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][-1]

    model = nn.Sequential(LastStep(3, 2)).double()
    assert check(model, lambda out: out.sin().sum(), torch.randn(5, 3, 3).double())


def test_check_is_not_misled_by_gradients_that_are_only_rounding():
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(model, nn.Linear(4, 1), nn.Softmax(1))
    assert check(model, F.mse_loss, torch.randn(3, 3, 4), torch.randn(3, 3, 1), *first_order())


def test_check_leaves_out_a_penalty_as_the_results_do(model, batch):
    def loss(output, labels):
        return F.cross_entropy(output, labels) + model[0].weight.square().sum()

    with pytest.warns(bpext.OutsideGradientWarning):
        assert check(model, loss, *batch)


@pytest.mark.parametrize("tool", [explain, lambda model, x: check(model, torch.sum, x)])
def test_the_tools_do_not_initialise_lazy_layers(tool):
    with pytest.raises(bpext.UsageError, match="Call it once first"):
        tool(nn.LazyLinear(2), torch.randn(2, 3))


def test_check_says_when_it_has_no_loop():
    model = WithLoss(lambda loss, logits: loss.square())
    with pytest.raises(bpext.UnsupportedError, match="neither the sum nor the mean"):
        check(model, lambda out: out, (torch.randn(4, 2, 3).double(), torch.randint(3, (4, 2))))


def test_check_takes_a_functional_loss_for_curvature(model, batch):
    assert check(model, F.cross_entropy, *batch, extensions.DiagGGNExact())


def test_inputs_packed_wrongly_get_a_note_on_how_to_pass_them():
    model, x, y = nn.Linear(3, 2), torch.randn(5, 3), torch.randint(2, (5,))
    with pytest.raises(TypeError, match=r"bpext called `model\(Tensor, Tensor\)`"):
        bpext.check(model, nn.CrossEntropyLoss(), (x, y), BatchGrad())
    with pytest.raises(TypeError, match=r"bpext called `model\(tuple\)`"):
        bpext.explain(model, (x,))
    assert bpext.check(model, nn.CrossEntropyLoss(), x, y)
