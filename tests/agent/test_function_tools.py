"""Python functions as tools: arguments, results, errors and redefinition."""

import asyncio
import datetime
import os
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from tests.support.provider import MockReply, make_tool_call

#: The smallest positive integer that a float cannot represent.
LARGE_ORDER_ID = 2**53 + 1


async def test_function_receives_converted_arguments_on_the_calling_thread(chat, provider, protocol):
    calls = []

    def find_order(order, /, day: datetime.date, frame: pd.DataFrame = None, tags=(), limit=float("inf")):
        """Find an order."""
        calls.append((order, day, frame, tags, threading.current_thread()))
        return {"found": True}

    chat.tools.add(find_order)
    provider.enqueue(make_tool_call("find_order", order=LARGE_ORDER_ID, day="2027-01-02"), "Done.")
    await chat.ask("Find it")
    assert calls == [(LARGE_ORDER_ID, datetime.date(2027, 1, 2), None, (), threading.current_thread())]
    assert "toolAction" not in str(provider.requests[0].body)
    row = chat.history.query("tool == 'find_order'").iloc[0]
    assert row.type == "TOOL_CALL"
    assert row.status == "DONE"
    assert row.result == "{'found': True}"
    assert row.arguments["order"] == LARGE_ORDER_ID


async def test_results_of_sync_and_async_tools_are_sent_as_bounded_text(chat, provider, protocol):
    def find_order():
        return {"found": True}

    async def load_table():
        await asyncio.sleep(0)
        return pd.DataFrame(0.5, range(1000), range(31))

    await chat.ask("before")
    chat.tools.add(find_order, load_table)
    provider.enqueue(MockReply("Looking.", tool_calls=[("find_order", {}), ("load_table", {})]), "Done.")
    turn = await chat.ask("Find it")
    assert turn.text == "Looking.\n\nDone."
    assert provider.requests[1].tool_names == ["find_order", "load_table"]
    order_result, table_result = provider.requests[2].tool_results
    assert order_result == "{'found': True}"
    assert "as a profile" in table_result
    assert len(table_result) < 8000
    assert provider.requests[2].texts[:2] == ["before", "re: before"]


@pytest.mark.parametrize(
    ("tool_call", "expected_fragments"),
    [
        (make_tool_call("divide", n=0), ["return 1 / n\nZeroDivisionError"]),
        (make_tool_call("divide", n="many", m=1), ["n: Input should be a valid integer", "m: Extra inputs"]),
        (make_tool_call("exit_process"), ["SystemExit: 3"]),
        (make_tool_call("undefined"), ["no tool undefined"]),
    ],
    ids=["exception", "invalid_arguments", "system_exit", "unknown_tool"],
)
async def test_tool_error_is_sent_to_the_model_and_turn_completes(chat, provider, tool_call, expected_fragments):
    def divide(n: int):
        return 1 / n

    def exit_process():
        sys.exit(3)

    chat.tools.add(divide, exit_process)
    provider.enqueue(tool_call, "Sorry.")
    turn = await chat.ask("Try")
    (result,) = provider.requests[-1].tool_results
    for fragment in expected_fragments:
        assert fragment in result
    assert [step.status for step in turn.tool_calls] == ["ERROR"]
    assert turn.status == "done"


async def test_image_result_is_sent_once_and_kept_as_output(chat, provider, protocol):
    def draw_image():
        return Image.new("RGB", (2, 2))

    chat.tools.add(draw_image)
    provider.enqueue(make_tool_call("draw_image"), "Black.")
    turn = await chat.ask("Draw")
    assert str(provider.requests[1].body).count("iVBORw0KGgo") == 1  # The PNG signature in Base64.
    assert [list(output["data"]) for output in turn.tool_calls[0].output.outputs] == [["image/png"]]


async def test_tool_added_by_name_uses_the_latest_definition(session, chat, provider):
    session.workspace.variables["get_answer"] = lambda: 1
    chat.tools.add("get_answer")
    provider.enqueue(make_tool_call("get_answer"), "ok", make_tool_call("get_answer", addend=2), "ok")
    await chat.ask("one")
    session.workspace.variables["get_answer"] = lambda addend: 40 + addend
    await chat.ask("two")
    assert provider.requests[-1].tool_results == ["1", "42"]
    assert "addend" in str(provider.requests[-1].body["tools"])


def test_autoreload_updates_tool_schema_and_implementation(kernel, provider):
    Path("shop.py").write_text("def get_stock(product): return 1")
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport shop, agsdk_notebook")
    kernel.run("agsdk_notebook.current().tools.add(shop.get_stock)")
    Path("shop.py").write_text("def get_stock(product, store: str):\n    'Units in a store.'\n    return store")
    os.utime("shop.py", (2**31, 2**31))
    provider.enqueue(make_tool_call("get_stock", product="lamp", store="Oslo"))
    kernel.run("%%agent\nHow many?")
    assert "Units in a store." in str(provider.requests[0].body["tools"])
    assert provider.requests[1].last_text == "Oslo"
