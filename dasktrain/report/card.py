"""What a notebook shows for a report, a model or a graph: some facts, and small tables.

The HTML has no script and no style sheet, so nothing in it reaches the rest of the page. It sets no
colour for text or background, so it follows the notebook's theme. Every string is escaped.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

#: Okabe and Ito's colours, which stay apart for the colour-blind, on white and on black.
BLUE, RED, GREEN, ORANGE, PINK, SKY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#999999"
#: The most rows that a table of a model's columns, words or items has.
N_ROWS = 10


@dataclass(frozen=True)
class Table:
    """Rows of text. All but the first column are figures, unless they are ``prose``.

    ``bars`` has, for each row, the length of its bar in each colour. ``legend`` gives the colours
    of some of the header's cells. Tables that are read together share a least ``scale``.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bars: Sequence[Mapping[str, float]] = ()
    legend: Mapping[str, str] = field(default_factory=dict)
    prose: bool = False
    scale: float = 0.0

    @property
    def longest_bar(self) -> float:
        return max([self.scale, *(sum(bar.values()) for bar in self.bars)]) or 1


@dataclass(frozen=True)
class Card:
    """``remark`` follows the title. The cards that are ``folded`` open on a click."""

    title: str = ""
    remark: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)
    tables: Sequence[Table] = ()
    advice: Sequence[str] = ()
    folded: Sequence[Card] = ()

    def html(self) -> str:
        return render("card.html", card=self)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("dasktrain.report", ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def label(value: object, longest: int = 60) -> str:
    """Return a user's word, id or name, cut to a length that suits a table."""
    text = str(value)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def listing(values: Any, most: int = N_ROWS) -> str:
    """Return the first few of a list or an array, and how many more there are."""
    shown = ", ".join(map(label, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def ranking(
    title: str,
    header: Sequence[str],
    labels: Iterable[object],
    values: Sequence[float],
    form: str,
    colour: str = BLUE,
) -> Table:
    """Return a table of labels, each with its value in the format ``form`` and as a bar."""
    rows = [[label(name), format(value, form)] for name, value in zip(labels, values, strict=True)]
    return Table(title, header, rows, [{colour: abs(value)} for value in values])
