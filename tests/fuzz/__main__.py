"""Fuzz one parser: ``python -m tests.fuzz NAME --seconds 600 --seed 0``.

It goes on past a fault, and keeps the shortest input for each place that failed. If the process
dies, the input is the file that it left in the folder which it names at the start. Ctrl-C
ends the run early, with its summary.
"""

import faulthandler
import importlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import click
import hypothesis

from tests.fuzz.inputs import TARGETS, quietly

HANG_SECONDS = 120


class Run:
    def __init__(self, target, folder):
        self.target, self.folder = target, folder
        self.outcomes, self.faults, self.slowest = Counter(), {}, 0.0

    def attempt(self, case):
        # No signal handler can run inside a kernel, but this watchdog can.
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        start = time.process_time()
        try:
            self.outcomes[self.target.check(case, self.folder)] += 1
        except Exception as error:
            self.outcomes["failed"] += 1
            self.keep(case, error)
        self.slowest = max(self.slowest, time.process_time() - start)
        faulthandler.cancel_dump_traceback_later()

    def keep(self, case, error):
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        kind = f"{type(error).__name__} at {last.filename}:{last.lineno}"
        found = f"{kind}\n  {str(error)!r:.300}\n  {case!r}"
        if kind not in self.faults:
            print(found, flush=True)
        self.faults[kind] = min(found, self.faults.get(kind, found), key=len)


@click.command()
@click.argument("name", type=click.Choice(TARGETS))
@click.option("--seconds", default=600.0, help="Processor time to spend.")
@click.option("--seed", default=0)
def main(name, seconds, seed):
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    os.environ.setdefault("NUMBA_CACHE_DIR", os.path.join(sys.prefix, "kernels"))
    faulthandler.enable()
    target = importlib.import_module(f"tests.fuzz.{name}")
    run = Run(target, Path(tempfile.mkdtemp(prefix="fuzz-")))
    print(f"Fuzzing {name} in {run.folder}", flush=True)
    start, stops = time.process_time(), []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: stops.append(number))
    for batch in itertools.count():

        @hypothesis.seed(f"{seed} {batch}")
        @hypothesis.settings(
            max_examples=500,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(target.CASES)
        def attempt(case):
            if time.process_time() - start < seconds and not stops:
                run.attempt(case)

        with quietly():
            attempt()
        if (spent := time.process_time() - start) >= seconds or stops:
            break
    shutil.rmtree(run.folder)
    print(
        f"{name}, seed {seed}: {run.outcomes.total():,} inputs in {spent:.0f} s, the slowest in "
        f"{run.slowest:.1f} s: {dict(run.outcomes)}",
        *run.faults.values(),
        sep="\n",
    )
    sys.exit(bool(run.faults))


if __name__ == "__main__":
    main()
