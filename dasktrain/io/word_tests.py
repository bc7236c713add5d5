"""The standard files of word analogies and of word similarities."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections import deque
from collections.abc import Iterator

from dasktrain.io.files import find_files
from dasktrain.io.lines import decode
from dasktrain.urls import redact_url

#: The largest file of either kind.
MAX_BYTES = 2**24
_LINE_CHARACTERS = 2**16
_NUMBER = r"[-+]?(\d*[.,])?\d+([eE][-+]?\d+)?"
_MISSING = r"nan|-?inf(inity)?|#?n/?a|#.*[!?]"


def _iter_lines(path: str | os.PathLike[str]) -> Iterator[tuple[str, str]]:
    """Yield the lines that are neither blank nor comments, each with where it is."""
    for file in find_files(path, for_workers=False):
        if len(data := file.read_start(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{file} is over {MAX_BYTES:,} bytes, too large for a word test.")
        for number, line in enumerate(io.StringIO(decode(data, file), newline=None), 1):
            if len(line := line.strip()) > _LINE_CHARACTERS:
                raise ValueError(f"{file}, line {number} has over {_LINE_CHARACTERS:,} characters.")
            if line.strip(" \t,;") and not line.startswith("#"):
                yield f"{file}, line {number}", line


def _split_fields(line: str) -> list[str]:
    separator = next((mark for mark in "\t;," if line.count(mark) >= 2), None)
    if separator is None:
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator)) if cell.strip()]


def holds_analogies(path: str | os.PathLike[str]) -> bool:
    return any(len(_split_fields(line)) == 4 for _, line in deque(_iter_lines(path), 2))


def read_analogies(path: str | os.PathLike[str]) -> list[tuple[str, list[str]]]:
    """Return each question's section and four words. A line ``: name`` starts a section."""
    section, questions = "", []
    for location, line in _iter_lines(path):
        if line.startswith(":"):
            section = line[1:].strip(" \t,;")
        elif len(words := _split_fields(line)) == 4:
            questions.append((section, words))
        else:
            raise ValueError(f"{location} is not four words, or ': section': {line!r:.80}")
    return questions


def read_similarities(path: str | os.PathLike[str]) -> list[tuple[str, str, float]]:
    """Return pairs of words with their scores. Titles and a header may come first."""
    pairs: list[tuple[str, str, float]] = []
    for location, line in _iter_lines(path):
        cells = _split_fields(line)
        number = len(cells) == 3 and re.fullmatch(_NUMBER, cells[2])
        if number and math.isfinite(score := float(cells[2].replace(",", "."))):
            pairs.append((cells[0], cells[1], score))
        elif pairs or (len(cells) > 2 and re.fullmatch(_MISSING, cells[-1], re.I)):
            raise ValueError(f"{location} is not two words and a score: {line!r:.80}")
    if not pairs:
        raise ValueError(f"{redact_url(path)} has no line of just two words and then a score.")
    return pairs
