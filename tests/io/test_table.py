import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dasktrain as dt
from dasktrain.io import dialect, files

CLEAN = "name,age,score\nAda,36,1.5\nBo Li,,-2.25\nÉva,7,1000\n"
EXPECTED = {"name": ["Ada", "Bo Li", "Éva"], "age": [36, None, 7], "score": [1.5, -2.25, 1000.0]}


@pytest.fixture
def read(tmp_path):
    def read(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return values(dt.read_table(tmp_path / name, **options))

    return read


def values(frame):
    table = frame.compute()
    assert table.dtypes.equals(frame.dtypes)
    assert table.index.tolist() == list(range(len(table)))
    return table.astype(object).where(table.notna(), None).to_dict("list")


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", ", "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("1000", '"1000"'),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": 'People, "as of" May\n\n' + CLEAN,
    "padded title": "People,,\n,,\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "header repeated": CLEAN.replace("Éva", "name,age,score\nÉva"),
    "marked missing": CLEAN.replace(",,", ",N/A,").replace("36", "+36").replace("1000", "1E3"),
}


@pytest.mark.filterwarnings("ignore:.*of empty cells")
@pytest.mark.parametrize("blocksize", [None, 7])
@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(read, form, blocksize):
    assert read(SAVED_AS[form], blocksize=blocksize) == EXPECTED


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_another_encoding_must_be_named(read, encoding):
    with pytest.raises(ValueError, match=r"not UTF-8 text.*encoding"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), encoding=encoding, blocksize=7) == EXPECTED


def test_a_type_fits_every_partition(tmp_path):
    rows = [f",{i},{i},{i},{i},true" for i in range(100)] + [f"x,0.5,007,{2**64},,FALSE"]
    (tmp_path / "t").write_text("\n".join(["late,real,padded,long,gap,flag", *rows]))
    frame = dt.read_table(tmp_path / "t", blocksize=200)
    assert frame.npartitions > 5
    assert [str(frame.partitions[0].compute()[c].dtype) for c in frame] == [
        *("string", "float64", "string", "string", "Int64", "bool")
    ]
    found = {name: column[-2:] for name, column in values(frame).items()}
    assert found == {
        "late": [None, "x"],
        "real": [99.0, 0.5],
        "padded": ["99", "007"],
        "long": ["99", str(2**64)],
        "gap": [99, None],
        "flag": [True, False],
    }
    assert frame["real"].sum().compute() == 4950.5


def test_values_are_kept_exactly(read):
    found = read(f"id,country,hex,tiny\n{2**63 - 1},NA,25e83198,1e-300\n,DE,1e888888,0.1\n")
    assert found == {
        "id": [2**63 - 1, None],
        "country": ["NA", "DE"],
        "hex": ["25e83198", "1e888888"],
        "tiny": [1e-300, 0.1],
    }


def test_options(read):
    text = "junk\nzip;price;note\n1234;1.234,5;none\n"
    options = {"dtype": {"zip": str}, "decimal": ",", "thousands": ".", "na_values": ["none"]}
    assert read(text, skip_rows=1, **options) == {
        "zip": ["1234"],
        "price": [1234.5],
        "note": [None],
    }
    assert read(CLEAN, columns=["score", "name"]).keys() == {"score", "name"}
    assert read(CLEAN, names=["a", "b", "c"])["a"] == EXPECTED["name"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "1::Toy, The::A|B\n2::Up::C\n",
            {},
            {"0": [1, 2], "1": ["Toy, The", "Up"], "2": ["A|B", "C"]},
        ),
        ("a,x\nb,x\n", {}, {"0": ["a", "b"], "1": ["x", "x"]}),
        ("a,x\nb,y\n", {"header": True}, {"a": ["b"], "x": ["y"]}),
        ("a,x\nb,y\n", {"header": False}, {"0": ["a", "b"], "1": ["x", "y"]}),
        ("2019,2020\n1,2\n", {"header": True}, {"2019": [1], "2020": [2]}),
        (",a\n0,5\n", {}, {"unnamed_0": [0], "a": [5]}),
        (",0,1\n0,5,6\n", {}, {"unnamed_0": [0], "0": [5], "1": [6]}),
        ("2024-01-01,a\n2024-01-02,b\n", {}, {"0": ["2024-01-01", "2024-01-02"], "1": ["a", "b"]}),
        ("a,b\nNA,1\n", {}, {"a": ["NA"], "b": [1]}),
        (
            '1\t"a\n2\tb\n3\t5"\n4\tc\n5\td',
            {},
            {"0": [1, 2, 3, 4, 5], "1": ['"a', "b", '5"', "c", "d"]},
        ),
        ('a,b\n"x \\"y\\", z",1\n', {"escaped_quotes": True}, {"a": ['x "y", z'], "b": [1]}),
        ("id,name\n", {}, {"id": [], "name": []}),
        ('"No" he said\t1\n5" nail\t0\n', {}, {"0": ['"No" he said', '5" nail'], "1": [1, 0]}),
    ],
)
def test_headers_and_their_absence(read, text, options, expected):
    assert read(text, **options) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text('a,"\n\ré;', min_size=1), min_size=1, max_size=8), st.integers(1, 30))
def test_quoted_cells_survive_any_cut(tmp_path_factory, texts, blocksize):
    table = pd.DataFrame({"n": range(len(texts)), "text": [f"<{text}>" for text in texts]})
    table.to_csv(path := tmp_path_factory.mktemp("quoted") / "t.csv", index=False, quoting=2)
    assert values(dt.read_table(path, blocksize=blocksize)) == table.to_dict("list")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN + "a,1\n", {"blocksize": 9}, r"table.csv, line 5: 2 cells where 3 .*'a,1'"),
        (CLEAN + '"a" b,1,2\n', {}, "line 5: text follows a closing quote"),
        (CLEAN + 'a,1,"2\n', {}, "line 5: a quote is never closed"),
        ("Title\n1,2\n3,4\n", {}, "line 1: it has 1 cells.*skip_rows"),
        ("1,5;2,5\n", {}, "',' or by ';'. Pass sep"),
        ('a,b\n"1,234",1\n', {}, "'a' .* numbers written as '1,234'"),
        ("a,b\n5%,1\n", {}, "numbers written as '5%'"),
        (CLEAN + "Total,43,999.25\n", {}, "ends in a row of totals"),
        ("review\nGood, really\nBad, sadly\n", {}, "line 1: it has 1 cells"),
        ("a,unknown,3\nc,4,4\n", {}, "may be a header or data"),
        ("a;b\n1.234;x\n", {}, "may group thousands"),
        ("a,b,c\n1,2\n3,4\n", {}, "line 1: it has 3 cells, and most rows have 2"),
        ("a,a\n1,2\n", {}, "repeated column names"),
        ("\n\n", {}, "has no rows"),
        (CLEAN, {"columns": ["nmae"]}, "no column 'nmae'"),
        (CLEAN, {"dtype": {"name": float}}, "must hold numbers, but has 'Ada'"),
        (CLEAN, {"names": ["a"]}, "3 columns, but 1 names"),
        (CLEAN, {"header": 0}, "header must be True, False or None"),
        (CLEAN, {"na_values": "?"}, "list of strings"),
        (b"PK\x03\x04", {}, "workbook"),
        ('{"a": 1}\n\n{"a": \n', {}, "line 3: Expecting value"),
        ('[{"a": 1}]', {}, "one JSON object"),
        ('{"a": 1}', {"sep": ","}, "sep is for delimited text"),
        ('{"a": 1}{"a": 2}', {}, "line 1: Extra data"),
        ('{"a": 1}\n{"a":\n2}', {}, "line 2: Expecting value"),
        ('{"a": 1}\nnull', {}, "line 2: each line must be one JSON object"),
        ('{"a": "\\ud800"}', {}, "line 1: .*surrogates"),
        (f"a\n{2**63}\n", {"dtype": {"a": int}}, "has numbers past 64 bits"),
        (b"PAR1\0", {}, "cannot be read as Parquet"),
    ],
)
def test_bad_tables_are_refused(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_leaving_out_a_row_of_empty_cells_warns(read):
    with pytest.warns(UserWarning, match="1 row.* of empty cells"):
        assert read(CLEAN + ",,\n\n") == EXPECTED


def test_a_stray_word_among_numbers_warns(read):
    with pytest.warns(UserWarning, match="'a' .* read as text, since it has 'unknown'"):
        read("a,b\n" + "1,2\n" * 50 + "unknown,2\n")


def test_files_are_matched_by_name(tmp_path):
    for name, text in {"1": "a,b\n1,x\n", "2": "", "10": "b;a\ny;2,5\n", "_SUCCESS": "?"}.items():
        (tmp_path / name).write_text(text)
    assert values(dt.read_table(tmp_path)) == {"a": [1, 2.5], "b": ["x", "y"]}
    (tmp_path / "11").write_text("a,c\n1,2\n")
    assert values(dt.read_table(tmp_path)) == {
        "a": [1, 2.5, 1],
        "b": ["x", "y", None],
        "c": [None, None, 2],
    }
    for unrelated in ("p,q\n1,2\n", "a,B\n1,2\n", "1,2\n"):
        (tmp_path / "11").write_text(unrelated)
        with pytest.raises(ValueError, match="have different columns"):
            dt.read_table(tmp_path)


def test_a_file_that_changes_is_an_error(tmp_path):
    (tmp_path / "t").write_text("a,b\n1,2\n")
    frame = dt.read_table(tmp_path / "t")
    (tmp_path / "t").write_text("a,b\n1,x\n")
    with pytest.raises(ValueError, match="has changed"):
        frame.compute()


def test_one_compressed_stream_is_unpacked_once_into_many_partitions(tmp_path, monkeypatch):
    (path := tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 5000))
    unpack, calls = files.DecodedCopies._write, []
    monkeypatch.setattr(files.DecodedCopies, "_write", lambda *a: calls.append(1) or unpack(*a))
    frame = dt.read_table(path, blocksize=2000)
    assert (frame.npartitions, frame["b"].sum().compute(), len(frame), calls) == (
        11,
        10_000,
        5000,
        [1],
    )


@pytest.mark.parametrize("blocksize", [None, 1])
def test_json_lines(read, blocksize):
    rows = [
        {"n": 1, "id": 7, "day": "2020-01-01", "user": {"age": 3}, "mixed": 1, "tags": []},
        {"n": 0.5, "id": 2**64, "late": True, "mixed": "a", "tags": ["x", "y"], "day": None},
    ]
    found = read("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), blocksize=blocksize)
    assert [list(tags) for tags in found.pop("tags")] == [[], ["x", "y"]]
    assert found == {
        "n": [1, 0.5],
        "id": ["7", str(2**64)],
        "day": ["2020-01-01", None],
        "user.age": [3, None],
        "mixed": ["1", "a"],
        "late": [None, True],
    }


@pytest.mark.parametrize("blocksize", [None, 1])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (['{"a": [null, null]}', '{"a": [1]}'], [{"a": [None, None]}, {"a": [1]}]),
        (['{"a": {}}', "{}", '{"b": 1}'], [{"b": None}, {"b": None}, {"b": 1}]),
        (['{"a": null}', '{"a": {"b": 1}}'], [{"a.b": None}, {"a.b": 1}]),
        (['{"a": 1.0}', '{"a": [1]}', '{"a": "x"}'], [{"a": "1.0"}, {"a": "[1]"}, {"a": "x"}]),
        (['{"a.b": 1}', '{"a": {"b": 2}}'], [{"a.b": 1}, {"a.b": 2}]),
        ([f'{{"a": [{2**64 + 1}]}}'], [{"a": f"[{2**64 + 1}]"}]),
    ],
)
def test_odd_json_is_read_the_same_in_any_blocks(rows, expected, blocksize, tmp_path):
    (tmp_path / "t").write_text("\n".join(rows))
    table = dt.read_table(tmp_path / "t", blocksize=blocksize).compute()
    assert pa.Table.from_pandas(table, preserve_index=False).to_pylist() == expected


def test_lists_of_long_whole_numbers_and_of_fractions_in_different_blocks(read):
    lines = f'{{"a": [0.5]}}\n{{"a": [{2**53 + 1}]}}'
    assert read(lines, blocksize=1) == read(lines) == {"a": ["[0.5]", f"[{2**53 + 1}]"]}


def test_a_line_past_the_limit_is_never_cut_short(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 50)
    for text in ("a,b\n" + "1,x\n" * 9 + "2," + "y" * 90, '{"a": "' + "y" * 90 + '"}'):
        with pytest.raises(ValueError, match="a line of over 50 bytes"):
            read(text, blocksize=20)


def test_rows_that_start_beyond_the_first_sample(read, monkeypatch):
    monkeypatch.setattr(dialect, "_SAMPLE_BYTES", 16)
    assert read("junk\n" * 9 + CLEAN, skip_rows=9) == EXPECTED


def test_quotes_above_the_data_may_cross_blocks(read):
    assert read('junk\n"junk\n' + CLEAN, skip_rows=2, blocksize=2) == EXPECTED
    assert read('"p\n""q"\nx\n', header=True, blocksize=2) == {'p\n"q': ["x"]}


def test_a_dotless_i_makes_no_infinity(read):
    assert read("a,\u0131nf\n1,2\n") == {"a": [1], "\u0131nf": [2]}


def test_parquet_files_of_different_types_in_keyed_folders(tmp_path):
    tables = {
        1: {
            "late": pa.nulls(2),
            "n": [1, 2],
            "id": [2**60 + 1, 3],
            "c": pa.array(["a", "b"]).dictionary_encode(),
        },
        2: {"late": ["x"], "n": [0.5], "id": pa.array([None], pa.int64()), "c": ["b"]},
    }
    for day, columns in tables.items():
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"day={day}" / "part", row_group_size=1)
    frame = dt.read_table(tmp_path, blocksize=1)
    assert frame.npartitions == 3
    assert values(frame) == {
        "late": [None, None, "x"],
        "n": [1, 2, 0.5],
        "id": [2**60 + 1, 3, None],
        "c": ["a", "b", "b"],
        "day": [1, 1, 2],
    }
    assert frame["day"].sum().compute() == 4


def test_criteo(tmp_path, client):
    row = ["", "-1", *["3"] * 11, "", *["00000012"] * 25]
    (tmp_path / "train").write_text("\t".join(["1", *row]) + "\n")
    (tmp_path / "test").write_text("\t".join(row) + "\n")
    train, test = (dt.read_criteo(tmp_path / name).compute() for name in ("train", "test"))
    pd.testing.assert_frame_equal(train.drop(columns="label"), test)
    assert (train["label"][0], test["I2"][0], test["C26"][0]) == (1, -1, "00000012")
    assert np.isnan(test["I1"][0])
    (tmp_path / "other").write_text(CLEAN)
    with pytest.raises(ValueError, match="has 3 columns, but a Criteo log"):
        dt.read_criteo(tmp_path / "other")


def test_a_header_that_holds_carriage_returns_costs_no_rows(tmp_path):
    (tmp_path / "t.csv").write_bytes(b'"a\r\rb\nc",d\n1,2\n3,4\n5,6\n')
    assert dt.read_table(tmp_path / "t.csv", blocksize=6)["d"].compute().tolist() == [2, 4, 6]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [((">", 1.75e9), [1]), (("<=", 1700000000.5), [0]), (("in", [1.8e9, 0.5]), [1])],
)
def test_filters_compare_large_integers_with_floats(condition, expected, suffix, tmp_path):
    table = pd.DataFrame({"time": [1_700_000_000, 1_800_000_000], "row": [0, 1]})
    getattr(table, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    assert dt.read_table(path, filters=[("time", *condition)])["row"].compute().tolist() == expected


def test_one_column_of_a_csv_file_is_not_split_at_its_spaces(tmp_path):
    (path := tmp_path / "t.csv").write_text("postcode\n111 20\n112 21\n")
    table = dt.read_table(path, dtype={"postcode": str}).compute()
    assert table.to_dict("list") == {"postcode": ["111 20", "112 21"]}
    path.write_text("postal code\n111 20\n112 21\n")
    with pytest.raises(ValueError, match="or be one column"):
        dt.read_table(path)
