"""A report, or several, as a figure."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dasktrain.report import summary
from dasktrain.report.card import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, label

if TYPE_CHECKING:
    import pandas as pd

    from dasktrain.report.report import Report

_SERIES = (BLUE, RED, GREEN, ORANGE, PINK, SKY)
# Unlike those of the activities, which share the figure: the shards, the tree's levels, the client.
_SHARDS, _CLIENT = "#44337A", "#F0B6D2"
_TREE = ("#8E6BBF", "#5F9EA0", "#C9B8E4", "#8C6D4F", "#B5C77A")
_MOST_STEPS = 150


class _Figure(Figure):
    """A figure outside pyplot, so it opens no window and is not kept, that notebooks still show."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=150)
        return buffer.getvalue(), {"width": round(self.get_figwidth() * 90)}


def plot(report: Report) -> Figure:
    figure, (loss, memory, times, levels) = _panels(summary.title(report))
    rounds = report.rounds
    _line(loss, rounds["round"], rounds["loss"], color=BLUE, label="training")
    if "validation_loss" in rounds:
        checks = rounds["round"], rounds["validation_loss"]
        loss.step(*checks, where="post", color=RED, linewidth=1.3, label="validation")
        loss.legend(frameon=False, fontsize="small")
    loss.set(title="Loss", xlabel="round")
    _scale_losses(loss)
    _plot_memory(memory, [(report, {"color": BLUE})])
    _plot_rounds_by_level(times, report)
    spent = report.by_level.rename(index=str)[list(summary.ACTIVITIES)]
    spent.loc["no level"] = 0.0
    spent["unattributed"] = (spent.index == "no level") * rounds["unattributed"].sum()
    _plot_stacks(levels, spent)
    levels.set(title="Time at each level, all rounds")
    for axes in (loss, memory, times):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


def overlay(reports: Mapping[str, Report]) -> Figure:
    import pandas as pd

    figure, (loss, memory, times, totals) = _panels(f"Comparison of {len(reports)} fits")
    dashes = itertools.cycle(itertools.product(("-", "--", ":"), _SERIES))
    styled = [
        (report, {"color": colour, "linestyle": dash})
        for report, (dash, colour) in zip(reports.values(), dashes, strict=False)
    ]
    for report, style in styled:
        rounds = report.rounds
        _line(loss, rounds["seconds"].cumsum(), rounds["loss"], **style)
        _line(times, rounds["round"], rounds["seconds"] * 1000, **style)
    loss.set(title="Loss", xlabel="seconds of rounds", xlim=(0, None))
    _scale_losses(loss)
    times.set(title="Time of each round", xlabel="round", ylabel="ms", ylim=(0, None))
    _plot_memory(memory, styled)
    _plot_stacks(totals, pd.DataFrame(map(summary.spending, reports.values()), list(reports)))
    totals.set(title="Time of the whole fit")
    _legend(times, times.lines, reports, n_columns=2 if max(map(len, reports)) < 24 else 1)
    for axes in (memory, times):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return figure


def _panels(title: str) -> tuple[Figure, list[Axes]]:
    figure = _Figure(figsize=(9.5, 6.6), layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    figure.subplots(2, 2, gridspec_kw={"hspace": 0.06, "wspace": 0.04})
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _line(axes: Axes, x: Any, y: Any, **style: Any) -> None:
    axes.plot(x, y, marker="." if len(x) < 50 else "", linewidth=1.3, **style)


def _legend(axes: Axes, handles: Iterable[Any], names: Iterable[str], n_columns: int) -> None:
    """The names are set afterwards: Matplotlib would typeset ``$x$``, and might drop ``_x``."""
    handles = list(handles)
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.45, -0.22)}
    look: dict[str, Any] = {"frameon": False, "fontsize": "small", "columnspacing": 1.0}
    legend = axes.legend(handles, [""] * len(handles), ncols=n_columns, **place, **look)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=label(name), parse_math=False)


def _scale_losses(axes: Axes) -> None:
    """A loss that falls by orders of magnitude would otherwise lie flat along the axis."""
    losses = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    losses = losses[np.isfinite(losses)]
    if len(losses) and 0 < 50 * losses.min() < losses.max():
        axes.set_yscale("log")


def _plot_memory(axes: Axes, styled: Iterable[tuple[Report, dict[str, str]]]) -> None:
    axes.set(title="Memory after each round", xlabel="round", ylabel="MiB")
    measured = [(r, style) for r, style in styled if summary.peak_memory_bytes(r) is not None]
    if not measured:
        axes.text(0.5, 0.5, "not recorded", color=GREY, ha="center", transform=axes.transAxes)
        axes.set(yticks=[])
        return
    top = 1.15 * max(summary.peak_memory_bytes(report) or 1 for report, _ in measured)
    for report, style in measured:
        _line(axes, report.rounds["round"], report.rounds["memory_bytes"] / 2**20, **style)
    # A limit that is far above would flatten the line, and is no worry.
    limits = {report.memory_bytes for report, _ in measured}
    if len(limits) == 1 and (limit := limits.pop()) and limit < 4 * top:
        line = axes.axhline(limit / 2**20, color=GREY, linestyle="--", linewidth=1)
        axes.legend([line], ["limit"], frameon=False, fontsize="small", loc="lower right")
        top = max(top, 1.05 * limit)
    axes.set_ylim(0, top / 2**20)


def _plot_rounds_by_level(axes: Axes, report: Report) -> None:
    axes.set(title="Time of each round, by level", xlabel="round", ylabel="ms")
    rounds, levels = report.rounds.set_index("round"), report.levels
    if not len(rounds):
        return
    levels["seconds"] = levels[list(summary.ACTIVITIES)].sum(axis=1)
    table = levels.pivot_table("seconds", "round", "level", observed=True).rename(columns=str)
    table = table.reindex(rounds.index).fillna(0).assign(unattributed=rounds["unattributed"])
    # Narrower steps would be a blur, so a long fit shows means.
    width = -(-len(table) // _MOST_STEPS)
    edges = np.append(table.index[::width], table.index[-1] + 1) - 0.5
    table = table.groupby(np.arange(len(table)) // width).mean() * 1000
    fixed, tree = (
        {"shards": _SHARDS, "client": _CLIENT, "unattributed": GREY},
        itertools.cycle(_TREE),
    )
    below, steps = np.zeros(len(table)), []
    for level, times in table.items():
        colour, above = fixed.get(str(level)) or next(tree), below + times.to_numpy()
        steps.append(axes.stairs(above, edges, baseline=below, fill=True, color=colour))
        below = above
    axes.set_ylim(0, None)
    _legend(axes, steps, table.columns, n_columns=3 if len(steps) > 4 else 4)


def _plot_stacks(axes: Axes, seconds: pd.DataFrame) -> None:
    """Draw a bar for each row, of a part for each column."""
    rows, left, bars = np.arange(len(seconds)), np.zeros(len(seconds)), []
    for part, lengths in seconds.items():
        bars.append(axes.barh(rows, lengths, 0.7, left, color=summary.COLOURS[str(part)]))
        left = left + lengths.to_numpy()
    axes.set_yticks(rows, [label(name, 24) for name in seconds.index], parse_math=False)
    axes.set(xlabel="seconds", xlim=(0, 1.03 * left.max() or 1))
    axes.invert_yaxis()
    _legend(axes, bars, seconds.columns, n_columns=3)
