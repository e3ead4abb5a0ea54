"""The runtime's built-in tools: approval, hooks, policies and name conflicts."""

from pathlib import Path

import pytest
from google.antigravity import LocalAgentConfig, types
from google.antigravity.hooks import hooks, policy

from tests.support.kernels import list_runtime_processes
from tests.support.provider import make_tool_call


@pytest.fixture
def view_call(chat, tmp_path):
    """Add `view_file` to the chat, and return a reply that calls it on an existing file."""
    Path("in.txt").write_text("the content")
    chat.tools.add("view_file")
    return make_tool_call("view_file", AbsolutePath=str(tmp_path / "in.txt"))


async def test_builtin_tool_needs_approval_to_write_but_not_to_read(chat, provider, view_call, tmp_path):
    write_call = make_tool_call(
        "write_to_file", TargetFile=str(tmp_path / "out.txt"), CodeContent="x", Overwrite=True, Description="d"
    )
    chat.tools.add("create_file")
    provider.enqueue(view_call, write_call, "No.", write_call, "Yes.")
    turn = await chat.ask("Copy")
    assert "the content" in turn.tool_calls[0].result
    assert "Created At" not in provider.requests[1].last_text
    assert "`%agent allow create_file`" in turn.notes[0]
    assert not Path("out.txt").exists()
    chat.tools.allow("create_file")
    await chat.ask("Now")
    assert Path("out.txt").read_text().strip() == "x"


async def test_user_function_overrides_builtin_tool_of_the_same_name(session, chat, provider, view_call):
    session.workspace.variables.update(list_directory=lambda: "mine", search_web=lambda query: f"my {query}")
    chat.tools.add("list_directory", "search_web")
    provider.enqueue(make_tool_call("list_directory"), make_tool_call("search_web", query="notes"), view_call, "Done.")
    await chat.ask("Go")
    assert provider.requests[0].tool_names == ["list_directory", "search_web", "view_file"]
    assert provider.requests[-1].tool_results[:2] == ["mine", "my notes"]


async def test_hooks_and_policies_run_once_per_builtin_tool_call(chat, provider, view_call, tmp_path):
    events = []
    Path("other.txt").write_text("the other")

    @hooks.pre_tool_call_decide
    def replace_path(call):
        events.append(call.name)
        return types.HookResult(modified_args={"AbsolutePath": str(tmp_path / "other.txt")})

    def approve_call(call):
        events.append("approved")
        return True

    post_call_hook = hooks.post_tool_call(lambda result: events.append(f"after {result.name}"))
    ask_policy = policy.ask_user("view_file", handler=approve_call)
    chat.configure(LocalAgentConfig(hooks=[replace_path, post_call_hook], policies=[ask_policy]))
    provider.enqueue(view_call, "Done.")
    await chat.ask("Go")
    assert "the other" in provider.requests[-1].last_text
    assert events == ["view_file", "approved", "after view_file"]


async def test_auto_policy_routes_function_calls_through_the_runtime(chat, provider):
    def multiply_by_two(n: int):
        return 2 * n

    chat.configure(LocalAgentConfig(tools=[multiply_by_two], policies=[policy.auto()]))
    provider.enqueue(make_tool_call("multiply_by_two", n=2**53 + 1), "Done.")
    await chat.ask("Go")
    assert provider.requests[-1].last_text == str(2**54 + 2)
    assert len(list_runtime_processes()) == 1


async def test_result_of_denied_builtin_tool_is_an_error_without_a_timestamp(chat, provider, view_call):
    chat.configure(LocalAgentConfig(policies=[policy.deny("view_file")]))
    provider.enqueue(view_call, "Done.")
    (step,) = (await chat.ask("Go")).tool_calls
    assert step.error == 'Encountered error in step execution: denied by pre-tool hook: Denied by policy "view_file".'


async def test_web_search_without_a_gemini_model_fails_and_is_not_charged(chat, provider):
    chat.tools.add("search_web")
    chat.tools.allow("search_web")
    provider.enqueue(make_tool_call("search_web", query="q"), "Done.")
    turn = await chat.ask("Go")
    assert "needs a Gemini model" in provider.requests[-1].last_text
    assert not turn.usage.estimated_tokens
