"""SGD's model during a fit: an ``Online`` for each feature range, and the two kinds of step.

A small step keeps the model on the client, and updates it in place at the batch's columns only. A
large step uses so many columns that one core and one link would limit it. The model is then
partitioned over the workers, and each range is replaced by an updated copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dasktrain.index_set import IndexSet
from dasktrain.linear import batches, partition
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data
from dasktrain.linear.exchange import FeatureRange
from dasktrain.linear.online import Online, Rules
from dasktrain.linear.partition import RangeValue
from dasktrain.linear.solvers.problem import Model, PartitionedModel, get_value, scatter_model
from dasktrain.losses import Loss
from dasktrain.runtime import ShardedData, tree_reduce

# A model this narrow is sent whole: that is quicker than working out which columns a batch uses.
_NARROW = 2048


class Step(NamedTuple):
    """``number`` counts from 0. ``check_loss`` raises if a summed loss shows divergence."""

    batches: batches.Batches
    number: int
    loss: Loss
    rules: Rules
    check_loss: Callable[[float], None]


def is_step_large(data: Data, batch_size: int) -> bool:
    """Return whether a batch has enough values to repay a pass over each range of the model."""
    value_count = batch_size * data.columns.total_count / data.weight_sum
    range_count = min(data.shards.n_shards, data.partition.scope.n_threads)
    is_large = value_count * data.n_outputs >= 2 * partition.MIN_PARTITIONED_SIZE
    return is_large and value_count * range_count >= data.columns.members.count


class TrainingModel:
    """Owns ``value``, which has an ``Online`` for each range of ``data.partition``."""

    def __init__(self, data: Data, value: RangeValue) -> None:
        self._data, self._partition, self.value = data, data.partition, value
        self._next_columns: IndexSet | None = None

    @classmethod
    def create(cls, data: Data, *args: Any) -> TrainingModel:
        """Create an untrained model, from the arguments that ``Online.start`` takes for a range."""
        return cls(data, data.partition.map(functools.partial(_create_range, args))[0])

    @classmethod
    def scatter(cls, data: Data, model: Online) -> TrainingModel:
        """Split ``model``, whose arrays later steps may modify."""
        return cls(data, data.partition.scatter(model.select_range))

    def gather(self) -> Online:
        return Online.concatenate(self._partition.gather(get_value, self.value))

    def modify(self, function: Callable[..., None], *values: RangeValue) -> None:
        """Call ``function(features, model, *values)``, which modifies a range's ``model``."""
        modify = functools.partial(_modify_range, function, self._partition.is_on_client)
        self._replace_value(self._partition.map(modify, self.value, *values)[0])

    def _replace_value(self, value: RangeValue) -> None:
        previous, self.value = self.value, value
        self._partition.release(previous)

    def set_coefficients(self, rules: Rules, coefficients: Model) -> None:
        value = scatter_model(self._partition, coefficients)
        self.modify(functools.partial(_restore_range, rules), value)
        self._partition.release(value)

    def read_coefficients(self, rules: Rules) -> PartitionedModel:
        """Return a copy of the weights and the intercept. The caller releases its ``value``."""
        value, _ = self._partition.map(functools.partial(_read_range, rules), self.value)
        return PartitionedModel(self._partition, value, get_value)

    def take_step(self, step: Step, shards: ShardedData) -> float:
        """Update the model, and return the batch's summed loss before that."""
        if self._partition.is_on_client:
            return self._take_small_step(step, shards)
        return self._take_large_step(step, shards)

    def _take_small_step(self, step: Step, shards: ShardedData) -> float:
        scope, depth = self._partition.scope, self._partition.depth
        model, columns, size = self.value, self._next_columns, step.batches.n_columns
        if columns is None and size > _NARROW and not step.batches.sampler.takes_all:
            args: tuple[Any, ...] = (step.batches, step.number)
            columns = tree_reduce(scope, batches.find_columns, shards, args=args, depth=depth)
        with scope.meter.computing():
            columns = None if columns is None else model.with_centred(columns)
            rows = np.arange(size, dtype=np.int32) if columns is None else columns.members()
            weights, intercept = model.read(step.rules, rows, self._data.dtype)
        args = (step.batches, step.number, step.loss, columns, weights, intercept)
        totals, self._next_columns = tree_reduce(
            scope, batches.sum_gradient, shards, args=args, depth=depth
        )
        step.check_loss(totals.loss)
        with scope.meter.computing():
            gradients = totals.gradient.dense(), totals.intercept_gradient
            model.update(step.rules, rows, weights, *gradients, step.batches.sampler.batch_size)
        return totals.loss

    def _take_large_step(self, step: Step, shards: ShardedData) -> float:
        result = self._partition.exchange(
            functools.partial(_send_weights, step.rules, self._data.dtype),
            functools.partial(_compute_gradient, step.loss),
            functools.partial(_update_range, step.rules, step.batches.sampler.batch_size),
            shards,
            [self.value],
            select_rows=functools.partial(step.batches.select_batch, step=step.number),
        )
        step.check_loss(loss_sum := result.shard_total[0])
        self._replace_value(result.value)
        return loss_sum


def _create_range(args: tuple[Any, ...], features: FeatureRange) -> tuple[Online, None]:
    return Online.start(features, *args), None


def _restore_range(rules: Rules, _: FeatureRange, model: Online, coefficients: Model) -> None:
    model.restore(rules, *coefficients)


def _modify_range(
    function: Callable[..., None], in_place: bool, features: FeatureRange, model: Online, *args: Any
) -> tuple[Online, None]:
    model = model if in_place else model.copy()
    function(features, model, *args)
    return model, None


def _read_range(rules: Rules, features: FeatureRange, model: Online) -> tuple[Model, None]:
    return Model(*model.read_all(rules, np.float64)), None


def _send_weights(
    rules: Rules, dtype: Any, features: FeatureRange, model: Online
) -> tuple[tuple[Online, np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
    rows = np.arange(features.size, dtype=np.int32)
    weights, intercept_term = model.read(rules, rows, dtype)
    return (model, rows, weights), weights, intercept_term


def _compute_gradient(
    loss: Loss, batch: Block, weights: np.ndarray, intercept: np.ndarray
) -> tuple[None, np.ndarray, tuple[float, np.ndarray]]:
    loss_sum, gradient, intercept_gradient = batch.sweep(loss, weights, intercept)
    with np.errstate(over="ignore"):  # the client reports divergence
        return None, gradient.astype(weights.dtype, copy=False), (loss_sum, intercept_gradient)


def _update_range(
    rules: Rules,
    batch_size: int,
    features: FeatureRange,
    context: tuple[Online, np.ndarray, np.ndarray],
    gradient: np.ndarray,
    totals: tuple[float, np.ndarray],
) -> tuple[Online, None]:
    """Update every weight. A zero gradient has the same effect as being left out of a batch."""
    (previous, rows, weights), rules = context, rules.select_range(features)
    model = previous.copy()
    with np.errstate(over="ignore", invalid="ignore"):  # the client reports divergence
        model.update(rules, rows, weights, gradient[:-1], totals[1], batch_size)
    return model, None
