"""Learn from a WordNet definition whether its noun is a living thing, on a LocalCluster."""

from __future__ import annotations

import logging
from pathlib import Path

import click

import dasktrain as dt
from pipelines.job import Script, Signals, connected

DATA = Path(__file__).parent.parent / "data" / "wordnet_living.svm.gz"


@click.command("demo", cls=Script, help=__doc__, level=logging.WARNING)
@click.pass_obj
def main(signals: Signals) -> None:
    with connected(signals):
        X, y = dt.read_svmlight(DATA)
        X, X_test, y, y_test = dt.train_test_split(X, y, test_size=0.2, random_state=0)
        print(f"Training on {X.shape[0]:,} definitions with {X.shape[1]:,} distinct words.")
        print("The first run also compiles the kernels.\n", flush=True)
        model = dt.LogisticRegression().fit(X, y)
        proba = model.predict_proba(X_test)
        print(model.report_)
        print(f"\nHeld-out accuracy {model.score(X_test, y_test):.4f}", end=", ")
        print(f"AUC {dt.roc_auc_score(y_test, proba):.4f}", end=", ")
        print(f"log loss {dt.log_loss(y_test, proba):.4f}")


if __name__ == "__main__":
    main()
