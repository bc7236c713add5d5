"""Find the active client, or start one."""

from __future__ import annotations

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import distributed

from dasktrain.runtime.executor import Worker
from dasktrain.runtime.health import describe_workers, make_worker
from dasktrain.runtime.session import get_session


@contextmanager
def active_client() -> Iterator[distributed.Client | None]:
    """Yield the client that work should go to, or None where there is none."""
    try:
        distributed.get_worker()
    except ValueError:
        pass
    else:
        # Inside a task. This gives up the task's thread, which our own tasks may need.
        with distributed.worker_client() as client, get_session(client).open():
            yield client
        return
    try:
        client = distributed.get_client()
    except ValueError:
        client = None
    with get_session(client).open() if client else nullcontext():
        yield client


def find_workers() -> list[Worker]:
    """Return the active client's workers, without waiting for any."""
    with active_client() as client:
        return [make_worker(*item) for item in describe_workers(client).items()] if client else []


@contextmanager
def connect(cluster: Any, **options: Any) -> Iterator[distributed.Client]:
    """Make a new client active: of a cluster or its address or, with None, of a new local one."""
    with (
        local_cluster(**options) if cluster is None else nullcontext(cluster) as found,
        distributed.Client(found) as client,
    ):
        yield client


def local_cluster(**options: Any) -> distributed.LocalCluster:
    """Start a quiet cluster that listens on loopback alone."""
    defaults = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
        "silence_logs": logging.CRITICAL,
    }
    # A terminal sends Ctrl-C to the workers too. They inherit this, and leave it to the client.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return distributed.LocalCluster(**defaults | options)
    finally:
        signal.signal(signal.SIGINT, handler)
