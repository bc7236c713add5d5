"""Infer the type of a column of text cells, and convert it. The type fits every cell."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from dasktrain.inputs.markers import is_missing_marker

#: The exponent is short, or a hexadecimal id such as 25e83198 would match.
FLOAT_PATTERN = r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,3})?|inf|infinity)"
#: A number as a spreadsheet displays it: grouped, with a currency or percent sign, or full-width.
FORMATTED_PATTERN = (
    "[-+(\u2212]?[$¢-¥₠-₿]? ?-?[0-9]+([,. '\xa0\u202f][0-9]{3})*([.,'][0-9]+)? ?[%$¢-¥₠-₿]?[-)]?"
    "|[-+]?[\uff10-\uff19][\uff0c-\uff19]*"
)
# A cell has the first kind that matches, and is otherwise "text".
_PATTERNS = {
    "fraction": r"-?[0-9]+\.[0-9]*[1-9]0*",
    "integer": r"0|-?([1-9][0-9]{0,14}|[1-8][0-9]{15})",  # exact in a float64
    # As pandas and numpy.savetxt write integers.
    "integral_float": r"0\.0|0\.0+e\+00|-?[1-9]([0-9]{0,14}\.0|\.[0-9]+e\+(0[0-9]|1[0-4]))",
    "identifier": r"[-+]?0[0-9]+|\+[0-9]{10,}",
    "long": r"-?[0-9]{16,}",
    "signed": r"\+[0-9]+",
    "negative_zero": "-0",
    "float": FLOAT_PATTERN,
    "boolean": "true|false",
    "formatted": FORMATTED_PATTERN,
}
# The kind of such cells if they do not convert to int64.
_FALLBACK_KINDS = {"long": "overflow", "integral_float": "float"}
_INTEGERS = {"integer", "long", "integral_float"}
_FLOATS = {"fraction", "float", "integral_float"}
NON_NUMBERS = {"boolean", "formatted", "text"}
KINDS = {*_PATTERNS, "overflow", "text"}
_PROBE_COUNT = 200


@dataclass(frozen=True)
class NumberFormat:
    decimal: str = "."
    thousands: str | None = None

    def normalize(self, cells: pa.Array) -> pa.Array:
        """Rewrite numbers with a decimal point and no grouping."""
        if self.thousands:
            cells = pc.replace_substring(cells, self.thousands, "")
        if self.decimal != ".":  # a point then groups thousands, or is a mistake
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "'"), self.decimal, ".")
        return cells


@dataclass
class CellCounts:
    """How many of a column's cells have each kind, and an ``example`` that is no number.

    ``lengths`` has the digit counts of the "integer" and of the "signed" cells.
    """

    kinds: Counter[str] = field(default_factory=Counter)
    example: str | None = None
    lengths: set[tuple[str, int]] = field(default_factory=set)

    def __add__(self, other: CellCounts) -> CellCounts:
        example = self.example or other.example
        return CellCounts(self.kinds + other.kinds, example, self.lengths | other.lengths)

    @property
    def present_kinds(self) -> set[str]:
        return (+self.kinds).keys() - {"missing"}

    def count(self, kinds: set[str]) -> int:
        return sum(self.kinds[kind] for kind in kinds)

    def infer_type(self, is_id: bool = False) -> pa.DataType:
        """Return the narrowest type that keeps every value. An id keeps its spelling too."""
        kinds = self.present_kinds
        if kinds and kinds <= _INTEGERS and (is_id or "long" in kinds):
            return pa.int64()
        if is_id or not kinds or kinds & NON_NUMBERS:
            return pa.bool_() if kinds == {"boolean"} and not is_id else pa.string()
        signed = {("integer", length) for kind, length in self.lengths if kind == "signed"}
        if kinds <= {*_INTEGERS, "signed"} and signed & self.lengths:  # +441 and 441 stay distinct
            return pa.string()
        if kinds <= {"integer", "long", "signed", "negative_zero"}:
            return pa.int64()
        is_measurement = self.count(_FLOATS) > self.count({"identifier", "long", "overflow"})
        return pa.float64() if is_measurement else pa.string()


def count_cells(cells: pa.Array, number_format: NumberFormat) -> CellCounts:
    """Classify trimmed cells. If the first few are clearly text, all count as text."""
    counts, cells = CellCounts(Counter(missing=cells.null_count)), cells.drop_null()
    if len(cells) > _PROBE_COUNT:
        probe = count_cells(cells[:_PROBE_COUNT], number_format)
        if probe.kinds["text"] > _PROBE_COUNT / 4:
            return counts + CellCounts(Counter(text=len(cells)), probe.example)
    for kind in ("digits", "missing", *_PATTERNS):
        if not len(cells):
            return counts
        matches = _match_kind(kind, cells, number_format)
        if not matches.true_count:
            continue
        matched, cells = cells.filter(matches), cells.filter(pc.invert(matches))
        kind = "integer" if kind == "digits" else kind
        if kind in _FALLBACK_KINDS:  # the pattern suffices for those that end in .0
            numbers = number_format.normalize(matched)
            integers = _parse_integers(numbers.filter(pc.invert(pc.ends_with(numbers, ".0"))))
            kind = _FALLBACK_KINDS[kind] if integers is None else kind
        counts.kinds[kind] += len(matched)
        if kind in ("integer", "signed"):
            lengths = pc.unique(pc.binary_length(matched)).to_pylist()
            counts.lengths |= {(kind, length - (kind == "signed")) for length in lengths}
        elif kind in NON_NUMBERS:
            counts.example = matched[0].as_py()[:80]
    example = cells[0].as_py()[:80] if len(cells) else None
    return CellCounts(Counter(text=len(cells)), example) + counts


def _match_kind(kind: str, cells: pa.Array, number_format: NumberFormat) -> pa.Array:
    if kind == "digits":  # most integers, several times faster than by their pattern
        lengths = pc.binary_length(cells)
        is_padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(lengths, 1))
        return pc.and_not(pc.ascii_is_decimal(cells), pc.or_(is_padded, pc.greater(lengths, 15)))
    if kind == "missing":
        return is_missing_marker(cells)
    return pc.match_substring_regex(number_format.normalize(cells), f"(?i)^({_PATTERNS[kind]})$")


def _parse_integers(cells: pa.Array) -> pa.Array | None:
    """Parse ``7``, ``+7``, ``7.0`` and ``7e0`` exactly, or return None."""
    for intermediate_type in (pa.int64(), pa.decimal256(76, 0)):
        with suppress(pa.ArrowInvalid):
            return cells.cast(intermediate_type).cast(pa.int64())
    return None


def convert_cells(cells: pa.Array, dtype: pa.DataType, number_format: NumberFormat) -> pa.Array:
    """Convert trimmed cells to a type that their counts allow."""
    if pa.types.is_string(dtype):
        return cells
    if pc.ascii_is_decimal(cells).false_count:
        is_missing = is_missing_marker(cells)
        cells = pc.if_else(is_missing, None, cells) if is_missing.true_count else cells
        cells = number_format.normalize(cells)
    if pa.types.is_boolean(dtype):
        return pc.equal(pc.ascii_lower(cells), "true")
    integers = _parse_integers(cells) if pa.types.is_integer(dtype) else None
    return cells.cast(dtype) if integers is None else integers
