"""List the files that a path matches, and split them into blocks of whole lines."""

from __future__ import annotations

import asyncio
import glob
import io
import os
import pickle
import posixpath
import re
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

import fsspec
import locket
import pyarrow as pa
from dask.utils import parse_bytes
from fsspec.compression import compr
from fsspec.utils import infer_compression

from dasktrain.runtime import scratch
from dasktrain.runtime.probe import current_worker
from dasktrain.runtime.recovery import run_all
from dasktrain.runtime.scope import open_scope
from dasktrain.urls import redact_errors, redact_text, redact_url

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

#: The longest line that a reader accepts.
MAX_LINE_BYTES = 64 * 2**20
# A stream that decodes to at most this size is one block, and is not copied.
_SMALL_BYTES = 32 * 2**20
# A worker's decoded copy is removed once nothing has read it for this long.
_UNUSED_SECONDS = 600
# Checks that cost a request per file sample this many files.
_SAMPLE_FILE_COUNT = 20
_READ_AHEAD_BYTES = 2**20
_TABLE_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


@dataclass(frozen=True)
class File:
    """A file on any fsspec filesystem. Show it with ``str``: ``path`` may hold credentials.

    ``size`` is None if the server reports none. Text in an ``encoding`` is read as UTF-8.
    """

    fs: Any
    path: str
    size: int | None
    compression: str | None
    encoding: str | None = None
    copies: DecodedCopies | None = None
    copy_name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __repr__(self) -> str:
        return redact_url(self.path)

    @property
    def is_stream(self) -> bool:
        """Whether the source can only be read from its start."""
        return bool(self.compression or self.encoding or self.size is None)

    def open(self) -> Any:
        return open(self.copies.get_path(self), "rb") if self.copies else self.open_source()

    @contextmanager
    def open_source(self) -> Iterator[Any]:
        # By default a store reads tens of megabytes ahead, which would be fetched for each block.
        options = {} if self.is_stream else {"block_size": _READ_AHEAD_BYTES}
        with redact_errors(self.path), self.fs.open(self.path, "rb", **options) as raw:
            is_remote = isinstance(raw, fsspec.spec.AbstractBufferedFile)
            stream: Any = io.BufferedReader(raw) if is_remote else raw  # for readline(limit)
            # In a name such as t.parquet.gz, the suffix is usually the codec of the pages.
            if self.compression and not (".parq" in self.path and _peek_magic(stream) == b"PAR1"):
                stream = compr[self.compression](stream, mode="rb")
            if self.encoding:
                source = pa.PythonFile(stream, "r")
                stream = io.BufferedReader(
                    pa.transcoding_input_stream(source, self.encoding, "utf8")
                )
            yield stream

    def read_start(self, size: int) -> bytes:
        with self.open_source() as stream:
            return self.read_decoded(stream, size)

    def read_decoded(self, stream: IO[bytes], size: int) -> bytes:
        try:
            return stream.read(size)
        except Exception as error:  # each codec has exceptions of its own
            if not (codec := self.compression or self.encoding):
                raise
            raise ValueError(f"{self} cannot be read as {codec}: {error}") from error


def _peek_magic(stream: IO[bytes]) -> bytes:
    magic = stream.read(4)
    stream.seek(0)
    return magic


def find_files(
    paths: Paths, storage_options: dict[str, Any] | None = None, *, for_workers: bool = True
) -> list[File]:
    """Expand paths, globs, directories and URLs. Matches come in natural order: 2 before 10.

    Files that are ``for_workers`` to read must look the same from each worker.
    """
    files = []
    for url in [paths] if isinstance(paths, str | os.PathLike) else paths:
        with redact_errors(url):
            fs, path = fsspec.core.url_to_fs(os.fspath(url), **(storage_options or {}))
            fs.invalidate_cache()  # or a long-lived client would see a stale listing
            matches = (
                [path]
                if strip_query(path) != path or fs.isfile(path)
                else _expand_pattern(fs, path)
            )
            if not matches:
                problem = "holds no data files" if fs.isdir(path) else "matches no file"
                raise FileNotFoundError(f"{redact_url(url)} {problem}.")
            files += [File(fs, m, fs.size(m), infer_compression(strip_query(m))) for m in matches]
    if archive := next((file for file in files if file.compression == "zip"), None):
        # fsspec would read the first member and silently omit the rest.
        raise ValueError(f"{archive} is a zip archive. Unzip it, or read 'zip://*::{archive}'.")
    if not files:
        raise ValueError("The list of files to read is empty.")
    if for_workers:
        _require_visible(_sample_evenly(files))
    return files


def strip_query(path: str) -> str:
    """Remove an HTTP URL's query string. In any other path, ``?`` is a wildcard."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def strip_partitions(directory: str) -> str:
    """Remove trailing partition directories, such as ``/day=3``."""
    return re.sub(r"(/[^/=]+=[^/]*)+$", "", directory)


def _sample_evenly(items: list[Any]) -> list[Any]:
    return [*items[: -1 : len(items) // _SAMPLE_FILE_COUNT + 1], *items[-1:]]


def _expand_pattern(fs: Any, pattern: str) -> list[str]:
    paths: set[str] = set()
    for match in [pattern] if fs.isdir(pattern) else fs.glob(pattern):
        # A store may list a directory's placeholder object as a file.
        paths |= set(fs.find(match)) - {match} if fs.isdir(match) else {match}
    visible = sorted((path for path in paths if not _is_hidden(path, pattern)), key=_split_digits)
    _reject_table_formats(fs, [path for path in visible if path.endswith(".parquet")])
    return visible


def _is_hidden(path: str, pattern: str) -> bool:
    """Names that start with ``_`` or ``.`` are hidden, unless the pattern spells them out."""
    matched_names = Counter(path.split("/")) - Counter(pattern.split("/"))
    return any(re.match(r"\.|_[^=]*$", name) for name in matched_names)


def _split_digits(path: str) -> tuple[list[Any], str]:
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path


def _reject_table_formats(fs: Any, paths: list[str]) -> None:
    """Reject the data files of a table with a transaction log: they include deleted rows."""
    roots = _sample_evenly(sorted({strip_partitions(posixpath.dirname(path)) for path in paths}))
    for directory in {root.rsplit("/", depth)[0] for root in roots for depth in range(4)}:
        for name, log in _TABLE_LOGS.items():
            with suppress(OSError):  # a parent directory may not be readable
                if fs.glob(f"{glob.escape(directory)}/{log}"):
                    raise ValueError(
                        f"{redact_url(directory)} is a table in the {name} format, whose files "
                        "include deleted and replaced rows. Export it as plain Parquet."
                    )


def _require_visible(files: list[File]) -> None:
    with open_scope() as scope:
        # Pickled separately, so that a worker that lacks a filesystem's library can report it.
        results = (
            scope.executor.call(_check_on_worker, pickle.dumps(files))
            if scope.executor.remote
            else {}
        )
    for address, problem in results.items():
        # A log that is still growing differs on the client too. It is read up to its listed size.
        if isinstance(problem, str) and not (problem.startswith("sees") and _compare_sizes(files)):
            raise FileNotFoundError(
                f"Worker {address} {problem} Every worker must see the client's data: put it on "
                "storage that all share, such as an s3:// URL, with their credentials set."
            )


def _compare_sizes(files: list[File] | bytes) -> str | None:
    """Return what is wrong with the files, which may be pickled, in this process."""
    file: Any = "the files"
    try:
        for file in pickle.loads(files) if isinstance(files, bytes) else files:
            with redact_errors(file.path):
                file.fs.invalidate_cache(file.path)
                if (size := file.fs.size(file.path)) != file.size:
                    return f"sees {size:,} bytes in {file}, and the client {file.size:,}."
    except Exception as error:  # each store has exceptions of its own
        return redact_text(f"cannot see {file} ({type(error).__name__}: {error}).")
    return None


async def _check_on_worker(pickled_files: bytes) -> str | None:
    return await asyncio.to_thread(_compare_sizes, pickled_files)  # a store may be slow


class DecodedCopies:
    """Seekable copies of streams, each written by the first task on a host that needs it.

    Their private directory is removed when the client drops the last reference to this object.
    """

    def __init__(self) -> None:
        self._directory = directory = scratch.claim()
        owner = os.getpid()  # a forked child must not remove it
        weakref.finalize(self, lambda: scratch.remove([directory] if os.getpid() == owner else []))

    def get_path(self, file: File) -> str:
        directory = self._directory
        if not os.path.isdir(directory) and (worker := current_worker()):  # on another host
            directory = scratch.make_on_worker(worker, os.path.basename(directory), _is_in_use)
        os.makedirs(directory, mode=0o700, exist_ok=True)
        os.utime(directory)
        path = os.path.join(directory, file.copy_name)
        if not os.path.exists(path):
            with locket.lock_file(f"{path}.lock"):
                if not os.path.exists(path):
                    self._write(file, path)
        return path

    def _write(self, file: File, path: str) -> None:
        with file.open_source() as source, open(f"{path}.part", "wb") as target:
            while data := file.read_decoded(source, 2**22):
                try:
                    target.write(data)
                    os.utime(os.path.dirname(path))  # or a long stream's directory would expire
                except OSError as error:
                    raise OSError(
                        f"Unpacking {file} into {os.path.dirname(path)} failed: {error}. Set "
                        "temporary-directory, in Dask's configuration, to a disk with free space."
                    ) from error
        os.replace(f"{path}.part", path)


def _is_in_use(directory: str) -> bool:
    return scratch.age(directory) < _UNUSED_SECONDS


@dataclass(frozen=True)
class Block:
    """The lines of a file that start at offsets in ``[start, stop)``."""

    file: File
    start: int
    stop: int

    def read(self, check_limit: bool = True) -> bytes:
        """Without ``check_limit``, a last line over ``MAX_LINE_BYTES`` is truncated past it."""
        with self.file.open() as stream:
            size = self.stop - self.start
            if self.start > 0:
                stream.seek(self.start - 1)
                size += 1 - len(stream.readline(size + 1))
            if size <= 0:
                return b""
            data = stream.read(size)
            data += b"" if data.endswith(b"\n") else stream.readline(MAX_LINE_BYTES + 1)
        if len(data) - 1 - data.rfind(b"\n", 0, -1) > MAX_LINE_BYTES:
            if b"\r" in data[-MAX_LINE_BYTES:-2]:
                raise ValueError(
                    f"{self.file} is too large to have lines that end in a bare carriage return. "
                    "Convert them to newlines."
                )
            if check_limit:
                raise ValueError(
                    f"{self.file} has a line of over {MAX_LINE_BYTES:,} bytes, the limit, at byte "
                    f"{self.stop:,}."
                )
        return data


def parse_blocksize(blocksize: int | str | None) -> int | None:
    block_bytes = None if blocksize is None else parse_bytes(blocksize)
    if block_bytes is not None and block_bytes < 1:
        raise ValueError(f"blocksize must be at least 1 byte, not {blocksize!r}.")
    return block_bytes


def cut_blocks(
    files: list[File], block_bytes: int | None, max_bytes: int = 32 * 2**20
) -> list[Block]:
    """Split files into blocks: by default about 16, each of 1 MiB to ``max_bytes``."""
    copies = DecodedCopies() if any(file.is_stream for file in files) else None
    files = [replace(file, copies=copies) if file.is_stream else file for file in files]
    small_bytes = block_bytes or _SMALL_BYTES
    calls = [(_measure_stream, file, small_bytes) for file in files if file.is_stream]
    stream_sizes = iter(run_all("measure", calls))
    sizes: list[Any] = [next(stream_sizes) if file.is_stream else file.size for file in files]
    block_bytes = block_bytes or min(max_bytes, max(2**20, sum(sizes) // 16))
    blocks = []
    for file, size in zip(files, sizes, strict=True):
        count = max(1, -(-size // block_bytes))
        if file.is_stream and size <= small_bytes:
            file, count = replace(file, copies=None), 1
        blocks += [Block(file, size * i // count, size * (i + 1) // count) for i in range(count)]
    return blocks


def _measure_stream(file: File, small_bytes: int) -> int:
    """Return the decoded size, and write the copy if that is over ``small_bytes``."""
    if (size := len(file.read_start(small_bytes + 1))) <= small_bytes:
        return size
    with file.open() as stream:
        return stream.seek(0, os.SEEK_END)
