"""Tasks and memory by round, for one loop with ``dasktrain.Scope`` and with bare ``persist``.

The loop lets heat spread along a ring. Each way gets a new cluster of two local workers.
"""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Callable
from typing import Any

import click
import dask.array as da
import numpy as np
import pandas as pd
import psutil
from dask.distributed import wait
from matplotlib.figure import Figure

import dasktrain as dt
from pipelines.job import Job, log, script

_PANELS = {
    "tasks": "Tasks that the scheduler remembers",
    "scheduler_mb": "Memory of the scheduler and the client, MB",
    "workers_mb": "Memory of the workers, MB",
    "ms": "A round, ms (running median)",
}


def spread(heat: da.Array) -> da.Array:
    return heat.map_overlap(_smooth, depth=1, boundary="periodic", meta=heat)


def _smooth(heat: np.ndarray) -> np.ndarray:
    return (np.roll(heat, 1) + heat + np.roll(heat, -1)) / 3


def with_scope(heat: da.Array, n_rounds: int, note: Callable[[], None]) -> Any:
    with dt.Scope() as scope:
        heat = scope.persist(heat)
        for _ in range(n_rounds):
            new = scope.persist(spread(heat))
            scope.release(heat)
            heat = new
            note()
        return heat.compute()


def with_bare_persist(heat: da.Array, n_rounds: int, note: Callable[[], None]) -> Any:
    for _ in range(n_rounds):
        wait(heat := spread(heat).persist())
        note()
    return heat.compute()


def measure(job: Job, loop: Any) -> dict[str, Any]:
    """Return the figures of each round, and a digest of the loop's result."""
    size, n_rounds = job.settings.size, job.settings.rounds
    rows: list[tuple[float, ...]] = []
    with job.cluster() as client:
        scheduler = client.cluster.scheduler
        workers = [psutil.Process(nanny.pid) for nanny in client.cluster.workers.values()]

        def note() -> None:
            theirs = sum(worker.memory_info().rss for worker in workers)
            own = psutil.Process().memory_info().rss
            rows.append((len(scheduler.tasks), own / 1e6, theirs / 1e6, 1000 * time.perf_counter()))

        note()
        result = loop(da.arange(size, chunks=-(-size // 4), dtype=float) % 100, n_rounds, note)
    return {"rows": rows, "result": hashlib.sha256(result.tobytes()).hexdigest()}


def tabulate(rows: list[tuple[float, ...]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=list(_PANELS)).rename_axis("round")
    return table.assign(ms=table["ms"].diff())[1:]


def draw(tables: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for name, table in tables.items():
            values = table[column].rolling(21 if column == "ms" else 1, 1, center=True).median()
            axes.plot(values, label=name, linewidth=1.2)
        axes.set(title=title, xlabel="round", ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.axes[0].legend()
    return figure


@script("out/loop", ["rounds.csv", "rounds.png"], guarded=False, scheduler=False)
@click.option("--rounds", default=500, type=click.IntRange(1))
@click.option("--size", default=100_000, type=click.IntRange(8), help="The array's length.")
def main(job: Job) -> dict[str, Any]:
    # Bare persist goes last, as the memory that it takes would stay with this process.
    loops = {"dasktrain.Scope": with_scope, "bare persist": with_bare_persist}
    found = {
        name: job.once(name, functools.partial(measure, job, loop)) for name, loop in loops.items()
    }
    tables = {name: tabulate(each["rows"]) for name, each in found.items()}
    with job.open("rounds.csv") as file:
        file.write(pd.concat(tables, names=["loop"]).to_csv().encode())
    with job.open("rounds.png") as file:
        draw(tables).savefig(file, format="png")
    last = pd.DataFrame({name: table.tail(20).max() for name, table in tables.items()})
    same = len({each["result"] for each in found.values()}) == 1
    log.info("The most in the last 20 rounds:\n%s", last.round())
    log.info("The results %s.", "agree" if same else "DIFFER")
    return {"results_agree": same, "most_in_last_20_rounds": last.to_dict()}


if __name__ == "__main__":
    main()
