"""``Graph``."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from dask import is_dask_collection

from dasktrain import base
from dasktrain.graph import display, rounds
from dasktrain.graph.blocks import SOURCE, TARGET
from dasktrain.graph.fields import as_vertex_ids, as_weights, get_min_weight
from dasktrain.graph.loading import GraphLoader, PartitionedGraph
from dasktrain.graph.programs import Pregel, take_message
from dasktrain.graph.rounds import Columns, GraphJob, VertexShard
from dasktrain.hashing import digest
from dasktrain.inputs.chunks import is_from
from dasktrain.inputs.features import as_vector
from dasktrain.inputs.ids import Ids, as_list
from dasktrain.report.report import Report
from dasktrain.runtime import CachedDataset, Field, run_training_loop

_SENDERS = {"along": (SOURCE,), "against": (TARGET,), "both": (SOURCE, TARGET)}


class Graph:
    """Edges that stay on the workers, for any number of algorithms, until it is closed or dropped.

    Make one with :meth:`from_edges`, :meth:`from_sparse` or :func:`read_edges`. Repeated edges and
    loops are kept, as in NetworkX's ``MultiDiGraph`` and ``MultiGraph``.

    Attributes
    ----------
    vertices : pandas.Index
        The ids, in increasing order.
    n_vertices, n_edges : int
    directed, weighted : bool
    load_bytes : int
        What passed between processes to load it and count its degrees, which no report has.
    report_ : Report
        Of the last algorithm that finished on it.

    Examples
    --------
    >>> import dasktrain as dt
    >>> with dt.Graph.from_edges(["a", "b"], ["b", "c"]) as graph:
    ...     dt.shortest_paths(graph, "a").to_dict()
    {'a': 0.0, 'b': 1.0, 'c': 2.0}
    """

    report_: Report

    def __init__(self, loader: GraphLoader, directed: bool, weighted: bool) -> None:
        self.directed, self.weighted = directed, weighted
        resident: CachedDataset[PartitionedGraph] = CachedDataset(loader.load)
        partitioned, self.load_bytes = resident.load()
        self._degrees: dict[tuple[str, bool], np.ndarray] = {}

        self._resident: CachedDataset[PartitionedGraph] | None = resident
        self._free = weakref.finalize(self, resident.abandon)
        self._ids, self._min_weight = partitioned.vertices, partitioned.min_weight
        self._edge_counts = partitioned.degrees
        self.vertices = pd.Index(partitioned.vertices, name="vertex")
        self.n_vertices, self.n_edges = len(partitioned.vertices), partitioned.n_rows

    @classmethod
    def from_edges(
        cls,
        source: Any,
        target: Any,
        weight: Any = None,
        directed: bool = True,
        *,
        vertices: Any = None,
        n_shards: int | None = None,
    ) -> Self:
        """Load edges onto the active client, or for threads if there is none.

        Parameters
        ----------
        source, target
            An id for each edge: lists, arrays or Series, in memory or Dask's. Ids are any integers
            or strings.
        weight : optional
            A finite number for each edge.
        directed : bool
            If False, give each edge once, in either direction.
        vertices : optional
            More ids, for vertices that may have no edge.
        n_shards : int, optional
            By default one for each worker thread, or more if memory is short.
        """
        base.check_arguments(
            "Graph", {"directed": base.BOOLEAN}, directed=directed, n_shards=n_shards
        )
        if isinstance(vertices, str | os.PathLike):
            raise ValueError("vertices must be a list of ids. For a file of them, use read_edges.")
        extra = as_list([] if vertices is None else vertices, "vertex").copy()
        given = {"source": source, "target": target} | (
            {} if weight is None else {"weight": weight}
        )
        columns = {name: as_vector(column, name) for name, column in given.items()}
        # Loading needs a row, so a graph with no edges is given a loop, which is then dropped.
        if is_edgeless := bool(len(extra)) and not any(
            is_dask_collection(c) or len(c) for c in columns.values()
        ):
            columns = dict.fromkeys(columns, extra[:1].factorize()[0]) | {"weight": np.ones(1)}
        fields = [
            Field(name, columns[name], functools.partial(as_vertex_ids, name), Ids.is_text)
            for name in ("source", "target")
        ]
        if weight is not None:
            fields.append(Field("weight", columns["weight"], as_weights, get_min_weight))
        loader = GraphLoader(fields, extra, bool(directed), n_shards, is_edgeless)
        return cls(loader, bool(directed), weight is not None)

    @classmethod
    def from_sparse(
        cls, matrix: Any, directed: bool = True, *, n_shards: int | None = None
    ) -> Self:
        """Take each non-zero ``matrix[i, j]`` for the weight of an edge from ``i`` to ``j``.

        The matrix is SciPy's or pydata-sparse's, and symmetric unless the graph is ``directed``.
        """
        if is_from(matrix, "sparse", "SparseArray") and matrix.ndim == 2:
            matrix = matrix.asformat("coo").to_scipy_sparse()
        if not scipy.sparse.issparse(matrix) or matrix.shape != matrix.shape[:1] * 2:
            raise ValueError(f"from_sparse needs a square sparse matrix, not {matrix!r:.80}.")
        rows = scipy.sparse.csr_array(matrix.astype(np.float64))
        if not directed and np.isfinite(rows.data).all() and (rows != rows.T).nnz:
            raise ValueError("The matrix of an undirected graph must be symmetric.")
        edges = rows.tocoo() if directed else scipy.sparse.triu(rows, format="coo")
        edges.eliminate_zeros()
        everyone = np.arange(matrix.shape[0])
        return cls.from_edges(
            edges.row, edges.col, edges.data, directed, vertices=everyone, n_shards=n_shards
        )

    def degrees(self, direction: str = "out", *, weighted: bool = False) -> pd.Series:
        """Return each vertex's number, or weight, of edges "out" or "in". A loop counts once."""
        rules = {"direction": base.one_of("out", "in"), "weighted": base.BOOLEAN}
        base.check_arguments("degrees", rules, direction=direction, weighted=weighted)
        if self.directed and not weighted and self._resident is not None:
            counts = self._edge_counts[SOURCE if direction == "out" else TARGET]
            return self._series(counts.astype(np.int64), "degree")
        if (key := (direction, bool(weighted))) not in self._degrees or self._resident is None:
            senders = self._senders("against" if direction == "out" else "along")
            program = Pregel(
                "times_weight" if weighted else "copy", "sum", take_message, senders, 0
            )
            run = self._start(
                program, np.ones(self.n_vertices, float if weighted else int), max_iter=1
            )
            columns, _, report = self._drive("degrees", run, "", {"verbose": False})
            self._degrees[key] = columns["state"]
            self.load_bytes += report.bytes_moved
        return self._series(self._degrees[key].copy(), "degree")

    def close(self) -> None:
        """Free the edges. Results are plain pandas objects, and outlive them."""
        if self._resident is not None:
            self._free.detach()
            self._resident.close()
            self._resident = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        kind = f"{'' if self.directed else 'un'}directed{', weighted' * self.weighted}"
        state = ", closed" * (self._resident is None)
        return f"<Graph of {self.n_vertices:,} vertices and {self.n_edges:,} edges, {kind}{state}>"

    def _repr_html_(self) -> str:
        return display.card(self).html()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Graph lives on its cluster, and cannot be copied. Keep its edges instead."
        )

    def _senders(self, direction: str) -> tuple[int, ...]:
        return _SENDERS[direction if self.directed else "along"]  # each edge is stored both ways

    def _series(self, values: np.ndarray, name: Any) -> pd.Series:
        return pd.Series(values, self.vertices, name=name)

    def _find(self, given: Any, what: str) -> np.ndarray:
        """Return the positions of some ids, which must all be vertices."""
        wanted = as_list(given, "vertex")
        if ((rows := wanted.find(self._ids, "vertex")) < 0).any():
            unknown = wanted[rows < 0].factorize()[0][:5].tolist()
            raise ValueError(
                f"{what} names vertices that are not in the graph: {unknown}. Its ids run from "
                f"{self._ids[:1].tolist()[0]!r} to {self._ids[-1:].tolist()[0]!r}."
            )
        return rows

    def _start(
        self, program: Pregel, state: np.ndarray, active: Any = True, **more: Any
    ) -> GraphJob:
        columns = {"state": state, "active": np.broadcast_to(active, len(state))}
        totals = {"loss": np.inf, "active": float(columns["active"].sum())}
        return GraphJob(program, VertexShard(columns, {}), totals, **more)

    def _run(
        self, name: str, run: GraphJob, settings: str, options: Mapping[str, Any]
    ) -> tuple[Columns, bool]:
        """Return the last columns, and whether the program had finished."""
        columns, finished, self.report_ = self._drive(name, run, settings, options)
        return columns, finished

    def _drive(
        self, name: str, run: GraphJob, settings: str, options: Mapping[str, Any]
    ) -> tuple[Columns, bool, Report]:
        if self._resident is None:
            raise ValueError(
                "This graph is closed. Make it again, or use it inside its with block."
            )
        how = RunOptions(name, **options)
        if how.checkpoint_dir is not None:
            first = digest(tuple(v for own in vars(run.start).values() for v in own.values()))
            settings = f"{settings} {run.max_iter} {first}"
        algorithm = functools.partial(rounds.iterate, run, how.depth)
        (columns, totals), history = run_training_loop(
            name,
            self._resident,
            algorithm,
            settings=settings,
            max_rounds=run.max_iter,
            callback=how.callback,
            checkpoint_dir=how.checkpoint_dir,
            verbose=how.verbose,
        )
        history.unit = "edge"
        return columns, run.program.is_finished(totals), Report(history)


class RunOptions:
    """The keyword arguments that every algorithm on a graph takes."""

    def __init__(
        self,
        name: str,
        /,
        *,
        callback: base.Callback | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        aggregation_depth: int = 2,
        verbose: bool | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(unknown))!r}")
        given = {"callback": callback, "checkpoint_dir": checkpoint_dir, "verbose": verbose}
        base.check_arguments(name, {}, aggregation_depth=aggregation_depth, **given)
        self.callback, self.checkpoint_dir = callback, checkpoint_dir
        self.depth, self.verbose = aggregation_depth, verbose
