"""What a notebook shows of a recommender."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from dask.utils import format_bytes

from dasktrain.report.card import N_ROWS, Card, ranking
from dasktrain.report.summary import count

if TYPE_CHECKING:
    from dasktrain.recommend.model import Recommender


def card(model: Recommender) -> Card:
    implicit, counts = model._objective[0], model.item_counts_
    n_bytes = model.user_factors_.nbytes + model.item_factors_.nbytes
    kind = "implicit" if implicit else f"explicit, with a mean of {model.mean_:.4g}"
    facts = {
        "Ratings": f"{counts.sum():,}; {kind}",
        "Factors": f"{model.item_factors_.shape[1]:,} for each of "
        f"{count(len(model.users_), 'user')} and {count(len(counts), 'item')}; "
        f"{format_bytes(n_bytes)}",
        "Regularization": f"{model.regularization_:.4g}",
    }
    most = _largest(counts)
    tables = [ranking("Most rated", ["item", "ratings"], model.items_[most], counts[most], ",")]
    if not implicit:
        best = _largest(model.item_biases_)
        best = best[model.item_biases_[best] > 0]
        biases = model.item_biases_[best].tolist()
        tables.append(ranking("Best rated", ["item", "bias"], model.items_[best], biases, "+.3g"))
    return Card(facts=facts, tables=tables)


def _largest(values: np.ndarray) -> np.ndarray:
    best = np.sort(np.argpartition(values, max(0, len(values) - N_ROWS))[-N_ROWS:])
    return best[np.argsort(-values[best].astype(float), kind="stable")]
