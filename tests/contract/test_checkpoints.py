import dask
import numpy as np
import pytest

from tests.helpers import Stop, at_round, gcxs, lazy, stop


def interrupted(case, folder, X, y, **params):
    with pytest.raises(Stop):
        case.make(checkpoint_dir=folder, **params).fit(X, y, callback=at_round(5, stop))
    (file,) = folder.iterdir()
    return file


def test_resuming_gives_the_same_model_and_cleans_up(case, tmp_path):
    X, y = case.data()
    interrupted(case, tmp_path, X, y)
    rounds = []
    model = case.make(checkpoint_dir=tmp_path).fit(X, y, callback=rounds.append)
    assert [record["round"] for record in rounds] == list(range(6, case.n_rounds + 1))
    assert model.report_.resumed_from == 5
    case.assert_same(model, case.make().fit(X, y))
    assert not list(tmp_path.iterdir())


def test_an_unseeded_fit_resumes_with_the_seed_that_it_drew(case, tmp_path):
    X, y = case.data()
    file = interrupted(case, tmp_path, X, y, random_state=None)
    saved = file.read_bytes()
    first = case.make(checkpoint_dir=tmp_path, random_state=None).fit(X, y)
    file.write_bytes(saved)
    case.assert_same(first, case.make(checkpoint_dir=tmp_path, random_state=None).fit(X, y))


@pytest.mark.parametrize("change", ["data", "settings"])
def test_another_job_starts_afresh(case, tmp_path, change):
    X, y = case.data()
    file = interrupted(case, tmp_path, X, y)
    X[-1, -1] += change == "data"
    params = {} if change == "data" else dict([case.variation])
    model = case.make(checkpoint_dir=tmp_path, **params).fit(X, y)
    assert model.report_.resumed_from == 0
    case.assert_same(model, case.make(**params).fit(X, y))
    assert list(tmp_path.iterdir()) == [file]


def test_mixed_chunks_resume_safely_on_other_shards(case, tmp_path):
    X, y = case.data()
    X = np.c_[X, np.zeros((300, 3000))]
    X = lazy(X, ((140, 160), -1), lambda block: gcxs(block) if len(block) == 140 else block)
    with dask.config.set(num_workers=1):
        interrupted(case, tmp_path, X, y)
    with dask.config.set(num_workers=4):
        case.assert_same(case.make(checkpoint_dir=tmp_path).fit(X, y), case.make().fit(X, y))


def test_a_checkpoint_cut_short_is_not_used(case, tmp_path):
    X, y = case.data()
    file = interrupted(case, tmp_path, X, y)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.warns(UserWarning, match="starts afresh.*damaged"):
        case.assert_same(case.make(checkpoint_dir=tmp_path).fit(X, y), case.make().fit(X, y))


def test_checkpoints_are_written_as_the_fit_goes(case, tmp_path):
    counts = []
    with dask.config.set({"dasktrain.checkpoint-interval": "0s"}):
        case.make(checkpoint_dir=tmp_path).fit(
            *case.data(), callback=lambda _: counts.append(len(list(tmp_path.iterdir())))
        )
    assert counts == [0] + [1] * (case.n_rounds - 1)


def test_an_unusable_folder_is_refused_before_training(case, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be written"):
        case.make(checkpoint_dir=tmp_path / "file").fit(*case.data(), callback=at_round(1, stop))
