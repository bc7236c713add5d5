"""Users' documents, as words."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasktrain._sizeof import Sized

#: Runs of letters and digits in any script, with the marks, hyphens and apostrophes inside them.
WORD_PATTERN = r"[^\W_](?:[^\s!-/:-@\[-`{-~\xa1-\xbf\u2000-\u206f\u3000-\u303f]|['\u2019-](?=\w))*"
#: Stands for a tokenizer in a saved model, as a file holds no code.
UNSAVED = "not saved"
_TEXT = pa.large_string()
_WORDS = pa.large_list(_TEXT)
_NEEDED = "Each document must be a string, or a list of words that are strings"


@dataclass(frozen=True)
class Tokens(Sized):
    """``codes`` are positions in ``words``. Document ``i`` ends at code ``ends[i]``."""

    words: pa.Array
    codes: np.ndarray
    ends: np.ndarray


@dataclass(frozen=True)
class Tokenizer:
    """Splits strings by a ``function``, or at the matches of a ``pattern``, or at whitespace.

    A document that is already a list of words is not split again.
    """

    function: Callable[[str], Iterable[str]] | str | None = None
    pattern: str | None = None
    lowercase: bool = False

    def __call__(self, documents: Any) -> Tokens:
        lists = self._split(as_documents(documents))
        words = lists.flatten()
        real = pc.fill_null(pc.not_equal(words, ""), False)
        coded = words.filter(real).dictionary_encode()
        distinct, codes = coded.dictionary, coded.indices.to_numpy()
        if self.lowercase:  # as Python does it, and Arrow does not quite
            lower = pa.array(map(str.lower, distinct.to_pylist()), _TEXT).dictionary_encode()
            distinct, codes = lower.dictionary, lower.indices.to_numpy()[codes]
        # There are few gaps, so counting them is quicker than counting words.
        gaps = np.flatnonzero(pc.invert(real).to_numpy(zero_copy_only=False))
        ends = np.cumsum(pc.fill_null(pc.list_value_length(lists), 0).to_numpy())
        return Tokens(distinct, codes, ends - np.searchsorted(gaps, ends))

    def _split(self, documents: Any) -> pa.Array:
        if self.function is None and self.pattern is None and isinstance(documents, pa.Array):
            if documents.type != _TEXT:
                return documents
            _refuse_printed_lists(documents)
            return pc.utf8_split_whitespace(documents)
        each = documents.to_pylist() if isinstance(documents, pa.Array) else documents
        lists = [self._words(one) if isinstance(one, str) else one for one in each]
        try:
            return pa.array(lists, _WORDS, from_pandas=True)
        except (pa.ArrowException, TypeError) as error:
            source = " The tokenizer must return such a list." * (self.function is not None)
            raise ValueError(f"{_NEEDED}: {error}.{source}") from None

    def _words(self, text: str) -> list[str]:
        if not (text := text.rstrip("\r\n")):
            return []
        if self.function is None:
            if self.pattern is None:
                return text.split()
            pattern = re.compile(self.pattern)
            return (
                [m[0] for m in pattern.finditer(text)] if pattern.groups else pattern.findall(text)
            )
        if isinstance(self.function, str):
            raise ValueError(
                "This model was fitted with a tokenizer, which its file could not hold. Give it "
                "back with set_params(tokenizer=...), or pass lists of words."
            )
        if isinstance(words := self.function(text), str) or not isinstance(words, Iterable):
            raise ValueError(f"The tokenizer must return a list of words, not {words!r:.60}.")
        return list(words)


def _refuse_printed_lists(texts: pa.Array) -> None:
    lists = pc.match_substring_regex(texts[:20], r"""^\[['"].*['"], ?['"].*['"]\]$""")
    if pc.any(lists).as_py() and pc.all(pc.match_substring_regex(texts, r"^(\[.*\])?$")).as_py():
        raise ValueError(
            f"The documents are lists that were turned into strings: {texts[0].as_py()!r:.60}. "
            "Dask does that unless its dataframe.convert-string setting is False. Pass the lists "
            "in a bag, or give tokenizer=ast.literal_eval."
        )


def one_column(data: Any) -> Any:
    """Return the only column of a frame or of a table of strings, and Arrow's as a list."""
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return data.to_pylist()
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        if len(data.columns) != 1:
            names = list(data.columns)[:10]
            raise ValueError(f"The documents are a table with columns {names}. Pick one of them.")
        return data[data.columns[0]]
    return data[:, 0] if isinstance(data, np.ndarray) and data.shape[1:] == (1,) else data


def as_documents(documents: Any) -> Any:
    """Return an Arrow array of strings or of lists of words or, for a mixture, a list.

    A missing document becomes a null, which has no words.
    """
    if isinstance(documents, pa.Array) and documents.type in (_TEXT, _WORDS):
        return documents
    documents = one_column(documents)
    each = documents.tolist() if hasattr(documents, "tolist") else list(documents)
    kinds = set(map(type, each))
    if strange := [kind for kind in kinds if issubclass(kind, bytes | dict | set)]:
        advice = " Decode them." * issubclass(strange[0], bytes)
        raise ValueError(f"{_NEEDED}, but some are of type {strange[0].__name__}.{advice}")
    texts = any(issubclass(kind, str) for kind in kinds)
    if texts and any(issubclass(k, Iterable) and not issubclass(k, str) for k in kinds):
        return each  # Arrow would take a string for a list of characters
    try:
        return pa.array(each, _TEXT if texts else _WORDS, from_pandas=True)
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise ValueError(f"{_NEEDED}: {error}.") from None
