"""Ratings from files: in Python, on the command line and in the pipeline."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dasktrain as dt
from pipelines import recommender
from tests.recommend.ratings import PAIR, TABLE
from tests.test_pipelines import invoke, read_record

ROWS = {"user": [1, 2], "item": ["007", "7"], "rating": [4.5, 3.0]}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1::007::4.5::99\n2::7::3::98\n", {}),
        ("1 007 4.5\n2 7 3\n", {}),
        ("  1   007  4.5\t99\n  2     7  3\t98\n", {}),
        ("id,anime_id,profile,created_at,liking\n0,007,1,99,4.5\n1,7,2,98,3\n", {}),
        ("Movie ID;Rating;userId\r\n007;4,5;1\r\n\r\n7;3;2", {}),
        ("My ratings\n\nwho,what,liking\n1,007,4.5\n2,7,3\n", {}),
        (",User,Item,timestamp,liking\n0,1,007,99,4.5\n1,2,7,98,3\n", {}),
        ("a\tb\tc\td\n4.5\t007\t1\tx\n3\t7\t2\ty\n", {"user": "C", "item": "b", "rating": "a"}),
    ],
)
def test_columns_are_found(text, options, tmp_path):
    (tmp_path / "file").write_text(text)
    table = dt.read_ratings(tmp_path / "file", **options).compute()
    assert table.drop(columns="time", errors="ignore").to_dict("list") == ROWS


@pytest.mark.parametrize(
    "ids",
    [
        ["441", "+441"],
        ["1000", "1e3"],
        ["0", "-0"],
        ["1.1", "1.10"],
        ["true", "TRUE"],
        ["1.5", str(2**60 + 1)],
    ],
)
@pytest.mark.parametrize("blocksize", [None, 5])
def test_ids_that_a_number_would_change_are_text(ids, blocksize, tmp_path):
    (tmp_path / "file").write_text("user,item,rating\n{},7,+1\n{},8.0,1e0\n".format(*ids))
    table = dt.read_ratings(tmp_path / "file", blocksize=blocksize).compute()
    assert table.to_dict("list") == {"user": ids, "item": [7, 8], "rating": [1, 1]}


def test_a_logs_third_column_is_not_taken_for_ratings(tmp_path):
    (tmp_path / "log").write_text("1,2,1700000000\n")
    assert list(dt.read_ratings(tmp_path / "log", implicit=True).columns) == PAIR


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u1 i1 4\t97\nu2 i3 5\t98\n", "Pass sep"),
        ("1\n2\n", "a user's and an item's column"),
        ("user,artist,track,plays\n1,2,3,4\n", r"\['artist', 'track'\] could be the item"),
        ("user,item,a,b\n1,2,3,4\n", "Name the column that has the rating"),
        ("user,item,rating\n1,2,3\n1,3,good\n", "good"),
    ],
)
def test_unclear_tables(text, message, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        dt.read_ratings(tmp_path / "file")


@pytest.fixture
def files(run):
    table = TABLE.assign(item=TABLE["item"].map("{:02}".format))
    train, test = dt.split_by_user(table, random_state=0)
    test = test[test["item"] >= "10"]  # so that nothing shows these ids to be text
    names = {"user": "buyer", "item": "thing"}
    train.rename(columns=names).to_csv("train.csv", index=False)
    test.rename(columns=names).iloc[:, ::-1].to_csv("test.csv", index=False)
    return train, test


def test_the_commands_for_ratings(run, files):
    train, test = files
    printed = run("fit als train.csv --model m.dt --seed 0 --validation test.csv")
    assert "120, from 'buyer'" in printed
    model = dt.load("m.dt")
    expected = model.predict(test[PAIR].to_numpy())
    np.testing.assert_allclose(np.array(run("predict m.dt test.csv").split(), float), expected)
    scores = json.loads(run("evaluate m.dt test.csv --json --exclude train.csv -k 5"))
    assert scores["rmse"] == pytest.approx(dt.root_mean_squared_error(test["rating"], expected))
    liked = test[test["rating"] > model.mean_][PAIR]
    lists = model.recommend(k=5, exclude=train[PAIR].to_numpy())
    assert scores["ndcg_at_5"] == pytest.approx(dt.ranking_scores(liked, lists, 5)["ndcg"])
    Path("odd.csv").write_text(Path("test.csv").read_text() + "1,5,10,guest\n")
    odd = json.loads(run("evaluate m.dt odd.csv --json --exclude train.csv -k 5"))
    assert odd["ndcg_at_5"] == pytest.approx(scores["ndcg_at_5"], abs=0.02)
    run("recommend m.dt --exclude train.csv -k 5 -o out.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet("out.parquet").astype({"item": lists["item"].dtype}), lists, atol=1e-5
    )
    Path("users").write_text("7\r\n\r\n 9999\r\n")
    lines = run("recommend m.dt --exclude-nothing --for 3 --for-file users -k 1").splitlines()
    assert [line.split(",")[0] for line in lines] == ["user", "3", "7", "9999"]
    assert run("similar m.dt 07 -k 1").split(",")[1] == model.similar_items("07", 1)["similar"][0]


def test_the_commands_for_clicks(run):
    Path("log.csv").write_text("user,item\nann,tea\nann,=A1\nbo,tea\ncy,nails\n")
    assert "each row counts as 1" in run("fit als log.csv --implicit --model m.dt --seed 0")
    assert (
        run("recommend m.dt --exclude log.csv --for bo -k 1").splitlines()[1].startswith("bo,'=A1,")
    )
    for command, code, message in [
        ("fit als log.csv --model m.dt", 1, "--implicit"),
        ("fit als log.csv --model m.dt --alpha 2", 2, "--alpha needs --implicit"),
        ("evaluate m.dt log.csv", 2, "needs --exclude"),
        ("recommend m.dt", 2, "--exclude-nothing"),
        ("recommend m.dt --exclude log.csv -o log.csv", 1, "would be overwritten"),
    ]:
        assert message in run(command, code=code)


@pytest.mark.parametrize("options", [[], ["--implicit", "--split", "latest"]])
def test_the_pipeline(options, files, shared_cluster):
    more = ["--output", "out", "-k", 3, "--scheduler", shared_cluster.scheduler_address]
    invoke(recommender.main, "train.csv", *options, *more)
    scores = read_record()["scores"]
    assert scores["training_rows"] + scores["held_out_rows"] == len(files[0])
    if not options:
        assert scores["rmse"] < 0.9 * scores["baseline"]["rmse"]
    expected = dt.load("out/model.dt").recommend(k=3, exclude=files[0][PAIR])
    pd.testing.assert_frame_equal(
        pd.read_parquet("out/recommendations.parquet").astype({"item": expected["item"].dtype}),
        expected,
        atol=1e-5,
    )
