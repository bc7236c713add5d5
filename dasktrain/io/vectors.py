"""Word vectors in word2vec's text and binary formats.

Both start with a line of two numbers: the words, and the size of a vector. Each word follows, then
a space and its vector: decimals and a newline, or little-endian float32 and perhaps a newline.
GloVe's files are the text without the first line.
"""

from __future__ import annotations

import codecs
import itertools
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import IO, Any

import numpy as np

from dasktrain.atomic import atomic_file, open_compressed, split_compression
from dasktrain.io.files import File, find_files

#: The most numbers in a vector.
MAX_VECTOR_SIZE = 2**16
_LINE_BYTES = 2**22
_ENDS_IN_NUMBER = rb"\s[-+]?(\d*\.)?\d+([eE][-+]?\d+)?$"
_Row = tuple[bytes, np.ndarray]


def read_vectors(
    path: str | os.PathLike[str],
    limit: int | None,
    errors: str,
    storage_options: dict[str, Any] | None,
) -> tuple[list[str], np.ndarray]:
    """Return the first ``limit`` words and their vectors. A repeated word keeps its first."""
    files = find_files(path, storage_options, for_workers=False)
    rows: dict[str, None] = {}
    values = bytearray()
    with closing(_iter_entries(files, errors)) as entries:
        for word, vector in itertools.islice(entries, limit):
            if word not in rows:
                rows[word] = None
                values += vector.data
    if not rows:
        raise ValueError(f"{files[0]} holds no word vectors.")
    words, vectors = list(rows), np.frombuffer(values, "<f4").reshape(len(rows), -1)
    if not (finite := np.isfinite(vectors).all(axis=1)).all():
        raise ValueError(f"{files[0]} has NaN or infinity for {words[int(finite.argmin())]!r}.")
    return words, vectors


def _iter_entries(files: list[File], errors: str) -> Generator[tuple[str, np.ndarray], None, None]:
    size = 0
    for file in files:
        with file.open() as stream:
            try:
                for spelling, vector in _iter_rows(stream):
                    if len(vector) != (size := size or len(vector)):
                        raise ValueError(f"its size is {len(vector)}, and earlier files' is {size}")
                    yield _decode(spelling, errors), vector
            except MemoryError:
                raise
            except Exception as error:  # each decompressor has exceptions of its own
                raise ValueError(f"{file} cannot be read as word vectors: {error}.") from error


def _decode(word: bytes, errors: str) -> str:
    try:
        return word.decode(errors=errors)
    except UnicodeDecodeError:
        raise ValueError(
            f"the word {word!r:.60} is not UTF-8; errors='replace' would mend it"
        ) from None


def _iter_rows(stream: IO[bytes]) -> Iterator[_Row]:
    lines = _iter_lines(stream)
    if (first := next(lines, None)) is None:
        return
    if first[1].startswith((b"PK\3\4", b"\x80")):
        raise ValueError("it is a saved model, so use dasktrain.load or the library that wrote it")
    if b"\r" in first[1].strip():
        raise ValueError("its lines end in a bare carriage return")
    if not (header := re.fullmatch(rb"\s*(\d{1,18})\s+(\d{1,18})\s*", first[1])):
        size = _check_size(len(first[1].split()) - 1)
        yield from _iter_text_rows(itertools.chain([first], lines), size)
        return
    n_words, size = int(header[1]), _check_size(int(header[2]))
    start = stream.tell()
    # Floats as bytes soon give a control character, or something that is not UTF-8.
    sample = codecs.getincrementaldecoder("utf-8")("replace").decode(stream.read(1000 + 4 * size))
    stream.seek(start)
    whole_line = len(sample.lstrip().partition("\n")[0].split()) > size
    text = not re.search("[\0-\b]", sample) and (whole_line or "\ufffd" not in sample)
    rows = _iter_text_rows(lines, size) if text else _iter_binary_rows(stream, size)
    n_found = 0
    for n_found, row in enumerate(rows, 1):  # noqa: B007
        yield row
    if n_found != n_words:
        raise ValueError(f"its first line promises {n_words:,} words, and it has {n_found:,}")


def _check_size(size: int) -> int:
    if not 1 <= size <= MAX_VECTOR_SIZE:
        raise ValueError(f"its first line gives vectors of size {size}, not 1 to {MAX_VECTOR_SIZE}")
    return size


def _iter_lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, with their numbers."""
    for number, line in enumerate(iter(lambda: stream.readline(_LINE_BYTES), b""), 1):
        if len(line) == _LINE_BYTES:
            raise ValueError(f"line {number} is longer than {_LINE_BYTES:,} bytes")
        if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
            yield number, line


def _iter_text_rows(lines: Iterable[tuple[int, bytes]], size: int) -> Iterator[_Row]:
    for number, line in lines:
        word, *numbers = line.strip().rsplit(None, size)
        try:
            # Some published files have spaces in words, which a number too many must not pass for.
            if len(numbers) < size or re.search(_ENDS_IN_NUMBER, word):
                raise ValueError
            with np.errstate(over="ignore"):
                vector = np.array(numbers, "<f4")
        except ValueError:
            shown = line.decode(errors="replace").strip()
            raise ValueError(
                f"line {number} is not a word and {size} numbers: {shown!r:.80}"
            ) from None
        yield word, vector


def _iter_binary_rows(stream: IO[bytes], size: int) -> Iterator[_Row]:
    data, offset = b"", 0
    while more := stream.read(_LINE_BYTES):
        data, offset = data[offset:] + more, 0
        while 0 <= (space := data.find(b" ", offset)) < len(data) - 4 * size:
            yield data[offset:space].lstrip(b"\n"), np.frombuffer(data, "<f4", size, space + 1)
            offset = space + 1 + 4 * size
        if len(data) - offset > _LINE_BYTES:
            raise ValueError(f"a word is longer than {_LINE_BYTES:,} bytes")
    if data[offset:].strip():
        raise ValueError("it stops in the middle of a vector")


def write_vectors(
    path: str | os.PathLike[str], words: list[str], vectors: np.ndarray, binary: bool | None
) -> None:
    """Write a file that is compressed if its name says so, and binary if named ``.bin``."""
    if spaced := [word for word in words if re.search(r"\s", word, re.A)]:
        raise ValueError(
            f"The word2vec formats cannot hold a word with a space in it, such as {spaced[0]!r}. "
            "Join its parts with _, or use dasktrain.save."
        )
    stem, compression = split_compression(os.fspath(path))
    binary = stem.lower().endswith(".bin") if binary is None else binary
    # Nine digits give back the same float32.
    layout = " ".join(["%.9g"] * vectors.shape[1])
    with atomic_file(path) as file, open_compressed(file, compression) as out:
        out.write(b"%d %d\n" % vectors.shape)
        for word, vector in zip(words, vectors.astype("<f4", copy=False), strict=True):
            numbers = vector.tobytes() if binary else (layout % tuple(vector.tolist())).encode()
            out.write(b"%s %s\n" % (word.encode(), numbers))
