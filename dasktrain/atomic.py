"""Open files at paths and URLs, and write them atomically."""

from __future__ import annotations

import calendar
import errno
import io
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import fsspec
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from dasktrain.urls import redact_errors

try:
    import fcntl
except ImportError:  # on Windows
    fcntl = None  # type: ignore[assignment]

# A temporary file that cannot be locked counts as abandoned once it is unchanged for this long.
_ABANDONED_AFTER_SECONDS = 3600


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a path or URL for writing. It changes only if the block finishes, and all at once.

    The bytes go to a hidden temporary file in the same directory, which then replaces the target.
    Missing directories are created.

    Examples
    --------
    >>> import pathlib, tempfile, dasktrain as dt
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with dt.atomic_file(f"{directory}/scores.txt") as file:
    ...         _ = file.write(b"0.93")
    ...     pathlib.Path(directory, "scores.txt").read_text()
    '0.93'
    """
    with redact_errors(path):
        fs, target = _resolve_target(path)
        is_local, mode = isinstance(fs, LocalFileSystem), None
        with suppress(OSError):  # read once, as another process may delete the target at any time
            mode = os.stat(target).st_mode if is_local else None
        if mode is not None and stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, "It is a directory", os.fspath(path))
        if mode is not None and not stat.S_ISREG(mode):
            with open(target, "wb") as device:  # a device or a pipe must not be replaced
                yield device
            return
        make_parent_directory(fs, target)
        temporary_path = _make_temporary_path(target, ".tmp")
        try:
            with ExitStack() as locks:
                if is_local:
                    _create_locked_file(temporary_path, locks)
                with _open_for_writing(fs, temporary_path) as file:
                    if mode is not None:
                        os.chmod(temporary_path, stat.S_IMODE(mode))
                    yield file
                    if is_local:
                        file.flush()
                        os.fsync(file.fileno())
                replace_file(fs, temporary_path, target)
        except BaseException:
            with suppress(Exception):
                fs.rm_file(temporary_path)
            raise


def _create_locked_file(path: str, locks: ExitStack) -> None:
    """Mark ``path`` as in use, until ``locks`` closes or the process dies."""
    while fcntl is not None:
        file = locks.enter_context(open(path, "wb"))  # noqa: SIM115
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(path):  # or ``remove_temporary_files`` took the lock first
            return


def split_compression(path: str) -> tuple[str, str | None]:
    """Return ``path`` without a suffix such as ``.gz``, and fsspec's name of that compression."""
    stem, suffix = os.path.splitext(path)
    if compression := infer_compression(path):
        return stem, compression
    if suffix.lower() in (".lz4", ".zst"):
        raise ValueError(f"The library that compresses {suffix} files is not installed.")
    return path, None


@contextmanager
def open_compressed(file: IO[bytes], compression: str | None) -> Iterator[IO[bytes]]:
    """Yield a stream that compresses into ``file``, which stays open."""
    if compression is None:
        yield file
        return
    with compr[compression](_NonClosingFile(file), mode="w") as stream:
        yield stream


class _NonClosingFile(io.RawIOBase):
    """Some compressors close their file, which has yet to be synced and renamed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)


def resolve_url(url: str | os.PathLike[str]) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the path within it.

    No directory listing is cached, so a file that another process has replaced is seen as it is.
    """
    url = os.fspath(url)
    # Servers close idle FTP connections, and fsspec's cached file system would never reconnect.
    options = {"skip_instance_cache": True} if url.startswith("ftp://") else {}
    with redact_errors(url):
        try:
            fs, path = fsspec.core.url_to_fs(url, **options)
        except (OSError, ValueError, ImportError):
            raise
        except Exception as error:  # each client has its own exception for a rejected login
            raise OSError(f"{url} cannot be opened: {error}") from error
    fs.invalidate_cache()
    return fs, path


def make_parent_directory(fs: Any, path: str) -> None:
    """Create the directory of ``path``, except in an object store, where that makes a bucket."""
    if isinstance(fs, LocalFileSystem) or not _can_copy(fs):
        fs.makedirs(_split_name(path)[0], exist_ok=True)


def replace_file(fs: Any, source: str, target: str) -> None:
    """Move ``source`` to ``target``, which may exist."""
    if isinstance(fs, LocalFileSystem):
        os.replace(source, target)
        return
    try:
        fs.cp_file(source, target)  # the generic mv would take brackets in a name for a glob
    except NotImplementedError:
        _rename_file(fs, source, target)
    else:
        fs.rm_file(source)


def _rename_file(fs: Any, source: str, target: str) -> None:
    try:
        fs.mv(source, target)
    except Exception:  # some servers refuse to rename a file over another
        if not fs.isfile(target):
            raise
        fs.mv(target, backup_path := _make_temporary_path(target, ".old"))
        try:
            fs.mv(source, target)
        except BaseException:
            fs.mv(backup_path, target)
            raise
        fs.rm_file(backup_path)


def _open_for_writing(fs: Any, path: str) -> Any:
    try:
        return fs.open(path, "wb")
    except NotImplementedError:
        raise OSError(errno.EROFS, f"{type(fs).__name__} is read-only") from None


def _can_copy(fs: Any) -> bool:
    return getattr(fs.cp_file, "__func__", None) is not fsspec.AbstractFileSystem.cp_file


def _resolve_target(path: str | os.PathLike[str]) -> tuple[Any, str]:
    fs, target = resolve_url(path)
    # Write through a symbolic link, and keep it.
    return fs, os.path.realpath(target) if isinstance(fs, LocalFileSystem) else target


def _split_name(path: str) -> tuple[str, str]:
    """Return the directory, with its final separator, and the name. Windows has two separators."""
    name = path[max(path.rfind("/"), path.rfind(os.sep)) + 1 :]
    return path.removesuffix(name), name


def _get_temporary_prefix(name: str) -> str:
    return f".{os.fsencode(name)[:100].decode(errors='ignore')}."  # names are limited in bytes


def _make_temporary_path(target: str, suffix: str) -> str:
    directory, name = _split_name(target)
    return f"{directory}{_get_temporary_prefix(name)}{uuid.uuid4().hex}{suffix}"


def remove_temporary_files(path: str | os.PathLike[str]) -> None:
    """Delete the temporary files that killed writers of ``path`` left, and no live writer's."""
    fs, target = _resolve_target(path)
    directory, target_name = _split_name(target)
    with redact_errors(path), suppress(OSError):
        for sibling in fs.ls(directory, detail=False):
            name = _split_name(sibling)[1]  # an FTP listing has names, not paths
            if name.startswith(_get_temporary_prefix(target_name)) and name.endswith(".tmp"):
                with suppress(OSError):  # its writer may have just renamed it
                    _remove_if_abandoned(fs, directory + name)


def _remove_if_abandoned(fs: Any, path: str) -> None:
    if isinstance(fs, LocalFileSystem) and fcntl is not None:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass  # the file system has no locks
            else:
                fs.rm_file(path)
                return
    if time.time() - _get_modification_time(fs, path) > _ABANDONED_AFTER_SECONDS:
        fs.rm_file(path)


def _get_modification_time(fs: Any, path: str) -> float:
    """Return a POSIX timestamp, which is the current time if the file system keeps none."""
    with suppress(NotImplementedError):
        return float(fs.modified(path).timestamp())
    with suppress(KeyError, ValueError):  # FTP's format, in UTC
        return calendar.timegm(time.strptime(fs.info(path)["modify"][:14], "%Y%m%d%H%M%S"))
    return time.time()


def require_writable(path: str | os.PathLike[str]) -> None:
    """Find out now, and not after hours of training, if a file cannot be written."""

    class TrialError(Exception):
        pass

    with redact_errors(path):
        try:
            with suppress(TrialError), atomic_file(path):
                raise TrialError
        except Exception as error:  # each client has exceptions of its own
            reason = getattr(error, "strerror", None) or error
            raise ValueError(f"{path} cannot be written: {reason}") from error
