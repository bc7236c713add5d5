"""Chunk and combine, over a ``dask.array.reduction`` tree whose leaves are workers.

A leaf is one task. It runs a *group* of its worker's shards, at most one for each thread, and
merges their partial results in shared memory.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from dasktrain.runtime.channel import Channel, ChannelId, get_channel
from dasktrain.runtime.executor import Key, TaskGraph
from dasktrain.runtime.probe import CLIENT, Partial, run_leaf, run_merge
from dasktrain.runtime.sharded import Bundle, ShardedData, group_by_worker
from dasktrain.sums import add

if TYPE_CHECKING:
    from dasktrain.runtime.scope import Scope

Combine = Callable[[list[Any]], Any]
_META = np.empty(0, object)
# One thread merges up to this many partial results alone.
_SERIAL_MERGE_COUNT = 4


def reduce_groups(
    scope: Scope,
    chunk: Callable[..., Any],
    refs: Sequence[Sequence[Any]],
    addresses: Sequence[str],
    args: tuple[Any, ...],
    combine: Combine,
    depth: int,
    output_count: int,
) -> tuple[list[ShardedData], Any]:
    """Run ``chunk`` on each shard's item of ``refs``. Return its outputs, and the total."""
    groups = group_shards(scope, addresses)
    leaf_addresses = [addresses[group[0]] for group in groups]
    threaded = {addresses[group[0]] for group in groups if len(group) > 1}
    connection = scope.channels.connect(threaded) if threaded else nullcontext("")
    with scope.open_child_scope() as retained, connection as name:
        shared, steps = scope.share_arguments(args, leaf_addresses), []
        for address, group in zip(leaf_addresses, groups, strict=True):
            calls = [Task(None, run_chunk, chunk, shared, *(r[i] for r in refs)) for i in group]
            channel_id = (name, address) if len(group) > 1 else None
            keys = list({key for call in calls for key in call.dependencies})
            step = defer(keys, _run_group, channel_id, calls, combine, output_count)
            steps.append((address, group, step))
        outputs, total = run_steps(
            scope, addresses, steps, output_count, combine, depth, merge_on_client=False
        )
        retained += outputs
    return outputs, total


def group_shards(scope: Scope, addresses: Sequence[str]) -> list[list[int]]:
    """Split each worker's shards into groups of at most its thread count.

    Without a cluster there is no scheduler to spare, so shards that outnumber the threads each
    form a group, and none waits for another.
    """
    groups = []
    for address, indices in group_by_worker(addresses).items():
        size = scope.executor.get_thread_count(address)
        size = size if scope.executor.remote or len(indices) <= size else 1
        groups += [indices[start : start + size] for start in range(0, len(indices), size)]
    return sorted(groups)


def defer(keys: list[Key], function: Callable[..., Any], *args: Any) -> Task:
    """Return a task that calls ``function(values, *args)``, with the values of ``keys`` in a dict.

    Tasks in ``args`` reach the function unevaluated, so it can run them on several threads.
    """
    return Task(None, _call_with_values, keys, List(*map(TaskRef, keys)), function, args)


def _call_with_values(keys: list[Key], values: list[Any], function: Any, args: Any) -> Any:
    return function(dict(zip(keys, values, strict=True)), *args)


def run_steps(
    scope: Scope,
    addresses: Sequence[str],
    steps: Sequence[tuple[str, list[int], Task]],
    output_count: int,
    combine: Combine,
    depth: int,
    merge_on_client: bool,
) -> tuple[list[ShardedData], Any]:
    """Run each step, an address, shard indices and a task. Return their outputs and their total.

    The task returns a ``Partial``. If ``output_count`` is positive, that comes last in a tuple,
    after a list of the shards' values for each output.

    With ``merge_on_client``, a root with at most two inputs runs on a client that is on the
    workers' host. That moves no more bytes, and saves a round trip to the scheduler.
    """
    start, serial = time.time(), next(scope.serials)
    step_addresses = [address for address, _, _ in steps]
    connection = scope.channels.connect(step_addresses) if output_count else nullcontext("")
    with connection as name:
        outputs = [scope.track_keys([], addresses, recomputable=False) for _ in range(output_count)]
        for data in outputs:
            data.keys, data.item_indices = [None] * len(addresses), [None] * len(addresses)
        leaves, kept = _plan_steps(scope, (name, serial), steps, outputs)
        tree = build_tree(scope.token, serial, leaves, step_addresses, combine, depth)
        root = tree.tasks[tree.keys[0]]
        on_client = merge_on_client and scope.executor.workers_are_local
        on_client &= len(root.dependencies) <= 2
        requested = list(root.dependencies if on_client else tree.keys)
        tasks, pins = {**kept.tasks, **tree.tasks}, {**kept.addresses, **tree.addresses}
        with scope.open_child_scope():
            scope.track_keys(requested)
            scope.executor.submit(TaskGraph(tasks, [*requested, *kept.keys], pins, strict=True))
            values = scope.executor.gather(requested)
            scope.executor.unlinked(kept.keys)  # waits, so that the channels are free to close
    scope.traffic.metered(values, to_client=True)
    total = root(dict(zip(requested, values, strict=True))) if on_client else values[0]
    return outputs, record_total(scope, start, total)


def _plan_steps(
    scope: Scope,
    step_id: tuple[str, int],
    steps: Sequence[tuple[str, list[int], Task]],
    outputs: list[ShardedData],
) -> tuple[list[tuple[Any, ...]], TaskGraph]:
    """Return the tree's leaves and a task for each group of each output, and fill in its keys.

    A leaf's value travels, so it leaves its outputs in the worker's mailbox for those tasks.
    """
    (name, serial), leaves = step_id, []
    tasks: dict[Key, Task] = {}
    pins: dict[Key, str] = {}
    # A group uses all its worker's threads, so the next one waits for it: started together, groups
    # would only fill the memory.
    predecessors: dict[str, list[TaskRef]] = defaultdict(list)
    for index, (address, shards, task) in enumerate(steps):
        leaf, size = (
            _name_leaf(scope.token, serial, index),
            scope.executor.get_thread_count(address),
        )
        groups = [shards[first : first + size] for first in range(0, len(shards), size)]
        keys = []
        for data, group in itertools.product(outputs, groups):
            keys.append(key := (f"dasktrain-kept-{scope.token}", serial, len(tasks)))
            tasks[key] = Task(key, _take_output, (name, address), key, TaskRef(leaf))
            pins[key] = address
            for item, shard in enumerate(group):
                data.keys[shard], data.item_indices[shard] = key, item if len(group) > 1 else None
        call = (
            (_store_outputs, task, (name, address), keys, size) if outputs else (_get_first, task)
        )
        leaves.append((*call, *predecessors[address]))
        predecessors[address] = list(map(TaskRef, keys or [leaf])) if len(shards) > 1 else []
    return leaves, TaskGraph(tasks, list(tasks), pins)


def _store_outputs(
    result: tuple[Any, ...], channel_id: ChannelId, keys: list[Key], size: int, *_: Any
) -> Partial:
    *outputs, partial = result
    groups = [each[i : i + size] for each in outputs for i in range(0, len(each), size)]
    for key, group in zip(keys, groups, strict=False):  # a worker with no shards has no keys
        get_channel(channel_id).store(key, group if len(group) > 1 else group[0])
    return partial


def _take_output(channel_id: ChannelId, key: Key, _: Partial) -> Any:
    return get_channel(channel_id).take(key)


def record_total(scope: Scope, start: float, total: Partial) -> Any:
    """Pass the timing records of a reduction that began at ``start`` on, and return its value."""
    scope.traffic.exchanged(total.hops)
    scope.meter.reduced(start, time.time(), total.runs, total.hops_to(CLIENT, None), scope.executor)
    return total.value


def _get_first(value: Any, *_: Any) -> Any:
    return value


def run_chunk(chunk: Callable[..., Any], args: tuple[Any, ...], *parts: Any) -> Partial:
    if isinstance(parts[0], Bundle):
        return run_leaf(lambda: add([chunk(member, *args) for member in parts[0].members]))
    return run_leaf(chunk, *parts, *args)


def _run_group(
    values: dict[Key, Any], channel_id: Any, calls: list[Task], combine: Combine, output_count: int
) -> Any:
    channel = channel_id and get_channel(channel_id)
    partials = channel.map(lambda call: call(values), calls) if channel else [calls[0](values)]
    return _merge_outputs(channel, combine, partials, output_count)


def _merge_outputs(channel: Any, combine: Combine, partials: list[Partial], count: int) -> Any:
    """Return a step's result, from shards' results that each start with ``count`` outputs."""
    if not count:
        return merge_in_memory(channel, combine, partials)
    *outputs, sums = map(list, zip(*(partial.value for partial in partials), strict=True))
    partials = [
        replace(partial, value=value) for partial, value in zip(partials, sums, strict=True)
    ]
    return *outputs, merge_in_memory(channel, combine, partials)


def merge_in_memory(channel: Channel, combine: Combine, partials: list[Partial]) -> Partial:
    """Merge one worker's partial results, in an order that does not depend on thread timing."""
    merge = functools.partial(run_merge, combine, level=0)
    if len(partials) > _SERIAL_MERGE_COUNT:
        size = math.isqrt(len(partials) - 1) + 1
        partials = channel.map(
            merge, [partials[i : i + size] for i in range(0, len(partials), size)]
        )
    return merge(partials) if len(partials) > 1 else partials[0]


@functools.cache
def tree_shape(n_shards: int, depth: int) -> tuple[int, int]:
    """Return the fan-in and the levels of the deepest even tree with at most ``depth`` levels."""
    fan_in = 2
    # Dask counts levels with this logarithm, which can round up past an exact power.
    while (levels := max(1, math.ceil(math.log(n_shards, fan_in)))) > depth:
        fan_in += 1
    return fan_in, levels


def build_tree(
    token: str,
    serial: int,
    leaves: Sequence[tuple[Any, ...]],
    addresses: Sequence[str],
    combine: Callable[[list[Any]], Any],
    depth: int,
) -> TaskGraph:
    """Return a reduction's graph: one task for each leaf, pinned to its worker, and the levels."""
    graph, leaf_of, root = _lay_out_tree(token, len(leaves), combine, depth)
    # Rounds share their keys' names and differ in a number: the scheduler keeps a record of every
    # name for ever. Each leaf replaces the task that would read it, which halves their cost.
    keys = {
        key: _name_leaf(token, serial, leaf_of[key])
        if key in leaf_of
        else (f"dasktrain-sum-{token}", serial, i)
        for i, key in enumerate(graph)
    }
    tasks = {
        new: Task(new, *leaves[leaf_of[key]]) if key in leaf_of else _renamed(graph[key], new, keys)
        for key, new in keys.items()
    }
    pinned = {keys[key]: addresses[i] for key, i in leaf_of.items()}
    return TaskGraph(tasks, [keys[root]], pinned, strict=True)


def _name_leaf(token: str, serial: int, index: int) -> Key:
    return f"dasktrain-shard-{token}", serial, index


@functools.lru_cache(maxsize=8)
def _lay_out_tree(
    token: str, n_leaves: int, combine: Callable[[list[Any]], Any], depth: int
) -> tuple[dict[Any, Any], dict[Any, int], Any]:
    """Return Dask's graph, which of its tasks read which leaf, and its root: once for a fit."""
    sources = {(token, i): DataNode((token, i), None) for i in range(n_leaves)}
    array = da.Array(sources, token, ((1,) * n_leaves,), meta=_META)
    merge = functools.partial(_merge, combine)
    total = da.reduction(
        array,
        chunk=_unchanged,
        combine=merge,
        aggregate=merge,
        split_every=tree_shape(n_leaves, depth)[0],
        keepdims=True,
        concatenate=False,
        dtype=object,
        meta=_META,
        name="sum",
    )
    graph = {key: task for key, task in total.dask.items() if key not in sources}
    leaf_of = {
        key: min(task.dependencies)[1]
        for key, task in graph.items()
        if isinstance(task, Task) and task.dependencies <= sources.keys()
    }
    return graph, leaf_of, (total.name, 0)


def _renamed(task: Any, key: Any, keys: dict[Any, Any]) -> Task:
    if isinstance(task, Task):
        return task.substitute(keys, key=key)
    merge, parts = task  # Dask's older form of a task
    return Task(key, merge, List(*(TaskRef(keys[part]) for part in parts)))


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def _merge(
    combine: Callable[[list[Any]], Any], parts: Any, computing_meta: bool = False, **_: Any
) -> Any:
    if computing_meta:
        return _META
    return run_merge(combine, parts if isinstance(parts, list) else [parts])
