"""Tell Dask the size of what workers hold, so that they spill it instead of dying.

Every Dask process runs ``register`` through the ``dask.sizeof`` entry point, so this module
imports nothing heavy.
"""

from __future__ import annotations

from typing import Any


class Sized:
    """Base of every class of ours that a worker holds: it weighs what its attributes do."""


def register(sizeof: Any) -> None:
    """Add our classes, and pydata-sparse's, to Dask's ``sizeof`` dispatcher."""

    @sizeof.register(Sized)
    def size_of_attributes(value: Sized) -> int:
        return sum(map(sizeof, vars(value).values()))

    @sizeof.register_lazy("sparse")
    def register_sparse() -> None:
        import sparse

        sizeof.register((sparse.GCXS, sparse.COO), lambda array: int(array.nbytes))
