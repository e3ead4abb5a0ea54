"""Subagents from an SDK `AgentConfig`: their tools, approvals, policies and limits."""

import sys
from pathlib import Path

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy

from agsdk_notebook import BudgetError, InputError
from tests.support.provider import MockReply, make_tool_call
from tests.support.tools import SERVER

SUBAGENT_INSTRUCTIONS = "YOU ARE THE SUBAGENT"


def make_subagent(name, **options):
    return types.SubagentConfig(name=name, description="d", system_instructions=SUBAGENT_INSTRUCTIONS, **options)


def make_subagent_call(name, prompt):
    return make_tool_call("invoke_subagent", Subagents=[{"TypeName": name, "Role": "r", "Prompt": prompt}])


def is_from_subagent(request):
    return SUBAGENT_INSTRUCTIONS in request.system_prompt


def poll():
    pass


def make_polling_reply(request):
    """Start the subagent "worker", which calls `poll` without end."""
    if is_from_subagent(request):
        return make_tool_call("poll")
    return "Waiting." if request.tool_results else make_subagent_call("worker", "Go")


async def test_subagent_uses_its_own_tools_and_reports_to_the_parent_turn(chat, provider, protocol):
    def measure():
        return "17 cm"

    def make_reply(request):
        if is_from_subagent(request):
            return f"It is {request.tool_results[0]}." if request.tool_results else make_tool_call("measure")
        if not request.tool_results:
            return make_subagent_call("ruler", "Measure it")
        return "The ruler says 17 cm." if "17 cm" in "".join(request.texts) else "Waiting."

    chat.configure(LocalAgentConfig(subagents=[make_subagent("ruler", tools=[measure])]))
    provider.default_reply = make_reply
    turn = await chat.ask("How long?")
    subagent_request = next(filter(is_from_subagent, provider.requests))
    assert turn.text.endswith("The ruler says 17 cm.")
    assert "It is" not in turn.text
    assert "measure" not in provider.requests[0].tool_names
    assert not {"view_file", "read_url_content"} & set(subagent_request.tool_names)
    assert turn.usage.total_tokens == 120 * len(provider.requests)
    main_usage, subagent_usage = chat.conversation.trajectory_usages.values()
    assert subagent_usage.total_token_count == 120 * sum(map(is_from_subagent, provider.requests))
    assert main_usage.total_token_count + subagent_usage.total_token_count == turn.usage.total_tokens
    assert isinstance(chat.conversation.sandbox_status, types.SandboxStatus)


@pytest.mark.parametrize(
    ("subagent_name", "parent_tools", "can_write_once_allowed"),
    [
        pytest.param("writer", [], True, id="configured"),
        pytest.param("self", ["create_file"], True, id="copy_of_parent"),
        pytest.param("dynamic", [], False, id="defined_by_model"),
    ],
)
async def test_subagent_cannot_write_without_approval(
    chat, provider, tmp_path, subagent_name, parent_tools, can_write_once_allowed
):
    write_call = make_tool_call(
        "write_to_file", TargetFile=str(tmp_path / "out.txt"), CodeContent="x", Overwrite=True, Description="d"
    )
    parent_replies = [
        make_tool_call("define_subagent", name="dynamic", description="d", system_prompt="s", enable_write_tools=True),
        make_subagent_call(subagent_name, "Write"),
        "Ended.",
    ]

    def make_reply(request):
        if "SYSTEM_MESSAGE" in request.texts[0]:  # The runtime wraps a subagent's prompt in this tag.
            return "Ended." if request.tool_results else write_call
        return parent_replies[len(request.tool_results)]

    capabilities = types.SubagentCapabilities(enabled_tools=["create_file"])
    writer = types.SubagentConfig(name="writer", description="d", capabilities=capabilities)
    chat.configure(LocalAgentConfig(subagents=[writer]))
    chat.tools.add(*parent_tools)
    provider.default_reply = make_reply
    turn = await chat.ask("Write")
    assert not Path("out.txt").exists()
    assert turn.tool_calls[0].error == "Denied: there is no tool define_subagent in this turn."
    await chat.reset()
    chat.tools.allow("create_file")
    await chat.ask("Write now")
    assert Path("out.txt").exists() == can_write_once_allowed


@pytest.mark.parametrize(
    ("view_policy", "is_allowed"),
    [(policy.deny("view_file"), False), (policy.allow("view_file"), True)],
    ids=["deny", "allow"],
)
async def test_config_policies_and_hooks_apply_to_subagent_calls(chat, provider, tmp_path, view_policy, is_allowed):
    called_tool_names = []

    def make_reply(request):
        if request.tool_results:
            return "Ended."
        if is_from_subagent(request):
            return make_tool_call("view_file", AbsolutePath=str(tmp_path / "in.txt"))
        return make_subagent_call("reader", "Read")

    @hooks.pre_tool_call_decide
    def record_call(call):
        called_tool_names.append(call.name)
        return types.HookResult(allow=True)

    Path("in.txt").write_text("the content")
    provider.default_reply = make_reply
    reader = make_subagent("reader", capabilities=types.SubagentCapabilities(enabled_tools=["view_file"]))
    chat.configure(LocalAgentConfig(subagents=[reader], policies=[view_policy, policy.allow("*")], hooks=[record_call]))
    await chat.ask("Go")
    tool_results = [result for request in provider.requests for result in request.tool_results]
    assert any("the content" in result for result in tool_results) == is_allowed
    assert called_tool_names.count("view_file") == 1


@pytest.mark.slow
async def test_each_subagent_tool_with_side_effects_needs_approval_despite_a_policy(chat, provider, tmp_path):
    target_path = tmp_path / "in.txt"
    target_path.write_text("a")
    (tmp_path / "server.py").write_text(SERVER)
    server = types.McpStdioServer(name="sums", command=sys.executable, args=[str(tmp_path / "server.py")])
    edit_arguments = {"TargetContent": "a", "ReplacementContent": "b", "StartLine": 1, "EndLine": 1}
    edit_arguments |= {"TargetFile": str(target_path), "Instruction": "i", "Description": "d", "AllowMultiple": False}
    calls = [
        ("replace_file_content", edit_arguments),
        ("run_command", {"CommandLine": "true", "Cwd": str(tmp_path), "WaitMsBeforeAsync": 500}),
        ("read_url_content", {"Url": provider.url}),
        ("search_web", {"query": "q"}),
        ("generate_image", {"Prompt": "p", "ImageName": "n"}),
        ("mcp_sums_times", {"a": 6, "b": 7}),
    ]

    def make_reply(request):
        if request.tool_results:
            return "Ended."
        return MockReply(tool_calls=calls) if "SYSTEM_MESSAGE" in request.texts[0] else make_subagent_call("self", "Go")

    chat.configure(LocalAgentConfig(mcp_servers=[server], policies=[policy.allow_all()]))
    chat.tools.add("invoke_subagent", "edit_file", "run_command", "read_url_content", "search_web", "generate_image")
    provider.default_reply = make_reply
    turn = await chat.ask("Go")
    errors = [step.error for step in turn.tool_calls[1:]]
    assert errors == ["Denied: nobody is there to approve this call. Do not try it again."] * len(calls)


async def test_subagent_requests_count_toward_the_model_call_limit(chat, provider):
    chat.configure(LocalAgentConfig(subagents=[make_subagent("worker", tools=[poll])]))
    provider.default_reply = make_polling_reply
    with pytest.raises(BudgetError, match="25 model calls"):
        await chat.ask("Go")
    assert len(provider.requests) <= 25
    provider.default_reply = "Fine."
    assert (await chat.ask("Next")).text.endswith("Fine.")


@pytest.mark.parametrize("tool_name", ["create_file", "write_to_file", "run_command"])
async def test_function_named_like_a_builtin_tool_of_a_subagent_is_rejected(chat, provider, tool_name):
    """Otherwise the function's implicit approval would also cover the built-in tool."""

    def run_user_tool():
        pass

    run_user_tool.__name__ = tool_name
    capabilities = types.SubagentCapabilities(enabled_tools=["create_file", "run_command"])
    chat.configure(LocalAgentConfig(subagents=[make_subagent("writer", capabilities=capabilities)]))
    chat.tools.add(run_user_tool)
    with pytest.raises(InputError, match="Rename the function"):
        await chat.ask("Write")
    assert provider.requests == []


async def test_budget_stops_a_subagent_that_has_its_own_model(chat, provider):
    chat.configure(
        LocalAgentConfig(
            model="gemini-3.8-flash",
            subagents=[make_subagent("worker", tools=[poll], model="gemini-3.5-flash-lite")],
            budget_config=types.BudgetConfig(max_model_calls=5),
        )
    )
    provider.default_reply = make_polling_reply
    with pytest.raises(BudgetError, match="max_model_calls of 5"):
        await chat.ask("Go")
    assert len(provider.requests) <= 5
