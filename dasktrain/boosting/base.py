"""What the two boosting estimators share: their settings, and fitting."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from dasktrain import base
from dasktrain._random import draw_seed
from dasktrain.boosting import columns
from dasktrain.boosting.binning import MAX_BINS
from dasktrain.boosting.data import BoostingData, DataLoader, InitialModel
from dasktrain.boosting.forest import Forest
from dasktrain.boosting.growing import MAX_LEAVES, GrowthSettings
from dasktrain.boosting.model import TreeModel
from dasktrain.boosting.objectives import Quantile
from dasktrain.boosting.rounds import TreeConfig
from dasktrain.boosting.shards import RoundConfig, choose_weight_unit
from dasktrain.boosting.splitting import Limits
from dasktrain.boosting.table import Layout, Table
from dasktrain.boosting.training import BoostingConfig, BoostingState, train_trees
from dasktrain.boosting.weights import HessianScale
from dasktrain.hashing import digest
from dasktrain.inputs.features import Features, is_series, weight_fields
from dasktrain.pipeline_guards import WARM_START_ADVICE, compute_preprocessing_token
from dasktrain.runtime import Field, IterationResult, Scope
from dasktrain.sampling import Sampler

_DEFAULT_DEPTH = 6


def _is_list(value: Any, test: Callable[[Any], bool]) -> bool:
    listed = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    return listed and all(map(test, value))


def _is_constraints(value: Any) -> bool:
    signs = list(value.values()) if isinstance(value, Mapping) else value
    sound = _is_list(signs, lambda sign: np.ndim(sign) == 0 and sign in (-1, 0, 1))
    return sound and not is_series(value)  # whose labels would be ignored


def _between(least: int, most: int) -> base.Rule:
    words = f"a whole number from {least} to {most:,}"
    return base.number(words, lambda value: least <= value <= most, Integral)


_SHARE = base.number("a number above 0, up to 1", lambda value: 0 < value <= 1)
RULES = {
    "n_estimators": base.COUNT,
    "learning_rate": base.POSITIVE,
    "max_depth": base.COUNT | base.one_of("auto", None),
    "max_leaves": _between(2, MAX_LEAVES) | base.NONE,
    "max_bins": _between(2, MAX_BINS),
    "min_samples_leaf": base.COUNT,
    "min_child_weight": base.NON_NEGATIVE,
    "min_split_gain": base.NON_NEGATIVE,
    "l2_regularization": base.NON_NEGATIVE,
    "subsample": _SHARE,
    "colsample_bytree": _SHARE,
    "max_features": _SHARE,
    "categorical_features": base.one_of("from_dtype", None)
    | base.Rule(
        "a list of names, positions or booleans",
        lambda value: _is_list(value, lambda each: isinstance(each, str | Integral | np.bool_)),
    ),
    "monotonic_cst": base.NONE | base.Rule("a dict or list of -1, 0 and 1", _is_constraints),
    "early_stopping": base.BOOLEAN,
    "validation_fraction": base.number("a number between 0 and 1", lambda value: 0 < value < 1),
    "n_iter_no_change": base.COUNT,
    "tol": base.NON_NEGATIVE | base.NONE,
    "warm_start": base.BOOLEAN,
}


class BoostedTrees(TreeModel):
    """A subclass defines the target's field, the objective and the predictions."""

    loss: str
    n_estimators: int
    learning_rate: float
    max_depth: int | str | None
    max_leaves: int | None
    max_bins: int
    min_samples_leaf: int
    min_child_weight: float
    min_split_gain: float
    l2_regularization: float
    subsample: float
    colsample_bytree: float
    max_features: float
    categorical_features: Any
    monotonic_cst: Any
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    tol: float | None
    warm_start: bool
    random_state: Any
    _seed: int

    def _target_field(self, y: Any) -> Field:
        raise NotImplementedError

    def _create_round_config(self, data: BoostingData, baseline: np.ndarray | None) -> RoundConfig:
        """Return the loss, from an earlier model's ``baseline`` or else from the best constant."""
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        validation: tuple[Any, Any] | None = None,
        callback: Callable[[Any], object] | None = None,
    ) -> Self:
        """Grow the trees, on the active client or else on threads.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame, in memory or Dask
            NaN is missing, and an absent sparse entry is zero.
        y, sample_weight : array or Series, in memory or Dask
        validation : (X, y), optional
            Rows to score after each round. Training stops once their loss has stopped falling, and
            keeps the trees up to the best round.
        callback : callable, optional
            Called with each round's record.
        """
        self._check_params()
        self._require_target(y)
        adding = self._keeps_fitted_model()
        features = self._schema().match(X) if adding else Features.of(X, numeric=False)
        schema = self._schema() if adding else self._new_schema(features)
        named = columns.find_named(features, self.categorical_features)
        preprocessing_token = compute_preprocessing_token(self)
        if adding:
            column_types, start = self._get_column_types(), self._earlier(named)
            self._require_same_preprocessing(preprocessing_token)
        else:
            column_types, categorical = columns.find_column_types(features, named, self.dayfirst)
            start = InitialModel(dict.fromkeys(categorical, np.empty(0, object)))
        monotone = columns.find_monotone(features, self.monotonic_cst, start.categories)
        seed = self._seed if adding else draw_seed(self.random_state)
        held = self._match_validation(schema, validation)
        layout = Layout(schema.n_columns, schema.columns, tuple(start.categories), column_types)
        first = start.forest.n_rounds if start.forest else 0

        def algorithm(
            scope: Scope, data: BoostingData, snapshot: dict[str, Any] | None
        ) -> Generator[IterationResult, None, tuple[BoostingData, BoostingConfig, BoostingState]]:
            has_validation = held is not None or self.early_stopping
            config = self._create_config(data, start.forest, monotone, has_validation)
            state = BoostingState(**snapshot) if snapshot else BoostingState(seed)
            return data, config, (yield from train_trees(scope, data, config, state))

        # A fit that has no seed resumes with the one that it drew.
        identity = [column_types, monotone, adding and digest(start.forest), start.categories]
        identity.append(None if self.random_state is None and not adding else seed)
        (data, config, state), report = self._drive(
            self._loader(layout, (features, y), sample_weight, held, start, seed),
            algorithm,
            max_rounds=self.n_estimators - first,
            callback=callback,
            start=repr(identity),
        )
        self._set_model(data, config, state, start.forest)
        self._loss, self.report_ = self.loss, report
        if not adding:
            self._column_types, self._preprocessing_token = column_types, preprocessing_token
        self._remember(schema)
        return self

    def _keeps_fitted_model(self) -> bool:
        """Say whether ``fit`` adds trees, which needs the columns to mean what they did."""
        return bool(self.warm_start) and hasattr(self, "nodes_")

    def _require_same_preprocessing(self, token: str | None) -> None:
        if token is not None and vars(self).get("_preprocessing_token") not in (None, token):
            raise ValueError(
                "warm_start keeps the fitted trees, but the Pipeline has refitted its earlier "
                "steps, and those now give other features. Fit this pipeline again without "
                f"warm_start. {WARM_START_ADVICE}"
            )

    def _earlier(self, categorical: set[int]) -> InitialModel:
        forest = self._forest()
        if self.n_estimators < forest.n_rounds:
            raise ValueError(
                f"With warm_start, n_estimators counts the {forest.n_rounds} rounds that the model "
                f"has, so it cannot be {self.n_estimators}."
            )
        if self.loss != self._loss:
            raise ValueError(f"warm_start cannot change the loss, which was {self._loss!r}.")
        if not categorical <= self.categories_.keys():
            raise ValueError("warm_start cannot add to categorical_features.")
        return InitialModel(self.categories_, vars(self).get("classes_"), forest)

    def _loader(
        self,
        layout: Layout,
        training: tuple[Features, Any],
        sample_weight: Any,
        validation: tuple[Features, Any] | None,
        start: InitialModel,
        seed: int,
    ) -> DataLoader:
        def fields(features: Features, y: Any) -> list[Field]:
            return [Field("X", features.data, layout.to_table, Table.form), self._target_field(y)]

        def create_holdout(n_rows: int) -> Sampler:
            if (size := math.ceil(self.validation_fraction * n_rows)) >= n_rows:
                raise ValueError(f"early_stopping leaves none of the {n_rows} rows to train on.")
            # The rows are loaded before a checkpoint can say which seed an unseeded fit drew.
            return Sampler(n_rows, size, 1 if self.random_state is None else seed)

        return DataLoader(
            [*fields(*training), *weight_fields(sample_weight)],
            validation and fields(*validation),
            start,
            is_classifier=is_classifier(self),
            max_bins=int(self.max_bins),
            min_samples_leaf=int(self.min_samples_leaf),
            create_holdout=create_holdout if self.early_stopping and validation is None else None,
            n_shards=self.n_shards,
            depth=self.aggregation_depth,
        )

    def _create_config(
        self,
        data: BoostingData,
        earlier: Forest | None,
        signs: dict[int, int],
        has_validation: bool,
    ) -> BoostingConfig:
        round_config = self._create_round_config(data, earlier.baseline if earlier else None)
        if signs and round_config.output_count > 1:
            raise ValueError("monotonic_cst needs two classes, or a regressor.")
        return BoostingConfig(
            self._create_tree_config(data, round_config, signs),
            replace(round_config, compression=data.targets.compression),
            earlier.n_rounds if earlier else 0,
            self.n_estimators,
            has_validation,
            self.n_iter_no_change if has_validation and self.tol else None,
            self.tol or 0.0,
            self.aggregation_depth,
        )

    def _create_tree_config(
        self, data: BoostingData, round_config: RoundConfig, signs: dict[int, int]
    ) -> TreeConfig:
        targets, objective, n_rows = data.targets, round_config.objective, data.shards.n_rows
        scale = HessianScale.of(targets, objective, round_config.class_weight)
        bounds = (-objective.max_step, objective.max_step)
        min_rows = min(int(self.min_samples_leaf), n_rows)
        minima = (min_rows, self.min_child_weight * scale.leaf, self.min_split_gain)
        max_depth = self.max_depth
        if max_depth == "auto":
            max_depth = _DEFAULT_DEPTH if self.max_leaves is None else None
        max_depth = min(int(max_depth or MAX_LEAVES), MAX_LEAVES)
        max_leaves = min(int(self.max_leaves or MAX_LEAVES), 2**max_depth, n_rows // min_rows)
        return TreeConfig(
            GrowthSettings(
                max_depth, max_leaves, float(self.colsample_bytree), float(self.max_features)
            ),
            Limits(*map(float, (1, 1, self.l2_regularization, *minima, scale.row, *bounds))),
            signs,
            float(self.learning_rate),
            n_rows,
            targets.max_weight,
            bool(scale.wide),
            choose_weight_unit(targets.max_weight, n_rows),
            targets.estimate_residual_range() if isinstance(objective, Quantile) else 0.0,
        )

    def _set_model(
        self,
        data: BoostingData,
        config: BoostingConfig,
        state: BoostingState,
        earlier: Forest | None,
    ) -> None:
        baseline = config.round.objective.baseline
        n_kept = state.best_round if config.n_iter_no_change else state.n_rounds
        trees = [*(earlier.trees() if earlier else ()), *state.trees[: n_kept * len(baseline)]]
        forest = Forest.of(trees, baseline)
        self.nodes_, self.roots_, self.baseline_ = forest.nodes, forest.roots, baseline
        self.n_estimators_ = self.n_iter_ = forest.n_rounds
        self.categories_ = dict(data.categories)
        self._seed = state.seed
        self.validation_losses_ = np.array(state.validation_losses[1:])
        if data.classes is not None:
            self.classes_ = data.classes
        if earlier is None:
            self.__dict__.pop("_reading", None)
