import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dasktrain as dt
from pipelines.benchmarks import click_logs

QUICK = "--model model --n-estimators 8 --max-depth 3 --learning-rate 0.5"


@pytest.fixture
def table(run):
    rng = np.random.default_rng(0)
    zips, user = rng.choice(["007", "7", "120", "99"], 1200), rng.integers(0, 60, 1200)
    size = np.where(rng.random(1200) < 0.1, np.nan, rng.integers(20, 99, 1200))
    price = 100 * (zips == "007") + 50 * (user % 2) + np.nan_to_num(size)
    columns = {"id": range(1200), "zip": zips, "user": user, "size": size, "new": user > 9}
    table = pd.DataFrame(columns | {"price": price, "dear": np.where(price > 120, "yes", "no")})
    table[:1000].to_csv("train.csv", index=False)
    table[1000:].iloc[:, ::-1].rename(columns=str.upper).to_csv("test.csv", sep=";", index=False)
    return table


def test_a_raw_table_with_a_number_to_predict(run, table):
    options = "--label price --id id --ignore dear --categorical zip,user --increasing size"
    printed = run(f"fit boosting train.csv {options} {QUICK} --validation test.csv")
    assert "Categories    'zip', 'user'" in printed
    assert "squared_error" in printed
    assert json.loads(run("evaluate model test.csv --json"))["r2"] > 0.97
    lines = run("predict model test.csv --id id").splitlines()
    expected = dt.load("model").predict(table[1000:][["zip", "user", "size", "new"]])
    assert lines[:2] == ["ID,prediction", f"1000,{float(expected.iloc[0])}"]


def test_classes_with_encoded_columns_and_no_header(run, table):
    table.drop(columns="price").to_csv("bare.csv", index=False, header=False)
    table.drop(columns=["price", "dear"]).to_csv("new.csv", index=False, header=False)
    assert "Encoded       '2'" in run(
        f"fit boosting bare.csv --label 5 --ignore 0 --encode 2 {QUICK}"
    )
    assert [*dt.load("model").named_steps] == ["counts", "means", "model"]
    assert (np.array(run("predict model new.csv").split()) == table["dear"]).mean() > 0.95


def test_criteo_logs_and_libsvm_files(run):
    click_logs.write(Path("day_0"), 500)
    assert "Encoded       'C1', 'C2'" in run(f"fit boosting day_0 --format criteo {QUICK}")
    assert json.loads(run("evaluate model day_0 --json"))["rows"] == 500
    run(f"fit boosting train.svm {QUICK} --quiet")
    assert json.loads(run("evaluate model train.svm --json"))["auc"] > 0.9


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("train.csv --label price --quantile 0.9", 2, "needs --loss quantile"),
        ("train.csv --label price --class-weight balanced", 2, "needs labels that are classes"),
        ("train.csv --label price --increasing zip", 1, "'zip' is categorical"),
        ("train.csv --label price --encode price", 1, "two roles"),
        ("train.csv --label dear --loss poisson", 1, "must hold numbers"),
        ("train.svm --encode 3", 2, "is for tables"),
    ],
)
def test_errors(run, table, options, code, message):
    assert message in run(f"fit boosting {options} {QUICK}", code=code)
    assert not Path("model").exists()
