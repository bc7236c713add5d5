"""Tie what Dask knows nothing of, on a worker, to the life of a client."""

from __future__ import annotations

import uuid
from collections.abc import Iterable

from dasktrain.runtime.executor import Executor


class Leases:
    """A *lease* is a key on a worker. Dask releases the keys of a client that dies.

    The worker watches for that, and then tidies up by itself.
    """

    def __init__(self, executor: Executor, kind: str) -> None:
        self._executor, self._kind = executor, kind
        self.keys: dict[str, str] = {}

    def take(self, addresses: Iterable[str]) -> set[str]:
        """Return the workers that had none."""
        new = set(addresses) - self.keys.keys()
        for address in new:
            key = f"dasktrain-{self._kind}-{uuid.uuid4().hex}"
            self._executor.put([key], [None], [address])
            self.keys[address] = key
        return new

    def end(self) -> None:
        self._executor.release(self.keys.values())
        self.keys.clear()
