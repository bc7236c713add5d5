import gzip
import json
import math
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
import pytest
from click.testing import CliRunner

import dasktrain as dt
from pipelines import click_through, demo, minibatch_study, word_vectors
from pipelines.benchmarks import click_logs
from pipelines.benchmarks.main import BENCHMARKS
from pipelines.benchmarks.main import main as benchmarks
from tests.embedding.texts import topics


def invoke(command, *args, code=0):
    result = CliRunner().invoke(command, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def read_record(folder="out"):
    return json.loads(Path(folder, "record.json").read_text())


def test_demo():
    printed = invoke(demo.main)
    assert "Bottleneck" in printed
    assert float(printed.split("accuracy ")[1].split(",")[0]) > 0.9


def test_minibatch_study_on_a_users_file(tmp_path, shared_cluster):
    dt.write_svmlight(*dt.make_wide(2000, 50_000), tmp_path / "rows.svm")
    options = ["--steps", 1, "--n-shards", 16, "--scheduler", shared_cluster.scheduler_address]
    invoke(minibatch_study.main, "--data", tmp_path / "rows.svm", "--output", tmp_path, *options)
    results = pd.read_csv(tmp_path / "levels.csv")
    assert results.groupby(["n_shards", "depth"])["fraction"].nunique().to_dict() == {
        (2, 1): 6,
        **{(16, depth): 6 for depth in (1, 2, 3, 4)},
    }
    assert (tmp_path / "levels.png").read_bytes().startswith(b"\x89PNG")


def test_click_through_from_raw_logs(tmp_path, shared_cluster, run):
    click_logs.write(tmp_path / "day_0", 6000)
    options = ["--n-estimators", 8, "--max-depth", 3, "--learning-rate", 0.4, "--output", "out"]
    invoke(click_through.main, "day_0", *options, "--scheduler", shared_cluster.scheduler_address)
    written = {file.name for file in (tmp_path / "out").iterdir()}
    assert written == {"model.dt", "report.html", "record.json"}
    scores = read_record()["scores"]
    assert (scores["training_rows"], scores["held_out_rows"]) == (5400, 600)
    assert scores["auc"] > 0.55  # eight small trees on a few rows
    (tmp_path / "last").write_text("".join((tmp_path / "day_0").open().readlines()[-600:]))
    again = json.loads(run("evaluate out/model.dt last --format criteo --json"))
    assert again["log_loss"] == pytest.approx(scores["log_loss"])


def test_held_out_rows_without_a_click_have_a_log_loss_and_no_auc():
    table = pd.DataFrame({"x": [0.0, 1.0], "label": [0, 1]})
    model = dt.LogisticRegression().fit(table[["x"]], table["label"])
    scores = click_through.judge(model, dd.from_pandas(table[:1], 1))
    assert scores["log_loss"] == pytest.approx(-math.log(model.predict_proba(table[["x"]])[0][0]))
    assert math.isnan(scores["auc"])


@pytest.mark.realdata
def test_each_real_click_gets_the_score_that_it_gets_alone(
    real_data, tmp_path, shared_cluster, run
):
    logs = [real_data / "clicks/criteo_kaggle" / name for name in ("dev.csv", "train.csv.gz")]
    options = ["--n-estimators", 10, "--max-depth", 4, "--output", "out"]
    invoke(click_through.main, logs[1], *options, "--scheduler", shared_cluster.scheduler_address)
    predict = "predict out/model.dt --format criteo --proba --row-number row --id C3 --output"
    run(predict, "scores.parquet", *logs)
    scores = pd.read_parquet("scores.parquet")
    lines = (logs[0].read_text() + gzip.decompress(logs[1].read_bytes()).decode()).splitlines()
    assert scores["row"].tolist() == list(range(len(lines)))
    assert scores["C3"].fillna("").tolist() == [line.split("\t")[16] for line in lines]
    assert scores["1"].nunique() > len(lines) / 10
    for row in range(0, len(lines), len(lines) // 4 - 1):
        (tmp_path / "line").write_text(lines[row].partition("\t")[2])  # without its label
        run(predict, "alone.parquet", "line")
        assert pd.read_parquet("alone.parquet")["1"].tolist() == [scores["1"][row]]


def test_word_vectors_from_raw_text(tmp_path, shared_cluster, run):
    (tmp_path / "raw").write_text("\n".join(", ".join(words).upper() + "." for words in topics()))
    (tmp_path / "pairs").write_text("t1w1 t1w2 9\nt1w1 t2w2 1")
    options = ["--similarities", "pairs", "--vector-size", 20, "--output", "out"]
    invoke(word_vectors.main, "raw", *options, "--scheduler", shared_cluster.scheduler_address)
    scores = read_record()["scores"]
    assert scores["words"] == 96
    assert scores["tests"][str(tmp_path / "pairs")]["score"] == pytest.approx(1)
    assert all(near[0][:2] == word[:2] for word, near in list(scores["neighbours"].items())[:5])
    assert (tmp_path / "out/map.png").read_bytes().startswith(b"\x89PNG")
    assert run("similar out/vectors.bin t1w1") == run("similar out/model.dt t1w1")


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmarks_run_at_a_small_scale(name):
    if name == "lightgbm_dask":
        pytest.skip("lightgbm.dask listens on every interface, and tests keep to loopback")
    if name.startswith("spark"):
        pytest.importorskip("pyspark", reason="Spark comes with the bench extra")
    if name in ("network_bytes", "delayed_links"):
        pytest.skip("tests/survival covers the test hosts, where it can make them")
    try:
        printed = invoke(benchmarks, name, "--scale", 0.002, "--repeats", 1)
    except ModuleNotFoundError as error:
        if error.name not in ("gensim", "implicit"):
            raise
        pytest.skip(f"{error.name} has no release for this Python: {error}")
    assert "| scaled |" in printed
    assert "DIFFERENT" not in printed
