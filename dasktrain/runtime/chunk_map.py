"""Map a function over the row chunks of a Dask collection, so that the result stays aligned."""

from __future__ import annotations

import math
import operator
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import EllipsisType
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef

from dasktrain._sizeof import Sized
from dasktrain.runtime import dask_compat
from dasktrain.runtime.model_node import make_delayed_model, make_model_node


def map_chunks(function: Callable[..., Any], data: Any, *others: Any, meta: Any) -> Any:
    """Return ``function(chunk, *other_chunks)`` for each row chunk of ``data``, lazily.

    ``meta`` is the result for no rows. If it is a pandas object, the result is blockwise on the
    expression of ``data``, so ``assign``, masks and ``concat`` pair the two by partition and never
    join on the index. Otherwise the result is an array. ``others`` are partitioned like ``data``.
    """
    if not hasattr(meta, "iloc"):
        array = _map_to_array(make_model_node(function), [data, *others], meta)
        return array if others else _attach_source(array, data, function)
    import dask.dataframe as dd

    return dd.map_partitions(
        _call_last,
        *map(dask_compat.declare_columns, [data, *others]),
        make_delayed_model(function),
        meta=meta,
        enforce_metadata=False,
        transform_divisions=False,
    )


def is_dask_frame(data: Any) -> bool:
    """Return whether ``data`` is a Dask DataFrame or Series."""
    module = sys.modules.get("dask.dataframe")  # slow to import, and loaded if data is a frame
    return module is not None and isinstance(data, module.DataFrame | module.Series)


def _call_last(*arguments: Any) -> Any:
    return arguments[-1](*arguments[:-1])


def _map_to_array(function: DataNode, inputs: list[Any], meta: Any) -> da.Array:
    data = inputs[0]
    if is_dask_frame(data):
        # An array holds its own copy of the frame's graph, and is matched to it by position alone.
        dask_compat.pin_shuffle_order(data)
        dask_compat.pin_shuffle_inputs(data)
    graphs, keys = zip(*map(dask_compat.get_unoptimized_graph, inputs), strict=True)
    name = f"dasktrain-map-{uuid.uuid4().hex}"
    tasks: dict[Any, Any] = {function.key: function}
    for index, chunk_keys in enumerate(zip(*keys, strict=True)):
        key = (name, index, *[0] * (meta.ndim - 1))
        chunks = list(map(dask_compat.get_chunk_ref, chunk_keys))
        if is_dask_frame(data):
            # The array optimizer redefines the last key of a linear chain. Were that the frame's,
            # the scheduler would see two tasks of one name when the frame is computed next.
            alias = Alias((f"input-{name}", index), chunk_keys[0])
            tasks[alias.key], chunks[0] = alias, TaskRef(alias.key)
        tasks[key] = Task(key, operator.call, function.ref(), *chunks)
    lengths = data.chunks[0] if isinstance(data, da.Array) else (math.nan,) * len(keys[0])
    graph = add_layer(HighLevelGraph.merge(*graphs), name, tasks)
    return da.Array(graph, name, (lengths, *((n,) for n in meta.shape[1:])), meta=meta)


@dataclass(frozen=True)
class _ChainedFunctions(Sized):
    """Applies ``functions`` in order to a partition, and gives the result the partition's index."""

    functions: Sequence[Callable[[Any], Any]]

    def __call__(self, partition: Any) -> Any:
        import pandas as pd

        values = partition
        for function in self.functions:
            values = function(values)
        return pd.Series(values, partition.index)


class FrameArray(da.Array):
    """An array that is the result of ``functions`` on each partition of the Dask frame ``source``.

    ``DataFrame.assign`` pairs a plain array with an unoptimized copy of the frame's index, which
    fails after a shuffle and may differ from the optimized index. It calls a callable value, so
    this array can answer with a Series that is blockwise on the frame.
    """

    source: Any
    functions: tuple[Callable[[Any], Any], ...]
    #: Setting items in place gives an array another name, and ``functions`` no longer describe it.
    original_name: str

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        match index:
            case (slice(start=None, stop=None, step=None) | EllipsisType(), Integral()):
                return _attach_source(result, self, operator.itemgetter(index))
        return result

    def __call__(self, frame: Any) -> Any:
        if not is_dask_frame(frame):  # pandas also calls callable values and masks
            return self.compute()
        if self.ndim != 1:
            raise ValueError(f"A column must be a 1-D array, but this has shape {self.shape}.")
        import pandas as pd
        from dask.dataframe import from_dask_array
        from dask.dataframe.utils import make_meta

        if self.name != self.original_name or not dask_compat.are_co_aligned(frame, self.source):
            return from_dask_array(self, index=frame.index)
        meta = pd.Series(index=make_meta(self.source).index, dtype=self.dtype)
        return map_chunks(_ChainedFunctions(self.functions), self.source, meta=meta)


def _attach_source(array: da.Array, data: Any, function: Callable[[Any], Any]) -> da.Array:
    """Return ``array``, which is ``function`` of each chunk of ``data``, with any source frame."""
    is_derived = isinstance(data, FrameArray) and data.name == data.original_name
    if not (is_derived or is_dask_frame(data)):
        return array
    result = FrameArray(array.dask, array.name, array.chunks, meta=array)
    result.source = data.source if is_derived else data
    result.functions = (*(data.functions if is_derived else ()), function)
    result.original_name = result.name
    return result


def add_layer(graph: HighLevelGraph, name: str, tasks: dict[Any, Any]) -> HighLevelGraph:
    """Return ``graph`` with a layer of ``tasks``, which may depend on any of its keys."""
    dependencies = {**graph.dependencies, name: set(graph.layers)}
    return HighLevelGraph({**graph.layers, name: tasks}, dependencies)
