"""Find the columns that diagonal preconditioning cannot handle.

Two timestamps that differ by seconds leave a direction with a trillionth of the curvature of the
others. A first-order solver makes no visible progress along it, and looks converged. Such columns
show in a random projection of the rows, a sketch, which takes one pass.
"""

from __future__ import annotations

import functools

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dasktrain._blas import one_thread
from dasktrain.linear import subsets
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import CONSTANT_SPREAD, Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.solvers.problem import LEAST_SPREAD, Problem, Space
from dasktrain.linear.solvers.rotation import Group, Rotation
from dasktrain.runtime import Scope, tree_reduce
from dasktrain.sampling import Sampler

# Unit columns are nearly collinear if a unit combination of them is shorter than this.
_COLLINEAR_NORM = 1e-3
# Any combination is found among so many columns, and pairs among so many, the largest first.
_MAX_COMBINED_COLUMNS, _MAX_PAIRED_COLUMNS = 256, 2**14
_PAIR_SKETCH_ROWS, _SKETCH_COPIES = 8, 4
# The rows sketched: at least so many, with so many values of the rarest column.
_MIN_ROWS, _MIN_VALUES = 50_000, 200
_CANDIDATE = np.dtype(
    [("column", np.int32), *((name, float) for name in ("count", "squares", "centred_squares"))]
)


def find_rotation(scope: Scope, data: Data, problem: Problem) -> Rotation | None:
    """Return the change of basis that the data needs, if it needs one."""
    columns = data.columns
    mean, variance = columns.common_mean, columns.common_variance

    def get_centre(selected: np.ndarray) -> np.ndarray:
        centre, is_common = np.zeros(len(selected)), np.isin(selected, columns.common)
        centre[is_common] = mean[np.searchsorted(columns.common, selected[is_common])]
        return centre * problem.fit_intercept

    def sketch_columns(selected: np.ndarray, n_buckets: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sketch of some candidates, and the relative size of their rounding errors."""
        n_rows, rarest = data.shards.n_rows, selected["count"].min() / data.weight_sum
        size = int(max(_MIN_ROWS, _MIN_VALUES / max(rarest, 1e-300)))
        sampler = Sampler(n_rows, size, 0) if size < n_rows else None
        args = (selected["column"].copy(), get_centre(selected["column"]), n_buckets, sampler)
        sketch = tree_reduce(
            scope, _sketch_block, data.shards.parts, args=args, depth=problem.depth
        )
        norms = np.maximum(np.linalg.norm(sketch, axis=0), 1e-150)
        return sketch, CONSTANT_SPREAD * np.sqrt(selected["squares"]) / norms

    screened = data.partition.reduce(functools.partial(_screen_columns, problem))
    candidates = _select_largest(np.sort(np.concatenate(screened), order="column"))
    if np.array_equal(candidates["squares"], candidates["count"]):
        candidates = candidates[:0]  # indicators differ by whole rows, or not at all
    max_columns = min(_MAX_COMBINED_COLUMNS, data.shards.n_rows // 2)
    if len(candidates) > max_columns > 1:
        ordered = np.sort(candidates, order="column")
        paired = ordered["column"][_find_pairs(*sketch_columns(ordered, _PAIR_SKETCH_ROWS))]
        candidates = candidates[np.argsort(~np.isin(candidates["column"], paired), kind="stable")]
    candidates, groups = np.sort(candidates[:max_columns], order="column"), []
    if len(candidates) > 1:
        sketch, rounding = sketch_columns(candidates, 64 + 4 * len(candidates))
        with scope.meter.computing(), one_thread():
            for members in _find_groups(sketch, rounding):
                basis = np.linalg.svd(sketch[:, members], full_matrices=False).Vh.T
                groups.append(Group(candidates["column"][members], basis))

    # Solvers centre the model and not the rows, which loses the digits of a tiny spread.
    is_centred = (variance > 0) & (variance < (10 * LEAST_SPREAD * mean) ** 2)
    for group in groups:
        is_centred |= np.isin(columns.common, group.columns)
    # A mean that is small beside the spread may be an outlier's, and would shift all other values.
    is_centred &= (mean**2 > variance + (LEAST_SPREAD * mean) ** 2) & problem.fit_intercept
    if not (groups or is_centred.any()):
        return None
    return Rotation(groups, columns.common[is_centred], mean[is_centred])


def _screen_columns(problem: Problem, features: FeatureRange) -> list[np.ndarray]:
    """Return a range's largest columns beside which the penalty is weak, as ``_CANDIDATE`` records.

    Among the others, the penalty either gives a flat direction its curvature or holds it at zero.
    """
    baseline, penalty = problem.baseline, problem.penalty
    squares = Space(features, problem).squares[:-1]
    min_curvature = max(1e5 * penalty.l2, (1e3 * penalty.l1) ** 2 / (2 * baseline.value))
    rows = np.flatnonzero(squares > min_curvature / baseline.curvature)
    rows = rows[np.argsort(-squares[rows], kind="stable")[:_MAX_PAIRED_COLUMNS]]
    candidates = np.empty(len(rows), _CANDIDATE)
    candidates["column"], candidates["count"] = rows + features.start, features.count[rows]
    candidates["squares"] = features.sum_of_squares[rows]
    candidates["centred_squares"] = squares[rows]
    return [candidates]


def _select_largest(candidates: np.ndarray) -> np.ndarray:
    order = np.argsort(-candidates["centred_squares"], kind="stable")
    return candidates[order[:_MAX_PAIRED_COLUMNS]]


def _sketch_block(
    block: Block, columns: np.ndarray, centre: np.ndarray, n_buckets: int, sampler: Sampler | None
) -> np.ndarray:
    """Add each row, times Gaussian factors, to a few random buckets. Norms are kept on average."""
    rng, sketch = np.random.default_rng(block.first_row), np.zeros((n_buckets, len(columns)))
    for chunk in subsets.iterate_columns(subsets.sample_rows(block, sampler), columns, centre):
        factors = np.sqrt(chunk.weight / _SKETCH_COPIES).repeat(_SKETCH_COPIES)
        factors *= rng.normal(size=len(factors))
        buckets = rng.integers(n_buckets, size=len(factors))
        indptr = np.arange(len(chunk.X) + 1) * _SKETCH_COPIES
        projection = scipy.sparse.csc_array((factors, buckets, indptr), (n_buckets, len(chunk.X)))
        product = projection @ subsets.to_scipy(chunk.X)
        sketch[:, chunk.columns] += product.toarray() if scipy.sparse.issparse(product) else product
    return sketch


def _find_pairs(sketch: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Return the columns that are nearly, but not exactly, a multiple of another."""
    varying = np.flatnonzero(sketch.any(axis=0) & (rounding < 1))
    points = (sketch[:, varying] / np.linalg.norm(sketch[:, varying], axis=0)).T
    points *= np.sign(points.sum(axis=1, keepdims=True))
    distances, neighbours = KDTree(points).query(points, [2], distance_upper_bound=_COLLINEAR_NORM)
    is_near = np.isfinite(distances[:, 0]) & (distances[:, 0] > rounding[varying])
    return varying[np.union1d(np.flatnonzero(is_near), neighbours[is_near, 0])]


def _find_groups(sketch: np.ndarray, rounding: np.ndarray) -> list[np.ndarray]:
    """Return the sets of columns that share nearly singular directions.

    Exactly singular ones, as in a one-hot encoding, do not change the loss and need no remedy.
    """
    varying = np.flatnonzero(sketch.any(axis=0) & (rounding < 1))
    unit_columns = sketch[:, varying] / np.linalg.norm(sketch[:, varying], axis=0)
    _, values, vectors = np.linalg.svd(unit_columns, full_matrices=False)
    flat = vectors[(values < _COLLINEAR_NORM) & (values > np.abs(vectors) @ rounding[varying])]
    n_groups, labels = connected_components(np.abs(flat.T @ flat) > _COLLINEAR_NORM)
    groups = (varying[labels == label] for label in range(n_groups))
    return [group for group in groups if len(group) > 1]
