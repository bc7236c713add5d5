"""From LIBSVM files to a linear model, its held-out scores and its report.

DATA is files, globs, folders or URLs.
"""

from __future__ import annotations

from typing import Any

import click
import dask
from sklearn.base import is_classifier

import dasktrain as dt
from pipelines.job import (
    HIGHER,
    INPUT,
    LOWER,
    POSITIVE,
    SEED,
    SHARE,
    Job,
    Number,
    Rival,
    SettingsError,
    log,
    script,
)

KINDS = {
    "logistic": "LogisticRegression",
    "svm": "LinearSVC",
    "sgd": "SGDClassifier",
    "ridge": "Ridge",
    "elastic-net": "ElasticNet",
    "poisson": "PoissonRegressor",
}


def make(job: Job) -> Any:
    settings = job.settings
    model = getattr(dt, KINDS[settings.kind])(
        random_state=settings.seed, checkpoint_dir=job.checkpoint_dir
    )
    rounds = "max_steps" if settings.kind == "sgd" else "max_iter"
    params = {"c": "C", "alpha": "alpha", "l1_ratio": "l1_ratio", "tol": "tol", "max_iter": rounds}
    for name, param in params.items():
        if (value := getattr(settings, name)) is not None:
            if param not in model.get_params():
                raise SettingsError(f"--kind {settings.kind} has no {param}.")
            model.set_params(**{param: value})
    return model


def read_for(model: Any, paths: tuple[str, ...]) -> tuple[Any, Any]:
    """Read files with the width and the first index of those that a model was trained on."""
    return dt.read_svmlight(paths, model.n_features_in_, model.index_base_ == 0, drop_extra=True)


def judge(model: Any, X: Any, y: Any) -> dict[str, Any]:
    X, y = dask.persist(X, y)
    scores, guesses = {"held_out_rows": X.shape[0]}, model.predict(X)
    if not is_classifier(model):
        rmse = dt.root_mean_squared_error(y, guesses)
        return scores | {"rmse": rmse, "r2": dt.r2_score(y, guesses)}
    scores["accuracy"] = dt.accuracy_score(y, guesses)
    if hasattr(model, "predict_proba"):
        scores["log_loss"] = dt.log_loss(y, model.predict_proba(X), labels=model.classes_)
    if len(model.classes_) == 2 and len(set(dask.compute(y.min(), y.max()))) == 2:
        scores["auc"] = dt.roc_auc_score(y, model.decision_function(X))
    return scores


@script("out/linear", ["model.dt", "report.html"])
@click.argument("data", nargs=-1, required=True, type=INPUT)
@click.option("--test", multiple=True, type=INPUT, help="Files to score on, or else some of DATA.")
@click.option("--test-size", default=0.2, type=SHARE, help="The share of DATA, with no --test.")
@click.option("--kind", default="logistic", type=click.Choice(list(KINDS)))
@click.option("-C", "c", type=POSITIVE, help="For logistic and svm: the penalty's inverse.")
@click.option("--alpha", type=Number(0), help="For the others: the penalty.")
@click.option("--l1-ratio", type=Number(0, 1), help="The penalty's share that is L1.")
@click.option("--tol", type=Number(0), help="When to stop. 0 runs every round.")
@click.option("--max-iter", type=click.IntRange(1), help="The most rounds.")
@click.option("--seed", default=0, type=SEED)
def main(job: Job) -> dict[str, Any]:
    settings, estimator = job.settings, make(job)

    def rescore(rival: Rival) -> dict[str, Any] | None:
        # A random split of data that has changed holds out rows that the old model trained on.
        if not settings.test or rival.trained_on_any(job.inputs["test"]):
            return None
        return judge(rival.model, *read_for(rival.model, settings.test))

    with job.cluster():
        with job.stage("read"):
            X, y = dt.read_svmlight(settings.data)
            if settings.test:
                dt.read_svmlight(settings.test)  # to hear of a bad line before training
            else:
                how = {"test_size": settings.test_size, "random_state": settings.seed}
                X, X_test, y, y_test = dt.train_test_split(X, y, **how)
        model = job.once("train", lambda: estimator.fit(X, y))
        with job.stage("score"):
            held = read_for(model, settings.test) if settings.test else (X_test, y_test)
            scores = {"training_rows": X.shape[0], "features": X.shape[1]} | judge(model, *held)
        log.info(", ".join(f"{name} {round(value, 5):,}" for name, value in scores.items()))
        job.guard(scores, {"log_loss": LOWER, "accuracy": HIGHER, "rmse": LOWER}, rescore)
    with job.stage("save"):
        job.save(model, model.report_)
    return scores


if __name__ == "__main__":
    main()
