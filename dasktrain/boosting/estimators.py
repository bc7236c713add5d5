"""``BoostedTreesClassifier`` and ``BoostedTreesRegressor``."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from dasktrain import base, links, metrics
from dasktrain.boosting import objectives
from dasktrain.boosting.base import RULES, BoostedTrees
from dasktrain.boosting.data import BoostingData, Targets
from dasktrain.boosting.shards import RoundConfig
from dasktrain.inputs.classes import resolve_class_weight
from dasktrain.inputs.features import count_field, label_field, number_field
from dasktrain.runtime import Field

# This many median absolute deviations are 1.35 standard deviations of normal noise.
_HUBER_DEVIATIONS = 2.0


class BoostedTreesClassifier(ClassifierMixin, BoostedTrees):
    """Gradient-boosted trees, with the logistic loss or, for more classes, the softmax.

    The trees depend on the rows, their order and the seed, and on nothing else: not on chunks,
    shards or workers. Missing values take the side of each split that suits them. Text and
    ``category`` columns are split as categories, and matched by value.

    Parameters
    ----------
    loss : {"log_loss"}
    n_estimators : int
        The most rounds. A round adds one tree or, for over two classes, one for each.
    learning_rate : float
        What each tree's values are multiplied by.
    max_depth : int, "auto" or None
        "auto" is 6 unless ``max_leaves`` is given, and then, like None, it sets no limit.
    max_leaves : int, optional
        The leaves with the most to gain are split first. A tree never has over 16,384.
    max_bins : int
        The most bins for a column of numbers, up to 255.
    min_samples_leaf : int
        The fewest rows in a leaf.
    min_child_weight : float
        The least sum of hessians in a leaf, in units of the mean weight of a row or, if outliers
        dominate that, of the bulk of the rows.
    min_split_gain : float
        The least that a split must lower the summed loss by, to second order.
    l2_regularization : float
        Added to a leaf's sum of hessians, which shrinks its value.
    subsample, colsample_bytree, max_features : float
        The shares of the rows for each round, of the columns for each tree, and of those for each
        split.
    categorical_features : list, optional
        Columns of numbers to take as categories too: names, positions or a mask.
    dayfirst : bool, optional
        Whether the day comes first in dates such as 01/02/2024. By default the training data
        decides, and dates that fit both orders are an error.
    monotonic_cst : dict or list, optional
        1 where the prediction may only rise with a column, and -1 where it may only fall.
    class_weight : dict or "balanced", optional
    early_stopping : bool
        With no ``validation`` given to ``fit``, hold out ``validation_fraction`` of the rows.
    n_iter_no_change, tol : int, float or None
        Stop once so many rounds have not lowered the validation loss by the share ``tol``. A
        ``tol`` of None or 0 runs and keeps every round.
    warm_start : bool
        Add rounds to the fitted model, up to ``n_estimators`` in all. The rows may be new.
    random_state : int, optional
        Seeds the sampling of rows and columns, and the rows held out.
    n_shards, aggregation_depth, device, checkpoint_dir, verbose
        As for :class:`SGDClassifier`.

    Attributes
    ----------
    classes_ : ndarray
    n_estimators_ : int
        The rounds that were kept.
    feature_importances_ : ndarray of shape (n_features,)
    categories_ : dict
        For each categorical column's position, the texts of its categories, most frequent first.
    nodes_, roots_, baseline_ : ndarray
        The nodes of all the trees, where each tree starts, and the raw prediction before any.
    validation_losses_ : ndarray
        The mean loss of the validation rows after each round of the last fit.
    report_ : Report
        Its rounds have the mean training ``loss``, and the ``leaves`` that they grew.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, y = dt.make_clicks(5_000)
    >>> model = dt.BoostedTreesClassifier(n_estimators=10).fit(X, y)
    >>> model.predict_proba(X).shape
    (5000, 2)
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        **RULES,
        "loss": base.one_of("log_loss"),
        "class_weight": base.CLASS_WEIGHT,
    }
    class_weight: Any

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | str | None = "auto",
        max_leaves: int | None = None,
        max_bins: int = 255,
        min_samples_leaf: int = 20,
        min_child_weight: float = 1e-3,
        min_split_gain: float = 0.0,
        l2_regularization: float = 0.0,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        max_features: float = 1.0,
        categorical_features: Any = None,
        dayfirst: bool | None = None,
        monotonic_cst: Any = None,
        class_weight: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float | None = 1e-7,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _target_field(self, y: Any) -> Field:
        return label_field(y)

    def _create_round_config(self, data: BoostingData, baseline: np.ndarray | None) -> RoundConfig:
        sums, by_class = data.targets.sums, None
        if self.class_weight is not None:
            by_class = resolve_class_weight(self.class_weight, data.classes, sums)
            sums = sums * by_class
        if baseline is None:
            logs = np.array([math.log(max(share, 1e-15)) for share in sums / math.fsum(sums)])
            baseline = logs[1:] - logs[0] if len(logs) == 2 else logs
        kind = objectives.Logistic if len(baseline) == 1 else objectives.Softmax
        return RoundConfig(kind(baseline), by_class, self.subsample)

    def decision_function(self, X: Any) -> Any:
        """Return the raw predictions: shape (n_samples,) for two classes, else a column each."""
        return self._predict(X, links.scores)

    def predict(self, X: Any) -> Any:
        """Return each row's label: lazily for Dask input, and as a Series for a DataFrame."""
        self._require_fitted()
        return self._predict(X, links.best_class, self.classes_, indexed=True)

    def predict_proba(self, X: Any) -> Any:
        """Return each row's probabilities, in the order of ``classes_``."""
        return self._predict(X, links.softmax_probabilities)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithms of ``predict_proba``."""
        return self._predict(X, functools.partial(links.logarithms, links.softmax_probabilities))

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield ``decision_function`` as it stands after each round."""
        return self._stages(X, links.scores)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield ``predict`` as it stands after each round."""
        self._require_fitted()
        return self._stages(X, links.best_class, self.classes_, indexed=True)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        """Yield ``predict_proba`` as it stands after each round."""
        return self._stages(X, links.softmax_probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy."""
        return metrics.accuracy_score(y, self.predict(X), sample_weight=sample_weight)


class BoostedTreesRegressor(RegressorMixin, BoostedTrees):
    """Gradient-boosted trees for a number. See :class:`BoostedTreesClassifier` for the rest.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "huber", "quantile", "poisson"}
        The first and the last predict the mean, and "absolute_error" the median. "poisson" is for
        counts and rates of 0 or more, and its predictions are positive.
    quantile : float, optional
        Which quantile ``loss="quantile"`` predicts; by default the median.
    epsilon : float, optional
        The error at which ``loss="huber"`` turns linear. By default, twice the median distance of
        ``y`` from its median.

    Examples
    --------
    >>> import numpy as np, dasktrain as dt
    >>> X = np.arange(200.0).reshape(-1, 1)
    >>> model = dt.BoostedTreesRegressor(monotonic_cst=[1]).fit(X, 10 * (X[:, 0] > 120))
    >>> model.predict([[5], [150], [np.nan]]).round(1).tolist()
    [0.0, 10.0, 0.0]
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        **RULES,
        "loss": base.one_of("squared_error", "absolute_error", "huber", "quantile", "poisson"),
        "quantile": base.number("a number between 0 and 1", lambda v: 0 < v < 1) | base.NONE,
        "epsilon": base.POSITIVE | base.NONE,
    }
    quantile: float | None
    epsilon: float | None

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        quantile: float | None = None,
        epsilon: float | None = None,
        n_estimators: int = 100,
        learning_rate: float = 0.1,
        max_depth: int | str | None = "auto",
        max_leaves: int | None = None,
        max_bins: int = 255,
        min_samples_leaf: int = 20,
        min_child_weight: float = 1e-3,
        min_split_gain: float = 0.0,
        l2_regularization: float = 0.0,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        max_features: float = 1.0,
        categorical_features: Any = None,
        dayfirst: bool | None = None,
        monotonic_cst: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float | None = 1e-7,
        warm_start: bool = False,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _check_params(self) -> None:
        super()._check_params()
        for name, loss in (("quantile", "quantile"), ("epsilon", "huber")):
            if getattr(self, name) is not None and self.loss != loss:
                raise ValueError(f"{name} is for loss={loss!r}, but the loss is {self.loss!r}.")

    def _target_field(self, y: Any) -> Field:
        return (count_field if self.loss == "poisson" else number_field)(y)

    def _create_round_config(self, data: BoostingData, baseline: np.ndarray | None) -> RoundConfig:
        targets, share = data.targets, self.quantile or 0.5
        if baseline is None:
            baseline = np.array([self._best_constant(targets, share)])
        objective = objectives.Objective(baseline)
        if self.loss == "poisson":
            objective = objectives.Poisson(baseline)
        elif self.loss == "huber":
            objective = objectives.Huber(baseline, self.epsilon or _usual_error(targets))
        elif self.loss != "squared_error":
            objective = objectives.Quantile(baseline, share, 1 if self.loss == "quantile" else 2)
        return RoundConfig(objective, None, self.subsample)

    def _best_constant(self, targets: Targets, share: float) -> float:
        if self.loss not in ("squared_error", "poisson"):
            return targets.compute_quantile(share)
        mean = targets.low + targets.sums[1] / targets.sums[0]
        if self.loss == "poisson" and mean == 0:
            raise ValueError("y is all zeros, and the Poisson loss needs some count above zero.")
        return math.log(mean) if self.loss == "poisson" else mean

    def _link(self) -> Any:
        self._require_fitted()
        return links.means if self._loss == "poisson" else links.scores

    def predict(self, X: Any) -> Any:
        """Return each row's prediction: lazily for Dask input, and as a Series for a DataFrame."""
        return self._predict(X, self._link(), indexed=True)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield ``predict`` as it stands after each round."""
        return self._stages(X, self._link(), indexed=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R squared."""
        return metrics.r2_score(y, self.predict(X), sample_weight=sample_weight)


def _usual_error(targets: Targets) -> float:
    distances = np.abs(targets.sample - targets.compute_quantile(0.5))
    if not distances.any():
        return (targets.high - targets.low) or 1.0
    # Where most targets are equal, only the others show the scale.
    usual = targets.compute_quantile(0.5, distances) or float(np.median(distances[distances > 0]))
    return _HUBER_DEVIATIONS * usual
