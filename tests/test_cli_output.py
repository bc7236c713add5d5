"""``--output`` writes the format that its suffix names."""

import datetime
import json
import tracemalloc
from functools import partial

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import dasktrain as dt
from dasktrain.cli import writers

TEXT_IDS = {"user": str, "code": str}
READERS = {
    "parquet": pd.read_parquet,
    "PQ": pd.read_parquet,
    "parquet.gz": pd.read_parquet,
    "feather": pd.read_feather,
    "json": lambda path: pd.read_json(path, dtype=False, precise_float=True),
    "jsonl": partial(pd.read_json, lines=True, dtype=False, precise_float=True),
    "ndjson.xz": partial(pd.read_json, lines=True, dtype=False, precise_float=True),
    "tsv": partial(pd.read_csv, sep="\t", dtype=TEXT_IDS),
    "tsv.bz2": partial(pd.read_csv, sep="\t", dtype=TEXT_IDS),
    "csv.gz": partial(pd.read_csv, dtype=TEXT_IDS),
    "csv.zip": partial(pd.read_csv, dtype=TEXT_IDS),
    "unknown": partial(pd.read_csv, dtype=TEXT_IDS),
}


@pytest.fixture
def table(run):
    """The rows of part-0.csv and part-1.csv, and the expected scores of the model in model.dt."""
    table = pd.DataFrame({"x": np.linspace(-1, 1, 8), "y": [0, 0, 1, 0, 1, 0, 1, 1]})
    table = table.assign(user=[f"@a\t{i}" for i in range(8)], code=[f"{i:03}" for i in range(8)])
    dt.save(model := dt.LogisticRegression().fit(table[["x"]], table["y"]), "model.dt")
    table[:3].to_csv("part-0.csv", index=False)
    table[3:].to_csv("part-1.csv", index=False)
    return table.assign(score=np.asarray(model.predict_proba(table[["x"]]))[:, 1])


@pytest.mark.parametrize("suffix", READERS)
def test_predict_writes_each_format_with_every_id(run, table, suffix):
    options = (
        "--id user --id code --row-number row --proba"
        if "." in suffix
        else "--id user,code --proba"
    )
    run(f"predict model.dt part-*.csv {options} --output scores.{suffix}")
    result = READERS[suffix](f"scores.{suffix}").rename(columns=str)
    if "." in suffix:
        assert result.pop("row").tolist() == list(range(8))
    quote = "'" if suffix.startswith(("csv", "tsv", "unknown")) else ""
    assert list(result) == ["user", "code", "0", "1"]
    assert result["user"].tolist() == (quote + table["user"]).tolist()
    assert result["code"].tolist() == table["code"].tolist()
    np.testing.assert_allclose(result["1"], table["score"], rtol=1e-12)


def test_parquet_keeps_the_types_of_ids(run, table):
    ids = pd.DataFrame({"1": 2**60 + np.arange(8), "time": pd.date_range("2024-01-01", periods=8)})
    ids.assign(x=table["x"]).to_parquet("rows.parquet")
    run("predict model.dt rows.parquet --id 1,time --proba --output scores.parquet")
    result = pd.read_parquet("scores.parquet")
    assert list(result) == ["1", "time", "0", "predicted_1"]
    pd.testing.assert_frame_equal(result[["1", "time"]], ids)


def test_columns_that_start_with_nulls_keep_their_type(tmp_path):
    day, large = datetime.date(2024, 1, 31), 2**60 + 1
    frame = pd.DataFrame({"day": [None, day], "id": pd.array([None, large]), "x": [np.inf, 0.5]})
    blocks = [(dask.delayed(part),) for part in (frame[:0], frame[:1], frame[1:])]
    for name in ("t.parquet", "t.json"):
        writers.write_table(str(tmp_path / name), writers.LazyTable(list(frame), blocks))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), frame)
    assert json.loads((tmp_path / "t.json").read_text()) == [
        {"day": None, "id": None, "x": None},
        {"day": "2024-01-31", "id": large, "x": 0.5},
    ]


def test_an_empty_result_is_a_valid_file(tmp_path):
    frame = dd.from_pandas(pd.DataFrame({"x": [1]})[:0], 1)
    for name in ("t.parquet", "t.json", "t.jsonl"):
        writers.write_frame(str(tmp_path / name), frame)
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == {"x": []}
    assert [(tmp_path / name).read_text() for name in ("t.json", "t.jsonl")] == ["[]\n", ""]


def test_a_frame_is_computed_once_in_bounded_memory(tmp_path):
    calls, row_count = [], 100_000
    shared = dask.delayed(lambda: calls.append(None))()

    def make_partition(_, index):
        return pd.DataFrame({"x": np.full(row_count, index)})

    partitions = [dask.delayed(make_partition)(shared, index) for index in range(100)]
    frame = dd.from_delayed(partitions, meta={"x": "int64"})
    with dask.config.set(num_workers=2):
        writers.write_frame(str(tmp_path / "t.parquet"), frame.partitions[0])  # for its imports
        calls.clear()
        tracemalloc.start()
        try:
            writers.write_frame(str(tmp_path / "t.parquet"), frame)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert len(calls) == 1
    assert peak_bytes < 25 * 8 * row_count
    assert pd.read_parquet(tmp_path / "t.parquet")["x"][::row_count].tolist() == list(range(100))


def test_other_commands_follow_the_suffix(run, tmp_path):
    (tmp_path / "pairs.csv").write_text("user,item\n1,2\n2,3\n3,1\n")
    run("graph connected-components pairs.csv --output components.jsonl")
    assert pd.read_json("components.jsonl", lines=True).to_numpy().tolist() == [
        [1, 1],
        [2, 1],
        [3, 1],
    ]
    run("fit als pairs.csv --implicit --n-factors 2 --max-iter 1 --model als.dt")
    run("recommend als.dt --exclude-nothing -k 1 --output lists.tsv.gz")
    assert pd.read_csv("lists.tsv.gz", sep="\t")["user"].tolist() == [1, 2, 3]
    run("predict als.dt pairs.csv --output scores.parquet")
    expected = list(map(float, run("predict als.dt pairs.csv").split()))
    assert pd.read_parquet("scores.parquet")["prediction"].tolist() == expected
    (tmp_path / "words.vec").write_text("2 2\na 0.1 -2e-7\nb 3 4\n")
    (tmp_path / "lines").write_text("a\nb\n")
    run("predict words.vec lines --output means.parquet")
    np.testing.assert_array_equal(
        pd.read_parquet("means.parquet"), np.float32([[0.1, -2e-7], [3, 4]])
    )
    assert run("predict words.vec lines --row-number n").splitlines()[::2] == ["n,0,1", "1,3,4"]
