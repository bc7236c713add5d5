"""Detect the separator, the header and the decimal mark of tables, ratings and edge lists."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import pyarrow.compute as pc

from dasktrain.inputs.names import squeezed
from dasktrain.io.cells import FLOAT_PATTERN, NumberFormat
from dasktrain.io.files import MAX_LINE_BYTES, File
from dasktrain.io.header import classify_row, find_column_kind
from dasktrain.io.layout import MAX_TABLE_COLUMNS
from dasktrain.io.lines import decode
from dasktrain.runtime.recovery import run_all

#: The separator that is any run of spaces and tabs.
WHITESPACE = r"\s+"
#: The name of a column whose header is empty, before its number.
UNNAMED = "unnamed_"
_SEPARATORS = ("\t", ",", ";", "|", "::")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
_UNCLOSED_QUOTE = re.compile(rb'"(?:[^"]++|"")*+\Z')
_SAMPLE_BYTES, _SAMPLE_CELLS, _MAX_TITLE_ROWS = 2**20, 3000, 20
# What may end a line of an edge list: a comment, or the attributes that NetworkX writes.
_ANNOTATIONS = (
    (b"#", r"[ \t]#( [^\r\n]*)?(\r|$)", r"\2"),
    (b"{", r"[ \t]\{[^\r\n]*'weight': (np\.\w+\()?([^,)}\r\n]+)[^\r\n]*\}(\r|$)", r" \2\3"),
    (b"{", r"[ \t]\{[^\r\n]*\}(\r|$)", r"\1"),
)


@dataclass(frozen=True)
class CsvOptions:
    """The options of ``read_table`` for delimited text, then those that other readers set.

    A row with all the ``expected_names`` is a header. Only an edge list has ``comments``.
    """

    sep: str | None = None
    header: bool | None = None
    names: tuple[str, ...] | None = None
    skip_rows: int = 0
    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    thousands: str | None = None
    escaped_quotes: bool = False
    expected_names: tuple[str, ...] = ()
    min_columns: int = 1
    comments: str | None = None

    def __post_init__(self) -> None:
        sep, decimal = self.sep, self.decimal
        if sep is not None and (not isinstance(sep, str) or not sep or set(sep) & set('\r\n"')):
            raise ValueError(f"sep must be text with no quote or line break, not {sep!r}.")
        if not isinstance(self.header, bool | None):  # pandas's header=0 would mean the opposite
            raise ValueError(f"header must be True, False or None, not {self.header!r}.")
        if not isinstance(self.skip_rows, int) or self.skip_rows < 0:
            raise ValueError(f"skip_rows must be an integer of 0 or more, not {self.skip_rows!r}.")
        if decimal not in (None, ".", ",") or self.thousands == (decimal or "."):
            raise ValueError(f"decimal must be '.' or ',', and not thousands; got {decimal!r}.")


@dataclass(frozen=True)
class Dialect:
    """One file's format. ``header`` has the header's cells, and ``kinds`` an edge list's kinds.

    ``ambiguity`` is an error message if the row taken for the header could be data.
    """

    file: File
    options: CsvOptions
    sep: str
    names: tuple[str, ...]
    header: tuple[str, ...] | None
    data_offset: int
    number_format: NumberFormat
    kinds: tuple[str, ...]
    ambiguity: str | None

    @property
    def delimiter(self) -> str:
        """The one byte that Arrow's parser gets in place of ``sep``."""
        return self.sep if len(self.sep.encode()) == 1 else "\x1f"


class _Row(NamedTuple):
    cells: list[str]
    start: int
    end: int
    precedes_blank_line: bool


def detect_dialects(files: list[File], options: CsvOptions) -> list[Dialect]:
    """Return the dialects of the files that are not blank."""
    dialects = list(filter(None, run_all("sniff", [(_detect_dialect, f, options) for f in files])))
    # One file may resolve another's ambiguity: by the same header, or as the first, by having none.
    headers = {dialect.header for dialect in dialects if not dialect.ambiguity}
    for index, dialect in enumerate(dialects):
        if dialect.ambiguity and dialect.header not in headers:
            if dialects[0].header:
                raise ValueError(dialect.ambiguity)
            dialects[index] = _detect_dialect(dialect.file, replace(options, header=False))
    return dialects


def blank_comments(data: bytes, file: File, offset: int, comments: str | None) -> bytes:
    """Check the encoding, and overwrite byte-order marks and comments without moving anything."""
    if not data.isascii() or not offset:
        decode(data, file, offset)
    if not offset and b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    patterns = {"\ufeff": "(?:\ufeff)+"} | {
        mark: rf"[ \t]*{re.escape(mark)}[^\r\n]*" for mark in comments or ""
    }
    for mark, pattern in patterns.items():
        if mark.encode() in data:
            regex = re.compile(rf"([\r\n])({pattern})".encode())
            data = regex.sub(lambda match: match[1] + b"\r" * len(match[2]), b"\n" + data)[1:]
    return data


def strip_annotations(data: bytes) -> bytes:
    for mark, pattern, replacement in _ANNOTATIONS:
        if mark in data:
            data = pc.replace_substring_regex(data, f"(?m){pattern}", replacement).as_py()
    return data


def blank_prefix(data: bytes, size: int) -> bytes:
    """Make blank lines of the first ``size`` bytes without moving anything."""
    return re.sub(rb"[^\n]", b"\r", data[:size]) + data[size:] if size else data


def _detect_dialect(file: File, options: CsvOptions) -> Any:
    """Return a file's dialect, or None if it is blank."""
    sample = _read_sample(file, options)
    stripped = sample if options.comments is None else strip_annotations(sample)
    sep = _detect_separator(stripped, options, file)
    sample = stripped if sep == WHITESPACE else sample
    if not (rows := _split_rows(sample, sep, options)):
        return None
    if (width := _find_width(rows)[0]) > MAX_TABLE_COLUMNS:
        raise ValueError(f"{file} has over {MAX_TABLE_COLUMNS:,} columns, the limit.")
    index, is_header = _detect_header(rows, width, sep, options)
    row, line_number = rows[index], sample.count(b"\n", 0, rows[index].start) + 1
    if len(row.cells) != width:
        raise ValueError(
            f"{file}, line {line_number}: it has {len(row.cells)} cells, and most rows have "
            f"{width}. If it is a title, pass skip_rows; if it is a header, correct it."
        )
    doubt = f"{file}, line {line_number} may be a header or data: {row.cells!r:.200}. Pass header."
    ambiguity = doubt if is_header is None else None
    header = None if is_header is False else tuple(row.cells)
    labels = options.names or header or map(str, range(width))
    names = tuple(label or f"{UNNAMED}{i}" for i, label in enumerate(labels))
    if len(names) != width:
        raise ValueError(f"{file} has {width} columns, but {len(names)} names were given.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            ambiguity or f"{file} has repeated column names: {repeated[:10]}. Pass names."
        )
    data = [cells for cells, *_ in rows[index + bool(header) :] if len(cells) == width]
    columns = zip(*data, strict=True) if data else [()] * width
    kinds = () if options.comments is None else tuple(map(find_column_kind, columns))
    numbers = NumberFormat(options.decimal or _detect_decimal(data, sep, file), options.thousands)
    offset = row.end if header else row.start
    return Dialect(file, options, sep, names, header, offset, numbers, kinds, ambiguity)


def _read_sample(file: File, options: CsvOptions) -> bytes:
    """Return a file's first lines, if possible with three that are neither blank nor skipped."""
    for size in (_SAMPLE_BYTES, 8 * _SAMPLE_BYTES, MAX_LINE_BYTES + 1):
        is_complete = len(data := file.read_start(size)) < size
        if data.startswith(b"%%MatrixMarket"):
            raise ValueError(f"{file} is a matrix. Use Graph.from_sparse(scipy.io.mmread(path)).")
        data = data if is_complete else data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        skipped = sum(len(line[0]) for line in islice(_LINE.finditer(data), options.skip_rows))
        data = blank_prefix(blank_comments(data, file, 0, options.comments), skipped)
        if is_complete or len(list(islice(re.finditer(rb"\S[^\r\n]*", data), 3))) == 3:
            return data
    if not data.strip():
        raise ValueError(f"{file} has no row in {MAX_LINE_BYTES:,} bytes, the limit on a line.")
    return data


def _split_rows(sample: bytes, sep: str, options: CsvOptions) -> list[_Row]:
    """Return the first rows that are not empty. Arrow cannot return rows of different widths."""
    separator, excluded = re.escape(sep.encode()), re.escape(sep.encode()[:1])
    padding = b"" if sep == " " else b" *+"
    if sep == WHITESPACE:
        separator, excluded, padding = rb"[ \t]++", rb" \t", rb"[ \t]*+"
    quoted = rb'[^"\\]++|\\[\\"]?' if options.escaped_quotes else rb'[^"]++'
    unquoted = rb"[^%s\r\n]++|(?!%s)[^\r\n]" % (excluded, separator)
    cell_pattern = rb'%s(?:"((?:%s|"")*+)" *?|((?:%s)*+))' % (padding, quoted, unquoted)
    matches = re.finditer(rb"%s(?:%s|([\r\n]+|\Z))" % (cell_pattern, separator), sample)
    rows: list[_Row] = []
    cells, start = [], 0
    for count, match in enumerate(matches):
        is_truncated = match[2] and _UNCLOSED_QUOTE.match(sample, match.start(2))
        is_enough = count > (_SAMPLE_CELLS if len(rows) > 50 else MAX_TABLE_COLUMNS)
        if len(rows) > 1 and (is_truncated or is_enough):
            break
        if sep != WHITESPACE or match[2] != b"":
            cell = match[2] if match[1] is None else match[1].replace(b'""', b'"')
            cells.append(cell.decode(errors="replace").strip())
        if len(cells) > MAX_TABLE_COLUMNS:
            return [_Row(cells, start, match.end(), False)]
        if match[3] is not None:
            if any(cells):
                rows.append(_Row(cells, start, match.end(), match[3].count(b"\n") > 1))
            cells, start = [], match.end()
    return rows


def _find_width(rows: list[_Row]) -> tuple[int, float]:
    """Return the most common number of cells, and the fraction of the rows that have it."""
    counts = Counter(len(row.cells) for row in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=1)
    return width, counts[width] / max(1, len(rows))


def _is_number(cell: str) -> bool:
    """Say whether a cell is a number, with a decimal point or a decimal comma."""
    return bool(re.fullmatch(FLOAT_PATTERN, re.sub(r"\b,\b", ".", cell[:400]), re.A | re.I))


def _detect_separator(sample: bytes, options: CsvOptions, file: File) -> str:
    """Return the separator that gives the most rows one width."""
    if options.sep not in (None, " "):
        return str(options.sep)
    present = [sep for sep in _SEPARATORS if sep.encode() in sample and not options.sep]
    rows = {sep: _split_rows(sample, sep, options) for sep in (*present, WHITESPACE)}
    fits = {sep: _find_width(rows[sep]) for sep in rows}
    words, (width, fraction) = rows[WHITESPACE], fits[WHITESPACE]
    is_numeric = all(_is_number(cell) for row in words[len(words) // 2 :] for cell in row.cells)
    if not (candidates := [sep for sep in present if fits[sep][0] > 1]):
        # Otherwise this is one column of text with spaces in it.
        is_table = fraction > 0.8 and words[0].cells[1:] and any(map(_is_number, words[-1].cells))
        if not (options.sep or options.min_columns > 1 or (width > 1 and (is_numeric or is_table))):
            return "," if options.comments is None else "\t"
        if ".csv" in str(file).lower() and not options.sep and options.min_columns == 1:
            if len(words[0].cells) == 1:  # the name of one column, such as of postcodes
                return ","
            if width == 2:
                raise ValueError(f"{file} could be separated by ' ', or be one column. Pass sep.")
        # With empty cells, only single spaces give rows of one width.
        space_width, space_fraction = _find_width(_split_rows(sample, " ", options))
        return " " if space_width >= width and space_fraction > fraction else WHITESPACE
    if is_numeric and width > 1:  # on a tie, a table's tabs may later enclose an empty cell
        candidates.insert(len(candidates) if options.comments is None else 0, WHITESPACE)
    best = max(candidates, key=lambda sep: fits[sep][::-1])
    tied = [sep for sep in candidates if fits[sep][1] == fits[best][1] and sep != WHITESPACE]
    # In "ann tea 4<tab>97", the first cell may be one id or three cells.
    is_pair = best == "\t" and options.min_columns == fits[best][0] == 2
    if is_pair and all(re.search(r" [0-9.]+$", row.cells[0]) for row in rows[best]):
        raise ValueError(f"{file} could be separated by '\\t' or by ' '. Pass sep.")
    if best == WHITESPACE or "\t" in tied:
        return best if best == WHITESPACE else "\t"
    commas = [cell for row in rows[best] for cell in row.cells if "," in cell]
    is_decimal = tied[0] == "," and fits[","][0] < fits[best][0] and all(map(_is_number, commas))
    if len(tied) > 1 + is_decimal:
        raise ValueError(
            f"{file} could be separated by {' or by '.join(map(repr, tied))}. Pass sep."
        )
    return best


def _detect_header(
    rows: list[_Row], width: int, sep: str, options: CsvOptions
) -> tuple[int, bool | None]:
    """Return the index of the first row below any title, and whether it is a header."""
    expected = {squeezed(n) for n in options.names or options.expected_names if not n.isdecimal()}

    def classify_index(index: int) -> bool | None:
        cells = rows[index].cells
        if expected and expected <= set(map(squeezed, cells)):
            return True
        later_rows = [row.cells for row in rows[index + 1 :] if len(row.cells) == width]
        return classify_row(cells, later_rows, sep in ",;\t", options.comments is not None)

    # A title has another width, or few cells filled.
    full = [
        index
        for index, (cells, *_) in enumerate(rows[:_MAX_TITLE_ROWS])
        if len(cells) == width and 2 * sum(map(bool, [True, *cells[1:]])) > width
    ]
    if options.header is False or not full:
        return 0, options.header
    index, has_width = full[0], len(rows[0].cells) == width
    if full[1:] and (rows[index].precedes_blank_line or options.min_columns > 1):
        has_number = any(_is_number(cell) for i in full[:2] for cell in rows[i].cells[:1])
        is_above_numbers = all(map(_is_number, rows[-1].cells)) and not has_number
        index = (
            full[1] if is_above_numbers and classify_index(full[1]) else index
        )  # a full-width title
    is_header = classify_index(index)
    if is_header or not index:
        return index, options.header or is_header
    follows_title = rows[index - 1].precedes_blank_line or (has_width and is_header is None)
    if options.header and follows_title:
        return index, True
    return 0, options.header or (False if has_width and classify_index(0) is False else None)


def _detect_decimal(rows: list[list[str]], sep: str, file: File) -> str:
    """Semicolons come with decimal commas, but neither 1,234 nor 1.234 shows which mark it has."""
    cells = [cell for row in rows for cell in row if sep == ";" and _is_number(cell)]
    marked = [cell for cell in cells if "," in cell or "." in cell]
    clear = [cell for cell in marked if not re.fullmatch(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}", cell)]
    if marked and not clear:
        raise ValueError(
            f"{file} has numbers such as {marked[0]}, where the mark may group thousands. "
            "Pass decimal."
        )
    return "," if any("," in cell for cell in clear) else "."
