"""A trigger's handling of failures: retries, blocking, pausing and the daily budget."""

from pathlib import Path

import pytest

from agsdk_notebook import InputError
from tests.support.provider import MockError, MockReply, make_echo_reply, make_tool_call
from tests.support.trigger_events import make_sdk_trigger
from tests.support.trigger_timing import override_timing
from tests.support.waiting import wait_until_async

TRUNCATED_REPLY = MockReply("part", finish_reason=None)


@pytest.mark.parametrize(
    ("replies", "expected_status", "expected_attempts", "expected_prompts"),
    [
        pytest.param([TRUNCATED_REPLY, "second time"], "done", 2, ["a", "a"], id="transient"),
        pytest.param([MockError(400)], "failed", 1, ["a"], id="permanent"),
        pytest.param(
            [TRUNCATED_REPLY, TRUNCATED_REPLY, "OK", TRUNCATED_REPLY],
            "failed",
            3,
            ["a", "a", "Reply with OK.", "a"],
            id="transient-despite-health-check",
        ),
        pytest.param([make_tool_call("pay"), TRUNCATED_REPLY], "failed", 1, ["a", "a"], id="transient-after-tool-call"),
    ],
)
async def test_run_is_retried_only_after_transient_failure_before_any_tool_call(
    session, provider, replies, expected_status, expected_attempts, expected_prompts
):
    session.workspace.variables["pay"] = lambda: "paid"
    provider.enqueue(*replies)
    trigger = await session.triggers.add("t", make_sdk_trigger("a", "next"), fresh=True, allow=["pay"])
    await wait_until_async(lambda: trigger.inbox.state.run_count == 2)
    runs = session.triggers.runs()
    assert runs.status.tolist() == [expected_status, "done"]
    assert runs.attempts.tolist() == [expected_attempts, 1]
    assert [request.texts[0] for request in provider.requests] == [*expected_prompts, "next"]


@pytest.mark.parametrize("status", [500, 403])
async def test_event_that_always_fails_does_not_block_later_events(session, provider, status):
    provider.default_reply = lambda request: MockError(status) if request.last_text == "invalid" else "ok"
    trigger = await session.triggers.add("t", make_sdk_trigger("invalid", "valid"), fresh=True)
    await wait_until_async(lambda: trigger.inbox.state.run_count == 2)
    assert session.triggers.runs().status.tolist() == ["failed", "done"]


async def test_five_consecutive_failures_pause_trigger_until_resume(session, provider):
    provider.enqueue(*[MockError(400)] * 5)
    trigger = await session.triggers.add("t", make_sdk_trigger(*"1234567"), fresh=True)
    await wait_until_async(lambda: trigger.state == "paused")
    assert "Paused after 5" in trigger.last_error
    assert trigger.inbox.pending_count == 2

    session.triggers.resume("t")
    await wait_until_async(lambda: trigger.inbox.state.run_count == 7)
    assert session.triggers.runs().reply.tolist()[-2:] == ["re: 6", "re: 7"]


async def test_failed_events_are_kept_and_run_again_only_on_manual_retry(session, provider, receiver):
    payments = []
    session.workspace.variables["pay"] = lambda: payments.append(1)
    provider.enqueue(make_tool_call("pay"), MockError(402), *[MockError(400)] * 4)
    trigger = await session.triggers.add("t", make_sdk_trigger(*"abcdef"), fresh=True, allow=["pay"], notify="TEAM")
    await wait_until_async(lambda: len(receiver.notifications) == 3)
    assert receiver.titles == ["t · run 1 failed", "t · run 2 failed", "t · is paused"]
    assert session.triggers.runs().event.tolist() == [{"content": prompt} for prompt in "abcdef"]
    assert payments == [1]

    with pytest.raises(InputError, match="Run 6 is not a failed event"):
        session.triggers.retry("t", 6)
    assert session.triggers.retry("t", 2) == 1
    assert session.triggers.retry("t") == 4
    trigger.resume()
    await wait_until_async(lambda: set(session.triggers.runs().status) == {"done"})
    assert session.triggers.runs().reply.tolist() == [f"re: {prompt}" for prompt in "abcdef"]


@override_timing(notify_delay_seconds=0)
class TestBlockedTrigger:
    """An error that every event would get blocks the queue, with one notification, until it is resolved."""

    async def queue_seven_events(self, session, receiver, prompt="Go"):
        """Define a trigger, queue seven events and wait for the first notification. Return the trigger."""
        trigger = await session.triggers.every("t", "1h", prompt, notify="TEAM")
        for _ in range(7):
            trigger.inbox.enqueue({})
        await wait_until_async(lambda: receiver.notifications)
        return trigger

    async def assert_recovery(self, session, trigger, receiver, condition="the error is resolved"):
        await wait_until_async(lambda: len(receiver.notifications) == 9)
        blocked_title = f"t · is blocked: 7 events are queued until {condition}"
        assert receiver.titles == [blocked_title, "t · has recovered", *["t"] * 7]
        assert session.triggers.runs().status.tolist() == ["done"] * 7
        assert trigger.last_error is None

    @pytest.mark.parametrize(
        ("failure", "condition"),
        [
            pytest.param(MockError(401), "the API key works", id="401"),
            pytest.param(MockError(402), "the error is resolved", id="402"),
            pytest.param(MockError(503), "the error is resolved", id="503"),
            pytest.param(MockError(429), "the error is resolved", id="429"),
            pytest.param(MockReply(finish_reason="drop"), "the error is resolved", id="disconnect"),
        ],
    )
    async def test_events_are_queued_until_provider_recovers(self, session, provider, receiver, failure, condition):
        provider.default_reply = failure
        trigger = await self.queue_seven_events(session, receiver)
        await wait_until_async(lambda: len(provider.requests) > 20)
        assert "Blocked: events are queued" in trigger.last_error
        provider.default_reply = make_echo_reply
        await self.assert_recovery(session, trigger, receiver, condition)

    async def test_events_are_queued_until_variable_is_defined(self, session, receiver):
        trigger = await self.queue_seven_events(session, receiver, "Go {{n}}")
        assert "Blocked: events are queued" in trigger.last_error
        session.workspace.variables["n"] = 1
        await self.assert_recovery(session, trigger, receiver)

    async def test_events_are_queued_until_chat_budget_is_removed(self, session, chat, receiver):
        chat.budget = 0
        trigger = await self.queue_seven_events(session, receiver)
        assert "Blocked: events are queued" in trigger.last_error
        chat.budget = None
        await self.assert_recovery(session, trigger, receiver)


async def test_spent_daily_budget_still_blocks_after_restart(open_session):
    for _ in range(2):
        session = open_session()
        trigger = await session.triggers.every("tick", "10ms", "tick", fresh=True, budget=200)
        await wait_until_async(lambda trigger=trigger: trigger.is_blocked and trigger.inbox.pending_count)
        assert session.triggers.runs().status.tolist() == ["done", "done", "pending"]
        assert "--budget" in trigger.last_error
        await session.close()
    assert open_session().current_chat.usage_frame(all=True, total=True).total_tokens[0] == 240


async def test_successful_test_run_does_not_clear_daily_budget_error(session):
    trigger = await session.triggers.watch("w", "in", "Go", budget=100)
    Path("in").mkdir()
    Path("in/a").touch()
    await trigger.test()
    await wait_until_async(lambda: trigger.is_blocked)
    await trigger.test()
    assert trigger.last_error.startswith("Blocked: the daily budget")
