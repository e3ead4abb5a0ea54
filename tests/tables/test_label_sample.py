"""The rows, the schema and the result of `%agent label`."""

import dataclasses
import enum
import io
import random
from typing import Literal

import pandas as pd
import polars as pl
import pydantic
import pytest

from agsdk_notebook import InputError, estimate_shares, evaluate
from agsdk_notebook.tables import rows
from tests.support.labels import LABEL_PATH, Review, Tone, create_table, get_labels, open_sample, type_keys


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclasses.dataclass
class Paint:
    color: Color
    accents: set[Color]


def test_draw_order_equals_released_sample_order():
    rng = random.Random(0)
    sort_keys = [rng.random() for _ in range(500)]
    assert rows.draw_positions(500, 60).tolist() == sorted(range(500), key=sort_keys.__getitem__)[:60]


async def test_unfinished_form_has_rows_and_dtypes_of_smaller_each_sample(chat, provider):
    provider.default_reply = '{"tone": "neutral", "topics": ["price"], "urgent": true}'
    table = create_table(40)
    answers = await chat.each(table, "{{row}}", schema=Review, sample=3)
    sample = open_sample(table, Review, 20)
    type_keys(sample, "21\n1" * 3)
    pd.testing.assert_frame_equal(sample.frame.dropna(), answers.drop(columns="error"))


@pytest.mark.parametrize(
    ("schema", "keys", "expected"),
    [
        (bool, "2", {"answer": False}),
        (Color, "2", {"answer": "blue"}),
        (list[Color], "21\n", {"answer": ["red", "blue"]}),
        (Paint, "12\n", {"color": "red", "accents": ["blue"]}),
        (Literal["only"], "1", {"answer": "only"}),
        ({"type": "object", "properties": {"size": {"enum": ["S", "M"]}}}, "m", {"size": "M"}),
    ],
)
def test_supported_schema_gives_its_columns(schema, keys, expected):
    type_keys(open_sample(schema=schema), keys)
    assert open_sample(schema=schema).frame.loc[3].to_dict() == expected


@pytest.mark.parametrize("field_type", [str, int, list[str], Tone | None, Literal["a", None], Review, list[list[Tone]]])
def test_unsupported_field_is_refused_by_name(field_type):
    with pytest.raises(InputError, match="The field 'note' cannot be labelled"):
        open_sample(schema=pydantic.create_model("Labels", tone=(Tone, ...), note=(field_type, ...)))


def test_duplicate_index_labels_are_filled_by_position():
    sample = open_sample(create_table().set_axis(["same"] * 10))
    type_keys(sample, "1.")
    assert sample.frame["answer"].notna().tolist() == [position == 3 for position in range(10)]
    assert sample.frame.attrs == {"drawn": 10, "labelled": 1, "skipped": [7]}


def test_identical_rows_are_labelled_separately():
    type_keys(open_sample(["Thanks"] * 10), "12")
    assert get_labels(open_sample(["Thanks"] * 10)) == {3: "positive", 7: "neutral"}


def test_labels_follow_rows_of_reordered_table():
    type_keys(open_sample(create_table(2500)), "12")
    sample = open_sample(create_table(2500)[::-1])
    assert get_labels(sample) == get_labels(open_sample(create_table(2500)))
    assert len(get_labels(sample)) == 2
    assert sample.list_warnings() == []


def test_smaller_sample_omits_undrawn_labels_without_warning():
    type_keys(open_sample(), "123")
    sample = open_sample(sample_size=2)
    assert get_labels(sample) == {3: "positive", 7: "neutral"}
    assert sample.list_warnings() == []


def test_changed_row_loses_label_and_is_reported():
    type_keys(open_sample(), "12")
    sample = open_sample(create_table().replace("Review 3", "Edited"))
    assert get_labels(sample) == {7: "neutral"}
    assert "1 row changed after labelling" in sample.format_summary()


def test_restored_row_regains_its_label():
    type_keys(open_sample(), "12")
    type_keys(open_sample(create_table().replace("Review 3", "Edited")), "3")
    assert get_labels(open_sample()) == {3: "positive", 7: "neutral"}


def test_schema_with_other_choices_has_no_labels_and_is_reported():
    type_keys(open_sample(), "12")
    sample = open_sample(schema=Literal["positive", "neutral"])
    assert get_labels(sample) == {}
    assert "labels for 2 drawn rows under a schema with other" in sample.format_summary()


def test_reordered_choices_keep_labels():
    type_keys(open_sample(), "1")
    assert get_labels(open_sample(schema=Literal["negative", "neutral", "positive"])) == {3: "positive"}


@pytest.mark.parametrize(
    "reload_table",
    [
        lambda table: pd.read_csv(io.StringIO(table.to_csv(index=False))),
        lambda table: pd.read_csv(io.StringIO(table.to_csv(index=False).replace("\n", "\r\n")), dtype=str),
        lambda table: pd.read_parquet(io.BytesIO(table.to_parquet())),
        lambda table: table.convert_dtypes(),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table[table.columns[::-1]].set_index("code"),
        pl.from_pandas,
    ],
    ids=["csv", "csv as text", "parquet", "nullable", "arrow", "column order and index", "polars"],
)
def test_labels_survive_dtype_changes(reload_table):
    table = pd.DataFrame(
        {
            "text": ["two\nlines", "", None],
            "code": ["007", "12", "9007199254740993"],
            "count": pd.array([1, None, 3], dtype="Int64"),
            "ratio": [0.1 + 0.2, 1 / 3, 1e-7],
            "price": pd.array([19.99, 0.1, None], dtype="float32"),
            "flag": [True, None, False],
            "kind": pd.Categorical(["a", "b", None]),
            "day": pd.to_datetime(["2027-01-01", None, "2027-01-03"]),
            "time": pd.date_range("2027-01-01 09:30", periods=3, tz="Europe/Paris"),
            "tags": [["a", "b"], [], ["c"]],
        }
    )
    type_keys(open_sample(table), "123")
    assert open_sample(reload_table(table)).frame.attrs["labelled"] == 3


def test_series_shares_labels_with_its_single_column_frame():
    type_keys(open_sample(), "1")
    assert get_labels(open_sample(create_table()["text"])) == {3: "positive"}


def test_joined_answers_are_neither_shown_nor_hashed():
    type_keys(open_sample(), "1")
    result_columns = {"answer": "negative", "error": None, "agrees": True, "agreement": 1.0, "tool_calls": 2}
    sample = open_sample(create_table().assign(**result_columns))
    assert sample.get_row(0).texts == {"text": "Review 3"}
    assert get_labels(sample) == {3: "positive"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"answer": ["positive"], "error": [None]}), "nothing to show"),
        (pd.DataFrame({"item": [object()]}), "The column 'item' holds"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Several columns"),
        ("text", "needs a DataFrame"),
    ],
)
def test_unusable_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        open_sample(table)


def test_undrawn_rows_are_not_read():
    table = [object()] * 10
    table[3] = "The only text"
    assert open_sample(table, sample_size=1).get_row(0).texts == {"value": "The only text"}


def test_empty_table_gives_empty_frame():
    assert open_sample(create_table(0)).frame.shape == (0, 1)


def test_frame_with_changed_index_is_not_updated_by_position():
    sample = open_sample()
    sample.frame.loc[10] = None
    type_keys(sample, "1")
    assert get_labels(sample) == {}
    assert "no longer updated" in sample.format_summary()


async def test_script_loads_labels_and_prints_summary(session, capsys):
    type_keys(open_sample(), "1.")
    checked = session.label(create_table(), schema=Tone, sample=5, file=LABEL_PATH)
    assert checked["answer"].dropna().to_dict() == {3: "positive"}
    assert capsys.readouterr().out == "1 of 5 rows labelled, 1 skipped, in labels.jsonl.\n"


async def test_negative_sample_is_refused(session):
    with pytest.raises(InputError, match="--sample must be a positive integer, got -3"):
        session.label(create_table(), schema=Tone, sample=-3)


async def test_labels_are_ground_truth_of_job_and_evaluation_functions(chat, provider):
    provider.default_reply = '{"tone": "positive", "topics": [], "urgent": true}'
    table = create_table()
    sample = open_sample(table, Review, 6)
    type_keys(sample, "1\n1" * 3 + "." + "3\n1")
    trial = await chat.each(table, "{{row}}", schema=Review, sample=6, truth=sample.frame["tone"])
    answers = await chat.each(table, "{{row}}", schema=Review)
    assert trial.index.tolist() == [3, 5, 7, 8]
    assert trial.attrs["score"]["agreement"] == 0.75
    assert evaluate(answers, sample.frame, field="tone")["agreement"] == 0.75
    assert estimate_shares(answers, sample.frame["tone"]).loc["positive", "estimate"] == pytest.approx(0.75)
