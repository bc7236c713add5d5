"""What all estimators share: checking settings and columns, running a job, and being displayed."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dasktrain import model_schema as stored
from dasktrain.errors import DeviceError
from dasktrain.inputs.collections import find_index_base, has_ambiguous_base
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.features import Features, is_frame
from dasktrain.inputs.schema import KINDS, VALUE_TYPES, ColumnType
from dasktrain.matrix import MAX_COLUMNS
from dasktrain.pipeline_guards import transform_validation_rows
from dasktrain.report.card import Card
from dasktrain.report.models import model_card
from dasktrain.report.parameters import RedactedParametersMixin
from dasktrain.report.report import Report
from dasktrain.runtime import IterationResult, run_training_loop
from dasktrain.runtime.device import NO_KERNELS, Wish
from dasktrain.runtime.history import Round
from dasktrain.runtime.scope import start_gpus
from dasktrain.runtime.settings import DEVICES, wanted_device
from dasktrain.urls import redact_text, redact_url

_Result = TypeVar("_Result")
#: Called with each round's record.
Callback = Callable[[Round], object]


@dataclass(frozen=True)
class Rule:
    """What a parameter may be, as a test and in words."""

    words: str
    accepts: Callable[[Any], bool]
    #: False if a checkpoint stays valid when the parameter changes.
    identifies_checkpoint: bool = True
    #: Converts an accepted value to the data that ``save`` writes in its stead.
    serialize: Callable[[Any], Any] | None = None

    def exclude_from_checkpoint(self) -> Rule:
        return replace(self, identifies_checkpoint=False)

    def serialize_with(self, serialize: Callable[[Any], Any]) -> Rule:
        return replace(self, serialize=serialize)

    def __or__(self, other: Rule) -> Rule:
        return Rule(
            f"{self.words}, or {other.words}", lambda v: self.accepts(v) or other.accepts(v)
        )


def one_of(*options: str | None) -> Rule:
    words = " or ".join(map(repr, options))
    return Rule(words, lambda value: isinstance(value, str | None) and value in options)


def number(words: str, test: Callable[[Any], bool], kind: type = Real) -> Rule:
    return Rule(words, lambda v: isinstance(v, kind) and not isinstance(v, bool) and test(v))


def count_up_to(most: int) -> Rule:
    return number(f"a whole number from 1 to {most:,}", lambda v: 1 <= v <= most, Integral)


NONE = one_of(None)
BOOLEAN = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
FUNCTION = Rule("a function", callable)
COUNT = number("a whole number of 1 or more", lambda value: value >= 1, Integral)
NATURAL = number("a whole number of 0 or more", lambda value: value >= 0, Integral)
POSITIVE = number("a number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = number("a number of 0 or more", lambda value: 0 <= value < math.inf)
RATIO = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
CLASS_WEIGHT = one_of(None, "balanced") | Rule(
    "a dict from labels to weights of 0 or more",
    lambda value: isinstance(value, Mapping) and all(map(NON_NEGATIVE.accepts, value.values())),
)

_GENERATOR = Rule(
    "a NumPy generator", lambda v: isinstance(v, np.random.RandomState | np.random.Generator)
)
_PATH = Rule("a path or URL", lambda value: isinstance(value, str | os.PathLike))
# The runtime's parameters, which mean the same in every estimator and function.
_RUNTIME_RULES = {
    # A generator has no stable description, so ``_drive`` takes the seed in ``start``. In a file it
    # becomes None, which also gives another seed for each fit.
    "random_state": (NONE | NATURAL | _GENERATOR)
    .exclude_from_checkpoint()
    .serialize_with(lambda value: None if _GENERATOR.accepts(value) else value),
    "n_shards": NONE | COUNT,
    "aggregation_depth": COUNT.exclude_from_checkpoint(),
    "device": one_of(*DEVICES).exclude_from_checkpoint(),
    "checkpoint_dir": (NONE | _PATH)
    .exclude_from_checkpoint()
    .serialize_with(lambda url: None if url is None else redact_url(url)),
    "verbose": (NONE | BOOLEAN | NATURAL).exclude_from_checkpoint(),
    "callback": NONE | Rule("a function of a round's record", callable),
}


def check_arguments(owner: str, rules: Mapping[str, Rule], /, **arguments: Any) -> None:
    """Raise for the first argument that breaks its rule, which may be one that all share."""
    for name, value in arguments.items():
        if not (rule := rules.get(name) or _RUNTIME_RULES[name]).accepts(value):
            raise ValueError(
                f"The {name!r} parameter of {owner} must be {rule.words}. "
                f"Got {redact_text(repr(value)):.200} instead."
            )


class Estimator(RedactedParametersMixin, BaseEstimator):
    """Base of every estimator.

    A subclass declares only what it adds to ``_rules`` and ``_stored_attributes``: those of its
    base classes apply too.
    """

    #: A ``Rule`` for each constructor parameter.
    _rules: ClassVar[Mapping[str, Rule]] = _RUNTIME_RULES
    #: A validator for each attribute that ``load`` checks. ``save`` writes these attributes, and
    #: any other public one whose name ends in an underscore.
    _stored_attributes: ClassVar[stored.Attributes] = {
        "n_features_in_": stored.integer_between(0, MAX_COLUMNS),
        "index_base_": stored.any_of(stored.NONE, stored.integer_between(0, 1)),
        "feature_names_in_": stored.STRING_ARRAY,
        "_columns": stored.object_array_of(stored.is_label),
        "classes_": stored.any_of(stored.NONE, stored.is_class_array),
        "n_iter_": stored.any_of(stored.NATURAL, stored.array_of("i4 i8", 1)),
        "validation_losses_": stored.FLOAT_VECTOR,
    }
    #: Whether ``X`` must be all numbers.
    _numeric: ClassVar[bool] = True
    #: An attribute that only a fitted model has.
    _fitted_mark: ClassVar[str] = "n_features_in_"

    n_shards: int | None
    aggregation_depth: int
    device: str
    checkpoint_dir: str | os.PathLike[str] | None
    verbose: bool | None
    n_features_in_: int
    index_base_: int | None

    @classmethod
    def _merge_declarations(cls, name: str) -> dict[str, Any]:
        """Return the union of the mappings called ``name`` in this class and its bases."""
        mappings = [vars(owner).get(name, {}) for owner in reversed(cls.__mro__)]
        return {key: value for mapping in mappings for key, value in mapping.items()}

    @classmethod
    def _get_rules(cls) -> dict[str, Rule]:
        return cls._merge_declarations("_rules")

    @classmethod
    def _get_stored_attributes(cls) -> stored.Attributes:
        return cls._merge_declarations("_stored_attributes")

    @classmethod
    def _migrate_attributes(cls, fitted: dict[str, Any]) -> None:
        """Update ``fitted``, the attributes in a file of any format version, to the current one."""

    def _keep_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's ``locals()``, unchanged, as scikit-learn requires."""
        self.__dict__.update((name, value) for name, value in arguments.items() if name != "self")

    def _check_params(self) -> None:
        check_arguments(type(self).__name__, self._get_rules(), **self.get_params(deep=False))
        if vars(self).get("device") == "cuda" and (obstacle := self._gpu_obstacle()):
            raise DeviceError(
                f"{type(self).__name__} cannot train on a GPU: {obstacle}. Use device='auto' or "
                "'cpu'."
            )

    def _gpu_obstacle(self) -> str | None:
        """Return why these settings rule out a GPU, if they do."""
        return NO_KERNELS

    def _claim_gpus(self, *, local: bool) -> bool:
        """Return whether ``device`` is "cuda", and this process or a worker claimed a GPU."""
        return wanted_device(self.device) == "cuda" and start_gpus(local=local)

    def _drive(
        self,
        load: Callable[..., Any],
        algorithm: Callable[..., Generator[IterationResult, None, _Result]],
        *,
        max_rounds: int | None,
        callback: Any,
        start: str = "",
        prepare: Callable[..., Any] | None = None,
    ) -> tuple[_Result, Report]:
        """Run an algorithm. ``start`` identifies its seed, and any model that it continues."""
        check_arguments("fit", {}, callback=callback)
        rules = self._get_rules()
        settings = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if rules[name].identifies_checkpoint
        }
        result, history = run_training_loop(
            type(self).__name__,
            load,
            algorithm,
            settings=f"{settings} {start}",
            max_rounds=max_rounds,
            callback=callback,
            checkpoint_dir=self.checkpoint_dir,
            verbose=self.verbose,
            prepare=prepare,
            wish=Wish(self.device, vars(self)["random_state"] is not None, self._gpu_obstacle()),
        )

        return result, Report(history)

    def _require_target(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _match_validation(self, schema: Schema, validation: Any) -> tuple[Features, Any] | None:
        if validation is None:
            return None
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise ValueError("validation must be a pair, (X, y).")
        return schema.match(transform_validation_rows(self, validation[0])), validation[1]

    def _require_fitted(self) -> None:
        if not hasattr(self, self._fitted_mark):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' first.")

    def _check_fitted_state(self) -> None:
        """Raise ``ValueError`` unless loaded attributes fit together. Kernels check no bounds."""
        raise NotImplementedError

    def _card(self) -> Card:
        """Return the facts and tables that a notebook shows once the model is fitted."""
        return Card()

    def _column_names(self, positions: np.ndarray) -> list[Any]:
        names = vars(self).get("feature_names_in_", vars(self).get("_columns"))
        return (positions if names is None else names[positions]).tolist()

    def _html(self, *, parameters: bool = True) -> str:
        fitted = self._card() if hasattr(self, self._fitted_mark) else None
        return model_card(self, fitted, parameters=parameters).html()

    def _repr_html_(self) -> str | None:
        return self._html() if get_config()["display"] == "diagram" else None

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        html = self._repr_html_()
        return {"text/plain": repr(self)} | ({"text/html": html} if html else {})

    def _get_fitted_attr_html(self, *args: Any, **kwargs: Any) -> Any:
        """Put our display in scikit-learn's diagram of a Pipeline, where it lists attributes.

        A release that lacks this hook, or ignores the replacement, shows its own.
        """
        attributes = super()._get_fitted_attr_html(*args, **kwargs)
        attributes._html_repr = lambda: self._html(parameters=False)  # the diagram lists those
        return attributes

    def _remember(self, schema: Schema) -> None:
        self.n_features_in_, self.index_base_ = schema.n_columns, schema.index_base
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.pop("_columns", None)
        if schema.columns is not None:
            textual = all(isinstance(name, str) for name in schema.columns)
            names = np.fromiter(schema.columns, object, len(schema.columns))
            setattr(self, "feature_names_in_" if textual else "_columns", names)

    def _schema(self) -> Schema:
        self._require_fitted()
        names = vars(self).get("feature_names_in_", vars(self).get("_columns"))
        columns = None if names is None else names.tolist()
        return Schema(
            type(self).__name__, self.n_features_in_, columns, self.index_base_, self._numeric
        )

    def _new_schema(self, features: Features) -> Schema:
        base = find_index_base(features.data)
        name = type(self).__name__
        return Schema(
            name, features.n_columns, features.columns, base[0] if base else None, self._numeric
        )


class TableEstimator(Estimator):
    """An estimator that takes columns of any kind, and converts later input by their record."""

    _rules: ClassVar[Mapping[str, Rule]] = {"dayfirst": NONE | BOOLEAN}
    _stored_attributes: ClassVar[stored.Attributes] = {
        "_column_types": stored.mapping_of(stored.NATURAL, stored.is_column_type),
        "_reading": stored.READER_OPTIONS,
    }
    _numeric = False
    #: The function of ``migrations`` for this class, if files of version 1 can hold it.
    _migrate_version_1: ClassVar[Callable[[dict[str, Any]], dict[int, ColumnType]] | None] = None

    dayfirst: bool | None
    #: By column index, as plain tuples once loaded. Trees leave out the columns of numbers.
    _column_types: Mapping[int, tuple[Any, ...]]

    @classmethod
    def _migrate_attributes(cls, fitted: dict[str, Any]) -> None:
        if cls._migrate_version_1 is not None and "_column_types" not in fitted:
            fitted["_column_types"] = cls._migrate_version_1(fitted)

    def _get_column_types(self) -> dict[int, ColumnType]:
        return {
            index: ColumnType(*fields).with_date_order(self.dayfirst)
            for index, fields in self._column_types.items()
        }

    def _check_column_types(self) -> None:
        for index, column_type in self._get_column_types().items():
            is_known = column_type.kind in KINDS and column_type.value_type in VALUE_TYPES
            if not is_known or index >= self.n_features_in_:
                raise ValueError(f"its column {index} has the type {tuple(column_type)}")


@dataclass(frozen=True)
class Schema:
    """The columns that a model is fitted on, against which other data is matched."""

    owner: str
    n_columns: int
    columns: list[Any] | None
    index_base: int | None
    numeric: bool = True

    def match(self, X: Any) -> Features:
        """Return ``X`` with its columns in the model's order, or say why they do not fit."""
        X = to_pandas(X)
        # A frame's columns are converted to numbers by value, whatever their dtype.
        features = Features.of(X, numeric=self.numeric and not is_frame(X))
        if self.columns is not None and features.columns is not None:
            if features.columns != self.columns:
                self._match_names(features.columns, self.columns)
            return Features(features.data, self.n_columns, self.columns)
        base = find_index_base(features.data)
        shifted = base is not None and base[1] and self.index_base not in (None, base[0])
        if features.n_columns != self.n_columns:
            raise ValueError(
                f"X has {features.n_columns} features, but {self.owner} is expecting "
                f"{self.n_columns} features as input.{self._reading_advice(features, base)}"
            )
        if base and shifted:
            raise ValueError(
                f"X was taken for a {base[0]}-based file, but {self.owner} was fitted on a "
                f"{self.index_base}-based one, so every column would shift by one."
                f"{self._reading_advice(features, base)}"
            )
        if self.index_base is None and has_ambiguous_base(features.data):
            raise ValueError(
                f"The file of X could be 0-based or 1-based, and {self.owner} was not fitted on a "
                "LIBSVM file that would show which. Read it with zero_based=True or False."
            )
        if self.columns is not None and isinstance(self.columns[0], str):
            warnings.warn(
                f"X does not have valid feature names, but {self.owner} was fitted with feature "
                "names. Its columns are taken by position.",
                stacklevel=4,
            )
        return features

    def _match_names(self, given: list[Any], wanted: list[Any]) -> None:
        given_set, wanted_set = set(given), set(wanted)
        missing = [name for name in wanted if name not in given_set]
        unseen = [name for name in given if name not in wanted_set]
        if missing or unseen:
            raise ValueError(
                "The feature names should match those that were passed during fit. "
                f"Missing: {missing[:10]}. Unseen at fit time: {unseen[:10]}."
            )

    def _reading_advice(self, features: Features, base: tuple[int, bool] | None) -> str:
        if base is None and self.index_base is None:
            return ""
        options = [f"n_features={self.n_columns}"]
        if self.index_base is not None:
            options.append(f"zero_based={self.index_base == 0}")
        if features.n_columns >= self.n_columns:
            options.append("drop_extra=True")
        return f" Read the LIBSVM file with {', '.join(options)}."
