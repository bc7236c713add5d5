"""Read-only shards in a worker's own directory: written once, and mapped inside each task.

Dask's spilling writes a value again at every eviction, and reads all of it back for any use.
"""

from __future__ import annotations

import errno
import mmap
import os
import pickle
import uuid
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dasktrain.errors import ClusterError, ShardLostError
from dasktrain.runtime import scratch

_ALIGNMENT = 64


@dataclass(frozen=True)
class File:
    """A pickle, then each of its arrays. ``spans`` has the start and the length of each."""

    path: str
    spans: tuple[tuple[int, int], ...]


def write(directory: str, needed_bytes: int, value: Any) -> File:
    """Store a value. ``needed_bytes``, the total for the directory, is for the error."""
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(value, 5, buffer_callback=buffers.append)
    path, spans = os.path.join(directory, uuid.uuid4().hex), []
    try:
        with open(path, "wb") as file:
            for part in [memoryview(header), *(buffer.raw() for buffer in buffers)]:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans.append((file.tell(), file.write(part)))
    except FileNotFoundError:
        raise ShardLostError(f"the directory {directory} is gone") from None
    except OSError as error:
        scratch.remove([path])
        raise make_disk_error(os.path.dirname(directory), needed_bytes, error) from None
    return File(path, tuple(spans))


def read(file: File) -> Any:
    """Return the value. Its arrays are read-only, and the file is unmapped when they are freed."""
    try:
        with open(file.path, "rb") as source:
            size = max(start + length for start, length in file.spans)
            whole = memoryview(mmap.mmap(source.fileno(), size, access=mmap.ACCESS_READ))
    except (FileNotFoundError, ValueError):
        raise ShardLostError(f"the file {file.path} is gone, or cut short") from None
    header, *buffers = (whole[start : start + length] for start, length in file.spans)
    return pickle.loads(header, buffers=buffers)


def make_disk_error(directory: str, needed_bytes: int, problem: str | OSError) -> ClusterError:
    if isinstance(problem, OSError):
        is_full = problem.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "is full" if is_full else f"failed ({problem.strerror or problem})"
    return ClusterError(
        f"The data needs {format_bytes(needed_bytes)} of disk in {directory}, or more if it is "
        f"still being read, and that scratch disk {problem}. Free some space, or set the workers' "
        "local_directory (without a client, Dask's temporary-directory) to a larger disk."
    )
