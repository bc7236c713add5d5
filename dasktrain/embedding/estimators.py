"""``Word2Vec`` and ``GloVe``."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from dasktrain import base
from dasktrain._random import draw_seed
from dasktrain.embedding.corpus import CorpusLoader
from dasktrain.embedding.glove import Glove
from dasktrain.embedding.training import Trainer, TrainerSettings
from dasktrain.embedding.vectors import Vectors, require_documents
from dasktrain.embedding.word2vec import CBOW, SkipGram
from dasktrain.io.vectors import MAX_VECTOR_SIZE


class _Trained(Vectors):
    _rules: ClassVar[dict[str, base.Rule]] = {
        "vector_size": base.count_up_to(MAX_VECTOR_SIZE),
        "window": base.count_up_to(10**9),
        "min_count": base.NATURAL,
        "max_vocab_size": base.NONE | base.COUNT,
        "epochs": base.COUNT,
    }

    vector_size: int
    window: int
    min_count: int
    max_vocab_size: int | None
    epochs: int
    random_state: Any

    def fit(
        self,
        corpus: Any,
        y: Any = None,
        *,
        callback: base.Callback | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> Self:
        """Learn a vector for each word.

        Parameters
        ----------
        corpus
            A path, glob, folder or URL of UTF-8 text, with a sentence on each line; or sentences in
            a list, a Series or a Dask bag or Series. A sentence is a string or a list of words.
        y
            Ignored.
        callback : callable, optional
            Called with each epoch's record.
        storage_options : dict, optional
            For fsspec.
        """
        tokenizer, trainer = self._tokenizer(), self._trainer()
        loader = CorpusLoader(
            corpus, tokenizer, self.min_count, self.max_vocab_size, storage_options
        )
        seeded = self.random_state is not None
        found, report = self._drive(
            loader.load,
            trainer.train,
            max_rounds=self.epochs,
            callback=callback,
            start=str(trainer.settings.seed) * seeded,
            prepare=trainer.prepare,
        )
        if len(report.rounds) and not report.rounds["examples"].any():
            warnings.warn(
                "Nothing was learned: in a corpus this small, subsampling left no two words "
                "together. Set sample=0.",
                stacklevel=2,
            )
        self.words_ = found.corpus.words.to_numpy(zero_copy_only=False)
        self.counts_, self.vectors_, self.report_ = (
            found.corpus.counts.copy(),
            found.vectors,
            report,
        )
        return self

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> Any:
        """Learn from some documents, and return their mean vectors."""
        require_documents(X)
        documents = list(X) if isinstance(X, Iterator) else X
        return self.fit(documents, **options).transform(documents)

    def _gpu_obstacle(self) -> None:
        return None

    def _trainer(self) -> Trainer:
        raise NotImplementedError

    def _settings(self, learning_rate: float) -> TrainerSettings:
        return TrainerSettings(
            vector_size=int(self.vector_size),
            window=int(self.window),
            epochs=int(self.epochs),
            learning_rate=float(learning_rate),
            seed=draw_seed(self.random_state),
            n_shards=self.n_shards and int(self.n_shards),
            depth=self.aggregation_depth,
        )


class Word2Vec(_Trained):
    """Word vectors by skip-gram or CBOW, with negative sampling.

    Parameters
    ----------
    algorithm : {"skipgram", "cbow"}
        Predict a word from each of its neighbours, or from their mean.
    vector_size : int
    window : int
        Each word's window reaches a random distance from 1 to this, on both sides.
    negative : int
        The words to push away for each one to draw near. They are drawn by ``count ** 0.75``.
    min_count : int
        Rarer words are dropped before windows are taken.
    max_vocab_size : int, optional
        Keep no more than this many of the most frequent words.
    sample : float
        A word with share ``f`` of the tokens is kept with chance ``sqrt(sample / f) + sample / f``.
        With 0, all are.
    epochs : int
    learning_rate : float, optional
        It falls in a straight line from this to nearly zero. By default it starts at 0.025 for
        skip-gram and 0.05 for CBOW.
    tokenizer : callable, optional
        Turns a string into a list of words. By default, strings are split at whitespace.
    token_pattern : str, optional
        Instead, the words are the matches of this regular expression.
    lowercase : bool
        Make every word lower case, once it is split off.
    n_shards : int, optional
        By default, one for each worker thread, unless the corpus is small. The same seed and number
        give the same vectors, bit for bit, on any cluster's CPUs.
    random_state, aggregation_depth, device, checkpoint_dir, verbose
        As for the other estimators.

    Attributes
    ----------
    words_ : ndarray of str
        The most frequent first.
    counts_ : ndarray of shape (n_words,)
    vectors_ : ndarray of float32, of shape (n_words, vector_size)
    report_ : Report
        A round is an epoch.

    Examples
    --------
    >>> import dasktrain as dt
    >>> sentences = ["the cat eats fish", "the dog eats meat", "rain falls in spring"] * 500
    >>> model = dt.Word2Vec(vector_size=16, sample=0, random_state=0).fit(sentences)
    >>> model.similarity("cat", "dog") > model.similarity("cat", "rain")
    True
    >>> model.transform(["the cat", "spring rain"]).shape
    (2, 16)
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "algorithm": base.one_of("skipgram", "cbow"),
        "negative": base.count_up_to(1000),
        "sample": base.RATIO,
        "learning_rate": base.NONE | base.POSITIVE,
    }

    algorithm: str
    negative: int
    sample: float
    learning_rate: float | None

    def __init__(
        self,
        algorithm: str = "skipgram",
        *,
        vector_size: int = 100,
        window: int = 5,
        negative: int = 5,
        min_count: int = 5,
        max_vocab_size: int | None = None,
        sample: float = 1e-3,
        epochs: int = 5,
        learning_rate: float | None = None,
        tokenizer: Callable[[str], Iterable[str]] | None = None,
        token_pattern: str | None = None,
        lowercase: bool = False,
        n_shards: int | None = None,
        random_state: Any = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _trainer(self) -> Trainer:
        kind, rate = (CBOW, 0.05) if self.algorithm == "cbow" else (SkipGram, 0.025)
        return kind(self._settings(self.learning_rate or rate), int(self.negative), self.sample)


class GloVe(_Trained):
    """Word vectors whose products fit the logarithms of how often words occur together.

    A word's vector is the sum of its two, as a centre and as a context. The attributes, and the
    parameters that are not listed here, are those of :class:`Word2Vec`.

    Parameters
    ----------
    window : int
        Words ``d`` apart, up to this, add ``1 / d`` to their count.
    x_max, alpha : float
        A pair with count ``x`` has weight ``min(1, x / x_max) ** alpha``.
    epochs : int
        Passes over the counts.
    learning_rate : float
        AdaGrad's.

    Examples
    --------
    >>> import dasktrain as dt
    >>> sentences = ["the cat eats fish", "the dog eats meat", "rain falls in spring"] * 500
    >>> model = dt.GloVe(vector_size=16, random_state=0).fit(sentences)
    >>> model.words_[:2].tolist(), model.vectors_.shape
    (['eats', 'the'], (10, 16))
    """

    _rules: ClassVar[dict[str, base.Rule]] = {
        "x_max": base.POSITIVE,
        "alpha": base.NON_NEGATIVE,
        "learning_rate": base.POSITIVE,
    }

    x_max: float
    alpha: float
    learning_rate: float

    def __init__(
        self,
        *,
        vector_size: int = 100,
        window: int = 10,
        min_count: int = 5,
        max_vocab_size: int | None = None,
        x_max: float = 10.0,
        alpha: float = 0.75,
        epochs: int = 15,
        learning_rate: float = 0.05,
        tokenizer: Callable[[str], Iterable[str]] | None = None,
        token_pattern: str | None = None,
        lowercase: bool = False,
        n_shards: int | None = None,
        random_state: Any = None,
        aggregation_depth: int = 2,
        device: str = "auto",
        checkpoint_dir: str | os.PathLike[str] | None = None,
        verbose: bool | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def _trainer(self) -> Trainer:
        return Glove(self._settings(self.learning_rate), self.x_max, self.alpha)
