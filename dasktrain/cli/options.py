"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
COUNT = click.IntRange(min=1)


def _options(*decorators: _Decorator) -> _Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def columns(*names: str, help: str) -> _Decorator:
    return click.option(*names, metavar="COLUMNS", multiple=True, help=help)


def make_id_option(help: str) -> _Decorator:
    """Return ``--id``, whose repeats are joined with commas."""
    return click.option(
        "--id",
        metavar="COLUMNS",
        multiple=True,
        callback=lambda _, __, names: ",".join(names) or None,
        help=help,
    )


OUTPUT = click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="Write here, as the suffix says: .parquet, .tsv, .jsonl, .csv.gz... By default CSV.",
)
LABEL = _options(
    click.option("--label", metavar="COLUMN", help="A table's target. With no header: 0, 1..."),
    click.option("--weight", metavar="COLUMN", help="A table's column of row weights."),
)
PATHS = click.argument("data", nargs=-1, required=True)
CLUSTER = _options(
    click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, not on threads."
    ),
    click.option("--workers", type=COUNT, help="Run on a new LocalCluster of this many workers."),
    click.option("--memory-limit", metavar="SIZE", help="For each of --workers, as in 4GB."),
)
_LAYOUT = _options(
    click.option(
        "--sep",
        callback=lambda _, __, sep: "\t" if sep in ("\\t", "tab") else sep,
        help="A table's separator, if the first rows do not show it.",
    ),
    click.option("--header/--no-header", default=None, help="Whether a row names the columns."),
    click.option("--skip-rows", type=click.IntRange(min=0), help="Lines to skip first."),
    click.option("--decimal", metavar="MARK", help="The decimal mark: . or ,"),
    click.option("--encoding", help="The text's encoding, if it is not UTF-8."),
)
READING = _options(
    click.option(
        "--format",
        type=click.Choice(["svmlight", "csv", "tsv", "jsonl", "parquet", "criteo"]),
        help="By default the data shows it.",
    ),
    click.option("--zero-based/--one-based", default=None, help="A LIBSVM file's first index."),
    _LAYOUT,
    click.option("--na-values", multiple=True, help="A cell that means missing; may be repeated."),
    click.option("--thousands", metavar="MARK", help="The mark that groups digits."),
    click.option("--escaped-quotes", is_flag=True, default=None, help='Quotes are written \\".'),
)
DATA = _options(PATHS, READING, CLUSTER)
IDS = _options(
    click.option("--user", metavar="COLUMN", help="For ratings, if the table does not show it."),
    click.option("--item", metavar="COLUMN", help="The same, for the items' ids."),
)
EXCLUDE = click.option(
    "--exclude", metavar="DATA", multiple=True, help="Pairs not to recommend; may be repeated."
)
REPORTING = _options(
    click.option(
        "--report", metavar="FILE", help="Also write the report, as .html, .json or .png."
    ),
    click.option("--quiet", is_flag=True, help="Print no progress and no report."),
)
OUTPUTS = _options(
    click.option("--model", required=True, metavar="FILE", help="Where to save the model."),
    REPORTING,
)
ROUNDS = _options(
    click.option("--n-shards", type=COUNT, help="By default, one for each thread."),
    click.option("--aggregation-depth", type=COUNT, help="The levels of the reduction tree."),
    click.option("--checkpoint-dir", metavar="DIR", help="Keep progress here, and resume from it."),
)
DEVICE = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    help="By default auto, or what Dask's configuration says.",
)
RUN = _options(
    ROUNDS,
    DEVICE,
    click.option("--random-state", "--seed", type=int, help="Makes a fit repeatable."),
)
DATE_ORDER = click.option(
    "--dayfirst/--monthfirst",
    default=None,
    help="The order in dates such as 01/02/2024, if the table does not show it.",
)
FIT = _options(
    OUTPUTS,
    LABEL,
    make_id_option("A table's ids, which are not features."),
    columns("--ignore", help="Columns that are not features, with commas between."),
    columns("--categorical", help="Categories, even if they are written as numbers."),
    DATE_ORDER,
    DATA,
    click.option(
        "--validation", metavar="DATA", help="Stop when the loss on these rows stops falling."
    ),
    RUN,
)
WORDS = _options(
    PATHS,
    OUTPUTS,
    click.option("--vectors", metavar="FILE", help="Also write word2vec's format; binary if .bin."),
    click.option("--text", metavar="COLUMN", help="DATA is a table, with the text in this column."),
    click.option("--no-punctuation", is_flag=True, help="Split at punctuation, and drop it."),
    click.option("--token-pattern", metavar="REGEX", help="Or say what a word is."),
    click.option("--lowercase", is_flag=True, default=None, help="Make every word lower case."),
    click.option("--min-count", type=int, help="Drop rarer words; by default 5."),
    click.option("--max-vocab-size", type=COUNT, help="Keep just the most frequent words."),
    click.option("--vector-size", type=COUNT, help="By default 100."),
    click.option("--window", type=COUNT, help="How far a word's neighbours reach on each side."),
    click.option("--epochs", type=COUNT, help="Passes over the data."),
    click.option("--learning-rate", type=float, help="The size of the first steps."),
    CLUSTER,
    RUN,
)
LINEAR = _options(
    columns("--counts", help="Numbers to round on a log scale, and use as categories."),
    columns("--text", help="Columns to split into words. By default, those with several."),
    columns("--cross", "crosses", help="Make a category of each combination; may be repeated."),
    click.option("--ngrams", type=click.IntRange(1, 10), help="Use runs of up to so many words."),
    click.option("--tfidf", is_flag=True, default=None, help="Weigh the features by TF-IDF."),
    click.option("--n-features", type=COUNT, help="The columns; for a table, by default 2**20."),
    click.option("--fit-intercept/--no-intercept", default=None, help="By default there is one."),
    click.option("--l1-ratio", type=float, help="0 is an L2 penalty, 1 is L1."),
    click.option("--tol", type=float, help="When to stop; 0 runs every round."),
)
HOLDOUT = _options(
    click.option("--early-stopping", is_flag=True, default=None, help="Validate on held-out rows."),
    click.option(
        "--validation-fraction", type=float, help="The share that --early-stopping holds out."
    ),
)
CLASS_WEIGHT = click.option(
    "--class-weight",
    type=click.Choice(["balanced"]),
    help="Give every class the same total weight.",
)
BATCH = _options(
    click.option("--max-iter", type=COUNT, help="The most iterations."),
    click.option("--standardize", is_flag=True, default=None, help="Penalise as if standardised."),
    click.option(
        "--solver",
        type=click.Choice(["auto", "lbfgs", "owlqn", "newton", "admm", "dual"]),
        help="By default one that suits the data.",
    ),
)
STRENGTH = click.option("--C", "-C", "C", type=float, help="The inverse of the penalty's strength.")
GRAPH = _options(
    click.argument("edges", nargs=-1, required=True),
    click.option("--undirected", is_flag=True, help="Each edge goes both ways."),
    click.option("--vertices", metavar="FILE", help="More ids, of vertices that may have no edge."),
    click.option(
        "--vertices-header/--no-vertices-header",
        default=None,
        help="Whether that file has a header.",
    ),
    click.option(
        "--source", metavar="COLUMN", help="If the file does not show it. From 0, or a name."
    ),
    click.option("--target", metavar="COLUMN", help="The same, for the edges' other end."),
    _LAYOUT,
    click.option("--text-ids", is_flag=True, default=None, help="Read every id as text."),
    click.option("--comments", metavar="MARKS", help="What starts a comment; by default # or %."),
    OUTPUT,
    REPORTING,
    CLUSTER,
    ROUNDS,
)
WEIGHTS = _options(
    click.option("--weight", metavar="COLUMN", help="The weights, if the file does not show them."),
    click.option("--unweighted", is_flag=True, help="Take no column for weights."),
)
