"""A model that is mostly zeros is stored by its non-zero columns, and behaves as a dense one."""

import pickle

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import sparse
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from dasktrain import archive, store

N_FEATURES, N_CLASSES = 2**20, 5
COLUMNS = np.sort(np.random.default_rng(0).choice(N_FEATURES, 40, replace=False))
NARROW = scipy.sparse.random_array((200, 40), density=0.2, format="csr", rng=0)
WIDE = scipy.sparse.csr_array(
    (NARROW.data, COLUMNS[NARROW.indices], NARROW.indptr), shape=(200, N_FEATURES)
)
Y = np.arange(200) % N_CLASSES
FACTORIES = {
    "logistic": lambda: dt.LogisticRegression(warm_start=True),
    "sgd": lambda: dt.SGDClassifier(max_steps=5, tol=None, random_state=0),
    "ridge": lambda: dt.Ridge(warm_start=True),
}


@pytest.fixture(params=FACTORIES.values(), ids=FACTORIES)
def model(request):
    return request.param().fit(WIDE, Y)


def compute_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def copy_by_file_and_pickle(model, directory):
    dt.save(model, path := directory / "model.dt")
    assert max(path.stat().st_size, len(pickle.dumps(model))) < 50_000
    return dt.load(path), pickle.loads(pickle.dumps(model))


def test_only_reading_coef_creates_the_dense_array(model, tmp_path):
    lazy = compute_scores(model, da.from_array(sparse.GCXS(WIDE), chunks=(100, -1)))
    assert len(cloudpickle.dumps(lazy)) < 50_000
    getattr(model, "partial_fit", model.fit)(WIDE, Y)
    assert "Coefficients" in make_pipeline(model)._repr_html_()
    copies = copy_by_file_and_pickle(model, tmp_path)
    scores = [compute_scores(estimator, WIDE) for estimator in (model, *copies)]
    assert not any("coef_" in vars(estimator) for estimator in (model, *copies))
    assert model.coef_.shape == ((N_CLASSES,) if hasattr(model, "classes_") else ()) + (N_FEATURES,)
    np.testing.assert_allclose(scores, [WIDE @ model.coef_.T + model.intercept_] * 3, atol=1e-12)


def test_the_weights_are_those_of_the_columns_that_occur(model):
    expected = type(model)(**model.get_params()).fit(NARROW, Y)
    html = model._repr_html_()
    np.testing.assert_allclose(model.coef_[..., COLUMNS], expected.coef_, atol=1e-9)
    assert np.count_nonzero(model.coef_) == np.count_nonzero(expected.coef_)
    top_column = COLUMNS[np.atleast_2d(expected.coef_)[0].argmax()]
    assert str(top_column) in html


@pytest.mark.parametrize("is_assigned", [False, True])
def test_changes_to_coef_take_effect(model, is_assigned, tmp_path):
    shape = (N_CLASSES, N_FEATURES) if hasattr(model, "classes_") else (N_FEATURES,)
    coef = np.zeros(shape) if is_assigned else model.coef_
    if is_assigned:
        model.coef_ = coef
    coef[..., COLUMNS[3]] = 7.0
    for estimator in (model, *copy_by_file_and_pickle(model, tmp_path)):
        scores = compute_scores(estimator, WIDE)
        np.testing.assert_allclose(scores, WIDE @ coef.T + model.intercept_, atol=1e-12)
        np.testing.assert_array_equal(estimator.coef_, coef)
    assert (model.fit(WIDE, Y).coef_[..., COLUMNS[3]] != 7.0).all()


def test_a_model_of_zeros_is_saved(tmp_path):
    model = dt.ElasticNet(alpha=100.0).fit(WIDE, Y)
    for copy in copy_by_file_and_pickle(model, tmp_path):
        np.testing.assert_allclose(copy.predict(WIDE), Y.mean())
        assert not copy.coef_.any()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("columns", COLUMNS[::-1].astype(np.int32), "out of order"),
        ("columns", COLUMNS.astype(np.int32) + N_FEATURES, "out of order"),
        ("columns", COLUMNS, "wrong type"),
        ("weights", np.zeros((39, N_CLASSES)), "out of order"),
        ("weights", np.zeros((40, 2)), "shape"),
        ("n_features_in_", 2**30, "the limit"),
    ],
)
def test_malformed_compressed_weights_are_refused(name, value, message, tmp_path):
    described = store._describe(FACTORIES["sgd"]().fit(WIDE, Y))
    fitted = described["fitted"]
    (fitted if name in fitted else fitted["_compressed_coef"])[name] = value
    archive.write(tmp_path / "model.dt", "dasktrain model", {"model": described})
    with pytest.raises(ValueError, match=message):
        dt.load(tmp_path / "model.dt")
