"""Read files at and past the limits, under a cap on memory and on processor time.

``python -m tests.io.capped`` runs every case at full size, and prints what each took.
"""

import io
import json
import resource
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import dask
import numpy as np
import psutil

import dasktrain as dt
from dasktrain import archive
from dasktrain.io import text, word_tests

MiB = 2**20
#: What a case may take, beyond what the process had before it.
MEMORY_BYTES, SECONDS = 2048 * MiB, 120


def _libsvm(path):
    return dask.compute(*dt.read_svmlight(path))


def _table(path):
    return dt.read_table(path).compute()


def _text(path):
    return [len(text.read_lines(batch)) for batch in text.find_text(path)]


def _zip(manifest, arrays=()):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("manifest.json", manifest)
        for number, array in enumerate(arrays):
            file.writestr(f"{number}.npy", array)
    return buffer.getvalue()


def _model(content, arrays=()):
    return _zip(f'{{"format": "dasktrain model", "version": 1, "content": {content}}}', arrays)


def _header(shape, dtype):
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_2_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


def _vocabulary(n_words):
    model = dt.WordVectors()
    model.words_ = np.array([f"word{i}" for i in range(n_words)], object)
    model.vectors_ = np.ones((n_words, 25), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        dt.save(model, path := Path(folder, "model"))
        return path.read_bytes()


def _keys(n_keys, n_rows):
    return "".join(json.dumps({f"k{i % n_keys}": 1}) + "\n" for i in range(n_rows)).encode()


def _columns(n_columns):
    return b",".join(b"c%d" % i for i in range(n_columns)) + (b"\n" + b"1," * n_columns)[:-1] * 2


_ROW = b"a,b\n1,x\n2,y\n"
#: Each case's reader, its file, and what the refusal says; or None if it is read.
QUICK = {
    "libsvm: an index past the limit": (_libsvm, lambda: b"1 2147483647:1\n", "past the limit"),
    "libsvm: the highest index": (_libsvm, lambda: b"1 2147483646:1\n", None),
    "libsvm: a line past the limit": (_libsvm, lambda: b"1 #" + b"x" * 65 * MiB, "the limit"),
    "json: a million brackets": (_table, lambda: b'{"a": ' + b"[" * MiB, "nested over 32"),
    "json: the deepest nesting": (_table, lambda: b'{"a":' * 32 + b"1" + b"}" * 32, None),
    "json: too many keys": (_table, lambda: _keys(100_001, 100_001), "the limit"),
    "json: a key for each row": (_table, lambda: _keys(50_000, 50_000), "smaller blocksize"),
    "csv: too many columns": (_table, lambda: b"1," * 100_001 + b"1\n", "100,000 columns"),
    "edges: a line past the limit": (
        dt.read_edges,
        lambda: b"1 2\n" * 9 + b"3 " + b"x" * 73 * MiB,
        "the limit",
    ),
    "edges: a long run of digits": (dt.read_edges, lambda: b"a " + b"1" * 10**5 + b"x\n", None),
    "text: a word past the limit": (_text, lambda: b"x" * 3 * MiB, "without a space"),
    "vectors: a line past the limit": (dt.read_word2vec, lambda: b"a " * 3 * MiB, "longer than"),
    "vectors: a size past the limit": (dt.read_word2vec, lambda: b"1 65537\n", "not 1 to 65536"),
    "vectors: more words than it has": (dt.read_word2vec, lambda: b"%d 9\n" % 10**17, "promises"),
    "vectors: a long run of digits": (
        dt.read_word2vec,
        lambda: b"a 1\nb " + b"1" * MiB + b"x 1\n",
        None,
    ),
    "similarities: a line past the limit": (
        word_tests.read_similarities,
        lambda: b"a,b," + b"1" * MiB,
        "65,536 characters",
    ),
    "similarities: a long run of digits": (
        word_tests.read_similarities,
        lambda: b"a b " + b"1" * 65_000 + b"x",
        "no line of",
    ),
    "analogies: a file past the limit": (
        word_tests.read_analogies,
        lambda: b"\n" * 17 * MiB,
        "large",
    ),
    "model: nested too deep": (dt.load, lambda: _model("[" * 65 + "]" * 65), "nested over 64"),
    "model: a million brackets": (dt.load, lambda: _model("[" * MiB), "damaged"),
    "model: a terabyte declared": (dt.load, lambda: _model(0, [_header((2**40,), "u1")]), "hold"),
    "model: elements of no size": (dt.load, lambda: _model(0, [_header((2**40,), "V0")]), "size"),
}
FULL = {
    "csv: a line past the limit": (_table, lambda: _ROW + b"3," + b"x" * 80 * MiB, "the limit"),
    "csv: only separators": (_table, lambda: b"1," * 30 * MiB, "100,000 columns"),
    "csv: one endless line": (_table, lambda: b"x" * 200 * MiB, "limit on a line"),
    "csv: a quote left open": (_table, lambda: _ROW + b'3,"' + b"4,z\n" * 25 * MiB, "stays open"),
    "json: a line past the limit": (_table, lambda: b'{"a": "' + b"x" * 80 * MiB, "the limit"),
    "model: too many arrays": (
        dt.load,
        lambda: _model(0, [b""] * (archive.MAX_ARRAYS + 1)),
        "limit",
    ),
}
# Each of these is read at a quarter of its size as well, to show that the cost is in proportion.
_GROWING = {
    "libsvm: a line of {} MiB": (
        _libsvm,
        60,
        lambda n: b"1" + b"".join(b" %07d:1" % i for i in range(n * MiB // 10)),
    ),
    "csv: a cell of {} MiB": (_table, 60, lambda n: _ROW + b"3," + b"x" * n * MiB),
    "csv: {} columns": (_table, 100_000, _columns),
    "json: a line of {} MiB": (_table, 60, lambda n: b'{"a": [' + b"1," * n * (MiB // 2) + b"1]}"),
    "json: {} keys": (
        _table,
        100_000,
        lambda n: json.dumps({f"k{i}": 1 for i in range(n)}).encode(),
    ),
    "edges: an id of {} MiB": (dt.read_edges, 60, lambda n: b"a b\nb c\nc " + b"x" * n * MiB),
    "text: a line of {} MiB": (_text, 200, lambda n: b"one " * n * (MiB // 4)),
    "vectors: 100 of size {}": (
        dt.read_word2vec,
        2**16,
        lambda n: b"".join(b"w%d%s\n" % (i, b" 0.5" * n) for i in range(100)),
    ),
    "analogies: {} MiB": (word_tests.read_analogies, 16, lambda n: b"a b c d\n" * n * (MiB // 8)),
    "model: {} words": (dt.load, 4_000_000, _vocabulary),
}
FULL |= {
    name.format(f"{n:,}"): (read, lambda make=make, n=n: make(n), None)
    for name, (read, size, make) in _GROWING.items()
    for n in (size // 4, size)
}


def attempt(read, path):
    """Return any refusal, the seconds taken, and how far the process's memory grew."""
    before, start, refusal = psutil.Process().memory_info(), time.process_time(), None
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    for limit, value in (
        (resource.RLIMIT_DATA, before.data + MEMORY_BYTES),
        (resource.RLIMIT_CPU, int(start) + SECONDS),
    ):
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))
    try:
        read(path)
    except ValueError as error:
        refusal = str(error)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return refusal, time.process_time() - start, peak - before.rss


def main(names):
    warnings.simplefilter("ignore")
    with dask.config.set(scheduler="sync", num_workers=1), tempfile.TemporaryDirectory() as folder:
        for name in names:
            read, make, expected = (QUICK | FULL)[name]
            (path := Path(folder, "input")).write_bytes(make())
            refusal, seconds, n_bytes = attempt(read, path)
            outcome = "refused" if refusal else "read"
            print(f"{name:<40}{outcome:<8}{seconds:6.1f} s{n_bytes // MiB:6} MiB", flush=True)
            assert expected in (refusal or "") if expected else not refusal, refusal
            assert not refusal or str(path) in refusal, refusal


if __name__ == "__main__":
    main(sys.argv[1:] or QUICK | FULL)
