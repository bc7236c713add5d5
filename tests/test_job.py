"""What all the scripts share, tried on a script that needs no cluster."""

import errno
import gc
import hashlib
import json
import logging
import os
import re
import signal
import time
import warnings
from pathlib import Path

import click
import dask
import fsspec
import pytest
from distributed import default_client

import dasktrain as dt
from pipelines.job import HIGHER, INPUT, Number, lock, log, script
from pipelines.job.places import Place
from tests.helpers import eventually, start_cluster
from tests.test_pipelines import invoke, read_record

STAMPED = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ (INFO|WARNING|ERROR) +[ -~]+")


def toy(then=lambda job: None):
    """Return a script that calls a function after its one long stage."""

    @script("out", ["model.dt", "note.txt"], afterwards=["note"])
    @click.argument("data", nargs=-1, required=True, type=INPUT)
    @click.option("--n-rounds", default=1, type=click.IntRange(1))
    @click.option("--score", default=1.0, type=Number())
    @click.option("--loud/--no-loud")
    @click.option("--note", default="")
    def main(job):
        model = job.once("train", lambda: dt.CountEncoder().fit([["a"]] * job.settings.n_rounds))
        scores = {"score": job.settings.score, "undefined": float("nan")}
        job.guard(scores, {"score": HIGHER}, alike=["loud"])
        dt.save(model, job.draft("model.dt"))
        with job.open("note.txt") as file:
            file.write(job.settings.note.encode())
        then(job)
        return scores

    return main


def raising(error):
    def then(job):
        raise error

    return toy(then)


def stopped():
    return toy(lambda job: signal.raise_signal(signal.SIGTERM))


def published():
    return {file.name: file.read_bytes() for file in Path("out").iterdir() if file.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows").write_text("1")


@pytest.fixture
def store(tmp_path):
    yield (url := f"memory://{tmp_path.name}")
    Place(url).remove()


def test_the_record_describes_the_run_and_its_outputs():
    invoke(toy(), "rows", "--note", "hello")
    assert sorted(os.listdir("out")) == ["model.dt", "note.txt", "record.json"]
    record = read_record()
    assert record["scores"] == {"score": 1, "undefined": None}
    assert record["versions"]["dasktrain"] == dt.__version__
    assert record["seconds"]["total"] >= record["seconds"]["train"]
    assert [file["path"] for file in record["inputs"]["data"]] == [os.path.abspath("rows")]
    digest = hashlib.sha256(b"hello").hexdigest()
    assert record["outputs"]["note.txt"] == {"bytes": 5, "sha256": digest}


def test_flags_win_and_a_files_paths_are_relative_to_it():
    Path("etc").mkdir()
    Path("etc/a.toml").write_text('data = "../rows"\noutput = "x"\nn-rounds = 2\nloud = true')
    invoke(toy(), "--config", "etc/a.toml")
    settings = read_record("etc/x")["settings"]
    assert (settings["n_rounds"], settings["loud"]) == (2, True)
    Path("other").write_text("2")
    invoke(toy(), "other", "--no-loud", "--output", "out", "--config", "etc/a.toml")
    settings = read_record()["settings"]
    assert (settings["n_rounds"], settings["loud"]) == (2, False)
    assert settings["data"] == [os.path.abspath("other")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n-round = 2", "unknown key, 'n-round'. Did you mean 'n-rounds'?"),
        ("[train]\nn-rounds = 2", "unknown key, 'train'"),
        ("n-rounds = 2.5", "'n-rounds': 2.5 is not a whole number"),
        ("n_rounds = true", "'n_rounds': True is not a whole number"),
        ("n-rounds = 0", "'n-rounds': 0 is not in the range"),
        ("n-rounds = 1\nn_rounds = 2", "sets 'n_rounds' twice"),
        ('score = "1"', "'score': '1' is not a number"),
        ("score = nan", "'score': nan is not a finite number"),
        ('loud = "no"', "'loud': 'no' is not true or false"),
        ("data = [1]", "'data': 1 is not a string"),
        ('memory-limit = "lots"', "'memory-limit': 'lots' is neither"),
        ('output = "s4://bucket"', "'output': Protocol not known: s4"),
        ('output = "rows/out"', "rows/out cannot be written"),
        ('checkpoint-dir = "rows/out"', "--checkpoint-dir: "),
        ('data = "s3://key:se/cret@bucket/x"', "'data': An S3 URL takes no credentials"),
        ("score =", "cannot be read: Invalid value"),
    ],
)
def test_a_bad_setting_is_named(text, message):
    Path("a.toml").write_text(text)
    assert message in invoke(toy(), "rows", "--config", "a.toml", code=2)


def test_outputs_overwrite_neither_data_nor_another_scripts():
    assert "both an output and part of" in invoke(toy(), ".", code=2)
    invoke(toy(), "rows")
    assert "both an output and part of" in invoke(toy(), "out/note.txt", code=2)
    Path("out/record.json").write_text(json.dumps(read_record() | {"script": "page_rank"}))
    assert "holds the outputs of page_rank" in invoke(toy(), "rows", code=2)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (raising(KeyError("a bug")), 1),
        (raising(ValueError("line 3")), 3),
        (raising(dt.ClusterError("gone")), 4),
        (raising(OSError(errno.ENOSPC, "No space left on device")), 7),
        (toy(lambda job: signal.raise_signal(signal.SIGINT)), 130),
        (stopped(), 143),
    ],
)
def test_a_failure_has_its_code_keeps_the_outputs_and_is_resumed(command, code):
    invoke(toy(), "rows")
    before = published()
    printed = invoke(command, "rows", "--n-rounds", 2, "--note", "new", code=code)
    assert ("Traceback" in printed) == (code == 1)
    assert published() == before
    invoke(toy(), "rows", "--n-rounds", 2, "--note", "newer")
    assert read_record()["reused"] == ["train"]
    assert sorted(os.listdir("out")) == sorted(before)


def test_a_signal_that_lands_in_a_collection_still_stops_the_run():
    def then(job):
        def collecting(*_):
            gc.callbacks.remove(collecting)
            signal.raise_signal(signal.SIGTERM)

        gc.callbacks.append(collecting)
        gc.collect(0)
        time.sleep(20)
        Path("went on").touch()

    invoke(toy(then), "rows", code=143)
    assert not Path("went on").exists()


@pytest.mark.parametrize("change", ["setting", "content", "new file", "damage"])
def test_a_finished_stage_is_redone_after_a_change(change):
    Path("shared").mkdir()
    Path("shared/another job's").touch()
    words = ["row*", "--checkpoint-dir", "shared"]
    invoke(stopped(), *words, code=143)
    (kept,) = Path("shared").rglob("train.dt")
    changed = {"content": Path("rows"), "new file": Path("rows2"), "damage": kept}.get(change)
    if changed:
        changed.write_text("2")
    invoke(toy(), *words, *([] if changed else ["--n-rounds", 2]))
    assert read_record()["reused"] == []
    assert os.listdir("shared") == ["another job's"]


def test_outputs_that_were_half_replaced_are_made_whole(monkeypatch):
    invoke(toy(), "rows", "--note", "old")
    move = Place.move

    def fail_on_the_note(self, target):
        if target.url.endswith("note.txt"):
            raise OSError(errno.EIO, "Input/output error")
        move(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Place, "move", fail_on_the_note)
        invoke(toy(), "rows", "--note", "new", code=7)
    assert read_record()["settings"]["note"] == "old"
    assert "matches no file" in invoke(toy(), "absent", code=3)
    assert read_record()["settings"]["note"] == Path("out/note.txt").read_text() == "new"


def test_the_guard():
    guarded = ["rows", "--refuse-worse", "--score"]
    invoke(toy(), *guarded, 1)
    before = published()
    assert "score is 0.98, against the old model's 1" in invoke(toy(), *guarded, 0.98, code=5)
    assert published() == before
    invoke(toy(), *guarded, 0.98, "--tolerance", 0.03)
    record = read_record()
    assert record["guard"] == {"score": "score", "new": 0.98, "old": 1, "basis": "recorded"}
    assert record["reused"] == ["train"]
    assert "measured with another loud" in invoke(toy(), *guarded, 0.5, "--loud")
    Path("out/model.dt").write_bytes(before["model.dt"][:50])
    assert "WARNING The old model is unreadable" in invoke(toy(), *guarded, 0.4, "--loud")
    dt.save(dt.CountEncoder().fit([["b"]]), "out/model.dt")
    assert "WARNING No record describes" in invoke(toy(), *guarded, 0.3, "--loud")
    Path("out/record.json").write_text("[")
    assert "record.json is damaged" in invoke(toy(), *guarded, 0.2, "--loud")


def test_a_store_that_fails_does_not_make_the_old_model_unreadable(monkeypatch):
    def load(path):
        raise ValueError(f"{path} is damaged") from ConnectionResetError()

    invoke(toy(), "rows")
    before = published()
    monkeypatch.setattr(dt, "load", load)
    invoke(toy(), "rows", "--refuse-worse", "--score", 0, code=7)
    assert published() == before


def test_the_log_is_plain_and_has_no_chatter():
    def then(job):
        logging.getLogger("dasktrain").info("round 3")
        logging.getLogger("distributed.client").warning("chatter")
        warnings.warn("two\nlines", stacklevel=1)
        log.info("\x1b[31mred\x1b[0m\rbar")
        if job.settings.loud:
            raise dt.ClusterError("gone")

    printed = invoke(toy(then), "rows")
    assert all(map(STAMPED.fullmatch, printed.removesuffix("\n").split("\n")))
    assert "INFO    round 3" in printed
    assert "WARNING UserWarning: two" in printed
    assert "chatter" not in printed
    assert "chatter" in invoke(toy(then), "rows", "--loud", code=4)


def test_everything_may_be_at_a_url_and_its_password_is_not_shown(store):
    store = f"{store}/memory://ann:hunter2@host"
    memory = fsspec.filesystem("memory")
    memory.pipe(f"{store}/rows", b"1")
    words = [f"{store}/rows", "--output", f"{store}/out", "--checkpoint-dir", f"{store}/state"]
    printed = invoke(stopped(), *words, code=143) + invoke(toy(), *words)
    record = memory.cat(f"{store}/out/record.json").decode()
    assert json.loads(record)["reused"] == ["train"]
    assert "***@host" in record
    assert "hunter2" not in printed + record
    names = [path.rpartition("/")[2] for path in memory.find(store)]
    assert names == ["model.dt", "note.txt", "record.json", "rows"]


@pytest.mark.parametrize("local", [True, False])
def test_one_run_at_a_time(local, store):
    words = ["rows", "--output", "out" if local else store]
    printed = []
    invoke(toy(lambda job: printed.append(invoke(toy(), *words, code=6))), *words)
    assert "Another run holds" in printed[0]


def test_a_lease_lapses_unless_it_is_renewed(store, monkeypatch):
    lease, words = Place(f"{store}/_dasktrain_lock"), ["rows", "--output", store]
    holder = {"run": "other", "host": ["elsewhere"], "pid": 1, "renewed": time.time()}
    lease.write_json(holder)
    assert "process 1 on elsewhere" in invoke(toy(), *words, code=6)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.06)
    time.sleep(0.06)

    def wait_for_a_renewal(job):
        first = lease.read_json()["renewed"]
        assert eventually(lambda: lease.read_json()["renewed"] > first)

    assert "Taking over" in invoke(toy(wait_for_a_renewal), *words)
    monkeypatch.undo()
    words[0] = __file__
    assert "has taken over" in invoke(toy(lambda job: lease.write_json(holder)), *words, code=6)
    assert lease.read_json() == holder


def test_a_cluster_with_no_workers_or_no_scheduler_is_a_cluster_failure():
    def connect(job):
        with job.cluster():
            pass

    settings = {"dasktrain.stall-timeout": "0.2s", "scheduler": None}
    with dask.config.set(settings), start_cluster(0) as cluster:
        words = ["rows", "--scheduler", cluster.scheduler_address]
        assert "no workers" in invoke(toy(connect), *words, code=4)
    # A client that fails to connect leaves itself in the configuration, as the scheduler.
    with dask.config.set({"distributed.comm.timeouts.connect": "0.2s", "scheduler": None}):
        assert "No scheduler answers" in invoke(toy(connect), *words, code=4)
        assert "not an address" in invoke(toy(connect), "rows", "--scheduler", "tpc://a:1", code=2)
    with pytest.raises(ValueError, match="No clients found"):
        default_client()
