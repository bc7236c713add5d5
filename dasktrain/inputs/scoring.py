"""The workers' half of the metrics: checked predictions, and their partial sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import kl_div

from dasktrain._sizeof import Sized
from dasktrain.inputs.chunks import as_numbers, encode_labels


@dataclass(frozen=True)
class Pairs(Sized):
    """A shard of true values beside their predictions."""

    truth: np.ndarray
    prediction: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, _: int, values: dict[str, Any], truth: str, prediction: str) -> Pairs:
        weight = values.get("sample_weight", np.ones(len(values[truth])))
        return cls(values[truth], values[prediction], weight)


@dataclass(frozen=True)
class Ranks(Sized):
    """Distinct scores, increasing, with the weight of each class at each."""

    score: np.ndarray
    positive: np.ndarray
    negative: np.ndarray


def _as_table(chunk: Any, name: str) -> np.ndarray:
    values = as_numbers(chunk, name, table=True)
    if values.ndim > 2:
        raise ValueError(f"{name} must have 1 or 2 dimensions, but has {values.ndim}.")
    return values[:, None] if values.ndim == 1 else values


def as_probabilities(chunk: Any) -> np.ndarray:
    table = _as_table(chunk, "y_proba")
    if table.size and not 0 <= table.min() <= table.max() <= 1:
        raise ValueError(
            f"y_proba must hold probabilities, but runs from {table.min():g} to {table.max():g}."
        )
    if table.shape[1] > 1 and not np.allclose(table.sum(axis=1), 1, atol=1e-3):
        raise ValueError("y_proba must hold probabilities, but has rows that do not sum to 1.")
    return table


def as_scores(chunk: Any) -> np.ndarray:
    table = _as_table(chunk, "y_score")
    if table.shape[1] > 2:
        raise ValueError(f"The AUC needs 2 classes, but y_score has {table.shape[1]} columns.")
    # Only a DataFrame's column names can say that the greater label's scores come first.
    return np.ascontiguousarray(table if hasattr(chunk, "columns") else table[:, -1:])


def width(table: np.ndarray) -> int:
    return table.shape[1]


def count_right(pairs: Pairs) -> tuple[float, float]:
    return pairs.weight[pairs.truth == pairs.prediction].sum(), pairs.weight.sum()


def sum_log_loss(pairs: Pairs, classes: np.ndarray, columns: np.ndarray) -> tuple[float, float]:
    """``columns`` has the index of the column for each of the sorted ``classes``."""
    codes, table = encode_labels(pairs.truth, classes, "y_true"), pairs.prediction
    if width(table) == 1:
        table = np.hstack([1 - table, table])
    eps = np.finfo(np.float64).eps
    losses = -np.log(table[np.arange(len(codes)), columns[codes]].clip(eps, 1 - eps))
    return (pairs.weight * losses).sum(), pairs.weight.sum()


def sum_errors(pairs: Pairs) -> tuple[float, float, float]:
    """Return the weighted sums of the squared residuals, of the true values, and of 1."""
    errors = (pairs.weight * (pairs.prediction - pairs.truth) ** 2).sum()
    return errors, (pairs.weight * pairs.truth).sum(), pairs.weight.sum()


def sum_spread(pairs: Pairs, mean: float) -> float:
    return (pairs.weight * (pairs.truth - mean) ** 2).sum()


def sum_deviance(pairs: Pairs, constant: float | None = None) -> tuple[float, float, float]:
    """As ``sum_errors``, for half the Poisson deviance of the predictions or of a ``constant``."""
    terms = kl_div(pairs.truth, pairs.prediction if constant is None else constant)
    deviance = (pairs.weight * np.where(pairs.weight > 0, terms, 0)).sum()
    return deviance, (pairs.weight * pairs.truth).sum(), pairs.weight.sum()


def rank(pairs: Pairs, positive_label: Any, column: int) -> Ranks:
    positive = pairs.weight * (pairs.truth == positive_label)
    return merge_ranks([Ranks(pairs.prediction[:, column], positive, pairs.weight - positive)])


def merge_ranks(parts: Sequence[Ranks]) -> Ranks:
    score, positive, negative = map(
        np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)
    )
    distinct, at = np.unique(score, return_inverse=True)
    return Ranks(distinct, np.bincount(at, positive), np.bincount(at, negative))


def sample(ranks: Ranks, every: int) -> np.ndarray:
    return ranks.score[::every].copy()


def between(ranks: Ranks, low: float, high: float) -> Ranks:
    span = slice(*np.searchsorted(ranks.score, [low, high]))
    return Ranks(ranks.score[span], ranks.positive[span], ranks.negative[span])
