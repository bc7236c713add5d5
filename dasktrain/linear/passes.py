"""Logistic regression as passes over a graph whose vertices are samples and features.

A shard of rows is a block of edges, with its samples. The features are shared out among the same
workers. In the forward pass their weights go along the edges, and in the backward pass the samples'
slopes come back. Only the cost and the intercept's gradient reach the client.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.errors import DivergenceError
from dasktrain.linear.blocks import Block
from dasktrain.linear.data import Data
from dasktrain.losses import Loss
from dasktrain.row_ranges import within
from dasktrain.runtime import IterationResult, RoutingTable, Scope, all_to_all

#: The loss has settled once it has hardly moved for this many rounds.
_PATIENCE = 5


@dataclass(frozen=True)
class Rule:
    """``weight_sum`` turns sums over the samples into means."""

    loss: Loss
    step: float
    penalty: float
    epsilon: float
    adagrad: bool
    fit_intercept: bool
    weight_sum: float


@dataclass(frozen=True)
class Features(Sized):
    """Some features' weights, and the sums of the squares of their gradients so far."""

    weights: np.ndarray
    squares: np.ndarray

    def moved(self, gradient: np.ndarray, rule: Rule, t: int, penalty: float) -> Features:
        decayed, squares = rule.step / math.sqrt(t), self.squares
        with np.errstate(over="ignore", invalid="ignore"):  # the client reports divergence
            if rule.adagrad:
                squares = squares + np.square(gradient)
            rate = rule.step / (np.sqrt(squares) + rule.epsilon) if rule.adagrad else decayed
            weights = self.weights - rate * gradient
            return Features(weights - weights.clip(-penalty * decayed, penalty * decayed), squares)


@dataclass(frozen=True)
class Outcome:
    weights: np.ndarray
    intercept: np.ndarray
    losses: list[float]
    settled: bool


def train(
    scope: Scope,
    data: Data,
    rule: Rule,
    max_iter: int,
    tol: float,
    depth: int,
    state: dict[str, Any] | None,
) -> Generator[IterationResult, None, Outcome]:
    """Yield a step for each round. Its loss is the cost before that round's update."""
    blocks, n_features = data.shards.parts, data.columns.members.count
    starts = np.arange(len(blocks) + 1) * n_features // len(blocks)
    zeros = np.zeros((2, n_features + 1, data.n_outputs))
    state = state or {"features": zeros[:, 1:], "intercept": zeros[:, 0], "losses": [], "held": []}
    intercept, losses, held = Features(*state["intercept"]), state["losses"], state["held"]
    parts = [Features(*own) for own in np.split(state["features"], starts[1:-1], axis=1)]
    features = scope.scatter(parts, blocks, recomputable=False)
    routes = RoutingTable.build(scope, blocks, _needs, starts, blocks)
    if data.validation is not None:
        held_routes = RoutingTable.build(scope, data.validation.parts, _needs, starts, blocks)

    def gather() -> np.ndarray:
        return np.concatenate(
            [list(vars(part).values()) for part in scope.gather(features)], axis=1
        )

    def snapshot() -> dict[str, Any]:
        own = np.array(list(vars(intercept).values()))
        return {"features": gather(), "intercept": own, "losses": losses, "held": held}

    while len(losses) < max_iter and not _has_settled(losses, held, tol):
        t = len(losses) + 1
        source: tuple[Any, ...] = (_weights_for, features, routes)
        args = (rule.loss, intercept.weights)
        sent = all_to_all(scope, _both_passes, blocks, [source], [blocks], args, depth=depth)
        source = (functools.partial(_gradient_for, starts), *sent.outputs)
        done = all_to_all(scope, _update, blocks, [source], [features], (rule, t), depth=depth)
        scope.release(*sent.outputs)
        cost, slope = (total / rule.weight_sum for total in sent.total)
        moved = intercept.moved(slope * rule.fit_intercept, rule, t, 0.0)
        if not math.isfinite(cost + done.total + moved.weights.sum()):
            raise DivergenceError(
                f"A weight is not finite after round {t}. Lower step, or scale X."
            )
        extras = {}
        if data.validation is not None:
            source, rows = (_weights_for, *done.outputs, held_routes), data.validation.parts
            args = (rule.loss, moved.weights)
            judged = all_to_all(
                scope, _judge, rows, [source], [rows], args, output_count=0, depth=depth
            )
            extras["validation_loss"] = float(judged.total[0] / judged.total[1])
        scope.release(features)
        features, intercept = done.outputs[0], moved
        losses, held = [*losses, float(cost)], [*held, *extras.values()]
        yield IterationResult(float(cost), snapshot, extras)
    return Outcome(gather()[0], intercept.weights, losses, _has_settled(losses, held, tol))


def _has_settled(losses: list[float], held: list[float], tol: float) -> bool:
    """A long step makes the first rounds swing, so a loss that rises has not settled."""
    if not tol or len(losses) <= _PATIENCE:
        return False
    recent = losses[-_PATIENCE - 1 :]
    if held and recent == sorted(recent, reverse=True):
        return held[-1 - _PATIENCE] - min(held[-_PATIENCE:]) < _PATIENCE * tol * losses[0]
    return max(recent) - min(recent) < _PATIENCE * tol * losses[0]


def _needs(block: Block) -> np.ndarray:
    return block.columns[block.columns >= 0] if block.columns.min(initial=0) < 0 else block.columns


def _weights_for(features: Features, routes: RoutingTable, block: int) -> np.ndarray:
    return routes.pick(features.weights, block)


def _forward(block: Block, messages: list[np.ndarray], loss: Loss, intercept: np.ndarray) -> Any:
    """Return the cost, and its slope at each sample's margins."""
    weights = np.concatenate(messages)
    if len(weights) < len(block.columns):  # held-out rows may have features that training lacks
        known, weights = weights, np.zeros((len(block.columns), len(intercept)))
        weights[block.columns >= 0] = known
    with np.errstate(over="ignore", invalid="ignore"):
        return loss(block.X.dot(weights) + intercept, block.target, block.weight)


def _both_passes(
    _: int, messages: list[Any], block: Block, loss: Loss, intercept: np.ndarray
) -> Any:
    cost, slopes = _forward(block, messages, loss, intercept)
    return (block.columns, block.X.transpose_dot(slopes)), (cost, slopes.sum(axis=0))


def _judge(_: int, messages: list[Any], block: Block, loss: Loss, intercept: np.ndarray) -> Any:
    weight = loss.weights(block.target, block.weight).sum()
    return ((_forward(block, messages, loss, intercept)[0], weight),)


def _gradient_for(starts: np.ndarray, sent: tuple[np.ndarray, np.ndarray], shard: int) -> Any:
    own = within(sent[0], starts, shard)
    return sent[0][own] - int(starts[shard]), sent[1][own]


def _update(_: int, messages: list[Any], features: Features, rule: Rule, t: int) -> Any:
    """Return the new features, and a sum that is finite only if they are."""
    gradient = np.zeros_like(features.weights)
    for rows, values in messages:
        gradient[rows] += values
    new = features.moved(gradient / rule.weight_sum, rule, t, rule.penalty)
    return new, 0.0 if all(np.isfinite(own).all() for own in vars(new).values()) else math.nan
