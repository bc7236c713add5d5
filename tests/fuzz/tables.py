"""Delimited tables, ratings and Criteo's logs, against ``csv`` and against another block size."""

import csv
import io
from decimal import Decimal
from functools import partial

import pyarrow as pa
from hypothesis import strategies as st

import dasktrain as dt
from dasktrain.inputs.markers import MISSING_MARKERS
from dasktrain.io.table import survey_table
from tests.fuzz.inputs import block_size, damaged, lines_of, rows_of, unless_refused, written

_WHOLE = st.sampled_from(["0", "1", "-2", "441", "1000", str(2**62)])
_ID = _WHOLE | st.sampled_from(["007", "+441", "1e3", "-0", "1.10", "1.1", str(2**64), "0x1f"])
_REAL = st.sampled_from(["1.5", "-.25", "1E3", "inf", "5.", "", "NA", "0,5", "2020"])
_TEXT = st.sampled_from(["a", "é b", "", '"x,y"', '"1\n2"', '"say ""no"""', '5"', "true", "Total"])


@st.composite
def _tables(draw, kinds, headers):
    sep = draw(st.sampled_from([",", ",", "\t", ";", "|", "::", ", "]))
    columns = draw(kinds)
    names = sep.join(draw(st.sampled_from(headers))[: len(columns)])
    top = draw(st.sampled_from(["", f"{names}\n", f"{names}\n", f"A title\n\n{names}\n"]))
    return top.encode() + draw(lines_of(st.tuples(*columns).map(sep.join), 6))


_ANY = st.lists(st.sampled_from([_WHOLE, _ID, _REAL, _TEXT]), min_size=1, max_size=3)
_TABLES = _tables(_ANY, [["p", "q", "r"], ["", "0", "1"], ['"p\nq"', "r", ""]])
_RATINGS = _tables(st.just([_ID, _ID, _REAL]), [["user", "item", "rating"]])
_LOGS = lines_of(
    st.tuples(_WHOLE, _ID).map(lambda two: "\t".join(["1", *[two[0]] * 13, *[two[1]] * 26])), 3
)
_OPTIONS = [{}] * 6 + [
    *({"header": True}, {"header": False}, {"sep": ","}, {"sep": " "}, {"skip_rows": 1}),
    *({"escaped_quotes": True}, {"encoding": "latin-1"}, {"decimal": ",", "thousands": "."}),
    *({"dtype": {"p": int}}, {"dtype": {"p": float}}, {"dtype": {"p": bool}}),
    *[{"sep": ",", "header": False}] * 3,
]
_TOKENS = [b'""', b'\\"', b"::", b"\xc4\xb1nf", b"-", b"$"]
_FILES = {
    "table": damaged(_TABLES, _TOKENS),
    "ratings": damaged(_RATINGS, _TOKENS),
    "criteo": damaged(_LOGS),
}
CASES = st.sampled_from(["table"] * 16 + ["ratings"] * 3 + ["criteo"]).flatmap(
    lambda kind: st.tuples(
        st.just(kind), _FILES[kind], st.sampled_from(_OPTIONS), st.sampled_from([2, 3, 6])
    )
)


def _read(path, **options):
    try:
        layout = survey_table(path, format="csv", **options)
    except ValueError as error:
        if "row of totals" in str(error):  # which takes other rows in the last block to see
            return "totals"
        raise
    return rows_of(layout), layout.types


def _agrees(value, cell):
    if value is None:
        return cell.lower() in ("", *MISSING_MARKERS)
    if isinstance(value, bool):
        return str(value).lower() == cell.lower()
    return value == type(value)(cell if isinstance(value, str | float) else Decimal(cell))


def _csv_rows(data):
    rows = csv.reader(io.StringIO(data.decode(), newline=""))
    return [cells for row in rows if any(cells := [cell.strip() for cell in row])]


def table(path, options, n_bytes):
    read = partial(unless_refused, _read, path, **options)
    whole, cut, data = read(), read(blocksize=n_bytes), path.read_bytes()
    if whole is None or "totals" in (whole, cut):
        assert cut in (None, "totals") or whole == "totals"
        return False
    assert cut == whole
    if options == {"sep": ",", "header": False} and data.isascii() and b' "' not in data:
        for row, cells in zip(whole[0], _csv_rows(data), strict=True):
            assert all(map(_agrees, row.values(), cells))
    return True


def ratings(path, _, n_bytes):
    """Ids that are written differently stay different, unless one is ``1`` and one ``1.0``."""
    if (frame := unless_refused(dt.read_ratings, path, blocksize=n_bytes)) is None:
        return False
    found = frame.compute()
    if path.read_bytes().startswith(b"user,item,rating\n"):
        as_text = _read(path, dtype={"user": str, "item": str})[0]
        for role in ("user", "item"):
            pairs = zip(pa.array(found[role]).to_pylist(), as_text, strict=True)
            for value, row in pairs:
                if isinstance(value, int):
                    assert row[role].removesuffix(".0") == str(value) or "e+" in row[role].lower()
                elif value is not None:
                    assert str(value) == row[role]
    return True


def criteo(path, _, n_bytes):
    if (frame := unless_refused(dt.read_criteo, path, blocksize=n_bytes * 3)) is None:
        return False
    assert frame.compute().dtypes.equals(frame.dtypes)
    return True


_CHECKS = {each.__name__: each for each in (table, ratings, criteo)}


def check(case, folder):
    kind, data, options, n_blocks = case
    read = _CHECKS[kind](written(folder, data), options, block_size(data, n_blocks))
    return f"{kind} {'read' if read else 'refused'}"
