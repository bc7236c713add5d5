"""The thread count of work in this process."""

import dask
import dask.system


def count_local_threads() -> int:
    return int(dask.config.get("num_workers", None) or dask.system.CPU_COUNT)
