"""Read running text in blocks, however long its lines are."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.io.files import Block, File, Paths, cut_blocks, find_files
from dasktrain.io.lines import decode
from dasktrain.urls import redact_url

#: A block runs on to the end of its line if that is this near, and otherwise ends with a word.
REACH_BYTES = 2**20
# Splitting text takes about ten times its size.
_BLOCK_BYTES = 2**22


class TextFiles(list[str]):
    """A corpus of several paths, globs or URLs. A plain list of strings would be sentences.

    Examples
    --------
    >>> import pathlib, tempfile, dasktrain as dt
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = pathlib.Path(directory, "a.txt").write_text("the cat sleeps\\n" * 10)
    ...     _ = pathlib.Path(directory, "b.txt").write_text("the dog barks\\n" * 10)
    ...     corpus = dt.TextFiles([f"{directory}/a.txt", f"{directory}/b.txt"])
    ...     sorted(dt.Word2Vec(sample=0).fit(corpus).words_)
    ['barks', 'cat', 'dog', 'sleeps', 'the']
    """

    def __init__(self, paths: Paths) -> None:
        items = [paths] if isinstance(paths, str | os.PathLike) else paths
        super().__init__(os.fspath(path) for path in items)

    def __repr__(self) -> str:
        return repr(list(map(redact_url, self)))


def names_files(corpus: Any) -> bool:
    if type(corpus) in (list, tuple) and corpus:
        return all(isinstance(item, os.PathLike) for item in corpus)
    return isinstance(corpus, str | os.PathLike | TextFiles)


def find_text(paths: Paths, storage_options: dict[str, Any] | None = None) -> list[list[Block]]:
    """Cut files into blocks, and put small ones together, so that each list is worth a task."""
    batches: list[list[Block]] = []
    n_bytes = REACH_BYTES
    for block in cut_blocks(find_files(paths, storage_options), None, _BLOCK_BYTES):
        if n_bytes >= REACH_BYTES // 2:
            batches.append([])
            n_bytes = 0
        batches[-1].append(block)
        n_bytes += block.stop - block.start
    return batches


def read_lines(blocks: Sequence[Block]) -> pa.Array:
    """Return the blocks' lines. The last has not ended: the next block's first goes on with it."""
    text = "".join(map(_read_block, blocks))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()


def whole_lines(block: Block) -> list[str]:
    """Return the lines that start in a block."""
    text = decode(block.read(), block.file, block.start)
    return io.StringIO(text, newline=None).readlines()


def _read_block(block: Block) -> str:
    with block.file.open() as stream:
        stream.seek(block.start)
        start = block.start and block.start + len(_read_to_boundary(stream, block.file)[0])
        stream.seek(min(start, block.stop))
        data = stream.read(max(0, block.stop - start))
        rest, ends_file = _read_to_boundary(stream, block.file)
        data = (data + rest)[max(0, start - block.stop) :]
    return decode(data, block.file, start) + "\n" * ends_file


def _read_to_boundary(stream: IO[bytes], file: File) -> tuple[bytes, bool]:
    """Read on to where a block may end, and say whether the file ends there."""
    line = stream.readline(REACH_BYTES)
    if line.endswith(b"\n") or len(line) < REACH_BYTES:
        return line, not line.endswith(b"\n")
    if not (space := re.search(rb"[ \t\r]", line)):
        raise ValueError(f"{file} has over {REACH_BYTES:,} bytes without a space or a line's end.")
    return line[: space.end()], False
