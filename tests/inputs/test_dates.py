import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dasktrain as dt
from dasktrain.inputs.conversion import convert_column
from dasktrain.inputs.dates import parse_dates
from dasktrain.inputs.inference import infer_column_types
from dasktrain.inputs.schema import ColumnType

DATE = ColumnType("date")
TIMES = pd.Series(pd.date_range("1999-12-01", periods=900, freq="17h31min7s"), name="day")


def convert_dates(texts, column_type=DATE):
    return convert_column(pd.Series(texts, name="day"), column_type).to_pandas()


@pytest.mark.parametrize(
    ("date_format", "resolution"),
    [
        ("%Y-%m-%d", "D"),
        ("%Y/%m/%d", "D"),
        ("%Y.%m.%d", "D"),
        ("%m/%d/%Y", "D"),
        ("%d/%m/%Y", "D"),
        ("%m/%d/%y", "D"),
        ("%d.%m.%Y", "D"),
        ("%d.%m.%y", "D"),
        ("%d. %m. %Y", "D"),
        ("%d-%m-%Y", "D"),
        ("%m-%d-%y", "D"),
        ("%b %d, %y", "D"),
        ("%Y%m%dT%H%M%S", "s"),
        ("%a %b %d %H:%M:%S %Y", "s"),
        ("%a %b %d %H:%M:%S +0000 %Y", "s"),
        ("%Y-%m-%d %H:%M:%S +0000 UTC", "s"),
        ("%d-%b-%y", "D"),
        ("%d%b%Y", "D"),
        ("%Y-%b-%d", "D"),
        ("%d %B %Y", "D"),
        ("%b %d, %Y", "D"),
        ("%A, %B %d, %Y", "D"),
        ("%Y-%m-%d %H:%M", "min"),
        ("%Y-%m-%dT%H:%M:%SZ", "s"),
        ("%Y-%m-%d %H:%M:%S.%f000", "s"),
        ("%Y-%m-%d %H:%M:%S UTC", "s"),
        ("%m/%d/%Y %I:%M:%S %p", "s"),
        ("%d.%m.%Y, %H:%M", "min"),
        ("%a, %d %b %Y %H:%M:%S GMT", "s"),
        ("%d/%b/%Y:%H:%M:%S +0000", "s"),
    ],
)
@pytest.mark.parametrize("is_padded", [True, False])
def test_a_column_in_a_usual_format_is_dates(date_format, resolution, is_padded):
    texts = TIMES.dt.strftime(date_format)
    if not is_padded and "%y" not in date_format:
        texts = texts.str.replace(r"(^|[-/. ])0(\d[-/.:, ])", r"\1\2", regex=True)
    column_type = infer_column_types(texts.to_frame(), ["day"])["day"]
    assert column_type.kind == "date"
    np.testing.assert_array_equal(convert_dates(texts, column_type), TIMES.dt.floor(resolution))
    assert convert_dates(texts[45:46], column_type)[0] == TIMES.dt.floor(resolution)[45]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-01-31T09:30:00+09:00", "2024-01-31 00:30"),
        ("2024-01-31 09:30 -0330", "2024-01-31 13:00"),
        ("2024-01-31 09:30 GMT+1", "2024-01-31 08:30"),
        ("2024-01-31 12:05 AM", "2024-01-31 00:05"),
        ("2024-01-31 12:05pm", "2024-01-31 12:05"),
        ("2024-01-31 09:30:00,25", "2024-01-31 09:30:00.25"),
        ("Sept 1st, 2024", "2024-09-01"),
        ("9999-12-31", "9999-12-31"),
        (" 20240131 ", "2024-01-31"),
        ("2024-02", "2024-02-01"),
        ("3/3/2024", "2024-03-03"),
    ],
)
def test_a_value_converts_alike_alone_and_beside_other_formats(text, expected):
    assert (
        convert_dates([text])[0]
        == convert_dates([text, "1 May 2020", None])[0]
        == pd.Timestamp(expected)
    )


@pytest.mark.parametrize(
    "text",
    [
        *("2023-02-29", "2024-13-01", "2024-01-00", "31/31/2024", "2024-01-31 24:30", "1.2.10"),
        *("2024-01/31", "10.0.0.1", "555-12-1234", "mayor 3 2024", "2024-abc-01"),
    ],
)
def test_what_is_no_date_is_named_in_the_error(text):
    assert not parse_dates(pa.array([text])).is_date()[0]
    with pytest.raises(ValueError, match=f"'day' must hold dates, but has '{text}'"):
        convert_dates(["2024-01-31", text])


def test_day_and_month_are_never_guessed():
    with pytest.raises(ValueError, match=r"'day'.*'1/2/2024'.*dayfirst"):
        convert_dates(["1/2/2024"])
    with pytest.raises(ValueError, match=r"month first, but '31/1/2024'"):
        convert_dates(["1/31/2024", "31/1/2024"])
    with pytest.raises(ValueError, match=r"'1\.2\.2024'"):  # slashes say nothing of dots
        convert_dates(["1.2.2024"], DATE._replace(date_formats=("m/d",)))
    assert convert_dates(["1/2/2024"], DATE.with_date_order(True))[0].month == 2


@pytest.mark.parametrize("date_format", ["%y/%m/%d", "%y.%m.%d", "%y-%m-%d"])
def test_a_two_digit_year_at_the_start_is_not_taken_for_the_day(date_format):
    texts = (TIMES + pd.DateOffset(years=24)).dt.strftime(date_format)
    with pytest.raises(ValueError, match="cannot be told apart"):
        infer_column_types(texts.to_frame(), ["day"])
    with pytest.raises(ValueError, match="cannot be told apart"):
        convert_dates(texts[-1:])


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "dateutil/Asia/Tokyo", "+09:00"])
def test_a_time_without_a_zone_is_in_the_zone_of_training(zone):
    times = TIMES.dt.tz_localize("UTC").dt.tz_convert(zone)
    column_type = infer_column_types(times.to_frame(), ["day"])["day"]
    naive = times.dt.tz_localize(None)
    for column in (times, times.astype(str), naive, naive.astype(str), times.astype(object)):
        np.testing.assert_array_equal(convert_dates(column, column_type), TIMES)


def test_markers_are_missing_dates():
    assert convert_dates(["NA", "", None, "NaT", "null", "2024-01-31"]).isna().sum() == 5


def test_splits_and_periods_follow_dates_and_not_their_text():
    days = ["12/31/2023", "12/31/2023", "1/2/2024", "2/1/2024", "1/3/2024", "1/2/2024"]
    table = pd.DataFrame({"user": 1, "item": range(6), "time": days})
    frame = dd.from_pandas(table, 3)  # only the first partition shows that the month comes first
    assert dt.split_by_time(frame, cutoff="1/3/2024")[1]["item"].compute().tolist() == [3, 4]
    assert dt.split_by_user(frame, 1, time="time")[1]["item"].compute().tolist() == [3]
    encoder = dt.TargetEncoder(["user"], period="time", smooth=0)
    rates = encoder.fit_transform(frame, np.array([1, 1, 0, 0, 0, 0]))["user"].compute()
    np.testing.assert_allclose(rates, [np.nan, np.nan, 1, 0.4, 0.5, 1])
