"""The workers' side of the loop that word2vec and GloVe share.

Every word has a row in two tables, and both are cut into a block for each group of words. Shard
``p`` keeps block ``p`` of the *centre* table, and trains only the examples centred on those words.
The blocks of the *context* table rotate through the shards in a ring. No row is ever on two shards,
so nothing is merged. An epoch is several *sub-epochs*, each on a sample of the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._lanes import copy_table, empty_table
from dasktrain.embedding.routing import RoutingConfig
from dasktrain.runtime import Communicator

#: Takes a centre block, a context block, the latter's group, and the step's index in the rotation.
#: Returns both blocks, which it may update in place, the sum of the losses and the example count.
BlockTrainer = Callable[[np.ndarray, np.ndarray, int, int], tuple[Any, Any, float, int]]


@dataclass(frozen=True)
class SubEpoch:
    """Number ``index`` of the ``count`` in an epoch, after ``rotation_count`` rotations."""

    seed: int
    epoch: int = 0
    index: int = 0
    count: int = 0
    rotation_count: int = 0

    def derive_keys(self, count: int, *stream: int) -> list[int]:
        """Return seeds for random numbers that no other sub-epoch or ``stream`` shares."""
        entropy = [self.seed, self.epoch, self.index, len(stream), *stream]
        keys = np.random.SeedSequence(entropy).generate_state(count, np.uint64)
        return (keys >> np.uint64(1)).tolist()


@dataclass(frozen=True)
class TableConfig(RoutingConfig):
    """Rows have ``width`` columns, of which ``vector_size`` hold the vector.

    The centre and the context vectors start within their ``initial_scales`` of zero, over the
    square root of ``vector_size``.
    """

    vector_size: int
    width: int
    initial_scales: tuple[float, float]
    learning_rate: float
    on_gpus: bool

    def create_block(self, shard: int, table: int, seed: int) -> np.ndarray:
        slots = self.partition.get_slots(shard)
        block = empty_table(slots.stop - slots.start, self.width)
        np.random.default_rng((seed, shard, table + 1)).random(dtype=np.float32, out=block)
        block -= np.float32(0.5)
        block *= np.float32(2 * self.initial_scales[table] / math.sqrt(self.vector_size))
        block[:, self.vector_size :] = 0
        return block


@dataclass
class ShardState:
    """A step's own copy of a shard's blocks, and its sums so far."""

    centres: np.ndarray
    contexts: np.ndarray
    loss: float = 0.0
    example_count: int = 0


@dataclass(frozen=True)
class WorkerState:
    """``shards`` are the worker's own, by index. ``inputs`` are its parts of the training data."""

    communicator: Communicator
    shards: dict[int, ShardState]
    inputs: Sequence[Mapping[int, Any]]

    def map_shards(self, function: Callable[[int], Any]) -> dict[int, Any]:
        return dict(zip(self.shards, self.communicator.map(function, self.shards), strict=True))

    def rotate_contexts(
        self, create_trainer: Callable[[int], BlockTrainer], sub_epoch: SubEpoch
    ) -> None:
        """Train each shard on every context block, with the result of ``create_trainer(shard)``.

        The blocks stay on the shard that trained them last, where the next rotation starts.
        """
        trainers = self.map_shards(create_trainer)
        shard_count = len(self.communicator.shard_ranks[0])

        def train_block(shard: int, step: int, contexts: np.ndarray) -> np.ndarray:
            state, group = (
                self.shards[shard],
                (shard + step - sub_epoch.rotation_count) % shard_count,
            )
            state.centres, contexts, loss, count = trainers[shard](
                state.centres, contexts, group, step
            )
            state.loss += loss
            state.example_count += count
            return contexts

        blocks = {shard: state.contexts for shard, state in self.shards.items()}
        for shard, block in self.communicator.shift_ring(train_block, blocks, copy_table).items():
            self.shards[shard].contexts = block


def run_sub_epochs(
    communicator: Communicator, blocks: Mapping[int, tuple[np.ndarray, ...]], *arguments: Any
) -> tuple[list[tuple[np.ndarray, np.ndarray]], tuple[float, int]]:
    """Return the new blocks of each local shard, and their sums of loss and example count.

    ``arguments`` are the inputs, a ``TableConfig``, a function that trains one sub-epoch, and the
    sub-epochs. A shard's item of ``blocks`` is empty at the start of training.
    """
    *inputs, config, train_sub_epoch, sub_epochs = arguments

    def load_shard(shard: int) -> ShardState:
        if previous := blocks[shard]:
            return ShardState(copy_table(previous[0]), copy_table(previous[1]))
        return ShardState(*(config.create_block(shard, t, sub_epochs[0].seed) for t in range(2)))

    states = communicator.map(load_shard, blocks)
    worker = WorkerState(communicator, dict(zip(blocks, states, strict=True)), inputs)
    for sub_epoch in sub_epochs:
        train_sub_epoch(worker, config, sub_epoch)
    sums = math.fsum(state.loss for state in states), sum(state.example_count for state in states)
    return [(state.centres, state.contexts) for state in states], sums
