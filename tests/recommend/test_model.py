import copy

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import dasktrain as dt
from dasktrain.recommend import serving
from tests.recommend.ratings import PAIR, TABLE, all_scores, fit, on_both

SEEN = TABLE[PAIR]


@pytest.fixture(scope="module")
def models():
    return {implicit: fit(implicit, max_iter=30, cg_steps=10) for implicit in (False, True)}


def plain_lists(model, seen, k):
    scores = pd.DataFrame(all_scores(model), model.users_, model.items_).stack()
    scores = (
        scores.drop(list(seen.itertuples(index=False))).rename_axis(PAIR).reset_index(name="score")
    )
    ranked = scores.sort_values(["user", "score"], ascending=[True, False])
    return ranked.groupby("user").head(k).reset_index(drop=True)


@on_both
def test_predictions_keep_their_container(implicit, models):
    model, pairs = models[implicit], SEEN[::7]
    at = np.searchsorted(model.users_, pairs["user"]), np.searchsorted(model.items_, pairs["item"])
    expected = pd.Series(all_scores(model)[at], pairs.index, name="prediction")
    for given in (pairs, pairs[PAIR[::-1]], pairs.astype(str), pairs.set_axis(["a", "b"], axis=1)):
        pd.testing.assert_series_equal(model.predict(given), expected)
    pd.testing.assert_series_equal(model.predict(dd.from_pandas(pairs, 3)).compute(), expected)
    np.testing.assert_allclose(
        model.predict(da.from_array(pairs.to_numpy(), 100)).compute(), expected
    )
    assert model.predict([]).shape == (0,)
    with pytest.raises(ValueError, match="but user and item are"):
        model.predict(pairs.set_axis(["item", "other"], axis=1))


def test_unseen_users_and_items(models):
    model, (user, item) = models[False], SEEN.iloc[0]
    biases = [
        model.item_biases_[model.items_ == item][0],
        model.user_biases_[model.users_ == user][0],
        0,
    ]
    unseen = [(-1, item), (user, 2**70), (-1, -1)]
    np.testing.assert_allclose(model.predict(unseen), model.mean_ + np.array(biases, float))
    assert models[True].predict(unseen)[1:].tolist() == [0, 0]
    popular = SEEN.drop_duplicates()["item"].value_counts().index[:5]
    assert models[True].recommend(-1, 1, exclude=None)["item"].isin(popular).all()
    for model in models.values():
        lists = model.recommend(-1, 4, exclude=None)
        np.testing.assert_allclose(lists["score"], model.predict(lists[PAIR]), rtol=1e-5)
        rest = model.recommend([-1], 3, exclude=lists[PAIR][:1])
        assert rest["item"].tolist() == lists["item"][1:].tolist()
        similar = model.similar_items(-1, 4)
        assert (similar["similar"].tolist(), similar["score"].sum()) == (lists["item"].tolist(), 0)


def test_integers_are_not_matched_to_text():
    model = fit(True, TABLE.astype({"item": str}))
    with pytest.raises(ValueError, match="item ids are strings"):
        model.predict(SEEN)
    assert model.predict([("07", "1"), ("x", "1"), ("7", "1")]).tolist()[1:] == [
        model.predict([(user, "1")])[0] for user in (-1, 7)
    ]


@on_both
@pytest.mark.parametrize("k", [3, 1000])
def test_recommendations(implicit, k, models, monkeypatch):
    model = models[implicit]
    expected = plain_lists(model, SEEN, k)
    pd.testing.assert_frame_equal(model.recommend(k=k, exclude=SEEN), expected, atol=1e-5)
    monkeypatch.setattr(serving, "_PART_ROWS", 100 * k // 3)
    monkeypatch.setattr(serving, "_MAX_SLICE_TASKS", 10)
    lazy = model.recommend(k=k, exclude=dd.from_pandas(SEEN[PAIR[::-1]], 7))
    assert lazy.dtypes.equals(expected.dtypes)
    pd.testing.assert_frame_equal(lazy.compute().reset_index(drop=True), expected, atol=1e-5)


def test_recommendations_for_some_users(models, client):
    model = models[True]
    expected = plain_lists(model, SEEN, 2).set_index("user").loc[[9, 4]].reset_index()
    for users in ([9, 4, 9], np.array([9, 4]), dd.from_pandas(pd.Series([9, 9, 4]), 2)):
        lists = model.recommend(users, 2, exclude=SEEN.to_numpy())
        lists = lists.compute().reset_index(drop=True) if hasattr(users, "dask") else lists
        pd.testing.assert_frame_equal(lists, expected, atol=1e-5)
    assert model.recommend([], exclude=SEEN).shape == (0, 3)
    assert len(model.recommend(9, exclude=[])) == 10


def test_bad_requests(models):
    with pytest.raises(TypeError, match="exclude"):
        models[True].recommend()
    with pytest.raises(NotFittedError):
        dt.ALS().recommend(exclude=None)
    for request, message in [
        ({"k": 0}, "'k' parameter"),
        ({"users": [1, None]}, "user id is missing"),
        ({"users": SEEN}, "not a table"),
        ({"exclude": TABLE}, "exclude must have two columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            models[True].recommend(**{"exclude": None} | request)


def test_similar_items():
    model = fit(True, regularization=5)
    units = model.item_factors_ / np.linalg.norm(model.item_factors_, axis=1, keepdims=True)
    cosines = units @ units.T - 9 * np.eye(len(units))
    found = model.similar_items(k=3, min_ratings=0)
    np.testing.assert_array_equal(
        found["similar"], model.items_[np.argsort(-cosines)[:, :3]].ravel()
    )
    np.testing.assert_allclose(found["score"], np.sort(cosines)[:, :-4:-1].ravel(), atol=1e-5)
    assert model.similar_items(model.items_[0], 3, min_ratings=0).equals(found[:3])
    common = model.items_[model.item_counts_ >= 100]
    assert set(model.similar_items(min_ratings=100)["similar"]) == set(common)


@on_both
def test_a_user_folded_in_is_as_if_trained(implicit, models):
    trained, model = models[implicit], copy.copy(models[implicit])
    twins = TABLE[TABLE["user"] < 20].assign(user=lambda rows: rows["user"] - 1000)
    rows = pd.concat([twins, twins[:1].assign(item=-1), TABLE[TABLE["user"] == 3].assign(user=50)])
    lazy = dd.from_pandas(rows.reset_index(), 2)
    assert model.fold_in(lazy[PAIR], lazy["rating"]) is model
    assert len(model.users_) == len(trained.users_) + 20
    expected = all_scores(trained)[[*range(20), *range(50), 3, *range(51, 120)]]
    np.testing.assert_allclose(all_scores(model), expected, atol=1e-3)
    for pairs, message in [([(1, -1)], "None of the items"), ([("a", 1)], "Some user ids")]:
        with pytest.raises(ValueError, match=message):
            model.fold_in(pairs, [1])


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_large_model_reaches_the_workers_outside_the_graph(models, client):
    model = copy.copy(models[True])
    for name in ("user_factors_", "item_factors_"):  # 3 MB or more each
        setattr(model, name, np.pad(getattr(model, name), [(0, 0), (0, 40_000)]))
    model._typical = np.pad(model._typical, (0, 40_000))
    seen = dd.from_pandas(SEEN, 2)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1MB"}):
        lists, scores = model.recommend(exclude=seen).compute(), model.predict(seen).compute()
    pd.testing.assert_frame_equal(lists.reset_index(drop=True), model.recommend(exclude=SEEN))
    np.testing.assert_allclose(scores, model.predict(SEEN))
