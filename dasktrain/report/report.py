"""``model.report_``."""

from __future__ import annotations

import json
import math
import os
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from dasktrain.report import devices, summary
from dasktrain.report.advice import advise
from dasktrain.report.page import page, written
from dasktrain.runtime.history import LEVEL_COLUMNS, History
from dasktrain.runtime.probe import CLIENT

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TABLES = ("rounds", "levels")
_DERIVED = (
    "cores_busy",
    "tokens_per_second",
    "bytes_moved",
    "fits_in_memory",
    "bottleneck",
    "advice",
)
_BASIC_COLUMNS = ("round", "seconds", "loss", "bytes_moved", "cores_busy", "unattributed")


class Report:
    """Where a fit's time went. Print it, or show it in a notebook, for a summary and advice.

    Attributes
    ----------
    name, device, engine : str
        The estimator; "cpu" or "cuda"; "cluster" or "threads".
    device_reason : str or None
        Why the fit ran on that device.
    solver, solver_reason : str or None
        A linear model's batch solver and, if ``solver="auto"`` picked it, why.
    seconds, load_seconds, recovery_seconds : float
        The whole fit; reading and sharding the data; and work that faults cut short.
    checkpoint_seconds : float
        Gathering and writing checkpoints.
    skew_seconds : float
        What the rounds would have saved, had the shards' tasks been of equal length.
    n_rows, n_shards, depth, n_workers, n_threads : int
        ``depth`` is the number of levels that the tree had, which its number of leaves can cap.
        A corpus's rows are its tokens.
    data_bytes, spilled_bytes : int
        The size of the shards, and the most of it that was seen on the workers' disks.
    needed_bytes : int
        If data spilled, the memory for each worker, or for the machine, that would have held it.
    memory_bytes : int or None
        The sum of the workers' limits. The column of this name in ``rounds`` is what they used.
    load_bytes, snapshot_bytes : int
        What passed between processes outside the rounds: to load and move the shards; and as state
        that the client gathered, for snapshots and at the end.
    n_recoveries, resumed_from : int
        The faults survived, and the rounds that a checkpoint supplied.

    Examples
    --------
    >>> import dasktrain as dt
    >>> X, y = dt.make_wide(1_000, 1_000)
    >>> report = dt.SGDClassifier(max_steps=5, tol=None, n_shards=4).fit(X, y).report_
    >>> len(report.rounds), report.depth, report.fits_in_memory
    (5, 2, True)
    >>> list(report.by_level.index)
    ['shards', 'level 1', 'level 2', 'client']
    """

    def __init__(self, history: History) -> None:
        self._facts = {f.name: getattr(history, f.name) for f in fields(history)}
        rounds, levels = (self._facts.pop(name) for name in _TABLES)
        self._rounds = {
            name: np.array(v) for name, v in (rounds or dict.fromkeys(_BASIC_COLUMNS, ())).items()
        }
        self._levels = np.array(levels).reshape(-1, len(LEVEL_COLUMNS))

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_facts"][name]
        except KeyError:
            raise AttributeError(f"A Report has no attribute {name!r}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._facts]

    def _stored(self) -> dict[str, Any]:
        """Return the arguments of the ``History`` that gives this report."""
        return {**self._facts, "rounds": self._rounds, "levels": self._levels}

    @property
    def rounds(self) -> pd.DataFrame:
        """A row for each round, with its ``seconds``, ``loss``, ``bytes_moved`` and more."""
        import pandas as pd

        whole = self._rounds.keys() & {"round", "bytes_moved", "memory_bytes", "tokens", "examples"}
        return pd.DataFrame(self._rounds).astype(dict.fromkeys(whole, int))

    @property
    def levels(self) -> pd.DataFrame:
        """A row for each round and level, with seconds by activity and the bytes that reached it.

        With the round's ``unattributed`` time, the seconds add up to the round's.
        """
        import pandas as pd

        table = pd.DataFrame(self._levels, columns=list(LEVEL_COLUMNS))
        numbers = [*range(int(self._levels[:, 1].max(initial=0)) + 1), CLIENT]
        names = ["shards", *(f"level {number}" for number in numbers[1:-1]), "client"]
        codes = table["level"].astype(int) % len(numbers)
        table["level"] = pd.Categorical.from_codes(codes, names, ordered=True)
        table = table.astype({"round": int, "bytes_moved": int})
        return table.sort_values(["round", "level"], ignore_index=True)

    @property
    def by_level(self) -> pd.DataFrame:
        """``levels``, summed over the rounds."""
        return self.levels.drop(columns="round").groupby("level", observed=True).sum()

    @property
    def devices(self) -> pd.DataFrame:
        """The table of :func:`dasktrain.devices`, from before training. Empty unless it looked."""
        return devices.frame(self.gpus)

    @property
    def cores_busy(self) -> float:
        """The share of the threads' time, or the GPUs', over all rounds, that went into tasks."""
        seconds = self._rounds["seconds"]
        return float(self._rounds["cores_busy"] @ seconds / seconds.sum()) if seconds.sum() else 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """For word vectors, the corpus's tokens times the epochs, over the epochs' time."""
        if "tokens" not in self._rounds:
            return None
        return float(self._rounds["tokens"].sum() / self._rounds["seconds"].sum())

    @property
    def bytes_moved(self) -> int:
        """All that passed between processes in the rounds, to load, and in snapshots."""
        return int(self._rounds["bytes_moved"].sum() + self.load_bytes + self.snapshot_bytes)

    @property
    def fits_in_memory(self) -> bool:
        """Whether every shard was in memory, both after loading and at the end."""
        return bool(self.spilled_bytes == 0)

    @property
    def bottleneck(self) -> str:
        """What took the most time, in words."""
        return summary.bottleneck(self)

    @property
    def advice(self) -> list[str]:
        """What to change to make the fit quicker, a sentence for each cause. Often empty."""
        return advise(self)

    def __repr__(self) -> str:
        return summary.text(self)

    def _repr_html_(self) -> str:
        return summary.card(self).html()

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain Python values, with None for a missing number."""
        tables = {name: getattr(self, name).to_dict("records") for name in _TABLES}
        derived = {name: getattr(self, name) for name in _DERIVED}
        for row in tables["rounds"]:
            row.update({name: None for name, value in row.items() if not math.isfinite(value)})
        return {**self._facts, **derived, **tables, "gpus": devices.records(self.gpus)}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Return ``to_dict`` as JSON or, given a path, write that there."""
        return written(json.dumps(self.to_dict()), path)

    def plot(self) -> Figure:
        """Return a Matplotlib figure of the loss, memory and time by round, and time by level."""
        from dasktrain.report.plots import plot

        return plot(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Return a self-contained page or, given a path, write it there."""
        return written(page(summary.card(self), self.plot()), path)
