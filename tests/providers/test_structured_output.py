"""Extraction of the JSON value from a typed reply."""

from typing import Literal

import pydantic
import pytest

from agsdk_notebook.providers.structured_output import OutputSchema


class Node(pydantic.BaseModel):
    name: str
    children: list["Node"] = []


class Exercise(pydantic.BaseModel):
    answer: str


@pytest.mark.parametrize(
    ("definition", "reply", "expected"),
    [
        (list[int], "```json\n[1, 2]\n```", [1, 2]),
        (list[int], "```json [1, 2]```", [1, 2]),
        (list[int], "[1, 2]\nThose are all.", [1, 2]),
        (list[int], 'As in\n[1]\nit is {"answer": [2]}', [2]),
        (list[str], 'From row["text"] I get: ["a", "b"].', ["a", "b"]),
        (list[Exercise], '```\n[{"answer": "a"}]\n```', [Exercise(answer="a")]),
        (Literal["yes", "no"], '```json\n"yes"\n```', "yes"),
        (str, '"a {} in a string"', "a {} in a string"),
        (Node, '{"name": "a"} I hope that helps.', Node(name="a")),
        (Node, 'Of {a, b} and {} in [0, 1), I chose {"name": "a \\" }"}', Node(name='a " }')),
        (Node, 'So {"name":"a"}:\n```json\n{"name": "a"}\n```', Node(name="a")),
        (Node, '```json\n[{"name": "a"}]\n```', Node(name="a")),
    ],
)
def test_json_value_in_prose_or_code_fence_is_parsed(definition, reply, expected):
    assert OutputSchema(definition).parse_reply(reply) == expected


@pytest.mark.parametrize(
    ("definition", "reply", "error_pattern"),
    [
        pytest.param(Node, 'Either {"name": "a"} or {"name": "b"}', "2 JSON values", id="ambiguous"),
        pytest.param(Node, 'Like {"name": "a"}: {"name": 1}', "2 JSON values", id="valid example, invalid answer"),
        pytest.param(Node, '{"name": a, "children": [{"name": "b"}]}', "Expecting value", id="malformed parent"),
        pytest.param(Node, '{"name": "a", "children": [{"name": "b"}', "Expecting", id="truncated parent"),
        pytest.param(list[int], "According to [1], it is unknown.", "Expecting value", id="citation"),
        pytest.param(list[int], "[" * 200_000, "nested too deeply", id="deep nesting"),
    ],
)
def test_reply_without_exactly_one_answer_is_rejected(definition, reply, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        OutputSchema(definition).parse_reply(reply)


async def test_fenced_array_followed_by_prose_needs_one_request(chat, provider):
    provider.enqueue("```json\n[1, 2]\n```\nBoth are in {1, 2, 3}.")
    turn = await chat.ask("List them", schema=list[int])
    assert turn.value == [1, 2]
    assert len(provider.requests) == 1
