"""The run of one event: `call=`, `schema=`, tool permissions and runtime processes."""

import asyncio
import re
import threading
from pathlib import Path

import pandas as pd
import pydantic
import pytest

from agsdk_notebook import InputError
from tests.support.kernels import list_runtime_processes
from tests.support.provider import MockError, MockReply
from tests.support.trigger_events import fire_and_wait, make_sdk_trigger
from tests.support.waiting import wait_until_async


class Volume(pydantic.BaseModel):
    orders: int


async def test_call_runs_once_per_event_across_restart_and_reply_matches_schema(open_session, provider):
    call_count = 0

    def load_orders():
        nonlocal call_count
        call_count += 1
        return pd.DataFrame({"orders": [41]})

    prompt = "See {{result}}, {{result.orders.0}}"
    provider.default_reply = MockError(402)
    session = open_session()
    trigger = await session.triggers.every("t", "1h", prompt, call=load_orders, schema=Volume)
    trigger.inbox.enqueue({})
    await wait_until_async(lambda: len(provider.requests) > 1)
    await session.close()

    provider.default_reply = '{"orders": 41}'
    session = open_session()
    trigger = await session.triggers.every("t", "1h", prompt, call=load_orders, schema=Volume)
    await wait_until_async(lambda: trigger.inbox.state.run_count)
    assert re.match(r"(?s)See `result`, 41.*pandas DataFrame", provider.requests[-1].last_text)
    assert call_count == 1
    assert trigger.latest_turn.value == Volume(orders=41)
    assert session.triggers.runs().value[0] == Volume(orders=41)


async def test_exception_in_call_is_recorded_as_run_error(session):
    await fire_and_wait(await session.triggers.every("t", "1h", "{{result}}", call=lambda: 1 / 0))
    assert "ZeroDivisionError" in session.triggers.runs().error[0]


async def test_cancelled_call_fails_only_its_event(session):
    async def raise_cancelled_error():
        raise asyncio.CancelledError

    await fire_and_wait(await session.triggers.every("t", "1h", "{{result}}", call=raise_cancelled_error), 2)
    assert session.triggers.runs().status.tolist() == ["failed"] * 2


async def test_call_without_result_placeholder_is_rejected(session):
    with pytest.raises(InputError, match="does not use the result of --call"):
        await session.triggers.every("t", "1h", "Hi", call=int)


async def test_each_run_gets_only_tools_of_its_definition(session, chat, provider):
    called_tools = []
    session.workspace.variables["read"] = lambda: called_tools.append("read")
    session.workspace.variables["write"] = lambda: called_tools.append("write")
    chat.tools.add("read", "run_command")
    chat.tools.allow("run_command")
    tool_calls = [("read", {}), ("write", {}), ("run_command", {"CommandLine": "touch ran", "Cwd": "."})]
    provider.default_reply = lambda request: (
        "done" if request.messages[-1][0] == "tool" else MockReply(tool_calls=tool_calls)
    )
    # The definitions replace each other in one session, to show that no permission outlives its run.
    for options, expected_tools in [
        ({"allow": ["write"]}, ["read", "write"]),
        ({}, ["read"]),
        ({"fresh": True, "allow": ["write"]}, ["write"]),
    ]:
        called_tools.clear()
        await session.triggers.every("t", "1h", "Go", **options)
        await session.triggers.test("t")
        request = provider.requests[-1]
        assert sorted(called_tools) == expected_tools
        assert request.tool_names == expected_tools
        denials = [result.startswith("Error: Denied") for result in request.tool_results[-3:]]
        assert denials == [name not in expected_tools for name, _ in tool_calls]
    assert not Path("ran").exists()


async def test_fresh_runs_use_at_most_two_runtimes_and_close_them(session, provider):
    resume_streams = threading.Event()
    runtime_counts = []

    def make_reply(request):
        runtime_counts.append(len(list_runtime_processes()))
        return MockReply([resume_streams, "ok"])

    provider.default_reply = make_reply
    triggers = [
        await session.triggers.add(name, make_sdk_trigger("go"), fresh=True, allow=["view_file"]) for name in "abcd"
    ]
    await wait_until_async(lambda: len(runtime_counts) == 2)
    resume_streams.set()
    await wait_until_async(lambda: all(trigger.inbox.state.run_count for trigger in triggers))
    assert max(runtime_counts) == 2
    assert list_runtime_processes() == []
