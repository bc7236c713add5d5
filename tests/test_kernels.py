"""Each kernel against a plain twin. ``test_project`` runs these again with bounds checks on."""

import numpy as np
import pytest
import scipy.sparse as sp
from dask.sizeof import sizeof

from dasktrain import losses
from dasktrain.index_set import IndexSet
from dasktrain.inputs.chunks import as_matrix
from dasktrain.linear.blocks import Block, totals
from dasktrain.linear.solvers import dual
from dasktrain.linear.solvers.hessians import hessian
from dasktrain.linear.solvers.local import Coupling, RoundConfig
from dasktrain.linear.solvers.preconditioner import Preconditioner
from dasktrain.linear.solvers.problem import Baseline, Model, Problem
from dasktrain.matrix import Matrix
from dasktrain.penalties import Penalty
from dasktrain.sampling import Sampler
from dasktrain.sums import SparseSum, add, pick_rows
from dasktrain.vectors import combine, dot_each

rng = np.random.default_rng(0)


@pytest.mark.parametrize("size", [1, 64, 1000, 100_001, 2**31 - 1])
@pytest.mark.parametrize("n_values", [0, 1, 50, 5000])
def test_index_sets(size, n_values):
    draws = [rng.integers(size, size=n).astype(np.int32) for n in (n_values, 3, n_values)]
    sets = [IndexSet.of(values, size) for values in draws]
    union, expected = IndexSet.union(sets), np.unique(np.concatenate(draws))
    np.testing.assert_array_equal(union.members(), expected)
    assert union.count == len(expected)
    assert union.packed.nbytes <= min(4 * len(expected), size / 8 + 8) + 8
    rank = {member: i for i, member in enumerate(np.unique(draws[0]).tolist())}
    for values in (expected, draws[1]):
        assert sets[0].locate(values).tolist() == [rank.get(v, -1) for v in values.tolist()]


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("n_rows", [0, 10, 2000, 9950])
def test_sums_stay_sparse_until_dense_is_smaller(width, n_rows):
    expected, parts = np.zeros((10_000, width)), []
    for _ in range(3):
        rows = np.sort(rng.choice(10_000, n_rows, replace=False)).astype(np.int32)
        values = rng.normal(size=(n_rows, width))
        expected[rows] += values
        parts.append(SparseSum.of(rows, values, 10_000))
    total, count = add([(parts[0], 1), None, add([(parts[1], 1), (parts[2], 1)])])
    np.testing.assert_allclose(total.dense(), expected, atol=1e-12)
    assert count == 3
    assert (total.support is None) == (n_rows == 9950)
    assert sizeof(total) <= min(expected.nbytes, 3 * n_rows * (8 * width + 4)) + 200


@pytest.mark.parametrize("count", [0, 3, 17])
def test_combinations_and_products_of_many_vectors(count):
    source, factors = rng.normal(size=2500), rng.normal(size=count)
    matrix = rng.normal(size=(count, 2500)).astype(np.float32)
    expected = 2 * source + factors @ matrix
    np.testing.assert_allclose(dot_each(list(matrix), source), matrix @ source)
    np.testing.assert_allclose(combine(2.0, source, factors, list(matrix), source), expected)


@pytest.mark.parametrize(("width", "l2"), [(1, 0.0), (3, 0.5)])
def test_preconditioner(width, l2):
    squares = rng.integers(0, 3, 1500).astype(float)
    target, other = rng.normal(size=(2, 1500, width))
    diagonal = (0.1 * squares + np.r_[np.full(1499, l2), 0])[:, None]
    inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)
    preconditioner, expected = Preconditioner(squares, 0.1, l2, width, width), target * inverse
    assert preconditioner.apply(target, other) == pytest.approx((other**2 * inverse).sum())
    assert preconditioner.compute_squared_norm(other) == pytest.approx((other**2 * inverse).sum())
    np.testing.assert_allclose(target, expected)


def test_picking_rows():
    table = np.arange(6.0).reshape(3, 2) + 1
    assert pick_rows(table, np.array([2, -1], np.int32)).tolist() == [[5, 6], [0, 0]]


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_matrix(form, dtype, n_outputs):
    dense = (rng.normal(size=(40, 200)) * (rng.random((40, 200)) < 0.03)).astype(dtype)
    dense[[0, 7, 39]] = 0
    X, exact = as_matrix(form(dense), 200), dense.astype(float)
    weights, factors, weight = (
        rng.normal(size=(200, n_outputs)),
        rng.normal(size=(40, n_outputs)),
        rng.random(40),
    )

    def same(found, expected):
        np.testing.assert_allclose(found, expected, atol=1e-12)  # float64 sums, whatever the input

    same(X.dot(weights), exact @ weights)
    same(X.transpose_dot(factors), exact.T @ factors)
    same(X.moments(weight), np.c_[weight @ (exact != 0), weight @ exact**2])
    same(
        X.column_sums(np.array([199, -1, 3]), weight)[[0, 2]],
        np.c_[weight @ exact, weight @ exact**2][[199, 3]],
    )
    rows = np.array([39, 3, 3, 0, 20])
    narrow, columns = X[rows].compact()
    same(narrow.dot(weights[columns]), exact[rows] @ weights)
    same(X.used_columns(rows).members(), columns)
    same(X[rows[:0]].dot(weights), np.empty((0, n_outputs)))
    same(Matrix.concatenate([X[:9], X[9:9], X[9:].to_sparse()]).dot(weights), exact @ weights)


@pytest.mark.parametrize(
    ("n_rows", "batch_size"), [(1000, 100), (1000, 1), (997, 31), (50, 35), (9, 9)]
)
def test_batches_do_not_depend_on_shards_and_are_unbiased(n_rows, batch_size):
    sampler = Sampler(n_rows, batch_size, 5)
    short = n_rows // batch_size
    n_steps = short if n_rows % batch_size == 0 else short * (short + 1)
    weight = np.zeros(n_rows)
    for step in range(n_steps):
        rows, weights = sampler.draw(step, 0, n_rows)
        assert len(set(rows)) == batch_size
        parts = [sampler.draw(step, a, b)[0] + a for a, b in ((0, 1), (1, 7), (7, n_rows))]
        np.testing.assert_array_equal(np.concatenate(parts), rows)
        np.testing.assert_array_equal(
            np.flatnonzero(sampler.contains(step, np.arange(n_rows))), rows
        )
        weight[rows] += weights
    np.testing.assert_allclose(weight, n_steps * batch_size / n_rows)


def test_drawing_skips_rows():
    rows, _ = Sampler(10**12, 1000, 0).draw(3, 5 * 10**11, 10**12)
    assert len(rows) == 500


@pytest.mark.parametrize(
    ("loss", "n_outputs"),
    [
        (losses.Huber(), 1),
        (losses.Huber(0.7), 1),
        (losses.Softmax(np.array([1, 2, 0.5])), 3),
        (losses.OneVsRest(losses.Logistic(), np.array([1, 2])), 1),
        (losses.OneVsRest(losses.Hinge(), np.array([1, 2, 0.5])), 3),
        (losses.OneVsRest(losses.HuberMargin(0.7), np.array([1, 2])), 1),
    ],
)
def test_slopes_are_derivatives(loss, n_outputs):
    raw, direction = rng.normal(size=(2, 50, n_outputs)) * 2
    args = rng.integers(max(2, n_outputs), size=50), rng.random(50)
    numerical = (
        loss(raw + 1e-7 * direction, *args)[0] - loss(raw - 1e-7 * direction, *args)[0]
    ) / 2e-7
    assert (loss(raw, *args)[1] * direction).sum() == pytest.approx(numerical, abs=1e-5)
    assert np.isfinite(loss(raw * 1e4, *args)[0])


SMOOTH = [
    (losses.Huber(), 1),
    (losses.Poisson(), 1),
    (losses.OneVsRest(losses.Logistic(), np.array([1, 2])), 1),
    (losses.OneVsRest(losses.SquaredHinge(), np.array([1, 2])), 1),
    (losses.OneVsRest(losses.SquaredHinge(), np.array([1, 2, 0.5])), 3),
    (losses.Softmax(np.array([1, 2, 0.5])), 3),
]


def _labelled(n_outputs, density):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 40)) * (rng.random((50, 40)) < density)
    matrix = Matrix.from_dense(X) if density == 1 else Matrix.from_dense(X).to_sparse()
    narrow, columns = matrix.compact()
    block = Block(0, narrow, columns, rng.integers(0, max(2, n_outputs), 50), rng.random(50))
    return X, block, rng.normal(size=(41, n_outputs)) / 5


@pytest.mark.parametrize("density", [0.05, 0.5, 1])
@pytest.mark.parametrize(("loss", "n_outputs"), SMOOTH)
def test_gradients_and_hessians_against_plain_ones(loss, n_outputs, density):
    X, block, point = _labelled(n_outputs, density)
    centre = np.r_[1.0, 2.0, np.zeros(38)]
    rows = np.c_[X - centre, np.ones(50)]

    def plain(at):
        value, slope = loss(rows @ at, block.target, block.weight)
        return value, rows.T @ slope, slope

    model = point[:-1], point[-1] - centre @ point[:-1]
    value, _, slope = plain(point)
    found = totals(block, loss, *model)
    assert found.loss == pytest.approx(value)
    np.testing.assert_allclose(found.gradient.dense(), X.T @ slope, atol=1e-12)
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    expected = [(plain(point + step)[1] - plain(point - step)[1]).ravel() / 2e-6 for step in steps]
    np.testing.assert_allclose(hessian(block, loss, *model, centre, None), expected, atol=1e-6)


@pytest.mark.parametrize("density", [0.05, 1])
@pytest.mark.parametrize(("loss", "n_outputs"), SMOOTH)
def test_dual_steps_solve_a_shards_own_problem(loss, n_outputs, density):
    """At its solution each slope is the loss's own, at the model that the slopes give."""
    X, block, point = _labelled(n_outputs, density)
    problem = Problem(Baseline(loss, point[-1], 1, 1), Penalty(), True, 1, 0, None)
    size = len(block.columns) + 1
    coupling = Coupling(np.ones(size), *np.zeros((2, size), np.float32))
    rows, rho, slopes, total = np.c_[X, np.ones(50)], 200.0, None, np.zeros_like(point)
    for number in range(12):
        sent = point - total / rho
        config = RoundConfig(problem, rho, 0.0, number, number == 0, number > 0, 1)
        model = Model(sent[block.columns], sent[-1])
        slopes, change, sums = dual.solve_subproblem(block, coupling, slopes, model, config)
        total[block.columns] += change
        total[-1] += sums.intercept_row
    weighted = slopes * loss.weights(block.target, block.weight)
    np.testing.assert_allclose(total, rows.T @ weighted, atol=1e-10)
    np.testing.assert_allclose(
        weighted, loss(rows @ sent, block.target, block.weight)[1], atol=1e-6
    )
    assert sums.height == pytest.approx(sums.loss)


@pytest.mark.parametrize("penalty", [Penalty(1, 0), Penalty(1, 2), Penalty(0.01, 5)], ids=str)
@pytest.mark.parametrize("n_outputs", [3, 4])
def test_levelling_leaves_the_least_penalty(penalty, n_outputs):
    weights = np.random.default_rng(0).normal(size=(20, n_outputs))
    penalty.level(levelled := weights.copy())
    np.testing.assert_allclose(np.diff(levelled), np.diff(weights))
    for row in levelled[:, None]:
        assert penalty(row) <= min(penalty(row + 1e-4), penalty(row - 1e-4)) + 1e-12
