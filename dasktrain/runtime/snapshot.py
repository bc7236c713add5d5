"""The last whole state of a fit: it serves recovery in memory, and resuming from a directory."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from dasktrain import archive
from dasktrain._build import BUILD
from dasktrain.atomic import remove_temporary_files, require_writable, resolve_url
from dasktrain.runtime.progress import logger
from dasktrain.runtime.settings import seconds
from dasktrain.urls import redact_text, redact_url

_KIND = "dasktrain checkpoint"
# Until a snapshot has been timed, and until a fault has been seen, these stand in for them.
_ASSUMED_SNAPSHOT_SECONDS, _ASSUMED_FAULT_INTERVAL_SECONDS = 0.02, 600.0
_MAX_FAULT_FREE_OVERHEAD = 0.03


@dataclass(frozen=True)
class Snapshot:
    """An algorithm's ``state``, as arrays and scalars by name, after ``n_rounds`` rounds."""

    n_rounds: int = 0
    state: dict[str, Any] | None = None


class SnapshotSchedule:
    """Young's (1974) interval, ``sqrt(2 * snapshot_seconds * mean_seconds_between_faults)``.

    The mean covers the last few faults, up to now, so it grows again once they stop.
    """

    def __init__(self) -> None:
        self._snapshot_seconds, self._snapshot_time = _ASSUMED_SNAPSHOT_SECONDS, time.monotonic()
        self._fault_times = deque([self._snapshot_time], maxlen=5)  # at first, with the start

    def record_fault(self) -> None:
        self._fault_times.append(time.monotonic())

    def record_snapshot(self, seconds: float) -> None:
        self._snapshot_seconds, self._snapshot_time = seconds, time.monotonic()

    def is_due(self) -> bool:
        now, cost = time.monotonic(), self._snapshot_seconds
        if fault_count := len(self._fault_times) - 1:
            interval = math.sqrt(2 * cost * (now - self._fault_times[0]) / fault_count)
        else:
            interval = math.sqrt(2 * cost * _ASSUMED_FAULT_INTERVAL_SECONDS)
            interval = max(interval, cost / _MAX_FAULT_FREE_OVERHEAD)
        return now - self._snapshot_time >= interval


class Checkpoint:
    """The file in ``directory`` that belongs to one set of data and settings, and to one build.

    Another build may give an algorithm's state another meaning, so it has a file of its own.
    Identical fits share the file, which the first to finish removes: each ``write`` restores it.
    """

    def __init__(self, directory: str | os.PathLike[str], identity: str) -> None:
        digest = xxhash.xxh3_128_hexdigest(f"{BUILD} {identity}".encode())
        name = f"dasktrain-{digest}.checkpoint"
        self._url = f"{os.fspath(directory).rstrip('/')}/{name}"
        self._interval = seconds("checkpoint-interval")
        self._written_at = time.monotonic()
        remove_temporary_files(self._url)  # a client that was killed while it wrote leaves one
        require_writable(self._url)

    def read(self) -> Snapshot:
        try:
            return Snapshot(**archive.read(self._url, _KIND))
        except FileNotFoundError:
            pass
        except (ValueError, TypeError) as error:
            warnings.warn(f"Training starts afresh. {error}", stacklevel=2)
        return Snapshot()

    def write(self, snapshot: Snapshot) -> None:
        """Save a snapshot, or warn: a full disk is no reason to throw hours of training away."""
        if snapshot.state is None:
            return
        try:
            archive.write(self._url, _KIND, vars(snapshot))
        except Exception as error:  # a store's client has exceptions of its own
            warnings.warn(
                f"{redact_url(self._url)} could not be saved: {redact_text(str(error))}. Any "
                "earlier checkpoint is whole, and the rounds since would have to be done again.",
                stacklevel=2,
            )
        else:
            logger.info("Saved a checkpoint after round %d", snapshot.n_rounds)
        self._written_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._written_at >= self._interval

    def remove(self) -> None:
        with suppress(Exception):  # the model is worth more than the tidiness
            fs, path = resolve_url(self._url)
            fs.rm_file(path)
