"""The speedup of each fit from 2 to 16 single-threaded workers, and from 2 to 16 threads."""

from __future__ import annotations

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, TextIO

import click
from dask.system import CPU_COUNT

from pipelines.benchmarks.scaling_fits import WORKLOADS, write_corpus

EXECUTORS = ("workers", "threads")


def run_subprocess(request: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Return the request with its measurements, or with an ``error``."""
    command = [sys.executable, "-m", "pipelines.benchmarks.scaling_run", json.dumps(request)]
    try:
        # A timeout kills the subprocess, and Dask's workers exit when their parent does.
        process = subprocess.run(
            command, stdout=subprocess.PIPE, timeout=timeout, cwd=Path(__file__).parents[2]
        )
    except subprocess.TimeoutExpired:
        return {**request, "error": f"timeout after {timeout:g} s"}
    if process.returncode:
        return {**request, "error": f"exit status {process.returncode}"}
    return {**request, **json.loads(process.stdout.splitlines()[-1])}


def select_median(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the first failed run, if any, or the run with the median time."""
    if failures := [record for record in records if "error" in record]:
        return failures[0]
    return sorted(records, key=lambda record: record["seconds"])[len(records) // 2]


def format_row(baseline: dict[str, Any], parallel: dict[str, Any]) -> str:
    workload, records = WORKLOADS[baseline["fit"]], (baseline, parallel)
    method = "projected" if baseline["projected"] else "measured"
    if baseline["scale"] != 1:
        method += f", at scale {baseline['scale']:g}"
    if workload.make_data is write_corpus and (baseline["scale"] != 1 or not baseline["datasets"]):
        method += ", on the WordNet sample"
    times = [record.get("error") or f"{record['seconds']:.1f} s" for record in records]
    speedup = client = traffic = quality = ""
    if not any("error" in record for record in records):
        speedup = f"{baseline['seconds'] / parallel['seconds']:.1f}"
        quality = f"{baseline['quality']:.5g}; {parallel['quality']:.5g}"
        if baseline["projected"]:
            client = "; ".join(f"{record['client_seconds']:.1f}" for record in records)
        if all(record["round_bytes"] for record in records):
            traffic = "; ".join(f"{record['round_bytes'] / 1e6:.1f}" for record in records)
    cells = [workload.description, baseline["executor"], *times, speedup]
    return f"| {' | '.join([*cells, client, traffic, quality, method])} |"


@click.command(epilog="\b\n" + "\n".join(f"{n:<10}{w.description}" for n, w in WORKLOADS.items()))
@click.argument("fits", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[FIT]...")
@click.option(
    "--executor",
    "executors",
    multiple=True,
    default=EXECUTORS,
    type=click.Choice(EXECUTORS),
    help="Run on this executor only.",
)
@click.option(
    "--parallelism",
    default=(2, 16),
    type=(click.IntRange(1), click.IntRange(1)),
    show_default=True,
    help="The two worker or thread counts to compare.",
)
@click.option(
    "--datasets",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="The directory of the public data sets. Without it, the text is the WordNet sample.",
)
@click.option("--scale", default=1.0, help="Multiply the data sizes by this, for a trial run.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Runs to take the median of.")
@click.option("--timeout", default=1800.0, help="Seconds for one run, its setup included.")
@click.option("--output", type=click.File("a"), help="Append each run to this JSON Lines file.")
def main(
    fits: tuple[str, ...],
    executors: tuple[str, ...],
    parallelism: tuple[int, int],
    datasets: str | None,
    scale: float,
    repeats: int,
    timeout: float,
    output: TextIO | None,
) -> None:
    """Time the named fits, or all, each run in its own process. Leave the machine idle meanwhile.

    With fewer cores than workers, times are projected from CPU time, and threads are skipped.
    """
    projected, has_failed = max(parallelism) > CPU_COUNT, False
    if projected and "threads" in executors:
        executors = tuple(executor for executor in executors if executor != "threads")
        click.echo(f"Skipping {max(parallelism)} threads: there are {CPU_COUNT} cores.", err=True)
    click.echo(
        f"| Fit | Executor | {parallelism[0]} | {parallelism[1]} | Speedup "
        "| Client and scheduler, CPU s | Busiest worker, MB a round | Quality | Method |"
    )
    click.echo("|---|---|---:|---:|---:|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        common = {"scratch": scratch, "datasets": datasets, "scale": scale, "projected": projected}
        for executor, fit in itertools.product(executors, fits or WORKLOADS):
            runs: tuple[list[dict[str, Any]], ...] = ([], [])
            # The two counts alternate, so that a drift in the machine's speed affects both.
            for _, index in itertools.product(range(repeats), range(2)):
                request = {"fit": fit, "executor": executor, "parallelism": parallelism[index]}
                runs[index].append(record := run_subprocess(request | common, timeout))
                has_failed |= "error" in record
                if output is not None:
                    click.echo(json.dumps(record), output)
            click.echo(format_row(*map(select_median, runs)))
    if has_failed:
        raise click.ClickException("Some runs failed; see the table.")


if __name__ == "__main__":
    main()
