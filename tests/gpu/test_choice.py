"""The switch, and what "auto" makes of the work and of this process's GPUs."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import dask
import dask.array
import numpy as np
import pytest

import dasktrain as dt
from dasktrain.gpu import libraries, memory
from dasktrain.runtime import device
from tests.embedding import texts
from tests.gpu import machine
from tests.gpu.machine import GIB
from tests.helpers import at_round, planted
from tests.recommend import ratings

X, Y = planted()


def fit(callback=None, **params):
    return dt.LogisticRegression(**{"solver": "lbfgs", **params}).fit(X, Y, callback=callback)


def verdict(model):
    return f"{model.report_.device}: {model.report_.device_reason}"


@pytest.fixture
def trusted():
    with dask.config.set({"dasktrain.trusted-kernels": ["linear", "als", "word2vec", "glove"]}):
        yield


@pytest.fixture
def worthwhile(trusted, monkeypatch):
    monkeypatch.setattr(device.Demand, "repays", lambda *_: True)


def test_auto_waits_for_kernels_to_pass_on_a_real_device(card, monkeypatch):
    monkeypatch.setattr(device.Demand, "repays", lambda *_: True)
    words = [
        texts.make(name, random_state=None).fit(texts.topics(200)) for name in texts.ALGORITHMS
    ]
    for model in [fit(), ratings.fit(True), *words]:
        assert verdict(model).startswith("cpu: its GPU kernels")
        assert "have not passed on a real device" in repr(model.report_)
    assert memory.claimed is None


def test_auto_leaves_the_gpu_alone_for_small_work(card, trusted):
    model = fit()
    assert verdict(model) == "cpu: the work would not repay the copy to a GPU"
    assert model.report_.devices.empty


@pytest.mark.parametrize(
    ("change", "n_threads", "repays"),
    [
        ({}, 16, True),
        ({}, 100, False),
        ({"core_seconds": 100}, 16, False),
        ({"upload_bytes": 1e11}, 16, False),
        ({"round_bytes": 1e10}, 16, False),
        ({"n_rounds": 1e5}, 16, False),
    ],
)
def test_what_repays(change, n_threads, repays):
    demand = device.Demand("als", 0, 0, 1, 0, 1000, 1e9, 1e7, 50)
    assert replace(demand, **change).repays(n_threads, remote=True) == repays


def test_auto_takes_a_gpu_for_work_that_repays(card, worthwhile):
    for model in (
        fit(random_state=0),
        ratings.fit(True),
        dt.SGDRegressor(tol=None, max_steps=2).fit(X, Y),
    ):
        assert verdict(model) == "cuda: the work should repay the copy"
    assert verdict(fit(solver="auto")) == "cpu: the newton solver suits the CPU"
    assert verdict(fit(device="cpu")) == "cpu: device='cpu'"


@texts.on_all
def test_a_seed_keeps_auto_from_kernels_that_race(card, worthwhile, algorithm):
    seeded, free = (texts.make(algorithm, random_state=s).fit(texts.topics(200)) for s in (0, None))
    assert verdict(seeded) == "cpu: random_state is set, and its GPU kernels do not repeat exactly"
    assert free.report_.device == "cuda"


def no_extra(monkeypatch):
    monkeypatch.setattr(libraries, "load", REAL)
    monkeypatch.setitem(sys.modules, "cupy", None)


def hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.install(monkeypatch)


def broken(monkeypatch):
    def fail(*_, **__):
        raise OSError("libcusparse.so.12: cannot open\nshared object file")

    machine.install(monkeypatch)
    monkeypatch.setattr(libraries.load().sparse, "csr_matrix", fail)


REAL = libraries.load.__wrapped__
OBSTACLES = {
    r"the gpu extra does not load \(ModuleNotFoundError.*cupy.*pip install": no_extra,
    "CUDA finds no GPU, with CUDA_VISIBLE_DEVICES=''": hidden,
    "CUDA finds no GPU; it needs NVIDIA's driver": lambda patch: machine.install(patch, free=()),
    r"libraries fail \(OSError: libcusparse.so.12: cannot open shared": broken,
    r"does not fit: it needs [\d.]+ kiB on the GPU, and 9.77 kiB is free": (
        lambda patch: machine.install(patch, free=(10_000,))
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_cuda_refuses_and_auto_goes_on(card, worthwhile, cause, monkeypatch):
    OBSTACLES[cause](monkeypatch)
    with pytest.raises(dt.DeviceError, match=f"needs a usable GPU, but .*{cause}"):
        fit(device="cuda")
    model = fit()
    assert re.match(f"cpu: .*{cause}", verdict(model))
    np.testing.assert_array_equal(model.coef_, fit(device="cpu").coef_)


def test_cuda_refuses_before_reading(card, monkeypatch):
    hidden(monkeypatch)
    unread = dask.array.from_delayed(dask.delayed(pytest.fail)("it was read"), X.shape, float)
    with pytest.raises(dt.DeviceError):
        dt.Ridge(device="cuda").fit(unread, Y)


def test_a_gpu_that_fills_up_in_training(card, worthwhile):
    def fill():
        card.free_bytes = 0

    model = fit(at_round(3, fill))
    assert verdict(model).startswith("cpu: a GPU failed in training (MemoryError: Out of memory")
    np.testing.assert_allclose(model.coef_, fit(device="cpu").coef_, atol=1e-9)
    assert card.used == 0
    card.free_bytes = GIB
    with pytest.raises(dt.DeviceError, match="failed in training"):
        fit(at_round(3, fill), device="cuda")
    assert card.used == 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (dt.BoostedTreesClassifier(n_estimators=1), "it has no GPU kernels"),
        (dt.GraphLogisticRegression(max_iter=1, tol=None), "it has no GPU kernels"),
        (dt.LinearSVC(loss="hinge", max_iter=1, tol=None), "the hinge loss needs the dual solver"),
        (dt.Ridge(solver="dual", max_iter=1, tol=None), "the dual solver has no GPU kernels"),
        (
            dt.Ridge(solver="admm", local_solver=lambda f, x: x, max_iter=1, tol=None),
            "a local_solver",
        ),
    ],
)
def test_what_has_no_kernels(model, cause):
    with dask.config.set({"dasktrain.device": "cuda"}):
        assert verdict(model.set_params(device="auto").fit(X, Y)).startswith(f"cpu: {cause}")
    with pytest.raises(dt.DeviceError, match=f"cannot train on a GPU: {cause}"):
        model.set_params(device="cuda").fit(X, Y)


def test_the_configuration_speaks_for_auto(card):
    with dask.config.set({"dasktrain.device": "CUDA"}):
        assert [fit(device=own).report_.device for own in ("auto", "cpu")] == ["cuda", "cpu"]
    with dask.config.set({"dasktrain.device": "cpu"}):
        assert [fit(device=own).report_.device for own in ("auto", "cuda")] == ["cpu", "cuda"]
    for name in ("device", "trusted-kernels"):
        with dask.config.set({f"dasktrain.{name}": "gpu"}), pytest.raises(ValueError, match=name):
            fit()


def test_the_environment_and_the_real_libraries_with_no_gpu(run):
    environment = {"DASK_DASKTRAIN__DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "dasktrain", "fit", "sgd", "train.svm", "--model", "m"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("Error: device='cuda' needs a usable GPU, but .*\n", done.stderr)


def test_the_commands(card, run, monkeypatch):
    assert run("devices").split() == (
        [
            "worker",
            "GPU",
            "name",
            "memory",
            "free",
            "busy",
            "used",
            "threads",
            "0",
            "Mock",
            "8.00",
            "GiB",
            "1.00",
            "GiB",
            "25%",
            "yes",
        ]
    )
    assert json.loads(run("devices --json"))[0]["free_bytes"] == GIB
    assert memory.claimed is None
    printed = run("fit logistic train.svm --model m --device cuda --report r.html")
    assert "cuda, on 1 GPU" in printed
    assert "Mock" in printed
    assert "Mock" in Path("r.html").read_text()
    card.bytes_in, on_cpu = 0, run("predict m train.svm --device cpu")
    assert not card.bytes_in
    assert run("predict m train.svm") == on_cpu
    assert card.bytes_in
    hidden(monkeypatch)
    assert run("predict m train.svm") == on_cpu
    assert "needs a usable GPU" in run("evaluate m train.svm --device cuda", code=1)
    assert "cannot train on a GPU" in run("fit boosting train.svm --model t --device cuda", code=1)


def test_one_process_takes_its_emptiest_visible_gpu(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    cards = machine.install(monkeypatch, free=(4 * GIB, 2 * GIB, GIB))
    table = dt.devices()
    assert table[["free_bytes", "used"]].values.tolist() == [[GIB, False], [2 * GIB, True]]
    assert fit(device="cuda").report_.devices["gpu"].tolist() == [1]
    assert [each.bytes_in > 0 for each in cards] == [False, True, False]


def test_a_worker_of_dask_cuda_keeps_to_its_first(card, monkeypatch):
    machine.install(monkeypatch, free=(GIB, 2 * GIB))
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    assert dt.devices()["free_bytes"].tolist() == [GIB]
