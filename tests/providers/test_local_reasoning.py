"""The two requests of the built-in model's prompted reasoning, with the mock provider in place of its server."""

import contextlib
import threading

import pytest

from agsdk_notebook import BudgetError
from agsdk_notebook.providers.local.manager import LocalModelManager
from tests.support.cells import ask_in_cell
from tests.support.provider import MockReply, make_tool_call
from tests.support.waiting import wait_until_async


@pytest.fixture(autouse=True)
def serve_from_mock_provider(chat, provider, monkeypatch):
    monkeypatch.setattr(
        LocalModelManager, "acquire_server", lambda *_: contextlib.nullcontext((f"{provider.url}/v1", "token"))
    )
    monkeypatch.setattr("agsdk_notebook.providers.transport.require_local_extra", lambda credentials: None)
    chat.use("local", thinking="low")


async def test_first_reply_streams_as_thoughts_and_counts_as_thought_tokens(chat, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply(["Six times", resume_stream, " seven."], usage=(10, 5)), MockReply("42", usage=(20, 1)))
    run = chat.start("Multiply")
    await wait_until_async(lambda: run.turn.thoughts == "Six times")
    resume_stream.set()
    turn = await run
    assert (turn.thoughts, turn.text) == ("Six times seven.", "42")
    assert (turn.usage.prompt_tokens, turn.usage.thought_tokens, turn.usage.output_tokens) == (30, 5, 1)
    assert "Six times seven." in provider.requests[1].texts


async def test_thoughts_replay_without_a_request(chat, provider, open_session):
    provider.enqueue("Six times seven.", "42")
    await ask_in_cell(chat, "a", "Multiply")
    replayed_chat = open_session().current_chat
    replayed_chat.use("local", thinking="low")
    turn = await ask_in_cell(replayed_chat, "a", "Multiply")
    assert (turn.thoughts, turn.text, turn.usage.replayed_tokens) == ("Six times seven.", "42", 240)
    assert len(provider.requests) == 2


async def test_later_turn_omits_thoughts_and_reasoning_instructions(chat, provider):
    provider.enqueue("Six times seven.", "42")
    await chat.ask("Multiply")
    await chat.ask("Again")
    assert provider.requests[2].texts[:2] == ["Multiply", "42"]


async def test_schema_of_table_job_applies_only_to_the_answer(chat, provider):
    provider.enqueue("Six times seven.", '{"answer": 42}')
    frame = await chat.each(["6 x 7"], "Multiply {{row}}", schema=int)
    assert 42 in frame.iloc[0].tolist()
    assert ["schema" in str(request.body) for request in provider.requests] == [False, True]


async def test_thoughts_cut_at_their_limit_still_lead_to_an_answer(chat, provider):
    provider.enqueue(MockReply("Six times", finish_reason="length"), "42")
    assert (await chat.ask("Multiply")).text == "42"
    assert [request.body["max_tokens"] for request in provider.requests] == [256, 1024]


async def test_tool_call_and_its_result_get_no_added_instruction(chat, provider):
    def get_stock():
        return 12

    chat.tools.add(get_stock)
    provider.enqueue(make_tool_call("get_stock"), make_tool_call("get_stock"), "12 lamps")
    assert (await chat.ask("Count")).text == "12 lamps"
    assert [request.last_text for request in provider.requests[1:]] == ["Count", "12"]


async def test_budget_that_the_thoughts_exhaust_prevents_the_second_request(chat, provider):
    chat.budget = 100
    with pytest.raises(BudgetError):
        await chat.ask("Multiply")
    assert len(provider.requests) == 1


@pytest.mark.parametrize("thinking", [None, "none"])
async def test_model_without_thinking_sends_one_request(chat, provider, thinking):
    chat.use("local", thinking=thinking)
    assert (await chat.ask("Multiply")).thoughts == ""
    assert len(provider.requests) == 1
