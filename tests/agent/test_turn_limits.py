"""Limits on the model calls, tool calls and tokens of one turn."""

import pytest
from google.antigravity import LocalAgentConfig, types

from agsdk_notebook import BudgetError
from tests.support.documents import make_python_call
from tests.support.provider import make_tool_call


def get_status():
    return "pending"


async def test_unattended_turn_fails_after_25_model_calls(chat, provider):
    chat.tools.add(get_status)
    provider.default_reply = make_tool_call("get_status")
    with pytest.raises(BudgetError, match="25 model calls"):
        await chat.ask("Loop")
    assert len(provider.requests) == 25


@pytest.mark.parametrize(
    ("limit_name", "limit", "expected_request_count"),
    [("max_model_calls", 3, 3), ("max_tool_calls", 1, 2), ("max_total_tokens", 200, 2)],
)
async def test_budget_config_limit_ends_the_turn(chat, provider, limit_name, limit, expected_request_count):
    chat.configure(LocalAgentConfig(tools=[get_status], budget_config=types.BudgetConfig(**{limit_name: limit})))
    provider.default_reply = make_tool_call("get_status")
    with pytest.raises(BudgetError, match=limit_name):
        await chat.ask("Loop")
    assert len(provider.requests) == expected_request_count


def test_form_at_model_call_limit_continues_or_ends_the_turn(saved_notebook, provider):
    kernel = saved_notebook.kernel
    kernel.run("%agent allow run_python")

    # Continue raises the limit.
    provider.enqueue(*(make_python_call(f"n = {index}") for index in range(30)), "Done.")
    cell = saved_notebook.add_cell("%%agent\nGo")
    execution = saved_notebook.submit(cell)
    kernel.wait_for_text("25 model calls")
    assert len(provider.requests) == 25
    kernel.submit_form("Continue")
    assert kernel.wait_for_completion(execution).is_ok

    # A replay passes the limit without a form.
    assert "no tokens spent" in saved_notebook.run(cell, allow_stdin=False).text

    # "End the turn" fails the cell.
    provider.default_reply = make_python_call("n = 0")
    execution = saved_notebook.submit(saved_notebook.add_cell("%%agent\nLoop"))
    kernel.submit_form("End the turn")
    assert "limit of 25" in kernel.wait_for_completion(execution).error
