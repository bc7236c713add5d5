import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client
from sklearn import linear_model

import dasktrain as dt
from dasktrain.linear import sgd, sgd_model
from tests.helpers import Stop, at_round, planted, start_cluster, stop

LOSSES = {
    "log_loss": lambda r, y: np.logaddexp(0, -r * (2 * y - 1)),
    "hinge": lambda r, y: np.maximum(0, 1 - r * (2 * y - 1)),
    "squared_error": lambda r, y: (r - y) ** 2 / 2,
    "huber": lambda r, y: np.where(abs(r - y) < 0.1, (r - y) ** 2 / 2, 0.1 * abs(r - y) - 0.005),
}


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("learning_rate", ["adagrad", "invscaling"])
def test_minimises_scikit_learns_objective(loss, l1_ratio, learning_rate):
    # Steps that suit each loss, so that 600 are enough.
    sizes = (2, 1.5) if loss in ("log_loss", "hinge") else (0.3, 0.7)
    eta0 = sizes[learning_rate == "invscaling"]
    schedule = {"learning_rate": learning_rate, "eta0": eta0, "power_t": 0.05}
    name = "SGDClassifier" if loss in ("log_loss", "hinge") else "SGDRegressor"
    X, y = planted(400, n_classes=2 * (name == "SGDClassifier"))
    X, y, weight = (
        X / 2,
        y / (1 if name == "SGDClassifier" else 4),
        np.random.default_rng(0).random(400) * 2,
    )
    shared = {"loss": loss, "alpha": 0.003, "l1_ratio": l1_ratio, "tol": None, "random_state": 0}

    def objective(model):
        w = model.coef_.ravel()
        penalty = l1_ratio * abs(w).sum() + (1 - l1_ratio) * w @ w / 2
        return np.mean(weight * LOSSES[loss](X @ w + model.intercept_, y)) + 0.003 * penalty

    slow = {"learning_rate": "invscaling", "eta0": 0.1, "power_t": 0.35, "max_iter": 1000}
    peer = getattr(linear_model, name)(penalty="elasticnet", **slow, **shared).fit(
        X, y, sample_weight=weight
    )
    model = getattr(dt, name)(max_steps=600, batch_fraction=0.5, n_shards=1, **schedule, **shared)
    # Both are stochastic, and stop a few per cent short of the optimum.
    assert objective(model.fit(X, y, weight)) < objective(peer) * 1.03


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_regression_losses_classify(loss):
    X, y = planted(1000)
    model = dt.SGDClassifier(loss, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.85
    assert not hasattr(model, "predict_proba")


def test_l1_gives_exact_zeros():
    X, y = planted(2000)
    noise = np.random.default_rng(1).random((2000, 50)) < 0.1
    model = dt.SGDClassifier(alpha=0.01, l1_ratio=1, random_state=0).fit(np.c_[X, noise], y)
    assert not model.coef_[0, 12:].any()
    assert np.count_nonzero(model.coef_[0, :12]) >= 8


@pytest.fixture(scope="module")
def wide():
    return dask.persist(*dt.make_wide(6000, 50_000, n_chunks=5), scheduler="threads")


def fit(X, y, **params):
    params = {"max_steps": 25, "tol": None, "batch_fraction": 0.01, "random_state": 0, **params}
    return dt.SGDClassifier(**params).fit(X, y)


@pytest.mark.parametrize(
    "params",
    [
        {"l1_ratio": 0.5},
        {"learning_rate": "constant"},
        {"early_stopping": True},
        {"batch_fraction": 1e-5},
    ],
    ids=str,
)
def test_sending_only_the_batchs_weights_changes_nothing(wide, params, monkeypatch):
    models = [
        fit(*wide, n_shards=n, aggregation_depth=depth, **params) for n, depth in ((1, 1), (16, 3))
    ]
    monkeypatch.setattr(sgd_model, "_NARROW", 10**9)
    expected = fit(*wide, **params)
    assert expected.coef_.any()
    for model in models:
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-10)


def test_windows_leave_the_batches_unchanged(wide, monkeypatch):
    expected, windows = fit(*wide, early_stopping=True), []
    original = sgd._BatchSource.__init__

    def with_windows(self, *args):
        original(self, *args)
        self._window_steps = 7
        windows.append(self)

    monkeypatch.setattr(sgd._BatchSource, "__init__", with_windows)
    np.testing.assert_allclose(fit(*wide, early_stopping=True).coef_, expected.coef_, atol=1e-10)
    assert windows[0]._window_end == 25


def test_float32_exchange_agrees_to_its_rounding():
    X, y = dt.make_wide(3000, 200_000)
    np.testing.assert_allclose(
        fit(X, y).coef_, fit(X.astype(float), y, n_shards=5).coef_, atol=1e-5
    )


def test_traffic_follows_the_batch_and_not_the_width(client):
    def traffic(n_columns, fraction):
        model = fit(
            *dt.make_wide(40_000, n_columns, n_chunks=2), batch_fraction=fraction, max_steps=3
        )
        return model.report_.rounds["bytes_moved"].iloc[-1]

    small = traffic(10_000_000, 0.001)
    assert small < 40 * 30 * 24  # a few words for each of the batch's non-zeros
    assert small < 1.5 * traffic(100_000, 0.001)
    assert traffic(10_000_000, 1) > 100 * small


def test_the_schedulers_tasks_stay_flat(wide, client):
    spans = client.cluster.scheduler.extensions["spans"].spans
    counts, n_spans = [], len(spans)
    model = dt.SGDClassifier(max_steps=80, tol=None, batch_fraction=0.01)
    model.fit(*wide, callback=lambda _: counts.append(len(client.cluster.scheduler.tasks)))
    assert max(counts[40:]) <= max(counts[:40])
    new = list(spans.values())[n_spans:]
    assert sum(1 + len(span.groups) for span in new) < 40  # records that the scheduler never drops


def test_early_stopping_keeps_the_best_model():
    X, y = planted(400, n_columns=200)
    validation = da.from_array(X[200:]), y[200:]
    model = dt.SGDClassifier(alpha=0, random_state=0, tol=1e-6, eta0=0.5)
    with start_cluster(3, processes=False) as cluster, Client(cluster):
        model.fit(X[:200], y[:200], validation=validation)
    found = model.validation_losses_
    assert len(found) - found.argmin() == 6
    assert dt.log_loss(y[200:], model.predict_proba(X[200:])) == pytest.approx(found.min())
    assert model.report_.rounds["validation_loss"].iloc[-1] == found[-2]


def test_held_out_rows_are_not_trained_on():
    model = dt.SGDClassifier(
        early_stopping=True, validation_fraction=0.25, fit_intercept=False, random_state=0
    )
    model.fit(sp.eye(200), np.arange(200) % 2)
    assert np.count_nonzero(model.coef_) == 150


def test_resuming_with_early_stopping(tmp_path):
    X, y = planted()
    model = dt.SGDClassifier(early_stopping=True, random_state=0, checkpoint_dir=tmp_path)
    expected = model.fit(X, y).validation_losses_
    with pytest.raises(Stop):
        model.fit(X, y, callback=at_round(20, stop))
    np.testing.assert_allclose(model.fit(X, y).validation_losses_, expected)


@pytest.mark.parametrize("learning_rate", ["adagrad", "invscaling"])
@pytest.mark.parametrize("rows_per_call", [10, 500])
def test_partial_fit_learns_from_a_stream(learning_rate, rows_per_call, tmp_path):
    X, y = planted(3000, n_classes=3)
    X[:1000, 6:] = 0  # some columns appear only later
    model = dt.SGDClassifier(learning_rate=learning_rate, eta0=1.0, random_state=0, n_shards=1)
    for start in range(0, 3000, rows_per_call):
        rows = slice(start, start + rows_per_call)
        if start == 1500:
            dt.save(model, tmp_path / "model")
            model = dt.load(tmp_path / "model")
        model.partial_fit(sp.csr_array(X[rows]), y[rows], classes=[0, 1, 2])
    assert model.score(X[1000:], y[1000:]) > 0.8


def test_partial_fit_goes_on_from_fit():
    X, y = planted(2000, n_classes=0)
    model = dt.SGDRegressor(random_state=0).fit(X + 100, y)
    coef, before = model.coef_, model.coef_.copy()
    model.partial_fit(X[:1] + 100, y[:1])
    assert model.score(X + 100, y) > 0.99
    np.testing.assert_array_equal(coef, before)


def test_partial_fit_refuses_what_it_cannot_honour():
    X, y = planted()
    with pytest.raises(ValueError, match="first call"):
        dt.SGDClassifier().partial_fit(X, y)
    model = dt.SGDClassifier().partial_fit(X[:1], y[:1], classes=[0, 1])
    before = model.coef_.copy()
    with pytest.raises(ValueError, match="label 2, which is not among"):
        model.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="not the same"):
        model.partial_fit(X, y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="balanced"):
        model.set_params(class_weight="balanced").partial_fit(X, y)
    np.testing.assert_array_equal(model.coef_, before)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_the_target_does_not_matter(scale):
    X, y = planted(n_classes=0)
    expected = dt.SGDRegressor(random_state=0).fit(X, y).coef_
    np.testing.assert_allclose(
        dt.SGDRegressor(random_state=0).fit(X, y * scale).coef_ / scale, expected, rtol=1e-6
    )


@pytest.mark.parametrize("kind", [dt.SGDRegressor, dt.SGDClassifier])
def test_divergence_names_the_remedy(kind):
    X, y = planted()
    with pytest.raises(dt.DivergenceError, match="Lower eta0, scale X"):
        kind(learning_rate="constant", random_state=0).fit(X + 1000, y)


@pytest.mark.parametrize("shift", [1e2, 1e6])
def test_huber_ignores_outliers(shift):
    X, y = planted(3000, n_classes=0)
    model = dt.SGDRegressor("huber", random_state=0).fit(X, y + shift * (np.arange(3000) % 97 == 0))
    assert dt.root_mean_squared_error(y, model.predict(X)) < 0.32  # the noise is 0.3


def test_a_first_call_of_one_row_does_not_set_the_steps_for_good():
    X, y = planted(2000, n_classes=0)
    model = dt.SGDRegressor(random_state=0).partial_fit(X[:1], y[:1] + 1000)
    for _ in range(5):
        model.partial_fit(X, y + 1000)
    assert model.score(X, y + 1000) > 0.98


def test_another_generator_does_not_resume_this_ones_checkpoint(tmp_path):
    def model(seed):
        return dt.SGDClassifier(random_state=np.random.RandomState(seed), checkpoint_dir=tmp_path)

    with pytest.raises(Stop):
        model(1).fit(*planted(), callback=at_round(3, stop))
    assert [model(seed).fit(*planted()).report_.resumed_from for seed in (2, 1)] == [0, 3]
