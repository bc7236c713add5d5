from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dasktrain as dt

DIRECTORY = Path(__file__).parent / "stored" / "v1"


def read_rows():
    rows = pd.read_csv(DIRECTORY / "dated.csv", parse_dates=["stamp"])
    return rows.assign(age=pd.to_timedelta(rows["age"]).dt.as_unit("s"))


@pytest.mark.parametrize("name", ["dated_trees", "dated_hasher"])
def test_version_1_predicts_as_it_did_and_saves_again(name, tmp_path):
    rows = read_rows()
    dt.save(model := dt.load(DIRECTORY / f"{name}.dt"), tmp_path / "model")
    for loaded in (model, dt.load(tmp_path / "model")):
        np.testing.assert_allclose(loaded.predict(rows.iloc[:, :6]), rows[name])


def test_trees_of_version_1_read_other_date_formats():
    rows, model = read_rows(), dt.load(DIRECTORY / "dated_trees.dt")
    X = model[0].transform(rows.iloc[:, :6])
    X["stamp"] = X["stamp"].dt.strftime("%b %d, %Y")
    X["iso"] = pd.to_datetime(X["iso"]).dt.strftime("%d.%m.%Y")
    np.testing.assert_allclose(model[-1].predict(X), rows["dated_trees"])
