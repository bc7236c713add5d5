"""Prepare word2vec, and schedule its sub-epochs, which ``word2vec_steps`` runs on the workers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dasktrain._lanes import padded
from dasktrain.embedding import negatives, word2vec_steps
from dasktrain.embedding.corpus import Corpus
from dasktrain.embedding.devices import EpochCost, upload_corpus
from dasktrain.embedding.gpu_racing import MOST_RACING
from dasktrain.embedding.partition import VocabularyPartition
from dasktrain.embedding.training import Trainer, TrainerSettings, TrainingData
from dasktrain.embedding.word2vec_steps import Word2VecConfig
from dasktrain.runtime import Scope, broadcast

# A shard's pairs in a sub-epoch: few enough for a small worker, or enough to amortize the transfer
# of the table.
_SUB_EPOCH_PAIRS, _SUB_EPOCH_PAIRS_PER_WORD = 2**23, 32
# A single GPU has longer sub-epochs, since the tables are copied to it for each.
_GPU_SUB_EPOCH_PAIRS = 2**27


def compute_keep_probabilities(counts: np.ndarray, sample: float) -> np.ndarray:
    """Return the fraction of each word's tokens that subsampling keeps."""
    ratio = sample * counts.sum() / counts
    return np.minimum(1, np.sqrt(ratio) + ratio) if sample else np.ones(len(counts))


class SkipGram(Trainer):
    """The context table holds the input vectors, which are the result."""

    #: The shards' vectors align early in training, and only if blocks are exchanged often then.
    first_sub_epoch_count = 10
    _initial_scale = 0.1
    #: The time of an epoch, as a fraction of skip-gram's.
    _relative_cost = 1.0
    _train_sub_epoch = staticmethod(word2vec_steps.train_skipgram)

    def __init__(self, settings: TrainerSettings, negative_count: int, sample: float) -> None:
        super().__init__(settings)
        self._negative_count, self._sample = negative_count, sample
        self._min_sub_epoch_count = 1

    def prepare(self, scope: Scope, corpus: Corpus, state: dict[str, Any] | None) -> TrainingData:
        keep = compute_keep_probabilities(corpus.counts, self._sample)
        kept_counts = keep * corpus.counts
        pairs_per_token = min(self.settings.window, corpus.mean_neighbour_count) + 1
        pair_count = math.fsum(kept_counts) * pairs_per_token
        max_pairs = compute_pair_limit(len(keep))
        cost = self._estimate_cost(pair_count, max(max_pairs, _GPU_SUB_EPOCH_PAIRS))
        shard_count, on_gpus = self.choose_shards(scope, corpus, state, cost)
        partition = VocabularyPartition.balance(kept_counts, shard_count)
        shard_pairs = pair_count * partition.compute_max_fraction(kept_counts)
        if on_gpus and shard_count == 1:
            max_pairs = max(max_pairs, _GPU_SUB_EPOCH_PAIRS)
        self._min_sub_epoch_count = math.ceil(shard_pairs / max_pairs)
        word_pairs = kept_counts * (shard_pairs / self._min_sub_epoch_count / kept_counts.sum())
        shard_bytes = self._estimate_shard_bytes(scope, word_pairs, cost.width)
        self.require_memory(scope, len(keep), cost.width, shard_bytes)
        config = self._build_config(corpus, partition, keep, on_gpus)
        stored = corpus.shards.stored
        if on_gpus:
            copies = upload_corpus(scope, corpus, config)
            stored = [(copies, [sum(corpus.shards.sizes)] * len(copies))]
        shared = broadcast(scope, config)
        return TrainingData(corpus, partition, stored, shared, self._train_sub_epoch, cost)

    def _build_config(
        self, corpus: Corpus, partition: VocabularyPartition, keep: np.ndarray, on_gpus: bool
    ) -> Word2VecConfig:
        settings, boundaries = self.settings, partition.starts[1:-1]
        # Square roots round the same on every processor, and powers do not.
        roots = np.sqrt(partition.order_by_slot(corpus.counts))
        weights = np.split(roots * np.sqrt(roots), boundaries)
        groups = np.split(partition.order_by_slot(keep * corpus.counts), boundaries)
        return Word2VecConfig(
            partition,
            keep=(keep * (2**32 - 1)).astype(np.uint32),
            window=settings.window,
            first_blocks=corpus.first_blocks,
            vector_size=settings.vector_size,
            width=padded(settings.vector_size),
            initial_scales=(0.0, self._initial_scale),
            learning_rate=settings.learning_rate,
            on_gpus=on_gpus,
            noise=np.concatenate(list(map(negatives.alias_table, weights))),
            negative_count=self._negative_count,
            epochs=settings.epochs,
            max_word_fraction=max(counts.max() / counts.sum() for counts in groups),
        )

    def _estimate_cost(self, pair_count: float, max_pairs: int) -> EpochCost:
        width = padded(self.settings.vector_size)
        row_count = (2 + self._negative_count / 2) * self._relative_cost
        # A pair takes 12 bytes, and a window of two or more 50. Each warp has its own buffers.
        gpu_bytes = (12 + 50 / 2) * min(pair_count, max_pairs)
        gpu_bytes += min(MOST_RACING, pair_count) * (24 * (self._negative_count + 1) + 4 * width)
        sub_epoch_count = math.ceil(pair_count / max_pairs)
        return EpochCost("word2vec", width, pair_count, row_count, sub_epoch_count, gpu_bytes)

    def _estimate_shard_bytes(self, scope: Scope, word_pairs: np.ndarray, width: int) -> float:
        """``word_pairs`` has each word's expected pairs in one shard's sub-epoch."""
        return 0 if self._on_gpus else 12 * word_pairs.sum()

    def count_sub_epochs(self, data: TrainingData, epoch: int) -> int:
        count = max(self._min_sub_epoch_count, self.count_exchanges(data.n_shards, epoch))
        return min(data.corpus.block_count, count)

    @classmethod
    def count_exchanges(cls, shard_count: int, epoch: int) -> int:
        """Return the fewest sub-epochs at which several shards learn as well as one."""
        first = min(cls.first_sub_epoch_count, 5 * shard_count) if shard_count > 1 else 1
        return math.ceil(first / (epoch + 1) ** 1.5)

    def has_diverged(self, loss: float) -> bool:
        initial_loss = (self._negative_count + 1) * math.log(2)
        return not loss < 1.5 * initial_loss

    def extract_vectors(self, centres: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        return contexts[:, : self.settings.vector_size]


class CBOW(SkipGram):
    rotates = False
    # Small vectors grow by positive feedback, which replicas lack between merges.
    first_sub_epoch_count, _initial_scale = 20, 1.0
    _relative_cost = 0.7
    _train_sub_epoch = staticmethod(word2vec_steps.train_cbow)

    def _estimate_shard_bytes(self, scope: Scope, word_pairs: np.ndarray, width: int) -> float:
        """A replica and its update take 6 bytes an element, and so do a worker's table and sums."""
        row_count = len(word_pairs) if self._on_gpus else -np.expm1(-word_pairs).sum()
        row_count += len(word_pairs) * min(1, scope.worker_count / self._shard_count) / 2
        return 6 * width * row_count + super()._estimate_shard_bytes(scope, word_pairs, width) / 3


def compute_pair_limit(word_count: int) -> int:
    """Return the most pairs that a shard trains in a sub-epoch on the CPU."""
    return max(_SUB_EPOCH_PAIRS, _SUB_EPOCH_PAIRS_PER_WORD * word_count)
