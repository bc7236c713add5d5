"""From a batch estimator's parameters to a solver's plan, and from its outcome to attributes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from dasktrain import base
from dasktrain._random import draw_seed
from dasktrain.inputs.features import Features
from dasktrain.linear import devices
from dasktrain.linear.base import LinearModel
from dasktrain.linear.data import Data
from dasktrain.linear.solvers import choice, run
from dasktrain.linear.solvers.admm import LOCAL_SOLVERS
from dasktrain.linear.solvers.problem import Baseline, Model, Problem
from dasktrain.linear.standardise import standardised
from dasktrain.losses import Kind
from dasktrain.penalties import Penalty
from dasktrain.runtime import IterationResult, Scope

# Most fits take this many iterations or more.
_USUAL_ROUNDS = 20

BATCH_RULES = {
    "standardize": base.BOOLEAN,
    "fit_intercept": base.BOOLEAN,
    "solver": base.one_of("auto", *choice.SOLVERS),
    # A file holds no code, and the model does not depend on this parameter.
    "local_solver": (base.one_of(*LOCAL_SOLVERS) | base.FUNCTION)
    .exclude_from_checkpoint()
    .serialize_with(lambda solver: "lbfgs" if callable(solver) else solver),
    "tol": base.NONE | base.NON_NEGATIVE,
    "max_iter": base.COUNT,
    "warm_start": base.BOOLEAN,
}


class BatchModel(LinearModel):
    """``fit``, for the estimators that are solved to their optimum."""

    #: The parameter that sets the penalty's strength, if there is one.
    _strength: ClassVar[str | None] = None

    fit_intercept: bool
    solver: str
    local_solver: Any
    tol: float | None
    max_iter: int
    warm_start: bool
    random_state: Any

    def _kind(self) -> Kind:
        raise NotImplementedError

    def _baseline(self, data: Data) -> Baseline:
        raise NotImplementedError

    def _penalty(self, weight_sum: float) -> tuple[Penalty, float]:
        """Return the penalty on the summed loss, and what turns their sum into the objective."""
        raise NotImplementedError

    def _needs_row_order(self) -> bool:
        return self._kind() == Kind.HINGE  # whose snapshot has a number for each row

    def _check_params(self) -> None:
        super()._check_params()
        choice.require_fit(self.solver, self._kind(), self._penalty(1.0)[0].l1 > 0)
        if self.local_solver != "lbfgs" and self.solver != "admm":
            raise ValueError(f"local_solver needs solver='admm', but solver={self.solver!r}.")

    def _gpu_obstacle(self) -> str | None:
        if self._kind() == Kind.HINGE:
            return "the hinge loss needs the dual solver, which has no GPU kernels"
        if self.solver == "dual":
            return "the dual solver has no GPU kernels"
        if callable(self.local_solver):
            return "a local_solver that is a function runs on the CPU"
        return None

    def _choose_device(self, scope: Scope, data: Data, _: Any, n_fits: int = 1) -> Data:
        solver = self.solver
        if solver == "auto":
            solver = choice.pick(data, self._plan(data, 0).problem)[0]
        n_rounds = n_fits * min(self.max_iter, _USUAL_ROUNDS if self.tol else math.inf)
        work = devices.Work(n_rounds, admm=solver == "admm")
        unsuited = None if solver in choice.GPU_SOLVERS else f"the {solver} solver suits the CPU"
        return devices.choose(scope, data, work, unsuited)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: tuple[Any, Any] | None = None,
        callback: Any = None,
    ) -> Self:
        """Train on the active client, or on threads.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            In memory or in Dask.
        y, sample_weight : array or Series of shape (n_samples,)
            They need not be chunked as ``X`` is.
        validation : (X, y), optional
            Stop when the loss on these rows has not fallen for 10 iterations, and keep the best
            model seen, which need not be the optimum. To choose a penalty, use
            :func:`regularization_path`.
        callback : callable, optional
            Called with each iteration's record. An exception from it ends the fit.
        """
        self._check_params()
        self._require_target(y)
        warm = self.warm_start and hasattr(self, "intercept_")
        features = self._schema().match(X) if warm else Features.of(X)
        schema = self._schema() if warm else self._new_schema(features)
        load = self._load(features, y, sample_weight, self._match_validation(schema, validation))
        seed = self._seed()

        def algorithm(
            scope: Scope, data: Data, saved: dict[str, Any] | None
        ) -> Generator[IterationResult, None, tuple[run.Progress, Data]]:
            plan = replace(self._plan(data, seed), stop_early=validation is not None)
            if saved:
                done = run.Progress(**saved)
            else:
                done = run.begin(data, plan, self._fitted_model(data) if warm else None)
            return (yield from run.run(scope, data, plan, done)), data

        start = ""
        if warm and self.checkpoint_dir:
            start = str(self._get_coefficients().compute_checksum())
        (done, data), self.report_ = self._drive(
            load,
            algorithm,
            max_rounds=None if self.tol else self.max_iter,
            callback=callback,
            start=start,
            prepare=self._choose_device,
        )
        columns = data.columns.members.members()
        self._set_solution(schema, data.classes, columns, done.result.scaled(data.factors), done)
        self._warn_if_short(done)
        return self

    def _load(self, *inputs: Any) -> Callable[[Scope], Data]:
        if not vars(self).get("standardize"):
            only_sums = self.solver not in ("admm", "dual")
            return self._loader(*inputs, only_sums=only_sums, may_partition=True)
        load = self._loader(*inputs, may_partition=True)
        return lambda scope: standardised(scope, load(scope), self.aggregation_depth)

    def _seed(self) -> int:
        # Only the order of the dual solver's rows is random, and a fit should repeat by default.
        return draw_seed(0 if self.random_state is None else self.random_state)

    def _plan(self, data: Data, seed: int) -> run.Plan:
        penalty, scale = self._penalty(data.weight_sum)
        problem = Problem(
            self._baseline(data),
            penalty,
            bool(self.fit_intercept),
            self.aggregation_depth,
            seed,
            self.local_solver,
        )
        return run.Plan(problem, self.solver, self.tol, self.max_iter, scale, stop_early=False)

    def _fitted_model(self, data: Data) -> Model:
        known = vars(self).get("classes_")
        if (
            known is not None
            and data.classes is not None
            and known.tolist() != data.classes.tolist()
        ):
            raise ValueError(
                f"warm_start needs the classes of the last fit, {known[:20].tolist()}, but y has "
                f"{data.classes[:20].tolist()}."
            )
        weights = self._get_coefficients().get_rows(data.columns.members.members())
        if data.factors is not None:
            weights = weights / np.where(data.factors > 0, data.factors, np.inf)[:, None]
        return Model(weights, np.atleast_1d(self.intercept_))

    def _set_solution(
        self,
        schema: base.Schema,
        classes: np.ndarray | None,
        columns: np.ndarray,
        model: Model,
        done: run.Progress,
    ) -> None:
        weights, intercept = (np.asarray(part, np.float64) for part in model)
        self._set_model(schema, classes, columns, weights, intercept)
        if not is_classifier(self):
            self.intercept_ = intercept[0]
        self.n_iter_: Any = done.n_iter
        self.validation_losses_ = np.array(done.validation_losses)

    def _warn_if_short(self, done: run.Progress) -> None:
        if not self.tol or done.gap <= self.tol or done.stopped_early:
            return
        remedy = "Rounding allows no better; raise tol" if done.stalled else "Raise max_iter"
        at = f" at {self._strength}={getattr(self, self._strength):g}" if self._strength else ""
        warnings.warn(
            f"The {done.solvers[-1]} solver stopped{at} after {done.n_iter} iterations with an "
            f"estimated gap of {done.gap:.1e}, above tol={self.tol:g}. {remedy}, use a stronger "
            "penalty, or try another solver.",
            ConvergenceWarning,
            stacklevel=3,
        )
