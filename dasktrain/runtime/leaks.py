"""Find what has been left on a cluster."""

from __future__ import annotations

import gc
import glob
import os
import time
from typing import Any

# Releases travel in batches, and a task that is running holds its inputs until it ends.
_PATIENCE_SECONDS = 5.0


def list_held(client: Any) -> set[str]:
    """Return the scheduler's tasks and datasets, and the workers' keys and dasktrain folders."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:  # a graph that was just submitted may still be on its way
        pending = {str(key) for key, state in list(client.futures.items()) if not state.done()}
        held = set(client.run_on_scheduler(_on_scheduler))
        if pending <= held or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    held.update(*client.run(_on_worker, on_error="ignore").values())
    return held | {f"dataset {name}" for name in client.list_datasets()}


def find_leaks(client: Any, before: set[str]) -> list[str]:
    """Return what is held now and was not ``before``, once releases have had time to arrive."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (leaked := list_held(client) - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.1)
    return sorted(leaked)


def _on_scheduler(dask_scheduler: Any) -> list[str]:
    return list(map(str, dask_scheduler.tasks))


def _on_worker(dask_worker: Any) -> list[str]:
    pattern = os.path.join(glob.escape(dask_worker.local_directory), "dasktrain-*")
    return [*map(str, dask_worker.data), *glob.glob(pattern)]
