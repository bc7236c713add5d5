"""Every Dask implementation detail that we rely on: for row order, and for messages to workers.

Two things change the order or the partitioning of a DataFrame between computes. The disk shuffle,
which is the default without a cluster, emits rows in task completion order. And the optimizer fuses
Parquet files according to the columns that the whole query reads, which changes the partition count
of any later merge or sort. ``tests/runtime/test_dask_compat.py`` tests each detail used here.
"""

from __future__ import annotations

import contextlib
import operator
import traceback
import uuid
from collections import UserDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.blockwise import optimize_blockwise
from dask.core import flatten, get_deps, subs
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.task_spec import Alias, GraphNode, List, Task, TaskRef

from dasktrain.errors import ShardLostError

# Base classes of the expressions that move rows between partitions by value, after lowering.
_SHUFFLE_CLASSES = ("SimpleShuffle", "HashJoinP2P", "BroadcastJoin")
_DISK_STORE_PREFIX = "zpartd-"
_SHUFFLE_TASK_PREFIXES = (
    "diskshuffle-",
    "group-taskshuffle-",
    "group-simpleshuffle-",
    "shuffle-barrier-",
)
_INPUT_PARTITION_COLUMN = "__dasktrain_input_partition__"


def build_joint_graph(
    collections: Sequence[Any], *, single_use: bool = False
) -> tuple[HighLevelGraph, list[list[Any]]]:
    """Return one graph for Dask arrays and frames, and a reference to each of their row chunks.

    Tasks that the collections share run once, the partitioning does not depend on the optimizer,
    and shuffles emit rows in the same order on every run. A ``single_use`` graph may lose
    the keys that it shares with other collections, and the divisions that the frames report.
    """
    packed = _pack_frames(collections, keep_divisions=not single_use)
    if packed is None:
        # Optimized one by one, frames would each get a private copy of the tasks that they share.
        graphs, keys = zip(*map(get_unoptimized_graph, collections), strict=True)
        graph, renamed = _order_disk_shuffles(HighLevelGraph.merge(*graphs))
        chunks = [
            [get_chunk_ref(key).substitute(renamed) for key in chunk_keys] for chunk_keys in keys
        ]
        if single_use:
            graph = optimize_graph(graph, [renamed.get(key, key) for key in flatten(list(keys))])
        return graph, chunks
    graph, renamed = _order_disk_shuffles(layered(packed.__dask_graph__()))
    refs = [TaskRef(renamed.get(key, key)) for key in packed.__dask_keys__()]
    slots = range(len(collections))
    return graph, [[Task(None, operator.getitem, ref, slot) for ref in refs] for slot in slots]


def optimize_graph(graph: HighLevelGraph, outputs: list[Any]) -> HighLevelGraph:
    """Optimize a graph of arrays. Annotated tasks are not fused, which would drop annotations."""
    if has_annotations(graph):
        return optimize_blockwise(graph, outputs).cull(outputs)
    return layered(da.optimize(graph, outputs))


def split_into_blocks(data: Any) -> Any:
    """Return ``data.to_delayed()``, optimized unless that would drop an array's annotations."""
    is_annotated = isinstance(data, da.Array) and has_annotations(data.dask)
    return data.to_delayed(optimize_graph=not is_annotated)


def get_unoptimized_graph(data: Any) -> tuple[HighLevelGraph, list[Any]]:
    """Return a collection's graph, whose keys it shares with its siblings, and its output keys."""
    graph = data.__dask_graph__()
    return graph if isinstance(data, da.Array) else layered(graph), data.__dask_keys__()


def get_chunk_ref(key: Any) -> Any:
    """Refer to a row chunk: one key, or a list of keys where its columns are split."""
    if not isinstance(key, list):
        return TaskRef(key)
    return get_chunk_ref(key[0]) if len(key) == 1 else List(*map(get_chunk_ref, key))


def layered(graph: Any) -> HighLevelGraph:
    """Return a graph that can be merged and optimized with others: one layer, unless annotated."""
    if isinstance(graph, HighLevelGraph) and has_annotations(graph):
        return graph
    # from_delayed's aliases bear their targets' keys, and Dask's array optimiser then drops them.
    tasks = {key: Alias(key, t.target) if isinstance(t, Alias) else t for key, t in graph.items()}
    return HighLevelGraph.from_collections(f"input-{uuid.uuid4().hex}", tasks)


def has_annotations(graph: HighLevelGraph) -> bool:
    """Return whether any layer has an annotation besides its span."""
    return any(set(layer.annotations or ()) - {"span"} for layer in graph.layers.values())


def unpack_frames(graph: HighLevelGraph, name: str, templates: Sequence[Any]) -> list[Any]:
    """Return co-aligned frames from layer ``name``, whose tasks return a partition of each.

    The frames have the columns, the index type and the divisions of their ``templates``.
    """
    import dask.dataframe as dd
    import pandas as pd
    from dask.dataframe.utils import make_meta

    metas, keys = list(map(make_meta, templates)), list(graph.layers[name])
    packed_meta = pd.Series(index=getattr(metas[0], "index", metas[0]), dtype=object)
    # Beside an array, dask.compute takes every task that has no dependents for an output.
    tasks = _NamedGraph(cull(dict(graph), keys)[0], name)
    packed = dd.from_graph(tasks, packed_meta, templates[0].divisions, keys, name)
    options = {"enforce_metadata": False, "transform_divisions": False}
    return [
        packed.map_partitions(operator.getitem, slot, meta=meta, **options)
        for slot, meta in enumerate(metas)
    ]


class _NamedGraph(UserDict[Any, Any]):
    """A graph that Dask identifies by its name, where it would hash every task and its data."""

    def __init__(self, tasks: Any, name: str) -> None:
        super().__init__(tasks)
        self.name = name

    def __dask_tokenize__(self) -> str:
        return self.name


def are_co_aligned(*frames: Any) -> bool:
    """Return whether the frames derive partition by partition from one expression."""
    from dask.dataframe import api

    return bool(api.are_co_aligned(*(frame.expr for frame in frames)))


def declare_columns(frame: Any) -> Any:
    """Return ``frame`` behind a step that tells the optimizer that all its columns are read.

    The optimizer takes a ``map_partitions`` step's output columns for the columns that it reads. It
    would give a sibling that reads other columns its own copy of the shuffle or the reader.
    """
    return _select_first(frame)


def count_shuffles(frame: Any) -> int:
    """Return the number of shuffles and partitioned joins in a frame's expression."""
    return _count_steps(frame.expr.lower_completely(), *_SHUFFLE_CLASSES)


def is_blockwise_on_source(frame: Any) -> bool:
    """Return whether each partition derives from one partition of a reader or of a fixed graph."""
    return _is_instance(_find_partitioning_step(frame.expr), "IO")


def has_shuffled_order(data: Any) -> bool:
    """Return whether the row order of a frame, or evidently of an array, comes from a shuffle."""
    if isinstance(data, da.Array):
        return bool(_find_task_names(data, _DISK_STORE_PREFIX))
    pending = [data.expr.lower_completely()]
    visited: set[int] = set()
    while pending:
        if _is_instance(step := pending.pop(), *_SHUFFLE_CLASSES):
            return True
        # A dependency with one partition is broadcast to the rows, and does not order them.
        inputs = [d for d in step.dependencies() if d.npartitions > 1 and id(d) not in visited]
        inputs = inputs or (step.dependencies()[:1] if step.npartitions == 1 else [])
        visited.update(map(id, inputs))
        pending += inputs
    return False


def is_sorted_by_unique_key(frame: Any) -> bool:
    """Compute whether a frame is sorted with no ties, which gives it one order in every query."""
    from dask.dataframe.api import new_collection

    step = _find_partitioning_step(frame.expr)
    if not _is_instance(step, "SortValues", "SetIndex"):
        return False
    rows = new_collection(step)
    keys = rows.index if _is_instance(step, "SetIndex") else rows[list(step.operand("by"))]
    # Equal keys are in one partition.
    return not keys.map_partitions(_has_duplicates, meta=(None, bool)).any().compute()


def _has_duplicates(keys: Any) -> Any:
    import pandas as pd

    return pd.Series([keys.duplicated().any()])


def find_shuffle_names(data: Any) -> set[str]:
    """Return the names of the DataFrame shuffles in the graph of a frame or an array."""
    return _find_task_names(data, *_SHUFFLE_TASK_PREFIXES)


def _find_task_names(data: Any, *prefixes: str) -> set[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in data.__dask_graph__()}
    return {name for name in names if name.startswith(prefixes)}


def pin_shuffle_order(frame: Any) -> None:
    """Make the pending disk shuffles of ``frame`` task shuffles, which keep the input order.

    This sets a parameter of the expression in place, so that it also applies to the caller's other
    collections over the same shuffle. Nothing else keeps those in step with a separate graph.
    """
    if not _count_steps(frame.expr.lower_completely(), "DiskShuffle"):
        return
    for step in frame.expr.walk():
        parameter = "method" if _is_instance(step, "ShuffleBase") else "shuffle_method"
        with contextlib.suppress(ValueError):  # the step has no such parameter
            if step.operand(parameter) in (None, "disk"):
                setattr(step, parameter, "tasks")


def pin_partitions(frame: Any) -> Any:
    """Return a shuffled ``frame`` with the same partitions in whichever query it is computed."""
    from dask.dataframe.api import new_collection

    pin_shuffle_order(frame)
    # A reader of all the shuffle's columns stops projections and filters from moving below it.
    shuffled = new_collection(_find_partitioning_step(frame.expr))
    pinned = _select_first(frame, declare_columns(shuffled))
    if _count_steps(pinned.expr.optimize(fuse=False), "FusedIO"):
        pin_shuffle_inputs(shuffled)
    return pinned


def pin_shuffle_inputs(frame: Any) -> None:
    """Replace, in place, each Parquet query below a shuffle by its graph, which cannot be fused."""
    import dask.dataframe as dd
    from dask.dataframe.api import new_collection

    if not (_count_steps(frame.expr, "ReadParquet") and count_shuffles(frame)):
        return
    for step in list(frame.expr.walk()):
        if _is_instance(step, "Blockwise") or not count_shuffles(new_collection(step)):
            continue
        for index, operand in enumerate(step.operands):
            if not _is_instance(operand, "Expr") or not _count_steps(operand, "ReadParquet"):
                continue
            if not count_shuffles(query := new_collection(operand)):
                plan, name = _optimize_without_tuning(operand), f"input-{uuid.uuid4().hex}"
                tasks, meta = _NamedGraph(plan.__dask_graph__(), name), dd.utils.make_meta(query)
                fixed = dd.from_graph(tasks, meta, plan.divisions, plan.__dask_keys__(), name)
                step.operands[index] = fixed.expr


def _select_first(frame: Any, *dependencies: Any) -> Any:
    from dask.dataframe.utils import make_meta

    options = {"meta": make_meta(frame), "enforce_metadata": False, "transform_divisions": False}
    return frame.map_partitions(_get_first, *dependencies, **options)


def _get_first(partition: Any, *_: Any) -> Any:
    return partition


def _find_partitioning_step(step: Any) -> Any:
    while _is_instance(step, "Blockwise") and not _is_instance(step, "IO"):
        step = max(step.dependencies(), key=operator.attrgetter("npartitions"))
    return step


def _is_instance(step: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(step).__mro__)


def _count_steps(expression: Any, *class_names: str) -> int:
    return sum(_is_instance(step, *class_names) for step in expression.walk())


def _pack_frames(collections: Sequence[Any], keep_divisions: bool) -> Any:
    """Return one optimized expression whose partitions are tuples, or None if that is unsafe.

    As one expression, frames read only the columns that they need.
    """
    # The optimizer cannot see that tasks behind from_delayed are also a sibling's.
    if any(isinstance(c, da.Array) or _count_steps(c.expr, "FromDelayed") for c in collections):
        return None
    if len(partition_counts := {frame.npartitions for frame in collections}) > 1:
        return None
    import dask.dataframe as dd

    options = {"meta": (None, object), "enforce_metadata": False, "transform_divisions": False}
    packed = dd.map_partitions(_pack_partitions, *map(declare_columns, collections), **options)
    optimized = _optimize_without_tuning(packed.expr)
    if {step.npartitions for step in optimized.dependencies()} != partition_counts:
        return None
    # set_index samples its divisions with a seed that depends on the columns that are read.
    if keep_divisions and any(
        step.divisions != frame.divisions
        for step, frame in zip(optimized.dependencies(), collections, strict=True)
    ):
        return None
    if _count_steps(optimized, *_SHUFFLE_CLASSES) > count_shuffles(packed):
        return None
    return optimized.fuse()


def _optimize_without_tuning(expression: Any) -> Any:
    """Run the stages of ``optimize`` except "tune", which fuses Parquet files."""
    return expression.simplify().lower_completely().simplify()


def _pack_partitions(*partitions: Any) -> tuple[Any, ...]:
    return partitions


@dataclass(frozen=True)
class _OrderedStore:
    """One task's view of a disk shuffle's store, which returns rows in input partition order."""

    store: Any
    partition_index: Any

    def append(self, groups: dict[int, Any], **options: Any) -> None:
        tag = {_INPUT_PARTITION_COLUMN: self.partition_index}
        self.store.append({key: rows.assign(**tag) for key, rows in groups.items()}, **options)

    def get(self, key: int) -> Any:
        if not len(rows := self.store.get(key)):
            return rows
        rows = rows.sort_values(_INPUT_PARTITION_COLUMN, kind="stable")
        return rows.drop(columns=_INPUT_PARTITION_COLUMN)

    def drop(self) -> None:
        self.store.drop()


def _order_disk_shuffles(graph: HighLevelGraph) -> tuple[HighLevelGraph, dict[Any, Any]]:
    """Return a graph whose disk shuffles are deterministic, and the new name of each changed key.

    The keys change because the original graph may be computed beside this one.
    """
    stores = {k for k in graph if isinstance(k, tuple) and str(k[0]).startswith(_DISK_STORE_PREFIX)}
    if not stores:
        return graph, {}
    tasks = dict(graph)
    dependencies, dependents = get_deps(tasks)
    renamed: dict[Any, Any] = {}
    # Each graph of one shuffle has a new store, and a key must always name the same task.
    pending, suffix = list(stores), tokenize(sorted(stores))
    while pending:
        if (key := pending.pop()) not in renamed:
            renamed[key] = _rename_key(key, "ordered", suffix)
            pending += dependents[key]
    for key, new_key in renamed.items():
        replacements = {old: renamed[old] for old in dependencies[key] if old in renamed}
        for store in dependencies[key] & stores:
            view = replacements[store] = _rename_key(key, "store", suffix)
            tasks[view] = Task(view, _OrderedStore, TaskRef(renamed[store]), key[-1])
        tasks[new_key] = _substitute_keys(tasks.pop(key), replacements, new_key)
    return layered(tasks), renamed


def _rename_key(key: Any, prefix: str, suffix: str) -> Any:
    if isinstance(key, tuple):
        return (_rename_key(key[0], prefix, suffix), *key[1:])
    return f"{prefix}-{key}-{suffix}"


def _substitute_keys(task: Any, replacements: dict[Any, Any], key: Any) -> Any:
    if isinstance(task, GraphNode):
        return task.substitute(replacements, key=key)
    for old, new in replacements.items():  # some of Dask's tasks are still tuples
        task = subs(task, old, new)
    return task


def is_submitted_by(client: Any) -> bool:
    """Return whether the caller runs within a method of ``client`` that sends it a graph."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_code.co_name in ("get", "compute", "persist")
        and frame.f_locals.get("self") is client
        for frame in frames
    )


def get_value(worker: Any, key: Any) -> Any:
    """Return a value that a worker holds. Call this on its event loop, which changes its data."""
    try:
        return worker.data[key]
    except KeyError:
        raise ShardLostError("training state was moved off its worker") from None


def has_task(worker: Any, key: Any) -> bool:
    """Return whether a worker is open, and runs or holds the task ``key``."""
    return key in worker.state.tasks and worker.status.name not in ("closing", "closed", "failed")


def set_stream_handler(worker: Any, handler: Callable[..., Awaitable[None]] | None) -> None:
    """Make a worker pass each ``open_stream`` to ``handler(comm, name)``. None removes that.

    A worker caches the first handler that it has used, so ``handler`` must have no state.
    """
    if handler is None:
        worker.handlers.pop("dasktrain", None)
    else:
        worker.handlers["dasktrain"] = handler


async def open_stream(worker: Any, address: str, name: Any) -> Any:
    """Connect to another worker's handler, and return the ``Comm`` once that has replied."""
    from distributed.comm import connect

    comm = await connect(address, **worker.connection_args)
    try:
        await comm.write({"op": "dasktrain", "name": name})
        if not await comm.read():  # which is what a worker with no handler replies
            raise ConnectionRefusedError(f"worker {address} refused the stream")
    except BaseException:
        comm.abort()
        raise
    return comm


async def write_message(comm: Any, message: Any) -> None:
    """Pickle a message whole, without copying its arrays. Dask would serialize it item by item."""
    from distributed.protocol.serialize import ToPickle

    await comm.write(ToPickle(message))


async def read_message(comm: Any) -> Any:
    from distributed.protocol.serialize import ToPickle

    message = await comm.read()
    return message.data if isinstance(message, ToPickle) else message  # as within one process
