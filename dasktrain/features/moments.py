"""The mean and the spread of a table's columns of numbers, for ``FeatureHasher``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dasktrain.inputs.conversion import convert_to_numbers, require_no_infinity
from dasktrain.inputs.inference import map_partitions


class Moments(NamedTuple):
    """``count`` values that are not missing, and the sum of their squared deviations."""

    count_present: int
    count_missing: int
    mean: float
    squared_deviations: float

    def get_fill_value(self) -> float:
        """Return what stands for a missing value, beside its indicator feature.

        A column that is either one constant or missing is a flag, and stays as sparse as it is.
        """
        return 0.0 if self.count_missing and not self.squared_deviations else self.mean

    def get_scale(self) -> float:
        """Return the standard deviation or, for a constant column, its magnitude."""
        variance = self.squared_deviations / max(1, self.count_present)
        return math.sqrt(variance) or abs(self.mean) or 1.0


def compute_moments(frame: Any, labels: list[Any]) -> list[Moments]:
    """Read the columns ``labels`` of a pandas or Dask DataFrame once."""
    partials = map_partitions(_summarize_partition, frame, labels) if labels else []
    return [_combine_moments(parts) for parts in zip(*partials, strict=True)]


def _summarize_partition(frame: pd.DataFrame) -> list[Moments]:
    partials = []
    for label, column in frame.items():
        values = require_no_infinity(convert_to_numbers(column), label)
        present = values[~np.isnan(values)]
        # Measured from the first value, so that a constant column has exactly no deviation.
        mean = float(present[0] + (present - present[0]).mean()) if len(present) else 0.0
        squares = float(np.square(present - mean).sum())
        partials.append(Moments(len(present), len(values) - len(present), mean, squares))
    return partials


def _combine_moments(parts: Sequence[Moments]) -> Moments:
    count = sum(part.count_present for part in parts)
    origin = next((part.mean for part in parts if part.count_present), 0.0)
    mean = origin + math.fsum(p.count_present * (p.mean - origin) for p in parts) / max(1, count)
    squares = math.fsum(
        p.squared_deviations + p.count_present * (p.mean - mean) ** 2 for p in parts
    )
    return Moments(count, sum(part.count_missing for part in parts), mean, squares)
