"""Each kernel beside a reference implementation."""

import numpy as np
import pytest

from dasktrain.boosting import histograms, objectives
from dasktrain.boosting.binning import Bins
from dasktrain.boosting.forest import NODE, Forest
from dasktrain.boosting.partitioning import create_partition, create_routes, route_rows
from dasktrain.boosting.splitting import SPLIT, Limits, find_split
from dasktrain.matrix import Matrix

CATEGORICAL = 3


def make_features(n_rows, seed=0):
    """Normal, sparse, few-valued, categorical and extreme columns, some missing; and 12 more."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 17))
    X[:, 1] *= rng.random(n_rows) < 0.2
    X[:, 2:4] = rng.integers([-2, 0], [3, 7], (n_rows, 2))
    X[:, 4] = rng.choice([-np.inf, -1e308, 0, 5e-324, 1e308, np.inf], n_rows)
    X[:, :4][rng.random((n_rows, 4)) < 0.1] = np.nan
    X[:, 5] = 7
    return X


def find_bins(X, max_bins=32, sparse=False):
    matrix = Matrix.from_dense(X)
    return Bins.of(matrix.to_sparse() if sparse else matrix, [CATEGORICAL], max_bins, 1)


def compute_reference_bins(X, bins):
    edges = np.split(bins.edges, bins.offsets[1:-1])
    return np.array(
        [values.searchsorted(x) for values, x in zip(edges, X.T[bins.columns], strict=True)]
    ).T


@pytest.mark.parametrize("max_bins", [2, 32, 255])
def test_bins_are_even_and_the_same_for_sparse_rows(max_bins):
    X = make_features(3000)
    bins = find_bins(X, max_bins)
    np.testing.assert_equal(vars(bins), vars(find_bins(X, max_bins, sparse=True)))
    assert 5 not in bins.columns
    table = compute_reference_bins(X, bins)
    counts = np.bincount(table[:, -1])
    assert len(counts) == max_bins
    assert np.ptp(counts) <= 1
    assert len(set(table[:, 4])) == min(6, max_bins)
    unseen = make_features(300, seed=1)
    unseen[0, CATEGORICAL] = 200
    np.testing.assert_array_equal(
        bins.apply(Matrix.from_dense(unseen), False).values, compute_reference_bins(unseen, bins)
    )


@pytest.mark.parametrize(
    ("sparse", "max_bins", "wide"), [(False, 32, False), (False, 255, True), (True, 255, False)]
)
def test_histograms_are_exact_at_the_largest_values(sparse, max_bins, wide):
    """The larger node has more rows than packed sums can hold."""
    X, rng = make_features(75_000), np.random.default_rng(1)
    bins = find_bins(X[:3000], max_bins)
    layout, codes = bins.create_layout(sparse, {}), compute_reference_bins(X, bins)
    units, active = (
        histograms.Units.choose(1.999, 1.999, 2 * len(X), wide),
        rng.random(len(X)) < 0.99,
    )
    derivatives = np.array([rng.choice([-1.5, 1.875], len(X)), np.full(len(X), 1.875)])
    splits, requests = np.zeros(1, SPLIT), np.array([[1, 0, -1], [2, -1, -1]], np.int32)
    splits["column"], splits["left"], splits["left_bins"][0, 0] = 6, 1, 1
    rows, sums = (
        bins.apply(Matrix.from_dense(X), sparse).view_rows(),
        np.ones((2, len(bins.edges) + 1, 3), int),
    )
    state = create_partition(len(X), 3, active), histograms.Workspace.create(layout, 2, wide)
    for accumulate in (False, True):
        histograms.build_histograms(
            rows, layout, derivatives, units, splits, requests, *state, accumulate, sums
        )
    slots = np.c_[codes + bins.offsets[:-1], np.full(len(X), len(bins.edges))]
    terms = np.c_[derivatives.T / units[:2], np.ones(len(X))].astype(np.int64)
    for goes_left, histogram in zip((True, False), sums, strict=True):
        selected, expected = active & ((codes[:, 6] == 0) == goes_left), np.zeros_like(histogram)
        for k in range(3):
            repeated = np.repeat(terms[selected, k], slots.shape[1])
            np.add.at(expected[:, k], slots[selected].ravel(), 2 * repeated)
        expected[bins.zeros] *= not sparse
        np.testing.assert_array_equal(histogram, expected)


def make_random_tree(bins, rng, n_splits=12):
    tree = np.zeros(2 * n_splits + 1, NODE)
    tree["left"], tree["threshold"], tree["missing_left"] = np.arange(len(tree)), np.inf, True
    tree["value"], leaves = rng.normal(size=len(tree)), [0]
    for left in range(1, len(tree), 2):
        node, j = tree[leaves.pop(rng.integers(len(leaves)))], rng.integers(6)
        node["left"], node["feature"], node["missing_left"] = left, bins.columns[j], rng.integers(2)
        node["threshold"] = bins.edges[rng.integers(bins.offsets[j], bins.offsets[j + 1] - 1)]
        node["categorical"], node["categories"][0] = bins.categorical[j], rng.integers(128)
        tree["depth"][left : left + 2] = node["depth"] + 1
        leaves += [left, left + 1]
    return tree


def find_reference_leaf(tree, row, at=0):
    node = tree[at]
    if node["left"] == at:
        return at
    x = row[node["feature"]]
    if node["categorical"]:
        left = x in np.flatnonzero(np.unpackbits(node["categories"], bitorder="little"))
    else:
        left = node["missing_left"] if np.isnan(x) else x <= node["threshold"]
    return find_reference_leaf(tree, row, node["left"] + (not left))


@pytest.mark.parametrize("sparse", [False, True])
def test_raw_and_binned_rows_reach_the_same_leaves(sparse):
    X, rng = make_features(301), np.random.default_rng(2)
    bins, matrix = find_bins(make_features(200, seed=3)), Matrix.from_dense(X)
    trees = [make_random_tree(bins, rng) for _ in range(4)]
    expected = np.array([[find_reference_leaf(tree, row) for tree in trees] for row in X])
    forest, rows = Forest.of(trees, np.array([1.0, 2.0])), matrix.to_sparse() if sparse else matrix
    np.testing.assert_array_equal(forest.leaves(rows), expected)
    values = forest.nodes["value"][expected + forest.roots[:-1]]
    np.testing.assert_allclose(forest.raw(rows), values[:, :2] + values[:, 2:] + [1, 2])
    layout, binned = bins.create_layout(sparse, {}), bins.apply(matrix, sparse).view_rows()
    leaves = np.zeros(expected.shape, np.float32)
    for index, tree in enumerate(trees):
        routes = create_routes(tree, layout)
        partition = create_partition(len(X), len(tree), rng.random(len(X)) < index / 3)
        values = routes.leaves.astype(float)
        route_rows(binned, layout, routes, routes.inner, partition, values, index, leaves)
    np.testing.assert_array_equal(leaves, expected)


@pytest.mark.parametrize("column", range(5))
def test_the_split_is_the_best_that_a_search_of_all_finds(column):
    X, rng = make_features(400), np.random.default_rng(column)
    bins, gradient = find_bins(X), rng.integers(-100, 100, 400) + 40 * np.isnan(X[:, column])
    table, limits = (
        compute_reference_bins(X, bins),
        Limits(1.0, 1.0, 2.0, 15.0, 0.0, 0.0, 0.0, -np.inf, np.inf),
    )
    histogram = np.zeros((len(bins.edges) + 1, 3), np.int64)
    for slots in (table[:, column] + bins.offsets[column], np.full(400, -1)):
        np.add.at(histogram, slots, np.c_[gradient, np.ones((400, 2), int)])
    values, missing = table[:, column], np.isnan(X[:, column])
    if column == CATEGORICAL:
        sides = [(mask >> values) & 1 == 1 for mask in range(256)]
    else:
        sides = [(values <= b) & ~missing | missing & m for b in range(32) for m in (False, True)]

    def score(rows):
        return gradient[rows].sum() ** 2 / (rows.sum() + 2) / 2

    best = max(score(s) + score(~s) for s in sides if 15 <= s.sum() <= 385) - score(values >= 0)
    split, layout = np.zeros(1, SPLIT)[0], bins.create_layout(False, {})
    find_split(histogram, 0, tuple(histogram[-1]), layout, np.array([column]), limits, split)
    assert split["gain"] == pytest.approx(best)
    left = np.unpackbits(split["left_bins"], bitorder="little")[values] == 1
    if column != CATEGORICAL:
        expected = np.where(missing, split["missing_left"], X[:, column] <= split["threshold"])
        np.testing.assert_array_equal(left, expected)
    assert split["left_sums"].tolist() == [gradient[left].sum(), left.sum(), left.sum()]


@pytest.mark.parametrize(
    "objective",
    [
        objectives.Objective(np.ones(1)),
        objectives.Huber(np.ones(1), 0.7),
        objectives.Quantile(np.ones(1), 0.2),
        objectives.Poisson(np.ones(1)),
        objectives.Logistic(np.ones(1)),
        objectives.Softmax(np.array([0.5, -1, 0])),
    ],
    ids=lambda objective: type(objective).__name__,
)
def test_gradients_are_the_derivatives_of_the_losses(objective):
    rng, width = np.random.default_rng(0), len(objective.baseline)
    margins = (rng.integers(-500, 500, (50, width)) / 64 + 2**-8).astype(np.float32)
    target = rng.integers(0, max(2, width), 50).astype(np.uint8)
    step = np.eye(width, dtype=np.float32)[-1] * np.float32(2**-12)
    above, below = (objective.losses(margins + sign * step, target) for sign in (1, -1))
    derivatives = np.empty((1, 2, 50))
    objective.compute_derivatives(margins, target, width - 1, derivatives)
    gradient, hessian = derivatives[0]
    np.testing.assert_allclose(gradient, (above - below) * 2**11, rtol=1e-6, atol=1e-8)
    assert (hessian > 0).all()


def test_a_poisson_leaf_takes_the_logarithm_of_a_positive_step():
    steps = np.array([-2, 0, 1e-20, 0.3, 1, 2.5, 1e12])
    values = objectives.Poisson(np.ones(1)).compute_leaf_values(steps)
    np.testing.assert_allclose(values, [-2, *np.log1p(steps[1:])], rtol=1e-10)
