"""The default confidences and regularization for implicit feedback.

They follow the distinct pairs, so a log with a row for each play and a table of play counts give
the same model.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dasktrain.recommend.blocks import Block

_MIN_ALPHA, _MAX_ALPHA = 10.0, 100.0


def count_degrees(block: Block) -> np.ndarray:
    """Return the number of non-zero entries in each row."""
    zero_rows = np.searchsorted(block.indptr, np.flatnonzero(block.values == 0), "right") - 1
    return np.diff(block.indptr) - np.bincount(zero_rows, minlength=len(block.indptr) - 1)


class PairSums(NamedTuple):
    """Sums over the non-zero entries of one side's blocks, whose rows are users or items."""

    pair_count: int
    #: The sum of the squares of the rows' entry counts.
    degree_squares: float
    magnitude: float
    log_magnitude: float

    @classmethod
    def of(cls, block: Block) -> PairSums:
        degrees = count_degrees(block)
        magnitudes = np.abs(block.values[block.values != 0])
        return cls(
            len(magnitudes),
            float(np.square(degrees, dtype=float).sum()),
            float(magnitudes.sum(dtype=float)),
            float(np.log(magnitudes).sum(dtype=float)),
        )

    @property
    def typical_degree(self) -> float:
        """The mean, over the entries, of the entry count of their row."""
        return max(1.0, self.degree_squares / max(1, self.pair_count))


@dataclass(frozen=True)
class SaturatingConfidence:
    """Turns a pair's rating ``r`` into ``2 * alpha * r / (abs(r) + rating_scale)``, as BM25 does.

    With unbounded confidences, even logarithmic ones, the largest counts take factors of their own.
    """

    alpha: float
    rating_scale: float

    @classmethod
    def choose(cls, by_item: PairSums, n_users: int) -> SaturatingConfidence:
        """Give an item's ratings about the total confidence of its missing pairs, within bounds."""
        alpha = min(_MAX_ALPHA, max(_MIN_ALPHA, n_users / by_item.typical_degree))
        return cls(alpha, math.exp(by_item.log_magnitude / max(1, by_item.pair_count)))


def apply_confidence(block: Block, confidence: SaturatingConfidence) -> Block:
    values = block.values / (np.abs(block.values, dtype=float) + confidence.rating_scale)
    values *= 2 * confidence.alpha
    return replace(block, values=values.astype(np.float32))


def compute_popularity_biases(item_degrees: np.ndarray, n_users: int, alpha: float) -> np.ndarray:
    """Return what to add to each item's scores where histories are too short to rank by factors.

    With two or three items for each user, the factors estimate even popularity from chance
    co-occurrences, and rank worse than a count. The bias is the score that would minimise the loss
    with no factors. It has full weight up to 3 items for each user, and none from 8.
    """
    weight = np.clip((8 - item_degrees.sum() / n_users) / 5, 0, 1)
    biases = weight * (1 + alpha) * item_degrees / (alpha * item_degrees + n_users)
    return biases.astype(np.float32)


def choose_regularization(by_item: PairSums, n_users: int) -> float:
    """Return the default regularization for a mean confidence of 1.

    An item with ``d`` ratings has a singular value of about ``sqrt(d)`` by itself. A factor spent
    on it predicts only the ratings that it has seen, and takes the item out of the factor that
    stands for popularity, so the regularization must be large enough to remove such factors. Long
    histories determine the users' factors well, and need less.
    """
    item_degree, user_degree = by_item.typical_degree, max(1.0, by_item.pair_count / n_users)
    return min(0.92 * math.sqrt(item_degree), max(9.0, 1.7 * math.sqrt(item_degree / user_degree)))
