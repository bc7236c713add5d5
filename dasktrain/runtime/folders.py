"""The scratch directory that a scope has on each worker's disk."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.task_spec import Task
from dask.utils import format_bytes

from dasktrain.errors import ClusterError, WorkerLostError
from dasktrain.runtime import disk, scratch
from dasktrain.runtime.executor import Executor
from dasktrain.runtime.leases import Leases
from dasktrain.runtime.probe import get_address
from dasktrain.runtime.sharded import Lineage


class Folders:
    """The directories are created when first needed, and each lasts as long as its lease."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._leases = Leases(executor, "folder")
        self._paths: dict[str, str] = {}

    def writing(self, lineage: Lineage, addresses: Sequence[str], sizes: Sequence[int]) -> Lineage:
        """Return calls that write the results of others, or raise if the disks are too full."""
        needed: Counter[str] = Counter()
        for address, size in zip(addresses, sizes, strict=True):
            needed[address] += size
        self._leases.take(needed)
        results = self._executor.call(_prepare_directory, self._leases.keys, self._paths, needed)
        self._paths |= {address: path for address, path in results.items() if isinstance(path, str)}
        for address in needed:
            if isinstance(result := results.get(address), ClusterError):
                raise result
            if not isinstance(result, str):
                raise WorkerLostError(f"worker {address} does not answer")
        calls = [
            (disk.write, self._paths[address], needed[address], Task(None, *call))
            for call, address in zip(lineage.calls, addresses, strict=True)
        ]
        return replace(lineage, calls=calls)

    def delete(self, paths: list[str]) -> None:
        with suppress(ClusterError, OSError):  # a worker that closes removes its own directory
            self._executor.call(scratch.remove, paths)

    def clear(self) -> None:
        """Remove the directories. A task that is still running then has nowhere to write."""
        if self._paths:
            self.delete(list(self._paths.values()))
            self._paths.clear()
        self._leases.end()


def _prepare_directory(
    leases: dict[str, str], paths: dict[str, str], needed: Counter[str], dask_worker: Any = None
) -> str | None:
    """Return this worker's directory, once its disk has the ``needed`` bytes free."""
    if (address := get_address(dask_worker) if dask_worker else min(needed)) not in needed:
        return None
    parent = dask_worker.local_directory if dask_worker else scratch.get_parent_directory()
    try:
        os.makedirs(parent, exist_ok=True)
        if (free_bytes := shutil.disk_usage(parent).free) < needed[address]:
            problem = f"is too full: it has {format_bytes(free_bytes)} free"
            raise disk.make_disk_error(parent, needed[address], problem)
        if not dask_worker:
            return paths.get(address) or scratch.claim()
        key = leases[address]
        return scratch.make_on_worker(dask_worker, key, lambda _: key in dask_worker.data)
    except OSError as error:
        raise disk.make_disk_error(parent, needed[address], error) from None
