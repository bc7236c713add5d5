"""The cluster of a run: a scheduler's, or local workers that outlast a signal to the group."""

from __future__ import annotations

import logging
import multiprocessing
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress

import dask
import fsspec
from dask.distributed import Client, KilledWorker
from dask.utils import parse_timedelta
from distributed.comm import CommClosedError, get_address_host

import dasktrain as dt
from pipelines.job.exits import SettingsError
from pipelines.job.log import log
from pipelines.job.places import Place
from pipelines.job.signals import Signals
from pipelines.local import local_client

# Terminals, systemd and `timeout` signal the workers too, but the checkpoint must still be gathered
# from them. They end when the client closes them, or dies.
_LEAVE_SIGNALS_TO_THE_CLIENT = """
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""


@contextmanager
def connected(
    signals: Signals, scheduler: str | None = None, memory_limit: str = "auto"
) -> Iterator[Client]:
    """Make a client active, and raise ``ClusterError`` for whatever is the cluster's fault."""
    with ExitStack() as stack:
        if scheduler:
            client = stack.enter_context(_connect(scheduler))
        else:
            client = stack.enter_context(_local(signals, memory_limit))
        signals.check()
        deserted = stack.enter_context(_watched(client))
        try:
            while not client.nthreads():
                time.sleep(0.2)
            yield client
        except Exception as error:
            if deserted.is_set():
                raise dt.ClusterError(
                    "The cluster has had no workers for stall-timeout."
                ) from error
            lost = isinstance(error, KilledWorker | CancelledError | CommClosedError)
            if lost or not (client.status == "running" or isinstance(error, dt.ClusterError)):
                raise dt.ClusterError(f"The cluster was lost: {error!r:.500}") from error
            raise


def _connect(scheduler: str) -> Client:
    try:
        get_address_host(scheduler)  # a client that fails on this stays behind as the default one
        return Client(scheduler)
    except ValueError as error:
        raise SettingsError(f"--scheduler {scheduler} is not an address: {error}") from error
    except (OSError, RuntimeError) as error:
        raise dt.ClusterError(f"No scheduler answers at {scheduler}: {error}") from error


@contextmanager
def _local(signals: Signals, memory_limit: str) -> Iterator[Client]:
    others = set(multiprocessing.active_children())
    try:
        try:
            with signals.held():  # a cluster that is half started cannot be closed
                client = local_client(
                    memory_limit=memory_limit,
                    preload=[_LEAVE_SIGNALS_TO_THE_CLIENT],
                    silence_logs=logging.CRITICAL,
                )
        except (OSError, RuntimeError) as error:
            raise dt.ClusterError(f"The local workers did not start: {error}") from error
        try:
            yield client
        finally:
            # A worker that is slow to close must not undo a finished run, or hide an error.
            with signals.held(), suppress(OSError, RuntimeError):
                client.close()
    finally:  # or, on its way out, Python would send them SIGTERM and wait for ever
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()


@contextmanager
def _watched(client: Client) -> Iterator[threading.Event]:
    """Close a client whose workers are gone. A fit would notice, but a plain compute waits."""
    limit = parse_timedelta(dask.config.get("dasktrain.stall-timeout", "120s"))
    deserted, done = threading.Event(), threading.Event()

    def watch() -> None:
        seen_at = time.monotonic()
        while not done.wait(min(5, limit / 4)):
            with suppress(Exception):  # a scheduler that does not answer has no workers to offer
                seen_at = time.monotonic() if client.nthreads() else seen_at
            if time.monotonic() - seen_at > limit and not done.is_set():
                deserted.set()
                client.close()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield deserted
    finally:
        done.set()


def workers_share(client: Client, folder: Place) -> bool:
    """Say whether a file that each worker writes in a folder is there for the client to read."""
    probe = folder / f"probe-{uuid.uuid4().hex}"
    (probe / "client").write_json(None)

    # It is nested so that it travels by value: the workers need not have these scripts.
    def answer(url: str) -> str | None:
        with suppress(Exception):
            fs, path = fsspec.core.url_to_fs(url)
            fs.cat_file(f"{path}/client")
            fs.pipe_file(f"{path}/{(name := uuid.uuid4().hex)}", b"")
            return name
        return None

    answers, names = client.run(answer, probe.url), probe.names()
    probe.remove()
    if apart := [worker for worker, name in answers.items() if name not in names]:
        log.warning("%d of %d workers cannot write in %s.", len(apart), len(answers), folder)
    return not apart
