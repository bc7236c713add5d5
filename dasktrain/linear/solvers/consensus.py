"""The round that ADMM and dual coordinate descent share.

Each shard minimises its own loss plus a quadratic penalty, weighted per feature, that couples it to
the point that it was sent. It returns the change in its gradient. Each feature range takes a
proximal step on the sum of the gradients, which applies the model's penalty, and sends a point one
such step further on. That is consensus ADMM, written so that a shard's only state is its dual
variable. ``admm`` solves the shards' subproblems in the primal, and ``dual`` row by row.

A feature's proximal weights add up to ``l2 + rho * (its sum of squares)``. With ``rho = 0`` this is
CoCoA+ (Ma et al., 2015), which is quick on rare features and slow on frequent ones. The second term
corrects that, makes the method independent of the features' scales, and admits L1 and an intercept.

Dividing ``l2`` among the shards is safe even if they all change a feature in the same direction,
but makes their steps shorter the more shards there are. Their changes to a rare feature are nearly
uncorrelated, so a *relaxation* adds back part of ``l2``. It is reduced whenever a round's changes
break the inequality that CoCoA+ relies on, which always holds without it.

In a round, a worker receives the point's rows for its shards' columns, and returns as many rows of
one table, or of two for ADMM. The dual variables stay with the shards.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dasktrain._jit import kernel, unless_one
from dasktrain._sizeof import Sized
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data
from dasktrain.linear.devices import send_to_gpus
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.partition import RangeValue
from dasktrain.linear.solvers import local
from dasktrain.linear.solvers.gap import WINDOW, GapTerms, measure_gap, relative_gap
from dasktrain.linear.solvers.problem import (
    Iterate,
    Model,
    PartitionedModel,
    Problem,
    Space,
    scatter_model,
)
from dasktrain.linear.subsets import centre_block
from dasktrain.losses import Kind
from dasktrain.runtime import Scope, ShardedData

# Centring a column here copies the shards, so it is kept for those whose mean is this many times
# their spread.
_MIN_OFFSET = 3.0
_SAVE_SLOPES_EVERY = 25
_INITIAL_RHO, _MIN_RHO, _MAX_RHO = 0.25, 1e-8, 1e3


@dataclass(frozen=True)
class _State:
    """What a snapshot keeps besides the point. ``rho`` is in units of the loss's curvature.

    The dual variables of a smooth loss follow from the point. The hinge's do not, so ``slopes``
    has them, by row, as they were when they were last gathered.
    """

    rho: float
    relaxation: float = 0.0
    number: int = 0
    values: list[float] = field(default_factory=list)
    residuals: list[tuple[float, float]] = field(default_factory=list)
    slopes: np.ndarray | None = None

    def record_round(self, value: float, sums: local.LocalSums, step: _StepSums) -> _State:
        """Count a round whose objective was ``value``, and adapt the proximal weights."""
        primal_residual = max(0.0, step.primal_residual + sums.squared_change)
        state = replace(
            self,
            relaxation=self.relaxation / (4 if step.squared_change > sums.squared_change else 1),
            number=self.number + 1,
            values=[*self.values[-WINDOW:], value],
            residuals=[*self.residuals, (primal_residual, step.dual_residual)],
        )
        # The periods lengthen, since ADMM is sure to converge only once rho is constant.
        is_due = len(state.residuals) >= max(3, state.number // 20)
        return replace(state, rho=state._balance_residuals(), residuals=[]) if is_due else state

    def _balance_residuals(self) -> float:
        """Return the next ``rho``."""
        primal, dual = np.sum(self.residuals[1:], axis=0)  # the first still shows the last change
        factor = min(3, max(1 / 3, (primal / dual) ** 0.25)) if primal * dual > 0 else 1.0
        # A smaller rho magnifies the errors in the dual variables, which would look like progress.
        value, min_value = self.values[-1], min(self.values)
        is_rising = value > self.values[-2]
        if is_rising or value > 1.02 * min_value:
            factor = max(factor, 2 if is_rising and value > 1.1 * min_value else 1)
        rho = self.rho if 1 / 1.4 < factor < 1.4 else float(self.rho * factor)
        return min(_MAX_RHO, max(_MIN_RHO, rho))


@dataclass(frozen=True)
class _RangeState(Sized):
    """A feature range after a round in which the shards were sent ``point``.

    ``gradient`` is the sum of theirs. ``space.squares`` is that of their ``Coupling.squares``.
    """

    space: Space
    consensus: np.ndarray
    gradient: np.ndarray
    point: np.ndarray
    next_point: np.ndarray


class _StepSums(NamedTuple):
    """Sums over the ranges. The residuals are squared, and weighted by the proximal weights.

    ``primal_residual`` lacks the shards' ``squared_change``. This ``squared_change`` is that of the
    sum of their gradients.
    """

    primal_residual: float
    dual_residual: float
    squared_change: float
    gap_terms: GapTerms


def solve(
    method: local.Method,
    scope: Scope,
    data: Data,
    problem: Problem,
    start: Model | None,
    saved: dict[str, Any] | None,
) -> Iterator[Iterate]:
    state = _State(**saved) if saved else _State(_INITIAL_RHO, method.relaxation)
    shards, couplings, ranges = _initialize(scope, data, problem, start)
    duals: list[ShardedData] = []
    if state.slopes is not None:
        duals = [scope.scatter(np.split(state.slopes, data.shards.offsets[1:-1]), shards)]
    shards_per_thread = max(1.0, len(shards) / scope.n_threads)
    for index in itertools.count():
        rho = state.rho * problem.baseline.curvature
        flags = (index == 0, start is not None)
        config = local.RoundConfig(
            problem, rho, state.relaxation, state.number, *flags, shards_per_thread
        )
        result = data.partition.exchange(
            _send_point,
            functools.partial(_solve_subproblem, method, config),
            functools.partial(_update_range, config),
            shards,
            [ranges],
            [couplings, *duals],
            keeps_shard_state=True,
        )
        if index == 0:  # the caller releases those that are yielded
            data.partition.release(ranges)
        scope.release(*duals)
        assert result.shard_state is not None
        ranges, duals = result.value, [result.shard_state]
        if problem.loss.kind == Kind.HINGE and (index + 1) % _SAVE_SLOPES_EVERY == 0:
            state = replace(state, slopes=np.concatenate(scope.gather(*duals)))
        sums, step, extras = result.shard_total, result.range_total, {"rho": state.rho}
        value, progress = sums.loss + step.gap_terms.penalty, math.inf
        state = state.record_round(value, sums, step)
        if len(state.values) > WINDOW:
            progress = max(np.ptp(state.values), sums.loss - sums.height + step.dual_residual)
        gap = relative_gap(problem, step.gap_terms, sums.loss, sums.height, float(progress))
        model = PartitionedModel(data.partition, ranges, _select_model)
        yield Iterate(model, value, gap, vars(state), extras=extras)


def _initialize(
    scope: Scope, data: Data, problem: Problem, start: Model | None
) -> tuple[ShardedData, ShardedData, RangeValue]:
    """Return the shards to train on, their couplings, and the ranges' first state."""
    columns, partition, shards = data.columns, data.partition, data.shards.parts
    intercept_squares, centred = 0.0, columns.common[:0]
    if problem.fit_intercept:
        overlap, parts = partition.reduce(functools.partial(_describe_space, problem))
        # Where columns can stand in for the intercept, trading one for the other changes the loss
        # little, and a large proximal weight would make that slow.
        intercept_squares, centred = 1 / (1 + overlap), np.sort(np.concatenate(parts))
    centring = centred, columns.common_mean[np.searchsorted(columns.common, centred)]
    if len(centred):
        shards = scope.map(centre_block, shards, *centring)
    if data.on_gpus is not None:
        shards = send_to_gpus(scope, data, shards) if len(centred) else data.on_gpus
    config = local.CouplingConfig(
        problem, *centring, columns.rescaled, data.weight_sum, intercept_squares
    )
    models = [] if start is None else [scatter_model(partition, start)]
    result = partition.exchange(
        functools.partial(_create_range, config, data.dtype),
        functools.partial(local.compute_coupling, config),
        _keep_context,
        shards,
        models,
        keeps_shard_state=True,
    )
    partition.release(*models)
    assert result.shard_state is not None
    return shards, result.shard_state, result.value


def _describe_space(problem: Problem, features: FeatureRange) -> tuple[float, list[np.ndarray]]:
    space = Space(features, problem, _MIN_OFFSET)
    return space.overlap, [space.centred + features.start]


def _create_range(
    config: local.CouplingConfig, dtype: Any, features: FeatureRange, start: Model | None = None
) -> tuple[_RangeState, np.ndarray, None]:
    space = Space(features, config.problem, _MIN_OFFSET)
    consensus, total_squares = space.point(start), space.squares.astype(dtype)[:, None]
    space.squares[-1] *= config.intercept_squares
    point = consensus.astype(dtype)
    state = _RangeState(space, consensus, np.zeros(consensus.shape), point, point)
    return state, total_squares, None


def _keep_context(_: FeatureRange, state: _RangeState, *sums: None) -> tuple[_RangeState, None]:
    return state, None


def _select_model(_: FeatureRange, state: _RangeState) -> Model:
    return state.space.model(state.point)


def _send_point(_: FeatureRange, state: _RangeState) -> tuple[_RangeState, np.ndarray, np.ndarray]:
    return state, state.next_point, state.next_point[-1].copy()


def _solve_subproblem(
    method: local.Method,
    config: local.RoundConfig,
    block: Block,
    weights: np.ndarray,
    intercept: np.ndarray,
    coupling: local.Coupling,
    duals: np.ndarray | None = None,
) -> local.LocalResult:
    return method.solve(block, coupling, duals, Model(weights, intercept), config)


def _update_range(
    config: local.RoundConfig,
    features: FeatureRange,
    state: _RangeState,
    table: np.ndarray,
    sums: local.LocalSums,
) -> tuple[_RangeState, _StepSums]:
    """Take the proximal step, given the sums of the shards' tables."""
    problem, point, previous = config.problem, state.next_point, state.consensus
    table[-1] = sums.intercept_row * features.has_intercept
    change, *bound_gradient = map(
        np.ascontiguousarray, np.hsplit(table, table.shape[1] // point.shape[1])
    )
    gradient, proximal_weights = state.gradient + change, config.rho * state.space.squares
    proximal_weights[:-1] += problem.penalty.l2
    consensus = problem.penalty.step(previous, gradient, proximal_weights)
    if problem.loss.kind == Kind.SOFTMAX and problem.penalty.l1:
        # The loss is flat in this direction, so proximal steps along it would be slow.
        problem.penalty.level(consensus[:-1])
    consensus[-1] = previous[-1] - gradient[-1] / (proximal_weights[-1] or math.inf)
    next_point, width = np.empty_like(point), unless_one(point.shape[1])
    residuals = _extrapolate(
        previous, consensus, width, point, change, proximal_weights, next_point
    )
    gap_terms = measure_gap(problem, state.space, point, *bound_gradient or [gradient])
    state = _RangeState(state.space, consensus, gradient, point, next_point)
    return state, _StepSums._make((*residuals, gap_terms))


@kernel("next_point")
def _extrapolate(
    previous: np.ndarray,
    consensus: np.ndarray,
    width: int | None,
    point: np.ndarray,
    change: np.ndarray,
    proximal_weights: np.ndarray,
    next_point: np.ndarray,
) -> tuple[float, float, float]:
    """Fill ``next_point``, and return the first three fields of ``_StepSums``."""
    primal_residual = dual_residual = squared_change = 0.0
    old, new, sent = previous.reshape(-1), consensus.reshape(-1), point.reshape(-1)
    changes, extrapolated = change.reshape(-1), next_point.reshape(-1)
    for i in range(len(new)):
        weight, delta = proximal_weights[i if width is None else i // width], np.float64(changes[i])
        step, offset = new[i] - old[i], sent[i] - new[i]
        primal_residual += offset * (weight * offset - 2 * delta)
        dual_residual += weight * step * step
        squared_change += delta * delta / max(weight, 1e-300)
    # A loop that also stores is vectorised only if its arrays lie far apart in memory, which would
    # make the order of the sums above, and so rho, differ from run to run.
    for i in range(len(new)):
        extrapolated[i] = 2 * new[i] - old[i]
    return primal_residual, dual_residual, squared_change
