"""The losses that trees are grown on. A raw prediction is the baseline plus a row's margin.

Derivatives use only arithmetic that rounds the same way on every processor.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import xlogy

from dasktrain._jit import exact_helper, kernel

_Pair = tuple[np.ndarray, np.ndarray]
_LOG_2 = 0.6931471805599453
_TERMS = tuple((1 / math.factorial(n), 1 / math.factorial(n + 1)) for n in (8, 6, 4, 2, 0))
_TANGENT_TERMS = tuple((2 / n, 2 / (n + 2)) for n in (17, 13, 9, 5, 1))


@dataclass(frozen=True)
class Objective:
    """Half the squared error. Subclasses have the other losses."""

    #: A limit on a leaf's Newton step, which runs away where the hessian is almost zero.
    max_step: ClassVar[float] = math.inf

    baseline: np.ndarray

    def compute_derivatives(
        self, margins: np.ndarray, target: np.ndarray, first_output: int, out: np.ndarray
    ) -> None:
        """Write the gradients and hessians of output ``first_output + k`` to ``out[k]``."""
        out[0, 0], out[0, 1] = self._derivatives(self._raw(margins[:, 0]), target)

    def losses(self, margins: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self._losses(self._raw(margins[:, 0]), target)

    def residuals(self, margins: np.ndarray, target: np.ndarray) -> np.ndarray:
        return target - self._raw(margins[:, 0])

    def compute_leaf_values(self, newton_steps: np.ndarray) -> np.ndarray:
        """Return the leaves' values, which must increase with their Newton steps."""
        return newton_steps

    def _raw(self, margins: np.ndarray) -> np.ndarray:
        return np.add(margins, self.baseline[0], dtype=np.float64)

    def _derivatives(self, raw: np.ndarray, target: np.ndarray) -> _Pair:
        return raw - target, np.ones(len(raw))

    def _losses(self, raw: np.ndarray, target: np.ndarray) -> np.ndarray:
        return 0.5 * (raw - target) ** 2


@dataclass(frozen=True)
class Huber(Objective):
    """The hessian is that of the least quadratic above the loss, so steps suit any scale of y."""

    epsilon: float

    def _derivatives(self, raw: np.ndarray, target: np.ndarray) -> _Pair:
        error = raw - target
        hessian = self.epsilon / np.maximum(np.abs(error), self.epsilon)
        return error.clip(-self.epsilon, self.epsilon), hessian

    def _losses(self, raw: np.ndarray, target: np.ndarray) -> np.ndarray:
        size = np.abs(raw - target)
        inner = np.minimum(size, self.epsilon)
        return inner * (size - inner / 2)


@dataclass(frozen=True)
class Quantile(Objective):
    """The pinball loss, times ``factor``. The gradients shape a tree, and quantiles fill it."""

    quantile: float
    factor: float = 1.0

    def _derivatives(self, raw: np.ndarray, target: np.ndarray) -> _Pair:
        gradient = (raw > target) * (1 - self.quantile) - (raw < target) * self.quantile
        return gradient, np.ones(len(raw))

    def _losses(self, raw: np.ndarray, target: np.ndarray) -> np.ndarray:
        return self.factor * (raw - target) * ((raw > target) - self.quantile)


class Poisson(Objective):
    """Half the Poisson deviance, with a log link."""

    def compute_leaf_values(self, newton_steps: np.ndarray) -> np.ndarray:
        # log(1 + step) is the leaf's exact optimum, which a positive Newton step overshoots.
        values = newton_steps.copy()
        _apply_log1p_to_positive(values)
        return values

    def _derivatives(self, raw: np.ndarray, target: np.ndarray) -> _Pair:
        _exponentiate(raw)
        return raw - target, raw

    def _losses(self, raw: np.ndarray, target: np.ndarray) -> np.ndarray:
        return np.exp(raw) - target * (raw + 1) + xlogy(target, target)


class Logistic(Objective):
    max_step = 10.0

    def compute_derivatives(
        self, margins: np.ndarray, target: np.ndarray, first_output: int, out: np.ndarray
    ) -> None:
        _compute_logistic(margins.reshape(-1), self.baseline[0], target, out[0, 0], out[0, 1])

    def losses(self, margins: np.ndarray, target: np.ndarray) -> np.ndarray:
        losses = np.empty(len(target))
        _log_losses(margins.reshape(-1), self.baseline[0], target, losses)
        return losses


class Softmax(Objective):
    """Each class's tree steps as if alone, so its hessian is raised to stop them overshooting."""

    max_step = 10.0

    def compute_derivatives(
        self, margins: np.ndarray, target: np.ndarray, first_output: int, out: np.ndarray
    ) -> None:
        odds, total = self._compute_odds(margins)
        outputs = np.arange(first_output, first_output + len(out))
        probability = odds[first_output : first_output + len(out)] / total
        np.subtract(probability, target == outputs[:, None], out=out[:, 0])
        np.multiply(len(odds) / (len(odds) - 1) * probability, 1 - probability, out=out[:, 1])

    def losses(self, margins: np.ndarray, target: np.ndarray) -> np.ndarray:
        raw = np.add(margins.T, self.baseline[:, None], order="C")
        raw -= raw.max(axis=0)
        correct = raw[target, np.arange(len(target))]
        return np.log(np.exp(raw, out=raw).sum(axis=0)) - correct

    def _compute_odds(self, margins: np.ndarray) -> _Pair:
        """Return each class's odds against the likeliest, and their sum in the classes' order."""
        odds = np.add(margins.T, self.baseline[:, None], order="C")
        odds -= odds.max(axis=0)
        _exponentiate(odds.reshape(-1))
        return odds, sum(odds[1:], odds[0])


@exact_helper
def _exp(x: float) -> float:
    """Return e to the x, to 11 digits. The C library's is slower, and differs between hosts."""
    x = min(300.0, max(-300.0, x))
    twos = np.rint(x * (1 / _LOG_2))
    rest, series = x - twos * _LOG_2, 0.0
    for even, odd in _TERMS:  # in pairs, which halves the chain of operations
        series = series * (rest * rest) + (even + odd * rest)
    # Adding 2**52 leaves a small whole number in the low bits.
    return series * np.int64(np.float64(twos + (2.0**52 + 1023)).view(np.int64) << 52).view(
        np.float64
    )


@exact_helper
def _log1p(x: float) -> float:
    """Return log(1 + x) for x from 0 to 1, as twice the inverse tanh of x / (2 + x)."""
    ratio, series = x / (2 + x), 0.0
    square = ratio * ratio
    for even, odd in _TANGENT_TERMS:
        series = series * (square * square) + (even + odd * square)
    return ratio * series


@kernel("values", exact=True)
def _apply_log1p_to_positive(values: np.ndarray) -> None:
    for i in range(len(values)):
        if values[i] >= 1:
            mantissa, exponent = math.frexp(1 + values[i])
            values[i] = _log1p(2 * mantissa - 1) + (exponent - 1) * _LOG_2
        elif values[i] > 0:
            values[i] = _log1p(values[i])


@kernel("values", exact=True)
def _exponentiate(values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = _exp(values[i])


@kernel("losses", exact=True)
def _log_losses(
    margins: np.ndarray, baseline: float, target: np.ndarray, losses: np.ndarray
) -> None:
    for i in range(len(losses)):  # in two loops, whose shorter chains of operations overlap more
        losses[i] = _exp(-abs(margins[i] + baseline))
    for i in range(len(losses)):
        odds, wrong = losses[i], (margins[i] + baseline) * (1.0 - 2.0 * target[i])
        losses[i] = max(wrong, 0.0) + _log1p(odds)


@kernel("gradient", "hessian", exact=True)
def _compute_logistic(
    margins: np.ndarray,
    baseline: float,
    target: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
) -> None:
    for i in range(len(target)):
        sign = 1.0 - 2.0 * target[i]
        odds = _exp(-sign * (margins[i] + baseline))
        wrong = 1 / (1 + odds)
        gradient[i], hessian[i] = sign * wrong, wrong * wrong * odds
