"""The cluster that the scripts and the benchmarks use unless given one."""

from __future__ import annotations

from typing import Any

from dask.distributed import Client


def local_client(n_workers: int = 2, **options: Any) -> Client:
    """Start single-threaded worker processes, on loopback."""
    return Client(
        n_workers=n_workers, threads_per_worker=1, dashboard_address="127.0.0.1:0", **options
    )
