"""The store that release 0.1.0 wrote, opened by the current code."""

import contextlib
import functools
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from agsdk_notebook import StoreError
from tests.support import release_0_1
from tests.support.provider import MockReply, make_tool_call, serve_on_fixed_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("fixed port")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
#: Kernel code that changes the built-in prompts and default tools. This must not invalidate the cache.
REWORD = """
from dataclasses import replace
from unittest.mock import patch
from agsdk_notebook.agent import context_window, turn_spec
from agsdk_notebook.agent.tool_registry import ToolPermissions
from agsdk_notebook.chat import turn_builder
from agsdk_notebook.messages import ToolSpec
from agsdk_notebook.notebook.tools.run_python import PythonRunner
from agsdk_notebook.providers.structured_output import OutputSchema

# Unlike an assignment, patch.object raises AttributeError if the attribute does not exist.
patch.object(turn_spec, "PREAMBLE", "Other words, and many more of them. " * 12).start()
patch.object(context_window, "_SUMMARY_INSTRUCTIONS", "Summarise in other words.").start()
patch.object(turn_builder, "_CODE_INSTRUCTION", replace(turn_builder._CODE_INSTRUCTION, text=" Code, please.")).start()
PythonRunner.run_python.__doc__ = "Another description."

get_tool_specs = ToolPermissions.tool_specs.fget
new_tool = ToolSpec("newer", "A later default tool.", {"type": "object"}, "default")

def get_extended_tool_specs(permissions):
    return get_tool_specs(permissions) + ([new_tool] if permissions.default_tool_names else [])

patch.object(ToolPermissions, "tool_specs", property(get_extended_tool_specs)).start()

initialize_schema = OutputSchema.__init__

def initialize_reworded_schema(schema, schema_type, **options):
    initialize_schema(schema, schema_type, **options)
    schema.instruction = replace(schema.instruction, text=" JSON, please.")

OutputSchema.__init__ = initialize_reworded_schema
"""


@pytest.fixture
def provider(monkeypatch):
    """Copy the release's store, and serve the provider at the URL that its keys contain."""
    with serve_on_fixed_port(release_0_1.PORT) as server:
        server.default_reply = release_0_1.make_reply
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        shutil.copytree(FIXTURE, ".agsdk")
        yield server


@pytest.fixture(params=release_0_1.MODELS)
def protocol_name(request):
    return request.param


@pytest.fixture
def expected(protocol_name):
    return EXPECTED[protocol_name]


@pytest.fixture
def start_notebook_kernel(protocol_name, provider, start_kernel):
    """Return a function that starts a kernel with the notebook name and the model that the release used."""
    return functools.partial(
        start_kernel, notebook=f"{protocol_name}.ipynb", AGSDK_MODEL=release_0_1.MODELS[protocol_name]
    )


def test_new_kernel_restores_history_context_and_webhook_state(start_notebook_kernel, expected, provider):
    kernel = start_notebook_kernel()

    # The resumed chats have the release's history and usage, and send the same context.
    assert release_0_1.resume_chats(kernel) == expected["resumed"]
    assert release_0_1.continue_chats(kernel, provider) == expected["sent"]

    # The webhook runs its queued event and keeps its secret.
    kernel.run(release_0_1.TRIGGER)
    wait_until(lambda: provider.requests[-1].last_text == "Got 7")
    secret = kernel.evaluate("__import__('agsdk_notebook').session().triggers['hook'].source.secret")
    assert secret == expected["secret"]


@pytest.mark.parametrize("patches", [("", REWORD), (REWORD, "")], ids=["reworded second", "reworded first"])
def test_run_all_makes_no_request_with_or_without_reworded_prompts(start_notebook_kernel, expected, provider, patches):
    # The first run signs the release's approval. The second replays from the records under their new keys.
    for run_index, patch_code in enumerate(patches):
        kernel = start_notebook_kernel()
        kernel.run(patch_code)
        answers = release_0_1.run_all(kernel, approve=run_index == 0)
        kernel.close()
        assert provider.requests == []
        assert json.loads(json.dumps(answers)) == expected["answers"]


def test_reword_patches_reach_the_request(provider, start_kernel):
    kernel = start_kernel(AGSDK_MODEL=release_0_1.MODELS["openai"])
    kernel.run(REWORD)
    provider.enqueue("x = 1", '{"answer": 1}')
    kernel.run("%%agent --code\nNew code.")
    kernel.run("%%agent --schema int\nA new number.")
    code_request, schema_request = provider.requests
    assert code_request.system_prompt.startswith("Other words")
    assert code_request.last_text.endswith("Code, please.")
    assert "newer" in code_request.tool_names
    assert "Another description." in json.dumps(code_request.body)
    assert schema_request.last_text.endswith("JSON, please.")


async def test_stored_row_is_not_replayed_for_request_with_added_attachment(open_session, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_MODEL", release_0_1.MODELS["openai"])
    chat = open_session().current_chat
    chat.system = "Be brief."
    await chat.each([1], "Row {{row}}")
    assert provider.requests == []
    await chat.each([2], "Row {{row}}", attach=[{"more": "data"}])
    assert len(provider.requests) == 1


async def test_failed_migration_leaves_store_unchanged(open_session):
    with contextlib.closing(sqlite3.connect(".agsdk/store.db")) as connection:
        with connection:
            connection.execute("UPDATE turns SET data = '{' WHERE rowid = 9")
        expected_dump = list(connection.iterdump())
        with pytest.raises(StoreError, match="left as it is"):
            await open_session().resume()
        assert list(connection.iterdump()) == expected_dump


def test_failed_again_keeps_answer_stored_by_release(start_notebook_kernel, expected, provider):
    kernel = start_notebook_kernel()
    for setup_cell_id in ("load", "setup", "settings"):
        kernel.run(release_0_1.CELLS[setup_cell_id], cell_id=setup_cell_id)
    cell_id = "thoughts"  # The first %%agent cell.
    code = release_0_1.CELLS[cell_id]

    provider.enqueue(make_tool_call("invented"), MockReply("part", finish_reason="drop"))
    assert not kernel.try_run(code.replace("%%agent", "%%agent --again"), cell_id=cell_id).is_ok

    execution = kernel.run(code, cell_id=cell_id)
    assert execution.displays[0]["text/plain"].startswith(expected["answers"][cell_id])
    assert len(provider.requests) == 2
