"""A model, a loss and batches, which must give the same function each time that they are read."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from bpext.core.recording.records import tensors_in
from bpext.core.torch_api import eagerly
from bpext.diagnosis.trial import without_trace
from bpext.errors import UnsupportedError, UsageError, listed
from bpext.instrument import temporarily_extended
from bpext.study.batches import pairs, progress_bar
from bpext.study.normalizers import Stated
from bpext.study.ranks import Ranks
from bpext.study.setting import Setting, trainable


class Batch(NamedTuple):
    """A batch after its forward pass.

    Attributes:
        value: Its loss.
        count: What that divides by.
        factor: What turns it into the plain sum of its terms; 0 if it is 0/0.
    """

    inputs: Any
    targets: Any
    value: Tensor
    count: float  # type: ignore[assignment]
    factor: float


class Totals(NamedTuple):
    """What a reading saw: the sums of the batches' `count`, loss terms and leading sizes."""

    count: float = 0  # type: ignore[assignment]
    value: float = 0
    rows: float = 0


class _Function(nn.modules.loss._Loss):
    """A loss function as a module, which can be extended to show where the model ends."""

    def __init__(self, function: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, outputs: Any, targets: Any) -> Tensor:
        return self.function(outputs, targets)


class Problem(Setting):
    """A model, a loss and batches, given as to `accumulate`. `seed` replaces the global generator.

    Attributes:
        parameters: The model's trainable parameters, by name.
        names: Their names, by `id`.
        dtype: The dtype of vectors and sums: the widest of the parameters', and at least float32.
        coarsest: The dtype with fewest digits among the parameters and the outputs so far.
        dtypes: All of theirs.
        totals: The totals of the first reading, over all ranks.
        keeps_order: The samples must come in the same order in each reading.
        order: If so, a digest of this rank's batches in the first reading.
    """

    keeps_order = False

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor] | None,
        batches: Iterable[Any],
        group: distributed.ProcessGroup | None,
        progress: bool,
        unpack: Callable[[Any], tuple[Any, Any]] | None,
        forward: Callable[[nn.Module, Any], Any] | None,
        normalizer: Stated,
        seed: int,
        read_once: bool = False,
    ) -> None:
        self.ranks = Ranks(group, model)
        with self.ranks.together():
            super().__init__(model, loss, batches, group, unpack, forward, normalizer)
            self.parameters = _trainable(self.model)
            if isinstance(batches, Iterator) and not read_once:
                raise UsageError(
                    f"The batches may be read more than once, which a {type(batches).__name__} "
                    "does not allow: it is an iterator, and is used up after one reading. Pass a "
                    "list, a DataLoader, or an object whose `__iter__` starts anew."
                )
        self.loss: nn.Module = (
            self.loss if isinstance(self.loss, nn.Module) else _Function(self.loss)
        )
        self.progress, self.seed = progress and not self.ranks.rank, seed
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.shapes = {name: tuple(p.shape) for name, p in self.parameters.items()}
        self.ranks.require_same("parameters or losses", (self.shapes, self.normalizer.averages))
        dtypes = sorted({p.dtype for p in self.parameters.values()}, key=_rounding)
        self.dtype, self.coarsest = torch.promote_types(dtypes[0], torch.float32), dtypes[-1]
        self.dtypes = set(dtypes)
        self.device = next(iter(self.parameters.values())).device
        self._devices = {parameter.device for parameter in self.model.parameters()}
        self._accelerators = [device for device in self._devices if device.type != "cpu"]
        self.totals: Totals | None = None
        self._readings, self.order = 0, 0

    def divisor(self, samples: int | None = None) -> float:
        """Return what one pass over all the data would divide by, and raise if that is 0.

        A mean over samples' own losses divides by their number instead: pass this rank's.
        """
        assert self.totals is not None
        divisor = self.divisor_for(self.totals.count)
        if samples is not None and self.normalizer.averages:
            return int(sum(self.ranks.gather(samples)))
        return divisor

    def read(self, work: Callable[[Batch], object], title: str = "", extends: bool = True) -> None:
        """Give each batch to `work`, and leave no trace. With a `title`, show the progress."""
        own, order = Totals(), 0
        if self.totals is None:
            self.warn_of_batch_statistics()
        device = self.device if len(self._devices) == 1 else None
        bar = progress_bar(self.batches, self.progress and bool(title), title)
        with self.ranks.together(), self._prepared(extends), bar as advance:
            for number, (inputs, targets) in enumerate(pairs(self.batches, self.unpack, device)):
                batch = self._evaluate(inputs, targets)
                terms = batch.factor * batch.value.item() if batch.factor else 0
                if not abs(terms) < float("inf"):
                    raise UsageError(
                        f"The loss of batch {number} is {terms}, so it has no derivatives. Check "
                        "that batch and the parameters for values that are not finite."
                    )
                tensors = [x for x in tensors_in((inputs, targets)) if x.ndim]
                rows = len(tensors[0]) if tensors else 1
                own = Totals(own.count + batch.count, own.value + terms, own.rows + rows)
                if self.keeps_order:
                    order = hash((order, *map(_digest, tensors)))
                work(batch)
                del batch  # Its graph would live through the next forward pass.
                advance()
        found, dtypes = zip(*self.ranks.gather((own, self.coarsest)))
        self.coarsest = max(dtypes, key=_rounding)
        self._compare(Totals(*map(sum, zip(*found))), order)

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
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(without_trace(self.model, self.loss))
            stack.enter_context(eagerly())
            if extends:
                stack.enter_context(temporarily_extended(self.model))
                stack.enter_context(temporarily_extended(self.loss))
            # Other numbers in each reading, or else a random loader would go unnoticed.
            # `without_trace` restores the generators.
            self._readings += 1
            seed = hash((self.seed, self._readings, self.ranks.rank)) % 2**32
            torch.default_generator.manual_seed(seed)
            for device in self._accelerators:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield

    def _evaluate(self, inputs: Any, targets: Any) -> Batch:
        count = self.normalizer(inputs, targets)
        loss, factor = self.normalizer.for_batch(count)
        loss = self.loss if loss is self.normalizer.loss else loss

        def run() -> list[Tensor]:
            outputs, value = self.run(loss, inputs, targets)
            return [value, *(x for x in tensors_in(outputs) if x.requires_grad)]

        before = self._random_state()
        results = run()
        drew = not all(map(torch.equal, before, self._random_state()))
        self.dtypes.update(x.dtype for x in results)
        self.coarsest = max(self.coarsest, *(x.dtype for x in results), key=_rounding)
        # Equal outputs prove nothing in training mode: a dropout may feed a weight of zeros.
        is_random = drew and any(module.training for module in self.model.modules())
        if self.totals is None and drew and not is_random:
            earlier = [x.detach() for x in results]
            del results
            results = run()
            is_random = len(earlier) != len(results) or not all(map(_equal, earlier, results))
        if is_random:
            raise UsageError(
                "The model or the loss is random, or changes as it runs, so each pass would see "
                "another function. Call `model.eval()` to switch dropout off, and draw any other "
                "noise ahead, as a part of the batches."
            )
        return Batch(inputs, targets, results[0], count, factor)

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
        size = abs(first.value) + (first.count if self.normalizer.averages else first.rows) / 100
        same_count = (
            not self.normalizer.averages or abs(found.count - first.count) <= 1e-9 * first.count
        )
        if (
            not same_count
            or abs(found.value - first.value) > _rounding(self.coarsest) ** 0.5 / 4 * size
        ):
            raise UsageError(
                f"Two readings of the batches gave different losses, whose terms add up to "
                f"{first.value:.8g} and {found.value:.8g}. If the model has changed since, make a "
                "new operator. Else the model or the batches are random: call `model.eval()`, and "
                "use a loader without random augmentation, and without `drop_last` if it shuffles."
            )
        if order != self.order:
            raise UsageError(SHUFFLED)


SHUFFLED = (
    "The samples come in another order in each reading, so the scores could not be matched with "
    "them. Pass a loader with shuffle=False and in_order=True, and no random sampler."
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


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.nan_to_num())


def _digest(tensor: Tensor) -> float:
    """Return a number that changes when rows trade places."""
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_complex() or not tensor.numel():
        return 0
    sums = tensor.detach().reshape(len(tensor), -1).float().nan_to_num(0, 0, 0).sum(1).cpu()
    return float(sums.double() @ torch.arange(1, len(sums) + 1, device="cpu").double().sqrt())
