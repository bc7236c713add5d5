import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn import linear_model, metrics
from sklearn.datasets import load_svmlight_files

import dasktrain as dt
from tests.helpers import planted


def test_fit_predict_evaluate(run, tmp_path):
    X, y = planted()
    assert "Bottleneck" in run("fit logistic train.svm --model m -C 0.5 --report r.html")
    model = dt.load("m")
    assert model.C == 0.5
    assert "<title>LogisticRegression" in (tmp_path / "r.html").read_text()
    assert run("predict m train.svm").split() == [str(int(label)) for label in model.predict(X)]
    run("predict m train.svm --proba -o p.csv")
    np.testing.assert_allclose(
        np.loadtxt("p.csv", delimiter=","), [[0, 1], *model.predict_proba(X)]
    )
    proba = model.predict_proba(X)[:, 1]
    assert json.loads(run("evaluate m train.svm --json")) == pytest.approx(
        {
            "rows": 300,
            "accuracy": model.score(X, y),
            "log_loss": metrics.log_loss(y, proba),
            "auc": metrics.roc_auc_score(y, proba),
        }
    )


def test_regression_and_validation(run):
    dt.write_svmlight(*planted(n_classes=0), "numbers.svm")
    assert not run(
        "fit sgd numbers.svm --loss squared_error --validation numbers.svm --model m --quiet"
    )
    assert json.loads(run("evaluate m numbers.svm --json"))["r2"] > 0.98
    assert "no probabilities" in run("predict m numbers.svm --proba", code=1)


@pytest.mark.parametrize("line", ["1 1:2 5:1", "1 1:2 5:1 40:9"])
def test_a_test_file_is_read_with_the_training_files_base_and_width(run, tmp_path, line):
    run("fit logistic train.svm --model m")
    (tmp_path / "test.svm").write_text(line)
    expected = dt.load("m").predict_proba([[0, 2, 0, 0, 0, 1] + [0] * 6])[0, 1]
    assert float(run("predict m test.svm --proba").split(",")[-1]) == pytest.approx(expected)


def test_a_model_from_python(run, tmp_path):
    X, y = planted()
    dt.save(dt.LogisticRegression().fit(X, np.array(["=1+1", "a,b"])[y]), "m")
    assert set(run("predict m train.svm").split()) == {"'=1+1", '"a,b"'}
    (tmp_path / "test.svm").write_text("1 3:1")
    assert "--zero-based or --one-based" in run("predict m test.svm", code=1)


@pytest.mark.parametrize(
    ("command", "message", "code"),
    [
        ("fit sgd missing.svm --model m", "missing.svm matches no file", 1),
        ("fit sgd bad.svm --model m", "bad.svm, line 2", 1),
        ("fit sgd one.svm --model m", "only one class", 1),
        ("fit sgd train.svm --model m --alpha -1", "'alpha' parameter", 1),
        ("fit sgd train.svm --model m --alpah 1", "--alpah", 2),
        ("fit logistic train.svm --model m --l1-ratio 1 --solver lbfgs", "L1 penalty", 1),
        ("fit logistic train.svm --model train.svm", "overwritten", 1),
        ("fit logistic train.svm --model m/below", "cannot be written", 1),
        ("fit logistic train.svm --model m --report r.txt", "--report must end in", 2),
        ("fit sgd train.svm --model m --epsilon 2", "--epsilon needs --loss huber", 2),
        ("fit sgd train.svm --model m --workers 1 --memory-limit 2", "needs 500MB", 2),
        ("predict m train.svm -o m", "overwritten", 1),
        ("predict train.svm train.svm", "not a dasktrain model", 1),
        ("evaluate m one.svm", "not trained on, [7.0]", 1),
    ],
)
def test_errors_take_a_line_and_spare_the_files(run, tmp_path, command, message, code):
    run("fit logistic train.svm --model m")
    (tmp_path / "bad.svm").write_text("1 1:1\noops\n")
    (tmp_path / "one.svm").write_text("7 1:1\n")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    (line,) = run(command, code=code).splitlines()
    assert message in line
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_help_imports_nothing_heavy():
    script = "import sys, dasktrain.cli.main; print({'numpy', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_local_cluster_on_request(run):
    command = "fit logistic train.svm --model m --workers 2 --memory-limit 1GB"
    done = subprocess.run(
        [sys.executable, "-m", "dasktrain", *command.split()], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "2 workers" in done.stdout


@pytest.mark.realdata
@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("kind", ["sgd", "logistic"])
@pytest.mark.parametrize(
    "files", ["a9a/a9a.gz a9a/a9a.t.gz", "rcv1_small/train.svm.gz rcv1_small/test.svm"]
)
def test_scores_as_scikit_learn_does(run, real_data, shared_cluster, files, kind, on_cluster):
    train, test = (real_data / "libsvm" / name for name in files.split())
    place = ["--scheduler", shared_cluster.scheduler_address] * on_cluster
    assert ("2 workers" in run(f"fit {kind} --model m --seed 0", train, *place)) == on_cluster
    scores = json.loads(run("evaluate m --json", test, *place))
    X, y, X_test, y_test = load_svmlight_files([train, test])
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    peers = {
        "sgd": linear_model.SGDClassifier("log_loss", random_state=0),
        "logistic": linear_model.LogisticRegression(max_iter=1000),
    }
    peer = peers[kind].fit(X, y)
    assert scores["accuracy"] == pytest.approx(peer.score(X_test, y_test), abs=0.01)
    assert scores["log_loss"] < 1.01 * metrics.log_loss(y_test, peer.predict_proba(X_test))
