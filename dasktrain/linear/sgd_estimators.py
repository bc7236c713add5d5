"""``SGDClassifier`` and ``SGDRegressor``."""

from __future__ import annotations

import math
import os
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from dasktrain import links, losses
from dasktrain.base import CLASS_WEIGHT, Rule, one_of
from dasktrain.inputs.chunks import as_labels, distinct_labels
from dasktrain.inputs.classes import resolve_class_weight
from dasktrain.inputs.features import as_rows
from dasktrain.linear.base import LinearRegressor, ProbabilisticClassifier
from dasktrain.linear.data import CONSTANT_SPREAD, SAMPLE_ROWS, Data
from dasktrain.linear.sgd_base import SGD_RULES, Objective, SGDModel


def _has_probabilities(model: SGDClassifier) -> bool:
    if model.loss != "log_loss":
        raise AttributeError(f"Probabilities need loss='log_loss', but loss={model.loss!r}.")
    return True


class SGDClassifier(ProbabilisticClassifier, SGDModel):
    """A linear classifier, trained by minibatch SGD at a cost that follows the batch.

    It minimises scikit-learn's objective, one class against the rest if there are over two::

        mean(sample_weight * loss) + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) * |w|_2**2 / 2)

    The intercept is not penalised.

    Parameters
    ----------
    loss : {"log_loss", "hinge", "squared_error", "huber"}
        The last two regress on targets of -1 and 1. Only "log_loss" gives probabilities.
    alpha : float
        The strength of the penalty.
    l1_ratio : float
        0 is L2, 1 is L1, and between them lies the elastic net.
    fit_intercept : bool
    batch_fraction : float or "auto"
        The share of the rows in each step, at least one row. "auto" is 1/32, and at least 32 rows.
    max_steps : int
        The most steps that ``fit`` takes.
    tol : float or None
        Stop after ``n_iter_no_change`` epochs that each fail to lower the loss by this much.
        None or 0 runs every step.
    epsilon : float
        Where the Huber loss turns from squared to linear.
    learning_rate : {"adagrad", "constant", "invscaling"}
        "adagrad" gives each column its own step, whatever its units. The others step by ``eta0``
        or ``eta0 / step**power_t`` times the batch's mean gradient, and need scaled columns.
    eta0 : float, optional
        By default 0.1 for the plain schedules, and chosen from the data for "adagrad".
    power_t : float
    early_stopping : bool
        Hold out ``validation_fraction`` of the rows and use them as ``fit``'s ``validation``.
    validation_fraction : float
    n_iter_no_change : int
    class_weight : dict or "balanced", optional
    random_state : int, optional
        One seed gives one model, to rounding, on any cluster and with any chunks.
    n_shards : int, optional
        By default one for each worker thread, or more if memory requires.
    aggregation_depth : int
        The levels of the tree that adds up the shards' gradients.
    device : {"auto", "cpu", "cuda"}
        With "auto", Dask's ``dasktrain.device`` decides or, failing that, the size of the work.
        ``report_.device_reason`` says why.
    checkpoint_dir : path or URL, optional
        Where to keep progress. The same call, run again, resumes from there.
    verbose : bool, optional
        Whether to show a progress bar. By default, in a terminal or a notebook.

    Attributes
    ----------
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)
    classes_ : ndarray
    n_steps_ : int
        The steps taken, over all calls to ``partial_fit``.
    n_iter_ : int
        The epochs begun in the last call.
    validation_losses_ : ndarray
        The mean validation loss at each check.
    report_ : Report
        Where the last call's time went.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, y = dt.make_wide(20_000, 1_000)
    >>> model = dt.SGDClassifier(random_state=0).fit(X, y)
    >>> model.score(X, y) > 0.75
    True
    """

    _rules: ClassVar[dict[str, Rule]] = {
        **SGD_RULES,
        "loss": one_of("log_loss", "hinge", "squared_error", "huber"),
        "class_weight": CLASS_WEIGHT,
    }
    _probabilities = staticmethod(links.one_vs_rest_probabilities)

    def __init__(
        self,
        loss: str = "log_loss",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        batch_fraction: float | str = "auto",
        max_steps: int = 3000,
        tol: float | None = 1e-3,
        epsilon: float = 0.1,
        learning_rate: str = "adagrad",
        eta0: float | None = None,
        power_t: float = 0.5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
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
    epsilon: float
    class_weight: dict[Any, float] | str | None

    predict_proba = available_if(_has_probabilities)(ProbabilisticClassifier.predict_proba)
    predict_log_proba = available_if(_has_probabilities)(ProbabilisticClassifier.predict_log_proba)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        callback: Any = None,
    ) -> Self:
        """Go on training, for one epoch over these rows. The first call needs all ``classes``."""
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' would change with every call to partial_fit. Pass a dict, "
                "such as from sklearn.utils.class_weight.compute_class_weight."
            )
        known = vars(self).get("classes_")
        if classes is not None:
            classes = distinct_labels(as_labels(as_rows(classes, "classes"), "classes"))
            if known is not None and classes.tolist() != known.tolist():
                raise ValueError(f"classes={classes} is not the same as on the last call, {known}.")
        elif known is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._partial_fit(X, y, sample_weight, classes if known is None else known, callback)

    def _objective(self, data: Data, seen: dict[str, np.ndarray]) -> Objective:
        class_weight = resolve_class_weight(self.class_weight, data.classes, data.target_sums)
        own = class_weight * data.target_sums
        rest = own[::-1] if data.n_outputs == 1 else data.weight_sum - data.target_sums
        # Half a row on each side keeps the odds finite where a class has not been seen yet.
        half_row = 0.5 * data.weight_sum / data.shards.n_rows * ((own == 0) | (rest == 0))
        odds = ((own + half_row) / (rest + half_row))[-data.n_outputs :]
        huber = losses.HuberMargin(self.epsilon if self.loss == "huber" else math.inf)
        named: dict[str, losses.MarginLoss] = {
            "log_loss": losses.Logistic(),
            "hinge": losses.Hinge(),
        }
        margin_loss = named.get(self.loss)
        return Objective(
            losses.OneVsRest(margin_loss or huber, class_weight),
            np.log(odds) if self.loss == "log_loss" else (odds - 1) / (odds + 1),
            residual=1.0 if margin_loss else 0.25,
            slope=min(1.0, huber.epsilon),
            loss_factor=max(1.0, own.sum() / data.weight_sum),
        )


class SGDRegressor(LinearRegressor, SGDModel):
    """A linear regressor, trained by minibatch SGD at a cost that follows the batch.

    Its objective, parameters and attributes are those of :class:`SGDClassifier`, but for these.

    Parameters
    ----------
    loss : {"squared_error", "huber"}
        Half the squared residual; "huber" turns linear beyond ``epsilon``.
    tol : float or None
        In units of the variance of ``y``, so that the scale of ``y`` does not matter.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
    intercept_ : ndarray of shape (1,)

    Examples
    --------
    >>> import numpy as np, dasktrain as dt
    >>> X = np.random.default_rng(0).normal(size=(1000, 2))
    >>> dt.SGDRegressor(random_state=0).fit(X, X @ [3.0, -2.0]).coef_.round(1)
    array([ 3., -2.])
    """

    _rules: ClassVar[dict[str, Rule]] = {**SGD_RULES, "loss": one_of("squared_error", "huber")}

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        alpha: float = 1e-4,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        batch_fraction: float | str = "auto",
        max_steps: int = 3000,
        tol: float | None = 1e-3,
        epsilon: float = 0.1,
        learning_rate: str = "adagrad",
        eta0: float | None = None,
        power_t: float = 0.25,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    loss: str
    epsilon: float

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, callback: Any = None
    ) -> Self:
        """Go on training, for one epoch over these rows."""
        return self._partial_fit(X, y, sample_weight, None, callback)

    def _objective(self, data: Data, seen: dict[str, np.ndarray]) -> Objective:
        sums = data.target_sums + seen.get("sums", 0)
        sample = np.append(seen.get("sample", []), data.target_sample)[-SAMPLE_ROWS:]
        _, centre, mean_square = sums / sums[0]
        variance = mean_square - centre**2
        if variance < 1e-10 * mean_square:  # which has cancelled, as for a timestamp
            variance = sample.var() if len(sample) else 0.0
        usable = self.fit_intercept and variance > CONSTANT_SPREAD**2 * mean_square
        spread = residual = math.sqrt(variance if usable else mean_square) or 1e-30
        if self.loss == "huber" and len(sample):  # outliers must not set the size of the steps
            centre = np.median(sample) * self.fit_intercept
            residual = min(spread, 1.5 * float(np.median(np.abs(sample - centre))) or spread)
        loss = losses.Huber(self.epsilon if self.loss == "huber" else math.inf)
        slope, seen = min(residual, loss.epsilon), {"sums": sums, "sample": sample}
        factor = spread * min(spread, loss.epsilon) / (residual * slope)
        return Objective(loss, np.array([centre]), residual, slope, factor, seen)
