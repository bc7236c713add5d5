"""Every reader takes the ordinary forms of a file."""

import bz2
import gzip
import lzma

import pytest

import dasktrain as dt
from dasktrain.inputs.text import Tokenizer
from dasktrain.io import files, text, word_tests

N_ROWS = 12
NUMBERS = list(range(1, N_ROWS + 1))


def _column(read, name):
    return lambda path: read(path)[name].compute().tolist()


def _sources(path):
    degrees = dt.read_edges(path).degrees("out")
    return degrees.index.repeat(degrees).tolist()


def _first_words(path):
    blocks = [block for batch in text.find_text(dt.TextFiles(path)) for block in batch]
    tokens = Tokenizer()(text.read_lines(blocks))
    assert set(tokens.ends) - {0} == set(range(3, 3 * N_ROWS + 1, 3))
    return [int(word) for word in tokens.words.take(tokens.codes[::3]).to_pylist()]


#: How to read the number in each row, how to write that row, and any header for so many rows.
READERS = {
    "libsvm": (lambda path: dt.read_svmlight(path)[1].compute().tolist(), "{} 1:0.5 3:2", ""),
    "csv": (_column(dt.read_table, "n"), "{},some text", "n,note\n"),
    "json lines": (_column(dt.read_table, "n"), '{{"n": {}, "note": "text"}}', ""),
    "criteo": (_column(dt.read_criteo, "I1"), "1" + "\t{0}" * 13 + "\t00e1" * 26, ""),
    "ratings": (_column(dt.read_ratings, "user"), "{}::7::4.5", ""),
    "edges": (_sources, "{} 99", "# roads\n"),
    "text": (_first_words, "{} green bottles", ""),
    "word2vec": (lambda p: list(map(int, dt.read_word2vec(p).words_)), "{} 0.5 1", "{} 2\n"),
    "glove": (lambda path: list(map(int, dt.read_word2vec(path).words_)), "{} 0.5 1", ""),
    "analogies": (
        lambda path: [int(four[0]) for _, four in word_tests.read_analogies(path)],
        "{} b c d",
        ": numbers\n",
    ),
    "similarities": (
        lambda path: [int(pair[0]) for pair in word_tests.read_similarities(path)],
        "{}\tb\t7.5",
        "",
    ),
}


#: The files of each form, from a function that writes some rows.
FORMS = {
    "byte-order mark": lambda write: {"data": b"\xef\xbb\xbf" + write()},
    "crlf": lambda write: {"data": write().replace(b"\n", b"\r\n")},
    "no final newline": lambda write: {"data": write().rstrip()},
    "blank lines": lambda write: {"data": b"\n" + write().replace(b"\n", b"\n\n")},
    "gz": lambda write: {"data.gz": gzip.compress(write())},
    "bz2": lambda write: {"data.bz2": bz2.compress(write())},
    "xz": lambda write: {"data.xz": lzma.compress(write())},
    "gz of several members": lambda write: {
        "data.gz": gzip.compress(write()[:20]) + gzip.compress(write()[20:])
    },
    "one large stream": lambda write: {"data.gz": gzip.compress(write())},
    "parts": lambda write: {
        "part-0": b"",
        "part-2": write(NUMBERS[:5]).rstrip(),
        "part-10.gz": gzip.compress(write(NUMBERS[5:])),
        "_SUCCESS": b"",
        ".part-2.crc": b"\xff\0",
    },
    "an empty compressed part first": lambda write: {
        "part-0.gz": gzip.compress(b""),
        "part-1.gz": gzip.compress(write()),
    },
}


def _writer(line, header):
    def write(numbers=NUMBERS):
        rows = "".join(f"{line.format(number)}\n" for number in numbers)
        return (header.format(len(numbers)) + rows).encode()

    return write


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reader", READERS)
def test_the_ordinary_forms(reader, form, tmp_path, monkeypatch):
    read, *layout = READERS[reader]
    if form == "one large stream":  # it is then read from an unpacked copy
        monkeypatch.setattr(files, "_SMALL_BYTES", 10)
    contents = FORMS[form](_writer(*layout))
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert read(tmp_path if len(contents) > 1 else tmp_path / name) == NUMBERS


@pytest.mark.parametrize("reader", READERS)
def test_a_stream_cut_short_is_refused(reader, tmp_path):
    read, *layout = READERS[reader]
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(_writer(*layout)())[:-12])
    with pytest.raises(ValueError, match=r"data\.gz cannot be read as"):
        read(path)


@pytest.mark.parametrize("reader", [name for name in READERS if name != "word2vec"])
def test_files_joined_end_to_end_with_their_byte_order_marks(reader, tmp_path):
    read, *layout = READERS[reader]
    parts = [b"\xef\xbb\xbf" + _writer(*layout)(each) for each in (NUMBERS[:5], NUMBERS[5:])]
    (tmp_path / "data").write_bytes(b"".join(parts))
    assert read(tmp_path / "data") == NUMBERS
