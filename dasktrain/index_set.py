"""Sets of column numbers, whose every operation costs what the members do, not the width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dasktrain._jit import count_ones, helper, kernel, prefetch, unsigned
from dasktrain._sizeof import Sized


@dataclass(frozen=True)
class IndexSet(Sized):
    """A subset of ``range(size)``.

    ``packed`` is the sorted members (int32) or a bitmap (uint64), whichever is smaller.
    """

    size: int
    count: int
    packed: np.ndarray

    @classmethod
    def from_sorted(cls, members: np.ndarray, size: int) -> IndexSet:
        """Build the set from increasing, distinct int32 members."""
        if _list_is_smaller(len(members), size):
            return cls(size, len(members), members)
        return cls(size, len(members), _bitmap([members], size))

    @classmethod
    def of(cls, values: np.ndarray, size: int) -> IndexSet:
        """Build the set from int32 values, in any order and with repeats."""
        if _bitmap_pays(len(values), size):
            return cls._from_bitmap(_bitmap([values], size), size)
        return cls.from_sorted(_drop_repeats(np.sort(values)), size)

    @classmethod
    def union(cls, sets: Sequence[IndexSet]) -> IndexSet:
        size = sets[0].size
        lists = [each.packed for each in sets if not each.is_bitmap]
        if not _bitmap_pays(sum(each.count for each in sets), size):
            return cls.of(np.concatenate(lists), size)
        bits = _bitmap(lists, size)
        for each in sets:
            if each.is_bitmap:
                bits |= each.packed
        return cls._from_bitmap(bits, size)

    @classmethod
    def _from_bitmap(cls, bits: np.ndarray, size: int) -> IndexSet:
        count = int(np.bitwise_count(bits).sum())
        return cls(size, count, _members(bits, count) if _list_is_smaller(count, size) else bits)

    @property
    def is_bitmap(self) -> bool:
        return self.packed.dtype == np.uint64

    def members(self) -> np.ndarray:
        """Return the members, increasing."""
        return _members(self.packed, self.count) if self.is_bitmap else self.packed

    def locate(self, values: np.ndarray) -> np.ndarray:
        """Return the rank of each of ``values`` among the members, or -1 for one that is absent."""
        ranks = np.empty(len(values), np.int32)
        if self.is_bitmap:
            _rank_in_bitmap(self.packed, values, ranks)
        elif _bitmap_pays(len(values), self.size):
            _rank_in_bitmap(_bitmap([self.packed], self.size), values, ranks)
        else:
            _rank_in_list(self.packed, values, ranks)
        return ranks


def _list_is_smaller(count: int, size: int) -> bool:
    return count * 32 <= size


def _bitmap_pays(n_values: int, size: int) -> bool:
    """Say whether sweeping a bitmap, 64 columns a word, is cheaper than sorting or searching."""
    return n_values * 512 > size


def _bitmap(lists: Sequence[np.ndarray], size: int) -> np.ndarray:
    bits = np.zeros(-(-size // 64), np.uint64)
    for values in lists:
        _set_bits(values, bits)
    return bits


@helper
def _bit(value: np.uint64) -> np.uint64:
    return unsigned(1) << (value & unsigned(63))


@kernel("bits")
def _set_bits(values: np.ndarray, bits: np.ndarray) -> None:
    for value in values:
        bits[unsigned(value) >> unsigned(6)] |= _bit(unsigned(value))


def _members(bits: np.ndarray, count: int) -> np.ndarray:
    members = np.empty(count + 8, np.int32)
    _list_bits(bits, members)
    return members[:count]


@kernel("members")
def _list_bits(bits: np.ndarray, members: np.ndarray) -> None:
    # Writing eight members a pass, wanted or not, avoids a mispredicted branch for every word.
    filled = 0
    for at in range(len(bits)):
        word = bits[at]
        end = filled + count_ones(word)
        while filled < end:
            for slot in range(8):
                below = word - unsigned(1)
                members[unsigned(filled + slot)] = at * 64 + count_ones(~word & below)
                word &= below
            filled += 8
        filled = end


@kernel()
def _drop_repeats(ordered: np.ndarray) -> np.ndarray:
    distinct = np.empty(len(ordered) + 1, np.int32)
    count, last = 0, -1
    for value in ordered:
        distinct[count] = value
        count += value != last
        last = value
    return distinct[:count]


@kernel("ranks")
def _rank_in_bitmap(bits: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> None:
    before = np.empty(len(bits), np.int32)
    total = 0
    for at in range(len(bits)):
        before[at] = total
        total += count_ones(bits[at])
    for i in range(len(values)):
        ahead = np.int64(values[unsigned(min(i + 32, len(values) - 1))] >> 6)
        prefetch(bits, ahead)
        prefetch(before, ahead)
        word, bit = unsigned(values[i]) >> unsigned(6), _bit(unsigned(values[i]))
        rank = before[word] + count_ones(bits[word] & (bit - unsigned(1)))
        ranks[i] = rank if bits[word] & bit else -1


@kernel("ranks")
def _rank_in_list(members: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> None:
    ranks[:] = 0
    # All the binary searches advance together, so that their loads overlap.
    span = len(members)
    while span > 1:
        half = span // 2
        for i in range(len(values)):
            ranks[i] += half * (members[unsigned(ranks[i] + half)] <= values[i])
        span -= half
    for i in range(len(values)):
        if span == 0 or members[unsigned(ranks[i])] != values[i]:
            ranks[i] = -1
