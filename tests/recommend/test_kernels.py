"""Each kernel beside a plain twin."""

import numpy as np
import pytest

from dasktrain.buckets import Buckets, cut_evenly, find_ranges
from dasktrain.recommend import blocks
from dasktrain.recommend.solving import Factors, Problem, solve
from dasktrain.recommend.top import Catalogue
from tests.recommend.ratings import on_both


def random_entries(n_entries, n_rows, n_columns):
    rng = np.random.default_rng(0)
    rows = (n_rows * rng.random(n_entries) ** 3).astype(int)
    return blocks.make_entries(
        rows, rng.integers(n_columns, size=n_entries), rng.normal(size=n_entries)
    )


def test_buckets_keep_the_order():
    keys = np.random.default_rng(0).integers(1, 6, 50)
    buckets = Buckets.sort(np.arange(50), keys, 8)
    assert [buckets.take(b).tolist() for b in range(8)] == [
        np.flatnonzero(keys == b).tolist() for b in range(8)
    ]


@pytest.mark.parametrize("add_repeats", [False, True])
def test_a_block_has_its_entries(add_repeats):
    entries = random_entries(200, 30, 40)
    dense = np.zeros((32, 45))
    np.add.at(dense, (entries["row"], entries["column"]), entries["value"])
    entries["row"] += 100
    block = blocks.build(np.split(entries, [50, 50]), range(100, 132), 45, add_repeats)
    used = block.used
    assert len(block.values) == (np.count_nonzero(dense) if add_repeats else 200)
    rows = np.repeat(np.arange(32), np.diff(block.indptr))
    rebuilt = np.zeros_like(dense)
    np.add.at(rebuilt, (rows, used[block.columns]), block.values)
    np.testing.assert_allclose(rebuilt, dense, atol=1e-6)
    np.testing.assert_array_equal(used, np.flatnonzero(dense.any(axis=0)))


@pytest.mark.parametrize("starts", [[0, 0, 7, 7, 25, 45, 45], [0, 1, 2, 9000, 9001, 100_000]])
def test_find_ranges(starts):
    rows = np.arange(starts[-1], dtype=np.int32)
    expected = np.arange(len(starts) - 1).repeat(np.diff(starts))
    np.testing.assert_array_equal(find_ranges(np.array(starts), rows), expected)


def test_blocks_have_even_work():
    counts = (1e5 / np.arange(1, 5001)).astype(int)
    starts = cut_evenly(counts, 4)
    work = np.add.reduceat(counts, starts[:-1])
    assert (starts[0], starts[-1]) == (0, 5000)
    assert work.max() < 1.1 * work.mean()


def equations(implicit, y, other_biases, values, gram):
    """Return A, b and c of one row's objective, x'Ax - 2b'x + c. An explicit x ends in its bias."""
    if implicit:
        pulls = (1 + abs(values)) * (values > 0)
        return gram + y.T * abs(values) @ y + 0.7 * np.eye(y.shape[1]), pulls @ y, pulls.sum()
    y, targets = np.column_stack([y, np.ones(len(y))]), values - other_biases
    return y.T @ y + np.diag([0.7] * (y.shape[1] - 1) + [2]), targets @ y, targets @ targets


@on_both
@pytest.mark.parametrize(("n_factors", "n_steps"), [(3, 1), (3, 10), (21, 2), (21, 60)])
def test_solving_rows(implicit, n_factors, n_steps):
    block = blocks.build([random_entries(4000, 40, 3000)], range(41), 3000, True)
    assert np.diff(block.indptr)[0] > 900
    own = Factors.random(range(41), n_factors, 0.3, 1)
    others = Factors.random(range(len(block.used)), n_factors, 0.5, 2)
    others.biases[:] = np.linspace(-1, 1, len(block.used))
    gram = others.gram() if implicit else None
    new, loss = solve(block, own, others, gram, Problem(n_factors, implicit, 0.7, 2.0, n_steps))
    assert not new.table[:, n_factors:].any()
    ys, expected = others.table[:, :n_factors].astype(float), 0
    for row in range(41):
        at = slice(*block.indptr[row : row + 2])
        columns = block.columns[at]
        A, b, c = equations(
            implicit, ys[columns], others.biases[columns], block.values[at], ys.T @ ys
        )
        x, start = (
            np.append(f.table[row, :n_factors], f.biases[row])[: len(b)] for f in (new, own)
        )
        assert x @ A @ x - 2 * b @ x <= start @ A @ start - 2 * b @ start
        expected += x @ A @ x - 2 * b @ x + c
        if n_steps > n_factors:
            np.testing.assert_allclose(x, np.linalg.solve(A, b), atol=2e-4)
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("n_queries", "k"), [(3, 1), (3, 1300), (600, 7)])
def test_the_best_items(n_queries, k):
    rng = np.random.default_rng(0)
    # Whole numbers make the products exact, and tie often.
    vectors = (rng.integers(-2, 3, (1300, 4)) * rng.integers(1, 9, (1300, 1))).astype(np.float32)
    queries = rng.integers(-2, 3, (n_queries, 4)).astype(np.float32)
    barred = rng.random((n_queries, 1300)) < np.linspace(0, 1, n_queries)[:, None]
    catalogue = Catalogue.of(vectors, n_queries)
    owners, rows = np.nonzero(barred[:, catalogue.items])
    items, scores = catalogue.best(queries, Buckets.sort(rows.astype("i4"), owners, n_queries), k)
    products = np.where(barred, -np.inf, queries @ vectors.T)
    order = np.argsort(-products, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(scores, np.take_along_axis(products, order, axis=1))
    np.testing.assert_array_equal(items, np.where(scores > -np.inf, order, -1))
