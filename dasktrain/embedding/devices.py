"""The cost estimate that chooses the device, and the upload of the corpus to each GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from dasktrain.embedding import gpu_token_blocks
from dasktrain.embedding.corpus import Corpus
from dasktrain.embedding.routing import RoutingConfig
from dasktrain.runtime import Demand, Scope, ShardedData

# A lower bound on a core's time for one element of one row that an example updates.
_ELEMENT_SECONDS = 1e-10


@dataclass(frozen=True)
class EpochCost:
    """An epoch's work, and the bytes that a GPU needs for it besides the text and the tables."""

    family: str
    width: int
    example_count: float
    rows_per_example: float
    gpu_sub_epoch_count: int
    working_bytes: float
    stored_bytes: float = 0.0

    @property
    def core_seconds(self) -> float:
        return _ELEMENT_SECONDS * self.width * self.rows_per_example * self.example_count

    def build_demand(self, corpus: Corpus, epochs: int, max_shard_count: int) -> Demand:
        table_bytes, text_bytes = 4 * len(corpus.words) * self.width, 4 * corpus.shards.n_rows
        # The GPU holds the text twice while its shards are concatenated.
        copied_bytes = text_bytes + max(text_bytes, self.working_bytes + 2 * table_bytes)
        return Demand(
            self.family,
            sharded_bytes=self.stored_bytes,
            replicated_bytes=copied_bytes + 32 * len(corpus.words),
            max_shard_count=max_shard_count,
            host_bytes=0,  # ``Trainer.require_memory`` checks this, once the shards are counted
            core_seconds=self.core_seconds * epochs,
            upload_bytes=text_bytes,
            round_bytes=4 * table_bytes,
            n_rounds=self.gpu_sub_epoch_count * epochs,
            repeats_exactly=False,
        )


def upload_corpus(scope: Scope, corpus: Corpus, config: RoutingConfig) -> ShardedData:
    """Replace the corpus's shards by a ``GpuCorpus`` on each worker that will train."""
    shards, copy_count = corpus.shards, min(config.partition.group_count, len(scope.devices.gpus))
    lengths, runs = np.diff(shards.offsets).tolist(), [range(shards.n_shards)] * copy_count
    slots = config.partition.slots
    join = functools.partial(gpu_token_blocks.join_parts, lengths, slots, config.keep)
    copies = scope.upload(shards.parts, shards.sizes, runs, gpu_token_blocks.put_part, join)
    scope.release(shards.parts)
    return copies
