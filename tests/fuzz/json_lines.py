"""JSON Lines, against Python's ``json``, at any block size."""

import json
import math

import pyarrow as pa
from hypothesis import strategies as st

from dasktrain.io import json_lines
from dasktrain.io.files import find_files
from dasktrain.io.layout import Request
from tests.fuzz.inputs import block_size, damaged, lines_of, rows_of, unless_refused, written

_KEY = st.sampled_from(["a", "b", "a", "b", "a.b", "é", ""])
_SCALAR = st.sampled_from(
    [None, True, 0, 1, -7, 2**53 + 1, 2**63, 0.5, 1.0, 1e300, "", "x", "2020-01-01", '"{\\', "😀"]
)
_VALUE = st.recursive(
    _SCALAR,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEY, inner, max_size=2),
    max_leaves=3,
)
_LINE = st.dictionaries(_KEY, _VALUE, max_size=3).map(json.dumps)
_TOKENS = [b"null", b"null\n", b"[", b"]", b"{}", b'{"a":', b"\\ud800", b"\\u0000", b"NaN", b"-Inf"]
CASES = st.tuples(
    lines_of(_LINE, 5) | damaged(lines_of(_LINE, 4), _TOKENS), st.sampled_from([1, 2, 3, 8])
)


def _read(path, n_bytes):
    layout = json_lines.survey_files(find_files(path), Request(block_bytes=n_bytes))
    return rows_of(layout), layout.types


def _flat(row, prefix=""):
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _same(found, value):
    """A column of floats rounds whole numbers, and a list's records all get the same keys."""
    if isinstance(value, list):
        return len(found) == len(value) and all(map(_same, found, value))
    if isinstance(value, dict):
        return all(_same(found.get(key), value.get(key)) for key in {*found, *value})
    if isinstance(found, float) and not isinstance(value, bool):
        return found == float(value) or (math.isnan(found) and math.isnan(value))
    if type(found) is int and type(value) is float:  # 1.0, beside long integers
        return found == value
    return type(found) is type(value) and found == value


def check(case, folder):
    data, n_blocks = case
    path = written(folder, data)
    whole = unless_refused(_read, path, None)
    cut = unless_refused(_read, path, block_size(data, n_blocks))
    assert (whole is None) == (cut is None)
    if whole is None:
        return "refused"
    lines = (line.decode().lstrip("\ufeff") for line in data.splitlines())
    expected = [dict(_flat(json.loads(line))) for line in lines if line.strip()]
    for rows, types in (whole, cut):
        for row, values in zip(rows, expected, strict=True):
            # NaN is null in a column of long integers.
            values = {n: v for n, v in values.items() if v == v or types[n] != pa.int64()}
            assert {name for name, cell in row.items() if cell is not None} == set(values)
            for name, value in values.items():
                spelt = types[name] == pa.string() and not isinstance(value, str)
                assert _same(row[name], json.dumps(value) if spelt else value)
    return "read"
