"""`Chat.ask(schema=...)`: parsing, validation retries and invalid schemas."""

import dataclasses
from typing import Literal

import pandas as pd
import pydantic
import pytest

from agsdk_notebook import InputError, ModelError


class Rating(pydantic.BaseModel):
    label: Literal["good", "bad"]


@dataclasses.dataclass
class Size:
    width: int


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("schema", "reply", "expected"),
    [
        (Rating, 'Sure:\n```json\n{"label": "good"}\n```', Rating(label="good")),
        (Size, '{"width": 3}', Size(3)),
        ({"properties": {"n": {"type": "integer"}}}, '{"n": 1}', {"n": 1}),
        (list[Size], '{"answer": [{"width": 3}]}', [Size(3)]),
        (Tree, '{"children": [{"children": []}]}', Tree(children=[Tree(children=[])])),
    ],
    ids=["pydantic_model", "dataclass", "json_schema", "list", "recursive_model"],
)
async def test_schema_parses_the_reply_of_its_own_turn_only(chat, provider, schema, reply, expected):
    provider.enqueue(reply)
    assert (await chat.ask("Judge", schema=schema)).value == expected
    assert provider.requests[0].body["response_format"]["json_schema"]["schema"]["type"] == "object"
    assert (await chat.ask("Plain")).value is None
    assert "response_format" not in provider.requests[1].body


async def test_invalid_answer_is_retried_with_the_validation_error(chat, provider, protocol):
    provider.enqueue('{"label": "meh"}', '{"label": "bad"}')
    turn = await chat.ask("Judge", schema=Rating)
    assert turn.value.label == "bad"
    assert turn.text == '{"label": "bad"}'
    assert turn.usage.total_tokens == 240
    assert "label: Input should be" in provider.requests[1].last_text
    assert len(provider.requests) == 2


async def test_three_invalid_answers_raise_model_error(chat, provider, protocol):
    with pytest.raises(ModelError, match="no valid answer in 3 attempts") as error_info:
        await chat.ask("Judge", schema=Rating)
    assert error_info.value.turn.value is None
    assert len(provider.requests) == 3


@pytest.mark.parametrize(
    "schema",
    [pd.DataFrame, {"type": "nonsense"}, {"label": "str"}, Rating(label="bad"), 3],
    ids=["unsupported_class", "unknown_type", "field_mapping", "model_instance", "integer"],
)
async def test_invalid_schema_raises_before_any_request(chat, provider, schema):
    with pytest.raises(InputError, match="not a usable schema"):
        await chat.ask("Judge", schema=schema)
    assert provider.requests == []
