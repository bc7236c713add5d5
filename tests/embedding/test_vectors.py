"""Using vectors, and their files, with gensim as the independent answer."""

import functools
import json

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import dasktrain as dt
from pipelines.benchmarks import gensim_peer
from tests.embedding.texts import as_text, assert_same, make, topics

SENTENCES = [*topics(), *[["T0W0", "мир", "世界", "=cmd"]] * 5]


@pytest.fixture(scope="module")
def gensim():
    if not gensim_peer.is_installed():
        pytest.skip(gensim_peer.MISSING_REASON)
    with gensim_peer.start_gensim() as call_function:
        yield call_function


@pytest.fixture(scope="module")
def model():
    return make("skipgram").fit(SENTENCES)


@pytest.fixture(scope="module")
def peer(model, gensim):
    """Calls a method of gensim's KeyedVectors, which hold the model's vectors."""
    return functools.partial(gensim, "query_vectors", model.words_.tolist(), model.vectors_)


def assert_same_answer(ours, theirs):
    assert ours.index.tolist() == [word for word, _ in theirs]
    np.testing.assert_allclose(ours, [score for _, score in theirs], atol=1e-5)


def test_queries(model, peer):
    assert_same_answer(model.most_similar("t1w1"), peer("most_similar", "t1w1"))
    analogy = peer("most_similar", ["t1w2", "t2w1"], ["t1w1"], topn=3)
    assert_same_answer(model.analogy("t1w1", "t1w2", "t2w1", k=3), analogy)
    vector = peer("get_vector", "мир")
    assert_same_answer(model.most_similar(vector, k=4), peer("most_similar", [vector], topn=4))
    assert model.similarity("t1w1", "t3w0") == pytest.approx(
        peer("similarity", "t1w1", "t3w0"), abs=1e-6
    )
    assert len(model.most_similar("t1w1", k=10**6)) == len(model.words_) - 1
    assert model.vector(["мир", "t1w1"]).tolist() == peer("__getitem__", ["мир", "t1w1"]).tolist()


def test_bad_queries(model):
    with pytest.raises(KeyError, match=r"'T1W1' is not among the 100 words.*Close to it: \['t1w1'"):
        model.most_similar("T1W1")
    with pytest.raises(ValueError, match="'zebra' is not among"):
        model.similarity("t1w1", "zebra")
    with pytest.raises(ValueError, match="20 finite numbers"):
        model.most_similar(np.ones(3))
    with pytest.raises(ValueError, match="vector of zeros"):
        model.most_similar([0.0] * 20, None)
    with pytest.raises(ValueError, match="k=5"):
        model.most_similar("t1w1", 5)
    with pytest.raises(NotFittedError):
        dt.GloVe().most_similar("a")


def test_scores(model, peer, tmp_path):
    rng, words = np.random.default_rng(0), [*model.words_, "zebra"]
    asked = [rng.choice(words, 3, replace=False).tolist() for _ in range(300)]
    answers = [
        model.analogy(*q).index[i % 2] if "zebra" not in q else "a" for i, q in enumerate(asked)
    ]
    lines = [" ".join([*q, answer]).upper() for q, answer in zip(asked, answers, strict=True)]
    (tmp_path / "a").write_text("\n".join([": one", *lines[:100], ": two", *lines[100:]]), "utf-8")
    ours = model.score_analogies(tmp_path / "a", n_words=98)
    score, sections = peer("evaluate_word_analogies", str(tmp_path / "a"), restrict_vocab=98)
    assert 0.2 < ours.score == pytest.approx(score)
    sizes = [len(each["correct"]) + len(each["incorrect"]) for each in sections]
    assert [*ours.sections["n_used"], ours.n_used, ours.n_total] == [*sizes, 300]
    rows = [f"{a}\t{b}\t{rng.random():.3f}" for a, b, _ in asked]
    (tmp_path / "s").write_text("\n".join(["# word 1\tword 2\tscore", *rows]), "utf-8")
    found = model.score_similarities(tmp_path / "s")
    assert found.score == pytest.approx(
        peer("evaluate_word_pairs", str(tmp_path / "s"))[1][0], abs=1e-4
    )
    for separator, mark in [(",", "."), (";", ","), (" ", ".")]:
        text = "\r\n".join(["\ufeffA title", "", "a\tb\tmean", *rows, ""])
        (tmp_path / "s").write_text(text.replace("\t", separator).replace(".", mark), "utf-8")
        assert model.score_similarities(tmp_path / "s") == found
    with pytest.raises(ValueError, match="line 1 is not four words"):
        model.score_analogies(tmp_path / "s")
    (tmp_path / "s").write_text("\n".join(["t1w1\tt1w2\tNaN", *rows]), "utf-8")
    with pytest.raises(ValueError, match="line 1 is not two words and a score"):
        model.score_similarities(tmp_path / "s")
    (tmp_path / "a").write_text("a b c d")
    with pytest.raises(ValueError, match="None of the 1 questions"):
        model.score_analogies(tmp_path / "a")


def test_transform_gives_mean_vectors(model):
    documents = ["t1w1 zebra t2w2 t1w1", "", None, "zebra", "мир"]
    expected = np.zeros((5, 20), np.float32)
    expected[[0, 4]] = model.vector(["t1w1", "t2w2", "t1w1"]).mean(axis=0), model.vector("мир")
    split = [document and document.split() for document in documents]
    for given in (documents, split, pd.DataFrame({"text": documents})):
        np.testing.assert_allclose(model.transform(given), expected, atol=1e-6)
    for lazy in (db.from_sequence(documents, 2), dd.from_pandas(pd.Series(documents), 2)):
        found = model.transform(lazy)
        assert isinstance(found, da.Array)
        np.testing.assert_allclose(found.compute(), expected, atol=1e-6)
    assert model.transform([]).shape == (0, 20)
    with pytest.raises(ValueError, match="Put a single document in a list"):
        model.transform("t1w1 t2w2")


def test_in_a_pipeline(model, tmp_path):
    table = pd.DataFrame({"text": as_text(SENTENCES[:2500]).splitlines()})
    table["topic"] = np.arange(2500) * 8 // 2500
    lazy = dd.from_pandas(table, 3)
    pipeline = make_pipeline(make("cbow"), dt.LogisticRegression()).fit(lazy["text"], lazy["topic"])
    dt.save(pipeline, tmp_path / "model")
    assert dt.load(tmp_path / "model").score(table["text"], table["topic"]) > 0.99
    model.write_word2vec(tmp_path / "vectors")
    frozen = make_pipeline(dt.read_word2vec(tmp_path / "vectors"), dt.LogisticRegression())
    assert cross_val_score(frozen, table["text"], table["topic"], cv=2).min() > 0.99


def test_a_saved_model_asks_for_its_tokenizer(tmp_path):
    model = make("cbow", tokenizer=lambda text: text.split(","), sample=0).fit(["a b,c"])
    dt.save(model, tmp_path / "model")
    loaded = dt.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.transform([["a b"]]), model.transform(["a b"]))
    with pytest.raises(ValueError, match=r"set_params\(tokenizer"):
        loaded.transform(["a b"])
    with pytest.raises(ValueError, match="a space in it, such as 'a b'"):
        model.write_word2vec(tmp_path / "vectors")


@pytest.mark.parametrize("name", ["v.txt", "v.bin", "v.vec.gz", "v.bin.bz2", "v.bin.xz"])
def test_gensim_reads_our_files_and_we_read_gensims(model, gensim, peer, name, tmp_path):
    path, binary = str(tmp_path / name), ".bin" in name
    model.write_word2vec(path)
    words, vectors = gensim("load_vectors", path, binary=binary)
    assert words == model.words_.tolist()
    np.testing.assert_array_equal(vectors, model.vectors_)
    assert_same(dt.read_word2vec(path), model)
    peer("save_word2vec_format", path, binary=binary)
    assert_same(dt.read_word2vec(path), model)
    assert dt.read_word2vec(path, limit=7).vectors_.shape == (7, 20)


def test_published_files(real_data, gensim):
    for path in (real_data / "formats/word2vec").iterdir():
        how = {"binary": path.suffix == ".bin", "no_header": "glove" in path.name}
        ours = dt.read_word2vec(path)
        words, vectors = gensim("load_vectors", str(path), **how)
        assert ours.words_.tolist() == words
        np.testing.assert_array_equal(ours.vectors_, vectors)


def test_short_binary_vectors_are_never_taken_for_text(tmp_path):
    for size in (1, 2):
        for first in (b"1\n\x00?", b"1 2\n", b"\n\n\n?", b"\0\0\0\0"):
            vector = (first + b"\0\0\x80?")[: 4 * size]
            (tmp_path / "v").write_bytes(b"2 %d\na %s\nb %s\n" % (size, vector, bytes(4 * size)))
            assert dt.read_word2vec(tmp_path / "v").vectors_[0].tobytes() == vector


def test_loose_text_files(tmp_path):
    (tmp_path / "v").write_bytes(b"\xef\xbb\xbf3 2\r\n\r\na\t1\t2 \r\n. . . 3 4e0\r\na 5 6")
    found = dt.read_word2vec(tmp_path / "v")
    assert (found.words_.tolist(), found.vectors_.tolist()) == (["a", ". . ."], [[1, 2], [3, 4]])
    (tmp_path / "v").write_bytes(b"a\xd0 1 2")
    assert dt.read_word2vec(tmp_path / "v", errors="ignore").words_.tolist() == ["a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no word vectors"),
        (b"3 2\na 1 2\nb 3 4\n", "promises 3 words, and it has 2"),
        (b"2 2\na 1 2\nb 3\n", "line 3 is not a word and 2 numbers: 'b 3'"),
        (b"a 1 2\nb 3 4 5\n", "line 2 is not a word and 2 numbers"),
        (b"a 1 nan\n", "NaN or infinity for 'a'"),
        (b"a 1 2\n\xe9 3 4\n", "not UTF-8"),
        (b"1 2\na \0\0\x80?\0", "stops in the middle"),
        (b"99999999999 99999999999\n", "vectors of size 99999999999"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        dt.read_word2vec(tmp_path / "v")


@pytest.mark.parametrize("kind", ["word2vec --sample 0.01", "glove"])
def test_the_commands(kind, run, tmp_path):
    (tmp_path / "a.txt").write_text(as_text(SENTENCES[:900]), "utf-8")
    (tmp_path / "b.txt").write_text(as_text(SENTENCES[900:]), "utf-8")
    options = "--vector-size 20 --epochs 3 --n-shards 3 --seed 0 --min-count 1 --model m.dt"
    assert "tokens a second" in run(f"fit {kind} a.txt b.txt {options} --vectors v.bin")
    expected = make("glove" if kind == "glove" else "skipgram").fit(SENTENCES)
    assert_same(dt.read_word2vec("v.bin"), expected)
    pd.DataFrame({"id": 1, "Body": as_text(SENTENCES).splitlines()}).to_csv("t.csv", index=False)
    assert "--text" in run(f"fit {kind} t.csv {options}", code=2)
    run(f"fit {kind} t.csv --text body {options}")
    assert_same(dt.load("m.dt"), expected)
    assert len(run("predict m.dt t.csv --text Body").splitlines()) == len(SENTENCES)
    assert "--text" in run("predict m.dt t.csv", code=2)
    assert run("similar v.bin t1w1") == run("similar m.dt t1w1")
    (tmp_path / "new").write_text("t1w1 t1w2\n\nzebra")
    means = np.loadtxt(run("predict m.dt new").splitlines(), np.float32, delimiter=",")
    np.testing.assert_array_equal(means, expected.transform(["t1w1 t1w2", "", ""]))
    assert "'=cmd," in run("similar m.dt мир -k 100")
    assert "not among" in run("similar m.dt t1w1 --minus zebra", code=1)
    (tmp_path / "s").write_text("t1w1 t1w2 9\nt1w1 t2w2 1\nzebra t1w1 3")
    (tmp_path / "q").write_text(": a\nt1w1 t1w2 t2w1 t5w5")
    assert json.loads(run("evaluate m.dt s q --json")) == {
        "s": {"spearman": pytest.approx(1), "used": 2, "total": 3},
        "q": {"accuracy": 0, "used": 1, "total": 1},
    }
