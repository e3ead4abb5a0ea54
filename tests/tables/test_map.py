"""The result of `chat.each`: its columns, row selection, schemas and replay."""

import json
from typing import Annotated

import pandas as pd
import polars as pl
import pydantic
import pytest

from tests.support.cells import enter_cell
from tests.support.table_labels import Label, make_label_reply


async def test_schema_gives_typed_columns_and_invalid_reply_fails_only_its_row(chat, provider, protocol):
    provider.default_reply = make_label_reply
    frame = pd.DataFrame({"name": range(200)}, index=["same"] * 200)

    result = await chat.each(frame, "row {{row.name}}", schema=Label)

    assert result.index.equals(frame.index)
    assert [str(dtype)[:8] for dtype in result.dtypes] == ["category", "Int64", "boolean", "datetime", "string"]
    assert (result.mood == "glad").sum() == 199
    assert "no valid answer" in result.error.iloc[7]
    assert result.error.count() == 1
    assert chat.usage.total_tokens.tolist() == [202 * 120]  # Row 7 is attempted three times.
    assert chat.conversation.turn_count == 0
    assert chat.history.empty


async def test_result_without_schema_has_answer_and_error_columns(chat):
    result = await chat.each(["a"], "{{row}}")
    assert list(result) == ["answer", "error"]


async def test_empty_table_gives_empty_result_without_request(chat, provider):
    result = await chat.each(pd.DataFrame({"text": ["a"]})[:0], "{{row}}", schema=Label)
    assert result.shape == (0, 5)
    assert provider.requests == []


async def test_identical_rows_share_one_request(chat, provider):
    result = await chat.each(pd.DataFrame({"text": ["a", "a", "b"]}), "{{row.text}}")
    assert [request.last_text for request in provider.requests] == ["a", "b"]
    assert result.answer[0] == result.answer[1]
    assert result.answer[1] != result.answer[2]


@pytest.mark.parametrize(
    "rows",
    [pd.Series(["a", None, "b"]), pl.Series(["a", None, "b"]), ["a", " ", "b"]],
    ids=["pandas", "polars", "list"],
)
async def test_empty_row_and_row_beyond_limit_get_errors(chat, rows):
    result = await chat.each(rows, "{{row}}", limit=2)
    assert result.answer.fillna("").tolist() == ["re: a", "", ""]
    assert "empty" in result.error[1]
    assert "--limit" in result.error[2]


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
async def test_larger_sample_includes_and_replays_smaller_sample(chat, provider, library):
    frame = library.DataFrame({"n": range(500)})

    small_sample = await chat.each(frame, "{{row.n}}", sample=10)
    large_sample = await chat.each(frame, "{{row.n}}", sample=40)

    assert len(small_sample) == 10
    assert len(large_sample) == 40
    assert len(provider.requests) == 40
    assert small_sample.answer.equals(large_sample.answer[small_sample.index])
    assert large_sample.answer.tolist() == [f"re: {index}" for index in sorted(large_sample.index)]
    assert small_sample.index.max() > 250


async def test_attrs_hold_prompt_token_count_and_schema(chat, provider, protocol):
    provider.default_reply = make_label_reply
    variables = {"rubric": "A rule of some length. " * 400}

    result = await chat.each(["x", "y"], "Judge {{row}} by {{rubric}}", schema=Label, variables=variables)

    assert result.attrs["prompt"] == "Judge {{row}} by {{rubric}}"
    assert result.attrs["total_tokens"] == 240
    assert result.attrs["schema"]["title"] == "Label"


async def test_field_with_validation_alias_is_stored_under_field_name(chat, provider):
    schema = pydantic.create_model("Aliased", label=(str, pydantic.Field(validation_alias="Label")))
    provider.enqueue('{"Label": "cheap"}')
    result = await chat.each(["a"], "{{row}}", schema=schema)
    assert result.label[0] == "cheap"


async def test_nan_default_of_schema_field_is_not_sent(chat, provider):
    schema = pydantic.create_model("Priced", label=(str, ...), price=(float, float("nan")))
    provider.enqueue('{"label": "cheap"}')
    result = await chat.each(["a"], "{{row}}", schema=schema)
    assert result.label[0] == "cheap"
    assert "NaN" not in json.dumps(provider.requests[0].body)


async def test_json_schema_with_boolean_subschema_gives_column(chat, provider):
    provider.enqueue('{"code": "good", "x": 1}')
    result = await chat.each([1], "{{row}}", schema={"properties": {"x": True}})
    assert result.x.tolist() == [1]


async def test_rerun_after_validator_exception_sends_only_failed_row(chat, provider):
    class Coded(pydantic.BaseModel):
        code: Annotated[str, pydantic.AfterValidator(lambda code: {"good": "G"}[code])]

    def make_reply(request):
        return json.dumps({"code": "bad" if request.texts[0] == "3" else "good", "x": 1})

    provider.default_reply = make_reply
    with enter_cell("a"):
        first_result = await chat.each(list(range(30)), "{{row}}", schema=Coded)
        provider.requests.clear()
        provider.enqueue('{"code": "good"}')
        second_result = await chat.each(list(range(30)), "{{row}}", schema=Coded)

    assert "KeyError" in first_result.error[3]
    assert second_result.code.tolist() == ["G"] * 30
    assert len(provider.requests) == 1
