"""Partition the vocabulary into one group of words for each shard."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dasktrain._jit import kernel
from dasktrain._sizeof import Sized


@dataclass(frozen=True)
class VocabularyPartition(Sized):
    """Training numbers words by *slot*, so that group ``g`` is ``starts[g]`` to ``starts[g + 1]``.

    ``slots`` has the slot of each frequency rank, and ``groups`` the group of each slot.
    """

    slots: np.ndarray
    groups: np.ndarray
    starts: np.ndarray

    @classmethod
    def balance(
        cls, work: np.ndarray, group_count: int, *, shuffle: bool = False
    ) -> VocabularyPartition:
        """Give each group the same ``work``, which falls with the rank, and words of all ranks.

        Without ``shuffle``, the words of a group are in order of rank.
        """
        owners = _assign_groups(work.astype(np.float64), group_count)
        ranks = np.random.RandomState(0).permutation(len(work)) if shuffle else np.arange(len(work))
        ranks = ranks[np.argsort(owners[ranks], kind="stable")]
        slots, groups = np.empty(len(work), np.int32), owners[ranks]
        slots[ranks] = np.arange(len(work))
        return cls(slots, groups, np.searchsorted(groups, np.arange(group_count + 1)))

    @property
    def group_count(self) -> int:
        return len(self.starts) - 1

    def get_slots(self, group: int) -> slice:
        return slice(int(self.starts[group]), int(self.starts[group + 1]))

    def order_by_slot(self, by_rank: np.ndarray) -> np.ndarray:
        values = np.empty_like(by_rank)
        values[self.slots] = by_rank
        return values

    def compute_max_fraction(self, work: np.ndarray) -> float:
        """Return the largest fraction that a group has of ``work``, which is indexed by rank."""
        return float(np.bincount(self.groups[self.slots], work).max() / work.sum())


@kernel(exact=True)
def _assign_groups(work: np.ndarray, group_count: int) -> np.ndarray:
    """Give each word to the least loaded group, which is the root of a binary heap."""
    heap, loads = np.arange(group_count), np.zeros(group_count)
    owners = np.empty(len(work), np.uint16)
    for rank in range(len(work)):
        group, load, parent = heap[0], loads[0] + work[rank], 0
        while 2 * parent + 1 < group_count:
            left, right = 2 * parent + 1, min(2 * parent + 2, group_count - 1)
            child = right if (loads[right], heap[right]) < (loads[left], heap[left]) else left
            if (load, group) < (loads[child], heap[child]):
                break
            loads[parent], heap[parent] = loads[child], heap[child]
            parent = child
        loads[parent], heap[parent], owners[rank] = load, group, group
    return owners
