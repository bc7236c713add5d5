"""All-to-all steps: each shard receives a message from every shard of some sharded data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasktrain.runtime.communicator import Communicator
from dasktrain.runtime.exchange import Exchange, ShuffleStep
from dasktrain.runtime.scope import Scope
from dasktrain.runtime.sharded import (
    InlineData,
    Placement,
    ShardedData,
    StorageLevel,
    get_addresses,
    group_by_worker,
)
from dasktrain.sums import add


@dataclass(frozen=True)
class Source:
    """Sharded data whose messages go to groups of shards. A group's shards share one inbox.

    ``groups`` has each receiving shard's group. ``links[sender, group]`` says whether there is a
    message, and None is all pairs. ``pack(*values, groups)`` returns a sender's message for each of
    some groups. ``combine(messages, map_on_threads)`` makes an inbox, which by default is the list.
    """

    pack: Callable[..., list[Any]]
    datasets: Sequence[ShardedData]
    groups: np.ndarray
    links: np.ndarray | None = None
    combine: Callable[..., Any] | None = None


@dataclass(frozen=True)
class ShuffleResult:
    """The persisted outputs, the bytes of each one's shards, and the sum of the partial results."""

    outputs: list[ShardedData]
    sizes: list[list[int]]
    total: Any


def all_to_all(
    scope: Scope,
    function: Callable[..., Any],
    placement: Placement,
    sources: Sequence[Source | tuple[Any, ...]] = (),
    inputs: Sequence[ShardedData] = (),
    args: tuple[Any, ...] = (),
    *,
    reply: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
    reply_links: np.ndarray | None = None,
    reply_bytes: float = 0,
    output_count: int = 1,
    expected_bytes: float | Sequence[float] = 0,
    message_bytes: float | None = None,
    depth: int = 2,
) -> ShuffleResult:
    """Call ``function(shard, *inboxes, *values, *args)`` for each shard of ``placement``.

    It gets an inbox for each source and its value of each input, and returns ``output_count``
    values to persist and then a partial result. For a source ``(pack, *datasets)``, the inbox is a
    list of each sender's ``pack(*values, shard)``. Outputs have no lineage, and have the storage
    level for ``expected_bytes``, which may be given for each. The shards go in batches, of a round
    trip each, that let the ``message_bytes`` fit in memory: by default one, unless data is on disk.

    A ``reply`` of ``(pack, finish)`` adds a second exchange, from each shard to those in its row of
    ``reply_links``, or to all. ``function`` then returns one intermediate value to pack, and
    ``finish(shard, inbox, intermediate, *values, *args)`` returns the results. That takes no more
    round trips unless there are batches. Those persist the intermediates, of ``reply_bytes``.
    """
    addresses = get_addresses(placement)
    singletons = np.arange(len(addresses))
    grouped = [
        source
        if isinstance(source, Source)
        else Source(partial(_pack_each, source[0]), source[1:], singletons)
        for source in sources
    ]
    if message_bytes is None:
        datasets = [*inputs, *(data for source in grouped for data in source.datasets)]
        levels = {
            scope.choose_level(np.max(expected_bytes).item()),
            *(data.level for data in datasets),
        }
        message_bytes = math.inf if StorageLevel.DISK in levels else 0
    batches = _split_batches(scope, addresses, message_bytes)
    run = partial(_run_batches, scope, addresses, batches, args, depth)
    if reply is None:
        return run(grouped, inputs, function, None, output_count, expected_bytes)
    pack, finish = reply
    replies = partial(Source, partial(_pack_each, pack), groups=singletons, links=reply_links)
    if len(batches) == 1:
        return run(grouped, inputs, function, (replies(()), finish), output_count, expected_bytes)
    keep = partial(_keep_intermediate, function)
    with scope.open_child_scope() as retained:
        kept = run(grouped, inputs, keep, None, 1, reply_bytes).outputs
        result = run([replies(kept)], [*kept, *inputs], finish, None, output_count, expected_bytes)
        retained += result.outputs
    return result


def _split_batches(scope: Scope, addresses: list[str], message_bytes: float) -> list[np.ndarray]:
    """Return the fewest batches whose messages fit in memory, with a shard for each thread."""
    batch_count = math.ceil(len(addresses) / scope.n_threads)
    if message_bytes < math.inf:
        batch_count = min(batch_count, math.ceil(3 * message_bytes / scope.memory_budget_bytes))
    if batch_count <= 1:
        return [np.arange(len(addresses))]
    batch_indices = np.empty(len(addresses), int)
    for address, shards in group_by_worker(addresses).items():
        thread_count = scope.executor.get_thread_count(address)
        batch_indices[shards] = np.arange(len(shards)) // thread_count % batch_count
    return [np.flatnonzero(batch_indices == index) for index in np.unique(batch_indices)]


def _run_batches(
    scope: Scope,
    addresses: list[str],
    batches: list[np.ndarray],
    args: tuple[Any, ...],
    depth: int,
    sources: Sequence[Source],
    inputs: Sequence[ShardedData],
    function: Callable[..., Any],
    reply: tuple[Source, Callable[..., Any]] | None,
    output_count: int,
    expected_bytes: float | Sequence[float],
) -> ShuffleResult:
    datasets = list(dict.fromkeys([*inputs, *(d for source in sources for d in source.datasets)]))
    input_indices = [1 + datasets.index(data) for data in inputs]
    columns: list[list[ShardedData]] = [[] for _ in range(output_count)]
    sizes, total = np.zeros((output_count, len(addresses)), np.int64), None
    with scope.open_child_scope() as retained:
        shared = scope.share_arguments(args, list(dict.fromkeys(addresses)) * len(batches))
        run = partial(Communicator.run, args=(shared,), output_count=output_count, depth=depth)
        for batch in batches:
            exchanges = [_plan_exchange(source, datasets, batch) for source in sources]
            second = reply and (_plan_exchange(reply[0], datasets, batch), reply[1])
            step = ShuffleStep(exchanges, input_indices, function, second, output_count)
            receivers = InlineData.create(batch.tolist(), [addresses[i] for i in batch])
            outputs, (partial_sum, shard_sizes) = run(scope, step, receivers, *datasets)
            total = add([total, partial_sum])
            for shard, output_sizes in shard_sizes:
                sizes[:, shard] = output_sizes
            for index, n_bytes in enumerate(np.broadcast_to(expected_bytes, output_count).tolist()):
                batch_sizes = sizes[index, batch].tolist()
                columns[index].append(scope.apply_level(outputs[index], batch_sizes, n_bytes))
        order = np.argsort(np.concatenate(batches)).tolist()
        retained += [scope.join(column, order) for column in columns]
    return ShuffleResult(retained, sizes.tolist(), total)


def _plan_exchange(source: Source, datasets: list[ShardedData], batch: np.ndarray) -> Exchange:
    """A source with no datasets is a reply, which the receivers send."""
    return Exchange(
        source.pack,
        [1 + datasets.index(data) for data in source.datasets] or [0],
        source.groups[batch],
        None if source.links is None else np.packbits(source.links, axis=1),
        source.combine,
        any(data.level is StorageLevel.DISK for data in source.datasets),
    )


def _pack_each(pack: Callable[..., Any], *args: Any) -> list[Any]:
    *values, shards = args
    return [pack(*values, shard) for shard in shards]


def _keep_intermediate(function: Callable[..., Any], *args: Any) -> tuple[Any, None]:
    return function(*args), None
