import html
import json
import time
from pathlib import Path

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from dasktrain.runtime.history import History
from tests.helpers import planted


def fit(callback=None, kind=dt.SGDClassifier, **params):
    return kind(max_steps=12, tol=None, **params).fit(*planted(), callback=callback).report_


def test_levels_add_up_to_rounds(client):
    records = []
    report = fit(records.append, n_shards=8, aggregation_depth=5)
    assert (report.depth, report.device, report.fits_in_memory, report.n_workers) == (
        3,
        "cpu",
        True,
        2,
    )
    assert report.rounds.to_dict("records") == records
    assert list(report.by_level.index) == ["shards", "level 1", "level 2", "level 3", "client"]
    sums = report.levels.drop(columns="level").groupby("round").sum()
    seconds = sums[["compute", "gc", "transfer", "waiting"]].sum(axis=1).to_numpy()
    np.testing.assert_allclose(seconds + report.rounds["unattributed"], report.rounds["seconds"])
    np.testing.assert_array_equal(sums["bytes_moved"], report.rounds["bytes_moved"])
    assert report.by_level.loc["client", "bytes_moved"] > 0
    assert 0 < report.cores_busy < 1
    outside = report.load_bytes + report.snapshot_bytes
    assert report.to_dict()["bytes_moved"] == report.rounds["bytes_moved"].sum() + outside


def test_nothing_moves_on_threads():
    assert not fit().rounds["bytes_moved"].any()


def test_the_bottleneck_is_named():
    fit()  # loads the kernels
    assert "Bottleneck  callbacks" in str(fit(lambda _: time.sleep(0.1)))


def test_json_plot_and_page(tmp_path):
    report = fit(early_stopping=True, kind=type("<script>$^^$", (dt.SGDClassifier,), {}))
    report.to_json(tmp_path / "report.json")
    content = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (len(content["rounds"]), content["rounds"][0]["validation_loss"]) == (12, None)
    loss, memory, times, _ = report.plot().axes
    np.testing.assert_array_equal(loss.lines[0].get_ydata(), report.rounds["loss"])
    np.testing.assert_array_equal(
        memory.lines[0].get_ydata() * 2**20, report.rounds["memory_bytes"]
    )
    # The top of the stack of levels is the round's whole time.
    np.testing.assert_allclose(times.patches[-1].get_data().values / 1000, report.rounds["seconds"])
    page = report.to_html()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert report.bottleneck in page


def test_a_fit_with_no_rounds_left_still_reports(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(lambda record: 1 / (12 - record.round), checkpoint_dir=tmp_path)
    report = fit(checkpoint_dir=tmp_path)
    assert "after round 12" in str(report)
    assert "0 rounds" in report.to_html()
    assert json.loads(report.to_json())["levels"] == []
    assert "Rounds" in dt.compare(report, fit()).to_html()


def test_a_report_from_before_memory_was_recorded():
    report = dt.load(Path(__file__).parent / "stored/v1/SGDClassifier.dt").report_
    assert "Memory" not in str(report) + report._repr_html_()
    assert report.plot().axes[1].texts[0].get_text() == "not recorded"
    comparison = dt.compare(old=report, new=fit())
    assert comparison.table["peak_memory_bytes"].isna().tolist() == [True, False]
    assert len(comparison.plot().axes[1].lines) >= 1


def test_advice_is_in_every_form():
    spilled = dt.Report(History(**fit()._stored() | {"spilled_bytes": 2**30}))
    sentence = spilled.advice[0]
    assert "spilled" in sentence
    assert spilled.to_dict()["advice"] == spilled.advice
    for shown in (spilled, dt.compare(fit(), spilled)):
        assert sentence in str(shown)
        assert sentence in html.unescape(shown._repr_html_())


def test_a_comparison_takes_whatever_has_a_report():
    X, y = planted()
    pipeline = make_pipeline(dt.TfidfTransformer(), dt.LogisticRegression()).fit(X, y)
    path = dt.regularization_path(dt.Ridge(), X, y, [1, 10], validation=(X, y))
    with dt.Graph.from_edges([1, 2], [2, 3]) as graph:
        dt.pagerank(graph)
    first, second = fit(n_shards=1), fit(n_shards=3)
    comparison = dt.compare(first, second, pipeline, graph, mine=path)
    names = ["SGDClassifier 1", "SGDClassifier 2", "LogisticRegression", "pagerank", "mine"]
    assert list(comparison.table.index) == names
    row = comparison.table.loc["SGDClassifier 2"]
    assert (row["n_shards"], row["n_rounds"], row["seconds"]) == (3, 12, second.seconds)
    assert row["loss"] == second.rounds["loss"].iloc[-1]
    assert all(report.bottleneck in str(comparison) for report in comparison.reports.values())
    assert len(dt.compare(first, first, **{"SGDClassifier 1": first}).reports) == 3


def test_a_comparison_overlays_its_fits_under_their_own_names():
    reports = {"_hidden": fit(), "$^^$": fit(batch_fraction=0.5)}
    figure = dt.compare(**reports).plot()
    assert figure._repr_png_()[0].startswith(b"\x89PNG")  # "$^^$" would not typeset
    loss, _, times, totals = figure.axes
    assert [text.get_text() for text in times.get_legend().get_texts()] == list(reports)
    for line, bar, report in zip(loss.lines, totals.containers[-1], reports.values(), strict=True):
        np.testing.assert_array_equal(line.get_ydata(), report.rounds["loss"])
        assert bar.get_x() + bar.get_width() == pytest.approx(report.seconds)


def test_a_comparison_refuses_what_has_no_report():
    with pytest.raises(ValueError, match=r"two or more fits, but got 1.*compare\(\*fits\)"):
        dt.compare([fit(), fit()])
    with pytest.raises(ValueError, match="Ridge that has no report_"):
        dt.compare(fit(), dt.Ridge())
