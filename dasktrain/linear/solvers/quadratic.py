"""Minimise a quadratic model on the client, given its whole Hessian."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg

from dasktrain._jit import kernel
from dasktrain.penalties import shrink

#: Returns the Newton step for a flat gradient.
Stepper = Callable[[np.ndarray], np.ndarray]

# An eigenvalue under this, after scaling, has lost half of its digits to rounding in the Hessian.
_DOUBTFUL = 1e-8
# A direction changes nothing if its effect is 1e-12 of its columns' sizes: this is the square.
_NULL = 1e-24
_SWEEPS, _MAX_SUPPORTS = 20, 200


def by_cholesky(hessian: np.ndarray, scale: np.ndarray) -> Stepper | None:
    """Factorise a Hessian, or return None if it is too near to singular for that."""
    scaled = hessian / scale / scale[:, None]
    factor, failed = scipy.linalg.lapack.dpotrf(scaled)
    if failed or (factor.size and not scipy.linalg.lapack.dpocon(factor, 1.0)[0] > _DOUBTFUL):
        return None
    return lambda gradient: -scipy.linalg.cho_solve((factor, False), gradient / scale) / scale


def by_remeasuring(
    hessian: np.ndarray,
    scale: np.ndarray,
    size: np.ndarray,
    measure: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    n_weights: int,
) -> Stepper:
    """Invert a nearly singular Hessian ``H``, as accurately as a QR factorisation of the rows.

    Forming ``H`` squares the condition number. So its flattest directions ``V`` go back to the
    rows, for ``measure(V) = (H @ V, V.T @ H @ V)``. ``size`` has the columns' norms before they
    were centred, which their rounding follows. Along directions that change nothing, the steps
    leave the first ``n_weights`` entries as short as they can be.
    """
    values, vectors = scipy.linalg.eigh(hessian / scale / scale[:, None], driver="evd")
    vectors /= scale[:, None]
    firm = values > _DOUBTFUL
    root = vectors[:, firm] / np.sqrt(values[firm])
    if not firm.all():
        doubtful = np.linalg.qr(vectors[:, ~firm] * size[:, None]).Q / size[:, None]
        products, inner = measure(doubtful)
        overlap = root.T @ products
        values, vectors = np.linalg.eigh(inner - overlap.T @ overlap)
        rest = (doubtful - root @ overlap) @ vectors
        real = values > max(_NULL, 1e-14 * inner.diagonal().max())
        root = np.hstack([root, rest[:, real] / np.sqrt(values[real])])
        if (null := rest[:, ~real]).size:
            # What is left of rounding would be magnified by the columns' different scales.
            null[np.abs(null * size[:, None]) < 1e-11] = 0
            null /= np.maximum(np.linalg.norm(null[:n_weights], axis=0), 1e-300)
            root -= null @ np.linalg.lstsq(null[:n_weights], root[:n_weights])[0]
    return lambda gradient: -root @ (root.T @ gradient)


def step_with_l1(
    hessian: np.ndarray, scale: np.ndarray, l1: np.ndarray, point: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Return the step that minimises the model plus ``sum(l1 * |point + step|)``.

    Coordinate descent finds which entries are zero, but crawls where columns are correlated. So
    it takes turns with an exact solution for the other entries.
    """
    scaled = hessian / scale / scale[:, None]
    scaled[np.diag_indices_from(scaled)] += 1e-13
    first, l1 = point * scale, l1 / scale
    x, slope = first.copy(), gradient / scale
    least = 0.0
    for _ in range(_MAX_SUPPORTS):
        _descend_coordinates(scaled, l1, x, slope, _SWEEPS)
        whole = _solve_support(scaled, l1, x, slope)
        if whole and (np.abs(slope) <= l1 * (1 + 1e-12))[(x == 0) & (l1 > 0)].all():
            break
        value = (x - first) @ (slope + gradient / scale) / 2 + l1 @ (np.abs(x) - np.abs(first))
        if value >= least * (1 + 1e-12):
            break
        least = value
    return np.where(x == 0, -point, (x - first) / scale)


def _solve_support(hessian: np.ndarray, l1: np.ndarray, x: np.ndarray, slope: np.ndarray) -> bool:
    """Move ``x`` to the least point with its signs, or towards it. Say if it got there."""
    support = np.flatnonzero((x != 0) | (l1 == 0))
    if not len(support):
        return True
    own, old, cost = hessian[np.ix_(support, support)], x[support], l1[support]
    factor, failed = scipy.linalg.lapack.dpotrf(own)
    if failed:
        return False
    step = -scipy.linalg.cho_solve((factor, False), slope[support] + cost * np.sign(old))
    crossing = ((old + step) * old < 0) & (cost > 0)
    new = old + step
    if crossing.any():
        reach = np.full(len(old), np.inf)
        reach[crossing] = -old[crossing] / step[crossing]
        lengths = (1.0, np.sqrt(reach.min()), reach.min())
        trials = [np.where(reach <= length, 0, old + length * step) for length in lengths]
        new = min(trials, key=partial(_model_value, own, cost, old, slope[support]))
    x[support] = new
    slope += (new - old) @ hessian[support]
    return not crossing.any()


def _model_value(
    hessian: np.ndarray, l1: np.ndarray, old: np.ndarray, slope: np.ndarray, new: np.ndarray
) -> float:
    step = new - old
    return float(step @ (slope + hessian @ step / 2) + l1 @ (np.abs(new) - np.abs(old)))


def solve_lasso(
    A: np.ndarray, b: np.ndarray, start: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise ``|A @ x - b|**2 / 2 + sum(max(lower * x, upper * x))`` for a small, square ``A``.

    An infinite slope forbids its sign. This is an active-set method that factorises ``A`` by QR, as
    ``step_with_l1`` would square its condition number. Returns ``x``, and ``A @ x`` free of
    cancellation.
    """
    x, signs, is_smooth = start.copy(), np.sign(start), lower == upper
    for _ in range(10 + 4 * len(x)):
        active = (signs != 0) | is_smooth
        Q, R = np.linalg.qr(A[:, active])
        slopes = np.where(signs > 0, upper, lower)[active]
        fitted = Q.T @ b - scipy.linalg.solve_triangular(R, slopes, trans="T")
        target = np.zeros(len(x))
        target[active] = scipy.linalg.solve_triangular(R, fitted)
        if len(crossing := np.flatnonzero((target * signs < 0) & ~is_smooth)):
            lengths = x[crossing] / (x - target)[crossing]
            x += lengths.min() * (target - x)
            x[crossing[lengths.argmin()]] = signs[crossing[lengths.argmin()]] = 0
            continue
        x, descent = target, A.T @ (b - Q @ fitted)
        violations = np.where(active, 0, np.maximum(descent - upper, lower - descent))
        if violations[entering := violations.argmax()] <= 0:
            return x, Q @ fitted
        signs[entering] = 1 if descent[entering] > upper[entering] else -1
    return x, A @ x


@kernel("x", "slope")
def _descend_coordinates(
    hessian: np.ndarray, l1: np.ndarray, x: np.ndarray, slope: np.ndarray, n_sweeps: int
) -> None:
    for _ in range(n_sweeps):
        for j in range(len(x)):
            new = shrink(hessian[j, j] * x[j] - slope[j], l1[j]) / hessian[j, j]
            step = new - x[j]
            if step != 0:
                x[j] = new
                for other in range(len(x)):
                    slope[other] += step * hessian[j, other]
