"""Keep BLAS to one thread while our own threads fill the cores, where its would only spin."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController

_lock, _limit = threading.Lock(), ExitStack()
_n_users = 0


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """The limit is the whole process's, so it is lifted only when the last thread leaves."""
    global _n_users
    with _lock:
        if not _n_users:
            _limit.enter_context(_libraries().limit(limits=1))
        _n_users += 1
    try:
        yield
    finally:
        with _lock:
            _n_users -= 1
            if not _n_users:
                _limit.close()
