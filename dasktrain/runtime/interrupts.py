"""Let Ctrl-C and SIGTERM through only where stopping leaves the model whole.

A fit changes its state in place. An interrupt in the middle of an update would put half a round
in the checkpoint, so it is held until the fit next waits for tasks or calls the user's code.
"""

from __future__ import annotations

import functools
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Gate(threading.local):
    closed = False
    held: tuple[Any, ...] | None = None
    delivered: tuple[Any, ...] | None = None

    def hold(self, *call: Any) -> None:
        self.held = call
        if not self.closed:
            self.deliver()

    def deliver(self) -> None:
        if self.held is not None:
            (handler, *args), self.delivered, self.held = self.held, self.held, None
            handler(*args)
            self.delivered = None

    def hold_again(self, hook: Any, unraisable: Any) -> None:
        """Python drops what a handler raises inside a finalizer or a collector's callback."""
        if self.delivered is not None and not isinstance(unraisable.exc_value, Exception):
            self.held = self.delivered
        else:
            hook(unraisable)


_gate = _Gate()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Hold the signals' handlers until the next ``interruptible`` block, or the end of this one."""
    if not _on_main_thread():
        yield
        return
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = {number: handler for number, handler in found.items() if callable(handler)}
    for number, handler in previous.items():
        signal.signal(number, functools.partial(_gate.hold, handler))
    was_closed, _gate.closed = _gate.closed, True
    hook = sys.unraisablehook
    sys.unraisablehook = functools.partial(_gate.hold_again, hook)
    try:
        yield
    finally:
        _gate.closed, sys.unraisablehook = was_closed, hook
        for number, handler in previous.items():
            signal.signal(number, handler)
        try:
            _gate.deliver()
        finally:
            _gate.delivered = None  # it holds the frame that the signal found


@contextmanager
def interruptible() -> Iterator[None]:
    """Let the signals through, starting with one that was held."""
    was_closed, _gate.closed = _gate.closed, False
    try:
        _gate.deliver()
        yield
    finally:
        _gate.closed = was_closed


@contextmanager
def tidy_termination() -> Iterator[None]:
    """Where SIGTERM would end the process at once, let it unwind this block first."""
    if not _on_main_thread() or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    terminated = False

    def unwind(number: int, _: Any) -> None:
        nonlocal terminated
        terminated = True
        # `timeout` signals its child and then the group, so a second can come while this unwinds.
        if not isinstance(sys.exception(), SystemExit):
            raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
