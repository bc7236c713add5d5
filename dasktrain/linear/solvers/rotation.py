"""Solve in a basis where groups of nearly collinear columns are uncorrelated.

The basis is orthonormal, so the loss and an L2 penalty are the same in it, and diagonal
preconditioning does the rest. An L1 penalty is not: ``RotatedPenalty`` applies it to the user's own
weights. The rotated shards are a second, float64 copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from dasktrain.linear import subsets
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import CONSTANT_SPREAD, Data, Moments
from dasktrain.linear.devices import send_to_gpus
from dasktrain.linear.solvers.problem import Model, Problem
from dasktrain.linear.solvers.quadratic import solve_lasso
from dasktrain.losses import Kind
from dasktrain.penalties import DualityTerms, Penalty
from dasktrain.runtime import Scope, tree_reduce


class Group(NamedTuple):
    """The weights of the increasing ``columns`` are ``basis @ rotated weights``."""

    columns: np.ndarray
    basis: np.ndarray

    def restore_weights(self, rotated: np.ndarray) -> np.ndarray:
        """Return the user's weights, with zeros that are exact."""
        weights = self.basis @ rotated
        return weights * (np.abs(weights) > 1e-14 * np.linalg.norm(rotated, axis=0))


@dataclass(frozen=True)
class Rotation:
    """Subtracts ``centre`` from the ``centred`` columns, and then rotates the ``groups``."""

    groups: list[Group]
    centred: np.ndarray
    centre: np.ndarray

    def rotate_model(self, model: Model) -> Model:
        weights = model.weights.astype(np.float64)
        intercept = model.intercept + self.centre @ weights[self.centred]
        for group in self.groups:
            weights[group.columns] = group.basis.T @ weights[group.columns]
        return Model(weights, intercept)

    def restore_model(self, model: Model) -> Model:
        weights = _restore_weights(self.groups, model.weights)
        return Model(weights, model.intercept - self.centre @ weights[self.centred])


def rotate_problem(
    scope: Scope, data: Data, problem: Problem, rotation: Rotation
) -> tuple[Data, Problem]:
    """Persist rotated shards. Validation rows stay as they are, for restored models.

    A group can span feature ranges, so the model of a rotated problem is on the client.
    """
    old, total = data.columns, data.weight_sum
    changed = np.unique(np.concatenate([rotation.centred, *(g.columns for g in rotation.groups)]))
    moments = np.zeros((old.members.count, 2))
    args = (rotation, changed)
    moments[changed] = tree_reduce(
        scope, _sum_rotated, data.shards.parts, args=args, depth=problem.depth
    )
    squares, count, data_groups = old.sum_of_squares.astype(np.float64), old.count.copy(), []
    squares[changed] = moments[changed, 0]
    for columns, basis in rotation.groups:
        # Where columns cancel exactly only rounding is left, which solvers must not scale up.
        rounding = CONSTANT_SPREAD * np.sqrt(old.sum_of_squares[columns]) @ np.abs(basis)
        is_null = squares[columns] <= rounding**2
        data_groups.append(Group(columns, basis * ~is_null))
        squares[columns[is_null]] = squares[columns[~is_null]].min(initial=squares[columns].max())
        moments[columns[is_null]], count[columns] = 0, count[columns].max()
    is_changed = np.isin(old.common, changed)
    mean = np.where(is_changed, moments[old.common, 1] / total, old.common_mean)
    variance = np.maximum(squares[old.common] / total - mean**2, 0)
    summary = replace(
        old,
        moments=Moments(count, squares),
        common_mean=mean,
        common_variance=np.where(is_changed, variance, old.common_variance),
    )
    parts = scope.map(_rotate_block, data.shards.parts, replace(rotation, groups=data_groups))
    on_gpus = None if data.on_gpus is None else send_to_gpus(scope, data, parts)
    shards = replace(data.shards, parts=parts)
    data = replace(data.to_client(summary), shards=shards, dtype=np.float64, on_gpus=on_gpus)
    if (penalty := problem.penalty).l1 and rotation.groups:
        diagonal = problem.curvature(problem.baseline.value) * squares + penalty.l2
        penalty = RotatedPenalty(
            penalty.l1,
            penalty.l2,
            groups=rotation.groups,
            diagonal=diagonal,
            is_softmax=problem.loss.kind == Kind.SOFTMAX,
        )
    return data, replace(problem, penalty=penalty)


def _rotate_block(block: Block, rotation: Rotation) -> Block:
    block = subsets.centre_block(block, rotation.centred, rotation.centre)
    if block.X.indices is None:  # centre_block made a copy, and a dense block has every column
        rows = subsets.to_scipy(block.X)
        for group in rotation.groups:
            rows[:, group.columns] = rows[:, group.columns] @ group.basis
        return block
    grouped = np.concatenate([block.columns[:0], *(group.columns for group in rotation.groups)])
    order = np.append(grouped, np.setdiff1d(block.columns, grouped))
    identity = scipy.sparse.eye_array(len(order) - len(grouped))
    transform = scipy.sparse.block_diag([*(g.basis for g in rotation.groups), identity], "csr")
    ranks = np.argsort(order)
    columns = order[ranks].astype(np.int32)
    transform = transform[ranks[np.searchsorted(columns, block.columns)]][:, ranks]
    X = subsets.from_scipy(subsets.to_scipy(block.X) @ transform)
    return replace(block, X=X, columns=columns)


def _sum_rotated(block: Block, rotation: Rotation, columns: np.ndarray) -> np.ndarray:
    return subsets.sum_deviations(_rotate_block(block, rotation), columns, np.zeros(len(columns)))


def _restore_weights(groups: list[Group], rotated: np.ndarray) -> np.ndarray:
    weights = rotated.astype(np.float64)
    for group in groups:
        weights[group.columns] = group.restore_weights(weights[group.columns])
    return weights


@dataclass(frozen=True, kw_only=True, eq=False)
class RotatedPenalty(Penalty):
    """The penalty on the user's weights, as a function of rotated ones.

    What ``Penalty`` does for each weight is a small lasso problem for each group. Subgradients and
    projections are shortest in the metric of ``diagonal``, an estimate of the Hessian.
    """

    groups: list[Group]
    diagonal: np.ndarray
    is_softmax: bool

    def __call__(self, weights: np.ndarray) -> float:
        return super().__call__(_restore_weights(self.groups, weights))

    def measure_duality(self, weights: np.ndarray, gradient: np.ndarray) -> DualityTerms:
        weights, gradient = (_restore_weights(self.groups, table) for table in (weights, gradient))
        return super().measure_duality(weights, gradient)

    def level(self, weights: np.ndarray) -> None:
        rotated = [weights[group.columns] for group in self.groups]
        super().level(weights)
        for group, rows in zip(self.groups, rotated, strict=True):
            weights[group.columns] = self._level_group(group, rows)

    def _level_group(self, group: Group, rotated: np.ndarray) -> np.ndarray:
        restored = group.restore_weights(rotated)
        levelled = restored.copy()
        super().level(levelled)
        return rotated + group.basis.T @ (levelled - restored)[:, :1]

    def add_steepest(self, weights: np.ndarray, gradient: np.ndarray) -> None:
        smooth = gradient + self.l2 * weights
        super().add_steepest(weights, gradient)
        for group, entries in self._iterate_groups(weights):
            signs, diagonal = (
                np.sign(group.restore_weights(weights[entries])),
                self.diagonal[group.columns],
            )
            slopes = (self.l1 * np.where(signs == 0, side, signs) for side in (-1, 1))
            move = _solve_group(group, diagonal, -smooth[entries] / diagonal, 0 * signs, *slopes)
            gradient[entries] = -diagonal * move

    def keep_signs(self, weights: np.ndarray, steepest: np.ndarray, trial: np.ndarray) -> None:
        unprojected = trial.copy()
        super().keep_signs(weights, steepest, trial)
        for group, entries in self._iterate_groups(weights):
            start, diagonal = group.restore_weights(weights[entries]), self.diagonal[group.columns]
            downhill = group.restore_weights(-steepest[entries] / diagonal)
            signs = np.sign(np.where(start == 0, downhill, start))
            slopes = np.where(signs < 0, 0, -np.inf), np.where(signs > 0, 0, np.inf)
            trial[entries] = _solve_group(group, diagonal, unprojected[entries], start, *slopes)
        # A softmax is flat along a shift of all its outputs, which steps would only creep along.
        for group in self.groups if self.is_softmax else ():
            trial[group.columns] = self._level_group(group, trial[group.columns])

    def step(self, weights: np.ndarray, gradient: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
        new = super().step(weights, gradient, stiffness)
        for group, entries in self._iterate_groups(weights):
            diagonal = stiffness[group.columns] + self.l2
            target = (stiffness[group.columns] * weights[entries] - gradient[entries]) / diagonal
            start, l1 = group.restore_weights(weights[entries]), np.full(len(target), self.l1)
            new[entries] = _solve_group(group, diagonal, target, start, -l1, l1)
        return new

    def _iterate_groups(self, table: np.ndarray) -> Iterator[tuple[Group, tuple[np.ndarray, int]]]:
        return ((g, (g.columns, k)) for g in self.groups for k in range(table.shape[1]))


def _solve_group(
    group: Group, diagonal: np.ndarray, target: np.ndarray, start: np.ndarray, *slopes: np.ndarray
) -> np.ndarray:
    """Return the rotated weights nearest to ``target``, given ``solve_lasso``'s other arguments."""
    scale = np.sqrt(diagonal)
    weights, scaled = solve_lasso(scale[:, None] * group.basis.T, scale * target, start, *slopes)
    # The two forms are equal. Each entry takes the one with the smaller rounding error.
    is_large = scale * np.linalg.norm(weights) > np.linalg.norm(scale * target)
    return np.where(is_large, scaled / scale, group.basis.T @ weights)
