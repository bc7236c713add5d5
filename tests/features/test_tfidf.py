import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer

import dasktrain as dt
from tests.helpers import lazy, planted, without_sizes

X, _ = planted()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "l1"},
        {"norm": None, "smooth_idf": False},
        {"use_idf": False, "sublinear_tf": True},
    ],
    ids=str,
)
def test_agrees_with_scikit_learn(options):
    expected = TfidfTransformer(**options).fit_transform(X).toarray()
    model = dt.TfidfTransformer(**options)
    np.testing.assert_allclose(model.fit_transform(X).toarray(), expected)
    for rows in (without_sizes(lazy(X, ((0, *[20] * 15), -1))), lazy(X, (70, 5))):
        found = model.fit_transform(rows).map_blocks(lambda block: block.todense(), meta=X)
        np.testing.assert_allclose(found.compute(), expected)


def test_signs_from_hashing_are_kept_and_the_input_is_not_changed():
    signs, model = (-1) ** np.arange(12), dt.TfidfTransformer(sublinear_tf=True)
    rows = sp.csr_array(X * signs)
    found = model.fit_transform(rows)
    np.testing.assert_allclose(found.toarray(), model.fit_transform(X).toarray() * signs)
    found.indices[:] = 0
    np.testing.assert_array_equal(rows.toarray(), X * signs)


def test_an_unseen_column_stays_finite():
    model = dt.TfidfTransformer(smooth_idf=False, norm=None).fit([[1, 0], [1, 0]])
    np.testing.assert_allclose(model.transform([[0, 1]]).toarray(), [[0, 1 + np.log(2)]])
