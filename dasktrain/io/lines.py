"""What the readers of text share: decoding, and errors that name a line."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from dasktrain.io.files import MAX_LINE_BYTES, Block, File
from dasktrain.runtime.recovery import run_all


class LineError(ValueError):
    """Its arguments are a line's index in its block, or None, and a description of the fault."""


def decode(data: bytes, file: File, offset: int = 0) -> str:
    """Decode UTF-8, less byte-order marks, which can start any line of concatenated files."""
    advice = "Convert it to UTF-8 or, for a table, pass its encoding."
    if data.startswith(b"PAR1") and b"\0" in data and not offset:
        raise ValueError(f"{file} is a Parquet table. Read it with read_table, and pass a column.")
    if 4 * data.count(0, 0, 200) > min(200, len(data)):
        raise ValueError(f"{file} is not UTF-8 text: it has zero bytes, as UTF-16 does. {advice}")
    try:
        text = data.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        context = data[max(0, error.start - 20) : error.end + 20]
        raise ValueError(
            f"{file} is not UTF-8 text: near byte {offset + error.start:,} it has {context!r}. "
            f"{advice}"
        ) from None
    return re.sub("([\r\n])\ufeff+", r"\1", text) if "\ufeff" in text else text


def survey_blocks(function: Callable[..., Any], sources: Sequence[Any], *args: Any) -> list[Any]:
    """Call ``function`` on blocks, or objects with a ``block``, and raise the first LineError."""
    results = run_all("survey", [(_catch_line_error, function, s, *args) for s in sources])
    for source, result in zip(sources, results, strict=True):
        if isinstance(result, LineError):
            raise locate_error(getattr(source, "block", source), *result.args)
    return results


def _catch_line_error(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except LineError as error:
        return LineError(*error.args)  # without the traceback, which holds the block's data


def locate_error(block: Block, line_index: int | None, problem: str) -> ValueError:
    """Return an error with the line's number in its file. Only this path counts earlier lines."""
    if line_index is None:
        return ValueError(f"{block.file}: {problem}")
    starts = range(0, block.start, step := MAX_LINE_BYTES // 4)
    earlier = [Block(block.file, start, min(start + step, block.start)) for start in starts]
    line_count = sum(survey_blocks(lambda b: len(io.BytesIO(b.read(False)).readlines()), earlier))
    return ValueError(f"{block.file}, line {line_count + line_index + 1}: {problem}")
