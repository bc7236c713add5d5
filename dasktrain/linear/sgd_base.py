"""From the SGD estimators' parameters to a configuration, and from the result to attributes."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dasktrain import base
from dasktrain import model_schema as stored
from dasktrain._random import draw_seed
from dasktrain.index_set import IndexSet
from dasktrain.inputs.features import Features
from dasktrain.linear import devices, outliers, sgd
from dasktrain.linear.base import LinearModel
from dasktrain.linear.batches import Batches
from dasktrain.linear.data import Data, DataLoader
from dasktrain.linear.online import Online, Rules
from dasktrain.linear.sgd_model import TrainingModel, is_step_large
from dasktrain.linear.solvers.problem import Model
from dasktrain.linear.stopping import Progress
from dasktrain.linear.updates import AdaGrad, Rule, Schedule
from dasktrain.losses import Loss
from dasktrain.runtime import IterationResult, Scope
from dasktrain.sampling import Sampler

# batch_fraction="auto": steps an epoch, and the smallest batch.
_AUTO_STEPS, _AUTO_ROWS = 32, 32
# AdaGrad's default rate is this over the root of the non-zeros in a row, since their changes add
# up in the raw prediction. The damping is in single rows' gradients: it keeps a column that has
# been seen once or twice from taking a full step.
_RATE, _DAMPING = 1.5, 1.0

SGD_RULES = {
    "alpha": base.NON_NEGATIVE,
    "l1_ratio": base.RATIO,
    "fit_intercept": base.BOOLEAN,
    "batch_fraction": base.one_of("auto")
    | base.number("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "max_steps": base.COUNT,
    "tol": base.NONE | base.NON_NEGATIVE,
    "epsilon": base.POSITIVE,
    "learning_rate": base.one_of("adagrad", "constant", "invscaling"),
    "eta0": base.NONE | base.POSITIVE,
    "power_t": base.NON_NEGATIVE,
    "early_stopping": base.BOOLEAN,
    "validation_fraction": base.number("a number between 0 and 1", lambda value: 0 < value < 1),
    "n_iter_no_change": base.COUNT,
}


@dataclass(frozen=True)
class Objective:
    """A loss, the intercept to start from, and the typical sizes of a residual and a slope.

    An untrained model's mean loss is within about ``loss_factor`` times their product. ``seen`` is
    what the next ``partial_fit`` should know of the targets so far.
    """

    loss: Loss
    intercept: np.ndarray
    residual: float
    slope: float
    loss_factor: float
    seen: dict[str, np.ndarray] = field(default_factory=dict)


class SGDModel(LinearModel):
    """``fit`` and ``partial_fit``, for the classifier and the regressor."""

    alpha: float
    l1_ratio: float
    fit_intercept: bool
    batch_fraction: float | str
    max_steps: int
    tol: float | None
    learning_rate: str
    eta0: float | None
    power_t: float
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    random_state: Any
    n_steps_: int
    _carried: dict[str, Any]

    _stored_attributes: ClassVar[stored.Attributes] = {
        "n_steps_": stored.NATURAL,
        "_carried": stored.record_of(
            model=stored.mapping_of(stored.STRING, stored.array_of("i4 f4 f8", 1, 3)),
            adaptive=stored.BOOL,
            seen=stored.mapping_of(stored.STRING, stored.FLOAT_VECTOR),
        ),
    }

    def _check_fitted_state(self) -> None:
        super()._check_fitted_state()
        Online(**self._carried["model"]).check(self.n_features_in_, len(self.intercept_))
        shapes = {name: array.shape for name, array in self._carried["seen"].items()}
        if self.n_steps_ < 0 or shapes.get("sums", (3,)) != (3,):
            raise ValueError("its record of the rows seen is malformed")
        arrays = self._carried["model"]
        if any(arrays[n].dtype.kind != "f" for n in arrays.keys() - {"columns", "centred"}):
            raise ValueError("its optimiser's arrays have the wrong types")

    def _gpu_obstacle(self) -> None:
        return None

    def _objective(self, data: Data, seen: dict[str, np.ndarray]) -> Objective:
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: tuple[Any, Any] | None = None,
        callback: Any = None,
    ) -> Self:
        """Train from scratch, on the active client or on threads.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            In memory or in Dask.
        y, sample_weight : array or Series of shape (n_samples,)
            They need not be chunked as ``X`` is.
        validation : (X, y), optional
            Stop when the loss on these rows stops falling, and keep the best model seen.
        callback : callable, optional
            Called with each step's record. An exception from it ends the fit.
        """
        self._check_params()
        self._require_target(y)
        features = Features.of(X)
        schema = self._new_schema(features)
        validation = self._match_validation(schema, validation)
        load = self._loader(features, y, sample_weight, validation, may_partition=True)
        result = self._train(schema, load, callback, one_epoch=False, carried=None)
        if self.tol and not result.converged:
            warnings.warn(
                f"SGD stopped at max_steps={self.max_steps} before the loss had settled. Raise "
                "max_steps, or set tol=None to run a fixed number of steps.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _partial_fit(
        self, X: Any, y: Any, sample_weight: Any, classes: np.ndarray | None, callback: Any
    ) -> Self:
        self._check_params()
        self._require_target(y)
        if self.early_stopping:
            raise ValueError("partial_fit runs one epoch, so early_stopping must be False.")
        carried, columns = vars(self).get("_carried"), None
        if carried is None:
            features = Features.of(X)
            schema = self._new_schema(features)
        else:
            schema = self._schema()
            features = schema.match(X)
            columns = IndexSet.from_sorted(carried["model"]["columns"], schema.n_columns)
        load = self._loader(
            features, y, sample_weight, classes=classes, columns=columns, may_partition=True
        )
        self._train(schema, load, callback, one_epoch=True, carried=carried)
        return self

    def _train(
        self,
        schema: base.Schema,
        load: DataLoader,
        callback: Any,
        one_epoch: bool,
        carried: dict[str, Any] | None,
    ) -> sgd.SGDResult:
        steps_before = self.n_steps_ if carried else 0
        seed = (draw_seed(self.random_state) + steps_before) % 2**63

        def algorithm(
            scope: Scope, data: Data, state: dict[str, Any] | None
        ) -> Generator[IterationResult, None, tuple[sgd.SGDResult, Data, Objective, sgd.SGDConfig]]:
            objective = self._objective(data, carried["seen"] if carried else {})
            config = self._configure(data, objective, state["seed"] if state else seed, one_epoch)
            model, config = self._initialize_model(data, objective, config, carried)
            progress = Progress()
            if state:
                data.partition.release(model.value)
                model, progress = sgd.restore_snapshot(data, state)
            result = yield from sgd.train(scope, data, config, model, progress)
            return result, data, objective, config

        start = [one_epoch, None if self.random_state is None else seed]
        if carried and self.checkpoint_dir:
            start.append(self._get_coefficients().compute_checksum())
        (result, data, objective, config), self.report_ = self._drive(
            load,
            algorithm,
            max_rounds=None if one_epoch else self.max_steps,
            callback=callback,
            start=repr(start),
            prepare=functools.partial(self._choose_placement, one_epoch),
        )
        model, progress = result.model, result.progress
        if progress.n_halvings:  # partial_fit goes on at full speed
            model.slow_down(config.rules, 0.5**progress.n_halvings)
        self._set_model(schema, data.classes, model.columns, *result.coefficients)
        self.n_steps_ = steps_before + progress.step
        self.n_iter_ = math.ceil(progress.step / config.batches.sampler.steps_per_epoch)
        self.validation_losses_ = np.array(progress.validation_losses)
        self._carried = {
            "model": vars(model),
            "adaptive": self.learning_rate == "adagrad",
            "seen": objective.seen,
        }
        return result

    def _choose_placement(self, one_epoch: bool, scope: Scope, data: Data, _: Any) -> Data:
        """Choose the device, and whether the model is on the client."""
        batch_size = self._batch_size(data.shards.n_rows)
        if not (data.partition.is_on_client or is_step_large(data, batch_size)):
            data = data.to_client()
        fraction = batch_size / data.shards.n_rows
        n_epochs = 1 if one_epoch else self.n_iter_no_change if self.tol else math.inf
        n_steps = min(n_epochs / fraction, math.inf if one_epoch else self.max_steps)
        return devices.choose(scope, data, devices.Work(n_steps, batch_share=fraction))

    def _initialize_model(
        self,
        data: Data,
        objective: Objective,
        config: sgd.SGDConfig,
        carried: dict[str, Any] | None,
    ) -> tuple[TrainingModel, sgd.SGDConfig]:
        """Return the model to start from, and ``config`` with any limits that outliers need."""
        rules, adaptive = config.rules, self.learning_rate == "adagrad"
        offset = objective.intercept * self.fit_intercept
        options = (data.shards.n_rows, bool(adaptive and self.fit_intercept))
        earlier = start = None
        if carried and carried["adaptive"] == adaptive:
            earlier = Online(**carried["model"])
            widened = earlier.widen(data.columns.members, data.select_all_features(), *options)
            model = TrainingModel.scatter(data, widened)
        else:
            model = TrainingModel.create(data, offset, *options)
        if carried:
            weights = self._get_coefficients().get_rows(data.columns.members.members())
            start = Model(weights, self.intercept_)
        if isinstance(rules.weights, AdaGrad):
            args = (objective.loss, offset, objective.residual, rules.weights)
            problem = outliers.OutlierProblem(*args, config.batches.sampler.batch_size)
            limits, start = outliers.adapt_model(data, problem, model, earlier, start)
            rules = replace(rules, limits=limits)
        if start:
            model.set_coefficients(rules, start)
        return model, replace(config, rules=rules)

    def _batch_size(self, n_rows: int) -> int:
        if isinstance(self.batch_fraction, str):
            return min(n_rows, max(_AUTO_ROWS, -(-n_rows // _AUTO_STEPS)))
        return max(1, round(self.batch_fraction * n_rows))

    def _configure(
        self, data: Data, objective: Objective, seed: int, one_epoch: bool
    ) -> sgd.SGDConfig:
        n_rows = data.shards.n_rows
        sampler, holdout = Sampler(n_rows, self._batch_size(n_rows), seed), None
        if self.early_stopping and data.validation is None:
            if n_rows < 2:
                raise ValueError("early_stopping needs at least 2 rows, but X has 1 sample.")
            n_held = min(n_rows - 1, math.ceil(self.validation_fraction * n_rows))
            holdout = Sampler(n_rows, n_held, seed ^ 1)
        mean_weight = data.weight_sum / n_rows
        unit = objective.residual * objective.slope
        validating = holdout is not None or data.validation is not None
        min_gain = self.tol * unit * (1 if validating else mean_weight) if self.tol else None
        rule = self._rule(data, objective)
        return sgd.SGDConfig(
            objective.loss,
            Rules(rule, replace(rule, l1=0.0, l2=0.0), bool(self.fit_intercept)),
            Batches(sampler, holdout, data.columns.members.count),
            sampler.steps_per_epoch if one_epoch else self.max_steps,
            None if one_epoch else min_gain,
            self.n_iter_no_change,
            unit * max(1.0, mean_weight) * data.n_outputs * objective.loss_factor,
        )

    def _rule(self, data: Data, objective: Objective) -> Rule:
        l1, l2 = float(self.alpha * self.l1_ratio), float(self.alpha * (1 - self.l1_ratio))
        if self.learning_rate != "adagrad":
            power = self.power_t if self.learning_rate == "invscaling" else 0
            return Schedule(float(self.eta0 or 0.1), float(power), l1, l2)
        per_row = max(1.0, data.columns.total_count / data.weight_sum)
        rate = (self.eta0 or _RATE / math.sqrt(per_row)) * objective.residual
        damping = _DAMPING * objective.slope * data.weight_sum / data.shards.n_rows
        return AdaGrad(float(rate), float(damping), l1, l2)
