"""What a client sets up on a cluster while it has a scope open, and undoes after the last one.

Each worker takes part only after a handshake, which shows that it responds and that it has this
build of dasktrain: a worker that cannot unpickle a task dies, and another build may compute
another result. A scheduler plugin keeps an adaptive cluster from scaling down meanwhile.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import pkgutil
import signal
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import distributed
import psutil

from dasktrain._build import BUILD
from dasktrain.errors import ClusterError

# This call uses only the standard library, so a process without dasktrain can unpickle it.
_GET_BUILD = (pkgutil.resolve_name, "dasktrain._build:BUILD")
_LOOPBACK_ADDRESSES = ("://127.", "://[::1]", "://localhost", "inproc://")
_HANDSHAKE_SECONDS = 4.0
# An adaptive cluster adds a thread for every 10 pending tasks of unknown duration.
_PLACEHOLDER_COUNT = 40

_sessions: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()
# On a worker: its original SIGINT handler, under the id of each attached client.
_sigint_handlers: dict[str, Any] = {}


class WorkerHost(NamedTuple):
    """Whether a worker is on the client's loopback interface, and how far ahead its clock is."""

    is_local: bool
    clock_offset_seconds: float


class _ScaleDownGuard(distributed.SchedulerPlugin):
    """Rounds are short tasks, so an adaptive cluster would take the workers to be idle."""

    def __init__(self, client_id: str) -> None:
        self.name = f"dasktrain-{client_id}"

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        return []

    def remove_client(self, scheduler: Any, client: str) -> None:
        if self.name == f"dasktrain-{client}":
            scheduler.remove_plugin(self.name)


class Session:
    """One for each client, shared by its concurrent scopes."""

    def __init__(self, client: Any) -> None:
        self._client = weakref.proxy(client)
        self._lock = threading.RLock()
        self._scope_count = 0
        self._guard: _ScaleDownGuard | None = None
        self._placeholders: list[distributed.Future] = []
        self._handshakes: dict[str, concurrent.futures.Future[WorkerHost]] = {}
        self._deadlines: dict[str, float] = {}
        self._verified: set[str] = set()

    @contextmanager
    def open(self) -> Iterator[None]:
        with self._lock:
            self._scope_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._scope_count -= 1
                if not self._scope_count and self._guard:
                    self._close()

    def connect(self, addresses: Collection[str], *, wait: bool) -> dict[str, WorkerHost]:
        """Start the missing handshakes, and return the workers whose handshake has succeeded."""
        if not self._scope_count:  # cached data is being released
            with self.open():
                return self.connect(addresses, wait=True)
        with self._lock:
            if self._guard is None:
                self._submit(self._verify_build(None)).result()
                self._guard = _ScaleDownGuard(self._client.id)
                self._client.register_plugin(self._guard)
            if not addresses and not self._placeholders:
                # No worker has this resource, so the demand lasts until the session closes.
                name = f"dasktrain-placeholder-{uuid.uuid4().hex}"
                indices = range(_PLACEHOLDER_COUNT)
                self._placeholders = self._client.map(int, indices, key=name, resources={name: 1})
            for address in set(addresses) - self._handshakes.keys():
                self._deadlines.setdefault(address, time.monotonic() + _HANDSHAKE_SECONDS)
                self._handshakes[address] = self._submit(self._run_handshake(address))
            handshakes = {address: self._handshakes[address] for address in addresses}
        hosts = {}
        for address, handshake in handshakes.items():
            timeout = wait * max(0, self._deadlines.get(address, 0) - time.monotonic())
            if concurrent.futures.wait([handshake], timeout).done:
                try:
                    hosts[address] = handshake.result()
                except (OSError, concurrent.futures.CancelledError):  # it is dead or frozen
                    self._handshakes.pop(address, None)
        return hosts

    def call(self, addresses: Collection[str], *call: Any) -> dict[str, Any]:
        """Call a function on workers, and return the results that arrive within a few seconds."""
        futures = {address: self._submit(self._call(address, *call)) for address in addresses}
        concurrent.futures.wait(futures.values(), _HANDSHAKE_SECONDS)
        return {a: f.result() for a, f in futures.items() if f.done() and not f.exception()}

    def _submit(self, coroutine: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)

    async def _call(self, address: str | None, *call: Any) -> Any:
        if address is None:
            return await self._client.run_on_scheduler(*call)
        return (await self._client.run(*call, workers=[address]))[address]

    async def _verify_build(self, address: str | None) -> None:
        if (process := f"Worker {address}" if address else "The scheduler") in self._verified:
            return
        try:
            build = await self._call(address, *_GET_BUILD)
        except (ImportError, AttributeError):
            build = None
        if build != BUILD:
            raise ClusterError(
                f"{process} {f'has dasktrain {build}' if build else 'does not have dasktrain'}, "
                f"and the client has {BUILD}. Install the client's version on the scheduler and "
                "every worker, and restart them."
            )
        self._verified.add(process)

    async def _run_handshake(self, address: str) -> WorkerHost:
        await self._verify_build(address)
        identity, start = (self._client.id, os.getpid(), _get_network_id()), time.time()
        is_local, clock = await self._call(address, _attach, *identity)
        end = time.time()
        self._deadlines.pop(address, None)
        if not self._scope_count:  # a frozen worker may respond after the last scope has closed
            self._handshakes.pop(address, None)
            await self._call(address, _detach, self._client.id)
        is_local &= any(map(address.count, _LOOPBACK_ADDRESSES))
        return WorkerHost(is_local, 0.0 if start <= clock <= end else clock - (start + end) / 2)

    def _close(self) -> None:
        guard, self._guard, self._placeholders = self._guard, None, []
        handshakes = list(self._handshakes.items())
        finished = [address for address, handshake in handshakes if handshake.done()]
        self._handshakes = {a: handshake for a, handshake in handshakes if a not in finished}
        if guard and self._client.status == "running":
            with suppress(OSError, ValueError):  # an interrupt may have preceded the registration
                self.call(self._client.nthreads().keys() & finished, _detach, self._client.id)
                self._client.unregister_scheduler_plugin(guard.name)


def get_session(client: Any) -> Session:
    return _sessions.get(client) or _sessions.setdefault(client, Session(client))


def _get_network_id() -> tuple[str, ...]:
    """Identify this process's loopback interface: behind a tunnel, 127.0.0.1 is another host."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    except OSError:  # not Linux
        return (socket.gethostname(),)


def _attach(client_id: str, pid: int, network_id: Any, dask_worker: Any) -> tuple[bool, float]:
    """Return whether a worker shares the client's network, and its clock.

    A worker that the client started ignores SIGINT until ``_detach``. A terminal and Jupyter send
    it to the whole process group, and the worker would exit for good, with the state that the
    interrupted fit is about to save.
    """
    is_local = network_id == _get_network_id()
    if is_local and any(parent.pid == pid for parent in psutil.Process().parents()):
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        _sigint_handlers[client_id] = next(iter(_sigint_handlers.values()), handler)
        dask_worker.loop.add_callback(_detach_after_exit, client_id, pid)
    return is_local, time.time()


async def _detach_after_exit(client_id: str, pid: int) -> None:
    while client_id in _sigint_handlers and psutil.pid_exists(pid):
        await asyncio.sleep(1)
    _detach(client_id)


def _detach(client_id: str) -> None:
    if (handler := _sigint_handlers.pop(client_id, None)) is not None and not _sigint_handlers:
        signal.signal(signal.SIGINT, handler)
