"""Compare a new model with the one that it would replace."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import dasktrain as dt
from pipelines.job.exits import RefusedError, is_storage_fault
from pipelines.job.log import log
from pipelines.job.places import Place

#: Which way a score is better.
HIGHER, LOWER = 1, -1


@dataclass(frozen=True)
class Rival:
    """The model in place. ``record`` is None if no record describes this very file."""

    model: Any
    record: dict[str, Any] | None

    def trained_on_any(self, files: list[dict[str, Any]]) -> bool:
        known = self.record["inputs"].get("data", []) if self.record else []
        return not {file["path"] for file in known}.isdisjoint(file["path"] for file in files)


#: Scores a rival on this run's held-out data, or returns None if that would be unfair.
Rescore = Callable[[Rival], Mapping[str, Any] | None]


def find_rival(place: Place, record: dict[str, Any] | None) -> Rival | None:
    if not place.exists():
        log.info("There is no %s to compare with.", place)
        return None
    name = place.url.rpartition("/")[2]
    try:
        model = dt.load(place.url) if name.endswith(".dt") else None
    except ValueError as error:
        if is_storage_fault(error):  # which says nothing against the model
            raise
        log.warning("The old model is unreadable, so any new one replaces it. %s", error)
        return None
    described = record is not None and record["outputs"].get(name) == place.describe()
    if not described:
        log.warning("No record describes %s, so it has no recorded score.", place)
    return Rival(model, record if described else None)


def rival_scores(
    rival: Rival, rescore: Rescore | None, alike: Mapping[str, Any]
) -> tuple[str, Mapping[str, Any]]:
    """Return where its scores come from, and them. Recorded ones need the settings ``alike``."""
    try:
        if rescore is not None and (scores := rescore(rival)) is not None:
            return "rescored", scores
    except (ValueError, AttributeError, TypeError) as error:  # it may be any kind of model
        if is_storage_fault(error):
            raise
        log.warning("The old model cannot be scored on this run's data: %s", error)
    if rival.record is None:
        return "recorded", {}
    if changed := [name for name in alike if rival.record["settings"].get(name) != alike[name]]:
        log.warning("The recorded scores were measured with another %s.", " and ".join(changed))
        return "recorded", {}
    return "recorded", rival.record["scores"]


def compare(
    new: Mapping[str, Any],
    basis: str,
    old: Mapping[str, Any],
    better: Mapping[str, int],
    tolerance: float,
) -> dict[str, Any] | None:
    """Judge by the first score in ``better`` that both have. Raise, or return the comparison."""
    for name, sign in better.items():
        if name in new and isinstance(old.get(name), int | float) and math.isfinite(old[name]):
            text = f"{name} is {new[name]:.6g}, against the old model's {old[name]:.6g} ({basis})"
            if not sign * (new[name] - old[name]) >= -tolerance * abs(old[name]):  # or is NaN
                raise RefusedError(
                    f"The new model is worse, and the outputs are unchanged: {text}, with "
                    f"--tolerance {tolerance:g}. To accept it, run again with --no-refuse-worse."
                )
            log.info("The new model passes: %s.", text)
            return {"score": name, "new": new[name], "old": old[name], "basis": basis}
    log.warning("The old model has no comparable score, so the new one replaces it.")
    return None
