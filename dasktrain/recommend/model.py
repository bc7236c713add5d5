"""What a fitted factorisation can do."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from dask import is_dask_collection
from sklearn.utils.metaestimators import available_if

from dasktrain import base, metrics
from dasktrain import model_schema as stored
from dasktrain.inputs.apply import apply_lazily, with_index
from dasktrain.inputs.ids import as_list, is_text
from dasktrain.inputs.pairs import Pairs, as_pairs
from dasktrain.recommend import display
from dasktrain.recommend.serving import Queries, Scorer, list_best
from dasktrain.recommend.solving import Factors
from dasktrain.recommend.top import norms
from dasktrain.report.card import Card

_ID_ARRAY = stored.any_of(
    stored.array_of("i8 u8", 1),
    stored.STRING_ARRAY,
    stored.object_array_of(stored.instance_of(int)),
)


class Recommender(base.Estimator):
    """``_typical`` is an unseen user's factors, and ``_objective`` what folding one in needs."""

    _fitted_mark = "users_"
    _stored_attributes: ClassVar[stored.Attributes] = {
        "users_": _ID_ARRAY,
        "items_": _ID_ARRAY,
        "item_counts_": stored.array_of("i4 i8", 1),
        "mean_": stored.any_of(stored.FLOAT, stored.is_finite_number),
        "_typical": stored.array_of("f4", 1),
        "_objective": stored.sequence_of(stored.any_of(stored.FLOAT, stored.is_finite_number)),
        "_reading": stored.READER_OPTIONS,
    }

    users_: np.ndarray
    items_: np.ndarray
    user_factors_: np.ndarray
    item_factors_: np.ndarray
    user_biases_: np.ndarray
    item_biases_: np.ndarray
    item_counts_: np.ndarray
    mean_: float
    _typical: np.ndarray
    _objective: tuple[bool, float, float, float]

    def predict(self, pairs: Any) -> Any:
        """Return each pair's predicted rating or, for implicit feedback, its preference.

        An unseen user or item has no bias, and no factors. For implicit feedback, an unseen user
        has the mean of the users' factors, and so prefers what is popular.
        """
        scorer, pairs = self._scorer(), self._match(pairs, "pairs")
        if is_dask_collection(pairs):
            return apply_lazily(scorer, pairs, Pairs.of, np.empty(0))
        scores = scorer(Pairs.of(pairs))
        return with_index(scores, pairs.index, None) if hasattr(pairs, "index") else scores

    @available_if(lambda self: not self.implicit)
    def score(self, pairs: Any, ratings: Any) -> float:
        """Return the R² of the predicted ratings. Implicit feedback has ``ranking_scores``."""
        return metrics.r2_score(ratings, self.predict(pairs))

    def recommend(self, users: Any = None, k: int = 10, *, exclude: Any) -> Any:
        """Return a frame of ``user``, ``item`` and ``score``: each user's ``k`` best, best first.

        Parameters
        ----------
        users : optional
            An id, or several. By default, all the model's. An unseen user gets the items that
            ``predict`` scores highest for one.
        k : int
            A user with fewer items left gets just those.
        exclude
            The pairs to leave out, such as the training pairs, or None. The model keeps no ratings.

        The frame is a lazy Dask one if ``users`` or ``exclude`` is.
        """
        self._require_fitted()
        base.check_arguments("recommend", {"k": base.COUNT}, k=k)
        exclude = None if exclude is None else self._match(exclude, "exclude")
        wanted, vectors, biases = self.users_, self.user_factors_, self.user_biases_
        if users is not None:
            wanted, rows = _look_up(users, self.users_, "user")
            vectors = np.where(rows[:, None] < 0, self._typical, vectors[rows])
            biases = np.where(rows < 0, 0, biases[rows])
        items = self.item_factors_
        if self.item_biases_.any():
            vectors = np.column_stack([vectors, np.ones(len(vectors), np.float32)])
            items = np.column_stack([items, self.item_biases_])
        spelt = is_text(wanted) and not is_text(self.users_)
        queries = Queries(wanted, vectors, self.mean_ + biases.astype(np.float64), spelt)
        lazy = is_dask_collection(users) or is_dask_collection(exclude)
        columns = ("user", "item", "score")
        return list_best(queries, self.items_, items, k, exclude, columns, lazy=lazy)

    def similar_items(
        self, items: Any = None, k: int = 10, *, min_ratings: int | None = None
    ) -> Any:
        """Return a frame of ``item``, ``similar`` and ``score``, which is their factors' cosine.

        ``items`` is an id, or several, and by default all. An unseen item gets the items that an
        unseen user would, with a score of 0.

        Only items with ``min_ratings`` are listed, as the factors of one that few users rated point
        the same way as those users'. By default it is 10, or fewer if the data is small.
        """
        self._require_fitted()
        rules = {"k": base.COUNT, "min_ratings": base.NONE | base.NATURAL}
        base.check_arguments("similar_items", rules, k=k, min_ratings=min_ratings)
        counts = self.item_counts_
        usual = min(10, np.square(counts, dtype=float).sum() / counts.sum() // 20)
        if not (listed := counts >= (usual if min_ratings is None else min_ratings)).any():
            raise ValueError(f"No item has min_ratings={min_ratings}: the most is {counts.max()}.")
        lengths = np.maximum(norms(self.item_factors_), np.finfo(np.float32).tiny)
        units = (self.item_factors_ / lengths[:, None]).astype(np.float32)
        wanted, rows = self.items_, np.arange(len(units))
        if items is not None:
            wanted, rows = _look_up(items, self.items_, "item")
        vectors, unseen = units[rows], rows < 0
        if unseen.any():  # one more column ranks by appeal, and is too small to show in a score
            appeal = self.item_factors_ @ self._typical + self.item_biases_
            units = np.column_stack([units, appeal * np.float32(1e-20)])
            vectors = np.column_stack([vectors * ~unseen[:, None], unseen.astype(np.float32)])
        queries, columns = (
            Queries(wanted, vectors, np.zeros(len(rows))),
            ("item", "similar", "score"),
        )
        itself = np.column_stack([wanted, wanted])
        found = list_best(
            queries,
            self.items_[listed],
            units[listed],
            k,
            itself,
            columns,
            lazy=is_dask_collection(items),
        )
        return found.assign(score=found["score"].round(6).clip(-1, 1) + 0.0)

    def _match(self, pairs: Any, name: str) -> Any:
        return as_pairs(pairs, name, self._schema().columns)

    def _scorer(self) -> Scorer:
        self._require_fitted()
        users = Factors(self.user_factors_, self.user_biases_)
        items = Factors(self.item_factors_, self.item_biases_)
        return Scorer(self.users_, users, self.items_, items, self._typical, self.mean_)

    def _card(self) -> Card:
        return display.card(self)

    def _check_fitted_state(self) -> None:
        scorer = self._scorer()
        if self.item_counts_.shape != self.items_.shape:
            raise ValueError("its counts and ids differ in shape")
        _, unit, *penalties = self._objective
        if self._schema().n_columns != 2 or len(penalties) != 2 or not unit > 0:
            raise ValueError("its settings are out of range")
        for own, side in ((scorer.user_ids, scorer.users), (scorer.item_ids, scorer.items)):
            arrays = (side.table, side.biases, self._typical)
            shapes = ((len(own), len(self._typical)), own.shape, (len(self._typical),))
            if [(a.shape, a.dtype) for a in arrays] != [(shape, np.float32) for shape in shapes]:
                raise ValueError("its factors, biases and ids differ in shape")
            if not (len(own) and (own[1:] > own[:-1]).all()):
                raise ValueError("its ids are not in order")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.categorical = True
        return tags


def _look_up(given: Any, known: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ones of some ids, in the order given, and their rows or -1."""
    wanted = as_list(given, name)
    distinct, codes = wanted.factorize()
    rows = np.empty(len(distinct), np.int32)
    rows[codes] = wanted.find(known, name)
    return distinct if len(distinct) else known[:0], rows
