"""The twin of ``solving`` on a GPU, which states the objective.

All the rows take each step of conjugate gradients together. The work is then shared out by rating
and not by row, so the most popular item holds nothing up.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dasktrain.gpu.kernels import LANES, MOST_TEAMS, Kernel, team_dot
from dasktrain.gpu.libraries import cuda, cupy
from dasktrain.gpu.matrix import Sparse, stack
from dasktrain.gpu.memory import Array, fetch, on_gpu, put
from dasktrain.recommend.blocks import Block
from dasktrain.recommend.solving import Factors, Problem, judge_entry

_GRAM_VALUES = 2**24


@dataclass(frozen=True)
class Ratings:
    """A block whose columns are all of the other side's rows. ``rows`` has each entry's own."""

    X: Sparse
    rows: Array

    @cached_property
    def lengths(self) -> Array:
        return self.X.indptr[1:] - self.X.indptr[:-1]

    def pull(self, x: Array, others: Array, biases: Array, implicit: bool) -> tuple[Array, float]:
        """Return minus half the slope of each entry's loss, and the sum of those losses."""
        X, losses = self.X, cupy.zeros(MOST_TEAMS, np.float64)
        pulls = cupy.empty(len(X.data), np.float32)
        _pull(len(pulls), self.rows, X.indices, X.data, x, others, biases, implicit, pulls, losses)
        return pulls, float(losses.sum())

    def bend(self, p: Array, others: Array, implicit: bool) -> Array:
        """Return the entries' part of the Hessians' products with the rows of ``p``."""
        X, scores = self.X, cupy.empty(len(self.rows), np.float32)
        _weigh_scores(len(scores), self.rows, X.indices, X.data, p, others, implicit, scores)
        return X.dot(others, scores)

    def add_up(self, values: Array) -> Array:
        """Return each row's sum of its entries' values."""
        return self.X.dot(cupy.ones((self.X.n_columns, 1), np.float64), values)[:, 0]


def put_block(block: Block) -> tuple[Sparse, np.ndarray]:
    with on_gpu():
        arrays = (put(block.indptr), put(block.columns), put(block.values))
        return Sparse(*arrays, len(block.used)), block.used


def join_blocks(n_columns: int, pieces: list[tuple[Sparse, np.ndarray]]) -> Ratings:
    with on_gpu():
        X = stack([X for X, _ in pieces], [used for _, used in pieces], n_columns)
        rows = cupy.empty(len(X.data), np.int32)
        _number_rows(len(X), X.indptr, rows)
    return Ratings(X, rows)


def half_step(
    block: Ratings, others: Factors, own: Factors, gram: Any, problem: Problem
) -> tuple[Factors, tuple[float, float, Any]]:
    """Return new factors, with their objective, their part of the penalty and their Gram matrix."""
    with on_gpu():
        x, square = put(own.table), None if gram is None else put(gram, np.float32)
        biases, loss = _solve(block, x, put(others.table), put(others.biases), square, problem)
        penalty = problem.penalty * _dots(x, x).sum() + problem.bias_penalty * (biases**2).sum()
        new = Factors(fetch(x), fetch(biases).astype(np.float32))
        return new, (loss, float(penalty), _gram(x) if problem.implicit else None)


def sum_losses(block: Ratings, others: Factors, users: Factors, implicit: bool) -> tuple[float]:
    """Return the sum of the entries' losses."""
    with on_gpu():
        pulls, loss = block.pull(put(users.table), put(others.table), put(others.biases), implicit)
        if not implicit:  # the pulls leave out the users' own biases
            own = put(users.biases, np.float64)
            loss += float((own * (own * block.lengths - 2 * block.add_up(pulls))).sum())
    return (loss,)


def _dots(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=1, dtype=np.float64)


def _times(factors: Array, table: Array) -> Array:
    return factors.astype(np.float32)[:, None] * table


def _gram(table: Array) -> np.ndarray:
    total, step = np.zeros((table.shape[1],) * 2), max(1, _GRAM_VALUES // table.shape[1])
    for first in range(0, len(table), step):
        rows = table[first : first + step].astype(np.float64)
        total += fetch(rows.T @ rows)
    return total


def _solve(
    block: Ratings, x: Array, others: Array, biases: Array, gram: Array | None, problem: Problem
) -> tuple[Array, float]:
    """Improve ``x`` in place. Return the rows' biases, and the sum of their objectives."""
    implicit, zeros = gram is not None, cupy.zeros(len(x), np.float64)
    if not len(x):
        return zeros, 0.0

    def restrain(vectors: Array) -> Array:
        product = np.float32(problem.penalty) * vectors
        return product + vectors @ gram if implicit else product

    pulls, loss = block.pull(x, others, biases, implicit)
    product = restrain(x)
    residual, bias, losses = block.X.dot(others, pulls) - product, zeros, _dots(x, product)
    if not implicit:
        share = 1 / (cupy.maximum(block.lengths, 1) + problem.bias_penalty)
        total, sums = block.X.dot(others, cupy.ones(len(pulls), np.float32)), block.add_up(pulls)
        bias = share * sums
        residual, losses = residual - _times(bias, total), losses - bias * sums
    square = _dots(residual, residual)
    p, floor, going = residual, 1e-12 * (1 + square), zeros == 0
    for _ in range(problem.n_steps):
        going &= ~(square <= floor)  # a NaN goes on, and reaches the loss
        product, shift = restrain(p) + block.bend(p, others, implicit), zeros
        if not implicit:
            shift = share * _dots(total, p)
            product -= _times(shift, total)
        curvature = _dots(p, product)
        going &= ~(curvature <= 0)
        step = square / cupy.where(going, curvature, np.inf)
        x += _times(step, p)
        residual = residual - _times(step, product)
        losses, bias = losses - step * square, bias - step * shift
        square, last = _dots(residual, residual), cupy.where(going, square, np.inf)
        p = residual + _times(square / last, p)
    return bias, loss + float(losses.sum())


@Kernel
def _number_rows(indptr: Any, rows: Any) -> None:
    for row in range(cuda.blockIdx.x, len(indptr) - 1, cuda.gridDim.x):
        for at in range(indptr[row] + cuda.threadIdx.x, indptr[row + 1], LANES):
            rows[at] = row


@Kernel
def _pull(
    rows: Any,
    columns: Any,
    values: Any,
    x: Any,
    others: Any,
    biases: Any,
    implicit: bool,
    pulls: Any,
    losses: Any,
) -> None:
    total = 0.0
    for at in range(cuda.blockIdx.x, len(pulls), cuda.gridDim.x):
        score = team_dot(x, rows[at], others, columns[at])
        if cuda.threadIdx.x == 0:
            pull, loss = judge_entry((columns, values), at, score, np.float32(1), biases, implicit)
            pulls[at] = pull
            total += loss
    if cuda.threadIdx.x == 0:
        losses[cuda.blockIdx.x] = total


@Kernel
def _weigh_scores(
    rows: Any, columns: Any, values: Any, p: Any, others: Any, implicit: bool, scores: Any
) -> None:
    for at in range(cuda.blockIdx.x, len(scores), cuda.gridDim.x):
        score = team_dot(p, rows[at], others, columns[at])
        if cuda.threadIdx.x == 0:
            scores[at] = score * abs(values[at]) if implicit else score
