"""Tables of many files: listing, partition directories, differing columns, filters and URLs."""

import bz2
import datetime
import decimal
import functools
import gzip
import http.server
import lzma
import threading
import traceback

import dask
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dasktrain as dt
from dasktrain.io.files import find_files
from tests.io.test_table import values

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=2),
}


@pytest.fixture(autouse=True)
def use_one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.suffix[1:]](pd.DataFrame(columns), path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_partitions_and_columns_that_some_files_lack(suffix, tmp_path):
    write_table(tmp_path / f"day=1/shop=a%2Fb/0.{suffix}", n=[1], old=[True])
    write_table(tmp_path / f"day=2/shop=007/0.{suffix}", new=[2**60 + 1], n=[2])
    write_table(tmp_path / f"day=__HIVE_DEFAULT_PARTITION__/shop=7/0.{suffix}", n=[3])
    frame = dt.read_table(tmp_path)
    assert values(frame) == {
        "n": [1, 2, 3],
        "old": [True, None, None],
        "new": [None, 2**60 + 1, None],
        "day": [1, 2, None],
        "shop": ["a/b", "007", "7"],
    }
    assert values(frame[["new"]]) == {"new": [None, 2**60 + 1, None]}
    assert values(dt.read_table(tmp_path, columns=["day"])) == {"day": [1, 2, None]}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(("other", "convert"), [(7.0, int), (0.5, str)])
def test_long_ids_beside_a_file_of_floats(suffix, other, convert, tmp_path):
    write_table(tmp_path / f"0.{suffix}", id=[2**60 + 1, 2**60 + 2], n=0)
    write_table(tmp_path / f"1.{suffix}", id=[other, None], n=0)
    assert values(dt.read_table(tmp_path))["id"] == [
        *map(convert, [2**60 + 1, 2**60 + 2, other]),
        None,
    ]


def test_parquet_types_that_would_lose_values(tmp_path):
    columns = {
        "id": pa.array([decimal.Decimal(2**60 + 1)], pa.decimal128(38, 10)),
        "price": pa.array([decimal.Decimal("0.5")], pa.decimal128(38, 10)),
        "end": pa.array([datetime.datetime(3000, 1, 1)]),
    }
    path = tmp_path / "t.parquet.gz"
    pq.write_table(pa.table(columns), path, compression="gzip", flavor="spark", store_schema=False)
    assert values(dt.read_table(path)) == {
        "id": [2**60 + 1],
        "price": [0.5],
        "end": [datetime.datetime(3000, 1, 1)],
    }


def test_blocksize_counts_decoded_bytes(tmp_path):
    pq.write_table(pa.table({"text": ["x" * 1000] * 4000}), tmp_path / "t", row_group_size=100)
    assert dt.read_table(tmp_path / "t", blocksize=500_000).npartitions == 10


@pytest.mark.parametrize("suffix", WRITERS)
def test_filters_return_exactly_the_matching_rows(suffix, tmp_path):
    for day in (1, 2):
        write_table(
            tmp_path / f"day={day}/0.{suffix}", n=range(day * 10, day * 10 + 4), tag=[*"abab"]
        )
    write_table(tmp_path / f"day=3/0.{suffix}", n=[30])
    for filters, expected in [
        ([("day", "==", 2), ("n", ">", 20)], [21, 22, 23]),
        ([[("day", ">", 2)], [("tag", "in", {"b"}), ("n", "<=", 13)]], [11, 13, 30]),
        ([("tag", "!=", "a")], [11, 13, 21, 23]),
        ([("tag", "not in", ["a", "b"])], [30]),
        ([("day", "in", [])], []),
        ([("n", "=", 99)], []),
    ]:
        assert values(dt.read_table(tmp_path, columns=["n"], filters=filters)) == {"n": expected}
    (tmp_path / f"day=1/0.{suffix}").write_bytes(b"\xff")  # so it must not be opened
    assert len(dt.read_table(tmp_path, filters=[("day", "!=", 1)])) == 5


def test_filters_skip_row_groups_and_keep_the_order(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(400_000)}), tmp_path / "t", row_group_size=100_000)
    read_row_groups, indices = pq.ParquetFile.read_row_groups, set()

    def record_indices(self, groups, *args, **options):
        indices.update(groups)
        return read_row_groups(self, groups, *args, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", record_indices)
    table = dt.read_table(tmp_path / "t", filters=[("n", ">=", 250_000)]).compute()
    assert (table["n"].tolist(), indices) == (list(range(250_000, 400_000)), {2, 3})


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("n > 1", "filters must be a list"),
        ([("n", "~", 1)], "filters must be a list"),
        ([("tag", "in", "ab")], "filters must be a list"),
        ([("m", "=", 1)], "no column 'm'"),
        ([("n", "=", "1")], "type is int64"),
        ([("month", "in", [1])], "type is string"),
    ],
)
def test_bad_filters(filters, message, tmp_path):
    write_table(tmp_path / "month=01/0.parquet", n=[1], tag=["a"])
    with pytest.raises(ValueError, match=message):
        dt.read_table(tmp_path, filters=filters)


def test_partition_columns_have_no_role_by_position(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1/0.txt").write_text("1 2\n")
    assert values(dt.read_ratings(tmp_path)) == {"user": [1], "item": [2]}


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.csv", "/*/*.csv", "/*/**"])
def test_hidden_directories_are_skipped(pattern, tmp_path):
    names = ["_k=1/0.csv", "a/0.csv", "a/.old/0.csv", "_temporary/0.csv", "__MACOSX/0.csv"]
    for name in names:
        write_table(tmp_path / "_root" / name, n=[1])
    paths = [file.path for file in find_files(f"{tmp_path}/_root{pattern}")]
    assert paths == [f"{tmp_path}/_root/{name}" for name in names[:2]]


@pytest.mark.parametrize("pattern", ["", "/t/data/day=1", "/**/*.parquet"])
@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Hudi", ".hoodie/x"),
        ("Iceberg", "metadata/v1.metadata.json"),
    ],
)
def test_tables_with_a_transaction_log_are_rejected(name, log, pattern, tmp_path):
    write_table(path := tmp_path / "t/data/day=1/0.parquet", n=[1])
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    with pytest.raises(ValueError, match=name):
        dt.read_table(f"{tmp_path}{pattern}")
    assert len(dt.read_table([path])) == 1


@pytest.fixture
def get_signed_url(tmp_path):
    pytest.importorskip("aiohttp")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda name: f"http://127.0.0.1:{server.server_port}/{name}?a=/k=1/*&sig=f00dfeed"
        server.shutdown()


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_signed_url_is_decompressed(suffix, codec, get_signed_url, tmp_path):
    (tmp_path / f"t.{suffix}").write_bytes(codec.compress(b"a,b\n1,2\n"))
    frame = dt.read_table(get_signed_url(f"t.{suffix}"))
    assert values(frame) == {"a": [1], "b": [2]}
    assert "f00dfeed" not in f"{frame!r} {frame.expr!r} {dict(frame.dask)!r}"


@pytest.mark.parametrize("name", ["absent", "malformed", "corrupt.gz"])
@pytest.mark.parametrize("reader", ["table", "ratings", "edges", "criteo", "svmlight", "word2vec"])
def test_errors_do_not_show_a_signature(reader, name, get_signed_url, tmp_path):
    for written in ("malformed", "corrupt.gz"):
        (tmp_path / written).write_text("1,2\n3,4\n5,6,7\n")
    with pytest.raises((ValueError, OSError), match=name) as raised:
        getattr(dt, f"read_{reader}")(get_signed_url(name))
    assert "f00dfeed" not in "".join(traceback.format_exception(raised.value))
