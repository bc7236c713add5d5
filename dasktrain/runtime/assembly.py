"""The workers' half of loading: slice rows out of pieces, and join them into shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dasktrain.runtime.pieces import Piece, checked
from dasktrain.runtime.sharded import Bundle


def take(piece: Piece, wanted: Sequence[tuple[str, np.ndarray]]) -> list[Any]:
    return [checked(piece, slot, digest)[rows] for slot, (digest, rows) in enumerate(wanted)]


def shrunk(piece: Piece, function: Callable[[Any], Any] | None) -> Piece:
    if function is None:
        return piece
    return replace(piece, values=(function(piece.values[0]), *piece.values[1:]))


def join(parts: Sequence[Any]) -> Any:
    return (np.concatenate if isinstance(parts[0], np.ndarray) else type(parts[0]).concatenate)(
        parts
    )


def cut(name: str, piece: Piece, slot: int, digest: str, rows: slice) -> tuple[str, Any]:
    value = checked(piece, slot, digest)
    if rows.start == 0 and rows.stop >= len(value):
        return name, value
    return name, value[rows].copy()  # a view would keep the whole piece in memory, uncounted


def build(
    make: Callable[..., Any],
    first_row: int,
    args: tuple[Any, ...],
    local: dict[str, Any],
    cuts: list[tuple[str, Any]],
) -> Any:
    values = dict(local)
    for name in dict(cuts):
        values[name] = join([value for owner, value in cuts if owner == name])
    return make(first_row, values, *args)


def bundle(
    make: Callable[..., Any],
    first_row: int,
    args: tuple[Any, ...],
    _: Any,
    cuts: list[tuple[str, Any]],
) -> Bundle:
    fields = {name: [value for owner, value in cuts if owner == name] for name in dict(cuts)}
    members = []
    for values in zip(*fields.values(), strict=True):
        members.append(make(first_row, dict(zip(fields, values, strict=True)), *args))
        first_row += len(values[0])
    return Bundle(members)
