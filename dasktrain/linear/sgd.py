"""Minibatch SGD, at a cost that follows the batch's non-zeros.

In each step the weights of the batch's columns go to the workers, and their gradient comes back.
``sgd_model`` says where the model is stored.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasktrain.linear import batches
from dasktrain.linear.data import Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.online import Online, Rules
from dasktrain.linear.sgd_model import Step, TrainingModel
from dasktrain.linear.solvers.problem import Model, PartitionedModel, get_value, scatter_model
from dasktrain.linear.stopping import Progress, create_divergence_error
from dasktrain.linear.updates import AdaGrad
from dasktrain.losses import Loss
from dasktrain.runtime import IterationResult, Scope, ShardedData

# The fraction of the workers' memory that a window of coming batches may take.
_WINDOW_FRACTION = 0.1


@dataclass(frozen=True)
class SGDConfig:
    """What stays fixed during a fit.

    ``min_gain`` is the fall in loss that counts as a change, or None to run every step.
    ``loss_unit`` is about the loss of a model that has learnt nothing.
    """

    loss: Loss
    rules: Rules
    batches: batches.Batches
    max_steps: int
    min_gain: float | None
    n_iter_no_change: int
    loss_unit: float


@dataclass(frozen=True)
class SGDResult:
    """The last ``model``, and the ``coefficients`` to use: the best, if there was validation."""

    model: Online
    coefficients: Model
    progress: Progress
    converged: bool


def restore_snapshot(data: Data, state: dict[str, Any]) -> tuple[TrainingModel, Progress]:
    progress = Progress(**state["progress"])
    if progress.best is not None:
        progress.best = scatter_model(data.partition, Model(*progress.best))
    return TrainingModel.scatter(data, Online(**state["model"]).copy()), progress


def train(
    scope: Scope, data: Data, config: SGDConfig, model: TrainingModel, progress: Progress
) -> Generator[IterationResult, None, SGDResult]:
    """Take steps from ``model``, which changes in place, as ``progress`` does."""
    sampler, source = config.batches.sampler, _BatchSource(scope, data, config)
    validating = data.validation is not None or config.batches.holdout is not None
    # Under ten steps, early swings would pass for the end. Validation can afford to come sooner.
    period = max(10, min(sampler.steps_per_epoch, 100) if validating else sampler.steps_per_epoch)
    can_stop = config.min_gain is not None

    def check_loss(loss_sum: float) -> None:
        _require_bounded(loss_sum / sampler.batch_size, 1e12, config, progress.step + 1)

    def get_snapshot() -> dict[str, Any]:
        fields = vars(progress)  # on the client, this follows later changes as the model does
        if not data.partition.is_on_client:
            fields = {**fields, "best": _gather_best(data, progress)}
        return {"model": vars(model.gather()), "progress": fields, "seed": sampler.seed}

    while True:
        index = progress.step
        is_due = index % period == 0 or index == config.max_steps
        if validating and is_due and index > progress.validated_at:
            _validate(data, config, model, progress)
        converged = can_stop and progress.n_periods_no_change >= config.n_iter_no_change
        if converged or index == config.max_steps:
            return _gather_result(data, config, model, progress, converged)
        if can_stop and progress.n_plateaus > progress.n_halvings:
            # The loss has stopped falling, so what remains of it is mostly the steps' own noise.
            model.modify(functools.partial(_halve_step_sizes, config.rules))
            progress.n_halvings += 1

        step = Step(config.batches, index, config.loss, config.rules, check_loss)
        loss = model.take_step(step, source.get_shards(index)) / sampler.batch_size
        if progress.add_step(loss, period) and not validating:
            progress.record_period(progress.last_period_loss, config.min_gain or 0.0)
        metrics = {"validation_loss": [math.nan, *progress.validation_losses[-1:]][-1]}
        state = get_snapshot() if data.partition.is_on_client else get_snapshot
        yield IterationResult(loss, state, metrics if validating else {})


def _halve_step_sizes(rules: Rules, _: FeatureRange, model: Online) -> None:
    model.slow_down(rules, 2)


def _gather_best(data: Data, progress: Progress) -> Model | None:
    if progress.best is None:
        return None
    return PartitionedModel(data.partition, progress.best, get_value).gather()


def _gather_result(
    data: Data, config: SGDConfig, model: TrainingModel, progress: Progress, converged: bool
) -> SGDResult:
    last = replace(model.gather(), columns=data.columns.members.members())
    coefficients = _gather_best(data, progress) or Model(*last.read_all(config.rules, np.float64))
    if not all(np.isfinite(array).all() for array in coefficients):
        _require_bounded(math.inf, 1, config, progress.step)
    # A loss that stays far above that of no model at all has diverged, though it is finite.
    if not math.isnan(progress.last_period_loss) and (converged or progress.step >= 50):
        loss = min(progress.validation_losses or [progress.last_period_loss])
        _require_bounded(loss, 20, config, progress.step)
    return SGDResult(last, coefficients, progress, converged)


def _require_bounded(loss: float, factor: float, config: SGDConfig, step: int) -> None:
    if not loss <= factor * config.loss_unit:
        raise create_divergence_error(step, loss, isinstance(config.rules.weights, AdaGrad))


def _validate(data: Data, config: SGDConfig, model: TrainingModel, progress: Progress) -> None:
    coefficients, holdout = model.read_coefficients(config.rules), config.batches.holdout
    loss_sum, weight_sum = data.partition.exchange(
        functools.partial(_send_coefficients, data.dtype),
        functools.partial(batches.sum_losses, config.loss),
        None,
        (data.validation or data.shards).parts,
        [coefficients.value],
        select_rows=functools.partial(batches.select_holdout, holdout) if holdout else None,
    ).shard_total
    if weight_sum == 0:
        raise ValueError("The held-out rows all have a sample_weight of zero.")
    loss, unused = loss_sum / weight_sum, coefficients.value
    progress.validated_at = progress.step
    progress.validation_losses = [*progress.validation_losses, loss]
    if progress.record_period(loss, config.min_gain or 0.0):
        progress.best, unused = coefficients.value, progress.best
    if unused is not None:
        data.partition.release(unused)


def _send_coefficients(dtype: Any, _: FeatureRange, model: Model) -> tuple[None, Any, Any]:
    return None, model.weights.astype(dtype, copy=False), model.intercept


class _BatchSource:
    """Where batches come from: the shards or, if those do not fit in memory, a window on them."""

    def __init__(self, scope: Scope, data: Data, config: SGDConfig) -> None:
        self._scope, self._blocks, self._config = scope, data.blocks, config
        self._window: ShardedData | None = None
        self._window_end = self._window_steps = 0
        if (memory_bytes := scope.cache_limit_bytes) and data.on_gpus is None:
            batch_bytes = sum(data.shards.sizes) / config.batches.sampler.steps_per_epoch
            self._window_steps = min(1000, int(_WINDOW_FRACTION * memory_bytes / batch_bytes))

    def get_shards(self, step: int) -> ShardedData:
        if self._window_steps < 2 or self._config.batches.sampler.takes_all:
            return self._blocks
        if self._window is None or step >= self._window_end:
            if self._window is not None:
                self._scope.release(self._window)
            n_steps = min(self._window_steps, self._config.max_steps - step)
            args = (self._blocks, self._config.batches, step, n_steps)
            self._window = self._scope.map(batches.gather_window, *args, is_small=True)
            self._window_end = step + n_steps
        return self._window
