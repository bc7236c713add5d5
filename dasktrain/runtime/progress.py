"""Show how far a fit is: as a bar where someone watches, and as lines on the standard logger."""

from __future__ import annotations

import logging
import sys
import time

from tqdm import tqdm

from dasktrain.runtime.notebook_bar import NotebookBar, in_a_notebook

logger = logging.getLogger("dasktrain")
logger.addHandler(logging.NullHandler())

_LOG_SECONDS = 10.0
_BAR = "{l_bar}{bar}| {n:g}/{total} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Display:
    """The progress of one fit, of at most ``max_rounds``."""

    def __init__(self, name: str, max_rounds: int | None, verbose: bool | None) -> None:
        notebook = in_a_notebook()
        watched = notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._name, self._max_rounds = name, max_rounds
        self._loss: float | None = None
        self._logged_at = time.monotonic()
        self._earlier_error = sys.exception()  # a fit may itself run in an except block
        self._bar = (NotebookBar if notebook else tqdm)(
            desc=name,
            total=max_rounds,
            unit="round",
            bar_format=_BAR if max_rounds else None,
            disable=not (watched if verbose is None else verbose),
            delay=1 if verbose is None else 0,
        )

    def loaded(self) -> None:
        self._bar.unpause()  # or loading would count towards the estimate of the time left

    def show(self, n_rounds: float, loss: float | None = None) -> None:
        """Note the rounds that are done, with the loss of one that has just ended."""
        self._loss = self._loss if loss is None else loss
        if not self._bar.disable:
            if loss is not None:
                self._bar.set_postfix_str(f"loss {loss:.5g}", refresh=False)
            self._bar.update(round(n_rounds, 2) - self._bar.n)
        if time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            limit = f" of at most {self._max_rounds}" if self._max_rounds else ""
            last = "" if self._loss is None else f", loss {self._loss:.6g}"
            logger.info("%s: round %g%s%s", self._name, round(n_rounds, 2), limit, last)

    def close(self) -> None:
        """End the bar. Called while an exception passes, it says that the fit stopped."""
        if isinstance(self._bar, NotebookBar):
            self._bar.end(finished=sys.exception() is self._earlier_error)
        self._bar.close()
