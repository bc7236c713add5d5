"""Data that stays on the workers from one job to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from dasktrain.runtime.interrupts import interrupts_held
from dasktrain.runtime.recovery import retry_on_worker_loss
from dasktrain.runtime.scope import Scope, find_client, make_executor

_Data = TypeVar("_Data")


class CachedDataset(Generic[_Data]):
    """Loads its data when first asked, and again after a fault or on another client."""

    def __init__(self, load: Callable[[Scope], _Data]) -> None:
        self._load = load
        self._data: _Data | None = None
        self._scope: Scope | None = None
        self._client: object = None
        self._lock = threading.RLock()

    @contextmanager
    def open(self) -> Iterator[Scope]:
        """Lend its scope, on the active client, to one thread at a time."""
        with self._lock, find_client() as client:
            if self._scope is None or client is not self._client:
                self.close()
                self._scope, self._client = Scope(make_executor(client)), client
            scope = self._scope
            try:
                scope.executor.refresh()
                yield scope
            finally:
                if self._data is None:
                    scope.clear()
                scope.channels.close()
                scope.executor.flush()

    def load(self) -> tuple[_Data, int]:
        """Return the data, and the bytes that passed between processes to load it."""
        with interrupts_held(), self.open() as scope, scope.traffic.loading():
            data = retry_on_worker_loss(scope, lambda: self.get(scope))
        return data, scope.traffic.load_bytes

    def get(self, scope: Scope) -> _Data:
        """Return the data, spread over the workers that there are now."""
        if self._data is not None and scope.is_intact():
            scope.rebalance_shards()
        else:
            self._data = None
            scope.clear()
            self._data = self._load(scope)
        return self._data

    def close(self) -> None:
        with self._lock:
            scope, self._scope, self._data, self._client = self._scope, None, None, None
            if scope is not None:
                scope.clear()
                scope.executor.close()

    def abandon(self) -> None:
        """Close from a finalizer, which may run on the very thread that closing waits for."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:
            threading.Thread(target=self.close, name="dasktrain-close", daemon=True).start()
