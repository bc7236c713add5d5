"""What a scope keeps on each GPU: a *shelf* of values by name, in the worker's process.

Dask does not hold these. A worker that is short of memory evicts keys whatever they weigh, which
would copy a GPU's whole shard into that memory, and back in the next round.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dasktrain.errors import ClusterError, ShardLostError, WorkerLostError
from dasktrain.gpu import memory
from dasktrain.runtime.executor import Executor
from dasktrain.runtime.leases import Leases
from dasktrain.runtime.probe import get_address

#: A shelf, and a name on it.
Slot = tuple[str, str]
_WATCH_SECONDS = 1.0

_shelves: dict[str, dict[str, Any]] = {}


class Shelves:
    """The client's side. A shelf goes by the key of its lease."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._leases = executor, Leases(executor, "shelf")

    def reserve(self, addresses: Sequence[str]) -> list[Slot]:
        if new := self._leases.take(addresses):
            opened = self._executor.call(
                _open, {address: self._leases.keys[address] for address in new}
            )
            if silent := [address for address in new if opened.get(address) is not True]:
                raise WorkerLostError(f"worker {silent[0]} does not answer")
        return [(self._leases.keys[address], uuid.uuid4().hex) for address in addresses]

    def free(self, slots: list[Slot]) -> None:
        self._tell(_free, slots)

    def clear(self) -> None:
        """A task that is still running then has nowhere to leave its result."""
        if self._leases.keys:
            self._tell(_close, list(self._leases.keys.values()))
            self._leases.end()

    def _tell(self, *call: Any) -> None:
        with suppress(ClusterError, OSError):  # the end of its lease closes a shelf too
            self._executor.call(*call)


def store(slot: Slot, value: Any) -> None:
    if (shelf := _shelves.get(slot[0])) is None:
        raise ShardLostError("a GPU's shards have been released")
    shelf[slot[1]] = value


def look_up(slot: Slot) -> Any:
    try:
        return _shelves[slot[0]][slot[1]]
    except KeyError:
        raise ShardLostError("a shard is no longer on its GPU") from None


def _open(keys: dict[str, str], dask_worker: Any = None) -> bool:
    key = keys.get(get_address(dask_worker)) if dask_worker else next(iter(keys.values()))

    async def watch(key: str) -> None:
        while key in _shelves and key in dask_worker.data:
            await asyncio.sleep(_WATCH_SECONDS)
        _close([key])

    if key is not None:
        _shelves[key] = {}
        if dask_worker:
            dask_worker.loop.add_callback(watch, key)
    return key is not None


def _free(slots: list[Slot]) -> None:
    for key, name in slots:
        _shelves.get(key, {}).pop(name, None)


def _close(keys: list[str]) -> None:
    if [key for key in keys if _shelves.pop(key, None) is not None]:
        memory.give_back()
