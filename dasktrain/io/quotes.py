"""Scan delimited text, whose quoted cells may hold line breaks, and normalize it for Arrow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dasktrain._jit import kernel, unsigned
from dasktrain.io.dialect import WHITESPACE, Dialect

_QUOTE, _BACKSLASH, _SPACE, _TAB, _NEWLINE, _RETURN = b'"\\ \t\n\r'


class QuoteScan(NamedTuple):
    """The offsets, or -1, of a block's first record and of its last opening quote.

    The scan stops, ``is_malformed``, at text that follows a closing quote.
    """

    first_record: int
    last_quote: int
    is_malformed: bool
    ends_in_quotes: bool
    has_multiline_cell: bool


def scan_quotes(
    data: bytes, dialect: Dialect, in_quotes: bool = False, is_quoted: bool = True
) -> tuple[QuoteScan, bytes]:
    """Return the scan, and the text with ``dialect.delimiter`` between cells and quotes doubled."""
    separator = np.frombuffer(b"" if dialect.sep == WHITESPACE else dialect.sep.encode(), np.uint8)
    text, output = np.frombuffer(data + b"\n", np.uint8), np.empty(len(data) + 1, np.uint8)
    flags = (in_quotes, is_quoted, dialect.options.escaped_quotes)
    size, *scan = _scan_bytes(text, output, separator, ord(dialect.delimiter), *flags)
    return QuoteScan(*scan), output[:size].tobytes()


@kernel("output")
def _scan_bytes(
    data: np.ndarray,
    output: np.ndarray,
    separator: np.ndarray,
    delimiter: int,
    in_quotes: bool,
    is_quoted: bool,
    is_escaped: bool,
) -> tuple[int, int, int, bool, bool, bool]:
    """``data`` ends in an extra newline. An empty ``separator`` is a run of spaces and tabs."""
    first_record, last_quote, index, size = -1 if in_quotes else 0, -1, 0, 0
    at_cell_start, after_quote, is_multiline = not in_quotes, False, False
    first_byte = separator[0] if len(separator) else _TAB
    while index < len(data) - 1:
        byte, matched = data[unsigned(index)], 0
        while matched < len(separator) and data[index + matched] == separator[matched]:
            matched += 1
        index += 1
        if in_quotes:
            is_multiline |= byte == _NEWLINE
            is_escape = is_escaped and byte == _BACKSLASH
            if data[index] == _QUOTE and (byte == _QUOTE or is_escape):
                output[size], byte, size, index = _QUOTE, _QUOTE, size + 1, index + 1
            elif byte == _QUOTE:
                in_quotes, after_quote = False, True
            else:
                index += is_escape and data[index] == _BACKSLASH
        elif byte in (_NEWLINE, _RETURN):
            at_cell_start, after_quote = True, False
            if byte == _NEWLINE and first_record < 0:
                first_record = index
        elif len(separator) and matched == len(separator):
            byte, index, at_cell_start, after_quote = delimiter, index + matched - 1, True, False
        elif not len(separator) and byte in (_SPACE, _TAB):
            if at_cell_start or data[index] in (_SPACE, _TAB, _NEWLINE, _RETURN):
                continue
            byte, at_cell_start, after_quote = delimiter, True, False
        elif byte == _SPACE and (at_cell_start or after_quote):
            continue
        elif after_quote:
            return size, first_record, last_quote, True, False, is_multiline
        else:
            in_quotes, at_cell_start = is_quoted and at_cell_start and byte == _QUOTE, False
            last_quote = index - 1 if in_quotes else last_quote
        output[unsigned(size)] = byte
        size += 1
        # The rest of a cell is copied without the tests above, which is several times faster.
        stop, other_stop = (_QUOTE, _BACKSLASH) if in_quotes else (np.int64(first_byte), _SPACE)
        while not (at_cell_start or after_quote):
            byte = data[unsigned(index)]
            if (byte == stop) | (byte == other_stop) | (byte <= _RETURN):
                break
            output[unsigned(size)], size, index = byte, size + 1, index + 1
    return size, first_record, last_quote, False, in_quotes, is_multiline
