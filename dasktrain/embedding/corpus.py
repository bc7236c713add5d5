"""Tokenize and count a corpus once, and hold it on the workers as integers.

A *chunk* is a block of a file, a batch of documents or a partition of a Dask collection. A *piece*
is a run of chunks that one task tokenizes. Only the chunks are the same on every cluster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask import is_dask_collection
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task

from dasktrain._sizeof import Sized
from dasktrain.embedding import token_blocks
from dasktrain.embedding.token_blocks import BLOCK_TOKENS, OVERLAP_TOKENS
from dasktrain.embedding.vocabulary import build_vocabulary, get_buffers
from dasktrain.hashing import UNSTABLE, digest
from dasktrain.inputs.collections import lazy_chunks
from dasktrain.inputs.text import Tokenizer, as_documents, one_column
from dasktrain.io.text import find_text, names_files, read_lines
from dasktrain.row_ranges import overlaps
from dasktrain.runtime import Scope, ShardedData, Shards, broadcast

_PIECE_CHUNKS = 8
_SHARD_BLOCKS = 1024
_BATCH_DOCUMENTS = 10_000

#: A chunk's tokens, and whether its last sentence has ended.
_EncodedChunk = tuple[np.ndarray, bool]


@dataclass(frozen=True)
class Corpus:
    """A word's number is its rank in ``words``. Each of ``shards`` starts on a token block.

    ``token_count`` includes the tokens of words that are not in the vocabulary.
    ``mean_neighbour_count`` is about how many other tokens share a token's sentence, which bounds
    the work of a very wide window.
    """

    words: pa.Array
    counts: np.ndarray
    token_count: int
    mean_neighbour_count: int
    shards: Shards
    fingerprint: str

    @property
    def block_count(self) -> int:
        return -(-self.shards.n_rows // BLOCK_TOKENS)

    @property
    def first_blocks(self) -> np.ndarray:
        """The first token block of each shard, and then ``block_count``."""
        return -(-self.shards.offsets // BLOCK_TOKENS)


@dataclass(frozen=True)
class _Piece(Sized):
    """A chunk is ``Tokens.codes``, ``Tokens.ends``, and the index in ``words`` of each code."""

    words: pa.Array
    chunks: list[tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class _ChunkMetadata:
    """``first_start`` and ``last_start`` are those of sentences, and enclose ``pair_count``."""

    token_count: int
    first_start: int | None
    last_start: int
    pair_count: int
    has_ended: bool
    digest: str


class CorpusLoader:
    """Loads a corpus, and loads it again after a fault."""

    def __init__(
        self,
        corpus: Any,
        tokenizer: Tokenizer,
        min_count: int,
        max_words: int | None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._limits = tokenizer, (min_count, max_words)
        self._fingerprint = ""
        self._chunks: list[Any] = []
        self._batches: list[Any] = []
        self._base: HighLevelGraph | None = None
        self._from_files = names_files(corpus)
        if self._from_files:
            self._chunks = [DataNode(None, blocks) for blocks in find_text(corpus, storage_options)]
        elif is_dask_collection(corpus):
            self._chunks, self._base = lazy_chunks(corpus)
        elif isinstance(corpus, Iterable) and not isinstance(corpus, bytes | dict):
            documents = iter(one_column(corpus))
            while batch := list(itertools.islice(documents, _BATCH_DOCUMENTS)):
                self._batches.append(as_documents(batch))
        else:
            raise ValueError(
                "The corpus must be a path, a Dask bag or Series, or a list of sentences, not "
                f"{corpus!r:.60}."
            )

    def load(self, scope: Scope) -> Corpus:
        scope.require_memory("a block of text", 0, "")
        pieces = self._tokenize(scope)
        vocabulary = build_vocabulary(scope, _count_words, pieces, *self._limits)
        words = vocabulary.table["word"].combine_chunks()
        shared = broadcast(scope, words)
        calls = [(_encode, ref, shared.ref(0)) for ref in scope.refs(pieces)]
        encoded = scope.persist("encode", calls, consume=[pieces, shared])
        with scope.open_child_scope():
            summary_calls = [(_summarize_chunks, ref) for ref in scope.refs(encoded)]
            summaries = scope.gather(scope.persist("summarize", summary_calls))
        chunks = [chunk for piece in summaries for chunk in piece]
        fingerprint = digest((*get_buffers(words), *(chunk.digest for chunk in chunks)))
        if self._fingerprint not in ("", fingerprint):
            raise ValueError(UNSTABLE)
        self._fingerprint = fingerprint
        needs_start, neighbour_count = _join_sentences(chunks)
        sources = [
            (encoded.ref(index), item, chunk.token_count)
            for index, piece in enumerate(summaries)
            for item, chunk in enumerate(piece)
        ]
        shards = _build_shards(scope, encoded, sources, needs_start)
        counts = vocabulary.table["count"].to_numpy()
        return Corpus(words, counts, vocabulary.token_count, neighbour_count, shards, fingerprint)

    def _tokenize(self, scope: Scope) -> ShardedData:
        _require_serializable(scope, self._tokenizer)
        scattered = [scope.scatter(self._batches)] if self._batches else []
        chunks = scope.refs(scattered[0]) if scattered else self._chunks or [DataNode(None, ())]
        piece_count, addresses = len(chunks), []
        if self._base is None:  # a collection's partitions stay where they are, whatever their size
            piece_count = _count_even_runs(len(chunks), _PIECE_CHUNKS, scope)
            addresses = scope.assign_workers(piece_count) if piece_count <= scope.n_threads else []
        offsets = [len(chunks) * index // piece_count for index in range(piece_count + 1)]
        tokenizer = DataNode(scope.name("tokenizer"), self._tokenizer)
        calls = [
            (_tokenize, tokenizer.ref(), List(*chunks[start:stop]), self._from_files)
            for start, stop in itertools.pairwise(offsets)
        ]
        return scope.persist(
            "tokens", calls, addresses, base=self._base, helpers=[tokenizer], consume=scattered
        )


def _count_even_runs(item_count: int, max_length: int, scope: Scope) -> int:
    """Return the fewest runs of at most ``max_length`` items that divide evenly among threads."""
    return min(item_count, scope.n_threads * math.ceil(item_count / max_length / scope.n_threads))


def _require_serializable(scope: Scope, tokenizer: Tokenizer) -> None:
    try:
        scope.check_serializable(tokenizer)
    except Exception as error:  # pickling runs the object's own code
        raise ValueError(
            f"The tokenizer cannot be sent to the workers: {error}. Use a function that makes "
            "what it needs when it is first called."
        ) from error


def _tokenize(tokenizer: Tokenizer, chunks: list[Any], from_files: bool) -> _Piece:
    """The last line of a file's block continues in the next block. Other documents are complete."""
    results = [tokenizer(read_lines(chunk) if from_files else chunk) for chunk in chunks]
    words, indices = results[0].words, np.arange(len(results[0].words), dtype=np.int32)
    if len(results) > 1:
        distinct = pa.concat_arrays([tokens.words for tokens in results]).dictionary_encode()
        words, indices = distinct.dictionary, distinct.indices.to_numpy()
    stops = np.cumsum([len(tokens.words) for tokens in results])
    piece = _Piece(words, [])
    for tokens, word_indices in zip(results, np.split(indices, stops[:-1]), strict=True):
        ends = tokens.ends if from_files else np.append(tokens.ends, len(tokens.codes))
        piece.chunks.append((tokens.codes, ends, word_indices))
    return piece


def _count_words(piece: _Piece) -> pa.Table:
    counts = np.zeros(len(piece.words), np.int64)
    for codes, _, word_indices in piece.chunks:
        counts[word_indices] += np.bincount(codes, minlength=len(word_indices))
    return pa.table({"word": piece.words, "count": counts})


def _encode(piece: _Piece, vocabulary: pa.Array) -> list[_EncodedChunk]:
    ranks = pc.fill_null(pc.index_in(piece.words, vocabulary), -1).to_numpy()
    return [
        token_blocks.encode(codes, ends, ranks[indices]) for codes, ends, indices in piece.chunks
    ]


def _summarize_chunks(chunks: list[_EncodedChunk]) -> list[_ChunkMetadata]:
    summaries = []
    for tokens, has_ended in chunks:
        starts = np.flatnonzero(tokens < 0)
        first, last = (int(starts[0]), int(starts[-1])) if len(starts) else (None, 0)
        pair_count, checksum = _count_pairs(np.diff(starts)), digest((tokens, has_ended))
        summaries.append(_ChunkMetadata(len(tokens), first, last, pair_count, has_ended, checksum))
    return summaries


def _count_pairs(lengths: Any) -> int:
    return int(np.sum(lengths * (np.minimum(lengths, BLOCK_TOKENS) - 1)))


def _join_sentences(chunks: Sequence[_ChunkMetadata]) -> tuple[list[bool], int]:
    """Return whether each chunk starts an unmarked sentence, and ``mean_neighbour_count``."""
    needs_start, has_ended, pair_count, open_length = [], True, 0, 0
    for chunk in chunks:
        needs_start.append(has_ended and chunk.token_count > 0 and chunk.first_start != 0)
        has_ended = chunk.has_ended or (has_ended and not chunk.token_count)
        if needs_start[-1]:
            pair_count, open_length = pair_count + _count_pairs(open_length), 0
        if chunk.first_start is not None:
            pair_count += _count_pairs(open_length + chunk.first_start) + chunk.pair_count
            open_length = -chunk.last_start
        open_length += chunk.token_count
    if not (pair_count := pair_count + _count_pairs(open_length)):
        raise ValueError(
            "No sentence has two words of the vocabulary, so there is nothing to learn from. "
            "Pass sentences, not single words, and a tokenizer for text that has no spaces."
        )
    return needs_start, -(-pair_count // sum(chunk.token_count for chunk in chunks))


def _build_shards(
    scope: Scope, encoded: ShardedData, sources: list[tuple[Any, int, int]], needs_start: list[bool]
) -> Shards:
    """Cut the chunks into even shards, on disk if they would leave no memory for the model.

    A source is a reference to a chunk's piece, its index in that, and its token count.
    """
    lengths = [length for _, _, length in sources]
    block_count = -(-sum(lengths) // BLOCK_TOKENS)
    shard_count = _count_even_runs(block_count, _SHARD_BLOCKS, scope)
    first_blocks = np.arange(shard_count + 1) * block_count // shard_count
    offsets = np.minimum(first_blocks * BLOCK_TOKENS, sum(lengths))
    spans = [(int(a), int(b) + OVERLAP_TOKENS) for a, b in itertools.pairwise(offsets)]
    slices = [
        [Task(None, _slice_chunk, *sources[i], rows, needs_start[i]) for i, rows in overlapping]
        for overlapping in overlaps(lengths, spans)
    ]
    calls = [(np.concatenate, List(*shard_slices)) for shard_slices in slices]
    sizes, addresses = (4 * np.diff(offsets)).tolist(), scope.assign_workers(shard_count)
    data = scope.persist_shards(calls, addresses, sizes, 2 * sum(sizes), consume=[encoded])
    data.recomputable = False  # the vocabulary has been released from the workers
    return Shards(data, offsets, sizes)


def _slice_chunk(
    chunks: list[_EncodedChunk], index: int, length: int, rows: slice, needs_start: bool
) -> np.ndarray:
    if len(chunks[index][0]) != length:
        raise ValueError(UNSTABLE)
    tokens = chunks[index][0][rows]
    return np.concatenate([~tokens[:1], tokens[1:]]) if needs_start and rows.start == 0 else tokens
