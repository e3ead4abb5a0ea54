"""A config's `workspaces`, and the withholding of `run_workflow`, whose script bypasses policies and hooks."""

import tempfile
from pathlib import Path

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy

from agsdk_notebook.agent.sdk_config import read_sdk_config
from tests.support.provider import make_tool_call

DENY_VIEW_FILE = [policy.deny("view_file"), policy.allow("*")]


@pytest.mark.parametrize(
    ("fields", "is_withheld"),
    [
        pytest.param({}, False, id="no_guards"),
        pytest.param({"policies": [policy.allow_all()]}, False, id="allow_all"),
        pytest.param(
            {"policies": [policy.ask_user("run_workflow", handler=bool), policy.allow("*")]}, False, id="ask_workflow"
        ),
        pytest.param({"hooks": [hooks.post_turn(lambda text: None)]}, False, id="turn_hook"),
        pytest.param({"policies": DENY_VIEW_FILE}, True, id="deny"),
        pytest.param({"policies": [policy.allow("run_workflow")]}, True, id="unmatched_tools_denied"),
        pytest.param({"policies": [policy.allow("*", when=bool)]}, True, id="conditional_allow"),
        pytest.param({"policies": [policy.auto(), policy.allow_all()]}, True, id="auto"),
        pytest.param({"workspaces": ["data"]}, True, id="workspaces"),
        pytest.param({"hooks": [hooks.pre_tool_call_decide(lambda call: None)]}, True, id="decide_hook"),
        pytest.param({"hooks": [hooks.post_tool_call(lambda result: None)]}, True, id="result_hook"),
        pytest.param({"hooks": [hooks.on_tool_error(lambda error: None)]}, True, id="error_hook"),
    ],
)
def test_workflow_tool_is_withheld_only_if_config_guards_other_tools(fields, is_withheld):
    config = read_sdk_config(LocalAgentConfig(**fields))
    assert ("run_workflow" in config.withheld_builtin_names) == is_withheld


@pytest.mark.slow
async def test_workflow_script_cannot_read_a_file_that_a_policy_denies(chat, provider, tmp_path):
    Path("in.txt").write_text("the content")
    chat.configure(LocalAgentConfig(policies=DENY_VIEW_FILE))
    chat.tools.add("view_file", "run_workflow")
    chat.tools.allow("run_workflow")
    script = f"print(await call_tool('read_file', Path={str(tmp_path / 'in.txt')!r}))"
    provider.enqueue(make_tool_call("run_workflow", Script=script, Description="d", WaitMsBeforeAsync=10_000), "Done.")
    turn = await chat.ask("Go")
    assert provider.requests[-1].tool_results == ["Error: Denied: there is no tool run_workflow in this turn."]
    assert provider.requests[0].tool_names == ["view_file"]
    assert turn.notes[0].startswith("run_workflow was not offered")


@pytest.mark.slow
async def test_subagent_is_not_offered_the_workflow_tool_under_a_policy(chat, provider):
    def make_reply(request):
        if request.tool_results or "SUBAGENT" in request.system_prompt:
            return "Done."
        return make_tool_call("invoke_subagent", Subagents=[{"TypeName": "worker", "Role": "r", "Prompt": "Work"}])

    capabilities = types.SubagentCapabilities(enabled_tools=["view_file", "run_workflow"])
    subagent = types.SubagentConfig(
        name="worker", description="d", system_instructions="SUBAGENT", capabilities=capabilities
    )
    nested_delegation = types.CapabilitiesConfig(max_subagent_depth=2)
    chat.configure(LocalAgentConfig(subagents=[subagent], capabilities=nested_delegation, policies=DENY_VIEW_FILE))
    provider.default_reply = make_reply
    await chat.ask("Go")
    request = next(request for request in provider.requests if "SUBAGENT" in request.system_prompt)
    assert {"view_file", "run_workflow"} & set(request.tool_names) == {"view_file"}


@pytest.mark.slow
async def test_workspaces_without_policies_confine_file_tools(chat, provider):
    # The runtime always permits /tmp, which contains `tmp_path`.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        paths = [Path(directory, name, "in.txt") for name in ("inside", "outside")]
        for path in paths:
            path.parent.mkdir()
            path.write_text("the content")
        chat.configure(LocalAgentConfig(workspaces=[str(paths[0].parent)]))
        chat.tools.add("view_file")
        provider.enqueue(*(make_tool_call("view_file", AbsolutePath=str(path)) for path in paths), "Done.")
        inside_step, outside_step = (await chat.ask("Go")).tool_calls
    assert "the content" in inside_step.result
    assert "outside the allowed workspace" in outside_step.error


@pytest.mark.slow
async def test_file_tools_are_confined_unless_config_allows_all(chat, provider):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        path = Path(directory, "in.txt")
        path.write_text("the content")
        chat.tools.add("view_file")
        provider.enqueue(*[make_tool_call("view_file", AbsolutePath=str(path)), "Done."] * 2)
        [default_step] = (await chat.ask("Go")).tool_calls
        chat.configure(LocalAgentConfig(policies=[policy.allow_all()]))
        [allowed_step] = (await chat.ask("Go again")).tool_calls
    assert "outside the allowed workspace" in default_step.error
    assert "the content" in allowed_step.result


def test_workspace_only_policy_does_not_replace_approval_of_writes(chat, tmp_path):
    chat.configure(LocalAgentConfig(policies=[*policy.workspace_only([str(tmp_path)]), policy.allow("*")]))
    assert chat.create_turn_builder().get_permissions().requires_approval("create_file")
