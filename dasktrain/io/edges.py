"""Read the edges and the vertices of a graph, from delimited text or from other tables."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.inputs.names import match_names, squeezed
from dasktrain.io.cells import FLOAT_PATTERN, count_cells
from dasktrain.io.delimited import Records, split_records
from dasktrain.io.dialect import CsvOptions, Dialect, detect_dialects
from dasktrain.io.files import File, Paths, find_files
from dasktrain.io.header import GRAPH_NAMES
from dasktrain.io.layout import Layout, Part
from dasktrain.io.lines import survey_blocks
from dasktrain.io.table import find_format, set_encoding, survey_table

#: The column that the user gave for each role, if any. A weight may also be True or False.
Roles = Mapping[str, Any]


@dataclass(frozen=True)
class EdgeTable:
    """Checked rows, and the column that has each role. The type of the ids can still be chosen."""

    layout: Layout
    columns: dict[str, str]
    has_text_ids: bool

    def to_frame(self, as_text: bool) -> Any:
        ids = [name for role, name in self.columns.items() if role != "weight" and as_text]
        types = dict(self.layout.types)
        for name in ids:  # the float 7.0 is the id "7"
            types[name] = pa.int64() if pa.types.is_floating(types[name]) else pa.string()
        frame = replace(self.layout, types=types).to_frame(list(self.columns.values()))
        frame = frame.astype({name: "string" for name in ids if types[name] != pa.string()})
        frame = frame.rename(columns={name: role for role, name in self.columns.items()})
        return frame if self.layout.parts else frame.compute()


def survey_edges(
    path: Paths, roles: Roles, options: CsvOptions, text_ids: bool, encoding: str, **storage: Any
) -> EdgeTable:
    files = set_encoding(find_files(path, **storage), encoding)
    if find_format(files) == "csv":
        expected = tuple(name for name in roles.values() if isinstance(name, str))
        return _survey_text(files, roles, replace(options, expected_names=expected), text_ids)
    layout = survey_table(path, encoding=encoding, **storage)
    names = list(layout.types)
    is_numeric = {name: pa.types.is_primitive(dtype) for name, dtype in layout.types.items()}
    may_be_weight = [is_numeric[name] and name not in layout.partition_names for name in names]
    indices = _find_columns(names, may_be_weight, True, roles, files[0])
    columns = {role: names[index] for role, index in indices.items()}
    has_text_ids = not all(is_numeric[name] for role, name in columns.items() if role != "weight")
    return EdgeTable(layout, columns, text_ids or has_text_ids)


def _survey_text(files: list[File], roles: Roles, options: CsvOptions, text_ids: bool) -> EdgeTable:
    """Check every line of the files, in parallel."""
    dialects = [_name_columns(dialect, roles) for dialect in detect_dialects(files, options)]
    if len(weighted := {"weight" in dialect.names for dialect in dialects}) > 1:
        raise ValueError("Some of the files have weights, and others do not. Pass weight=False.")
    sources = split_records(dialects, None)
    results = survey_blocks(_check_records, sources, text_ids)
    has_text_ids = text_ids or not all(has_integers for _, has_integers in results)
    types = {role: pa.int64() for role in roles if role != "weight"}
    types |= {"weight": pa.float64()} if True in weighted else {}
    parts = [Part(s, s.block.file, n) for s, (n, _) in zip(sources, results, strict=True) if n]
    return EdgeTable(Layout(parts, types, set()), {role: role for role in types}, has_text_ids)


def _name_columns(dialect: Dialect, roles: Roles) -> Dialect:
    """Name the columns that have a role by it, and the others by their indices."""
    # A separator at the end of each line makes a column that is empty, and gets no name.
    labels = [str(i) * (i < 2 or kind != "missing") for i, kind in enumerate(dialect.kinds)]
    names = dialect.header or labels
    is_numeric = [kind in ("number", "missing") for kind in dialect.kinds]
    indices = _find_columns(names, is_numeric, bool(dialect.header), roles, dialect.file)
    by_index = {index: role for role, index in indices.items()}
    return replace(dialect, names=tuple(by_index.get(i, str(i)) for i in range(len(names))))


def _check_records(records: Records, text_ids: bool) -> tuple[int, bool]:
    """Return the row count, and whether all ids are integers."""
    cells, dialect = records.read_cells()[0], records.dialect

    def reject_rows(mask: pa.Array, problem: str) -> None:
        if mask.true_count:
            index = pc.index(mask, True).as_py()
            row = (rf'[" \t]*{re.escape(c[index].as_py() or "")}[" \t]*' for c in cells.values())
            raise records.find_line(re.escape(dialect.delimiter).join(row), problem)

    def match_numbers(column: pa.Array) -> pa.Array:
        return pc.match_substring_regex(column, f"(?i)^{FLOAT_PATTERN}$").fill_null(False)

    has_integers = not text_ids
    for ids in [cells[role] for role in ("source", "target", "vertex") if role in cells]:
        reject_rows(ids.is_null(), "an id is missing")
        counts = count_cells(ids, dialect.number_format)
        if text_ids or counts.kinds["missing"] or counts.infer_type(is_id=True) != pa.int64():
            has_integers = has_integers and not len(ids)
            if not text_ids and 2 * (is_number := match_numbers(ids)).true_count >= len(ids):
                advice = "as most are. To read all ids as text, pass text_ids=True"
                reject_rows(pc.invert(is_number), f"an id is not a number, {advice}")
            for mark in dialect.options.comments or "":
                advice = "so the lines that do may be edges. If they are, pass comments=''"
                reject_rows(pc.starts_with(ids, mark), f"an id starts with {mark}, {advice}")
    if "weight" in cells:
        weights = dialect.number_format.normalize(cells["weight"])
        try:
            is_valid = pc.is_finite(weights.cast(pa.float64())).fill_null(False)
        except pa.ArrowInvalid:
            is_valid = match_numbers(weights)
        reject_rows(pc.invert(is_valid), "its weight is not a number")
    return len(cells[dialect.names[0]]), has_integers


def _is_named(role: str, name: str) -> bool:
    return re.fullmatch(GRAPH_NAMES[role], squeezed(name)) is not None


def _find_columns(
    names: Sequence[str], is_numeric: Sequence[bool], has_header: bool, roles: Roles, source: object
) -> dict[str, int]:
    """Return the index of each id's column, and of any weights'."""
    roles = {role: name for role, name in roles.items() if name is not False}
    id_roles = [role for role in roles if role != "weight"]
    named = {role: str(n) for role, n in roles.items() if n is not None and n is not True}
    indices = {role: names.index(match_names([n], names)[n]) for role, n in named.items()}
    if len(set(indices.values())) < len(indices):
        raise ValueError(f"One column is named for two things: {named}.")
    unused = [i for i, name in enumerate(names) if i not in indices.values() and name]
    for role in [role for role in roles if role not in indices]:
        if matches := [i for i in unused if _is_named(role, names[i])]:
            indices[role] = unused.pop(unused.index(matches[0]))
    unused = [i for i in unused if not _is_named("weight", names[i])]
    unassigned = [role for role in id_roles if role not in indices]
    # With a header, the order of the columns decides only where nothing else could be meant.
    is_clear = not has_header or len(id_roles) == 1 or len(unused) == len(unassigned) == 2
    is_clear = is_clear or not named.keys().isdisjoint(id_roles)
    if len(unused) < len(unassigned) or (unassigned and not is_clear):
        raise ValueError(
            f"Name the column that has the {unassigned[0]}. {source} has {list(names)[:50]}."
        )
    indices |= {role: unused.pop(0) for role in unassigned}
    if "weight" in roles and "weight" not in indices:
        if len(unused) == 1 and (roles["weight"] or not has_header):
            indices["weight"] = unused[0]
        elif roles["weight"] or any(is_numeric[i] for i in unused):
            raise ValueError(
                f"{source} has the columns {list(names)[:50]}, which do not show the weight. Pass "
                "its column as weight, or weight=False."
            )
    return {role: indices[role] for role in roles if role in indices}
