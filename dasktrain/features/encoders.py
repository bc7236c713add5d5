"""``CountEncoder`` and ``TargetEncoder``."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from dasktrain import base
from dasktrain import model_schema as stored
from dasktrain._random import draw_seed
from dasktrain.features import tallies
from dasktrain.features.census import Census, take_census
from dasktrain.features.encoder_base import RULES, Encoder
from dasktrain.features.leakage import require_no_label
from dasktrain.features.names import NAME
from dasktrain.features.rates import Smoother
from dasktrain.features.tables import Table, count_categories
from dasktrain.features.tallies import MAX_CLASSES, Grouping, Target
from dasktrain.inputs.chunks import as_numbers, is_text, merge_labels
from dasktrain.inputs.features import as_vector, is_series
from dasktrain.inputs.partitions import pin_training_rows
from dasktrain.pipeline_guards import WARM_START_ADVICE
from dasktrain.runtime import Field


class CountEncoder(Encoder):
    """Replace each category by the number of training rows that have it.

    Categories are matched by value: 7, 7.0 and "7" are one. Missing is a category like any other,
    and one that ``fit`` did not see counts 0. The model takes 16 bytes for each category.

    Parameters
    ----------
    columns : list of column names, optional
        By default, all but those of floats, dates or durations, or all if there are no others.
        Other columns pass through. An array's columns are named by their positions.
    suffix : str, optional
        Keep each column, and put its encoding beside it, named with this ending.
    min_frequency : int
        Categories with fewer rows are taken as unseen, which keeps the model small.
    dayfirst : bool, optional
        Whether the day comes first in dates such as 01/02/2024. By default the training data
        decides, and dates that fit both orders are an error.
    n_shards, aggregation_depth
        As for :class:`SGDClassifier`.

    Attributes
    ----------
    columns_ : list
        The columns that are encoded.
    keys_, encodings_ : list of ndarray
        For each of those, its categories' sorted hashes, and a row of outputs for each.

    Examples
    --------
    >>> import pandas as pd, dasktrain as dt
    >>> table = pd.DataFrame({"site": ["a", "b", "a", None], "price": [1.5, 2.0, 0.5, 1.0]})
    >>> dt.CountEncoder().fit_transform(table)["site"].tolist()
    [2.0, 1.0, 2.0, 1.0]
    """

    _rules: ClassVar[dict[str, base.Rule]] = RULES

    def __init__(
        self,
        columns: Any = None,
        *,
        suffix: str | None = None,
        min_frequency: int = 1,
        dayfirst: bool | None = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
    ) -> None:
        self._keep_arguments(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Count the categories of a DataFrame, Series or array, in memory or Dask."""
        if self._feeds_fitted_model():
            return self
        features, labels, _ = self._choose(X)
        finish = functools.partial(count_categories, self.min_frequency)
        tables = take_census(
            lambda census: [table for (table,) in census.build_tables(len(labels), finish)],
            features.data,
            labels,
            n_shards=self.n_shards,
            depth=self.aggregation_depth,
        )
        self._set_tables(features, labels, tables)
        return self

    def _default(self) -> np.ndarray:
        return np.zeros(1)


class TargetEncoder(Encoder):
    """Replace each category by the smoothed mean of its rows' targets, such as a click rate.

    For ``n`` rows whose targets sum to ``s``, that is ``(s + smooth * prior) / (n + smooth)``,
    where the prior is the mean of all rows. An unseen category gets the prior.

    Use ``fit_transform`` on the training rows, as a ``Pipeline`` does. It encodes each row from
    other rows alone, the prior included, so that no row's label reaches its own features.
    ``transform`` uses all the training rows, and is for new ones.

    Parameters
    ----------
    columns, suffix, min_frequency, dayfirst, n_shards, aggregation_depth
        As for :class:`CountEncoder`.
    smooth : float or "auto"
        How many rows the prior is worth. "auto" is scikit-learn's empirical Bayes estimate, which
        takes a category of one row at its word.
    cv : int
        ``fit_transform`` deals rows into so many random folds, and encodes each from the others.
    period : column name, optional
        A column of numbers or dates, such as the day. ``fit_transform`` then encodes each row from
        earlier periods only, and the first period's rows as NaN.
    target_type : {"auto", "binary", "multiclass", "continuous"}
        Two classes give the rate of the greater, and more give a column each, up to 100. "auto"
        takes ``y`` for classes unless it has fractions, or over 100 whole numbers.
    random_state : int, optional
        Seeds the folds, which do not depend on how the rows are chunked.

    Attributes
    ----------
    columns_, keys_, encodings_
        As for :class:`CountEncoder`.
    target_mean_ : float, or an ndarray for over two classes
    target_type_ : str
    classes_ : ndarray or None

    Examples
    --------
    >>> import pandas as pd, dasktrain as dt
    >>> encoder = dt.TargetEncoder(smooth=2).fit(pd.DataFrame({"ad": list("aabb")}), [1, 1, 0, 0])
    >>> encoder.transform(pd.DataFrame({"ad": ["a", "b", "new"]}))["ad"].tolist()
    [0.75, 0.25, 0.5]
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        **RULES,
        "smooth": base.NON_NEGATIVE | base.one_of("auto"),
        "cv": base.number("a whole number from 2 to 1,000", lambda n: 2 <= n <= 1000, Integral),
        "period": NAME | base.NONE,
        "target_type": base.one_of("auto", "binary", "multiclass", "continuous"),
    }
    _stored_attributes: ClassVar[stored.Attributes] = {
        "target_mean_": stored.any_of(stored.FLOAT, stored.array_of("f4 f8", 0, 1)),
        "target_type_": stored.STRING,
    }

    smooth: float | str
    cv: int
    period: Any
    target_type: str
    random_state: Any
    classes_: np.ndarray | None

    def __init__(
        self,
        columns: Any = None,
        *,
        smooth: float | str = 20.0,
        cv: int = 5,
        period: Any = None,
        target_type: str = "auto",
        suffix: str | None = None,
        min_frequency: int = 1,
        dayfirst: bool | None = None,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Find each category's mean, for ``transform`` to give new rows."""
        self._fit(X, y, apart=False)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and encode each of these rows from the other folds, or from earlier periods."""
        X = pin_training_rows(X) if self.period is None else X
        tables = self._fit(X, y, apart=True)
        return self._encode(X, *tables, y=y if self.period is None else None)

    def _fit(self, X: Any, y: Any, *, apart: bool) -> tuple[Any, ...]:
        """Return what the training rows are encoded with, if they are kept ``apart``."""
        features, labels, period = self._choose(X, self.period)
        self._require_target(y)
        if features.columns and not is_series(X):
            require_no_label(features.data, list(labels), y, "Drop it from X.")
        previous_state = dict(vars(self)) if self._feeds_fitted_model() else None
        grouping = Grouping(int(self.cv), draw_seed(self.random_state)) if apart else None
        smoother, tables, others = take_census(
            lambda census: self._estimate(census, len(labels), period, apart),
            features.data,
            labels,
            n_shards=self.n_shards,
            depth=self.aggregation_depth,
            y=Field("y", as_vector(y, "y"), self._converter(), tallies.some_labels),
            find_target=self._find_target,
            grouping=grouping,
            period=period if apart else None,
        )
        self.classes_, prior = smoother.target.classes, smoother.prior()
        self.target_type_ = "multiclass" if len(prior) > 1 else "binary"
        self.target_type_ = "continuous" if self.classes_ is None else self.target_type_
        self.target_mean_ = prior if len(prior) > 1 else float(prior[0])
        self._set_tables(features, labels, tables)
        if previous_state is not None:
            self._restore_state(previous_state)
        return others

    def _restore_state(self, state: dict[str, Any]) -> None:
        """Go back to the tables that a warm start's trees know, and raise if the new ones differ.

        Old tables cannot encode new training rows: some may be rows whose labels went into them.
        """
        is_unchanged = self.columns_ == state["columns_"] and all(
            np.array_equal(keys, old_keys)
            and values.shape == old_values.shape
            and np.allclose(values, old_values, 1e-9, 0)
            for keys, old_keys, values, old_values in zip(
                self.keys_, state["keys_"], self.encodings_, state["encodings_"], strict=True
            )
        )
        self.__dict__ = state
        if not is_unchanged:
            raise ValueError(
                "warm_start keeps the fitted trees, but on these rows TargetEncoder would give "
                f"them other features, so nothing was changed. {WARM_START_ADVICE}"
            )

    def _converter(self) -> Any:
        numbers = functools.partial(as_numbers, name="y")
        return numbers if self.target_type == "continuous" else tallies.as_target

    def _estimate(
        self, census: Census, n_columns: int, period: Any, apart: bool
    ) -> tuple[Smoother, Sequence[Table], tuple[Any, ...]]:
        assert census.target is not None
        smooth = None if isinstance(self.smooth, str) else self.smooth
        smoother = Smoother(census.overall(), census.target, smooth, apart and period is not None)
        finish = functools.partial(smoother.finish, self.min_frequency, apart)
        tables, *apart_tables = zip(*census.build_tables(n_columns, finish), strict=True)
        if not apart:
            return smoother, tables, ()
        training = census.describe_chunks(period, self._converter())
        defaults = smoother.group_priors(int(smoother.overall.groups.max()) + 1)
        return smoother, tables, (*zip(*apart_tables[0], strict=True), defaults, training)

    def _find_target(self, found: list[np.ndarray]) -> Target:
        merge_labels([each[:1] for each in found])  # refuses text mixed with numbers
        values = np.unique(np.concatenate(found))
        fractions = values.dtype.kind == "f" and bool((values % 1 != 0).any())
        numbers = not is_text(values) and (fractions or len(values) > MAX_CLASSES)
        if self.target_type == "continuous" or (self.target_type == "auto" and numbers):
            return Target(None, max(0.0, float(values[0])))
        if fractions or (self.target_type == "binary" and len(values) > 2):
            raise ValueError(
                f"target_type is {self.target_type!r}, but y has the values {values[:5].tolist()}"
                f"{' and more' * (len(values) > 5)}. For a number, pass target_type='continuous'."
            )
        if len(values) == 1:
            raise ValueError(f"y has only one class, {values[0].item()!r}, and needs at least 2.")
        if len(values) > MAX_CLASSES:
            raise ValueError(f"y has over {MAX_CLASSES} classes, the limit for target encoding.")
        return Target(values)

    def _default(self) -> np.ndarray:
        return np.atleast_1d(self.target_mean_)

    def _endings(self) -> list[str]:
        if self.classes_ is None or len(self.classes_) == 2:
            return [""]
        return [f"_{label}" for label in self.classes_.tolist()]
