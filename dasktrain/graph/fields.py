"""Check chunks of edges. This runs on the workers.

Each result is a copy: a graph may read it again long after, when the user's array has changed.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from dasktrain.inputs.chunks import as_dense, as_numbers
from dasktrain.inputs.ids import Ids


def as_vertex_ids(name: str, chunk: Any) -> Ids:
    column = chunk.iloc[:, 0] if isinstance(chunk, pd.DataFrame) else chunk
    return Ids.of(
        column if isinstance(column, pd.Series) else as_dense(column, name).ravel(), name
    ).copy()


def as_weights(chunk: Any) -> np.ndarray:
    return as_numbers(chunk, "weight").copy()


def get_min_weight(weights: np.ndarray) -> float:
    return float(weights.min(initial=np.inf))
