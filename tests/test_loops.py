import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner

import dasktrain as dt
from pipelines import flat_loop
from tests.helpers import Stop, assert_nothing_left, gcxs, kill_a_worker, lazy

MATRIX = np.random.default_rng(0).random((6, 6)) / 3


def loop(n_rounds, watch=lambda _: None, matrix=MATRIX, settings=None, **options):
    with dt.Scope(**options) as scope:
        table = scope.persist(lazy(matrix, (3, -1), gcxs))
        first, x, total = scope.resume(da.ones(6, chunks=3), da.zeros(()), settings=settings)
        for done in range(first + 1, n_rounds + 1):
            product = table.map_blocks(lambda block: block.todense(), meta=matrix) @ x
            new = scope.persist(product, total + product.sum())
            scope.release(x, total)
            x, total = new
            watch(done)
            scope.checkpoint(done, x, total)
        return first, np.append(*dask.compute(x, total))


def plain(n_rounds, matrix=MATRIX):
    steps = [np.linalg.matrix_power(matrix, n) @ np.ones(6) for n in range(1, n_rounds + 1)]
    return np.append(steps[-1], np.sum(steps))


def stop_at(number):
    def watch(done):
        if done == number:
            raise Stop

    return watch


def test_a_loop_is_flat_survives_a_kill_and_leaves_nothing(own_client, tmp_path):
    tasks, counts = own_client.cluster.scheduler.tasks, []

    def watch(done):
        counts.append(len(tasks))
        if done == 22:
            kill_a_worker(own_client)

    np.testing.assert_allclose(loop(24, watch, cut_every=3, checkpoint_dir=tmp_path)[1], plain(24))
    assert max(counts[11:21]) <= max(counts[:11])
    with pytest.raises(Stop):
        loop(5, stop_at(2))
    assert_nothing_left(own_client)
    assert not tasks
    assert not own_client.list_datasets()


def test_the_users_own_arrays_and_a_rechunk(client):
    own = da.arange(16, chunks=8).reshape(4, 4).persist()
    with dt.Scope(cut_every=1) as scope:
        x = scope.persist(own)
        for method in ("p2p", "tasks"):
            x = scope.persist((x + own).rechunk((4, 1), method=method).rechunk(own.chunks))
            assert len(client.list_datasets()) == 2 * (1 + (method == "tasks"))
        np.testing.assert_array_equal(x.compute(), 3 * own.compute())
    assert own.sum().compute() == 120


def test_a_checkpoint_resumes_just_its_own_job(tmp_path):
    with pytest.raises(Stop):
        loop(6, stop_at(4), checkpoint_dir=tmp_path)
    assert loop(1, matrix=2 * MATRIX, checkpoint_dir=tmp_path)[0] == 0
    assert loop(1, settings={"rate": 2}, checkpoint_dir=tmp_path)[0] == 0
    first, result = loop(6, checkpoint_dir=tmp_path)
    assert first == 3
    np.testing.assert_allclose(result, plain(6))
    assert not list(tmp_path.iterdir())


def test_misuse():
    ones = da.ones(3)
    with pytest.raises(ValueError, match="inside its with block"):
        dt.Scope().persist(ones)
    with dt.Scope() as scope:
        scope.release(x := scope.persist(ones))
        for call, message in [
            (lambda: scope.persist(x + 1), "one that was released"),
            (lambda: scope.release(ones), "this scope persisted"),
            (lambda: scope.persist(np.ones(3)), "Dask arrays"),
            (lambda: scope.checkpoint(1, x), "Call resume"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


def test_the_script(tmp_path):
    result = CliRunner().invoke(
        flat_loop.main, ["--rounds", "3", "--size", "8", "--output", tmp_path]
    )
    assert "The results agree" in result.output
    assert (tmp_path / "rounds.png").read_bytes().startswith(b"\x89PNG")
