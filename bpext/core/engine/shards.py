"""A pass through modules that `fully_shard` has sharded.

The graph's leaves are FSDP's unsharded parameters, whose memory is there only while their group
has its turn. Whatever communicates here does so at the same point of the graph on every rank.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from bpext.core import torch_api
from bpext.core.engine.delivery import Delivery, Routes
from bpext.core.engine.plan import Plan
from bpext.core.graph.operations import Operation
from bpext.core.recording.survey import Survey
from bpext.core.torch_api import ShardGroup


def shards_in(survey: Survey) -> Shards | None:
    """Find the sharded parameters, and let `survey` know each by its sharded self too."""
    modules = (module for root in survey.roots for module in root.modules())
    groups = torch_api.shard_groups(modules, survey.scan.nodes)
    return Shards(groups, survey) if groups else None


class Shards:
    """FSDP's groups in one pass.

    Attributes:
        homes: The number of each parameter's group, by the `id` of the unsharded one.
        can_lend: The ranks have yet to agree on whether any of them needs the weights.
        is_running: The plans are made.
        on_results: Called with the sharded parameters of a group once their results are final,
            and with the number of samples.
    """

    on_results: Callable[[list[Tensor], int], None] | None = None

    def __init__(self, groups: list[ShardGroup], survey: Survey) -> None:
        self.groups, self.homes = groups, {}
        self._owners: dict[int, Tensor] = {}
        for number, group in enumerate(groups):
            for owner, whole, *others in group.parameters():
                self.homes[id(whole)] = number
                for twin in (whole, *others):
                    self._owners[id(twin)] = torch_api.owners[twin] = owner
                    if vars(twin) is not vars(owner):  # A result is to be on whichever is read.
                        vars(owner).update(vars(twin))
                        twin.__dict__ = vars(owner)
                if (place := survey.leaf_places.get(id(whole))) is not None:
                    survey.leaf_places.update({id(twin): place for twin in (owner, *others)})
        self._planning = ExitStack()
        self.can_lend, self.is_running = True, False
        self._unsettled: Counter[int] = Counter()
        self._samples = 0

    def owners(self, parameters: Iterable[Any]) -> list[Any]:
        """Return the parameters that the user knows these as."""
        return [self._owners.get(id(parameter), parameter) for parameter in parameters]

    # Planning may read weights, which no rank can fetch alone.

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Spans the pass. Until `begin`, all weights are gathered as soon as one is asked for."""
        torch_api.lenders.append(self)
        try:
            yield
        except BaseException:
            if not self.is_running:
                self.begin()
                for group in self.groups:
                    group.reshard()
            raise
        finally:
            torch_api.lenders.remove(self)

    def lend(self) -> None:
        self._agree(True)

    def begin(self, plans: Iterable[Plan] = ()) -> None:
        """Note that the plans are made. What was gathered stays until FSDP frees it."""
        for plan in plans:
            self._samples = max([self._samples, *plan.batch_sizes()])
            # A walk passes through shared operations ahead of their turn.
            for op in plan.uses.keys() & plan.layouts.shared.keys():
                if torch_api.may_read_freed_memory(op.node):
                    self.lend()
        self.is_running = True
        with self._planning:
            self._agree(False)

    def _agree(self, needs_weights: bool) -> None:
        if not self.can_lend:
            return
        self.can_lend = False
        freed = [group for group in self.groups if not group.is_whole]
        ranks = {group.ranks for group in freed}
        if not needs_weights and all(one.size() == 1 for one in ranks):
            return
        with torch_api.without_modes():
            if freed:
                flag = torch.tensor(int(needs_weights), device=freed[0].device)
                distributed.all_reduce(flag, group=ranks.pop() if len(ranks) == 1 else None)
                needs_weights = bool(flag)
            if not needs_weights:
                return
            for group in freed:
                group.gather()
        # Reading what a checkpoint has saved runs its modules.
        self._planning.enter_context(torch_api.without_resharding(self.groups))

    # Results

    def in_order(self, leaf: Operation) -> int:
        """Return a key by which all ranks sort alike, one group after the other."""
        return self.homes.get(id(leaf.leaf), -1)

    def expect(self, leaves: Iterable[Operation]) -> None:
        self._unsettled.update(map(self.in_order, leaves))

    def settle(self, leaf: Operation) -> None:
        self._unsettled[number := self.in_order(leaf)] -= 1
        if self.on_results is not None and number >= 0 and not self._unsettled[number]:
            self.on_results(
                [owner for owner, *_ in self.groups[number].parameters()], self._samples
            )


class ShardedDelivery(Delivery):
    """Hands each total over at once, since FSDP reduces a group's gradients when its turn ends.

    A sum that has waited for the whole model's norm comes later. FSDP is then made to reduce again.
    """

    def __init__(self, routes: Routes, shards: Shards) -> None:
        super().__init__(routes)
        self.shards, self._missing = shards, Counter(map(shards.in_order, routes))

    def supply(self, leaf: Operation, total: Tensor) -> None:
        super().supply(leaf, total.detach())  # A leaf would copy one that the caller holds.
        torch_api.accumulate_within_pass(*self.take())
        self._missing[number := self.shards.in_order(leaf)] -= 1
        if number >= 0 and not self._missing[number]:
            self.shards.groups[number].reduce_if_late()
