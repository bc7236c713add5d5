import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import dasktrain as dt


@pytest.fixture
def clicks(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": [f"{i:05}" for i in range(400)],
            "site": rng.choice(["007", "7", "news", None], 400),
            "zip": rng.choice([1000, 2000], 400),
            "price": np.where(rng.random(400) < 0.1, np.nan, rng.random(400)),
            "title": rng.choice(
                ["a very good offer, today", "a very bad\noffer for you", None], 400
            ),
        }
    )
    good = table["title"].str.contains("good").fillna(False) | (table["site"] == "007")
    table["clicked"] = np.where(good, "yes", "no")
    table.to_csv("clicks.csv", index=False)
    return table


def test_fit_predict_and_evaluate_on_a_raw_table(run, clicks):
    printed = run("fit logistic clicks.csv --label Clicked --id id --categorical zip --model m")
    assert "Categories    'site', 'zip'\nText          'title'" in printed
    assert json.loads(run("evaluate m clicks.csv --json"))["accuracy"] == 1
    # Here site looks like numbers, price is empty, the order differs, and there is no label.
    few = clicks[clicks["site"].isin(["007", "7"]) & clicks["price"].isna()].iloc[:, -2::-1]
    few.to_csv("few.tsv", sep="\t", index=False)
    found = pd.read_csv(io.StringIO(run("predict m few.tsv --id id --proba")), dtype={"id": str})
    assert found["id"].tolist() == few["id"].tolist()
    np.testing.assert_allclose(found[["no", "yes"]], dt.load("m").predict_proba(few))
    assert run("predict m clicks.csv").split() == clicks["clicked"].tolist()


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_other_formats_give_the_same_model(run, clicks, name):
    clicks.to_parquet("t.parquet"), clicks.to_json("t.jsonl", orient="records", lines=True)
    options = "--label clicked --ignore id --categorical zip --cross zip,site --ngrams 2 --tfidf"
    run(f"fit svm clicks.csv --model first {options}"), run(f"fit svm {name} --model m {options}")
    np.testing.assert_allclose(dt.load("m")[-1].coef_, dt.load("first")[-1].coef_, atol=1e-6)
    assert run(f"predict first {name} --id id") == run("predict m clicks.csv --id id")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ("--ignore id,site,title,clicked", dt.LinearRegression),
        ("", dt.Ridge),
        ("--alpha 2 --weight price --validation whole.csv", dt.Ridge),
        ("--alpha 0.1 --l1-ratio 1", dt.ElasticNet),
        ("--loss poisson --alpha 0.01", dt.PoissonRegressor),
    ],
)
def test_regression(run, clicks, options, kind):
    clicks.dropna().assign(y=lambda t: t["zip"] / 100).to_csv("whole.csv", index=False)
    run(f"fit linear whole.csv --label y --model m {options}")
    assert type(dt.load("m")[-1]) is kind
    assert json.loads(run("evaluate m whole.csv --json"))["r2"] > 0.99


def test_no_header_and_no_label_at_prediction(run, clicks):
    table = clicks[["clicked", "site", "zip", "title"]].replace({"zip": {2000: -999}}).fillna("x")
    table.to_csv("train", header=False, index=False)
    run("fit sgd train --label 0 --na-values -999 --seed 0 --model m")
    table.iloc[:, 1:].to_csv("test", header=False, index=False)
    assert run("predict m test --proba") == run("predict m train --proba --na-values -999")
    table.iloc[:, 2:].to_csv("short", header=False, index=False)
    assert "no header and 2 columns" in run("predict m short", code=1)


def test_criteo(run, tmp_path):
    (tmp_path / "day").write_text(
        "".join("\t".join([y, *[y] * 13, *["0a"] * 26]) + "\n" for y in "0101")
    )
    assert "Counts        'I1'" in run("fit logistic day --format criteo --model m")
    assert run("predict m day").split() == list("0101")


def test_models_from_python(run, clicks):
    X = clicks[["site", "title"]]
    dt.save(make_pipeline(dt.FeatureHasher(), dt.LinearSVC()).fit(X, clicks["clicked"]), "m")
    assert json.loads(run("evaluate m clicks.csv --json"))["accuracy"] == 1
    dt.save(dt.LinearRegression().fit(clicks[["zip"]], clicks["zip"] / 1000), "m")
    np.testing.assert_allclose(
        np.array(run("predict m clicks.csv").split(), float), clicks["zip"] / 1000
    )
    assert "Pass --label" in run("evaluate m clicks.csv", code=2)
    clicks.assign(y=clicks["zip"] / 1000)[["y", "zip"]].to_csv(
        "bare.csv", header=False, index=False
    )
    assert json.loads(run("evaluate m bare.csv --label 0 --json"))["r2"] > 0.999


def test_ids_stay_text_in_a_spreadsheet(run, clicks):
    run("fit logistic clicks.csv --label clicked --id id --model m")
    clicks[:3].assign(id=["=1+1", None, "a,b"]).rename(columns={"id": "@id"}).to_csv(
        "odd.csv", index=False
    )
    lines = run("predict m odd.csv --id @id").splitlines()
    assert [line.rpartition(",")[0] for line in lines] == ["'@id", "'=1+1", "", '"a,b"']


@pytest.mark.parametrize(
    ("command", "message", "code"),
    [
        ("fit logistic clicks.csv --model m", "needs --label, one of its columns: ['id'", 2),
        ("fit logistic clicks.csv --label click --model m", "no column 'click'", 1),
        (
            "fit logistic clicks.csv --label site --model m",
            "'site' is empty or NA in data row 1",
            1,
        ),
        ("fit logistic clicks.csv --label clicked --counts site --model m", "must hold numbers", 1),
        ("fit logistic clicks.csv --label clicked --one-based --model m", "is for LIBSVM", 2),
        ("fit logistic train.svm --tfidf --model m", "--tfidf is for tables", 2),
        ("fit logistic odd.csv --label 0 --model m", "Pass --sep", 1),
        ("fit logistic dirty.csv --label y --model m", "among its numbers.", 1),
        ("fit svm train.svm --loss hinge --solver newton --model m", "the hinge loss", 1),
        ("predict m odd.csv --sep ;", "no header and 2 columns", 1),
        ("predict m clicks.csv --id nobody", "no column 'nobody'", 1),
    ],
)
def test_errors_take_a_line(run, clicks, tmp_path, command, message, code):
    run("fit logistic clicks.csv --label clicked --id id --n-features 64 --model m")
    (tmp_path / "odd.csv").write_text("1,5;2,5\n")
    (tmp_path / "dirty.csv").write_text("x,y\n" + "1,0\n2,1\n" * 20 + "about 3,1\n")
    before = (tmp_path / "m").read_bytes()
    (line,) = run(command, code=code).splitlines()
    assert message in line
    assert (tmp_path / "m").read_bytes() == before


def test_later_files_need_not_look_like_the_first(run, tmp_path):
    table = pd.DataFrame({0: [7, 8] * 20, 1: [True, True, False, False] * 10, 2: ["a", "b"] * 20})
    table.to_csv("train")
    assert "unnamed" not in run("fit logistic train --label 2 --categorical 0,1 --model m")
    expected = run("predict m train --proba").split()[:3]
    for text in ["0,1\n7.0,TRUE\n8.0,TRUE\n", "0,1,note\n7,1,5%\n8,1,6%\n"]:
        (tmp_path / "later").write_text(text)
        assert run("predict m later --proba").split() == expected


@pytest.mark.parametrize("kind", ["logistic", "boosting --n-estimators 3"])
def test_a_table_without_a_header_is_matched_by_position(run, clicks, kind):
    run(f"fit {kind} clicks.csv --label clicked --id id --model m")
    expected = run("predict m clicks.csv --proba").split()
    for table in (clicks, clicks.iloc[:, :-1], clicks.iloc[:, 1:-1], clicks[:1]):
        table.to_csv("bare.csv", header=False, index=False)
        assert run("predict m bare.csv --proba").split() == expected[: 1 + len(table)]
    clicks.rename(columns={"zip": "code"}).to_csv("renamed.csv", index=False)
    assert "no column 'zip'" in run("predict m renamed.csv", code=1)
    clicks.add_prefix("new ").to_csv("other.csv", index=False)
    assert "no column" in run("predict m other.csv", code=1)


@pytest.mark.parametrize("options", ["", "--l1-ratio 0.5", "--loss poisson"])
def test_fit_linear_does_not_depend_on_units(run, options):
    rate = np.random.default_rng(0).uniform(0.02, 0.06, 200)
    predictions = []
    for unit in (1, 1e4):
        table = pd.DataFrame({"rate": unit * rate, "area": ["n", "s"] * 100, "cost": 1000 * rate})
        table.to_csv("loans.csv", index=False)
        run(f"fit linear loans.csv --label cost --n-features 64 --model m {options}")
        predictions.append(np.array(run("predict m loans.csv").split(), float))
    np.testing.assert_allclose(*predictions, rtol=1e-4)
    assert np.corrcoef(predictions[0], rate)[0, 1] > 0.98


@pytest.mark.parametrize("kind", ["logistic", "boosting --n-estimators 3 --learning-rate 1"])
def test_the_order_of_day_and_month(run, tmp_path, kind):
    (tmp_path / "days.csv").write_text("day,y\n" + "01/02/2024,feb\n02/01/2024,jan\n" * 30)
    (tmp_path / "iso.csv").write_text("day\n2024-02-01\n2024-01-02\n")
    assert "--dayfirst or" in run(f"fit {kind} days.csv --label y --model m", code=1)
    run(f"fit {kind} days.csv --label y --dayfirst --model m")
    assert run("predict m iso.csv").split() == ["feb", "jan"]
    assert run("predict m days.csv --monthfirst").split()[:2] == ["jan", "feb"]


def test_partition_columns_are_not_matched_by_position(run, tmp_path):
    for day in (1, 2):
        (tmp_path / f"logs/day={day}").mkdir(parents=True)
        (tmp_path / f"logs/day={day}/0.csv").write_text(f"{day + 3},3\n{day + 5},5\n" * 5)
    (tmp_path / "new/day=2").mkdir(parents=True)
    (tmp_path / "new/day=2/0.csv").write_text("10\n20\n")
    (tmp_path / "flat.csv").write_text("4,3\n6,5\n")
    run("fit linear logs --label 0 --model m")
    np.testing.assert_allclose(np.array(run("predict m new").split(), float), [12, 22], rtol=1e-5)
    assert "no column 'day'" in run("predict m flat.csv", code=1)


def test_the_label_shows_that_a_row_of_words_is_the_header(run, tmp_path):
    (tmp_path / "t.csv").write_text("pet,sound\ncat,purr\ndog,bark\n")
    run("fit logistic t.csv --label sound --model m")
    assert run("predict m t.csv").split() == ["purr", "bark"]


def test_graph_takes_the_options_of_the_delimited_reader(run, tmp_path):
    (tmp_path / "edges.csv").write_text("Städte\nköln;bonn;1,5\nbonn;ulm;2\n", "latin-1")
    options = "--skip-rows 1 --no-header --decimal , --encoding latin-1 --from köln --quiet"
    assert "ulm,3.5" in run(f"graph shortest-paths edges.csv {options}")
