"""``ALS``."""

from __future__ import annotations

import math
import os
import warnings
from typing import Any, ClassVar, Self

import dask
import numpy as np
from dask import is_dask_collection
from sklearn.exceptions import ConvergenceWarning

from dasktrain import base
from dasktrain import model_schema as stored
from dasktrain._random import draw_seed
from dasktrain.inputs.chunks import as_numbers
from dasktrain.inputs.features import as_vector, number_field
from dasktrain.inputs.pairs import Pairs, as_pairs, names_of, pair_field
from dasktrain.recommend import devices, folding
from dasktrain.recommend.confidence import (
    SaturatingConfidence,
    choose_regularization,
    compute_popularity_biases,
)
from dasktrain.recommend.data import ITEMS, USERS, RatingsData, RatingsLoader
from dasktrain.recommend.model import Recommender
from dasktrain.recommend.solving import Factors, Problem
from dasktrain.recommend.training import ALSConfig, train
from dasktrain.runtime import Field

MAX_FACTORS = 4096
# The alpha that a given regularization is weighed against, if none is given.
_FIXED_ALPHA = 10.0


class ALS(Recommender):
    """Matrix factorisation by alternating least squares, for ratings or for implicit feedback.

    With ``s`` the product of a user's factors and an item's, it minimises ``regularization`` times
    the sum of all the squared factors, plus

    - for explicit ratings, ``(rating - mean - user's bias - item's bias - s) ** 2`` over the
      ratings, and ``bias_regularization`` times the sum of the squared biases;
    - for implicit feedback, ``(1 + alpha * abs(r)) * ((r > 0) - s) ** 2`` over every user and item,
      where ``r`` is the sum of the pair's ratings, or 0 if it has none. Where ``rating_scale_``
      is set, ``2 * alpha_ * abs(r) / (abs(r) + rating_scale_)`` replaces ``alpha * abs(r)``.

    Parameters
    ----------
    n_factors : int
    implicit : bool
        The ratings are amounts of use, such as clicks, and a pair with none is a weak dislike.
    regularization : float, optional
        By default it follows how many ratings each user and item has, and their noise or strength.
    bias_regularization : float
        For explicit ratings: a bias is shrunk as if by this many more ratings, of the mean.
    alpha : float, optional
        For implicit feedback: the confidence that a rating of 1 adds. By default confidences
        saturate and follow the data or, if ``regularization`` is given, it is 10.
    max_iter : int
    tol : float or None
        Stop once an iteration lowers the loss by less than this share. None or 0 runs them all.
    n_iter_no_change : int
        With ``validation``, how many iterations its loss has to fall by ``tol``.
    cg_steps : int
        The conjugate-gradient steps for each user or item, in each iteration.
    random_state, n_shards, aggregation_depth, device, checkpoint_dir, verbose
        As for the other estimators.

    Attributes
    ----------
    users_, items_ : ndarray
        The ids, in increasing order.
    user_factors_, item_factors_ : ndarray of float32, with a row for each id
    user_biases_, item_biases_ : ndarray of float32
        For implicit feedback zeros, except that the defaults give the items of very sparse data a
        bias for their popularity.
    item_counts_ : ndarray
        How many ratings each item has.
    mean_ : float
        The mean rating, or 0 for implicit feedback.
    regularization_ : float
    alpha_, rating_scale_ : float or None
        The parameters of saturating confidences, or None if the fit did not use those.
    n_iter_ : int
    report_ : Report
        A round is an iteration, and its loss is the objective over the number of ratings.

    Examples
    --------
    >>> import dasktrain as dt
    >>> pairs = [("ann", "tea"), ("ann", "milk"), ("bo", "tea"), ("cy", "nails")]
    >>> model = dt.ALS(2, implicit=True, random_state=0).fit(pairs)
    >>> model.recommend(["bo"], k=1, exclude=pairs)["item"].tolist()
    ['milk']
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "n_factors": base.count_up_to(MAX_FACTORS),
        "implicit": base.BOOLEAN,
        "regularization": base.NONE | base.NON_NEGATIVE,
        "bias_regularization": base.NON_NEGATIVE,
        "alpha": base.NONE | base.POSITIVE,
        "max_iter": base.COUNT,
        "tol": base.NONE | base.NON_NEGATIVE,
        "n_iter_no_change": base.COUNT,
        "cg_steps": base.COUNT,
    }
    _stored_attributes: ClassVar[stored.Attributes] = {
        "regularization_": stored.instance_of(int, float),
        "alpha_": stored.any_of(stored.NONE, stored.FLOAT),
        "rating_scale_": stored.any_of(stored.NONE, stored.FLOAT),
    }

    n_factors: int
    implicit: bool
    regularization: float | None
    bias_regularization: float
    alpha: float | None
    max_iter: int
    tol: float | None
    n_iter_no_change: int
    cg_steps: int
    random_state: Any
    alpha_: float | None
    rating_scale_: float | None

    def __init__(
        self,
        n_factors: int = 32,
        *,
        implicit: bool = False,
        regularization: float | None = None,
        bias_regularization: float = 2.0,
        alpha: float | None = None,
        max_iter: int = 100,
        tol: float | None = 1e-4,
        n_iter_no_change: int = 3,
        cg_steps: int = 3,
        random_state: Any = None,
        n_shards: int | None = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def fit(
        self,
        pairs: Any,
        ratings: Any = None,
        *,
        validation: Any = None,
        callback: base.Callback | None = None,
    ) -> Self:
        """Learn factors for each user and item.

        Parameters
        ----------
        pairs
            Two columns of ids, user then item: a Dask or pandas frame, an array, or a list of
            pairs.
        ratings
            A number for each pair. For implicit feedback they may be left out, and are then all 1.
        validation : tuple, optional
            Held-out ``(pairs, ratings)``. The fit stops when their loss does, and keeps its best.
        callback : callable, optional
            Called with each iteration's record.
        """
        self._check_params()
        pairs = as_pairs(pairs, "pairs")
        names, held = names_of(pairs), []
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise ValueError("validation must be a pair, (pairs, ratings).")
            table = as_pairs(validation[0], "validation's pairs", names)
            held = _fields(table, validation[1], self.implicit, "validation's ")
        follows_pairs = self.implicit and self.regularization is None
        alpha = self.alpha or (None if follows_pairs else _FIXED_ALPHA)
        reader = RatingsLoader(
            _fields(pairs, ratings, self.implicit),
            held,
            implicit=bool(self.implicit),
            alpha=alpha and float(alpha),
            sum_pairs=follows_pairs,
            n_factors=int(self.n_factors),
            n_shards=self.n_shards,
            depth=self.aggregation_depth,
        )
        seed = draw_seed(self.random_state)
        # A checkpoint has losses but not their regularization, so its key names the default's rule.
        start = str(seed) * (self.random_state is not None) + " item degrees" * follows_pairs

        def algorithm(scope: Any, data: RatingsData, state: Any) -> Any:
            plan = self._plan(data, seed)
            return data, plan, *(yield from train(scope, data, plan, state))

        (data, plan, factors, progress), report = self._drive(
            reader.load,
            algorithm,
            max_rounds=self.max_iter,
            callback=callback,
            start=start,
            prepare=lambda scope, data, _: devices.choose(scope, data, self._plan(data, seed)),
        )
        self._keep(data, progress.get_problem(plan), factors)
        self._remember(base.Schema("ALS", 2, names, None))
        self.n_iter_, self.report_ = len(progress.losses), report
        if plan.tol and not progress.has_converged(plan):
            warnings.warn(
                f"ALS stopped at max_iter={self.max_iter}, before its loss had settled to within "
                f"tol={self.tol:g}. Raise max_iter, or set tol=None to run just that many.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _gpu_obstacle(self) -> None:
        return None

    def _plan(self, data: RatingsData, seed: int) -> ALSConfig:
        if self.regularization is None:
            penalty = _choose_penalty(data)
        else:
            penalty = self.regularization / (1 if self.implicit else data.unit)
        weights = (float(penalty), float(self.bias_regularization))
        problem = Problem(int(self.n_factors), bool(self.implicit), *weights, int(self.cg_steps))
        how = (self.tol or 0.0, self.n_iter_no_change, seed, self.aggregation_depth)
        return ALSConfig(
            problem, self.regularization is None and not self.implicit, self.max_iter, *how
        )

    def _keep(self, data: RatingsData, problem: Problem, factors: list[Factors]) -> None:
        unit = 1.0 if problem.implicit else data.unit
        tables = [np.ascontiguousarray(side.table[:, : problem.n_factors]) for side in factors]
        if unit != 1:
            tables = [table * np.float32(unit**0.5) for table in tables]
        self.users_, self.items_ = (ids.copy() for ids in data.ids)
        self.user_factors_, self.item_factors_ = tables[USERS], tables[ITEMS]
        self.user_biases_, self.item_biases_ = (side.biases * np.float32(unit) for side in factors)
        self.item_counts_ = data.counts[ITEMS].copy()
        self.mean_, self.regularization_ = data.mean, problem.penalty * unit
        self._typical = (tables[USERS].mean(axis=0, dtype=float) * problem.implicit).astype("f4")
        self.alpha_ = self.rating_scale_ = None
        rating_unit = data.unit
        if data.confidence is not None:
            self.alpha_ = data.confidence.alpha
            assert data.item_degrees is not None
            self.item_biases_ = compute_popularity_biases(
                data.item_degrees, len(self.users_), self.alpha_
            )
            self.rating_scale_ = rating_unit = data.confidence.rating_scale * data.unit
        self._objective = (problem.implicit, rating_unit, problem.penalty, problem.bias_penalty)
        self.__dict__.pop("_reading", None)

    def fold_in(self, pairs: Any, ratings: Any = None) -> Self:
        """Add users to the model, or replace theirs, from all their ratings. Items do not change.

        Pairs with unknown items are passed over, and a user with no others is not added. The work
        is done here, and not on the cluster.
        """
        self._require_fitted()
        pairs, implicit = self._match(pairs, "pairs"), self._objective[0]
        _require_ratings(ratings, implicit)
        ratings = None if ratings is None else as_vector(ratings, "ratings")
        if is_dask_collection(pairs) or is_dask_collection(ratings):
            pairs, ratings = dask.compute(pairs, ratings)
        values = np.ones(len(pairs)) if ratings is None else as_numbers(ratings, "ratings")
        if len(values) != len(pairs):
            raise ValueError(f"pairs has {len(pairs):,} rows, and ratings has {len(values):,}.")
        alpha = vars(self).get("alpha_")  # which a stored model may lack
        confidence = None if alpha is None else SaturatingConfidence(alpha, 1.0)
        self.users_, users = folding.fold_in(
            self._scorer(), Pairs.of(pairs), values, *self._objective, confidence
        )
        self.user_factors_, self.user_biases_ = users.table, users.biases
        return self


def _require_ratings(ratings: Any, implicit: bool) -> None:
    if ratings is None and not implicit:
        raise ValueError(
            "ALS needs a rating for each pair. For clicks, purchases and the like, which need "
            "none, set implicit=True."
        )


def _fields(pairs: Any, ratings: Any, implicit: bool, whose: str = "") -> list[Field]:
    _require_ratings(ratings, implicit)
    rated = [] if ratings is None else [number_field(ratings, f"{whose}ratings")]
    return [pair_field(f"{whose}pairs", pairs), *rated]


def _choose_penalty(data: RatingsData) -> float:
    """Return a penalty for values in the blocks' own unit.

    For explicit ratings, a factor survives only if its singular value is above the penalty. That of
    pure noise is about the sum of the roots of a typical rating's row and column counts, and the
    penalty does well near that.
    """
    if (sums := data.item_sums) is not None:
        mean_value = sums.magnitude / max(1, sums.pair_count)
        confidence = 1 + (data.confidence.alpha if data.confidence else mean_value)
        return confidence * choose_regularization(sums, len(data.ids[USERS]))
    noise = sum(math.sqrt(np.square(own, dtype=float).sum() / own.sum()) for own in data.counts)
    return min(20.0, noise)
