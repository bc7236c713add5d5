"""The ways in which a run ends, and their exit codes."""

from __future__ import annotations

import errno
from enum import IntEnum

import click

import dasktrain as dt


class Exit(IntEnum):
    UNEXPECTED = 1
    BAD_SETTINGS = 2
    BAD_DATA = 3
    CLUSTER_FAILURE = 4
    REFUSED = 5
    BUSY = 6
    STORAGE_FAILURE = 7
    INTERRUPTED = 130
    TERMINATED = 143


class SettingsError(Exception):
    """A flag or a key is wrong, and running again will not help."""


class RefusedError(Exception):
    """The new model is worse than the one that it would replace."""


class BusyError(Exception):
    """Another run holds the output."""


class StorageError(Exception):
    """The output or the checkpoints could not be read or written."""


_CODES: list[tuple[tuple[type[BaseException], ...], Exit]] = [
    ((SettingsError, click.ClickException, dt.DivergenceError), Exit.BAD_SETTINGS),
    ((RefusedError,), Exit.REFUSED),
    ((BusyError,), Exit.BUSY),
    ((dt.ClusterError,), Exit.CLUSTER_FAILURE),
    ((ValueError, FileNotFoundError), Exit.BAD_DATA),
    ((StorageError, OSError), Exit.STORAGE_FAILURE),
]
# Their errors pass through fsspec as they are, and are not OSErrors.
_STORAGE_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "fsspec")


def is_storage_fault(error: BaseException | None) -> bool:
    """Readers and ``load`` put any error down to the file, with the first one as the cause."""
    if error is None or isinstance(error, FileNotFoundError):
        return False
    return (
        type(error).__module__.partition(".")[0] in _STORAGE_CLIENTS
        or isinstance(error, ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EIO)
        or is_storage_fault(error.__cause__)
    )


def exit_code(error: BaseException) -> Exit:
    code = next((code for kinds, code in _CODES if isinstance(error, kinds)), Exit.UNEXPECTED)
    if code in (Exit.UNEXPECTED, Exit.BAD_DATA) and is_storage_fault(error):
        return Exit.STORAGE_FAILURE
    return code
