"""Word vectors: their speed and quality beside gensim's, and how they scale."""

from __future__ import annotations

import functools
import lzma
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dasktrain as dt
from pipelines.benchmarks.gensim_peer import start_gensim
from pipelines.benchmarks.harness import PeakMemory, Result, Setup, seconds
from pipelines.local import local_client

SETTINGS: dict[str, Any] = {"vector_size": 100, "window": 5, "negative": 5, "sample": 1e-4}
EPOCHS = 3
#: The published scores of Stanford's GloVe on the text workload, at our default settings.
_STANFORD = np.array([0.166, 0.444])
_SAMPLE = Path(__file__).parents[2] / "data" / "wordnet_nouns.tsv.gz"
_NAMES = {"skipgram": "skip-gram", "cbow": "CBOW"}


@functools.cache
def text_files(setup: Setup) -> tuple[Path, Path, Path]:
    """Return the corpus, unpacked, and the files of analogies and similarities.

    With no data sets, WordNet's definitions stand in, with questions that only exercise the code.
    """
    corpus = setup.scratch / "english.txt"
    if setup.datasets is not None and setup.scale == 1:
        folder = setup.datasets / "text"
        corpus.write_bytes(lzma.decompress((folder / "english.txt.xz").read_bytes()))
        return corpus, folder / "questions-words.txt", folder / "wordsim353.tsv"
    lines = pd.read_csv(_SAMPLE, sep="\t", quoting=3).iloc[:, -1]
    corpus.write_text("\n".join(lines[:: max(1, min(100, round(1 / setup.scale)))]))
    (analogies := setup.scratch / "analogies.txt").write_text(": grammar\na an of in\n")
    (pairs := setup.scratch / "pairs.tsv").write_text("a\tan\t9\nof\tin\t7\nthe\tor\t1\n")
    return corpus, analogies, pairs


@dataclass(frozen=True)
class Runs:
    """A fit for each seed: the median time, the mean scores and the peak memory."""

    seconds: float
    scores: np.ndarray
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.scores[0]:.3f} / {self.scores[1]:.3f}"

    def shares(self, of: np.ndarray) -> np.ndarray:
        return self.scores / np.maximum(of, 1e-9)


def _compare(setup: Setup, **fits: Any) -> dict[str, Runs]:
    """Each fit takes a seed. They take turns, as the machine's speed drifts."""
    _, analogies, pairs = text_files(setup)
    found: dict[str, list[list[float]]] = {name: [] for name in fits}
    for seed in range(setup.repeats):
        for name, fit in fits.items():
            made: list[Any] = []
            with PeakMemory() as peak:
                took = seconds(lambda: made.append(fit(seed)))  # noqa: B023 (it is called at once)
            model = made.pop()
            accuracy = model.score_analogies(analogies, n_words=30_000).score
            found[name].append(
                [took, accuracy, model.score_similarities(pairs).score, peak.gigabytes]
            )
    tables = {name: np.array(rows) for name, rows in found.items()}
    return {
        name: Runs(statistics.median(rows[:, 0]), rows[:, 1:3].mean(axis=0), rows[:, 3].max())
        for name, rows in tables.items()
    }


def _ours(corpus: Path, algorithm: str, n_shards: int | None, seed: int) -> Any:
    if algorithm == "glove":
        return dt.GloVe(n_shards=n_shards, random_state=seed).fit(corpus)
    model = dt.Word2Vec(algorithm, epochs=EPOCHS, n_shards=n_shards, random_state=seed, **SETTINGS)
    return model.fit(corpus)


def _fit_gensim(gensim: Any, corpus: Path, algorithm: str, seed: int, **more: Any) -> Any:
    """Return gensim's vectors in our class, so that one scorer evaluates both sides."""
    more |= {"sg": int(algorithm == "skipgram"), "epochs": EPOCHS, "seed": seed, "workers": 2}
    words, vectors = gensim("train_word2vec", corpus_file=str(corpus), **SETTINGS, **more)
    model = dt.WordVectors()
    model.words_, model.vectors_ = np.array(words, object), vectors
    return model


def warm_up(*algorithms: str) -> None:
    """Load the kernels on every worker."""
    sentences = [[f"w{(i * j) % 397}" for j in range(20)] for i in range(1, 2000)]
    for algorithm in algorithms:
        model = dt.GloVe() if algorithm == "glove" else dt.Word2Vec(algorithm)
        model.set_params(epochs=1).fit(sentences)


def _quality(work: str, ours: Runs, peer: np.ndarray, least: float) -> Result:
    shares = ours.shares(peer)
    measured = f"{ours}: {shares[0]:.0%} / {shares[1]:.0%}"
    return Result(work, measured, f"{least:.0%}", bool((shares >= least).all()))


def _race(work: str, ours: Runs, peer: Runs, least: float) -> Result:
    return Result(
        f"{work}, file to vectors",
        f"{ours}; gensim {peer}: {peer.seconds / ours.seconds:.1f} times faster. "
        f"Peak {ours.gigabytes:.1f} and {peer.gigabytes:.1f} GB",
        f"{least:g} times faster" if least > 1 else "no slower than gensim's skip-gram",
        peer.seconds >= least * ours.seconds,
    )


def _word2vec(setup: Setup, gensim: Any, algorithm: str, speed_up: float, **others: Any) -> Any:
    corpus, name = text_files(setup)[0], _NAMES[algorithm]
    counts = {2: 0.97, 8: 0.97, 32: 0.92} if setup.scale == 1 else {2: 0.97}
    fits = {str(n): functools.partial(_ours, corpus, algorithm, n) for n in counts}
    fit_peer = functools.partial(_fit_gensim, gensim, corpus, algorithm)
    runs = _compare(setup, peer=fit_peer, **fits, **others)
    yield _race(name, runs["2"], runs["peer"], speed_up)
    for n, least in counts.items():
        yield _quality(f"{name}, {n} shards", runs[str(n)], runs["peer"].scores, least)
    return runs


def skipgram_and_glove(setup: Setup) -> Iterator[Result]:
    """Skip-gram and GloVe on the text workload, beside gensim's skip-gram."""
    corpus, counts = text_files(setup)[0], (2, 8) if setup.scale == 1 else (2,)
    gloves = {f"glove{n}": functools.partial(_ours, corpus, "glove", n) for n in counts}
    with start_gensim() as gensim, local_client():
        warm_up("skipgram", "glove")
        runs = yield from _word2vec(setup, gensim, "skipgram", 3, **gloves)
    yield _race("GloVe", runs["glove2"], runs["peer"], 1)
    for n in counts:
        yield _quality(f"GloVe, {n} shards, beside Stanford's", runs[f"glove{n}"], _STANFORD, 0.95)


def cbow(setup: Setup) -> Iterator[Result]:
    """CBOW on the text workload, beside gensim's at its own default rate and at ours."""
    with start_gensim() as gensim, local_client():
        warm_up("cbow")
        same_rate = functools.partial(_fit_gensim, gensim, text_files(setup)[0], "cbow", alpha=0.05)
        runs = yield from _word2vec(setup, gensim, "cbow", 1.3, same_rate=same_rate)
    peer = runs["same_rate"]
    for n, least in {"2": 0.97, "8": 0.97, "32": 0.92}.items():
        if n in runs:
            work = f"CBOW, {n} shards, beside gensim at our rate of 0.05 ({peer})"
            yield _quality(work, runs[n], peer.scores, least)


def every_core(setup: Setup) -> Iterator[Result]:
    """Word2Vec on default settings, with one worker and with two."""
    corpus = text_files(setup)[0]
    reports: dict[int, list[dt.Report]] = {1: [], 2: []}
    for _ in range(setup.repeats):
        for n_workers, found in reports.items():
            with local_client(n_workers):
                warm_up("skipgram")
                found.append(dt.Word2Vec().fit(corpus).report_)
    one, two = (statistics.median(report.seconds for report in reports[n]) for n in (1, 2))
    busy = statistics.median(report.cores_busy for report in reports[2])
    yield Result("`Word2Vec()`, cores busy", f"{busy:.0%}", "80%", busy >= 0.8)
    measured = f"{two:.1f} s; one worker {one:.1f} s: {one / two:.2f} times faster"
    yield Result("`Word2Vec()`, two workers", measured, "1.7 times faster", one >= 1.7 * two)


def long_corpus(setup: Setup) -> Iterator[Result]:
    """The text ten times over, with ample memory and on two workers of 1 GB."""
    corpus, longer = text_files(setup)[0], setup.scratch / "ten.txt"
    with longer.open("wb") as target:
        for _ in range(10):
            with corpus.open("rb") as source:
                shutil.copyfileobj(source, target)
    models = {name: dt.Word2Vec(key, epochs=EPOCHS, **SETTINGS) for key, name in _NAMES.items()}
    for name, model in list((models | {"GloVe": dt.GloVe()}).items())[: setup.scaled(3)]:
        with local_client():
            warm_up("skipgram", "cbow", "glove")
            (short,) = setup.race(lambda: model.set_params(min_count=5).fit(corpus))  # noqa: B023
            ample = model.set_params(min_count=50).fit(longer).report_
        with local_client(memory_limit="1GB") as client:
            workers, small = set(client.nthreads()), model.fit(longer).report_
            n_restarts = len(workers - set(client.nthreads()))
        yield Result(
            f"{name}, ten times the text ({ample.n_rows / 1e6:.0f}M tokens)",
            f"{ample.seconds:.0f} s: {ample.seconds / short:.1f} times the time. On two workers of "
            f"1 GB, {small.seconds:.0f} s, {small.spilled_bytes / 1e9:.1f} GB on disk, "
            f"{n_restarts} restarts",
            "at most 11 times; finishes",
            ample.seconds <= 11 * short and not n_restarts,
        )
