"""MCP servers and skills from an SDK `AgentConfig`."""

import sys

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import policy

from agsdk_notebook import InputError
from agsdk_notebook.runtime import engine
from tests.support.kernels import list_runtime_processes
from tests.support.provider import MockReply, make_tool_call
from tests.support.tools import SERVER


@pytest.fixture
def mcp_server(tmp_path):
    script_path = tmp_path / "server.py"
    script_path.write_text(SERVER)
    return types.McpStdioServer(name="sums", command=sys.executable, args=[str(script_path)])


@pytest.mark.slow
@pytest.mark.compatibility
async def test_model_can_call_an_mcp_tool_and_look_up_a_skill(chat, provider, mcp_server):
    skill = types.InlineSkill(name="tone", description="How to write", content="Write in haiku.")
    chat.configure(LocalAgentConfig(mcp_servers=[mcp_server], inline_skills=[skill]))
    chat.tools.allow("sums/times")
    provider.enqueue(
        make_tool_call("mcp_sums_times", a=6, b=7), make_tool_call("lookup_skill", skill_name="tone"), "42"
    )
    turn = await chat.ask("Multiply")
    assert "mcp_sums_times" in provider.requests[0].tool_names
    assert "How to write" in provider.requests[0].system_prompt
    assert [(step.tool, step.status) for step in turn.tool_calls] == [("times", "DONE"), ("lookup_skill", "DONE")]
    assert provider.requests[-1].tool_results[0] == "42"
    assert "haiku" in provider.requests[-1].tool_results[1]


@pytest.mark.slow
async def test_mcp_tools_are_listed_and_need_approval_unless_allowed(session, chat, provider, mcp_server):
    wildcard_policy = policy.allow("*", when=lambda arguments: True)
    policies = [policy.allow(mcp_server, ["health"]), wildcard_policy]
    chat.configure(LocalAgentConfig(mcp_servers=[mcp_server], policies=policies))

    # Listing the tools makes no model request and leaves no runtime process.
    assert chat.tools_frame().name.tolist() == ["sums/*"]
    await chat.list_mcp_tools()
    tools = chat.tools_frame().set_index("name")
    assert tools.asks.to_dict() == {"sums/broken": True, "sums/health": False, "sums/times": True}
    assert tools.description["sums/times"] == "Multiply."
    assert provider.requests == []
    assert list_runtime_processes() == []

    # Only the tool that a policy names runs without approval.
    tool_call_reply = MockReply(
        tool_calls=[("mcp_sums_times", {"a": 6, "b": 7}), ("mcp_sums_health", {}), ("mcp_sums_broken", {})]
    )
    provider.default_reply = lambda request: "Done." if request.messages[-1][0] == "tool" else tool_call_reply
    turn = await chat.ask("Go")
    assert [step.is_denied for step in turn.tool_calls] == [True, False, True]
    assert "`%agent allow sums/times`" in turn.notes[0]

    # Allowing the server allows all its tools.
    chat.tools.allow("sums/*")
    turn = await chat.ask("Again")
    assert [step.status for step in turn.tool_calls] == ["DONE", "DONE", "ERROR"]
    assert provider.requests[-1].tool_results[-3:-1] == ["42", "Error rate: 2%"]

    # A trigger uses its own allowlist instead of the chat's.
    await session.triggers.every("job", "1h", "Go", allow=["sums/times"])
    turn = await session.triggers.test("job")
    assert [step.is_denied for step in turn.tool_calls] == [False, False, True]

    # A misspelled server name gets a suggestion.
    with pytest.raises(InputError, match=r"Did you mean 'sums/\*'"):
        chat.tools.allow("sum/*")


@pytest.mark.slow
async def test_mcp_server_restarts_only_when_tools_change_and_adds_a_note(chat, mcp_server, monkeypatch):
    monkeypatch.setattr(engine, "IDLE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(engine, "MAX_TURNS_PER_PROCESS", 1)
    chat.configure(LocalAgentConfig(mcp_servers=[mcp_server]))
    await chat.ask("first")
    original_processes = list_runtime_processes()
    assert original_processes != []
    assert (await chat.ask("second")).notes == []
    assert list_runtime_processes() == original_processes
    chat.tools.add("view_file")
    assert "MCP servers were restarted" in (await chat.ask("third")).notes[0]
