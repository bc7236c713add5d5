"""LIBSVM files, against a plain parser and against scikit-learn's."""

import codecs
import io
import re

import numpy as np
import scipy.sparse
from hypothesis import strategies as st
from sklearn.datasets import load_svmlight_file

import dasktrain as dt
from tests.fuzz.inputs import block_size, damaged, lines_of, unless_refused, written

_NUMBER = st.one_of(
    st.integers(-3, 3).map(str),
    st.floats().map(repr),
    st.sampled_from(["+1", ".5", "5.", "1E+22", "1e23", "-Infinity", "0." + "3" * 30]),
)
_LINE = st.builds(
    lambda label, query, pairs, comment: (
        label + query + "".join(f" {i}:{v}" for i, v in sorted(pairs.items())) + comment
    ),
    _NUMBER,
    st.sampled_from(["", "", "\tqid:3"]),
    st.dictionaries(st.integers(0, 30) | st.integers(0, 2**31), _NUMBER, max_size=3),
    st.sampled_from(["", "", " ", " # 1:2"]),
)
CASES = st.tuples(damaged(lines_of(_LINE, 5), [b"qid:", b" 3:1", b"infinit"]), st.integers(1, 4))


def _number(text):
    if re.search(rb"[\s_]", text):  # which Python would allow
        raise ValueError
    return float(text)


def plain_rows(data):
    rows = []
    for line in data.splitlines():
        line = line.removeprefix(codecs.BOM_UTF8).partition(b"#")[0]
        if tokens := re.findall(rb"[^ \t]+", line):
            if len(tokens) > 1 and re.fullmatch(rb"(?i)qid:\d+", tokens[1]):
                del tokens[1]
            pairs = [token.split(b":") for token in tokens[1:]]
            indices = [int(index) if index.isdigit() else -1 for index, _ in pairs]
            if indices != sorted(set(indices)) or not all(0 <= i < 2**31 - 1 for i in indices):
                raise ValueError
            rows.append((_number(tokens[0]), indices, [_number(value) for _, value in pairs]))
    return rows


def _rows(labels, X):
    spans = map(slice, X.indptr[:-1], X.indptr[1:])
    return [
        (label, X.indices[span].tolist(), X.data[span].tolist())
        for label, span in zip(labels.tolist(), spans, strict=True)
    ]


def _read(path, **options):
    X, y = dt.read_svmlight(path, zero_based=True, **options)
    chunks = [chunk.compute().to_scipy_sparse() for chunk in X.to_delayed().ravel()]
    return _rows(np.asarray(y), scipy.sparse.vstack(chunks, "csr"))


def check(case, folder):
    data, n_blocks = case
    found = unless_refused(_read, written(folder, data), blocksize=block_size(data, n_blocks))
    try:
        expected = plain_rows(data) or None
    except ValueError:
        expected = None
    assert repr(found) == repr(expected)
    if found and re.fullmatch(rb"[ -~\t\n]*", data) and b"qid" not in data.lower():
        X, y = load_svmlight_file(io.BytesIO(data), zero_based=True)
        assert repr(found) == repr(_rows(y, X))
    return "read" if found else "refused"
