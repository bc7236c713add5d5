"""The command line's grammar. It imports nothing heavy, so that ``--help`` is quick."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from dasktrain import __version__
from dasktrain.cli import options as shared
from dasktrain.errors import ClusterError
from dasktrain.urls import redact_errors, redact_text


@click.group(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    }
)
@click.version_option(__version__, prog_name="dasktrain")
def cli() -> None:
    """Train large sparse models on Dask.

    DATA is LIBSVM text, a table (CSV, TSV, JSON Lines, Parquet) or running text: files, globs,
    folders or URLs, plain or compressed.
    """


@cli.group()
def fit() -> None:
    """Train a model and save it. Options that are left out take the estimator's defaults."""


@fit.command()
@shared.FIT
@shared.LINEAR
@shared.BATCH
@shared.STRENGTH
@shared.CLASS_WEIGHT
def logistic(**options: Any) -> None:
    """Logistic regression, solved to its optimum."""
    _commands().fit("LogisticRegression", **options)


@fit.command()
@shared.FIT
@shared.LINEAR
@shared.BATCH
@shared.STRENGTH
@shared.CLASS_WEIGHT
@click.option("--loss", type=click.Choice(["squared_hinge", "hinge"]), help="By default the first.")
def svm(**options: Any) -> None:
    """A linear support vector machine."""
    _commands().fit("LinearSVC", **options)


@fit.command()
@shared.FIT
@shared.LINEAR
@shared.BATCH
@click.option(
    "--loss", type=click.Choice(["squared_error", "poisson"]), help="By default the first."
)
@click.option("--alpha", type=float, help="The penalty's strength.")
def linear(loss: str | None, **options: Any) -> None:
    """Regression: least squares, ridge, the elastic net or Poisson.

    --alpha gives Ridge, and --l1-ratio gives ElasticNet. With neither there is no penalty, unless
    a table has categories or text: that takes Ridge with an alpha of 1. Without --alpha, the fit
    does not depend on the units of a table's columns.
    """
    estimator = "Ridge" if options["alpha"] is not None or options["standardize"] else None
    estimator = estimator if options["l1_ratio"] is None else "ElasticNet"
    _commands().fit("PoissonRegressor" if loss == "poisson" else estimator, **options)


@fit.command()
@shared.FIT
@shared.LINEAR
@shared.CLASS_WEIGHT
@click.option(
    "--loss",
    type=click.Choice(["log_loss", "hinge", "squared_error", "huber"]),
    default="log_loss",
    help="The first two classify, and the last two regress.",
)
@click.option("--alpha", type=float, help="The penalty's strength.")
@click.option("--batch-fraction", type=float, help="The share of the rows in each step.")
@click.option("--max-steps", type=shared.COUNT, help="The most steps.")
@click.option(
    "--learning-rate",
    type=click.Choice(["adagrad", "constant", "invscaling"]),
    help="By default adagrad.",
)
@click.option("--eta0", type=float, help="The size of the first step.")
@click.option("--power-t", type=float, help="How fast invscaling's step shrinks.")
@click.option("--epsilon", type=float, help="Where the Huber loss turns linear.")
@shared.HOLDOUT
@click.option(
    "--n-iter-no-change", type=shared.COUNT, help="Stop after this many epochs with no gain."
)
def sgd(**options: Any) -> None:
    """A linear classifier or regressor, by minibatch SGD."""
    regress = options["loss"] in ("squared_error", "huber")
    _require(
        options,
        class_weight=(not regress, "a --loss that classifies"),
        epsilon=(options["loss"] == "huber", "--loss huber"),
        power_t=(options["learning_rate"] == "invscaling", "--learning-rate invscaling"),
        validation_fraction=(options["early_stopping"], "--early-stopping"),
    )
    _commands().fit("SGDRegressor" if regress else "SGDClassifier", **options)


@fit.command()
@shared.FIT
@shared.columns(
    "--encode", help="Categories of many values, to replace by their counts and mean labels."
)
@shared.columns("--increasing", help="Columns that the prediction may only rise with.")
@shared.columns("--decreasing", help="Columns that it may only fall with.")
@click.option("--n-features", type=shared.COUNT, help="The columns of LIBSVM data.")
@click.option(
    "--loss",
    type=click.Choice(
        ["log_loss", "squared_error", "absolute_error", "huber", "quantile", "poisson"]
    ),
    help="By default the first if the labels are text or up to 20 whole numbers, else the second.",
)
@click.option("--quantile", type=float, help="The quantile for --loss quantile.")
@click.option("--epsilon", type=float, help="Where the Huber loss turns linear.")
@shared.CLASS_WEIGHT
@click.option("--n-estimators", type=shared.COUNT, help="The most rounds; by default 100.")
@click.option("--learning-rate", type=float, help="By default 0.1.")
@click.option("--max-depth", type=shared.COUNT, help="By default 6, or no limit with --max-leaves.")
@click.option("--max-leaves", type=int, help="The most leaves in a tree.")
@click.option("--max-bins", type=int, help="The most bins for a column of numbers, up to 255.")
@click.option(
    "--min-samples-leaf", type=shared.COUNT, help="The fewest rows in a leaf; by default 20."
)
@click.option("--min-child-weight", type=float, help="The least sum of hessians in a leaf.")
@click.option("--min-split-gain", type=float, help="The least that a split must gain.")
@click.option("--l2-regularization", type=float, help="Shrinks the leaves' values.")
@click.option("--subsample", type=float, help="The share of the rows for each round.")
@click.option("--colsample-bytree", type=float, help="The share of the columns for each tree.")
@click.option("--max-features", type=float, help="The share of those for each split.")
@shared.HOLDOUT
@click.option(
    "--n-iter-no-change", type=shared.COUNT, help="Stop after this many rounds with no gain."
)
@click.option("--tol", type=float, help="The share of the loss that is a gain; 0 runs every round.")
def boosting(**options: Any) -> None:
    """Boosted trees, for classes or a number. A table's columns are used as they are."""
    validating = options["early_stopping"] or options["validation"]
    _require(
        options,
        quantile=(options["loss"] == "quantile", "--loss quantile"),
        epsilon=(options["loss"] == "huber", "--loss huber"),
        validation_fraction=(options["early_stopping"], "--early-stopping"),
        n_iter_no_change=(validating, "--early-stopping or --validation"),
    )
    _commands().fit_boosting(**options)


@fit.command()
@shared.WORDS
@click.option("--algorithm", type=click.Choice(["skipgram", "cbow"]), help="By default the first.")
@click.option(
    "--negative", type=shared.COUNT, help="Negative samples for each example; by default 5."
)
@click.option("--sample", type=float, help="Thin out words more frequent than this; 0 keeps all.")
def word2vec(**options: Any) -> None:
    """Word vectors by word2vec. DATA is UTF-8 text, with a sentence on each line."""
    _commands().fit_words("Word2Vec", **options)


@fit.command()
@shared.WORDS
@click.option("--x-max", type=float, help="The count at which a pair has full weight.")
@click.option("--alpha", type=float, help="How a pair's weight grows up to that.")
def glove(**options: Any) -> None:
    """Word vectors by GloVe. DATA is UTF-8 text, with a sentence on each line."""
    _commands().fit_words("GloVe", **options)


@fit.command()
@shared.OUTPUTS
@shared.IDS
@click.option("--label", "--rating", metavar="COLUMN", help="The same, for the ratings.")
@click.option("--implicit", is_flag=True, help="Rows are clicks, plays or purchases.")
@shared.DATA
@click.option(
    "--validation", metavar="DATA", help="Stop when the loss on these rows stops falling."
)
@click.option("--n-factors", type=shared.COUNT, help="By default 32.")
@click.option("--regularization", type=float, help="By default it follows the data.")
@click.option("--bias-regularization", type=float, help="The penalty on biases; by default 2.")
@click.option(
    "--alpha",
    type=float,
    help="The confidence that a rating of 1 adds; by default it follows the data.",
)
@click.option("--max-iter", type=shared.COUNT, help="The most iterations.")
@click.option("--tol", type=float, help="When to stop; 0 runs every iteration.")
@click.option(
    "--n-iter-no-change", type=shared.COUNT, help="How long --validation waits for a gain."
)
@click.option("--cg-steps", type=shared.COUNT, help="The solver's steps for each user and item.")
@shared.RUN
def als(**options: Any) -> None:
    """A recommender. DATA is a table of user, item and rating."""
    _require(
        options,
        alpha=(options["implicit"], "--implicit"),
        bias_regularization=(not options["implicit"], "explicit ratings"),
        n_iter_no_change=(options["validation"], "--validation"),
    )
    _commands("ratings").fit(**options)


def _require(options: dict[str, Any], **conditions: tuple[Any, str]) -> None:
    """Refuse an option that would be ignored. A condition says if it applies, and what it needs."""
    for name, (applies, needed) in conditions.items():
        if options[name] is not None and not applies:
            raise click.UsageError(f"--{name.replace('_', '-')} needs {needed}.")


@cli.command()
@click.argument("model", metavar="FILE")
@shared.DATA
@shared.OUTPUT
@click.option("--proba", is_flag=True, help="Write a probability for each class.")
@shared.make_id_option("Write these columns of the table first, with commas between.")
@click.option("--row-number", metavar="NAME", help="Add a first column that counts rows from 0.")
@click.option("--text", metavar="COLUMN", help="For word vectors, a table's column of text.")
@shared.IDS
@shared.DATE_ORDER
@shared.DEVICE
def predict(**options: Any) -> None:
    """Write the prediction of the model in FILE for each row, a line each.

    For word vectors, it is the mean vector of each line of text.
    """
    _commands().predict(**options)


@cli.command()
@click.argument("model", metavar="FILE")
@shared.DATA
@shared.LABEL
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@click.option("--n-words", type=shared.COUNT, help="Limit analogies to the most frequent words.")
@shared.IDS
@shared.EXCLUDE
@click.option("-k", type=shared.COUNT, help="The length of the lists to score; by default 10.")
@shared.DATE_ORDER
@shared.DEVICE
def evaluate(**options: Any) -> None:
    """Score the model in FILE on labelled rows, or word vectors on analogies or similarities.

    A recommender's lists are scored too if --exclude names its training data.
    """
    _commands().evaluate(**options)


@cli.command()
@click.argument("model", metavar="FILE")
@shared.EXCLUDE
@click.option("--exclude-nothing", is_flag=True, help="Or let users get items that they have had.")
@click.option(
    "--for", "users", metavar="ID", multiple=True, help="Just this user; may be repeated."
)
@click.option("--for-file", metavar="FILE", help="Just the users in this text, one on each line.")
@click.option("-k", type=shared.COUNT, default=10, help="How many for each user; by default 10.")
@shared.OUTPUT
@shared.IDS
@shared.READING
@shared.CLUSTER
def recommend(**options: Any) -> None:
    """Write the best items for each user of the recommender in FILE, with their scores."""
    if bool(options["exclude"]) == options.pop("exclude_nothing"):
        raise click.UsageError("Give either --exclude, with the pairs seen, or --exclude-nothing.")
    _commands("ratings").recommend(**options)


@cli.command()
@click.argument("model", metavar="FILE")
@click.argument("positive", metavar="WORD...", nargs=-1, required=True)
@click.option("--minus", metavar="WORD", multiple=True, help="Subtract this; may be repeated.")
@click.option("-k", type=shared.COUNT, default=10, help="How many to list; by default 10.")
def similar(**options: Any) -> None:
    """List the words whose vectors in FILE are nearest to the sum of these words'.

    For a recommender, give items' ids, and it lists the most similar items to each.
    """
    _commands().similar(**options)


@cli.group()
def graph() -> None:
    """Run an algorithm on EDGES, and write a row for each vertex.

    EDGES is an edge list: SNAP's text, CSV or Parquet. The report goes to standard error.
    """


@graph.command()
@shared.GRAPH
@shared.WEIGHTS
@click.option("--from", "start", metavar="ID", multiple=True, help="Restart here; may be repeated.")
@click.option("--damping", type=float, help="The chance of following an edge; by default 0.85.")
@click.option("--max-iter", type=shared.COUNT, help="The most rounds.")
@click.option("--tol", type=float, help="When to stop; 0 runs every round.")
@click.option("--top", type=shared.COUNT, help="Write just so many of the highest, in order.")
def pagerank(**options: Any) -> None:
    """PageRank, which --from makes personal."""
    _commands("graphs").run("pagerank", **options)


@graph.command()
@shared.GRAPH
@shared.WEIGHTS
@click.option(
    "--from", "start", metavar="ID", multiple=True, required=True, help="May be repeated."
)
def shortest_paths(**options: Any) -> None:
    """Distances from a vertex, or from the nearest of several."""
    _commands("graphs").run("shortest_paths", **options)


@graph.command()
@shared.GRAPH
def connected_components(**options: Any) -> None:
    """The least id in each vertex's component."""
    _commands("graphs").run("connected_components", unweighted=True, **options)


@graph.command()
@shared.GRAPH
@click.option("--max-iter", type=shared.COUNT, help="The most rounds; by default 10.")
def label_propagation(**options: Any) -> None:
    """Communities, as LDBC defines them."""
    _commands("graphs").run("label_propagation", unweighted=True, **options)


@cli.command()
@shared.CLUSTER
@click.option("--json", "as_json", is_flag=True, help="Print the table as JSON.")
def devices(**options: Any) -> None:
    """List the GPUs of this machine or of each worker, and those that a fit would use."""
    _commands("devices").show(**options)


def _commands(module: str = "commands") -> Any:
    # Importing makes half a million objects, none of them garbage. Not sweeping them saves 10%.
    gc.disable()
    commands = import_module(f"dasktrain.cli.{module}")
    gc.freeze()
    gc.enable()
    return commands


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {_one_line(message)}", err=True)


def _one_line(message: object) -> str:
    return " ".join(redact_text(str(message)).split())


def main(args: list[str] | None = None) -> None:
    """Exit with 0 on success, 1 on a failure, 2 on a wrong command line and 130 on Ctrl-C."""
    try:
        with warnings.catch_warnings(), redact_errors(*(sys.argv[1:] if args is None else args)):
            warnings.showwarning = _show_warning
            cli.main(args, "dasktrain", standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        click.echo(f"Error: {_one_line(error.format_message())} See --help.", err=True)
        sys.exit(2)
    except (ValueError, OSError, ImportError, MemoryError, ClusterError) as error:
        if os.environ.get("DASKTRAIN_TRACEBACK"):
            raise
        click.echo(f"Error: {_one_line(error) or type(error).__name__}", err=True)
        sys.exit(1)
