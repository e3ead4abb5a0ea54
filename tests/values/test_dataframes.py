"""The descriptions of DataFrames, Series and arrays that are sent to a model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from agsdk_notebook.values.describe import describe_value


def describe(value):
    return describe_value("value", value, str)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_small_frame_is_described_as_complete_csv(library):
    frame = library.DataFrame({"id": [2**60 + 1, 2], "note": ["a, b " + "c" * 300, None], "x": [0.123456789, 1]})
    assert describe(frame).text.endswith(f'id,note,x\n{2**60 + 1},"a, b {"c" * 300}",0.123456789\n2,,1.0')


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_large_frame_is_described_as_profile(library):
    frame = library.DataFrame({"n": [*range(1999), None], "kind": ["a", "b", "b", None] * 500})

    description = describe(frame)

    assert "2,000 rows × 2 columns, as a profile" in description.title
    assert "1,994 rows are left out" in description.text
    assert "1 missing, min 0" in description.text
    assert "median 999," in description.text
    assert "500 missing, 2 distinct, most common: b (1,000), a (500)" in description.text
    assert "sampled" not in description.text


def test_profile_of_huge_frame_is_sampled_bounded_and_deterministic():
    frame = pd.DataFrame(np.random.default_rng(1).random((150_000, 50)))

    text = describe(frame).text

    assert "sampled, from 100,000 random rows" in text
    assert "10 more columns, left out" in text
    assert len(text) < 12_000
    assert text == describe(frame.copy()).text


@pytest.mark.parametrize("row_count", [0, 3, 3000])
def test_frame_with_unusual_labels_and_dtypes_is_described_without_memory_addresses(row_count):
    repeat_count = row_count // 3
    frame = pd.DataFrame(
        {
            ("a", 1): pd.Series([1, "x", None] * repeat_count, dtype=object),
            7: [[1], {"k": 2}, object()] * repeat_count,
            None: pd.date_range("2020-01-01", periods=row_count, tz="UTC"),
            "c": pd.Categorical(["u", None, "v"] * repeat_count),
            "d": [np.inf, -np.inf, np.nan] * repeat_count,
            "e": pd.array([True, None, False] * repeat_count),
            "f": pd.array([1, None, 3] * repeat_count),
            "g": [1j] * row_count,
        }
    )
    frame = pd.concat([frame, frame[["d"]]], axis=1).set_axis(pd.MultiIndex.from_arrays([range(row_count)] * 2))

    description = describe(frame)

    assert f"{row_count:,} rows × 9 columns" in description.title
    assert "0x" not in description.text
    assert ("mixed types (int, str)" in description.text) == (row_count == 3000)


@pytest.mark.parametrize(
    ("series", "expected_csv"),
    [
        pytest.param(pd.Series([5, 6], pd.Index(["a", "b"], name="key"), name="n"), "key,n\na,5\nb,6", id="pandas"),
        pytest.param(pl.Series("n", [5]), "n\n5", id="polars"),
        pytest.param(pd.Index(["x", "y"]), "x\ny", id="index"),
    ],
)
def test_small_series_is_described_as_csv(series, expected_csv):
    assert describe(series).text.endswith(expected_csv)


def test_small_array_is_described_with_all_values():
    assert describe(np.arange(4).reshape(2, 2)).text == "[[0, 1],\n [2, 3]]"


def test_large_array_is_described_with_statistics():
    assert "0 missing, min 0" in describe(np.arange(5000)).text


def test_frame_inside_dict_keeps_its_middle_rows():
    assert "\n40\n" in describe({"frame": pd.DataFrame({"n": range(80)})}).text


@pytest.mark.parametrize("row_count", [2, 2000], ids=["whole", "profile"])
def test_name_of_column_axis_is_sent(row_count):
    frame = pd.DataFrame({2025: range(row_count), 2026: 0}).rename_axis(columns="year")
    assert "The column labels are values of: year\n2025,2026\n" in describe(frame).text


def test_named_index_that_counts_from_zero_is_sent():
    assert describe(pd.DataFrame({"calls": [7, 9]}).rename_axis("hour")).text.endswith("hour,calls\n0,7\n1,9")


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: pd.Series([array])], ids=["array", "in_cell"])
def test_array_is_sent_with_every_digit(wrap):
    text = describe(wrap(np.array([1700000000.125, 0.1234567890123]))).text
    assert "1.700000000125" in text
    assert "1.234567890123" in text
