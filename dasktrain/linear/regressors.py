"""``LinearRegression``, ``Ridge``, ``ElasticNet`` and ``PoissonRegressor``."""

from __future__ import annotations

import math
import os
from typing import Any, ClassVar

import numpy as np

from dasktrain import base, links, losses, metrics
from dasktrain.inputs.features import count_field
from dasktrain.linear.base import LinearRegressor
from dasktrain.linear.batch import BATCH_RULES, BatchModel
from dasktrain.linear.data import Data
from dasktrain.linear.solvers.problem import Baseline
from dasktrain.penalties import Penalty

_MIXED_RULES = {**BATCH_RULES, "alpha": base.NON_NEGATIVE, "l1_ratio": base.RATIO}


def _mean_and_variance(data: Data, centred: bool) -> tuple[float, float]:
    """Return the target's mean, and its mean square about that or about 0. Neither is exact."""
    _, mean, square = data.target_sums / data.weight_sum
    return mean, max(square - centred * mean**2, 1e-16 * square, 1e-300)


class _LeastSquares(LinearRegressor, BatchModel):
    def _kind(self) -> losses.Kind:
        return losses.Kind.SQUARED

    def _baseline(self, data: Data) -> Baseline:
        mean, variance = _mean_and_variance(data, self.fit_intercept)
        intercept, value = np.array([mean * self.fit_intercept]), data.weight_sum * variance / 2
        return Baseline(losses.Huber(), intercept, value, 1.0, math.sqrt(variance))


class LinearRegression(_LeastSquares):
    """Ordinary least squares: it minimises ``sum(sample_weight * (y - prediction)**2)``.

    Up to 2,047 columns, the default solver gives the coefficients themselves, even if columns are
    nearly collinear. If they are exactly so, it gives the shortest of the solutions.

    Its parameters are those of :class:`LogisticRegression` that have the same names.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : float
    n_iter_ : int
    report_ : Report

    Examples
    --------
    >>> import dasktrain as dt
    >>> model = dt.LinearRegression().fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> print(model.coef_.round(9), round(model.intercept_, 9))
    [2.] 1.0
    """

    _rules: ClassVar[dict[str, base.Rule]] = BATCH_RULES

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        return Penalty(), 2.0


class Ridge(_LeastSquares):
    """Least squares with an L2 penalty.

    It minimises scikit-learn's objective::

        sum(sample_weight * (y - prediction)**2) + alpha * |w|_2**2

    In all else it is as :class:`LinearRegression`.

    Examples
    --------
    >>> import dasktrain as dt
    >>> dt.Ridge(alpha=2.0).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).coef_.round(9)
    array([1.])
    """

    _rules: ClassVar[dict[str, base.Rule]] = {**BATCH_RULES, "alpha": base.NON_NEGATIVE}
    _strength = "alpha"

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    alpha: float

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        return Penalty(l2=float(self.alpha)), 2.0


class ElasticNet(_LeastSquares):
    """Least squares with L1 and L2 penalties.

    It minimises scikit-learn's objective::

        weighted mean of (y - prediction)**2 / 2
        + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2**2 / 2)

    ``l1_ratio=1`` is the lasso. In all else it is as :class:`LinearRegression`.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, y = [[0.0, 1.0], [1.0, 0.0], [2.0, 1.0]], [1.0, 3.0, 5.0]
    >>> dt.ElasticNet(alpha=0.5, l1_ratio=1).fit(X, y).coef_.round(9)
    array([1.25, 0.  ])
    """

    _rules: ClassVar[dict[str, base.Rule]] = _MIXED_RULES
    _strength = "alpha"

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    alpha: float
    l1_ratio: float

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        return Penalty.mixed(self.alpha * weight_sum, self.l1_ratio), 1 / weight_sum


class PoissonRegressor(LinearRegressor, BatchModel):
    """Regression for counts, which predicts ``exp(X @ coef_ + intercept_)``.

    It minimises scikit-learn's objective, with ``l1_ratio`` added::

        weighted mean of the Poisson deviance / 2
        + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2**2 / 2)

    ``y`` need not be whole, but is never negative. For a rate, pass the counts divided by their
    exposures, with the exposures as ``sample_weight``. In all else it is as
    :class:`LinearRegression`.

    Examples
    --------
    >>> import dasktrain as dt
    >>> model = dt.PoissonRegressor(alpha=0, tol=1e-12).fit([[0.0], [1.0], [2.0]], [1, 2, 4])
    >>> model.predict([[3.0]]).round(3)
    array([8.])
    """

    _rules: ClassVar[dict[str, base.Rule]] = _MIXED_RULES
    _strength = "alpha"
    _target_field = staticmethod(count_field)

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    alpha: float
    l1_ratio: float

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def predict(self, X: Any) -> Any:
        """Return each row's mean count: lazily for Dask input, and as a Series for a DataFrame."""
        return self._apply(X, links.means, indexed=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D squared: the share of the deviance that the predictions explain."""
        return metrics.d2_poisson_score(y, self.predict(X), sample_weight=sample_weight)

    def _kind(self) -> losses.Kind:
        return losses.Kind.POISSON

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        return Penalty.mixed(self.alpha * weight_sum, self.l1_ratio), 1 / weight_sum

    def _baseline(self, data: Data) -> Baseline:
        mean, variance = _mean_and_variance(data, centred=True)
        if mean == 0:
            raise ValueError("Every y is zero, and a Poisson model needs a count above zero.")
        intercept = np.array([math.log(mean) * self.fit_intercept])
        value = data.weight_sum * min(mean, variance / mean / 2)
        return Baseline(losses.Poisson(), intercept, value, mean)
