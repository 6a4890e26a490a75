"""What the callbacks must log, from one float64 backward pass for each sample."""

import copy

import pytest
import torch
from torch import distributed

from test import reference

EVERY, QUANTILES = 2, (0, 0.5, 0.9)


class Witness:
    """As a callback's `identify`, it sees the measured batches, and the weights that they met."""

    def __init__(self, model, step, ids):
        self.model, self.step, self.ids, self.seen = model, step, ids, {}
        self.twin = reference.double_copy(model)

    def __call__(self, batch):
        weights = [p.detach().clone() for p in self.model.parameters()]
        self.seen.setdefault(self.step(), (weights, []))[1].append(copy.deepcopy(batch))
        return self.ids(batch)

    def check(self, logged, terms, tolerance):
        """`terms(model, batches)` gives each sample's part of the step's loss."""
        assert logged
        for step, found in logged.items():
            weights, batches = self.seen[step]
            if distributed.is_initialized():
                distributed.all_gather_object(both := [None, None], batches)
                batches = both[0] + both[1]
            for parameter, values in zip(self.twin.parameters(), weights):
                parameter.data.copy_(values)
            gradients = reference.gradients_of_terms(self.twin, terms(self.twin, batches))
            rows = torch.cat([g.reshape(len(g), -1) for g in gradients.values()], 1)
            norms, noise = rows.norm(dim=1), rows.var(0).sum().item()
            signal = rows.mean(0).square().sum().item() - noise / len(rows)
            top = norms.sort(descending=True)[0][:3]
            expected = {"samples": len(rows), "noise": noise}
            expected |= {f"norm_q{100 * q:g}": norms.quantile(q).item() for q in QUANTILES}
            expected |= {f"largest_{n}_norm": x.item() for n, x in enumerate(top, 1)}
            found = {name.removeprefix("bpext/"): value for name, value in found.items()}
            assert {name: found[name] for name in expected} == pytest.approx(
                expected, rel=tolerance
            )
            assert found["signal"] == pytest.approx(signal, abs=tolerance * (noise + abs(signal)))
            ratio = found["noise"] / found["signal"] if found["signal"] > 0 else float("inf")
            assert found["noise_scale"] == pytest.approx(ratio)
            ids = torch.cat([self.ids(batch) for batch in batches]).tolist()
            for n in range(1, len(top) + 1):
                norm = norms[ids.index(found[f"largest_{n}"])].item()
                assert norm == pytest.approx(found[f"largest_{n}_norm"], rel=tolerance)


def is_untouched(model):
    """Whether nothing of bpext is left on the model or in autograd."""
    modules, parameters = model.modules(), model.parameters()
    return (
        not any(name.startswith("_bpext") for module in modules for name in vars(module))
        and not any(hasattr(parameter, "batch_l2") for parameter in parameters)
        and torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
    )


def assert_same_training(model, twin, start, tolerance):
    """Relative to how far the weights have moved."""
    found, expected, start = (
        torch.cat([p.detach().flatten() for p in one.parameters()]) for one in (model, twin, start)
    )
    assert (found - expected).norm() < tolerance * (expected - start).norm()


class CountingBackend:
    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run
