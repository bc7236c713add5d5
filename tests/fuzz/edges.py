"""Edge lists, against ``str.split`` and against another block size."""

import re
from unittest import mock

import pyarrow as pa
from hypothesis import strategies as st

from dasktrain.io import delimited
from dasktrain.io.dialect import CsvOptions
from dasktrain.io.edges import survey_edges
from tests.fuzz.inputs import block_size, damaged, lines_of, rows_of, unless_refused, written

_ROLES = ("source", "target", "weight")
_NUMBER = st.sampled_from(["0", "1", "2", "-3", "10", str(2**62)])
_ODD = st.sampled_from(["007", "+1", "1e3", "1.0", "-0", "2.0e+00", "0x1f", "ann", '"a b"', "é"])
_WEIGHT = st.sampled_from(["1", "0.5", "+4", "1e-3", "5.", "0,5", "{'weight': 2}", "{}", "# why"])
_TOPS = ["", "", "", "# a graph\n", "from{0}to\n", "Roads\n\nu{0}v{0}weight\n", "id1{0}id2\n"]


@st.composite
def _files(draw):
    sep = draw(st.sampled_from([" ", " ", "\t", ",", ";", "|", "::", ", "]))
    ids = draw(st.sampled_from([_NUMBER, _NUMBER | _ODD]))
    cells = st.tuples(ids, ids, *[_WEIGHT] * draw(st.integers(0, 1)))
    return draw(st.sampled_from(_TOPS)).format(sep).encode() + draw(lines_of(cells.map(sep.join)))


_OPTIONS = [{}] * 6 + [{"text_ids": True}, {"header": True}, {"header": False}, {"sep": ","}]
_OPTIONS += [{"comments": ""}, {"roles": {"vertex": None}}, {"roles": dict.fromkeys(_ROLES[:2])}]
CASES = st.tuples(damaged(_files(), [b" {", b" #"]), st.sampled_from(_OPTIONS), st.integers(2, 4))


def _read(path, options, block_bytes):
    options = {"comments": "#%", **options}
    roles, text_ids = options.pop("roles", dict.fromkeys(_ROLES)), options.pop("text_ids", False)
    options = CsvOptions(min_columns=min(2, len(roles)), **options)
    with mock.patch.object(delimited, "_BLOCK_BYTES", block_bytes):
        table = survey_edges(path, roles, options, text_ids, "utf-8")
    types = table.layout.types
    types |= {role: pa.string() for role in types if role != "weight" and table.has_text_ids}
    return [list(row.values()) for row in rows_of(table.layout)]


def check(case, folder):
    data, options, n_blocks = case
    path = written(folder, data)
    if (rows := unless_refused(_read, path, options, 2**20)) is None:
        return "refused"
    # A word among numbers is refused by the block, so only results can be compared.
    assert unless_refused(_read, path, options, block_size(data, n_blocks)) in (rows, None)
    if not options and re.fullmatch(rb"([-+0-9]+ [-+0-9]+\n)+", data):
        written_ids = [line.split() for line in data.decode().splitlines()]
        read_ids = [list(map(str, row)) for row in rows]
        assert read_ids == written_ids or not all(
            re.fullmatch(r"[-+]?\d+", i) for i in written_ids[0]
        )
    return "read"
