import numpy as np
import pytest

import dasktrain as dt

PAIR = ["user", "item"]
TABLE = dt.make_ratings(3000, 120, 60).compute(scheduler="sync")
on_both = pytest.mark.parametrize("implicit", [False, True], ids=["explicit", "implicit"])


def make(implicit, **params):
    defaults = {"n_factors": 5, "max_iter": 4, "tol": None, "random_state": 0}
    return dt.ALS(implicit=implicit, **defaults | params)


def fit(implicit, table=TABLE, callback=None, **params):
    return make(implicit, **params).fit(table[PAIR], table["rating"], callback=callback)


def all_scores(model):
    products = model.user_factors_.astype(float) @ model.item_factors_.T
    return products + model.user_biases_[:, None] + model.item_biases_ + model.mean_


def assert_same(model, other):
    """To float32's rounding: sums over shards are taken in another order."""
    np.testing.assert_array_equal(model.users_, other.users_)
    np.testing.assert_array_equal(model.items_, other.items_)
    for name in ("user_factors_", "item_factors_", "user_biases_", "item_biases_"):
        np.testing.assert_allclose(getattr(model, name), getattr(other, name), atol=1e-4)
