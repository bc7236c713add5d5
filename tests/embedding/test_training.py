import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.bag as db
import numpy as np
import pytest
from distributed import Client
from sklearn.base import clone

import dasktrain as dt
from dasktrain.embedding import corpus, glove, negatives, training
from dasktrain.embedding.routing import RoutingConfig
from dasktrain.runtime import training as training_loop
from tests.embedding.texts import ALGORITHMS, as_text, assert_same, make, on_all, purity, topics
from tests.helpers import Stop, assert_nothing_left, at_round, kill_a_worker, start_cluster, stop
from tests.runtime.simulation import simulate_cluster

SENTENCES = topics()


@pytest.fixture(scope="module")
def expected():
    """The models from threads."""
    return {algorithm: make(algorithm).fit(SENTENCES) for algorithm in ALGORITHMS}


@on_all
def test_topics_are_found_and_the_loss_falls(algorithm):
    model = make(algorithm, epochs=8).fit(SENTENCES)
    assert purity(model) > 0.95
    assert (model.vectors_.shape, model.vectors_.dtype) == ((96, 20), np.float32)
    losses = model.report_.rounds["loss"]
    assert len(losses) == 8
    assert losses[0] > losses[1] > losses[7] > 0
    assert model.report_.tokens_per_second == 8 * 20_000 / model.report_.rounds["seconds"].sum()
    assert "20,000 tokens in 3 shards" in str(model.report_)
    assert "tokens a second" in str(model.report_)


@pytest.mark.parametrize(("algorithm", "n_shards"), [("skipgram", 40), ("cbow", 40), ("glove", 8)])
def test_a_small_corpus_in_many_shards(algorithm, n_shards):
    sentences = topics(1000, n_topics=40, n_words=16)
    one, many = (make(algorithm, n_shards=n, epochs=20).fit(sentences) for n in (1, n_shards))
    assert many.report_.n_shards >= n_shards - 1  # a rare word or two may not have been drawn
    assert purity(many) > purity(one) - 0.05 > 0.75


@on_all
def test_the_seed_decides_and_copies_agree(algorithm, expected, tmp_path):
    model = expected[algorithm]
    assert_same(clone(model).set_params(aggregation_depth=1).fit(SENTENCES), model)
    assert not np.array_equal(
        make(algorithm, random_state=1).fit(SENTENCES).vectors_, model.vectors_
    )
    dt.save(model, tmp_path / "model")
    for copy in (dt.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_same(copy, model)
        assert (copy.get_params(), str(copy.report_)) == (model.get_params(), str(model.report_))


@pytest.mark.parametrize("n_workers", [1, 3])
def test_any_cluster_gives_the_same_bits(n_workers):
    """With a window of 1, text is split both by worker and by shard."""
    models = [make(algorithm, n_shards=6, window=1, epochs=1) for algorithm in ALGORITHMS]
    expected = [clone(model).fit(SENTENCES) for model in models]
    with start_cluster(n_workers, processes=False) as cluster, Client(cluster) as client:
        for model, other in zip(models, expected, strict=True):
            assert_same(model.fit(db.from_sequence(SENTENCES, npartitions=5)), other)
        assert make("cbow", n_shards=None, epochs=1).fit(SENTENCES).report_.n_shards == n_workers
        assert_nothing_left(client)


@on_all
@pytest.mark.parametrize(("worker_count", "thread_count"), [(1, 4), (2, 2), (8, 1)])
def test_any_placement_gives_the_same_bits(algorithm, worker_count, thread_count):
    """Of 8 workers, some hold text and no shard."""
    model = make(algorithm, n_shards=4, window=1, epochs=1)
    expected = clone(model).fit(SENTENCES)
    with simulate_cluster(worker_count, thread_count):
        assert_same(model.fit(SENTENCES), expected)


@pytest.mark.parametrize(
    ("thread_count", "example_count", "expected"),
    [(16, 1e6, 16), (96, 4e7, 96), (256, 2e8, 256), (256, 1e6, 20), (16, 100, 4), (2, 100, 2)],
)
def test_every_thread_has_a_shard_unless_the_corpus_is_small(thread_count, example_count, expected):
    assert training.count_default_shards(thread_count, example_count) == expected


def test_an_error_on_one_thread_ends_the_rotation(monkeypatch):
    train, calls = negatives.skipgram, itertools.count()
    monkeypatch.setattr(negatives, "skipgram", lambda *a: stop() if next(calls) == 7 else train(*a))
    with dask.config.set(num_workers=3), pytest.raises(Stop):
        make("skipgram", n_shards=6).fit(SENTENCES)


def test_fits_at_once_on_processes(expected, client, tmp_path):
    (tmp_path / "text").write_text(as_text(SENTENCES))
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda name: make(name).fit(tmp_path / "text"), ALGORITHMS))
    for model, other in zip(models, expected.values(), strict=True):
        assert_same(model, other)
        assert (model.report_.rounds["bytes_moved"] > 4 * 96 * 20).all()
        assert 0 < model.report_.cores_busy <= 1
    with pytest.raises(Stop):
        make("glove").fit(SENTENCES, callback=at_round(1, stop))
    lock = threading.Lock()
    with pytest.raises(ValueError, match="tokenizer cannot be sent"):
        make("cbow", tokenizer=lambda text: lock and text.split()).fit(SENTENCES)
    (tmp_path / "text").write_bytes(b"a \xff")
    with pytest.raises(ValueError, match="not UTF-8"):
        make("cbow").fit(tmp_path / "text")


def test_a_killed_worker_changes_nothing(expected, own_client, monkeypatch):
    for algorithm, is_due in [("skipgram", True), ("glove", False)]:
        monkeypatch.setattr(
            training_loop.SnapshotSchedule, "is_due", lambda _, is_due=is_due: is_due
        )
        own_client.wait_for_workers(2)
        model = make(algorithm).fit(
            SENTENCES, callback=at_round(2, lambda: kill_a_worker(own_client))
        )
        assert_same(model, expected[algorithm])
        assert model.report_.n_recoveries >= 1
        assert model.report_.rounds["round"].tolist() == [1, 2, 3]
    assert_nothing_left(own_client)


@on_all
def test_workers_added_and_retired(algorithm, expected, monkeypatch):
    monkeypatch.setattr(training_loop, "_SETTLE_SECONDS", 0)
    with start_cluster(1, processes=False) as cluster, Client(cluster) as client:

        def callback(record):
            if record.round == 1:
                cluster.scale(3)
                client.wait_for_workers(3)
            if record.round == 2:
                client.retire_workers(list(client.nthreads())[:1])

        assert_same(make(algorithm).fit(SENTENCES, callback=callback), expected[algorithm])
        assert_nothing_left(client)


def test_a_corpus_that_changes_after_a_fault_is_an_error():
    lines = db.range(400, npartitions=4).map(
        lambda _: f"a b w{np.random.default_rng().integers(40)}"
    )
    with start_cluster(processes=False) as cluster, Client(cluster) as client:
        first_worker = min(cluster.workers.values(), key=lambda worker: worker.address)
        close_worker = at_round(1, lambda: client.sync(first_worker.close))
        with pytest.raises(ValueError, match="Seed whatever is random"):
            make("skipgram").fit(lines, callback=close_worker)


@on_all
def test_a_checkpoint_resumes_with_its_seed_and_shards(algorithm, expected, tmp_path):
    params = {"checkpoint_dir": tmp_path, "n_shards": None, "tokenizer": lambda text: text.split()}
    with dask.config.set(num_workers=3), pytest.raises(Stop):
        make(algorithm, **params).fit(SENTENCES, callback=at_round(2, stop))
    assert make(algorithm, **params).fit(SENTENCES[1:]).report_.resumed_from == 0
    with dask.config.set(num_workers=2):
        model = make(algorithm, **params | {"tokenizer": str.split}).fit(SENTENCES)
    assert_same(model, expected[algorithm])
    assert model.report_.rounds["round"].tolist() == [3]
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_from_the_middle_of_an_epoch(expected, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_STEP_SECONDS", 0)
    assign_blocks, indices = RoutingConfig.assign_blocks, []

    def fail_once(config, index, *args):
        indices.append(index)
        return stop() if len(indices) == 3 else assign_blocks(config, index, *args)

    monkeypatch.setattr(RoutingConfig, "assign_blocks", fail_once)
    with pytest.raises(Stop):
        make("skipgram", checkpoint_dir=tmp_path).fit(SENTENCES)
    model = make("skipgram", checkpoint_dir=tmp_path).fit(SENTENCES)
    assert indices[:5] == [0, 1, 2, 2, 3]
    assert_same(model, expected["skipgram"])
    assert model.report_.rounds["loss"].equals(expected["skipgram"].report_.rounds["loss"])


@on_all
def test_data_on_disk_gives_the_same_bits(algorithm, monkeypatch, tmp_path):
    for module, name, value in [
        (corpus, "_SHARD_BLOCKS", 1),
        (glove, "_SLICE_PAIRS", 10_000),
        (glove, "_BAND_ENTRIES", 100),
        (glove, "_ENTRIES_PER_WORD", 1),
        (glove, "_MERGE_FAN_IN", 2),
    ]:
        monkeypatch.setattr(module, name, value)
    in_memory = make(algorithm).fit(SENTENCES)
    monkeypatch.setattr("dasktrain.runtime.scope.get_memory_budget", lambda *_: 1000)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        on_disk = make(algorithm).fit(SENTENCES)
    assert_same(on_disk, in_memory)
    assert (in_memory.report_.fits_in_memory, on_disk.report_.fits_in_memory) == (True, False)
    assert not list(tmp_path.iterdir())
    if algorithm == "glove":
        pairs = {pair for sentence in SENTENCES for pair in itertools.permutations(sentence, 2)}
        assert (on_disk.report_.rounds["examples"] == len(pairs)).all()


@on_all
def test_a_model_too_large_for_the_workers(algorithm):
    sentences = [[f"w{i}", f"w{i + 1}"] for i in range(20_000)]
    with (
        start_cluster(processes=False, memory_limit="6GB") as cluster,
        Client(cluster),
        pytest.raises(dt.ClusterError, match=r"20,001 words by 60000.*vector_size"),
    ):
        make(algorithm, vector_size=60_000).fit(sentences)


@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
def test_divergence_is_an_error(algorithm):
    with pytest.raises(dt.DivergenceError, match="Lower learning_rate"):
        make(algorithm, learning_rate=20).fit(SENTENCES)


def test_a_corpus_too_small_to_subsample_warns():
    with pytest.warns(UserWarning, match="sample=0"):
        make("skipgram", sample=1e-9).fit(["a b"])


def test_a_very_wide_window_costs_what_the_sentences_do():
    model = make("skipgram", window=10**9, sample=0).fit(SENTENCES)
    assert (model.report_.rounds["examples"] == 2500 * 8 * 7).all()


def test_the_bar_moves_within_an_epoch_and_gives_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(training, "_STEP_SECONDS", 0)
    monkeypatch.setattr(
        "tqdm.tqdm.update", lambda bar, n: (setattr(bar, "n", bar.n + n), bar.refresh())
    )
    make("skipgram", verbose=True).fit(SENTENCES)
    printed = capsys.readouterr().err
    assert "| 0.2/3 [00:00<00:0" in printed
    assert "| 3/3 [" in printed
