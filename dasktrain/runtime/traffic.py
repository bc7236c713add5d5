"""Count the bytes that pass between processes outside the rounds, which ``Meter`` counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.sizeof import sizeof

from dasktrain.runtime.executor import Executor
from dasktrain.runtime.probe import Hop


class Traffic:
    """``load_bytes`` put shards in place. ``state_bytes`` went to or from the client otherwise."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._loading = executor, False
        self.load_bytes = self.state_bytes = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Read the workers' own counts around a block, as Dask decides what moves in it."""
        if self._loading:
            yield
            return
        before, self._loading = self._executor.count_served(), True
        try:
            yield
        finally:
            self._loading = False
        after = self._executor.count_served()
        self.load_bytes += sum(n - before.get(address, 0) for address, n in after.items())

    def sent(self, values: Sequence[Any]) -> None:
        self._add(values, self._executor.hop_count)

    def received(self, values: Sequence[Any]) -> None:
        self._add(
            values, self._executor.hop_count - self._loading
        )  # the worker counts the first leg

    def metered(self, values: Sequence[Any], *, to_client: bool) -> None:
        """Count a broadcast or a reduction's result, if it is in no round."""
        if self._loading:
            (self.received if to_client else self.sent)(values)

    def exchanged(self, hops: Sequence[Hop]) -> None:
        """Count the messages between shards, which bypass the workers' own counters."""
        if self._loading:
            self.load_bytes += sum(hop.n_bytes for hop in hops if hop.level == 0)

    def _add(self, values: Sequence[Any], n_times: int) -> None:
        n_bytes = n_times * sum(map(sizeof, values)) if n_times > 0 else 0
        if self._loading:
            self.load_bytes += n_bytes
        else:
            self.state_bytes += n_bytes
