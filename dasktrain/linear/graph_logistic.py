"""``GraphLogisticRegression``."""

from __future__ import annotations

import os
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dasktrain import base, losses
from dasktrain.errors import DivergenceError
from dasktrain.inputs.classes import resolve_class_weight
from dasktrain.inputs.features import Features
from dasktrain.linear import passes
from dasktrain.linear.base import ProbabilisticClassifier
from dasktrain.linear.data import Data

#: After this many rounds, a cost above the first is no longer an early swing.
_SWING_ROUNDS = 50


class GraphLogisticRegression(ProbabilisticClassifier):
    """Logistic regression by full gradient steps, with the weights spread over the workers.

    Weights start at zero. In round ``t``, from 1, with ``g`` the gradient of the mean log loss::

        w -= step * g / (sqrt(sum of g**2 so far) + epsilon)  # or else step * g / sqrt(t)
        w = sign(w) * max(0, abs(w) - penalty * step / sqrt(t))

    The intercept takes the first step, and not the second. Columns should be of like scale.

    Parameters
    ----------
    step : float
    penalty : float
        The strength of the L1 penalty.
    adagrad : bool
        Which of the two steps to take.
    epsilon : float, optional
        By default one over the samples' total weight, so that a feature seen once takes short
        steps.
    fit_intercept : bool
    max_iter : int
    tol : float or None
        Stop once five rounds have moved the cost, or lowered the ``validation`` rows', by under
        this share of the first cost for each. None or 0 runs every round.
    class_weight, n_shards, aggregation_depth, device, checkpoint_dir, verbose
        As for :class:`LogisticRegression`.
    random_state
        Nothing in the fit is random.

    Attributes
    ----------
    coef_, intercept_, classes_, n_iter_, report_
        As for :class:`LogisticRegression`. A round's loss is the cost before its update.

    Examples
    --------
    >>> import dasktrain as dt
    >>> model = dt.GraphLogisticRegression().fit([[0.0, 1.0], [1.0, 0.0]], ["no", "yes"])
    >>> model.predict([[2.0, 0.0]]).tolist()
    ['yes']
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "step": base.POSITIVE,
        "penalty": base.NON_NEGATIVE,
        "adagrad": base.BOOLEAN,
        "epsilon": base.NONE | base.POSITIVE,
        "fit_intercept": base.BOOLEAN,
        "max_iter": base.COUNT,
        "tol": base.NONE | base.NON_NEGATIVE,
        "class_weight": base.CLASS_WEIGHT,
    }

    step: float
    penalty: float
    adagrad: bool
    epsilon: float | None
    fit_intercept: bool
    max_iter: int
    tol: float | None
    class_weight: dict[Any, float] | str | None

    def __init__(
        self,
        *,
        step: float = 0.5,
        penalty: float = 0.0,
        adagrad: bool = True,
        epsilon: float | None = None,
        fit_intercept: bool = True,
        max_iter: int = 2000,
        tol: float | None = 1e-5,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _needs_row_order(self) -> bool:
        return False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: Any = None,
        callback: base.Callback | None = None,
    ) -> Self:
        """Train. ``validation`` is held-out ``(X, y)``; ``callback`` gets each round's record."""
        self._check_params()
        self._require_target(y)
        schema = self._new_schema(features := Features.of(X))
        load = self._loader(features, y, sample_weight, self._match_validation(schema, validation))

        def algorithm(scope: Any, data: Data, state: Any) -> Any:
            how = (self._rule(data), self.max_iter, self.tol or 0.0, self.aggregation_depth)
            return data, (yield from passes.train(scope, data, *how, state))

        (data, found), report = self._drive(
            load, algorithm, max_rounds=self.max_iter, callback=callback
        )
        if (
            self.tol
            and len(found.losses) > _SWING_ROUNDS
            and found.losses[-1] > 1.01 * found.losses[0]
        ):
            raise DivergenceError(
                f"The cost has risen from {found.losses[0]:.3g} to {found.losses[-1]:.3g}. "
                "Lower step, scale X, or use LogisticRegression, which needs no scaling."
            )
        columns = data.columns.members.members()
        self._set_model(schema, data.classes, columns, found.weights, found.intercept)
        self.n_iter_, self.report_ = np.array([len(found.losses)]), report
        if self.tol and not found.settled:
            warnings.warn(
                f"GraphLogisticRegression stopped at max_iter={self.max_iter}, before its cost had "
                "settled. Raise max_iter, or set tol=None to run just that many rounds.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _rule(self, data: Data) -> passes.Rule:
        weight = resolve_class_weight(self.class_weight, data.classes, data.target_sums)
        loss: losses.Loss = losses.OneVsRest(losses.Logistic(), weight)
        if len(weight) > 2:
            loss = losses.Softmax(weight)
        total = float(weight @ data.target_sums)
        sizes = (float(self.step), float(self.penalty), float(self.epsilon or 1 / total))
        return passes.Rule(loss, *sizes, bool(self.adagrad), bool(self.fit_intercept), total)
