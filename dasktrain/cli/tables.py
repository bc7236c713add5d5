"""Raw tables on the command line: prepare one for training, and later ones in the same way."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import click
import numpy as np
from dask.dataframe.utils import make_meta

import dasktrain as dt
from dasktrain.base import TableEstimator
from dasktrain.cli.sources import Rows, Source, refuse
from dasktrain.inputs.names import match_names
from dasktrain.inputs.schema import NUMBER, ColumnType
from dasktrain.io import criteo
from dasktrain.io.delimited import MixedColumnWarning
from dasktrain.io.dialect import UNNAMED
from dasktrain.io.files import find_files
from dasktrain.io.partitions import parse_partitions
from dasktrain.io.table import find_dialect, find_format

_READING = (
    "sep",
    "header",
    "skip_rows",
    "na_values",
    "decimal",
    "thousands",
    "escaped_quotes",
    "encoding",
)
# These say what cells mean, so later tables are read with them too. The others are about one file.
_REMEMBERED = ("na_values", "decimal", "thousands", "label", "weight")
_AS_OPTION = re.compile(
    rf"(?<=[Pp]ass )(?:its |that |it in )?({'|'.join(_READING)})\b|(?<= or )thousands"
)


@dataclass(frozen=True)
class Opened:
    """A table to train on. ``roles`` has the columns that each option names, as it spells them.

    ``reading`` is what a model keeps, to read later tables in the same way.
    """

    table: Any
    y: Any
    weight: Any
    roles: dict[str, list[str]]
    reading: dict[str, Any]


def open_for_training(source: Source, named: dict[str, Sequence[str]], criteo_role: str) -> Opened:
    """``criteo_role`` is "counts" or "encode": what a Criteo log's own columns are by default."""
    is_criteo = source.format == "criteo"
    source = replace(source, label=source.label or ("label" if is_criteo else None))
    names, headed = _names(source)
    if headed and not is_criteo and _is_delimited(source):
        source = replace(source, header=True)  # which the label may have been needed to show
    if source.label is None:
        raise click.UsageError(f"A table needs --label, one of its columns: {names[:50]}.")
    roles = {role: find_columns(given, names) for role, given in named.items()}
    (label,), weights, ids = (
        find_columns([name] if name else [], names)
        for name in (source.label, source.weight, source.id)
    )
    taken = {name for each in roles.values() for name in each}
    if is_criteo:
        own = criteo.COUNTS if criteo_role == "counts" else criteo.CATEGORIES
        roles[criteo_role] += [name for name in own if name not in {*taken, label, *weights, *ids}]
    row_numbers = {f"{UNNAMED}0"} & set(names[:1])  # as pandas and R write them
    roles["ignore"] += [label, *weights, *ids, *(row_numbers - taken)]
    types: dict[str, type] = {}
    if _is_delimited(source):  # or a ZIP code's type would depend on the file's other rows
        types = {name: str for role in roles.keys() - {"counts"} for name in roles[role]}
        types.pop(label)
    table = _read(source, types | dict.fromkeys([*roles.get("counts", ()), *weights], float))
    roles["ignore"] = [name for name in roles["ignore"] if name in table.columns]
    reading = {name: getattr(source, name) for name in _REMEMBERED}
    reading |= {"label": label, "criteo": is_criteo, "header": headed}
    reading["partition_names"] = list(parse_partitions(find_files(source.data), {}))
    weight = table[weights[0]] if weights else None
    return Opened(table, _labels(table, label), weight, roles, reading)


def for_hashing(
    source: Source,
    n_features: int | None,
    *,
    crosses: Sequence[str],
    ngrams: int | None,
    tfidf: bool | None,
    scale_numbers: bool | None = False,
    **named: Sequence[str],
) -> Rows:
    """``named`` has the columns of each role, as the hasher's parameters name them.

    With ``scale_numbers=None``, numbers are scaled if there are other features beside them.
    """
    opened = open_for_training(source, named, "counts")
    roles: dict[str, Any] = {**opened.roles, "text": opened.roles["text"] or "auto"}
    hasher = dt.FeatureHasher(
        n_features or 2**20,
        **roles,
        crosses=[tuple(find_columns([cross], list(opened.table.columns))) for cross in crosses],
        ngram_range=(1, ngrams or 1),
        dayfirst=source.dayfirst,
    )
    if scale_numbers is None:
        used_roles = hasher._find_recipe(opened.table)[0].roles.values()
        scale_numbers = bool(crosses) or any(role != "number" for role in used_roles)
    hasher.scale_numbers = scale_numbers
    steps = [("hasher", hasher), *[("tfidf", dt.TfidfTransformer())] * bool(tfidf)]
    X = opened.table
    for _, step in steps:
        X = step.fit_transform(X, opened.table[opened.reading["label"]])
    hasher._reading = opened.reading
    return Rows(X, opened.y, opened.weight, steps=steps, reading=reading_of([hasher]))


def reading_of(steps: Sequence[Any]) -> dict[str, Any]:
    """Return how to read a table for a model with these steps.

    That includes the training table's ``names``, the ``roles`` of those that are used, and which of
    them to read as ``strings``, for the steps to convert by their record.
    """
    state, names = vars(steps[0]), steps[0].feature_names_in_.tolist()
    column_types: dict[str, ColumnType] = {}
    for step in reversed(steps):  # the first step to record a column sees it raw
        if isinstance(step, TableEstimator) and hasattr(step, "feature_names_in_"):
            recorded = step._get_column_types().items()
            column_types |= {step.feature_names_in_[i]: column_type for i, column_type in recorded}
    return {
        "label": state.get("target_name_"),
        "names": names,
        "roles": state.get("roles_", dict.fromkeys(names)),
        "strings": [name for name in names if _is_read_as_string(column_types.get(name, NUMBER))],
        **state.get("_reading", {}),
    }


def _is_read_as_string(column_type: ColumnType) -> bool:
    return column_type.value_type == "str" or column_type.kind in ("date", "duration", "list")


def for_model(
    source: Source, known: dict[str, Any], classes: np.ndarray | None, labelled: bool
) -> Rows:
    """Read a table as ``reading_of`` says, with the types that the model was given."""
    roles, trained_on = known["roles"], known["names"]
    source = _as_in_training(source, known)
    if source.format == "criteo" and source.label is None:
        source = replace(source, label="label")
    names, headed = _names(source)
    stored_names = None
    if not headed:  # the columns of partition directories have names, and the others are numbered
        partition_names = [name for name in names if not name.isdigit()]
        excluded = {*partition_names, *known.get("partition_names", ())}
        width, positional = (
            len(names) - len(partition_names),
            [n for n in trained_on if n not in excluded],
        )
        label = known["label"] if known["label"] in trained_on else source.label
        stored_names = _by_position(width, positional, label, roles)
        names = [*stored_names, *partition_names]
    if labelled and source.label is None:
        raise click.UsageError(f"Pass --label, one of the table's columns: {names[:50]}.")
    found, ids = match_names(roles, names), find_columns(filter(None, [source.id]), names)
    scored = find_columns(filter(None, [source.label, source.weight]), names) if labelled else []
    strings = known["strings"] if _is_delimited(source) else ()
    types: dict[str, type] = {found[name]: str for name in strings}
    types |= {found[name]: float for name, role in roles.items() if role in ("number", "count")}
    untyped = [found[name] for name, role in roles.items() if role is None]
    types |= {name: str for name in ids if name not in untyped and _is_delimited(source)}
    if labelled and classes is not None and classes.dtype.kind == "U":
        types[scored[0]] = str
    table = _read(
        source, types, stored_names, list(dict.fromkeys([*found.values(), *ids, *scored]))
    )
    X = table[list(found.values())].rename(columns={own: name for name, own in found.items()})
    y = _labels(table, scored[0]) if labelled else None
    return Rows(X, y, table[scored[1]] if scored[1:] else None, table[ids] if ids else None)


def _as_in_training(source: Source, known: dict[str, Any]) -> Source:
    """Fill in the options that were not given from those of the training table."""
    if known.get("criteo") and source.format is None:
        source = replace(source, format="criteo")
    delimited = _is_delimited(source)
    own: dict[str, Any] = {n: known.get(n) for n in _REMEMBERED if delimited or n not in _READING}
    source = replace(source, **{n: value for n, value in own.items() if not getattr(source, n)})
    if not delimited or source.header is not None:
        return source
    return replace(source, header=_has_header(source, known))


def _has_header(source: Source, known: dict[str, Any]) -> bool | None:
    """Judge a first row by the model's column names, or return None to leave it to the reader."""
    if known.get("header") is False:
        return False
    with suppress(ValueError):
        first_row = _names(replace(source, header=True))[0]
        if _has_columns(first_row, known["roles"]):
            return True
        if any(_has_columns(first_row, [name]) for name in known["names"] if not name.isdigit()):
            return True  # and the missing columns are reported by name
    with suppress(ValueError):
        return _names(replace(source, label=None))[1]
    # If the first row is a header after all, its words will not convert to numbers.
    return False if set(known["roles"]) - set(known["strings"]) else None


def _has_columns(names: list[str], expected: Iterable[str]) -> bool:
    with suppress(ValueError):
        return bool(match_names(expected, names))
    return False


def _by_position(
    width: int, trained_on: list[str], label: str | None, used: Collection[str]
) -> list[str]:
    """Return the names of a table with no header: all those of the training table, all but the
    label, or just the ``used`` ones. A model from Python may lack the label, whose index it is.
    """
    layouts = [
        trained_on,
        [n for n in trained_on if n != label],
        [n for n in trained_on if n in used],
    ]
    if label is not None and label.isdigit() and label not in trained_on:
        layouts.append([*trained_on[: int(label)], label, *trained_on[int(label) :]])
    for names in layouts:
        if len(names) == width:
            return names
    raise ValueError(
        f"The table has no header and {width} columns, but the model was trained on "
        f"{len(trained_on)}. Columns with no names are matched by position: {trained_on[:50]}."
    )


def find_columns(given: Any, names: list[str]) -> list[str]:
    """Return the table's own names for some options' values, which may be lists with commas."""
    wanted = [part for each in given for part in ([each] if each in names else each.split(","))]
    return list(match_names([name.strip() for name in wanted], names).values())


def _labels(table: Any, label: str) -> Any:
    return table[label].map_partitions(_require_labels, meta=make_meta(table[label]))


def _require_labels(labels: Any) -> Any:
    if (missing := labels.isna() | labels.isin(["NA"])).any():  # as R writes a missing one
        raise ValueError(
            f"The label column {labels.name!r} is empty or NA in data row "
            f"{missing.idxmax() + 1:,}. Fill it in, or drop the row."
        )
    return labels


def reading_options(source: Source) -> dict[str, Any]:
    given = {name: value for name, value in source.table_options().items() if name in _READING}
    if source.format == "criteo":
        refuse(given, "does not apply to --format criteo")
        return {}
    return {**given, "format": source.format}


def _is_delimited(source: Source) -> bool:
    return source.format in ("csv", "tsv") or (
        source.format is None and find_format(find_files(source.data)) == "csv"
    )


def _names(source: Source) -> tuple[list[str], bool]:
    """Return a table's columns, and whether it names them itself."""
    with in_options():
        options = reading_options(source)
        if source.format == "criteo":
            return criteo.find_layout(source.data, None)["names"], True
        labels = (source.label,) if source.label else ()  # a row that has the label is a header
        if _is_delimited(source) and (
            dialect := find_dialect(source.data, expected_names=labels, **options)
        ):
            return list(dialect.names), dialect.header is not None
        return list(dt.read_table(source.data, **options).columns), True


def _read(
    source: Source,
    types: dict[str, Any],
    names: list[str] | None = None,
    columns: list[str] | None = None,
) -> Any:
    with in_options():
        if source.format == "criteo":
            return dt.read_criteo(source.data)
        options = reading_options(source)
        return dt.read_table(source.data, columns=columns, dtype=types, names=names, **options)


@contextmanager
def in_options() -> Iterator[None]:
    """Name the command's options, and not Python's parameters, in an error's advice."""
    try:
        # Training on such a column as a category would quietly give a worse model.
        with warnings.catch_warnings(action="error", category=MixedColumnWarning):
            yield
    except (ValueError, MixedColumnWarning) as error:
        message = _AS_OPTION.sub(
            lambda found: f"--{(found[1] or found[0]).replace('_', '-')}", str(error)
        )
        raise ValueError(
            message.replace("give the column the type str", "name it in --categorical")
        ) from error
