"""No worker's messages or share of the vocabulary grow with the number of workers."""

from collections import Counter

import numpy as np
from dask.sizeof import sizeof

from dasktrain.embedding import corpus, vocabulary, word2vec
from dasktrain.runtime import Communicator
from tests.embedding.texts import make, on_all
from tests.runtime.simulation import simulate_cluster

# 16 token blocks, and words enough for 16 shards.
WORDS = np.random.default_rng(0).zipf(1.2, (4096, 16)) % 1000
SENTENCES = [[f"w{word}" for word in row] for row in WORDS]


def fit_on_workers(algorithm, worker_count, callback=None):
    with simulate_cluster(worker_count, 1):
        model = make(algorithm, n_shards=worker_count, epochs=2, vector_size=64)
        model.fit(SENTENCES, callback=callback)


@on_all
def test_a_workers_traffic_at_most_doubles_for_equal_sub_epochs(algorithm, monkeypatch):
    # For its quality, CBOW has twice the sub-epochs on 4 shards or more that it has on 2.
    monkeypatch.setattr(word2vec.CBOW, "first_sub_epoch_count", 10)
    send, messages, max_bytes = Communicator.send, [], []

    def record_message(communicator, rank, tag, message):
        messages.extend((endpoint, sizeof(message)) for endpoint in (communicator.rank, rank))
        send(communicator, rank, tag, message)

    def end_epoch(_):
        totals = Counter()
        while messages:
            totals.update(dict([messages.pop()]))
        max_bytes.append(max(totals.values()))

    monkeypatch.setattr(Communicator, "send", record_message)
    for worker_count in (2, 16):
        fit_on_workers(algorithm, worker_count, end_epoch)
    _, on_two, _, on_sixteen = max_bytes
    assert on_sixteen <= 2 * on_two


def test_each_worker_totals_its_own_share_of_the_words(monkeypatch):
    add_tallies, word_counts = vocabulary.add_tallies, []

    def record_total(tables):
        word_counts.append(len(total := add_tallies(tables)))
        return total

    monkeypatch.setattr(vocabulary, "add_tallies", record_total)
    monkeypatch.setattr(corpus, "_BATCH_DOCUMENTS", len(SENTENCES) // 8)
    fit_on_workers("glove", 8)
    assert (len(word_counts), sum(word_counts)) == (8, len(np.unique(WORDS)))
    assert max(word_counts) < 1.3 * np.mean(word_counts)
