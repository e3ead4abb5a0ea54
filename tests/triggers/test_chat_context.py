"""How a trigger's runs enter a user's chat or the trigger's dedicated chat."""

import threading

import pytest

from agsdk_notebook.chat import transcript
from agsdk_notebook.views import usage_chart
from tests.support.provider import MockReply
from tests.support.trigger_events import fire_and_wait, make_sdk_trigger
from tests.support.waiting import wait_until_async

TOKENS_PER_TURN = 120


async def test_runs_join_named_chat_and_read_current_variables(session, chat, provider):
    session.workspace.variables["n"] = 1
    await chat.ask("from a cell")
    replies = []

    def record_reply(turn):
        replies.append(turn.text)
        session.workspace.variables["n"] = 2

    trigger = await session.triggers.every("tick", "200ms", "n is `{{n}}`", on_reply=record_reply, chat="main")
    await wait_until_async(lambda: "re: n is `2`" in replies)
    trigger.pause()
    assert replies[0] == "re: n is `1`"
    assert provider.requests[1].texts[0] == "from a cell"
    assert chat.history.origin.tolist()[:4] == ["cell", "cell", "tick", "tick"]
    assert chat.usage.replayed_tokens.sum() == 0


async def test_run_waits_for_streaming_turn_and_ticks_coalesce(session, chat, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply(["cell ", resume_stream, "answer"]))
    job = chat.start("slow")
    trigger = await session.triggers.every("tick", "10ms", "tick", chat="main")
    await wait_until_async(lambda: job.turn.text and trigger.inbox.pending_count)
    initial_fire_time = trigger.next_fire_at
    await wait_until_async(lambda: trigger.next_fire_at > initial_fire_time + 0.1)
    assert session.triggers.runs().status.tolist() == ["running", "pending"]

    resume_stream.set()
    assert (await job).text == "cell answer"
    await wait_until_async(lambda: trigger.inbox.state.run_count)
    assert provider.requests[1].texts == ["slow", "cell answer", "tick"]


async def test_user_chat_keeps_last_three_runs_and_undo_skips_them(session, chat, provider):
    await chat.ask("first")
    await chat.ask("second")
    trigger = await session.triggers.add("t", make_sdk_trigger(*"abcde"))
    await wait_until_async(lambda: trigger.inbox.state.run_count == 5)
    assert (await chat.undo()).prompt == "second"
    await chat.ask("last")
    assert provider.requests[-1].texts[::2] == ["first", "c", "d", "e", "last"]


class TestDedicatedChat:
    @pytest.fixture(autouse=True)
    async def trigger(self, session, chat, monkeypatch):
        """Run the trigger `t` 12 times, after one turn in the current chat and one in a user's chat named `t`."""
        monkeypatch.setattr(transcript, "MAX_RETAINED_TRIGGER_TURNS", 5)
        chat.system = "Be brief."
        chat.budget = 13 * TOKENS_PER_TURN
        await session.get_chat("t").ask("In the user's chat")
        await chat.ask("In the current chat")
        trigger = await session.triggers.every("t", "1h", "Go")
        await fire_and_wait(trigger, 12)
        return trigger

    async def test_context_and_transcript_are_bounded(self, session, provider):
        assert [len(request.texts) for request in provider.requests[2:]] == [1, 3, 5] + [7] * 9
        assert len(session.chats["t-trigger"].transcript.turns) == 6

    async def test_system_prompt_is_inherited_from_current_chat(self, provider):
        assert provider.requests[-1].system_prompt.endswith("Be brief.")

    async def test_runs_stay_out_of_user_chats_and_conversation_list(self, session):
        assert len(session.chats["t"].transcript.turns) == 1
        conversations = session.workspace.history.list_conversations()
        assert "t-trigger" not in [conversation.chat_name for conversation in conversations]

    async def test_usage_includes_tokens_of_pruned_runs(self, session, chat):
        dedicated_chat = session.chats["t-trigger"]
        assert dedicated_chat.spent_tokens == 12 * TOKENS_PER_TURN
        assert usage_chart.format_usage_totals(dedicated_chat.transcript.billed_turns)["turns"] == "5"
        usage_html = usage_chart.render_usage_html(chat.transcript.billed_turns, chat.budget_tracker.trigger_usage)
        assert "1,440 more tokens" in usage_html

    async def test_runs_count_against_budget_of_current_chat(self, trigger):
        trigger.inbox.enqueue({})
        await wait_until_async(lambda: "of its budget" in (trigger.last_error or ""))
