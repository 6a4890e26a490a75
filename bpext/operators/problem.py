"""A model, a loss and batches, which must give the same function each time that they are read."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bpext.core.recording.records import tensors_in
from bpext.core.torch_api import eagerly
from bpext.diagnosis.trial import without_trace
from bpext.errors import UnsupportedError, UsageError, listed
from bpext.study.setting import Batch, Setting, Totals, trainable

#: So many batches are enough to show that a loader shuffles.
_BATCHES_COMPARED = 16


class _Function(nn.modules.loss._Loss):
    """A loss function as a module, which can be extended to show where the model ends."""

    def __init__(self, function: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, outputs: Any, targets: Any) -> Tensor:
        return self.function(outputs, targets)


@dataclass(eq=False)
class Problem(Setting):
    """A model, a loss and batches, given as to `accumulate`. `seed` replaces the global generator.

    Attributes:
        parameters: The model's trainable parameters, by name.
        names: Their names, by `id`.
        dtype: The dtype of vectors and sums: the widest of the parameters', and at least float32.
        dtypes: Those of the parameters, and of all ranks' outputs so far.
        totals: The totals of the first reading, over all ranks.
        keeps_order: The samples must come in the same order in each reading.
        order: If so, a digest of this rank's batches in the first reading.
    """

    seed: int = 0
    read_once: bool = False
    keeps_order: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.ranks.together():
            self.parameters = _trainable(self.model)
            if isinstance(self.batches, Iterator) and not self.read_once:
                raise UsageError(
                    "The batches may be read more than once, which a "
                    f"{type(self.batches).__name__} does not allow: it is an iterator, and is used "
                    "up after one reading. Pass a list, a DataLoader, or an object whose "
                    "`__iter__` starts anew."
                )
        loss = self.criterion
        self.criterion: nn.Module = loss if isinstance(loss, nn.Module) else _Function(loss)
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.shapes = {name: tuple(p.shape) for name, p in self.parameters.items()}
        self.ranks.require_same("parameters or losses", (self.shapes, self.normalizer.averages))
        self.size = sum(parameter.numel() for parameter in self.parameters.values())
        self.dtypes = {parameter.dtype for parameter in self.parameters.values()}
        self.dtype = torch.promote_types(min(self.dtypes, key=_rounding), torch.float32)
        self.device = next(iter(self.parameters.values())).device
        self._accelerators = [device for device in self.devices if device.type != "cpu"]
        self.totals: Totals | None = None
        self._readings, self.order = 0, 0
        self._start: tuple[int, ...] = ()

    @property
    def coarsest(self) -> torch.dtype:
        return max(self.dtypes, key=_rounding)

    def divisor(self, samples: int | None = None) -> float:
        """Return what one pass over all the data would divide by, and raise if that is 0.

        A mean over samples' own losses divides by their number instead: pass this rank's.
        """
        assert self.totals is not None
        divisor = self.divisor_for(self.totals.divisor)
        if samples is not None and self.normalizer.averages:
            return int(sum(self.ranks.gather(samples)))
        return divisor

    def read(self, work: Callable[[Batch], object], title: str = "", extends: bool = True) -> None:
        """Give each batch to `work`, and leave no trace. With a `title`, show the progress."""
        digests: list[int] = []

        def checked(batch: Batch) -> None:
            if not math.isfinite(batch.terms):
                raise UsageError(
                    f"The loss of batch {len(digests)} is {batch.terms}, so it has no derivatives. "
                    "Check that batch and the parameters for values that are not finite."
                )
            digests.append(_digests(batch.inputs, batch.targets) if self.keeps_order else 0)
            work(batch)

        if self.totals is None:
            self.warn_of_batch_statistics()
        with self.ranks.together(), self._prepared(extends):
            own = self.each_batch(checked, title)
        self.dtypes.update(*self.ranks.gather(self.dtypes))
        self._compare(own.over(self.ranks), hash(tuple(digests)) if self.keeps_order else 0)

    def starts_otherwise(self) -> bool:
        """After a single reading, load the first batches again, without the model, and compare."""
        if self._readings > 1:
            return False
        with self._prepared(extends=False):
            first = itertools.islice(self.pairs(self.batches), len(self._start))
            return any(_digests(*pair) != digest for pair, digest in zip(first, self._start))

    def summed(self, sums: dict[Any, Tensor]) -> dict[Any, Tensor]:
        """Add up the ranks' tensors. One that a rank lacks counts as zero."""
        if self.ranks.size == 1:
            return sums
        listings = self.ranks.gather({key: (x.shape, x.dtype) for key, x in sums.items()})
        kinds, device = dict(ChainMap(*listings)), self.device
        own = [
            sums[key].to(device) if key in sums else torch.zeros(shape, dtype=dtype, device=device)
            for key, (shape, dtype) in kinds.items()
        ]
        return dict(zip(kinds, self.ranks.add_up(own)))

    @contextmanager
    def _prepared(self, extends: bool) -> Iterator[None]:
        if list(map(id, _trainable(self.model).values())) != list(self.names):
            raise UsageError(
                "Parameters were frozen, unfrozen or replaced since the operator was made. Make "
                "a new one."
            )
        undone = without_trace(self.model, self.criterion, extended=extends)
        with torch.inference_mode(False), undone, eagerly():
            # Other numbers in each reading, or else a random loader would go unnoticed.
            # `without_trace` restores the generators.
            self._readings += 1
            seed = hash((self.seed, self._readings, self.ranks.rank)) % 2**32
            torch.default_generator.manual_seed(seed)
            for device in self._accelerators:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield

    def evaluate(self, inputs: Any, targets: Any) -> Batch:
        if self.keeps_order and self.totals is None and len(self._start) < _BATCHES_COMPARED:
            self._start += (_digests(inputs, targets),)  # The model may change them in place.
        before = self._random_state()
        batch, outputs = self.run(inputs, targets)
        drew = not all(map(torch.equal, before, self._random_state()))
        results = _results(batch, outputs)
        self.dtypes.update(x.dtype for x in results)
        # Equal outputs prove nothing in training mode: a dropout may feed a weight of zeros.
        is_random = drew and any(module.training for module in self.model.modules())
        if self.totals is None and drew and not is_random:
            del batch, outputs
            batch, outputs = self.run(inputs, targets)
            again = _results(batch, outputs)
            is_random = len(results) != len(again) or not all(map(_equal, results, again))
        if is_random:
            raise UsageError(
                "The model or the loss is random, or changes as it runs, so each pass would see "
                "another function. Call `model.eval()` to switch dropout off, and draw any other "
                "noise ahead, as a part of the batches."
            )
        return batch

    def _random_state(self) -> list[Tensor]:
        states = [torch.get_device_module(x).get_rng_state(x) for x in self._accelerators]
        return [torch.get_rng_state(), *states]

    def _compare(self, found: Totals, order: int) -> None:
        first = self.totals
        if first is None:
            if not found.rows:
                raise UsageError("There are no samples: the batches are empty, or used up.")
            self.totals, self.order = found, order
            return
        if not found.rows:
            raise UsageError(
                "The batches cannot be read twice: a second reading gave none. Pass a list, a "
                "DataLoader, or an object whose `__iter__` starts anew."
            )
        # A loss near zero is the difference of numbers that are not.
        averages = self.normalizer.averages
        size = abs(first.terms) + (first.divisor if averages else first.rows) / 100
        has_same_count = not averages or math.isclose(found.divisor, first.divisor, rel_tol=1e-9)
        has_moved = abs(found.terms - first.terms) > _rounding(self.coarsest) ** 0.5 / 4 * size
        if has_moved or not has_same_count:
            raise UsageError(
                f"Two readings of the batches gave different losses, whose terms add up to "
                f"{first.terms:.8g} and {found.terms:.8g}. If the model has changed since, make a "
                "new operator. Else the model or the batches are random: call `model.eval()`, and "
                "use a loader without random augmentation, and without `drop_last` if it shuffles."
            )
        if order != self.order:
            raise UsageError(SHUFFLED)


SHUFFLED = (
    "The samples change or come in another order in each reading, so the scores could not be "
    "matched with them. Pass a loader with shuffle=False and in_order=True, and nothing random in "
    "its sampler or stream. Or pass `list(loader)`, whose order you can look up."
)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    found = trainable(model)
    if odd := [name for name, p in found.items() if p.is_complex() or p.layout != torch.strided]:
        raise UnsupportedError(
            f"{listed(odd)} is complex or sparse, and bpext handles dense real parameters. Store "
            "it as one (see torch.view_as_real), or freeze it."
        )
    return found


def _rounding(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _results(batch: Batch, outputs: Any) -> list[Tensor]:
    return [x.detach() for x in (batch.value, *tensors_in(outputs)) if x.requires_grad]


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def _digests(inputs: Any, targets: Any) -> int:
    return hash(tuple(map(_digest, tensors_in((inputs, targets)))))


def _digest(tensor: Tensor) -> float:
    """Return a number that changes when rows trade places."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_complex() or not (tensor.ndim and tensor.numel()):
        return 0
    sums = tensor.detach().reshape(len(tensor), -1).float().nan_to_num(0, 0, 0).sum(1).cpu()
    return float(sums.double() @ torch.arange(1, len(sums) + 1, device="cpu").double().sqrt())
