"""``FeatureHasher``."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import pandas as pd
from dask import is_dask_collection

from dasktrain import base, migrations
from dasktrain import model_schema as stored
from dasktrain.features import display
from dasktrain.features.leakage import get_target_name, require_no_label
from dasktrain.features.moments import compute_moments
from dasktrain.features.names import NAMES, match_columns
from dasktrain.features.recipe import ROLES, Recipe
from dasktrain.features.transformer import Transformer
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.containers import to_pandas
from dasktrain.inputs.features import is_frame, is_series
from dasktrain.inputs.inference import infer_column_types
from dasktrain.inputs.schema import NUMBER, ColumnType
from dasktrain.inputs.transform import map_to_sparse
from dasktrain.matrix import MAX_COLUMNS
from dasktrain.report.card import Card


def _is_range(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(map(base.COUNT.accepts, value)) and value[0] <= value[1] <= 10


def _is_crosses(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(NAMES.accepts(c) and len(c) > 1 for c in value)


_FLOATS = (np.float32, np.float64, "float32", "float64", float)


class FeatureHasher(Transformer, base.TableEstimator):
    """Turn a table's numbers, categories, counts and text into sparse features, by hashing.

    Each feature has a name, whose MurmurHash3 gives its column, as in scikit-learn. That is the
    same in every process and release, and needs no vocabulary.

    ========  ===================  ==========================================================
    Role      Name                 Value
    ========  ===================  ==========================================================
    number    ``age``              the number
    category  ``city=Paris``       1; 7, 7.0 and "7" are one category. A list gives several
    count     ``visits=12``        1, for the count rounded down to 0, 1, 2, 3, 4, 6, 8, 12...
    text      ``title=good``       how often the word occurs
    missing   ``age=``             1, for any role but text
    ========  ===================  ==========================================================

    ``fit`` fixes each column's role, and ``transform`` finds the columns by name. By default
    numbers are numbers, strings of several words are text, and the rest are categories. A missing
    number also takes its column's training mean, so that a linear model does not score it as 0.

    Parameters
    ----------
    n_features : int
        The number of columns in the result.
    categorical, counts : list of column names
        Columns to give these roles. Name categories that are written as integers here.
    text : list of column names, or "auto"
        Columns to split into words of two or more letters. "auto" judges by the first 200 values.
    crosses : list of tuples of column names
        Each combination of these columns' values is a category. Numbers are rounded as counts.
    ignore : list of column names
        Columns to leave out, such as an id or the label.
    lowercase : bool
    ngram_range : (int, int)
        The least and most words in a run that is a feature, up to 10.
    scale_numbers : bool
        Divide each column of numbers by its standard deviation, so that a penalised model does not
        depend on its unit.
    dayfirst : bool, optional
        Whether the day comes first in dates such as 01/02/2024. By default the training data
        decides, and dates that fit both orders are an error.
    input_type : {"dict", "pair", "string"}
        For a list or Dask bag of rows and not a table: what each is, as in scikit-learn.
    alternate_sign : bool
        Give half of the features a negative sign, so that collisions tend to cancel.
    dtype : numpy.float64 or numpy.float32

    Attributes
    ----------
    roles_ : dict
        Each used column's role.
    feature_names_in_ : ndarray
        All the table's columns.
    target_name_ : str or None
        The name of the Series that ``fit`` was given as ``y``.

    Examples
    --------
    >>> import pandas as pd, dasktrain as dt
    >>> table = pd.DataFrame({"age": [31, 47], "city": ["Oslo", "Lima"], "zip": [150, 15001]})
    >>> hasher = dt.FeatureHasher(categorical=["zip"], crosses=[("city", "age")])
    >>> hasher.fit_transform(table).nnz, hasher.roles_
    (8, {'age': 'number', 'city': 'category', 'zip': 'category'})
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "n_features": base.number(
            f"a whole number from 1 to {MAX_COLUMNS:,}", lambda n: 1 <= n <= MAX_COLUMNS, Integral
        ),
        "categorical": NAMES,
        "counts": NAMES,
        "text": NAMES | base.one_of("auto"),
        "crosses": base.Rule("a list of tuples of two or more column names", _is_crosses),
        "ignore": NAMES,
        "lowercase": base.BOOLEAN,
        "ngram_range": base.Rule("a rising pair of whole numbers from 1 to 10", _is_range),
        "scale_numbers": base.BOOLEAN,
        "input_type": base.one_of("dict", "pair", "string"),
        "alternate_sign": base.BOOLEAN,
        "dtype": base.Rule(
            "float32 or float64", lambda v: isinstance(v, type | str | np.dtype) and v in _FLOATS
        ).serialize_with(lambda dtype: np.dtype(dtype).name),
    }
    _stored_attributes: ClassVar[stored.Attributes] = {
        "target_name_": stored.any_of(stored.NONE, stored.STRING),
        "roles_": stored.mapping_of(stored.STRING, stored.STRING),
        "_recipe": stored.record_of(  # the fields of a Recipe
            roles=stored.mapping_of(stored.STRING, stored.STRING),
            crosses=stored.sequence_of(stored.sequence_of(stored.STRING)),
            alternate_sign=stored.BOOL,
            lowercase=stored.BOOL,
            fill_values=stored.mapping_of(stored.STRING, stored.FLOAT),
            scales=stored.mapping_of(stored.STRING, stored.FLOAT),
        ),
    }
    _migrate_version_1 = migrations.migrate_hasher

    def __init__(
        self,
        n_features: int = 2**20,
        *,
        categorical: Any = (),
        counts: Any = (),
        text: Any = "auto",
        crosses: Any = (),
        ignore: Any = (),
        lowercase: bool = True,
        ngram_range: tuple[int, int] = (1, 1),
        scale_numbers: bool = False,
        dayfirst: bool | None = None,
        input_type: str = "dict",
        alternate_sign: bool = True,
        dtype: Any = np.float64,
    ) -> None:
        self._keep_arguments(locals())

    n_features: int
    categorical: Any
    counts: Any
    text: Any
    crosses: Any
    ignore: Any
    lowercase: bool
    ngram_range: tuple[int, int]
    scale_numbers: bool
    input_type: str
    alternate_sign: bool
    dtype: Any
    _reading: dict[str, Any]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.dict, tags.requires_fit = False, True, False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Give each column of a pandas or Dask DataFrame its role. A Series or a list of strings
        is one column, of text unless it is named in another role.
        """
        self._check_params()
        if self._feeds_fitted_model():
            return self
        table = _as_table(X := to_pandas(X))
        recipe, column_types = self._find_recipe(table)
        names = [] if table is None else list(map(str, table.columns))
        if table is not None:
            labels = match_columns(recipe.roles, table)
            if not is_series(X):
                require_no_label(table, list(labels.values()), y, "List it in ignore, or drop it.")
            recipe = self._add_moments(recipe, table, labels)
        self._recipe, self.roles_ = vars(recipe), dict(recipe.roles)
        self._column_types = {i: column_types[n] for i, n in enumerate(names) if n in column_types}
        self.target_name_, self.n_features_in_ = get_target_name(y), len(names)
        self.__dict__.pop("feature_names_in_", None)
        if table is not None:
            self.feature_names_in_ = np.array(names, object)
        self.__dict__.pop("_reading", None)
        return self

    def transform(self, X: Any) -> Any:
        """Return a SciPy CSR matrix or, for Dask input, a lazy array of sparse chunks.

        Columns that ``fit`` did not see are left out. Without ``fit``, this table's own columns
        decide their roles, and a missing number has only its indicator.
        """
        X = to_pandas(X)
        if hasattr(self, "_recipe"):
            if is_series(X) and len(self.roles_) == 1 and X.name is None:
                X = X.to_frame(*self.roles_)
            table, recipe = _as_table(X, next(iter(self.roles_), "")), Recipe(**self._recipe)
            column_types = self._get_named_column_types()
        else:
            self._check_params()
            if self.scale_numbers:
                self._require_fitted()
            recipe, column_types = self._find_recipe(table := _as_table(X))
        if table is None and recipe.roles:
            raise ValueError("This FeatureHasher was fitted on a table, so X must be a DataFrame.")
        if table is None:
            make = functools.partial(recipe.of_rows, input_type=self.input_type)
            return map_to_sparse(make, X, recipe.n_features, recipe.dtype)
        if not recipe.roles:
            raise ValueError("This FeatureHasher was not fitted on a table, and X is one.")
        labels = match_columns(recipe.roles, table)
        make = functools.partial(recipe.of_table, labels=labels, column_types=column_types)
        return map_to_sparse(make, table, recipe.n_features, recipe.dtype)

    def _get_named_column_types(self) -> dict[str, ColumnType]:
        column_types = self._get_column_types().items()
        return {self.feature_names_in_[index]: column_type for index, column_type in column_types}

    def _add_moments(self, recipe: Recipe, table: Any, labels: dict[str, Any]) -> Recipe:
        names = [name for name, role in recipe.roles.items() if role == "number"]
        moments = dict(zip(names, compute_moments(table, [labels[n] for n in names]), strict=True))
        return replace(
            recipe,
            fill_values={name: moments[name].get_fill_value() for name in names},
            scales={name: moments[name].get_scale() for name in names if self.scale_numbers},
        )

    def _find_recipe(self, table: Any) -> tuple[Recipe, dict[str, ColumnType]]:
        text = () if isinstance(self.text, str) else self.text
        named = {"category": self.categorical, "count": self.counts, "text": text}
        named["ignored"] = self.ignore
        roles: dict[str, str] = {}
        column_types: dict[str, ColumnType] = {}
        crosses: list[tuple[str, ...]] = []
        if table is None and (self.scale_numbers or any(map(len, [*named.values(), self.crosses]))):
            raise ValueError("The parameters refer to columns, but X is not a DataFrame.")
        if table is not None:
            labels = match_columns(set(map(str, chain(*named.values(), *self.crosses))), table)
            roles, column_types = self._find_roles(table, named, labels)
            crosses = [tuple(str(labels[str(name)]) for name in cross) for cross in self.crosses]
        if invalid := [name for name in chain(*crosses) if roles.get(name, "text") == "text"]:
            raise ValueError(
                f"Column {invalid[0]!r} is text or is ignored, so it cannot be crossed."
            )
        options = (bool(self.alternate_sign), bool(self.lowercase))
        span = (int(self.ngram_range[0]), int(self.ngram_range[1]))
        dtype = np.dtype(self.dtype).name
        return Recipe(roles, crosses, int(self.n_features), *options, span, dtype), column_types

    def _find_roles(
        self, table: Any, named: dict[str, Iterable[Any]], labels: dict[str, Any]
    ) -> tuple[dict[str, str], dict[str, ColumnType]]:
        """Return the role and the type of each column that is not ignored."""
        explicit_roles: dict[Any, str] = {}
        for role, names in named.items():
            for name in names:
                if explicit_roles.setdefault(labels[str(name)], role) != role:
                    raise ValueError(f"Column {name!r} is named in two roles.")
        if isinstance(self.text, str) and list(table.columns) == [""]:
            explicit_roles.setdefault("", "text")
        if not (
            used := [label for label in table.columns if explicit_roles.get(label) != "ignored"]
        ):
            raise ValueError("The table has no column to make features of.")
        inferred = infer_column_types(
            table,
            [label for label in used if explicit_roles.get(label) != "count"],
            categorical={label for label, role in explicit_roles.items() if role == "category"},
            dayfirst=self.dayfirst,
            split_strings=True,
            text={label for label, role in explicit_roles.items() if role == "text"},
        )
        crossed = {labels[str(name)] for name in chain(*self.crosses)}
        roles, column_types = {}, {}
        for label in used:
            column_type = inferred.get(label, NUMBER)
            role = explicit_roles.get(label, "")
            if not role and column_type.kind == "number" and column_type.value_type != "bool":
                role = "number"
            elif not role:
                may_be_text = isinstance(self.text, str) and label not in crossed
                role = "text" if may_be_text and column_type.kind == "text" else "category"
            if role == "category" and column_type.kind in ("number", "text"):
                column_type = column_type._replace(kind="category")
            roles[str(label)], column_types[str(label)] = role, column_type
        return roles, column_types

    def _card(self) -> Card:
        return display.hasher_card(self)

    def _check_fitted_state(self) -> None:
        recipe = Recipe(**self._recipe)
        facts = {name: getattr(recipe, name) for name in ("n_features", "ngram_range", "dtype")}
        sound = all(self._rules[name].accepts(value) for name, value in facts.items())
        if not sound or not set(recipe.roles.values()) <= set(ROLES):
            raise ValueError("its hasher's settings are out of range")
        crossed = all(names and set(names) <= set(recipe.roles) for names in recipe.crosses)
        self._check_column_types()
        column_types = self._get_named_column_types()
        is_typed = column_types.keys() == recipe.roles.keys() and all(
            (role in ("number", "count")) == (column_types[name].kind == "number")
            for name, role in recipe.roles.items()
        )
        if not crossed or not is_typed or self.roles_ != recipe.roles:
            raise ValueError("its hasher's columns do not fit together")


def _as_table(X: Any, name: str = "") -> Any:
    """Return a frame, or None for rows. Bare documents become a column called ``name``."""
    if is_frame(X):
        return X
    if is_series(X):
        return X.to_frame(name if X.name is None else X.name)
    if isinstance(X, list | tuple | np.ndarray) and len(X) and isinstance(X[0], str):
        return pd.DataFrame({name: X})
    is_rows = is_from(X, "dask.bag", "Bag") or (
        isinstance(X, Iterable) and not is_dask_collection(X)
    )
    if not is_rows or isinstance(X, str | bytes | dict | da.Array) or getattr(X, "ndim", 1) > 1:
        raise ValueError(
            "X must be a DataFrame, a Series, or a list or bag of rows, but is a "
            f"{type(X).__name__}. Columns are hashed by name, so make an array a DataFrame."
        )
    return None
