"""What a notebook shows of the encoders and the other transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from dask.utils import format_bytes

from dasktrain.features.recipe import ROLES
from dasktrain.report.card import Card, Table, label, listing
from dasktrain.report.summary import count

if TYPE_CHECKING:
    from dasktrain.features.encoder_base import Encoder
    from dasktrain.features.hasher import FeatureHasher
    from dasktrain.features.tfidf import TfidfTransformer

# Enough for a click log's categories.
_N_COLUMNS = 30


def encoder_card(model: Encoder) -> Card:
    n_bytes = sum(table.nbytes for table in [*model.keys_, *model.encodings_])
    facts = {
        "Encodes": f"{len(model.columns_):,} of {count(model.n_features_in_, 'column')}",
        "Categories": f"{sum(map(len, model.keys_)):,}; {format_bytes(n_bytes)}",
    }
    if (classes := vars(model).get("classes_")) is not None:
        facts["Classes"] = listing(classes)
    facts["An unseen one gets"] = listing([f"{value:.4g}" for value in model._default()])
    rows = [
        [label(name), f"{len(values):,}", *_extremes(values)]
        for name, values in zip(model.columns_[:_N_COLUMNS], model.encodings_, strict=False)
    ]
    title = f"The first {_N_COLUMNS} columns" * (len(model.columns_) > _N_COLUMNS)
    header = ["column", "categories", "least encoding", "greatest"]
    return Card(facts=facts, tables=[Table(title, header, rows)])


def hasher_card(model: FeatureHasher) -> Card:
    facts = {"Hashes into": count(model._recipe["n_features"], "column")}
    for role, heading in zip(ROLES, ("Numbers", "Categories", "Counts", "Text"), strict=True):
        if names := [name or "(no name)" for name, own in model.roles_.items() if own == role]:
            facts[heading] = listing(names, _N_COLUMNS)
    if crosses := model._recipe["crosses"]:
        facts["Crosses"] = listing([" * ".join(names) for names in crosses])
    return Card(facts=facts)


def tfidf_card(model: TfidfTransformer) -> Card:
    facts = {"Columns": f"{model.n_features_in_:,}"}
    if hasattr(model, "idf_"):
        facts["Weights"] = "from {} to {}".format(*_extremes(model.idf_))
    return Card(facts=facts)


def _extremes(values: np.ndarray) -> list[str]:
    if not values.size:
        return ["", ""]
    return [f"{v:,.0f}" if abs(v) >= 1000 else f"{v:.4g}" for v in (values.min(), values.max())]
