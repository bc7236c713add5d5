"""A progress bar for notebooks: one output that is rewritten in place.

tqdm's own needs ipywidgets, and is blank once the notebook is opened again; its text bar comes out
as an error stream. This one is plain HTML, with text for consoles.
"""

from __future__ import annotations

import html
import io
import sys
from typing import Any

from tqdm import tqdm

_HTML = (
    '<div class="tex2jax_ignore mathjax_ignore" style="font: 13px system-ui, sans-serif; '
    'font-variant-numeric: tabular-nums; margin: 4px 0"><progress{value} style="width: 180px; '
    'margin-right: 10px; vertical-align: middle; accent-color: #0072B2"></progress>'
    "<b>{name}</b>: {words}</div>"
)


def in_a_notebook() -> bool:
    """Whether this process is a Jupyter kernel. One that has not imported IPython is not."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


class NotebookBar(tqdm):
    """tqdm decides when to draw, and estimates the time left."""

    def __init__(self, **options: Any) -> None:
        self._output: Any = None
        self._ending = ""
        # With miniters=0, tqdm's monitor thread never draws: its output could go to another cell.
        super().__init__(file=io.StringIO(), miniters=0, mininterval=0.25, **options)

    def end(self, finished: bool) -> None:
        self._ending = "done" if finished else "stopped"
        self.close()

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        share = self.n / self.total if self.total else None
        if self._ending == "done":  # a fit that converges needs few of the rounds that it may take
            share = 1
        elif self._ending:
            share = share or 0
        value, words = "" if share is None else f' value="{share:.3f}"', self._words()
        bundle = {
            "text/plain": f"{self.desc}: {words}",
            "text/html": _HTML.format(value=value, name=html.escape(self.desc), words=words),
        }
        if self._output is None:
            self._output = display(bundle, raw=True, display_id=True)
        else:
            self._output.update(bundle, raw=True)
        return True

    def _words(self) -> str:
        elapsed, rate = self.format_dict["elapsed"], self.format_dict["rate"]
        if self._ending:
            parts = [f"{self._ending} after {self.n:g} round{'s' * (self.n != 1)}"]
        elif not self.n:
            return "starting"
        else:
            parts = [f"round {self.n:g}" + (f" of at most {self.total:,}" if self.total else "")]
        parts += [self.postfix, self.format_interval(elapsed)]
        if self.total and rate and not self._ending:
            parts[-1] += f" with up to {self.format_interval((self.total - self.n) / rate)} left"
        return ", ".join(filter(None, parts))
