"""The mapping in docs/spark.md gives Spark's coefficients.

``python -m tests.linear.test_spark`` records them again. That needs the bench extra, and Java.
"""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest

from pipelines.benchmarks.spark_peer import start_spark, stop_spark
from tests.helpers import planted

RECORD = Path(__file__).with_name("spark_coefficients.json")
PAGE = Path(__file__).parents[2] / "docs" / "spark.md"
_MIXED = {"regParam": 0.02, "elasticNetParam": 0.5}
# The function in the docs, the number of classes, whether rows have weights, and Spark's settings.
JOBS = [
    ("logistic_regression", 2, False, {}),
    ("logistic_regression", 2, False, {"regParam": 0.05}),
    ("logistic_regression", 2, True, _MIXED),
    ("logistic_regression", 2, False, {**_MIXED, "standardization": False}),
    ("logistic_regression", 3, True, {"regParam": 0.05}),
    ("linear_svc", 2, False, {"regParam": 0.05}),
    ("linear_regression", 0, False, {"regParam": 0.5}),
    ("linear_regression", 0, True, {"regParam": 0.5, "elasticNetParam": 0.5}),
    (
        "linear_regression",
        0,
        False,
        {"regParam": 0.5, "elasticNetParam": 0.2, "standardization": False},
    ),
    ("poisson_regression", 0, True, {"regParam": 0.3}),
]


def rows(n_classes, weighted):
    X, y = planted(1000, n_columns=6, n_classes=n_classes)
    weight = 1.0 + np.arange(1000) % 3 * weighted
    return X * [0.3, 1, 1, 2, 5, 10], np.maximum(y, 0).astype(float), weight


def ask_spark():
    from pyspark.ml import classification, regression
    from pyspark.ml.linalg import Vectors

    kinds = {
        "logistic_regression": classification.LogisticRegression,
        "linear_svc": classification.LinearSVC,
        "linear_regression": lambda **p: regression.LinearRegression(solver="l-bfgs", **p),
        "poisson_regression": lambda **p: regression.GeneralizedLinearRegression(
            family="poisson", **p
        ),
    }
    spark, found = start_spark("1g"), []
    try:
        for name, n_classes, weighted, params in JOBS:
            X, y, weight = rows(n_classes, weighted)
            table = zip(map(Vectors.dense, X), y.tolist(), weight.tolist(), strict=True)
            frame = spark.createDataFrame(list(table), ["features", "label", "w"]).coalesce(1)
            model = kinds[name](weightCol="w", tol=1e-13, maxIter=300, **params).fit(frame)
            if n_classes > 2:
                own = np.c_[model.coefficientMatrix.toArray(), model.interceptVector.toArray()]
            else:
                own = np.append(model.coefficients.toArray(), model.intercept)
            found.append(own.ravel().round(9).tolist())
    finally:
        stop_spark(spark)
    return found


def tolerance(job):
    # Spark's OWL-QN does not reach the optimum of the hinge, which is not smooth.
    return 0.03 if job[0] == "linear_svc" else 1e-5


@pytest.mark.parametrize("number", range(len(JOBS)), ids=lambda number: str(JOBS[number]))
def test_the_mapping(number):
    name, n_classes, weighted, params = JOBS[number]
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], page := {})
    X, y, weight = rows(n_classes, weighted)
    facts = {
        "n": weight.sum(),
        "y_std": np.sqrt(np.cov(y, aweights=weight)),
        "y_mean": np.average(y, weights=weight),
    }
    model = page[name](float(facts[next(iter(inspect.signature(page[name]).parameters))]), **params)
    model.set_params(tol=1e-7 if name == "linear_svc" else 1e-13).fit(X, y, weight)
    found = np.c_[np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)].ravel()
    expected = json.loads(RECORD.read_text())[number]
    np.testing.assert_allclose(found, expected, atol=tolerance(JOBS[number]))
    if name == "linear_svc":  # by Spark's own objective, ours is the better of the two
        ours, sparks = (
            np.maximum(1 - (2 * y - 1) * (X @ w[:-1] + w[-1]), 0).mean()
            + params["regParam"] / 2 * np.sum((w[:-1] * X.std(axis=0, ddof=1)) ** 2)
            for w in (found, expected)
        )
        assert sparks * (1 - 1e-3) < ours <= sparks


def test_the_record_is_sparks():
    pytest.importorskip("pyspark", reason="Spark comes with the bench extra")
    for job, found, recorded in zip(JOBS, ask_spark(), json.loads(RECORD.read_text()), strict=True):
        np.testing.assert_allclose(found, recorded, atol=tolerance(job))


if __name__ == "__main__":
    RECORD.write_text("[\n" + ",\n".join(map(json.dumps, ask_spark())) + "\n]\n")
