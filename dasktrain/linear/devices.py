"""What a linear model's fit would ask of GPUs, and sending its rows there."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from dasktrain.linear.data import Data
from dasktrain.linear.gpu_blocks import join_blocks, put_block
from dasktrain.runtime import Demand, Scope, ShardedData

# A core's time for a gradient, for each byte of the shards and each output, at the least.
_DENSE_SECONDS, _SPARSE_SECONDS = 1e-10, 3e-10
# ADMM's passes in a round, at the least, and the tables that its local solver holds.
_ADMM_PASSES, _ADMM_TABLES = 3, 45


@dataclass(frozen=True)
class Work:
    """The rounds that a fit is likely to take, and the share of the rows that each one reads."""

    n_rounds: float
    batch_share: float | None = None
    admm: bool = False


def choose(scope: Scope, data: Data, work: Work, unsuited: str | None = None) -> Data:
    """Return the data, with a copy on GPUs if they are to train on it."""
    if not scope.devices.choose(demand(data, work), unsuited):
        return data
    return replace(data.to_client(), on_gpus=send_to_gpus(scope, data, data.shards.parts))


def demand(data: Data, work: Work) -> Demand:
    n_bytes, n_outputs, share = sum(data.shards.sizes), data.n_outputs, work.batch_share or 1
    model_bytes = 8 * (data.columns.members.count + 1) * n_outputs
    # Dense values are widened, and sparse ones transposed, while the first copy is still there.
    # ADMM may centre a float64 copy, and SGD copies each batch.
    n_copies = 3.5 * (1 + 1.5 * work.admm + (work.batch_share or 0))
    row_bytes = 8 * (6 + (8 if work.admm else 4) * n_outputs) * data.shards.n_rows
    each = (_ADMM_TABLES if work.admm else 10) * model_bytes
    n_passes = work.n_rounds * share * (_ADMM_PASSES if work.admm else 1)
    pace = _DENSE_SECONDS if data.dense else _SPARSE_SECONDS
    return Demand(
        "linear",
        sharded_bytes=n_copies * n_bytes + row_bytes,
        replicated_bytes=each,
        max_shard_count=data.shards.n_shards,
        host_bytes=(8 if work.admm else 4) * min(model_bytes, n_bytes * n_outputs),
        core_seconds=pace * n_passes * n_bytes * n_outputs**0.5,
        upload_bytes=n_bytes,
        round_bytes=(7 if work.admm else 2) * min(model_bytes, share * n_bytes * n_outputs),
        n_rounds=work.n_rounds,
    )


def send_to_gpus(scope: Scope, data: Data, blocks: ShardedData) -> ShardedData:
    """Persist a copy on the GPUs of the data's shards, or of ``blocks`` that were made of them."""
    sizes, put = data.shards.sizes, functools.partial(put_block, data.dense)
    return scope.upload(blocks, sizes, scope.devices.plan_runs(sizes), put, join_blocks)
