"""List the files that a run reads, so that a later run can tell whether they have changed."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Sequence
from typing import Any

from dasktrain.io.files import find_files
from dasktrain.urls import redact_url
from pipelines.job.exits import SettingsError
from pipelines.job.places import Place

_DIGESTS = ("ETag", "etag", "CRC")
_TIMES = ("mtime", "created", "LastModified", "last_modified", "updated")


def list_files(urls: Sequence[str], outputs: Sequence[Place]) -> list[dict[str, Any]]:
    """Return each file's ``path``, ``bytes`` and ``version``. None may be among the ``outputs``."""
    files = []
    for url in urls:
        place = Place(url)
        try:
            found = {
                file.path: file.fs.info(file.path) for file in find_files(url, for_workers=False)
            }
        except PermissionError as error:
            raise ValueError(f"{url} cannot be read: {error}") from error
        for output in outputs:
            inside = output.path.startswith(f"{place.path}/") and _is_data(output.path, place.path)
            if output.fs.protocol == place.fs.protocol and (inside or output.path in found):
                raise SettingsError(f"{output} is both an output and part of {url}. Move --output.")
        for path, info in sorted(found.items()):
            name = path if place.is_local else redact_url(place.fs.unstrip_protocol(path))
            files.append({"path": name, "bytes": info["size"], "version": _version(info)})
    return files


def _is_data(path: str, folder: str) -> bool:
    return not any(name.startswith(("_", ".")) for name in path[len(folder) :].split("/"))


def _version(info: dict[str, Any]) -> str:
    """A file whose store gives neither a digest nor a time counts as changed at every run."""
    digests, times = ([info[key] for key in keys if info.get(key)] for keys in (_DIGESTS, _TIMES))
    return hashlib.sha256(repr(digests or times or uuid.uuid4()).encode()).hexdigest()[:16]
