"""The strings that stand for a missing value."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

#: Missing among numbers, booleans or dates, in any case. Among text they are text: NA is Namibia.
MISSING_MARKERS = (
    *("?", "-", ".", "na", "n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?"),  # spreadsheet errors
)


def is_missing_marker(texts: pa.Array) -> pa.Array:
    return pc.is_in(pc.ascii_lower(texts), pa.array(MISSING_MARKERS, texts.type))


def mask_missing_markers(texts: pa.Array) -> pa.Array:
    """Trim whitespace, and replace empty strings and missing-value markers by null."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.or_(is_missing_marker(texts), pc.equal(texts, "")), None, texts)
