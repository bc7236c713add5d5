"""Faults, checkpoints, leaks, scarce memory and the network, for every family."""

from __future__ import annotations

import gc
import itertools
import json
import logging
import random
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dasktrain.runtime.leaks import find_leaks, list_held
from pipelines.benchmarks.harness import Result, Setup, resident_bytes
from pipelines.survival.families import FAMILIES, Family
from pipelines.survival.faults import StoppedError, Trial, patient_cluster
from pipelines.survival.hosts import make_hosts
from pipelines.survival.rate import FIT_SECONDS, KILL_PERIOD_SECONDS, measure_rate


def _families(setup: Setup) -> list[tuple[str, Family]]:
    """A trial run takes just the first."""
    return list(FAMILIES.items())[: setup.scaled(len(FAMILIES))]


def random_kills(setup: Setup) -> Iterator[Result]:
    """A worker killed at a random moment, 20 times for each family."""
    n_runs = setup.scaled(20)
    with patient_cluster() as client:
        for name, family in _families(setup):
            trial, n_same, n_restarted = Trial(client, name, setup.scaled(family.n_rows)), 0, 0
            for seed in range(n_runs):
                with suppress(AssertionError, RuntimeError, TimeoutError):
                    n_restarted += bool(trial.run("worker_killed", seed).report.n_recoveries)
                    n_same += 1
            yield Result(
                f"{name}: a worker killed at a random moment",
                f"{n_same} of {n_runs} gave the undisturbed model; {n_restarted} went back to a "
                "snapshot",
                "all",
                n_same == n_runs,
            )


def periodic_kills(setup: Setup) -> Iterator[Result]:
    """One of two workers killed every 12 s, for each family."""
    for name, family in _families(setup):
        with patient_cluster() as client:
            n_rows, fit_seconds = setup.scaled(family.n_rows), setup.scale * FIT_SECONDS
            measurement = measure_rate(client, name, n_rows, fit_seconds)
        yield Result(
            f"{name}: one of two workers killed every {KILL_PERIOD_SECONDS:g} s",
            str(measurement),
            "half; the same model",
            measurement.meets_target,
        )


class _Saves(logging.Handler):
    """When each checkpoint was whole."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = [time.time()]

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Saved a checkpoint"):
            self.moments.append(record.created)


def minute_fits(setup: Setup) -> Iterator[Result]:
    """A fit of about a minute: with checkpoints, and with a worker killed."""
    logger = logging.getLogger("dasktrain")
    logger.setLevel(logging.INFO)
    with patient_cluster() as client:
        for name, family in _families(setup):
            trial = Trial(client, name, 1000, 2)
            trial.n_rows, trial.n_rounds = setup.scaled(20 * family.n_rows), 4
            pace = trial.fit().report.rounds["seconds"][1:].median()
            trial.n_rounds = max(4, round(setup.scale * 55 / pace))
            logger.addHandler(saves := _Saves())
            whole = trial.fit(checkpoint_dir=setup.scratch / name)
            logger.removeHandler(saves)
            moments, saving = [*saves.moments, time.time()], whole.report.checkpoint_seconds
            calm, exposed = moments[-1] - moments[0] - saving, np.diff(moments).max()
            yield Result(
                f"{name}: `checkpoint_dir`, at the default interval",
                f"{saving:.2f} s of {calm + saving:.0f} s: {saving / (calm + saving):.1%}; at most "
                f"{exposed:.0f} s unsaved",
                "under 5%; a minute",
                bool(saving < 0.05 * (calm + saving) and exposed <= 60),
            )
            # A late kill costs the most.
            moment, start = 0.63 * calm, time.time()
            found = trial.struck(trial.find_victims(), moment, moment)
            took, same = time.time() - start, family.agrees(found, whole)
            trial.wait_for_workers()
            yield Result(
                f"{name}: a worker killed {moment:.0f} s in",
                f"{took:.0f} s; undisturbed {calm:.0f} s: {took / calm:.2f} times; "
                f"{'the same' if same else 'a DIFFERENT'} model",
                "at most 2 times",
                same and took <= 2 * calm,
            )


def _fail() -> None:
    raise StoppedError


def hundred_fits(setup: Setup) -> Iterator[Result]:
    """100 fits of all families on one cluster, some failing or interrupted."""
    rng, memory, n_ended = random.Random(0), [], 0
    endings = [None, None, _fail, lambda: signal.raise_signal(signal.SIGINT)]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with patient_cluster(memory_limit="1GB") as client:
        before, workers = list_held(client), set(client.nthreads())
        n_fits, n_on_disk = max(4, setup.scaled(100)), 0
        for i, (name, family) in zip(range(n_fits), itertools.cycle(_families(setup))):
            ending, last = rng.choice(endings), rng.randrange(1, 4)

            def callback(record: Any, ending: Any = ending, last: int = last) -> None:
                if ending and record.round == last:
                    ending()

            # A few are too large for memory, so that they write scratch files.
            large = name == "sgd" and i % 2 == 0
            n_rows = max(500, setup.scaled(family.n_rows * (20 if large else 1)))
            try:
                family.train(n_rows, 4, callback=callback)
            except (StoppedError, KeyboardInterrupt):
                n_ended += 1
            n_on_disk += large
            gc.collect()
            memory.append(resident_bytes() / 1e9)
        left, n_lost = find_leaks(client, before), len(workers - set(client.nthreads()))
    signal.signal(signal.SIGINT, handler)
    quarters = [float(np.median(part)) for part in np.array_split(memory, 4)]
    yield Result(
        f"{n_fits} fits of all families, {n_ended} of them failing or interrupted",
        f"{len(left)} keys or folders left, where {n_on_disk} fits used the disk; "
        f"{', '.join(f'{each:.2f}' for each in quarters)} GB by quarter; {n_lost} restarts",
        "none left; memory stops growing",
        not left and not n_lost and quarters[3] <= 1.025 * quarters[2],
    )


def four_times_memory(setup: Setup) -> Iterator[Result]:
    """Lazy input of 8 GB on two workers of 1 GB."""
    for name, family in _families(setup):
        with patient_cluster(memory_limit="1GB") as client:
            workers, n_rows = set(client.nthreads()), setup.scaled(8 * 10**9) // family.row_bytes
            report = family.train(n_rows, 1 if name in ("word2vec", "glove") else 2).report
            n_lost = len(workers - set(client.nthreads()))
        unit = "token" if report.tokens_per_second else report.unit
        yield Result(
            f"{name}: {n_rows / 1e6:,.0f}M lazy {unit}s, 8 GB, on two workers of 1 GB",
            f"{n_lost} restarts; {report.spilled_bytes / 1e9:.1f} GB on disk",
            "no restart",
            not n_lost,
        )


def network_bytes(setup: Setup) -> Iterator[Result]:
    """The report's bytes, beside those that four test hosts' links sent. It needs root."""
    work = [(name, setup.scaled(3 * each.n_rows), 8, False) for name, each in _families(setup)]
    (root := setup.scratch / "hosts").mkdir()
    with make_hosts(root, "client", "scheduler", "a", "b") as hosts:
        hosts.start_scheduler()
        hosts.start_worker("a")
        hosts.start_worker("b")
        where = [hosts.scheduler, json.dumps(work), *hosts.counter_files()]
        done = hosts.run("client", "-m", "pipelines.survival.traffic", *where)
        if done.returncode:
            raise RuntimeError(done.stderr)
    for (name, *_), (reported, counted) in zip(work, json.loads(done.stdout), strict=True):
        yield Result(
            f"{name}: bytes between hosts",
            f"{reported / 1e6:.1f} MB; the links sent {counted / 1e6:.1f} MB: "
            f"{reported / counted - 1:+.0%}",
            "within 20%",
            abs(reported / counted - 1) <= 0.2,
        )


def _fit_on_hosts(setup: Setup, delay_seconds: float, work: list[Any]) -> list[dict[str, Any]]:
    workers = ["a", "b", "c", "d"]
    (root := setup.scratch / f"hosts-{delay_seconds}").mkdir()
    with make_hosts(root, "client", "scheduler", *workers, delay_seconds=delay_seconds) as hosts:
        hosts.start_scheduler()
        for name in workers:
            hosts.start_worker(name)
        arguments = [hosts.scheduler, len(workers), json.dumps(work)]
        done = hosts.run("client", "-m", "pipelines.survival.latency", *arguments)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def delayed_links(setup: Setup) -> Iterator[Result]:
    """Four workers on their own hosts, with each packet delayed by 1 ms. It needs root."""
    work = [(name, setup.scaled(family.n_rows), 8) for name, family in _families(setup)]
    runs = [_fit_on_hosts(setup, delay_seconds, work) for delay_seconds in (1e-3, 0.0)]
    for (name, *_), delayed, undelayed in zip(work, *runs, strict=True):
        is_same = delayed["is_same"] and undelayed["is_same"]
        yield Result(
            f"{name}: a round on links delayed by 1 ms",
            f"{delayed['round_seconds'] * 1e3:.0f} ms; undelayed "
            f"{undelayed['round_seconds'] * 1e3:.0f} ms; "
            f"{'the same' if is_same else 'a DIFFERENT'} model as on threads",
            "the same model",
            is_same,
        )
