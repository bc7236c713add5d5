"""One log of plain, timestamped lines on standard error."""

from __future__ import annotations

import logging
import re
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm import tqdm

from dasktrain.urls import redact_text

log = logging.getLogger("pipelines")

_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
_N_REMARKS = 10


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
            lines = [
                _CONTROLS.sub("", line) for line in redact_text(self.format(record)).splitlines()
            ]
            text = "\n".join(f"{stamp} {record.levelname:<7} {line}" for line in lines if line)
            tqdm.write(text, sys.stderr, nolock=True)  # above the bar, if a terminal shows one
        except Exception:
            self.handleError(record)


class Chatter(logging.Handler):
    """The last warnings of Dask and other libraries. Only a failure makes them worth reading."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._remarks: deque[str] = deque(maxlen=_N_REMARKS)

    def emit(self, record: logging.LogRecord) -> None:
        self._remarks.append(f"{record.name} said: {record.getMessage():.500}")

    def replay(self) -> None:
        for remark in dict.fromkeys(list(self._remarks)):
            log.warning("%s", remark)


@contextmanager
def _sent_to(handler: logging.Handler, name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(handler.level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    log.warning("%s: %s", category.__name__, message)


@contextmanager
def logging_lines(level: int) -> Iterator[Chatter]:
    """Log what the script, dasktrain and ``warnings`` say, and hold back the rest."""
    lines, chatter = _Lines(level), Chatter()
    # Dask gives several of its loggers, and Tornado's, a handler of their own.
    known = list(logging.root.manager.loggerDict)
    dasks = [name for name in known if name.startswith(("distributed", "tornado", "bokeh"))]
    with ExitStack() as stack:
        for name in (log.name, "dasktrain"):
            stack.enter_context(_sent_to(lines, name))
        for name in ("", *(name for name in dasks if logging.getLogger(name).handlers)):
            stack.enter_context(_sent_to(chatter, name))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = _show_warning
        yield chatter
