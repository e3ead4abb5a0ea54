"""The text that is hashed into replay keys equals the last release's. A difference makes users pay again."""

import ast
import contextlib
import json
import os
import sqlite3
from pathlib import Path
from unittest import mock

import pytest

import agsdk_notebook
from agsdk_notebook.messages import Media, Message, Request, Text, ToolCall, ToolResult, ToolSpec
from agsdk_notebook.providers.replay import keys
from tests.support import replay_keys
from tests.support.provider import MockProvider, MockReply, make_tool_call
from tests.support.replay_keys import CASES

EXPECTED = json.loads((replay_keys.FIXTURE_DIRECTORY / "expected.json").read_text())
#: By case, the lines that the release hashed and that deliberately changed. The changelog's upgrade steps list them.
CHANGED_LINES = {"attached notebook": {"…/a.csv /api/v1/users Cell": "/home/user/data/a.csv /api/v1/users Cell"}}
KEYED_NOTEBOOKS = [name for name, case in CASES["notebooks"].items() if not case.get("marks")]


@pytest.fixture(scope="module")
def notebook_keys(tmp_path_factory):
    """Run all notebook cases in one kernel, with their own environment: `isolated_environment` runs later."""
    directory = tmp_path_factory.mktemp("notebooks")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AGSDK_")}
    with contextlib.closing(MockProvider()) as provider, mock.patch.dict(os.environ, inherited, clear=True):
        provider.default_reply = replay_keys.get_reply
        directories = {"IPYTHONDIR": str(directory / ".ipython"), "JUPYTER_DATA_DIR": str(directory / ".jupyter")}
        return replay_keys.run_notebooks(directory, **provider.environment, **directories)


def test_request_with_every_part_type_has_the_released_digest():
    request = Request(
        preamble="Ours.",
        instructions="Be brief.",
        tools=(ToolSpec("add", "Add.", {"type": "object"}), ToolSpec("view_file", "Theirs.", {}, "builtin")),
        schema={"type": "object"},
        messages=(
            Message("user", (Text("Look "), Text("here"), Text("Ours.", ("code",)), Media("a.png", "image/png", b"1"))),
            Message("model", (ToolCall("random", "add", {"a": 1}),)),
            Message("user", (ToolResult("random", "add", "2"),)),
        ),
    )
    digest = keys.compute_request_digest(("address", "name"), request)
    assert digest == "2:d5ca265443861a41e5b5befef03b7a87429681e72a3cf681d93857c60b78afb7"


@pytest.mark.parametrize("name", replay_keys.SCRIPTS)
async def test_script_hashes_the_released_text(provider, name):
    provider.default_reply = replay_keys.get_reply
    expected_lines = [CHANGED_LINES.get(name, {}).get(line, line) for line in EXPECTED[name]]
    assert "\n".join(await replay_keys.run_script(name)) == "\n".join(expected_lines)


@pytest.mark.kernel
@pytest.mark.xdist_group("replay keys")
@pytest.mark.parametrize("name", KEYED_NOTEBOOKS)
def test_notebook_hashes_the_released_text(notebook_keys, name):
    assert "\n".join(notebook_keys[name]) == "\n".join(EXPECTED[name])


@pytest.mark.kernel
@pytest.mark.xdist_group("replay keys")
def test_key_value_lookups_use_the_released_keys(notebook_keys):
    assert {json.loads(line)[0] for line in EXPECTED["marks"]} == set(replay_keys.MARK_PREFIXES)
    assert set(EXPECTED["marks"]) <= set(notebook_keys["marks"])


def test_hashed_texts_without_a_case_are_still_string_literals():
    modules = (ast.parse(path.read_text()) for path in Path(agsdk_notebook.__file__).parent.rglob("*.py"))
    constants = (node.value for module in modules for node in ast.walk(module) if isinstance(node, ast.Constant))
    literals = "\0".join(value for value in constants if isinstance(value, str))
    assert [fragment for fragment in CASES["literals"]["fragments"] if fragment not in literals] == []


async def resume_with_empty_table(open_session, table):
    """Empty `table`, resume the chat in a new session, and return the lines of the next turn's key."""
    with contextlib.closing(sqlite3.connect(".agsdk/store.db")) as database, database:
        database.execute(f"DELETE FROM {table}")
    chat = await open_session().resume()
    with replay_keys.capture_keys() as lines:
        await chat.ask("Next")
    return lines


async def test_evicted_attachment_is_hashed_by_its_name(open_session):
    Path("report.pdf").write_bytes(b"%PDF")
    session = open_session()
    await session.current_chat.ask("Read.", attach="report.pdf")
    await session.close()
    assert '["gone", "report.pdf"]' in await resume_with_empty_table(open_session, "attachments")


async def test_turn_without_answer_or_snapshot_is_hashed_with_a_placeholder(open_session, provider):
    def get_one():
        return 1

    provider.enqueue(make_tool_call("get_one"), MockReply(finish_reason="safety"))
    session = open_session()
    session.current_chat.tools.add(get_one)
    with pytest.raises(agsdk_notebook.ModelError):
        await session.current_chat.ask("Go.")
    await session.close()
    assert '"(no answer)"' in await resume_with_empty_table(open_session, "snapshots")
