"""The container of saved models and checkpoints: JSON and plain arrays in a zip file.

Reading one runs no code. Writing one is atomic.
"""

from __future__ import annotations

import errno
import json
import math
import os
import zipfile
from typing import Any

import numpy as np
import psutil
import xxhash

from dasktrain.atomic import atomic_file, resolve_url
from dasktrain.urls import redact_errors, redact_url

FORMAT_VERSION = 2
#: Limits on the JSON, which takes about ten times its size in memory; the arrays; and nesting.
MAX_MANIFEST_BYTES, MAX_ARRAYS, MAX_DEPTH = 2**31, 2**20, 64
_MOST_EMPTY = 2**20
_MANIFEST = "manifest.json"


def write(path: str | os.PathLike[str], kind: str, content: Any) -> None:
    """Store nested dicts, lists, tuples, strings, numbers and arrays as a ``kind`` of file."""
    arrays: dict[int, tuple[int, np.ndarray]] = {}
    encoded = _encode(content, arrays)
    manifest = json.dumps({"format": kind, "version": FORMAT_VERSION, "content": encoded})
    if problem := _excess(len(manifest), len(arrays)):
        raise ValueError(f"{redact_url(path)} cannot be written: {problem}.")
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for number, array in arrays.values():
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(2, 0), allow_pickle=False)
        archive.comment = _seal(archive)


def read(path: str | os.PathLike[str], kind: str, *, sealed: bool = True) -> Any:
    """Return what ``write`` stored, or raise ``ValueError`` if the file is not that, whole.

    A ``sealed`` file is refused if another program has changed a member. That is for content, such
    as a checkpoint's, which the caller has no way to check.
    """
    fs, source = resolve_url(path)
    with redact_errors(path), fs.open(source, "rb") as opened:
        file: Any = _Watched(opened)
        opened.seek(0, os.SEEK_END)  # which returns None for an SFTP file
        n_bytes = opened.tell()
        try:
            with zipfile.ZipFile(file) as archive:
                _check_members(archive, n_bytes)
                if not (problem := _too_large(archive)):
                    manifest = json.loads(archive.read(_MANIFEST))
                    if manifest["format"] != kind:
                        raise ValueError(f"it is a {manifest['format']!s:.80}")
                    if not (problem := _too_new(manifest["version"])):
                        return _content(archive, manifest, sealed)
        except MemoryError:
            raise
        except Exception as error:  # damage surfaces as a dozen types, from zipfile, json and NumPy
            if file.failure:
                raise OSError(errno.EIO, f"{path} could not be read: {file.failure}") from error
            raise ValueError(f"{path} is not a {kind}, or is damaged: {error}") from error
    raise ValueError(f"{redact_url(path)} cannot be read: {problem}.")


class _Watched:
    """A file that remembers a failure of its disk or store, which says nothing of its contents."""

    def __init__(self, file: Any) -> None:
        self._file, self.failure = file, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, n_bytes: int = -1) -> bytes:
        try:
            return self._file.read(n_bytes)
        except Exception as error:  # each store has exceptions of its own
            # A damaged offset can be past any that the system takes.
            if getattr(error, "errno", None) != errno.EINVAL and type(error) is not OverflowError:
                self.failure = repr(error)
            raise


def _seal(archive: zipfile.ZipFile) -> bytes:
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return xxhash.xxh3_64_hexdigest(json.dumps(members).encode()).encode()


def _check_members(archive: zipfile.ZipFile, n_bytes: int) -> None:
    """With nothing compressed, no member can unpack to more than the file's size."""
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has compressed members")
    if sum(max(member.file_size, member.compress_size) for member in members) > n_bytes:
        raise ValueError("its members are larger than the file")


def _excess(manifest_bytes: int, n_arrays: int) -> str | None:
    if manifest_bytes > MAX_MANIFEST_BYTES:
        return f"its text, such as words or ids, is over {MAX_MANIFEST_BYTES:,} bytes, the limit"
    return f"it has over {MAX_ARRAYS:,} arrays, the limit" if n_arrays > MAX_ARRAYS else None


def _too_large(archive: zipfile.ZipFile) -> str | None:
    members, room = archive.infolist(), psutil.virtual_memory().total
    if (n_bytes := sum(member.file_size for member in members)) > room:
        return f"it holds {n_bytes:,} bytes, and this machine has {room:,} of memory"
    return _excess(archive.getinfo(_MANIFEST).file_size, len(members) - 1)


def _too_new(version: int) -> str | None:
    if version <= FORMAT_VERSION:
        return None
    return (
        f"it has format version {version}, and this dasktrain reads up to {FORMAT_VERSION}. "
        "Upgrade dasktrain"
    )


def _content(archive: zipfile.ZipFile, manifest: dict[str, Any], sealed: bool) -> Any:
    if sealed and archive.comment != _seal(archive):
        raise ValueError("it has been changed since it was written")
    arrays = [_read_array(archive, n) for n in range(len(archive.infolist()) - 1)]
    # An array with no columns can declare any number of rows, and a loop over them would not end.
    if not sealed and any(not array.size and max(array.shape) > _MOST_EMPTY for array in arrays):
        raise ValueError("it has a huge array with nothing in it")
    return _decode(manifest["content"], arrays, 0)


def _read_array(archive: zipfile.ZipFile, number: int) -> np.ndarray:
    info = archive.getinfo(f"{number}.npy")
    with archive.open(info) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_2_0(member)
        if math.prod(shape) * dtype.itemsize != info.file_size - member.tell():
            raise ValueError(f"{info.filename} does not hold the array that it declares")
        if not dtype.itemsize:  # any number of such elements would fit in no bytes
            raise ValueError(f"{info.filename} has elements of no size")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _encode(value: Any, arrays: dict[int, tuple[int, np.ndarray]]) -> Any:
    """Return ``value`` as JSON. Anything but a scalar or a list becomes ``{tag: payload}``."""
    if isinstance(value, np.generic):
        return _encode(value.item(), arrays)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), arrays)}
    if isinstance(value, dict):
        return {"dict": [_encode(list(pair), arrays) for pair in value.items()]}
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return {"objects": _encode(value.tolist(), arrays)}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if id(value) not in arrays:  # one that is mentioned twice is stored once
            arrays[id(value)] = len(arrays), value
        return {"array": arrays[id(value)][0]}
    raise ValueError(f"A value of type {type(value).__name__} cannot be stored: {value!r:.80}")


def _decode(value: Any, arrays: list[np.ndarray], depth: int) -> Any:
    match value:
        case list() if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        case list():
            return [_decode(item, arrays, depth + 1) for item in value]
        case {"tuple": list(items)}:
            return tuple(_decode(items, arrays, depth))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, arrays, depth))
        case {"objects": list(items)}:
            return np.fromiter(_decode(items, arrays, depth), object, len(items))
        case {"array": int(number)}:
            return arrays[number]
        case dict():
            raise ValueError(f"it has an entry of an unknown kind, {list(value)!s:.80}")
    return value
