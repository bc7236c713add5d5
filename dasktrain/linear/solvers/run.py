"""Run a solver until it converges, or until the loss on validation rows stops falling."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dasktrain.errors import DivergenceError
from dasktrain.linear import blocks
from dasktrain.linear.data import Columns, Data
from dasktrain.linear.solvers import choice
from dasktrain.linear.solvers.audit import check_optimality
from dasktrain.linear.solvers.collinearity import find_rotation
from dasktrain.linear.solvers.problem import (
    Gap,
    Iterate,
    Model,
    PartitionedModel,
    Problem,
    get_value,
    scatter_model,
)
from dasktrain.linear.solvers.rotation import Rotation, rotate_problem
from dasktrain.losses import Kind, Loss
from dasktrain.runtime import IterationResult, Scope, ShardedData

#: Early stopping ends a fit after this many iterations that do not beat the best validation loss.
N_ITER_NO_CHANGE = 10
_MAX_GAP_COUNT, _OPTIMALITY_CHECK_INTERVAL = 200, 50
# The bound on the gap takes the centred intercept to be near its optimum. That is off by a column's
# mean times the error of its weight, which is large where an outlier makes the mean.
_MAX_PROVEN_MEAN = 10.0
# The iteration, which comes before early stopping can take a plateau for the end.
_CHECK_COLLINEARITY_AT = N_ITER_NO_CHANGE


_StoredModel = tuple[np.ndarray, np.ndarray] | PartitionedModel


@dataclass(frozen=True)
class Plan:
    """How to solve a problem. The report shows the objective times ``scale``."""

    problem: Problem
    solver: str
    tol: float | None
    max_iter: int
    scale: float
    stop_early: bool


@dataclass(frozen=True)
class Progress:
    """A fit so far. ``model`` and ``best`` are a ``Model``'s fields, or are on the workers.

    ``solvers`` lists those that have run, and ``reason`` is why "auto" picked the first. ``gaps``
    are the last one's. ``best`` has the least validation loss or, with none, the least objective.
    Every field of what ``gather`` returns can be stored.
    """

    solvers: list[str]
    reason: str | None
    model: _StoredModel | None
    n_iter: int = 0
    gaps: list[float] = field(default_factory=list)
    stalled: bool = False
    solver_state: Any = None
    validation_losses: list[float] = field(default_factory=list)
    best: _StoredModel | None = None
    least: float = math.inf

    @property
    def gap(self) -> float:
        return self.gaps[-1] if self.gaps else math.inf

    @property
    def stopped_early(self) -> bool:
        losses = self.validation_losses
        return bool(losses) and len(losses) - 1 - int(np.argmin(losses)) >= N_ITER_NO_CHANGE

    @property
    def result(self) -> Model:
        assert self.best is not None
        return _gather_model(self.best)

    def gather(self) -> Progress:
        """Return the same progress, with everything on the client."""
        model = self.model and _gather_model(self.model)
        best = model if self.best is self.model else self.best and _gather_model(self.best)
        state = self.solver_state() if callable(self.solver_state) else self.solver_state
        return replace(self, model=model, best=best, solver_state=state)

    def list_range_values(self) -> list[ShardedData]:
        models = (self.model, self.best)
        return [model.value for model in models if isinstance(model, PartitionedModel)]


def _gather_model(model: _StoredModel) -> Model:
    return model.gather() if isinstance(model, PartitionedModel) else Model(*model)


@contextmanager
def _open_partitioned(data: Data, model: Model | PartitionedModel) -> Iterator[PartitionedModel]:
    """Yield ``model``, or a temporary copy of it in the data's feature ranges."""
    with data.partition.scope.open_child_scope():
        if isinstance(model, Model):
            model = PartitionedModel(
                data.partition, scatter_model(data.partition, model), get_value
            )
        yield model


def begin(data: Data, plan: Plan, start: Model | None) -> Progress:
    if plan.solver != "auto":
        return Progress([plan.solver], None, start)
    solver, reason = choice.pick(data, plan.problem)
    return Progress([solver], f"picked for {reason}", start)


def run(
    scope: Scope, data: Data, plan: Plan, progress: Progress
) -> Generator[IterationResult, None, Progress]:
    """Yield a step for each iteration, whose state is the fields of a ``Progress``."""
    if progress.n_iter == 0 and progress.model and _is_warm_start_worse(data, plan, progress.model):
        progress = replace(progress, model=None)
    progress, rotation = yield from _run_solvers(scope, data, plan, progress, None)
    if rotation and not _is_finished(progress, plan):
        with scope.open_child_scope():
            data, problem = rotate_problem(scope, data, plan.problem, rotation)
            plan = replace(plan, problem=problem)
            progress, _ = yield from _run_solvers(scope, data, plan, progress, rotation)
    return progress


def _run_solvers(
    scope: Scope, data: Data, plan: Plan, progress: Progress, rotation: Rotation | None
) -> Generator[IterationResult, None, tuple[Progress, Rotation | None]]:
    """Run until the fit is finished, or turns out to need a rotation, which is then returned.

    ``data`` and ``plan`` have had any given ``rotation``. A ``Progress`` never has: it holds the
    user's own weights, and no state of a solver that works on rotated ones.
    """

    def find_successor() -> str | None:
        name, auto = progress.solvers[-1], plan.solver == "auto"
        return choice.successor(name, progress.gaps, data, plan.problem) if auto else None

    def gather_state() -> dict[str, Any]:
        # This reads the latest progress, so it still works once a solver's values are released.
        return vars(progress.gather())

    is_checked, new_rotation = rotation is not None, None
    while not (_is_finished(progress, plan) or new_rotation):
        if name := find_successor():
            solvers = [*progress.solvers, name]
            progress = replace(
                progress, solvers=solvers, model=progress.best, gaps=[], solver_state=None
            )
        solve: Any = choice.SOLVERS[progress.solvers[-1]].solve
        start, rescaled = progress.model and _gather_model(progress.model), None
        if rotation and start:
            start = rotation.rotate_model(start)
        with (
            scope.open_child_scope() as retained,
            closing(solve(scope, data, plan.problem, start, progress.solver_state)) as iterates,
        ):
            while not (
                _is_finished(progress, plan) or find_successor() or rescaled or new_rotation
            ):
                iterate, rescaled = _check_iterate(data, plan, progress, next(iterates))
                if not is_checked and _is_check_due(data, plan, progress, iterate):
                    is_checked, new_rotation = True, find_rotation(scope, data, plan.problem)
                if new_rotation:
                    gap = Gap(iterate.gap.bound, iterate.gap.bound)
                    iterate = replace(iterate, gap=gap, stalled=False, state={})
                progress, step = _record_iterate(
                    data, plan, progress, _convert_iterate(iterate, rotation)
                )
                # These outlive an exception, after which the training loop may take a snapshot.
                referenced = {*progress.list_range_values(), *iterate.held}
                scope.release(*set(retained) - referenced)
                retained[:] = referenced
                is_on_workers = referenced or callable(progress.solver_state)
                yield replace(step, state=gather_state) if is_on_workers else step
            progress = replace(progress, solver_state=None).gather()
            retained.clear()
        if rescaled:
            data = data.with_columns(rescaled)
    return replace(progress, solver_state=None), new_rotation


def _convert_iterate(iterate: Iterate, rotation: Rotation | None) -> Iterate:
    """Return the iterate with the user's own weights, as a plain model if that is on the client."""
    model = iterate.model
    if rotation:
        return replace(iterate, model=rotation.restore_model(_gather_model(model)), state={})
    if isinstance(model, PartitionedModel) and model.partition.is_on_client:
        return replace(iterate, model=model.gather())
    return iterate


def _is_check_due(data: Data, plan: Plan, progress: Progress, iterate: Iterate) -> bool:
    """Look for collinear columns if a fit is not quick, or before it ends without a proof."""
    tol, (estimate, bound) = plan.tol or 0, iterate.gap
    if bound <= tol or choice.resolves_collinearity(progress.solvers[-1], data, plan.problem):
        return False
    return iterate.stalled or estimate <= tol or progress.n_iter + 1 >= _CHECK_COLLINEARITY_AT


def _is_warm_start_worse(data: Data, plan: Plan, model: _StoredModel) -> bool:
    """Return whether a warm start is worse than none. Its loss may be too flat there to descend."""
    loss, _, _ = _score_model(data, plan, _gather_model(model), data.shards.parts)
    return not loss <= 2 * plan.problem.baseline.value


def _check_iterate(
    data: Data, plan: Plan, progress: Progress, iterate: Iterate
) -> tuple[Iterate, Columns | None]:
    """Check an iterate that would end the fit unproven, and now and then one that does not.

    Also return any better scales for the columns, with which the solver should start again.
    """
    tol, (estimate, bound) = plan.tol or 0, iterate.gap
    is_hinge = plan.problem.loss.kind == Kind.HINGE
    # A restart discards the dual variables, so the hinge is checked only before it would end.
    is_periodic = not is_hinge and (progress.n_iter + 1) % _OPTIMALITY_CHECK_INTERVAL == 0
    is_due = iterate.stalled or estimate <= tol or is_periodic
    has_large_mean = np.abs(data.columns.common_mean).max(initial=0) > _MAX_PROVEN_MEAN
    is_proven = bound <= tol and (is_hinge or not has_large_mean)
    if not (tol and is_due) or is_proven or plan.problem.loss.kind == Kind.SQUARED:
        return iterate, None
    with _open_partitioned(data, iterate.model) as model:
        gain, rescaled = check_optimality(data, plan.problem, model)
    if is_hinge:  # whose slopes do not cancel even at the optimum
        gain = math.inf if rescaled else 0.0
    if gain <= tol * iterate.value:
        return iterate, None
    estimate = max(estimate, gain / iterate.value)
    gap = Gap(estimate, estimate) if bound <= tol else Gap(min(bound, estimate), bound)
    return replace(iterate, gap=gap, stalled=iterate.stalled and not rescaled), rescaled


def _record_iterate(
    data: Data, plan: Plan, progress: Progress, iterate: Iterate
) -> tuple[Progress, IterationResult]:
    if not math.isfinite(iterate.value):
        raise DivergenceError(
            f"The {progress.solvers[-1]} solver diverged in iteration {progress.n_iter + 1}. "
            "Use a stronger penalty, or another solver."
        )
    metrics, losses = {"gap": iterate.gap.estimate}, progress.validation_losses
    if plan.solver in ("admm", "dual"):
        metrics |= iterate.extras
    # ADMM and the dual solver do not descend in every round. The others may rise by rounding.
    score = iterate.value
    is_best = (
        score <= progress.least * (1 + 1e-10)
        or metrics["gap"] <= (plan.tol or 0)
        or iterate.stalled
    )
    if plan.stop_early:
        metrics["validation_loss"] = score = validate(data, plan, iterate.model)[0]
        is_best, losses = score < progress.least or progress.best is None, [*losses, score]
    progress = replace(
        progress,
        model=iterate.model,
        n_iter=progress.n_iter + 1,
        gaps=[*progress.gaps[-_MAX_GAP_COUNT:], iterate.gap.estimate],
        stalled=iterate.stalled,
        solver_state=iterate.state,
        validation_losses=losses,
        best=iterate.model if is_best else progress.best,
        least=min(score, progress.least),
    )
    metadata = {"solver": ", then ".join(progress.solvers), "solver_reason": progress.reason}
    return progress, IterationResult(iterate.value * plan.scale, vars(progress), metrics, metadata)


def _is_finished(progress: Progress, plan: Plan) -> bool:
    converged = bool(plan.tol) and (progress.stalled or progress.gap <= (plan.tol or 0))
    return converged or progress.n_iter >= plan.max_iter or progress.stopped_early


def validate(data: Data, plan: Plan, model: Model | PartitionedModel) -> tuple[float, float]:
    """Return the mean loss of the validation rows and, for classes, the accuracy."""
    assert data.validation is not None
    loss, weight, correct_count = _score_model(data, plan, model, data.validation.parts)
    return loss / (weight or math.inf), correct_count / data.validation.n_rows


def _score_model(
    data: Data, plan: Plan, model: Model | PartitionedModel, shards: ShardedData
) -> tuple[float, float, int]:
    compute = functools.partial(_score_block, plan.problem.loss)
    with _open_partitioned(data, model) as partitioned:
        return partitioned.exchange(compute, None, shards).shard_total


def _score_block(
    loss: Loss, block: blocks.Block, weights: np.ndarray, intercept: np.ndarray
) -> tuple[None, None, tuple[float, float, int]]:
    return None, None, blocks.score_rows(block, loss, block.X.dot(weights) + intercept)
