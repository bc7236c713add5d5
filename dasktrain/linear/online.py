"""SGD's model, and all that lets a later call go on training it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.linear.data import CONSTANT_SPREAD
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.updates import AdaGrad, Rule
from dasktrain.sums import spread_rows

_ONLY_ROW = np.zeros(1, np.int32)
_NO_COLUMNS = np.zeros(0, np.int32)
_UNIT_SCALE = np.ones(1)
# Columns are centred for good. On the evidence of fewer rows, only those with a large offset are.
_ROWS_TO_CENTRE = 20
# The scale of a column that has not varied yet. If it is centred, its weight stays zero.
_MIN_SCALE = 1e-30


@dataclass(frozen=True)
class Limits:
    """The ranges of the weights of some ``rows``, and of a batch's gradient, for each output."""

    rows: np.ndarray
    min_weight: np.ndarray
    max_weight: np.ndarray
    min_gradient: np.ndarray
    max_gradient: np.ndarray

    def include(self, weights: np.ndarray) -> Limits:
        """Widen the ranges to hold the ``weights`` that earlier calls learnt for ``rows``."""
        return replace(
            self,
            min_weight=np.where(weights < 0, np.minimum(self.min_weight, weights), self.min_weight),
            max_weight=np.where(weights > 0, np.maximum(self.max_weight, weights), self.max_weight),
        )


@dataclass
class Online(Sized):
    """A model in the compact space of columns. Every field is an array, so it can be stored.

    The raw prediction is ``w . (x - centre) + b``, where only the ``centred`` columns have a
    centre, and ``b`` is ``offset`` plus what the rule has learnt. The models of feature ranges
    add up to that. ``columns``, the user's column indices, is empty during a fit.
    """

    columns: np.ndarray
    scale: np.ndarray
    centred: np.ndarray
    centre: np.ndarray
    table: np.ndarray
    clock: np.ndarray
    offset: np.ndarray
    intercept_table: np.ndarray
    intercept_clock: np.ndarray

    @classmethod
    def start(cls, features: FeatureRange, offset: np.ndarray, n_rows: int, centre: bool) -> Online:
        """Return a model whose weights are zero, and whose intercept is ``offset``."""
        chosen = (_has_large_offset(features, n_rows) | (n_rows >= _ROWS_TO_CENTRE)) & centre
        centred, means = features.common[chosen], features.common_mean[chosen]
        return cls(
            _NO_COLUMNS,
            _compute_scales(features, centred, means),
            centred,
            means,
            np.zeros((features.size, len(offset), 2)),
            np.zeros(4),
            offset * features.has_intercept,
            np.zeros((1, len(offset), 2)),
            np.zeros(4),
        )

    @classmethod
    def concatenate(cls, parts: list[Online]) -> Online:
        """Join the models of consecutive feature ranges."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *(len(part.scale) for part in parts[:-1])]).tolist()
        return cls(
            _NO_COLUMNS,
            np.concatenate([part.scale for part in parts]),
            np.concatenate([p.centred + start for p, start in zip(parts, starts, strict=True)]),
            np.concatenate([part.centre for part in parts]),
            np.concatenate([part.table for part in parts]),
            parts[0].clock.copy(),
            np.sum([part.offset for part in parts], axis=0),
            np.sum([part.intercept_table for part in parts], axis=0),
            np.sum([part.intercept_clock for part in parts], axis=0),
        )

    def select_range(self, rows: slice, has_intercept: bool) -> Online:
        """Return the model of some ``rows``. It shares ``scale`` and ``table`` with this one."""
        centred = slice(*np.searchsorted(self.centred, [rows.start, rows.stop]))
        return Online(
            _NO_COLUMNS,
            self.scale[rows],
            self.centred[centred] - rows.start,
            self.centre[centred],
            self.table[rows],
            self.clock.copy(),
            self.offset * has_intercept,
            self.intercept_table * has_intercept,
            self.intercept_clock * has_intercept,
        )

    def copy(self) -> Online:
        """Copy the arrays that the methods modify in place."""
        names = ("table", "clock", "intercept_table", "intercept_clock")
        return replace(self, **{name: getattr(self, name).copy() for name in names})

    def check(self, n_features: int, n_outputs: int) -> None:
        """Raise ``ValueError`` unless the arrays, read from a file, fit together."""
        n_rows = len(self.columns)
        shapes = [
            (n_rows,),
            (n_rows,),
            self.centre.shape,
            (len(self.centred),),
            (n_rows, n_outputs, 2),
        ]
        shapes += [(4,), (n_outputs,), (1, n_outputs, 2), (4,)]
        if [array.shape for array in vars(self).values()] != shapes:
            raise ValueError("its optimiser's arrays have the wrong shapes")
        for rows, size in ((self.columns, n_features), (self.centred, n_rows)):
            if rows.dtype != np.int32 or (np.diff(rows, prepend=-1, append=size) <= 0).any():
                raise ValueError("its optimiser's column numbers are out of order")

    def widen(self, members: IndexSet, features: FeatureRange, n_rows: int, centre: bool) -> Online:
        """Return a copy for ``members``, which include its columns. ``restore`` must follow."""
        rows, size = members.locate(self.columns), members.count
        is_new = ~np.isin(features.common, rows)
        added = _has_large_offset(features, n_rows) & is_new & centre
        centred = np.append(rows[self.centred], features.common[added])
        order = np.argsort(centred)
        centred, means = centred[order], np.append(self.centre, features.common_mean[added])[order]
        scale = _compute_scales(features, centred, means)
        scale[rows] = np.maximum(scale[rows], self.scale)
        table = spread_rows(self.table.reshape(len(rows), 2 * len(self.offset)), rows, size)
        return Online(
            _NO_COLUMNS,
            scale,
            centred,
            means,
            table.reshape(size, len(self.offset), 2),
            self.clock.copy(),
            self.offset,
            self.intercept_table.copy(),
            self.intercept_clock.copy(),
        )

    def restore(self, rules: Rules, weights: np.ndarray, intercept: np.ndarray) -> None:
        """Make the model read as ``weights`` and ``intercept``."""
        rules.weights.write(self.table, self.scale, self.clock, weights)
        self.offset = self.offset + intercept - self.read(rules, self.centred, np.float64)[1]

    def slow_down(self, rules: Rules, factor: float) -> None:
        """Divide AdaGrad's steps by ``factor`` from now on, leaving the weights as they are."""
        if isinstance(rules.weights, AdaGrad) and isinstance(rules.intercept, AdaGrad):
            rules.weights.slow_down(self.table, self.scale, self.clock, factor)
            rules.intercept.slow_down(
                self.intercept_table, _UNIT_SCALE, self.intercept_clock, factor
            )

    def read(self, rules: Rules, rows: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights at ``rows``, and the intercept for uncentred columns."""
        weights = rules.weights.read(self.table, self.scale, self.clock, rows, dtype)
        centred = rules.weights.read(self.table, self.scale, self.clock, self.centred, dtype)
        return weights, self.offset + self._read_intercept(rules)[0] - self.centre @ centred

    def read_all(self, rules: Rules, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.read(rules, np.arange(len(self.table), dtype=np.int32), dtype)

    def clip_weights(self, rules: Rules) -> None:
        """Move the weights that have left the ranges of ``rules.limits`` back into them."""
        if limits := rules.limits:
            weights = rules.weights.read(self.table, self.scale, self.clock, limits.rows, float)
            clipped = weights.clip(limits.min_weight, limits.max_weight)
            table = self.table[limits.rows]
            rules.weights.write(table, self.scale[limits.rows], self.clock, clipped)
            self.table[limits.rows] = table

    def _read_intercept(self, rules: Rules) -> np.ndarray:
        args = (self.intercept_table, _UNIT_SCALE, self.intercept_clock, _ONLY_ROW)
        return rules.intercept.read(*args, np.float64)

    def with_centred(self, columns: IndexSet) -> IndexSet:
        """Add the centred columns to a batch's: once centred, they are non-zero in every row."""
        if (columns.locate(self.centred) >= 0).all():
            return columns
        return IndexSet.union([columns, IndexSet.from_sorted(self.centred, columns.size)])

    def update(
        self,
        rules: Rules,
        rows: np.ndarray,
        weights: np.ndarray,
        gradient: np.ndarray,
        intercept_gradient: np.ndarray,
        batch_size: int,
    ) -> None:
        """Take a step from the ``weights`` at ``rows``. This may modify their ``gradient``."""
        if (len(self.centred) or rules.limits) and not gradient.flags.writeable:
            gradient = gradient.copy()
        if len(self.centred):
            indices = np.searchsorted(rows, self.centred)
            gradient[indices] -= np.outer(self.centre, intercept_gradient)
            gradient[indices[self.scale[self.centred] <= _MIN_SCALE]] = 0  # only rounding is left
        if (limits := rules.limits) and len(rows):
            indices = np.searchsorted(rows, limits.rows).clip(max=len(rows) - 1)
            indices = indices[used := rows[indices] == limits.rows]
            ends = limits.min_gradient[used], limits.max_gradient[used]
            gradient[indices] = gradient[indices].clip(*ends)
        rules.weights.update(
            self.table, self.scale, self.clock, rows, weights, gradient, batch_size
        )
        self.clip_weights(rules)
        if rules.fit_intercept:
            rules.intercept.update(
                self.intercept_table,
                _UNIT_SCALE,
                self.intercept_clock,
                _ONLY_ROW,
                self._read_intercept(rules),
                intercept_gradient[None],
                batch_size,
            )


@dataclass(frozen=True)
class Rules:
    """The update rule, and the same without the penalty for the intercept."""

    weights: Rule
    intercept: Rule
    fit_intercept: bool
    limits: Limits | None = None

    def select_range(self, features: FeatureRange) -> Rules:
        """Return the rules for updating the model of a feature range."""
        if limits := self.limits:
            rows, *ends = (v[features.find_slice(limits.rows)] for v in vars(limits).values())
            limits = Limits(rows - features.start, *ends)
        fit_intercept = self.fit_intercept and features.has_intercept
        return replace(self, fit_intercept=fit_intercept, limits=limits)


def _has_large_offset(features: FeatureRange, n_rows: int) -> np.ndarray:
    """Say which common columns are like a timestamp. For one row, only its magnitude can tell."""
    mean, variance = features.common_mean, features.common_variance
    return (variance < 1e-4 * mean**2) & ((np.abs(mean) > 1e4) | ((variance > 0) & (n_rows > 4)))


def _compute_scales(features: FeatureRange, centred: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return how far from its centre, or from zero, each column typically lies when it does."""
    scale = np.maximum(features.count, np.finfo(features.count.dtype).tiny)
    np.sqrt(np.divide(features.sum_of_squares, scale, out=scale), out=scale)
    scale[centred] = np.maximum(scale[centred], np.abs(centre))  # zeros lie a whole centre away
    full = np.flatnonzero(features.common_has_no_zeros)
    rows, indices, full_indices = np.intersect1d(
        centred, features.common[full], return_indices=True
    )
    shift = features.common_mean[full[full_indices]] - centre[indices]
    spread = np.sqrt(features.common_variance[full[full_indices]] + shift**2)
    scale[rows] = spread * (spread > CONSTANT_SPREAD * np.abs(centre[indices]))
    return np.maximum(scale, _MIN_SCALE, out=scale)
