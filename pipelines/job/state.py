"""What a run leaves for the next one, until one succeeds."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import dasktrain as dt
from pipelines.job.log import log
from pipelines.job.places import Place


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class State:
    """Finished stages and scratch files belong to a ``key``: the data's files and the settings.

    The fits' checkpoints do not, since dasktrain itself matches those with the data's content.
    """

    def __init__(self, script: str, output: Place, checkpoint_dir: str | None, key: str) -> None:
        self._root = output / "_dasktrain_checkpoints"
        if checkpoint_dir is not None:  # other jobs may use it too, and it may hold anything
            self._root = Place(checkpoint_dir) / f"{script}-{digest(output.path)}"
        # Workers write the scratch files, and are likelier to reach a URL than a path.
        near = self._root if output.is_local and not self._root.is_local else output
        self._key, self._scratches = key, near / "_dasktrain_scratch"
        self._unused = [output / "_dasktrain_checkpoints", output / "_dasktrain_scratch"]
        self.fits, self.stages = self._root / "fits", self._root / key
        self.scratch = self._scratches / key

    def recall(self, name: str) -> Any:
        """Return what ``keep`` was given for the same data and settings, or None."""
        names = self.stages.names()
        try:
            if f"{name}.dt" in names:
                return dt.load((self.stages / f"{name}.dt").url)
            if f"{name}.json" in names:
                return (self.stages / f"{name}.json").read_json()
        except ValueError as error:
            log.warning("%s: its saved result is damaged, so it is done again. %s", name, error)
        return None

    def keep(self, name: str, value: Any) -> None:
        """Store a fitted model, or a dict that JSON can hold."""
        if isinstance(value, dict):
            (self.stages / f"{name}.json").write_json(value)
        else:
            save_model(value, self.stages / f"{name}.dt")

    def drop_old_scratch(self) -> None:
        for name in set(self._scratches.names()) - {self._key}:
            (self._scratches / name).remove()

    def drop_all_but_stages(self) -> None:
        self._scratches.remove()
        for name in set(self._root.names()) - {self._key}:
            (self._root / name).remove()

    def drop(self) -> None:
        for folder in (self._root, *self._unused):
            folder.remove()


def save_model(model: Any, place: Place) -> None:
    """The file would store ``checkpoint_dir``, which is this run's and may hold credentials."""
    names = [name for name in model.get_params() if name.endswith("checkpoint_dir")]
    with place.blamed():
        dt.save(model.set_params(**dict.fromkeys(names)), place.url)
