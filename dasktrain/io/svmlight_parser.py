"""Parse lines of the LIBSVM format: ``label [qid:n] index:value ... [# comment]``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._jit import helper, kernel, unsigned
from dasktrain.matrix import MAX_COLUMNS

MAX_INDEX = MAX_COLUMNS - 1

_OK, _LABEL, _SEVERAL_LABELS, _PAIR, _VALUE, _ORDER, _INDEX, _LONG = range(8)
_PROBLEMS = {
    _LABEL: "the line must start with a label that is a number (for predicting, 0 will do)",
    _SEVERAL_LABELS: "the label has a comma: a row has one label, and a decimal mark is a point",
    _PAIR: "expected index:value, with a whole index of 0 or more",
    _VALUE: "a value is not a number",
    _ORDER: "indices must increase along the line",
    _INDEX: f"an index is past the limit of {MAX_INDEX:,}",
    _LONG: "the line is longer than the limit of {limit:,} bytes",
}
_TAB, _NEWLINE, _RETURN, _SPACE, _HASH, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _COLON = (
    b"\t\n\r #+,-.0:"
)
_E, _Q, _I, _D = b"eqid"
_WORDS = np.frombuffer(b"infinity inf nan ", np.uint8)
_POWERS = np.array([float(10**power) for power in range(23)])
# What a number's text gave: nothing, the nearest float, or a job for a full-precision parser.
_INVALID, _EXACT, _HARD = range(3)


@dataclass(frozen=True)
class Survey:
    """What some lines hold. If there is a ``problem``, it is on the line after ``n_lines``."""

    n_lines: int
    n_rows: int
    n_values: int
    lowest: int
    highest: int
    problem: str | None


def survey(lines: bytes, max_line_bytes: int) -> Survey:
    """Check lines and count their contents, allocating nothing for them."""
    text = _as_text(lines)
    *counts, code, line_start, _ = _parse(text, max_line_bytes, None, None, None, None)
    problem = None
    if code != _OK:
        line = text[line_start : line_start + 121].tobytes().splitlines()[0]
        shown = line[:120].decode(errors="replace") + "..." * (len(line) > 120)
        problem = f"{_PROBLEMS[code].format(limit=max_line_bytes)}: {shown!r}"
    return Survey(*counts, problem)  # type: ignore[call-arg]


def parse(
    lines: bytes, known: Survey
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
    """Return labels and CSR buffers, with the file's own indices. None if ``known`` is not true."""
    text = _as_text(lines)
    # Labels and values share one array, so that one list of positions serves for the hard ones.
    numbers = np.empty(known.n_rows + known.n_values)
    indptr, indices = np.zeros(known.n_rows + 1, np.int64), np.empty(known.n_values, np.int32)
    hard = np.empty((2, len(numbers)), np.int64)
    *counts, code, _, n_hard = _parse(text, len(text), numbers, indptr, indices, hard)
    if code != _OK or Survey(*counts, None) != known:  # type: ignore[call-arg]
        return None
    if n_hard:
        numbers[hard[0, :n_hard]] = _parse_hard(text, hard[1, :n_hard])
    return numbers[: known.n_rows].copy(), indptr, indices, numbers[known.n_rows :]


def _as_text(lines: bytes) -> np.ndarray:
    """Return bytes that end in a newline, which stops every loop below before the array ends."""
    whole = lines if lines.endswith(b"\n") or not lines else lines + b"\n"
    return np.frombuffer(whole, np.uint8)


def _parse_hard(text: np.ndarray, starts: np.ndarray) -> np.ndarray:
    import pyarrow as pa

    spellings = np.empty(len(text), np.uint8)
    offsets = _copy_spellings(text, starts, spellings)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(spellings)]
    strings = pa.Array.from_buffers(pa.large_string(), len(starts), buffers)
    return strings.cast(pa.float64()).to_numpy()


@helper
def _at(text: np.ndarray, position: int) -> Any:
    return np.int64(text[unsigned(position)])


@helper
def _is_digit(byte: int) -> np.bool_:
    return unsigned(byte - _ZERO) < unsigned(10)


@helper
def _ends_line(byte: int) -> bool:
    return (byte == _NEWLINE) | (byte == _RETURN) | (byte == _HASH)


@helper
def _ends_token(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | _ends_line(byte)


@helper
def _skip_blanks(text: np.ndarray, at: int) -> int:
    while (_at(text, at) == _SPACE) | (_at(text, at) == _TAB):
        at += 1
    return at


@helper
def _whole_number(text: np.ndarray, at: int) -> tuple[int, int]:
    """Read digits. A number too large for an index stays too large, and never wraps round."""
    number = 0
    while _is_digit(_at(text, at)):
        number = min(number * 10 + _at(text, at) - _ZERO, 2**40)
        at += 1
    return number, at


@helper
def _word_end(text: np.ndarray, start: int) -> int:
    """Return where "nan", "inf" or "infinity", in any case, ends; ``start`` if it is none."""
    at, matching = start, True
    for letter in _WORDS:
        if letter == _SPACE:
            if matching:
                return at
            at, matching = start, True
        elif matching and _at(text, at) | 32 == letter:
            at += 1
        else:
            matching = False
    return start


@helper
def _number(text: np.ndarray, at: int) -> tuple[int, float, int]:
    """Read a number. Return how well that went, the value, and where its text ends.

    Digits under 2**53 and a power of ten up to 22 are both exact in a float, so one operation
    rounds correctly (Clinger, 1990).
    """
    negative = _at(text, at) == _MINUS
    at += negative | (_at(text, at) == _PLUS)
    start, digits, power = at, 0, 0
    while _is_digit(_at(text, at)):
        digits = min(digits * 10 + _at(text, at) - _ZERO, 2**53)
        at += 1
    n_digits = at - start
    if _at(text, at) == _POINT:
        at += 1
        while _is_digit(_at(text, at)):
            digits = min(digits * 10 + _at(text, at) - _ZERO, 2**53)
            at, power, n_digits = at + 1, power - 1, n_digits + 1
    if n_digits == 0:
        at = _word_end(text, start)
        return (_HARD if at > start and _ends_token(_at(text, at)) else _INVALID), 0.0, at
    if _at(text, at) | 32 == _E:
        downwards = _at(text, at + 1) == _MINUS
        start = at + 1 + (downwards | (_at(text, at + 1) == _PLUS))
        exponent, at = _whole_number(text, start)
        if at == start:
            return _INVALID, 0.0, at
        power += -exponent if downwards else exponent
    if not _ends_token(_at(text, at)):
        return _INVALID, 0.0, at
    if digits == 2**53 or abs(power) > 22:
        return _HARD, 0.0, at
    value = digits * _POWERS[unsigned(power)] if power >= 0 else digits / _POWERS[unsigned(-power)]
    return _EXACT, -value if negative else value, at


@kernel("spellings")
def _copy_spellings(text: np.ndarray, starts: np.ndarray, spellings: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(starts) + 1, np.int64)
    filled = 0
    for i in range(len(starts)):
        at = starts[i] + (_at(text, starts[i]) == _PLUS)
        while not _ends_token(_at(text, at)):
            spellings[unsigned(filled)] = _at(text, at)
            at, filled = at + 1, filled + 1
        offsets[i + 1] = filled
    return offsets


@helper
def _skip_query_id(text: np.ndarray, at: int) -> int:
    if _at(text, at) | 32 == _Q and _at(text, at + 1) | 32 == _I and _at(text, at + 2) | 32 == _D:  # noqa: SIM102
        if _at(text, at + 3) == _COLON:
            end = _whole_number(text, at + 4)[1]
            if end > at + 4 and _ends_token(_at(text, end)):
                return _skip_blanks(text, end)
    return at


@helper
def _next_line(text: np.ndarray, at: int) -> int:
    while (_at(text, at) != _NEWLINE) & (_at(text, at) != _RETURN):
        at += 1
    return at + 1 + (_at(text, at) == _RETURN and _at(text, at + 1) == _NEWLINE)


@kernel("numbers", "indptr", "indices", "hard")
def _parse(
    text: np.ndarray,
    max_line_bytes: int,
    numbers: Any,
    indptr: Any,
    indices: Any,
    hard: Any,
) -> tuple[int, int, int, int, int, int, int, int]:
    """Check the lines, up to the first problem, and fill in the outputs unless they are None."""
    at = line_start = n_lines = n_rows = n_values = n_hard = 0
    lowest, highest, code = MAX_INDEX + 1, -1, _OK
    while at < len(text) and code == _OK:
        line_start = at
        # A byte-order mark can start any line, where files have been joined end to end.
        if _at(text, at) == 0xEF and _at(text, at + 1) == 0xBB and _at(text, at + 2) == 0xBF:
            at += 3
        start = at = _skip_blanks(text, at)
        if not _ends_line(_at(text, at)):
            quality, value, at = _number(text, start)
            if quality == _INVALID:
                code = _SEVERAL_LABELS if _at(text, at) == _COMMA and at > start else _LABEL
            elif numbers is not None:
                if n_rows + 1 >= len(indptr):
                    return 0, 0, 0, 0, 0, _LONG, 0, 0
                numbers[n_rows] = value
                if quality == _HARD:
                    hard[0, n_hard], hard[1, n_hard] = n_rows, start
                    n_hard += 1
            at, last = _skip_query_id(text, _skip_blanks(text, at)), -1
            while code == _OK and not _ends_line(_at(text, at)):
                index, colon = _whole_number(text, at)
                if colon == at or _at(text, colon) != _COLON:
                    code = _PAIR
                    break
                quality, value, at = _number(text, colon + 1)
                if (quality == _INVALID) | (index > MAX_INDEX) | (index <= last):
                    code = _VALUE if quality == _INVALID else _ORDER if index <= last else _INDEX
                    break
                if numbers is not None:
                    if n_values >= len(indices):
                        return 0, 0, 0, 0, 0, _LONG, 0, 0
                    slot = len(indptr) - 1 + n_values
                    indices[unsigned(n_values)], numbers[unsigned(slot)] = index, value
                    if quality == _HARD:
                        hard[0, n_hard], hard[1, n_hard] = slot, colon + 1
                        n_hard += 1
                lowest, last, n_values = min(lowest, index), index, n_values + 1
                at = _skip_blanks(text, at)
            highest, n_rows = max(highest, last), n_rows + 1
            if numbers is not None and code == _OK:
                indptr[n_rows] = n_values
        at = _next_line(text, at)
        if at - line_start > max_line_bytes:
            code = _LONG
        n_lines += code == _OK
    return n_lines, n_rows, n_values, lowest, highest, code, line_start, n_hard
