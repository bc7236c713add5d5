"""Key Numba's disk cache by the package's build, and make none of its faults an error.

Numba keys a kernel by its own file, so a change to a helper or a constant in another file would
leave the old machine code in use. It also writes an index before the code that the index names, so
a full disk or a concurrent process can pair a key with other code. Here each key has one file.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.serialize import dumps

from dasktrain._build import BUILD

_DIRECTORY_PREFIX = "dasktrain-kernels-"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def enable_cache(dispatcher: Any) -> Any:
    """Return a CPU or CUDA dispatcher, which caches its code on disk if that is possible."""
    if not hasattr(dispatcher, "enable_caching"):  # a simulator, or NUMBA_DISABLE_JIT
        return dispatcher
    try:
        dispatcher.enable_caching()
        cache = dispatcher._cache
        cache._cache_file = _KernelFiles(
            cache.cache_path, cache._impl.filename_base, cache._impl.locator.get_source_stamp()
        )
        cache.load_overload = _suppress_errors(cache.load_overload)
        cache.save_overload = _suppress_errors(cache.save_overload)
    except (RuntimeError, OSError, AttributeError):
        # No cache directory is writable, or this Numba has other internals.
        dispatcher._cache = NullCache()
    return dispatcher


def _suppress_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return None for any exception. To Numba that is a cache miss."""

    def call_function(*args: Any) -> Any:
        with suppress(Exception):
            return function(*args)

    return call_function


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class _KernelFiles:
    """One kernel's files, each a checksum and a pickle. It replaces ``IndexDataCacheFile``."""

    def __init__(self, cache_path: str, name: str, source_stamp: object) -> None:
        build = _compute_digest((BUILD, numba.__version__))
        self._directory = Path(cache_path, _DIRECTORY_PREFIX + build)
        self._name, self._source_stamp = name, source_stamp

    def load(self, key: Any) -> Any:
        content = self._get_path(key).read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(payload).digest() != checksum:  # corrupt machine code would crash
            return None
        source_stamp, stored_key, data = pickle.loads(payload)
        return data if (source_stamp, stored_key) == (self._source_stamp, key) else None

    def save(self, key: Any, data: Any) -> None:
        if not self._directory.exists():
            self._remove_stale_builds()
            self._directory.mkdir(exist_ok=True)
        payload = dumps((self._source_stamp, key, data))
        temporary_path = self._directory / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            os.replace(temporary_path, self._get_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)

    def flush(self) -> None:
        for path in self._directory.glob(f"{self._name}.*"):
            path.unlink(missing_ok=True)

    def _get_path(self, key: Any) -> Path:
        return self._directory / f"{self._name}.{_compute_digest((key, numba.config.BOUNDSCHECK))}"

    def _remove_stale_builds(self) -> None:
        """Keep the latest other build, which a process from before an upgrade may be using."""
        with suppress(OSError):  # another process may be removing them too
            builds = set(self._directory.parent.glob(f"{_DIRECTORY_PREFIX}*")) - {self._directory}
            for directory in sorted(builds, key=os.path.getmtime)[:-1]:
                shutil.rmtree(directory, ignore_errors=True)
