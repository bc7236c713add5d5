"""MurmurHash3 (x86, 32 bits, seed 0) over Arrow's string buffers.

It is scikit-learn's hash, so the two libraries give a feature the same column. Calling theirs for
each value would take most of the time, and needs a Python string for each.
"""

from __future__ import annotations

import numpy as np

from dasktrain._jit import helper, kernel, unsigned

_MASK = np.uint64(0xFFFFFFFF)
_SPACE = ord(" ")
# Bytes over 127 belong to letters: other characters outside ASCII are made spaces beforehand.
_IN_WORD = np.array([code > 127 or chr(code).isalnum() or chr(code) == "_" for code in range(256)])

# A hash in progress: its value, the bytes that await a full word, and the number of bytes so far.
_State = tuple[np.uint64, np.uint64, np.uint64]


@helper
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    word &= _MASK
    return (word << unsigned(bits)) | (word >> unsigned(32 - bits))


@helper
def _scramble(word: np.uint64) -> np.uint64:
    return _rotate(word * unsigned(0xCC9E2D51), 15) * unsigned(0x1B873593)


@helper
def _push(state: _State, byte: int) -> _State:
    value, word, length = state
    word |= unsigned(byte) << (length % unsigned(4) * unsigned(8))
    if length % unsigned(4) == 3:
        value = _rotate(value ^ _scramble(word), 13) * unsigned(5) + unsigned(0xE6546B64)
        word = unsigned(0)
    return value, word, length + unsigned(1)


@helper
def _feed(state: _State, data: np.ndarray, start: int, stop: int) -> _State:
    for at in range(start, stop):
        state = _push(state, data[unsigned(at)])
    return state


@helper
def _begin(prefix: np.ndarray) -> _State:
    return _feed((unsigned(0), unsigned(0), unsigned(0)), prefix, 0, len(prefix))


@helper
def _finish(state: _State) -> np.uint64:
    value = (state[0] ^ _scramble(state[1]) ^ state[2]) & _MASK
    value = (value ^ (value >> unsigned(16))) * unsigned(0x85EBCA6B) & _MASK
    value = (value ^ (value >> unsigned(13))) * unsigned(0xC2B2AE35) & _MASK
    return value ^ (value >> unsigned(16))


@kernel("hashes")
def hash_strings(
    prefix: np.ndarray, offsets: np.ndarray, data: np.ndarray, hashes: np.ndarray
) -> None:
    """Hash ``prefix`` followed by each string, into uint32."""
    begun = _begin(prefix)
    for i in range(len(hashes)):
        hashes[i] = _finish(_feed(begun, data, offsets[i], offsets[i + 1]))


@kernel("indptr", "hashes")
def hash_words(
    prefix: np.ndarray,
    offsets: np.ndarray,
    data: np.ndarray,
    shortest: int,
    longest: int,
    indptr: np.ndarray,
    hashes: np.ndarray,
) -> None:
    """Hash each string's runs of ``shortest`` to ``longest`` words, joined by spaces.

    A word has two or more bytes. With no ``hashes``, it only counts the runs into ``indptr``.
    """
    begun, filled = _begin(prefix), 0
    starts, stops = np.empty(longest, np.int64), np.empty(longest, np.int64)
    for row in range(len(indptr) - 1):
        at, end, n_words = offsets[row], offsets[row + 1], 0
        while at < end:
            start = at
            while at < end and _IN_WORD[data[unsigned(at)]]:
                at += 1
            if at - start >= 2:
                starts[n_words % longest], stops[n_words % longest] = start, at
                n_words += 1
                for size in range(shortest, min(longest, n_words) + 1):
                    if len(hashes):
                        state = begun
                        for word in range(n_words - size, n_words):
                            state = _push(state, _SPACE) if word > n_words - size else state
                            state = _feed(
                                state, data, starts[word % longest], stops[word % longest]
                            )
                        hashes[filled] = _finish(state)
                    filled += 1
            at += 1
        indptr[row + 1] = filled
