"""What the targets share. Each has a strategy, ``CASES``, and ``check(case, folder)``."""

import warnings
from contextlib import contextmanager

import dask
from hypothesis import strategies as st

TARGETS = ("libsvm", "tables", "json_lines", "edges", "words", "models")

#: Bytes that mean something to one parser or another.
AWKWARD = [
    *(bytes([byte]) for byte in b"\0\t\n\r\x0b\x0c\x1c\x1f \"#%'+,-.019:;\\e{|}\x80\xff"),
    *(text.encode() for text in ("\ufeff", "\r\n", "\n\n", "é", "\x85", "\xa0", "\u2028", "٣")),
    *(b"nan", b"inf", b"1e999", b"1e-400", b"007", b"0x1f", b"1_0", b"2147483647", b"2147483648"),
    *(b"9007199254740993", b"9223372036854775808", b"9" * 400, b"PAR1", b"PK\3\4"),
]


def damaged(whole, tokens=()):
    return st.builds(with_edits, whole, edits(tokens))


def edits(tokens=()):
    """Up to four runs of bytes to cut out, replace or insert."""
    piece = st.sampled_from([b"", *tokens, *AWKWARD]) | st.binary(max_size=3)
    place, n_cut = st.integers(0, 2**16), st.sampled_from([0, 0, 0, 1, 1, 2, 5, 20, 2**16])
    edit = st.tuples(place, n_cut, piece, st.sampled_from([1] * 12 + [2, 3, 150]))
    return st.lists(edit, max_size=4)


def with_edits(data, changes):
    for place, n_cut, piece, n_copies in changes:
        at = place % (len(data) + 1)
        data = data[:at] + piece * n_copies + data[at + n_cut :]
    return data


def lines_of(line, max_size=8):
    """Files of such lines, with any system's endings."""
    return st.builds(
        lambda lines, ending, ended: (ending.join(lines) + ending * ended).encode(),
        st.lists(line, min_size=1, max_size=max_size),
        st.sampled_from(["\n", "\n", "\r\n", "\r"]),
        st.booleans(),
    )


def block_size(data, n_blocks):
    return max(1, len(data) // n_blocks)


def written(folder, data, name="input"):
    (path := folder / name).write_bytes(data)
    return path


def unless_refused(read, path, *args, **options):
    """Return what ``read`` does, or None for a ValueError of our own that names the file."""
    try:
        return read(path, *args, **options)
    except ValueError as error:
        if type(error) is not ValueError or str(path) not in str(error):
            raise
        return None


@contextmanager
def quietly():
    """Run on one thread, and without the warnings that odd files deserve."""
    with dask.config.set(scheduler="sync"), warnings.catch_warnings(action="ignore"):
        yield


def rows_of(layout):
    """Return a surveyed table's rows as dicts, without the cost of a Dask frame."""
    rows = []
    for part in layout.parts:
        table = part.read(layout.types)
        assert (len(table), table.schema.types) == (part.row_count, list(layout.types.values()))
        assert {name for name in layout.types if table[name].null_count} <= layout.nullable
        rows += table.to_pylist()
    return rows
