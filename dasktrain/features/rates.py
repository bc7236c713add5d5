"""From tallies to smoothed means: of all the rows, and of those that a training row may see."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dasktrain.features import keys
from dasktrain.features.tables import Table, sum_by_category
from dasktrain.features.tallies import Tally, Target


@dataclass(frozen=True)
class Smoother:
    """``overall`` tallies all the rows by group. A ``smooth`` of None is empirical Bayes."""

    overall: Tally
    target: Target
    smooth: float | None
    in_order: bool

    def prior(self) -> np.ndarray:
        """Return the mean of each output."""
        return (
            self._moments(self.overall.sums.sum(axis=1, keepdims=True))[0][:, 0]
            + self.target.origin
        )

    def group_priors(self, n_groups: int) -> np.ndarray:
        """Return, for each group, the means of the rows that it may see; NaN if there are none."""
        return (self._moments(self._seen_overall(n_groups))[0] + self.target.origin).T

    def finish(self, min_frequency: int, apart: bool, tally: Tally) -> tuple[Table, ...]:
        """Return each category's means and, if ``apart``, the table for the training rows."""
        categories, sums = sum_by_category(tally, min_frequency)
        table = categories, self._smoothed(sums.T, self.overall.sums.sum(axis=1, keepdims=True))
        return (table, self.of_others(tally, min_frequency)) if apart else (table,)

    def of_others(self, tally: Tally, least: int) -> tuple[np.ndarray, np.ndarray]:
        """Return keys for pairs of category and group, and the means of the rows that they may see.

        Pairs that see under ``least`` rows are left out.
        """
        sums = self._seen(tally)
        kept = np.flatnonzero(sums[0] >= least)
        groups = tally.groups[kept]
        overall = self._seen_overall(int(self.overall.groups.max()) + 1)[:, groups]
        return keys.pair(tally.keys[kept], groups), self._smoothed(sums[:, kept], overall)

    def _seen(self, tally: Tally) -> np.ndarray:
        """Sum, for each entry, its category's entries in the other folds or the earlier periods."""
        categories = pd.factorize(tally.keys)[0]
        if not self.in_order:
            return np.array([np.bincount(categories, own)[categories] - own for own in tally.sums])
        order = np.argsort(tally.groups, kind="stable")
        table = pd.DataFrame(tally.sums.T[order], order).groupby(categories[order], sort=False)
        earlier = table.cumsum().groupby(categories[order], sort=False).shift(fill_value=0)
        return earlier.sort_index().to_numpy().T

    def _seen_overall(self, n_groups: int) -> np.ndarray:
        sums = np.zeros((len(self.overall.sums), n_groups))
        sums[:, self.overall.groups] = self._seen(self.overall)
        return sums

    def _moments(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore", divide="ignore"):
            means = np.where(sums[0] > 0, sums[1:] / sums[0], np.nan)
        if self.target.classes is None:
            return means[:1], np.maximum(means[1:] - means[:1] ** 2, 0)
        return means, means * (1 - means)

    def _smoothed(self, sums: np.ndarray, overall: np.ndarray) -> np.ndarray:
        (mean, variance), (prior, spread) = self._moments(sums), self._moments(overall)
        strength = self.smooth
        if strength is None:
            strength = variance / np.where(spread > 0, spread, np.inf)
        return (prior + (mean - prior) * (sums[0] / (sums[0] + strength)) + self.target.origin).T
