"""Run benchmarks, and print their results as rows of a Markdown table."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click

from pipelines.benchmarks import (
    accuracy,
    collectives,
    graphs,
    hashing,
    overheads,
    projection,
    ratings,
    sgd,
    solvers,
    survival,
    tree_quality,
    trees,
    words,
)
from pipelines.benchmarks.harness import Setup, print_results

BENCHMARKS = {
    function.__name__: function
    for function in (
        sgd.spark,
        sgd.full_size,
        sgd.time_to_loss,
        sgd.width,
        sgd.long_run,
        sgd.larger_than_memory,
        collectives.sum_latency,
        overheads.report,
        overheads.reading,
        overheads.one_row,
        overheads.command_line,
        accuracy.optima,
        accuracy.logistic,
        accuracy.raw_files,
        solvers.liblinear,
        solvers.many_shards,
        solvers.full_size_gap,
        solvers.dense,
        hashing.hashing,
        trees.lightgbm_dask,
        trees.spark_trees,
        trees.lightgbm_plain,
        trees.trees_on_disk,
        trees.click_pipeline,
        trees.many_trees,
        trees.tree_prediction,
        tree_quality.tree_losses,
        tree_quality.unique_ids,
        words.skipgram_and_glove,
        words.cbow,
        words.every_core,
        words.long_corpus,
        projection.projection,
        ratings.als,
        ratings.spark_als,
        ratings.many_ratings,
        ratings.many_iterations,
        ratings.citeulike,
        ratings.spark_ratings,
        graphs.spark_graphx,
        graphs.large_web,
        graphs.many_rounds,
        graphs.graph_regression,
        survival.random_kills,
        survival.periodic_kills,
        survival.minute_fits,
        survival.hundred_fits,
        survival.four_times_memory,
        survival.network_bytes,
        survival.delayed_links,
    )
}


@click.command(epilog="\b\n" + "\n".join(f"{n:<20}{f.__doc__}" for n, f in BENCHMARKS.items()))
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option(
    "--datasets",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of the public data sets. Without it, the samples in data/ stand in.",
)
@click.option("--scale", default=1.0, help="Shrink the workloads, for a trial run.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Runs to take the median of.")
def main(names: tuple[str, ...], datasets: Path | None, scale: float, repeats: int) -> None:
    """Run the named benchmarks, or all. Leave the machine idle meanwhile."""
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(Path(scratch), datasets, scale, repeats)
        print_results(
            (row for name in names or BENCHMARKS for row in BENCHMARKS[name](setup)), scale
        )
