"""Where a command runs, and the files that it writes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import click
from dask.utils import parse_bytes
from sklearn.pipeline import Pipeline

import dasktrain as dt
from dasktrain.atomic import atomic_file, require_writable
from dasktrain.cli import sources
from dasktrain.cli.output import describe_roles
from dasktrain.cli.sources import Rows, Source
from dasktrain.io.files import find_files
from dasktrain.urls import redact_url

_REPORT_FORMATS = (".html", ".json", ".png")
_SMALLEST_WORKER = "500MB"  # the libraries alone take over half of this


@dataclass(frozen=True)
class Fit:
    """The options of ``fit`` that say where it runs and what it writes."""

    model: str
    report: str | None
    quiet: bool
    validation: str | None
    scheduler: str | None
    workers: int | None
    memory_limit: str | None

    @classmethod
    def take(cls, options: dict[str, Any]) -> Fit:
        job = cls(**{field.name: options.pop(field.name) for field in fields(cls)})
        require_report_format(job.report)
        return job

    def make(self, estimator: str, options: dict[str, Any]) -> Any:
        params = {name: value for name, value in options.items() if value is not None}
        made = getattr(dt, estimator)(**params, verbose=False if self.quiet else None)
        made._check_params()
        return made

    def running(self, source: Source, *outputs: str | None) -> AbstractContextManager[None]:
        inputs = [*source.data, *filter(None, [self.validation])]
        check_outputs([self.model, self.report, *outputs], inputs)
        return running_on(self.scheduler, self.workers, self.memory_limit)

    def train(self, estimator: Any, source: Source, rows: Rows) -> None:
        more = {}
        if self.validation is not None:
            held = sources.for_validation(replace(source, data=[self.validation], id=None), rows)
            more["validation"] = held.X, held.y
        estimator.fit(rows.X, rows.y, rows.weight, **more)

    def finish(self, trained: Any, rows: Rows, remark: str = "") -> None:
        dt.save(Pipeline([*rows.steps, ("model", trained)]) if rows.steps else trained, self.model)
        if self.report is not None:
            write_report(trained.report_, self.report)
        if not self.quiet:
            taken = describe_roles(rows.reading["roles"] if rows.reading else {}) + remark
            saved = f"Saved {redact_url(self.model)}"
            click.echo(f"{taken}\n" * bool(taken) + f"{trained.report_}\n\n{saved}")


@contextmanager
def running_on(
    scheduler: str | None, workers: int | None, memory_limit: str | None
) -> Iterator[None]:
    if scheduler is not None and workers is not None:
        raise click.UsageError("Give --scheduler or --workers, not both.")
    if memory_limit is not None and workers is None:
        raise click.UsageError("--memory-limit needs --workers.")
    if memory_limit is not None and parse_bytes(memory_limit) < parse_bytes(_SMALLEST_WORKER):
        raise click.UsageError(
            f"--memory-limit is {memory_limit}, and a worker needs {_SMALLEST_WORKER} or more."
        )
    if scheduler is None and workers is None:
        yield
        return
    from dasktrain.runtime.connecting import connect

    local = {"n_workers": workers, "threads_per_worker": 1, "memory_limit": memory_limit or "auto"}
    with connect(scheduler, **local):
        yield


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy another file."""
    taken = {os.path.realpath(file.path) for file in find_files(inputs, for_workers=False)}
    for path in filter(None, outputs):
        if (real := os.path.realpath(os.path.expanduser(path))) in taken:
            raise ValueError(
                f"{path} is another of this command's files, and would be overwritten."
            )
        taken.add(real)
        require_writable(path)


def require_report_format(path: str | None) -> None:
    if path is not None and not path.lower().endswith(_REPORT_FORMATS):
        raise click.UsageError(f"--report must end in {', '.join(_REPORT_FORMATS)}.")


def write_report(report: dt.Report, path: str) -> None:
    if path.lower().endswith(".png"):
        with atomic_file(path) as file:
            report.plot().savefig(file, format="png")
    else:
        (report.to_json if path.lower().endswith(".json") else report.to_html)(path)


def print_scores(scores: dict[str, float], as_json: bool) -> None:
    width = max(10, *(len(name) + 2 for name in scores))
    lines = (f"{name:<{width}}{round(value, 6)}" for name, value in scores.items())
    click.echo(json.dumps(scores) if as_json else "\n".join(lines))
