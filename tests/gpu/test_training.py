"""Whole fits on a GPU, mock and real, beside those on the CPU."""

import functools
import gc
import pickle

import dask
import numpy as np
import pytest
import scipy.sparse

import dasktrain as dt
from dasktrain.embedding import glove, word2vec
from dasktrain.runtime import device
from dasktrain.runtime.device import Devices
from tests.embedding import texts
from tests.helpers import Stop, at_round, gcxs, lazy, planted, stop
from tests.recommend import ratings

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
_SGD = {"max_steps": 25, "tol": None, "random_state": 0}
LINEAR = {
    "lbfgs": (dt.LogisticRegression, 3, {"solver": "lbfgs", "class_weight": "balanced"}),
    "owlqn": (dt.LogisticRegression, 2, {"solver": "owlqn", "l1_ratio": 1, "C": 0.1}),
    "admm": (dt.ElasticNet, 0, {"solver": "admm", "alpha": 0.05}),
    "admm by newton": (dt.LogisticRegression, 3, {"solver": "admm", "local_solver": "newton"}),
    "newton": (dt.LinearSVC, 3, {"standardize": True}),
    "sgd": (dt.SGDClassifier, 3, {**_SGD, "loss": "hinge", "early_stopping": True}),
    "sgd on all rows": (dt.SGDRegressor, 0, {**_SGD, "batch_fraction": 1}),
}
FORMS = {
    "dense": lambda X: X,
    "sparse float32": lambda X: scipy.sparse.csr_array(X.astype(np.float32)),
    "mixed chunks": lambda X: lazy(X, ((140, 160), -1), lambda b: b if len(b) == 160 else gcxs(b)),
}


def on_both_devices(fit):
    cpu, gpu = fit("cpu"), fit("cuda")
    assert (cpu.report_.device, gpu.report_.device) == ("cpu", "cuda")
    return cpu, gpu


def fit_linear(name, form, device, **more):
    kind, n_classes, params = LINEAR[name]
    X, y = planted(n_classes=n_classes)
    X[:, 0] += 20  # which the solvers centre
    weight = np.random.default_rng(0).random(len(y))
    return kind(**{"tol": 1e-8, "n_shards": 3, **params, **more}, device=device).fit(
        FORMS[form](X), y, weight
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LINEAR)
def test_linear_models(any_gpu, name, form):
    cpu, gpu = on_both_devices(lambda device: fit_linear(name, form, device))
    # A solver stops near the optimum, from a path that rounding and the shards decide.
    np.testing.assert_allclose(gpu.coef_, cpu.coef_, atol=1e-7 if "sgd" in name else 2e-3)
    assert gpu.report_.rounds["loss"].iloc[-1] == pytest.approx(cpu.report_.rounds["loss"].iloc[-1])
    assert (type(gpu.coef_), type(gpu.intercept_)) == (type(cpu.coef_), type(cpu.intercept_))


@pytest.mark.parametrize("largest_run", [2**32, 100_000])
@pytest.mark.parametrize("share", [0.001, 0.2])
def test_wide_batches(any_gpu, share, largest_run, monkeypatch):
    """A batch of one row leaves some blocks with none."""
    monkeypatch.setattr(device, "_LARGEST_RUN_BYTES", largest_run)
    X, y = dask.persist(*dt.make_wide(1000, 200_000))
    make = dt.SGDClassifier(batch_fraction=share, n_shards=5, **_SGD).set_params
    cpu, gpu = on_both_devices(
        lambda device: pickle.loads(pickle.dumps(make(device=device).fit(X, y)))
    )
    np.testing.assert_allclose(gpu.coef_, cpu.coef_, atol=1e-5)  # the weights cross as float32


@pytest.mark.parametrize("name", ["lbfgs", "admm", "sgd"])
def test_linear_fits_repeat_exactly(any_gpu, name):
    first, second = (fit_linear(name, "sparse float32", "cuda") for _ in range(2))
    np.testing.assert_array_equal(first.coef_, second.coef_)


def test_prediction_and_saved_models(any_gpu, tmp_path):
    X, y = planted(n_classes=3)
    model = dt.LogisticRegression(device="cuda").fit(X, y)
    dt.save(model, tmp_path / "model")
    loaded = dt.load(tmp_path / "model").set_params(device="cpu")
    assert loaded.report_.devices.equals(model.report_.devices)
    for rows in (X, gcxs(X), lazy(X, (70, -1)), gcxs(0 * X)):
        np.testing.assert_allclose(*dask.compute(*(m.predict_proba(rows) for m in (model, loaded))))


@ratings.on_both
@pytest.mark.parametrize("largest_run", [2**32, 12_000])
def test_als(any_gpu, implicit, largest_run, monkeypatch):
    monkeypatch.setattr(device, "_LARGEST_RUN_BYTES", largest_run)
    table, held = ratings.TABLE[300:], ratings.TABLE[:300]
    data, validation = ((part[ratings.PAIR], part["rating"]) for part in (table, held))

    def fit(device):
        return ratings.make(implicit, device=device, n_shards=5).fit(*data, validation=validation)

    cpu, gpu = on_both_devices(fit)
    ratings.assert_same(gpu, cpu)
    losses = [model.report_.rounds[["loss", "validation_loss"]] for model in (gpu, cpu)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    np.testing.assert_array_equal(fit("cuda").user_factors_, gpu.user_factors_)


@pytest.mark.parametrize("n_shards", [1, 3])
@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
def test_word2vec_with_no_races_takes_the_cpus_steps(any_gpu, no_races, algorithm, n_shards):
    def fit(device):
        return texts.make(algorithm, device=device, n_shards=n_shards, epochs=2).fit(texts.topics())

    cpu, gpu = on_both_devices(fit)
    # Rounding moves a score into the next cell of the table of slopes now and then.
    np.testing.assert_allclose(gpu.vectors_, cpu.vectors_, atol=5e-3)
    assert gpu.report_.rounds["examples"].equals(cpu.report_.rounds["examples"])


@pytest.fixture
def short_sub_epochs(monkeypatch):
    monkeypatch.setattr(glove, "_GPU_BAND_ENTRIES", 700)
    monkeypatch.setattr(glove, "_GPU_SLICE_PAIRS", 20_000)
    monkeypatch.setattr(word2vec, "_SUB_EPOCH_PAIRS", 1)
    monkeypatch.setattr(word2vec, "_GPU_SUB_EPOCH_PAIRS", 40_000)


@texts.on_all
@pytest.mark.parametrize("n_shards", [None, 3])
def test_word_vectors_are_as_good(any_gpu, short_sub_epochs, algorithm, n_shards):
    def fit(device):
        model = texts.make(algorithm, device=device, n_shards=n_shards, epochs=8)
        return model.fit(texts.topics())

    cpu, gpu = on_both_devices(fit)
    assert gpu.report_.n_shards == (n_shards or 1)
    assert texts.purity(gpu) >= min(texts.purity(cpu), 0.95) > 0.8
    if algorithm == "glove":
        assert gpu.report_.rounds["examples"].equals(cpu.report_.rounds["examples"])


def test_a_corpus_in_which_subsampling_leaves_nothing(any_gpu):
    with pytest.warns(UserWarning, match="Nothing was learned"):
        dt.Word2Vec(sample=1e-12, min_count=1, device="cuda").fit(["a b c"] * 3)


@functools.cache
def much_data(family):
    if family in texts.ALGORITHMS:
        return [texts.topics(6000)]
    if family == "als":
        table = dt.make_ratings(30_000, 60, 40).compute()
        return table[ratings.PAIR], table["rating"]
    X, y = planted(4000, 40)
    return X if family == "lbfgs" else gcxs(X), y


def fit_for(n_rounds, family, callback=None, **params):
    if family in texts.ALGORITHMS:
        model = texts.make(family, epochs=n_rounds, n_shards=1, vector_size=8)
    elif family == "als":
        model = ratings.make(False, max_iter=n_rounds)
    elif family == "sgd":
        model = dt.SGDClassifier(max_steps=n_rounds, tol=None, random_state=0)
    else:
        model = dt.LogisticRegression(solver=family, max_iter=n_rounds, tol=None)
    return model.set_params(**params).fit(*much_data(family), callback=callback)


FAMILIES = ["lbfgs", "admm", "sgd", "als", *texts.ALGORITHMS]


@pytest.mark.parametrize("family", FAMILIES)
def test_data_crosses_once_fits_its_estimate_and_is_freed(card, family, monkeypatch):
    demands, crossed, choose = [], [], Devices.choose
    monkeypatch.setattr(Devices, "choose", lambda s, d, *a: demands.append(d) or choose(s, d, *a))
    gc.disable()  # a cycle would hold the GPU's memory until Python happened to look for it
    try:
        note = lambda _: crossed.append(card.bytes_in + card.bytes_out)  # noqa: E731
        report = fit_for(3, family, device="cuda", callback=note).report_
        assert (card.used, card.n_trims > 0) == (0, True)
    finally:
        gc.enable()
    assert max(np.diff(crossed)) < report.data_bytes / 2
    assert card.peak <= demands[0].footprint.each(1) < 12 * card.peak


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_a_checkpoint_resumes_on_the_other_device(
    any_gpu, short_sub_epochs, family, devices, tmp_path
):
    fit = functools.partial(fit_for, 40 if family == "admm" else 5, family)
    with pytest.raises(Stop):
        fit(device=devices[0], checkpoint_dir=tmp_path, callback=at_round(3, stop))
    report = fit(device=devices[1], checkpoint_dir=tmp_path).report_
    assert (report.resumed_from, report.device) == (3, devices[1])
    expected = fit(device="cpu").report_.rounds["loss"].iloc[-1]
    assert report.rounds["loss"].iloc[-1] == pytest.approx(expected, rel=0.1)


@texts.on_all
def test_word_vectors_that_leave_a_gpu_take_every_core(any_gpu, no_races, algorithm, tmp_path):
    model = texts.make(algorithm, n_shards=None, epochs=8, device="cuda", checkpoint_dir=tmp_path)
    expected = model.fit(texts.topics()).vectors_
    with pytest.raises(Stop):
        model.fit(texts.topics(), callback=at_round(7, stop))
    with dask.config.set(num_workers=3):
        model.set_params(device="cpu").fit(texts.topics())
    assert (model.report_.resumed_from, model.report_.n_shards) == (7, 3)
    # The last epoch moves the vectors little, and a row in the wrong place would be far off.
    errors = np.linalg.norm(model.vectors_ - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.2


def test_a_path_copies_its_data_once(card):
    X, y = planted(4000, 40)
    model = dt.LogisticRegression(solver="lbfgs", device="cuda")
    path = dt.regularization_path(model, X, y, [0.01, 0.1, 1], validation=(X, y))
    assert path.report.device == "cuda"
    assert X.nbytes < card.bytes_in < 1.5 * X.nbytes


def test_prediction_copies_the_model_once(card):
    X, y = planted(50, 400)
    model = dt.LogisticRegression(device="cuda").fit(X, y)
    card.bytes_in = 0
    model.predict(lazy(X, (5, -1), np.asarray)).compute()
    assert card.bytes_in == X.nbytes + model.coef_.nbytes
    model.set_params(device="auto").predict(X)
    assert card.bytes_in == X.nbytes + model.coef_.nbytes


def test_prediction_needs_no_gpu(card, monkeypatch, caplog):
    X, y = planted()
    model = dt.LogisticRegression(device="cuda").fit(X, y)
    expected, card.free_bytes = model.decision_function(X), 10
    np.testing.assert_allclose(model.decision_function(X), expected)
    assert "Predicting on the CPU, as the GPU failed: MemoryError" in caplog.text
