"""Measure what an SGD step costs, by batch fraction and by the depth of the reduction tree."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import click
import dask
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import dasktrain as dt
from pipelines.job import INPUT, Job, log, script

FRACTIONS = (1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5)
DEPTHS = (1, 2, 3, 4)
ACTIVITIES = {"compute": "", "gc": "xxxx", "transfer": "////", "waiting": "...."}
COLOURS = {
    "shards": "#56B4E9",
    "level 1": "#E69F00",
    "level 2": "#009E73",
    "level 3": "#F0E442",
    "level 4": "#CC79A7",
    "client": "#D55E00",
    "unattributed": "#BBBBBB",
}


def measure(X: Any, y: Any, steps: int, **settings: Any) -> pd.DataFrame:
    """Return each level's mean time and bytes in a step, leaving out the first, which warms up."""
    report = (
        dt.SGDClassifier(max_steps=steps + 1, tol=None, random_state=0, verbose=False, **settings)
        .fit(X, y)
        .report_
    )
    levels, rounds = report.levels.query("round > 1"), report.rounds.query("round > 1")
    table = levels.drop(columns="round").groupby("level", observed=True).sum() / steps
    table = table.rename(index=str).reset_index().astype({"level": str})
    table["seconds"] = table[list(ACTIVITIES)].sum(axis=1)
    rest = pd.DataFrame([{"level": "unattributed", "seconds": rounds["unattributed"].mean()}])
    table = pd.concat([table, rest], ignore_index=True).fillna(0)
    return table.assign(n_shards=report.n_shards, depth=report.depth)


def sweep(job: Job, threads: list[int]) -> Iterator[pd.DataFrame]:
    """Yield each measurement. Those of a stopped run count if its cluster had the same threads."""
    settings = job.settings
    shapes: dict[str, dict[str, int]] = {"default shards": {}}
    for depth in DEPTHS:
        shape = {"n_shards": settings.n_shards, "aggregation_depth": depth}
        shapes[f"aggregation_depth={depth}"] = shape

    @functools.cache
    def load() -> Any:
        if settings.data:
            return dask.persist(*dt.read_svmlight(settings.data))
        return dask.persist(*dt.make_wide(settings.rows, settings.columns))

    def columns(**params: Any) -> dict[str, Any]:
        X, y = load()
        return dict(measure(X, y, settings.steps, **params).to_dict("list"))

    for name, shape in shapes.items():
        for fraction in FRACTIONS:
            stage = f"{name}, fraction {fraction:g}, {len(threads)} workers, {sum(threads)} threads"
            make = functools.partial(columns, batch_fraction=fraction, **shape)
            table = pd.DataFrame(job.once(stage, make))
            log.info(
                f"{table['n_shards'][0]:>4} shards, depth {table['depth'][0]}, fraction "
                f"{fraction:<7g}{table['seconds'].sum() * 1000:>9,.0f} ms"
                f"{table['bytes_moved'].sum() / 1e6:>11,.3f} MB a step"
            )
            yield table.assign(sweep=name, fraction=fraction)


def plot(results: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(14, 8), layout="constrained")
    figure.suptitle("Time of one SGD step, by level of the tree")
    panels = list(figure.subplots(2, 3).flat)
    for axes, (name, table) in zip(panels, results.groupby("sweep", sort=False), strict=False):
        plot_bars(axes, table)
        axes.set_title(f"{name}: {table['n_shards'].iloc[0]} shards, {table['depth'].iloc[0]} deep")
    top = max(axes.get_ylim()[1] for axes in panels[1:5])
    for axes in panels[1:5]:
        axes.set_ylim(0, top)
    key = panels[-1]
    for level, colour in COLOURS.items():
        key.bar(0, 0, color=colour, label=level)
    for activity, hatch in ACTIVITIES.items():
        key.bar(0, 0, color="white", edgecolor="#333333", hatch=hatch, label=activity)
    key.set_ylim(1, 2)
    key.legend(
        loc="center",
        frameon=False,
        ncols=2,
        handleheight=2,
        title="Colour: level. Pattern: activity.",
    )
    key.set_axis_off()
    return figure


def plot_bars(axes: Axes, table: pd.DataFrame) -> None:
    for fraction, rows in table.groupby("fraction", sort=False):
        bottom = 0.0
        for row in rows.to_dict("records"):
            for column, hatch in (
                {"seconds": ""} if row["level"] == "unattributed" else ACTIVITIES
            ).items():
                style: dict[str, Any] = {
                    "color": COLOURS[row["level"]],
                    "edgecolor": "#333333",
                    "linewidth": 0,
                }
                axes.bar(f"{fraction:g}", row[column] * 1000, bottom=bottom, hatch=hatch, **style)
                bottom += row[column] * 1000
        axes.annotate(f"{bottom:,.0f}", (f"{fraction:g}", bottom), ha="center", va="bottom")
    axes.set(xlabel="batch fraction", ylabel="ms")
    axes.set_ylim(0, table.groupby("fraction")["seconds"].sum().max() * 1100)
    axes.spines[["top", "right"]].set_visible(False)


@script("out/minibatch_study", ["levels.csv", "levels.png"], guarded=False)
@click.option("--data", type=INPUT, help="LIBSVM files with class labels, or else generated rows.")
@click.option("--rows", default=1_000_000, type=click.IntRange(100), help="Rows to generate.")
@click.option("--columns", default=30_000_000, type=click.IntRange(1), help="Columns to generate.")
@click.option("--steps", default=5, type=click.IntRange(1), help="Steps to time in each fit.")
@click.option("--n-shards", default=256, type=click.IntRange(1), help="Shards in the depth sweep.")
def main(job: Job) -> dict[str, Any]:
    with job.cluster() as client:
        results = pd.concat(sweep(job, list(client.nthreads().values())), ignore_index=True)
    with job.open("levels.csv") as file:
        file.write(results.to_csv(index=False).encode())
    with job.open("levels.png") as file:
        plot(results).savefig(file, format="png", dpi=110)
    steps = results.groupby(["sweep", "fraction"], sort=False)["seconds"].sum()
    return {"seconds_a_step": steps.unstack(0).to_dict()}


if __name__ == "__main__":
    main()
