"""Measure the fraction of its fault-free rate that a fit keeps while workers are killed."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from dataclasses import dataclass

import click
from dask.distributed import Client

from pipelines.survival.families import FAMILIES, Trained
from pipelines.survival.faults import Trial, patient_cluster

KILL_PERIOD_SECONDS = 12.0
FIT_SECONDS = 36.0
TARGET_FRACTION = 0.5


@dataclass(frozen=True)
class RateMeasurement:
    """The times run from the end of a fit's first round to the end of its last."""

    round_count: int
    kill_count: int
    fault_free_seconds: float
    faulty_seconds: float
    is_same_model: bool
    load_average: float

    @property
    def fraction(self) -> float:
        return self.fault_free_seconds / self.faulty_seconds

    @property
    def meets_target(self) -> bool:
        return self.is_same_model and self.fraction >= TARGET_FRACTION

    def __str__(self) -> str:
        return (
            f"{self.fraction:.0%} of the fault-free rate: {self.round_count:,} rounds in "
            f"{self.faulty_seconds:.0f} s with {self.kill_count} kills, and in "
            f"{self.fault_free_seconds:.0f} s with none; "
            f"{'the same' if self.is_same_model else 'a DIFFERENT'} model; "
            f"load average {self.load_average:.1f}"
        )


def _time_fit(trial: Trial, kill_period_seconds: float | None) -> tuple[Trained, float, int]:
    """Return the model, the seconds from its first round to its last, and the number of kills."""
    round_times: list[float] = []
    killed_pids: list[int] = []
    finished = threading.Event()

    def kill_workers(period_seconds: float) -> None:
        # Starting at half a period gives the first seconds as many kills as any others.
        due_time = round_times[0] + period_seconds / 2
        while not finished.wait(due_time - time.monotonic()):
            # The oldest goes, so the survivor is always the worker that was last restarted.
            killed_pids.append(min(trial.client.run(os.getpid, on_error="ignore").values()))
            os.kill(killed_pids[-1], signal.SIGKILL)
            due_time += period_seconds

    killer = threading.Thread(target=kill_workers, args=[kill_period_seconds])

    def record_round(_: object) -> None:
        round_times.append(time.monotonic())
        if kill_period_seconds and len(round_times) == 1:
            killer.start()
        if len(round_times) == trial.n_rounds:
            finished.set()

    try:
        trained = trial.fit(callback=record_round)
    finally:
        finished.set()
        if killer.is_alive():
            killer.join()
    return trained, round_times[-1] - round_times[0], len(killed_pids)


def measure_rate(
    client: Client,
    name: str,
    n_rows: int,
    fit_seconds: float = FIT_SECONDS,
    kill_period_seconds: float = KILL_PERIOD_SECONDS,
) -> RateMeasurement:
    """Run a family's fit of about ``fit_seconds`` with no faults, and then with periodic kills."""
    trial = Trial(client, name, n_rows)
    round_seconds = trial.expected.report.rounds["seconds"][1:].median()
    trial.n_rounds = max(4, round(fit_seconds / round_seconds))
    expected, fault_free_seconds, _ = _time_fit(trial, None)
    actual, faulty_seconds, kill_count = _time_fit(trial, kill_period_seconds)
    return RateMeasurement(
        len(actual.report.rounds),
        kill_count,
        fault_free_seconds,
        faulty_seconds,
        FAMILIES[name].agrees(actual, expected),
        os.getloadavg()[0],
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--family", "families", multiple=True, type=click.Choice(list(FAMILIES)))
@click.option(
    "--seconds", default=FIT_SECONDS, help="The approximate length of the fault-free fit."
)
@click.option("--period", default=KILL_PERIOD_SECONDS, help="Seconds between kills.")
@click.option("--scale", default=1.0, help="Multiplies the rows.")
def main(families: list[str], seconds: float, period: float, scale: float) -> None:
    has_failed = False
    for name in families or FAMILIES:
        with patient_cluster() as client:
            n_rows = round(scale * FAMILIES[name].n_rows)
            measurement = measure_rate(client, name, n_rows, seconds, period)
        click.echo(f"{name:<10}{measurement}")
        has_failed |= not measurement.meets_target
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
