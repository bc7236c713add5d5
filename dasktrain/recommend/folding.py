"""Fit some users to items that stay as they are."""

from __future__ import annotations

import numpy as np

from dasktrain._lanes import padded
from dasktrain.inputs import ids
from dasktrain.inputs.pairs import Pairs
from dasktrain.recommend import blocks
from dasktrain.recommend.confidence import SaturatingConfidence, apply_confidence
from dasktrain.recommend.data import require_confidence
from dasktrain.recommend.serving import Scorer
from dasktrain.recommend.solving import Factors, Problem, solve


def fold_in(
    model: Scorer,
    pairs: Pairs,
    ratings: np.ndarray,
    implicit: bool,
    unit: float,
    penalty: float,
    bias_penalty: float,
    confidence: SaturatingConfidence | None,
) -> tuple[np.ndarray, Factors]:
    """Return all the users' ids and factors, with those of ``pairs`` fitted to their ratings."""
    columns = pairs.items.find(model.item_ids, "item")
    if not (known := (columns >= 0) & ((ratings != 0) | (not implicit))).any():
        raise ValueError("None of the items rated is in the model, so nothing can be learned.")
    if implicit and confidence is None:
        require_confidence(1 / unit, np.abs(ratings).max())
    users = pairs.users[known]
    fresh, rows = users.factorize()
    ids.require_one_kind([ids.is_text(model.user_ids), users.is_text()], "user")
    entries = blocks.make_entries(rows, columns[known], (ratings[known] - model.mean) / unit)
    block = blocks.build([entries], range(len(fresh)), len(model.item_ids), implicit)
    if confidence is not None:
        block = apply_confidence(block, confidence)

    n_factors, scale = len(model.typical), np.float32(1 if implicit else unit)
    padding = ((0, 0), (0, padded(n_factors) - n_factors))
    items = Factors(
        np.pad(model.items.table[block.used], padding) / scale**0.5,
        model.items.biases[block.used] / scale,
    )
    gram = np.pad(model.items.gram(), padding[1]) if implicit else None
    problem = Problem(n_factors, implicit, penalty, bias_penalty, 2 * n_factors)
    found = Factors.random(range(len(fresh)), n_factors, 0.0, 0)
    for _ in range(2):  # the second run mends the first one's rounding
        found, _ = solve(block, found, items, gram, problem)
    if not np.isfinite(found.table).all():
        raise ValueError("These ratings are too large beside those that the model was fitted on.")
    return _merge(
        model, fresh, Factors(found.table[:, :n_factors] * scale**0.5, found.biases * scale)
    )


def _merge(model: Scorer, fresh: np.ndarray, found: Factors) -> tuple[np.ndarray, Factors]:
    """The model's arrays are not written to: lazy results and copies of it may share them."""
    known = model.user_ids
    if known.dtype != fresh.dtype:
        known, fresh = known.astype(object), fresh.astype(object)
    fresh = fresh[order := np.argsort(fresh)]
    at = np.searchsorted(known, fresh)
    new = known[at.clip(max=len(known) - 1)] != fresh
    merged = np.insert(known, at[new], fresh[new])
    table, biases = (np.insert(own, at[new], 0, axis=0) for own in vars(model.users).values())
    rows = np.searchsorted(merged, fresh)
    table[rows], biases[rows] = found.table[order], found.biases[order]
    return merged, Factors(table, biases)
