"""``read_ratings``: a table, and which of its columns are the user, the item and the rating."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from dasktrain.inputs.names import match_names, role_of, squeezed
from dasktrain.io.delimited import MixedColumnWarning
from dasktrain.io.dialect import UNNAMED
from dasktrain.io.files import Paths
from dasktrain.io.layout import Layout
from dasktrain.io.table import survey_table
from dasktrain.urls import redact_text

_ROLES = ("user", "item", "rating", "time")


def read_ratings(
    path: Paths,
    *,
    user: str | None = None,
    item: str | None = None,
    rating: str | None = None,
    time: str | None = None,
    implicit: bool = False,
    **options: Any,
) -> Any:
    """Read a table as a lazy Dask DataFrame of ``user``, ``item`` and any ``rating`` and ``time``.

    Columns that you do not name are found by their usual names, such as ``userId`` and ``movieId``.
    With no header they are taken in this order. Ids are text if one would change as a number, as
    ``007``, ``+441`` or ``1e3`` would.

    Parameters
    ----------
    implicit : bool
        Take a column for the ratings only if its name says so, since a log's third is often a time.
    **options
        For :func:`read_table`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "ratings.dat")
    ...     _ = path.write_text("1::0104257::8\\n2::1074638::7\\n")
    ...     read_ratings(path).compute().to_dict("list")
    {'user': [1, 2], 'item': ['0104257', '1074638'], 'rating': [8, 7]}
    """
    roles = {"user": user, "item": item, "rating": rating, "time": time}
    return open_ratings(path, roles, options, guess_rating=not implicit)[0]


def open_ratings(
    path: Paths,
    roles: Mapping[str, str | None],
    options: Mapping[str, Any],
    *,
    guess_rating: bool,
    remembered: Mapping[str, str] | None = None,
    as_text: Collection[str] = (),
) -> tuple[Any, dict[str, str]]:
    """Return the frame, and the table's own name for each of its columns.

    Only the roles in ``roles`` are looked for. ``remembered`` names are tried before the usual
    ones.
    """
    names = tuple(filter(None, roles.values()))
    survey = partial(survey_table, path, **options, min_columns=2, expected_names=names)
    with warnings.catch_warnings(action="ignore", category=MixedColumnWarning):  # as ISBNs are
        layout = survey()
        try:
            columns = _find_columns(layout, roles, remembered or {}, guess_rating)
        except ValueError as error:
            raise ValueError(f"{redact_text(str(path))}: {error}") from None
        if "rating" in columns and not pa.types.is_primitive(layout.types[columns["rating"]]):
            # The reader then names the cell that is no number.
            layout = survey(dtype={**(options.get("dtype") or {}), columns["rating"]: float})
    ids = {columns["user"], columns["item"]} & layout.id_types.keys()
    types = layout.types | {name: layout.id_types[name] for name in ids}
    types |= {columns[role]: pa.string() for role in as_text}
    table = replace(layout, types=types).to_frame(list(columns.values()))
    return table.rename(columns={name: role for role, name in columns.items()}), columns


def _find_columns(
    layout: Layout, roles: Mapping[str, str | None], remembered: Mapping[str, str], guess: bool
) -> dict[str, str]:
    names = list(layout.types)
    if len(names) < 2:
        raise ValueError(f"Ratings need a user's and an item's column, but the table has {names}.")
    columns = {role: match_names([name], names)[name] for role, name in roles.items() if name}
    if len(set(columns.values())) < len(columns):
        raise ValueError(f"One column is named for two things: {columns}.")
    stored = [name for name in names if name not in layout.partition_names]
    has_header = stored != [str(i) for i in range(len(stored))]
    for role in [role for role in _ROLES if role not in columns]:
        unused = [name for name in names if name not in columns.values()]
        if remembered.get(role) in unused and has_header == (not remembered[role].isdigit()):
            columns[role] = remembered[role]
        elif len(matches := [name for name in unused if role_of(name) == role]) == 1:
            columns[role] = matches[0]
        elif matches and role in roles and role != "time":
            raise ValueError(f"Any of the columns {matches} could be the {role}. Name the one.")
    unused = [name for name in stored if name not in columns.values() and name != f"{UNNAMED}0"]
    unassigned = [role for role in _ROLES[: 2 + guess] if role in roles and role not in columns]
    if has_header and unassigned == ["rating"]:
        unused = [name for name in unused if not squeezed(name).endswith(("id", "time", "date"))]
    if has_header and unassigned and len(unused) > len(unassigned):
        raise ValueError(
            f"Name the column that has the {unassigned[0]}. The table has {names[:50]}."
        )
    columns |= zip(unassigned, unused, strict=False)
    if not has_header and "3" in names and "3" not in columns.values():
        columns.setdefault("time", "3")
    if missing := [role for role in ("user", "item") if role not in columns]:
        raise ValueError(f"The table has no column for the {missing[0]}: it has {names[:50]}.")
    return {role: columns[role] for role in _ROLES if role in columns and role in roles}
