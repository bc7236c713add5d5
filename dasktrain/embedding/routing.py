"""Send each shard the windows around its own words, from wherever the corpus is held.

Text is split by worker where it is read, and by shard where it arrives. Each stage scans a token
on one thread, so no thread's work grows with the number of shards.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dasktrain._sizeof import Sized
from dasktrain.embedding import token_blocks
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.embedding.token_blocks import TokenBatch
from dasktrain.runtime import Communicator

# A sub-epoch's blocks come from this many ranges, so that sorted text trains as if shuffled.
_RANGE_COUNT = 64


@dataclass(frozen=True)
class RoutingConfig(Sized):
    """``keep`` is each rank's probability of surviving subsampling, out of 2**32.

    ``first_blocks`` has the first token block of each shard of the corpus, and then their count.
    """

    partition: VocabularyPartition
    keep: np.ndarray
    window: int
    first_blocks: np.ndarray

    def assign_blocks(self, index: int, count: int, key: int) -> np.ndarray:
        """Return the token blocks of sub-epoch ``index`` of ``count``, in training order."""
        block_count = int(self.first_blocks[-1])
        range_count = min(block_count, count * _RANGE_COUNT)
        offsets = np.arange(range_count + 1) * block_count // range_count
        ranges = [np.arange(offsets[i], offsets[i + 1]) for i in range(index, range_count, count)]
        return np.random.RandomState(key % 2**32).permutation(np.concatenate(ranges))

    def split_batch(
        self, batch: TokenBatch, destinations: np.ndarray, count: int
    ) -> list[TokenBatch]:
        """With few destinations, the windows of each cover most of the text, so all share it."""
        if count <= self.window:
            return [batch] * count
        return token_blocks.split_batch(batch, destinations, count, self.window)

    def find_centres(self, tokens: np.ndarray, shard: int) -> np.ndarray:
        slots = self.partition.get_slots(shard)
        return token_blocks.find_centres(tokens, slots.start, slots.stop)


def route_tokens(
    communicator: Communicator,
    corpus: Mapping[int, np.ndarray],
    config: RoutingConfig,
    blocks: np.ndarray,
    key: int,
) -> dict[int, np.ndarray]:
    """Return the text of ``blocks``, in their order, around the words of each local shard.

    The shards are those of the step's first input. ``key`` seeds the subsampling.
    """
    shard_ranks, group_sizes = communicator.shard_ranks[0], np.diff(config.partition.starts)
    target_ranks, target_indices = np.unique(shard_ranks, return_inverse=True)
    destinations = np.repeat(target_indices.astype(np.uint16), group_sizes)

    def read_and_split(positions: np.ndarray) -> list[TokenBatch]:
        batch = _read_blocks(corpus, config, blocks[positions], positions, key)
        return config.split_batch(batch, destinations, len(target_ranks))

    order = np.argsort(blocks)
    local_positions = order[np.isin(_find_corpus_shards(config, blocks[order]), list(corpus))]
    runs = filter(len, np.array_split(local_positions, communicator.thread_count))
    batches = communicator.map(read_and_split, runs)
    messages: list[list[TokenBatch]] = [[] for _ in range(communicator.size)]
    for index, rank in enumerate(target_ranks):
        messages[rank] = [targets[index] for targets in batches]
    received = list(itertools.chain.from_iterable(communicator.all_to_all(messages)))
    text = token_blocks.merge_batches(received, communicator.map)
    del batches, messages, received
    return _split_by_shard(communicator, config, text)


def _find_corpus_shards(config: RoutingConfig, blocks: np.ndarray) -> np.ndarray:
    return np.searchsorted(config.first_blocks, blocks, side="right") - 1


def _read_blocks(
    corpus: Mapping[int, np.ndarray],
    config: RoutingConfig,
    blocks: np.ndarray,
    positions: np.ndarray,
    key: int,
) -> TokenBatch:
    """Read increasing ``blocks``. A shard on disk is mapped only while it is read."""
    shards, starts = np.unique(_find_corpus_shards(config, blocks), return_index=True)
    selections = [
        (functools.partial(corpus.__getitem__, shard), int(config.first_blocks[shard]), run)
        for shard, run in zip(shards.tolist(), np.split(blocks, starts[1:]), strict=True)
    ]
    return token_blocks.read_blocks(selections, positions, config.partition.slots, config.keep, key)


def _split_by_shard(
    communicator: Communicator, config: RoutingConfig, text: TokenBatch
) -> dict[int, np.ndarray]:
    is_local = np.equal(communicator.shard_ranks[0], communicator.rank)
    shards = np.flatnonzero(is_local).tolist()
    if len(shards) <= config.window:
        return dict.fromkeys(shards, text.tokens)
    indices = np.where(is_local, np.cumsum(is_local) - 1, len(shards)).astype(np.uint16)
    destinations = np.repeat(indices, np.diff(config.partition.starts))
    run_count = min(communicator.thread_count, len(text.ends))
    offsets = [len(text.ends) * index // run_count for index in range(run_count + 1)]
    batches = communicator.map(
        lambda run: config.split_batch(text.slice_blocks(*run), destinations, len(shards)),
        itertools.pairwise(offsets),
    )
    tokens = communicator.map(
        lambda runs: np.concatenate([run.tokens for run in runs]), zip(*batches, strict=True)
    )
    return dict(zip(shards, tokens, strict=True))
