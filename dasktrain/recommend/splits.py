"""Hold out some of each user's ratings, or the latest of all.

Both splits compute thresholds first, and then filter each chunk by them. So rows keep their
order and their index, and the chunking does not matter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from dask import is_dask_collection

from dasktrain._random import draw_seed
from dasktrain._sizeof import Sized
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.conversion import OrderedColumn
from dasktrain.inputs.inference import infer_ordered_column
from dasktrain.inputs.names import match_names, role_of
from dasktrain.inputs.pairs import Pairs
from dasktrain.recommend.by_user import as_rows, run_starts, sum_by_user
from dasktrain.runtime import Field, Loader, Scope, map_chunks, run_in_scope

_SAMPLED_TIMES = 1_000_000


def split_by_user(
    table: Any,
    test_size: float = 0.2,
    *,
    user: Any = None,
    item: Any = None,
    time: Any = None,
    random_state: Any = None,
) -> tuple[Any, Any]:
    """Return training and test rows of a Dask or pandas frame. Every user keeps some to train on.

    All the rows of a pair of user and item fall on one side.

    Parameters
    ----------
    test_size : float or int
        The share of each user's items to hold out, rounded to the nearest, or their number.
    user, item : optional
        The ids' columns. By default those with the usual names, or else the first two.
    time : optional
        A column of numbers or dates. The items of a user's latest rows are then held out, with
        any earlier rows of those pairs. Without it, items are chosen at random.
    random_state : int, optional

    Examples
    --------
    >>> import pandas as pd, dasktrain as dt
    >>> table = pd.DataFrame({"user": [1, 1, 1, 2], "item": [7, 8, 9, 7], "day": [3, 1, 2, 1]})
    >>> dt.split_by_user(table, 1, time="day")[1].to_dict("list")
    {'user': [1], 'item': [7], 'day': [3]}
    """
    names = _columns_of(table)
    whole = isinstance(test_size, Integral) and not isinstance(test_size, bool) and test_size >= 1
    if not (whole or _is_share(test_size)):
        raise ValueError(f"test_size={test_size!r} must be between 0 and 1, or a number of items.")
    if len(names) < 2:
        raise ValueError(f"The table needs a user's and an item's column, but has just {names}.")
    usual = [name for role in ("user", "item") for name in names if role_of(name) == role]
    usual = usual if list(map(role_of, usual)) == ["user", "item"] else names[:2]
    wanted = [usual[0] if user is None else user, usual[1] if item is None else item]
    columns = _find(names, *wanted, *([] if time is None else [time]))
    if len(set(columns)) < len(columns):
        raise ValueError(f"user, item and time must be different columns, but are {columns}.")
    seed = draw_seed(random_state)
    get_times = _get_zeros if time is None else infer_ordered_column(table, columns[2], "time")
    shards = sum_by_user([("table", table[columns], get_times)], _find_thresholds, test_size, seed)
    thresholds, repeated = map(np.concatenate, zip(*shards, strict=True))
    if not len(thresholds):
        raise ValueError(f"No user has enough items for test_size={test_size} to hold out any.")
    thresholds = thresholds[np.argsort(thresholds["user"])]
    return _divide(table, _UserSplit(columns, get_times, thresholds, np.sort(repeated), seed))


def split_by_time(
    table: Any, test_size: float = 0.2, *, time: Any = "time", cutoff: Any = None
) -> tuple[Any, Any]:
    """Return the rows of a Dask or pandas frame before a moment, and those from then on.

    The moment is ``cutoff``, or else the one that leaves the nearest share to ``test_size`` for the
    test. Past a million rows, an even sample of them decides that.

    Examples
    --------
    >>> import pandas as pd, dasktrain as dt
    >>> table = pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7], "time": [30, 10, 20]})
    >>> dt.split_by_time(table, cutoff=20)[0].to_dict("list")
    {'user': [1], 'item': [8], 'time': [10]}
    """
    (time,) = _find(_columns_of(table), time)
    if not _is_share(test_size):
        raise ValueError(f"test_size={test_size!r} must be a share between 0 and 1.")
    get_times = infer_ordered_column(table, time, "time")
    loader = Loader([Field("table", table[[time]], get_times, _ends)])

    def sample_times(scope: Scope) -> tuple[Any, np.ndarray]:
        ends = loader.read(scope)["table"]
        rows = np.arange(0, loader.n_rows, math.ceil(loader.n_rows / _SAMPLED_TIMES))
        return np.array(ends), loader.take(scope, rows)["table"]

    ends, sample = run_in_scope(sample_times, local=not is_dask_collection(table))
    if ends.min() == ends.max():
        raise ValueError(f"Every row has the same {time!r}, so none is later than another.")
    if cutoff is None:
        moments = np.union1d(sample, [ends.min(), ends.max()])[1:]
        shares = 1 - np.searchsorted(np.sort(sample), moments) / len(sample)
        moment = moments[np.abs(shares - test_size).argmin()]
    elif not ends.min() < (moment := _convert_cutoff(cutoff, get_times)) <= ends.max():
        raise ValueError(
            f"cutoff={cutoff!r} leaves no rows on one side. Give a number if {time!r} has numbers, "
            "and a date if it has dates."
        )
    return _divide(table, functools.partial(_is_from_then_on, get_times, moment))


def _columns_of(table: Any) -> list[Any]:
    if not (isinstance(table, pd.DataFrame) or is_from(table, "dask.dataframe", "DataFrame")):
        raise ValueError(f"The table must be a Dask or pandas DataFrame, not {table!r:.60}.")
    return list(table.columns)


def _find(names: list[Any], *wanted: Any) -> list[Any]:
    found = match_names(map(str, wanted), names)
    return [found[str(name)] for name in wanted]


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < 1


def _ends(times: np.ndarray) -> tuple[float, float]:
    return times.min(initial=math.inf), times.max(initial=-math.inf)


def _convert_cutoff(cutoff: Any, column: OrderedColumn) -> float:
    """Return ``cutoff`` on the scale of ``column``, in its date format and time zone."""
    any_kind = replace(column, column_type=column.column_type._replace(kind="ordered"))
    return any_kind(pd.DataFrame({column.label: [cutoff]}))[0]


def _is_from_then_on(get_times: OrderedColumn, moment: float, chunk: pd.DataFrame) -> np.ndarray:
    return get_times(chunk) >= moment


def _get_zeros(chunk: pd.DataFrame) -> np.ndarray:
    return np.zeros(len(chunk))


def _hash_pairs(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the rows with a seeded hash of the pair as ``item``, which breaks ties in time."""
    rows = rows.copy()
    hashes = pd.util.hash_array(rows["user"] ^ np.uint64(seed)) + rows["item"]
    rows["item"] = pd.util.hash_array(hashes)
    return rows


def _find_thresholds(rows: np.ndarray, test_size: float, seed: int) -> list[tuple[Any, Any]]:
    """Return each user's threshold, and the test pairs that also have rows before it.

    A pair's time is that of its last row, and the threshold is the earliest test pair.
    """
    rows = _hash_pairs(rows, seed)
    rows = rows[np.lexsort((rows["item"], rows["key"], rows["user"]))]
    is_repeat = pd.Index(rows["item"]).duplicated(keep="last")
    pairs, repeats = rows[~is_repeat], rows[is_repeat]
    starts = np.flatnonzero(run_starts(pairs["user"]))
    counts = np.diff(starts, append=len(pairs))
    requested = test_size if test_size >= 1 else np.floor(test_size * counts + 0.5).astype(int)
    n_test = np.minimum(requested, counts - 1)
    thresholds = pairs[(starts + counts - n_test)[n_test > 0]]
    test_pairs = pairs["item"][_reaches_threshold(pairs, thresholds)]
    early_pairs = pd.Index(repeats["item"][~_reaches_threshold(repeats, thresholds)]).unique()
    return [(thresholds, early_pairs[early_pairs.isin(test_pairs)].to_numpy())]


def _reaches_threshold(rows: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return which rows are at or after their user's threshold, in order of time and hash."""
    if not len(thresholds):
        return np.zeros(len(rows), bool)
    index = np.searchsorted(np.ascontiguousarray(thresholds["user"]), rows["user"])
    threshold = thresholds[index.clip(max=len(thresholds) - 1)]
    tied = (rows["key"] == threshold["key"]) & (rows["item"] >= threshold["item"])
    return (rows["user"] == threshold["user"]) & ((rows["key"] > threshold["key"]) | tied)


@dataclass(frozen=True)
class _UserSplit(Sized):
    """``repeated_pairs`` has the sorted hashes of test pairs with rows before a threshold."""

    columns: list[Any]
    get_times: Callable[[pd.DataFrame], np.ndarray]
    thresholds: np.ndarray
    repeated_pairs: np.ndarray
    seed: int

    def __call__(self, chunk: pd.DataFrame) -> np.ndarray:
        selected = chunk[self.columns]
        rows = _hash_pairs(as_rows(Pairs.of(selected), self.get_times(selected)), self.seed)
        is_test = _reaches_threshold(rows, self.thresholds)
        if len(repeated := self.repeated_pairs):
            index = np.searchsorted(repeated, rows["item"]).clip(max=len(repeated) - 1)
            is_test |= repeated[index] == rows["item"]
        return is_test


def _divide(table: Any, is_test: Callable[[pd.DataFrame], np.ndarray]) -> tuple[Any, Any]:
    if not is_dask_collection(table):
        return table[~(test := is_test(table))], table[test]
    from dask.dataframe.utils import make_meta

    selectors = (functools.partial(_select_side, is_test, side) for side in (False, True))
    train, test = (map_chunks(select, table, meta=make_meta(table)) for select in selectors)
    return train, test


def _select_side(is_test: Callable[..., np.ndarray], test: bool, chunk: Any) -> pd.DataFrame:
    return chunk[is_test(chunk) == test]
