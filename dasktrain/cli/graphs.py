"""What ``dasktrain graph`` does."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import click
import dask.dataframe as dd

import dasktrain as dt
from dasktrain.cli.running import (
    check_outputs,
    require_report_format,
    running_on,
    write_report,
)
from dasktrain.cli.writers import write_frame

_READING = (
    "vertices",
    "source",
    "target",
    "weight",
    "sep",
    "header",
    "vertices_header",
    "skip_rows",
    "decimal",
    "encoding",
    "comments",
    "text_ids",
    "n_shards",
)
_AS_OPTIONS = {
    "Pass header": "Pass --header or --no-header",
    "Pass vertices_header": "Pass --vertices-header or --no-vertices-header",
    "pass skip_rows": "pass --skip-rows",
    "pass its encoding": "pass --encoding",
    "Pass decimal": "Pass --decimal",
    "Pass sep": "Pass --sep",
    "pass comments=''": "pass --comments ''",
    "text_ids=True": "--text-ids",
    "column as weight": "column as --weight",
    "weighted=False": "--unweighted",
    "weight=False": "--unweighted",
}
_PART_ROWS = 500_000


def run(
    algorithm: str,
    *,
    edges: Sequence[str],
    undirected: bool,
    unweighted: bool,
    output: str | None,
    report: str | None,
    quiet: bool,
    top: int | None = None,
    **options: Any,
) -> None:
    if unweighted and options.get("weight") is not None:
        raise click.UsageError("Give --weight or --unweighted, not both.")
    require_report_format(report)
    check_outputs([output, report], [*edges, *filter(None, [options["vertices"]])])
    cluster = [options.pop(name) for name in ("scheduler", "workers", "memory_limit")]
    if unweighted:
        options["weight"] = False
    given = {name: value for name, value in options.items() if value not in (None, ())}
    reading = {name: given.pop(name) for name in _READING if name in given}
    try:
        with running_on(*cluster), dt.read_edges(edges, not undirected, **reading) as graph:
            if start := given.pop("start", None):
                # Text finds the vertex that is written so, whatever the ids' type.
                given["source" if algorithm == "shortest_paths" else "personalization"] = list(
                    start
                )
            result = getattr(dt, algorithm)(graph, verbose=False if quiet else None, **given)
            described = repr(graph)[1:-1]
    except ValueError as error:
        pattern = "|".join(map(re.escape, _AS_OPTIONS))
        raise ValueError(
            re.sub(pattern, lambda found: _AS_OPTIONS[found[0]], str(error))
        ) from error
    result = result if top is None else result.nlargest(top)
    write_frame(output, dd.from_pandas(result.reset_index(), chunksize=_PART_ROWS))
    if report is not None:
        write_report(graph.report_, report)
    if not quiet:
        click.echo(f"{described}\n{graph.report_}", err=True)
