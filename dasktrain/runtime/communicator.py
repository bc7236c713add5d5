"""A step that runs one function on every worker, in the style of an MPI program.

The function uses its worker's threads, and exchanges messages with the other workers through the
channels' mailboxes. It may loop for as long as the data requires, and is still one task.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed, wait
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dasktrain.errors import WorkerLostError
from dasktrain.runtime import shelves
from dasktrain.runtime.channel import get_channel
from dasktrain.runtime.executor import Key, same
from dasktrain.runtime.probe import Hop, Partial, run_leaf
from dasktrain.runtime.reduction import Combine, defer, run_steps
from dasktrain.runtime.sharded import ShardedData, group_by_worker
from dasktrain.sums import add

if TYPE_CHECKING:
    from dasktrain.runtime.scope import Scope


class Communicator:
    """One of ``size`` workers in a step. ``shard_ranks`` has the rank of each shard, by input.

    Every worker must call the same collectives in the same order, from the thread that runs the
    function. A message must not be modified once it is sent or received.
    """

    def __init__(
        self, step: tuple[str, int], addresses: list[str], rank: int, shard_ranks: list[list[int]]
    ) -> None:
        self.rank, self.size, self.shard_ranks = rank, len(addresses), shard_ranks
        self._channel, self._serial = get_channel((step[0], addresses[rank])), step[1]
        self.thread_count, self._addresses = self._channel.thread_count, addresses
        self._collective_count = 0
        self._received_sizes: list[int] = []
        self._receive_seconds = self._join_seconds = 0.0
        self._pool_seconds = [0.0] * self.thread_count

    @staticmethod
    def run(
        scope: Scope,
        function: Callable[..., Any],
        *inputs: ShardedData,
        args: tuple[Any, ...] = (),
        output_count: int = 0,
        depth: int = 2,
    ) -> tuple[list[ShardedData], Any]:
        """Call ``function(communicator, *shards, *args)`` on each worker that has some input.

        Each of ``shards`` maps the indices of the worker's shards of one input to their values, and
        reads a file at each lookup. An item of ``args`` may be a reference to a held value.

        The function returns a partial result, after ``output_count`` lists if that is positive.
        Each list has a value for each local shard of the first input, and is persisted as by
        ``update_and_reduce``. Returns those outputs, and the sum of the partial results.
        """
        groups = list(map(group_by_worker, inputs))
        refs = [_get_refs(scope, data) for data in inputs]
        addresses = list(dict.fromkeys(address for group in groups for address in group))
        ranks = {address: rank for rank, address in enumerate(addresses)}
        shard_ranks = [[ranks[address] for address in data.addresses] for data in inputs]
        held = {
            i: Task(None, same, arg)
            for i, arg in enumerate(args)
            if isinstance(arg, TaskRef | GraphNode)
        }
        args = tuple(None if i in held else arg for i, arg in enumerate(args))
        with scope.open_child_scope() as retained, scope.channels.connect(addresses) as name:
            step, steps = (name, next(scope.serials)), []
            shared = scope.share_arguments(args, addresses)
            for rank, address in enumerate(addresses):
                local_refs = [
                    {i: input_refs[i] for i in group.get(address, ())}
                    for input_refs, group in zip(refs, groups, strict=True)
                ]
                nodes = [shared, *held.values(), *(r for d in local_refs for r, _ in d.values())]
                keys = list(Task(None, same, *nodes).dependencies)
                identity = (step, addresses, rank, shard_ranks)
                call = (_run_rank, identity, function, local_refs, shared, held, output_count)
                steps.append((address, groups[0].get(address, []), defer(keys, *call)))
            outputs, total = run_steps(
                scope, inputs[0].addresses, steps, output_count, add, depth, True
            )
            retained += outputs
        return outputs, total

    @staticmethod
    def run_on_gpus(
        scope: Scope, function: Callable[..., Any], *inputs: ShardedData, args: tuple[Any, ...] = ()
    ) -> tuple[ShardedData, Any]:
        """As ``run``, with one output, whose values stay on the workers' GPUs."""
        output = scope.reserve_gpu_slots(inputs[0].addresses)
        store = functools.partial(_store_on_gpu, function, output.locations)
        return output, Communicator.run(scope, store, *inputs, args=args)[1]

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return ``function(item)`` for each item, from up to ``thread_count`` threads at once."""
        items = list(items)
        results, indices = [None] * len(items), itertools.count()

        def run_items(thread_index: int) -> None:
            start = time.time()
            while (index := next(indices)) < len(items):
                if self._channel.is_closed:  # as after Ctrl-C, or an error in any thread
                    raise WorkerLostError("the step was abandoned")
                results[index] = function(items[index])
            self._pool_seconds[thread_index] += time.time() - start

        thread_indices = range(1, min(len(items), self.thread_count))
        futures = [self._channel.submit(run_items, index) for index in thread_indices]
        run_items(0)
        if futures:
            start = time.time()
            wait(futures, return_when="FIRST_EXCEPTION")
            self._join_seconds += time.time() - start
        for future in sorted(futures, key=lambda future: not future.done()):
            future.result()
        return results

    def send(self, rank: int, tag: Hashable, message: Any) -> None:
        """Start sending to another worker, with a ``tag`` unique there. Any thread may call it."""
        self._channel.send(self._addresses[rank], (self._serial, tag), message)

    def receive(self, tag: Hashable) -> Any:
        """Wait for the message that has ``tag``. Any thread may call this."""
        start = time.time()
        message = self._channel.receive((self._serial, tag), self._addresses)
        self._receive_seconds += time.time() - start
        self._received_sizes.append(sizeof(message))
        return message

    def all_to_all(self, messages: Sequence[Any]) -> list[Any]:
        """Send ``messages[rank]`` to each worker, and return the messages from them by rank."""
        tag = self._create_tag()
        for distance in range(1, self.size):
            target = (self.rank + distance) % self.size
            self.send(target, (tag, self.rank), messages[target])
        return [
            messages[source] if source == self.rank else self.receive((tag, source))
            for source in range(self.size)
        ]

    def all_gather(self, value: Any) -> list[Any]:
        """Return every worker's value, by rank, in ``log2(size)`` messages (Bruck et al., 1997)."""
        values = [value]
        for distance in self._list_distances():
            values += self._shift(-distance, values[: self.size - distance])
        return values[self.size - self.rank :] + values[: self.size - self.rank]

    def reduce_scatter(self, blocks: Sequence[Any], combine: Combine = add) -> Any:
        """Return the combination of every worker's ``blocks[rank]``.

        This is ``all_gather`` reversed: ``log2(size)`` messages carry ``size - 1`` blocks in all.
        """
        blocks = [*blocks[self.rank :], *blocks[: self.rank]]
        for distance in reversed(self._list_distances()):
            blocks, sent = blocks[:distance], blocks[distance:]
            for index, block in enumerate(self._shift(distance, sent)):
                blocks[index] = combine([blocks[index], block])
        return blocks[0]

    def all_reduce(self, value: Any, combine: Combine = add) -> Any:
        """Return the combination of every worker's value, with the same rounding on all of them.

        A worker sends the whole value ``log2(size)`` times, so this suits small values.
        """
        tag, power = self._create_tag(), 1 << (self.size.bit_length() - 1)
        # Recursive doubling needs a power of two, so each higher rank delegates to a lower one.
        partner = self.rank ^ power
        if self.rank >= power:
            self.send(partner, (tag, self.rank), value)
            return self.receive((tag, partner))
        if partner < self.size:
            value = combine([value, self.receive((tag, partner))])
        for peer in (self.rank ^ (1 << bit) for bit in range(power.bit_length() - 1)):
            self.send(peer, (tag, self.rank), value)
            other = self.receive((tag, peer))
            value = combine([value, other] if self.rank < peer else [other, value])
        if partner < self.size:
            self.send(partner, (tag, self.rank), value)
        return value

    def shift_ring(
        self,
        function: Callable[[int, int, Any], Any],
        values: Mapping[int, Any],
        copy: Callable[[Any], Any],
    ) -> dict[int, Any]:
        """Pass a value for each shard of the first input through all those shards, and return them.

        In each step, a shard replaces its value by ``function(shard, step, value)``, and then takes
        the next shard's unless that step was the last. It waits only for that value, so there is no
        barrier. ``function`` may modify the value: one from another worker is replaced by ``copy``.
        """
        tag, ranks, results = self._create_tag(), self.shard_ranks[0], dict(values)
        inboxes: dict[int, SimpleQueue[Any]] = {shard: SimpleQueue() for shard in values}

        def run_shards(shards: list[int]) -> float:
            busy_seconds = 0.0
            for step, shard in itertools.product(range(len(ranks)), shards):
                if not step:
                    value = values[shard]
                elif (shard + 1) % len(ranks) not in inboxes:
                    value = copy(self.receive((tag, step, shard)))
                elif (value := inboxes[shard].get()) is inboxes:
                    break
                start, target = time.time(), (shard - 1) % len(ranks)
                value = function(shard, step, value)
                busy_seconds += time.time() - start
                if step == len(ranks) - 1:
                    results[shard] = value
                elif target in inboxes:
                    inboxes[target].put(value)
                else:
                    self.send(ranks[target], (tag, step + 1, target), value)
            return busy_seconds

        shards, count = sorted(values), min(len(values), self.thread_count)
        if count <= 1:
            run_shards(shards)
            return results
        # This thread runs no shard, so that it can raise an error while others wait for messages.
        start, receive_seconds = time.time(), self._receive_seconds
        futures = [self._channel.submit(run_shards, shards[i::count]) for i in range(count)]
        try:
            for index, future in enumerate(as_completed(futures)):
                self._pool_seconds[index] += future.result()
                self._join_seconds -= future.result() * (index == 0)
        finally:
            for inbox in inboxes.values():
                inbox.put(inboxes)  # a sentinel, which ends the threads that an error left waiting
        self._join_seconds += time.time() - start
        self._receive_seconds = receive_seconds
        return results

    def _list_distances(self) -> list[int]:
        return [1 << bit for bit in range((self.size - 1).bit_length())]

    def _create_tag(self) -> Hashable:
        self._collective_count += 1
        return "collective", self._collective_count

    def _shift(self, distance: int, message: Any) -> Any:
        tag = self._create_tag()
        self.send((self.rank + distance) % self.size, tag, message)
        return self.receive(tag)

    def _call(self, function: Callable[..., Any], *args: Any) -> Partial:
        """Run the function, and record one run for each thread and one hop for all the messages.

        A record for each call and message would cost the client time in proportion to them.
        """
        if self.size > 1:
            self._channel.release_task_slot()
        with self._channel.run_once(self._serial):
            result = run_leaf(function, self, *args)
            self._channel.flush(self._addresses)
        shard_count = math.ceil(self.shard_ranks[0].count(self.rank) / self.thread_count)
        run = result.runs[0]._replace(shard_count=shard_count)
        own_seconds = run.end - run.start - self._join_seconds - self._receive_seconds
        busy_seconds = [*filter(None, self._pool_seconds[1:]), max(own_seconds, run.gc_seconds)]
        runs = [run._replace(end=run.start + seconds, gc_seconds=0.0) for seconds in busy_seconds]
        runs[-1] = runs[-1]._replace(gc_seconds=run.gc_seconds)
        start = max(run.start, run.end - self._receive_seconds)
        hop = Hop(0, start, run.end, sum(self._received_sizes), run.worker, self._channel.address)
        return replace(result, runs=runs, hops=[hop] if self._received_sizes else [])


#: What gives a task a value, and a shard's index in that value if it is a list of shards.
_ShardRef = tuple[Any, int | None]


def _get_refs(scope: Scope, data: ShardedData) -> list[_ShardRef]:
    """Shards that share a key share a graph node, so the client's work follows the workers."""
    if not data.keys:
        return [(ref, None) for ref in scope.refs(data)]
    refs = scope.get_key_refs(data)
    return list(itertools.zip_longest(map(refs.get, data.keys), data.item_indices))


class _LocalShards(Mapping[int, Any]):
    def __init__(self, refs: dict[int, _ShardRef], values: dict[Key, Any]) -> None:
        self._refs, self._values = refs, values
        self._groups: dict[int, list[Any]] = {}

    def __getitem__(self, index: int) -> Any:
        ref, item = self._refs[index]
        if item is None:
            return _resolve(ref, self._values)
        if id(ref) not in self._groups:
            self._groups[id(ref)] = _resolve(ref, self._values)
        return self._groups[id(ref)][item]

    def __iter__(self) -> Iterator[int]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)


def _resolve(ref: TaskRef | Task | DataNode, values: dict[Key, Any]) -> Any:
    return values[ref.key] if isinstance(ref, TaskRef) else ref(values)


def _store_on_gpu(
    function: Any, slots: list[Any], communicator: Communicator, shards: _LocalShards, *args: Any
) -> Any:
    values, partial = function(communicator, shards, *args)
    for index, value in zip(shards, values, strict=True):
        shelves.store(slots[index], value)
    return partial


def _run_rank(
    values: dict[Key, Any],
    identity: tuple[Any, ...],
    function: Callable[..., Any],
    local_refs: list[dict[int, _ShardRef]],
    shared: Any,
    held: dict[int, Task],
    output_count: int,
) -> Any:
    shards = [_LocalShards(refs, values) for refs in local_refs]
    args = [held[i](values) if i in held else arg for i, arg in enumerate(_resolve(shared, values))]
    result = Communicator(*identity)._call(function, *shards, *args)
    if not output_count:
        return result
    *outputs, total = result.value
    return *outputs, replace(result, value=total)
