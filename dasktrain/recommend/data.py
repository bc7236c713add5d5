"""Number the users and the items, and block the ratings by each, once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dasktrain._lanes import padded
from dasktrain.buckets import Buckets, cut_evenly, find_ranges
from dasktrain.inputs import ids
from dasktrain.inputs.numbering import EncodedIds, EncodedRows, number_ids
from dasktrain.inputs.pairs import ROLES, Pairs, require_same_kinds
from dasktrain.recommend import blocks
from dasktrain.recommend.confidence import (
    PairSums,
    SaturatingConfidence,
    apply_confidence,
    count_degrees,
)
from dasktrain.runtime import (
    Field,
    Loader,
    RoutingTable,
    Scope,
    ShardedData,
    Shards,
    all_to_all,
    tree_reduce,
)

USERS, ITEMS = 0, 1
#: Past this, a step's float32 sums overflow.
MAX_CONFIDENCE = 1e10
# A block takes 8 bytes for each rating, and several times that while it is built.
_BUILDING_BYTES = 16
# The factors that a shard receives take up to this fraction of a thread's memory.
_INBOX_FRACTION = 1 / 12
# The input stays in memory if it takes up to this fraction of the budget.
_INPUT_FRACTION = 0.4

#: The numbers of each row's user and item, where -1 is unknown, and any ratings.
_NumberedRatings = tuple[list[np.ndarray], np.ndarray | None]


@dataclass(frozen=True)
class Side:
    """The ratings in blocks of users, or of items. Block ``b`` has ``starts[b]`` to the next.

    ``routes`` bring the other side's factors to these blocks.
    """

    starts: np.ndarray
    blocks: ShardedData
    routes: Any
    sizes: list[int]


@dataclass(frozen=True)
class BlockedRatings:
    """``sides`` has the users' side, then the items'."""

    sides: Sequence[Side]
    n_rows: int

    @property
    def n_shards(self) -> int:
        return len(self.sides[USERS].blocks)

    @property
    def stored(self) -> list[tuple[ShardedData, list[int]]]:
        return [(side.blocks, side.sizes) for side in self.sides]


@dataclass(frozen=True)
class RatingsData:
    """A block's values are ``(rating - mean) / unit``, or else those that ``confidence`` gives.

    ``ids`` and ``counts`` are by side. ``item_sums`` and ``item_degrees`` are there if the
    defaults need them.
    """

    shards: BlockedRatings
    validation: BlockedRatings | None
    ids: Sequence[np.ndarray]
    counts: Sequence[np.ndarray]
    mean: float
    unit: float
    fingerprint: str
    item_sums: PairSums | None
    confidence: SaturatingConfidence | None
    item_degrees: np.ndarray | None


@dataclass(frozen=True)
class _BlockConfig:
    """``starts`` are by side. An entry's value is ``(rating - mean) / unit``."""

    starts: Sequence[np.ndarray]
    row_bytes: int
    mean: float
    unit: float
    implicit: bool


class RatingsLoader:
    """Loads ratings, and loads them again after a fault.

    For implicit feedback, an ``alpha`` of None asks for saturating confidences. They need
    ``sum_pairs``, as the default regularization does.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        validation: Sequence[Field],
        *,
        implicit: bool,
        alpha: float | None,
        sum_pairs: bool,
        n_factors: int,
        n_shards: int | None,
        depth: int,
    ) -> None:
        self._training = Loader(fields)
        self._validation = Loader(validation) if validation else None
        self._alpha, self._row_bytes = alpha, 4 * padded(n_factors)
        self._implicit, self._sum_pairs = implicit, sum_pairs
        self._n_shards, self._depth = n_shards, depth

    def load(self, scope: Scope) -> RatingsData:
        rows = _read(scope, self._training, _encode_ratings)
        numbered, dictionaries, moments = number_ids(
            scope, rows.parts, _summarize_ratings, sum(rows.sizes) / _INPUT_FRACTION
        )
        known = [ids.to_numpy(dictionary.ids) for dictionary in dictionaries]
        counts = [dictionary.counts[0].astype(np.int64) for dictionary in dictionaries]
        mean, unit = self._choose_scale(moments)
        n_blocks = self._count_blocks(scope, counts)
        starts = [cut_evenly(side_counts + blocks.ROW_WORK, n_blocks) for side_counts in counts]
        config = _BlockConfig(starts, self._row_bytes, mean, unit, self._implicit)
        n_bytes = 16 * rows.n_rows + 2 * self._row_bytes * sum(map(len, counts))
        # While the second side is built, the input and its entries are held too.
        expected_bytes = 2.5 * n_bytes
        training = _build_sides(scope, numbered, config, expected_bytes)
        fingerprint, validation = self._training.fingerprint, None
        if self._validation is not None:
            with scope.open_child_scope() as retained:
                rows = _read(scope, self._validation, _split_ratings)
                args, parts = (known,), rows.parts
                retained += all_to_all(
                    scope, _find_ids, parts, (), [parts], args, expected_bytes=expected_bytes
                ).outputs
            validation = _build_sides(scope, retained[0], config, expected_bytes)
            if not validation.n_rows:
                raise ValueError("No pair in validation has a user and an item that are in pairs.")
            fingerprint += self._validation.fingerprint
        item_sums = confidence = item_degrees = None
        if self._sum_pairs:
            item_blocks = training.sides[ITEMS].blocks
            item_sums = tree_reduce(scope, PairSums.of, item_blocks, depth=self._depth)
            if self._alpha is None:
                confidence = SaturatingConfidence.choose(item_sums, len(counts[USERS]))
                with scope.open_child_scope():
                    degrees = scope.map(count_degrees, item_blocks, is_small=True)
                    item_degrees = np.concatenate(scope.gather(degrees))
                training = _apply_confidence(scope, training, confidence)
                validation = validation and _apply_confidence(scope, validation, confidence)
        return RatingsData(
            training,
            validation,
            known,
            counts,
            mean,
            unit,
            fingerprint,
            item_sums,
            confidence,
            item_degrees,
        )

    def _choose_scale(self, moments: _Moments) -> tuple[float, float]:
        if not self._implicit:
            if not math.isfinite(moments.squares):
                raise ValueError(f"Ratings of {moments.largest:g} are too large. Scale them down.")
            return moments.mean, math.sqrt(moments.squares / moments.n) or 1.0
        if not moments.n_positive:
            raise ValueError("No rating is above 0, so with implicit=True nothing is preferred.")
        if self._alpha is None:
            return 0.0, float(moments.largest)  # so that any ratings fit in float32
        require_confidence(self._alpha, moments.largest)
        return 0.0, 1 / self._alpha

    def _count_blocks(self, scope: Scope, counts: Sequence[np.ndarray]) -> int:
        """Return enough blocks that neither their ratings nor the factors they need are large."""
        lengths = list(map(len, counts))
        n_bytes = max(_BUILDING_BYTES * int(counts[USERS].sum()), self._row_bytes * max(lengths))
        n_blocks = self._n_shards or scope.count_shards(n_bytes)
        longest = max(int(min(counts[side].max(), lengths[1 - side])) for side in (USERS, ITEMS))
        max_inbox = max(scope.thread_memory_bytes * _INBOX_FRACTION / self._row_bytes, 2 * longest)
        while not self._n_shards and _estimate_inbox_rows(counts, n_blocks) > max_inbox:
            n_blocks *= 2
        row_count = (sum(lengths) + max(lengths)) / scope.worker_count
        inbox = 2 * max(longest, _estimate_inbox_rows(counts, n_blocks))
        description = (
            f"a share of the factors ({lengths[USERS]:,} users and {lengths[ITEMS]:,} items)"
        )
        remedy = "add workers, or lower n_factors"
        scope.require_memory(description, self._row_bytes * (row_count + inbox), remedy)
        return min(n_blocks, max(lengths))


def require_confidence(alpha: float, largest: float) -> None:
    if alpha * largest > MAX_CONFIDENCE:
        raise ValueError(
            f"alpha times a rating reaches {alpha * largest:.3g}, and the limit is "
            f"{MAX_CONFIDENCE:g}. Check that the ratings are not times, or take np.log1p of them."
        )


def _apply_confidence(
    scope: Scope, ratings: BlockedRatings, confidence: SaturatingConfidence
) -> BlockedRatings:
    def convert_side(side: Side) -> Side:
        converted = scope.map(apply_confidence, side.blocks, confidence, consume=[side.blocks])
        return replace(side, blocks=converted)

    return replace(ratings, sides=list(map(convert_side, ratings.sides)))


def _estimate_inbox_rows(counts: Sequence[np.ndarray], n_blocks: int) -> float:
    """Return how many of the other side's rows a block needs, if ratings fall at random."""
    return max(float((1 - (1 - 1 / n_blocks) ** side).sum()) for side in counts)


def _read(scope: Scope, loader: Loader, make_shard: Any) -> Shards:
    require_same_kinds(next(iter(loader.read(scope).values())))
    return loader.build(scope, make_shard, room_share=_INPUT_FRACTION)


def _split_ratings(_: int, values: dict[str, Any]) -> tuple[Pairs, np.ndarray | None]:
    pairs = next(value for value in values.values() if isinstance(value, Pairs))
    return pairs, next((value for value in values.values() if value is not pairs), None)


def _encode_ratings(first_row: int, values: dict[str, Any]) -> EncodedRows:
    pairs, ratings = _split_ratings(first_row, values)
    return EncodedRows([EncodedIds.encode([side]) for side in (pairs.users, pairs.items)], ratings)


def _find_ids(_: int, shard: Any, known: Sequence[np.ndarray]) -> tuple[_NumberedRatings, None]:
    pairs, ratings = shard
    columns = map(ids.Ids.find, (pairs.users, pairs.items), known, ROLES)
    return (list(columns), ratings), None


@dataclass(frozen=True)
class _Moments:
    """Of some ratings. ``squares`` are about their mean."""

    n: int
    mean: float
    squares: float
    largest: float
    n_positive: int

    @classmethod
    def of(cls, ratings: np.ndarray) -> _Moments:
        with np.errstate(over="ignore", invalid="ignore"):
            # Taken from the first, equal ratings have a mean that is exact.
            mean, sizes = ratings[0] + (ratings - ratings[0]).mean(), np.abs(ratings)
            squares = float(np.square(ratings - mean).sum())
        n_positive = int((ratings > 0).sum())
        return cls(len(ratings), float(mean), squares, sizes.max(), n_positive)

    def __add__(self, other: _Moments) -> _Moments:
        n, difference = self.n + other.n, other.mean - self.mean
        return _Moments(
            n,
            self.mean + difference * other.n / n,
            self.squares + other.squares + difference * difference * self.n * other.n / n,
            max(self.largest, other.largest),
            self.n_positive + other.n_positive,
        )


def _summarize_ratings(
    columns: list[np.ndarray], ratings: np.ndarray | None
) -> tuple[_NumberedRatings, _Moments]:
    moments = _Moments.of(np.ones(len(columns[USERS])) if ratings is None else ratings)
    return (columns, ratings), moments


def _build_sides(
    scope: Scope, numbered: ShardedData, config: _BlockConfig, expected_bytes: float
) -> BlockedRatings:
    """Send each rating to its user's block and to its item's, and release ``numbered``."""
    shuffle = partial(all_to_all, scope, expected_bytes=expected_bytes)
    sides, placement = [], scope.assign_workers(len(config.starts[USERS]) - 1)
    for side, starts in enumerate(config.starts):
        buckets = shuffle(_sort_by_block, numbered, (), [numbered], (config, side))
        if side == ITEMS:
            scope.release(numbered)
        source = (Buckets.take, *buckets.outputs)
        built = shuffle(_build_block, placement, [source], (), (config, side))
        scope.release(*buckets.outputs)
        (side_blocks,), other_starts = built.outputs, config.starts[1 - side]
        groups = RoutingTable.assign_groups(scope, placement, config.row_bytes * other_starts[-1])
        routes = RoutingTable.build_shared(
            scope, side_blocks, blocks.get_used_columns, other_starts, groups
        )
        sides.append(Side(starts, side_blocks, routes, built.sizes[0]))
    return BlockedRatings(sides, buckets.total)


def _sort_by_block(
    _: int, shard: _NumberedRatings, config: _BlockConfig, side: int
) -> tuple[Buckets, int]:
    (columns, ratings), starts = shard, config.starts[side]
    values = ((1.0 if ratings is None else ratings) - config.mean) / config.unit
    entries = blocks.make_entries(columns[side], columns[1 - side], values)
    return Buckets.sort(entries, find_ranges(starts, entries["row"]), len(starts) - 1), len(entries)


def _build_block(
    shard: int, messages: list[np.ndarray], config: _BlockConfig, side: int
) -> tuple[blocks.Block, None]:
    span, n_columns = range(*config.starts[side][shard : shard + 2]), config.starts[1 - side][-1]
    return blocks.build(messages, span, int(n_columns), config.implicit), None
