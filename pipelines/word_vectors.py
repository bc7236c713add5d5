"""From raw text to word vectors, their scores, and a map of some of the words.

DATA is files, globs, folders or URLs of UTF-8 text, with a sentence or a document on each line.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import click
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

import dasktrain as dt
from pipelines.job import HIGHER, INPUT, SEED, Job, SettingsError, log, script

_N_FAMILIES, _FAMILY_SIZE = 10, 8


def choose_families(model: Any, seeds: Sequence[str]) -> dict[str, list[str]]:
    """Return some words' nearest neighbours. By default, the words are common and unlike."""
    if not seeds:
        # The very commonest words are grammar, which makes a dull map.
        pool = model.words_[len(model.words_) // 100 :][:1000]
        units = model.vector(pool) - model.vector(pool).mean(axis=0)
        units /= np.linalg.norm(units, axis=1, keepdims=True) + 1e-9
        cosines = units @ units.T
        closeness = np.sort(cosines, axis=1)[:, -_FAMILY_SIZE:].mean(axis=1)
        chosen = [int(closeness.argmax())]
        while len(chosen) < min(_N_FAMILIES, len(pool)):
            chosen.append(int((closeness - cosines[:, chosen].max(axis=1)).argmax()))
        seeds = pool[chosen].tolist()
    taken, families = set(seeds), {}
    for seed in dict.fromkeys(seeds):
        near = [word for word in model.most_similar(seed, k=50).index if word not in taken]
        families[seed] = [seed, *near[: _FAMILY_SIZE - 1]]
        taken.update(families[seed])
    return families


def draw_map(model: Any, families: dict[str, list[str]], seed: int) -> Figure:
    words = [word for family in families.values() for word in family]
    layout = TSNE(metric="cosine", perplexity=min(15, len(words) - 1), random_state=seed)
    places = layout.set_params(init="random", method="exact").fit_transform(model.vector(words))
    figure = Figure(figsize=(13, 9), layout="constrained")
    axes = figure.subplots()
    axes.set_title("Some words, in bold, and their nearest neighbours, laid out by t-SNE")
    axes.set_axis_off()
    places = _spread_out((places - places.min(axis=0)) / (np.ptp(places, axis=0) + 1e-9), words)
    colours = [i % 10 for i, family in enumerate(families.values()) for _ in family]
    for word, (x, y), colour in zip(words, places, colours, strict=True):
        style: dict[str, Any] = {"weight": "bold" if word in families else "normal", "ha": "center"}
        shade = 0.8 * np.array(colormaps["tab10"](colour)[:3])
        axes.text(x, y, word[:25], color=tuple(shade), parse_math=False, **style)
    low, high = places.min(axis=0), places.max(axis=0)
    axes.set(xlim=(low[0] - 0.07, high[0] + 0.07), ylim=(low[1] - 0.03, high[1] + 0.05))
    return figure


def _spread_out(places: np.ndarray, words: list[str]) -> np.ndarray:
    """Lift each label until it is clear of those below it."""
    widths = np.array([min(len(word), 25) + 1 for word in words]) * 0.0085
    order = np.argsort(places[:, 1])
    for n, i in enumerate(order):
        below = order[:n][
            np.abs(places[order[:n], 0] - places[i, 0]) < (widths[order[:n]] + widths[i]) / 2
        ]
        places[i, 1] = max([places[i, 1], *(places[below, 1] + 0.024)])
    return places


def fit(job: Job) -> Any:
    settings = job.settings
    params = {
        "vector_size": settings.vector_size,
        "min_count": settings.min_count,
        "random_state": settings.seed,
        "checkpoint_dir": job.checkpoint_dir,
    }
    params |= {} if settings.epochs is None else {"epochs": settings.epochs}
    params |= {} if settings.tokenised else {"token_pattern": dt.WORD_PATTERN, "lowercase": True}
    glove = settings.algorithm == "glove"
    model = dt.GloVe(**params) if glove else dt.Word2Vec(settings.algorithm, **params)
    with job.cluster():
        return model.fit(dt.TextFiles(settings.data))


def judge(model: Any, analogies: Sequence[str], similarities: Sequence[str]) -> dict[str, Any]:
    """Return each test's score and their mean, in which a question with an unknown word scores 0.

    Otherwise a model with few words could beat a better one, by answering only easy questions.
    """
    found = {path: model.score_analogies(path, n_words=30_000) for path in analogies}
    found |= {path: model.score_similarities(path) for path in similarities}
    weighted = [each.score * each.n_used / each.n_total for each in found.values()]
    return {
        "mean_score": float(np.mean(weighted)) if found else None,
        "tests": {
            path: {"score": each.score, "used": each.n_used, "total": each.n_total}
            for path, each in found.items()
        },
    }


def draw(job: Job, model: Any) -> dict[str, list[str]]:
    """Write the map, and return its words' neighbours."""
    seeds = [word if job.settings.tokenised else word.lower() for word in job.settings.show]
    if unknown := [word for word in seeds if word not in model]:
        log.warning("These have no vector, and are not on the map: %s", unknown)
    families = choose_families(model, [word for word in seeds if word in model])
    with warnings.catch_warnings(), job.open("map.png") as file:
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks some scripts
        draw_map(model, families, job.settings.seed).savefig(file, format="png")
    return {seed: family[1:] for seed, family in families.items()}


@script(
    "out/words",
    ["model.dt", "vectors.bin", "map.png", "report.html"],
    afterwards=["analogies", "similarities", "show"],
)
@click.argument("data", nargs=-1, required=True, type=INPUT)
@click.option("--algorithm", default="skipgram", type=click.Choice(["skipgram", "cbow", "glove"]))
@click.option("--analogies", multiple=True, type=INPUT, help="A file like questions-words.txt.")
@click.option("--similarities", multiple=True, type=INPUT, help="A file like WordSim-353.")
@click.option("--show", multiple=True, metavar="WORD", help="A word for the map; may be repeated.")
@click.option("--tokenised/--no-tokenised", help="Split at whitespace, and keep the letter case.")
@click.option("--vector-size", default=100, type=click.IntRange(1))
@click.option("--min-count", default=5, type=click.IntRange(1))
@click.option("--epochs", type=click.IntRange(1), help="By default 5, or 15 for GloVe.")
@click.option("--seed", default=0, type=SEED)
def main(job: Job) -> dict[str, Any]:
    tests = job.settings.analogies, job.settings.similarities
    if job.settings.refuse_worse and not any(tests):
        raise SettingsError("--refuse-worse needs --analogies or --similarities to judge by.")
    model = job.once("train", lambda: fit(job))
    log.info(f"{len(model.words_):,} words from {model.report_.n_rows:,} tokens.")
    with job.stage("score"):
        scores = judge(model, *tests)
    for path, found in scores["tests"].items():
        log.info(f"{found['score']:.3f} on {found['used']:,} of {found['total']:,} in {path}")
    job.guard(
        scores,
        {"mean_score": HIGHER},
        lambda rival: judge(rival.model, *tests),
        alike=["analogies", "similarities"],
    )
    with job.stage("draw"):
        neighbours = draw(job, model)
    with job.stage("save"):
        job.save(model, model.report_)
        model.write_word2vec(job.draft("vectors.bin"))
    return scores | {
        "words": len(model.words_),
        "tokens": model.report_.n_rows,
        "tokens_per_second": model.report_.tokens_per_second,
        "neighbours": neighbours,
    }


if __name__ == "__main__":
    main()
