"""``WordVectors``: what can be done with vectors, whether trained here or read from a file."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import TransformerMixin

from dasktrain import base
from dasktrain import model_schema as stored
from dasktrain.embedding import display, scores
from dasktrain.embedding.documents import Averager
from dasktrain.embedding.scores import WordScore
from dasktrain.errors import UnknownWordError
from dasktrain.inputs.text import UNSAVED, Tokenizer, one_column
from dasktrain.inputs.transform import map_to_dense
from dasktrain.io import word_tests
from dasktrain.io.text import names_files
from dasktrain.io.vectors import read_vectors, write_vectors
from dasktrain.report.card import Card

_Path = str | os.PathLike[str]
_SUGGESTED_FROM = 50_000


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(value))
    except re.error:
        return False


class Vectors(TransformerMixin, base.Estimator):
    """Base of the models that have ``words_`` and ``vectors_``."""

    _rules: ClassVar[dict[str, base.Rule]] = {
        # A function has no stable description, and the data's digest covers its effect.
        "tokenizer": (base.NONE | base.Rule("a function", lambda v: callable(v) or v == UNSAVED))
        .exclude_from_checkpoint()
        .serialize_with(lambda tokenizer: UNSAVED if callable(tokenizer) else tokenizer),
        "token_pattern": base.NONE | base.Rule("a regular expression", _is_pattern),
        "lowercase": base.BOOLEAN,
    }
    _stored_attributes: ClassVar[stored.Attributes] = {
        "words_": stored.STRING_ARRAY,
        "counts_": stored.array_of("i8", 1),
    }
    _fitted_mark = "vectors_"

    tokenizer: Callable[[str], Iterable[str]] | str | None
    token_pattern: str | None
    lowercase: bool
    words_: np.ndarray
    vectors_: np.ndarray

    def __contains__(self, word: object) -> bool:
        return word in self._rows()

    def vector(self, words: str | Iterable[str]) -> np.ndarray:
        """Return a word's vector or, for several words, a row for each."""
        rows = self._find(words)
        return self.vectors_[rows][0] if isinstance(words, str) else self.vectors_[rows]

    def similarity(self, word: Any, other: Any) -> float:
        """Return the cosine of the angle between two words, or vectors."""
        first, second = scores.unit_rows(np.array([self._as_vector(word), self._as_vector(other)]))
        return float(np.clip(first @ second, -1, 1))

    def most_similar(self, positive: Any = (), negative: Any = (), *, k: int = 10) -> pd.Series:
        """Return the ``k`` nearest other words, as a Series of cosines indexed by word.

        ``positive`` and ``negative`` are each a word, a vector or a list of them. The target is the
        sum of the first, less that of the second, with each scaled to length 1.
        """
        base.check_arguments("most_similar", {"k": base.COUNT}, k=k)
        if isinstance(negative, int):
            raise ValueError(
                f"The second argument is words to subtract. Did you mean k={negative}?"
            )
        terms = [(s, term) for s, side in ((1, positive), (-1, negative)) for term in _terms(side)]
        if not terms:
            raise ValueError("most_similar needs at least one word or vector.")
        target = np.sum([s * scores.unit_rows(self._as_vector(term)) for s, term in terms], axis=0)
        if not target.any():
            raise ValueError("The target is a vector of zeros, which is near to nothing.")
        cosines = self.vectors_ @ scores.unit_rows(target) * scores.inverse_lengths(self.vectors_)
        given = set(self._find([term for _, term in terms if isinstance(term, str)]))
        cosines[list(given)] = -np.inf
        k = min(k, len(cosines) - len(given))
        best = np.argpartition(-cosines, max(k - 1, 0))[:k]
        best = best[np.lexsort((best, -cosines[best]))]
        index = pd.Index(self.words_[best], name="word")
        return pd.Series(cosines[best].clip(-1, 1).astype(float), index, name="similarity")

    def analogy(self, a: str, b: str, c: str, *, k: int = 10) -> pd.Series:
        """Answer "``a`` is to ``b`` as ``c`` is to what?", as ``most_similar`` does."""
        return self.most_similar([b, c], [a], k=k)

    def score_analogies(
        self, path: _Path, *, n_words: int | None = None, case_sensitive: bool = False
    ) -> WordScore:
        """Return the share of right answers to a file such as ``questions-words.txt``.

        Questions and answers are limited to the ``n_words`` most frequent words.
        """
        self._require_fitted()
        if not (base.NONE | base.COUNT).accepts(n_words):
            raise ValueError(f"n_words must be None or {base.COUNT.words}, not {n_words!r}.")
        words, vectors = self.words_[:n_words].tolist(), self.vectors_[:n_words]
        questions = word_tests.read_analogies(path)
        return scores.score_analogies(words, vectors, questions, case_sensitive)

    def score_similarities(self, path: _Path, *, case_sensitive: bool = False) -> WordScore:
        """Return Spearman's correlation with a file of scored pairs, such as WordSim-353."""
        self._require_fitted()
        pairs = word_tests.read_similarities(path)
        return scores.score_similarities(self.words_.tolist(), self.vectors_, pairs, case_sensitive)

    def transform(self, X: Any) -> Any:
        """Return each document's mean word vector: an array, or a Dask array for Dask input.

        Unknown words are left out, and a document with no known word gets zeros.
        """
        self._require_fitted()
        require_documents(X)
        return map_to_dense(self._averager(), one_column(X), self.vectors_.shape[1], np.float32)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return names for the columns of ``transform``."""
        self._require_fitted()
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{i}" for i in range(self.vectors_.shape[1])], object)

    def write_word2vec(self, path: _Path, *, binary: bool | None = None) -> None:
        """Write the vectors in word2vec's format, to a path or URL.

        By default the file is binary if its name ends in ``.bin``, and text otherwise. A further
        ``.gz``, ``.bz2`` or ``.xz`` compresses it.
        """
        self._require_fitted()
        write_vectors(path, self.words_.tolist(), self.vectors_, binary)

    def _tokenizer(self) -> Tokenizer:
        self._check_params()
        if self.tokenizer is not None and self.token_pattern is not None:
            raise ValueError("Give a tokenizer or a token_pattern, not both.")
        return Tokenizer(self.tokenizer, self.token_pattern, bool(self.lowercase))

    def _averager(self) -> Averager:
        return Averager(self._tokenizer(), pa.array(self.words_, pa.large_string()), self.vectors_)

    def _rows(self) -> dict[str, int]:
        self._require_fitted()
        words, rows = vars(self).get("_index", (None, {}))
        if words is not self.words_:
            rows = {word: i for i, word in enumerate(self.words_.tolist())}
            self._index = (self.words_, rows)
        return rows

    def _find(self, words: str | Iterable[str]) -> list[int]:
        rows, words = self._rows(), [words] if isinstance(words, str) else list(words)
        for word in words:
            if word not in rows:
                pool = self.words_[:_SUGGESTED_FROM].tolist()
                near = difflib.get_close_matches(str(word).lower()[:100], pool, 3, 0.75)
                raise UnknownWordError(
                    f"{word!r} is not among the {len(rows):,} words of the vocabulary, which are "
                    f"matched exactly.{f' Close to it: {near}.' * bool(near)}"
                )
        return [rows[word] for word in words]

    def _as_vector(self, term: Any) -> np.ndarray:
        if isinstance(term, str):
            return self.vector(term)
        self._require_fitted()
        vector, size = np.asarray(term), self.vectors_.shape[1]
        if (
            vector.shape != (size,)
            or vector.dtype.kind not in "fi"
            or not np.isfinite(vector).all()
        ):
            raise ValueError(f"Expected a word or {size} finite numbers, not {term!r:.60}.")
        return vector.astype(np.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_index"}

    def _card(self) -> Card:
        return display.card(self)

    def _check_fitted_state(self) -> None:
        words, vectors = self.words_, self.vectors_
        if not vectors.size or vars(self).get("counts_", words).shape != words.shape:
            raise ValueError("it has no vectors, or its counts do not match its words")
        if vectors.dtype != np.float32 or vectors.ndim != 2 or len(vectors) != len(words):
            raise ValueError("its vectors do not match its words")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags


def require_documents(X: Any) -> None:
    if names_files(X) or isinstance(X, bytes) or not isinstance(X, Iterable):
        raise ValueError(
            f"transform takes a list, Series or Dask collection of documents, not {X!r:.60}. "
            "Put a single document in a list; read a file with dask.bag.read_text."
        )


def _terms(side: Any) -> list[Any]:
    if isinstance(side, str) or not isinstance(side, Iterable):
        return [] if side is None else [side]
    terms = list(side)
    return [terms] if terms and isinstance(terms[0], Real) else terms


class WordVectors(Vectors):
    """Vectors that were read from a file. Fitting and cloning keep them, so they suit a Pipeline.

    The parameters say how ``transform`` splits text, as those of :class:`Word2Vec` do.

    Examples
    --------
    >>> import pathlib, tempfile, dasktrain as dt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "vectors.txt").write_text("cat 1 0\\nsun 0 1\\n")
    ...     vectors = dt.read_word2vec(f"{folder}/vectors.txt")
    >>> vectors.set_params(lowercase=True).transform(["The Cat in the sun"]).tolist()
    [[0.5, 0.5]]
    """

    def __init__(
        self,
        *,
        tokenizer: Callable[[str], Iterable[str]] | None = None,
        token_pattern: str | None = None,
        lowercase: bool = False,
    ) -> None:
        self._keep_arguments(locals())

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Do nothing."""
        if not hasattr(self, "vectors_"):
            raise ValueError("Get WordVectors from read_word2vec, or train Word2Vec or GloVe.")
        return self

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        vars(clone).update({k: v for k, v in vars(self).items() if k in ("words_", "vectors_")})
        return clone


def read_word2vec(
    path: _Path,
    *,
    limit: int | None = None,
    errors: str = "strict",
    storage_options: dict[str, Any] | None = None,
) -> WordVectors:
    """Read vectors in word2vec's text or binary format, or in GloVe's, compressed or not.

    ``limit`` stops after so many words. ``errors`` says, as for ``bytes.decode``, what to do with a
    word that is not UTF-8: the original word2vec cuts long ones in the middle of a character.

    Examples
    --------
    >>> import pathlib, tempfile, dasktrain as dt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "vectors.txt").write_text("cat 1 0\\ndog 1 1\\nsun 0 1\\n")
    ...     vectors = dt.read_word2vec(f"{folder}/vectors.txt")
    >>> vectors.most_similar("cat").round(2).to_dict()
    {'dog': 0.71, 'sun': 0.0}
    """
    if not (base.NONE | base.COUNT).accepts(limit):
        raise ValueError(f"limit must be None or {base.COUNT.words}, not {limit!r}.")
    model = WordVectors()
    words, model.vectors_ = read_vectors(path, limit, errors, storage_options)
    model.words_ = np.array(words, object)
    return model
