"""Models, checkpoints and outputs on FTP and S3, through servers on loopback."""

import ftplib
import ntpath
import os
import socket
import threading
import traceback
import warnings
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileOpener
from moto.server import ThreadedMotoServer
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

import dasktrain as dt
from dasktrain import atomic
from pipelines.job.lock import lock_for
from pipelines.job.outputs import Outputs
from pipelines.job.places import Place

PASSWORD = "opensesame"
X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2


@pytest.fixture
def ftp_url(tmp_path):
    """The URL, with a password, of a server whose root is ``tmp_path / "ftp"``."""
    (tmp_path / "ftp").mkdir()

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0

    Handler.authorizer.add_user("ann", PASSWORD, str(tmp_path / "ftp"), perm="elradfmw")
    server, stopped = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def serve_until_stopped():
        while not stopped.is_set():
            server.serve_forever(timeout=0.01, blocking=False, handle_exit=False)
        server.close_all()

    (thread := threading.Thread(target=serve_until_stopped)).start()
    yield f"ftp://ann:{PASSWORD}@127.0.0.1:{server.address[1]}"
    stopped.set()
    thread.join()


@pytest.fixture
def s3_bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options | {"key": "test", "secret": "test"})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    fsspec.filesystem("s3").mkdir("bucket")
    yield "s3://bucket"
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.stop()


def list_files(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


def make_vectors(seed):
    model = dt.WordVectors()
    model.words_ = np.array([f"w{index}" for index in range(3000)], object)
    model.vectors_ = np.random.default_rng(seed).random((3000, 50), np.float32)
    return model


@pytest.mark.parametrize("rename_overwrites", [True, False])
def test_save_and_load_over_ftp(ftp_url, tmp_path, monkeypatch, rename_overwrites):
    rename = ftplib.FTP.rename

    def rename_unless_target_exists(self, source, target):
        if (tmp_path / f"ftp{target}").exists():
            raise ftplib.error_perm("550 File exists")
        return rename(self, source, target)

    if not rename_overwrites:
        monkeypatch.setattr(ftplib.FTP, "rename", rename_unless_target_exists)
    url = f"{ftp_url}/new/directory/model[1].dt"
    for seed in (0, 1):  # each is several of the client's blocks
        dt.save(model := make_vectors(seed), url)
        np.testing.assert_array_equal(dt.load(url).vectors_, model.vectors_)
        fs, _ = atomic.resolve_url(url)
        fs.ftp.sock.shutdown(socket.SHUT_RDWR)  # as an idle timeout does
    assert list_files(tmp_path / "ftp") == ["model[1].dt"]


def test_a_checkpoint_resumes_over_ftp(ftp_url, tmp_path):
    def stop_at_round_3(record):
        if record.round == 3:
            raise InterruptedError

    model = dt.SGDClassifier(max_steps=6, tol=None, random_state=0, checkpoint_dir=f"{ftp_url}/a")
    with pytest.raises(InterruptedError):
        model.fit(X, Y, callback=stop_at_round_3)
    (checkpoint,) = (tmp_path / "ftp/a").iterdir()
    assert PASSWORD.encode() not in checkpoint.read_bytes()
    abandoned, recent = (tmp_path / f"ftp/a/.{checkpoint.name}.{i}.tmp" for i in range(2))
    abandoned.touch()  # as a killed client leaves one
    os.utime(abandoned, (1e9, 1e9))
    recent.touch()  # which another client may be writing
    assert clone(model).fit(X, Y).report_.rounds["round"].tolist() == [4, 5, 6]
    assert list((tmp_path / "ftp/a").iterdir()) == [recent]


def test_load_needs_no_result_from_seek(tmp_path, monkeypatch):
    """An SFTP file's ``seek`` returns None."""
    dt.save(model := make_vectors(0), tmp_path / "model.dt")
    seek = LocalFileOpener.seek
    monkeypatch.setattr(LocalFileOpener, "seek", lambda *args: seek(*args) and None)
    np.testing.assert_array_equal(dt.load(tmp_path / "model.dt").vectors_, model.vectors_)


def test_a_scripts_outputs_are_replaced_over_ftp(ftp_url, tmp_path):
    outputs = Outputs(Place(f"{ftp_url}/out"), ["result.json"])
    for result in (1, 2):
        (lock := lock_for(outputs.folder)).acquire()
        (outputs.drafts / "result.json").write_json(result)
        outputs.seal({})
        outputs.settle()
        lock.release()
        assert (outputs.folder / "result.json").read_json() == result
    assert list_files(tmp_path / "ftp") == ["record.json", "result.json"]


def test_a_password_is_in_no_model_file_or_display(ftp_url, tmp_path):
    model = dt.LogisticRegression(checkpoint_dir=f"{ftp_url}/a").fit(X, Y)
    pipeline = make_pipeline(model)
    dt.save(pipeline, tmp_path / "model.dt")
    displays = [
        *map(repr, (model, pipeline, clone(pipeline), pipeline.get_params())),
        *map(estimator_html_repr, (model, pipeline)),
        model._repr_html_(),
    ]
    assert all("ftp://***@" in display for display in displays)
    assert PASSWORD not in "".join([*displays, model.report_.to_json()])
    assert PASSWORD.encode() not in (tmp_path / "model.dt").read_bytes()
    assert model.get_params()["checkpoint_dir"] == model.checkpoint_dir == f"{ftp_url}/a"
    with pytest.warns(UserWarning, match="writes no checkpoints"):
        refitted = dt.load(tmp_path / "model.dt").fit(X, Y)
    np.testing.assert_allclose(refitted[-1].coef_, model.coef_)


def test_a_password_is_in_no_error(ftp_url, tmp_path):
    (tmp_path / "ftp/file").write_text("not a model")
    model = make_vectors(0)
    urls = [
        f"{ftp_url}/file/model.dt",
        f"{ftp_url}/file".replace(PASSWORD, f"{PASSWORD}2"),
        f"{ftp_url}/file".replace(PASSWORD, f"{PASSWORD}/2"),
    ]
    attempts = [
        dt.load,
        lambda url: dt.save(model, url),
        lambda url: dt.Ridge(checkpoint_dir=url).fit(X, Y),
    ]
    for attempt, url in [(dt.load, f"{ftp_url}/file"), *((a, u) for a in attempts for u in urls)]:
        with pytest.raises((OSError, ValueError, ftplib.Error)) as raised:
            attempt(url)
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_a_password_is_in_no_warning(ftp_url, tmp_path):
    def corrupt_directory(_):
        (tmp_path / "ftp/a").rmdir()
        (tmp_path / "ftp/a").touch()
        raise InterruptedError

    model = dt.SGDClassifier(checkpoint_dir=f"{ftp_url}/a")
    with warnings.catch_warnings(record=True) as caught, pytest.raises(InterruptedError):
        model.fit(X, Y, callback=corrupt_directory)
    messages = "".join(str(warning.message) for warning in caught)
    assert "could not be saved" in messages
    assert PASSWORD not in messages


def test_the_command_prints_no_password(ftp_url, run):
    printed = run(f"fit logistic train.svm --model {ftp_url}/model.dt")
    printed += run(f"predict {ftp_url}/model.dt train.svm --output {ftp_url}/scores.parquet")
    printed += run(f"predict {ftp_url}/model.dt {ftp_url}/missing.svm", code=1)
    printed += run(f"similar {ftp_url}/model.dt word", code=1)
    printed += run(f"devices {ftp_url}", code=2)
    assert printed.count("ftp://***@") == 4
    assert PASSWORD not in printed


def test_load_sees_a_model_that_another_client_replaced(s3_bucket, tmp_path):
    url = f"{s3_bucket}/models/model.dt"
    dt.save(make_vectors(0), url)
    fs, path = fsspec.core.url_to_fs(url)
    fs.ls(f"{s3_bucket}/models")  # which caches the size and the ETag
    dt.save(dt.Ridge().fit(X, Y), tmp_path / "new.dt")
    fsspec.filesystem("s3", skip_instance_cache=True).put_file(tmp_path / "new.dt", path)
    assert isinstance(dt.load(url), dt.Ridge)


@pytest.mark.parametrize("target", [r"C:\models\a.dt", r"\\host\share\a.dt", r"C:/models\a.dt"])
def test_the_temporary_file_is_beside_a_windows_path(target, monkeypatch):
    monkeypatch.setattr(atomic, "os", SimpleNamespace(**vars(atomic.os) | {"sep": ntpath.sep}))
    directory, name = ntpath.split(atomic._make_temporary_path(target, ".tmp"))
    assert directory == ntpath.dirname(target)
    assert name.startswith(".a.dt.")


def test_a_list_of_paths_and_a_bad_parameter_show_no_password():
    url = "ftp://name:dummysecret@127.0.0.1/data"  # never contacted
    assert "dummysecret" not in repr(dt.TextFiles([url]))
    with pytest.raises(ValueError, match=r"'checkpoint_dir' parameter.*\*\*\*@127"):
        dt.Ridge(checkpoint_dir=[url]).fit([[0.0], [1.0]], [0.0, 1.0])
