"""Find a table's columns by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

_ROLES = {
    "user": r"(user|customer|member|visitor|reviewer|viewer|listener|buyer|profile)(id)?|uid",
    "item": r"(item|movie|film|product|book|song|track|artist|article|game|video|anime|business)"
    r"(id)?|iid|isbn|asin|sku",
    "rating": r"(book|movie)?ratings?|score|stars|(play)?count|plays|clicks|weight",
    "time": r"(unix)?time(stamp)?|date(time)?|ts|(created|rated|updated)(at)?",
    "rank": r"rank|position|place",
}


def role_of(label: Any) -> str | None:
    """Return what a column of a recommender's table usually holds, by its name."""
    name = squeezed(str(label))
    return next((role for role, usual in _ROLES.items() if re.fullmatch(usual, name)), None)


def squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def match_names(wanted: Iterable[str], labels: Sequence[Any]) -> dict[str, Any]:
    """Return each name's own label among ``labels``. Spelling counts only where it has to."""
    wanted, exact = list(wanted), {str(label): label for label in labels}
    folded: dict[str, list[Any]] = {}
    for name in exact.keys() - set(wanted):
        folded.setdefault(_folded(name), []).append(exact[name])
    found = {n: [exact[n]] if n in exact else folded.get(_folded(n), []) for n in wanted}
    if missing := [name for name, labels in found.items() if len(labels) != 1]:
        raise ValueError(f"The table has no column {_listed(missing)}. It has {list(exact)[:50]}.")
    return {name: label for name, (label,) in found.items()}


def _folded(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:10])) + " and more" * (len(names) > 10)
