import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone

import dasktrain as dt
from pipelines.benchmarks.optima import objective
from tests.helpers import Stop, at_round, planted, stop

X, Y = planted(400, n_columns=60)
TRAINING, VALIDATION = (X[:200], Y[:200]), (X[200:], Y[200:])


@pytest.mark.parametrize(
    "estimator",
    [
        dt.LogisticRegression(l1_ratio=1),
        dt.LogisticRegression(solver="dual"),
        dt.LinearSVC(solver="lbfgs"),
        dt.Ridge(),
        dt.ElasticNet(),
        dt.PoissonRegressor(),
    ],
    ids=str,
)
def test_each_stop_is_that_strengths_own_fit(estimator):
    path = dt.regularization_path(estimator, *TRAINING, [0.1, 3, 0.01], validation=VALIDATION)
    name = path.scores.columns[0]
    assert path.scores[name].tolist() == sorted([0.1, 3, 0.01], reverse=name == "alpha")
    for index, row in path.scores.iterrows():
        model, alone = path.estimator(index), clone(estimator).set_params(**{name: row[name]})
        assert model.get_params() == alone.get_params()
        best = objective(alone.fit(*TRAINING), *TRAINING)
        assert objective(model, *TRAINING) == pytest.approx(best, rel=1e-4)
        assert row["n_nonzero"] == np.count_nonzero(model.coef_)
    assert not hasattr(estimator, "coef_")


def test_scores_and_the_best_model(tmp_path):
    strengths = np.logspace(-2, 2, 5)
    path = dt.regularization_path(
        dt.LogisticRegression(), *TRAINING, strengths, validation=VALIDATION
    )
    losses = [dt.log_loss(Y[200:], path.estimator(i).predict_proba(X[200:])) for i in range(5)]
    np.testing.assert_allclose(path.scores["validation_loss"], losses)
    assert 0 < path.best_index == np.argmin(losses) < 4
    dt.save(path.best_estimator, tmp_path / "model")
    assert (
        dt.load(tmp_path / "model").score(*VALIDATION) == path.scores["accuracy"][path.best_index]
    )
    assert path.report.rounds.groupby("strength").size().tolist() == path.scores["n_iter"].tolist()


def test_the_data_is_read_once():
    calls = []
    rows = da.from_array(X[:200], (50, -1)).map_blocks(lambda b: calls.append(1) or b, meta=X)
    dt.regularization_path(dt.Ridge(), rows, Y[:200], [1, 10, 100], validation=VALIDATION)
    assert len(calls) == 4


def test_a_path_resumes(tmp_path):
    def follow(**options):
        model = dt.LogisticRegression(solver="lbfgs", checkpoint_dir=tmp_path)
        return dt.regularization_path(
            model, *TRAINING, [0.1, 1, 10], validation=VALIDATION, **options
        )

    whole = follow()
    for number in (whole.scores["n_iter"][0], whole.scores["n_iter"][0] + 3):
        with pytest.raises(Stop):
            follow(callback=at_round(number, stop))
        resumed = follow()
        assert resumed.report.resumed_from == number
        np.testing.assert_allclose(resumed.scores, whole.scores, rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "strengths", "message"),
    [
        (dt.LinearRegression(), [1], "takes a LogisticRegression"),
        (dt.SGDClassifier(), [1], "takes a LogisticRegression"),
        (dt.Ridge(), [], "list of numbers"),
        (dt.Ridge(), [1, -1], "'alpha' parameter"),
    ],
)
def test_refusals(estimator, strengths, message):
    with pytest.raises(ValueError, match=message):
        dt.regularization_path(estimator, *TRAINING, strengths, validation=VALIDATION)
