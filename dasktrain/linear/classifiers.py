"""``LogisticRegression`` and ``LinearSVC``."""

from __future__ import annotations

import os
from typing import Any, ClassVar

import numpy as np

from dasktrain import base, losses
from dasktrain.inputs.classes import resolve_class_weight
from dasktrain.linear.base import LinearClassifier, ProbabilisticClassifier
from dasktrain.linear.batch import BATCH_RULES, BatchModel
from dasktrain.linear.data import Data
from dasktrain.linear.solvers.problem import Baseline
from dasktrain.penalties import Penalty

_RULES = {
    **BATCH_RULES,
    "C": base.number("a number above 0", lambda value: value > 0),
    "l1_ratio": base.RATIO,
    "class_weight": base.CLASS_WEIGHT,
}


class _BatchClassifier(LinearClassifier, BatchModel):
    _strength = "C"

    C: float
    l1_ratio: float
    class_weight: dict[Any, float] | str | None

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        return Penalty.mixed(1 / float(self.C), self.l1_ratio), 1.0

    def _baseline_at(
        self, data: Data, loss: losses.Loss, best: np.ndarray, bend: float
    ) -> Baseline:
        """``best`` is the best intercept, and ``bend`` the loss's second derivative there."""
        labels, intercept = np.arange(len(data.target_sums)), best * self.fit_intercept
        value, _ = loss(np.tile(intercept, (len(labels), 1)), labels, data.target_sums)
        weight = loss.weights(labels, data.target_sums).sum(axis=0).mean()
        return Baseline(loss, intercept, max(value, 1e-300), float(bend * weight / data.weight_sum))


class LogisticRegression(ProbabilisticClassifier, _BatchClassifier):
    """Logistic regression, binary or multinomial, solved to its optimum.

    It minimises scikit-learn's objective, in which the intercept is not penalised::

        sum(sample_weight * log loss) + (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2**2 / 2) / C

    Columns need no scaling: every solver preconditions them, which leaves the objective as it is.

    Parameters
    ----------
    C : float
        The inverse of the penalty's strength. ``numpy.inf`` means no penalty.
    l1_ratio : float
        0 is L2, 1 is L1, and between them lies the elastic net. Above 0 it gives exact zeros.
    fit_intercept : bool
    standardize : bool
        Penalise each weight times its column's standard deviation, as Spark does by default. This
        changes the optimum. ``coef_`` is still for the columns as they are.
    solver : {"auto", "lbfgs", "owlqn", "newton", "admm", "dual"}
        All reach the same optimum. "lbfgs" takes no L1. The report says which one "auto" picked.
    local_solver : {"lbfgs", "newton"} or callable
        What "admm" runs on each shard. A function is called as ``local_solver(objective, start)``
        and returns a better vector; ``objective(x)`` returns a value and a gradient.
    tol : float or None
        Stop when the estimated gap to the optimal objective, relative to the objective, is under
        this. None or 0 runs every iteration.
    max_iter : int
    warm_start : bool
        Start from the last fit's coefficients. The columns and classes must be the same.
    class_weight : dict or "balanced", optional
    random_state : int, optional
        Seeds the order in which "dual" visits rows. None is one fixed order.
    n_shards, aggregation_depth, device, checkpoint_dir, verbose
        As for :class:`SGDClassifier`.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    classes_ : ndarray
    n_iter_ : ndarray of shape (1,)
    validation_losses_ : ndarray
        The mean loss of ``fit``'s ``validation`` rows after each iteration.
    report_ : Report
        Its rounds have the objective as ``loss``, and the estimated ``gap``.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, y = dt.make_wide(20_000, 1_000)
    >>> model = dt.LogisticRegression(C=0.1).fit(X, y)
    >>> model.predict_proba(X).shape
    (20000, 2)
    """

    _rules: ClassVar[dict[str, base.Rule]] = _RULES

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _kind(self) -> losses.Kind:
        return losses.Kind.LOGISTIC

    def _baseline(self, data: Data) -> Baseline:
        class_weight = resolve_class_weight(self.class_weight, data.classes, data.target_sums)
        weights = class_weight * data.target_sums
        shares = np.maximum(weights / weights.sum(), 1e-12)
        bend, logs = float(np.mean(shares * (1 - shares))), np.log(shares)
        if data.n_outputs > 1:
            return self._baseline_at(data, losses.Softmax(class_weight), logs - logs.mean(), bend)
        loss = losses.OneVsRest(losses.Logistic(), class_weight)
        return self._baseline_at(data, loss, np.diff(logs), bend)

    def _set_solution(self, *solution: Any) -> None:
        super()._set_solution(*solution)
        self.n_iter_ = np.array([self.n_iter_], np.int32)
        if len(self.intercept_) > 1:  # a shift of all the outputs changes no probability
            self.intercept_ = self.intercept_ - self.intercept_.mean()


class LinearSVC(_BatchClassifier):
    """A linear support vector machine, one class against the rest if there are over two.

    It minimises scikit-learn's objective, but for the intercept, which is not penalised::

        sum(sample_weight * loss) + (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2**2 / 2) / C

    Its parameters and attributes are those of :class:`LogisticRegression`, but for these.

    Parameters
    ----------
    loss : {"squared_hinge", "hinge"}
        The hinge is not smooth, so it needs the "dual" solver, and many more iterations.
    class_weight : dict or "balanced", optional
        With over two classes it weighs a class only in its own model, as in scikit-learn.

    Attributes
    ----------
    n_iter_ : int

    Examples
    --------
    >>> import dasktrain as dt
    >>> dt.LinearSVC().fit([[0.0], [1.0], [3.0]], ["no", "no", "yes"]).predict([[4.0]]).tolist()
    ['yes']
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        **_RULES,
        "loss": base.one_of("squared_hinge", "hinge"),
    }

    def __init__(
        self,
        *,
        loss: str = "squared_hinge",
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        local_solver: Any = "lbfgs",
        tol: float | None = 1e-4,
        max_iter: int = 1000,
        warm_start: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    loss: str

    def _kind(self) -> losses.Kind:
        return losses.Kind.HINGE if self.loss == "hinge" else losses.Kind.SQUARED_HINGE

    def _baseline(self, data: Data) -> Baseline:
        class_weight = resolve_class_weight(self.class_weight, data.classes, data.target_sums)
        own = class_weight * data.target_sums
        rest = own[::-1] if data.n_outputs == 1 else data.weight_sum - data.target_sums
        balance = ((own - rest) / np.maximum(own + rest, 1e-300))[-data.n_outputs :]
        if self.loss == "hinge":
            return self._baseline_at(
                data, losses.OneVsRest(losses.Hinge(), class_weight), balance, 1
            )
        loss = losses.OneVsRest(losses.SquaredHinge(), class_weight)
        return self._baseline_at(data, loss, balance, 2)
