"""The client's side of the loop that word2vec and GloVe share: shard counts, steps and snapshots.

A step is one task for each worker, which runs some sub-epochs (see ``sub_epochs``).
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dasktrain.embedding.corpus import Corpus
from dasktrain.embedding.devices import EpochCost
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.embedding.sub_epochs import SubEpoch, WorkerState, run_sub_epochs
from dasktrain.errors import DivergenceError
from dasktrain.runtime import Communicator, IterationResult, Scope, ShardedData
from dasktrain.sums import add

# With fewer, a group's negative samples do not represent the vocabulary.
_MIN_GROUP_WORDS = 16
_MAX_SHARD_COUNT = 1024
# A rotation calls a kernel for every pair of shards. With fewer examples in an epoch for each pair,
# more shards would add more time in calls than they save in arithmetic.
_MIN_EXAMPLES_PER_SHARD_PAIR = 2500
# A step has about this much arithmetic, which bounds the delay of progress reports and snapshots.
_STEP_SECONDS = 2.0
_TABLE_NAMES = ("centres", "contexts")


@dataclass(frozen=True)
class TrainerSettings:
    vector_size: int
    window: int
    epochs: int
    learning_rate: float
    seed: int
    n_shards: int | None
    depth: int


@dataclass(frozen=True)
class TrainingData:
    """A corpus, and what a trainer holds for it on the workers."""

    corpus: Corpus
    partition: VocabularyPartition
    #: The inputs of every step, with the bytes of their shards.
    stored: list[tuple[ShardedData, list[int]]]
    #: The broadcast second argument of ``train_sub_epoch``.
    config: ShardedData
    train_sub_epoch: Callable[[WorkerState, Any, SubEpoch], None]
    cost: EpochCost

    @property
    def shards(self) -> TrainingData:
        return self

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    @property
    def n_rows(self) -> int:
        return self.corpus.token_count

    @property
    def n_shards(self) -> int:
        return self.partition.group_count


@dataclass(frozen=True)
class Embedding:
    corpus: Corpus
    vectors: np.ndarray


class Trainer(abc.ABC):
    """Subclasses prepare the data, and schedule the sub-epochs."""

    #: Whether each sub-epoch leaves the context blocks one shard further round the ring.
    rotates = True

    def __init__(self, settings: TrainerSettings) -> None:
        self.settings = settings
        self._shard_count, self._on_gpus = 0, False

    @abc.abstractmethod
    def prepare(
        self, scope: Scope, corpus: Corpus, state: dict[str, Any] | None
    ) -> TrainingData: ...

    @abc.abstractmethod
    def count_sub_epochs(self, data: TrainingData, epoch: int) -> int: ...

    @abc.abstractmethod
    def has_diverged(self, loss: float) -> bool: ...

    @abc.abstractmethod
    def extract_vectors(self, centres: np.ndarray, contexts: np.ndarray) -> np.ndarray: ...

    def get_placement(self, scope: Scope, data: TrainingData) -> Any:
        return scope.devices.assign_workers(data.n_shards)

    def choose_shards(
        self, scope: Scope, corpus: Corpus, state: dict[str, Any] | None, cost: EpochCost
    ) -> tuple[int, bool]:
        """Return the shard count, and whether training is on GPUs.

        The count is fixed for as long as the device stays the same, since the vectors depend on it.
        """
        max_count = min(_MAX_SHARD_COUNT, max(1, len(corpus.words) // _MIN_GROUP_WORDS))
        requested = self.settings.n_shards
        gpu_limit = state["n_shards"] if state and state["on_gpus"] else requested or max_count
        on_gpus = scope.devices.choose(
            cost.build_demand(corpus, self.settings.epochs, min(gpu_limit, max_count))
        )
        if self._on_gpus != on_gpus:
            self._shard_count, self._on_gpus = 0, on_gpus
        default = len(scope.devices.gpus) or count_default_shards(
            scope.max_thread_count, cost.example_count
        )
        saved = state["n_shards"] if state and state["on_gpus"] == on_gpus else 0
        self._shard_count = saved or self._shard_count or min(requested or default, max_count)
        return self._shard_count, on_gpus

    def require_memory(self, scope: Scope, word_count: int, width: int, shard_bytes: float) -> None:
        """Refuse a model whose blocks, old and new, would not fit beside ``shard_bytes`` each."""
        total_bytes = 5 * 4 * word_count * width / self._shard_count + shard_bytes
        description = f"a share of the model ({word_count:,} words by {self.settings.vector_size})"
        remedy = "add workers, or shrink the model with vector_size, min_count or max_vocab_size"
        scope.require_memory(description, total_bytes, remedy, self._shard_count)

    def train(
        self, scope: Scope, data: TrainingData, state: dict[str, Any] | None
    ) -> Generator[IterationResult, None, Embedding]:
        """Yield a result for each step. Only a loss reaches the client, except for snapshots."""
        position = SubEpoch(**state["position"]) if state else SubEpoch(self.settings.seed)
        count = self.count_sub_epochs(data, position.epoch)  # which differs on another device
        index = position.index * count // max(1, position.count)
        position = replace(position, index=index, count=count)
        sums = tuple(state["sums"]) if state else (0.0, 0)
        blocks = self._scatter_blocks(scope, data, state)
        while position.epoch < self.settings.epochs:
            sub_epochs, position = self._plan_step(scope, data, position)
            (new_blocks,), step_sums = Communicator.run(
                scope,
                run_sub_epochs,
                blocks,
                *(shards for shards, _ in data.stored),
                args=(data.config.ref(0), data.train_sub_epoch, sub_epochs),
                output_count=1,
                depth=self.settings.depth,
            )
            scope.release(blocks)
            blocks, sums = new_blocks, add([sums, step_sums])
            loss, example_count = sums[0] / sums[1] if sums[1] else math.nan, int(sums[1])
            if example_count and self.has_diverged(loss):
                raise self._create_divergence_error()
            sums = sums if position.index else (0.0, 0)
            snapshot = functools.partial(self._take_snapshot, scope, data, blocks, position, sums)
            if position.index:
                yield IterationResult(loss, snapshot, fraction=position.index / position.count)
            else:
                metrics: dict[str, float] = {"tokens": data.n_rows, "examples": example_count}
                yield IterationResult(loss, snapshot, metrics)
        state = self._take_snapshot(scope, data, blocks, position, sums)
        vectors = self.extract_vectors(state["centres"], state["contexts"])
        return Embedding(data.corpus, vectors[data.partition.slots])

    def _plan_step(
        self, scope: Scope, data: TrainingData, start: SubEpoch
    ) -> tuple[list[SubEpoch], SubEpoch]:
        """Return a step's sub-epochs, which are all of one epoch, and the one that follows them."""
        epoch_seconds = data.cost.core_seconds / min(scope.n_threads, data.n_shards)
        length = max(1, int(_STEP_SECONDS * start.count / max(epoch_seconds, 1e-9)))
        *sub_epochs, following = (
            replace(
                start, index=start.index + i, rotation_count=start.rotation_count + i * self.rotates
            )
            for i in range(min(length, start.count - start.index) + 1)
        )
        if following.index == start.count:
            count = self.count_sub_epochs(data, start.epoch + 1)
            following = replace(following, epoch=start.epoch + 1, index=0, count=count)
        return sub_epochs, following

    def _take_snapshot(
        self,
        scope: Scope,
        data: TrainingData,
        blocks: ShardedData,
        position: SubEpoch,
        sums: tuple[Any, ...],
    ) -> dict[str, Any]:
        state: dict[str, Any] = {"n_shards": len(blocks), "position": vars(position), "sums": sums}
        state |= {"on_gpus": self._on_gpus, "slots": data.partition.slots}
        centres, contexts = zip(*scope.gather(blocks), strict=True)
        shift = position.rotation_count % len(blocks)
        for name, table in zip(
            _TABLE_NAMES, (centres, contexts[shift:] + contexts[:shift]), strict=True
        ):
            if not all(np.isfinite(block).all() for block in table):
                raise self._create_divergence_error()
            state[name] = np.concatenate(table)
        return state

    def _scatter_blocks(
        self, scope: Scope, data: TrainingData, state: dict[str, Any] | None
    ) -> ShardedData:
        """Restore a snapshot. Without one, the workers initialize their blocks."""
        partition, count = data.partition, data.n_shards
        blocks: list[tuple[np.ndarray, ...]] = [()] * count
        if state:
            centres, contexts = (state[name] for name in _TABLE_NAMES)
            if count != state["n_shards"]:
                centres = partition.order_by_slot(centres[state["slots"]])
                contexts = partition.order_by_slot(contexts[state["slots"]])
            groups = (np.arange(count) - state["position"]["rotation_count"]) % count
            blocks = [
                (centres[partition.get_slots(shard)], contexts[partition.get_slots(group)])
                for shard, group in enumerate(groups)
            ]
        return scope.scatter(blocks, self.get_placement(scope, data), recomputable=False)

    def _create_divergence_error(self) -> DivergenceError:
        rate = self.settings.learning_rate
        return DivergenceError(f"Training diverged. Lower learning_rate from {rate:g}.")


def count_default_shards(thread_count: int, epoch_example_count: float) -> int:
    """Return ``thread_count``, unless the corpus is too small to gain from that many shards."""
    limit = math.isqrt(int(epoch_example_count / _MIN_EXAMPLES_PER_SHARD_PAIR))
    return min(thread_count, max(4, limit))
