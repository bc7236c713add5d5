"""Random numbers addressed by a key, so that any task can draw any of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain._jit import helper


@helper
def mix(key: Any, counter: Any) -> Any:
    """Return output number ``counter`` of the SplitMix64 stream that starts at ``key``."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def uniform(key: Any, counter: Any) -> float:
    """Return the same output as a number strictly between 0 and 1."""
    return (np.int64(mix(key, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


def draw_seed(random_state: Any) -> int:
    """Turn scikit-learn's ``random_state`` (None, an integer or a generator) into one seed."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**63, dtype=np.int64))
    return int(np.random.default_rng(random_state).integers(2**63))
