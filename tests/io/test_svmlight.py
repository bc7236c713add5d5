import bz2
import gc
import gzip
import lzma
import zipfile

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_svmlight_file

import dasktrain as dt
from dasktrain.io import files, svmlight
from tests.helpers import lazy, planted, without_sizes

CLEAN = b"1 1:0.5 3:2\n-1\n1 2:-1000\n"
ROWS, LABELS = [[0.5, 0, 2], [0, 0, 0], [0, -1000, 0]], [1, -1, 1]


def read(path, **options):
    X, y = dask.compute(*dt.read_svmlight(path, **options))
    return X.todense().tolist(), y.tolist()


def write(folder, text, name="rows.svm"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(text)
    return folder / name


@pytest.mark.parametrize("blocksize", [None, 1, 7])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN[:-1],
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b" ", b" \t ").replace(b"\n", b" \n\n \n"),
        b"\xef\xbb\xbf" + CLEAN,
        b"# caf\xe9\n+1 qid:7 1:.5 3:2. # 9:9\n-1.0 qid:7#\n  1e0 2:-1E+3\n",
        b"1 0:0.5 2:2\n-1\n1 1:-1000\n",
    ],
)
def test_ordinary_forms(tmp_path, text, blocksize):
    assert read(write(tmp_path, text), blocksize=blocksize) == (ROWS, LABELS)


@pytest.mark.parametrize("blocksize", [None, 8])
@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("GZ", gzip)]
)
def test_compressed(tmp_path, suffix, codec, blocksize):
    packed = codec.compress(CLEAN)
    assert read(write(tmp_path, packed, f"rows.{suffix}"), blocksize=blocksize) == (ROWS, LABELS)
    with pytest.raises(ValueError, match=f"short.{suffix} cannot be read as"):
        read(write(tmp_path, packed[:-9], f"short.{suffix}"), blocksize=blocksize)


def test_a_large_stream_is_unpacked_once_and_cleaned_up(tmp_path, monkeypatch):
    path, unpacked, unpack = (
        write(tmp_path, gzip.compress(CLEAN * 1000), "rows.gz"),
        [],
        files.DecodedCopies._write,
    )
    monkeypatch.setattr(files.DecodedCopies, "_write", lambda *args: unpacked.append(unpack(*args)))
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        X, y = dt.read_svmlight(path, blocksize=1000)
    assert X.numblocks[0] > 20
    assert dt.LogisticRegression().fit(X, y).score(X, y) == 1
    assert len(unpacked) == 1
    del X, y
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_workers_that_cannot_see_the_copy_make_their_own(tmp_path, client):
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        _, y = dt.read_svmlight(write(tmp_path, gzip.compress(CLEAN * 10), "rows.gz"), blocksize=50)
    (tmp_path / "scratch").rename(tmp_path / "elsewhere")
    assert y.compute().tolist() == LABELS * 10
    assert not (tmp_path / "scratch").exists()


def test_folders_globs_lists_and_urls(tmp_path):
    lines = CLEAN.splitlines(keepends=True)
    paths = [
        write(tmp_path, line, f"parts/part-{n}") for n, line in zip((1, 2, 10), lines, strict=True)
    ]
    for name in ("_SUCCESS", ".part-1.crc", "_temporary/part-3"):
        write(tmp_path, b"not data", f"parts/{name}")
    write(tmp_path, b"", "parts/part-0")
    for path in (
        tmp_path / "parts",
        f"{tmp_path}/parts/",
        f"{tmp_path}/parts/*",
        paths,
        f"file://{tmp_path}/parts",
    ):
        assert read(path) == (ROWS, LABELS)
    assert read(write(tmp_path, CLEAN, "rows[1].svm")) == (ROWS, LABELS)
    dt.write_svmlight(ROWS, LABELS, "memory://rows.svm")
    assert read("memory://rows.svm") == (ROWS, LABELS)


@pytest.mark.parametrize("blocksize", [None, 10])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("label 1:2", "must start with a label"),
        ("1:2 3:4", "must start with a label"),
        ("1,2 1:2", "has a comma"),
        ("1 2", "expected index:value"),
        ("1 -2:1", "expected index:value"),
        ("1 2:", "not a number"),
        ("1 2:1,5", "not a number"),
        ("1 3:1 2:1", "must increase"),
        ("1 2:1 2:1", "must increase"),
        ("1 2147483647:1", "past the limit"),
        ("1 18446744073709551617:1", "past the limit"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, message, blocksize):
    paths = [
        write(tmp_path, CLEAN),
        write(tmp_path, CLEAN + f"\r\n{line}\r\n".encode() + CLEAN, "bad"),
    ]
    with pytest.raises(ValueError, match=f"bad, line 5: .*{message}.*'{line}'"):
        dt.read_svmlight(paths, blocksize=blocksize)


def test_lines_past_the_limit_are_refused(tmp_path, monkeypatch):
    for module in (files, svmlight):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 50)
    with pytest.raises(ValueError, match="line 4: the line is longer than the limit"):
        dt.read_svmlight(write(tmp_path, CLEAN + b"1 1:" + b"0" * 500), blocksize=20)
    with pytest.raises(ValueError, match="bare carriage return"):
        dt.read_svmlight(write(tmp_path, b"1 1:1\r" * 100), blocksize=20)


def test_no_member_of_a_zip_archive_is_left_out(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("a", CLEAN)
        archive.writestr("b", CLEAN)
    with pytest.raises(ValueError, match="zip archive") as refusal:
        dt.read_svmlight(tmp_path / "rows.zip")
    assert read(str(refusal.value).split("'")[1]) == (ROWS * 2, LABELS * 2)


def test_width_and_base(tmp_path):
    path = write(tmp_path, CLEAN)
    assert read(path, n_features=5, zero_based=True)[0][0] == [0, 0.5, 0, 2, 0]
    assert read(path, n_features=2, drop_extra=True)[0] == [row[:2] for row in ROWS]
    assert dt.read_svmlight(path, dtype=np.float32)[0].compute().dtype == np.float32
    with pytest.raises(ValueError, match=r"3 columns, but n_features=2.*drop_extra"):
        read(path, n_features=2)
    with pytest.raises(ValueError, match="uses index 0"):
        read(write(tmp_path, b"1 0:1"), zero_based=False)
    with pytest.warns(UserWarning, match="uses index 0.*left out"):
        assert read(write(tmp_path, b"1 0:1 1:2"), zero_based=False, drop_extra=True)[0] == [[2]]


def test_missing_empty_and_changed_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="matches no file"):
        dt.read_svmlight(tmp_path / "*.svm")
    with pytest.raises(ValueError, match="has no rows"):
        dt.read_svmlight(write(tmp_path, b"# nothing\n"))
    X, _ = dt.read_svmlight(write(tmp_path, CLEAN))
    write(tmp_path, CLEAN.replace(b"3:2", b"9:2"))
    with pytest.raises(ValueError, match="has changed"):
        X.compute()


@pytest.mark.parametrize("name", ["rows.svm", "rows.gz", "rows.bz2"])
@pytest.mark.parametrize(
    "form", [sp.csr_array, lambda X: without_sizes(lazy(X, ((0, 70, 230), -1)))]
)
def test_what_we_write_scikit_learn_reads_exactly(tmp_path, name, form):
    X, y = planted(n_classes=0)
    X *= np.exp(np.random.default_rng(0).normal(size=X.shape) * 30)
    X[:3] = 0
    dt.write_svmlight(form(X), da.from_array(y, 41), tmp_path / name)
    X_peer, y_peer = load_svmlight_file(tmp_path / name)
    assert (
        (X_peer.toarray().tolist(), y_peer.tolist())
        == (X.tolist(), y.tolist())
        == read(tmp_path / name)
    )


@pytest.mark.parametrize("text", [b"1 0:1 2:1\n", b"1 1:1 2:1\n"])
def test_writing_keeps_the_index_base_of_the_source(tmp_path, text):
    dt.write_svmlight(*dt.read_svmlight(write(tmp_path, text)), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == text


def test_labels_that_would_be_rounded_are_refused(tmp_path):
    with pytest.raises(ValueError, match="would round"):
        dt.write_svmlight([[1], [1]], np.array([2**60, 2**60 + 1]), tmp_path / "rows")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = write(tmp_path, CLEAN)
    with pytest.raises(ValueError, match="NaN"):
        dt.write_svmlight(da.from_array(np.array([[1.0]] * 9 + [[np.nan]]), 1), np.ones(10), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [CLEAN]


@pytest.mark.realdata
def test_public_files_read_as_in_scikit_learn(real_data):
    for path in [*real_data.glob("libsvm/*/*"), *real_data.glob("formats/svmlight/*")]:
        if "invalid" in path.name or "multilabel" in path.name:
            with pytest.raises(ValueError, match=f"{path.name}, line"):
                dt.read_svmlight(path)
            continue
        (X, y), (X_peer, y_peer) = dask.compute(*dt.read_svmlight(path)), load_svmlight_file(path)
        assert (X.to_scipy_sparse() != X_peer).nnz == 0
        np.testing.assert_array_equal(y, y_peer)


def test_a_model_with_no_index_base_refuses_a_file_that_fits_both(tmp_path):
    model = dt.LinearRegression(fit_intercept=False).fit(np.eye(3), [1.0, 2.0, 3.0])
    (path := tmp_path / "test.svm").write_text("0 1:1\n")
    with pytest.raises(ValueError, match="could be 0-based or 1-based"):
        model.predict(dt.read_svmlight(path, 3)[0])
    assert model.predict(dt.read_svmlight(path, 3, True)[0]).compute() == pytest.approx([2])
    path.write_text("0 3:1\n")
    assert model.predict(dt.read_svmlight(path, 3)[0]).compute() == pytest.approx([3])
