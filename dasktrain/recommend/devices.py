"""What ALS would ask of GPUs, and sending its ratings there.

Each GPU receives all of the other side's factors, as its few, large blocks would need most of them.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from dasktrain._lanes import padded
from dasktrain.recommend.data import BlockedRatings, RatingsData, Side
from dasktrain.recommend.gpu_solving import join_blocks, put_block
from dasktrain.recommend.training import ALSConfig
from dasktrain.runtime import Demand, RoutingTable, Scope

# Most fits take this many iterations or more.
_USUAL_ROUNDS = 10
# A core's time for one factor of one rating in one pass, at the least.
_FACTOR_SECONDS = 1e-10
# The tables of a block's own rows that conjugate gradients hold at once.
_TABLES = 10


def choose(scope: Scope, data: RatingsData, plan: ALSConfig) -> RatingsData:
    """Return the data, moved to GPUs if they are to train on it."""
    if not scope.devices.choose(demand(data, plan)):
        return data
    runs = scope.devices.plan_runs(data.shards.sides[0].sizes)
    shards = _move(scope, data.shards, runs)
    validation = data.validation and _move(scope, data.validation, runs)
    return replace(data, shards=shards, validation=validation)


def demand(data: RatingsData, plan: ALSConfig) -> Demand:
    width, lengths = padded(plan.problem.n_factors), list(map(len, data.counts))
    n_ratings = data.shards.n_rows + (data.validation.n_rows if data.validation else 0)
    largest, both = (4 * (width + 8) * n_rows for n_rows in (max(lengths), sum(lengths)))
    n_rounds = min(plan.max_iter, _USUAL_ROUNDS if plan.tol else math.inf)
    n_passes = 2 * (1 + plan.problem.n_steps) * n_rounds
    # A rating takes 12 bytes on each side, and 12 more in a step. Long rows are summed in pieces.
    spread_bytes = (36 + width / 128) * n_ratings + _TABLES * largest
    return Demand(
        "als",
        sharded_bytes=spread_bytes,
        replicated_bytes=2 * largest + 24 * width**2 + 2**18,
        max_shard_count=data.shards.n_shards,
        host_bytes=both + largest,
        core_seconds=_FACTOR_SECONDS * n_passes * width * data.shards.n_rows,
        upload_bytes=16 * n_ratings,
        round_bytes=3 * both,
        n_rounds=n_rounds,
    )


def _move(scope: Scope, ratings: BlockedRatings, runs: list[range]) -> BlockedRatings:
    sides = []
    for side, other in zip(ratings.sides, ratings.sides[::-1], strict=True):
        join = functools.partial(join_blocks, int(other.starts[-1]))
        blocks = scope.upload(side.blocks, side.sizes, runs, put_block, join)
        scope.release(side.blocks, side.routes.tables, side.routes.positions)
        boundaries = [0, *(run.stop for run in runs)]
        routes = RoutingTable.build_complete(scope, blocks, other.starts[boundaries])
        sizes = [sum(side.sizes[run.start : run.stop]) for run in runs]
        sides.append(Side(side.starts[boundaries], blocks, routes, sizes))
    return BlockedRatings(sides, ratings.n_rows)
