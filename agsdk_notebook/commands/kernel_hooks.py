"""The functions that `agsdk run` calls inside the notebook's kernel."""

from agsdk_notebook.agent.tool_registry import BUILTIN_TOOL_NAMES, READ_TOOL_NAMES, RUN_PYTHON
from agsdk_notebook.agent.workspace import process_state
from agsdk_notebook.errors import AgentError, InputError, suggest_name
from agsdk_notebook.sessions import session


def allow_tools(tool_names: list[str]) -> None:
    """Let every chat call `tool_names` without approval. Raise `InputError` for an unknown name."""
    known_names = {RUN_PYTHON, *READ_TOOL_NAMES, *BUILTIN_TOOL_NAMES}
    for name in tool_names:
        if name not in known_names and "/" not in name:
            raise InputError(
                "--allow (allow=) must be run_python, read_notebook, a built-in tool or SERVER/TOOL, "
                f"got {name!r}.{suggest_name(name, known_names)}"
            )
    process_state.allowed_tool_names.update(tool_names)


async def wait_for_background_turns() -> None:
    """Wait for the turns that cells started, but not for trigger runs. Raise `AgentError` if one failed."""
    chats = session().chats.values() if process_state.notebook_workspace else ()
    cell_runs = [run for chat in chats for run in chat.active_runs if run.turn.origin == "cell"]
    for run in cell_runs:
        await run.end_event.wait()
    for chat in chats:
        for turn in chat.transcript.billed_turns:
            if turn.is_background and turn.status == "failed":
                raise AgentError(f"A background turn failed. {turn.error}")
