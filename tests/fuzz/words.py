"""Files of word vectors, of analogies and of similarities, and running text."""

import re
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import dasktrain as dt
from dasktrain.inputs.text import Tokenizer
from dasktrain.io import text, word_tests
from dasktrain.io.files import cut_blocks, find_files
from tests.fuzz.inputs import block_size, damaged, lines_of, unless_refused, written

_WORD = st.sampled_from(["a", "b", "king", "é", "7", "New_York", ",", "</s>"])
_FLOAT = st.floats(width=32, allow_nan=False, allow_infinity=False)


def _vector_file(rows, size, form):
    def numbers(values):
        if form == "binary":
            return np.array(values, "<f4").tobytes()
        return " ".join(map(repr, values)).encode()

    lines = [b"%s %s\n" % (word.encode(), numbers(values[:size])) for word, values in rows]
    return b"%d %d\n" % (len(rows), size) * (form != "glove") + b"".join(lines)


def _joined(*cells):
    return st.builds(str.join, st.sampled_from([" ", "\t", ",", ";"]), st.tuples(*cells))


_VECTORS = st.builds(
    _vector_file,
    st.lists(st.tuples(_WORD, st.tuples(_FLOAT, _FLOAT, _FLOAT)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.sampled_from(["binary", "text", "glove"]),
)
_ANALOGY = _joined(*[_WORD] * 4) | st.sampled_from([": capitals", "# note", ""])
_SIMILARITY = _joined(_WORD, _WORD, st.sampled_from(["1", "7.5", "-.5e1", "0,5", "score"]))
_SENTENCE = st.lists(_WORD, max_size=12).map(" ".join)


def vectors(path, _):
    if (model := unless_refused(dt.read_word2vec, path)) is None:
        return False
    assert model.vectors_.shape[0] == len(set(model.words_))
    assert np.isfinite(model.vectors_).all()
    lines = [line.split() for line in path.read_bytes().split(b"\n") if line.strip()]
    for word, vector in zip(model.words_, model.vectors_, strict=True):
        spelt = [word.encode(), b"\xef\xbb\xbf" + word.encode()]
        rows = [line[1:] for line in lines if line[0] in spelt and len(line) == len(vector) + 1]
        if vector.tobytes() not in path.read_bytes() and len(word.encode().split()) == 1:
            assert any(_spells(row, vector) for row in rows)
    return True


def _spells(cells, vector):
    try:
        return np.array_equal(np.array(list(map(float, cells)), np.float32), vector)
    except ValueError:
        return False


def analogies(path, _):
    unless_refused(word_tests.holds_analogies, path)
    questions = unless_refused(word_tests.read_analogies, path)
    assert all(len(four) == 4 and all(four) for _, four in questions or ())
    return questions is not None


def similarities(path, _):
    pairs = unless_refused(word_tests.read_similarities, path)
    assert all(first and second and np.isfinite(score) for first, second, score in pairs or ())
    return pairs is not None


def _sentences(path, n_bytes):
    """Blocks are joined as the corpus joins them: each one's last line runs on into the next."""
    sentences = [[]]
    with mock.patch.object(text, "REACH_BYTES", 24):
        for block in cut_blocks(find_files(path), n_bytes):
            tokens = Tokenizer()(text.read_lines([block]))
            words = np.array(tokens.words.to_pylist(), object)[tokens.codes]
            first, *others = (line.tolist() for line in np.split(words, tokens.ends[:-1]))
            sentences[-1:] = [sentences[-1] + first, *others]
    return list(filter(None, sentences))


def running_text(path, n_blocks):
    data = path.read_bytes()
    if (found := unless_refused(_sentences, path, block_size(data, n_blocks))) is None:
        return False
    lines = re.split("[\r\n]", data.decode())
    expected = [words for line in lines if (words := line.lstrip("\ufeff").split())]
    # A block that starts in the middle of a line may lose a byte-order mark there.
    assert found == expected or re.search("[ \t]\ufeff", data.decode())
    return True


CASES = st.tuples(
    st.one_of(
        st.tuples(st.just("vectors"), damaged(_VECTORS, [b"65536", b" 1.5"])),
        st.tuples(st.just("vectors"), damaged(_VECTORS)),
        st.tuples(st.just("analogies"), damaged(lines_of(_ANALOGY, 4))),
        st.tuples(st.just("similarities"), damaged(lines_of(_SIMILARITY, 4))),
        st.tuples(st.just("running_text"), damaged(lines_of(_SENTENCE, 4))),
    ),
    st.integers(1, 6),
)
_CHECKS = {each.__name__: each for each in (vectors, analogies, similarities, running_text)}


def check(case, folder):
    (kind, data), n_blocks = case
    return f"{kind} {'read' if _CHECKS[kind](written(folder, data), n_blocks) else 'refused'}"
