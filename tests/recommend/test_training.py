import pickle
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

import dasktrain as dt
from dasktrain.recommend.solving import Factors
from dasktrain.runtime import training as training_loop
from pipelines.benchmarks import ratings as peers
from pipelines.benchmarks.harness import Setup
from tests.helpers import Stop, assert_nothing_left, at_round, kill_a_worker, start_cluster, stop
from tests.recommend.ratings import PAIR, TABLE, all_scores, assert_same, fit, make, on_both

LAZY = dd.from_pandas(TABLE, 5)


@pytest.fixture(scope="module")
def expected():
    return {implicit: fit(implicit, n_shards=1) for implicit in (False, True)}


@on_both
def test_the_loss_is_the_documented_objective(implicit):
    table = TABLE.assign(rating=10 * TABLE["rating"] - 20)
    model = fit(implicit, table, regularization=30, alpha=0.5, bias_regularization=3, max_iter=8)
    at = np.searchsorted(model.users_, table["user"]), np.searchsorted(model.items_, table["item"])
    scores = all_scores(model)
    total = np.square(table["rating"] - scores[at]).sum()
    if implicit:
        np.add.at(sums := np.zeros_like(scores), at, table["rating"])
        total = ((1 + 0.5 * abs(sums)) * np.square((sums > 0) - scores)).sum()
    total += 30 * (np.square(model.user_factors_).sum() + np.square(model.item_factors_).sum())
    total += 3 * (np.square(model.user_biases_).sum() + np.square(model.item_biases_).sum())
    losses = model.report_.rounds["loss"]
    assert losses.iloc[-1] == pytest.approx(total / len(table), rel=1e-5)
    assert (losses.diff().dropna() < 0).all()
    assert model.regularization_ == pytest.approx(30)


def test_default_settings_find_planted_factors_at_any_scale():
    train, test = dt.split_by_user(dt.make_ratings(40_000, 800, 300).compute(), random_state=0)
    model = dt.ALS(random_state=0).fit(train[PAIR], train["rating"])
    error = dt.root_mean_squared_error(test["rating"], guesses := model.predict(test[PAIR]))
    assert error < 0.9 * dt.root_mean_squared_error(
        test["rating"], peers.biases_alone(train, test, 2)
    )
    other = clone(model).fit(train[PAIR], 1e9 + 1e3 * train["rating"].astype(float))
    np.testing.assert_allclose((other.predict(test[PAIR]) - 1e9) / 1e3, guesses, atol=1e-3)


def compute_gain_over_popularity(table):
    train, test = dt.split_by_user(table, random_state=0)
    users, seen = test["user"].unique(), train[PAIR]
    counts = seen["item"].value_counts()[:80].rename("score").reset_index()
    popular = pd.DataFrame({"user": users}).merge(counts, how="cross")
    popular = popular[~popular.set_index(PAIR).index.isin(seen.set_index(PAIR).index)]
    model = dt.ALS(implicit=True, random_state=0).fit(seen, train["rating"])
    lists = model.recommend(users, exclude=seen), popular.groupby("user").head(10)
    ndcg, popular_ndcg = (dt.ranking_scores(test[PAIR], each)["ndcg"] for each in lists)
    return ndcg / popular_ndcg


@pytest.mark.parametrize("shape", [(12_000, 5000, 1500), (20_000, 800, 2500)])
@pytest.mark.parametrize("tail_index", [np.inf, 0.5])
def test_implicit_defaults_beat_popularity(shape, tail_index):
    table = dt.make_ratings(*shape, random_state=7).compute().drop_duplicates(PAIR)
    counts = np.floor(np.random.default_rng(0).random(len(table)) ** (-1 / tail_index))
    assert compute_gain_over_popularity(table.assign(rating=counts)) > 1


def test_short_histories_with_no_preferences_rank_nearly_as_popularity_does():
    """Popularity is the optimum here, so the factors can only approach it."""
    odds = 1 / (np.arange(3000) + 5)
    items = np.random.default_rng(0).choice(3000, 9000, p=odds / odds.sum())
    table = pd.DataFrame({"user": np.arange(9000) // 3, "item": items, "rating": 1.0})
    assert compute_gain_over_popularity(table.drop_duplicates(PAIR)) > 0.98


def test_popularity_biases_count_users_and_not_rows():
    pairs = np.array([(0, 0), (1, 0), (2, 0), (3, 1), (3, 1), (3, 1), (3, 1), (3, 2)])
    model = dt.ALS(2, implicit=True, random_state=0, n_shards=2).fit(pairs)
    users = np.array([3, 1, 1])
    expected = (1 + model.alpha_) * users / (model.alpha_ * users + 4)
    np.testing.assert_allclose(model.item_biases_, expected, rtol=1e-6)


def test_default_confidences_follow_the_documented_objective():
    model = fit(True, max_iter=8)
    scores = all_scores(model)
    sums = TABLE.pivot_table("rating", "user", "item", "sum", fill_value=0).to_numpy(float)
    assert model.rating_scale_ == pytest.approx(np.exp(np.log(sums[sums > 0]).mean()), rel=1e-5)
    confidence = 1 + 2 * model.alpha_ * sums / (sums + model.rating_scale_)
    squares = np.square(model.user_factors_).sum() + np.square(model.item_factors_).sum()
    total = (confidence * np.square((sums > 0) - scores)).sum() + model.regularization_ * squares
    assert model.report_.rounds["loss"].iloc[-1] == pytest.approx(total / len(TABLE), rel=1e-5)


def test_a_log_and_its_counts_in_any_unit_give_one_model(tmp_path):
    counts = TABLE.groupby(PAIR).size().rename("rating").reset_index()
    model = make(True, cg_steps=10).fit(TABLE[PAIR])
    scaled = fit(True, counts.assign(rating=counts["rating"] * 1e60), cg_steps=10)
    assert_same(scaled, model)
    dt.save(scaled, tmp_path / "model")
    folded = dt.load(tmp_path / "model").fold_in(counts[PAIR], counts["rating"] * 1e60)
    assert_same(folded, model)


def test_a_given_regularization_is_weighed_against_an_alpha_of_10():
    model = fit(True, regularization=30)
    assert model.alpha_ is None
    assert_same(model, fit(True, regularization=30, alpha=10))


@pytest.mark.realdata
def test_real_ratings_beside_biases_alone_and_implicit(real_data, tmp_path):
    pytest.importorskip("implicit")
    setup = Setup(tmp_path, real_data)
    assert next(peers.spark_ratings(setup)).met  # Spark would start only for the second result
    assert next(peers.citeulike(Setup(tmp_path, real_data, repeats=1))).met


@on_both
def test_the_form_of_the_input_does_not_matter(implicit, expected):
    ids, ratings = TABLE[PAIR].to_numpy(), TABLE["rating"].to_numpy()
    shuffled, chunks = TABLE.sample(frac=1, random_state=0), (0, 1, 1500, 0, 1499)
    narrow = TABLE.astype({"user": "category", "item": "UInt8", "rating": int})
    for pairs, values, n_shards in [
        (ids.tolist(), ratings.tolist(), 3),
        (ids.astype(float), ratings, 7),
        (da.from_array(ids, (chunks, 1)), da.from_array(ratings, 700), 2),
        (LAZY[PAIR].values, ratings, None),
        (shuffled[PAIR], shuffled["rating"], 2),
        (dd.from_pandas(narrow[PAIR], 3), narrow["rating"], 20),
    ]:
        model = make(implicit, n_shards=n_shards, aggregation_depth=3)
        assert_same(model.fit(pairs, values), expected[implicit])


@pytest.mark.parametrize(
    "ids",
    [
        [-(2**63), -1, 0, 2**60, 2**60 + 1],
        [0, 5, 2**63, 2**64 - 2, 2**64 - 1],
        [-1, 5, 2**63, 2**64, 2**100 + 1],
        ["", "007", "7", "7.0", "日本"],
    ],
)
def test_ids_are_kept_exactly(ids, tmp_path):
    pairs = [(user, item) for user in ids for item in ids]
    ratings = np.arange(25.0)
    lazy = da.from_array(np.array(pairs, object), (5, 2))
    dt.save(make(False, bias_regularization=0).fit(lazy, ratings), tmp_path / "model")
    model = dt.load(tmp_path / "model")
    assert model.users_.tolist() == model.items_.tolist() == ids
    np.testing.assert_allclose([model.predict([pair])[0] for pair in pairs], ratings, atol=1e-3)
    lists = model.recommend(ids[::-1], 1, exclude=pairs[4::5])
    assert lists[PAIR].to_dict("list") == {"user": ids[::-1], "item": [ids[3]] * 5}
    assert dt.ranking_scores(pairs[3:10:5], lists, 1)["recall"] == 1


@on_both
@pytest.mark.parametrize("regularization", [None, 0, 1e9])
def test_hard_cases_stay_finite(implicit, regularization):
    table = dt.make_ratings(60, 30, 4).compute()
    params = {"regularization": regularization, "bias_regularization": 0, "n_factors": 40}
    model = fit(implicit, table, max_iter=100, n_shards=1, **params)
    assert np.abs(all_scores(model)).max() < 100
    assert (model.report_.rounds["loss"].diff().dropna() < 1e-4).all()
    assert np.isfinite(fit(implicit, table[:1], n_shards=4, **params).predict([(0, 0)])).all()


def test_stopping_early():
    assert 2 < fit(True, tol=1e-3, max_iter=100).n_iter_ < 50
    assert make(False, tol=1e-3).fit(TABLE[PAIR], np.full(3000, 0.1)).n_iter_ < 4
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        fit(True, tol=1e-3, max_iter=2)


@on_both
def test_validation_stops_the_fit_and_keeps_the_best(implicit):
    noisy = TABLE.assign(rating=np.random.default_rng(0).permutation(TABLE["rating"]))
    train, test = dt.split_by_user(noisy, random_state=0)
    test = test[test["item"].isin(train["item"])]
    held = pd.concat([test, test.assign(user=-1)])
    model = make(implicit, n_factors=10, regularization=1, tol=1e-3, max_iter=50)
    model.fit(train[PAIR], train["rating"], validation=(held[PAIR[::-1]], held["rating"]))
    losses = model.report_.rounds["validation_loss"]
    assert losses.argmin() + 1 < model.n_iter_ < 50
    assert_same(
        model, fit(implicit, train, n_factors=10, regularization=1, max_iter=losses.argmin() + 1)
    )
    if not implicit:
        assert losses.min() == pytest.approx(
            np.square(model.predict(test[PAIR]) - test["rating"]).mean()
        )


@pytest.mark.parametrize(
    ("pairs", "ratings", "message"),
    [
        ([(1, 2), (None, 3)], [1, 2], "user id is missing"),
        (pd.DataFrame({"a": ["x", "y"], "b": ["z", None]}), [1, 2], "item id is missing"),
        (np.array([[1, 2], [1, np.nan]]), [1, 2], "item id is missing"),
        ([(1, 2), (1, 3)], [1, np.nan], "ratings contains NaN"),
        ([(1, 2), (1, 3)], ["a", "b"], "ratings must hold numbers"),
        ([(1, 2), (1, 3)], [1e300, -1e300], "too large"),
        ([(1, 2), (1, 3)], [1], "pairs has 2, ratings has 1"),
        ([(1, 2), (1, 3)], None, "implicit=True"),
        ([(1, 2, 3)], [1], "two columns, user then item, but it has 3"),
        (TABLE[PAIR[::-1]], TABLE["rating"], "Swap them"),
        (LAZY, LAZY["rating"], "but it has 4"),
        ([1, 2], [1, 2], "is not a table"),
        ([], [], "no rows"),
        ([(1, 2), ("a", 3)], [1, 2], "int and str values"),
        (da.from_array(np.array([(1, 2), ("a", 3)], object), (1, 2)), [1, 2], "Some user ids are"),
        ([(1, 2.5)], [1], "2.5 is not a whole number"),
        (np.array([[2.0**60, 1]]), [1], "holds exactly"),
        ([(True, 1)], [1], "have type bool"),
        (scipy.sparse.eye(2), None, "sparse matrix"),
    ],
)
def test_bad_input(pairs, ratings, message):
    with pytest.raises(ValueError, match=message):
        dt.ALS().fit(pairs, ratings)


def test_bad_feedback_and_settings():
    for ratings, message in [([0], "No rating is above 0"), ([1.7e9], "not times")]:
        with pytest.raises(ValueError, match=message):
            dt.ALS(implicit=True, alpha=10).fit([(1, 2)], ratings)
    with pytest.raises(ValueError, match="'n_factors' parameter"):
        dt.ALS(0).fit([(1, 2)], [1])
    with pytest.raises(ValueError, match="No pair in validation"):
        dt.ALS().fit([(1, 2)], [1], validation=([(1, 3)], [1]))
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        start_cluster(processes=False, memory_limit="1GB") as cluster,
        Client(cluster),
        pytest.raises(dt.ClusterError, match=r"50,000 users.*n_factors"),
    ):
        dt.ALS(4096, implicit=True).fit(np.arange(100_000).reshape(-1, 2))


@on_both
def test_copies_agree(implicit, expected, tmp_path):
    model = expected[implicit]
    dt.save(model, tmp_path / "model")
    for copy in (dt.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(*(m.recommend([3, -1], exclude=None) for m in (copy, model)))
        assert (copy.get_params(), str(copy.report_)) == (model.get_params(), str(model.report_))
    assert not np.allclose(fit(implicit, random_state=1).user_factors_, model.user_factors_)
    copy.item_factors_ = copy.item_factors_[:-1]
    dt.save(copy, tmp_path / "model")
    with pytest.raises(ValueError, match="differ in shape"):
        dt.load(tmp_path / "model")


def test_grid_search():
    search = GridSearchCV(make(False), {"regularization": [3, 1e4]}, cv=2)
    assert search.fit(TABLE[PAIR], TABLE["rating"]).best_params_ == {"regularization": 3}


@on_both
def test_on_disk_and_in_waves(implicit, expected, monkeypatch, tmp_path):
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: 1000)
    with dask.config.set({"temporary-directory": str(tmp_path), "num_workers": 2}):
        model = fit(implicit, LAZY, n_shards=5)
    assert_same(model, expected[implicit])
    assert not model.report_.fits_in_memory
    assert not list(tmp_path.iterdir())


def test_on_a_cluster(expected, client):
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda implicit: fit(implicit, LAZY, n_shards=3), expected))
    for model, other in zip(models, expected.values(), strict=True):
        assert_same(model, other)
        assert (model.report_.rounds["bytes_moved"] > 4 * 5 * 60).all()
    assert_nothing_left(client)
    tasks, counts = client.cluster.scheduler.tasks, []
    fit(True, LAZY, lambda _: counts.append(len(tasks)), max_iter=20)
    assert max(counts[10:]) <= max(counts[:10])
    with pytest.raises(Stop):
        fit(True, LAZY, at_round(2, stop))
    with pytest.raises(ValueError, match="item id is missing"):
        fit(True, LAZY.assign(item=LAZY["item"].where(LAZY["time"] != 2000)))


def test_a_killed_worker_changes_nothing(expected, own_client, monkeypatch):
    for implicit, is_due in [(False, True), (True, False)]:
        monkeypatch.setattr(
            training_loop.SnapshotSchedule, "is_due", lambda _, is_due=is_due: is_due
        )
        own_client.wait_for_workers(2)
        model = fit(implicit, LAZY, at_round(2, lambda: kill_a_worker(own_client)))
        assert_same(model, expected[implicit])
        assert model.report_.n_recoveries >= 1
        assert model.report_.rounds["round"].tolist() == [1, 2, 3, 4]
    assert_nothing_left(own_client)


@pytest.mark.parametrize("room", [1000, 1e9])
def test_workers_added_and_retired(room, expected, monkeypatch):
    monkeypatch.setattr(training_loop, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: room)
    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:

        def callback(record):
            if record.round == 1:
                cluster.scale(3)
                client.wait_for_workers(3)
            if record.round == 3:
                client.retire_workers(list(client.nthreads())[:1])

        assert_same(fit(True, LAZY, callback, n_shards=4), expected[True])
        assert_nothing_left(client)


@on_both
def test_a_checkpoint_resumes_on_other_shards(implicit, expected, tmp_path):
    with dask.config.set(num_workers=3), pytest.raises(Stop):
        fit(implicit, callback=at_round(2, stop), checkpoint_dir=tmp_path)
    assert fit(implicit, TABLE.assign(item=-TABLE["item"]), checkpoint_dir=tmp_path).n_iter_ == 4
    with dask.config.set(num_workers=2):
        model = fit(implicit, checkpoint_dir=tmp_path)
    assert_same(model, expected[implicit])
    assert model.report_.rounds["round"].tolist() == [3, 4]
    assert not list(tmp_path.iterdir())


def test_an_interrupt_between_half_steps_loses_nothing(expected, tmp_path, monkeypatch):
    penalty, calls = Factors.penalty, []

    def interrupt_once(*args):
        calls.append(None)
        return stop() if len(calls) == 6 else penalty(*args)

    monkeypatch.setattr(Factors, "penalty", interrupt_once)
    with pytest.raises(Stop):
        fit(True, n_shards=1, checkpoint_dir=tmp_path)
    model = fit(True, n_shards=1, checkpoint_dir=tmp_path)
    assert len(calls) == 9
    assert_same(model, expected[True])
    assert (
        model.report_.rounds["loss"].tolist() == expected[True].report_.rounds["loss"][2:].tolist()
    )
