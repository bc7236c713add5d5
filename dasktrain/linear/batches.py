"""The workers' half of an SGD step: sum the batch's gradient, and name the next one's columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.index_set import IndexSet
from dasktrain.linear import blocks
from dasktrain.linear.blocks import Block, Totals
from dasktrain.losses import Loss
from dasktrain.sampling import Sampler


@dataclass(frozen=True)
class Batches:
    """Which rows each step trains on. The first batch of ``holdout`` is never trained on."""

    sampler: Sampler
    holdout: Sampler | None
    n_columns: int

    def draw_rows(self, source: Block | Window, step: int) -> tuple[Block, np.ndarray, np.ndarray]:
        """Return the block that has a shard's part of a batch, the rows, and their weights."""
        if isinstance(source, Window):
            start, stop = source.offsets[step - source.first_step :][:2]
            return source.block, np.arange(start, stop), np.ones(stop - start)
        first = source.first_row
        rows, weights = self.sampler.draw(step, first, first + len(source.X))
        if self.holdout is None:
            return source, rows, weights
        kept = ~self.holdout.contains(0, rows + first)
        return (
            source,
            rows[kept],
            weights[kept] / (1 - self.holdout.batch_size / self.holdout.n_rows),
        )

    def select_batch(self, source: Block | Window, step: int) -> Block:
        """Return a shard's part of a batch, with only the columns that it uses."""
        if self.sampler.takes_all and self.holdout is None:
            assert not isinstance(source, Window)
            return source
        block, rows, weights = self.draw_rows(source, step)
        return block.take(rows, weights)


@dataclass(frozen=True)
class Window(Sized):
    """A shard's part of many coming batches, so that one read from disk serves them all."""

    block: Block
    first_step: int
    offsets: np.ndarray


class StepTotals(NamedTuple):
    totals: Totals
    next_columns: IndexSet | None


def gather_window(block: Block, batches: Batches, first_step: int, n_steps: int) -> Window:
    # One batch more than the steps: the last of them names the columns of the batch after it.
    draws = [batches.draw_rows(block, first_step + i) for i in range(n_steps + 1)]
    window = block.take(*(np.concatenate([draw[i] for draw in draws]) for i in (1, 2)))
    return Window(window, first_step, np.cumsum([0, *(len(rows) for _, rows, _ in draws)]))


def find_columns(source: Block | Window, batches: Batches, step: int) -> IndexSet:
    """Return the columns that a shard's part of a batch uses."""
    block, rows, _ = batches.draw_rows(source, step)
    return IndexSet.from_sorted(block.columns_used_by(rows), batches.n_columns)


def sum_gradient(
    source: Block | Window,
    batches: Batches,
    step: int,
    loss: Loss,
    columns: IndexSet | None,
    weights: np.ndarray,
    intercept: np.ndarray,
) -> StepTotals:
    """Sum a batch's gradient, given the weights of its ``columns``: all of them, if None."""
    batch = batches.select_batch(source, step)
    if columns is None:
        return StepTotals(blocks.totals(batch, loss, weights, intercept), None)
    totals = blocks.totals(blocks.link(batch, columns), loss, weights, intercept)
    return StepTotals(totals, find_columns(source, batches, step + 1))


def select_holdout(holdout: Sampler, block: Block) -> Block:
    return block.take(holdout.draw(0, block.first_row, block.first_row + len(block.X))[0])


def sum_losses(
    loss: Loss, block: Block, weights: np.ndarray, intercept: np.ndarray
) -> tuple[None, None, tuple[float, float]]:
    """The ``compute`` of an exchange that sums the losses and the sample weights."""
    loss_sum, _ = block.evaluate(loss, block.X.dot(weights) + intercept)
    return None, None, (loss_sum, float(block.weight.sum()))
