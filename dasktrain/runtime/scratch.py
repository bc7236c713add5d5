"""Temporary folders that go away even if whoever wanted them is killed.

Every reader of one copes with its loss, by making the contents again.
"""

from __future__ import annotations

import asyncio
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import dask
import locket

_PREFIX, _LOCK = "dasktrain-", ".owner"
_WATCH_SECONDS = 1.0

_locks: dict[str, Any] = {}


def get_parent_directory() -> str:
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


def claim() -> str:
    """Make a private folder in Dask's ``temporary-directory``, and remove those of dead owners."""
    os.makedirs(parent := get_parent_directory(), exist_ok=True)
    for path in glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*", _LOCK)):
        with suppress(OSError, locket.LockError):
            if _is_ours(folder := os.path.dirname(path)) and folder not in _locks:
                with locket.lock_file(path, timeout=0):
                    shutil.rmtree(folder)
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    _locks[folder] = locket.lock_file(os.path.join(folder, ".new"))
    _locks[folder].acquire()  # the system lets go of it when this process ends, however it does
    with suppress(PermissionError):  # Windows renames no open file
        os.rename(os.path.join(folder, ".new"), os.path.join(folder, _LOCK))
    return folder


def _is_ours(folder: str) -> bool:
    owner = os.lstat(folder).st_uid
    return not os.path.islink(folder) and (not hasattr(os, "getuid") or owner == os.getuid())


def age(path: str) -> float:
    return time.time() - os.stat(path).st_mtime


def remove(paths: list[str]) -> None:
    """Delete those of some files and folders that are on this host."""
    for path in paths:
        if lock := _locks.pop(path, None):
            lock.release()
        with suppress(OSError):
            (shutil.rmtree if os.path.isdir(path) else os.remove)(path)


def make_on_worker(worker: Any, name: str, is_wanted: Callable[[str], bool]) -> str:
    """Return a folder in a worker's own, which lasts while ``is_wanted(folder)``.

    Dask removes it if the worker is killed.
    """
    folder = os.path.join(worker.local_directory, name)

    async def watch() -> None:
        with suppress(FileNotFoundError):
            while os.path.isdir(folder) and is_wanted(folder):
                await asyncio.sleep(_WATCH_SECONDS)
            await asyncio.to_thread(remove, [folder])

    with suppress(FileExistsError):
        os.makedirs(folder, 0o700)
        worker.loop.add_callback(watch)
    return folder
