import io
import json
import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import dasktrain as dt
from dasktrain import archive, store
from dasktrain.runtime import snapshot
from tests.fuzz import specimens
from tests.helpers import planted

X, Y = planted(n_classes=3)


@pytest.fixture
def saved(tmp_path):
    dt.save(dt.SGDClassifier(max_steps=3, tol=None).fit(X, Y), tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, change):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as target:
        target.comment = source.comment
        for name, content in members.items():
            target.writestr(name, content)


def replacing(old, new):
    return lambda members: members.update(
        {"manifest.json": members["manifest.json"].replace(old, new)}
    )


@pytest.mark.parametrize("url", ["{}/new folder/model", "memory://model"])
def test_everything_comes_back(tmp_path, url):
    table, labels = pd.DataFrame(X).add_prefix("é"), np.array(["a", "b", "c"])[Y]
    model = dt.LogisticRegression(C=np.inf, class_weight={"a": 2.0}).fit(table, labels)
    dt.save(Pipeline([("skip", "passthrough"), ("model", model)]), url.format(tmp_path))
    loaded = dt.load(url.format(tmp_path))["model"]
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.get_params() == model.get_params()
    assert loaded.report_.to_json() == model.report_.to_json()
    np.testing.assert_array_equal(
        loaded.predict_proba(table.iloc[:, ::-1]), model.predict_proba(table)
    )


def test_files_of_format_version_1_open():
    folder = Path(__file__).parent / "stored" / "v1"
    for name, expected in json.loads((folder / "predictions.json").read_text()).items():
        model = dt.load(folder / f"{name}.dt")
        np.testing.assert_allclose(model.predict(np.eye(12)), expected)
        assert name in str(model.report_)
    table = pd.read_csv(folder / "trees.csv", dtype={"user": str})
    expected = table.pop("prediction")
    np.testing.assert_allclose(dt.load(folder / "trees.dt").decision_function(table), expected)
    lists = pd.read_csv(folder / "als.csv", dtype={"item": str})
    pd.testing.assert_frame_equal(
        dt.load(folder / "als.dt").recommend(k=2, exclude=None), lists, atol=1e-5
    )
    words, expected = dt.load(folder / "words.dt"), dt.read_word2vec(folder / "words.txt")
    np.testing.assert_array_equal(words.vector(expected.words_), expected.vectors_)


def test_only_our_fitted_estimators_are_saved(saved):
    before = saved.read_bytes()
    for model, message in [(StandardScaler(), "got a sklearn"), (dt.SGDRegressor(), "not fitted")]:
        with pytest.raises(ValueError, match=message):
            dt.save(model, saved)
    assert saved.read_bytes() == before


def test_a_failed_save_leaves_the_old_file_and_no_other(saved, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    before, model = saved.read_bytes(), dt.load(saved)
    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="No space"):
        dt.save(model, saved)
    assert [file.read_bytes() for file in saved.parent.iterdir()] == [before]


def test_saving_keeps_links_and_permissions(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    dt.save(dt.load(saved), link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600


def test_damage_is_noticed(saved):
    whole, coef = saved.read_bytes(), dt.load(saved).coef_
    at = whole.index(coef.T.tobytes())
    for content in (
        b"",
        whole[: len(whole) // 2],
        whole[:at] + b"?" + whole[at + 1 :],
        pickle.dumps(1),
    ):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match="not a dasktrain model, or is damaged"):
            dt.load(saved)


def _array_file(header, body=b""):
    np.lib.format.write_array_header_2_0(buffer := io.BytesIO(), {"fortran_order": False, **header})
    return lambda members: members.update({"0.npy": buffer.getvalue() + body})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replacing(b'"version": 2', b'"version": 99'), "version 99.*Upgrade"),
        (replacing(b'"class", "SGDClassifier"', b'"class", "load"'), "unknown kind of model"),
        (replacing(b'"class", "SGDClassifier"', b'"class", "Report"'), "unknown kind of model"),
        (replacing(b'"class", "SGDClassifier"', b'"class", "base.Estimator"'), "unknown kind"),
        (replacing(b'"class", "SGDClassifier"', b'"class", "import_module"'), "unknown kind"),
        (replacing(b'"coef_"', b'"predict"'), "unknown attribute"),
        (replacing(b'"n_features_in_", 12', b'"n_features_in_", 999'), "shape"),
        (_array_file({"descr": "|O", "shape": (1,)}, b"I1\n.    "), "pickle"),
        (_array_file({"descr": "<f8", "shape": (10**12,)}), "does not hold the array"),
        (_array_file({"descr": "<f8", "shape": (10**12, 0)}), "huge array with nothing"),
    ],
)
def test_a_file_can_name_no_code_and_claim_no_memory(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(ValueError, match=message):
        dt.load(saved)


@pytest.mark.parametrize(
    ("name", "part", "key", "value"),
    [
        ("LinearSVC", "fitted", "classes_", np.zeros((3, 0))),
        ("LinearSVC", "fitted", "coef_", np.zeros((3, 4), ">f8")),
        ("SGDClassifier", "fitted", "classes_", np.arange(3).astype("M8[s]")),
        ("LinearSVC", "params", "C", "x"),
        ("LinearSVC", "report", "seconds", 0),
        ("LinearSVC", "report", "levels", np.full((1, 7), 1e15)),
        ("LogisticRegression", "fitted", "_columns", np.array([0, 1], object)),
        ("CountEncoder", "fitted", "columns_", ["kind", "other"]),
        ("FeatureHasher", "fitted", "roles_", {}),
        ("ALS", "fitted", "_objective", (False, 0.0, 1.0, 1.0)),
        ("WordVectors", "fitted", "vectors_", np.zeros((3, 0), np.float32)),
    ],
)
def test_contents_that_save_could_not_have_written_are_refused(name, part, key, value, tmp_path):
    described = store._describe(specimens.fitted(name))
    archive.write(tmp_path / "sound", "dasktrain model", {"model": described})
    assert type(dt.load(tmp_path / "sound")).__name__ == name
    described[part][key] = value
    archive.write(tmp_path / "odd", "dasktrain model", {"model": described})
    with pytest.raises(ValueError, match="odd is not a dasktrain model that"):
        dt.load(tmp_path / "odd")


def test_a_checkpoint_that_was_edited_is_refused(tmp_path):
    archive.write(path := tmp_path / "file", "dasktrain checkpoint", {"n_rounds": 5})
    assert archive.read(path, "dasktrain checkpoint") == {"n_rounds": 5}
    rewrite(path, replacing(b"5", b"6"))
    with pytest.raises(ValueError, match="changed since it was written"):
        archive.read(path, "dasktrain checkpoint")


@pytest.mark.parametrize("limit", ["MAX_MANIFEST_BYTES", "MAX_ARRAYS"])
def test_save_and_load_have_the_same_limits(saved, limit, monkeypatch):
    model = dt.load(saved)
    monkeypatch.setattr(archive, limit, 3)
    for attempt in (lambda: dt.load(saved), lambda: dt.save(model, saved)):
        with pytest.raises(ValueError, match=r"over 3 \w+, the limit"):
            attempt()


def test_a_model_larger_than_the_memory_is_refused(saved, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(ValueError, match="this machine has 1,000 of memory"):
        dt.load(saved)


def test_another_builds_checkpoint_is_left_alone(tmp_path, monkeypatch):
    snapshot.Checkpoint(tmp_path, "fit").write(snapshot.Snapshot(5, {"rho": 1.0}))
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "BUILD", "another build")
        checkpoint = snapshot.Checkpoint(tmp_path, "fit")
        assert checkpoint.read().n_rounds == 0
        checkpoint.remove()
    assert snapshot.Checkpoint(tmp_path, "fit").read().n_rounds == 5


def test_a_checkpoint_is_not_a_model(tmp_path):
    archive.write(tmp_path / "file", "dasktrain checkpoint", {})
    with pytest.raises(ValueError, match="it is a dasktrain checkpoint"):
        dt.load(tmp_path / "file")
