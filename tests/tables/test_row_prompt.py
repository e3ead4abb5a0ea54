"""The request that a table job builds for each row."""

import datetime
import io

import pandas as pd
import polars as pl
import pydantic
import pytest
from PIL import Image

from agsdk_notebook import InputError
from tests.support.table_labels import Label, make_label_reply

SALES_BY_CITY = pd.DataFrame({"city": ["Lima", "Oslo"], "sales": [5, 5]}).groupby("city")
LARGE_FRAME = pd.DataFrame({"text": [f"<{index}> " + "word " * 20 for index in range(200)]})


class Document(pydantic.BaseModel):
    text: str


async def test_row_is_sent_as_json_without_rounding_truncation_or_expansion(chat, provider):
    long_text = "x" * 250_000
    frame = pd.DataFrame({"id": [2**60 + 1] * 2 + [3], "x": [0.5, 0.5, None], "text": ["é {{x}}"] * 2 + [long_text]})
    chat.use(chat.model, context_window=10**6)

    await chat.each(frame, "{{topic}}: {{row}}", variables={"topic": "T"})

    assert [request.last_text for request in provider.requests] == [
        f'T: {{"id": {2**60 + 1}, "x": 0.5, "text": "é {{{{x}}}}"}}',
        f'T: {{"id": 3, "x": null, "text": "{long_text}"}}',
    ]


async def test_row_request_has_chat_instructions_and_no_tools(chat, provider):
    chat.system = "Be brief."
    await chat.each(["a"], "{{row}}")
    assert provider.requests[0].system_prompt.endswith("Be brief.")
    assert provider.requests[0].tool_names == []


async def test_float32_value_is_sent_with_shortest_representation(chat, provider):
    await chat.each(pd.DataFrame({"price": [19.99]}, dtype="float32"), "{{row.price}}")
    assert provider.requests[0].last_text == "19.99"


@pytest.mark.parametrize(
    ("prompt", "expected_message"),
    [
        pytest.param("{{row.txet}}", "Did you mean 'text'", id="unknown column"),
        pytest.param("no row", "never mentions", id="no row placeholder"),
        pytest.param("{{row}} {{x}}", "'x'", id="undefined variable"),
    ],
)
async def test_invalid_prompt_raises_before_any_request(chat, provider, prompt, expected_message):
    with pytest.raises(InputError, match=expected_message):
        await chat.each(pd.DataFrame({"text": ["a"]}), prompt)
    assert provider.requests == []


async def test_placeholder_in_code_fence_is_expanded_and_empty_rows_are_not_sent(chat, provider):
    frame = pd.DataFrame({"text": ["a", None, " "], "n": [1, 2, 3]})
    result = await chat.each(frame, "`{{literal}}`\n```\n{{row.text}}\n```")
    assert [request.last_text for request in provider.requests] == ["`{{literal}}`\n```\na\n```"]
    assert result.error.str.contains("empty").tolist() == [pd.NA, True, True]


async def test_row_is_sent_if_any_referenced_column_has_value(chat):
    frame = pd.DataFrame({"text": ["a", None, " "], "n": [1, 2, 3]})
    result = await chat.each(frame, "{{row.text}} {{row.n}}")
    assert result.error.count() == 0


@pytest.mark.parametrize(
    ("table", "prompt", "expected_first_prompt"),
    [
        pytest.param(SALES_BY_CITY.sum(), "{{row}}", '{"city": "Lima", "sales": 5}', id="frame with named index"),
        pytest.param(
            SALES_BY_CITY.sales.sum(), "S {{row}}", 'S {"city": "Lima", "sales": 5}', id="series with named index"
        ),
        pytest.param(SALES_BY_CITY.sales.sum(), "{{row.city}}={{row.sales}}", "Lima=5", id="series fields"),
        pytest.param(
            SALES_BY_CITY.agg({"sales": ["max", "min"]}),
            "{{row.city}}: {{row.sales.max}}",
            "Lima: 5",
            id="multi-level column path",
        ),
        pytest.param(
            SALES_BY_CITY.agg({"sales": ["max"]}).reset_index(),
            "{{row}}",
            '{"city": "Lima", "sales": {"max": 5}}',
            id="multi-level columns",
        ),
        pytest.param(SALES_BY_CITY.city.count(), "{{row}}", '{"city_1": "Lima", "city": 1}', id="duplicate index name"),
        pytest.param(
            [{datetime.date(2027, 1, 4): (city, pd.NA)} for city in ("Lima", "Oslo")],
            "{{row}}",
            '{"2027-01-04": ["Lima", null]}',
            id="date key and missing value",
        ),
        pytest.param(
            pl.DataFrame({"c": ["Lima", "Oslo"], "x": pl.Series([19.99] * 2, dtype=pl.Float32)}),
            "{{row.c}} {{row.x}}",
            "Lima 19.99",
            id="polars float32",
        ),
        pytest.param(
            pd.Series([{"a": "Lima"}, {"a": "Oslo"}]).rename_axis("id"), "{{row.a}}", "Lima", id="series of dicts"
        ),
    ],
)
async def test_row_includes_named_index_and_nested_fields(chat, provider, table, prompt, expected_first_prompt):
    await chat.each(table, prompt)
    expected_prompts = [expected_first_prompt, expected_first_prompt.replace("Lima", "Oslo")]
    assert [request.last_text for request in provider.requests] == expected_prompts


async def test_shared_value_precedes_row_as_cacheable_prefix(chat, provider, protocol):
    provider.default_reply = make_label_reply
    variables = {"rubric": "A rule of some length. " * 400}

    await chat.each(["x", "y"], "Judge {{row}} by {{rubric}}", schema=Label, variables=variables)

    first_request, second_request = provider.requests
    assert first_request.system_prompt == second_request.system_prompt
    assert "Format your replies in Markdown" not in first_request.system_prompt
    assert second_request.last_text.startswith("`rubric`")
    assert "".join(second_request.last_text.split()).endswith("Judgeyby`rubric`")
    if protocol == "messages":
        assert ["cache_control" in block for block in second_request.body["messages"][0]["content"]] == [True, False]


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(LARGE_FRAME, id="pandas"),
        pytest.param(("north", LARGE_FRAME), id="group"),
        pytest.param(pl.DataFrame(LARGE_FRAME.to_dict("list")), id="polars"),
        pytest.param(Document(text=" ".join(LARGE_FRAME.text)), id="pydantic"),
    ],
)
async def test_row_that_is_frame_or_model_is_not_truncated_by_each_or_over(chat, provider, row):
    await chat.each([row], "Sum up {{row}}")
    await chat.ask("Sum up", over=[row])

    each_request, over_request = provider.requests
    assert all(text in each_request.last_text for text in LARGE_FRAME.text)
    assert all(text in over_request.last_text for text in LARGE_FRAME.text)


async def test_row_containing_image_is_rejected(chat, provider):
    with pytest.raises(InputError, match="an image"):
        await chat.each([{"photo": Image.new("RGB", (8, 8))}], "What is {{row}}?")
    assert provider.requests == []


async def test_row_of_binary_file_content_is_rejected(chat, provider):
    png_file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(png_file, "PNG")
    with pytest.raises(InputError, match="a file as bytes"):
        await chat.each([png_file.getvalue()], "What is {{row}}?")
    assert provider.requests == []


async def test_image_column_is_sent_when_referenced_by_name(chat, provider):
    result = await chat.each([{"photo": Image.new("RGB", (8, 8))}], "What is {{row.photo}}?")
    assert result.answer.count() == 1
    assert len(provider.requests) == 1


async def test_notes_report_excluded_column(chat):
    frame = pd.DataFrame({"text": ["a"], "checked": ["b"]})
    job = chat.create_table_job("each", [frame], "{{row}}", truth="checked")

    turn = await job.start(chat)

    assert "ground truth column checked was not sent" in turn.notes[0]
