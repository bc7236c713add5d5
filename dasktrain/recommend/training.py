"""The loop of alternating least squares.

In a half-step, each worker receives those of the other side's factors that its ratings mention, and
its threads share them. Only a loss and, for implicit feedback, a Gram matrix reach the client.
Ratings never move.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dasktrain._lanes import padded
from dasktrain.buckets import take_rows
from dasktrain.errors import DivergenceError
from dasktrain.recommend import gpu_solving, solving
from dasktrain.recommend.blocks import Block
from dasktrain.recommend.data import ITEMS, USERS, BlockedRatings, RatingsData
from dasktrain.recommend.solving import Factors, Problem
from dasktrain.runtime import IterationResult, RoutingTable, Scope, ShardedData, all_to_all

# Users go last, so that their factors fit the final items', as those of a user folded in do.
_ORDER = (ITEMS, USERS)
#: Users' factors start within this of zero, over the root of their number.
_FIRST_SCALE = 1.0
_MIN_ERROR = 0.05


@dataclass(frozen=True)
class ALSConfig:
    """``tol`` is a fraction of the loss. A validation loss has ``n_iter_no_change`` rounds to fall.

    If it ``follows_error``, the penalty is the problem's times the last training error, in units of
    the ratings' spread. The less noise there is, the less the factors then shrink.
    """

    problem: Problem
    follows_error: bool
    max_iter: int
    tol: float
    n_iter_no_change: int
    seed: int
    depth: int


@dataclass
class ALSState:
    """Every field can be stored. Values are replaced, never changed, as snapshots share them."""

    seed: int
    n_halves: int = 0
    losses: tuple[float, ...] = ()
    validation_losses: tuple[float, ...] = ()
    #: What the penalty is multiplied by. It never rises, so neither does the loss.
    regularization_scale: float = 1.0
    #: By side, its objective after its last half-step, and its part of the penalty.
    objectives: tuple[float, float] = (0.0, 0.0)
    penalties: tuple[float, float] = (0.0, 0.0)
    grams: tuple[Any, Any] = (None, None)
    #: The tables and biases with the lowest validation loss, and their ``regularization_scale``.
    best: tuple[list[Any], float] | None = None

    def get_problem(self, config: ALSConfig) -> Problem:
        return replace(config.problem, penalty=self.regularization_scale * config.problem.penalty)

    def has_converged(self, config: ALSConfig) -> bool:
        losses = self.validation_losses or self.losses
        window = config.n_iter_no_change if self.validation_losses else 1
        if not config.tol or len(losses) <= window:
            return False
        # The second term is for ratings that are fitted exactly, where only rounding is left.
        return min(losses[-window:]) >= min(losses[:-window]) * (1 - config.tol) - 1e-7 * losses[0]


def train(
    scope: Scope, data: RatingsData, config: ALSConfig, snapshot: dict[str, Any] | None
) -> Generator[IterationResult, None, tuple[list[Factors], ALSState]]:
    """Yield a step for each iteration. Return the users' factors and the items'."""
    state = ALSState(**snapshot["state"]) if snapshot else ALSState(config.seed)
    factors = (
        _restore_factors(scope, data, snapshot)
        if snapshot
        else _initialize_factors(scope, data, config, state)
    )
    loss_unit = 1 if config.problem.implicit else data.unit**2

    def gather() -> list[tuple[np.ndarray, np.ndarray]]:
        sides = [Factors.concatenate(scope.gather(parts)) for parts in factors]
        return [(side.table, side.biases) for side in sides]

    while len(state.losses) < config.max_iter and not state.has_converged(config):
        if config.follows_error and state.losses and not state.n_halves:
            squares = max(0.0, state.objectives[USERS] - state.penalties[USERS])
            error = max(_MIN_ERROR, math.sqrt(squares / data.shards.n_rows))
            state.regularization_scale = min(state.regularization_scale, error)
        for side in _ORDER[state.n_halves :]:
            new = _persist_half_step(scope, data, config, factors, side, state)
            scope.release(factors[side])
            factors[side] = new

        metrics = {}
        if data.validation is not None:
            metrics["validation_loss"] = loss_unit * _compute_validation_loss(
                scope, data, config, factors, state
            )
            if metrics["validation_loss"] < min(state.validation_losses, default=math.inf):
                state.best = gather(), state.regularization_scale
        state.validation_losses += tuple(metrics.values())
        objective = max(0.0, state.objectives[USERS] + state.penalties[ITEMS])
        state.losses += (objective * loss_unit / data.shards.n_rows,)
        state.n_halves = 0
        yield IterationResult(
            state.losses[-1],
            lambda: {"state": {**vars(state)}, "sides": gather()},
            metrics,
        )
    sides, state.regularization_scale = state.best or (gather(), state.regularization_scale)
    return [Factors(*side) for side in sides], state


def _initialize_factors(
    scope: Scope, data: RatingsData, config: ALSConfig, state: ALSState
) -> list[ShardedData]:
    sides, scale = data.shards.sides, _FIRST_SCALE / math.sqrt(config.problem.n_factors)
    args = ([side.starts for side in sides], config.problem, scale, state.seed)
    drawn = all_to_all(
        scope, _draw_factors, sides[USERS].blocks, args=args, output_count=2, depth=config.depth
    )
    state.grams = (drawn.total, None)
    return drawn.outputs


def _draw_factors(block: int, starts: list[Any], problem: Problem, scale: float, seed: int) -> Any:
    users, items = (range(*side[block : block + 2]) for side in starts)
    drawn = Factors.random(users, problem.n_factors, scale, seed)
    return drawn, Factors.random(items, problem.n_factors, 0.0, seed), _compute_gram(drawn, problem)


def _restore_factors(
    scope: Scope, data: RatingsData, snapshot: dict[str, Any]
) -> list[ShardedData]:
    factors = []
    for side, arrays in zip(data.shards.sides, snapshot["sides"], strict=True):
        parts = map(Factors, *(np.split(values, side.starts[1:-1]) for values in arrays))
        factors.append(scope.scatter(list(parts), side.blocks, recomputable=False))
    return factors


def _persist_half_step(
    scope: Scope,
    data: RatingsData,
    config: ALSConfig,
    factors: list[ShardedData],
    side: int,
    state: ALSState,
) -> ShardedData:
    """Persist new factors for one side, and bring ``state`` up to date."""
    args = (state.grams[1 - side], state.get_problem(config))
    solve = gpu_solving.half_step if scope.devices.gpus else _solve
    result = _map_blocks(scope, data.shards, config, factors, side, solve, args, output_count=1)
    loss, penalty, gram = result.total
    if not math.isfinite(loss + penalty):
        raise DivergenceError(
            "ALS overflowed. Raise regularization, or scale down alpha or the largest ratings."
        )
    for name, value in {"objectives": loss, "penalties": penalty, "grams": gram}.items():
        old = getattr(state, name)
        setattr(state, name, (value, old[ITEMS]) if side == USERS else (old[USERS], value))
    state.n_halves += 1
    return result.outputs[0]


def _map_blocks(
    scope: Scope,
    ratings: BlockedRatings,
    config: ALSConfig,
    factors: list[ShardedData],
    side: int,
    function: Any,
    args: tuple[Any, ...],
    output_count: int,
) -> Any:
    """Call a function on each of a side's blocks, with its factors and the others that it needs."""
    blocks, routes = ratings.sides[side].blocks, ratings.sides[side].routes
    return all_to_all(
        scope,
        partial(_call_with_factors, function),
        blocks,
        [routes.gather(_select_factors, factors[1 - side])],
        [routes.positions, blocks, factors[side]],
        args,
        output_count=output_count,
        message_bytes=routes.row_count * 4 * padded(config.problem.n_factors),
        depth=config.depth,
    )


def _select_factors(factors: Factors, pick: Any) -> tuple[np.ndarray, np.ndarray]:
    return pick(factors.table), pick(factors.biases)


def _call_with_factors(
    function: Any, _: int, table: tuple[Any, Any], positions: RoutingTable, block: Any, *args: Any
) -> Any:
    """The block's columns are renumbered, which costs far less than a copy of their factors."""
    if (rows := positions.rows[0]) is not None:
        block = replace(block, columns=take_rows(rows, block.columns))
    return function(block, Factors(*table), *args)


def _compute_gram(factors: Factors, problem: Problem) -> np.ndarray | None:
    return factors.gram() if problem.implicit else None


def _solve(
    block: Block, others: Factors, own: Factors, gram: Any, problem: Problem
) -> tuple[Factors, tuple[float, float, Any]]:
    new, loss = solving.solve(block, own, others, gram, problem)
    return new, (loss, new.penalty(problem), _compute_gram(new, problem))


def _compute_validation_loss(
    scope: Scope, data: RatingsData, config: ALSConfig, factors: list[ShardedData], state: ALSState
) -> float:
    """Return the loss for each rating, less the penalty, with the held-out ones in their place."""
    assert data.validation is not None
    args = (config.problem.implicit,)
    sum_losses = gpu_solving.sum_losses if scope.devices.gpus else _sum_losses
    total = _map_blocks(
        scope, data.validation, config, factors, USERS, sum_losses, args, output_count=0
    ).total
    unrated = np.vdot(*state.grams) if config.problem.implicit else 0.0
    return float(total / data.validation.n_rows + unrated / data.shards.n_rows)


def _sum_losses(block: Block, others: Factors, users: Factors, implicit: bool) -> tuple[float]:
    rows = np.repeat(np.arange(len(users.table), dtype=np.int32), np.diff(block.indptr))
    unused = np.zeros(users.table.shape[1], np.float32)
    scores = solving.score_pairs(users, rows, others, block.columns, unused)
    if not implicit:
        return (float(np.square(block.values - scores).sum()),)
    losses = (1 + np.abs(block.values)) * np.square((block.values > 0) - scores) - np.square(scores)
    return (float(losses.sum()),)
