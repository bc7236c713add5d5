"""Train GloVe.

Each shard counts the neighbours of its own words, a slice of the corpus at a time, and then sums
the slices in *bands* of rows. Either goes to disk if memory is short. A sub-epoch trains a band's
worth of entries while the context table rotates once. Nothing else crosses the network.

A GPU counts each of its bands from its own copy of the text, and keeps them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dasktrain._lanes import WIDTH, padded
from dasktrain.embedding import cooccurrence, gpu_cooccurrence
from dasktrain.embedding.cooccurrence import ENTRY, Counts
from dasktrain.embedding.corpus import Corpus
from dasktrain.embedding.devices import EpochCost, upload_corpus
from dasktrain.embedding.gpu_cooccurrence import Band
from dasktrain.embedding.gpu_token_blocks import GpuCorpus
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.embedding.routing import route_tokens
from dasktrain.embedding.sub_epochs import BlockTrainer, SubEpoch, TableConfig, WorkerState
from dasktrain.embedding.training import Trainer, TrainerSettings, TrainingData
from dasktrain.gpu.memory import fetch, on_gpu, put
from dasktrain.runtime import Communicator, Scope, ShardedData, broadcast

# The most pairs that a shard counts at once, and about the most entries in its band. Large
# vocabularies get larger bands, to amortize the transfer of the table.
_SLICE_PAIRS, _BAND_ENTRIES, _ENTRIES_PER_WORD = 2**24, 2**23, 32
_COUNT_BYTES = 8
# A sub-epoch takes a part of each of this many bands, to spread a word's steps over the epoch.
_INTERLEAVED_BANDS = 8
# At 0.05, the score on analogies is lower.
_INITIAL_SCALE = 0.5
_MERGE_FAN_IN, _MAX_MERGE_COUNT = 8, 64
# The same on a GPU, with the most tokens of a slice, and its bytes for each pair that it sorts.
_GPU_SLICE_PAIRS, _GPU_BAND_ENTRIES, _GPU_SLICE_TOKENS, _SORTING_BYTES = 2**25, 2**26, 2**27, 72

#: Each band, with the bytes of its shards.
_Bands = list[tuple[ShardedData, list[int]]]


@dataclass(frozen=True)
class GloveConfig(TableConfig):
    #: ``x_max`` and ``alpha``.
    weighting: tuple[float, float]


class Glove(Trainer):
    def __init__(self, settings: TrainerSettings, x_max: float, alpha: float) -> None:
        super().__init__(settings)
        self._weighting = (float(x_max), float(alpha))
        self._width = padded(settings.vector_size) + WIDTH

    def prepare(self, scope: Scope, corpus: Corpus, state: dict[str, Any] | None) -> TrainingData:
        word_count = len(corpus.words)
        word_pairs = corpus.counts * (2 * min(self.settings.window, corpus.mean_neighbour_count))
        # A word's distinct neighbours: expected by a curve that fits English text, and at most.
        expected_entries = 1 / (1 / word_count + 1 / np.floor(word_pairs**0.85))
        max_entries = np.minimum(word_pairs, word_count)
        high_entries = np.minimum(max_entries, 2 * expected_entries)
        cost = self._estimate_cost(corpus, word_pairs.sum(), high_entries.sum())
        shard_count, on_gpus = self.choose_shards(scope, corpus, state, cost)
        partition = VocabularyPartition.balance(expected_entries, shard_count, shuffle=True)
        band_entries = max(_BAND_ENTRIES, _ENTRIES_PER_WORD * word_count)
        band_bytes = ENTRY.itemsize * min(band_entries, expected_entries.sum() / shard_count)
        self.require_memory(scope, word_count, self._width, 0 if on_gpus else band_bytes)
        config = self._build_config(corpus, partition, on_gpus)
        shared = broadcast(scope, config)
        if on_gpus:
            band_count = math.ceil(high_entries.sum() / shard_count / _GPU_BAND_ENTRIES)
            offsets = _cut_bands(partition, high_entries, band_count)
            slot_pairs = partition.order_by_slot(word_pairs)
            bands = _count_on_gpus(scope, corpus, config, shared, offsets, slot_pairs)
        else:
            shard_pairs = word_pairs.sum() * partition.compute_max_fraction(word_pairs)
            slice_count = min(corpus.block_count, math.ceil(shard_pairs / _SLICE_PAIRS))
            slices, counted = _count_slices(scope, corpus, shared, shard_count, slice_count)
            entry_count = min(counted, max_entries.sum())
            band_count = max(1, math.ceil(entry_count / shard_count / band_entries))
            offsets = _cut_bands(partition, max_entries, band_count)
            expected_bytes = _COUNT_BYTES * counted + ENTRY.itemsize * entry_count
            bands = _build_bands(scope, slices, shared, offsets, expected_bytes)
        return TrainingData(corpus, partition, bands, shared, _train_sub_epoch, cost)

    def _build_config(
        self, corpus: Corpus, partition: VocabularyPartition, on_gpus: bool
    ) -> GloveConfig:
        return GloveConfig(
            partition,
            np.full(len(corpus.words), 2**32 - 1, np.uint32),
            self.settings.window,
            corpus.first_blocks,
            self.settings.vector_size,
            self._width,
            (_INITIAL_SCALE, _INITIAL_SCALE),
            self.settings.learning_rate,
            on_gpus,
            self._weighting,
        )

    def _estimate_cost(self, corpus: Corpus, pair_count: float, entry_count: float) -> EpochCost:
        sorted_count = min(pair_count, min(entry_count, _GPU_BAND_ENTRIES) + _GPU_SLICE_PAIRS)
        gpu_bytes = _SORTING_BYTES * sorted_count + 16 * min(
            corpus.shards.n_rows, _GPU_SLICE_TOKENS
        )
        band_count = math.ceil(entry_count / _GPU_BAND_ENTRIES)
        stored_bytes = ENTRY.itemsize * entry_count
        return EpochCost("glove", self._width, entry_count, 1, band_count, gpu_bytes, stored_bytes)

    def get_placement(self, scope: Scope, data: TrainingData) -> Any:
        return data.stored[0][0]

    def count_sub_epochs(self, data: TrainingData, epoch: int) -> int:
        return len(data.stored)

    def has_diverged(self, loss: float) -> bool:
        return not loss < 1e3  # no count's logarithm is far enough from zero to give this

    def extract_vectors(self, centres: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        size = self.settings.vector_size
        return centres[:, :size] + contexts[:, :size]


def _cut_bands(
    partition: VocabularyPartition, max_entries: np.ndarray, band_count: int
) -> np.ndarray:
    """Return, for each shard, the rows at which its bands start and the last one stops."""
    offsets = []
    for entries in np.split(partition.order_by_slot(max_entries), partition.starts[1:-1]):
        totals = np.concatenate([[0], np.cumsum(entries)])
        offsets.append(
            np.searchsorted(totals, totals[-1] * np.arange(band_count + 1) // band_count)
        )
    return np.array(offsets)


def _create_placeholders(scope: Scope, shard_count: int) -> ShardedData:
    """Return a first input, which decides the workers of a step's outputs."""
    placement = scope.devices.assign_workers(shard_count)
    return scope.scatter([()] * shard_count, placement, recomputable=False)


def _count_slices(
    scope: Scope, corpus: Corpus, config: ShardedData, shard_count: int, slice_count: int
) -> tuple[list[ShardedData], int]:
    """Return each slice's counts and their total number of entries, and release the corpus."""
    placement, slices, total = _create_placeholders(scope, shard_count), [], 0
    for index in range(slice_count):
        inputs, args = (placement, corpus.shards.parts), (config.ref(0), index, slice_count)
        (counts,), entry_count = Communicator.run(
            scope, _count_slice, *inputs, args=args, output_count=1
        )
        total += entry_count
        expected_bytes = 3 * _COUNT_BYTES * total / (index + 1) * slice_count
        sizes = [_COUNT_BYTES * entry_count // shard_count] * shard_count
        slices.append(scope.apply_level(counts, sizes, expected_bytes))
    scope.release(placement, corpus.shards.parts)
    return slices, total


def _count_slice(
    communicator: Communicator,
    shards: Mapping[int, Any],
    corpus: Mapping[int, np.ndarray],
    config: GloveConfig,
    index: int,
    slice_count: int,
) -> tuple[list[Counts], int]:
    texts = route_tokens(
        communicator, corpus, config, config.assign_blocks(index, slice_count, 0), 0
    )

    def count_shard(shard: int) -> Counts:
        tokens, slots = texts.pop(shard), config.partition.get_slots(shard)
        centres = config.find_centres(tokens, shard)
        return cooccurrence.count(tokens, centres, slots, len(config.keep), config.window)

    results = communicator.map(count_shard, shards)
    return results, sum(len(counts.values) for counts in results)


def _build_bands(
    scope: Scope,
    slices: list[ShardedData],
    config: ShardedData,
    offsets: np.ndarray,
    expected_bytes: float,
) -> _Bands:
    """Sum the slices into bands of entries, and release the slices."""
    bands = []
    for band in range(offsets.shape[1] - 1):
        args = (config.ref(0), offsets[:, band : band + 2].copy())
        (entries,), sizes = Communicator.run(scope, _build_band, *slices, args=args, output_count=1)
        bands.append((scope.apply_level(entries, sizes.tolist(), expected_bytes), sizes.tolist()))
    scope.release(*slices)
    return bands


def _build_band(communicator: Communicator, *arguments: Any) -> tuple[list[Any], np.ndarray]:
    """``arguments`` are the slices, the config, and each shard's start and stop row."""
    *slices, config, row_ranges = arguments
    partition, sizes = config.partition, np.zeros(len(row_ranges), np.int64)
    fan_in = max(_MERGE_FAN_IN, math.ceil(len(slices) / _MAX_MERGE_COUNT))

    def build_entries(shard: int) -> tuple[np.ndarray, np.ndarray]:
        start, stop = row_ranges[shard].tolist()
        sums: list[Counts] = []
        for batch in itertools.batched(slices, fan_in):  # so that few files are mapped at once
            sums += [counts[shard].rows(start, stop) for counts in batch]
            sums = [cooccurrence.add(sums, len(config.keep))]
        band = cooccurrence.to_entries(
            sums[0], start, partition.groups, partition.starts, config.weighting
        )
        sizes[shard] = band[0].nbytes
        return band

    return communicator.map(build_entries, slices[0]), sizes


def _count_on_gpus(
    scope: Scope,
    corpus: Corpus,
    config: GloveConfig,
    shared: ShardedData,
    offsets: np.ndarray,
    slot_pairs: np.ndarray,
) -> _Bands:
    """Count each band on its GPUs, and release the corpus. ``shared`` holds ``config``."""
    copies, bands = upload_corpus(scope, corpus, config), []
    placement = _create_placeholders(scope, len(offsets))
    for starts, stops in itertools.pairwise(offsets.T + config.partition.starts[:-1]):
        rows = list(map(slice, starts.tolist(), stops.tolist()))
        pair_count = max(slot_pairs[slots].sum() for slots in rows)
        slice_count = math.ceil(
            max(pair_count / _GPU_SLICE_PAIRS, corpus.shards.n_rows / _GPU_SLICE_TOKENS)
        )
        args = (shared.ref(0), rows, min(slice_count, corpus.block_count))
        band, sizes = Communicator.run_on_gpus(scope, _count_band, placement, copies, args=args)
        bands.append((band, sizes.tolist()))
    scope.release(placement, copies)
    return bands


def _count_band(
    communicator: Communicator,
    shards: Mapping[int, Any],
    copies: Mapping[int, GpuCorpus],
    config: GloveConfig,
    rows: list[slice],
    slice_count: int,
) -> tuple[list[Band], np.ndarray]:
    slices = [config.assign_blocks(index, slice_count, 0) for index in range(slice_count)]
    partition, sizes = config.partition, np.zeros(len(rows), np.int64)

    def count_shard(shard: int) -> Band:
        (corpus,), first_row = copies.values(), rows[shard].start - partition.get_slots(shard).start
        with on_gpu():
            counts = gpu_cooccurrence.count(corpus, slices, rows[shard], config.window)
            band = gpu_cooccurrence.to_band(*counts, first_row, partition, config.weighting)
        sizes[shard] = ENTRY.itemsize * band.edges[-1]
        return band

    return communicator.map(count_shard, shards), sizes


def _slice_groups(offsets: np.ndarray, part: int, part_count: int) -> list[slice]:
    """Return one of ``part_count`` even parts of each group's range of a band's entries."""
    lengths, remainders = np.divmod(np.diff(offsets), part_count)
    bounds = (offsets[:-1] + i * lengths + np.minimum(i, remainders) for i in (part, part + 1))
    return list(map(slice, *(bound.tolist() for bound in bounds)))


def _train_sub_epoch(worker: WorkerState, config: GloveConfig, sub_epoch: SubEpoch) -> None:
    part = sub_epoch.index % _INTERLEAVED_BANDS
    inputs = worker.inputs[sub_epoch.index - part :][:_INTERLEAVED_BANDS]
    options = (config.vector_size, config.learning_rate)

    def create_trainer(shard: int) -> BlockTrainer:
        bands = [band_shards[shard] for band_shards in inputs]
        offsets = [band.edges if config.on_gpus else band[1] for band in bands]
        slices = [_slice_groups(band_offsets, part, len(bands)) for band_offsets in offsets]

        def train(centres: Any, contexts: Any, group: int, _: int) -> Any:
            loss, entry_count = 0.0, 0
            for band, group_slices in zip(bands, slices, strict=True):
                rows = group_slices[group]
                if config.on_gpus:
                    loss += gpu_cooccurrence.descend(centres, contexts, band, rows, *options)
                else:
                    loss += cooccurrence.descend(centres, contexts, band[0][rows], *options)
                entry_count += rows.stop - rows.start
            return centres, contexts, loss, entry_count

        def train_on_gpu(centres: np.ndarray, contexts: np.ndarray, group: int, step: int) -> Any:
            with on_gpu():
                centres, contexts, *sums = train(put(centres), put(contexts), group, step)
                return fetch(centres), fetch(contexts), *sums

        return train_on_gpu if config.on_gpus else train

    worker.rotate_contexts(create_trainer, sub_epoch)
