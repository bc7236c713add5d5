"""Keep a few huge weights or targets from setting the scale for all the other rows.

Histograms are fixed-point sums whose unit follows the largest term, and the limits on hessians are
relative to a row's weight. Both are therefore measured against the bulk of the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dasktrain.boosting.histograms import count_wide_bits
from dasktrain.boosting.objectives import Logistic, Objective, Poisson, Softmax

if TYPE_CHECKING:
    from dasktrain.boosting.data import Targets

# A mean this many times the bulk's maximum is dominated by outliers.
_DOMINATED_RATIO = 16
# The bits of resolution that a row of the bulk keeps in a histogram.
_BULK_BITS = 12


def find_bulk_max(values: np.ndarray, default: float) -> float:
    """Return the 99th percentile of the positive ``values``, or ``default`` if there are none."""
    positive = values[values > 0]
    return float(np.quantile(positive, 0.99, method="lower")) if len(positive) else default


@dataclass(frozen=True)
class WeightCompression:
    """Multiplies the weights above ``threshold`` by ``factor``, down to ``threshold`` at least.

    It applies only where the largest weight would round the bulk's gradients to zero. The heaviest
    rows keep their ratios to each other, and still outweigh the rest of their leaves.
    """

    threshold: float = math.inf
    factor: float = 1.0

    @classmethod
    def for_range(cls, bulk_max: float, max_weight: float, n_rows: int) -> WeightCompression:
        max_ratio = 2.0 ** (count_wide_bits(n_rows) - _BULK_BITS)
        if max_weight <= max_ratio * bulk_max:
            return cls()
        return cls(math.sqrt(max_ratio) * bulk_max, max_ratio * bulk_max / max_weight)

    def __call__(self, weight: np.ndarray) -> np.ndarray:
        if self.factor == 1:
            return weight
        return np.minimum(weight, np.maximum(self.threshold, weight * self.factor))


@dataclass(frozen=True)
class HessianScale:
    """The units of the limits on hessians, and whether histograms need ``wide`` hessians.

    ``row`` is the unit of the regularization of categories, and ``leaf`` that of
    ``min_child_weight``. Without outliers, both are the mean weight of a row, times the mean count
    for the Poisson loss.
    """

    row: float
    leaf: float
    wide: bool

    @classmethod
    def of(
        cls, targets: Targets, objective: Objective, class_weight: np.ndarray | None
    ) -> HessianScale:
        weight_sum, sample_weight = targets.weight_sum, targets.sample_weight
        if class_weight is not None:
            weight_sum = math.fsum(class_weight * targets.sums)
            sample_weight = sample_weight * class_weight[targets.sample]
        mean_weight = weight_sum / targets.n_rows
        classifies = isinstance(objective, Logistic | Softmax)
        groups = [sample_weight]
        if classifies:
            groups = [sample_weight[targets.sample == code] for code in range(len(targets.sums))]
        bulk_weight = min(find_bulk_max(group, math.inf) for group in groups)
        row = leaf = _choose_scale(mean_weight, bulk_weight)
        if classifies:  # a dominant row moves the baseline to its class, which shrinks all hessians
            leaf *= _choose_scale(mean_weight, find_bulk_max(sample_weight, math.inf)) / mean_weight
        count, hessian_range = 1.0, targets.max_weight
        hessian_range /= find_bulk_max(targets.sample_weight, targets.max_weight)
        if isinstance(objective, Poisson):
            bulk_count = find_bulk_max(targets.sample, math.inf)
            count = _choose_scale(math.exp(objective.baseline[0]), bulk_count)
            hessian_range *= max(1.0, targets.high / bulk_count)
        return cls(row * count, leaf * count, hessian_range > 2**_BULK_BITS)


def _choose_scale(mean: float, bulk_max: float) -> float:
    """Return ``mean`` or, if outliers dominate it, ``bulk_max``."""
    return bulk_max if mean > _DOMINATED_RATIO * bulk_max else mean
