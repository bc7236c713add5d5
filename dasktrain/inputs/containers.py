"""Arrow and Polars input as pandas, with every value unchanged."""

from __future__ import annotations

from typing import Any

from dasktrain.inputs.chunks import is_from


def to_pandas(data: Any) -> Any:
    """Convert an Arrow or Polars table or column, and return anything else as it is.

    Their own ``to_pandas`` turns integers into floats as soon as one of them is null.
    """
    if is_from(data, "polars", "LazyFrame"):
        raise ValueError("The input is a Polars LazyFrame. Call collect() on it first.")
    if not hasattr(data, "to_pandas"):
        return data
    import pandas as pd
    import pyarrow as pa

    name = getattr(data, "name", None) if is_from(data, "polars", "Series") else None
    data = data.to_arrow() if is_from(data, "polars", "DataFrame", "Series") else data
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return to_pandas(pa.table([data], ["values"]))["values"].rename(name or None)
    if not isinstance(data, pa.Table | pa.RecordBatch):
        return data.to_pandas()
    nullable_types = {column.type for column in data.columns if column.null_count}

    def map_type(arrow_type: pa.DataType) -> Any:
        is_exact = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
        is_object = pa.types.is_nested(arrow_type) or pa.types.is_date(arrow_type)
        keep_arrow = is_object or (is_exact and arrow_type in nullable_types)
        return pd.ArrowDtype(arrow_type) if keep_arrow else None

    return data.to_pandas(types_mapper=map_type)
