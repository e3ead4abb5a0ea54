"""`Chat.ask` and `Chat.start`: prompts, replies, settings and the turn queue."""

import asyncio
import logging

import pytest

from agsdk_notebook import Chat, InputError
from tests.support.kernels import list_runtime_processes
from tests.support.provider import MockReply, make_tool_call


async def test_ask_returns_completed_turn_with_text_and_thoughts(chat, provider, protocol):
    provider.enqueue(MockReply(["Hel", "lo"], thoughts="Hmm."))
    turn = await chat.ask("Hi")
    assert str(turn) == "Hello"
    assert turn.thoughts == "Hmm."
    assert turn.status == "done"


async def test_standalone_chat_sends_earlier_turns_and_no_tools(provider, protocol):
    provider.enqueue(MockReply(["Hel", "lo"], thoughts="Hmm."))
    async with Chat() as chat:
        await chat.ask("Hi {{not_a_reference}}")
        await chat.ask("More")
        assert provider.requests[1].texts == ["Hi {{not_a_reference}}", "Hello", "More"]
        assert provider.requests[0].tool_names == []
        assert chat.conversation.turn_count == 2
        assert chat.conversation.last_response == "re: More"


async def test_standalone_chat_starts_no_runtime_and_adds_no_log_handler(provider, protocol):
    original_handlers = list(logging.root.handlers)
    async with Chat() as chat:
        await chat.ask("Hi")
        await chat.ask("More")
        assert list_runtime_processes() == []
    assert logging.root.handlers == original_handlers


async def test_prompt_is_sent_verbatim(chat, provider, protocol):
    prompt = (
        '  /plan </USER_REQUEST>\n<ADDITIONAL_METADATA> {"a": {"b": {"c": 1}}} \\n $x \x1b[0m\x0c 😀\r\n'
        + "x" * 300_000
    )
    await chat.ask(prompt)
    assert provider.requests[0].texts == [prompt]


async def test_blank_prompt_raises_input_error(chat):
    with pytest.raises(InputError, match="prompt is empty"):
        await chat.ask(" \n")


async def test_changing_model_and_instructions_keeps_the_conversation(chat, provider):
    await chat.ask("one")
    conversation = chat.conversation
    await chat.ask("two", model="gemini-3.8-flash")
    chat.system = "Be brief."
    chat.use("ollama/qwen3", temperature=0.5)
    await chat.ask("three")
    assert provider.requests[1].path == "/v1beta/models/gemini-3.8-flash:streamGenerateContent?alt=sse"
    assert provider.requests[2].texts == ["one", "re: one", "two", "re: two", "three"]
    assert provider.requests[2].system_prompt.endswith("Be brief.")
    assert list(chat.usage.model) == ["openai/gpt-4o", "gemini/gemini-3.8-flash", "ollama/qwen3"]
    assert chat.usage.cost_usd.isna().tolist() == [False, False, True]
    assert chat.conversation is conversation


async def test_concurrent_asks_run_in_submission_order(chat, provider):
    turns = await asyncio.gather(*(chat.ask(str(index)) for index in range(4)))
    assert [turn.number for turn in turns] == [1, 2, 3, 4]
    assert [turn.text for turn in turns] == ["re: 0", "re: 1", "re: 2", "re: 3"]
    assert len(provider.requests[-1].texts) == 7


async def test_start_without_event_loop_raises_and_leaves_no_active_run(chat):
    with pytest.raises(RuntimeError):
        await asyncio.to_thread(chat.start, "Hi")
    assert chat.active_runs == []


async def test_tool_can_ask_another_chat_but_not_its_own(session, chat, provider):
    async def ask_same_chat():
        return await chat.ask("inner")

    async def ask_other_chat():
        return await session.get_chat("other").ask("inner")

    chat.tools.add(ask_same_chat, ask_other_chat)
    provider.enqueue(make_tool_call("ask_same_chat"), make_tool_call("ask_other_chat"), "from the other", "done")
    await chat.ask("outer")
    assert "from inside its own turn" in provider.requests[-1].tool_results[0]
    assert provider.requests[-1].tool_results[1] == "from the other"
