"""Spill held values to disk where there is no cluster, as a Dask worker would."""

from __future__ import annotations

import threading
from typing import Any

from dask.sizeof import sizeof

from dasktrain.runtime import disk, scratch

# Input chunks get the lower fraction of memory, as shards are built beside them.
_INPUT_FRACTION, _TOTAL_FRACTION = 0.25, 0.7
_MIN_SPILL_BYTES = 2**12


def get_memory_limit() -> int:
    """Return the least of the machine's memory, the container's limit and ``RLIMIT_RSS``."""
    from distributed import system  # slow to import

    return int(system.MEMORY_LIMIT)


class SpillBuffer:
    """Counts the bytes held in memory, and writes the values that exceed the limit to ``files``."""

    def __init__(self) -> None:
        self.files: dict[Any, disk.File] = {}
        self._sizes: dict[Any, int] = {}
        self._memory_bytes = 0
        self._directory: str | None = None
        self._lock = threading.Lock()

    def store(self, key: Any, is_input: bool, key_count: int, value: Any) -> Any:
        """Return ``value`` if it may stay in memory, and otherwise None.

        Tasks call this, for ``key_count`` values of about the same size.
        """
        if (size := sizeof(value)) < _MIN_SPILL_BYTES:
            return value
        limit = get_memory_limit() * (_INPUT_FRACTION if is_input else _TOTAL_FRACTION)
        with self._lock:
            self._sizes[key] = size
            if self._memory_bytes + size <= limit:
                self._memory_bytes += size
                return value
            needed_bytes = max(size, size * key_count - self._memory_bytes)
            try:
                directory = self._directory = self._directory or scratch.claim()
            except OSError as error:
                parent = scratch.get_parent_directory()
                raise disk.make_disk_error(parent, needed_bytes, error) from None
        self.files[key] = disk.write(directory, needed_bytes, value)
        return None

    def discard(self, key: Any) -> None:
        with self._lock:
            size = self._sizes.pop(key, 0)
            if file := self.files.pop(key, None):
                scratch.remove([file.path])
            else:
                self._memory_bytes -= size

    def close(self) -> None:
        if self._directory:
            scratch.remove([self._directory])
