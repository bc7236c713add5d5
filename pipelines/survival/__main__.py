"""Run fits under faults, and say which did not end in the undisturbed model."""

from __future__ import annotations

import sys
import time
import traceback

import click

from pipelines.survival.families import FAMILIES
from pipelines.survival.faults import FAULTS, Trial, patient_cluster


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--family", "families", multiple=True, type=click.Choice(list(FAMILIES)))
@click.option("--fault", "faults", multiple=True, type=click.Choice(list(FAULTS)))
@click.option("--runs", default=1, help="Runs of each family under each fault.")
@click.option("--seed", default=0, help="The first run's. Each further run adds 1.")
@click.option("--scale", default=1.0, help="Multiplies the rows.")
def main(families: list[str], faults: list[str], runs: int, seed: int, scale: float) -> None:
    n_passed = n_failed = 0
    with patient_cluster() as client:
        for name in families or FAMILIES:
            trial = Trial(client, name, round(scale * FAMILIES[name].n_rows))
            for fault in faults or FAULTS:
                for number in range(seed, seed + runs):
                    start = time.perf_counter()
                    try:
                        outcome = f"ok, {trial.run(fault, number).report.n_recoveries} recoveries"
                        n_passed += 1
                    except Exception:
                        outcome, n_failed = f"FAILED\n{traceback.format_exc()}", n_failed + 1
                    took = time.perf_counter() - start
                    click.echo(f"{name:<10}{fault:<31}seed {number:<4}{took:5.1f} s  {outcome}")
    click.echo(f"{n_passed} passed, {n_failed} failed")
    sys.exit(bool(n_failed))


if __name__ == "__main__":
    main()
