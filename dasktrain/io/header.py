"""Decide whether the first row of delimited text is a header, is data, or could be either."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from dasktrain.inputs.markers import MISSING_MARKERS
from dasktrain.inputs.names import role_of, squeezed
from dasktrain.io.cells import FLOAT_PATTERN, FORMATTED_PATTERN

#: The usual names of the columns of a graph's files, by role.
GRAPH_NAMES = {
    "source": r"(source|src|from|start|origin|head)(node|vertex)?(id)?|u|(node|vertex|id)[1a]",
    "target": r"(target|tgt|dst|dest|destination|to|end|tail)(node|vertex)?(id)?"
    r"|v|(node|vertex|id)[2b]",
    "vertex": r"id|name|(node|vertex)(id)?",
    "weight": r"(edge)?weights?|w|value|cost|distance|length",
}
# These are so rare as values that one is enough to make a row of text a header.
_STRONG_NAME = re.compile(
    "id|(first|last|full|user|file)?name|label|text|title|description|category"
)
_USUAL_NAME = re.compile(
    "(class|type|kind|group|status|tag|topic|sentiment|language|gender|sex|colou?r|species|genre"
    "|comment|review|message|sentence|word|term|content|body|summary|note|tweet|document|headline"
    "|question|answer|query|prompt|response|input|output|key|code|url|site|device|email|phone|brand"
    "|address|city|state|country|region|author|subject|relation|(col|column|field|feature)[0-9]+)s?|"
    + "|".join([_STRONG_NAME.pattern, *GRAPH_NAMES.values()])
)
_KINDS = {
    "number": re.compile(f"(?ai)({FLOAT_PATTERN}|{FORMATTED_PATTERN})$"),
    "date": re.compile(r"[0-9]{1,4}[-/.:][0-9]{1,2}\b"),
    "boolean": re.compile("(?i)(true|false)$"),
}
# Traits that a column's values may all have, and its name lack.
_TRAITS = [re.compile(trait) for trait in (r"\d", r"\s", "^[A-Z]", "^[a-z]", "^[^a-z]*$", "[@/]")]
# A row of text is a header if a data row would look like it with less than this probability.
_MAX_PROBABILITY = 0.07
_STRONG_NAME_PROBABILITY, _USUAL_NAME_PROBABILITY = 0.05, 0.1
_LONG_CELL_LENGTH = 120


def find_cell_kind(cell: str) -> str:
    if not cell or cell.lower() in MISSING_MARKERS:
        return "missing"
    return next((kind for kind, pattern in _KINDS.items() if pattern.match(cell)), "text")


def find_column_kind(cells: Sequence[str]) -> str:
    """Return the kind of nearly all of the first cells that are present."""
    counts = Counter(kind for kind in map(find_cell_kind, cells[:100]) if kind != "missing")
    ((kind, count),) = counts.most_common(1) or [("missing", 1)]
    return kind if count > 0.9 * counts.total() else "text"


def classify_row(
    row: list[str], later_rows: list[list[str]], is_csv: bool, share_values: bool
) -> bool | None:
    """Return True if ``row`` is a header, False if it is data, and None if it could be either.

    ``is_csv`` says that the separator is one that pandas or a spreadsheet writes.
    ``share_values`` says that a value may recur in any column, as a vertex id does.
    """
    is_repeated = len(row) > 1 and row in later_rows
    rows = [cells for cells in later_rows if not (is_repeated and cells == row)]
    columns: list[Sequence[str]] = [*zip(*rows, strict=True)] or [()] * len(row)
    if is_csv and row[not row[0] :] == list(map(str, range(len(row) - (not row[0])))) and row[1:]:
        # pandas numbers unnamed columns, after an empty name for the index.
        integer_count = sum(any(map(str.isdecimal, column)) for column in columns)
        if (rows and 2 * integer_count < len(row)) or (not row[0] and columns[0][:1] == ("0",)):
            return True
        return None if len(row) > 2 else False
    all_values = {cell for cells in rows for cell in cells} if share_values else ()
    evidence: dict[str, list[tuple[str, Sequence[str]]]] = {
        key: [] for key in ("name", "number", "value", "unknown", "missing")
    }
    for cell, column in zip(row, columns, strict=True):
        evidence[_find_evidence(cell, column, all_values)].append((cell, column))
    names, numbers, values, unknown, _ = evidence.values()
    is_usual = [_get_name_probability(cell) < 1 for cell in row if cell]
    is_series = is_csv and _is_series(numbers)
    if names:  # a word above numbers, dates or booleans
        return True if (is_series or not numbers) and (any(is_usual) or not values) else None
    if is_series and _are_years(numbers) and len(numbers) > 1:
        return True if unknown else None
    probability = math.prod(_estimate_probability(cell, column) for cell, column in unknown)
    is_header = all(is_usual) or probability < _MAX_PROBABILITY
    if numbers:
        return None if is_series and probability <= _USUAL_NAME_PROBABILITY else False
    if values:
        return None if is_header and unknown else False
    return True if all(is_usual) or (is_header and not is_repeated) else None


def _find_evidence(cell: str, column: Sequence[str], all_values: Collection[str]) -> str:
    """Say whether a cell is a "name", a "number", another "value", "unknown" or "missing"."""
    if (kind := find_cell_kind(cell)) in ("missing", "number"):
        return kind
    column_kind = find_column_kind(column)
    is_code = len(cell) > 4 and 2 * sum(map(str.isdecimal, cell[:200])) >= len(cell[:200])
    if column_kind not in (kind, "text", "missing"):  # 034545104X among ISBNs is no name
        return "missing" if is_code and len(cell) in map(len, column) else "name"
    if kind == "date" or kind == column_kind == "boolean" or is_code or cell in all_values:
        return "value"
    if len(cell) > _LONG_CELL_LENGTH:
        return "value" if 2 * max(map(len, column), default=0) > _LONG_CELL_LENGTH else "unknown"
    # The same text, but for its numbers: u1 and u27.
    pattern = re.compile("[0-9]+".join(map(re.escape, re.split("[0-9]+", cell))))
    return "value" if any(map(pattern.fullmatch, column)) else "unknown"


def _get_name_probability(cell: str) -> float:
    """Return how likely a value is to be so usual a column name, or to end as user_id does."""
    words = [squeezed(cell[:100]), squeezed(re.split("_|(?<=[a-z])(?=[A-Z])", cell[:100])[-1])]
    if any(map(_STRONG_NAME.fullmatch, words)):
        return _STRONG_NAME_PROBABILITY
    is_usual = any(_USUAL_NAME.fullmatch(word) or role_of(word) for word in words)
    return _USUAL_NAME_PROBABILITY if is_usual else 1


def _estimate_probability(cell: str, column: Sequence[str]) -> float:
    """Estimate how likely a value of the column is to look like ``cell``, which is not in it."""
    values = [value[:100] for value in column if value]
    is_categorical = 50 * list(Counter(values).values()).count(1) < len(values)
    is_outlier = any(not trait.search(cell) and all(map(trait.search, values)) for trait in _TRAITS)
    probability = 1 / (len(values) + 1) if is_categorical or is_outlier else 1
    return probability * _get_name_probability(cell)


def _are_years(numbers: list[tuple[str, Sequence[str]]]) -> bool:
    is_year = re.compile("(19|20)[0-9]{2}").fullmatch
    return all(is_year(cell) and not any(map(is_year, column)) for cell, column in numbers)


def _is_series(numbers: list[tuple[str, Sequence[str]]]) -> bool:
    """Say whether numbers could name columns: years, or a sequence with a constant step."""
    values = [int(cell) for cell, _ in numbers if cell.isdecimal() and len(cell) < 10]
    steps = {right - left for left, right in pairwise(values)}
    is_sequence = len(values) == len(numbers) > 2 and len(steps) == 1 and min(steps) > 0
    return is_sequence or (bool(values) and 0 not in steps and _are_years(numbers))
