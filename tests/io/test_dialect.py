"""The separator, the header and the column types of delimited text."""

import dask
import pytest

import dasktrain as dt
from dasktrain.io.table import find_dialect, survey_table
from tests.fuzz.inputs import rows_of


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="table"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    with dask.config.set(scheduler="sync"):
        yield write_file


def read_rows(path, **options):
    return [list(row.values()) for row in rows_of(survey_table(path, **options))]


@pytest.mark.parametrize(
    "text",
    [
        "p,q\nx,1\n",
        "name,breed\nrex,pug\n",
        "id,x\n",
        "name,city\nAda,Paris\n",
        "Label\tText\nspam\tWin now\nham\tSee you\n",
        "first_name,nick\nAda,Countess\nBo,Captain\n",
        "p,q\nx1,y1\nx2,y2\nx3,y3\n",
        "p,q\n" + "cat,dog\nhen,fox\n" * 4,
        "when,what\n2024-01-31,rain\n",
        "word,n\nthe,9\nword,3\n",
        "country,2019,2020\nPeru,1.5,2\n",
        "site,2024-01,2024-02\nx,1,2\n",
        "site,sales_202401\nx,1\n",
        "0,1,2\n0.5,0.25,1\n",
        "p q\n1 2\n",
    ],
)
def test_a_header_is_detected(write_file, text):
    assert find_dialect(write_file(text)).header is not None


@pytest.mark.parametrize(
    "text",
    [
        "0 1 2\n1 2 3\n",
        "0,1\n0,2\n",
        "1,2,3\n4,5,6\n",
        "5,080442957X,4\n6,0306406152,3\n",
        "u1,i7\nu2,i9\n",
        "spam,Win now\nham,See you\nspam,Free\n",
        f"a\t{'long ' * 50}\nb\t{'text ' * 50}\n",
        "NA,1\nx,2\n",
        "2024-01-30,rain\n2024-01-31,sun\n",
    ],
)
def test_a_first_row_of_data_is_kept(write_file, text):
    assert len(read_rows(write_file(text))) == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "Ada,Paris\nBo,Lima\n",
        "book,great read\nfilm,too long\n",
        "ann,080442957X\nbo,0306406152\n",
        "ann,unknown\nann,3\n",
        "x,1,1\n2,3,4\n",
        "2019,2020\n1.5,2\n",
        "0,1,2\n3,4,5\n",
        "name,1,2,3\nann,5,4,3\n",
        "ann,tea\nann,tea\n" + "bo,jam\n" * 20,
    ],
)
def test_an_ambiguous_first_row_needs_the_header_option(write_file, text):
    path = write_file(text)
    with pytest.raises(ValueError, match=r"line 1 may be a header or data.*Pass header"):
        read_rows(path)
    assert len(read_rows(path, header=False)) == text.count("\n")


def test_names_in_other_options_or_other_files_resolve_an_ambiguity(write_file, tmp_path):
    assert read_rows(write_file("p,q\nx,y\n", "0"), dtype={"q": str}) == [["x", "y"]]
    write_file("p,q\nz,1\n", "1")
    assert read_rows(tmp_path) == [["x", "y"], ["z", "1"]]


@pytest.mark.parametrize("blocksize", [None, 5])
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("   1.5   -2\r\n  10.5\t 3  \r\n", {}, [[1.5, -2], [10.5, 3]]),
        ("1 2\t3\n4 5\t6\n", {}, [[1, 2, 3], [4, 5, 6]]),
        ('"city" "n"\n"New  York" 1\n"a ""b""" 2\n', {}, [["New  York", 1], ['a "b"', 2]]),
        ("a  b\nc  b\n", {"sep": " "}, [["a", "b"], ["c", "b"]]),
        ("a b c\n1  3\n4 5 6\n", {"sep": " "}, [[1, None, 3], [4, 5, 6]]),
        ("1\t2\n3\t\n4\t5\n", {}, [[1, 2], [3, None], [4, 5]]),
        ("address\n12 Main\n9 High\n", {}, [["12 Main"], ["9 High"]]),
        ("1;2;0,5\n3;4;1,5\n", {}, [[1, 2, 0.5], [3, 4, 1.5]]),
        ('1::"a::b"\n2::c\n', {}, [[1, "a::b"], [2, "c"]]),
        ('p,q\n"C:\\\\",1\n', {"escaped_quotes": True}, [["C:\\", 1]]),
    ],
)
def test_separators(write_file, text, options, expected, blocksize):
    assert read_rows(write_file(text), blocksize=blocksize, **options) == expected


@pytest.mark.parametrize("blocksize", [None, 5])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+44", "44"], ["+44", "44"]),
        (["+15550100123", "+15550100124"], ["+15550100123", "+15550100124"]),
        (["+1", "-1"], [1, -1]),
        (["-0", "0"], [0, 0]),
        (["+44", "44", "7.0"], ["+44", "44", "7.0"]),
        ([str(2**60 + 1), "7.0", "NA"], [2**60 + 1, 7, None]),
        ([str(2**60 + 1), str(2**60 + 2), "0.5"], [str(2**60 + 1), str(2**60 + 2), "0.5"]),
        ([str(2**64), "7.0"], [str(2**64), "7.0"]),
    ],
)
def test_distinct_ids_stay_distinct(write_file, cells, expected, blocksize):
    rows = read_rows(write_file("\n".join(["id", *cells])), blocksize=blocksize)
    assert [(type(value), value) for (value,) in rows] == [(type(v), v) for v in expected]


def test_ratings_ids_written_as_floats_are_integers(write_file):
    table = dt.read_ratings(write_file(f"{2**60 + 1} 2.0e+00 5\n7.0 3.0 4\n")).compute()
    assert table[["user", "item"]].to_numpy().tolist() == [[2**60 + 1, 2], [7, 3]]
