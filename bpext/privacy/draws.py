"""The private loader. Each batch tells which draw it is of, whatever loader passes it on.

BatchMemoryManager and the trainers build loaders of their own from this one's data set, sampler and
collate function. So those three do all the work, and hand the draw from one to the next.
"""

from __future__ import annotations

import itertools
import secrets
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import Generator, distributed
from torch.utils import data

from bpext.errors import PrivacyError
from bpext.privacy.collating import Collated, Collation
from bpext.privacy.knowledge import Draw, Piece, Run, refuse
from bpext.privacy.tracker import tracker

_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def unseeded(device: torch.device | str = "cpu") -> Generator:
    """Make a generator that follows no seed of the user's."""
    return Generator(device).manual_seed(secrets.randbits(63))


@dataclass(frozen=True)
class Pick:
    """An index into the data set, with its place in a draw."""

    index: int
    draw: Draw
    place: int

    def __index__(self) -> int:
        return self.index


class Sampler(UniformWithReplacementSampler):
    """Draws from `population` by Poisson sampling, or else numbers the `fixed` batches.

    Each rank draws for all examples and keeps its own, so equal seeds do no harm. Without a
    `rate`, an epoch of `steps` draws takes each example once on average.
    """

    def __init__(
        self,
        run: Run,
        population: Sequence[int],
        steps: int,
        generator: Generator,
        group: Any = None,
        fixed: Any = None,
        rate: float | None = None,
    ) -> None:
        super().__init__(num_samples=len(population), sample_rate=rate or 1 / steps, steps=steps)
        self.run, self.population, self.generator, self.fixed = run, population, generator, fixed
        self.rank: int = 0 if group is None else group.rank()
        self.ranks: int = 1 if group is None else group.size()

    def __iter__(self) -> Iterator[list[Pick]]:
        epoch = next(_numbers)
        self.run.open_epochs.add(epoch)
        try:
            for indices in self.fixed or (self._draw() for _ in range(self.steps)):
                draw = Draw(epoch, next(_numbers), len(indices) or 1, not len(indices))
                # Not every model can run on no examples.
                members = enumerate(indices or self.population[:1])
                yield [Pick(int(index), draw, place) for place, index in members]
        finally:
            self.run.open_epochs.discard(epoch)
            tracker().end_if_done()

    def _draw(self) -> list[int]:
        with tracker().paused():
            # Float32 gives Opacus's batches for the same seed, but is too coarse for a small rate.
            dtype = torch.float32 if self.sample_rate > 2**-12 else torch.float64
            device = self.generator.device
            chances = torch.rand(
                self.num_samples, dtype=dtype, device=device, generator=self.generator
            )
            drawn = (chances < self.sample_rate).nonzero().flatten().tolist()
        return [self.population[n] for n in drawn if n % self.ranks == self.rank]


def population_of(loader: data.DataLoader[Any], is_shared: bool) -> Sequence[int]:
    """Return the indices that a loader's sampler goes through, each once in an epoch."""
    part = loader.dataset
    if isinstance(part, data.Subset) and len(set(map(int, part.indices))) < len(part.indices):
        refuse("The Subset repeats examples", "Take each once, and weight its loss instead.")
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(loader.batch_sampler, Sampler):
        return loader.batch_sampler.population
    if type(loader.batch_sampler) is data.BatchSampler:
        everything = range(len(loader.dataset)) if hasattr(loader.dataset, "__len__") else ()
        if type(sampler) is data.SubsetRandomSampler:
            sampler = list(map(int, sampler.indices))
        if isinstance(sampler, (list, range)) and len(set(sampler)) == len(sampler):
            return sampler
        is_whole = type(sampler) in (data.SequentialSampler, data.RandomSampler)
        if is_whole and len(sampler) == len(everything) and not getattr(sampler, "replacement", 0):
            return everything
        if type(sampler) is data.DistributedSampler and is_shared and distributed.is_initialized():
            return everything
    raise PrivacyError(
        f"The loader's sampler, {type(sampler or loader.batch_sampler).__name__}, cannot be turned "
        "into Poisson sampling, which takes each example with the same probability. Pass a loader "
        "of a data set with a length and with a batch_size, and use a Subset for a part of it."
    )


class Fetched(list[Any]):
    """The examples of a piece."""

    def __init__(self, examples: Iterable[Any], picks: list[Pick]) -> None:
        super().__init__(examples)
        self.picks = picks

    def part(self, numbers: list[int]) -> Fetched:
        return Fetched([self[n] for n in numbers], [self.picks[n] for n in numbers])


class Examples(data.Dataset[Any]):
    """The user's data set, which also takes picks."""

    def __init__(self, dataset: Any) -> None:
        self._dataset: Any = dataset._dataset if isinstance(dataset, Examples) else dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __getitems__(self, picks: list[Any]) -> list[Any]:
        indices = [pick.index if isinstance(pick, Pick) else pick for pick in picks]
        with tracker().paused():
            fetch = getattr(self._dataset, "__getitems__", None)
            # Given several indices, it may pad or scale them together, as `with_transform` does.
            examples = [x for n in indices for x in (fetch([n]) if fetch else [self._dataset[n]])]
        if len(examples) != len(picks):
            refuse("The data set's `__getitems__` joins the examples", "Let it return their list.")
        draws = {getattr(pick, "draw", None) for pick in picks}
        if len(draws) != 1 or None in draws or len(set(picks)) < len(picks):
            return examples
        return Fetched(examples, picks)


class Collate:
    """Collates a piece, and has it followed in the process that trains."""

    def __init__(self, run: Run, collation: Collation, pins: bool) -> None:
        self.collation, self.key, self.pins = collation, id(run), pins
        _runs[self.key] = run

    def __call__(self, examples: list[Any]) -> Any:
        if not isinstance(examples, Fetched):
            return self.collation.collate(examples)
        with tracker().paused():
            collated = self.collation(list(examples))
        contents = self.key, examples.picks, collated, self.pins
        return _receive(*contents) if data.get_worker_info() is None else _Parcel(contents)


@dataclass
class _Parcel:
    """A batch on its way from a worker. It arrives as the batch itself."""

    contents: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.contents


def _receive(key: int, picks: list[Pick], collated: Collated, pins: bool) -> Any:
    with tracker().paused():
        if pins and torch.cuda.is_available():
            # The loader's own thread for pinning would copy the tensors unseen.
            for x, _ in collated.owned:
                x.data = x.pin_memory()
        if (run := _runs.get(key)) is not None:
            places = frozenset(pick.place for pick in picks)
            piece = Piece(run, picks[0].draw, places, len(picks), collated.shows_size)
            tracker().receive(piece, collated.owned)
    return collated.batch


def private_loader(loader: data.DataLoader[Any], sampler: Sampler) -> data.DataLoader[Any]:
    """Make a loader like the user's that yields the sampler's draws."""
    collate = loader.collate_fn
    collate = collate.collation.collate if isinstance(collate, Collate) else collate
    collation = Collation(collate, sampler.run.batch_dim, sampler.run.padding_is_masked)
    names = "num_workers timeout worker_init_fn multiprocessing_context prefetch_factor"
    options = {name: getattr(loader, name) for name in (*names.split(), "persistent_workers")}
    private = data.DataLoader(
        Examples(loader.dataset),
        batch_sampler=sampler,
        collate_fn=Collate(sampler.run, collation, loader.pin_memory),
        generator=loader.generator,
        **options,
    )
    vars(private)["sample_rate"] = sampler.sample_rate
    return private
