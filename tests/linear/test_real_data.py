import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import load_svmlight_files

import dasktrain as dt
from pipelines.benchmarks import accuracy
from pipelines.benchmarks.optima import objective, optimum
from pipelines.benchmarks.sklearn_peer import to_scipy

pytestmark = [
    pytest.mark.realdata,
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning"),
]

SETS = {
    "a9a": ("a9a.gz", "a9a.t.gz"),
    "agaricus": ("agaricus.txt.train", "agaricus.txt.test"),
    "dna": ("dna.scale", "dna.scale.t"),
    "rcv1_small": ("train.svm.gz", "test.svm"),
}


def load(real_data, name):
    return load_svmlight_files([real_data / "libsvm" / name / file for file in SETS[name]])


@pytest.mark.parametrize("name", SETS)
def test_defaults(real_data, name):
    X, y, X_test, y_test = load(real_data, name)
    for model in (dt.LogisticRegression(), dt.LinearSVC()):
        assert objective(model.fit(X, y), X, y) <= optimum(model, X, y) * (1 + 1e-4)
    peer = linear_model.LogisticRegression(C=1e4 / len(y), max_iter=1000).fit(X, y)  # SGD's alpha
    for loss in ("log_loss", "hinge"):
        model = dt.SGDClassifier(loss, random_state=0).fit(X, y)
        assert model.score(X_test, y_test) >= peer.score(X_test, y_test) - 0.015


def test_abalone(real_data):
    X, y = dt.read_svmlight(real_data / "libsvm/abalone/abalone_8d_train.libsvm")
    rows, target = to_scipy(X), y.compute()
    peer = linear_model.SGDRegressor(random_state=0).fit(rows, target).score(rows, target)
    assert dt.SGDRegressor(random_state=0).fit(X, y).score(X, y) > max(peer, 0.49)


def test_the_known_answer_on_a9a(real_data):
    X, y, X_test, y_test = load(real_data, "a9a")
    model = dt.LogisticRegression(fit_intercept=False, tol=1e-12).fit(X, y)
    assert objective(model, X, y) == pytest.approx(10529.5626, abs=1e-4)
    assert np.sum(model.predict(X_test) == y_test) == 13837


@pytest.mark.parametrize("name", accuracy.RAW_SETS)
def test_raw_files_score_as_in_scikit_learn(real_data, name):
    ours, theirs = accuracy.RAW_SETS[name](real_data)
    assert ours == pytest.approx(theirs, rel=0.01)
