"""From an edge list to a Parquet table of each vertex's PageRank, highest first.

DATA is files, globs, folders or URLs of edges: SNAP's text, CSV, Parquet or JSON Lines.
"""

from __future__ import annotations

import shutil
from typing import Any

import click
import pyarrow as pa
import pyarrow.parquet as pq

import dasktrain as dt
from pipelines.job import HIGHER, INPUT, Job, Number, log, script

OUTPUTS = ["ranks.parquet", "report.html"]


def rank(job: Job) -> dict[str, Any]:
    """Write the outputs among the finished stages, and return the scores."""
    settings = job.settings
    how = {name: getattr(settings, name) for name in ("source", "target", "text_ids")}
    how["weight"] = settings.weight if settings.weighted else False
    with job.cluster(), dt.read_edges(settings.data, settings.directed, **how) as graph:
        log.info(f"{graph.n_vertices:,} vertices and {graph.n_edges:,} edges.")
        limits = settings.damping, settings.max_iter, settings.tol
        ranks = dt.pagerank(graph, *limits, checkpoint_dir=job.checkpoint_dir)
        with job.undisturbed():
            ranks = ranks.sort_values(ascending=False, kind="stable")
            with (job.state.stages / "ranks.parquet").writing() as file:
                pq.write_table(pa.table({"vertex": ranks.index, "rank": ranks.to_numpy()}), file)
            graph.report_.to_html((job.state.stages / "report.html").url)
    rounds = graph.report_.rounds
    return {
        "vertices": int(graph.n_vertices),
        "edges": int(graph.n_edges),
        "rounds": graph.report_.resumed_from + len(rounds),
        "last_change": float(rounds["loss"].iloc[-1]) if len(rounds) else None,
    }


@script("out/ranks", OUTPUTS)
@click.argument("data", nargs=-1, required=True, type=INPUT)
@click.option("--directed/--undirected", default=True)
@click.option("--source", metavar="COLUMN", help="If the table does not show it.")
@click.option("--target", metavar="COLUMN", help="The same, for the edges' other ends.")
@click.option("--weight", metavar="COLUMN", help="The same, for the weights.")
@click.option("--weighted/--unweighted", default=True, help="Use the weights, if there are any.")
@click.option("--text-ids/--no-text-ids", help="Read every id as a string.")
@click.option("--damping", default=0.85, type=Number(0, 1), help="The chance of following an edge.")
@click.option("--tol", default=1e-8, type=Number(0), help="When to stop. 0 runs every round.")
@click.option("--max-iter", default=1000, type=click.IntRange(1), help="The most rounds.")
def main(job: Job) -> dict[str, Any]:
    scores = job.once("rank", lambda: rank(job))
    # Ranks have no held-out score. What makes them worse is an edge list cut short.
    job.guard(scores, {"edges": HIGHER}, alike=["directed"])
    with job.stage("save"):
        for name in OUTPUTS:
            with (job.state.stages / name).reading() as source, job.open(name) as target:
                shutil.copyfileobj(source, target)
    return scores


if __name__ == "__main__":
    main()
