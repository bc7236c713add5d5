"""Every display and page in a real browser, made from names and words that look like markup."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

import dasktrain as dt

MARKUP = [
    "<script>window.ran=1</script>",
    "<img/src=x/onerror=window.ran=1>",
    "$x$",
    "&amp;",
    "</td></div>\"'<em>{{7*7}}",
]
# The text of a page with all its folds open, and what markup would have made of it.
INSPECT = """
for (const fold of document.querySelectorAll("details")) fold.open = true;
for (const fold of document.querySelectorAll("input[type=checkbox]")) fold.checked = true;
const ours = [...document.querySelectorAll(".dasktrain")];
return {
  text: ours.map(card => card.innerText).join("\\n"),
  ran: window.ran ?? null,
  strays: document.querySelectorAll("em, img:not([src^='data:']), .dasktrain script").length,
  typeset: ours.filter(card => !card.matches(".mathjax_ignore.tex2jax_ignore")).length,
};
"""


def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, len(MARKUP))), columns=MARKUP)
    return X, np.array(MARKUP)[X.to_numpy().argmax(axis=1)]


def report(name):
    kind = type(name, (dt.SGDClassifier,), {})
    return kind(max_steps=3, tol=None).fit(*table()).report_


def binary():
    X, _ = table()
    return dt.LogisticRegression().fit(X, np.where(X.sum(axis=1) > 0, *MARKUP[:2]))


def pipeline():
    X, y = table()
    steps = [dt.CountEncoder(MARKUP, suffix="<em>"), dt.BoostedTreesClassifier(n_estimators=2)]
    return Pipeline(list(zip(MARKUP, steps, strict=False))).fit(X, y)


def comparison():
    return dt.compare(**dict.fromkeys(MARKUP, report(MARKUP[0])))


def graph():
    with dt.Graph.from_edges(MARKUP, MARKUP[::-1]) as graph:
        dt.pagerank(graph)
    return graph


SHOWN = {
    "two classes": binary,
    "many classes": lambda: dt.LogisticRegression().fit(*table()),
    "trees": lambda: dt.BoostedTreesClassifier(n_estimators=2).fit(*table()),
    "words": lambda: dt.Word2Vec(vector_size=4, sample=0, epochs=1).fit([MARKUP] * 20),
    "ratings": lambda: dt.ALS(2, max_iter=2, tol=None).fit(list(enumerate(MARKUP)), np.arange(5)),
    "encoder": lambda: dt.TargetEncoder(MARKUP).fit(table()[0].round(), table()[1]),
    "hasher": lambda: dt.FeatureHasher(crosses=[tuple(MARKUP[2:4])]).fit(table()[0]),
    "pipeline": pipeline,
    "graph": graph,
    "comparison": comparison,
}


@pytest.fixture
def visit(browser, tmp_path):
    def visit(html):
        (page := tmp_path / "page.html").write_text(html, encoding="utf-8")
        browser.get(page.as_uri())
        found = browser.execute_script(INSPECT)
        assert (found["ran"], found["strays"], found["typeset"]) == (None, 0, 0)
        return found["text"]

    return visit


def notebook(*outputs, style=""):
    return f'<!doctype html><meta charset="utf-8"><body style="{style}">{"".join(outputs)}'


def test_the_check_notices_markup(visit):
    with pytest.raises(AssertionError):
        visit(notebook(MARKUP[0]))


@pytest.mark.parametrize("name", SHOWN)
def test_markup_in_a_display_stays_text(name, visit):
    text = visit(notebook(SHOWN[name]()._repr_html_()))
    if name == "pipeline" and not hasattr(BaseEstimator, "_get_fitted_attr_html"):
        pytest.skip("this scikit-learn's diagram shows only the steps' parameters")
    assert [each for each in MARKUP if each not in text] == []


def test_markup_in_a_page_stays_text(visit, browser):
    text = visit(comparison().to_html())
    assert [each for each in MARKUP if each not in text] == []
    name = "</title>" + "".join(MARKUP)
    assert name in visit(report(name).to_html())
    assert browser.title.startswith(name)
    assert browser.execute_script("return document.images[0].naturalWidth") > 1000


def test_displays_follow_the_theme_and_leave_the_notebook_alone(visit, browser):
    outside = "<table><tr><th>a<td>b</table><details><summary>c</summary></details><div>d</div>"
    style = "color: rgb(230, 230, 230); background: black"
    styles = """return [...document.querySelectorAll("#outside *")].map(element => {
        const style = getComputedStyle(element);
        return [...style].map(name => style.getPropertyValue(name));
    })"""
    visit(notebook(f'<div id="outside" style="width: 300px">{outside}</div>', style=style))
    alone = browser.execute_script(styles)
    displays = [each._repr_html_() for each in (binary(), report("fit"), comparison())]
    visit(
        notebook(*displays, f'<div id="outside" style="width: 300px">{outside}</div>', style=style)
    )
    assert browser.execute_script(styles) == alone
    colours = browser.execute_script(
        "return [...document.querySelectorAll('.dasktrain *')].map(e => getComputedStyle(e).color)"
    )
    assert set(colours) == {"rgb(230, 230, 230)"}
