"""Files and folders that may be local or at a URL."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

import dasktrain as dt
from dasktrain.atomic import replace_file, resolve_url
from pipelines.job.exits import StorageError


class Place:
    """A path or URL. Nothing is answered from fsspec's cache: other processes write here too."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or "/"
        fs, self.path = resolve_url(self.url)
        self.is_local = isinstance(fs, LocalFileSystem)

    def __truediv__(self, name: str) -> Place:
        return Place(f"{self.url}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def fs(self) -> Any:
        return resolve_url(self.url)[0]

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def names(self) -> list[str]:
        try:
            found = self.fs.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        with self.blamed(), dt.atomic_file(self.url) as file:
            yield file

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this place in an error that would otherwise say only "No space left"."""
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self} could not be written: {error}") from error

    def reading(self) -> IO[bytes]:
        return self.fs.open(self.path, "rb")

    def read_json(self) -> Any:
        return json.loads(self.fs.cat_file(self.path))

    def write_json(self, content: Any, **options: Any) -> None:
        with self.writing() as file:
            file.write(f"{json.dumps(content, **options)}\n".encode(errors="backslashreplace"))

    def describe(self) -> dict[str, Any]:
        """Return a file's size and digest."""
        digest, n_bytes = hashlib.sha256(), 0
        with self.reading() as file:
            while block := file.read(2**22):
                digest.update(block)
                n_bytes += len(block)
        return {"bytes": n_bytes, "sha256": digest.hexdigest()}

    def move(self, target: Place) -> None:
        with target.blamed():
            if self.is_local:
                with suppress(FileNotFoundError):
                    shutil.copymode(target.path, self.path)
            replace_file(self.fs, self.path, target.path)

    def remove(self) -> None:
        """Remove a folder and all in it."""
        if self.is_local:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.path)
            return
        # A recursive rm would take brackets in the folder's name for a glob.
        fs = self.fs
        for path in fs.find(self.path):
            with suppress(FileNotFoundError):
                fs.rm_file(path)
