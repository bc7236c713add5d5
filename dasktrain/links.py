"""From raw predictions, with a column for each output, to what users ask for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import expit


def scores(raw: np.ndarray) -> np.ndarray:
    return raw[:, 0] if raw.shape[1] == 1 else raw


def means(raw: np.ndarray) -> np.ndarray:
    return np.exp(raw[:, 0])


def best_class(raw: np.ndarray) -> np.ndarray:
    return (raw[:, 0] > 0).astype(np.intp) if raw.shape[1] == 1 else raw.argmax(axis=1)


def softmax_probabilities(raw: np.ndarray) -> np.ndarray:
    if raw.shape[1] == 1:
        return expit(raw * (-1.0, 1.0))
    odds = np.exp(raw - raw.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def one_vs_rest_probabilities(raw: np.ndarray) -> np.ndarray:
    # Each output's own probability, scaled to sum to 1; in logarithms, as all may underflow.
    return softmax_probabilities(raw if raw.shape[1] == 1 else -np.logaddexp(0, -raw))


def logarithms(probabilities: Callable[[np.ndarray], np.ndarray], raw: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities(raw))
