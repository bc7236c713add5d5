"""What a notebook shows of boosted trees."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from dask.utils import format_bytes

from dasktrain.report.card import N_ROWS, Card, listing, ranking
from dasktrain.report.summary import count

if TYPE_CHECKING:
    from dasktrain.boosting.model import TreeModel


def card(model: TreeModel) -> Card:
    forest = model._forest()
    nodes, splits = forest.nodes, forest.splits()
    # Unlike feature_importances_, this is no wider than the columns that the trees use.
    used, codes = np.unique(splits["feature"], return_inverse=True)
    shares = np.bincount(codes, splits["gain"]) / (splits["gain"].sum() or 1)
    facts = {"Classes": listing(model.classes_)} if hasattr(model, "classes_") else {}
    facts["Trees"] = (
        f"{len(forest.roots) - 1:,}, with {len(nodes) - len(splits):,} leaves in all; "
        f"{format_bytes(nodes.nbytes)}"
    )
    facts["Columns"] = (
        f"{model.n_features_in_:,}, of which {len(model.categories_):,} categorical; "
        f"{count(len(splits), 'split')} on {len(used):,} of them"
    )
    facts["Loss"] = model._loss
    if len(losses := vars(model).get("validation_losses_", ())):
        facts["Loss"] += f"; at best {np.min(losses):.5g} on the validation rows"
    best = np.argsort(-shares, kind="stable")[:N_ROWS]
    names, values = model._column_names(used[best]), shares[best].tolist()
    table = ranking("Most important columns", ["column", "share of gain"], names, values, ".1%")
    return Card(facts=facts, tables=[table] if len(best) else [])
