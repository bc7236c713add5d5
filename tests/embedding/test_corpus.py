"""However the same sentences arrive, they give the same model."""

import gzip
import lzma
from collections import Counter

import dask.bag as db
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone

import dasktrain as dt
from dasktrain.io import files, text
from tests.embedding.texts import as_text, assert_same, make, on_all, purity, topics

SENTENCES = topics()
TEXT = as_text(SENTENCES)
LINES = TEXT.splitlines()


def fit(corpus, **params):
    return make("skipgram", **{"epochs": 1, "n_shards": 2, **params}).fit(corpus)


@pytest.fixture(scope="module")
def expected():
    return fit(SENTENCES)


IN_PYTHON = {
    "strings": lambda: LINES,
    "generator": lambda: (tuple(sentence) for sentence in SENTENCES),
    "mixture": lambda: [LINES[0], None, [], "", *SENTENCES[1:]],
    "arrow": lambda: pa.chunked_array([LINES]),
    "array": lambda: np.array(LINES),
    "table of words": lambda: np.array(SENTENCES),
    "series": lambda: pd.Series([*LINES, None]),
    "series of lists": lambda: pd.Series([np.nan, *SENTENCES]),
    "frame": lambda: pd.DataFrame({"text": LINES}),
    "bag": lambda: db.from_sequence(LINES, npartitions=11),
    "bag of lists": lambda: db.from_sequence(LINES, npartitions=3).map(str.split),
    "empty partitions": lambda: db.from_sequence(["x"] * 3000 + LINES, 1000).filter("x".__ne__),
    "dask series": lambda: dd.from_pandas(pd.DataFrame({"text": [None, *LINES]}), 7)["text"],
}


@pytest.mark.parametrize("form", IN_PYTHON)
def test_sentences_in_python(form, expected):
    assert_same(fit(IN_PYTHON[form]()), expected)


ON_DISK = {
    "plain.txt": TEXT.encode(),
    "windows.txt": ("\ufeff" + TEXT.replace("\n", "\r\n").strip()).encode(),
    "mac.txt": TEXT.replace("\n", "\r").encode(),
    "loose.txt": TEXT.replace(" ", " \t\u00a0").replace("\n", " \n\n  ").encode(),
    "packed.gz": gzip.compress(TEXT.encode()),
    "packed.xz": lzma.compress(TEXT.encode(), preset=0),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks then end in the middle of lines, and compressed text is unpacked to be cut."""
    monkeypatch.setattr(text, "_BLOCK_BYTES", 3001)
    monkeypatch.setattr(text, "REACH_BYTES", 16)
    monkeypatch.setattr(files, "_SMALL_BYTES", 1000)


@pytest.mark.parametrize("name", ON_DISK)
def test_files(name, expected, tmp_path, request):
    (tmp_path / name).write_bytes(ON_DISK[name])
    assert_same(fit(tmp_path / name), expected)
    request.getfixturevalue("small_blocks")
    assert_same(fit(str(tmp_path / name)), expected)


def test_folders_globs_lists_and_urls(expected, tmp_path):
    paths = [tmp_path / f"part-{i}.txt" for i in range(25)]
    for i, path in enumerate(paths):
        path.write_text("\n".join(LINES[100 * i : 100 * i + 100]))
    (tmp_path / "_SUCCESS").write_text("not text")
    (tmp_path / "part-99.txt").touch()
    with fsspec.open(url := f"memory://{tmp_path.name}/text", "w") as file:
        file.write(TEXT)
    for corpus in (tmp_path, f"{tmp_path}/part-*", paths, dt.TextFiles(map(str, paths)), url):
        assert_same(fit(corpus), expected)


@on_all
@pytest.mark.parametrize("length", [3, None], ids=["three-word lines", "one line"])
def test_every_token_trains(algorithm, length, tmp_path, small_blocks):
    words = [word for sentence in topics(4000, length=6) for word in sentence]
    lines = [words[i : i + length] for i in range(0, len(words), length)] if length else [words]
    (tmp_path / "text").write_text(as_text(lines))
    every = {} if algorithm == "glove" else {"sample": 0, "window": 1}
    model = make(algorithm, epochs=5, **every).fit(tmp_path / "text")
    assert purity(model) > 0.95
    assert model.report_.n_shards == 3
    n_sentences = len(lines) if length else 6  # one for each page
    expected = {"cbow": len(words), "skipgram": 2 * (len(words) - n_sentences)}
    if algorithm in expected:
        assert (model.report_.rounds["examples"] == expected[algorithm]).all()


def test_the_vocabulary_is_counted_sorted_and_capped(expected):
    counts = Counter(TEXT.split())
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    assert expected.words_.tolist() == ranked
    assert expected.counts_.tolist() == [counts[word] for word in ranked]
    assert fit(LINES, max_vocab_size=40).words_.tolist() == ranked[:40]
    assert fit(LINES, min_count=200).words_.tolist() == [w for w in ranked if counts[w] >= 200]


def test_any_script_is_kept_as_written(tmp_path, small_blocks):
    words = [
        "Straße",
        "STRASSE",
        "мир",
        "世界",
        "e\u0301",
        "\u00e9",
        "🙂",
        "007",
        "7",
        "nan",
        "<b>",
    ]
    (tmp_path / "text").write_text(as_text([words] * 200), encoding="utf-8")
    assert sorted(fit(tmp_path / "text").words_) == sorted(words)
    assert "New York" in fit([["New York", "is", "large"]], sample=0)


def test_the_word_pattern_keeps_marks_and_lower_case_is_pythons():
    model = fit(
        ["“हिन्दी भाषा”, ΟΔΟΣ! Don't re-do (it)."],
        token_pattern=dt.WORD_PATTERN,
        lowercase=True,
        sample=0,
    )
    assert set(model.words_) == {"हिन्दी", "भाषा", "ΟΔΟΣ".lower(), "don't", "re-do", "it"}


def test_fit_transform_reads_an_iterator_once_and_refuses_files(expected):
    np.testing.assert_array_equal(
        clone(expected).fit_transform(iter(LINES)), expected.transform(LINES)
    )
    with pytest.raises(ValueError, match="read_text"):
        clone(expected).fit_transform(dt.TextFiles("no such file"))


def test_tokenizers(expected, tmp_path):
    noisy = [", ".join(sentence).upper() + "." for sentence in SENTENCES]
    (tmp_path / "text").write_text("\n".join(noisy))
    for params in (
        {"token_pattern": r"(\w)(\w+)", "lowercase": True},
        {"token_pattern": dt.WORD_PATTERN, "lowercase": True},
        {"tokenizer": lambda line: iter(line[:-1].lower().split(", "))},
    ):
        for corpus in (noisy, tmp_path / "text"):
            assert_same(model := fit(corpus, **params), expected)
        np.testing.assert_array_equal(model.transform(noisy[:3]), expected.transform(LINES[:3]))


def test_a_tokenizer_sees_each_line_once_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 3001)
    monkeypatch.setattr(text, "REACH_BYTES", 1000)
    (tmp_path / "text").write_text(TEXT)
    seen = []
    fit(tmp_path / "text", epochs=2, tokenizer=lambda line: seen.append(line) or line.split())
    assert sorted(seen) == sorted(LINES)


@pytest.mark.parametrize(
    ("corpus", "params", "message"),
    [
        ([], {}, "corpus is empty"),
        (["", " ", None], {}, "corpus is empty"),
        (["a b", "a c"], {"min_count": 5}, "min_count=5 leaves the vocabulary empty.*than 2 times"),
        (["a.txt", "b.txt"], {"min_count": 5}, "to list files"),
        (["a", "b", "a"], {}, "No sentence has two words"),
        ([b"a b"], {}, "type bytes. Decode"),
        ([["a", b"\xff"]], {}, "list of words that are strings"),
        ([[1, 2, 3]], {}, "list of words that are strings"),
        (["a \ud800"], {}, "surrogates"),
        (pd.Series(SENTENCES).astype(str), {}, "convert-string"),
        (7, {}, "must be a path"),
        (pd.DataFrame({"a": ["x y"], "b": ["z"]}), {}, r"columns \['a', 'b'\]"),
        (["a b"], {"tokenizer": str.lower}, "must return a list of words"),
        (["a b"], {"tokenizer": str.split, "token_pattern": "a"}, "not both"),
        (["a b"], {"token_pattern": "("}, "regular expression"),
        (["a b"], {"window": 0}, "'window' parameter"),
    ],
)
def test_bad_input_is_named(corpus, params, message):
    with pytest.raises(ValueError, match=message):
        fit(corpus, **params)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "corpus is empty"),
        (TEXT.encode() + "café au lait".encode("latin-1"), f"text is not UTF-8.*{len(TEXT) + 3:,}"),
        (TEXT.encode("utf-16"), "text is not UTF-8"),
        (TEXT.encode("utf-16-le"), "text is not UTF-8"),
        (b"a" * 10_000, "without a space"),
    ],
    ids=["empty", "latin-1", "utf-16", "unmarked utf-16", "no spaces"],
)
def test_bad_files_are_named(content, message, tmp_path, small_blocks):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        fit(tmp_path / "text")
