"""One worker's part of a sub-epoch of word2vec.

Each worker receives the text around its words, at 4 bytes a token. For skip-gram, the context table
then rotates once. A CBOW window needs rows of every group, so each worker receives that table as
int16, and returns updates of the rows that it used. GPUs hold all the text, so only tables move.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain.embedding import gpu_negatives, gpu_token_blocks, negatives, replicas, token_blocks
from dasktrain.embedding.replicas import QuantizedTable, Update
from dasktrain.embedding.routing import route_tokens
from dasktrain.embedding.sub_epochs import BlockTrainer, SubEpoch, TableConfig, WorkerState
from dasktrain.gpu.memory import on_gpu

_MIN_RATE_FRACTION = 1e-4


@dataclass(frozen=True)
class Word2VecConfig(TableConfig):
    """``noise`` has, by slot, each group's alias table for drawing negatives."""

    noise: np.ndarray
    negative_count: int
    epochs: int
    #: The largest fraction of its group's examples that any word has.
    max_word_fraction: float

    def compute_rates(self, sub_epoch: SubEpoch, step_count: int) -> list[tuple[float, float]]:
        """Return the rates at which each step starts and ends. They fall linearly over the fit."""
        indices = sub_epoch.index + np.arange(step_count + 1) / step_count
        fractions = 1 - (sub_epoch.epoch + indices / sub_epoch.count) / self.epochs
        rates = self.learning_rate * np.maximum(fractions, _MIN_RATE_FRACTION)
        return list(itertools.pairwise(rates.tolist()))

    def get_noise(self, shard: int) -> np.ndarray:
        return self.noise[self.partition.get_slots(shard)]


class _WindowSampler:
    """Routes a sub-epoch's text, and then draws any local shard's windows from it."""

    def __init__(self, worker: WorkerState, config: Word2VecConfig, sub_epoch: SubEpoch) -> None:
        self._config, (self._corpus,) = config, worker.inputs
        self._key, *self._shard_keys = sub_epoch.derive_keys(1 + config.partition.group_count)
        self._blocks = config.assign_blocks(sub_epoch.index, sub_epoch.count, self._key)
        if not config.on_gpus:
            arguments = (self._corpus, config, self._blocks, self._key)
            self._tokens = route_tokens(worker.communicator, *arguments)

    def draw_windows(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a shard's tokens and windows. The sampler then drops the tokens."""
        config, tokens, key = self._config, self._tokens.pop(shard), self._shard_keys[shard]
        centres = config.find_centres(tokens, shard)
        return tokens, token_blocks.draw_windows(tokens, centres, config.window, key)

    def draw_windows_on_gpu(self, shard: int) -> tuple[Any, Any]:
        (corpus,), config, key = self._corpus.values(), self._config, self._shard_keys[shard]
        tokens, slots = corpus.read(self._blocks, self._key), config.partition.get_slots(shard)
        return tokens, gpu_token_blocks.draw_windows(tokens, slots, config.window, key)


def train_skipgram(worker: WorkerState, config: Word2VecConfig, sub_epoch: SubEpoch) -> None:
    sampler, partition = _WindowSampler(worker, config, sub_epoch), config.partition
    rates = config.compute_rates(sub_epoch, partition.group_count)

    def create_trainer(shard: int) -> BlockTrainer:
        first_slot, noise = partition.get_slots(shard).start, config.get_noise(shard)
        keys = sub_epoch.derive_keys(partition.group_count, shard)

        def train_on_gpu(outputs: Any, inputs: Any, group: int, step: int) -> Any:
            options = (config.negative_count, rates[step], keys[group], config.max_word_fraction)
            with on_gpu():
                windows, slots = sampler.draw_windows_on_gpu(shard), partition.get_slots(group)
                pairs = gpu_token_blocks.make_pairs(*windows, first_slot, slots)[0]
                inputs, outputs, loss = gpu_negatives.skipgram(
                    inputs, outputs, pairs, noise, *options
                )
            return outputs, inputs, loss, len(pairs)

        if config.on_gpus:
            return train_on_gpu
        all_pairs, offset_array = token_blocks.make_pairs(
            *sampler.draw_windows(shard), partition.groups, partition.starts, first_slot
        )
        # ``train`` holds the GIL for every pair of shards, so it gets ready-made arguments.
        offsets = offset_array.tolist()
        all_pairs.flags.writeable = noise.flags.writeable = False

        def train(outputs: np.ndarray, inputs: np.ndarray, group: int, step: int) -> Any:
            pairs = all_pairs[offsets[group] : offsets[group + 1]]
            loss = negatives.skipgram(
                inputs, outputs, pairs, noise, config.negative_count, rates[step], keys[group]
            )
            return outputs, inputs, loss, len(pairs)

        return train

    worker.rotate_contexts(create_trainer, sub_epoch)


def train_cbow(worker: WorkerState, config: Word2VecConfig, sub_epoch: SubEpoch) -> None:
    sampler, partition = _WindowSampler(worker, config, sub_epoch), config.partition
    table, (rates,) = _gather_contexts(worker), config.compute_rates(sub_epoch, 1)

    def draw_examples(shard: int) -> tuple[np.ndarray, Any, Any]:
        if config.on_gpus:
            return np.arange(len(config.keep), dtype=np.int32), None, None
        (tokens, windows), slots = sampler.draw_windows(shard), partition.get_slots(shard)
        return *replicas.compact_tokens(tokens, windows, slots, len(config.keep)), windows

    # The shards' updates share one buffer, so that one call sums a group's rows from all of them.
    examples = worker.map_shards(draw_examples)
    row_lists = [np.empty(0, np.int32), *(rows for rows, _, _ in examples.values())]
    update = Update.allocate(np.concatenate(row_lists), config.width)
    starts = dict(zip(examples, itertools.accumulate(map(len, row_lists)), strict=False))

    def train_shard(shard: int) -> np.ndarray:
        state, (rows, words, windows) = worker.shards[shard], examples.pop(shard)
        inputs, offsets = table.take_rows(rows), np.searchsorted(rows, partition.starts)
        (key,) = sub_epoch.derive_keys(1, shard)
        options = (int(offsets[shard]), config.get_noise(shard), config.negative_count, rates, key)
        if config.on_gpus:
            with on_gpu():
                words, windows = sampler.draw_windows_on_gpu(shard)
                inputs, state.centres, loss = gpu_negatives.cbow(
                    inputs, state.centres, words, windows, *options, config.max_word_fraction
                )
        else:
            loss = negatives.cbow(inputs, state.centres, words, windows, *options)
        state.loss += loss
        state.example_count += len(windows)
        segment = update[starts[shard] : starts[shard] + len(rows)]
        segment.store_difference(inputs, table, partition.group_count)
        return starts[shard] + offsets

    _merge_updates(worker, config, update, np.array(list(worker.map_shards(train_shard).values())))


def _gather_contexts(worker: WorkerState) -> QuantizedTable:
    local = worker.map_shards(lambda i: QuantizedTable.from_floats(worker.shards[i].contexts))
    blocks = {
        i: block for part in worker.communicator.all_gather(local) for i, block in part.items()
    }
    return QuantizedTable.concatenate([blocks[shard] for shard in range(len(blocks))])


def _merge_updates(
    worker: WorkerState, config: Word2VecConfig, update: Update, offsets: np.ndarray
) -> None:
    """Row ``i`` of ``offsets`` has where each group starts in local shard ``i``'s ``update``."""
    communicator, partition = worker.communicator, config.partition

    def sum_group(group: int) -> Update:
        segments = offsets[:, group : group + 2].copy()
        return replicas.sum_segments(update, segments, partition.get_slots(group))

    messages: list[dict[int, Update]] = [{} for _ in range(communicator.size)]
    groups = range(partition.group_count if worker.shards else 0)
    for group, total in enumerate(communicator.map(sum_group, groups)):
        messages[communicator.shard_ranks[0][group]][group] = total
    received = list(filter(None, communicator.all_to_all(messages)))

    def apply_updates(shard: int) -> None:
        block, updates = worker.shards[shard].contexts, [message[shard] for message in received]
        replicas.apply_updates(block, partition.get_slots(shard), updates, partition.group_count)

    worker.map_shards(apply_updates)
