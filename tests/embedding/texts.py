"""Text whose right answer is known: each sentence mostly keeps to the words of one topic."""

import numpy as np
import pytest

import dasktrain as dt

ALGORITHMS = ["skipgram", "cbow", "glove"]
on_all = pytest.mark.parametrize("algorithm", ALGORITHMS)


def make(algorithm, **params):
    params = {"vector_size": 20, "min_count": 1, "epochs": 3, "random_state": 0, **params}
    params.setdefault("n_shards", 3)
    if algorithm == "glove":
        return dt.GloVe(**params)
    return dt.Word2Vec(algorithm, **{"sample": 0.01, **params})


def topics(n_sentences=2500, n_topics=8, n_words=12, length=8, seed=0):
    """Sentences as lists of words such as t3w7, sorted by topic.

    Some words stray into other topics: GloVe learns nothing from pairs that never occur.
    """
    rng, shape = np.random.default_rng(seed), (n_sentences, length)
    chances = 1 / np.arange(2, n_words + 2)
    words = rng.choice(n_words, shape, p=chances / chances.sum())
    own = np.arange(n_sentences)[:, None] * n_topics // n_sentences
    chosen = np.where(rng.random(shape) < 0.1, rng.integers(n_topics, size=shape), own)
    return [
        [f"t{t}w{w}" for t, w in zip(*row, strict=True)] for row in zip(chosen, words, strict=True)
    ]


def as_text(sentences):
    return "".join(" ".join(sentence) + "\n" for sentence in sentences)


def purity(model):
    """The share of the words whose nearest neighbour has their topic."""
    units = model.vectors_ / np.linalg.norm(model.vectors_, axis=1, keepdims=True)
    nearest = (units @ units.T - 2 * np.eye(len(units))).argmax(axis=1)
    topic = np.array([word.partition("w")[0] for word in model.words_])
    return float(np.mean(topic == topic[nearest]))


def assert_same(model, other):
    assert model.words_.tolist() == other.words_.tolist()
    np.testing.assert_array_equal(model.vectors_, other.vectors_)
