"""The hooks and policies of an SDK `AgentConfig`."""

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy
from google.antigravity.tools.tool_context import ToolContext

from agsdk_notebook import ModelError
from tests.support.kernels import list_runtime_processes
from tests.support.provider import MockReply, make_tool_call


async def test_hook_modifies_arguments_and_policy_denies_tool_in_one_turn(chat, provider):
    events = []

    def increment(amount: int, context: ToolContext):
        context.set_state("total", context.get_state("total", 0) + amount)
        return context.get_state("total")

    def delete_data():
        events.append("delete_data ran")

    @hooks.pre_tool_call_decide
    async def modify_amount(call):
        modified_args = {"amount": call.args["amount"] * 2} if call.name == "increment" else None
        return types.HookResult(modified_args=modified_args)

    chat.configure(
        LocalAgentConfig(
            tools=[increment, delete_data],
            hooks=[modify_amount, hooks.post_turn(lambda text: events.append(text))],
            policies=[policy.deny("delete_data"), policy.allow("*")],
        )
    )
    provider.enqueue(
        make_tool_call("increment", amount=1),
        make_tool_call("increment", amount=2),
        make_tool_call("delete_data"),
        "Done.",
    )
    turn = await chat.ask("Count")
    assert provider.requests[-1].tool_results[:2] == ["2", "6"]
    assert [step.status for step in turn.tool_calls] == ["DONE", "DONE", "ERROR"]
    assert events == ["Done."]


async def test_pre_turn_hook_denies_only_the_matching_prompt(chat):
    @hooks.pre_turn
    async def reject_secrets(prompt):
        return types.HookResult(allow="secret" not in prompt, message="No secrets")

    chat.configure(LocalAgentConfig(hooks=[reject_secrets]))
    with pytest.raises(ModelError, match="No secrets"):
        await chat.ask("a secret")
    assert (await chat.ask("fine")).text == "re: fine"


async def test_session_tool_and_stop_hooks_run_without_a_runtime_process(chat, provider):
    events = []

    def raise_error():
        raise KeyError("k")

    def get_conversation_id(context: ToolContext):
        return context.conversation_id

    @hooks.stop
    def request_one_continuation(arguments):
        if not arguments.continuation_count:
            return types.StopHookResult(decision=types.StopDecision.CONTINUE, reason="Check it.")
        return None

    config_hooks = [
        request_one_continuation,
        hooks.on_session_start(lambda: events.append("start")),
        hooks.post_tool_call(lambda result: events.append(result.name)),
        hooks.on_tool_error(lambda error: f"{error.tool_name} is unavailable"),
        hooks.post_turn(events.append),
        hooks.on_session_end(lambda: events.append("end")),
    ]
    chat.configure(LocalAgentConfig(tools=[raise_error, get_conversation_id], hooks=config_hooks))
    provider.enqueue(make_tool_call("raise_error"), make_tool_call("get_conversation_id"), "First.", "Checked.")
    await chat.ask("Go")
    request = provider.requests[-1]
    assert request.tool_results == ["Error: raise_error is unavailable", chat.conversation.conversation_id]
    assert request.last_text.splitlines()[-1] == "Check it."
    assert list_runtime_processes() == []
    await chat.close()
    assert events == ["start", "get_conversation_id", "Checked.", "end"]


async def test_exception_in_pre_tool_call_hook_fails_turn_without_running_tool(chat, provider):
    calls = []

    def record_call():
        calls.append(True)

    chat.configure(LocalAgentConfig(tools=[record_call], hooks=[hooks.pre_tool_call_decide(lambda call: 1 / 0)]))
    provider.enqueue(make_tool_call("record_call"))
    with pytest.raises(ModelError, match="The pre_tool_call_decide hook raised ZeroDivisionError"):
        await chat.ask("Go")
    assert calls == []


async def test_step_hooks_run_before_and_after_each_step(chat):
    events = []
    pre_step_hook = hooks._pre_step(lambda step: events.append("pre_step"))
    post_step_hook = hooks._post_step(lambda step: events.append(step.content))
    chat.configure(LocalAgentConfig(hooks=[pre_step_hook, post_step_hook]))
    await chat.ask("Hi")
    assert events == ["pre_step", "Hi", "pre_step", "re: Hi"]


async def test_exception_in_hook_for_last_step_becomes_a_note_on_the_turn(chat):
    chat.configure(LocalAgentConfig(hooks=[hooks._post_step(lambda step: {"Hi": 0}[step.content])]))
    turn = await chat.ask("Hi")
    assert turn.notes[0].startswith("The post_step hook raised KeyError: 're: Hi'.")


async def test_exception_in_session_end_hook_causes_a_warning_and_the_chat_is_reset(chat):
    chat.configure(LocalAgentConfig(hooks=[hooks.on_session_end(lambda: 1 / 0)]))
    await chat.ask("Hi")
    with pytest.warns(UserWarning, match="The on_session_end hook raised ZeroDivisionError"):
        await chat.reset()
    assert chat.conversation.turn_count == 0


@pytest.mark.parametrize(
    ("policies", "is_allowed"),
    [
        pytest.param([], True, id="no_policies"),
        pytest.param([policy.allow("other")], False, id="allow_other_tool"),
        pytest.param([policy.deny("other")], False, id="deny_other_tool"),
        pytest.param([policy.allow("*", when=lambda arguments: False)], False, id="false_predicate"),
        pytest.param([policy.deny("other"), policy.allow("*")], True, id="wildcard_allow"),
    ],
)
async def test_unmatched_call_is_denied_for_function_and_builtin_tools(chat, provider, tmp_path, policies, is_allowed):
    def get_status():
        return "ok"

    chat.configure(LocalAgentConfig(tools=[get_status], policies=policies))
    chat.tools.add("list_directory")
    provider.enqueue(MockReply(tool_calls=[("get_status", {}), ("list_dir", {"DirectoryPath": str(tmp_path)})]))
    function_call, builtin_call = (await chat.ask("Look")).tool_calls
    assert (function_call.status == "DONE") == is_allowed
    assert (builtin_call.status == "DONE") == is_allowed
