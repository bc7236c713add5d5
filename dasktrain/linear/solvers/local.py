"""What a shard holds, receives and returns in a consensus method. See ``consensus``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.linear.blocks import Block
from dasktrain.linear.solvers.problem import LEAST_SPREAD, Model, Problem

# A column's relaxation is halved where its curvature is this multiple of ``l2``. Well above that,
# the rows couple its copies on the shards, and their changes are no longer uncorrelated.
_RELAXATION_CURVATURE = 0.75


@dataclass(frozen=True)
class Coupling(Sized):
    """For each of a shard's columns, then the intercept: the terms of its proximal weight.

    That weight is ``l2 * (l2_fraction + relaxation * slack) + rho * squares``. Over the shards,
    ``l2_fraction`` adds up to 1, or to 0 for the intercept, which has no penalty.
    """

    squares: np.ndarray
    l2_fraction: np.ndarray
    slack: np.ndarray


class RoundConfig(NamedTuple):
    """The scalars of round ``number``.

    In the first round the sum of the shards' gradients is not known yet. After a warm start, the
    gradients at that model are the best estimate of the dual variables.
    """

    problem: Problem
    rho: float
    relaxation: float
    number: int
    is_first: bool
    is_warm: bool
    shards_per_thread: float


class LocalSums(NamedTuple):
    """A round's sums over the shards, other than those that have a row for each column.

    ``loss`` is at the point that was sent, where an affine lower bound on it has the value
    ``height``. ``squared_change`` is the square of the change in a shard's gradient, divided by its
    proximal weights. ``intercept_row`` is the intercept's row of the shard's table.
    """

    loss: float
    height: float
    squared_change: float
    intercept_row: np.ndarray


#: A shard's new dual variables, its table, and its sums. The table has a column for each output:
#: the change in the shard's gradient since the last round. The sum of all such changes is the
#: gradient of the lower bound, unless that follows in as many columns again.
LocalResult = tuple[np.ndarray, np.ndarray, LocalSums]


class Method(NamedTuple):
    """A solver of the shards' subproblems, and the initial relaxation that suits it."""

    solve: Callable[[Block, Coupling, np.ndarray | None, Model, RoundConfig], LocalResult]
    relaxation: float = 0.0


class CouplingConfig(NamedTuple):
    """``intercept_squares`` is the intercept's ``Coupling.squares`` for a unit of sample weight."""

    problem: Problem
    centred: np.ndarray
    centre: np.ndarray
    rescaled: np.ndarray
    weight_sum: float
    intercept_squares: float


def compute_coupling(
    config: CouplingConfig, block: Block, total_squares: np.ndarray, _: None
) -> tuple[Coupling, None, None]:
    """``total_squares`` has the sums of squares of the block's columns over all the shards."""
    squares, weight = block.sums_of_squares()
    squares, total = np.append(squares, config.intercept_squares * weight), total_squares[:, 0]
    centred = np.searchsorted(block.columns, config.centred)
    squares[centred] += (LEAST_SPREAD * config.centre) ** 2 * weight
    # One shard's outlier must not set its coupling, so these are divided by sample weight.
    rescaled = np.flatnonzero(np.isin(block.columns, config.rescaled))
    squares[rescaled] = total[rescaled] * (weight / config.weight_sum)
    squares = squares.astype(total.dtype, copy=False)
    l2_fraction, slack = np.zeros((2, len(squares)), np.float32)
    np.divide(squares[:-1], total, out=l2_fraction[:-1], where=total > 0, casting="same_kind")
    half_point = _RELAXATION_CURVATURE * config.problem.penalty.l2
    half_point /= max(config.problem.baseline.curvature, 1e-300)
    half_point = min(max(half_point, 1e-30), 1e30)  # so that float32 holds it
    slack[:-1] = (1 - l2_fraction[:-1]) * (half_point / (half_point + total))
    return Coupling(squares, l2_fraction, slack), None, None
