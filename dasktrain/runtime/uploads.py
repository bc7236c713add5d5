"""Send shards to the GPUs, once, and join those on each GPU into one.

The data is read, checked and sharded on all the cores first. A GPU then wants few shards, since
each costs a copy of the model's state in every round.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dasktrain.runtime.communicator import Communicator
from dasktrain.runtime.sharded import Bundle, InlineData, ShardedData

if TYPE_CHECKING:
    from dasktrain.runtime.scope import Scope

# The share of a worker's room that shards on their way to its GPU may take.
_WAVE_SHARE = 0.25


def upload(
    scope: Scope,
    data: ShardedData,
    sizes: Sequence[int],
    runs: Sequence[range],
    put: Callable[[Any], Any],
    join: Callable[[list[Any]], Any],
) -> ShardedData:
    addresses = scope.devices.assign_workers(len(runs))
    # For each run, its shards' waves and their indices in those.
    positions: list[list[tuple[int, int]]] = [[] for _ in runs]
    max_bytes, uploaded = _WAVE_SHARE * scope.memory_budget_bytes / scope.worker_count, []
    with scope.open_child_scope() as retained:
        for number, wave in enumerate(_waves(sizes, runs, addresses, max_bytes)):
            shards = [shard for _, shard in wave]
            targets = InlineData.create(shards, [addresses[run] for run, _ in wave])
            function = functools.partial(_put_wave, put, shards)
            uploaded.append(Communicator.run_on_gpus(scope, function, targets, data)[0])
            for index, (run, _) in enumerate(wave):
                positions[run].append((number, index))
        targets, function = InlineData.create(positions, addresses), functools.partial(_join, join)
        retained.append(Communicator.run_on_gpus(scope, function, targets, *uploaded)[0])
    return retained[0]


def _put_wave(
    put: Callable[[Any], Any],
    wave: list[int],
    communicator: Communicator,
    targets: Mapping[int, int],
    shards: Mapping[int, Any],
) -> tuple[list[Any], None]:
    """Send each shard in ``wave`` to its GPU's worker, which uploads it."""
    target_ranks, source_ranks = communicator.shard_ranks
    for shard, rank in zip(wave, target_ranks, strict=True):
        if source_ranks[shard] == communicator.rank != rank:
            communicator.send(rank, shard, shards[shard])

    def put_shard(shard: int) -> list[Any]:
        is_local = source_ranks[shard] == communicator.rank
        part = shards[shard] if is_local else communicator.receive(shard)
        return list(map(put, part.members if isinstance(part, Bundle) else [part]))

    return communicator.map(put_shard, targets.values()), None


def _join(
    join: Callable[[list[Any]], Any],
    _: Communicator,
    positions: Mapping[int, list[tuple[int, int]]],
    *waves: Mapping[int, list[Any]],
) -> tuple[list[Any], None]:
    runs = ([piece for w, i in run for piece in waves[w][i]] for run in positions.values())
    return list(map(join, runs)), None


def _waves(
    sizes: Sequence[int], runs: Sequence[range], addresses: Sequence[str], most_bytes: float
) -> Iterator[list[tuple[int, int]]]:
    """Yield pairs of run and part, for all the GPUs at once, and no more than a worker can hold."""
    wave: list[tuple[int, int]] = []
    loads: Counter[str] = Counter()
    for parts in itertools.zip_longest(*runs):
        for run, i in enumerate(parts):
            if i is not None:
                if loads[addresses[run]] and loads[addresses[run]] + sizes[i] > most_bytes:
                    yield wave
                    wave, loads = [], Counter()
                wave.append((run, i))
                loads[addresses[run]] += sizes[i]
    yield wave
