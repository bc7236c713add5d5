"""A small fitted model of every class that can be saved, and ways to use each."""

import functools

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.pipeline import Pipeline

import dasktrain as dt
from dasktrain.base import Estimator
from tests.helpers import planted

X, Y = planted(40, 4, n_classes=3)
TABLE = pd.DataFrame({"n": X[:, 0], "kind": np.array(list("abc"))[Y], "note": "red or green"})
PAIRS = pd.DataFrame(
    {"user": np.arange(40) % 7, "item": np.array(list("abcde"))[np.arange(40) % 5]}
)
SENTENCES = ["a b c d", "b a d e", "c e a b"] * 5
_SHORT, _STEPS = {"max_iter": 2, "tol": None}, {"max_steps": 2, "tol": None}
_TREES = {"n_estimators": 2, "max_depth": 2, "min_samples_leaf": 2}
_WORDS = {"vector_size": 4, "min_count": 1, "epochs": 2}


def _word_vectors():
    model = dt.WordVectors()
    model.words_, model.vectors_ = np.array(list("abc"), object), np.eye(3, dtype=np.float32)
    return model


def _pipeline():
    return Pipeline([("hash", dt.FeatureHasher(16)), ("model", dt.Ridge(**_SHORT))])


_EXPORTS = {name: getattr(dt, name) for name in dt.__all__}
#: How each is made, and what it is fitted on. An estimator with no entry gets its defaults.
RECIPES = {
    name: (export, X, Y)
    for name, export in _EXPORTS.items()
    if isinstance(export, type) and issubclass(export, Estimator)
} | {
    "ALS": (lambda: dt.ALS(2, **_SHORT), PAIRS, Y + 1.0),
    "BoostedTreesClassifier": (lambda: dt.BoostedTreesClassifier(**_TREES), TABLE, Y),
    "BoostedTreesRegressor": (lambda: dt.BoostedTreesRegressor(**_TREES), X, Y),
    "CountEncoder": (lambda: dt.CountEncoder(), TABLE, None),
    "ElasticNet": (lambda: dt.ElasticNet(**_SHORT), X, Y),
    "FeatureHasher": (lambda: dt.FeatureHasher(16, crosses=[("n", "kind")]), TABLE, None),
    "GloVe": (lambda: dt.GloVe(**_WORDS), SENTENCES, None),
    "GraphLogisticRegression": (lambda: dt.GraphLogisticRegression(**_SHORT), X, Y > 0),
    "LinearRegression": (lambda: dt.LinearRegression(**_SHORT), X, Y),
    "LinearSVC": (lambda: dt.LinearSVC(**_SHORT), X, Y),
    "LogisticRegression": (lambda: dt.LogisticRegression(**_SHORT), pd.DataFrame(X), Y),
    "Pipeline": (_pipeline, TABLE, Y),
    "PoissonRegressor": (lambda: dt.PoissonRegressor(**_SHORT), X, Y),
    "Ridge": (lambda: dt.Ridge(**_SHORT), X, Y),
    "SGDClassifier": (lambda: dt.SGDClassifier(**_STEPS), X, Y),
    "SGDRegressor": (lambda: dt.SGDRegressor(**_STEPS), X + 1, Y),
    "TargetEncoder": (lambda: dt.TargetEncoder(), TABLE, Y),
    "TfidfTransformer": (lambda: dt.TfidfTransformer(), X, None),
    "Word2Vec": (lambda: dt.Word2Vec(**_WORDS), SENTENCES, None),
    "WordVectors": (_word_vectors, SENTENCES, None),
}


def unfitted(name):
    model = RECIPES[name][0]()
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


@functools.cache
def fitted(name):
    return unfitted(name).fit(*RECIPES[name][1:])


def uses(name):
    """Return the calls that the class has: each method's name, with its arguments."""
    _, data, y = RECIPES[name]
    forms = [data, scipy.sparse.csr_array(data)] if isinstance(data, np.ndarray) else [data]
    calls = [(method, [form], {}) for method in ("predict", "transform") for form in forms]
    calls += [(method, [data], {}) for method in ("predict_proba", "apply")]
    calls += [
        ("get_feature_names_out", [], {}),
        ("_repr_html_", [], {}),
        ("most_similar", ["a"], {}),
        ("recommend", [[0, 99]], {"exclude": data}),
        ("similar_items", [["a", "z"]], {}),
        ("fold_in", [data, y], {}),
        ("partial_fit", [data, y], {}),
    ]
    if name == "Pipeline":  # whose other methods depend on its steps having them
        return calls[:1]
    return [call for call in calls if hasattr(fitted(name), call[0])]
