"""The classes of some labels, and their weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from dasktrain.inputs.chunks import merge_labels


def find_classes(found: list[np.ndarray]) -> np.ndarray:
    """Return the classes to train on, given the distinct labels of each chunk."""
    if len(classes := merge_labels(found)) < 2:
        raise ValueError(
            f"y has only one class, {classes[0].item()!r}, and a classifier needs at least 2."
        )
    return classes


def count_outputs(classes: np.ndarray | None) -> int:
    return 1 if classes is None or len(classes) == 2 else len(classes)


def require_weight(total: float, by_class: np.ndarray | None) -> None:
    if total == 0:
        raise ValueError("Every sample_weight is zero; at least one must be non-zero.")
    if by_class is not None and np.count_nonzero(by_class) < 2:
        raise ValueError("Only one class has rows with a non-zero sample_weight; 2 are needed.")


def resolve_class_weight(class_weight: Any, classes: Any, sums: np.ndarray) -> np.ndarray:
    """Return the weight of each class, from None, "balanced" or a dict by label."""
    if class_weight is None:
        return np.ones(len(classes))
    if class_weight == "balanced":
        present = np.where(sums > 0, sums, np.inf)
        return sums.sum() / (len(classes) * present)
    labels = classes.tolist()
    # A fold may lack a class that has a weight. A label is misspelt only if a class has none.
    unknown = [label for label in class_weight if label not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(
            f"class_weight has {unknown}, which are not among the classes {labels[:20]}."
        )
    weights = np.array([class_weight.get(label, 1.0) for label in labels], float)
    if not (weights * sums).any():
        raise ValueError("class_weight leaves no row with a non-zero weight.")
    return weights
