"""The values of a typed `--each` result, `Quote`, and the row in a validator's context."""

import dataclasses
import enum
import json
import uuid
from pathlib import Path
from typing import Literal

import pandas as pd
import pydantic
import pytest
from PIL import Image

from agsdk_notebook import InputError, Quote


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Part:
    color: Color
    id: uuid.UUID


class Item(pydantic.BaseModel):
    parts: list[Part]
    tags: set[str]


class Order(pydantic.BaseModel):
    item: Item


class Finding(pydantic.BaseModel):
    evidence: Quote = pydantic.Field(description="The complaint.")


class Amount(pydantic.BaseModel):
    value: int

    @pydantic.model_validator(mode="after")
    def check_limit(self, info):
        if self.value > info.context["row"]["limit"]:
            raise ValueError("value is over the limit")
        return self


def make_finding_reply(quote):
    return json.dumps({"answer": [{"evidence": quote}]})


async def test_nested_result_is_plain_data_that_saves(chat, provider):
    item = {"parts": [{"color": "red", "id": str(uuid.UUID(int=1))}], "tags": ["a", "b"]}
    provider.default_reply = json.dumps({"item": item})

    result = await chat.each(["x", None], "{{row}}", schema=Order)
    result.to_parquet("result.parquet")

    assert result["item"].tolist() == [item, None]
    assert json.loads(result.to_json(orient="records"))[0]["item"] == item


async def test_schema_is_sent_with_unescaped_characters(chat, provider):
    provider.default_reply = '{"answer": "感情"}'
    await chat.each(["x"], "{{row}}", schema=Literal["感情", "事実"], model="openai/qwen3")
    assert '["感情", "事実"]' in provider.requests[0].system_prompt


@pytest.mark.parametrize(
    ("table", "prompt"),
    [
        pytest.param(['It said "Fragile",\n  but broke.'], "{{row}}", id="text"),
        pytest.param(pd.DataFrame({"n": [1], "text": ['It said "Fragile",\nbut broke.']}), "{{row}}", id="JSON row"),
        pytest.param(Path("*.txt"), "Find the complaint.", id="file"),
    ],
)
async def test_quote_ignores_case_and_white_space(chat, provider, table, prompt):
    Path("review.txt").write_text('It said "Fragile",\r\nbut broke.')
    provider.default_reply = make_finding_reply('"fragile", but broke')

    result = await chat.each(table, prompt, schema=list[Finding])

    assert result.answer.tolist() == [[{"evidence": '"fragile", but broke'}]]
    assert "Verbatim quote" in json.dumps(provider.requests[0].schema)


@pytest.mark.parametrize("quote", ["It shattered.", " ", "Find the complaint"])
async def test_quote_that_row_lacks_is_returned_to_model(chat, provider, quote):
    provider.enqueue(make_finding_reply(quote), make_finding_reply("It broke."))

    result = await chat.each(["It broke."], "Find the complaint: {{row}}", schema=list[Finding])

    assert "is not in the given text" in provider.requests[1].last_text
    assert result.answer[0] == [{"evidence": "It broke."}]


@pytest.mark.parametrize(
    ("table", "options"),
    [
        pytest.param([Image.new("RGB", (8, 8))], {}, id="image"),
        pytest.param(Path("*.pdf"), {}, id="directory"),
        pytest.param([{"id": 1, "path": "scan.pdf"}], {"attach": "{{row.path}}"}, id="path column"),
        pytest.param([{"title": "Lease", "path": "scan.pdf"}], {"attach": "{{row.path}}"}, id="PDF with a title"),
    ],
)
async def test_quote_is_rejected_for_row_without_text(chat, provider, table, options):
    Path("scan.pdf").write_bytes(b"%PDF")
    with pytest.raises(InputError, match="no text"):
        await chat.each(table, "{{row}}", schema=Finding, **options)
    assert provider.requests == []


async def test_quote_is_rejected_in_turn(chat):
    with pytest.raises(InputError, match="requires --each"):
        await chat.ask("Quote something.", schema=Finding)


def test_model_with_quote_is_constructible_outside_job():
    assert Finding(evidence="any text").evidence == "any text"


async def test_validator_gets_whole_row(chat, provider):
    provider.enqueue('{"value": 9}', '{"value": 4}')
    result = await chat.each(pd.DataFrame({"text": ["a"], "limit": [5]}), "{{row.text}}", schema=Amount)
    assert result.value.tolist() == [4]


async def test_row_whose_validator_rejects_shared_answer_is_asked_again(chat, provider):
    provider.enqueue('{"value": 4}', '{"value": 2}')
    frame = pd.DataFrame({"text": ["a"] * 3, "limit": [5, 3, 6]})

    for _ in range(2):
        turn = await chat.create_table_job("each", [frame], "{{row.text}}", schema=Amount).start(chat)
        assert turn.value.value.tolist() == [4, 2, 4]
        assert turn.row_progress == (3, 3)
        assert len(provider.requests) == 2


async def test_row_does_not_fail_with_earlier_row_that_rejects_every_answer(chat, provider):
    provider.default_reply = '{"value": 4}'
    frame = pd.DataFrame({"text": ["a"] * 2, "limit": [3, 5]})

    turn = await chat.create_table_job("each", [frame], "{{row.text}}", schema=Amount).start(chat)

    assert turn.value.value.tolist() == [pd.NA, 4]
    assert "1 row failed: see the error column." in turn.notes


async def test_nested_model_keeps_its_extra_fields(chat, provider):
    class Record(pydantic.BaseModel, extra="allow"):
        name: str

    provider.default_reply = '{"answer": [{"name": "a", "note": "b"}]}'
    result = await chat.each(["x"], "{{row}}", schema=list[Record])
    assert result.answer[0] == [{"name": "a", "note": "b"}]
