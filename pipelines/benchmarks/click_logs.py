"""Generated rows in the form of Criteo's logs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

COUNTS = [f"I{number}" for number in range(1, 14)]
PARTITION_ROWS = 125_000


def partition(number: int, n_rows: int, labelled: bool = False) -> pd.DataFrame:
    """Heavy-tailed counts, and hexadecimal categories of 10 to 10M values. A tenth are missing.

    A label's log-odds have a term for each category, and for whether each count is large.
    """
    rng, columns, margin = np.random.default_rng(number), {}, np.full(n_rows, -1.5)
    for at, name in enumerate(COUNTS):
        counts = np.floor(rng.lognormal(1.5, 2, n_rows))
        columns[name] = np.where(rng.random(n_rows) < 0.1, np.nan, counts)
        margin += (-1) ** at * 0.4 * (columns[name] > at)
    for at, n_values in enumerate(np.geomspace(10, 1e7, 26), 1):
        codes = (n_values ** rng.random(n_rows)).astype(np.uint32) * np.uint32(2654435761)
        digits = pa.py_buffer(codes.tobytes().hex().encode())
        texts = pa.Array.from_buffers(pa.binary(8), n_rows, [None, digits]).cast(pa.string())
        columns[f"C{at}"] = pd.Series(texts, dtype="string").mask(rng.random(n_rows) < 0.1)
        margin += codes * np.uint32(at) / 2**32 - 0.5
    if labelled:
        columns = {"label": (rng.logistic(size=n_rows) < margin).astype(int), **columns}
    return pd.DataFrame(columns)


def write(path: Path, n_rows: int) -> None:
    """Write labelled rows as one tab-separated file with no header."""
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for number, start in enumerate(range(0, n_rows, PARTITION_ROWS)):
            rows = partition(number, min(PARTITION_ROWS, n_rows - start), labelled=True)
            pyarrow.csv.write_csv(pa.table(rows), file, options)
