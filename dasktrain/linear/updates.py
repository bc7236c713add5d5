"""SGD's update rules. Each touches only the weights that a batch uses.

The penalty is ``l1 * |w| + l2 * w**2 / 2`` for each weight. Both rules apply it to a weight when it
is next read, in closed form, with the same result as applying it to every weight at every step.

A rule holds no state. It reads and writes ``table``, which has two numbers for each weight, and
``clock``, which has what all weights share.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, prefetch, unless_one, unsigned

#: The entries of ``clock``.
N_STEPS, N_ROWS, LOG_DECAY, SHRINKAGE = range(4)
_AHEAD = 32


@dataclass(frozen=True)
class AdaGrad:
    """AdaGrad in its follow-the-regularised-leader form (McMahan, 2011).

    After gradients ``g`` summed over ``n`` rows in all, a weight is::

        w = -soft_threshold(z, n * l1) / (h + n * l2)
        h = scale * (damping * scale + root) / rate

    where ``root = sqrt(sum(g**2))`` and ``z = sum(g - w * increase in h)``; the table holds
    ``(z, root)``. Unlike the proximal form, this gives a rare column its penalised optimum and not
    a jump that decays, and L1 gives exact zeros. ``scale`` is a column's typical size, so that
    the steps do not depend on its units.
    """

    rate: float
    damping: float
    l1: float
    l2: float

    def read(
        self, table: np.ndarray, scale: np.ndarray, clock: np.ndarray, rows: np.ndarray, dtype: Any
    ) -> np.ndarray:
        weights = np.empty((len(rows), table.shape[1]), dtype)
        l1, l2 = clock[N_ROWS] * self.l1, clock[N_ROWS] * self.l2
        outputs = unless_one(table.shape[1])
        _read_adagrad(table, outputs, scale, rows, 1 / self.rate, self.damping, l1, l2, weights)
        return weights

    def write(self, table: np.ndarray, scale: np.ndarray, clock: np.ndarray, w: np.ndarray) -> None:
        """Make every weight read as ``w``, keeping what is known of its gradients."""
        column = scale[:, None].astype(np.float64)
        strength = column * (self.damping * column + table[..., 1]) / self.rate
        l1, l2 = clock[N_ROWS] * self.l1, clock[N_ROWS] * self.l2
        leader = -w * (strength + l2) - np.sign(w) * l1
        table[..., 0] = np.where(w == 0, table[..., 0].clip(-l1, l1), leader)

    def slow_down(
        self, table: np.ndarray, scale: np.ndarray, clock: np.ndarray, factor: float
    ) -> None:
        """Multiply every ``root`` by ``factor``, without moving the weights."""
        weights = self.read(table, scale, clock, np.arange(len(table), dtype=np.int32), np.float64)
        weights *= table[..., 1]
        weights *= scale[:, None] * ((factor - 1) / self.rate)
        table[..., 0] -= weights
        table[..., 1] *= factor

    def update(
        self,
        table: np.ndarray,
        scale: np.ndarray,
        clock: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        gradient: np.ndarray,
        batch_size: int,
    ) -> None:
        """Step from ``weights`` at ``rows``, given the gradient's sum over a batch."""
        outputs = unless_one(table.shape[1])
        _update_adagrad(table, outputs, scale, rows, weights, gradient, 1 / self.rate)
        clock[N_STEPS] += 1
        clock[N_ROWS] += batch_size


@dataclass(frozen=True)
class Schedule:
    """Proximal SGD, with a step size of ``eta = eta0 / t**power`` at step ``t``::

        w = soft_threshold(w - eta * mean gradient, eta * l1) / (1 + eta * l2)

    Between its gradients, ``|w| + shrinkage`` only decays, by the product of the denominators.
    The table holds that sum, with the weight's sign, and the logarithm of the product at the time.
    """

    eta0: float
    power: float
    l1: float
    l2: float

    def read(
        self, table: np.ndarray, scale: np.ndarray, clock: np.ndarray, rows: np.ndarray, dtype: Any
    ) -> np.ndarray:
        weights = np.empty((len(rows), table.shape[1]), dtype)
        _read_schedule(table, rows, clock[LOG_DECAY], clock[SHRINKAGE], weights)
        return weights

    def write(self, table: np.ndarray, scale: np.ndarray, clock: np.ndarray, w: np.ndarray) -> None:
        table[..., 0] = w + np.sign(w) * clock[SHRINKAGE]
        table[..., 1] = clock[LOG_DECAY]

    def update(
        self,
        table: np.ndarray,
        scale: np.ndarray,
        clock: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        gradient: np.ndarray,
        batch_size: int,
    ) -> None:
        eta = self.eta0 / (clock[N_STEPS] + 1) ** self.power
        _update_schedule(
            table, rows, gradient, eta / batch_size, clock[LOG_DECAY], clock[SHRINKAGE]
        )
        clock[N_STEPS] += 1
        clock[N_ROWS] += batch_size
        clock[LOG_DECAY] += math.log1p(eta * self.l2)
        clock[SHRINKAGE] = (clock[SHRINKAGE] + eta * self.l1) / (1 + eta * self.l2)


Rule = AdaGrad | Schedule


@kernel("weights")
def _read_adagrad(
    table: np.ndarray,
    outputs: int | None,
    scale: np.ndarray,
    rows: np.ndarray,
    inverse_rate: float,
    damping: float,
    l1: float,
    l2: float,
    weights: np.ndarray,
) -> None:
    n_outputs = 1 if outputs is None else outputs
    for i in range(len(rows)):
        ahead = np.int64(rows[unsigned(min(i + _AHEAD, len(rows) - 1))])
        prefetch(table, ahead * n_outputs * 2)
        prefetch(scale, ahead)
        row = unsigned(rows[i])
        size = np.float64(scale[row])
        for k in range(n_outputs):
            z, root = table[row, k, 0], table[row, k, 1]
            strength = size * (damping * size + root) * inverse_rate
            weights[i, k] = (min(max(z, -l1), l1) - z) / (strength + l2)


@kernel("table")
def _update_adagrad(
    table: np.ndarray,
    outputs: int | None,
    scale: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    inverse_rate: float,
) -> None:
    n_outputs = 1 if outputs is None else outputs
    for i in range(len(rows)):
        ahead = np.int64(rows[unsigned(min(i + _AHEAD, len(rows) - 1))])
        prefetch(table, ahead * n_outputs * 2)
        prefetch(scale, ahead)
        row = unsigned(rows[i])
        for k in range(n_outputs):
            g, root = np.float64(gradient[i, k]), table[row, k, 1]
            grown = math.sqrt(root * root + g * g)
            table[row, k, 0] += g - (grown - root) * scale[row] * inverse_rate * weights[i, k]
            table[row, k, 1] = grown


@helper
def _caught_up(stored: float, since: float, log_decay: float, shrinkage: float) -> float:
    size = abs(stored) * math.exp(since - log_decay) - shrinkage
    return 0.0 if size <= 0 else math.copysign(size, stored)


@kernel("weights")
def _read_schedule(
    table: np.ndarray, rows: np.ndarray, log_decay: float, shrinkage: float, weights: np.ndarray
) -> None:
    for i in range(len(rows)):
        row = unsigned(rows[i])
        for k in range(table.shape[1]):
            weights[i, k] = _caught_up(table[row, k, 0], table[row, k, 1], log_decay, shrinkage)


@kernel("table")
def _update_schedule(
    table: np.ndarray,
    rows: np.ndarray,
    gradient: np.ndarray,
    step_size: float,
    log_decay: float,
    shrinkage: float,
) -> None:
    for i in range(len(rows)):
        row = unsigned(rows[i])
        for k in range(table.shape[1]):
            weight = _caught_up(table[row, k, 0], table[row, k, 1], log_decay, shrinkage)
            weight -= step_size * gradient[i, k]
            table[row, k, 0] = weight + math.copysign(shrinkage, weight)
            table[row, k, 1] = log_decay
