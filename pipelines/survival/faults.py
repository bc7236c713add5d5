"""The faults. Each disturbs one fit on a ``LocalCluster`` of two worker processes, and returns it.

``Trial.run`` raises ``AssertionError`` unless the fit ends in the undisturbed model, and
``TimeoutError`` if it hangs. A seed decides the moment and the victim.
"""

from __future__ import annotations

import errno
import faulthandler
import io
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import fsspec
from dask.distributed import Client
from fsspec.implementations.local import LocalFileSystem

import dasktrain as dt
from pipelines.local import local_client
from pipelines.survival.families import FAMILIES, Trained

_EVERY_ROUND = {"dasktrain.checkpoint-interval": "0s"}
_HANG_SECONDS = 150


class StoppedError(Exception):
    pass


@contextmanager
def patient_cluster(**options: Any) -> Iterator[Client]:
    """``LocalCluster`` gives a worker up if it is down a set time after any of its deaths."""
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"}),
        local_client(silence_logs=logging.CRITICAL, **options) as client,
    ):
        yield client


class Trial:
    """One family's fit, and what it gives undisturbed."""

    def __init__(self, client: Client, name: str, n_rows: int, n_rounds: int = 8) -> None:
        self.client, self.name, self.n_rows, self.n_rounds = client, name, n_rows, n_rounds
        self.random = random.Random()
        self.folder = Path()
        self._dead: set[str] = set()
        self.wait_for_workers()
        self.fit()  # or loading the kernels would count as the fit's time
        ends, start = [], time.perf_counter()
        self.expected = self.fit(callback=lambda _: ends.append(time.perf_counter() - start))
        self.seconds = time.perf_counter() - start
        self.load_seconds = ends[0] - self.expected.report.rounds["seconds"][0]

    def fit(self, **options: Any) -> Trained:
        return FAMILIES[self.name].train(self.n_rows, self.n_rounds, **options)

    def run(self, fault: str, seed: int) -> Trained:
        self.random.seed(f"{self.name} {fault} {seed}")
        with tempfile.TemporaryDirectory() as folder, _deadline():
            self.folder = Path(folder)
            self.wait_for_workers()
            found = FAULTS[fault](self)
            self.wait_for_workers()
            differs = f"the model differs:\n{found.report}\nUndisturbed:\n{self.expected.report}"
            assert FAMILIES[self.name].agrees(found, self.expected), differs
            assert not (left := os.listdir(folder)), f"files were left: {left}"
        return found

    def wait_for_workers(self) -> None:
        while len(living := self.client.nthreads()) < 2 or self._dead & living.keys():
            time.sleep(0.05)
        self._dead.clear()

    def some_round(self) -> int:
        return self.random.randrange(2, self.n_rounds - 1)

    def find_victims(self, n_workers: int = 1) -> Callable[[], None]:
        """Return what kills some of the cluster's own worker processes. Nannies start others."""
        victims = dict(self.random.sample(sorted(self.client.run(os.getpid).items()), n_workers))

        def kill() -> None:
            self._dead |= victims.keys()
            for pid in victims.values():
                os.kill(pid, signal.SIGKILL)

        return kill

    def struck(self, harm: Callable[[], Any], earliest: float, latest: float) -> Trained:
        """Fit, and do some harm from another thread, so many seconds in.

        A fit that is ahead of time is harmed before its last round, so that none gets away.
        """
        now = threading.Event()
        delay = self.random.uniform(earliest, latest)

        def hurry(record: Any) -> None:
            if record.round == self.n_rounds - 1:
                now.set()

        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(lambda: (now.wait(delay), harm()))
            try:
                found = self.fit(callback=hurry)
            finally:
                now.set()
            done.result()
        return found

    def stopped_at(self, number: int, **options: Any) -> None:
        def stop(record: Any) -> None:
            if record.round == number:
                raise StoppedError

        with suppress(StoppedError):
            self.fit(callback=stop, **options)


@contextmanager
def _deadline() -> Iterator[None]:
    def give_up(*_: Any) -> None:
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        raise TimeoutError(f"the fit hung for {_HANG_SECONDS} s")

    previous = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, _HANG_SECONDS)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def worker_killed(trial: Trial) -> Trained:
    return trial.struck(trial.find_victims(), 0, trial.seconds)


def worker_killed_loading(trial: Trial) -> Trained:
    return trial.struck(trial.find_victims(), 0, trial.load_seconds)


def worker_killed_in_a_round(trial: Trial) -> Trained:
    return trial.struck(trial.find_victims(), trial.load_seconds, trial.seconds)


def worker_killed_in_a_checkpoint(trial: Trial) -> Trained:
    kill, left = trial.find_victims(), trial.some_round()

    def watch(record: logging.LogRecord) -> bool:
        nonlocal left
        if "gathering a checkpoint" in record.getMessage() and not (left := left - 1):
            kill()
        return False

    logger = logging.getLogger("dasktrain")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(watch)
    try:
        with dask.config.set(_EVERY_ROUND):
            found = trial.fit(checkpoint_dir=trial.folder)
    finally:
        logger.removeFilter(watch)
        logger.setLevel(level)
    assert left <= 0, "no worker was killed"
    return found


def all_workers_killed(trial: Trial) -> Trained:
    return trial.struck(trial.find_victims(2), 0, trial.seconds)


def cluster_restarted(trial: Trial) -> Trained:
    """Someone else calls ``Client.restart``, which also makes the scheduler forget every task."""
    with Client(trial.client.scheduler.address, set_as_default=False) as other:
        return trial.struck(other.restart, 0, trial.seconds)


def workers_added_and_retired(trial: Trial) -> Trained:
    client, cluster = trial.client, trial.client.cluster
    leaving = trial.random.choice(sorted(client.nthreads()))

    def replace() -> None:
        cluster.scale(3)
        client.wait_for_workers(3)
        name = client.scheduler_info(n_workers=-1)["workers"][leaving]["name"]
        client.retire_workers([leaving])
        cluster.sync(cluster.scale_down, [name])

    thread, first = threading.Thread(target=replace), trial.random.randrange(1, 3)

    def callback(record: Any) -> None:
        if record.round == first:
            thread.start()
        if record.round == first + 1:  # the new worker joins now, and the old leaves in mid-round
            while thread.is_alive() and len(client.nthreads()) < 3:
                time.sleep(0.01)

    try:
        return trial.fit(callback=callback)
    finally:
        thread.join()


def _client_signalled(trial: Trial, number: int) -> Trained:
    """The fit starts in another process, which is ended in mid-round, and is then run here."""
    last = trial.some_round()
    what = [trial.client.scheduler.address, trial.name, trial.n_rows, trial.n_rounds, trial.folder]
    # A killed client saves only at intervals, and a terminated one must save as it goes.
    interval = {"DASK_DASKTRAIN__CHECKPOINT_INTERVAL": "0s" if number == signal.SIGKILL else "1h"}
    command = [sys.executable, "-m", "pipelines.survival.client", *map(str, [*what, last + 2])]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | interval, cwd=Path(__file__).parents[2]
    ) as process:
        assert process.stdout is not None
        try:
            while int(process.stdout.readline()) < last:
                pass
            time.sleep(trial.random.uniform(0, trial.seconds - trial.load_seconds) / trial.n_rounds)
        finally:
            for _ in range(2):  # as `timeout` does
                process.send_signal(number)
                time.sleep(0.001)
    assert process.returncode == -number, f"the client ended with {process.returncode}"
    found = trial.fit(checkpoint_dir=trial.folder)
    assert found.report.resumed_from >= last - (number == signal.SIGKILL), "work was lost"
    return found


def client_killed(trial: Trial) -> Trained:
    return _client_signalled(trial, signal.SIGKILL)


def client_terminated(trial: Trial) -> Trained:
    return _client_signalled(trial, signal.SIGTERM)


class _SmallDisk(LocalFileSystem):
    """The local disk, on which a file may have ``room`` bytes."""

    protocol = "small"
    room = 2**62

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return str(path).removeprefix("small://")

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        return super().open(path, mode, **options) if "r" in mode else _SmallFile(path, "w")


class _SmallFile(io.FileIO):
    def write(self, data: Any) -> int:
        data = memoryview(data).cast("B")
        if (n_bytes := super().write(data[: max(0, _SmallDisk.room - self.tell())])) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return n_bytes


def checkpoint_disk_full(trial: Trial) -> Trained:
    """The fit goes on past the full disk. If it is then stopped, the last good file serves."""
    fsspec.register_implementation("small", _SmallDisk, clobber=True)
    full, url = trial.some_round(), f"small://{trial.folder}"

    def fill(record: Any) -> None:
        if record.round == full:
            (file,) = trial.folder.iterdir()
            _SmallDisk.room = trial.random.randrange(file.stat().st_size // 2)
        if record.round == full + 2:
            raise StoppedError

    try:
        with dask.config.set(_EVERY_ROUND), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with suppress(StoppedError):
                trial.fit(checkpoint_dir=url, callback=fill)
            found = trial.fit(checkpoint_dir=url)
    finally:
        _SmallDisk.room = 2**62
    assert any("No space left" in str(each.message) for each in caught), "nothing was said"
    assert found.report.resumed_from == full - 1, "the last good checkpoint was not used"
    return found


def _cut_short(trial: Trial, file: Path) -> None:
    os.truncate(file, trial.random.randrange(file.stat().st_size))


def checkpoint_cut_short(trial: Trial) -> Trained:
    trial.stopped_at(trial.some_round(), checkpoint_dir=trial.folder)
    _cut_short(trial, *trial.folder.iterdir())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = trial.fit(checkpoint_dir=trial.folder)
    assert any("damaged" in str(each.message) for each in caught), "nothing was said"
    return found


def model_cut_short(trial: Trial) -> Trained:
    if trial.expected.model is not None:
        dt.save(trial.expected.model, file := trial.folder / "model.dt")
        _cut_short(trial, file)
        try:
            said = f"half a model was loaded: {dt.load(file)}"
        except ValueError as error:
            said = str(error)
        assert said.startswith(f"{file} is not a dasktrain model, or is damaged"), said
        file.unlink()
    return trial.expected


FAULTS = {
    fault.__name__: fault
    for fault in (
        worker_killed,
        worker_killed_loading,
        worker_killed_in_a_round,
        worker_killed_in_a_checkpoint,
        all_workers_killed,
        cluster_restarted,
        workers_added_and_retired,
        client_killed,
        client_terminated,
        checkpoint_disk_full,
        checkpoint_cut_short,
        model_cut_short,
    )
}
