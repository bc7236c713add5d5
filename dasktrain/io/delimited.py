"""Delimited text: split files into blocks of whole records, and give every column one type."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dasktrain.io.cells import KINDS, NON_NUMBERS, CellCounts, convert_cells, count_cells
from dasktrain.io.dialect import (
    UNNAMED,
    WHITESPACE,
    CsvOptions,
    Dialect,
    blank_comments,
    blank_prefix,
    detect_dialects,
    strip_annotations,
)
from dasktrain.io.files import MAX_LINE_BYTES, Block, File, cut_blocks
from dasktrain.io.header import find_cell_kind
from dasktrain.io.layout import Layout, Part, Request, Types
from dasktrain.io.lines import LineError, locate_error, survey_blocks
from dasktrain.io.quotes import QuoteScan, scan_quotes

# With these separators, quotes are often plain text.
_LOOSELY_QUOTED = ("\t", "::", WHITESPACE)
# A partition is held several times over as it is parsed and encoded, even on a worker of 1 GB.
_BLOCK_BYTES = 12 * 2**20
_QUOTE_ADVICE = (
    "Inside quotes, a quote is written twice. If it follows a backslash, as Spark writes it, "
    "pass escaped_quotes."
)
# What a column of each type must hold, and the kinds of cell that it rejects.
_REQUIREMENTS = {
    pa.string(): ("text", set()),
    pa.bool_(): ("true or false", KINDS - {"boolean"}),
    pa.int64(): ("integers", NON_NUMBERS | {"fraction", "float", "overflow"}),
}


class MixedColumnWarning(UserWarning):
    """A column is read as text, though nearly all of it is numbers."""


@dataclass(frozen=True)
class Records:
    """A block of whole records."""

    block: Block
    dialect: Dialect
    is_quoted: bool = True
    is_last: bool = False

    def read(self, types: Types) -> dict[str, pa.Array]:
        names, number_format = types.keys() & self.dialect.names, self.dialect.number_format
        cells = self.read_cells()[0] if names else {}
        return {name: convert_cells(cells[name], types[name], number_format) for name in names}

    def read_text(self, keep_offsets: bool = False) -> bytes:
        """Return the block, with its comments and the lines above the data made blank."""
        block, comments = self.block, self.dialect.options.comments
        data = blank_comments(block.read(), block.file, block.start, comments)
        if comments is not None and self.dialect.sep == WHITESPACE and not keep_offsets:
            data = strip_annotations(data)
        return blank_prefix(data, 0 if block.start else self.dialect.data_offset)

    def read_cells(self) -> tuple[dict[str, pa.Array], int]:
        """Return trimmed cells, less empty rows and repeated headers, and the empty row count."""
        text = self.read_text()
        if self.dialect.sep != self.dialect.delimiter or b'"' in text:
            text = scan_quotes(text, self.dialect, is_quoted=self.is_quoted)[1]
        null_values = pa.array(["", *self.dialect.options.na_values])
        columns = []
        for column in self._parse_csv(text).columns:
            cells = pc.utf8_trim_whitespace(column.combine_chunks())
            is_null = pc.is_in(cells, null_values) if null_values[1:] else pc.equal(cells, "")
            columns.append(pc.if_else(is_null, None, cells) if is_null.true_count else cells)
        is_empty = _match_rows(columns, [""] * len(columns))
        header = self.dialect.header or ()
        is_dropped = pc.or_(is_empty, _match_rows(columns, header)) if header[1:] else is_empty
        if is_dropped.true_count:
            columns = [column.filter(pc.invert(is_dropped)) for column in columns]
        empty_count = is_empty.true_count
        if len(columns) == 1 and b'"' not in text:  # there, a blank line may be an empty cell
            empty_count += len(re.findall(rb"\n(?=\r?\n)", text.strip()))
        return dict(zip(self.dialect.names, columns, strict=True)), empty_count

    def _parse_csv(self, text: bytes) -> pa.Table:
        names, delimiter, ragged_rows = self.dialect.names, self.dialect.delimiter, []

        def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged_rows.append(row)
            return "error" if row.text.strip(f"{delimiter} \t") else "skip"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text or b"\n"),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=max(1024, len(text) + 1), column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    quote_char='"' if self.is_quoted else False,
                    newlines_in_values=self.is_quoted,
                    invalid_row_handler=handle_ragged_row,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged_rows:
                raise LineError(None, str(error)) from None
            row = ragged_rows[-1]
            problem = f"{row.actual_columns} cells where {len(names)} are expected"
            raise self.find_line(re.escape(row.text), problem) from None

    def find_line(self, pattern: str, problem: str) -> LineError:
        """Return an error for the first line that matches, as Arrow's parser is given it."""
        text = scan_quotes(original := self.read_text(), self.dialect, False, self.is_quoted)[1]
        if not (match := re.search(rf"(?<![^\r\n]){pattern}(?![^\r\n])".encode(), text)):
            return LineError(None, problem)
        index = text.count(b"\n", 0, match.start())
        line = original.split(b"\n", index + 1)[index].strip(b"\r").decode(errors="replace")
        return LineError(index, f"{problem}: {line!r:.100}")


def _match_rows(columns: Sequence[pa.Array], cells: Sequence[str]) -> pa.Array:
    """Return a mask of the rows that have exactly these cells."""
    mask: Any = True
    for column, cell in zip(columns, cells, strict=True):
        mask = pc.and_(mask, pc.equal(column, cell).fill_null(False) if cell else column.is_null())
        if not mask.true_count:
            break
    return mask


def split_records(dialects: list[Dialect], block_bytes: int | None) -> list[Records]:
    """Split files at the starts of records.

    A block cannot tell whether it starts inside quotes. So each is scanned both ways, in parallel,
    and the client follows the true state from each file's first block on.
    """
    by_path, sources = {dialect.file.path: dialect for dialect in dialects}, []
    for block in cut_blocks([dialect.file for dialect in dialects], block_bytes, _BLOCK_BYTES):
        dialect = by_path[block.file.path]
        # The first block takes all that is above the data, whose quotes must not be scanned.
        start, stop = (i and max(i, dialect.data_offset) for i in (block.start, block.stop))
        if stop > start:
            sources.append(Records(Block(block.file, start, stop), dialect))
    scans = zip(sources, survey_blocks(_scan_block, sources), strict=True)
    by_file = groupby(scans, lambda pair: id(pair[0].block.file))
    return [records for _, pairs in by_file for records in _align_blocks(*zip(*pairs, strict=True))]


class _BlockScan(NamedTuple):
    """``is_even`` says that each line is a row if quotes are plain text."""

    size: int
    is_even: bool
    by_state: list[QuoteScan]  # for a start outside quotes, and inside


def _scan_block(records: Records) -> _BlockScan:
    data, dialect = records.read_text(keep_offsets=True), records.dialect
    if b'"' not in data:
        return _BlockScan(len(data), True, [QuoteScan(-i, -1, False, i, i) for i in (False, True)])
    is_even = dialect.sep in _LOOSELY_QUOTED and len(dialect.names) > 1
    lines = scan_quotes(data, dialect, is_quoted=False)[1].splitlines() if is_even else []
    widths = (line.count(ord(dialect.delimiter)) + 1 for line in lines if line.strip())
    is_even = is_even and all(width == len(dialect.names) for width in widths)
    return _BlockScan(len(data), is_even, [scan_quotes(data, dialect, i)[0] for i in (False, True)])


def _align_blocks(sources: Sequence[Records], scans: Sequence[_BlockScan]) -> list[Records]:
    """Move the starts of one file's blocks to the starts of records."""
    file, is_even = sources[0].block.file, all(scan.is_even for scan in scans)
    starts, offset, last_quote, in_quotes, problem = [], 0, 0, False, None
    for size, _, by_state in scans:
        scan = by_state[in_quotes]
        starts += [offset + scan.first_record] if scan.first_record >= 0 else []
        last_quote = offset + scan.last_quote if scan.last_quote >= 0 else last_quote
        offset, in_quotes = offset + size, scan.ends_in_quotes
        if scan.is_malformed or (is_even and scan.has_multiline_cell):
            problem = "text follows a closing quote"
        elif in_quotes and offset - last_quote > MAX_LINE_BYTES:
            problem = "a quote stays open for over 64 MiB, the limit"
        if problem:
            break
    if not (problem or in_quotes):
        blocks = [Block(file, *span) for span in pairwise([*starts, offset]) if span[0] < span[1]]
        return [replace(sources[0], block=b, is_last=b.stop == offset) for b in blocks]
    if sources[0].dialect.sep in _LOOSELY_QUOTED:
        return [replace(s, is_quoted=False, is_last=s is sources[-1]) for s in sources]
    message = f"{problem or 'a quote is never closed'}. {_QUOTE_ADVICE}"
    raise locate_error(Block(file, last_quote + 1, offset), -1, message)


def survey_files(files: list[File], request: Request, options: CsvOptions) -> Layout:
    """Check every line of the files, in parallel."""
    if not (dialects := detect_dialects(files, options)):
        raise ValueError(f"{files[0]} has no rows.")
    first = dialects[0]
    for dialect in dialects:
        if dialect.names != first.names and not (dialect.header and first.header):
            raise ValueError(
                f"{dialect.file} and {first.file} have different columns: {dialect.names[:20]} "
                f"and {first.names[:20]}. If only some files have a header, pass names."
            )
    names = request.select_columns([(dialect.file, dialect.names) for dialect in dialects])
    sources = split_records(dialects, request.block_bytes)
    row_counts, empty_counts, counts = zip(
        *survey_blocks(_count_block, sources, names), strict=True
    )
    if empty := sum(empty_counts):  # they are usually padding, but may lack every value
        message = f"{first.file} has {empty:,} row(s) of empty cells, which are left out."
        warnings.warn(message, stacklevel=3)
    parts = [Part(s, s.block.file, count) for s, count in zip(sources, row_counts, strict=True)]
    layout = Layout(parts, {}, set())
    for name in names:
        total = sum((block_counts[name] for block_counts in counts), CellCounts())
        if name.startswith(UNNAMED) and request.columns is None and not total.present_kinds:
            continue  # a trailing separator
        layout.types[name] = _choose_type(name, total, request.types.get(name), first.file)
        layout.id_types[name] = request.types.get(name) or total.infer_type(is_id=True)
        if total.kinds["missing"]:
            layout.nullable.add(name)
    return layout


def _count_block(records: Records, names: list[str]) -> tuple[int, int, dict[str, CellCounts]]:
    cells, empty_count = records.read_cells()
    row_count = len(cells[records.dialect.names[0]])
    if records.is_last and row_count > 1 and _ends_in_totals(list(cells.values())):
        raise LineError(None, "it ends in a row of totals, which is not data. Delete it.")
    absent, number_format = pa.nulls(row_count, pa.string()), records.dialect.number_format
    counts = {name: count_cells(cells.get(name, absent), number_format) for name in names}
    return row_count, empty_count, counts


def _ends_in_totals(columns: list[pa.Array]) -> bool:
    """Say whether the last row is only numbers, after a word for totals that no other row has."""
    (first, word), *others = [(c, c[-1].as_py()) for c in columns if c[-1].is_valid]
    return (
        word.lower().rstrip(":") in ("total", "totals", "grand total", "sum")
        and {find_cell_kind(cell) for _, cell in others} == {"number"}
        and pc.equal(first, word).true_count == 1
    )


def _choose_type(name: str, counts: CellCounts, dtype: Any, file: File) -> pa.DataType:
    column, kinds = f"Column {name!r} of {file}", counts.present_kinds
    is_formatted = kinds & NON_NUMBERS == {"formatted"}
    if dtype is not None:
        expected, rejected = _REQUIREMENTS.get(dtype, ("numbers", NON_NUMBERS))
        if not kinds & rejected:
            return dtype
        numbers = "numbers past 64 bits" if "overflow" in kinds else "other numbers"
        example = numbers if counts.example is None else repr(counts.example)
        advice = " Pass decimal or thousands." * is_formatted
        raise ValueError(f"{column} must hold {expected}, but has {example}.{advice}")
    if is_formatted:
        raise ValueError(
            f"{column} has numbers written as {counts.example!r}, which is ambiguous. Pass decimal "
            "or thousands, write them plainly, or give the column the type str."
        )
    dtype = counts.infer_type()
    odd_count = counts.count(NON_NUMBERS) or counts.kinds["signed"]
    number_count = counts.count(kinds) - odd_count
    is_mixed = 0 < odd_count <= max(number_count // 20, number_count > 3)
    if is_mixed and dtype == pa.string() and not kinds & {"identifier", "overflow"}:
        warnings.warn(
            f"{column} is read as text, since it has {counts.example or '+'!r} among its numbers. "
            "If that means a missing value, pass it in na_values; if not, give the column the "
            "type str.",
            MixedColumnWarning,
            stacklevel=4,
        )
    return dtype
