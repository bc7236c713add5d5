"""``pregel``, and the algorithms that come with it.

Each also takes ``callback``, ``checkpoint_dir``, ``aggregation_depth`` and ``verbose``, as the
estimators do, and leaves its report in the graph's ``report_``.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from dask.base import tokenize
from sklearn.exceptions import ConvergenceWarning

from dasktrain import base
from dasktrain.graph import programs
from dasktrain.graph.components import Components
from dasktrain.graph.graph import Graph
from dasktrain.graph.messages import NAMED, has_rows
from dasktrain.graph.programs import PageRank, Pregel
from dasktrain.graph.rounds import Columns, GraphJob, VertexShard
from dasktrain.inputs.chunks import as_non_negative

_RULES = {
    "graph": base.Rule("a Graph", lambda value: isinstance(value, Graph)),
    "message": base.one_of(*NAMED) | base.FUNCTION,
    "update": base.FUNCTION,
    "combine": base.one_of("sum", "min", "max", "mode"),
    "direction": base.one_of("along", "against", "both"),
    "max_iter": base.NONE | base.COUNT,
    "damping": base.RATIO,
    "tol": base.NONE | base.NON_NEGATIVE,
    "weighted": base.BOOLEAN,
}


def pregel(
    graph: Graph,
    initial: Any,
    message: str | Callable[[np.ndarray, np.ndarray], Any],
    update: Callable[[np.ndarray, np.ndarray], Any],
    combine: str = "sum",
    *,
    direction: str = "along",
    active: Any = None,
    default: Any = None,
    max_iter: int | None = None,
    settings: Any = None,
    **options: Any,
) -> Any:
    """Pass messages over the edges, round after round, until no vertex is active.

    Parameters
    ----------
    initial
        Each vertex's first state: one number for all, a Series or a DataFrame by id, or an array in
        the order of ``graph.vertices``.
    message : callable or {"copy", "times_weight", "plus_weight"}
        ``message(state, weight)`` gets the senders' states and the weights of many edges, and
        returns a number, or a row of them, for each. The named ones are several times faster.
    update : callable
        ``update(state, message)`` gets many vertices that have a message, and returns their new
        states. Those that changed are then the active ones, unless it returns ``(states, active)``.
    combine : {"sum", "min", "max", "mode"}
        Makes one of a vertex's messages, column by column. The mode's ties go to the least.
    direction : {"along", "against", "both"}
    active : optional
        The vertices that send first, as ids or as a mask. By default, all do.
    default : optional
        The message of a vertex that gets none. With it, ``update`` sees every vertex in every
        round.
    max_iter : int, optional
    settings : optional
        Whatever else the functions depend on, so that another job's checkpoint is not resumed.

    Returns
    -------
    pandas.Series or pandas.DataFrame
        The last state, by id.

    Examples
    --------
    >>> import numpy as np, dasktrain as dt
    >>> with dt.Graph.from_edges([1, 2], [2, 3]) as graph:
    ...     dt.pregel(graph, [5, 9, 7], "copy", np.maximum, "max").to_dict()
    {1: 5, 2: 9, 3: 9}
    """
    given = {"message": message, "update": update, "combine": combine, "direction": direction}
    base.check_arguments("pregel", _RULES, graph=graph, max_iter=max_iter, **given)
    state, awake = _first_state(graph, initial), np.full(graph.n_vertices, active is None)
    if getattr(active, "dtype", None) == np.dtype(bool) and np.ndim(active) == 1:
        awake = _first_state(graph, active)
    elif active is not None:
        awake[graph._find(active, "active")] = True
    program = Pregel(message, combine, update, graph._senders(direction), default)
    token = ""
    if options.get("checkpoint_dir") is not None:  # a function's token may be no more than its name
        code = [getattr(function, "__code__", None) for function in (message, update)]
        token = tokenize(
            settings, vars(program), [own and (own.co_code, own.co_consts) for own in code]
        )
    run = graph._start(program, state, awake, max_iter=max_iter)
    state = graph._run("pregel", run, token, options)[0]["state"]
    if state.ndim == 1:
        return graph._series(state, getattr(initial, "name", None))
    return pd.DataFrame(state, graph.vertices, getattr(initial, "columns", None))


def _first_state(graph: Graph, initial: Any) -> np.ndarray:
    initial = pd.Series(initial) if isinstance(initial, Mapping) else initial
    state = np.asarray(initial)
    if isinstance(initial, pd.Series | pd.DataFrame):
        rows = graph._find(initial.index, "initial")
        if (wrong := np.bincount(rows, minlength=graph.n_vertices) != 1).any():
            raise ValueError(
                f"initial must have each vertex once, but lacks or repeats "
                f"{graph.vertices[wrong][:5].tolist()}. Reindex it by graph.vertices."
            )
        state = state[np.argsort(rows)]
    state = np.full(graph.n_vertices, state) if state.ndim == 0 else state
    if not has_rows(state, graph.n_vertices):
        raise ValueError(
            f"initial must have a number, or a row of numbers, for each of {graph.n_vertices:,} "
            f"vertices, but is an array of {state.dtype} with shape {state.shape}."
        )
    if state.dtype == np.uint64 and state.max() >= 2**63:
        raise ValueError("A state's integers must be below 2**63. Use the vertices' positions.")
    return state


def pagerank(
    graph: Graph,
    damping: float = 0.85,
    max_iter: int = 1000,
    tol: float | None = 1e-8,
    *,
    personalization: Any = None,
    weighted: bool = True,
    **options: Any,
) -> pd.Series:
    """Return the share of its time that a random walk spends at each vertex.

    Parameters
    ----------
    damping : float
        The chance of following an edge. Otherwise, or with no way out, the walk restarts.
    tol : float or None
        Stop once a round's changes add up to less than this. None or 0 runs every round.
    personalization : optional
        Where it restarts: an id, several, or a dict or Series of their odds. By default, anywhere.
    weighted : bool
        Follow edges in proportion to their weights, if the graph has any.

    Examples
    --------
    >>> import dasktrain as dt
    >>> with dt.Graph.from_edges([1, 2, 3], [2, 1, 1]) as graph:
    ...     dt.pagerank(graph).round(3).to_dict()
    {1: 0.486, 2: 0.464, 3: 0.05}
    """
    given = {"damping": damping, "max_iter": max_iter, "tol": tol, "weighted": weighted}
    base.check_arguments("pagerank", _RULES | {"max_iter": base.COUNT}, graph=graph, **given)
    weighted, n_vertices = weighted and graph.weighted, graph.n_vertices
    if weighted and graph._min_weight < 0:
        raise ValueError(
            f"PageRank needs weights of 0 or more, and the graph has one of {graph._min_weight:g}. "
            "Pass weighted=False to leave them out."
        )
    fixed = {} if personalization is None else {"restart": _restart(graph, personalization)}
    out = graph.degrees(weighted=weighted).to_numpy(np.float64)
    with np.errstate(over="ignore"):
        fixed["inverse_degree"] = np.divide(1, out, out=np.zeros(n_vertices), where=out > 0)
    if not np.isfinite(out + fixed["inverse_degree"]).all():
        raise ValueError("The graph's weights are too large or too small to divide by. Scale them.")
    start = VertexShard({"rank": np.full(n_vertices, 1 / n_vertices)}, fixed)
    program = PageRank(float(damping), tol or 0.0, weighted, n_vertices)
    run = GraphJob(program, start, {"loss": np.inf, "dangling": float((out == 0).mean())}, max_iter)
    columns, finished = graph._run("pagerank", run, repr(program), options)
    if tol and not finished:
        warnings.warn(
            f"PageRank stopped at max_iter={max_iter}, before its changes fell to tol={tol:g}. "
            "Raise max_iter, or set tol=None to run just that many rounds.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return graph._series(columns["rank"], "pagerank")


def _restart(graph: Graph, given: Any) -> np.ndarray:
    odds = None
    if isinstance(given, Mapping | pd.Series):
        values = given if isinstance(given, pd.Series) else np.array(list(given.values()))
        odds, given = as_non_negative(values, "personalization"), given.keys()
    totals = np.bincount(graph._find(given, "personalization"), odds, graph.n_vertices)
    if not totals.any():
        raise ValueError("personalization must give some vertex odds above 0.")
    return totals / totals.sum()


def shortest_paths(
    graph: Graph, source: Any, *, weighted: bool = True, **options: Any
) -> pd.Series:
    """Return each vertex's distance from ``source``, or infinity if no path leads there.

    ``source`` is an id or, for the distance from the nearest, several. An edge's length is its
    weight, or 1 if it has none or ``weighted`` is False. Lengths may be negative, but a negative
    cycle that the source reaches is a ``ValueError``.

    Examples
    --------
    >>> import dasktrain as dt
    >>> with dt.Graph.from_edges(["a", "a", "b"], ["b", "c", "c"], [1, 5, 2]) as graph:
    ...     dt.shortest_paths(graph, "a").to_dict()
    {'a': 0.0, 'b': 1.0, 'c': 3.0}
    """
    base.check_arguments("shortest_paths", _RULES, graph=graph, weighted=weighted)
    distances = np.full(graph.n_vertices, np.inf)
    distances[graph._find(source, "source")] = 0
    active, senders = distances == 0, graph._senders("along")
    if not active.any():
        raise ValueError("source names no vertex.")
    if weighted and graph._min_weight < 0:
        state = np.column_stack([distances, *[np.arange(graph.n_vertices)] * 2])
        program = Pregel(programs.step_from, "least", programs.take_shorter, senders)
        run = graph._start(program, state, active, monitor=_CycleMonitor(graph))
    else:
        message = "plus_weight" if weighted else "plus_one"
        run = graph._start(Pregel(message, "min", np.minimum, senders), distances, active)
    state = graph._run("shortest_paths", run, str(weighted), options)[0]["state"]
    return graph._series(state if state.ndim == 1 else state[:, 0].copy(), "distance")


class _CycleMonitor:
    """The links from each vertex to the one before it form a loop only on a negative cycle.

    Waiting for more rounds than there are vertices would also show one, but far too late.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __call__(self, n_rounds: int, gather: Callable[[], Columns]) -> None:
        if n_rounds < 4 or n_rounds & (n_rounds - 1):
            return
        distances, before, _ = gather()["state"].T
        # The sources, and the vertices not yet reached, lead to one more place that leads nowhere.
        n = len(before)
        is_root = (before == np.arange(n)) & ((distances == 0) | np.isinf(distances))
        links = np.append(np.where(is_root, n, before), n).astype(np.int64)
        for _ in range(n.bit_length()):
            links = links[links]
        if (vertex := links.min()) < n:
            remark = " In an undirected graph, any negative edge is one." * (
                not self._graph.directed
            )
            raise ValueError(
                f"The source reaches a negative cycle, through vertex "
                f"{self._graph.vertices[[vertex]].tolist()[0]!r}, so no path is shortest.{remark}"
            )


def connected_components(graph: Graph, **options: Any) -> pd.Series:
    """Return the least id in each vertex's component. Edges join vertices in both directions.

    Examples
    --------
    >>> import dasktrain as dt
    >>> with dt.Graph.from_edges([1, 3, 8], [2, 2, 9]) as graph:
    ...     dt.connected_components(graph).to_dict()
    {1: 1, 2: 1, 3: 1, 8: 8, 9: 8}
    """
    base.check_arguments("connected_components", _RULES, graph=graph)
    program = Components("copy", "min", np.minimum, graph._senders("both"))
    return _spread_labels(graph, "connected_components", program, None, options).rename("component")


def label_propagation(graph: Graph, max_iter: int = 10, **options: Any) -> pd.Series:
    """Return a community's id for each vertex, as the LDBC Graphalytics benchmark defines them.

    Each vertex starts with its own id. In a round, all take their neighbours' commonest, or the
    least of those that tie. An edge counts in both directions. Labels may swing for ever, so the
    rounds stop at ``max_iter``.

    Examples
    --------
    >>> import dasktrain as dt
    >>> with dt.Graph.from_edges([1, 2, 3, 7, 8, 9], [2, 3, 1, 8, 9, 7]) as triangles:
    ...     dt.label_propagation(triangles).to_dict()
    {1: 1, 2: 1, 3: 1, 7: 7, 8: 7, 9: 7}
    """
    base.check_arguments(
        "label_propagation", _RULES | {"max_iter": base.COUNT}, graph=graph, max_iter=max_iter
    )
    program = Pregel(
        "copy", "mode", programs.take_message, graph._senders("both"), always_active=True
    )
    return _spread_labels(graph, "label_propagation", program, max_iter, options).rename(
        "community"
    )


def _spread_labels(
    graph: Graph, name: str, program: Pregel, max_iter: int | None, options: Mapping[str, Any]
) -> pd.Series:
    """A label is a vertex's position, which sorts as its id does."""
    run = graph._start(program, np.arange(graph.n_vertices), max_iter=max_iter)
    labels = graph._run(name, run, "", options)[0]["state"]
    return pd.Series(graph.vertices.take(labels), graph.vertices)
