"""Where a row's request has its schema, and how its shared prefix is cached."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support.provider import MockError, MockReply

REPLY = '{"mood": "glad"}'


class Mood(pydantic.BaseModel):
    mood: Literal["glad", "sad"] = pydantic.Field(description="Of the author.")


class Code(pydantic.BaseModel):
    mood: str = pydantic.Field(max_length=4, title="The tone")


def list_schema_in_prompt(provider):
    return ["fits this schema" in request.system_prompt for request in provider.requests]


async def test_enforced_schema_is_sent_once_without_generated_titles(chat, provider, protocol):
    provider.default_reply = REPLY
    await chat.each(["a"], "{{row}}", schema=Mood)
    body_text = json.dumps(provider.requests[0].body)
    assert body_text.count("Of the author.") == 1
    assert "title" not in body_text
    assert ('"strict": true' in body_text) == (protocol in ("openai", "responses"))


@pytest.mark.parametrize(("model", "schema"), [("openai/gpt-4o", Code), ("openai/gpt-oss-20b", Mood)])
async def test_schema_that_is_not_enforced_whole_is_in_prompt(chat, provider, model, schema):
    provider.default_reply = REPLY
    await chat.each(["a"], "{{row}}", schema=schema, model=model)
    assert list_schema_in_prompt(provider) == [True]
    assert ("The tone" in provider.requests[0].system_prompt) == (schema is Code)


@pytest.mark.parametrize("first_reply", ['{"feeling": "glad"}', MockError(400, "response_format is not supported")])
async def test_schema_is_in_prompt_after_wrong_shape_or_rejection(chat, provider, first_reply):
    provider.default_reply = REPLY
    provider.enqueue(first_reply)
    await chat.each(["a", "b"], "{{row}}", schema=Mood)
    assert list_schema_in_prompt(provider) == [False, True, True]


@pytest.mark.parametrize(
    ("model", "api"),
    [
        ("openai/gpt-6-luna", "responses"),
        ("openai/gpt-6-luna", "chat"),
        ("openrouter/openai/gpt-6-luna", "chat"),
        ("openrouter/anthropic/claude-sonnet-5", "chat"),
    ],
)
async def test_shared_guide_is_written_once_and_then_read_from_cache(chat, provider, monkeypatch, model, api):
    monkeypatch.setenv("OPENROUTER_API_KEY", "test-key")
    chat.use(model, api=api, base_url=f"{provider.url}/v1")
    provider.default_reply = MockReply("ok", usage=(None, 1))
    job = chat.create_table_job(
        "each", [list("abc")], "Judge {{row}} by {{guide}}", variables={"guide": "A rule. " * 1000}
    )

    usage = (await job.start(chat)).usage

    assert usage.cached_tokens == 2 * usage.cache_write_tokens > 4000


async def test_rejected_cache_options_are_dropped(chat, provider):
    provider.enqueue(MockError(400, "Unknown parameter: 'prompt_cache_options'."))
    frame = await chat.each(["a"], "{{row}}", model="openai/gpt-6-luna")
    assert frame.error.count() == 0
    assert ["prompt_cache_options" in request.body for request in provider.requests] == [True, False]
