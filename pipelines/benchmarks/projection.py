"""A projection of word2vec on 10 GB of text and 96 cores, from rates that are measured here."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.distributed import Client, wait

import dasktrain as dt
from dasktrain.embedding import word2vec
from dasktrain.embedding.partition import VocabularyPartition
from pipelines.benchmarks.harness import Result, Setup, seconds
from pipelines.benchmarks.scaling_run import measure_idle_rates
from pipelines.benchmarks.words import text_files, warm_up
from pipelines.local import local_client

_CORPUS_BYTES, _EPOCHS, _VECTOR_SIZE, _ROW_BYTES = 10e9, 10, 200, 4 * 208
_MACHINE_COUNT, _SHARD_COUNT = 4, 96
_NETWORK_BYTES_PER_SECOND = 10e9 / 8
# Loading has five tasks for each 32 MB of text, and one for each 16 MB of tokens.
_LOADING_TASKS_PER_BYTE = 5 / 2**25 + 1 / 2**24
# After the first, snapshots take at most this fraction of a fit that has no faults.
_SNAPSHOT_FRACTION = 0.03
_MAX_COORDINATION_FRACTION = 0.2


@dataclass(frozen=True)
class Rates:
    """CPU seconds. The client and the scheduler share a process, so theirs are measured as one."""

    copied_byte_seconds: float
    task_seconds: float
    #: The client's and the scheduler's time for a step, on ``_MACHINE_COUNT`` workers.
    step_seconds: float
    #: A worker's time for one pair of shards with no examples, nearly all of it under the GIL.
    block_seconds: float


def _extrapolate_vocabulary(counts: np.ndarray, growth: float) -> float:
    """Follow the power law from the words with 50 tokens, through those with 5, to rarer ones."""
    return len(counts) * growth ** math.log10(len(counts) / max(1, int((counts >= 50).sum())))


def _get_busy_seconds(report: dt.Report) -> float:
    return report.cores_busy * report.rounds["seconds"].sum() * report.n_threads


def _measure_epoch_seconds(shard_count: int) -> float:
    """Return this process's CPU time for an epoch that is one rotation with few examples."""
    sentences = [[f"w{(i * j) % 1999}" for j in range(8)] for i in range(1, 500)]
    timestamps: list[float] = []
    model = dt.Word2Vec(min_count=1, epochs=4, n_shards=shard_count)
    model.fit(sentences, callback=lambda _: timestamps.append(time.process_time()))
    return float(np.median(np.diff(timestamps)))


def _measure_task_seconds(client: Client, task_count: int) -> float:
    start = time.process_time()
    wait(client.map(abs, range(task_count)))
    return (time.process_time() - start) / task_count


def _project(model: Any, client_seconds: float, corpus_bytes: int, rates: Rates) -> Result:
    """``client_seconds`` is the client's and the scheduler's busy time in ``model``'s fit."""
    is_cbow, report, growth = model.algorithm == "cbow", model.report_, _CORPUS_BYTES / corpus_bytes
    word_count = _extrapolate_vocabulary(model.counts_, growth)
    kept = growth * model.counts_ * word2vec.compute_keep_probabilities(model.counts_, model.sample)
    max_fraction = VocabularyPartition.balance(kept, _SHARD_COUNT).compute_max_fraction(kept)
    shard_pairs = kept.sum() * (model.window + 1) * max_fraction
    min_count = math.ceil(shard_pairs / word2vec.compute_pair_limit(int(word_count)))
    count_exchanges = (word2vec.CBOW if is_cbow else word2vec.SkipGram).count_exchanges
    sub_epoch_count = sum(max(min_count, count_exchanges(_SHARD_COUNT, i)) for i in range(_EPOCHS))
    table_bytes, remote_fraction = word_count * _ROW_BYTES, 1 - 1 / _MACHINE_COUNT
    # A machine receives every block, or for CBOW the table as int16 and the sums of its own rows.
    vector_bytes = sub_epoch_count * table_bytes * (1.5 * remote_fraction if is_cbow else 1)
    # So few machines each need nearly all the text, and receive all of it.
    text_bytes = _EPOCHS * kept.sum() * 4 * remote_fraction
    parts = {
        "reading": growth * report.load_seconds * report.n_threads / _SHARD_COUNT,
        "arithmetic": growth * _EPOCHS / model.epochs * _get_busy_seconds(report) * max_fraction,
        "copying tables": sub_epoch_count * table_bytes * rates.copied_byte_seconds,
        "sending vectors": vector_bytes / _NETWORK_BYTES_PER_SECOND,
        "sending text": text_bytes / _NETWORK_BYTES_PER_SECOND,
    }
    # A step is at least a sub-epoch. A machine's threads take the GIL in turn for each block.
    block_count = _SHARD_COUNT * (_MACHINE_COUNT if is_cbow else _SHARD_COUNT) / _MACHINE_COUNT
    scheduling = sub_epoch_count * (rates.step_seconds + block_count * rates.block_seconds)
    scheduling += _CORPUS_BYTES * _LOADING_TASKS_PER_BYTE * rates.task_seconds
    # The client sorts and partitions the vocabulary, and gathers both tables for the first
    # snapshot and for the result. All of its measured time is taken to grow with the vocabulary.
    client = client_seconds * word_count / len(model.counts_)
    client += 4 * table_bytes / _NETWORK_BYTES_PER_SECOND + _SNAPSHOT_FRACTION * sum(parts.values())
    parts |= {"scheduling": scheduling, "client": client}
    total = sum(parts.values())
    fraction = (scheduling + client) / total
    return Result(
        f"projection, {model.algorithm}: {growth * report.n_rows / 1e9:.1f}G tokens, "
        f"{word_count / 1e6:.1f}M words, {sub_epoch_count} sub-epochs, "
        f"{vector_bytes / 1e9:.0f} GB of vectors into each machine",
        f"{total:.0f} s if nothing overlaps: "
        + ", ".join(f"{name} {part:.0f}" for name, part in parts.items())
        + f". Scheduling and the client take {fraction:.0%}",
        f"under {_MAX_COORDINATION_FRACTION:.0%}",
        bool(fraction < _MAX_COORDINATION_FRACTION),
    )


def projection(setup: Setup) -> Iterator[Result]:
    """A projection, not a run: 10 GB, size 200 and 10 epochs, on four machines of 24 cores."""
    corpus, shard_count = text_files(setup)[0], _SHARD_COUNT if setup.scale == 1 else 4
    table = np.ones(setup.scaled(2**26), np.float32)
    copy_seconds = setup.median(lambda: seconds(table.copy)) / table.nbytes
    block_seconds = _measure_epoch_seconds(shard_count) / shard_count**2
    fits = []
    with local_client() as client:
        warm_up("skipgram", "cbow")
        idle_rate = measure_idle_rates(client)[0]
        task_seconds = _measure_task_seconds(client, setup.scaled(1000))
        step_seconds = _measure_epoch_seconds(shard_count) * _MACHINE_COUNT / len(client.nthreads())
        for algorithm in ("skipgram", "cbow"):
            cpu_start, start = time.process_time(), time.perf_counter()
            model = dt.Word2Vec(algorithm, vector_size=_VECTOR_SIZE, epochs=3).fit(corpus)
            idle_seconds = idle_rate * (time.perf_counter() - start)
            fits.append((model, max(0, time.process_time() - cpu_start - idle_seconds)))
    speeds = [fit.epochs * fit.report_.n_rows / _get_busy_seconds(fit.report_) for fit, _ in fits]
    yield Result(
        f"rates for the projection, at size {_VECTOR_SIZE}",
        f"a busy core trains on {speeds[0]:,.0f} tokens a second by skip-gram and {speeds[1]:,.0f} "
        f"by CBOW, and copies {1e-9 / copy_seconds:.1f} GB; a pair of shards costs a worker "
        f"{block_seconds * 1e6:.0f} µs; a step costs the client and the scheduler "
        f"{step_seconds * 1e3:.0f} ms, and a task {task_seconds * 1e3:.2f} ms",
        "none",
        True,
    )
    rates = Rates(copy_seconds, task_seconds, step_seconds, block_seconds)
    for model, client_seconds in fits:
        yield _project(model, client_seconds, corpus.stat().st_size, rates)
