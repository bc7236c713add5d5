"""Run gensim for another process, which sends pickled calls on standard input.

This script runs in gensim's own environment, so it imports nothing from this project.
"""

from __future__ import annotations

import pickle
import sys
from typing import Any

from gensim.models import KeyedVectors, Word2Vec


def train_word2vec(**options: Any) -> tuple[list[str], Any]:
    keyed_vectors = Word2Vec(**options).wv
    return keyed_vectors.index_to_key, keyed_vectors.vectors


def load_vectors(path: str, **options: Any) -> tuple[list[str], Any]:
    keyed_vectors = KeyedVectors.load_word2vec_format(path, **options)
    return keyed_vectors.index_to_key, keyed_vectors.vectors


def query_vectors(words: list[str], vectors: Any, method: str, *args: Any, **options: Any) -> Any:
    """Call a ``method`` of the ``KeyedVectors`` that hold ``words`` and ``vectors``."""
    keyed_vectors = KeyedVectors(vectors.shape[1])
    keyed_vectors.add_vectors(words, vectors)
    result = getattr(keyed_vectors, method)(*args, **options)
    if method == "evaluate_word_pairs":  # SciPy's result classes differ between the environments
        return tuple(result[0]), tuple(result[1]), result[2]
    return result


def serve_calls() -> None:
    responses, sys.stdout = sys.stdout.buffer, sys.stderr
    result = None  # the first response says that gensim is imported
    while True:
        pickle.dump(result, responses)
        responses.flush()
        try:
            function, args, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        result = globals()[function](*args, **options)


if __name__ == "__main__":
    serve_calls()
