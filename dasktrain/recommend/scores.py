"""How well lists of recommendations find held-out pairs."""

from __future__ import annotations

import functools
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from dasktrain.inputs.chunks import as_numbers
from dasktrain.inputs.names import role_of
from dasktrain.inputs.pairs import as_pairs, columns_of, names_of
from dasktrain.recommend.by_user import ranks_in_runs, run_starts, sum_by_user

_NAMES = ("precision", "recall", "map", "ndcg")


def ranking_scores(
    held_out: Any, recommendations: Any, k: int = 10, *, exclude: Any = None
) -> dict[str, float]:
    """Return precision, recall, MAP and NDCG at ``k``, as means over the users of ``held_out``.

    For a user with ``n`` distinct held-out items, precision is the hits over ``k`` and recall the
    hits over ``n``. MAP and NDCG are 1 if the first ``min(k, n)`` places are all hits. A user with
    no recommendations scores 0.

    Parameters
    ----------
    held_out
        Two columns, user then item: the pairs that count as hits. Dask input is never collected.
    recommendations
        Columns of user, item and score, as from ``ALS.recommend``. With no score, or where scores
        tie, a user's earlier rows come first. A column named ``rank`` counts up from the best.
    exclude : optional
        The pairs that ``recommend`` left out. Where logs repeat them, they are not counted as held
        out.

    Examples
    --------
    >>> scores = ranking_scores([("ann", "tea")], [("ann", "milk"), ("ann", "tea")], k=2)
    >>> {name: round(value, 2) for name, value in scores.items()}
    {'precision': 0.5, 'recall': 1.0, 'map': 0.5, 'ndcg': 0.63}
    """
    if not isinstance(k, Integral) or isinstance(k, bool) or k < 1:
        raise ValueError(f"k must be a whole number of 1 or more, not {k!r}.")
    recommendations = as_pairs(recommendations, "recommendations", most=3)
    held_out = as_pairs(held_out, "held_out", (names_of(recommendations) or [])[:2] or None)
    tables = [("held_out", held_out, None), ("recommendations", recommendations, _scores_of)]
    if exclude is not None:
        tables.append(("exclude", as_pairs(exclude, "exclude", names_of(held_out)), None))
    *sums, n_users = sum_by_user(tables, functools.partial(_sum_scores, int(k)))
    if not n_users:
        raise ValueError("Every pair of held_out is also in exclude, so there is nothing to find.")
    return {name: float(total / n_users) for name, total in zip(_NAMES, sums, strict=True)}


def _scores_of(chunk: Any) -> np.ndarray:
    columns = columns_of(chunk)
    if not columns[2:]:
        return np.zeros(len(columns[0]))
    sign = -1 if role_of(getattr(columns[2], "name", "")) == "rank" else 1
    return sign * as_numbers(columns[2], "score")


def _pair_keys(rows: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(rows["user"]) + rows["item"]


def _sum_scores(k: int, truth: np.ndarray, listed: np.ndarray, seen: Any = None) -> np.ndarray:
    """Return the sum of each score over these users, and then their number."""
    if seen is not None:
        truth = truth[~pd.Index(_pair_keys(truth)).isin(_pair_keys(seen))]
    listed = listed[np.lexsort((-listed["key"], listed["user"]))]
    ranks = ranks_in_runs(run_starts(listed["user"]))
    listed, ranks = listed[ranks < k], ranks[ranks < k]
    # Numbered by first appearance, the held-out users and pairs come before all the others.
    users, _ = pd.factorize(np.concatenate([truth["user"], listed["user"]]))
    items, distinct = pd.factorize(np.concatenate([truth["item"], listed["item"]]))
    pairs, codes = pd.factorize(users * len(distinct) + items)
    n_pairs = pairs[: len(truth)].max(initial=-1) + 1
    n_relevant = np.bincount(codes[:n_pairs] // max(1, len(distinct)))
    hits = (pairs[len(truth) :] < n_pairs) & ~pd.Index(pairs[len(truth) :]).duplicated()
    users, ranks = users[len(truth) :][hits], ranks[hits]
    places = np.minimum(n_relevant, k)
    ideal = np.cumsum(1 / np.log2(np.arange(places.max(initial=0)) + 2))[places - 1]
    precisions = (ranks_in_runs(run_starts(users)) + 1) / (ranks + 1)
    gains = (
        1 / n_relevant[users],
        precisions / places[users],
        1 / np.log2(ranks + 2) / ideal[users],
    )
    return np.array([len(users) / k, *map(np.sum, gains), len(n_relevant)])
