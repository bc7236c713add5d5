"""Replace a set of outputs, and their record, together.

They are first written in a folder of drafts, the record last. From then on the set is certain to
go in: if the process dies while it moves the files, the next run moves the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dasktrain.urls import redact_url
from pipelines.job.log import log
from pipelines.job.places import Place

RECORD = "record.json"


class Outputs:
    def __init__(self, folder: Place, names: Sequence[str]) -> None:
        self.folder, self.names, self.drafts = folder, names, folder / "_dasktrain_drafts"

    def read_record(self) -> dict[str, Any] | None:
        """Return the record of the outputs that are in place, if there is a sound one."""
        try:
            record = (self.folder / RECORD).read_json()
        except FileNotFoundError:
            return None
        except ValueError:
            record = None
        match record:
            case {
                "script": str(),
                "settings": dict(),
                "inputs": dict(),
                "scores": dict(),
                "outputs": dict(),
            }:
                return dict(record)
        log.warning("%s is damaged, and is ignored.", self.folder / RECORD)
        return None

    def seal(self, record: dict[str, Any]) -> None:
        """Add the drafts' digests to the record, and write it among them."""
        digests = {name: (self.drafts / name).describe() for name in self.names}
        options = {"indent": 2, "allow_nan": False, "ensure_ascii": False}
        (self.drafts / RECORD).write_json(plain(record | {"outputs": digests}), **options)

    def settle(self) -> bool:
        """Move a sealed set into place, or drop one that is not. Say whether any was moved."""
        names = self.drafts.names()
        if RECORD in names:
            for name in sorted(names, key=RECORD.__eq__):
                if not name.startswith("."):
                    (self.drafts / name).move(self.folder / name)
        self.drafts.remove()
        return RECORD in names


def plain(value: Any) -> Any:
    """Return a value as strict JSON can hold it, and with no credentials."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        return {redact_url(str(key)): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return redact_url(value) if isinstance(value, str) else value
