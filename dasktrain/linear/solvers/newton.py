"""Newton's method with the whole Hessian, for narrow data. Under L1 it is proximal Newton.

An iteration sends the point to the workers twice. The first time it brings back the Hessian, which
is the square of the point's size, and the second time a gradient. A Hessian that is still good is
used again, so least squares takes only one. Where rows far outnumber the coefficients, a sample of
them gives the Hessian, for as long as its steps do well. The gradient is always exact.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dasktrain._blas import one_thread
from dasktrain.linear.data import Data
from dasktrain.linear.solvers import hessians, quadratic
from dasktrain.linear.solvers.objective import Evaluation, Objective
from dasktrain.linear.solvers.problem import LEAST_SPREAD, Gap, Iterate, Model, Problem, Space
from dasktrain.linear.solvers.search import backtrack
from dasktrain.losses import Kind
from dasktrain.runtime import Scope, Shards, run_in_scope, tree_reduce
from dasktrain.sampling import Sampler
from dasktrain.vectors import dot

# A Hessian is still good if its step cut the promised gain by this factor.
_GOOD, _GOOD_SAMPLE = 1e-3, 0.03
_ROWS_PER_COEFFICIENT, _LEAST_ROWS = 200, 20_000
_SAMPLE_BYTES = 2**25
_UNKNOWN = Gap(math.inf, math.inf)


class _Position(NamedTuple):
    point: np.ndarray
    gradient: np.ndarray
    steepest: np.ndarray
    value: float
    evaluation: Evaluation


_Stepper = Callable[[_Position], np.ndarray]


class _ClientObjective:
    """The objective as a function of a whole point, which stays on the client."""

    def __init__(self, scope: Scope, data: Data, problem: Problem) -> None:
        self.scope, self.data, self.problem = scope, data.to_client(scope=scope), problem
        self.space = Space(data.select_all_features(), problem)
        self._objective = Objective(self.data, problem)

    def __call__(self, point: np.ndarray) -> _Position:
        evaluation, _ = self._objective.evaluate(lambda _: (self.space, point, None), None)
        state = evaluation.state
        return _Position(point, state.gradient, state.steepest, evaluation.value, evaluation)

    def sum_shards(self, chunk: Any, point: np.ndarray, *args: Any) -> Any:
        """Return the sum over the shards of ``chunk(block, loss, weights, intercept, *args)``."""
        args = (self.problem.loss, *self.space.model(point), *args)
        parts = self.data.shards.parts
        return tree_reduce(self.scope, chunk, parts, args=args, depth=self.problem.depth)

    def estimate_gap(self, position: _Position, progress: float, stalled: bool) -> Gap:
        return self._objective.estimate_gap(position.evaluation, progress, stalled)


def solve(
    scope: Scope, data: Data, problem: Problem, start: Model | None, saved: dict[str, Any] | None
) -> Iterator[Iterate]:
    objective = _ClientObjective(scope, data, problem)
    fresh = constant = problem.loss.kind == Kind.SQUARED
    n_rows = data.shards.n_rows
    n_sampled = saved["n_sampled"] if saved else n_rows if constant else sample_size(data)
    here = _first_position(objective, start, n_sampled)
    if constant and not problem.penalty.l1:
        yield from _refine(objective, here)
    stepper, direction = None, here.steepest
    while True:
        if stepper is None:
            while not (stepper := _new_stepper(objective, here, n_sampled)):
                n_sampled = n_rows
            fresh, direction = True, stepper(here)
        before = -dot(here.steepest, direction)
        there, exact = backtrack(objective, here, direction), fresh and n_sampled == n_rows
        stalled, gained = there is None and exact, here.value - (there or here).value
        if there is not None:
            here, direction = there, stepper(there)
        promised = abs(dot(here.steepest, direction))
        gap = objective.estimate_gap(here, promised if there or stalled else math.inf, stalled)
        if fresh and (promised > before / 2 or gained < before / 4):  # the sample misleads
            n_sampled = n_sampled * 4 if 12 * n_sampled < n_rows else n_rows
        if promised > (_GOOD if n_sampled == n_rows else _GOOD_SAMPLE) * before:
            stepper = stepper if constant or stalled else None
        fresh = constant or stalled
        state = {"n_sampled": n_sampled}
        yield Iterate(objective.space.model(here.point), here.value, gap, state, stalled)


def _first_position(objective: _ClientObjective, start: Model | None, n_sampled: int) -> _Position:
    """Start from a fit to the sample, if that is small. It saves the first few iterations."""
    shards, point = objective.data.shards, objective.space.point
    n_bytes = sum(shards.sizes) * n_sampled / shards.n_rows
    if start is None and n_sampled < shards.n_rows and n_bytes <= _SAMPLE_BYTES:
        here = objective(point(_fit_sample(objective, n_sampled)))
        if here.value < objective.problem.baseline.value:
            return here
    return objective(point(start))


def _fit_sample(objective: _ClientObjective, n_sampled: int) -> Model:
    """Bring a sample to the client, and take a few iterations on it there."""
    scope, data, problem = objective.scope, objective.data, objective.problem
    args = (Sampler(data.shards.n_rows, n_sampled, problem.seed),)
    drawn = tree_reduce(scope, hessians.draw, data.shards.parts, args=args, depth=problem.depth)

    def iterate_locally(local_scope: Scope) -> Model:
        offsets = np.cumsum([0, *(len(block.X) for block in drawn)])
        shards = Shards(local_scope.scatter(drawn), offsets, [])
        sample = replace(data, shards=shards, on_gpus=None)
        found = solve(local_scope, sample, problem, None, {"n_sampled": sample.shards.n_rows})
        for last, iterate in itertools.pairwise(itertools.islice(found, 8)):
            if last.value - iterate.value < 0.03 * iterate.value:  # the next gains far less
                break
        assert isinstance(iterate.model, Model)
        return iterate.model

    with scope.meter.computing(), one_thread():
        return run_in_scope(iterate_locally, local=True)


def sample_size(data: Data) -> int:
    """Return how many rows give a good Hessian: all, unless that is well under a third."""
    n_rows, counts = data.shards.n_rows, data.columns.count
    rarest = counts[counts > 0].min(initial=data.weight_sum) / data.weight_sum
    wanted = max(_ROWS_PER_COEFFICIENT * len(counts) * data.n_outputs, _LEAST_ROWS, 400 / rarest)
    return int(wanted) if 3 * wanted < n_rows else n_rows


def _refine(objective: _ClientObjective, here: _Position) -> Iterator[Iterate]:
    """Solve least squares, then correct the rounding until the coefficients themselves settle."""
    stepper = _new_stepper(objective, here, objective.data.shards.n_rows)
    assert stepper is not None
    step, scale = stepper(here), np.sqrt(objective.space.squares)[:, None]
    for turn in itertools.count():
        here, before = objective(here.point + step), np.linalg.norm(step * scale)
        step = stepper(here)
        length, whole = np.linalg.norm(step * scale), np.linalg.norm((here.point * scale)[:-1])
        # The first correction can be as long as the solution, if that was mostly rounding.
        settled = length <= 1e-12 * whole or (turn > 1 and length >= before / 4)
        gap = (
            objective.estimate_gap(here, abs(dot(here.steepest, step)), True)
            if settled
            else _UNKNOWN
        )
        yield Iterate(objective.space.model(here.point), here.value, gap, {}, bool(settled))


def _new_stepper(objective: _ClientObjective, at: _Position, n_sampled: int) -> _Stepper | None:
    """Take the Hessian at a position, and return what finds the step from any other.

    Return None if a sample of the rows gives one that is nearly singular.
    """
    problem, space = objective.problem, objective.space
    n_rows, n_outputs = at.point.shape
    n_weights, l1, l2 = (n_rows - 1) * n_outputs, problem.penalty.l1, problem.penalty.l2
    centre = np.zeros(n_rows)
    centre[space.centred] = space.centre
    n_samples = objective.data.shards.n_rows
    sample = Sampler(n_samples, n_sampled, problem.seed) if n_sampled < n_samples else None
    hessian = objective.sum_shards(hessians.hessian, at.point, centre[:-1], sample)
    used = slice(None if problem.fit_intercept else n_weights)
    is_weight = (np.arange(at.point.size) < n_weights)[used]

    def whole(flat: np.ndarray) -> np.ndarray:
        table = np.zeros((at.point.size, *flat.shape[1:]))
        table[used] = flat
        return table.reshape(n_rows, n_outputs, *flat.shape[1:])

    def measure(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stack = whole(directions)
        stack[-1] -= np.tensordot(centre, stack, 1)
        products, inner = objective.sum_shards(hessians.measure_directions, at.point, stack)
        products = space.gradient(products.copy(), products[-1]).reshape(at.point.size, -1)[used]
        added = extra @ directions
        return products + added, inner + directions.T @ added

    with objective.scope.meter.computing():
        offsets = np.outer(centre**2, hessian.diagonal()[n_weights:]).ravel()[used]
        extra = _extra_curvature(problem, hessian.diagonal().reshape(at.point.shape))[used, used]
        hessian = hessian[used, used] + extra
        scale, size = (
            np.sqrt(np.where(squares > 0, squares, 1))
            for squares in (hessian.diagonal() + share * offsets for share in (LEAST_SPREAD**2, 1))
        )
        step = None if l1 else quadratic.by_cholesky(hessian, scale)

    def with_l1(here: _Position) -> np.ndarray:
        with objective.scope.meter.computing():
            point = here.point.ravel()[used]
            gradient = here.gradient.ravel()[used] + l2 * is_weight * point
            return whole(quadratic.step_with_l1(hessian, scale, l1 * is_weight, point, gradient))

    if l1:
        return with_l1
    if step is None and sample is not None:
        return None
    smooth = step or quadratic.by_remeasuring(hessian, scale, size, measure, n_weights)
    return lambda here: whole(smooth(here.steepest.ravel()[used]))


def _extra_curvature(problem: Problem, diagonal: np.ndarray) -> Any:
    """Return the penalty's Hessian, plus curvature along shifts that leave a softmax as it is.

    No step goes along those, and without it the Hessian would be singular.
    """
    n_rows, n_outputs = diagonal.shape
    is_weight = np.arange(n_rows) < n_rows - 1
    extra = scipy.sparse.diags_array(np.repeat(problem.penalty.l2 * is_weight, n_outputs))
    if problem.loss.kind == Kind.SOFTMAX:
        shift = diagonal.mean(axis=1) * ~(is_weight & bool(problem.penalty.l1)) / n_outputs
        extra += scipy.sparse.kron(scipy.sparse.diags_array(shift), np.ones((n_outputs,) * 2))
    return extra.tocsr()
