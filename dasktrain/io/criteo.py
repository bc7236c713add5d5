"""``read_criteo``."""

from __future__ import annotations

import re
from typing import Any

from dasktrain.io.dialect import CsvOptions, detect_dialects
from dasktrain.io.files import Paths, find_files
from dasktrain.io.header import find_cell_kind
from dasktrain.io.table import read_first_bytes, read_table

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]


def read_criteo(
    path: Paths,
    *,
    blocksize: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Read Criteo's click logs, the Kaggle or the terabyte ones, as a lazy Dask DataFrame.

    Its columns are ``label``; the counts ``I1`` to ``I13``, as floats; and the categories ``C1``
    to ``C26``, as text. Empty cells are missing. A test file has no ``label``. The arguments are
    those of :func:`read_table`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "day_0")
    ...     _ = path.write_text("\\t".join(["1", *["5"] * 13, *["00e12345"] * 26]))
    ...     read_criteo(path)[["label", "I1", "C1"]].compute().to_dict("list")
    {'label': [1], 'I1': [5.0], 'C1': ['00e12345']}
    """
    layout = find_layout(path, storage_options)
    types = dict.fromkeys(COUNTS, float) | dict.fromkeys(CATEGORIES, str)
    options: dict[str, Any] = {"blocksize": blocksize, "storage_options": storage_options}
    return read_table(path, columns=layout["names"], dtype=types, **layout, **options)


def find_layout(path: Paths, storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """Return a log's ``sep``, ``header`` and ``names``."""
    file, start = read_first_bytes(find_files(path, storage_options))
    first_line = start.decode(errors="replace").lstrip("\r\n").partition("\n")[0]
    # A data row starts with a label and counts.
    kinds = {find_cell_kind(cell.strip('" \r')) for cell in re.split("[\t,;|]", first_line)[:13]}
    header = "text" in kinds and "number" not in kinds
    dialects = detect_dialects([file], CsvOptions(header=header, decimal="."))
    if (width := len(dialects[0].names) if dialects else 0) not in (39, 40):
        raise ValueError(
            f"{file} has {width} columns, but a Criteo log has a label, 13 counts and 26 "
            "categories. For other tables, use read_table."
        )
    names = ["label", *COUNTS, *CATEGORIES][-width:]
    return {"sep": dialects[0].sep, "header": header, "names": names}
