"""Try again after a lost worker, for as long as that gets anywhere."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dask.utils import format_bytes

from dasktrain.errors import (
    ClusterError,
    DeadlyTaskError,
    GpuFaultError,
    ShardLostError,
    WorkerLostError,
)
from dasktrain.runtime.progress import logger
from dasktrain.runtime.scope import Scope, open_scope
from dasktrain.runtime.sharded import Call

_Result = TypeVar("_Result")
_ATTEMPTS = 4


def retry_on_worker_loss(
    scope: Scope, attempt: Callable[[], _Result], progress: Callable[[], float] = lambda: 0
) -> _Result:
    """Return ``attempt()``, calling it again after each fault until ``progress()`` stands still."""
    failures, reached = 0, progress()
    while True:
        try:
            return attempt()
        except WorkerLostError as fault:
            if isinstance(fault, GpuFaultError):
                for error in filter(None, (fault, fault.__cause__)):
                    traceback.clear_frames(error.__traceback__)  # which hold the GPU's shards
                scope.devices.give_up(str(fault))
            if isinstance(fault, ShardLostError | GpuFaultError):
                scope.clear()
            failures = 1 if progress() > reached else failures + 1
            reached = progress()
            if failures >= _ATTEMPTS or isinstance(fault, DeadlyTaskError):
                raise ClusterError(_give_up(scope, fault)) from fault
            # As text: a handler that kept the exception would keep all that its frames hold.
            logger.warning("Recovering from a fault: %s", str(fault))
        scope.executor.refresh()


def run_in_scope(function: Callable[[Scope], _Result], *, local: bool = False) -> _Result:
    """Return ``function(scope)``, for work with no rounds. After a fault it starts again.

    The scope is on the active client or, with none or if ``local``, on Dask's threads.
    """
    with open_scope(local=local) as scope:

        def attempt() -> _Result:
            with scope.open_child_scope():
                return function(scope)

        return retry_on_worker_loss(scope, attempt)


def run_all(label: str, calls: Sequence[Call]) -> list[Any]:
    """Run independent calls on the active client, or on threads, and return their results."""
    return run_in_scope(lambda scope: scope.gather(scope.persist(label, calls))) if calls else []


def _give_up(scope: Scope, fault: WorkerLostError) -> str:
    limits = [worker.memory_bytes for worker in scope.executor.workers if worker.memory_bytes]
    limit = f" (they have {format_bytes(min(limits))})" if limits else ""
    return (
        f"The work was lost several times in a row; the last time, {fault}. If the workers run "
        f"out of memory{limit}, give them more, or use smaller chunks and a larger n_shards. If "
        "the input was scattered to a worker that is gone, create it again."
    )
