"""Let one run at a time have an output folder. A run that was killed must not keep it."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import psutil

from dasktrain.atomic import make_parent_directory
from pipelines.job.exits import BusyError
from pipelines.job.log import log
from pipelines.job.places import Place

LEASE_SECONDS = 60.0
_NAME = "_dasktrain_lock"


def lock_for(output: Place) -> FileLock | Lease:
    return (FileLock if output.is_local else Lease)(output / _NAME)


class FileLock:
    """The system's lock, which ends with its process. Unlike locket's, it leaves no file."""

    def __init__(self, place: Place) -> None:
        self._path = place.path

    def acquire(self) -> None:
        os.makedirs(folder := os.path.dirname(self._path), exist_ok=True)
        while True:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(self._descriptor)
                raise BusyError(f"Another run holds {folder}.") from None
            if self.is_held():  # and its last holder did not remove it as we opened it
                return
            os.close(self._descriptor)

    def is_held(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        if self.is_held():
            os.remove(self._path)
        os.close(self._descriptor)


class Lease:
    """A file that its holder keeps renewing, as an object store has no locks."""

    def __init__(self, place: Place) -> None:
        self._place, self._released = place, threading.Event()
        self._own = {"run": uuid.uuid4().hex, "host": _host(), "pid": os.getpid()}
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> None:
        if (holder := self._read()) is not None:
            if _is_alive(holder):
                raise BusyError(
                    f"Another run holds {self._place}: process {holder['pid']} on "
                    f"{holder['host'][0]}. If it was killed, that lapses in {LEASE_SECONDS:g} s."
                )
            log.warning("Taking over %s from a run that has ended.", self._place)
            with suppress(FileNotFoundError):
                self._place.fs.rm_file(self._place.path)
        make_parent_directory(self._place.fs, self._place.path)
        with suppress(FileExistsError):
            self._write("create")
        if not self.is_held():
            raise BusyError(f"Another run has just taken {self._place}.")
        self._renewer.start()

    def is_held(self) -> bool:
        return (self._read() or {}).get("run") == self._own["run"]

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        if self.is_held():
            self._place.fs.rm_file(self._place.path)

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(self._place.read_json())
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    def _write(self, mode: str) -> None:
        content = json.dumps(self._own | {"renewed": time.time()}).encode()
        self._place.fs.pipe_file(self._place.path, content, mode=mode)

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            try:
                if self.is_held():
                    self._write("overwrite")
            except Exception as error:  # each store has its own, and the next try may work
                log.warning("%s could not be renewed: %s", self._place, error)


def _host() -> list[Any]:
    """Containers can share a host's name and still not see one another's processes."""
    namespace = "/proc/self/ns/pid"
    inode = os.stat(namespace).st_ino if os.path.exists(namespace) else None
    return [socket.gethostname(), round(psutil.boot_time()), inode]


def _is_alive(holder: dict[str, Any]) -> bool:
    if time.time() - holder.get("renewed", 0) > LEASE_SECONDS:
        return False
    return holder["host"] != _host() or psutil.pid_exists(holder["pid"])
