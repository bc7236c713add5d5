"""What a scope holds: a value for each shard, in the workers' memory, disks or GPUs."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from dasktrain._sizeof import Sized
from dasktrain.runtime import disk, shelves
from dasktrain.runtime.executor import Key

#: A function and its arguments, which may include references to held values.
Call = tuple[Any, ...]


@dataclass(frozen=True)
class Lineage:
    """Calls, with the keyed graph nodes and the user's graph that they refer to."""

    calls: Sequence[Call]
    helpers: Sequence[Any] = ()
    base: HighLevelGraph | None = None


class StorageLevel(enum.Enum):
    """Dask holds only values in memory, so a task that reads any other is pinned strictly."""

    MEMORY = enum.auto()
    DISK = enum.auto()
    GPU = enum.auto()


@dataclass(eq=False)
class ShardedData:
    """One value for each shard. ``addresses`` has their workers, or is empty if Dask chose."""

    keys: list[Key]
    addresses: list[str]
    recomputable: bool = True
    level: StorageLevel = StorageLevel.MEMORY
    #: Shards on one worker can share a key, whose value is then a list. This has each shard's index
    #: in that list, or None where it has its own key. It is empty if no key is shared.
    item_indices: list[int | None] = field(default_factory=list)
    #: In place of ``keys``, each shard's file or its slot on a GPU.
    locations: list[Any] = field(default_factory=list)
    #: On disk, each shard's bytes, and how to recompute those of a lost worker.
    sizes: list[int] = field(default_factory=list)
    lineage: Lineage | None = None
    #: The workers that a rebalancing has chosen, until the shards have moved there.
    targets: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.keys or self.locations)

    def ref(self, index: int) -> Any:
        """Return what stands for a shard's value among the arguments of a task."""
        if self.level is StorageLevel.MEMORY:
            return self.select_item(index, TaskRef(self.keys[index]))
        read = disk.read if self.level is StorageLevel.DISK else shelves.look_up
        return Task(None, read, self.locations[index])

    def select_item(self, index: int, key_ref: Any) -> Any:
        """Turn a reference to the key of shard ``index`` into one to the shard's value."""
        item = self.item_indices[index] if self.item_indices else None
        return key_ref if item is None else Task(None, operator.getitem, key_ref, item)


class InlineData(ShardedData):
    """A small value for each shard, which travels inside the tasks that read it."""

    @classmethod
    def create(cls, values: Sequence[Any], addresses: Sequence[str]) -> InlineData:
        return cls([], list(addresses), locations=list(values))

    def ref(self, index: int) -> DataNode:
        return DataNode(None, self.locations[index])


#: Where new shards go: beside existing ones, or where ``Scope.assign_workers`` put them.
Placement = ShardedData | Sequence[str]


def get_addresses(placement: Placement) -> list[str]:
    return list(placement.addresses if isinstance(placement, ShardedData) else placement)


def group_by_worker(placement: Placement) -> dict[str, list[int]]:
    """Return the indices of each worker's shards."""
    indices: dict[str, list[int]] = {}
    for index, address in enumerate(get_addresses(placement)):
        indices.setdefault(address, []).append(index)
    return indices


@dataclass(frozen=True)
class Bundle(Sized):
    """A shard in several members, which share the memory of the user's persisted chunks.

    ``tree_reduce`` adds up its members' results, ``Scope.map`` maps them, and ``upload`` joins.
    """

    members: list[Any]


def map_members(function: Callable[..., Any], shard: Any, *args: Any) -> Any:
    if isinstance(shard, Bundle):
        return Bundle([function(member, *args) for member in shard.members])
    return function(shard, *args)
