"""Score word vectors on analogies and on people's judgements of similarity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import scipy.stats

_BATCH_SCORES = 2**24


@dataclass(frozen=True)
class WordScore:
    """A ``score`` over the ``n_used`` questions whose words are all known, of ``n_total``.

    For analogies, ``sections`` has the ``score`` and ``n_used`` of each kind.
    """

    score: float
    n_used: int
    n_total: int
    sections: pd.DataFrame | None = field(default=None, repr=False, compare=False)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors * inverse_lengths(vectors)[..., None]


def inverse_lengths(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros gets 0, so that it is similar to nothing."""
    lengths = np.sqrt(np.einsum("...j,...j->...", vectors, vectors))
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)


def _numbers(
    words: Sequence[str], asked: Sequence[Sequence[str]], case_sensitive: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row that stands for each word, the known questions' rows, and which those are."""
    fold = str if case_sensitive else str.casefold
    rows: dict[str, int] = {}
    canonical = np.array([rows.setdefault(fold(word), i) for i, word in enumerate(words)])
    found = np.array([[rows.get(fold(word), -1) for word in each] for each in asked], int, ndmin=2)
    known = np.asarray((found >= 0).all(axis=1))
    if not len(asked) or not known.any():
        raise ValueError(
            f"None of the {len(asked):,} questions has all its words among the {len(words):,} "
            "that are scored."
        )
    return canonical, found[known], known


def score_analogies(
    words: Sequence[str],
    vectors: np.ndarray,
    questions: Sequence[tuple[str, Sequence[str]]],
    case_sensitive: bool,
) -> WordScore:
    """Answer "a is to b as c is to what?" with the other word nearest to ``b - a + c``."""
    canonical, asked, known = _numbers(words, [four for _, four in questions], case_sensitive)
    units, right = unit_rows(vectors), []
    variants = np.flatnonzero(canonical != np.arange(len(words)))
    for batch in np.array_split(asked, 1 + len(asked) * len(words) // _BATCH_SCORES):
        a, b, c, d = batch.T
        scores = (units[b] - units[a] + units[c]) @ units.T
        for given in (a, b, c):
            scores[np.arange(len(batch)), given] = -np.inf
            rows, columns = np.nonzero(given[:, None] == canonical[variants])
            scores[rows, variants[columns]] = -np.inf
        right.append(canonical[scores.argmax(axis=1)] == d)
    names = pd.Index([name for name, _ in questions], name="section")[known]
    answers = pd.Series(np.concatenate(right), names)
    sections = answers.groupby(level=0, sort=False).agg(score="mean", n_used="size")
    return WordScore(float(answers.mean()), len(asked), len(questions), sections)


def score_similarities(
    words: Sequence[str],
    vectors: np.ndarray,
    pairs: Sequence[tuple[str, str, float]],
    case_sensitive: bool,
) -> WordScore:
    """Return Spearman's correlation between the pairs' cosines and their scores."""
    _, asked, known = _numbers(words, [pair[:2] for pair in pairs], case_sensitive)
    if len(asked) < 2:
        raise ValueError(f"Only 1 of the {len(pairs):,} pairs is known; a correlation needs 2.")
    cosines = (unit_rows(vectors[asked[:, 0]]) * unit_rows(vectors[asked[:, 1]])).sum(axis=1)
    judged = np.array([score for _, _, score in pairs])[known]
    return WordScore(float(scipy.stats.spearmanr(cosines, judged)[0]), len(asked), len(pairs))
