"""Let a worker reuse its freed memory while rounds are running.

Dask starts workers with glibc told to hand every freed block back to the system at once, which
keeps idle workers small. A round frees and allocates the same few megabytes each time, so it would
spend two thirds of its time on page faults. While rounds keep coming, a bounded amount is kept
instead. A few seconds after the last, Dask's setting returns, even if the client has died.
"""

from __future__ import annotations

import ctypes
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_DASKS_TRIM_BYTES = 65536
_GLIBCS_MMAP_BYTES = 131072
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IDLE_SECONDS = 3.0

# A user who has chosen another setting keeps it.
_APPLIES = (
    os.environ.get("MALLOC_TRIM_THRESHOLD_") == str(_DASKS_TRIM_BYTES)
    and "MALLOC_MMAP_THRESHOLD_" not in os.environ
    and platform.libc_ver()[0] == "glibc"
)
_reusing = threading.Lock()
_last_use = 0.0
# An item for each running block. Unlike adding to a number, appending is atomic.
_running: list[None] = []


@contextmanager
def reuse_memory(memory_limit_bytes: int | None) -> Iterator[None]:
    """Keep freed blocks of up to 1/256 of the worker's limit, until no such block is running."""
    global _last_use
    _running.append(None)
    if _APPLIES and _reusing.acquire(blocking=False):
        largest = min(32 * 2**20, (memory_limit_bytes or 2**40) // 256)
        _set_thresholds(largest, 4 * largest)
        threading.Thread(target=_restore_when_idle, name="dasktrain-allocator", daemon=True).start()
    try:
        yield
    finally:
        _last_use = time.monotonic()
        _running.pop()


def _restore_when_idle() -> None:
    while _running or time.monotonic() < _last_use + _IDLE_SECONDS:
        time.sleep(_IDLE_SECONDS / 10)
    _set_thresholds(_GLIBCS_MMAP_BYTES, _DASKS_TRIM_BYTES)
    ctypes.CDLL(None).malloc_trim(0)
    _reusing.release()


def _set_thresholds(mmap_bytes: int, trim_bytes: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)
