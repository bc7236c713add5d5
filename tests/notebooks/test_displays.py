"""What the displays of models and graphs say."""

import html
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from tests.helpers import planted

STORED = sorted(Path(__file__).parents[1].glob("stored/*/*.dt"))
PUBLIC = [getattr(dt, name) for name in dt.__all__]
ESTIMATORS = [kind for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, BaseEstimator)]


def shown(thing):
    """Return a display's text, with a bar between its cells."""
    cells = (cell.strip() for cell in re.split(r"<[^>]*>", thing._repr_html_()))
    return html.unescape("|".join(filter(None, cells)))


def frame():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["up", "down", "idle"])
    return X, 3 * X["up"] - X["down"] + 5


@pytest.mark.parametrize("kind", ESTIMATORS, ids=lambda kind: kind.__name__)
def test_an_unfitted_model_says_so(kind):
    assert shown(kind()).startswith(f"{kind.__name__}|State|not fitted|Parameters|")


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_models_that_earlier_releases_saved_display(path):
    model = dt.load(path)
    assert "not fitted" not in shown(model[-1] if hasattr(model, "steps") else model)
    assert type(model).__name__ in model._repr_mimebundle_()["text/html"]


def test_a_linear_model_names_its_largest_coefficients():
    X, y = frame()
    text = shown(dt.ElasticNet(alpha=1e-3, l1_ratio=1, tol=1e-12).fit(X, y))
    assert text.startswith("ElasticNet|alpha=0.001, l1_ratio=1, tol=1e-12|")
    assert "3, of which 2 are not zero" in text
    assert re.search(r"Raise [^|]*\|column\|coefficient\|up\|2.99\d\|Lower", text)
    assert re.search(r"Lower [^|]*\|column\|coefficient\|down\|-0.99\d*\|Report", text)


def test_each_class_has_its_own_columns():
    X, y = frame()
    text = shown(dt.LogisticRegression().fit(X, np.where(y > 5, "high", "low")))
    assert "class high|column|coefficient|up|" in text
    assert "class low|column|coefficient|down|" in text
    text = shown(dt.LogisticRegression().fit(X, "most " + X.idxmax(axis=1)))
    assert all(f"most {name}|{name} (" in text for name in X)


def test_millions_of_coefficients_are_ranked_without_a_copy():
    model = dt.Ridge().fit(*planted(n_classes=0))
    model.coef_ = np.random.default_rng(0).normal(size=3_000_000)
    order = np.argsort(model.coef_)
    shown(model)  # compiles the template
    tracemalloc.start()
    text = shown(model)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < model.coef_.nbytes / 4
    for positions in (order[:10], order[:-11:-1]):
        assert "|".join(f"{i}|{model.coef_[i]:.4g}" for i in positions) in text


def test_trees_rank_their_columns():
    model = dt.BoostedTreesRegressor(n_estimators=5).fit(*frame())
    up, down, _ = model.feature_importances_
    assert f"up|{up:.1%}|down|{down:.1%}" in shown(model)
    X, y = frame()
    assert "0 splits" in shown(model.fit(X, 0 * y))


def test_word_vectors_show_neighbours(tmp_path):
    (path := tmp_path / "vectors.txt").write_text("cat 1 0\nsun 0 1\ndog 2 1\n")
    assert "cat|dog, sun|sun|dog, cat|dog|cat, sun" in shown(dt.read_word2vec(path))
    assert "First words|cat|Parameters" in shown(dt.read_word2vec(path, limit=1))


def test_a_recommender_shows_its_items():
    pairs = [(1, "tea"), (2, "tea"), (3, "tea"), (1, "gin"), (2, "gin"), (1, "ale")]
    text = shown(dt.ALS(2, max_iter=3, tol=None).fit(pairs, [1, 1, 1, 5, 5, 3]))
    assert "3 users and 3 items" in text
    assert "tea|3|gin|2|ale|1|Best rated|item|bias|gin|" in text


def test_transformers_show_their_columns():
    table = pd.DataFrame({"site": list("aab"), "price": [0.5, 1, 2]})
    assert "|site|2|1|2|" in shown(dt.CountEncoder().fit(table))
    assert "|site|0|Parameters" in shown(dt.CountEncoder(min_frequency=9).fit(table))
    assert "Numbers|price|Categories|site" in shown(dt.FeatureHasher().fit(table))
    assert "from 1 to 1.405" in shown(dt.TfidfTransformer().fit([[1, 1], [2, 0]]))


def test_a_graph_shows_its_state_and_last_report():
    with dt.Graph.from_edges([1, 2], [2, 3], directed=False) as graph:
        assert "undirected, unweighted|Vertices|3|Edges|2;" in shown(graph)
        dt.connected_components(graph)
    assert "closed|Report of connected_components" in shown(graph)


def test_a_pipeline_links_to_no_docs_for_our_steps():
    page = make_pipeline(dt.TfidfTransformer(), dt.Ridge()).fit(*frame())._repr_html_()
    links = re.findall(r'href="([^"]*)"', page)
    assert links
    assert all("sklearn.pipeline.Pipeline" in link for link in links)


def test_scikit_learns_setting_for_plain_text_holds():
    with sklearn.config_context(display="text"):
        assert dt.Ridge()._repr_mimebundle_() == {"text/plain": "Ridge()"}
