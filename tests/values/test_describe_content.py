"""The content that `describe_value` gives for arrays, wide frames, styled frames, groups and lazy frames."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from agsdk_notebook.values.describe import describe_value


def format_description(value):
    description = describe_value("value", value, str)
    return f"{description.title}\n{description.text}"


@pytest.fixture
def frame():
    return pd.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "sales": [1, 2, 3], "private": [7, 8, 9]})


def test_array_of_1000_floats_is_described_in_full():
    array = np.random.default_rng(0).normal(size=1000) * 1000
    assert format_description(array).count(".") == 1000


def test_wide_frame_description_names_last_column():
    wide_frame = pd.DataFrame(np.zeros((20, 150))).add_prefix("a_long_column_")
    assert "'a_long_column_149'" in format_description(wide_frame)


def test_styler_description_omits_hidden_columns(frame):
    styler = frame.style.hide(["private"], axis=1)
    assert format_description(styler).endswith("city,sales\nOslo,1\nLima,2\nOslo,3")


@pytest.mark.parametrize(
    "group_by_city",
    [
        pytest.param(lambda frame: frame.groupby("city"), id="pandas frame"),
        pytest.param(lambda frame: frame.groupby("city")["sales"], id="pandas series"),
        pytest.param(lambda frame: pl.DataFrame(frame.to_dict("list")).group_by("city"), id="polars"),
    ],
)
def test_group_by_description_has_group_count_and_sizes(frame, group_by_city):
    description = format_description(group_by_city(frame))
    assert description.startswith("2 groups")
    assert "Lima,1\nOslo,2" in description


def test_group_by_description_omits_unselected_columns(frame):
    assert "private" not in format_description(frame.groupby("city")[["sales"]])


def test_lazy_frame_description_has_schema():
    assert "{'a': 'Int64'}" in format_description(pl.LazyFrame({"a": [1]}))
