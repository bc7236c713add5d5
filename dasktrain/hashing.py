"""Digests of data, which key checkpoints and detect input that changes."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from dasktrain._sizeof import Sized

UNSTABLE = (
    "The input came out different when it had to be computed again. Seed whatever is random in it. "
    "If it has a custom shuffle, merge or sort that orders rows differently each time, persist the "
    "result, or store it in files and read those."
)


def digest(value: Any) -> str:
    """Return a digest of an array, or of a record of arrays, numbers, records and tuples."""
    total = xxhash.xxh3_128()
    if hasattr(value, "to_pylist"):  # Arrow, whose own repr leaves out the middle
        value = value.to_numpy(zero_copy_only=False)
        value = value.tolist() if value.dtype.hasobject else value
    if isinstance(value, np.ndarray):
        total.update(f"{value.dtype}{value.shape}".encode())
        total.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, tuple | Sized):
        parts = value if isinstance(value, tuple) else vars(value).values()
        total.update(repr(list(map(digest, parts))).encode())
    else:
        total.update(repr(value).encode())
    return total.hexdigest()
