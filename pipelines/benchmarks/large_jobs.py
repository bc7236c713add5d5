"""Project the times of jobs too large to run here, from the scaling benchmark's records."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, TextIO

import click
import numpy as np

from pipelines.benchmarks.scaling import select_median

_NETWORK_BYTES_PER_SECOND = 10e9 / 8
_MEASURED_WORKER_COUNT = 16


@dataclass(frozen=True)
class Stage:
    """A workload of the benchmark with ``growth`` times its rows, for ``round_count`` rounds.

    ``traffic_growth`` is that of a worker's bytes in a round.
    """

    fit: str
    growth: float
    round_count: int = 1
    traffic_growth: float = 1.0


@dataclass(frozen=True)
class Job:
    description: str
    worker_count: int
    thread_count: int
    stages: tuple[Stage, ...]


# A row of the generated logs has 240 bytes.
_LOG_ROWS = 80e9 / 240
# A worker's features grow more slowly than its rows, so this traffic is an upper bound.
_LBFGS = (Stage("lbfgs", 20 / 8, 100, traffic_growth=20 / 8),)
_WIDE = "20M rows by 30M columns, 100 iterations of L-BFGS, on 16 machines of"
JOBS = (
    Job(f"{_WIDE} 4 cores", 16, 4, _LBFGS),
    Job(f"{_WIDE} 16 cores", 16, 16, _LBFGS),
    Job(
        "80 GB of click logs: reading, target encoding and 200 trees, on 20 workers of 2 cores",
        20,
        2,
        (
            Stage("read", _LOG_ROWS / 8e6),
            Stage("encode", _LOG_ROWS / 8e6),
            Stage("trees", _LOG_ROWS / 20e6, 200),
        ),
    ),
)


def project_stage(job: Job, stage: Stage, record: dict[str, Any]) -> np.ndarray:
    """Return the seconds of arithmetic, of the network, and of the client and the scheduler.

    The client's time follows the rows until the first round ends, and then the workers.
    """
    total = np.array([record["busiest_worker_seconds"], record["client_seconds"]])
    later = np.zeros(2)
    if rounds := record.get("later_rounds"):
        later = np.array([rounds["busiest_worker_seconds"], rounds["client_seconds"]])
    repeats = (stage.round_count - 1) / max(1, record.get("n_rounds", 1) - 1)
    growth, worker_ratio = stage.growth / record["scale"], job.worker_count / _MEASURED_WORKER_COUNT
    (first_worker, first_client), (later_worker, later_client) = total - later, later * repeats
    network_bytes = (record["round_bytes"] or 0) * stage.traffic_growth * stage.round_count
    return np.array(
        [
            (first_worker + later_worker) * growth / worker_ratio / job.thread_count,
            network_bytes / _NETWORK_BYTES_PER_SECOND,
            first_client * growth + later_client * worker_ratio,
        ]
    )


@click.command()
@click.argument("runs", type=click.File())
def main(runs: TextIO) -> None:
    """Print projections from RUNS, the --output of a projected scaling benchmark on 16 workers."""
    records = [
        record
        for record in map(json.loads, runs)
        if "client_seconds" in record and record["parallelism"] == _MEASURED_WORKER_COUNT
    ]
    click.echo("| Projected seconds | Arithmetic | Network | Client and scheduler | Their share |")
    click.echo("|---|---:|---:|---:|---:|")
    for job in JOBS:
        seconds = np.zeros(3)
        for stage in job.stages:
            if not (matching := [record for record in records if record["fit"] == stage.fit]):
                raise click.ClickException(f"{runs.name} has no projected run of {stage.fit!r}.")
            seconds += project_stage(job, stage, select_median(matching))
        cells = [job.description, *(f"{part:.1f}" for part in seconds)]
        click.echo(f"| {' | '.join(cells)} | {seconds[2] / seconds.sum():.0%} |")


if __name__ == "__main__":
    main()
