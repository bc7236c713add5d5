"""Move a scope's shards after workers have joined, left or changed speed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dasktrain._warm_up import warm_up_workers
from dasktrain.errors import WorkerLostError
from dasktrain.runtime.executor import Executor, same
from dasktrain.runtime.placement import assign_workers
from dasktrain.runtime.sharded import Lineage, ShardedData, StorageLevel

if TYPE_CHECKING:
    from dasktrain.runtime.scope import Scope


def is_lost(executor: Executor, parts: ShardedData) -> bool:
    """A retiring worker's keys stay in memory, as Dask copies them. Its files do not."""
    if parts.recomputable or _get_live_addresses(executor) >= set(parts.addresses):
        return False
    return not (parts.keys and executor.is_in_memory(parts.keys))


def rebalance_shards(scope: Scope, selected: list[ShardedData], warm_addresses: set[str]) -> None:
    """Spread ``selected`` over the workers whose code is loaded, updating ``warm_addresses``."""
    executor = scope.executor
    # Their tasks are pinned strictly, so Dask would wait for ever for the worker to return.
    if any(is_lost(executor, parts) for parts in selected):
        raise WorkerLostError("a worker that held training state is gone")
    alive = _get_live_addresses(executor)
    warm_addresses.update(*(parts.addresses for parts in scope.owned))
    if alive - warm_addresses:
        warm_addresses |= warm_up_workers(executor.call)
    workers = [w for w in executor.workers if w.address in warm_addresses]
    # Data that is aligned must stay so, even if only some of it moves before the workers change.
    for parts in scope.owned:
        planned = parts.targets or parts.addresses
        if scope.devices.gpus and alive >= set(planned):
            continue  # what is on a GPU, or beside one, stays there
        parts.targets = tuple(assign_workers(planned, workers or executor.workers))
    for parts in selected:
        if moving := [i for i, target in enumerate(parts.targets) if target != parts.addresses[i]]:
            move = _move_files if parts.level is StorageLevel.DISK else move_keys
            with scope.traffic.loading():
                move(scope, parts, moving, [parts.targets[i] for i in moving])
        parts.targets = ()


def _get_live_addresses(executor: Executor) -> set[str]:
    return {worker.address for worker in executor.workers}


def _move_files(scope: Scope, parts: Any, indices: list[int], addresses: list[str]) -> None:
    """Copy files from their workers, a few at a time, or make them again if those died."""
    alive = _get_live_addresses(scope.executor)
    lost = {
        i: new for i, new in zip(indices, addresses, strict=True) if parts.addresses[i] not in alive
    }
    if lost:
        lineage = replace(parts.lineage, calls=[parts.lineage.calls[i] for i in lost])
        _replace_files(scope, parts, lineage, lost)
    moving = [pair for pair in zip(indices, addresses, strict=True) if pair[0] not in lost]
    while moving:
        batch = {i: address for address, i in {address: i for i, address in moving}.items()}
        with scope.open_child_scope():
            reads = Lineage([(same, parts.ref(i)) for i in batch])
            copies = scope.run_pinned("move", reads, [parts.addresses[i] for i in batch])
            calls = [(same, copies.ref(slot)) for slot in range(len(batch))]
            _replace_files(scope, parts, Lineage(calls), batch)
        moving = [pair for pair in moving if pair[0] not in batch]


def _replace_files(
    scope: Scope, parts: ShardedData, lineage: Lineage, addresses: dict[int, str]
) -> None:
    old = [parts.locations[i].path for i in addresses]
    written = scope.write_files(
        lineage, list(addresses.values()), [parts.sizes[i] for i in addresses]
    )
    for (i, address), file in zip(addresses.items(), written, strict=True):
        parts.locations[i], parts.addresses[i] = file, address
    scope.folders.delete(old)


def move_keys(scope: Scope, parts: ShardedData, indices: list[int], addresses: list[str]) -> None:
    """Move the shards at ``indices`` to ``addresses``, under new keys."""
    calls = [(same, parts.ref(i)) for i in indices]
    if parts.recomputable:
        moved, work = scope.plan_tasks("move", calls, addresses)
        scope.executor.submit(work)
        scope.executor.wait(moved.keys)
    else:  # tasks look for these at their workers, so no other worker may steal the move
        moved = scope.run_pinned("move", Lineage(calls), addresses)
        scope.executor.unlinked([*moved.keys, *parts.keys])  # raises if a source is lost
    for slot, i in enumerate(indices):
        parts.keys[i], moved.keys[slot] = moved.keys[slot], parts.keys[i]
        parts.addresses[i] = addresses[slot]
        if parts.item_indices:
            parts.item_indices[i] = None
    moved.keys = list(set(moved.keys) - set(parts.keys))  # unmoved shards may share a key
    scope.release(moved)
